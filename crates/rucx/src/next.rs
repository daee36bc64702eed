//! Waiting for something that the worker holds until it is taken.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rucx_core::{EndpointId, ListenerId, Selector, Token};

use crate::Result;
use crate::progress::{State, WaitQueue, WorkerInner, deadline_exceeded};
use crate::runtime::coop::Yielder;

/// A function that takes a `T` if there is one, given its argument.
type Take<'a, A, T> = fn(&mut State, &'a Arc<WorkerInner>, A) -> Result<Option<T>>;

/// What to take, and how. These are not closures, so that [`Next`] has a name and needs no allocation.
pub(crate) enum Query<'a, T> {
    Unexpected(Selector, Take<'a, Selector, T>),
    Active(u16, Take<'a, u16, T>),
    Endpoint(EndpointId, Take<'a, EndpointId, T>),
    Stream(EndpointId, &'a mut [u8], fn(&mut State, EndpointId, &mut [u8]) -> Result<Option<T>>),
    Streams(Take<'a, (), T>),
    Listener(ListenerId, Take<'a, ListenerId, T>),
    Reply((EndpointId, u64), Take<'a, (EndpointId, u64), T>),
}

impl<'a, T> Query<'a, T> {
    #[inline]
    fn take(&mut self, state: &mut State, worker: &'a Arc<WorkerInner>) -> Result<Option<T>> {
        // A delayed receive is older than this call, so it must get the message first.
        if matches!(self, Self::Unexpected(..) | Self::Stream(..) | Self::Streams(_)) {
            state.post_delayed();
        }
        match self {
            Self::Unexpected(selector, take) => take(state, worker, *selector),
            Self::Active(id, take) => take(state, worker, *id),
            Self::Endpoint(endpoint, take) => take(state, worker, *endpoint),
            Self::Stream(endpoint, buffer, take) => take(state, *endpoint, buffer),
            Self::Streams(take) => take(state, worker, ()),
            Self::Listener(listener, take) => take(state, worker, *listener),
            Self::Reply(call, take) => take(state, worker, *call),
        }
    }

    fn wait_queue(&self) -> WaitQueue {
        match *self {
            Self::Unexpected(..) => WaitQueue::Unexpected,
            Self::Active(id, _) => WaitQueue::Active(id),
            Self::Endpoint(endpoint, _) | Self::Stream(endpoint, ..) => WaitQueue::Endpoint(endpoint),
            Self::Streams(_) => WaitQueue::Streams,
            Self::Listener(listener, _) => WaitQueue::Listener(listener),
            Self::Reply((_, number), _) => WaitQueue::Reply(number),
        }
    }
}

/// The next `T`: a message, a client, some bytes of a stream, a change of state.
///
/// Await it, [`wait`](Self::wait) for it, or ask whether it is there [`now`](Self::now). Nothing is taken until
/// the moment it is returned, so giving up loses nothing, whether in `select!` or at a deadline.
#[must_use = "nothing happens until you call `.wait()` or `.now()`, or await it"]
pub struct Next<'a, T> {
    worker: &'a Arc<WorkerInner>,
    query: Query<'a, T>,
    waiter: Waiter,
    yielder: Yielder,
}

impl<'a, T> Next<'a, T> {
    #[inline]
    pub(crate) fn new(worker: &'a Arc<WorkerInner>, query: Query<'a, T>) -> Self {
        Self { worker, query, waiter: Waiter::default(), yielder: Yielder::default() }
    }

    /// Gives up at `deadline`, with [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded).
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.waiter.set_deadline(self.worker, deadline);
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
        self.worker.block_on(|context| self.waiter.poll(self.worker, &mut self.query, context))
    }

    /// Takes it if it is there, or is after one round of progress. This never blocks.
    pub fn now(mut self) -> Result<Option<T>> {
        let worker = self.worker;
        let mut take = || worker.try_with(|state| self.query.take(state, worker));
        match take()? {
            None if worker.progress() => take(),
            found => Ok(found),
        }
    }
}

impl<T> Future for Next<'_, T> {
    type Output = Result<T>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let this = self.get_mut();
        this.yielder.poll(context, |context| this.waiter.poll(this.worker, &mut this.query, context))
    }
}

impl<T> Drop for Next<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.waiter.leave(self.worker);
    }
}

impl_debug!(Next<'_, T> where [T], |this| deadline: this.waiter.deadline);

/// A slot in a wait queue, taken when a query first finds nothing.
#[derive(Default)]
pub(crate) struct Waiter {
    token: Option<Token>,
    deadline: Option<Instant>,
}

impl Waiter {
    pub fn set_deadline(&mut self, worker: &WorkerInner, deadline: Instant) {
        // If it has been polled, its slot has the old deadline.
        self.leave(worker);
        self.deadline = Some(deadline);
    }

    #[inline]
    pub fn poll<'a, T>(
        &mut self,
        worker: &'a Arc<WorkerInner>,
        query: &mut Query<'a, T>,
        context: &mut Context<'_>,
    ) -> Poll<Result<T>> {
        // Declared here so that it is dropped with the lock released.
        let mut old_waker = None;
        let found = worker.try_with(|state| {
            let found = query.take(state, worker)?;
            if found.is_none() {
                let token = self.enqueue(state, query.wait_queue())?;
                old_waker = state.completions.register(token, context.waker());
            }
            Ok(found)
        });
        let Some(result) = found.transpose() else { return Poll::Pending };
        self.leave(worker);
        Poll::Ready(result)
    }

    fn enqueue(&mut self, state: &mut State, queue: WaitQueue) -> Result<Token> {
        let token = *self.token.get_or_insert_with(|| {
            let token = state.completions.insert(None);
            state.set_deadline(token, self.deadline);
            token
        });
        if state.completions.is_overdue(token) {
            return Err(deadline_exceeded());
        }
        // The engine reports an unexpected message only on request, and then only once.
        if queue == WaitQueue::Unexpected {
            state.engine.watch_arrivals();
        }
        state.completions.enqueue(token, queue);
        Ok(token)
    }

    #[inline]
    pub fn leave(&mut self, worker: &WorkerInner) {
        if let Some(token) = self.token.take() {
            worker.with(|state| state.completions.remove(token));
        }
    }
}
