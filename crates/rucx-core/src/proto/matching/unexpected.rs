//! Messages that wait for their receives.

use std::collections::VecDeque;

use slab::Slab;

use super::chains::Chains;
use super::{Class, MOST_CLASSES, ROOMY, Selector};
use crate::buffer::EndpointId;
use crate::proto::Payload;

/// A tagged message that no receive has matched.
pub struct Unreceived {
    /// The sender's tag.
    pub tag: u64,
    /// Its bytes, or the promise of them.
    pub payload: Payload,
    /// The endpoint that it came over.
    pub from: EndpointId,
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
pub(crate) enum Spot {
    Fresh,
    Filed(usize),
}

#[derive(Default)]
pub(crate) struct Unexpected {
    /// The newest messages, oldest first.
    fresh: VecDeque<Unreceived>,
    /// Those that are older than all of `fresh`, each with its place in the order of arrival.
    filed: Slab<(u64, Unreceived)>,
    /// All of `filed`, once for each class that has been asked for.
    indexes: Vec<(Class, Chains)>,
    arrivals: u64,
}

impl Unexpected {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() & self.filed.is_empty()
    }

    pub fn len(&self) -> usize {
        self.fresh.len() + self.filed.len()
    }

    #[inline]
    pub fn push(&mut self, message: Unreceived) {
        self.fresh.push_back(message);
    }

    #[inline]
    pub fn find(&mut self, selector: Selector) -> Option<Spot> {
        if !self.filed.is_empty()
            && let Some(slot) = self.first_filed(selector)
        {
            return Some(Spot::Filed(slot));
        }
        let oldest = self.fresh.front()?;
        if selector.matches(oldest.tag, oldest.from) {
            return Some(Spot::Fresh);
        }
        self.file_fresh();
        self.first_filed(selector).map(Spot::Filed)
    }

    #[inline]
    pub fn get(&self, spot: Spot) -> &Unreceived {
        match spot {
            Spot::Fresh => &self.fresh[0],
            Spot::Filed(slot) => &self.filed[slot].1,
        }
    }

    #[inline]
    pub fn remove(&mut self, spot: Spot) -> Option<Unreceived> {
        let Spot::Filed(slot) = spot else { return self.fresh.pop_front() };
        let (_, message) = self.filed.remove(slot);
        for (class, chains) in &mut self.indexes {
            chains.remove(class.key(message.tag, message.from), slot);
        }
        // Shared indexes are coarse, so the masks that are still in use get their own again.
        if self.filed.is_empty() && self.indexes.len() == MOST_CLASSES {
            self.indexes.clear();
        }
        Some(message)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Unreceived> {
        self.filed.iter().map(|(_, (_, message))| message).chain(&self.fresh)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Unreceived) -> bool) {
        self.fresh.retain(&mut keep);
        self.filed.retain(|_, (_, message)| keep(message));
        self.indexes.clear();
    }

    fn file_fresh(&mut self) {
        while let Some(message) = self.fresh.pop_front() {
            let (tag, from) = (message.tag, message.from);
            self.arrivals += 1;
            let slot = self.filed.insert((self.arrivals, message));
            self.indexes.iter_mut().for_each(|(class, chains)| chains.push(class.key(tag, from), slot));
        }
    }

    #[inline(never)]
    fn first_filed(&mut self, selector: Selector) -> Option<usize> {
        let class = selector.class();
        let own = self.indexes.iter().position(|(known, _)| *known == class);
        let position = own.unwrap_or_else(|| self.index_for(class));
        let (class, chains) = &self.indexes[position];
        chains.slots(&class.key_of(selector)).find(|&slot| {
            let (_, message) = &self.filed[slot];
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
        let mut in_order: Vec<_> = self.filed.iter().collect();
        in_order.sort_unstable_by_key(|(_, (arrival, _))| *arrival);
        let mut chains = Chains::default();
        for (slot, (_, message)) in in_order {
            chains.push(class.key(message.tag, message.from), slot);
        }
        chains
    }

    pub fn tidy(&mut self) {
        if self.is_empty() && self.fresh.capacity() + self.filed.capacity() > ROOMY {
            *self = Self::default();
        }
    }
}
