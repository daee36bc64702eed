//! A send queue: work is staged, posted in batches, and retired in order.
//!
//! Small sends go inline and give their buffer back at once. Only the last request of a batch asks
//! for a completion, and only if someone waits for it; that completion retires all before it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use super::post::{BATCH, Request};
use super::{Payload, QueuePair, Role, Work, WrId};
use crate::memory::Buffer;
use crate::{Error, Result};

/// What several send queues share.
pub(crate) struct SendResources {
    pub buffers: Vec<Buffer>,
    /// How many more requests the completion queue could report, were they all to fail at once.
    pub room: usize,
    /// Below this much room every batch asks for a completion, so that idle queues cannot hold it all.
    pub low_room: usize,
}

impl SendResources {
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.room > 0 && !self.buffers.is_empty()
    }

    /// Takes back the room and the buffers of requests that the device is done with.
    #[inline]
    fn reclaim(&mut self, requests: impl Iterator<Item = Work>, mut done: impl FnMut(&Payload)) {
        for work in requests {
            self.room += 1;
            done(&work.payload);
            self.recycle(work.payload);
        }
    }

    #[inline]
    fn recycle(&mut self, payload: Payload) {
        if let Payload::Buffer(buffer) = payload {
            self.buffers.push(buffer);
        }
    }
}

pub(crate) struct SendQueue {
    pub pair: QueuePair,
    role: Role,
    generation: u32,
    /// Oldest first: what was posted, then what is staged.
    work: VecDeque<Work>,
    /// The serial number of the oldest work.
    oldest: u32,
    staged: usize,
    /// How many have been posted since the last that will have a completion.
    unsignalled: usize,
    /// For how long a completion has been due, with none coming.
    stalled: Option<Duration>,
    post_error: Option<Error>,
}

fn next_generation() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Relaxed) % WrId::GENERATIONS
}

impl SendQueue {
    pub fn new(pair: QueuePair, role: Role) -> Self {
        let (generation, work) = (next_generation(), VecDeque::new());
        Self {
            pair,
            role,
            generation,
            work,
            oldest: 0,
            staged: 0,
            unsignalled: 0,
            stalled: None,
            post_error: None,
        }
    }

    /// What its completions have in their `wr_id`.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn inline_size(&self) -> usize {
        self.pair.inline_size
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.work.len() >= self.pair.depth
    }

    pub fn len(&self) -> usize {
        self.work.len()
    }

    /// Whether the last work that was posted will have no completion.
    pub fn ends_unsignalled(&self) -> bool {
        self.unsignalled > 0
    }

    /// Whether there is room for one more request, here and in `resources`, and a buffer for it.
    #[inline]
    pub fn is_ready(&self, resources: &SendResources) -> bool {
        !self.is_full() && resources.is_ready()
    }

    /// Adds `work` to the next batch. The queue must be [ready](Self::is_ready).
    #[inline]
    pub fn stage(&mut self, work: Work, resources: &mut SendResources) {
        resources.room -= 1;
        self.work.push_back(work);
        self.staged += 1;
        if self.staged == BATCH {
            self.post_batch(resources);
        }
    }

    /// Posts what is staged. After an error the queue is of no more use until it is cleared.
    #[inline]
    pub fn post(&mut self, resources: &mut SendResources) -> Result<()> {
        if self.staged > 0 {
            self.post_batch(resources);
        }
        self.post_error.clone().map_or(Ok(()), Err)
    }

    fn post_batch(&mut self, resources: &mut SendResources) {
        let (count, is_short) =
            (std::mem::take(&mut self.staged), self.is_full() || resources.room < resources.low_room);
        let Self { ref pair, role, generation, oldest, ref mut unsignalled, .. } = *self;
        let (start, end, mut is_awaited) = (self.work.len() - count, self.work.len(), is_short);
        let requests = (start..).zip(self.work.range(start..)).map(|(index, work)| {
            *unsignalled += 1;
            is_awaited |= !work.is_unawaited(pair.inline_size) || *unsignalled >= BATCH;
            let is_signalled = pair.is_unordered || work.is_long() || (is_awaited && index + 1 == end);
            if is_signalled {
                *unsignalled = 0;
            }
            let serial = oldest.wrapping_add(index as u32);
            Request { work, id: WrId::Send { role, generation, serial }.id(), is_signalled }
        });
        if self.post_error.is_none() {
            // SAFETY: what the requests point to stays in `work`, or with its transfer, until they are retired.
            self.post_error = unsafe { pair.post_sends(requests) }.err();
        }
        for work in self.work.range_mut(start..) {
            if work.is_message() && work.is_inline(self.pair.inline_size) {
                resources.recycle(std::mem::replace(&mut work.payload, Payload::None));
            }
        }
    }

    /// Takes back the work that the completion of `serial` proves to be over, showing `done` each payload.
    #[inline]
    pub fn retire(&mut self, serial: u32, resources: &mut SendResources, done: impl FnMut(&Payload)) {
        let index = serial.wrapping_sub(self.oldest) as usize;
        if index >= self.work.len() - self.staged {
            return;
        }
        let mut count = index + 1;
        if self.pair.is_unordered {
            self.work[index].is_done = true;
            count = self.work.iter().take_while(|work| work.is_done).count();
        }
        (self.oldest, self.stalled) = (self.oldest.wrapping_add(count as u32), None);
        resources.reclaim(self.work.drain(..count), done);
    }

    /// Lets `elapsed` pass, and returns for how long a completion has been due. With `excuses_messages`, the wait does
    /// not count while the peer may merely have no receive for one.
    pub fn stall(&mut self, elapsed: Duration, excuses_messages: bool) -> Duration {
        let is_due = self.work.len() - self.staged > self.unsignalled
            && !(excuses_messages && self.work.iter().any(Work::is_message));
        self.stalled = is_due.then(|| self.stalled.map_or(Duration::ZERO, |stalled| stalled + elapsed));
        self.stalled.unwrap_or_default()
    }

    /// Gives back what the work holds, after the queue pair was reset.
    pub fn clear(&mut self, resources: &mut SendResources) {
        resources.reclaim(self.work.drain(..), |_| {});
        (self.generation, self.staged, self.unsignalled, self.post_error) = (next_generation(), 0, 0, None);
    }

    /// Gives back what the work holds, once the device is done with it.
    pub fn into_pair(self, resources: &mut SendResources) -> QueuePair {
        resources.reclaim(self.work.into_iter(), |_| {});
        self.pair
    }

    /// Frees the memory that a burst left behind.
    pub fn shrink(&mut self) {
        self.work.shrink_to(BATCH);
    }
}

impl AsRef<QueuePair> for SendQueue {
    fn as_ref(&self) -> &QueuePair {
        &self.pair
    }
}
