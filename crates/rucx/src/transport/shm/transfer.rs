//! Large messages that are being copied straight from a neighbour's memory.
//!
//! A transfer owns its buffer and outlives its link, since the buffer may not go back to the user
//! while a live sender is writing into it.

use std::collections::VecDeque;

use super::link::Reach;
use super::ticket::{Claim, Standing};
use crate::op::Buffer;
use crate::sys::fork::Birth;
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
    /// Copies one chunk, and returns whether there was one.
    fn copy(&mut self) -> bool {
        let Some(range) = self.claim.next() else { return false };
        let address = self.source.wrapping_add(range.start as u64);
        let room = self.buffer.as_mut_slice().and_then(|room| room.get_mut(range));
        if !room.is_some_and(|room| self.reach.copy(|process| process.read(address, room).map(|()| true))) {
            self.give_up();
        }
        true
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

    /// Copies at most one chunk, and reports the transfers ahead of it that are over.
    pub fn advance(&mut self, receiver: &mut impl Receiver) -> bool {
        let (mut index, mut copied, mut reported) = (0, false, false);
        while !copied && let Some(transfer) = self.queue.get_mut(index) {
            copied = transfer.copy();
            if let Some(outcome) = transfer.outcome()
                && let Some(transfer) = self.queue.remove(index)
            {
                receiver.fetched(transfer.id, transfer.buffer, outcome);
                reported = true;
            } else {
                index += 1;
            }
        }
        copied || reported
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
