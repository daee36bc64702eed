//! Taking records out of a link, and a look at the polled links that costs as little as possible.

use std::sync::atomic::Ordering::Release;

use super::Shm;
use super::header::Header;
use super::link::Link;
use super::ring::IN_A_SLOT;
use crate::buffer::EndpointId;
use crate::transport::Records;

/// The oldest record of a link, and whatever follows it.
pub(crate) struct RingRecords<'a> {
    link: &'a mut Link,
    header: Header,
    is_in_reply_slot: bool,
}

impl Link {
    #[inline(always)]
    pub fn records(&mut self) -> Option<RingRecords<'_>> {
        // A gap and the end of a lap can follow each other, but a faulty peer must not keep this going.
        for _ in 0..3 {
            let (header, is_in_reply_slot) = match self.reader.header() {
                Some(header) if self.reader.jump(header) => continue,
                Some(header) => (header, false),
                None => (self.reply_slot.header(self.reader.stamp)?, true),
            };
            return Some(RingRecords { link: self, header, is_in_reply_slot });
        }
        None
    }
}

impl Records for RingRecords<'_> {
    type Borrowed<'a>
        = RingRecords<'a>
    where
        Self: 'a;

    #[inline(always)]
    fn endpoint(&self) -> EndpointId {
        self.link.lane.endpoint
    }

    #[inline(always)]
    fn kind(&self) -> u8 {
        self.header.kind()
    }

    #[inline(always)]
    fn length(&self) -> usize {
        self.header.length()
    }

    #[inline(always)]
    fn is_answer(&self) -> bool {
        self.link.is_awaiting() || self.is_in_reply_slot
    }

    #[inline(always)]
    fn take<R>(self, take: impl FnOnce(&[u8]) -> Option<R>) -> Option<R> {
        let Self { link, header, is_in_reply_slot } = self;
        let taken =
            take(if is_in_reply_slot { link.reply_slot.open(header) } else { link.reader.open(header) }?)?;
        link.note_read(header.length());
        if is_in_reply_slot {
            link.reply_slot.take();
            link.reader.half.reply_slot_taken().store(link.reader.stamp.bits(), Release);
            link.reader.stamp = link.reader.stamp.after_reply_slot();
        } else {
            link.reader.pass(header);
        }
        Some(taken)
    }

    #[inline(always)]
    fn reborrow(&mut self) -> RingRecords<'_> {
        RingRecords { link: self.link, ..*self }
    }

    #[inline(always)]
    fn rest(self) -> Option<Self> {
        self.link.records()
    }

    #[inline(always)]
    fn answer(self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.link.write(kind, length, fill)
    }

    #[inline(always)]
    fn take_run<T>(self, takers: &mut [T], take: impl FnMut(&mut T, &[u8]) -> bool) -> usize {
        self.link.note_read(self.header.length());
        let reader = &mut self.link.reader;
        // The shortest get a loop of their own, with no call in it.
        match self.header.length() {
            ..=IN_A_SLOT => reader.take_run(self.header, takers, take),
            _ => reader.take_run(self.header, takers, take),
        }
    }
}

impl Shm {
    /// Shows `visit` each polled link that has records, until it returns `None`.
    #[inline(always)]
    pub fn poll_fast(&mut self, mut visit: impl FnMut(RingRecords<'_>) -> Option<()>) -> Option<()> {
        for &index in &self.polled {
            let link = self.links.get_mut(index)?;
            let is_first_look = link.poll_delay.before_look();
            if is_first_look {
                link.anticipate_answer();
            }
            match link.records() {
                Some(records) => visit(records)?,
                None if is_first_look => link.poll_delay.note_early_look(),
                None => {}
            }
        }
        Some(())
    }

    /// What waits in the polled link at this position, if there are that many.
    #[inline(always)]
    pub fn records(&mut self, position: usize) -> Option<Option<RingRecords<'_>>> {
        self.links.get_mut(*self.polled.get(position)?).map(Link::records)
    }
}
