//! Flow control: what bounds the memory that a worker spends on data nobody has asked for.
//!
//! A sender spends credit on what it sends unasked. The receiver gives it back on arrival for as long
//! as the worker is within its budget. Past that it says that it is full, and senders then offer
//! their messages instead, which keeps the order and leaves the bytes with them.

use super::wire::{Control, Envelope};
use crate::op::EndpointId;

/// Tagged and active messages share an account. The stream has its own, so neither blocks the other.
pub(super) const MESSAGES: usize = 0;
pub(super) const STREAM: usize = 1;

const FIRST_WINDOW: usize = 256 << 10;
const LARGEST_WINDOW: usize = 16 << 20;
/// What a message costs beyond its bytes.
const OVERHEAD: usize = 64;

impl Envelope {
    #[inline(always)]
    pub(super) fn account(self) -> Option<usize> {
        match self {
            Self::Tag(_) | Self::Notice(_) | Self::Active { .. } => Some(MESSAGES),
            Self::Stream => Some(STREAM),
            Self::Put { .. } | Self::Data { .. } => None,
        }
    }
}

/// The sender's side of an account. Any credit at all pays for one more message.
pub(super) struct Credit {
    balance: i64,
    pub receiver_is_full: bool,
    /// A send is waiting for credit.
    pub stalled: bool,
}

impl Default for Credit {
    fn default() -> Self {
        Self { balance: FIRST_WINDOW as i64, receiver_is_full: false, stalled: false }
    }
}

impl Credit {
    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        self.balance <= 0
    }

    #[inline(always)]
    pub fn spend(&mut self, bytes: usize) {
        self.balance = self.balance.wrapping_sub((bytes + OVERHEAD) as i64);
    }

    pub fn handle_grant(&mut self, bytes: usize) {
        self.balance = self.balance.saturating_add_unsigned(bytes as u64);
        self.receiver_is_full = bytes == 0;
    }
}

/// The receiver's side of an account.
pub(super) struct Grant {
    /// What has arrived since credit was last given back.
    used: usize,
    /// Credit is given back once this much is used: half the window.
    threshold: usize,
    said_full: bool,
}

impl Default for Grant {
    fn default() -> Self {
        Self { used: 0, threshold: FIRST_WINDOW / 2, said_full: false }
    }
}

impl Grant {
    /// Notes an arrival, and returns whether the sender is due an answer.
    #[inline(always)]
    pub fn consume(&mut self, bytes: usize) -> bool {
        self.consume_many(1, bytes)
    }

    #[inline(always)]
    pub fn consume_many(&mut self, count: usize, bytes: usize) -> bool {
        self.used = self.used.wrapping_add(bytes).wrapping_add(count * OVERHEAD);
        self.is_due()
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.used >= self.threshold
    }

    /// The answer that is due, if any. `wanted` says that the account's data is being asked for.
    pub fn answer(
        &mut self,
        account: usize,
        wanted: bool,
        endpoint: EndpointId,
        budget: &mut Budget,
    ) -> Option<Control> {
        let has_room = if self.said_full { budget.has_eased() } else { budget.held < budget.limit };
        if !has_room && !wanted {
            budget.starve(endpoint);
            return (!std::mem::replace(&mut self.said_full, true))
                .then_some(Control::Credit { account, bytes: 0 });
        }
        // A busy sender's window doubles, while the worker has some to spare.
        let window = 2 * self.threshold;
        let growth = if window < LARGEST_WINDOW && budget.spare_window >= window { window } else { 0 };
        budget.spare_window -= growth;
        self.threshold += growth / 2;
        self.said_full = false;
        Some(Control::Credit { account, bytes: std::mem::take(&mut self.used).saturating_add(growth) })
    }

    pub fn close(&mut self, budget: &mut Budget) {
        budget.spare_window += 2 * std::mem::take(self).threshold - FIRST_WINDOW;
    }
}

/// What a worker holds of unasked-for data, against its limit.
pub(crate) struct Budget {
    held: usize,
    limit: usize,
    /// By how much all the windows together may still grow.
    spare_window: usize,
    /// The endpoints that were refused credit.
    starved: foldhash::HashSet<EndpointId>,
    warned: bool,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self {
            held: 0,
            limit: limit.max(1),
            spare_window: (limit / 2).min(1 << 30),
            starved: Default::default(),
            warned: false,
        }
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn can_hold(&self, bytes: usize) -> bool {
        self.held.saturating_add(bytes) <= self.limit
    }

    #[inline]
    pub fn hold(&mut self, bytes: usize) {
        self.held += bytes;
    }

    /// Returns whether starved endpoints should now be [fed](Budget::take_starved).
    #[inline]
    pub(super) fn release(&mut self, bytes: usize) -> bool {
        self.held = self.held.saturating_sub(bytes);
        !self.starved.is_empty() && self.has_eased()
    }

    fn has_eased(&self) -> bool {
        self.held <= self.limit / 4 * 3
    }

    fn starve(&mut self, endpoint: EndpointId) {
        self.starved.insert(endpoint);
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "{} bytes wait for receives, so senders are now held back until theirs are posted; \
                 if the program stalls here, raise RUCX_MAX_UNEXPECTED or set it to inf",
                self.held
            );
        }
    }

    pub(super) fn take_starved(&mut self) -> impl Iterator<Item = EndpointId> {
        self.starved.drain()
    }

    pub(super) fn forget(&mut self, endpoint: EndpointId) {
        self.starved.remove(&endpoint);
    }
}
