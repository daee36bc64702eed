//! What all the handles of one worker share, and its progress call.
//!
//! The program's code (handlers, wakers and the destructors of buffers) runs only here, with the lock released.

mod calls;
mod delayed;
mod handlers;
mod state;

use std::ops::Deref;
use std::sync::Arc;
use std::task::{self, Poll};
use std::thread;
use std::time::{Duration, Instant};

use rucx_core::completion::{BlockingCall, Notification, SharedEngine};

pub(crate) use self::calls::{CallHeader, REPLY_ID};
pub(crate) use self::handlers::HandlerFn;
use self::handlers::{Depth, Handler};
use self::state::Upcall;
pub(crate) use self::state::{State, WaitQueue, deadline_exceeded};
use crate::{ActiveMessage, Context, Error, ErrorKind, Result};

/// How long the last handle waits for closes and detached operations before it abandons them.
const LINGER: Duration = Duration::from_secs(1);
/// The pause between idle polls of [`WorkerInner::drain_until`].
const DRAIN_PAUSE: Duration = Duration::from_micros(200);

pub(crate) struct WorkerInner {
    engine: SharedEngine<State>,
    pub context: Context,
    #[cfg(feature = "tokio")]
    pub driver: std::sync::OnceLock<tokio::task::AbortHandle>,
}

impl Deref for WorkerInner {
    type Target = SharedEngine<State>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.engine
    }
}

impl WorkerInner {
    pub fn new(context: &Context) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            engine: SharedEngine::new(&context.0, State::new)?,
            context: context.clone(),
            #[cfg(feature = "tokio")]
            driver: Default::default(),
        }))
    }

    /// Like [`SharedEngine::with`], with an error in a forked child.
    #[inline(always)]
    pub fn try_with<R>(&self, body: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.with(body).unwrap_or_else(|| Err(inherited()))
    }

    #[inline]
    pub fn progress(self: &Arc<Self>) -> bool {
        let Some((moved, upcall)) = self.with(State::progress) else { return false };
        let Some(upcall) = upcall else { return moved };
        self.run_upcalls(upcall);
        true
    }

    fn run_upcalls(self: &Arc<Self>, first: Upcall) {
        let mut next = Some(first);
        while let Some(upcall) = next {
            match upcall {
                Upcall::Notify(notification) => self.notify(notification),
                Upcall::Unwind(panic) => panic.resume(),
                Upcall::Handle(handler, message) => {
                    let mut running = RunningHandler { worker: self, handler: None, _depth: Depth::enter() };
                    (running.handler.insert(handler).function)(ActiveMessage::new(self, message));
                    running.restore();
                }
            }
            next = self.with(State::next_upcall).flatten();
        }
    }

    #[inline]
    fn notify(&self, notification: Notification<Box<dyn Send>, task::Waker>) {
        // The waker or buffer is another caller's, so its panic is no reason to end this call or to skip the other
        // notifications. This call may also be a destructor's, which could not unwind.
        tracing::contain(|| match notification {
            Notification::Wake(token, waker) => {
                waker.wake_by_ref();
                drop(self.with(|state| state.completions.restore_waker(token, waker)));
            }
            Notification::Release(buffer) => drop(buffer),
        });
    }

    /// Wakes the tasks that a call other than `progress` has affected.
    pub fn run_notifications(&self) {
        while let Some(notification) = self.with(|state| state.completions.next_notification()).flatten() {
            self.notify(notification);
        }
    }

    /// Makes progress until `poll` is ready.
    #[inline]
    pub fn block_on<T>(self: &Arc<Self>, mut poll: impl FnMut(&mut task::Context<'_>) -> Poll<T>) -> T {
        self.block(|call| {
            loop {
                match poll(&mut task::Context::from_waker(call.waker())) {
                    Poll::Ready(value) => return value,
                    Poll::Pending => self.progress_until_woken(call),
                }
            }
        })
    }

    /// Not generic, so that the progress loop is compiled once and not for every future.
    fn progress_until_woken(self: &Arc<Self>, call: &mut BlockingCall<'_, State>) {
        call.wait(None, || self.progress());
    }

    /// Makes progress until `finished`, running no handler. This is for destructors.
    pub fn drain_until(&self, mut finished: impl FnMut(&mut State) -> bool) {
        while self.with(&mut finished) == Some(false) {
            let moved = self.with(State::progress_without_upcalls) == Some(true);
            self.run_notifications();
            // The peer may be another worker of this thread.
            if !moved && self.locked().and_then(|locked| locked.assist_others()) != Some(true) {
                thread::sleep(DRAIN_PAUSE);
            }
        }
    }
}

#[cold]
fn inherited() -> Error {
    let text = "this worker belongs to the process that forked; make a new context in the child";
    Error::new(ErrorKind::Closed, text)
}

impl Drop for WorkerInner {
    fn drop(&mut self) {
        // In a forked child even the runtime is the parent's.
        if self.locked().is_none() {
            return;
        }
        #[cfg(feature = "tokio")]
        if let Some(driver) = self.driver.get() {
            driver.abort();
        }
        let limit = Instant::now() + LINGER;
        self.drain_until(|state| !state.completions.has_detached() || Instant::now() > limit);
        if self.with(|state| state.engine.counters().pending_sends > 0) == Some(true) {
            tracing::warn!(
                "a worker was dropped with sends unfinished, which now fail at their receivers; close its endpoints first"
            );
        }
    }
}

/// Returns a handler to the table, even if it panics.
struct RunningHandler<'a> {
    worker: &'a WorkerInner,
    handler: Option<Handler>,
    _depth: Depth,
}

impl RunningHandler<'_> {
    #[inline]
    fn restore(&mut self) {
        if let Some(handler) = self.handler.take() {
            let replaced = self.worker.with(|state| state.handlers.restore(handler));
            tracing::contain(|| drop(replaced));
        }
    }
}

impl Drop for RunningHandler<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.handler.is_some() {
            self.restore();
            // This thread is unwinding, so the messages that waited for the handler fall to one that may be asleep.
            self.worker.signal().raise();
        }
    }
}
