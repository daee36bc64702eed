//! A queue pair for this side's transfers to one peer, and those transfers. They finish in the order in which they began.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Transfer, TransferError};
use crate::Result;
use crate::queue::{QueuePair, SendQueue, SendResources};

/// The tokens and outcomes of transfers that are over.
pub(super) type Finished = VecDeque<(u64, Result<u64, TransferError>)>;

#[derive(Default)]
pub(super) enum Queue {
    /// A job is making or connecting the queue pair.
    #[default]
    Pending,
    /// The peer has been asked for the other half.
    Requested(QueuePair),
    Open(SendQueue),
}

#[derive(Default)]
pub(super) struct Channel {
    /// Declared first, so that the device has stopped before any registration goes.
    pub queue: Queue,
    active: VecDeque<Transfer>,
    /// How many of them are wholly issued.
    issued: usize,
    /// Something has completed on it.
    pub is_proven: bool,
    /// For how long nobody has wanted it.
    pub idle: Duration,
    /// Whether it is in the list of those whose last write has no completion, and has had a transfer since the last tick.
    pub is_listed: bool,
    pub is_fresh: bool,
}

impl Channel {
    #[inline]
    pub fn push(&mut self, transfer: Transfer) {
        self.active.push_back(transfer);
        (self.idle, self.is_fresh) = (Duration::ZERO, true);
    }

    /// Takes a connected queue pair. A probe goes first, and on a new channel nothing follows until it has come back.
    pub fn open(&mut self, sends: SendQueue) {
        self.queue = Queue::Open(sends);
        self.active.push_front(Transfer::probe());
    }

    pub fn len(&self) -> usize {
        self.active.len()
    }

    pub fn sends(&mut self) -> Option<&mut SendQueue> {
        if let Queue::Open(sends) = &mut self.queue { Some(sends) } else { None }
    }

    /// Whether the device has all the transfers, and will not tell when the last is over.
    pub fn ends_unsignalled(&self) -> bool {
        self.issued == self.active.len()
            && matches!(&self.queue, Queue::Open(sends) if sends.ends_unsignalled())
    }

    /// Whether the transfers could go on without their callers.
    pub fn is_detached(&self) -> bool {
        self.active.iter().all(Transfer::is_detached)
    }

    /// Whether their callers could do without the channel.
    pub fn is_optional(&self) -> bool {
        self.active.iter().all(|transfer| transfer.is_optional || transfer.token.is_none())
    }

    /// Stages as many pieces as there is room for, and tells whether some had to wait.
    #[inline]
    pub fn stage(&mut self, longest: usize, resources: &mut SendResources) -> bool {
        let Queue::Open(sends) = &mut self.queue else { return false };
        while sends.is_ready(resources)
            && (self.is_proven || self.issued == 0)
            && let Some(transfer) = self.active.get_mut(self.issued)
            && let Some((work, is_last)) = transfer.issue(longest, sends.inline_size(), resources)
        {
            self.issued += usize::from(is_last);
            sends.stage(work, resources);
        }
        self.issued < self.active.len()
    }

    /// Retires the pieces up to `serial`, which have succeeded.
    pub fn handle_done(&mut self, serial: u32, resources: &mut SendResources, finished: &mut Finished) {
        let Queue::Open(sends) = &mut self.queue else { return };
        sends.retire(serial, resources, |payload| {
            self.is_proven = true;
            if let Some(oldest) = self.active.front_mut()
                && let Some(outcome) = oldest.complete(payload)
            {
                finished.extend(oldest.token.map(|token| (token, outcome)));
                self.active.pop_front();
                self.issued -= 1;
            }
        });
    }

    /// Fails the oldest `count` transfers, once their queue pair is gone. The others will be issued anew.
    pub fn fail(&mut self, count: usize, error: TransferError, finished: &mut Finished) {
        let tokens = self.active.drain(..count.min(self.active.len())).filter_map(|transfer| transfer.token);
        finished.extend(tokens.map(|token| (token, Err(error))));
        self.active.iter_mut().for_each(Transfer::rewind);
        self.issued = 0;
    }

    /// Fails the oldest transfer, which the peer's device has denied, and in their turn all others to its region. Each of those
    /// would break another queue pair, and a batch has thousands.
    pub fn deny(&mut self, finished: &mut Finished) {
        let gone = self.active.front().and_then(|oldest| oldest.region);
        self.fail(1, TransferError::Denied, finished);
        for transfer in self.active.iter_mut().filter(|transfer| gone.is_some() && transfer.region == gone) {
            transfer.give_up(TransferError::Denied);
        }
    }

    pub fn shrink(&mut self) {
        self.sends().into_iter().for_each(SendQueue::shrink);
        self.active.shrink_to_fit();
    }
}
