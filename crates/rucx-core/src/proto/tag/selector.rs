//! What a receive asks for, and the classes into which such requests are sorted for hashing.

use crate::buffer::EndpointId;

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
    #[inline]
    pub(super) fn matches(&self, tag: u64, from: EndpointId) -> bool {
        (self.tag ^ tag) & self.mask == 0 && self.from.is_none_or(|wanted| wanted == from)
    }

    pub(super) fn class(&self) -> Class {
        Class { mask: self.mask, by_sender: self.from.is_some() }
    }
}

/// Selectors that look at the same parts of a message. MPI uses two to four classes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Class {
    pub mask: u64,
    pub by_sender: bool,
}

impl Class {
    /// The key of this class's selectors that match a message.
    pub(super) fn key(self, tag: u64, from: EndpointId) -> Selector {
        Selector { tag: tag & self.mask, mask: self.mask, from: self.by_sender.then_some(from) }
    }

    /// The key of all that `selector` matches. The selector must look at all that this class does.
    pub(super) fn key_of(self, selector: Selector) -> Selector {
        Selector {
            tag: selector.tag & self.mask,
            mask: self.mask,
            from: selector.from.filter(|_| self.by_sender),
        }
    }

    /// What both classes look at.
    pub(super) fn meet(self, other: Self) -> Self {
        Self { mask: self.mask & other.mask, by_sender: self.by_sender && other.by_sender }
    }

    pub(super) fn bits(self) -> u32 {
        self.mask.count_ones() + u32::from(self.by_sender)
    }

    /// Which of the `known` classes best serves this one, and what that must become in order to.
    ///
    /// A class only ever loses bits, so the chains are rebuilt a bounded number of times however many masks there are.
    pub(super) fn nearest(self, known: impl Iterator<Item = Self>) -> Option<(usize, Self)> {
        let candidates = known.enumerate().map(|(position, class)| (position, class.meet(self), class));
        let (position, common, _) =
            candidates.max_by_key(|&(_, common, class)| (common.bits(), common == class))?;
        Some((position, common))
    }
}

/// How many classes have chains of their own in one queue. Each costs a hash lookup a message.
pub(super) const MOST_CLASSES: usize = 16;

/// How many of a queue's oldest entries are searched before it is indexed. The messages of a halo exchange or a
/// collective come a little out of order, and this costs them less than hashing.
pub(super) const SEARCHED: usize = 16;

/// An empty queue that has room for more entries than this gives its memory back.
pub(super) const KEPT_CAPACITY: usize = 16 << 10;
