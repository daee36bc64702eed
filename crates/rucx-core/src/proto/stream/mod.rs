//! The receiving end of an endpoint's byte stream, and the end of each direction.
//!
//! Bytes go straight into the oldest waiting read, and are kept only when there is none. A read that
//! cannot finish gives back what it has, so no byte is ever lost.

use std::collections::VecDeque;

use super::credit::Account;
use super::event::{Completer, Event, Events};
use super::{Common, Endpoint, Envelope, Owner, Protocol, close};
use crate::buffer::{Block, Buffer, EndpointId, OperationQueue, Outcome, Started, Token, copy, make_room};
use crate::transport::{Records, Transports};
use crate::{Error, ErrorKind, Result};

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
    fn wanted_of(&self, available: usize) -> usize {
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
    fn finish(self, common: &mut Common) -> Result<Started> {
        common.finish(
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
    discards: bool,
    /// The endpoint is in [`Events::readable`].
    listed: bool,
    /// This side has ended its own direction.
    pub is_finished: bool,
}

impl Stream {
    #[inline]
    pub fn has_bytes(&self) -> bool {
        self.kept_bytes > 0
    }

    /// Whether a sender that is held back would keep a reader waiting.
    pub fn wants_more(&self) -> bool {
        !self.has_bytes() || !self.reads.is_empty()
    }

    #[inline]
    pub fn handle_bytes(
        &mut self,
        endpoint: EndpointId,
        mut bytes: &[u8],
        common: &mut Common,
    ) -> Result<()> {
        while self.kept_bytes == 0
            && let Some(read) = self.reads.front_mut()
            && let count @ 1.. = read.wanted_of(bytes.len())
        {
            read.take(&bytes[..count]);
            bytes = &bytes[count..];
            self.finish_oldest(common);
        }
        if bytes.is_empty() || self.discards { Ok(()) } else { self.keep(endpoint, bytes, common) }
    }

    /// Copies `bytes` into the oldest read, if that is plain memory, is empty, and ends with just these.
    #[inline(always)]
    fn finish_oldest_with(&mut self, bytes: &[u8]) -> Option<Token> {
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
    pub fn place(&mut self, most: usize, fill: impl FnMut(&mut [u8]) -> usize, common: &mut Common) -> usize {
        let takes_any_count = |read: &&mut Read| {
            read.error.is_none()
                && matches!(read.until, StreamRead::All | StreamRead::Available { unit: ..=1 })
        };
        let Some(read) = self.reads.front_mut().filter(takes_any_count).filter(|_| self.kept_bytes == 0)
        else {
            return 0;
        };
        let end = read.filled + read.wanted_of(most);
        if end == read.filled {
            return 0;
        }
        let count = read.buffer.write(read.filled, end, fill).unwrap_or_else(|error| {
            read.error = Some(error);
            0
        });
        read.filled += count;
        self.finish_oldest(common);
        count
    }

    #[inline]
    fn finish_oldest(&mut self, common: &mut Common) -> bool {
        let Some(read) = self.reads.pop_front_if(|read| read.is_over()) else { return false };
        let (token, started) = (read.token, read.finish(common));
        common.events.report(token, started);
        true
    }

    fn keep(&mut self, endpoint: EndpointId, bytes: &[u8], common: &mut Common) -> Result<()> {
        let (had_bytes, had_reads) = (self.has_bytes(), !self.reads.is_empty());
        make_room(&mut self.kept)?;
        // Sends never share a block: those who take blocks count on each send starting a new one.
        self.kept.push_back(common.copy_unexpected(bytes)?);
        self.kept_bytes += bytes.len();
        self.serve_reads(common);
        self.announce(endpoint, !had_bytes || had_reads, common);
        Ok(())
    }

    /// Names the endpoint if it has bytes. They are `news` if a look could not have had any before.
    fn announce(&mut self, endpoint: EndpointId, news: bool, common: &mut Common) {
        self.list_if_readable(endpoint, &mut common.events);
        if news && self.has_bytes() {
            common.events.push(Event::Readable(endpoint));
        }
    }

    pub fn list_if_readable(&mut self, endpoint: EndpointId, events: &mut Events) {
        if self.has_bytes() && !std::mem::replace(&mut self.listed, true) {
            events.readable.push_back(endpoint);
        }
    }

    fn serve_reads(&mut self, common: &mut Common) {
        while let Some(mut entry) = self.reads.pop_entry() {
            self.serve(&mut entry.1, common);
            self.reads.restore(entry);
            if !self.finish_oldest(common) {
                break;
            }
        }
    }

    #[inline]
    fn serve(&mut self, read: &mut Read, common: &mut Common) {
        self.consume(read.wanted_of(self.kept_bytes), common, |bytes| read.take(bytes));
    }

    /// Shows `take` the oldest `wanted` kept bytes, and drops them.
    #[inline]
    fn consume(&mut self, mut wanted: usize, common: &mut Common, mut take: impl FnMut(&[u8])) {
        self.kept_bytes -= wanted;
        while wanted > 0
            && let Some(block) = self.kept.front_mut()
        {
            let count = wanted.min(block.len());
            take(&block[..count]);
            block.consume(count);
            wanted -= count;
            if let Some(block) = self.kept.pop_front_if(|block| block.is_empty()) {
                common.release(&block);
                common.pool.recycle(block);
            }
        }
    }

    #[inline]
    fn receive(
        &mut self,
        buffer: Buffer,
        until: StreamRead,
        token: Token,
        common: &mut Common,
    ) -> Result<Started> {
        let mut read = Read { buffer, filled: 0, until, token, error: None };
        if let Some(error) = &self.ended {
            let count = read.wanted_of(self.kept_bytes);
            if count < read.buffer.len() && (count == 0 || until == StreamRead::All) {
                return Err(error.clone());
            }
        }
        if self.reads.is_empty() && self.has_bytes() {
            self.serve(&mut read, common);
        }
        if read.is_over() {
            return read.finish(common);
        }
        common.headroom.admit(self.reads.len())?;
        self.reads.push_back(Some(token), read);
        Ok(Started::Pending)
    }

    fn available(&self) -> usize {
        if self.reads.is_empty() { self.kept_bytes } else { 0 }
    }

    fn try_read(&mut self, room: &mut [u8], common: &mut Common) -> Result<Option<usize>> {
        let (count @ 1.., mut filled) = (self.available().min(room.len()), 0) else {
            return self.ended.clone().map_or(Ok(None), Err);
        };
        self.consume(count, common, |bytes| {
            room[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
        });
        Ok(Some(count))
    }

    fn take_block(&mut self, common: &mut Common) -> Result<Option<Block>> {
        let Some(block) = self.kept.pop_front() else { return self.ended.clone().map_or(Ok(None), Err) };
        self.kept_bytes -= block.len();
        common.release(&block);
        Ok(Some(block))
    }

    pub fn cancel(&mut self, endpoint: EndpointId, token: Token, common: &mut Common) -> bool {
        let is_oldest = self.reads.front().is_some_and(|read| read.token == token);
        let cancelled = (!is_oldest || self.give_back(common)) && self.reads.remove(token).is_some();
        if cancelled {
            self.serve_reads(common);
            self.announce(endpoint, true, common);
        }
        cancelled
    }

    /// Returns the oldest read's bytes to the stream, if its buffer can be read. No other read has any.
    fn give_back(&mut self, common: &mut Common) -> bool {
        let Some(read) = self.reads.front_mut().filter(|read| read.filled > 0) else { return true };
        let Ok(mut block) = common.pool.take(read.filled) else { return false };
        // Rather than lose the bytes, this waits for a GPU to take them and to give them back.
        let is_whole = !read.buffer.is_on_gpu() || read.buffer.finish().is_ok();
        if !is_whole || read.buffer.copy_out(0, &mut block).is_err() {
            return false;
        }
        common.budget.hold(block.footprint());
        self.kept_bytes += std::mem::take(&mut read.filled);
        self.kept.push_front(block);
        true
    }

    /// No more will come. Reads that what is left cannot satisfy end with `error`, unless there was an earlier end.
    /// Each end is reported, since nothing else tells of a close that follows the stream's own end.
    pub fn end(&mut self, endpoint: EndpointId, error: &Error, common: &mut Common) {
        self.ended.get_or_insert_with(|| error.clone());
        while !self.reads.is_empty() {
            self.give_back(common);
            if let Some(read) = self.reads.pop_front() {
                common.events.done(read.token, Err(error.clone()));
            }
            self.serve_reads(common);
        }
        if !self.discards {
            common.events.push(Event::Readable(endpoint));
        }
    }

    /// The reader has gone: its reads end with `error`, and bytes are dropped from now on.
    pub fn shut_down(&mut self, error: &Error, common: &mut Common) {
        for read in std::mem::take(&mut self.reads).into_items() {
            common.complete(read.token, read.buffer, Err(error.clone()));
        }
        std::mem::take(&mut self.kept).iter().for_each(|block| common.release(block));
        (self.kept_bytes, self.discards) = (0, true);
    }
}

impl Endpoint {
    /// Fails for a write to a stream that this side has finished.
    pub fn check_unfinished(&self, envelope: Envelope) -> Result<()> {
        if envelope == Envelope::Stream && self.stream.is_finished {
            return Err(Error::new(ErrorKind::Closed, "this side has finished the stream"));
        }
        Ok(())
    }
}

pub(super) fn handle_end(endpoint: &mut Endpoint, common: &mut Common) {
    let error = Error::new(ErrorKind::PeerClosed, "it has finished the stream").about(&endpoint.name);
    endpoint.stream.end(endpoint.id, &error, common);
}

impl Protocol {
    pub fn finish_stream(
        &mut self,
        transports: &mut Transports,
        id: EndpointId,
        token: Token,
    ) -> Result<Started> {
        if self.endpoint(id)?.stream.is_finished {
            return Ok(Started::DONE);
        }
        let io = self.begin_operation(id, transports)?;
        io.endpoint.stream.is_finished = true;
        let item = io.endpoint.outbox.add_eager(Envelope::StreamEnd, Buffer::empty(), Some(token));
        io.endpoint.enqueue(None, item, io.worker);
        Ok(Started::Pending)
    }

    #[inline]
    pub fn receive_stream(
        &mut self,
        id: EndpointId,
        buffer: Buffer,
        until: StreamRead,
        token: Token,
    ) -> Result<Started> {
        let (stream, common) = self.stream(id)?;
        stream.receive(buffer, until, token, common)
    }

    pub fn take_stream(&mut self, id: EndpointId) -> Result<Option<Block>> {
        let (stream, common) = self.stream(id)?;
        stream.take_block(common)
    }

    pub fn try_read_stream(&mut self, id: EndpointId, room: &mut [u8]) -> Result<Option<usize>> {
        let (stream, common) = self.stream(id)?;
        stream.try_read(room, common)
    }

    pub fn stream_available(&self, id: EndpointId) -> Result<usize> {
        Ok(self.endpoint(id)?.stream.available())
    }

    /// A stream that is about to be read. What has come stays readable after a failure.
    #[inline]
    fn stream(&mut self, id: EndpointId) -> Result<(&mut Stream, &mut Common)> {
        let endpoint = self.endpoints.get_mut(id).filter(|endpoint| endpoint.role.owner != Owner::Closed);
        let endpoint = endpoint.ok_or_else(close::gone)?;
        // A sender that was refused credit may get some once the reader waits.
        if endpoint.flow.grant(Account::Stream).is_due() {
            self.worker.common.schedule(id);
        }
        Ok((&mut endpoint.stream, &mut self.worker.common))
    }

    pub fn next_readable(&mut self) -> Option<EndpointId> {
        while let Some(id) = self.worker.common.events.readable.pop_front() {
            let Some(endpoint) = self.endpoints.get_mut(id) else { continue };
            endpoint.stream.listed = false;
            if endpoint.stream.has_bytes() && endpoint.role.owner == Owner::Program {
                return Some(id);
            }
        }
        None
    }
}

/// The fast path: one short send that completes the oldest read.
#[inline(never)]
pub(super) fn poll(
    endpoint: &mut Endpoint,
    records: impl Records,
    common: &mut Common,
    done: &mut impl Completer,
) -> Option<()> {
    // A burst is left whole for the general path, which takes all of it in one call.
    if !records.is_answer() {
        return None;
    }
    let (token, length) =
        records.take(|bytes| Some((endpoint.stream.finish_oldest_with(bytes)?, bytes.len())))?;
    endpoint.note_inline(Account::Stream, 1, (length, 0), common);
    common.events.succeed_directly(token, Outcome { tag: 0, length }, done);
    Some(())
}
