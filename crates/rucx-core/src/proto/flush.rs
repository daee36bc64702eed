//! Knowing when an endpoint's accesses have taken effect, and the flushes that wait for that.
//!
//! Accesses that travel as frames are numbered. The target handles them in order, so one confirmed
//! number stands for all before it. The peer is asked only while some are unconfirmed.

use std::collections::VecDeque;

use super::failures::{Coverage, Failures};
use super::hub::Hub;
use crate::buffer::{OperationQueue, Token};
use crate::{Error, Result};

/// Who waits for a flush.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Waiter {
    Caller(Token),
    /// A flush of the whole worker, by its index in the hub.
    Worker(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Flush {
    pub waiter: Waiter,
    pub coverage: Coverage,
}

/// A flush of the whole worker.
pub(super) struct Join {
    pub token: Token,
    /// How many endpoints it still waits for.
    pub left: usize,
    pub error: Option<Error>,
}

impl Waiter {
    /// The token by which it can be cancelled.
    pub fn token(self) -> Option<Token> {
        if let Self::Caller(token) = self { Some(token) } else { None }
    }

    pub fn finish(self, result: Result<()>, hub: &mut Hub) {
        let index = match self {
            Self::Caller(token) => return hub.events.ended(token, result),
            Self::Worker(index) => index,
        };
        let join = &mut hub.joins[index];
        join.left -= 1;
        join.error = join.error.take().or(result.err());
        if join.left == 0 {
            let join = hub.joins.remove(index);
            hub.events.ended(join.token, join.error.map_or(Ok(()), Err));
        }
    }
}

#[derive(Default)]
pub(super) struct Accesses {
    /// The id of the peer's context while its memory may be reached directly, and otherwise 0.
    /// Direct accesses pause while any are unconfirmed, so that none overtakes another.
    pub direct: u64,
    /// The id of the peer's context, if the link is in shared memory.
    pub neighbour: u64,
    pub issued: u64,
    pub asked: u64,
    confirmed: u64,
    /// The latest access that needs the target's help. A deferred one may not overtake that.
    pub last_as_frames: u64,
    /// How many deferred accesses are in the queue.
    pub deferred: usize,
    /// The peer's memory has been reached without its help, which leaves no record.
    pub was_direct: bool,
    /// The accesses that the link's device has been given, and has finished. These end in order.
    pub device_issued: u64,
    pub device_done: u64,
    /// Gets whose answers the target may still be reading from its memory.
    pub long_gets: usize,
    /// The latest access to a GPU's memory.
    pub last_on_gpu: u64,
    /// The accesses that a GPU of ours is still copying for, oldest first.
    pub copying: VecDeque<u64>,
    /// Why a GPU failed a put, until that put's notice reports it.
    pub failed_put: Option<Error>,
    /// The worker's count of fences at the last access that the link's device was given.
    pub fences: u64,
    /// The endpoint is among the hub's unfenced ones.
    pub unfenced: bool,
    pub failures: Failures,
    /// The flushes whose turn has come.
    pub flushes: OperationQueue<Flush>,
    /// The endpoint is in the hub's set of unflushed ones.
    pub listed: bool,
}

impl Accesses {
    #[inline]
    pub fn are_confirmed(&self) -> bool {
        self.confirmed == self.issued
    }

    pub fn is_confirmed(&self, serial: u64) -> bool {
        self.confirmed >= serial
    }

    #[inline]
    pub fn issue(&mut self) -> u64 {
        self.direct = 0;
        self.issued += 1;
        self.issued
    }

    pub fn has_asked(&self, serial: u64) -> bool {
        serial <= self.asked.max(self.confirmed)
    }

    pub fn confirm(&mut self, serial: u64) {
        self.confirmed = self.confirmed.max(serial.min(self.issued));
        if self.are_confirmed() {
            self.direct = self.neighbour;
        }
    }

    pub fn handle_flushed(&mut self, serial: u64, refusal: Option<Error>) {
        if let Some(error) = refusal {
            self.failures.note(serial.min(self.issued), error, false);
        }
        self.confirm(serial);
    }

    /// An answer confirms its own access, but cannot tell whether earlier puts were refused.
    #[inline]
    pub fn handle_answer(&mut self, serial: u64) {
        if serial == self.confirmed + 1 {
            self.confirm(serial);
        }
    }

    /// The GPU has made the copy for an access, or has failed to. A put that has a notice reports through that.
    pub fn handle_copied(&mut self, serial: u64, failure: Option<&Error>, has_notice: bool) {
        self.copying.pop_front_if(|oldest| *oldest == serial);
        if let Some(error) = failure {
            self.failures.note(serial, error.clone(), true);
            if has_notice {
                self.failed_put = Some(error.clone());
            }
        }
        self.handle_answer(serial);
    }

    /// Ends the flushes that wait for nothing more. What was sent before them must have been written.
    pub fn finish_flushes(&mut self, hub: &mut Hub) {
        let confirmed = self.copying.front().map_or(self.confirmed, |oldest| self.confirmed.min(oldest - 1));
        while let Some(flush) = self.flushes.pop_front_if(|flush| flush.coverage.serial <= confirmed) {
            flush.waiter.finish(self.failures.report(flush.coverage), hub);
        }
    }
}
