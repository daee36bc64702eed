//! Workers, and the ways to make one progress.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::operation::OpArgs;
use crate::progress::WorkerInner;
use crate::{Address, Context, Counters, Request, Result};

impl Context {
    /// Makes a worker for one thread.
    pub fn worker(&self) -> Result<Worker> {
        let inner = WorkerInner::new(self)?;
        let signal = Signal { raised: Arc::default(), doorbell: inner.signal().clone() };
        Ok(Worker { inner, signal, _not_sync: PhantomData })
    }

    /// Makes a worker that threads can share.
    pub fn shared_worker(&self) -> Result<SharedWorker> {
        self.worker().map(SharedWorker::from)
    }
}

/// One party to communication: it has an address, endpoints, and the messages that have come for it.
///
/// Nothing moves unless someone makes progress on the worker. Every blocking call does, and so do
/// [`block_on`](Self::block_on), [`progress`](Self::progress) and the `tokio` driver.
///
/// A worker is fastest when one thread at a time uses it, so it can be moved to another thread but not shared
/// with one. Threads that mean to share one use a [`SharedWorker`].
///
/// ```compile_fail,E0277
/// let worker = rucx::Context::new().unwrap().worker().unwrap();
/// std::thread::scope(|scope| {
///     scope.spawn(|| worker.progress());
/// });
/// ```
///
/// Dropping it drops its handlers; its endpoints, listeners and operations go on working. The last of them to
/// be dropped waits up to a second for closes and detached operations to end.
pub struct Worker {
    pub(crate) inner: Arc<WorkerInner>,
    signal: Signal,
    _not_sync: PhantomData<Cell<()>>,
}

impl Worker {
    /// What peers need in order to [connect](Self::connect). Whoever has it can, so keep it from strangers.
    pub fn address(&self) -> Result<Address> {
        self.inner.try_with(|state| state.engine.address())
    }

    /// The context that the worker was made from.
    pub fn context(&self) -> &Context {
        &self.inner.context
    }

    /// Totals over all the endpoints that the worker has had, and the depths of its queues.
    pub fn counters(&self) -> Counters {
        self.inner.with(|state| state.engine.counters()).unwrap_or_default()
    }

    /// [Flushes](crate::Endpoint::flush) every endpoint.
    pub fn flush(&self) -> Request<'_, ()> {
        Request::new(&self.inner, OpArgs::FlushAll, ())
    }

    /// On each endpoint, puts, gets and atomics that begin after this take effect after those that began before.
    pub fn fence(&self) {
        self.inner.with(|state| state.engine.fence());
    }

    /// Runs a future to its end on this thread, making progress on the worker. It spins briefly, then sleeps.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        // Inside a Tokio task, nothing would renew the budget until this returns.
        let mut future = pin!(tokio::task::coop::unconstrained(async { future.await }));
        self.inner.block_on(|context| future.as_mut().poll(context))
    }

    /// Moves operations on, runs handlers and wakes futures, without blocking. Returns whether anything happened.
    #[inline]
    pub fn progress(&self) -> bool {
        self.inner.progress()
    }

    /// Sleeps until there may be [progress](Self::progress) to make, or the [signal](Self::signal) is raised.
    pub fn wait(&self) {
        self.sleep(None);
    }

    /// Like [`wait`](Self::wait), for at most `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) {
        self.sleep(Some(timeout));
    }

    fn sleep(&self, timeout: Option<Duration>) {
        self.inner.sleep(timeout, || self.signal.raised.load(SeqCst));
        self.signal.raised.store(false, SeqCst);
    }

    /// Prepares to sleep on the worker's [descriptor](AsFd) in an event loop of your own; a worker can have one.
    ///
    /// On `true` the descriptor becomes readable once there is progress to make. On `false` there is some now,
    /// or the signal was raised: make progress, and arm again.
    #[must_use = "after `false` the descriptor may never become readable"]
    pub fn arm(&self) -> bool {
        // Arming resets the doorbell, so the flag is read afterwards: a raise in between is then not lost.
        let armed = self.inner.arm_for_event_loop();
        !self.signal.raised.swap(false, SeqCst) && armed
    }

    /// A handle by which any thread can end a [`wait`](Self::wait), or make the descriptor readable.
    pub fn signal(&self) -> Signal {
        self.signal.clone()
    }
}

/// The descriptor to sleep on after [`Worker::arm`].
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl AsRawFd for Worker {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Handlers often own endpoints, which would keep them alive in turn.
        drop(self.inner.with(|state| state.handlers.remove_all()));
    }
}

impl_debug!(Worker);

/// A [`Worker`] that can be cloned, and used by any number of threads and tasks at once. It has all of a
/// worker's methods.
#[derive(Clone, Debug)]
pub struct SharedWorker(Arc<Shareable>);

#[derive(Debug)]
struct Shareable(Worker);

// SAFETY: every field of a worker is `Sync`, but for the marker that only asks callers to choose sharing.
#[expect(unsafe_code, reason = "lifts the marker")]
unsafe impl Sync for Shareable
where
    WorkerInner: Sync,
    Signal: Sync,
{
}

impl From<Worker> for SharedWorker {
    fn from(worker: Worker) -> Self {
        Self(Arc::new(Shareable(worker)))
    }
}

impl Deref for SharedWorker {
    type Target = Worker;

    #[inline]
    fn deref(&self) -> &Worker {
        &self.0.0
    }
}

impl AsFd for SharedWorker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl AsRawFd for SharedWorker {
    fn as_raw_fd(&self) -> RawFd {
        self.0.0.as_raw_fd()
    }
}

/// Wakes a worker from any thread.
#[derive(Clone)]
pub struct Signal {
    /// Blocking calls consume the doorbell too, so this remembers that it was rung for the caller.
    raised: Arc<AtomicBool>,
    doorbell: rucx_core::Signal,
}

impl Signal {
    /// Ends the worker's present [`wait`](Worker::wait), or else its next one. Likewise it makes the descriptor
    /// readable, and the next [`arm`](Worker::arm) return `false`.
    pub fn raise(&self) {
        self.raised.store(true, SeqCst);
        self.doorbell.raise();
    }
}

impl_debug!(Signal);
