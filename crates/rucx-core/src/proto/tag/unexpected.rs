//! Messages that wait for their receives.

use std::collections::VecDeque;

use slab::Slab;

use super::chains::Chains;
use super::selector::{Class, KEPT_CAPACITY, MOST_CLASSES, SEARCHED, Selector};
use crate::Result;
use crate::buffer::{EndpointId, make_room};
use crate::proto::Payload;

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
        self.index_recent();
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

    fn index_recent(&mut self) {
        while let Some(message) = self.recent.pop_front() {
            let (tag, from) = (message.tag, message.from);
            self.arrivals += 1;
            let slot = self.indexed.insert((self.arrivals, message));
            self.indexes.iter_mut().for_each(|(class, chains)| chains.push(class.key(tag, from), slot));
        }
    }

    #[inline(never)]
    fn first_indexed(&mut self, selector: Selector) -> Option<usize> {
        let class = selector.class();
        let own = self.indexes.iter().position(|(known, _)| *known == class);
        let position = own.unwrap_or_else(|| self.index_for(class));
        let (class, chains) = &self.indexes[position];
        chains.slots(&class.key_of(selector)).find(|&slot| {
            let (_, message) = &self.indexed[slot];
            selector.matches(message.tag, message.from)
        })
    }

    /// The position of an index that can serve a class which has none of its own.
    #[cold]
    fn index_for(&mut self, class: Class) -> usize {
        match class.nearest(self.indexes.iter().map(|(known, _)| *known)) {
            Some((position, common)) if self.indexes.len() == MOST_CLASSES => {
                if self.indexes[position].0 != common {
                    self.indexes[position] = (common, self.build_index(common));
                }
                position
            }
            _ => {
                self.indexes.push((class, self.build_index(class)));
                self.indexes.len() - 1
            }
        }
    }

    fn build_index(&self, class: Class) -> Chains {
        let mut in_order: Vec<_> = self.indexed.iter().collect();
        in_order.sort_unstable_by_key(|(_, (arrival, _))| *arrival);
        let mut chains = Chains::default();
        for (slot, (_, message)) in in_order {
            chains.push(class.key(message.tag, message.from), slot);
        }
        chains
    }

    pub fn trim(&mut self) {
        if self.is_empty() && self.recent.capacity() + self.indexed.capacity() > KEPT_CAPACITY {
            *self = Self::default();
        }
    }
}
