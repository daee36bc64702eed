//! Receives that wait for their messages.

use foldhash::HashMap;
use slab::Slab;

use super::chains::Chains;
use super::selector::{Class, KEPT_CAPACITY, MOST_CLASSES, SEARCHED, Selector};
use crate::buffer::{Buffer, EndpointId, Fifo, Outcome, Token, copy};

const BY_SENDER: Class = Class { mask: 0, by_sender: true };

const TIME_SHIFT: u32 = 20;

pub(crate) struct Receive {
    pub selector: Selector,
    pub buffer: Buffer,
    pub token: Token,
    /// Older receives have lower numbers, from 1 on.
    pub sequence: u64,
}

impl Receive {
    /// One for a message that the program has taken out of matching already.
    pub fn of_claimed(tag: u64, buffer: Buffer, token: Token) -> Self {
        Self { selector: Selector { tag, mask: u64::MAX, from: None }, buffer, token, sequence: 0 }
    }

    /// About when, by the clock of the ticks.
    pub fn posted_at(&self) -> u64 {
        self.sequence >> TIME_SHIFT
    }

    pub fn was_posted(&self) -> bool {
        self.sequence > 0
    }

    /// Copies a message in, if it matches and the buffer is plain memory that is long enough.
    #[inline(always)]
    pub fn fill(&mut self, tag: u64, from: EndpointId, bytes: &[u8]) -> Option<Outcome> {
        copy(self.room_for(tag, from, bytes.len())?, bytes);
        Some(Outcome { tag, length: bytes.len() })
    }

    #[inline(always)]
    pub fn room_for(&mut self, tag: u64, from: EndpointId, length: usize) -> Option<&mut [u8]> {
        if !self.selector.matches(tag, from) {
            return None;
        }
        self.buffer.as_flat()?.get_mut(..length)
    }
}

#[derive(Default)]
pub(crate) struct Posted {
    /// The newest receives, oldest first.
    recent: Fifo<Receive>,
    /// Those that are older than all of `recent`, each with the class that it is indexed under.
    indexed: Slab<(Class, Receive)>,
    chains: Chains,
    /// The indexed receives that want one endpoint alone, by that endpoint.
    bound: Chains,
    /// The slots of the indexed. It is kept only from the first cancel on.
    by_token: Option<HashMap<Token, usize>>,
    /// The classes among the indexed, and how many each has.
    classes: Vec<(Class, usize)>,
    sequence: u64,
}

impl Posted {
    pub fn len(&self) -> usize {
        self.recent.len() + self.indexed.len()
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &Receive> {
        self.indexed.iter().map(|(_, (_, receive))| receive).chain(&*self.recent.entries())
    }

    /// Sequence numbers carry the time in their upper bits, so that knowing a receive's age costs it nothing.
    pub fn set_time(&mut self, millis: u64) {
        self.sequence = self.sequence.max(millis << TIME_SHIFT);
    }

    #[inline]
    pub fn next_sequence(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }

    #[inline]
    pub fn push(&mut self, receive: Receive) {
        self.recent.push(receive);
    }

    /// Posts a receive if there is room for it already. It is then written straight into its place.
    #[inline(always)]
    pub fn try_push(&mut self, selector: Selector, buffer: impl FnOnce() -> Buffer, token: Token) -> bool {
        let sequence = self.next_sequence();
        self.recent.push_if_room(|| Receive { selector, buffer: buffer(), token, sequence })
    }

    /// The oldest receives in their order, or none if any are indexed.
    #[inline]
    pub fn oldest(&mut self) -> &mut [Receive] {
        if self.indexed.is_empty() { self.recent.entries() } else { &mut [] }
    }

    /// Removes that many of the oldest, which have been [filled](Receive::fill).
    #[inline]
    pub fn forget(&mut self, count: usize) {
        self.recent.forget_oldest(count);
    }

    /// Puts back a receive whose message was withdrawn, ahead of those that were posted after it.
    pub fn restore(&mut self, receive: Receive) {
        self.index_recent();
        self.index(receive, true);
    }

    /// Takes the oldest receive that matches a message.
    pub fn take(&mut self, tag: u64, from: EndpointId) -> Option<Receive> {
        loop {
            let candidates = self.classes.iter().filter_map(|(class, _)| {
                self.chains
                    .slots(&class.key(tag, from))
                    .find(|&slot| self.indexed[slot].1.selector.matches(tag, from))
            });
            if let Some(slot) = candidates.min_by_key(|&slot| self.indexed[slot].1.sequence) {
                return Some(self.unindex(slot));
            }
            if let Some(position) = self.search_recent(tag, from) {
                self.recent.bring_to_front(position);
                return self.take_oldest();
            }
            if self.recent.len() <= SEARCHED {
                return None;
            }
            self.index_recent();
        }
    }

    #[inline]
    fn search_recent(&mut self, tag: u64, from: EndpointId) -> Option<usize> {
        self.recent.entries().iter().take(SEARCHED).position(|receive| receive.selector.matches(tag, from))
    }

    /// [Fills](Receive::fill) and removes the receive that a message matches, if that is one of the few oldest.
    #[inline]
    pub fn fill_recent(&mut self, tag: u64, from: EndpointId, bytes: &[u8]) -> Option<(Token, Outcome)> {
        let position = self.search_recent(tag, from)?;
        let receive = self.oldest().get_mut(position)?;
        let filled = (receive.token, receive.fill(tag, from, bytes)?);
        self.recent.bring_to_front(position);
        self.forget(1);
        Some(filled)
    }

    pub fn cancel(&mut self, token: Token) -> bool {
        self.index_recent();
        let slots = || self.indexed.iter().map(|(slot, (_, receive))| (receive.token, slot)).collect();
        let slot = self.by_token.get_or_insert_with(slots).get(&token).copied();
        slot.map(|slot| self.unindex(slot)).is_some()
    }

    /// Takes the receives that want only this endpoint, oldest first.
    pub fn take_all_from(&mut self, endpoint: EndpointId) -> Vec<Receive> {
        self.index_recent();
        let slots: Vec<_> = self.bound.slots(&BY_SENDER.key(0, endpoint)).collect();
        let mut receives: Vec<_> = slots.into_iter().map(|slot| self.unindex(slot)).collect();
        receives.sort_by_key(|receive| receive.sequence);
        receives
    }

    fn take_oldest(&mut self) -> Option<Receive> {
        let oldest = self.recent.front()?;
        let oldest = Receive { buffer: std::mem::replace(&mut oldest.buffer, Buffer::empty()), ..*oldest };
        self.recent.forget_oldest(1);
        Some(oldest)
    }

    fn index_recent(&mut self) {
        while let Some(receive) = self.take_oldest() {
            self.index(receive, false);
        }
    }

    /// `is_old` says that younger receives may have been indexed already.
    fn index(&mut self, receive: Receive, is_old: bool) {
        let Receive { selector, token, sequence, .. } = receive;
        let class = self.count_in(selector.class());
        let (slot, key) = (self.indexed.insert((class, receive)), class.key_of(selector));
        let next = if is_old {
            self.chains.slots(&key).find(|&other| self.indexed[other].1.sequence > sequence)
        } else {
            None
        };
        self.chains.insert(key, slot, next);
        if selector.from.is_some() {
            self.bound.push(BY_SENDER.key_of(selector), slot);
        }
        if let Some(by_token) = &mut self.by_token {
            by_token.insert(token, slot);
        }
    }

    /// Counts one more receive of a class, and returns the class to index it under.
    fn count_in(&mut self, class: Class) -> Class {
        let position = match self.classes.iter().position(|(known, _)| *known == class) {
            Some(position) => position,
            None => self.add_class(class),
        };
        self.classes[position].1 += 1;
        self.classes[position].0
    }

    fn add_class(&mut self, class: Class) -> usize {
        let is_full = self.classes.len() == MOST_CLASSES;
        let nearest =
            if is_full { class.nearest(self.classes.iter().map(|(known, _)| *known)) } else { None };
        let Some((position, common)) = nearest else {
            self.classes.push((class, 0));
            return self.classes.len() - 1;
        };
        let old = std::mem::replace(&mut self.classes[position].0, common);
        if old != common {
            let mut moved: Vec<_> = self.indexed.iter_mut().filter(|(_, (class, _))| *class == old).collect();
            moved.sort_unstable_by_key(|(_, (_, receive))| receive.sequence);
            for (slot, (class, receive)) in moved {
                self.chains.remove(old.key_of(receive.selector), slot);
                self.chains.push(common.key_of(receive.selector), slot);
                *class = common;
            }
        }
        position
    }

    fn unindex(&mut self, slot: usize) -> Receive {
        let (class, receive) = self.indexed.remove(slot);
        self.chains.remove(class.key_of(receive.selector), slot);
        if receive.selector.from.is_some() {
            self.bound.remove(BY_SENDER.key_of(receive.selector), slot);
        }
        if let Some(by_token) = &mut self.by_token {
            by_token.remove(&receive.token);
        }
        self.classes.retain_mut(|(known, count)| {
            *count -= usize::from(*known == class);
            *count > 0
        });
        receive
    }

    pub fn trim(&mut self) {
        if self.len() == 0 && self.recent.capacity() + self.indexed.capacity() > KEPT_CAPACITY {
            *self = Self { sequence: self.sequence, ..Self::default() };
        }
    }
}
