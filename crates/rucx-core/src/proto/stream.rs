//! The receiving end of an endpoint's byte stream.
//!
//! Bytes go straight into the oldest waiting read, and are kept only when there is none. A read that
//! cannot finish gives back what it has, so no byte is ever lost.

use std::collections::VecDeque;

use super::event::Event;
use super::hub::Hub;
use crate::buffer::{Block, Buffer, EndpointId, OperationQueue, Outcome, Started, Token, copy};
use crate::{Error, Result};

/// When a stream receive is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamRead {
    /// When its buffer is full.
    All,
    /// As soon as there is one whole element. It takes only whole ones.
    Available {
        /// The bytes in an element.
        unit: usize,
    },
}

struct Read {
    buffer: Buffer,
    filled: usize,
    until: StreamRead,
    token: Token,
    error: Option<Error>,
}

impl Read {
    /// How many of `available` bytes it takes.
    #[inline]
    fn appetite(&self, available: usize) -> usize {
        let count = available.min(self.buffer.len() - self.filled);
        match self.until {
            StreamRead::Available { unit } if unit > 1 && count < self.buffer.len() => count - count % unit,
            _ => count,
        }
    }

    #[inline]
    fn take(&mut self, bytes: &[u8]) {
        if self.error.is_none() {
            self.error = self.buffer.copy_in(self.filled, bytes).err();
        }
        self.filled += bytes.len();
    }

    #[inline]
    fn is_over(&self) -> bool {
        self.filled == self.buffer.len() || (self.filled > 0 && self.until != StreamRead::All)
    }

    #[inline]
    fn finish(self, hub: &mut Hub) -> Result<Started> {
        hub.conclude(
            self.token,
            self.buffer,
            self.error.map_or(Ok(Outcome { tag: 0, length: self.filled }), Err),
        )
    }
}

#[derive(Default)]
pub(super) struct Stream {
    reads: OperationQueue<Read>,
    kept: VecDeque<Block>,
    kept_bytes: usize,
    /// Why no more will come.
    ended: Option<Error>,
    /// Nobody will read any more, so arrivals are dropped.
    deaf: bool,
    /// The endpoint is among the hub's readable ones.
    pub listed: bool,
}

impl Stream {
    #[inline]
    pub fn has_bytes(&self) -> bool {
        self.kept_bytes > 0
    }

    /// Whether a sender that is held back would keep a reader waiting.
    pub fn is_hungry(&self) -> bool {
        !self.has_bytes() || !self.reads.is_empty()
    }

    #[inline]
    pub fn handle_bytes(&mut self, endpoint: EndpointId, mut bytes: &[u8], hub: &mut Hub) -> Result<()> {
        while self.kept_bytes == 0
            && let Some(read) = self.reads.front_mut()
            && let count @ 1.. = read.appetite(bytes.len())
        {
            read.take(&bytes[..count]);
            bytes = &bytes[count..];
            self.finish_oldest(hub);
        }
        if bytes.is_empty() || self.deaf { Ok(()) } else { self.keep(endpoint, bytes, hub) }
    }

    /// Copies `bytes` into the oldest read, if that is plain memory, is empty, and ends with just these.
    #[inline(always)]
    pub fn finish_oldest_with(&mut self, bytes: &[u8]) -> Option<Token> {
        let read = self.reads.front_mut().filter(|read| self.kept_bytes == 0 && read.filled == 0)?;
        let (token, room) = (read.token, read.buffer.as_flat()?);
        let ends = bytes.len() == room.len()
            || (read.until == StreamRead::Available { unit: 1 } && !bytes.is_empty());
        copy(room.get_mut(..bytes.len()).filter(|_| ends)?, bytes);
        // It owns nothing.
        std::mem::forget(self.reads.pop_front());
        Some(token)
    }

    /// Lets `fill` write up to `most` bytes into the oldest read, and returns how many it wrote.
    pub fn place(&mut self, most: usize, fill: impl FnMut(&mut [u8]) -> usize, hub: &mut Hub) -> usize {
        let takes_any_count = |read: &&mut Read| {
            read.error.is_none()
                && matches!(read.until, StreamRead::All | StreamRead::Available { unit: ..=1 })
        };
        let Some(read) = self.reads.front_mut().filter(takes_any_count).filter(|_| self.kept_bytes == 0)
        else {
            return 0;
        };
        let end = read.filled + read.appetite(most);
        if end == read.filled {
            return 0;
        }
        let count = read.buffer.write(read.filled, end, fill).unwrap_or_else(|error| {
            read.error = Some(error);
            0
        });
        read.filled += count;
        self.finish_oldest(hub);
        count
    }

    #[inline]
    fn finish_oldest(&mut self, hub: &mut Hub) -> bool {
        let Some(read) = self.reads.pop_front_if(|read| read.is_over()) else { return false };
        let (token, started) = (read.token, read.finish(hub));
        hub.report(token, started);
        true
    }

    fn keep(&mut self, endpoint: EndpointId, bytes: &[u8], hub: &mut Hub) -> Result<()> {
        let (had_bytes, had_reads) = (self.has_bytes(), !self.reads.is_empty());
        // Sends never share a block: those who take blocks count on each send starting a new one.
        let block = hub.pool.copy_of(bytes)?;
        hub.budget.hold(block.footprint());
        self.kept.push_back(block);
        self.kept_bytes += bytes.len();
        self.serve_reads(hub);
        self.announce(endpoint, !had_bytes || had_reads, hub);
        Ok(())
    }

    /// Names the endpoint if it has bytes. They are `news` if a look could not have had any before.
    fn announce(&mut self, endpoint: EndpointId, news: bool, hub: &mut Hub) {
        if self.has_bytes() {
            self.list(endpoint, hub);
            if news {
                hub.events.push(Event::Readable(endpoint));
            }
        }
    }

    pub fn list(&mut self, endpoint: EndpointId, hub: &mut Hub) {
        if !std::mem::replace(&mut self.listed, true) {
            hub.readable.push_back(endpoint);
        }
    }

    fn serve_reads(&mut self, hub: &mut Hub) {
        while let Some(mut entry) = self.reads.pop_entry() {
            self.serve(&mut entry.1, hub);
            self.reads.restore(entry);
            if !self.finish_oldest(hub) {
                break;
            }
        }
    }

    #[inline]
    fn serve(&mut self, read: &mut Read, hub: &mut Hub) {
        self.consume(read.appetite(self.kept_bytes), hub, |bytes| read.take(bytes));
    }

    /// Shows `take` the oldest `wanted` kept bytes, and drops them.
    #[inline]
    fn consume(&mut self, mut wanted: usize, hub: &mut Hub, mut take: impl FnMut(&[u8])) {
        self.kept_bytes -= wanted;
        while wanted > 0
            && let Some(block) = self.kept.front_mut()
        {
            let count = wanted.min(block.len());
            take(&block[..count]);
            block.consume(count);
            wanted -= count;
            if let Some(block) = self.kept.pop_front_if(|block| block.is_empty()) {
                hub.release(block.footprint());
                hub.pool.recycle(block);
            }
        }
    }

    #[inline]
    pub fn receive(
        &mut self,
        buffer: Buffer,
        until: StreamRead,
        token: Token,
        hub: &mut Hub,
    ) -> Result<Started> {
        let mut read = Read { buffer, filled: 0, until, token, error: None };
        if let Some(error) = &self.ended {
            let count = read.appetite(self.kept_bytes);
            if count < read.buffer.len() && (count == 0 || until == StreamRead::All) {
                return Err(error.clone());
            }
        }
        if self.reads.is_empty() && self.has_bytes() {
            self.serve(&mut read, hub);
        }
        if read.is_over() {
            return read.finish(hub);
        }
        hub.headroom.admit(self.reads.len())?;
        self.reads.push_back(Some(token), read);
        Ok(Started::Pending)
    }

    pub fn available(&self) -> usize {
        if self.reads.is_empty() { self.kept_bytes } else { 0 }
    }

    pub fn try_read(&mut self, room: &mut [u8], hub: &mut Hub) -> Result<Option<usize>> {
        let (count @ 1.., mut filled) = (self.available().min(room.len()), 0) else {
            return self.ended.clone().map_or(Ok(None), Err);
        };
        self.consume(count, hub, |bytes| {
            room[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
        });
        Ok(Some(count))
    }

    pub fn take_block(&mut self, hub: &mut Hub) -> Result<Option<Block>> {
        let Some(block) = self.kept.pop_front() else { return self.ended.clone().map_or(Ok(None), Err) };
        self.kept_bytes -= block.len();
        hub.release(block.footprint());
        Ok(Some(block))
    }

    pub fn cancel(&mut self, endpoint: EndpointId, token: Token, hub: &mut Hub) -> bool {
        let is_oldest = self.reads.front().is_some_and(|read| read.token == token);
        let cancelled = (!is_oldest || self.give_back(hub)) && self.reads.remove(token).is_some();
        if cancelled {
            self.serve_reads(hub);
            self.announce(endpoint, true, hub);
        }
        cancelled
    }

    /// Returns the oldest read's bytes to the stream, if its buffer can be read. No other read has any.
    fn give_back(&mut self, hub: &mut Hub) -> bool {
        let Some(read) = self.reads.front_mut().filter(|read| read.filled > 0) else { return true };
        let Ok(mut block) = hub.pool.take(read.filled) else { return false };
        // Rather than lose the bytes, this waits for a GPU to take them and to give them back.
        let landed = !read.buffer.is_on_gpu() || read.buffer.finish().is_ok();
        if !landed || read.buffer.copy_out(0, &mut block).is_err() {
            return false;
        }
        hub.budget.hold(block.footprint());
        self.kept_bytes += std::mem::take(&mut read.filled);
        self.kept.push_front(block);
        true
    }

    /// No more will come. Reads that what is left cannot satisfy end with `error`.
    pub fn end(&mut self, endpoint: EndpointId, error: &Error, hub: &mut Hub) {
        if self.ended.is_some() {
            return;
        }
        self.ended = Some(error.clone());
        while !self.reads.is_empty() {
            self.give_back(hub);
            if let Some(read) = self.reads.pop_front() {
                hub.events.done(read.token, Err(error.clone()));
            }
            self.serve_reads(hub);
        }
        if !self.deaf {
            hub.events.push(Event::Readable(endpoint));
        }
    }

    /// The reader has gone: its reads end with `error`, and bytes are dropped from now on.
    pub fn shut(&mut self, error: &Error, hub: &mut Hub) {
        for read in std::mem::take(&mut self.reads).into_items() {
            hub.end(read.token, read.buffer, Err(error.clone()));
        }
        std::mem::take(&mut self.kept).iter().for_each(|block| hub.release(block.footprint()));
        (self.kept_bytes, self.deaf) = (0, true);
    }
}
