//! What a worker and the progress thread tell each other without the worker's lock.
//!
//! A program that polls only sets a flag now and then, which the thread clears at each sample. The thread stops
//! sampling when nothing can happen without the worker's descriptor becoming readable, so an idle process has no
//! wake-ups. It is then the worker that must have the thread sample again.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;

use super::thread::{Mailbox, ProgressThread};
use super::watch::SHORTEST_INTERVAL;
use super::{Attend, Turn};
use crate::sys::fork;
use crate::transport::Poller;

/// The thread samples the worker.
const AWAKE: u8 = 0;
/// Likewise, but the program has armed the worker, so that any work makes the descriptor readable.
const ARMED: u8 = 1;
/// The thread waits for that, and takes no samples.
const WATCHED: u8 = 2;

pub(in crate::engine) struct Presence {
    heartbeat: Arc<AtomicBool>,
    state: AtomicU8,
    /// A long transfer has begun, so the next samples are due soon.
    is_hurried: AtomicBool,
    descriptor: Poller,
    /// The thread holds this during a turn, so that a worker's end can wait for the turn's.
    worker: Mutex<Option<Arc<dyn Attend>>>,
    /// Absent inside if there can be no thread.
    thread: OnceLock<Option<Arc<Mailbox>>>,
}

/// The worker's side.
impl Presence {
    pub fn new(heartbeat: Arc<AtomicBool>, descriptor: Poller) -> Arc<Self> {
        let (state, is_hurried, worker, thread) = Default::default();
        Arc::new(Self { heartbeat, state, is_hurried, descriptor, worker, thread })
    }

    pub fn set_worker(&self, worker: Arc<dyn Attend>) {
        *self.worker.lock() = Some(worker);
    }

    pub fn register(self: &Arc<Self>, thread: &ProgressThread) {
        // An engine that is not behind a lock cannot be shared with a thread.
        let is_shared = || self.worker.lock().is_some();
        self.thread.get_or_init(|| if is_shared() { thread.add(self.clone()) } else { None });
    }

    /// When this returns, the thread has let go of the worker for good.
    pub fn unregister(self: &Arc<Self>) {
        let worker = self.worker.lock().take();
        drop(worker);
        if let Some(Some(thread)) = self.thread.get() {
            thread.remove(self);
        }
    }

    #[inline]
    pub fn has_thread(&self) -> bool {
        matches!(self.thread.get(), Some(Some(_)))
    }

    pub fn note_armed(&self) {
        let _ = self.state.compare_exchange(AWAKE, ARMED, SeqCst, SeqCst);
    }

    /// Arrivals may no longer make the descriptor readable.
    pub fn note_awake(&self) {
        if self.state.swap(AWAKE, SeqCst) == WATCHED
            && let Some(Some(thread)) = self.thread.get()
        {
            thread.resume_sampling();
        }
    }

    /// Has the thread notice quickly if the program leaves now.
    pub fn hurry(&self) {
        if let Some(Some(thread)) = self.thread.get() {
            self.is_hurried.store(true, Relaxed);
            thread.set_timer(SHORTEST_INTERVAL);
        }
    }

    /// Ends a turn of the thread, with the lock held. So the program's next call is bound to see this.
    pub(super) fn note_attended(&self) {
        self.heartbeat.store(false, Relaxed);
        self.state.store(WATCHED, SeqCst);
    }
}

/// The thread's side.
impl Presence {
    /// Whether the program has polled since this was last asked.
    pub(super) fn take_heartbeat(&self) -> bool {
        self.heartbeat.swap(false, Relaxed)
    }

    pub(super) fn take_hurry(&self) -> bool {
        self.is_hurried.swap(false, Relaxed)
    }

    pub(super) fn watch_if_armed(&self) -> bool {
        self.state.compare_exchange(ARMED, WATCHED, SeqCst, SeqCst).is_ok()
    }

    pub(super) fn stop_watching(&self) {
        let _ = self.state.compare_exchange(WATCHED, AWAKE, SeqCst, SeqCst);
    }

    pub(super) fn is_watched(&self) -> bool {
        self.state.load(SeqCst) == WATCHED
    }

    pub(super) fn attend(&self) -> Option<Turn> {
        // A forked child must not find the worker locked by a thread that it does not have.
        fork::postpone(|| self.worker.try_lock()?.as_ref()?.attend())
    }
}

impl AsFd for Presence {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
