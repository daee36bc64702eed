//! The receiving half: puts segments in order, joins them into messages, and decides when to acknowledge.

use std::collections::VecDeque;

use super::{ACK_REQUEST, CONTROL, FIN, Header, LAST, MAX_CWND, SEGMENT, VecPool, WINDOW, precedes};
use crate::MAX_MESSAGE;

/// How soon the peer should hear what has arrived. Any datagram tells it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Ack {
    NotNeeded,
    Soon,
    Now,
}

pub(crate) struct Incoming {
    expected: u32,
    /// Bit n: segment `expected + n` is in `early`, with its number and flags.
    received: u64,
    early: Vec<(u32, u16, Vec<u8>)>,
    /// The start of the next message.
    partial: Vec<u8>,
    /// Each whole message, and the number after its last segment.
    messages: VecDeque<(Vec<u8>, u32)>,
    /// The control words that have arrived. Whoever brings a datagram takes them at once.
    pub controls: VecDeque<u32>,
    /// The first segment for which there is no room, and the last such number that the peer was told.
    limit: u32,
    announced: u32,
    ack: Ack,
    finished: bool,
}

impl Incoming {
    pub fn new(first: u32) -> Self {
        Self {
            expected: first,
            received: 0,
            early: Vec::new(),
            partial: Vec::new(),
            messages: VecDeque::new(),
            controls: VecDeque::new(),
            limit: first.wrapping_add(WINDOW),
            announced: first.wrapping_add(WINDOW),
            ack: Ack::NotNeeded,
            finished: false,
        }
    }

    pub fn handle_datagram(&mut self, header: &Header, payload: &[u8], pool: &mut VecPool) {
        let (flags, sequence) = (header.flags.get(), header.sequence.get());
        if flags & ACK_REQUEST != 0 {
            self.ack = Ack::Now;
        }
        if flags & SEGMENT == 0 {
            return;
        }
        let ahead = sequence.wrapping_sub(self.expected);
        // A duplicate means that our acknowledgement was lost, and a gap that a segment was.
        self.ack = self.ack.max(if ahead == 0 && self.received == 0 { Ack::Soon } else { Ack::Now });
        if ahead >= MAX_CWND
            || self.received >> ahead & 1 != 0
            || !precedes(sequence, self.limit)
            || self.finished
        {
            return;
        }
        if ahead > 0 {
            let mut bytes = pool.take();
            bytes.extend_from_slice(payload);
            self.received |= 1 << ahead;
            return self.early.push((sequence, flags, bytes));
        }
        self.append(flags, payload, pool);
        while let Some(index) = self.early.iter().position(|early| early.0 == self.expected) {
            let (_, flags, bytes) = self.early.swap_remove(index);
            self.append(flags, &bytes, pool);
            pool.give(bytes);
        }
    }

    fn append(&mut self, flags: u16, payload: &[u8], pool: &mut VecPool) {
        self.expected = self.expected.wrapping_add(1);
        self.received >>= 1;
        // A peer whose message has no end gets no more of our memory.
        self.finished |= flags & FIN != 0 || self.partial.len() + payload.len() > MAX_MESSAGE;
        if self.finished {
            return;
        }
        if flags & CONTROL != 0 {
            self.controls.extend(payload.try_into().map(u32::from_le_bytes));
            // Its room is free as soon as that of the messages before it.
            match self.messages.back_mut() {
                Some((_, end)) => *end = self.expected,
                None => self.limit = self.expected.wrapping_add(WINDOW),
            }
            return;
        }
        if self.partial.capacity() == 0 {
            self.partial = pool.take();
        }
        self.partial.extend_from_slice(payload);
        if flags & LAST != 0 {
            self.messages.push_back((std::mem::take(&mut self.partial), self.expected));
        }
    }

    /// Takes the next message, which makes room for another.
    pub fn poll_message(&mut self) -> Option<Vec<u8>> {
        let (message, end) = self.messages.pop_front()?;
        self.limit = end.wrapping_add(WINDOW);
        if self.limit.wrapping_sub(self.announced) >= WINDOW / 4 {
            self.ack = Ack::Now;
        }
        Some(message)
    }

    /// Writes our state into a datagram that is about to go out.
    pub fn write_ack(&mut self, header: &mut Header) {
        header.expected = self.expected.into();
        header.received = self.received.into();
        header.limit = self.limit.into();
        (self.announced, self.ack) = (self.limit, Ack::NotNeeded);
    }

    pub fn stop_delaying(&mut self) {
        if self.ack == Ack::Soon {
            self.ack = Ack::Now;
        }
    }

    /// Whether the peer should hear at once what has arrived, or that there is more room.
    pub fn must_ack(&self) -> bool {
        self.ack == Ack::Now
    }

    pub fn owes_ack(&self) -> bool {
        self.ack != Ack::NotNeeded
    }

    pub fn is_finished(&self) -> bool {
        self.finished
    }

    pub fn shrink(&mut self) {
        self.early.shrink_to_fit();
        self.messages.shrink_to_fit();
    }
}
