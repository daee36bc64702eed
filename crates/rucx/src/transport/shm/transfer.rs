//! Large messages that are being copied straight from a neighbour's memory.
//!
//! A transfer owns its buffer and outlives its link, since the buffer may not go back to the user
//! while a live sender is writing into it.

use std::collections::VecDeque;

use super::link::Reach;
use super::ticket::{Claim, Standing};
use crate::op::Buffer;
use crate::sys::fork::Birth;
use crate::sys::process::{BATCH_RUNS, Batch};
use crate::transport::{FetchId, Fetched, Receiver};

pub(super) struct Transfer {
    pub id: FetchId,
    pub link: usize,
    pub claim: Claim,
    pub reach: Reach,
    pub source: u64,
    pub buffer: Buffer,
    /// The copy was given up.
    pub failed: bool,
}

impl Transfer {
    /// Claims the next chunk, and returns its address in the sender and its room.
    fn next_chunk(&mut self) -> Option<(u64, &mut [u8])> {
        let range = self.claim.next()?;
        Some((self.source.wrapping_add(range.start as u64), self.buffer.as_mut_slice()?.get_mut(range)?))
    }

    fn give_up(&mut self) {
        self.failed = true;
        self.claim.close();
    }

    fn outcome(&self) -> Option<Fetched> {
        match self.claim.standing() {
            Standing::Unclaimed if !self.failed => None,
            Standing::SenderWriting if self.reach.is_alive() => None,
            Standing::Finished if !self.failed => Some(Fetched::Done),
            _ => Some(Fetched::Failed),
        }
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
        for transfer in
            self.queue.range_mut(first..).take_while(|transfer| transfer.link == link).take(2 * BATCH_RUNS)
        {
            end += 1;
            if let Some((address, room)) = transfer.next_chunk() {
                batch.push(address, room);
            }
            if batch.is_full() {
                break;
            }
        }
        if !batch.is_empty() && !reach.copy(|process| batch.read(process).map(|()| true)) {
            self.queue.range_mut(first..end).for_each(Transfer::give_up);
        }
        (end, true)
    }

    pub fn give_up(&mut self, link: usize) {
        self.queue.iter_mut().filter(|transfer| transfer.link == link).for_each(Transfer::give_up);
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        self.queue.iter_mut().for_each(Transfer::give_up);
        while self.queue.iter().any(|transfer| transfer.outcome().is_none()) {
            std::thread::yield_now();
        }
    }
}
