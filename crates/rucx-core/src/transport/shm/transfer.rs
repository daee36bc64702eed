//! Large messages that are being copied straight from a neighbour's memory.
//!
//! A transfer owns its buffer and outlives its link, since the buffer may not go back to the user
//! while the sender could still write into it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::guest::{HELPING, LONGEST_PAUSE};
use super::link::CmaPeer;
use super::ticket::{Claim, Standing};
use crate::buffer::Buffer;
use crate::sys::fork::Birth;
use crate::sys::process::{BATCH_RUNS, Batch, Source};
use crate::transport::{FetchId, Fetched, Receiver};

/// A running sender is seldom this late with its chunk, so it is worth asking the kernel whether it is stopped.
const FIRST_PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Transfer {
    id: FetchId,
    pub link: usize,
    claim: Claim,
    pub reach: Arc<CmaPeer>,
    /// The message, in the sender's memory.
    source: Source,
    buffer: Buffer,
    /// Why the copy was given up.
    failure: Option<Fetched>,
    /// While only the sender's chunk is left: when to look at the sender, and the pause that ends then.
    next_look: Option<(Instant, Duration)>,
}

impl Transfer {
    pub fn new(
        id: FetchId,
        link: usize,
        claim: Claim,
        reach: Arc<CmaPeer>,
        source: Source,
        buffer: Buffer,
    ) -> Self {
        Self { id, link, claim, reach, source, buffer, failure: None, next_look: None }
    }

    /// Claims the next chunk, and returns its address in the sender and its room.
    fn next_chunk(&mut self) -> Option<(u64, &mut [u8])> {
        let range = self.claim.next()?;
        let address = self.source.address.wrapping_add(range.start as u64);
        Some((address, self.buffer.as_mut_slice()?.get_mut(range)?))
    }

    fn give_up(&mut self, why: Fetched) {
        self.failure.get_or_insert(why);
        self.claim.close();
    }

    fn outcome(&mut self) -> Option<Fetched> {
        match self.claim.standing() {
            Standing::Unclaimed => self.failure,
            Standing::SenderWriting => {
                self.watch_sender();
                None
            }
            Standing::Finished => self.failure.or(Some(Fetched::Done)),
            // The sender has its buffer back and may have unmapped it, so a fault means nothing.
            Standing::Revoked => Some(Fetched::Failed),
        }
    }

    /// Takes the last chunk back from a sender that is stopped or gone.
    fn watch_sender(&mut self) {
        let now = Instant::now();
        let (due, pause) = *self.next_look.get_or_insert((now + FIRST_PAUSE, FIRST_PAUSE));
        if now < due {
            return;
        }
        let pause = (pause * 2).min(LONGEST_PAUSE);
        self.next_look = Some((now + pause, pause));
        // A sender that is only slow keeps its call, which serves other messages too.
        if self.reach.initiator.may_be_copying() {
            return;
        }
        self.claim.refuse_help();
        if self.reach.initiator.try_expel(HELPING) {
            self.claim.take_back();
        }
    }

    /// Whether it has waited so long for the sender's chunk that the worker may as well sleep.
    fn is_stalled(&self) -> bool {
        self.next_look.is_some_and(|(_, pause)| pause > FIRST_PAUSE)
            && matches!(self.claim.standing(), Standing::SenderWriting)
    }
}

pub(super) struct Transfers {
    queue: VecDeque<Transfer>,
    birth: Birth,
}

impl Transfers {
    pub fn new() -> Self {
        Self { queue: VecDeque::new(), birth: Birth::now() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn has_work(&self) -> bool {
        !self.queue.iter().all(Transfer::is_stalled)
    }

    pub fn oldest(&self) -> Option<&Transfer> {
        self.queue.front()
    }

    pub fn push(&mut self, transfer: Transfer) {
        self.queue.push_back(transfer);
    }

    /// Copies a little, and reports the transfers that are over. Returns whether it did either.
    pub fn advance(&mut self, receiver: &mut impl Receiver) -> bool {
        let (mut looked_at, mut moved) = self.copy();
        let mut index = 0;
        while index < looked_at {
            if let Some(outcome) = self.queue[index].outcome()
                && let Some(transfer) = self.queue.remove(index)
            {
                receiver.fetched(transfer.id, transfer.buffer, outcome);
                (looked_at, moved) = (looked_at - 1, true);
            } else {
                index += 1;
            }
        }
        moved
    }

    /// Copies a chunk of each of the oldest transfers from one sender. Returns how far into the queue it has
    /// looked, and whether it found any.
    fn copy(&mut self) -> (usize, bool) {
        let unclaimed = |transfer: &Transfer| matches!(transfer.claim.standing(), Standing::Unclaimed);
        let Some(first) = self.queue.iter().position(unclaimed) else { return (self.queue.len(), false) };
        let (link, reach) = (self.queue[first].link, self.queue[first].reach.clone());
        let (mut batch, mut end) = (Batch::<&mut [u8]>::new(), first);
        let mut owners = [0; BATCH_RUNS];
        for transfer in
            self.queue.range_mut(first..).take_while(|transfer| transfer.link == link).take(2 * BATCH_RUNS)
        {
            if let Some((address, room)) = transfer.next_chunk() {
                owners[batch.len()] = end;
                batch.push(address, room);
            }
            end += 1;
            if batch.is_full() {
                break;
            }
        }
        match reach.copy(|process| batch.read(process)) {
            Ok(0) => {}
            Ok(faulted) => {
                for run in (0..BATCH_RUNS).filter(|run| faulted >> run & 1 == 1) {
                    let transfer = &mut self.queue[owners[run]];
                    transfer.give_up(reach.judge_fault(transfer.source.address, transfer.source.length));
                }
            }
            Err(_) => self.queue.range_mut(first..end).for_each(|transfer| transfer.give_up(Fetched::Failed)),
        }
        (end, true)
    }

    pub fn give_up(&mut self, link: usize) {
        for transfer in self.queue.iter_mut().filter(|transfer| transfer.link == link) {
            transfer.give_up(Fetched::Failed);
        }
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        self.queue.iter().for_each(|transfer| transfer.claim.close());
        for transfer in &self.queue {
            if matches!(transfer.claim.standing(), Standing::SenderWriting) {
                transfer.reach.initiator.expel(HELPING);
            }
        }
    }
}
