//! Lists of slot numbers, one for each key, that allocate nothing for an entry.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::Selector;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Pair {
    before: u32,
    after: u32,
}

#[derive(Default)]
pub(super) struct Chains {
    /// Each list's ends: the slot `after` its start, and the slot `before` its end.
    ends: HashMap<Selector, Pair>,
    /// Each slot's neighbours.
    links: Vec<Pair>,
}

impl Chains {
    /// A key's slots, oldest first.
    #[inline]
    pub fn slots(&self, key: &Selector) -> impl Iterator<Item = usize> + use<'_> {
        let first = self.ends.get(key).map(|ends| ends.after);
        std::iter::successors(first, |&slot| {
            Some(self.links[slot as usize].after).filter(|&next| next != NONE)
        })
        .map(|slot| slot as usize)
    }

    pub fn push(&mut self, key: Selector, slot: usize) {
        self.insert(key, slot, None);
    }

    /// Puts `slot` before `next`, which is in the key's list, or else at the end.
    pub fn insert(&mut self, key: Selector, slot: usize, next: Option<usize>) {
        let empty = Pair { before: NONE, after: NONE };
        if slot >= self.links.len() {
            self.links.resize(slot + 1, empty);
        }
        let (ends, after) = (self.ends.entry(key).or_insert(empty), next.map_or(NONE, |next| next as u32));
        let before =
            std::mem::replace(&mut self.links.get_mut(after as usize).unwrap_or(ends).before, slot as u32);
        self.links.get_mut(before as usize).unwrap_or(ends).after = slot as u32;
        self.links[slot] = Pair { before, after };
    }

    pub fn remove(&mut self, key: Selector, slot: usize) {
        let Entry::Occupied(mut ends) = self.ends.entry(key) else { return };
        let Pair { before, after } = self.links[slot];
        if (before, after) == (NONE, NONE) {
            ends.remove();
            return;
        }
        self.links.get_mut(before as usize).unwrap_or(ends.get_mut()).after = after;
        self.links.get_mut(after as usize).unwrap_or(ends.get_mut()).before = before;
    }
}
