//! Receives that wait for their messages.

use slab::Slab;

use super::chains::Chains;
use super::{Class, ROOMY, Selector};
use crate::op::{Buffer, EndpointId, Fifo, Outcome, Token, copy};

pub(crate) struct Receive {
    pub selector: Selector,
    pub buffer: Buffer,
    pub token: Token,
    /// Older receives have lower ranks.
    pub rank: u64,
}

impl Receive {
    /// Copies a message in, if it matches and the buffer is plain memory that is long enough.
    #[inline(always)]
    pub fn fill(&mut self, tag: u64, from: EndpointId, bytes: &[u8]) -> Option<Outcome> {
        self.selector.matches(tag, from).then_some(())?;
        copy(self.buffer.as_flat()?.get_mut(..bytes.len())?, bytes);
        Some(Outcome { tag, length: bytes.len() })
    }
}

#[derive(Default)]
pub(crate) struct Posted {
    /// The newest receives, oldest first.
    fresh: Fifo<Receive>,
    /// Those that are older than all of `fresh`.
    filed: Slab<Receive>,
    chains: Chains,
    /// The classes among the filed, and how many each has.
    classes: Vec<(Class, usize)>,
    ranks: u64,
}

impl Posted {
    pub fn len(&self) -> usize {
        self.fresh.len() + self.filed.len()
    }

    #[inline(always)]
    pub fn next_rank(&mut self) -> u64 {
        self.ranks += 1;
        self.ranks
    }

    #[inline(always)]
    pub fn push(&mut self, receive: Receive) {
        self.fresh.push(receive);
    }

    /// Posts a receive if there is room for it already. It is then written straight into its place.
    #[inline(always)]
    pub fn push_quickly(
        &mut self,
        selector: Selector,
        buffer: impl FnOnce() -> Buffer,
        token: Token,
    ) -> bool {
        let rank = self.next_rank();
        self.fresh.push_if_room(|| Receive { selector, buffer: buffer(), token, rank })
    }

    /// The oldest receives in their order, or none if any are filed.
    #[inline(always)]
    pub fn oldest(&mut self) -> &mut [Receive] {
        if self.filed.is_empty() { self.fresh.entries() } else { &mut [] }
    }

    /// Removes that many of the oldest, which have been [filled](Receive::fill).
    #[inline(always)]
    pub fn forget(&mut self, count: usize) {
        self.fresh.forget_oldest(count);
    }

    /// Puts back a receive whose message was withdrawn, ahead of those that were posted after it.
    pub fn restore(&mut self, receive: Receive) {
        self.file_fresh();
        let is_younger = |&slot: &usize| self.filed[slot].rank > receive.rank;
        let younger: Vec<_> = self.chains.slots(&receive.selector.key()).filter(is_younger).collect();
        self.fresh.push(receive);
        for slot in younger {
            let receive = self.unfile(slot);
            self.fresh.push(receive);
        }
        self.file_fresh();
    }

    /// Takes the oldest receive that matches a message.
    pub fn take(&mut self, tag: u64, from: EndpointId) -> Option<Receive> {
        loop {
            let candidates =
                self.classes.iter().filter_map(|(class, _)| self.chains.first(&class.key(tag, from)));
            if let Some(slot) = candidates.min_by_key(|&slot| self.filed[slot].rank) {
                return Some(self.unfile(slot));
            }
            if self.fresh.front()?.selector.matches(tag, from) {
                return self.take_oldest();
            }
            self.file_fresh();
        }
    }

    pub fn cancel(&mut self, selector: Selector, token: Token) -> bool {
        self.file_fresh();
        let key = selector.key();
        // Programs cancel from the oldest or from the newest.
        let both_ends =
            self.chains.slots(&key).zip(self.chains.slots(&key).rev()).flat_map(<[usize; 2]>::from);
        let slot = { both_ends }.find(|&slot| self.filed[slot].token == token);
        slot.map(|slot| self.unfile(slot)).is_some()
    }

    /// Takes the receives that want only this endpoint, oldest first.
    pub fn take_all_from(&mut self, endpoint: EndpointId) -> Vec<Receive> {
        self.file_fresh();
        let bound = self.filed.iter().filter(|(_, receive)| receive.selector.from == Some(endpoint));
        let slots: Vec<_> = bound.map(|(slot, _)| slot).collect();
        let mut receives: Vec<_> = slots.into_iter().map(|slot| self.unfile(slot)).collect();
        receives.sort_by_key(|receive| receive.rank);
        receives
    }

    fn take_oldest(&mut self) -> Option<Receive> {
        let oldest = self.fresh.front()?;
        let oldest = Receive { buffer: std::mem::replace(&mut oldest.buffer, Buffer::empty()), ..*oldest };
        self.fresh.forget_oldest(1);
        Some(oldest)
    }

    fn file_fresh(&mut self) {
        while let Some(receive) = self.take_oldest() {
            let selector = receive.selector;
            self.chains.push(selector.key(), self.filed.insert(receive));
            match self.classes.iter_mut().find(|(class, _)| *class == selector.class()) {
                Some((_, count)) => *count += 1,
                None => self.classes.push((selector.class(), 1)),
            }
        }
    }

    fn unfile(&mut self, slot: usize) -> Receive {
        let receive = self.filed.remove(slot);
        self.chains.remove(receive.selector.key(), slot);
        self.classes.retain_mut(|(class, count)| {
            *count -= usize::from(*class == receive.selector.class());
            *count > 0
        });
        receive
    }

    pub fn tidy(&mut self) {
        if self.len() == 0 && self.fresh.capacity() + self.filed.capacity() > ROOMY {
            *self = Self { ranks: self.ranks, ..Self::default() };
        }
    }
}
