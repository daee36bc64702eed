//! A reliable, ordered pipe of messages over datagrams that may be lost, repeated or reordered.
//!
//! There is no I/O and no clock here: datagrams and the time come in through `handle_*`, and go out
//! through `poll_*`. A message is cut into numbered segments. Every datagram tells which segments
//! its sender has received, and up to which number it will take more, so each side's memory is bounded.

mod incoming;
mod outgoing;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use incoming::Incoming;
use outgoing::Outgoing;

/// How many segments a receiver holds for an application that is not reading.
const WINDOW: u32 = 256;
/// How many segments may be unacknowledged: as many as `Header::received` has bits.
const FLIGHT: u32 = 64;
/// The first wait for an acknowledgement. It is spent on the peer's polling, not on the wire.
const FIRST_WAIT: Duration = Duration::from_millis(10);
/// A silent peer is asked this often in each timeout, beginning after the first quarter.
const QUESTIONS: u32 = 16;

/// What precedes the payload in each datagram.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Header {
    /// The receiver's random name for the link. The caller fills it in and looks it up.
    pub link: U64,
    /// Bit n: segment `expected + n` has arrived.
    received: U64,
    /// The number of the segment in this datagram, if there is one.
    sequence: U32,
    /// All segments before this one have arrived.
    expected: U32,
    /// The first segment for which there is no room.
    limit: U32,
    flags: U16,
    reserved: U16,
}

/// The datagram carries a segment.
const SEGMENT: u16 = 1;
/// That segment ends a message.
const LAST: u16 = 2;
/// That segment ends the pipe.
const FINISH: u16 = 4;
/// Answer at once.
const ASK: u16 = 8;

/// Whether `a` comes before `b`, among numbers that wrap around.
fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

/// Emptied vectors that many pipes share, so that the steady state allocates nothing.
#[derive(Default)]
pub(crate) struct Spares(Vec<Vec<u8>>);

impl Spares {
    pub fn take(&mut self) -> Vec<u8> {
        self.0.pop().unwrap_or_default()
    }

    pub fn give(&mut self, mut bytes: Vec<u8>) {
        if self.0.len() < WINDOW as usize && bytes.capacity() > 0 {
            bytes.clear();
            self.0.push(bytes);
        }
    }
}

/// One end of a pipe.
pub(crate) struct Pipe {
    outgoing: Outgoing,
    incoming: Incoming,
    /// An answer is wanted, even if there is nothing to send.
    asking: bool,
    /// When to repeat a segment, unless it is acknowledged first, and how long that wait is.
    retry: Option<Instant>,
    wait: Duration,
    /// When the silence grows by one, and its length in `QUESTIONS`ths of the timeout. Counting
    /// questions instead of time keeps a process that was itself suspended from blaming its peers.
    question: Option<Instant>,
    silence: u32,
    timeout: Duration,
}

impl Pipe {
    /// Makes a pipe for datagrams of `packet_size` bytes, whose peer may be silent for `timeout`.
    pub fn new(packet_size: usize, timeout: Duration) -> Self {
        Self::starting_at(0, packet_size, timeout)
    }

    fn starting_at(first: u32, packet_size: usize, timeout: Duration) -> Self {
        Self {
            outgoing: Outgoing::new(first, packet_size - size_of::<Header>()),
            incoming: Incoming::new(first),
            asking: false,
            retry: None,
            wait: FIRST_WAIT,
            question: None,
            silence: 0,
            timeout,
        }
    }

    /// Whether [`send`](Self::send) would take a message of any allowed length.
    pub fn is_writable(&self) -> bool {
        self.outgoing.is_writable()
    }

    /// Queues a message of up to [`MAX_MESSAGE`](crate::MAX_MESSAGE) bytes on a writable pipe.
    pub fn send(&mut self, length: usize, fill: impl FnOnce(&mut [u8]), spares: &mut Spares) {
        let mut message = spares.take();
        message.resize(length, 0);
        fill(&mut message);
        self.outgoing.push(message, spares);
    }

    /// Has the peer answer at once.
    pub fn ask(&mut self) {
        self.asking = true;
    }

    /// Ends the pipe after what has been sent.
    pub fn finish(&mut self) {
        self.outgoing.finish();
    }

    /// Writes the next datagram that should go out, and returns its length.
    pub fn poll_transmit(&mut self, link: u64, datagram: &mut [u8]) -> Option<usize> {
        let mut header = Header { link: link.into(), ..Header::default() };
        let (front, payload) = datagram.split_at_mut(size_of::<Header>());
        let length = match self.outgoing.poll_segment(&mut header) {
            Some(bytes) => {
                payload[..bytes.len()].copy_from_slice(bytes);
                bytes.len()
            }
            None if self.asking || self.incoming.must_answer() => 0,
            None => return None,
        };
        if std::mem::take(&mut self.asking) {
            header.flags |= ASK;
        }
        self.incoming.answer(&mut header);
        front.copy_from_slice(header.as_bytes());
        Some(front.len() + length)
    }

    /// Takes in a datagram. One that makes no sense is ignored.
    pub fn handle_datagram(&mut self, header: &Header, payload: &[u8], spares: &mut Spares) {
        (self.silence, self.question) = (0, None);
        if self.outgoing.handle_answer(header, spares) {
            (self.retry, self.wait) = (None, FIRST_WAIT);
        }
        self.incoming.handle_datagram(header, payload, spares);
    }

    /// Takes the next message, which makes room for another.
    pub fn poll_message(&mut self) -> Option<Vec<u8>> {
        self.incoming.poll_message()
    }

    /// Runs the timers: every millisecond or so while [busy](Self::is_busy), and seldom otherwise.
    pub fn handle_time(&mut self, now: Instant) {
        let interval = self.timeout / QUESTIONS;
        self.incoming.stop_delaying();
        if !self.outgoing.is_waiting() {
            self.retry = None;
        } else if now >= *self.retry.get_or_insert(now + self.wait) {
            self.outgoing.handle_timeout();
            self.asking = true;
            self.wait = (self.wait * 2).min(interval.clamp(FIRST_WAIT, Duration::from_secs(1)));
            self.retry = Some(now + self.wait);
        }
        let question = *self.question.get_or_insert(now + interval);
        if now >= question {
            self.question =
                Some(if now < question + interval { question + interval } else { now + interval });
            self.silence += 1;
            self.asking |= self.silence >= QUESTIONS / 4;
            self.outgoing.shrink();
            self.incoming.shrink();
        }
    }

    /// Whether a short timer is running.
    pub fn is_busy(&self) -> bool {
        self.outgoing.is_waiting() || self.incoming.owes_answer()
    }

    /// Whether the peer is late with an acknowledgement, though it was heard not long ago.
    pub fn is_recovering(&self) -> bool {
        self.is_busy() && self.wait < 16 * FIRST_WAIT
    }

    /// Whether the peer should hear at once what has arrived, or that there is more room.
    pub fn must_answer(&self) -> bool {
        self.incoming.must_answer()
    }

    /// Whether the peer has acknowledged every message.
    pub fn has_delivered(&self) -> bool {
        self.outgoing.has_delivered()
    }

    /// Whether the peer has acknowledged everything, the end included.
    pub fn is_drained(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Whether the peer's last message has arrived.
    pub fn peer_has_finished(&self) -> bool {
        self.incoming.is_finished()
    }

    pub fn has_timed_out(&self) -> bool {
        self.silence >= QUESTIONS
    }
}
