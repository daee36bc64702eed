//! The sending half of a TCP link: small records are gathered, large bodies written in place.

use std::io::IoSlice;

use super::{HEADER, SKEW, Socket, Tls};
use crate::transport::{BODY, carries_data};

/// Gathered bytes are written once there are this many.
pub(super) const BATCH: usize = 64 << 10;
/// Bodies shorter than these are cheaper to copy than to write by themselves, alone and in a burst.
const SMALL_BODY: usize = 8 << 10;
const SMALL_BODY_IN_BURST: usize = 32 << 10;
/// TCP's time goes to segments. A body up to this long has few, so in a burst it shares its last with the next record.
const SHARES_SEGMENT: usize = 128 << 10;
const LARGEST_BODY: usize = 1 << 20;
/// A large body starts at a multiple of this within its write.
const ALIGNMENT: usize = 64;
/// The kind of a record that is skipped.
const PADDING: u8 = 0xf1;
const MOST_POOLED: usize = 64;

fn header(kind: u8, length: usize) -> [u8; HEADER] {
    ((length as u32) << 8 | u32::from(kind)).to_le_bytes()
}

#[derive(Default)]
pub(super) struct Output {
    /// `bytes[start..end]` waits to be written. The storage comes from the pool.
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// How much of a body record whose header has been written or gathered is still to come.
    body_left: usize,
    /// How long the next body record may be, if that is more than its first run. Its reader then has no header to
    /// look for between the runs, and reads each straight into its place.
    pub expected_body: usize,
    /// The kernel may be holding back a part-filled segment, since it was told that more would follow.
    is_corked: bool,
    /// How many bytes have been taken since the last that [carries data](carries_data).
    pub trailing_control: usize,
    /// The socket was full at the last try.
    pub congested: bool,
    /// The link's input uses it too.
    pub tls: Option<Tls>,
}

/// Storage for [`Output`]s, so that a quiet link holds none.
#[derive(Default)]
pub(super) struct BufferPool(Vec<Vec<u8>>);

impl Output {
    pub fn new(tls: Option<Tls>) -> Self {
        Self { tls, ..Self::default() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// Whether something that has been taken needs another write before it leaves.
    #[inline]
    pub fn is_holding(&self) -> bool {
        self.has_unwritten() || self.is_corked
    }

    /// Whether the kernel lacks something that has been taken.
    #[inline]
    pub fn has_unwritten(&self) -> bool {
        self.len() > 0 || self.tls.as_ref().is_some_and(Tls::has_unsent)
    }

    #[inline]
    pub fn takes_frames(&self) -> bool {
        !self.congested && self.body_left == 0
    }

    #[inline]
    fn extend(&mut self, count: usize, pool: &mut BufferPool) -> &mut [u8] {
        if self.end + count > self.bytes.len() {
            self.grow(count, pool);
        }
        self.end += count;
        &mut self.bytes[self.end - count..self.end]
    }

    fn grow(&mut self, count: usize, pool: &mut BufferPool) {
        if self.bytes.is_empty() {
            (self.bytes, self.start, self.end) = (pool.0.pop().unwrap_or_default(), SKEW, SKEW);
        }
        if self.end + count > self.bytes.len() {
            self.bytes.resize((self.end + count).next_power_of_two(), 0);
        }
    }

    #[inline]
    pub fn gather(&mut self, kind: u8, length: usize, pool: &mut BufferPool, fill: impl FnOnce(&mut [u8])) {
        self.trailing_control = if carries_data(kind) { 0 } else { self.trailing_control + HEADER + length };
        let (front, room) = self.extend(HEADER + length, pool).split_at_mut(HEADER);
        front.copy_from_slice(&header(kind, length));
        fill(room);
    }

    /// Takes back the newest record, if none of it has been written.
    pub fn retract(&mut self, length: usize) -> bool {
        let whole = self.len() >= HEADER + length;
        self.end -= if whole { HEADER + length } else { 0 };
        whole
    }

    /// Takes as much of a body as can be gathered or written now.
    pub fn send_body(
        &mut self,
        socket: &Socket,
        bytes: &[u8],
        in_burst: bool,
        pool: &mut BufferPool,
    ) -> usize {
        let length = bytes.len().max(std::mem::take(&mut self.expected_body));
        if self.congested {
            return 0;
        }
        if self.body_left == 0 {
            if bytes.len() < if in_burst { SMALL_BODY_IN_BURST } else { SMALL_BODY } {
                self.gather(BODY, bytes.len(), pool, |room| room.copy_from_slice(bytes));
                return bytes.len();
            }
            self.begin_body(length, pool);
        }
        let run = &bytes[..bytes.len().min(self.body_left)];
        let more_follows = run.len() < self.body_left || (in_burst && run.len() <= SHARES_SEGMENT);
        let taken = self.write(socket, run, more_follows, pool);
        self.body_left -= taken;
        taken
    }

    /// Takes as much of a scattered body as one write does.
    pub fn send_runs(&mut self, socket: &Socket, runs: &[IoSlice<'_>], pool: &mut BufferPool) -> usize {
        let length =
            runs.iter().map(|run| run.len()).sum::<usize>().max(std::mem::take(&mut self.expected_body));
        if self.congested {
            return 0;
        }
        if self.body_left == 0 {
            self.begin_body(length, pool);
        }
        let (mut parts, mut left) = (vec![IoSlice::new(&self.bytes[self.start..self.end])], self.body_left);
        parts.extend(runs.iter().map_while(|run| {
            let part = (left > 0).then(|| &run[..run.len().min(left)])?;
            left -= part.len();
            Some(IoSlice::new(part))
        }));
        let written = match &mut self.tls {
            Some(tls) => tls.write(socket, &mut parts, left > 0),
            None => socket.write(&parts, left > 0),
        };
        let taken = self.note_written(written, self.body_left - left, left > 0, pool);
        self.body_left -= taken;
        taken
    }

    #[inline]
    fn begin_body(&mut self, length: usize, pool: &mut BufferPool) {
        // See `SKEW`.
        let padding = (self.len() + 2 * HEADER).wrapping_neg() % ALIGNMENT;
        self.gather(PADDING, padding, pool, |room| room.fill(0));
        (self.body_left, self.trailing_control) = (length.min(LARGEST_BODY), 0);
        let front = header(BODY, self.body_left);
        self.extend(HEADER, pool).copy_from_slice(&front);
    }

    /// Lets all that has been taken leave, as far as the socket has room.
    pub fn flush(&mut self, socket: &Socket, pool: &mut BufferPool) {
        if self.has_unwritten() {
            self.write(socket, &[], false, pool);
        } else {
            self.congested = false;
            if std::mem::take(&mut self.is_corked) {
                socket.push();
            }
        }
    }

    /// Writes what is gathered and then `body`, and returns how much of the body went.
    fn write(&mut self, socket: &Socket, body: &[u8], more_follows: bool, pool: &mut BufferPool) -> usize {
        let mut parts = [IoSlice::new(&self.bytes[self.start..self.end]), IoSlice::new(body)];
        let written = match (&mut self.tls, parts[0].len(), body.len()) {
            (Some(tls), ..) => tls.write(socket, &mut parts, more_follows),
            (None, _, 0) => socket.write(&parts[..1], false),
            (None, 0, _) => socket.write(&parts[1..], more_follows),
            _ => socket.write(&parts, more_follows),
        };
        self.note_written(written, body.len(), more_follows, pool)
    }

    /// Accounts for a write of what is gathered and then `body` more bytes. Returns how many of those went.
    #[inline(always)]
    fn note_written(
        &mut self,
        written: usize,
        body: usize,
        more_follows: bool,
        pool: &mut BufferPool,
    ) -> usize {
        if let Some(tls) = &mut self.tls {
            // The kernel counts encrypted bytes, and no part of a record can be read without its end.
            let (is_control, overhead) =
                (body == 0 && self.trailing_control >= self.end - self.start, tls.take_overhead());
            self.trailing_control = if is_control { self.trailing_control + overhead } else { 0 };
        }
        self.is_corked = more_follows;
        self.congested = written < self.len() + body || self.tls.as_ref().is_some_and(Tls::has_unsent);
        let gathered = written.min(self.len());
        self.start += gathered;
        if self.len() == 0 {
            (self.start, self.end) = (0, 0);
            let bytes = std::mem::take(&mut self.bytes);
            if !bytes.is_empty() && pool.0.len() < MOST_POOLED {
                pool.0.push(bytes);
            }
        }
        written - gathered
    }
}
