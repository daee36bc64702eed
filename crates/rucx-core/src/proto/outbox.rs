//! What an endpoint has yet to transmit, and the buffers that it transmits from.

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;

use super::rma::{Deferred, Flush, List};
use super::status::Label;
use super::wire::{Control, Envelope};
use crate::Result;
use crate::buffer::{Buffer, OperationQueue, Token};
use crate::memory::Extent;
use crate::transport::Exposed;

/// An empty queue that has room for more entries than this gives its memory back.
pub(super) const KEPT_CAPACITY: usize = 128;

/// How a message should travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Whichever way is fastest.
    Auto,
    /// Like `Auto`, but a short message waits for room at the receiver rather than going by rendezvous. This suits
    /// active messages whose handlers expect short ones to come whole.
    BySize,
    /// Without asking. An active message of up to 1 GiB then always reaches its handler whole.
    Eager,
    /// When the receiver asks, so that the send ends only after a match.
    Rendezvous,
    /// Likewise the send ends only after a match, but a short tagged message goes at once. That saves a round trip,
    /// and the send can then no longer be cancelled.
    Synchronous,
}

impl Delivery {
    #[inline]
    pub(crate) fn awaits_match(self) -> bool {
        matches!(self, Self::Rendezvous | Self::Synchronous)
    }
}

/// A buffer that is being sent.
pub(super) struct Source {
    /// Comes before `data`, so that it is dropped first.
    pub exposed: Option<Exposed>,
    pub data: Buffer,
    /// Absent where nobody waits for this buffer by itself.
    pub token: Option<Token>,
    /// The id of its RTS, once that has gone.
    pub rts: Option<u64>,
    /// A CTS has come for it.
    pub cleared: bool,
    /// The bytes that no link has taken.
    pub unsent: usize,
    /// A chunk took a rail, so the send ends only with the receiver's FIN.
    pub striped: bool,
    /// A copy of the span that is being sent, and its offset. A packer gives each byte only once, so this is kept
    /// until a lane has taken it.
    packed: (Vec<u8>, usize),
    pub label: Label,
}

impl Source {
    /// The bytes of a span, if they are in one piece.
    #[inline]
    pub fn at_hand(&self, span: Span) -> Option<&[u8]> {
        let (bytes, offset) =
            self.data.as_slice().map_or((&self.packed.0[..], self.packed.1), |bytes| (bytes, 0));
        if span.len() == 0 {
            Some(&[])
        } else {
            bytes.get(span.offset.checked_sub(offset)?..span.end - offset)
        }
    }

    /// Has the program pack the start of a span, at most `most` bytes of it, and returns that part.
    pub fn pack_piece(&mut self, span: Span, most: usize) -> Result<Span> {
        let (bytes, offset) = &mut self.packed;
        if *offset != span.offset || bytes.is_empty() {
            bytes.resize(span.len().min(most), 0);
            let count = self.data.pack_piece(span.offset, bytes)?;
            bytes.truncate(count);
            *offset = span.offset;
        }
        Ok(span.prefix(bytes.len()))
    }

    /// The bytes of a span, which are copied into one piece if need be.
    #[inline]
    pub fn pack(&mut self, span: Span) -> Result<&[u8]> {
        if self.at_hand(span).is_none() {
            self.packed.0.resize(span.len(), 0);
            self.packed.1 = span.offset;
            self.data.copy_out(span.offset, &mut self.packed.0)?;
        }
        Ok(self.at_hand(span).unwrap_or_default())
    }
}

/// A part of a source.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub source: usize,
    pub offset: usize,
    pub end: usize,
}

impl Span {
    pub fn len(self) -> usize {
        self.end - self.offset
    }

    /// At most the first `count` bytes.
    pub fn prefix(self, count: usize) -> Self {
        Self { end: self.offset + count.min(self.len()), ..self }
    }

    /// What is left after the first `count` bytes, if anything is.
    pub fn after(self, count: usize) -> Option<Self> {
        (count < self.len()).then_some(Self { offset: self.offset + count, ..self })
    }
}

/// A span that a CTS or a get has asked for, to be sent in `Data` chunks.
#[derive(Clone, Copy)]
pub(super) struct Requested {
    pub span: Span,
    pub sink: u64,
    /// The chunks must come in order, so they take no rail.
    pub ordered: bool,
}

/// Something that must keep its place in the endpoint's order.
pub(super) enum Item {
    Message {
        envelope: Envelope,
        header: Box<[u8]>,
        source: usize,
        delivery: Delivery,
    },
    /// A get or an atomic, with the token of one that ends when it is sent.
    Access {
        request: Control,
        token: Option<Token>,
    },
    /// An access that may yet turn out to need no frames.
    Deferred(Box<Deferred>),
    /// A put or a get of many blocks.
    List(Box<List>),
    /// Waits until this many parts of a compound operation have ended.
    AwaitParts {
        compound: u32,
        count: u32,
    },
    /// Waits until earlier gets have read the target's memory.
    Fence,
    /// Waits until the accesses up to this one have taken effect, which on a device is later than their arrival.
    /// If it `guards_notice`, the next item is the notice of that access.
    Confirm {
        serial: u64,
        guards_notice: bool,
    },
    /// The next item is this access, for which a copy between two devices' memory may stand in.
    IpcCopy {
        serial: u64,
        /// The context that made the key.
        owner: u64,
        region: Extent,
    },
    /// Waits until the link has finished this many offloaded accesses.
    Offloaded(u64),
    Flush(Flush),
    Close,
}

impl Item {
    /// The item itself, or what a deferred one would send.
    pub fn as_frames(&self) -> &Self {
        if let Self::Deferred(deferred) = self { &deferred.frames } else { self }
    }

    pub fn is_notice(&self) -> bool {
        matches!(self, Self::Message { envelope: Envelope::Notice(_), .. })
    }
}

/// An answer to one of the peer's accesses. These keep their order among themselves.
pub(super) enum Reply {
    Control(Control),
    Data(Requested),
    /// A put that is on its way into a device's memory. It holds back what follows.
    DevicePut(Box<Buffer>),
}

#[derive(Default)]
pub(super) struct Outbox {
    /// Frames that may overtake everything else.
    pub controls: VecDeque<Control>,
    pub queue: OperationQueue<Item>,
    /// Stream sends that have passed through `queue`, so that they wait for credit out of its way.
    pub stream: OperationQueue<Span>,
    /// The source among those that stands for the stream's end.
    pub stream_end: Option<usize>,
    pub replies: VecDeque<Reply>,
    /// The rendezvous data that CTSs have asked for.
    pub cleared: VecDeque<Requested>,
    pub sources: Slab<Source>,
    rts_count: u32,
    /// The sources whose RTSs may be withdrawn, for cancels. Some have ended since.
    by_token: HashMap<Token, usize>,
}

impl Outbox {
    pub fn add_source(&mut self, data: Buffer, token: Option<Token>) -> Span {
        let end = data.len();
        let source = Source {
            exposed: None,
            data,
            token,
            rts: None,
            cleared: false,
            unsent: end,
            striped: false,
            packed: (Vec::new(), 0),
            label: Label::default(),
        };
        Span { source: self.sources.insert(source), offset: 0, end }
    }

    /// Takes a buffer, and returns the item that sends it without asking.
    pub fn add_eager(&mut self, envelope: Envelope, data: Buffer, token: Option<Token>) -> Item {
        let source = self.add_source(data, token).source;
        Item::Message { envelope, header: Box::default(), source, delivery: Delivery::Eager }
    }

    pub fn reply(&mut self, control: Control) {
        self.replies.push_back(Reply::Control(control));
    }

    /// Drops the notice at the front of the queue, whose put has failed, and returns the token that they share.
    pub fn drop_notice(&mut self) -> Option<Token> {
        let Item::Message { source, .. } = self.queue.pop_front_if(Item::is_notice)? else { return None };
        self.sources.remove(source).token
    }

    /// An id that leads back to `source`, and that a late answer to an earlier RTS will not have.
    pub fn next_rts_id(&mut self, source: usize) -> u64 {
        self.rts_count = self.rts_count.wrapping_add(1);
        u64::from(self.rts_count) << 32 | source as u64
    }

    /// The source of an RTS that is still open.
    pub fn source_of_rts(&self, id: u64) -> Option<usize> {
        let index = id as u32 as usize;
        (self.sources.get(index)?.rts == Some(id)).then_some(index)
    }

    /// Lets a cancel find a source whose RTS has gone.
    pub fn allow_withdrawal(&mut self, index: usize) {
        let Self { sources, by_token, .. } = self;
        // Completions leave their entries behind, so that they need no hashing.
        if by_token.len() > 2 * sources.len() + KEPT_CAPACITY {
            by_token.retain(|&token, index| sources.get(*index).is_some_and(|own| own.token == Some(token)));
        }
        by_token.extend(sources[index].token.map(|token| (token, index)));
    }

    pub fn withdrawable(&self, token: Token) -> Option<usize> {
        let index = *self.by_token.get(&token)?;
        let source = self.sources.get(index)?;
        (source.token == Some(token) && source.rts.is_some()).then_some(index)
    }

    /// Whether none of the program's operations waits for its turn.
    #[inline]
    pub fn is_caught_up(&self) -> bool {
        self.queue.is_empty() && self.stream.is_empty()
    }

    /// Whether nothing is owed to the peer but the data of RTSs that it has not answered.
    pub fn is_drained(&self) -> bool {
        self.is_caught_up() && self.controls.is_empty() && self.replies.is_empty() && self.cleared.is_empty()
    }

    /// Gives back the memory of a backlog that has cleared.
    #[inline]
    pub fn trim(&mut self) {
        let capacity = self.sources.capacity().max(self.queue.capacity());
        if capacity > KEPT_CAPACITY && self.sources.is_empty() && self.is_drained() {
            *self = Self { rts_count: self.rts_count, ..Self::default() };
        }
    }
}
