//! Flow control: how much a sender may make its receiver hold, account by account.
//!
//! A sender spends credit on what it sends unasked. The receiver gives it back on arrival for as long
//! as the worker's [`Budget`] has room. Past that it says that it is full, and senders then offer
//! their messages instead, which keeps the order and leaves the bytes with them. Offers cost credit too,
//! so in the end a sender waits.

use super::budget::Budget;
use super::wire::{Control, Envelope};

/// Each kind of traffic has credit of its own, so that a backlog of one holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Account {
    Tagged,
    Stream,
    Active,
    Offers,
    /// Gets, fetching atomics and flushes, whose answers wait at the target until the link takes them.
    Replies,
}

/// A value for each account.
#[derive(Default)]
pub(super) struct Accounts<T>([T; Account::ALL.len()]);

const FIRST_WINDOW: usize = 256 << 10;
const LARGEST_WINDOW: usize = 16 << 20;
/// What a message costs beyond its bytes: about the memory that it takes to keep an empty one.
pub(super) const OVERHEAD: usize = 192;

impl Account {
    pub const ALL: [Self; 5] = [Self::Tagged, Self::Stream, Self::Active, Self::Offers, Self::Replies];
}

impl<T> std::ops::Index<Account> for Accounts<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, account: Account) -> &T {
        &self.0[account as usize]
    }
}

impl<T> std::ops::IndexMut<Account> for Accounts<T> {
    #[inline(always)]
    fn index_mut(&mut self, account: Account) -> &mut T {
        &mut self.0[account as usize]
    }
}

impl Envelope {
    /// The account that pays for the message when its bytes come unasked.
    #[inline(always)]
    pub(super) fn account(self) -> Option<Account> {
        match self {
            Self::Tag(_) | Self::Notice(_) => Some(Account::Tagged),
            Self::Active { .. } => Some(Account::Active),
            Self::Stream => Some(Account::Stream),
            Self::Put { .. } | Self::Data { .. } => None,
        }
    }
}

impl Control {
    /// The bytes that the target keeps for its answer, if the frame asks for one.
    #[inline(always)]
    pub(super) fn reply_bytes(self) -> Option<usize> {
        match self {
            // A longer answer is read from its region as it goes.
            Self::Get { length, .. } if length <= super::INLINE_LIMIT => Some(length),
            Self::Get { .. } | Self::Flush { .. } => Some(0),
            Self::Atomic { atomic, .. } if atomic.fetch => Some(0),
            _ => None,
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

    pub fn balance(&self) -> usize {
        self.balance.max(0) as usize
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
    pub said_full: bool,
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

    /// Gives back what has been used. A busy sender's window doubles, while the worker has some to spare.
    pub fn renew(&mut self, account: Account, budget: &mut Budget) -> Control {
        let window = 2 * self.threshold;
        let growth = if window < LARGEST_WINDOW && budget.spare_window >= window { window } else { 0 };
        budget.spare_window -= growth;
        self.threshold += growth / 2;
        self.said_full = false;
        Control::Credit { account, bytes: std::mem::take(&mut self.used).saturating_add(growth) }
    }

    /// Tells the sender, once, that no credit is coming for now.
    pub fn refuse(&mut self, account: Account) -> Option<Control> {
        (!std::mem::replace(&mut self.said_full, true)).then_some(Control::Credit { account, bytes: 0 })
    }

    pub fn close(&mut self, budget: &mut Budget) {
        budget.spare_window += 2 * std::mem::take(self).threshold - FIRST_WINDOW;
    }
}
