//! What lets a lane outlive its link: a copy of all that the peer has not acknowledged.
//!
//! Positions count one for each frame and one for each body byte, so they do not depend on how a
//! link cuts a body. On a new link each side says how far it has received, and the other goes on
//! from there. Nothing is delivered twice, so no atomic is ever repeated.

use std::collections::VecDeque;

use crate::proto::wire::Control;
use crate::transport::{BODY, LinkId, Sent, Timing, Transports, carries_data};
use crate::{Error, Result};

/// Sending stops while this much is unacknowledged.
const MOST_HELD: usize = 16 << 20;
/// The receiver acknowledges after this much.
const ACK_EVERY: usize = 256 << 10;
const LARGEST_RECORD: usize = 256 << 10;
/// What a record costs beyond its bytes.
const OVERHEAD: usize = 64;

struct Record {
    kind: u8,
    bytes: Vec<u8>,
}

impl Record {
    fn positions(&self) -> u64 {
        if self.kind == BODY { self.bytes.len() as u64 } else { 1 }
    }
}

#[derive(Default)]
pub(crate) struct Journal {
    records: VecDeque<Record>,
    /// The position of the first record.
    start: u64,
    held: usize,
    /// The next record for the link, and how much of it the link has.
    cursor: (usize, usize),
    /// The link is new, and the peer has not said where to go on.
    resuming: bool,
    received: u64,
    /// The cost of what has come since the last acknowledgement.
    unacknowledged: usize,
}

impl Journal {
    /// Whether the link has everything.
    pub fn is_transmitted(&self) -> bool {
        !self.resuming && self.cursor.0 == self.records.len()
    }

    pub fn is_acknowledged(&self) -> bool {
        self.records.is_empty()
    }

    /// Whether something has arrived since the last acknowledgement went.
    pub fn owes_acknowledgement(&self) -> bool {
        self.unacknowledged > 0
    }

    /// Whether a message, or a part of one, is among what the peer has not acknowledged.
    pub fn holds_data(&self) -> bool {
        self.records.iter().any(|record| carries_data(record.kind))
    }

    fn has_room(&self) -> bool {
        self.is_transmitted() && self.held < MOST_HELD
    }

    pub fn append_frame(&mut self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if !self.has_room() {
            return false;
        }
        let mut bytes = vec![0; length];
        fill(&mut bytes);
        self.append(Record { kind, bytes });
        true
    }

    pub fn append_body(&mut self, bytes: &[u8]) -> usize {
        if !self.has_room() {
            return 0;
        }
        let length = bytes.len().min(LARGEST_RECORD);
        self.append(Record { kind: BODY, bytes: bytes[..length].to_vec() });
        length
    }

    fn append(&mut self, record: Record) {
        self.held += record.bytes.len() + OVERHEAD;
        self.records.push_back(record);
    }

    /// Gives the link what it will take. With `closing`, every arrival is acknowledged.
    pub fn transmit(&mut self, link: LinkId, transports: &mut Transports, timing: Timing, closing: bool) {
        loop {
            if self.unacknowledged >= if closing { 1 } else { ACK_EVERY } {
                let ack = Control::Ack { position: self.received }.words();
                if transports.send(link, ack.kind, ack.len(), Timing::Soon, |frame| ack.encode(frame))
                    != Sent::Blocked
                {
                    self.unacknowledged = 0;
                }
            }
            let (index, offset) = self.cursor;
            let Some(Record { kind, bytes }) = self.records.get(index).filter(|_| !self.resuming) else {
                return;
            };
            self.cursor = if *kind == BODY {
                match offset + transports.send_body(link, &bytes[offset..]) {
                    reached if reached == offset => return,
                    reached if reached < bytes.len() => (index, reached),
                    _ => (index + 1, 0),
                }
            } else if transports.send(link, *kind, bytes.len(), timing, |frame| frame.copy_from_slice(bytes))
                == Sent::Blocked
            {
                return;
            } else {
                (index + 1, 0)
            };
        }
    }

    /// Notes a frame or some body bytes from the peer.
    pub fn note_arrival(&mut self, positions: usize, bytes: usize) {
        self.received += positions as u64;
        self.unacknowledged = self.unacknowledged.saturating_add(bytes + OVERHEAD);
    }

    pub fn handle_ack(&mut self, position: u64) -> Result<()> {
        let mut beyond = position
            .checked_sub(self.start)
            .ok_or_else(|| Error::protocol("an acknowledgement went backwards"))?;
        while let Some(record) = self.records.front()
            && record.positions() <= beyond
            && (self.resuming || self.cursor.0 > 0)
        {
            beyond -= record.positions();
            self.start += record.positions();
            self.held -= record.bytes.len() + OVERHEAD;
            self.cursor.0 = self.cursor.0.saturating_sub(1);
            self.records.pop_front();
        }
        if beyond >= self.records.front().map_or(1, Record::positions) {
            return Err(Error::protocol("it acknowledged more than was sent"));
        }
        if std::mem::take(&mut self.resuming) {
            self.cursor = (0, beyond as usize);
        }
        Ok(())
    }

    /// Prepares for a new link, on which an acknowledgement goes first.
    pub fn suspend(&mut self) {
        (self.resuming, self.unacknowledged) = (true, usize::MAX);
    }
}
