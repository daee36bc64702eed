//! A ring of records from one writer to one reader.
//!
//! A record starts with a word that holds its kind, its length and the next number of a sequence.
//! The writer stores that word last, so a writer that dies has published nothing, and a small
//! message costs the reader one cache line.
//!
//! The writer alone decides where a lap ends, with a `WRAP` record. A lap stays within one page until
//! traffic earns it more, which is what keeps hundreds of quiet links cheap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::segment::{Draft, Half, LINE, RING};

/// The reader goes on at the start of the ring.
const WRAP: u8 = 0xff;
const HEADER: usize = 8;
/// Records start at multiples of this.
pub(super) const SLOT: usize = 32;
/// Room that ordinary records leave free: for one urgent empty record, and for the header after it.
const SPARE: usize = 2 * SLOT;
/// Where the lap of a quiet ring ends.
const NARROW: usize = 4096;
/// The lap of a busy ring is at least this long, even while the reader keeps up.
const BRISK: usize = 32 << 10;
/// It also holds this many records, so that a long one has left the reader's cache before it is overwritten.
const RECORDS_A_LAP: usize = 256;
const LONGEST_PIECE: usize = 32 << 10;
/// How far ahead the writer takes cache lines over.
const LOOK_AHEAD: usize = 1024;
/// How many laps make a ring busy.
const BUSY_LAPS: u32 = 4;

/// By how many bytes a worker's rings may still grow beyond what their largest records need.
pub(super) struct Permits(pub usize);

/// Where the bytes of a record at `offset` lie, and where the next record starts. Those of a long one end with a
/// cache line, so that data of a round size has whole lines, which copy much faster.
#[inline(always)]
fn place(offset: usize, length: usize) -> (usize, usize) {
    if length <= SLOT - HEADER {
        return (offset + HEADER, offset + SLOT);
    }
    let next = (offset + HEADER + length + LINE - 1) & !(LINE - 1);
    (next - length, next)
}

#[inline(always)]
pub(super) fn header(sequence: u32, kind: u8, length: usize) -> u64 {
    u64::from(sequence) << 32 | (length as u64) << 8 | u64::from(kind)
}

pub(super) struct Writer {
    pub half: Half,
    offset: usize,
    /// Records may end here without a look at the reader.
    limit: usize,
    sequence: u32,
    lap: u32,
    lap_end: usize,
    /// How much of the lap has been taken from the permits.
    permitted: usize,
    /// For each slot, whether its first word may be something other than an old header. Asking the ring
    /// instead would fetch a cache line from the reader's core.
    littered: Vec<bool>,
    /// The spare room has been used.
    urgent_at: Option<u32>,
    /// The lap and the sequence number at the last [`Writer::trim`].
    trimmed_at: (u32, u32),
}

impl Writer {
    pub fn new(half: Half) -> Self {
        let (offset, limit) = (RING.start, NARROW - SPARE);
        Self {
            half,
            offset,
            limit,
            sequence: 1,
            lap: 0,
            lap_end: NARROW,
            permitted: 0,
            littered: vec![false; NARROW / SLOT],
            urgent_at: None,
            trimmed_at: (0, 1),
        }
    }

    /// Whether a record fits without a look at the reader.
    #[inline(always)]
    pub fn fits(&self, length: usize) -> bool {
        place(self.offset, length).1 <= self.limit
    }

    /// Starts a record that [fits](Writer::fits).
    #[inline(always)]
    pub fn start(&mut self, length: usize) -> Draft<'_> {
        let (offset, (start, next)) = (self.offset, place(self.offset, length));
        if length > SLOT - HEADER {
            self.littered[offset / SLOT + 1..next / SLOT].fill(true);
        }
        self.move_to(next);
        self.half.draft(offset, start, length)
    }

    /// Takes lines over well ahead of a burst of records of this size, since a store that misses the cache
    /// holds up all later ones.
    #[inline(always)]
    pub fn look_ahead(&self, length: usize) {
        let start = self.offset + LOOK_AHEAD;
        if start < self.limit && length < LOOK_AHEAD / 2 {
            self.half.prefetch_to_write(start, length + HEADER);
        }
    }

    /// The number of the next record.
    #[inline(always)]
    pub fn sequence(&self) -> u32 {
        self.sequence
    }

    /// Gets the lines ready for a record of this size.
    #[inline(always)]
    pub fn anticipate(&self, size: usize) {
        let start = self.offset & !(LINE - 1);
        self.half.prefetch_to_write(
            start,
            (size + self.offset - start).min(LOOK_AHEAD).min(self.limit.saturating_sub(start)),
        );
    }

    /// Writes an empty record even into a full ring, unless the newest record is such a one already.
    pub fn write_urgent(&mut self, kind: u8) {
        if !self.ends_with_urgent() {
            self.publish_empty(kind, self.offset + SLOT);
            self.urgent_at = Some(self.sequence);
        }
    }

    pub fn ends_with_urgent(&self) -> bool {
        self.urgent_at == Some(self.sequence)
    }

    /// How long the pieces of a `total` that is split over records should be.
    pub fn piece_length(&mut self, total: usize, permits: &mut Permits) -> usize {
        while self.lap_end < total.saturating_mul(8) && self.widen(permits) {}
        total.min((self.lap_end / 4).min(LONGEST_PIECE) & !(LINE - 1))
    }

    #[inline(always)]
    pub fn has_room(&mut self, length: usize, permits: &mut Permits) -> bool {
        self.fits(length)
            || self.make_room(place(SLOT, length).1.max(place(0, length).1 + SLOT) - SLOT, permits)
    }

    #[inline(always)]
    fn move_to(&mut self, next: usize) {
        let sequence = self.sequence;
        (self.offset, self.sequence) = (next, sequence.wrapping_add(1));
        // The reader looks at `next` straight away. Old data there must not pass for a header.
        if self.littered[next / SLOT] {
            self.littered[next / SLOT] = false;
            self.half.ring_word(next).store(header(sequence, 0, 0), Relaxed);
        }
    }

    fn publish_empty(&mut self, kind: u8, next: usize) {
        let (offset, word) = (self.offset, header(self.sequence, kind, 0));
        self.move_to(next);
        self.half.ring_word(offset).store(word, Release);
    }

    /// Where the reader is, and whether that is in the writer's lap.
    fn reader(&self) -> (usize, bool) {
        // Acquires the reader's release in `report`, so that it has finished with what lies before.
        let consumed = self.half.consumed().load(Acquire);
        ((consumed as u32 as usize).clamp(RING.start, RING.end), (consumed >> 32) as u32 == self.lap)
    }

    #[inline(never)]
    fn make_room(&mut self, size: usize, permits: &mut Permits) -> bool {
        let (reader, same_lap) = self.reader();
        if !same_lap {
            self.limit = reader.min(self.lap_end) - SPARE;
            return self.offset + size <= self.limit;
        }
        let (needed, from_start) = (self.offset + size + SPARE, RING.start + size + SPARE);
        let behind = self.offset.saturating_sub(reader) > self.lap_end / 2;
        let busy = self.lap_end < BRISK.max(size * RECORDS_A_LAP)
            && self.lap.wrapping_sub(self.trimmed_at.0) >= BUSY_LAPS;
        while needed > self.lap_end && (behind || busy) && self.widen(permits) {}
        if needed > self.lap_end && self.offset < from_start {
            self.set_lap_end(needed.next_multiple_of(NARROW));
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
        self.littered.resize(end / SLOT, true);
        self.littered.shrink_to_fit();
    }

    fn wrap(&mut self, reader: usize) {
        // Headers that no lap reaches could stay until their numbers come round again.
        self.littered.get_mut(self.offset / SLOT + 1..).unwrap_or_default().fill(true);
        self.publish_empty(WRAP, RING.start);
        self.lap = self.lap.wrapping_add(1);
        self.limit = reader.min(self.lap_end) - SPARE;
    }

    fn widen(&mut self, permits: &mut Permits) -> bool {
        // No ring takes more than half of what is left, so that the later ones get some.
        let growth = self.lap_end.min(RING.end - self.lap_end);
        let may_grow = growth > 0 && growth <= permits.0 / 2;
        if may_grow {
            (permits.0, self.permitted) = (permits.0 - growth, self.permitted + growth);
            self.set_lap_end(self.lap_end + growth);
        }
        may_grow
    }

    /// Gives back the pages of a ring that has carried nothing since the last call. Returns whether
    /// that published a record.
    pub fn trim(&mut self, permits: &mut Permits) -> bool {
        let idle = self.trimmed_at.1 == self.sequence;
        self.trimmed_at = (self.lap, self.sequence);
        let end = self.offset;
        if !idle || self.lap_end == NARROW || end < RING.start + SPARE || self.reader() != (end, true) {
            return false;
        }
        let page = rustix::param::page_size();
        self.half.discard(page..end / page * page);
        self.half.discard((end + 1).next_multiple_of(page)..RING.end);
        self.return_permit(permits);
        self.set_lap_end(NARROW);
        self.wrap(end);
        true
    }

    pub fn return_permit(&mut self, permits: &mut Permits) {
        permits.0 += std::mem::take(&mut self.permitted);
    }
}

pub(super) struct Reader {
    pub half: Half,
    offset: usize,
    sequence: u32,
    lap: u32,
}

impl Reader {
    pub fn new(half: Half) -> Self {
        Self { half, offset: RING.start, sequence: 1, lap: 0 }
    }

    #[inline(always)]
    pub fn header(&self) -> Option<u64> {
        // Acquires the writer's release of the header.
        let header = self.half.ring_word(self.offset).load(Acquire);
        ((header >> 32) as u32 == self.sequence).then_some(header)
    }

    /// The number of the next record.
    #[inline(always)]
    pub fn sequence(&self) -> u32 {
        self.sequence
    }

    /// Asks for the lines of the next `size` bytes.
    #[inline(always)]
    pub fn anticipate(&self, size: usize) {
        self.half.prefetch(self.offset & !(LINE - 1), size + self.offset % LINE);
    }

    /// The kind and the bytes of the record that starts with `header`, unless that ends a lap or is malformed.
    #[inline(always)]
    pub fn open(&self, header: u64) -> Option<(u8, &[u8])> {
        let (kind, length) = (header as u8, usize::from((header >> 8) as u16));
        let (start, next) = place(self.offset, length);
        (kind != WRAP && next < RING.end).then(|| (kind, self.half.bytes(start, length)))
    }

    /// Moves past a record of this length.
    #[inline(always)]
    pub fn pass(&mut self, length: usize) {
        self.advance(place(self.offset, length).1);
        if length > SLOT - HEADER {
            self.report();
        }
    }

    /// Goes back to the start, if `header` says so.
    #[inline(always)]
    pub fn start_lap(&mut self, header: u64) -> bool {
        let wraps = header as u8 == WRAP && self.offset > RING.start;
        if wraps {
            self.lap = self.lap.wrapping_add(1);
            self.advance(RING.start);
        }
        wraps
    }

    #[inline(always)]
    fn advance(&mut self, offset: usize) {
        (self.offset, self.sequence) = (offset, self.sequence.wrapping_add(1));
    }

    /// Tells the writer how far the reader has come.
    #[inline(always)]
    pub fn report(&self) {
        self.half.consumed().store(u64::from(self.lap) << 32 | self.offset as u64, Release);
    }
}
