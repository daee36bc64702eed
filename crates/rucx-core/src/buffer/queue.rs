//! A queue of operations, any of which can be cancelled in constant time.
//!
//! A cancelled entry leaves a hole, so that the others keep their positions. The index from tokens to
//! positions is filled in only by cancels, so a program that makes none pays nothing for it.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::Token;

/// An item, and the token by which it can be cancelled.
pub(crate) type Entry<T> = (Option<Token>, T);

pub(crate) struct OperationQueue<T> {
    /// Neither end is a hole.
    slots: VecDeque<Option<Entry<T>>>,
    /// The position of the first slot.
    start: usize,
    index: Option<Box<Index>>,
}

#[derive(Default)]
struct Index {
    /// An entry that has left stays here, so a position is checked before it is used.
    positions: HashMap<Token, usize>,
    /// The slots from this position on have not been looked at.
    end: usize,
    holes: usize,
}

impl<T> Default for OperationQueue<T> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), start: 0, index: None }
    }
}

impl<T> OperationQueue<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The number of slots, holes included.
    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn capacity(&self) -> usize {
        self.slots.capacity()
    }

    #[inline]
    pub fn push_back(&mut self, token: Option<Token>, item: T) {
        self.slots.push_back(Some((token, item)));
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.slots.front()?.as_ref().map(|(_, item)| item)
    }

    #[inline(always)]
    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.slots.front_mut()?.as_mut().map(|(_, item)| item)
    }

    #[inline(always)]
    pub fn pop_entry(&mut self) -> Option<Entry<T>> {
        let entry = self.slots.pop_front()?;
        self.start += 1;
        if self.index.is_some() {
            self.trim();
        }
        entry
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        self.pop_entry().map(|(_, item)| item)
    }

    #[inline]
    pub fn pop_front_if(&mut self, is_due: impl FnOnce(&T) -> bool) -> Option<T> {
        if is_due(self.front()?) { self.pop_front() } else { None }
    }

    /// Undoes [`OperationQueue::pop_entry`].
    #[inline]
    pub fn restore(&mut self, entry: Entry<T>) {
        self.start -= 1;
        // It may have had holes behind it.
        if let (Some(index), Some(token)) = (&mut self.index, entry.0) {
            index.positions.insert(token, self.start);
        }
        self.slots.push_front(Some(entry));
    }

    pub fn back_mut(&mut self) -> Option<&mut T> {
        self.slots.back_mut()?.as_mut().map(|(_, item)| item)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten().map(|(_, item)| item)
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        self.slots.into_iter().flatten().map(|(_, item)| item)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.slots.retain(|slot| slot.as_ref().is_some_and(|(_, item)| keep(item)));
        self.index = None;
    }

    /// The item with this token, and the item in the slot before it.
    pub fn find(&mut self, token: Token) -> Option<(Option<&T>, &T)> {
        let offset = self.locate(token)?;
        let item_at = |offset: usize| self.slots.get(offset)?.as_ref().map(|(_, item)| item);
        Some((item_at(offset.wrapping_sub(1)), item_at(offset)?))
    }

    pub fn remove(&mut self, token: Token) -> Option<T> {
        let offset = self.locate(token)?;
        self.remove_at(offset)
    }

    /// Removes the item in the slot before the one with this token.
    pub fn remove_before(&mut self, token: Token) -> Option<T> {
        let offset = self.locate(token)?.checked_sub(1)?;
        self.remove_at(offset)
    }

    fn remove_at(&mut self, offset: usize) -> Option<T> {
        let (_, item) = self.slots[offset].take()?;
        self.index.get_or_insert_default().holes += 1;
        self.trim();
        Some(item)
    }

    fn locate(&mut self, token: Token) -> Option<usize> {
        if self.slots.is_empty() {
            return None;
        }
        // Starting afresh costs no more than the cancels and departures that made this necessary.
        let length = self.slots.len();
        if self
            .index
            .as_ref()
            .is_some_and(|index| 2 * index.holes > length || index.positions.len() > 4 * length)
        {
            self.retain(|_| true);
        }
        let index = self.index.get_or_insert_default();
        for position in index.end.max(self.start)..self.start + self.slots.len() {
            if let Some((Some(token), _)) = self.slots[position - self.start] {
                index.positions.insert(token, position);
            }
        }
        index.end = self.start + self.slots.len();
        let offset = index.positions.get(&token)?.checked_sub(self.start)?;
        matches!(self.slots.get(offset)?, Some((Some(own), _)) if *own == token).then_some(offset)
    }

    /// Drops the holes at both ends.
    #[cold]
    fn trim(&mut self) {
        let Some(index) = &mut self.index else { return };
        while self.slots.pop_front_if(|slot| slot.is_none()).is_some() {
            (self.start, index.holes) = (self.start + 1, index.holes - 1);
        }
        while self.slots.pop_back_if(|slot| slot.is_none()).is_some() {
            index.holes -= 1;
        }
        index.end = index.end.min(self.start + self.slots.len());
        if self.slots.is_empty() {
            self.index = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::model::Dice;

    #[test]
    fn it_behaves_as_a_list_that_is_searched() {
        for seed in 0..200 {
            let (mut dice, mut queue, mut list) =
                (Dice::seeded(seed), OperationQueue::default(), VecDeque::new());
            for _ in 0..600 {
                // Few tokens, so that they are used again.
                let token = Token(dice.below(40) as u64);
                let position = list.iter().position(|&own| own == token);
                match dice.below(8) {
                    0..4 if position.is_none() => {
                        queue.push_back(Some(token), token);
                        list.push_back(token);
                    }
                    4 => assert_eq!(queue.pop_front(), list.pop_front()),
                    5 => queue.pop_entry().into_iter().for_each(|entry| queue.restore(entry)),
                    _ => assert_eq!(queue.remove(token), position.and_then(|position| list.remove(position))),
                }
                assert!(queue.iter().eq(&list) && queue.front() == list.front(), "seed {seed}");
            }
        }
    }

    #[test]
    fn holes_behind_a_stuck_entry_do_not_pile_up() {
        let mut queue = OperationQueue::default();
        queue.push_back(None, 0);
        for number in 1..10_000 {
            queue.push_back(Some(Token(number)), number);
            queue.remove(Token(number - 1));
        }
        assert!(queue.iter().eq(&[0, 9999]) && queue.len() < 8);
    }
}
