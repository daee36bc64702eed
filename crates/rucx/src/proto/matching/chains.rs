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
    #[inline]
    pub fn first(&self, key: &Selector) -> Option<usize> {
        self.ends.get(key).map(|ends| ends.after as usize)
    }

    pub fn slots(&self, key: &Selector) -> impl DoubleEndedIterator<Item = usize> {
        Walk { links: &self.links, ends: self.ends.get(key).copied() }
    }

    pub fn push(&mut self, key: Selector, slot: usize) {
        if slot >= self.links.len() {
            self.links.resize(slot + 1, Pair { before: NONE, after: NONE });
        }
        let ends = self.ends.entry(key).or_insert(Pair { before: NONE, after: slot as u32 });
        let before = std::mem::replace(&mut ends.before, slot as u32);
        self.links[slot] = Pair { before, after: NONE };
        if before != NONE {
            self.links[before as usize].after = slot as u32;
        }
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

struct Walk<'a> {
    links: &'a [Pair],
    ends: Option<Pair>,
}

impl Iterator for Walk<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let Pair { before: last, after: first } = self.ends?;
        self.ends = (first != last).then(|| Pair { before: last, after: self.links[first as usize].after });
        Some(first as usize)
    }
}

impl DoubleEndedIterator for Walk<'_> {
    fn next_back(&mut self) -> Option<usize> {
        let Pair { before: last, after: first } = self.ends?;
        self.ends = (first != last).then(|| Pair { before: self.links[last as usize].before, after: first });
        Some(last as usize)
    }
}
