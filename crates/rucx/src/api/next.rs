//! Waiting for something that the worker holds until it is taken.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::budget::Budget;
use super::core::Core;
use super::records::Topic;
use super::state::{State, deadline_exceeded};
use crate::Result;
use rucx_core::{EndpointId, ListenerId, Selector, Token};

/// A function that takes a `T` if there is one, given its argument.
type Take<'a, A, T> = fn(&mut State, &'a Arc<Core>, A) -> Result<Option<T>>;

/// What to look for, and how. These are not closures, so that [`Next`] has a name and needs no allocation.
pub(super) enum Look<'a, T> {
    Arrival(Selector, Take<'a, Selector, T>),
    Inbox(u16, Take<'a, u16, T>),
    Endpoint(EndpointId, Take<'a, EndpointId, T>),
    Stream(EndpointId, &'a mut [u8], fn(&mut State, EndpointId, &mut [u8]) -> Result<Option<T>>),
    Streams(Take<'a, (), T>),
    Listener(ListenerId, Take<'a, ListenerId, T>),
}

impl<'a, T> Look<'a, T> {
    #[inline]
    fn take(&mut self, state: &mut State, core: &'a Arc<Core>) -> Result<Option<T>> {
        if matches!(self, Self::Arrival(..) | Self::Stream(..) | Self::Streams(_)) {
            state.begin_deferred();
        }
        match self {
            Self::Arrival(selector, take) => take(state, core, *selector),
            Self::Inbox(id, take) => take(state, core, *id),
            Self::Endpoint(endpoint, take) => take(state, core, *endpoint),
            Self::Stream(endpoint, room, take) => take(state, *endpoint, room),
            Self::Streams(take) => take(state, core, ()),
            Self::Listener(listener, take) => take(state, core, *listener),
        }
    }

    fn topic(&self) -> Topic {
        match *self {
            Self::Arrival(..) => Topic::Arrivals,
            Self::Inbox(id, _) => Topic::Inbox(id),
            Self::Endpoint(endpoint, _) | Self::Stream(endpoint, ..) => Topic::Endpoint(endpoint),
            Self::Streams(_) => Topic::Streams,
            Self::Listener(listener, _) => Topic::Listener(listener),
        }
    }
}

/// The next `T`: a message, a client, some bytes of a stream, a change of state.
///
/// Await it, [`wait`](Self::wait) for it, or ask whether it is there [`now`](Self::now). Nothing is taken until
/// the moment it is returned, so giving up loses nothing, whether in `select!` or at a deadline.
#[must_use = "nothing happens until you call `.wait()` or `.now()`, or await it"]
pub struct Next<'a, T> {
    core: &'a Arc<Core>,
    look: Look<'a, T>,
    watch: Watch,
    budget: Budget,
}

impl<'a, T> Next<'a, T> {
    #[inline]
    pub(super) fn new(core: &'a Arc<Core>, look: Look<'a, T>) -> Self {
        Self { core, look, watch: Watch::default(), budget: Budget::default() }
    }

    /// Gives up at `deadline`, with [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded).
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.watch.stop(self.core);
        self.watch.deadline = Some(deadline);
        self
    }

    /// Sets the [deadline](Self::deadline) to `timeout` from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        match Instant::now().checked_add(timeout) {
            Some(deadline) => self.deadline(deadline),
            None => self,
        }
    }

    /// Blocks until it is there, making progress on the worker. It spins briefly, then sleeps.
    #[inline]
    pub fn wait(mut self) -> Result<T> {
        self.core.block(|context| self.watch.poll(self.core, &mut self.look, context))
    }

    /// Takes it if it is there, or is after one round of progress. This never blocks.
    pub fn now(mut self) -> Result<Option<T>> {
        let core = self.core;
        let mut take = || core.try_with(|state| self.look.take(state, core));
        match take()? {
            None if core.progress() => take(),
            found => Ok(found),
        }
    }
}

impl<T> Future for Next<'_, T> {
    type Output = Result<T>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let this = self.get_mut();
        this.budget.poll(context, |context| this.watch.poll(this.core, &mut this.look, context))
    }
}

impl<T> Drop for Next<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.watch.stop(self.core);
    }
}

impl<T> fmt::Debug for Next<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").field("deadline", &self.watch.deadline).finish_non_exhaustive()
    }
}

/// A place among the watchers of a topic, taken when a look first finds nothing.
#[derive(Default)]
pub(super) struct Watch {
    token: Option<Token>,
    deadline: Option<Instant>,
}

impl Watch {
    #[inline]
    pub fn poll<'a, T>(
        &mut self,
        core: &'a Arc<Core>,
        look: &mut Look<'a, T>,
        context: &mut Context<'_>,
    ) -> Poll<Result<T>> {
        let mut old_waker = None;
        let found = core.try_with(|state| {
            let found = look.take(state, core)?;
            if found.is_none() {
                let token = self.join(state, look.topic())?;
                old_waker = state.records.register(token, context.waker());
            }
            Ok(found)
        });
        let Some(result) = found.transpose() else { return Poll::Pending };
        self.stop(core);
        Poll::Ready(result)
    }

    fn join(&mut self, state: &mut State, topic: Topic) -> Result<Token> {
        let token = *self.token.get_or_insert_with(|| {
            let token = state.records.open(None);
            if let Some(deadline) = self.deadline {
                state.set_deadline(token, deadline);
            }
            token
        });
        if state.records.get(token).overdue {
            return Err(deadline_exceeded());
        }
        if topic == Topic::Arrivals {
            state.engine.watch_arrivals();
        }
        state.records.watch(token, topic);
        Ok(token)
    }

    #[inline]
    pub fn stop(&mut self, core: &Core) {
        if let Some(token) = self.token.take() {
            core.tidy(|state| state.records.release(token));
        }
    }
}
