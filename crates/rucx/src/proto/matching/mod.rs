//! Tag matching in MPI's order, at a cost that does not grow with the depth of the queues.
//!
//! Both queues are lazy. Entries wait in arrival order, and most programs take the oldest. Only when
//! the oldest does not match are the waiting entries filed in hash chains, each at most once.

mod chains;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub(crate) use posted::{Posted, Receive};
pub use unexpected::Unreceived;
pub(crate) use unexpected::{Spot, Unexpected};

use crate::op::EndpointId;

/// Which messages a receive or a probe wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selector {
    /// The tag, of which only the bits in the mask count.
    pub tag: u64,
    /// The bits that must match.
    pub mask: u64,
    /// The one endpoint to receive from, if not any.
    pub from: Option<EndpointId>,
}

impl Selector {
    #[inline(always)]
    fn matches(&self, tag: u64, from: EndpointId) -> bool {
        (self.tag ^ tag) & self.mask == 0 && self.from.is_none_or(|wanted| wanted == from)
    }

    fn class(&self) -> Class {
        Class { mask: self.mask, by_sender: self.from.is_some() }
    }

    /// The same selector, equal to every other that matches the same messages.
    fn key(&self) -> Self {
        Self { tag: self.tag & self.mask, ..*self }
    }
}

/// Selectors that look at the same parts of a message. MPI uses two to four classes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    mask: u64,
    by_sender: bool,
}

impl Class {
    /// The key of this class's selectors that match a message.
    fn key(self, tag: u64, from: EndpointId) -> Selector {
        Selector { tag: tag & self.mask, mask: self.mask, from: self.by_sender.then_some(from) }
    }
}

/// An empty queue that has room for more entries than this gives its memory back.
const ROOMY: usize = 16 << 10;
