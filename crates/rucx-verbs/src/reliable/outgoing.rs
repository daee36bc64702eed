//! The sending half: keeps each segment until it is acknowledged, and retransmits only the lost ones.

use std::collections::VecDeque;

use super::{ACK_REQUEST, CONTROL, FIN, Header, LAST, MAX_CWND, SEGMENT, VecPool, WINDOW, precedes};
use crate::MAX_MESSAGE;

/// A segment is lost once one that was sent this many transmissions later has arrived.
const REORDERING: u32 = 3;
/// The smallest congestion window, in segments.
const MIN_CWND: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Not sent yet, or lost.
    Due,
    Sent {
        serial: u32,
    },
    Arrived,
}

struct Segment {
    bytes: Vec<u8>,
    flags: u16,
    state: State,
}

pub(crate) struct Outgoing {
    /// Numbered from `oldest`. The first `sent` have gone out at least once, and `lost` of those are due.
    segments: VecDeque<Segment>,
    oldest: u32,
    sent: u32,
    lost: u32,
    /// The first segment that the peer has no room for.
    limit: u32,
    /// The congestion window, which bounds `sent`: halved by a loss, and raised by one for each acknowledgement.
    cwnd: u32,
    /// Counts transmissions.
    serial: u32,
    segment_size: usize,
}

impl Outgoing {
    pub fn new(first: u32, segment_size: usize) -> Self {
        let (segments, limit) = (VecDeque::new(), first.wrapping_add(WINDOW));
        Self { segments, oldest: first, sent: 0, lost: 0, limit, cwnd: MAX_CWND / 2, serial: 0, segment_size }
    }

    /// Whether the peer has room for the longest message and for the end of the pipe.
    fn has_room(&self) -> bool {
        let room = self.limit.wrapping_sub(self.oldest) as usize - self.segments.len();
        room.saturating_sub(1) * self.segment_size >= MAX_MESSAGE
    }

    /// A message is taken only if it can start out at once: its sender may not come back for a while.
    pub fn is_writable(&self) -> bool {
        self.segments.len() < self.cwnd as usize
            && self.sent as usize == self.segments.len()
            && self.has_room()
    }

    pub fn push(&mut self, message: Vec<u8>, pool: &mut VecPool) {
        if message.len() <= self.segment_size {
            return self.segments.push_back(Segment { bytes: message, flags: LAST, state: State::Due });
        }
        let mut pieces = message.chunks(self.segment_size).peekable();
        while let Some(piece) = pieces.next() {
            let mut bytes = pool.take();
            bytes.extend_from_slice(piece);
            let flags = if pieces.peek().is_none() { LAST } else { 0 };
            self.segments.push_back(Segment { bytes, flags, state: State::Due });
        }
        pool.give(message);
    }

    /// Queues a control word on a writable pipe.
    pub fn push_control(&mut self, word: u32) {
        self.segments.push_back(Segment {
            bytes: word.to_le_bytes().into(),
            flags: CONTROL,
            state: State::Due,
        });
    }

    /// Ends the pipe after what has been sent.
    pub fn finish(&mut self) {
        self.segments.push_back(Segment { bytes: Vec::new(), flags: FIN | ACK_REQUEST, state: State::Due });
    }

    /// Picks the next segment to transmit, and describes it in `header`.
    pub fn poll_segment(&mut self, header: &mut Header) -> Option<&[u8]> {
        let (index, urgent) = if self.lost > 0 {
            self.lost -= 1;
            (self.segments.iter().position(|segment| segment.state == State::Due)?, true)
        } else if (self.sent as usize) < self.segments.len() && self.sent < self.cwnd {
            self.sent += 1;
            (self.sent as usize - 1, self.sent == self.cwnd || self.sent == self.cwnd / 2)
        } else {
            return None;
        };
        let segment = &mut self.segments[index];
        self.serial = self.serial.wrapping_add(1);
        segment.state = State::Sent { serial: self.serial };
        header.sequence = self.oldest.wrapping_add(index as u32).into();
        header.flags = (SEGMENT | segment.flags | if urgent { ACK_REQUEST } else { 0 }).into();
        Some(&segment.bytes)
    }

    /// Learns what the peer has received, and tells whether any of it is new.
    pub fn handle_ack(&mut self, header: &Header, pool: &mut VecPool) -> bool {
        let (acknowledged, limit) = (header.expected.get().wrapping_sub(self.oldest), header.limit.get());
        if acknowledged > self.sent || limit.wrapping_sub(header.expected.get()) > WINDOW {
            return false;
        }
        let widened = precedes(self.limit, limit);
        if widened {
            self.limit = limit;
        }
        let known = (acknowledged + u64::BITS - header.received.get().leading_zeros()).min(self.sent);
        let mut latest: Option<u32> = None;
        for (index, segment) in (0..known).zip(&mut self.segments) {
            if index < acknowledged || header.received.get() >> (index - acknowledged) & 1 != 0 {
                match std::mem::replace(&mut segment.state, State::Arrived) {
                    State::Sent { serial } if latest.is_none_or(|latest| precedes(latest, serial)) => {
                        latest = Some(serial)
                    }
                    State::Due => self.lost -= 1,
                    _ => {}
                }
            }
        }
        self.segments.drain(..acknowledged as usize).for_each(|segment| pool.give(segment.bytes));
        self.oldest = self.oldest.wrapping_add(acknowledged);
        self.sent -= acknowledged;
        if let Some(latest) = latest {
            self.cwnd = (self.cwnd + 1).min(MAX_CWND);
            self.mark_lost_before(latest.wrapping_sub(REORDERING - 1));
        }
        widened || acknowledged > 0 || latest.is_some()
    }

    fn mark_lost_before(&mut self, bound: u32) {
        let before = self.lost;
        for segment in self.segments.range_mut(..self.sent as usize) {
            if matches!(segment.state, State::Sent { serial } if precedes(serial, bound)) {
                segment.state = State::Due;
                self.lost += 1;
            }
        }
        if self.lost > before {
            self.cwnd = (self.cwnd / 2).max(MIN_CWND);
        }
    }

    /// Retransmits only the oldest segment, as the peer may just be busy. Its acknowledgement exposes the rest.
    pub fn handle_timeout(&mut self) {
        if let Some(oldest @ Segment { state: State::Sent { .. }, .. }) = self.segments.front_mut() {
            oldest.state = State::Due;
            self.lost += 1;
            self.serial = self.serial.wrapping_add(REORDERING);
        }
    }

    /// Whether an acknowledgement or more room is awaited.
    pub fn is_waiting(&self) -> bool {
        !self.segments.is_empty() || !self.has_room()
    }

    /// Whether the peer has acknowledged every message, if not yet the end of the pipe.
    pub fn has_delivered(&self) -> bool {
        self.segments.front().is_none_or(|segment| segment.flags & FIN != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn shrink(&mut self) {
        self.segments.shrink_to_fit();
    }
}
