//! A ring of records from one writer to one reader, and its writing end.
//!
//! A record starts with a word that holds its kind, its length and a [`Stamp`].
//! The writer stores that word last, so a writer that dies has published nothing, and a small
//! message costs the reader one cache line.
//!
//! The writer alone decides where a lap ends, with a `JUMP` record. A lap stays within one page until
//! traffic earns it more, which is what keeps hundreds of quiet links cheap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::header::{HEADER, Header, Stamp};
use super::segment::{Draft, Half, LINE, RING};
use super::stale_slots::StaleSlots;
use crate::sys::overlaps_store_misses;

/// The reader goes on at the start of the ring, or after this record if it has a length.
pub(super) const JUMP: u8 = 0xff;
/// Records start at multiples of this.
pub(super) const SLOT: usize = 32;
/// The most bytes that a record of one slot has.
pub(super) const IN_A_SLOT: usize = SLOT - HEADER;
const _: () = assert!(IN_A_SLOT == crate::transport::SHORT_FRAME);
/// Room that ordinary records leave free: for one urgent empty record, and for the header after it.
const SPARE: usize = 2 * SLOT;
/// Where the lap of a quiet ring ends.
const QUIET_LAP: usize = 4096;
/// The lap of a busy ring is at least this long, even while the reader keeps up.
const BUSY_LAP: usize = 32 << 10;
/// It also holds this many records, so that a long one has left the reader's cache before it is overwritten.
const RECORDS_A_LAP: usize = 512;
/// It grows at once to hold this many bodies.
const BODIES_A_LAP: usize = 8;
/// The reader copies one piece of a body while the next is written.
const LONGEST_PIECE: usize = 16 << 10;
/// How far ahead the writer takes cache lines over.
const CLAIM_AHEAD: usize = 1024;
/// How far beyond what it reads a processor fetches.
const GAP: usize = 2048;
/// How many laps make a ring busy.
const LAPS_TO_BE_BUSY: u32 = 4;

/// By how many bytes a worker's rings may still grow beyond what their largest records need.
pub(super) struct RingBudget(pub usize);

/// Where the bytes of a record at `offset` lie, and where the next record starts. Those of a long one end with a
/// cache line, so that data of a round size has whole lines, which copy much faster.
#[inline]
pub(super) fn place(offset: usize, length: usize) -> (usize, usize) {
    if length <= IN_A_SLOT {
        return (offset + HEADER, offset + SLOT);
    }
    let next = (offset + HEADER + length + LINE - 1) & !(LINE - 1);
    (next - length, next)
}

pub(super) struct Writer {
    pub half: Half,
    offset: usize,
    /// Records may end here without a load of the reader's position.
    limit: usize,
    /// Lines have been taken over up to here.
    claimed: usize,
    pub stamp: Stamp,
    lap: u32,
    lap_end: usize,
    /// How far the earlier laps have touched the pages.
    touched: usize,
    /// How much of the lap has been taken from the budget.
    from_budget: usize,
    stale_slots: StaleSlots,
    /// The spare room has been used.
    urgent_at: Option<u32>,
    /// The lap and the sequence number at the last [`Writer::trim`].
    trimmed_at: (u32, u32),
}

impl Writer {
    pub fn new(half: Half) -> Self {
        let (offset, limit) = (RING.start, QUIET_LAP - SPARE);
        Self {
            stamp: Stamp::first(&half),
            half,
            offset,
            limit,
            lap: 0,
            claimed: 0,
            lap_end: QUIET_LAP,
            touched: 0,
            from_budget: 0,
            stale_slots: StaleSlots::none(QUIET_LAP / SLOT),
            urgent_at: None,
            trimmed_at: (0, 1),
        }
    }

    /// Whether a record fits without a load of the reader's position.
    #[inline]
    pub fn fits(&self, length: usize) -> bool {
        place(self.offset, length).1 <= self.limit
    }

    /// Starts a record that [fits](Writer::fits).
    // Most of this folds away for a caller whose length is a constant.
    #[inline(always)]
    pub fn start(&mut self, length: usize) -> Draft<'_> {
        let (offset, (start, next)) = (self.offset, place(self.offset, length));
        if length > IN_A_SLOT {
            self.stale_slots.mark(offset / SLOT + 1..next / SLOT);
        }
        self.move_to(next);
        self.half.draft(offset, start, length)
    }

    /// The room that [`Writer::start`] will give for this length.
    pub fn lend(&mut self, length: usize) -> &mut [u8] {
        let (start, next) = place(self.offset, length);
        // The record may never be started.
        self.stale_slots.mark(self.offset / SLOT + 1..next / SLOT);
        // A packer's short stores would wait for each line in turn.
        self.half.prefetch::<true>(start, length);
        self.half.draft(self.offset, start, length).room
    }

    /// Takes lines over ahead of a burst of records of this length.
    #[inline]
    pub fn claim_ahead(&mut self, length: usize) {
        if self.offset + CLAIM_AHEAD / 4 > self.claimed && length < 2 * CLAIM_AHEAD {
            self.claim(if length <= IN_A_SLOT { CLAIM_AHEAD } else { CLAIM_AHEAD * 5 / 2 });
        }
    }

    /// A store that misses the cache holds up all later ones, but a row of them miss together. Prefetches do not
    /// help: some processors ignore them for a line that they share with the reader.
    #[cold]
    fn claim(&mut self, size: usize) {
        if overlaps_store_misses() {
            // There it would only add stores.
            self.claimed = RING.end;
            return;
        }
        let start = self.claimed.max(self.offset.next_multiple_of(LINE));
        self.claimed = start + size;
        for line in (start..self.claimed.min(self.limit)).step_by(LINE) {
            self.half.draft(line, line + HEADER, 1).room[0] = 0;
        }
    }

    /// Prefetches the lines for a record of this size.
    #[inline]
    pub fn prefetch(&self, size: usize) {
        let start = self.offset & !(LINE - 1);
        let length = (size + self.offset - start).min(CLAIM_AHEAD).min(self.limit.saturating_sub(start));
        self.half.prefetch::<true>(start, length);
    }

    /// Leaves the next lines unused, if there is room. Whoever reads a long record fetches those too, and they would
    /// have to be taken back from there.
    #[inline(never)]
    pub fn leave_gap(&mut self) {
        if self.fits(GAP - HEADER) && self.lap_end > QUIET_LAP {
            let next = place(self.offset, GAP - HEADER).1;
            self.stale_slots.mark(self.offset / SLOT + 1..next / SLOT);
            self.publish_header(JUMP, GAP - HEADER, next);
        }
    }

    /// Writes an empty record even into a full ring, unless the newest record is such a one already.
    pub fn write_urgent(&mut self, kind: u8) {
        if !self.ends_with_urgent() {
            self.publish_header(kind, 0, self.offset + SLOT);
            self.urgent_at = Some(self.stamp.number());
        }
    }

    pub fn ends_with_urgent(&self) -> bool {
        self.urgent_at == Some(self.stamp.number())
    }

    pub fn has_been_here_before(&self) -> bool {
        self.offset <= self.touched
    }

    /// The kinds of the records that the reader has not passed.
    pub fn unread_kinds(&self) -> impl Iterator<Item = u8> {
        let end = (self.lap as usize) << 32 | self.offset;
        let mut position = self.half.consumed.load(Acquire) as usize;
        // The word is 0 until the reader has moved.
        position = if position == 0 { RING.start } else { position };
        let next = move || {
            let header = Header::of((position != end).then(|| self.half.ring_word(position).load(Relaxed))?);
            position = match (header.kind(), header.length()) {
                (JUMP, 0) => (position >> 32).wrapping_add(1) << 32 | RING.start,
                (_, length) => place(position, length).1,
            };
            Some(header.kind())
        };
        // A faulty peer may have written anything.
        std::iter::from_fn(next).take(RING.end / SLOT)
    }

    /// The longest body that the ring could grow to suit.
    pub fn longest_body(&self, budget: &RingBudget) -> usize {
        (self.lap_end + budget.0 / 2) / BODIES_A_LAP
    }

    /// How long the pieces of a `total` that is split over records should be.
    pub fn piece_length(&mut self, total: usize, budget: &mut RingBudget) -> usize {
        // A sender that had to wait for room within one message would wait for its receiver's progress.
        while self.lap_end < total.saturating_mul(BODIES_A_LAP) && self.grow(budget) {}
        total.min((self.lap_end / 4).min(LONGEST_PIECE) & !(LINE - 1))
    }

    #[inline]
    pub fn has_room(&mut self, length: usize, budget: &mut RingBudget) -> bool {
        self.fits(length)
            || self.make_room(place(SLOT, length).1.max(place(0, length).1 + SLOT) - SLOT, budget)
    }

    #[inline(always)]
    fn move_to(&mut self, next: usize) {
        let stamp = self.stamp;
        (self.offset, self.stamp) = (next, stamp.after_ring(1));
        // The reader looks at `next` straight away. Old data there must not pass for a header.
        if self.stale_slots.clear(next / SLOT) {
            self.half.ring_word(next).store(stamp.word(0, 0), Relaxed);
        }
    }

    fn publish_header(&mut self, kind: u8, length: usize, next: usize) {
        let (offset, word) = (self.offset, self.stamp.word(kind, length));
        self.move_to(next);
        self.half.ring_word(offset).store(word, Release);
    }

    /// Where the reader is, and whether that is in the writer's lap.
    fn reader(&self) -> (usize, bool) {
        // Acquires the reader's release in `Reader::move_to`, so that it has finished with what lies before.
        let consumed = self.half.consumed.load(Acquire);
        ((consumed as u32 as usize).clamp(RING.start, RING.end), (consumed >> 32) as u32 == self.lap)
    }

    #[inline(never)]
    fn make_room(&mut self, size: usize, budget: &mut RingBudget) -> bool {
        let (reader, same_lap) = self.reader();
        if !same_lap {
            // The reader is still in the lap before, ahead of us in the ring.
            self.limit = reader.min(self.lap_end) - SPARE;
            return self.offset + size <= self.limit;
        }
        let (needed, from_start) = (self.offset + size + SPARE, RING.start + size + SPARE);
        let behind = self.offset.saturating_sub(reader) > self.lap_end / 2;
        let busy = self.lap_end < BUSY_LAP.max(size * RECORDS_A_LAP)
            && self.lap.wrapping_sub(self.trimmed_at.0) >= LAPS_TO_BE_BUSY;
        // A longer lap costs memory, so it must save the writer a wait or the reader cache misses.
        while needed > self.lap_end && (behind || busy) && self.grow(budget) {}
        if needed > self.lap_end && self.offset < from_start {
            // Wrapping would not make room either, so this record gets its pages whatever the budget says.
            self.set_lap_end(needed.next_multiple_of(QUIET_LAP));
        }
        if needed <= self.lap_end {
            self.limit = self.lap_end - SPARE;
        } else if reader >= from_start {
            self.wrap(reader);
        } else {
            return false;
        }
        true
    }

    fn set_lap_end(&mut self, end: usize) {
        self.lap_end = end;
        self.stale_slots.resize(end / SLOT);
    }

    fn wrap(&mut self, reader: usize) {
        // Headers that no lap reaches could stay until their numbers come round again.
        self.stale_slots.mark(self.offset / SLOT + 1..self.lap_end / SLOT);
        self.touched = self.touched.max(self.offset).min(self.lap_end);
        self.publish_header(JUMP, 0, RING.start);
        self.lap = self.lap.wrapping_add(1);
        self.claimed = 0;
        self.limit = reader.min(self.lap_end) - SPARE;
    }

    fn grow(&mut self, budget: &mut RingBudget) -> bool {
        // No ring takes more than half of what is left, so that the later ones get some.
        let growth = self.lap_end.min(RING.end - self.lap_end);
        let may_grow = growth > 0 && growth <= budget.0 / 2;
        if may_grow {
            (budget.0, self.from_budget) = (budget.0 - growth, self.from_budget + growth);
            self.set_lap_end(self.lap_end + growth);
        }
        may_grow
    }

    /// Gives back the pages of a ring that has carried nothing since the last call. Returns whether
    /// that published a record.
    pub fn trim(&mut self, budget: &mut RingBudget) -> bool {
        let idle = self.trimmed_at.1 == self.stamp.number();
        self.trimmed_at = (self.lap, self.stamp.number());
        let end = self.offset;
        if !idle || self.lap_end == QUIET_LAP || end < RING.start + SPARE || self.reader() != (end, true) {
            return false;
        }
        let page = rustix::param::page_size();
        self.half.discard(page..end / page * page);
        self.half.discard((end + 1).next_multiple_of(page)..RING.end);
        self.return_budget(budget);
        self.set_lap_end(QUIET_LAP);
        self.wrap(end);
        true
    }

    pub fn return_budget(&mut self, budget: &mut RingBudget) {
        budget.0 += std::mem::take(&mut self.from_budget);
    }
}
