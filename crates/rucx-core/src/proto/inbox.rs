//! What an endpoint is in the middle of receiving: buffers that are being filled, and what becomes of each.

use foldhash::HashMap;
use slab::Slab;

use super::outbox::KEPT_CAPACITY;
use super::rndv::{Loss, RendezvousId, UnmatchedRts};
use super::tag::{Receive, Selector};
use super::wire::{self, Rts};
use super::{Common, Endpoint, INLINE_LIMIT, WorkerState};
use crate::buffer::{Buffer, Outcome, Token};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Inbox {
    /// Frames name a sink by its index.
    pub sinks: Slab<Sink>,
    pub unmatched: UnmatchedRts,
    /// The sinks of matched RTSs, until the next advance starts their transfers.
    pub matched: Vec<Sink>,
    /// The sink of each RTS that has been answered with a CTS.
    pub cleared: HashMap<u64, usize>,
    /// How many of the worker's fetches are this endpoint's.
    pub fetching: usize,
}

impl Inbox {
    /// A sink that can take `length` bytes at `offset`. A faulty peer can end a sink under an arriving body, so this
    /// is asked at each use.
    pub fn sink_with_room(&mut self, index: usize, offset: usize, length: usize) -> Result<&mut Sink> {
        let sink = self.sinks.get_mut(index);
        sink.filter(|sink| length <= sink.left && offset <= sink.length - length).ok_or_else(wire::unasked)
    }

    /// Whether no matched message is under way.
    pub fn is_idle(&self) -> bool {
        self.sinks.is_empty() && self.matched.is_empty() && self.fetching == 0
    }

    /// Gives back the memory of a backlog that has cleared.
    #[inline]
    pub fn trim(&mut self) {
        let capacity = self.sinks.capacity().max(self.unmatched.capacity()).max(self.matched.capacity());
        if capacity > KEPT_CAPACITY
            && self.is_idle()
            && self.unmatched.is_empty()
            && self.unmatched.timer.is_none()
        {
            *self = Self::default();
        }
    }
}

/// A buffer that is being filled from the peer.
pub(super) struct Sink {
    pub buffer: Buffer,
    pub length: usize,
    /// The bytes that have not come.
    pub left: usize,
    pub purpose: Purpose,
    /// The RTS that this answers.
    pub rts: Option<Rts>,
    /// A chunk came over a rail, so the sender waits for a FIN.
    pub striped: bool,
    /// The buffer has failed or is too short. The rest of the bytes are dropped.
    pub error: Option<Error>,
}

pub(super) enum Purpose {
    /// A [`Receive`], less its buffer, and the tag that it matched.
    Receive { token: Token, tag: u64, selector: Selector, sequence: u64 },
    /// The buffer is a block, for a tagged message that has no receive yet.
    Unexpected(RendezvousId),
    /// The buffer is a block, for a handler.
    Active { id: u16, reply: bool },
    /// The buffer is the part of a region that the peer puts to.
    Put,
    /// The bytes are dropped.
    Discard,
    /// The reply to the program's access of this serial number: a get, or an atomic that fetches.
    Reply { token: Token, serial: u64 },
    /// An access that the link does by itself. One that `fetches` is a get, or an atomic that fetches. A put that the link
    /// has copied was over for the program at once, and has no token.
    Offload { token: Option<Token>, serial: u64, fetches: bool },
}

impl Sink {
    pub fn new(buffer: Buffer, length: usize, purpose: Purpose) -> Self {
        Self { buffer, length, left: length, purpose, rts: None, striped: false, error: None }
    }

    /// A sink that drops `length` bytes.
    pub fn failed(length: usize, purpose: Purpose, error: Error) -> Self {
        Self { error: Some(error), ..Self::new(Buffer::empty(), length, purpose) }
    }

    pub fn for_receive(
        Receive { selector, buffer, token, sequence }: Receive,
        tag: u64,
        length: usize,
    ) -> Self {
        Self::new(buffer, length, Purpose::Receive { token, tag, selector, sequence })
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        if self.error.is_none() {
            self.error = self.buffer.copy_in(offset, bytes).err();
        }
    }

    /// Likewise, bytes that end a `Data` chunk or a body.
    pub fn write_to_chunk_end(&mut self, offset: usize, bytes: &[u8]) {
        if !self.rts.is_some_and(|rts| rts.in_pieces) {
            self.write(offset, bytes);
        } else if self.error.is_none() {
            self.error = self.buffer.unpack_piece(offset, bytes, false).err();
        }
    }

    /// Lets `fill` write to `offset..end` itself, and returns how much it wrote.
    pub fn place(&mut self, offset: usize, end: usize, fill: impl FnMut(&mut [u8]) -> usize) -> usize {
        if self.error.is_some() {
            return 0;
        }
        self.buffer.write(offset, end, fill).unwrap_or_else(|error| {
            self.error = Some(error);
            0
        })
    }

    /// What the operation ends with, now that all its bytes have come.
    pub fn take_result(&mut self, tag: u64) -> Result<Outcome> {
        self.error.take().map_or(Ok(Outcome { tag, length: self.length }), Err)
    }

    /// Hands on a tagged message, or the data of a rendezvous, that has come whole.
    pub fn complete_message(mut self, worker: &mut WorkerState) {
        match self.purpose {
            Purpose::Receive { token, tag, .. } => {
                let result = self.take_result(tag);
                worker.common.complete(token, self.buffer, result);
            }
            Purpose::Unexpected(id) => {
                if let Some(block) = self.buffer.into_block() {
                    worker.rndv.handle_buffered(id, block, &mut worker.common);
                }
            }
            _ => {}
        }
    }

    /// Gives up on the bytes. A posted receive whose sender only withdrew the message is posted again.
    pub fn fail(self, loss: &Loss, worker: &mut WorkerState) {
        let WorkerState { common, rndv, tags, .. } = worker;
        let receive = match self.purpose {
            Purpose::Receive { token, selector, sequence, .. } => {
                Some(Receive { selector, buffer: self.buffer, token, sequence })
            }
            Purpose::Unexpected(id) => {
                self.buffer.into_block().inspect(|block| common.release(block));
                common.events.arrived();
                rndv.lose(id, loss)
            }
            Purpose::Reply { token, .. } | Purpose::Offload { token: Some(token), .. } => {
                return common.complete(token, self.buffer, Err(loss.error()));
            }
            Purpose::Put => return common.copies.discard(self.buffer),
            Purpose::Offload { token: None, .. } | Purpose::Active { .. } | Purpose::Discard => None,
        };
        match receive {
            Some(receive) if receive.was_posted() && matches!(loss, Loss::Withdrawn) => tags.repost(receive),
            Some(receive) => tags.fail_receive(receive, loss, common),
            None => {}
        }
    }
}

impl Endpoint {
    /// Removes a sink that is over, which a flush, a fence or a close may have been waiting for.
    #[inline(always)]
    pub(super) fn take_sink(&mut self, index: usize, common: &mut Common) -> Sink {
        let Self { id, inbox, initiator, sends_inline, state, .. } = self;
        let sink = inbox.sinks.remove(index);
        if let Some(rts) = sink.rts {
            inbox.cleared.remove(&rts.id);
        }
        if let Purpose::Reply { serial, .. } = sink.purpose {
            initiator.handle_reply(serial);
            initiator.long_gets = initiator.long_gets.saturating_sub(usize::from(sink.length > INLINE_LIMIT));
        }
        let is_awaited = !*sends_inline || state.has_peer_closed() || !initiator.flushes.is_empty();
        if is_awaited || inbox.sinks.capacity() > KEPT_CAPACITY {
            common.schedule(*id);
        }
        sink
    }
}
