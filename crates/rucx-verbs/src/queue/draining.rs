//! Queue pairs on their way out.
//!
//! One that shares its receives may hold some that it has not completed, and destroying it would lose those. So it
//! enters the error state, and is kept until its last-WQE event has come and the completions before that were polled.

use std::time::{Duration, Instant};

use super::QueuePair;

/// Soft-RoCE raises no such event before Linux 6.5, and neither does a device that has failed.
const DEADLINE: Duration = Duration::from_secs(2);

struct Entry<T> {
    owner: T,
    since: Instant,
    is_drained: bool,
}

/// Each `T` owns a queue pair.
pub(crate) struct Draining<T>(Vec<Entry<T>>);

impl<T: AsRef<QueuePair>> Draining<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Stops the queue pair's traffic at once.
    pub fn push(&mut self, owner: T) {
        owner.as_ref().set_error_state();
        self.0.push(Entry { owner, since: Instant::now(), is_drained: false });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes those that the device is done with. The completion queue has been emptied since the last call.
    pub fn poll(&mut self, now: Instant) -> Vec<T> {
        let drained = self.0.extract_if(.., |entry| entry.is_drained).map(|entry| entry.owner).collect();
        if let Some(first) = self.0.first() {
            first.owner.as_ref().completions.device.handle_events();
        }
        for entry in &mut self.0 {
            entry.is_drained = entry.owner.as_ref().has_reached_last_wqe() || now >= entry.since + DEADLINE;
        }
        drained
    }
}

impl AsRef<QueuePair> for QueuePair {
    fn as_ref(&self) -> &Self {
        self
    }
}
