//! Making, connecting and destroying queue pairs. Each takes a card's firmware up to milliseconds, so it is done without the
//! iface's lock, by the async thread.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::rma::{ChannelId, Step};
use crate::Result;
use crate::queue::QueuePair;

/// How long a job is left to the async thread, which gets no core beside a worker that polls under `SCHED_FIFO`.
const HEAD_START: Duration = Duration::from_millis(10);

pub(super) enum Job {
    Make(ChannelId, Step, Box<dyn FnOnce() -> Result<QueuePair> + Send>),
    Destroy(QueuePair),
}

#[derive(Default)]
pub(super) struct Jobs {
    queue: VecDeque<(Instant, Job)>,
    /// Has the async thread run one, if the iface has such a thread.
    pub notify: Option<Box<dyn Fn() + Send>>,
}

impl Jobs {
    pub fn push(&mut self, job: Job) {
        self.queue.push_back((Instant::now(), job));
        if let Some(notify) = &self.notify {
            notify();
        }
    }

    pub fn pop(&mut self) -> Option<Job> {
        self.queue.pop_front().map(|(_, job)| job)
    }

    /// Whether a worker should run the next one itself.
    #[inline]
    pub fn is_overdue(&self) -> bool {
        self.queue.front().is_some_and(|(since, _)| self.notify.is_none() || since.elapsed() >= HEAD_START)
    }
}
