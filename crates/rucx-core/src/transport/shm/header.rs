//! The word that starts a record, and publishes it.

use super::segment::Half;

pub(super) const HEADER: usize = 8;
/// What each record in the ring adds to the word.
pub(super) const STEP: u64 = 1 << 32;

/// What tells the next record of one direction from every older one: its number, which end writes it, and a bit
/// that flips with each record in the reply slot. Those take no number, or an idle ring's could come round again.
#[derive(Clone, Copy)]
pub(super) struct Stamp(u64);

impl Stamp {
    pub fn first(half: &Half) -> Self {
        Self(STEP | u64::from(half.is_first()) << 31)
    }

    /// Whether a header's word is one that the writer of `half` makes.
    pub fn is_from(word: u64, half: &Half) -> bool {
        word != 0 && (word >> 31 & 1 != 0) == half.is_first()
    }

    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn number(self) -> u32 {
        (self.0 / STEP) as u32
    }

    #[inline]
    pub fn after_ring(self, records: u32) -> Self {
        Self(self.0.wrapping_add(u64::from(records) * STEP))
    }

    #[inline]
    pub fn after_reply_slot(self) -> Self {
        Self(self.0 ^ 1 << 30)
    }

    #[inline]
    pub fn word(self, kind: u8, length: usize) -> u64 {
        self.0 | (length as u64) << 8 | u64::from(kind)
    }

    /// The rest of a word that has this stamp.
    #[inline]
    pub fn open(self, word: u64) -> Option<Header> {
        Some(word ^ self.0).filter(|&rest| rest < 1 << 24).map(Header)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Header(u64);

impl Header {
    /// Of a word that this end has written, whatever its stamp.
    pub fn of(word: u64) -> Self {
        Self(word)
    }

    #[inline]
    pub fn kind(self) -> u8 {
        self.0 as u8
    }

    #[inline]
    pub fn length(self) -> usize {
        usize::from((self.0 >> 8) as u16)
    }
}
