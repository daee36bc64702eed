//! Flow control: how much a sender may make its receiver hold, account by account.
//!
//! A sender spends credit on eager messages. The receiver gives it back on arrival for as long as the worker's
//! [`Budget`] has room. Past that it says that it is full, and senders switch to rendezvous, which keeps the order
//! and leaves the bytes with them. An RTS costs credit too, so in the end a sender waits.

mod budget;
mod window;

pub(crate) use self::budget::Budget;
use self::window::FIRST_WINDOW;
use super::Endpoint;
use super::wire::{Control, Envelope};

/// Each kind of traffic has credit of its own, so that a backlog of one holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Account {
    Tagged,
    Stream,
    Active,
    Rts,
    /// Gets, fetching atomics and flushes, whose replies wait at the target until the link takes them.
    Replies,
}

/// Both sides of each of an endpoint's accounts.
#[derive(Default)]
pub(super) struct FlowControl {
    credits: [Credit; Account::ALL.len()],
    grants: [Grant; Account::ALL.len()],
}

/// What a message costs beyond its bytes: about the memory that it takes to keep an empty one.
pub(super) const OVERHEAD: usize = 192;

impl Account {
    pub const ALL: [Self; 5] = [Self::Tagged, Self::Stream, Self::Active, Self::Rts, Self::Replies];
}

impl FlowControl {
    #[inline]
    pub fn credit(&mut self, account: Account) -> &mut Credit {
        &mut self.credits[account as usize]
    }

    #[inline]
    pub fn grant(&mut self, account: Account) -> &mut Grant {
        &mut self.grants[account as usize]
    }

    /// Whether something of ours waits for the peer's credit.
    pub fn is_stalled(&self) -> bool {
        self.credits.iter().any(|credit| credit.stalled)
    }

    /// Gives the worker back what the windows had grown by.
    pub fn close(&mut self, budget: &mut Budget) {
        for grant in std::mem::take(&mut self.grants) {
            budget.windows.close(grant.window);
        }
    }
}

impl Endpoint {
    /// Whether an account's credit is spent. It counts the stall, once.
    pub(super) fn lacks_credit(&mut self, account: Account) -> bool {
        let credit = self.flow.credit(account);
        self.counters.credit_stalls += u64::from(credit.is_spent() && !credit.stalled);
        credit.stalled = credit.is_spent();
        credit.stalled
    }
}

/// Answers the peer in each account of which it has used half the window.
#[inline]
pub(super) fn return_credit(endpoint: &mut Endpoint, budget: &mut Budget) {
    for account in Account::ALL {
        if endpoint.flow.grant(account).is_due() {
            answer(endpoint, account, budget);
        }
    }
}

fn answer(endpoint: &mut Endpoint, account: Account, budget: &mut Budget) {
    let Endpoint { id, flow, stream, inbox, outbox, .. } = endpoint;
    // Other senders may have filled the budget. This one goes on for as long as the program takes what it sends.
    let is_wanted = match account {
        Account::Stream => stream.wants_more(),
        Account::Rts => inbox.unmatched.are_few(),
        _ => false,
    };
    let grant = flow.grant(account);
    if account == Account::Replies {
        // Behind the replies that it pays for, so that those never exceed the window.
        outbox.reply(grant.renew(account, budget));
    } else if is_wanted || budget.admits(account, grant.said_full, *id) {
        outbox.controls.push_back(grant.renew(account, budget));
    } else {
        outbox.controls.extend(grant.refuse(account));
    }
}

impl Envelope {
    /// The account that pays for the message when it is eager.
    #[inline]
    pub(super) fn account(self) -> Option<Account> {
        match self {
            Self::Tag(_) | Self::Notice(_) => Some(Account::Tagged),
            Self::Active { .. } => Some(Account::Active),
            Self::Stream | Self::StreamEnd => Some(Account::Stream),
            Self::Put { .. } | Self::Data { .. } => None,
        }
    }
}

impl Control {
    /// The bytes that the target keeps for its reply, if the frame asks for one.
    #[inline]
    pub(super) fn reply_bytes(self) -> Option<usize> {
        match self {
            // A longer reply is read from its region as it goes.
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
    stalled: bool,
}

impl Default for Credit {
    fn default() -> Self {
        Self { balance: FIRST_WINDOW as i64, receiver_is_full: false, stalled: false }
    }
}

impl Credit {
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.balance <= 0
    }

    pub fn balance(&self) -> usize {
        self.balance.max(0) as usize
    }

    #[inline]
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
    /// The most credit that the sender has.
    window: usize,
    said_full: bool,
}

impl Default for Grant {
    fn default() -> Self {
        Self { used: 0, window: FIRST_WINDOW, said_full: false }
    }
}

impl Grant {
    /// Notes an arrival, and returns whether the sender is due an answer.
    #[inline]
    pub fn consume(&mut self, bytes: usize) -> bool {
        self.consume_many(1, bytes)
    }

    #[inline]
    pub fn consume_many(&mut self, count: usize, bytes: usize) -> bool {
        self.used = self.used.wrapping_add(bytes).wrapping_add(count * OVERHEAD);
        self.is_due()
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.used >= self.window / 2
    }

    /// Gives back what has been used, with what the window grows or shrinks by.
    fn renew(&mut self, account: Account, budget: &mut Budget) -> Control {
        let window = budget.resize_window(self.window);
        let Self { used, window: before, .. } = std::mem::replace(self, Self { window, ..Self::default() });
        Control::Credit { account, bytes: used.saturating_add(window) - before }
    }

    /// Tells the sender, once, that no credit is coming for now.
    fn refuse(&mut self, account: Account) -> Option<Control> {
        (!std::mem::replace(&mut self.said_full, true)).then_some(Control::Credit { account, bytes: 0 })
    }
}
