//! A cache line that the two ends of a link write in turn: whoever has read it may put a short record there.
//!
//! A record in a ring moves its line twice, to the writer and back to the reader. A reply that is written
//! where its request has just been read moves it once. Records of both ways take their
//! [`Stamp`]s from one series, so they keep one order.
//!
//! Longer records, and two ends that write at the same time, do better in the ring, whose lines can be prefetched.

use std::sync::atomic::Ordering::Acquire;

use super::header::{HEADER, Header, Stamp};
use super::recheck::Snapshot;
use super::segment::{Draft, Half, REPLY_SLOT};

const MOST_BYTES: usize = REPLY_SLOT.end - REPLY_SLOT.start - HEADER;

/// For how many rounds the slot is left unused, once the two ends have been seen to write at the same time.
const PAUSE: u32 = 128;

pub(super) struct ReplySlot {
    half: Half,
    /// Records below this length may be written: none, while it is the other end's turn or during a pause.
    below: usize,
    has_turn: bool,
    /// What is left of the pause.
    pause: u32,
}

impl ReplySlot {
    /// The connecting side has the first turn. A link that leads to itself has nobody to take turns with.
    pub fn new(outgoing: &Half, incoming: &Half) -> Self {
        let begins = outgoing.is_first() && !incoming.is_first();
        let half = if outgoing.is_first() { outgoing } else { incoming }.clone();
        Self { half, below: if begins { MOST_BYTES + 1 } else { 0 }, has_turn: begins, pause: 0 }
    }

    #[inline]
    pub fn takes(&self, length: usize) -> bool {
        length < self.below
    }

    /// Passes the turn, with a record that it [takes](ReplySlot::takes).
    #[inline]
    pub fn start(&mut self, length: usize) -> Draft<'_> {
        (self.below, self.has_turn) = (0, false);
        self.half.draft(REPLY_SLOT.start, REPLY_SLOT.start + HEADER, length)
    }

    /// The header of the other end's record, if that is here and has this stamp.
    #[inline]
    pub fn header(&self, stamp: Stamp) -> Option<Header> {
        if self.has_turn {
            return None;
        }
        // The line then comes in a state in which the reply can be written.
        self.half.prefetch::<true>(REPLY_SLOT.start, 1);
        // Acquires the release in `Link::write`.
        stamp.open(self.half.word(REPLY_SLOT.start).load(Acquire))
    }

    /// The place of the other end's header, if it is that end's turn.
    pub fn snapshot(&self) -> Option<Snapshot> {
        (!self.has_turn).then(|| Snapshot::of(&self.half, REPLY_SLOT.start))
    }

    /// The bytes of the other end's record, unless it is malformed.
    #[inline]
    pub fn open(&self, header: Header) -> Option<&[u8]> {
        (header.length() <= MOST_BYTES).then(|| self.half.bytes(REPLY_SLOT.start + HEADER, header.length()))
    }

    /// The kind of this end's record, if that is here and has not been read.
    pub fn unread_kind(&self, outgoing: &Half) -> Option<u8> {
        let word = self.half.word(REPLY_SLOT.start).load(Acquire);
        let is_read = (word ^ outgoing.reply_slot_taken.load(Acquire)) >> 24 == 0;
        (Stamp::is_from(word, outgoing) && !is_read).then(|| Header::of(word).kind())
    }

    /// Takes the turn, once the record has been read.
    #[inline]
    pub fn take(&mut self) {
        self.has_turn = true;
        self.below = if self.pause == 0 { MOST_BYTES + 1 } else { 0 };
    }

    /// A record of this length has come through the ring, after this end wrote to the slot. A reply that short would
    /// have come through the slot, so the two must have crossed.
    #[inline]
    pub fn note_ring_record(&mut self, length: usize) {
        if length <= MOST_BYTES {
            self.pause = PAUSE;
        }
    }

    #[inline]
    pub fn count_down_pause(&mut self) {
        if self.pause > 0 {
            self.pause -= 1;
            if self.has_turn {
                self.take();
            }
        }
    }
}
