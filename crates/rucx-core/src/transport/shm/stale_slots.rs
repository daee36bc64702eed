//! The slots of a ring whose first word may be something other than an old header.
//!
//! Asking the ring instead would fetch a cache line from the reader's core. The marks are bits that change a word at
//! a time: a load that follows a `memset` waits for every earlier store, and so for the ring's lines.

use std::ops::Range;

pub(super) struct StaleSlots(Vec<u64>);

impl StaleSlots {
    /// The number of slots is a multiple of 64.
    pub fn none(slots: usize) -> Self {
        Self(vec![0; slots / 64])
    }

    /// New slots are marked.
    pub fn resize(&mut self, slots: usize) {
        self.0.resize(slots / 64, u64::MAX);
        self.0.shrink_to_fit();
    }

    #[inline]
    pub fn mark(&mut self, Range { mut start, end }: Range<usize>) {
        while start < end
            && let Some(word) = self.0.get_mut(start / 64)
        {
            let count = (end - start).min(64 - start % 64);
            *word |= u64::MAX >> (64 - count) << (start % 64);
            start += count;
        }
    }

    /// Returns whether the slot was marked.
    #[inline]
    pub fn clear(&mut self, slot: usize) -> bool {
        let bit = 1 << (slot % 64);
        let Some(word) = self.0.get_mut(slot / 64).filter(|word| **word & bit != 0) else { return false };
        *word ^= bit;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::StaleSlots;

    #[test]
    fn exactly_the_marked_slots_are_stale_and_only_once() {
        for start in [0, 1, 63, 64, 100] {
            for end in [0, 2, 64, 65, 128, 191, 192, usize::MAX] {
                let mut stale_slots = StaleSlots::none(192);
                stale_slots.mark(start..end);
                assert!((0..192).all(|slot| stale_slots.clear(slot) == (start..end).contains(&slot)
                    && !stale_slots.clear(slot)));
            }
        }
    }
}
