//! Messages that wait for their receives.
//!
//! A long queue is indexed by the first receive that has to look far. Without memory for that, it is searched.

use std::collections::VecDeque;

use slab::Slab;

use super::chains::Chains;
use super::selector::{Class, KEPT_CAPACITY, MOST_CLASSES, SEARCHED, Selector};
use crate::Result;
use crate::buffer::{EndpointId, can_spare, make_room};
use crate::proto::Payload;

/// The most that `indexed`, or one index, takes for a message while it doubles.
const INDEX_BYTES: usize = 192;
/// Indexing fewer messages than this needs no check for memory.
const FEW: usize = 1024;

/// A tagged message that no receive has matched.
pub struct Unreceived {
    /// The sender's tag.
    pub tag: u64,
    /// Its bytes, or the promise of them.
    pub payload: Payload,
    /// The endpoint that it came over.
    pub from: EndpointId,
    pub(crate) arrived_at: u64,
}

impl Unreceived {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.payload.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Where the oldest match is. It holds until the queue changes.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    Recent(usize),
    Indexed(usize),
}

#[derive(Default)]
pub(crate) struct Unexpected {
    /// The newest messages, oldest first.
    recent: VecDeque<Unreceived>,
    /// Those that are older than all of `recent`, each with its place in the order of arrival.
    indexed: Slab<(u64, Unreceived)>,
    /// All of `indexed`, once for each class that has been asked for.
    indexes: Vec<(Class, Chains)>,
    arrivals: u64,
    /// How many messages there was memory to index, when last asked.
    indexable: usize,
}

impl Unexpected {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() & self.indexed.is_empty()
    }

    /// Comes before each [`Unexpected::push`], and before the message is charged to the budget.
    #[inline]
    pub fn make_room(&mut self) -> Result<()> {
        make_room(&mut self.recent)
    }

    pub fn len(&self) -> usize {
        self.recent.len() + self.indexed.len()
    }

    #[inline]
    pub fn push(&mut self, message: Unreceived) {
        self.recent.push_back(message);
    }

    /// The oldest message, unless some are indexed.
    #[inline]
    pub fn oldest(&self) -> Option<&Unreceived> {
        self.recent.front().filter(|_| self.indexed.is_empty())
    }

    #[inline]
    pub fn remove_oldest(&mut self) -> Option<Unreceived> {
        self.recent.pop_front()
    }

    #[inline]
    pub fn find(&mut self, selector: Selector) -> Option<Position> {
        if !self.indexed.is_empty()
            && let Some(slot) = self.first_indexed(selector)
        {
            return Some(Position::Indexed(slot));
        }
        let matches = |message: &Unreceived| selector.matches(message.tag, message.from);
        if let Some(index) = self.recent.iter().take(SEARCHED).position(matches) {
            return Some(Position::Recent(index));
        }
        if self.recent.len() <= SEARCHED {
            return None;
        }
        if !self.index_recent() {
            return self.recent.iter().position(matches).map(Position::Recent);
        }
        self.first_indexed(selector).map(Position::Indexed)
    }

    #[inline]
    pub fn get(&self, position: Position) -> &Unreceived {
        match position {
            Position::Recent(index) => &self.recent[index],
            Position::Indexed(slot) => &self.indexed[slot].1,
        }
    }

    #[inline]
    pub fn remove(&mut self, position: Position) -> Option<Unreceived> {
        let slot = match position {
            Position::Recent(0) => return self.remove_oldest(),
            Position::Recent(index) => return self.recent.remove(index),
            Position::Indexed(slot) => slot,
        };
        let (_, message) = self.indexed.remove(slot);
        for (class, chains) in &mut self.indexes {
            chains.remove(class.key(message.tag, message.from), slot);
        }
        // Shared indexes are coarse, so the masks that are still in use get their own again.
        if self.indexed.is_empty() && self.indexes.len() == MOST_CLASSES {
            self.indexes.clear();
        }
        Some(message)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Unreceived> {
        self.indexed.iter().map(|(_, (_, message))| message).chain(&self.recent)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Unreceived) -> bool) {
        self.recent.retain(&mut keep);
        self.indexed.retain(|_, (_, message)| keep(message));
        self.indexes.clear();
    }

    /// Returns whether there was memory for it.
    fn index_recent(&mut self) -> bool {
        if self.len() > self.indexable.max(FEW) {
            let count = self.len() + self.len() / 4;
            if !can_spare(count * (1 + self.indexes.len()) * INDEX_BYTES) {
                return false;
            }
            self.indexable = count;
        }
        while let Some(message) = self.recent.pop_front() {
            let (tag, from) = (message.tag, message.from);
            self.arrivals += 1;
            let slot = self.indexed.insert((self.arrivals, message));
            self.indexes.iter_mut().for_each(|(class, chains)| chains.push(class.key(tag, from), slot));
        }
        true
    }

    #[inline(never)]
    fn first_indexed(&mut self, selector: Selector) -> Option<usize> {
        let class = selector.class();
        let own = self.indexes.iter().position(|(known, _)| *known == class);
        let Some(position) = own.or_else(|| self.index_for(class)) else {
            return self.search_indexed(selector);
        };
        let (class, chains) = &self.indexes[position];
        chains.slots(&class.key_of(selector)).find(|&slot| {
            let (_, message) = &self.indexed[slot];
            selector.matches(message.tag, message.from)
        })
    }

    #[cold]
    fn search_indexed(&self, selector: Selector) -> Option<usize> {
        let matching =
            self.indexed.iter().filter(|(_, (_, message))| selector.matches(message.tag, message.from));
        matching.min_by_key(|(_, (arrival, _))| *arrival).map(|(slot, _)| slot)
    }

    /// The position of an index that can serve a class which has none of its own, if there is memory for one.
    #[cold]
    fn index_for(&mut self, class: Class) -> Option<usize> {
        match class.nearest(self.indexes.iter().map(|(known, _)| *known)) {
            Some((position, common)) if self.indexes.len() == MOST_CLASSES => {
                if self.indexes[position].0 != common {
                    self.indexes[position] = (common, self.build_index(common)?);
                }
                Some(position)
            }
            _ => {
                self.indexes.push((class, self.build_index(class)?));
                Some(self.indexes.len() - 1)
            }
        }
    }

    fn build_index(&self, class: Class) -> Option<Chains> {
        if self.indexed.len() > FEW && !can_spare(self.indexed.len() * INDEX_BYTES) {
            return None;
        }
        let mut in_order: Vec<_> = self.indexed.iter().collect();
        in_order.sort_unstable_by_key(|(_, (arrival, _))| *arrival);
        let mut chains = Chains::default();
        for (slot, (_, message)) in in_order {
            chains.push(class.key(message.tag, message.from), slot);
        }
        Some(chains)
    }

    pub fn trim(&mut self) {
        if self.is_empty() && self.recent.capacity() + self.indexed.capacity() > KEPT_CAPACITY {
            *self = Self::default();
        }
    }
}
