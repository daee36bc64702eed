//! A ring of records from one writer to one reader.
//!
//! A record starts with a word that holds its kind, its length and the next number of a sequence.
//! The writer stores that word last, so a writer that dies has published nothing, and a small
//! message costs the reader one cache line.
//!
//! The writer alone decides where a lap ends, with a `WRAP` record. A lap stays within one page until
//! traffic earns it more, which is what keeps hundreds of quiet links cheap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::segment::{Half, RING};
use crate::{Error, Result};

/// The reader goes on at the start of the ring.
const WRAP: u8 = 0xff;
const HEADER: usize = 8;
/// Records start at multiples of this.
const SLOT: usize = 64;
/// Room that ordinary records leave free: for one urgent empty record, and for the header after it.
const SPARE: usize = 2 * SLOT;
/// Where the lap of a quiet ring ends.
const NARROW: usize = 4096;
/// Where the lap of a busy ring ends, while the reader keeps up.
const BRISK: usize = 32 << 10;
/// How many laps make a ring busy.
const BUSY_LAPS: u32 = 4;

/// How many more of a worker's rings may grow beyond what their largest record needs.
pub(super) struct Permits(pub usize);

#[inline(always)]
fn size_of_record(length: usize) -> usize {
    (HEADER + length).next_multiple_of(SLOT)
}

pub(super) struct Writer {
    pub half: Half,
    offset: usize,
    /// Records may end here without a look at the reader.
    limit: usize,
    sequence: u32,
    lap: u32,
    lap_end: usize,
    has_permit: bool,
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
            has_permit: false,
            urgent_at: None,
            trimmed_at: (0, 1),
        }
    }

    /// Writes one record, or returns `false` if it does not fit yet.
    #[inline(always)]
    pub fn write(
        &mut self,
        kind: u8,
        length: usize,
        permits: &mut Permits,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if !self.has_room(length, permits) {
            return false;
        }
        fill(self.half.room(self.offset + HEADER, length));
        self.publish(kind, length, self.offset + size_of_record(length));
        true
    }

    /// Writes an empty record even into a full ring, unless the newest record is such a one already.
    pub fn write_urgent(&mut self, kind: u8) {
        if !self.ends_with_urgent() {
            self.publish(kind, 0, self.offset + SLOT);
            self.urgent_at = Some(self.sequence);
        }
    }

    pub fn ends_with_urgent(&self) -> bool {
        self.urgent_at == Some(self.sequence)
    }

    /// How long the pieces of a `total` that is split over records should be.
    pub fn piece_length(&mut self, total: usize, permits: &mut Permits) -> usize {
        while self.lap_end < total.saturating_mul(4) && self.widen(permits) {}
        total.min((self.lap_end / 4).min(16 << 10) - HEADER)
    }

    #[inline(always)]
    pub fn has_room(&mut self, length: usize, permits: &mut Permits) -> bool {
        let size = size_of_record(length);
        self.offset + size <= self.limit || self.make_room(size, permits)
    }

    #[inline(always)]
    fn publish(&mut self, kind: u8, length: usize, next: usize) {
        let following = self.sequence.wrapping_add(1);
        // The reader looks at `next` straight away. Old data there must not pass for a header.
        let stale = self.half.word(next);
        if (stale.load(Relaxed) >> 32) as u32 == following {
            stale.store(u64::from(!following) << 32, Relaxed);
        }
        let header = u64::from(self.sequence) << 32 | (length as u64) << 8 | u64::from(kind);
        self.half.word(self.offset).store(header, Release);
        (self.offset, self.sequence) = (next, following);
    }

    /// Where the reader is, and whether that is in the writer's lap.
    fn reader(&self) -> (usize, bool) {
        // Acquires the reader's release in `advance`, so that it has finished with what lies before.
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
        let busy = self.lap_end < BRISK && self.lap.wrapping_sub(self.trimmed_at.0) >= BUSY_LAPS;
        while needed > self.lap_end && (behind || busy) && self.widen(permits) {}
        if needed > self.lap_end && self.offset < from_start {
            self.lap_end = needed.next_multiple_of(NARROW);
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

    fn wrap(&mut self, reader: usize) {
        self.publish(WRAP, 0, RING.start);
        self.lap = self.lap.wrapping_add(1);
        self.limit = reader.min(self.lap_end) - SPARE;
    }

    fn widen(&mut self, permits: &mut Permits) -> bool {
        if self.lap_end == RING.end || (!self.has_permit && permits.0 == 0) {
            return false;
        }
        permits.0 -= usize::from(!self.has_permit);
        self.has_permit = true;
        self.lap_end = (self.lap_end * 2).min(RING.end);
        true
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
        self.lap_end = NARROW;
        self.wrap(end);
        true
    }

    pub fn return_permit(&mut self, permits: &mut Permits) {
        permits.0 += usize::from(std::mem::take(&mut self.has_permit));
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
    fn header(&self) -> Option<u64> {
        // Acquires the writer's release in `publish`.
        let header = self.half.word(self.offset).load(Acquire);
        ((header >> 32) as u32 == self.sequence).then_some(header)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.header().is_none()
    }

    /// Shows `handle` the kind and bytes of each record, until it has read about `budget` bytes.
    #[inline(always)]
    pub fn read(&mut self, mut budget: usize, mut handle: impl FnMut(u8, &[u8])) -> Result<()> {
        while let Some(header) = self.header() {
            let (kind, length) = (header as u8, (header as u32 >> 8) as usize);
            let size = size_of_record(length);
            if kind == WRAP {
                self.lap = self.lap.wrapping_add(1);
                self.advance(RING.start);
            } else if self.offset + size < RING.end {
                handle(kind, self.half.bytes(self.offset + HEADER, length));
                self.advance(self.offset + size);
            } else {
                return Err(Error::protocol("a record runs past the end of the ring"));
            }
            let Some(left) = budget.checked_sub(size) else { break };
            budget = left;
        }
        Ok(())
    }

    #[inline(always)]
    fn advance(&mut self, offset: usize) {
        (self.offset, self.sequence) = (offset, self.sequence.wrapping_add(1));
        self.half.consumed().store(u64::from(self.lap) << 32 | offset as u64, Release);
    }
}
