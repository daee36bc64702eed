//! A queue for the hottest paths. Its entries are read and written where they lie, by code that always inlines.

/// The entries are `slots[first..end]`. The other slots hold values that own nothing.
pub(crate) struct Fifo<T> {
    slots: Vec<T>,
    first: usize,
    end: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), first: 0, end: 0 }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.end - self.first
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.end == 0
    }

    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Adds an entry if there is a slot for it already.
    #[inline(always)]
    pub fn push_if_room(&mut self, make: impl FnOnce() -> T) -> bool {
        let Some(slot) = self.slots.get_mut(self.end) else { return false };
        std::mem::forget(std::mem::replace(slot, make()));
        self.end += 1;
        true
    }

    /// Lets `fill` write up to `most` entries. It returns how many it wrote, and so does this.
    #[inline(always)]
    pub fn push_many(&mut self, most: usize, fill: impl FnOnce(&mut [T]) -> usize) -> usize
    where
        T: Copy + Default,
    {
        if self.slots.len() < self.end + most {
            self.slots.copy_within(self.first..self.end, 0);
            (self.first, self.end) = (0, self.len());
            self.slots.resize(self.slots.len().max(2 * self.end + most), T::default());
        }
        let count = fill(&mut self.slots[self.end..][..most]);
        self.end += count;
        count
    }

    pub fn push(&mut self, entry: T) {
        if self.end == self.slots.len() && self.first > self.end / 2 {
            self.slots.rotate_left(self.first);
            (self.first, self.end) = (0, self.len());
        }
        match self.slots.get_mut(self.end) {
            Some(slot) => *slot = entry,
            None => self.slots.push(entry),
        }
        self.end += 1;
    }

    #[inline(always)]
    pub fn front(&mut self) -> Option<&mut T> {
        if self.is_empty() { None } else { self.slots.get_mut(self.first) }
    }

    pub fn back(&self) -> Option<&T> {
        self.slots.get(self.end.checked_sub(1)?)
    }

    #[inline(always)]
    pub fn entries(&mut self) -> &mut [T] {
        self.slots.get_mut(self.first..self.end).unwrap_or_default()
    }

    /// Makes an entry the oldest. The others keep their order.
    #[inline]
    pub fn bring_to_front(&mut self, position: usize) {
        let entries = self.entries();
        (0..position).rev().for_each(|index| entries.swap(index, index + 1));
    }

    /// Removes that many entries, which must own nothing by now.
    #[inline(always)]
    pub fn forget_oldest(&mut self, count: usize) {
        self.first += count;
        self.rewind();
    }

    /// Likewise, the newest.
    pub fn forget_back(&mut self) {
        self.end -= 1;
        self.rewind();
    }

    #[inline(always)]
    fn rewind(&mut self) {
        if self.first == self.end {
            (self.first, self.end) = (0, 0);
        }
    }
}

#[test]
fn a_queue_that_is_never_empty_keeps_its_order_and_stays_small() {
    let (mut queue, mut numbers) = (Fifo::<u32>::default(), 0..);
    for oldest in (0..3000).step_by(3) {
        let count = if oldest == 0 { 5 } else { 3 };
        queue.push_many(8, |slots| {
            slots[..count].iter_mut().zip(&mut numbers).map(|(slot, number)| *slot = number).count()
        });
        assert_eq!(queue.entries(), Vec::from_iter(oldest..oldest + 5));
        queue.forget_oldest(3);
    }
    assert!(queue.capacity() <= 16);
}
