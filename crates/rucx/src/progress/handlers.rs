//! Active messages on their way to a handler or to `Worker::receive_active`.
//!
//! A handler is taken out of the table while it runs. Messages that come meanwhile wait their turn, so it sees them
//! one at a time and in order, whichever threads make progress.

use std::cell::Cell;
use std::collections::VecDeque;

use foldhash::HashMap;
use rucx_core::{self as raw, Engine};

use crate::ActiveMessage;

/// What the engine keeps for a message whose data is still with the sender.
const DESCRIPTOR_BYTES: usize = 256;
/// A handler that blocks runs other handlers above itself on the stack. Past this many, their messages wait.
const MAX_DEPTH: u32 = 32;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Counts a handler among those that are running on this thread.
pub(crate) struct Depth(());

impl Depth {
    #[inline]
    pub fn enter() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(())
    }

    #[inline]
    fn has_room() -> bool {
        DEPTH.get() < MAX_DEPTH
    }
}

impl Drop for Depth {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}

/// The memory that keeping `message` costs.
pub(super) fn footprint(message: &raw::ActiveMessage) -> usize {
    message.block.footprint() + if message.remote.is_some() { DESCRIPTOR_BYTES } else { 0 }
}

pub(crate) type HandlerFn = Box<dyn FnMut(ActiveMessage<'_>) + Send>;

pub(crate) struct Handler {
    pub function: HandlerFn,
    id: u16,
    version: u64,
}

#[derive(Default)]
struct Entry {
    /// These count as unmatched data, so they hold their senders back.
    waiting: VecDeque<raw::ActiveMessage>,
    handler: Option<Handler>,
    /// Tells the present handler from one that was replaced while it ran.
    version: u64,
}

#[derive(Default)]
pub(crate) struct Handlers {
    by_id: HashMap<u16, Entry>,
    /// Ids that may have both an idle handler and a waiting message.
    ready: Vec<u16>,
}

impl Handlers {
    /// The handler for a message that has just come, unless the message has to wait.
    #[inline]
    pub fn take_idle(&mut self, id: u16) -> Option<Handler> {
        let entry = self.by_id.get_mut(&id)?;
        if entry.waiting.is_empty() && Depth::has_room() { entry.handler.take() } else { None }
    }

    pub fn push(&mut self, engine: &mut Engine, message: raw::ActiveMessage) {
        engine.hold(footprint(&message));
        let entry = self.by_id.entry(message.id).or_default();
        if entry.handler.is_some() && entry.waiting.is_empty() {
            self.ready.push(message.id);
        }
        entry.waiting.push_back(message);
    }

    pub fn pop(&mut self, engine: &mut Engine, id: u16) -> Option<raw::ActiveMessage> {
        let message = self.by_id.get_mut(&id)?.waiting.pop_front()?;
        engine.unhold(footprint(&message));
        Some(message)
    }

    /// A waiting message whose handler has become idle.
    #[inline]
    pub fn next_ready(&mut self, engine: &mut Engine) -> Option<(Handler, raw::ActiveMessage)> {
        while self.has_ready() {
            let id = self.ready.pop()?;
            if let Some(entry) = self.by_id.get_mut(&id)
                && !entry.waiting.is_empty()
                && let Some(handler) = entry.handler.take()
            {
                return Some((handler, self.pop(engine, id)?));
            }
        }
        None
    }

    /// Whether this thread has a handler to run.
    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty() && Depth::has_room()
    }

    /// Takes a handler back after its run. Returns it if it has been replaced, to be dropped unlocked.
    #[must_use]
    pub fn restore(&mut self, handler: Handler) -> Option<Handler> {
        let entry = self.by_id.entry(handler.id).or_default();
        if entry.version != handler.version {
            return Some(handler);
        }
        if !entry.waiting.is_empty() {
            self.ready.push(handler.id);
        }
        entry.handler.replace(handler)
    }

    /// Returns the old handler, to be dropped unlocked.
    #[must_use]
    pub fn replace(&mut self, id: u16, function: Option<HandlerFn>) -> Option<Handler> {
        let entry = self.by_id.entry(id).or_default();
        entry.version += 1;
        let version = entry.version;
        match function {
            Some(function) => self.restore(Handler { function, id, version }),
            None => entry.handler.take(),
        }
    }

    /// Removes every handler, and returns them to be dropped unlocked.
    #[must_use]
    pub fn remove_all(&mut self) -> Vec<Handler> {
        let ids: Vec<_> = self.by_id.keys().copied().collect();
        ids.into_iter().filter_map(|id| self.replace(id, None)).collect()
    }
}
