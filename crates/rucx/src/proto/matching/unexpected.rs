//! Messages that wait for their receives.

use std::collections::VecDeque;

use slab::Slab;

use super::chains::Chains;
use super::{Class, ROOMY, Selector};
use crate::op::EndpointId;
use crate::proto::Payload;

/// How many classes of selector have an index at one time.
const MOST_INDEXES: usize = 8;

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
        Some(message)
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
        let position = self
            .indexes
            .iter()
            .position(|(known, _)| *known == class)
            .unwrap_or_else(|| self.build_index(class));
        self.indexes[position].1.first(&selector.key())
    }

    #[cold]
    fn build_index(&mut self, class: Class) -> usize {
        let mut in_order: Vec<_> = self.filed.iter().collect();
        in_order.sort_unstable_by_key(|(_, (arrival, _))| *arrival);
        let mut chains = Chains::default();
        for (slot, (_, message)) in in_order {
            chains.push(class.key(message.tag, message.from), slot);
        }
        if self.indexes.len() == MOST_INDEXES {
            self.indexes.remove(0);
        }
        self.indexes.push((class, chains));
        self.indexes.len() - 1
    }

    pub fn tidy(&mut self) {
        if self.is_empty() && self.fresh.capacity() + self.filed.capacity() > ROOMY {
            *self = Self::default();
        }
    }
}
