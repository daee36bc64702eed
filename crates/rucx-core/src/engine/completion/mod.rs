//! What the Rust API and Python build on: a table of completions, and one way to block on a worker.
//!
//! A binding keeps its state, with an [`Engine`] and a [`Completions`] in it, in a [`SharedEngine`]. Only the
//! binding's own progress call moves events into the table. Whoever else makes progress inside the engine leaves them
//! queued and makes the descriptor readable, which ends a sleep here.

mod sleep;
mod table;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix_futex_sync::Mutex;

use self::sleep::Sleepers;
pub use self::sleep::{BlockingCall, POLLS_PER_CLOCK_READ, SPIN_TIME};
pub use self::table::{Completions, Notification};
use super::{Context, Engine, Locked, Registered};
use crate::connect::Signal;
use crate::{Error, Result};

/// A binding's state around its engine.
pub trait Binding: AsMut<Engine> + Send + 'static {
    /// Like [`Engine::arm`], but also `false` while the binding has work of its own.
    fn arm(&mut self) -> bool;
}

/// A binding's state behind the worker's lock, and what threads need in order to sleep with that lock released.
pub struct SharedEngine<S: Binding> {
    locked: Registered<S>,
    context: Context,
    signal: Signal,
    /// A duplicate of the engine's descriptor, which can be borrowed without the lock.
    descriptor: OwnedFd,
    /// Whoever holds this never waits for the worker's lock.
    sleepers: Mutex<Sleepers>,
}

impl<S: Binding> SharedEngine<S> {
    /// Makes a worker, and has `bind` build the state around it.
    pub fn new(context: &Context, bind: impl FnOnce(Engine) -> S) -> Result<Self> {
        let engine = Engine::new(context, Default::default())?;
        let descriptor = engine.as_fd().try_clone_to_owned();
        Ok(Self {
            descriptor: descriptor.map_err(|error| Error::system("making a worker", error))?,
            signal: engine.signal(),
            context: context.clone(),
            locked: Locked::register(bind(engine)),
            sleepers: Mutex::default(),
        })
    }

    /// The context that the worker was made from.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// See [`Engine::signal`].
    pub fn signal(&self) -> &Signal {
        &self.signal
    }

    /// The lock, except in a forked child. There a thread that no longer exists may hold it, and the links are
    /// still the parent's.
    #[inline]
    pub fn locked(&self) -> Option<&Locked<S>> {
        if self.context.is_inherited() { None } else { Some(&self.locked) }
    }

    /// Runs `body` with the lock held. In a forked child it does nothing.
    #[inline(always)]
    pub fn with<R>(&self, body: impl FnOnce(&mut S) -> R) -> Option<R> {
        Some(self.locked()?.with(
            #[inline(always)]
            |guard| body(&mut guard.borrow()),
        ))
    }
}

/// The descriptor to sleep on after [`SharedEngine::arm_for_event_loop`].
impl<S: Binding> AsFd for SharedEngine<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
