//! One cache line that the two ends of a link write in turn: whoever has read it may put a short record in it.
//!
//! A record in a ring moves its line twice, to the writer and back to the reader. An answer that is written
//! where its question has just been read moves it once. Such a record carries the number of the ring's
//! next record and goes before that, so the two ways keep one order.

use std::sync::atomic::Ordering::Acquire;

use super::segment::{BATON, Draft, Half, LINE};

const HEADER: usize = 8;
const MOST_BYTES: usize = LINE - HEADER;

pub(super) struct Baton {
    half: Half,
    /// Records below this length may be written: none, while it is the other end's turn.
    below: usize,
    /// What this end's headers have in the bit that tells whose they are, above the kind and the length.
    side: u64,
}

const SIDE_SHIFT: u32 = 31;

impl Baton {
    /// The dialler has the first turn. A link that leads to itself has nobody to take turns with.
    pub fn new(outgoing: &Half, incoming: &Half) -> Self {
        let begins = outgoing.is_first() && !incoming.is_first();
        let half = if outgoing.is_first() { outgoing } else { incoming }.clone();
        Self { half, below: if begins { MOST_BYTES + 1 } else { 0 }, side: u64::from(begins) << SIDE_SHIFT }
    }

    #[inline(always)]
    pub fn takes(&self, length: usize) -> bool {
        length < self.below
    }

    /// Passes the turn, with a record that it [takes](Baton::takes). Its header must have the bits that this returns.
    #[inline(always)]
    pub fn start(&mut self, length: usize) -> (Draft<'_>, u64) {
        self.below = 0;
        (self.half.draft(BATON, BATON + HEADER, length), self.side)
    }

    /// The kind and the bytes of the other end's record, if that is here and goes before the ring's of this number.
    #[inline(always)]
    pub fn peek(&self, sequence: u32) -> Option<(u8, &[u8])> {
        if self.below > 0 {
            return None;
        }
        // Acquires the release in `Link::write`.
        let header = self.half.word(BATON).load(Acquire);
        let is_wanted = (header ^ self.side) >> SIDE_SHIFT == u64::from(sequence) << 1 | 1;
        is_wanted.then(|| {
            (header as u8, self.half.bytes(BATON + HEADER, usize::from((header >> 8) as u8).min(MOST_BYTES)))
        })
    }

    /// Takes the turn, once the record has been read.
    #[inline(always)]
    pub fn take(&mut self) {
        self.below = MOST_BYTES + 1;
    }

    /// Gets the line ready for an answer.
    #[inline(always)]
    pub fn anticipate(&self) {
        self.half.prefetch_to_write(BATON, 1);
    }
}
