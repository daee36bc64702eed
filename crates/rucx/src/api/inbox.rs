//! Active messages on their way to a handler or to `Worker::receive_active`.
//!
//! A handler leaves its inbox while it runs. Messages that come meanwhile wait their turn, so it sees them
//! one at a time and in order, whichever threads make progress.

use std::cell::Cell;
use std::collections::VecDeque;

use foldhash::HashMap;

use super::ActiveMessage;
use rucx_core::{self as raw, Engine};

/// What the engine keeps for a message whose data is still with the sender.
const DESCRIPTOR_BYTES: usize = 256;
/// A handler that blocks runs other handlers above itself on the stack. Past this many, their messages wait.
const DEEPEST: u32 = 32;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Counts a handler among those that are running on this thread.
pub(super) struct Depth(());

impl Depth {
    #[inline]
    pub fn enter() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(())
    }

    #[inline]
    fn has_room() -> bool {
        DEPTH.get() < DEEPEST
    }
}

impl Drop for Depth {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}

/// The memory that keeping `message` costs.
fn footprint(message: &raw::ActiveMessage) -> usize {
    message.block.footprint() + if message.remote.is_some() { DESCRIPTOR_BYTES } else { 0 }
}

pub(super) type Function = Box<dyn FnMut(ActiveMessage<'_>) + Send>;

pub(super) struct Handler {
    pub function: Function,
    id: u16,
    version: u64,
}

#[derive(Default)]
struct Inbox {
    /// These count as unmatched data, so they hold their senders back.
    waiting: VecDeque<raw::ActiveMessage>,
    handler: Option<Handler>,
    /// Tells the present handler from one that was replaced while it ran.
    version: u64,
}

#[derive(Default)]
pub(super) struct Inboxes {
    inboxes: HashMap<u16, Inbox>,
    /// Ids that may have both an idle handler and a waiting message.
    due: Vec<u16>,
}

impl Inboxes {
    /// The handler for a message that has just come, unless the message has to wait.
    #[inline]
    pub fn idle_handler(&mut self, id: u16) -> Option<Handler> {
        self.inboxes
            .get_mut(&id)
            .filter(|inbox| inbox.waiting.is_empty() && Depth::has_room())?
            .handler
            .take()
    }

    pub fn push(&mut self, engine: &mut Engine, message: raw::ActiveMessage) {
        engine.hold(footprint(&message));
        let inbox = self.inboxes.entry(message.id).or_default();
        if inbox.handler.is_some() && inbox.waiting.is_empty() {
            self.due.push(message.id);
        }
        inbox.waiting.push_back(message);
    }

    pub fn pop(&mut self, engine: &mut Engine, id: u16) -> Option<raw::ActiveMessage> {
        let message = self.inboxes.get_mut(&id)?.waiting.pop_front()?;
        engine.unhold(footprint(&message));
        Some(message)
    }

    /// A waiting message whose handler has become idle.
    #[inline]
    pub fn next_due(&mut self, engine: &mut Engine) -> Option<(Handler, raw::ActiveMessage)> {
        while self.has_due() {
            let id = self.due.pop()?;
            if let Some(inbox) = self.inboxes.get_mut(&id)
                && !inbox.waiting.is_empty()
                && let Some(handler) = inbox.handler.take()
            {
                return Some((handler, self.pop(engine, id)?));
            }
        }
        None
    }

    /// Whether this thread has a handler to run.
    #[inline]
    pub fn has_due(&self) -> bool {
        !self.due.is_empty() && Depth::has_room()
    }

    /// Takes a handler back after its run. Returns it if it has been replaced, to be dropped unlocked.
    #[must_use]
    pub fn restore(&mut self, handler: Handler) -> Option<Handler> {
        let inbox = self.inboxes.entry(handler.id).or_default();
        if inbox.version != handler.version {
            return Some(handler);
        }
        if !inbox.waiting.is_empty() {
            self.due.push(handler.id);
        }
        inbox.handler.replace(handler)
    }

    /// Returns the old handler, to be dropped unlocked.
    #[must_use]
    pub fn replace(&mut self, id: u16, function: Option<Function>) -> Option<Handler> {
        let inbox = self.inboxes.entry(id).or_default();
        inbox.version += 1;
        let version = inbox.version;
        match function {
            Some(function) => self.restore(Handler { function, id, version }),
            None => inbox.handler.take(),
        }
    }

    /// Removes every handler, and returns them to be dropped unlocked.
    #[must_use]
    pub fn remove_handlers(&mut self) -> Vec<Handler> {
        let ids: Vec<_> = self.inboxes.keys().copied().collect();
        ids.into_iter().filter_map(|id| self.replace(id, None)).collect()
    }
}
