//! The reading end of a [ring](super::writer).

use std::sync::atomic::Ordering::{Acquire, Release};

use super::header::{Header, STEP, Stamp};
use super::recheck::Snapshot;
use super::segment::{Half, LINE, RING};
use super::writer::{JUMP, place};

pub(super) struct Reader {
    pub half: Half,
    /// The lap times 2³², plus the offset.
    position: usize,
    pub stamp: Stamp,
}

impl Reader {
    pub fn new(half: Half) -> Self {
        Self { stamp: Stamp::first(&half), half, position: RING.start }
    }

    #[inline]
    pub fn header(&self) -> Option<Header> {
        self.stamp.open(self.word_at(self.position))
    }

    /// The place of the next header.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(&self.half, self.position % RING.end)
    }

    #[inline]
    fn word_at(&self, position: usize) -> u64 {
        // Acquires the writer's release of the header.
        self.half.ring_word(position).load(Acquire)
    }

    /// Prefetches the lines of the next `size` bytes.
    #[inline]
    pub fn prefetch(&self, size: usize) {
        self.half.prefetch::<false>((self.position % RING.end) & !(LINE - 1), size + self.position % LINE);
    }

    /// The bytes of the record that starts with `header`, unless it is malformed.
    #[inline]
    pub fn open(&self, header: Header) -> Option<&[u8]> {
        self.open_at(self.position, header.length()).map(|(bytes, _)| bytes)
    }

    /// Also returns where the next record starts.
    #[inline]
    fn open_at(&self, position: usize, length: usize) -> Option<(&[u8], usize)> {
        let (start, next) = place(position, length);
        ((next as u32) < RING.end as u32).then(|| (self.half.bytes(start, length), next))
    }

    /// Moves past that record.
    #[inline]
    pub fn pass(&mut self, header: Header) {
        self.move_to(place(self.position, header.length()).1, self.stamp.after_ring(1));
    }

    /// Goes back to the start or over a gap, if `header` says so.
    #[inline]
    pub fn jump(&mut self, header: Header) -> bool {
        match (header.kind(), header.length()) {
            (JUMP, 0) => {
                let lap = (self.position >> 32).wrapping_add(1);
                self.move_to(lap << 32 | RING.start, self.stamp.after_ring(1));
            }
            (JUMP, _) if self.open(header).is_some() => self.pass(header),
            _ => return false,
        }
        true
    }

    /// Gives each of `takers` a record of the same kind and length as the `first`, and returns how many took theirs.
    /// No place in such a run depends on what is read, so the processor fetches many lines at once.
    #[inline(always)]
    pub fn take_run<T>(
        &mut self,
        first: Header,
        takers: &mut [T],
        mut take: impl FnMut(&mut T, &[u8]) -> bool,
    ) -> usize {
        let (mut position, mut word) = (self.position, self.stamp.word(first.kind(), first.length()));
        for taker in takers {
            if self.word_at(position) != word {
                break;
            }
            match self.open_at(position, first.length()) {
                Some((bytes, next)) if take(taker, bytes) => position = next,
                _ => break,
            }
            word = word.wrapping_add(STEP);
        }
        let count = ((word / STEP) as u32).wrapping_sub(self.stamp.number());
        self.move_to(position, self.stamp.after_ring(count));
        count as usize
    }

    #[inline]
    fn move_to(&mut self, position: usize, stamp: Stamp) {
        (self.position, self.stamp) = (position, stamp);
        self.half.consumed.store(position as u64, Release);
    }
}
