//! What all the handles of one worker share, and the loop that runs the caller's code outside its lock.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::ActiveMessage;
use super::inbox::{Depth, Handler};
use super::records::Chore;
use super::state::{State, Upcall};
use crate::{Context, Error, ErrorKind, Result};
use rucx_core::{self as raw, Engine, Locked, WorkerOptions};

/// How long the last handle waits for closes and detached operations before it abandons them.
const LINGER: Duration = Duration::from_secs(1);
/// The pause between idle turns of [`Core::settle`].
const PAUSE: Duration = Duration::from_micros(200);

pub(super) struct Core {
    pub locked: Arc<Locked<State>>,
    pub context: Context,
    pub signal: raw::Signal,
    /// A duplicate of the engine's descriptor, which can be used with the lock released.
    pub descriptor: OwnedFd,
    #[cfg(feature = "tokio")]
    pub driver: std::sync::OnceLock<tokio::task::AbortHandle>,
}

impl Core {
    pub fn new(context: &Context) -> Result<Arc<Self>> {
        let engine = Engine::new(&context.0, WorkerOptions::default())?;
        let descriptor = engine.as_fd().try_clone_to_owned();
        Ok(Arc::new(Self {
            descriptor: descriptor.map_err(|error| Error::system("making a worker", error))?,
            signal: engine.signal(),
            context: context.clone(),
            locked: Locked::new(State::new(engine)),
            #[cfg(feature = "tokio")]
            driver: std::sync::OnceLock::new(),
        }))
    }

    #[inline(always)]
    pub fn with<R>(&self, body: impl FnOnce(&mut State) -> R) -> R {
        self.locked.with(
            #[inline(always)]
            |guard| body(&mut guard.borrow()),
        )
    }

    /// Like [`Core::with`], for all that could disturb the parent if a forked child did it.
    #[inline(always)]
    pub fn try_with<R>(&self, body: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        if self.context.0.is_inherited() {
            return Err(inherited());
        }
        self.with(body)
    }

    /// Like [`Core::with`], for destructors. In a forked child they do nothing.
    #[inline(always)]
    pub fn tidy<R>(&self, body: impl FnOnce(&mut State) -> R) -> Option<R> {
        (!self.context.0.is_inherited()).then(|| self.with(body))
    }

    #[inline]
    pub fn progress(self: &Arc<Self>) -> bool {
        let turn = self.tidy(|state| state.turn());
        match turn {
            Some((_, Some(upcall))) => {
                self.dispatch(upcall);
                true
            }
            Some((moved, None)) => moved,
            None => false,
        }
    }

    fn dispatch(self: &Arc<Self>, first: Upcall) {
        let mut next = Some(first);
        while let Some(upcall) = next {
            match upcall {
                Upcall::Chore(chore) => self.do_chore(chore),
                Upcall::Unwind(panic) => panic.resume(),
                Upcall::Handle(handler, message) => {
                    let mut running = Running { core: self, handler: None, _depth: Depth::enter() };
                    (running.handler.insert(handler).function)(ActiveMessage::new(self, message));
                    running.restore();
                }
            }
            next = self.with(State::next_upcall);
        }
    }

    /// A chore is done for somebody else, so its panic is no reason to end this call, or to leave the other
    /// chores undone. This call may also be a destructor's, which could not unwind.
    #[inline]
    fn do_chore(&self, chore: Chore) {
        tracing::contain(|| match chore {
            Chore::Wake(token, waker) => {
                waker.wake_by_ref();
                drop(self.with(|state| state.records.restore(token, waker)));
            }
            Chore::Free(buffer) => drop(buffer),
        });
    }

    /// Wakes the tasks that a call other than `progress` has affected.
    pub fn do_chores(&self) {
        while let Some(chore) = self.tidy(|state| state.records.next_chore()).flatten() {
            self.do_chore(chore);
        }
    }

    /// Makes progress until `finished`, running no handler. This is for destructors.
    pub fn settle(&self, mut finished: impl FnMut(&mut State) -> bool) {
        while !self.with(&mut finished) {
            let moved = self.with(|state| {
                let moved = state.engine.progress();
                while let Some(event) = state.engine.next_event() {
                    state.note(event);
                }
                moved
            });
            self.do_chores();
            if !moved && self.locked.assist_others() != Some(true) {
                thread::sleep(PAUSE);
            }
        }
    }
}

#[cold]
fn inherited() -> Error {
    Error::new(
        ErrorKind::Closed,
        "this worker belongs to the process that forked; make a new context in the child",
    )
}

impl Drop for Core {
    fn drop(&mut self) {
        if self.context.0.is_inherited() {
            return std::mem::forget(self.locked.clone());
        }
        #[cfg(feature = "tokio")]
        if let Some(driver) = self.driver.get() {
            driver.abort();
        }
        let limit = Instant::now() + LINGER;
        self.settle(|state| !state.records.has_orphans() || Instant::now() > limit);
        if self.with(|state| state.engine.counters().pending_sends) > 0 {
            tracing::warn!(
                "a worker was dropped with sends unfinished, which now fail at their receivers; close its endpoints first"
            );
        }
    }
}

/// Returns a handler to its inbox, even if it panics.
struct Running<'a> {
    core: &'a Core,
    handler: Option<Handler>,
    _depth: Depth,
}

impl Running<'_> {
    #[inline]
    fn restore(&mut self) {
        if let Some(handler) = self.handler.take() {
            let replaced = self.core.with(|state| state.inboxes.restore(handler));
            tracing::contain(|| drop(replaced));
        }
    }
}

impl Drop for Running<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.handler.is_some() {
            self.restore();
            // This thread is unwinding, so the messages that waited for the handler fall to one that may be asleep.
            self.core.signal.raise();
        }
    }
}
