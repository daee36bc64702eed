//! A few cache lines that the two ends of a link write in turn: whoever has read them may put a short record there.
//!
//! A record in a ring moves its lines twice, to the writer and back to the reader. A reply that is written
//! where its request has just been read moves them once. Records of both ways take their
//! [`Stamp`]s from one series, so they keep one order.

use std::sync::atomic::Ordering::Acquire;

use super::header::{HEADER, Header, Stamp};
use super::recheck::Snapshot;
use super::segment::{Draft, Half, LINE, REPLY_SLOT};

const MOST_BYTES: usize = REPLY_SLOT.end - REPLY_SLOT.start - HEADER;

pub(super) struct ReplySlot {
    half: Half,
    /// Records below this length may be written: none, while it is the other end's turn.
    below: usize,
}

impl ReplySlot {
    /// The connecting side has the first turn. A link that leads to itself has nobody to take turns with.
    pub fn new(outgoing: &Half, incoming: &Half) -> Self {
        let begins = outgoing.is_first() && !incoming.is_first();
        let half = if outgoing.is_first() { outgoing } else { incoming }.clone();
        Self { half, below: if begins { MOST_BYTES + 1 } else { 0 } }
    }

    #[inline]
    pub fn takes(&self, length: usize) -> bool {
        length < self.below
    }

    /// Passes the turn, with a record that it [takes](ReplySlot::takes).
    #[inline]
    pub fn start(&mut self, length: usize) -> Draft<'_> {
        self.below = 0;
        self.half.draft(REPLY_SLOT.start, REPLY_SLOT.start + HEADER, length)
    }

    /// The header of the other end's record, if that is here and has this stamp.
    #[inline]
    pub fn header(&self, stamp: Stamp) -> Option<Header> {
        if self.below > 0 {
            return None;
        }
        // The line then comes in a state in which the reply can be written.
        self.half.prefetch::<true>(REPLY_SLOT.start, 1);
        // Acquires the release in `Link::write`.
        stamp.open(self.half.word(REPLY_SLOT.start).load(Acquire))
    }

    /// The place of the other end's header, if it is that end's turn.
    pub fn snapshot(&self) -> Option<Snapshot> {
        (self.below == 0).then(|| Snapshot::of(&self.half, REPLY_SLOT.start))
    }

    /// Prefetches the lines of the other end's record of this length. Returns whether that could come this way.
    #[inline]
    pub fn prefetch(&self, length: usize) -> bool {
        let could_come = self.below == 0 && length <= MOST_BYTES;
        if could_come {
            self.half.prefetch::<true>(REPLY_SLOT.start, HEADER + length);
        }
        could_come
    }

    /// That record's bytes, unless it is malformed.
    #[inline]
    pub fn open(&self, header: Header) -> Option<&[u8]> {
        if header.length() > LINE - HEADER {
            self.prefetch(header.length());
        }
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
        self.below = MOST_BYTES + 1;
    }
}
