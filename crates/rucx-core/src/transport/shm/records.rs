//! Taking records out of a link, and the fast poll of the polled links.

use std::sync::atomic::Ordering::Release;

use super::Shm;
use super::header::Header;
use super::link::Link;
use crate::buffer::EndpointId;
use crate::transport::Records;

/// The oldest record of a link, and whatever follows it.
pub(crate) struct RingRecords<'a> {
    link: &'a mut Link,
    header: Header,
    is_in_reply_slot: bool,
}

impl Link {
    // A call would put the header and the flag through memory on every receive.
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

    #[inline]
    fn endpoint(&self) -> EndpointId {
        self.link.lane.endpoint
    }

    #[inline]
    fn kind(&self) -> u8 {
        self.header.kind()
    }

    #[inline]
    fn length(&self) -> usize {
        self.header.length()
    }

    #[inline]
    fn is_answer(&self) -> bool {
        self.link.awaits_reply() || self.is_in_reply_slot
    }

    // The protocol's fast path is the closure, and must stay in one function with its checks.
    #[inline(always)]
    fn take<R>(self, take: impl FnOnce(&[u8]) -> Option<R>) -> Option<R> {
        let Self { link, header, is_in_reply_slot } = self;
        let taken =
            take(if is_in_reply_slot { link.reply_slot.open(header) } else { link.reader.open(header) }?)?;
        if is_in_reply_slot {
            link.reply_slot.take();
            link.reader.half.reply_slot_taken.store(link.reader.stamp.bits(), Release);
            link.reader.stamp = link.reader.stamp.after_reply_slot();
        } else {
            if link.has_only_used_reply_slot() {
                link.reply_slot.note_ring_record(header.length());
            }
            link.reader.pass(header);
        }
        link.note_read(header.length());
        Some(taken)
    }

    #[inline]
    fn reborrow(&mut self) -> RingRecords<'_> {
        RingRecords { link: self.link, ..*self }
    }

    #[inline]
    fn rest(self) -> Option<Self> {
        self.link.records()
    }

    #[inline]
    fn answer(self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.link.write(kind, length, fill)
    }

    #[inline(always)]
    fn take_run<T>(self, takers: &mut [T], take: impl FnMut(&mut T, &[u8]) -> bool) -> usize {
        self.link.note_read(self.header.length());
        self.link.reader.take_run(self.header, takers, take)
    }
}

impl Shm {
    /// Shows `visit` each polled link that has records, until it returns `None`.
    #[inline(always)]
    pub fn poll_fast(&mut self, mut visit: impl FnMut(RingRecords<'_>) -> Option<()>) -> Option<()> {
        for &index in &self.polled {
            let link = self.links.get_mut(index)?;
            let is_first_poll = link.poll_delay.before_poll();
            if is_first_poll {
                link.prefetch_reply();
            }
            match link.records() {
                Some(records) => visit(records)?,
                None if is_first_poll => link.poll_delay.note_early_poll(),
                None => {}
            }
        }
        Some(())
    }

    /// What waits in the polled link at this position, if there are that many.
    #[inline]
    pub fn records(&mut self, position: usize) -> Option<Option<RingRecords<'_>>> {
        self.links.get_mut(*self.polled.get(position)?).map(Link::records)
    }
}
