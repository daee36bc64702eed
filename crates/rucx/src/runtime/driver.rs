//! The Tokio task that makes progress on a worker. It spins briefly, then sleeps on the descriptor.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Instant;

use rucx_core::completion::{POLLS_PER_CLOCK_READ, SPIN_TIME};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use crate::progress::WorkerInner;
use crate::{Context, Error, ErrorKind, Result, SharedWorker};

impl Context {
    /// Makes a worker, and spawns a task on the current Tokio runtime that makes progress on it for as long as
    /// it or any of its endpoints lives. Handlers run in that task.
    ///
    /// # Panics
    /// If the runtime was built without I/O.
    pub fn tokio_worker(&self) -> Result<SharedWorker> {
        let runtime = Handle::try_current().map_err(|_| {
            Error::new(ErrorKind::Unsupported, "`tokio_worker` must be called inside a Tokio runtime")
        })?;
        let worker = self.shared_worker()?;
        let descriptor =
            register(&worker).map_err(|error| Error::system("giving a worker to Tokio", error))?;
        let task = runtime.spawn(drive(Arc::downgrade(&worker.inner), descriptor));
        worker.inner.driver.get_or_init(|| task.abort_handle());
        Ok(worker)
    }
}

#[expect(unsafe_code, reason = "Tokio cannot know that a descriptor is owned")]
fn register(worker: &SharedWorker) -> io::Result<AsyncFd<OwnedFd>> {
    let descriptor = worker.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open and the same for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

async fn drive(worker: Weak<WorkerInner>, descriptor: AsyncFd<OwnedFd>) {
    // The worker is not kept alive during a sleep. Dropping it aborts this task.
    while let Some(worker) = worker.upgrade() {
        spin(worker).await;
        match descriptor.readable().await {
            Ok(mut readiness) => readiness.clear_ready(),
            Err(_) => return,
        }
    }
}

/// Makes progress until the worker is idle and armed, or has no other owner.
async fn spin(worker: Arc<WorkerInner>) {
    let mut busy_at = Instant::now();
    while Arc::strong_count(&worker) > 1 {
        // A handler's or a subscriber's panic has been reported by the hook, and must not stop the worker.
        if tracing::contain(|| (0..POLLS_PER_CLOCK_READ).any(|_| worker.progress())).unwrap_or(true) {
            busy_at = Instant::now();
        } else if busy_at.elapsed() > SPIN_TIME && worker.arm_for_event_loop() {
            return;
        }
        tokio::task::yield_now().await;
    }
}
