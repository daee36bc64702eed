//! Taking records out of a link, and a look at the polled links that costs as little as possible.

use std::sync::atomic::Ordering::Release;

use super::Shm;
use super::header::Header;
use super::link::Link;
use super::ring::IN_A_SLOT;
use crate::op::EndpointId;

/// The oldest record of a link, and whatever follows it.
pub(crate) struct Records<'a> {
    link: &'a mut Link,
    header: Header,
    is_in_baton: bool,
}

impl Link {
    #[inline(always)]
    pub fn records(&mut self) -> Option<Records<'_>> {
        // A gap and the end of a lap can follow each other, but a faulty peer must not keep this going.
        for _ in 0..3 {
            let (header, is_in_baton) = match self.reader.header() {
                Some(header) if self.reader.jump(header) => continue,
                Some(header) => (header, false),
                None => (self.baton.header(self.reader.stamp)?, true),
            };
            return Some(Records { link: self, header, is_in_baton });
        }
        None
    }
}

impl<'a> Records<'a> {
    #[inline(always)]
    pub fn endpoint(&self) -> EndpointId {
        self.link.lane.endpoint
    }

    /// The oldest one's kind.
    #[inline(always)]
    pub fn kind(&self) -> u8 {
        self.header.kind()
    }

    /// The oldest one's length.
    #[inline(always)]
    pub fn length(&self) -> usize {
        self.header.length()
    }

    /// Whether the oldest seems to answer something that this end wrote. It is then best taken alone, since a look
    /// for what follows it could miss the cache.
    #[inline(always)]
    pub fn is_answer(&self) -> bool {
        self.link.is_awaiting() || self.is_in_baton
    }

    /// Offers `take` the oldest one's bytes, unless it is malformed. It stays if `take` returns `None`.
    #[inline(always)]
    pub fn take<R>(self, take: impl FnOnce(&[u8]) -> Option<R>) -> Option<R> {
        let Self { link, header, is_in_baton } = self;
        let taken = take(if is_in_baton { link.baton.open(header) } else { link.reader.open(header) }?)?;
        link.note_read(header.length());
        if is_in_baton {
            link.baton.take();
            link.reader.half.baton_taken().store(link.reader.stamp.bits(), Release);
            link.reader.stamp = link.reader.stamp.after_baton();
        } else {
            link.reader.pass(header);
        }
        Some(taken)
    }

    #[inline(always)]
    pub fn reborrow(&mut self) -> Records<'_> {
        Records { link: self.link, ..*self }
    }

    /// Those that wait now.
    #[inline(always)]
    pub fn rest(self) -> Option<Records<'a>> {
        self.link.records()
    }

    /// Writes a record to the same link, if that needs no look at its reader.
    #[inline(always)]
    pub fn answer(self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.link.write(kind, length, fill)
    }

    /// Offers `take` each of `takers` with the bytes of a record, while these are alike and it returns true.
    /// The oldest must be no [answer](Records::is_answer).
    #[inline(always)]
    pub fn take_run<T>(self, takers: &mut [T], take: impl FnMut(&mut T, &[u8]) -> bool) -> usize {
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
    pub fn skim(&mut self, mut visit: impl FnMut(Records<'_>) -> Option<()>) -> Option<()> {
        for &index in &self.polled {
            let link = self.links.get_mut(index)?;
            let is_first_look = link.patience.before_look();
            if is_first_look {
                link.anticipate_answer();
            }
            match link.records() {
                Some(records) => visit(records)?,
                None if is_first_look => link.patience.note_early_look(),
                None => {}
            }
        }
        Some(())
    }

    /// What waits in the polled link at this position, if there are that many.
    #[inline(always)]
    pub fn records(&mut self, position: usize) -> Option<Option<Records<'_>>> {
        self.links.get_mut(*self.polled.get(position)?).map(Link::records)
    }
}
