//! Knowing when an endpoint's accesses have taken effect, and the flushes that wait for that.
//!
//! Accesses that travel as frames are numbered. The target handles them in order, so one confirmed
//! number stands for all before it. The peer is asked only while some are unconfirmed.

use std::collections::VecDeque;

use super::hub::Hub;
use super::wire::Control;
use crate::memory::Denial;
use crate::op::Token;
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
    /// The number of the last access before it.
    pub serial: u64,
    /// What the peer answered to this very flush.
    pub refusal: Option<Denial>,
}

/// A flush of the whole worker.
pub(super) struct Join {
    pub token: Token,
    /// How many endpoints it still waits for.
    pub left: usize,
    pub error: Option<Error>,
}

impl Waiter {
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
    asked: u64,
    confirmed: u64,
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
    /// The worker's count of fences at this endpoint's last access.
    pub fences: u64,
    /// A refusal that no waiting flush had asked for, and that none has reported yet.
    pub refusal: Option<Denial>,
    /// The flushes whose turn has come.
    pub flushes: VecDeque<Flush>,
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

    /// Has `send` ask for the confirmation of `serial`, if needed. Returns false if it could not.
    pub fn ask(&mut self, serial: u64, send: impl FnOnce(Control) -> bool) -> bool {
        if serial > self.asked.max(self.confirmed) {
            if !send(Control::Flush { serial }) {
                return false;
            }
            self.asked = serial;
        }
        true
    }

    pub fn confirm(&mut self, serial: u64) {
        self.confirmed = self.confirmed.max(serial.min(self.issued));
        if self.are_confirmed() {
            self.direct = self.neighbour;
        }
    }

    pub fn handle_flushed(&mut self, serial: u64, denial: Option<Denial>) {
        let asker = self.flushes.iter_mut().find(|flush| flush.serial >= serial);
        let refusal = asker.map_or(&mut self.refusal, |flush| &mut flush.refusal);
        *refusal = refusal.or(denial);
        self.confirm(serial);
    }

    /// Takes back a flush whose turn has come. Its refusal is left for the next one.
    pub fn cancel_flush(&mut self, token: Token) -> bool {
        let position = self.flushes.iter().position(|flush| flush.waiter == Waiter::Caller(token));
        let Some(flush) = position.and_then(|position| self.flushes.remove(position)) else { return false };
        if flush.refusal.is_some() {
            self.handle_flushed(flush.serial, flush.refusal);
        }
        true
    }

    /// An answer confirms its own access, but cannot tell whether earlier puts were refused.
    #[inline]
    pub fn handle_answer(&mut self, serial: u64) {
        if serial == self.confirmed + 1 {
            self.confirm(serial);
        }
    }

    /// The GPU has made the copy for an access.
    pub fn handle_copied(&mut self, serial: u64, failed_put: Option<&Error>) {
        self.copying.pop_front_if(|oldest| *oldest == serial);
        self.failed_put = failed_put.cloned().or(self.failed_put.take());
        self.handle_answer(serial);
    }

    pub fn take_refusal(&mut self) -> Result<()> {
        self.refusal.take().map_or(Ok(()), |denial| Err(denial.into()))
    }

    /// Ends the flushes that wait for nothing more. What was sent before them must have been written.
    pub fn finish_flushes(&mut self, peer: &str, hub: &mut Hub) {
        let confirmed = self.copying.front().map_or(self.confirmed, |oldest| self.confirmed.min(oldest - 1));
        while let Some(flush) = self.flushes.pop_front_if(|flush| flush.serial <= confirmed) {
            self.refusal = self.refusal.or(flush.refusal);
            flush.waiter.finish(self.take_refusal().map_err(|error| error.about(peer)), hub);
        }
    }
}
