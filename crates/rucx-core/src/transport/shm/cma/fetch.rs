//! Large messages that are being copied straight from their sender's memory.
//!
//! A fetch owns its buffer and outlives its link, since the buffer may not go back to the user
//! while the sender could still write into it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::initiator::{ASSISTING, LONGEST_PAUSE};
use super::peer::CmaPeer;
use super::transfer::{TransferClaim, TransferState};
use crate::buffer::Buffer;
use crate::memory::DirectPeer;
use crate::sys::fork::Birth;
use crate::sys::process::{BATCH_RUNS, Batch, Source};
use crate::transport::{FetchId, Fetched, Receiver};

/// A running sender is seldom this late with its chunk, so it is worth asking the kernel whether it is stopped.
const FIRST_PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct PendingFetch {
    pub id: FetchId,
    pub link: usize,
    pub claim: TransferClaim,
    pub sender: Arc<CmaPeer>,
    /// The message, in the sender's memory.
    pub source: Source,
    pub buffer: Buffer,
    /// Why the copy was given up.
    pub failure: Option<Fetched>,
    /// While only the sender's chunk is left: when to check on the sender, and the pause that ends then.
    pub next_check: Option<(Instant, Duration)>,
}

impl PendingFetch {
    /// Claims the next chunk, and returns its address in the sender and its room.
    fn next_chunk(&mut self) -> Option<(u64, &mut [u8])> {
        let range = self.claim.next_chunk()?;
        let address = self.source.address.wrapping_add(range.start as u64);
        Some((address, self.buffer.as_mut_slice()?.get_mut(range)?))
    }

    fn abort(&mut self, why: Fetched) {
        self.failure.get_or_insert(why);
        self.claim.close();
    }

    fn outcome(&mut self) -> Option<Fetched> {
        match self.claim.state() {
            TransferState::Unclaimed => self.failure,
            TransferState::SenderWriting => {
                self.watch_sender();
                None
            }
            TransferState::Finished => self.failure.or(Some(Fetched::Done)),
            // The sender has its buffer back and may have unmapped it, so a fault means nothing.
            TransferState::Revoked => Some(Fetched::Failed),
        }
    }

    /// Takes the last chunk back from a sender that is stopped or gone.
    fn watch_sender(&mut self) {
        let now = Instant::now();
        let (due, pause) = *self.next_check.get_or_insert((now + FIRST_PAUSE, FIRST_PAUSE));
        if now < due {
            return;
        }
        let pause = (pause * 2).min(LONGEST_PAUSE);
        self.next_check = Some((now + pause, pause));
        // A sender that is only slow keeps its call, which serves other messages too.
        if !self.sender.initiator.may_be_copying() {
            self.claim.take_back(|| self.sender.initiator.try_revoke(ASSISTING));
        }
    }

    /// Whether it has waited so long for the sender's chunk that the worker may as well sleep.
    fn is_stalled(&self) -> bool {
        self.next_check.is_some_and(|(_, pause)| pause > FIRST_PAUSE)
            && self.claim.state() == TransferState::SenderWriting
    }
}

pub(crate) struct Fetches {
    queue: VecDeque<PendingFetch>,
    birth: Birth,
}

impl Fetches {
    pub fn new() -> Self {
        Self { queue: VecDeque::new(), birth: Birth::now() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn has_work(&self) -> bool {
        !self.queue.iter().all(PendingFetch::is_stalled)
    }

    /// A sender that ends its chunk does not ring, and neither does one that is stopped.
    pub fn longest_sleep(&self) -> Option<Duration> {
        (!self.is_empty()).then_some(FIRST_PAUSE)
    }

    pub fn push(&mut self, fetch: PendingFetch) {
        self.queue.push_back(fetch);
    }

    /// Copies a little, and reports the fetches that are over. Returns whether it did either.
    pub fn advance(&mut self, receiver: &mut impl Receiver) -> bool {
        let (mut visited, mut moved) = self.copy();
        let mut index = 0;
        while index < visited {
            if let Some(outcome) = self.queue[index].outcome()
                && let Some(fetch) = self.queue.remove(index)
            {
                receiver.fetched(fetch.id, fetch.buffer, outcome);
                (visited, moved) = (visited - 1, true);
            } else {
                index += 1;
            }
        }
        moved
    }

    /// Copies a chunk of each of the oldest fetches from one sender. Returns how far into the queue it has
    /// looked, and whether it found any.
    fn copy(&mut self) -> (usize, bool) {
        let unclaimed = |fetch: &PendingFetch| fetch.claim.state() == TransferState::Unclaimed;
        let Some(first) = self.queue.iter().position(unclaimed) else { return (self.queue.len(), false) };
        let (link, sender) = (self.queue[first].link, self.queue[first].sender.clone());
        let (mut batch, mut end) = (Batch::<&mut [u8]>::new(), first);
        let mut owners = [0; BATCH_RUNS];
        for fetch in self.queue.range_mut(first..).take_while(|fetch| fetch.link == link).take(2 * BATCH_RUNS)
        {
            if let Some((address, room)) = fetch.next_chunk() {
                owners[batch.len()] = end;
                batch.push(address, room);
            }
            end += 1;
            if batch.is_full() {
                break;
            }
        }
        match sender.copy(|process| batch.read(process)) {
            Ok(0) => {}
            Ok(faulted) => {
                for run in (0..BATCH_RUNS).filter(|run| faulted >> run & 1 == 1) {
                    let fetch = &mut self.queue[owners[run]];
                    fetch.abort(sender.fault_outcome(fetch.source.address, fetch.source.length));
                }
            }
            Err(_) => self.queue.range_mut(first..end).for_each(|fetch| fetch.abort(Fetched::Failed)),
        }
        (end, true)
    }

    pub fn abort(&mut self, link: usize) {
        for fetch in self.queue.iter_mut().filter(|fetch| fetch.link == link) {
            fetch.abort(Fetched::Failed);
        }
    }
}

impl Drop for Fetches {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        // The buffers are about to be freed, so no sender may still be writing to one.
        self.queue.iter().for_each(|fetch| fetch.claim.close());
        for fetch in &self.queue {
            if fetch.claim.state() == TransferState::SenderWriting {
                fetch.sender.initiator.revoke(ASSISTING);
            }
        }
    }
}
