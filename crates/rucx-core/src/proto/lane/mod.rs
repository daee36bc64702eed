//! One ordered pipe of an endpoint: its link, and the body that is part-way through in each direction.

mod journal;
pub(super) mod rail;

use self::journal::Journal;
use self::rail::Rail;
use super::outbox::Span;
use super::wire::{Carriage, Control, Envelope, Message};
use crate::Result;
use crate::buffer::{Buffer, Token};
use crate::transport::{LinkId, Sent, Timing, Transports};

/// Where the body bytes that are still to come belong.
#[derive(Clone, Copy, Default)]
pub(super) struct Arriving {
    /// A sink's index, or `None` for the stream.
    pub sink: Option<usize>,
    pub offset: usize,
    pub left: usize,
}

#[derive(Default)]
pub(super) struct Lane {
    pub link: Option<LinkId>,
    /// In failover mode everything passes through this.
    pub journal: Option<Box<Journal>>,
    /// The link has broken, and the next advance closes it.
    pub broken: bool,
    /// The part of a source that must follow the frame that was sent last.
    pub sending: Option<Span>,
    /// Sends that end once the link has written what it gathered.
    pub gathered: Vec<Token>,
    pub arriving: Arriving,
    /// The bytes of rendezvous that this lane has carried.
    pub chunks_sent: u64,
    pub chunks_received: u64,
    pub rail: Rail,
}

impl Lane {
    /// Takes a link, in place of any that the lane had.
    pub fn attach(&mut self, link: LinkId, failover: bool, transports: &mut Transports) {
        if let Some(old) = self.link.replace(link) {
            transports.close(old, false);
        }
        self.broken = !self.rail.is_in_use();
        if failover {
            self.journal.get_or_insert_default().suspend();
        }
    }

    /// Closes a broken link, and lets the journal catch up.
    pub fn advance(&mut self, is_closing: bool, transports: &mut Transports) {
        if let Some(link) = self.link.take_if(|_| self.broken) {
            transports.close(link, false);
        }
        if let (Some(link), Some(journal)) = (self.link, &mut self.journal) {
            journal.transmit(link, transports, Timing::Soon, is_closing);
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        transports: &mut Transports,
        (kind, length): (u8, usize),
        timing: Timing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent {
        match (self.link, &self.journal) {
            (Some(link), None) => transports.send(link, kind, length, timing, fill),
            _ if timing == Timing::Free => Sent::Blocked,
            _ => self.send_journalled(transports, kind, length, timing, fill),
        }
    }

    #[cold]
    fn send_journalled(
        &mut self,
        transports: &mut Transports,
        kind: u8,
        length: usize,
        timing: Timing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent {
        let (Some(link), Some(journal)) = (self.link, &mut self.journal) else { return Sent::Blocked };
        if !journal.append_frame(kind, length, fill) {
            return Sent::Blocked;
        }
        journal.transmit(link, transports, timing, false);
        if self.is_gathering(transports) { Sent::Gathered } else { Sent::Gone }
    }

    #[inline(always)]
    pub fn send_message(
        &mut self,
        transports: &mut Transports,
        message: Message<'_>,
        timing: Timing,
    ) -> Sent {
        let timing = if matches!(message.carriage, Carriage::Body(_)) { Timing::WithBody } else { timing };
        self.send(
            transports,
            message.shape(),
            timing,
            #[inline(always)]
            move |frame| message.encode(frame),
        )
    }

    /// Packs an inline message straight into the link, if that can lend its memory. Returns whether it has gone.
    pub fn send_in_place(
        &mut self,
        transports: &mut Transports,
        (envelope, header): (Envelope, &[u8]),
        data: &mut Buffer,
    ) -> Result<bool> {
        let (Some(link), None) = (self.link, &self.journal) else { return Ok(false) };
        let without_data = Message { envelope, header, carriage: Carriage::Inline(&[]) };
        let (kind, front) = without_data.shape();
        let Some(frame) = transports.lend_frame(link, front + data.len()) else { return Ok(false) };
        data.copy_out(0, &mut frame[front..])?;
        let encode = |frame: &mut [u8]| without_data.encode(&mut frame[..front]);
        Ok(transports.send(link, kind, front + data.len(), Timing::Free, encode) == Sent::Gone)
    }

    /// Returns whether the frame was taken.
    pub fn send_control(&mut self, transports: &mut Transports, control: Control) -> bool {
        let words = control.words();
        self.send(transports, (words.kind, words.len()), Timing::Soon, |frame| words.encode(frame))
            != Sent::Blocked
    }

    /// Likewise, a frame of `count` words.
    pub fn send_words(
        &mut self,
        transports: &mut Transports,
        kind: u8,
        count: usize,
        words: impl Iterator<Item = u64>,
    ) -> bool {
        let fill = |frame: &mut [u8]| {
            frame.as_chunks_mut().0.iter_mut().zip(words).for_each(|(room, word)| *room = word.to_le_bytes());
        };
        self.send(transports, (kind, 8 * count), Timing::Soon, fill) != Sent::Blocked
    }

    pub fn send_body(&mut self, transports: &mut Transports, bytes: &[u8]) -> usize {
        let Some(link) = self.link else { return 0 };
        let Some(journal) = &mut self.journal else { return transports.send_body(link, bytes) };
        let taken = journal.append_body(bytes);
        journal.transmit(link, transports, Timing::Soon, false);
        taken
    }

    /// Whether something that the lane has taken is still in this process.
    #[inline]
    pub fn is_gathering(&self, transports: &Transports) -> bool {
        self.link.is_some_and(|link| transports.is_gathering(link))
            || self.journal.as_ref().is_some_and(|journal| !journal.is_transmitted())
    }

    /// Whether nothing that the lane has taken needs this process any more.
    #[inline]
    pub fn is_flushed(&self, transports: &Transports) -> bool {
        !self.is_gathering(transports) && !self.link.is_some_and(|link| transports.is_in_flight(link))
    }

    /// How much of what the link has taken could be lost if this process ended now.
    pub fn undelivered(&self, transports: &Transports) -> usize {
        // With a journal, the peer's acknowledgement says more.
        self.link.filter(|_| self.journal.is_none()).map_or(0, |link| transports.undelivered(link))
    }

    /// Whether the peer's host has all the messages that the lane has taken. Control frames do not count.
    pub fn has_delivered_data(&self, transports: &Transports) -> bool {
        match &self.journal {
            Some(journal) => !journal.holds_data(),
            None => self.link.is_none_or(|link| transports.has_delivered_data(link)),
        }
    }

    /// Whether the lane could start another message.
    #[inline]
    pub fn is_free(&self) -> bool {
        self.link.is_some() && self.sending.is_none()
    }
}

/// An endpoint's lanes. The main one carries everything that has an order; rails carry only chunks.
#[derive(Default)]
pub(super) struct Lanes {
    pub main: Lane,
    pub rails: Vec<Lane>,
}

impl Lanes {
    pub fn count(&self) -> usize {
        1 + self.rails.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Lane> {
        std::iter::once(&self.main).chain(&self.rails)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Lane> {
        std::iter::once(&mut self.main).chain(&mut self.rails)
    }
}

impl std::ops::Index<usize> for Lanes {
    type Output = Lane;

    #[inline]
    fn index(&self, index: usize) -> &Lane {
        if index == 0 { &self.main } else { &self.rails[index - 1] }
    }
}

impl std::ops::IndexMut<usize> for Lanes {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Lane {
        if index == 0 { &mut self.main } else { &mut self.rails[index - 1] }
    }
}
