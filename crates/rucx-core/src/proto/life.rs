//! Where an endpoint stands between its making and its end.

use super::failures::Coverage;
use crate::Error;
use crate::buffer::Token;

/// Messages from this size on are worth opening rails for.
const LARGE: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The peer opened it, and the caller has not asked for it.
    Nobody,
    Caller,
    /// The caller has closed it.
    Closed,
}

pub(crate) struct Life {
    pub owner: Owner,
    pub through_listener: bool,
    /// It is the listener's end, whose client is waiting for it.
    pub accepted: bool,
    /// The caller wants to hear of the peer's absence, even where nothing was lost by it.
    pub watched: bool,
    /// A later `connect` may come for it.
    pub claimable: bool,
    pub connected: bool,
    pub failure: Option<Error>,
    /// How many active messages have given it out.
    pub loans: u64,
    /// Some tagged receive has wanted this endpoint alone.
    pub(super) has_receives: bool,
    pub(super) close_sent: bool,
    pub(super) peer_closed: bool,
    /// A message of the peer's has been abandoned, so its later ones are dropped.
    pub(super) drops_messages: bool,
    /// Why something that was sent will never reach the peer. A close reports this.
    pub(super) loss: Option<Error>,
    /// An operation failed with it, or an access was left unconfirmed.
    pub(super) lost_operations: bool,
    /// The next flush of the whole worker must report the failure.
    pub(super) concerns_worker: bool,
    /// The close that the caller waits for.
    pub(super) close: Option<(Token, Coverage)>,
    pub(super) torn_down: bool,
    met_large_message: bool,
    pub(super) stall: Stall,
}

/// For how long a close has had the same amount left to do, by the ticks of the clock.
#[derive(Default)]
pub(super) struct Stall {
    left: usize,
    since: Option<u64>,
    millis: u64,
}

impl Stall {
    /// Notes how much is left now, and returns for how many milliseconds that has not changed.
    pub fn measure(&mut self, left: usize) -> u64 {
        if left != self.left {
            *self = Self { left, ..Self::default() };
        }
        self.millis
    }

    pub fn tick(&mut self, now: u64) {
        self.millis = now.saturating_sub(*self.since.get_or_insert(now));
    }
}

impl Life {
    pub fn new(owner: Owner, through_listener: bool, watched: bool) -> Self {
        Self {
            owner,
            through_listener,
            accepted: false,
            watched,
            claimable: false,
            connected: false,
            failure: None,
            loans: 0,
            has_receives: false,
            close_sent: false,
            peer_closed: false,
            drops_messages: false,
            loss: None,
            lost_operations: false,
            concerns_worker: false,
            close: None,
            torn_down: false,
            met_large_message: false,
            stall: Stall::default(),
        }
    }

    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        self.peer_closed || self.owner == Owner::Closed
    }

    /// The peer has closed the connection as a whole, and only what is under way is finished.
    #[inline]
    pub(super) fn is_winding_down(&self) -> bool {
        self.peer_closed && self.through_listener
    }

    #[inline]
    pub(super) fn takes_sends(&self) -> bool {
        self.owner != Owner::Closed && !self.is_winding_down()
    }

    /// Returns whether this is the first message that is worth rails.
    pub(super) fn meets_large_message(&mut self, length: usize) -> bool {
        length >= LARGE && !std::mem::replace(&mut self.met_large_message, true)
    }
}
