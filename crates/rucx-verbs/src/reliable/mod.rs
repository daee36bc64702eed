//! A reliable, ordered pipe of messages over datagrams that may be lost, duplicated or reordered.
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
const MAX_CWND: u32 = 64;
/// The first retransmission timeout. It is spent on the peer's polling, not on the wire.
const INITIAL_RTO: Duration = Duration::from_millis(10);
/// The timeout has this many keepalive intervals. After the first quarter, each sends a silent peer a keepalive.
const KEEPALIVES: u32 = 16;
/// The longest retransmission timeout, and the interval of a pipe that has no timeout.
const MAX_RTO: Duration = Duration::from_secs(1);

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
const FIN: u16 = 4;
/// Acknowledge at once.
const ACK_REQUEST: u16 = 8;
/// That segment is a word for the peer's iface, and no part of a message.
const CONTROL: u16 = 16;

/// Whether `a` comes before `b`, among numbers that wrap around.
fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

/// Emptied vectors that many pipes share, so that the steady state allocates nothing.
#[derive(Default)]
pub(crate) struct VecPool(Vec<Vec<u8>>);

impl VecPool {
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
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    /// An acknowledgement is wanted, even if there is nothing to send.
    wants_ack: bool,
    /// When to retransmit a segment, unless it is acknowledged first, and the retransmission timeout.
    retransmit_at: Option<Instant>,
    rto: Duration,
    /// When the keepalive interval ends, and how many have passed in silence. Counting
    /// intervals instead of time keeps a process that was itself suspended from blaming its peers.
    keepalive: Option<Instant>,
    silence: u32,
    pub timeout: Option<Duration>,
}

impl Pipe {
    /// Makes a pipe for datagrams of `packet_size` bytes, whose peer may be silent for `timeout`, or else for ever.
    pub fn new(packet_size: usize, timeout: Option<Duration>) -> Self {
        Self::starting_at(0, packet_size, timeout)
    }

    fn starting_at(first: u32, packet_size: usize, timeout: Option<Duration>) -> Self {
        Self {
            outgoing: Outgoing::new(first, packet_size - size_of::<Header>()),
            incoming: Incoming::new(first),
            wants_ack: false,
            retransmit_at: None,
            rto: INITIAL_RTO,
            keepalive: None,
            silence: 0,
            timeout,
        }
    }

    /// Queues a message of up to [`MAX_MESSAGE`](crate::MAX_MESSAGE) bytes on a writable pipe.
    pub fn send(&mut self, length: usize, fill: impl FnOnce(&mut [u8]), pool: &mut VecPool) {
        let mut message = pool.take();
        message.resize(length, 0);
        fill(&mut message);
        self.outgoing.push(message, pool);
    }

    /// Has the peer acknowledge at once.
    pub fn request_ack(&mut self) {
        self.wants_ack = true;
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
            None if self.wants_ack || self.incoming.must_ack() => 0,
            None => return None,
        };
        if std::mem::take(&mut self.wants_ack) {
            header.flags |= ACK_REQUEST;
        }
        self.incoming.write_ack(&mut header);
        front.copy_from_slice(header.as_bytes());
        Some(front.len() + length)
    }

    /// Takes in a datagram. One that makes no sense is ignored.
    pub fn handle_datagram(&mut self, header: &Header, payload: &[u8], pool: &mut VecPool) {
        (self.silence, self.keepalive) = (0, None);
        if self.outgoing.handle_ack(header, pool) {
            (self.retransmit_at, self.rto) = (None, INITIAL_RTO);
        }
        self.incoming.handle_datagram(header, payload, pool);
    }

    /// Runs the timers: every millisecond or so while [busy](Self::is_busy), and seldom otherwise.
    pub fn handle_time(&mut self, now: Instant) {
        let interval = self.timeout.map_or(MAX_RTO, |timeout| timeout / KEEPALIVES);
        self.incoming.stop_delaying();
        if !self.outgoing.is_waiting() {
            self.retransmit_at = None;
        } else if now >= *self.retransmit_at.get_or_insert(now + self.rto) {
            self.outgoing.handle_timeout();
            self.wants_ack = true;
            self.rto = (self.rto * 2).min(interval.clamp(INITIAL_RTO, MAX_RTO));
            self.retransmit_at = Some(now + self.rto);
        }
        let keepalive = *self.keepalive.get_or_insert(now + interval);
        if now >= keepalive {
            self.keepalive =
                Some(if now < keepalive + interval { keepalive + interval } else { now + interval });
            self.silence += u32::from(self.timeout.is_some());
            self.wants_ack |= self.silence >= KEEPALIVES / 4;
            self.outgoing.shrink();
            self.incoming.shrink();
        }
    }

    /// Whether a short timer is running.
    pub fn is_busy(&self) -> bool {
        self.outgoing.is_waiting() || self.incoming.owes_ack()
    }

    /// Whether the peer is late with an acknowledgement, though it was heard not long ago.
    pub fn is_recovering(&self) -> bool {
        self.is_busy() && self.rto < 16 * INITIAL_RTO
    }

    pub fn has_timed_out(&self) -> bool {
        self.silence >= KEEPALIVES
    }
}
