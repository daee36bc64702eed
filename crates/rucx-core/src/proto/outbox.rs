//! What an endpoint has yet to send, and the buffers that it sends from.

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;

use super::flush::Flush;
use super::wire::{Control, Envelope};
use crate::Result;
use crate::buffer::{Buffer, OperationQueue, Token};
use crate::memory::RemoteKey;
use crate::transport::Exposed;

/// An empty queue that has room for more entries than this gives its memory back.
pub(super) const ROOMY: usize = 128;

/// How a message should travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Whichever way is fastest.
    Auto,
    /// Like `Auto`, but a short message waits for room at the receiver rather than being offered. This suits
    /// active messages whose handlers expect short ones to come whole.
    BySize,
    /// Without asking. An active message of up to 1 GiB then always reaches its handler whole.
    Eager,
    /// When the receiver asks, so that the send ends only after a match.
    Rendezvous,
}

/// A buffer that is being sent.
pub(super) struct Source {
    /// Comes before `data`, so that it is dropped first.
    pub exposed: Option<Exposed>,
    pub data: Buffer,
    /// Absent where nobody waits for this buffer by itself.
    pub token: Option<Token>,
    /// The offer's id, once it has been made.
    pub offer: Option<u64>,
    /// The bytes that no `Cts` has asked for.
    pub unpulled: usize,
    pub pulled: bool,
    /// The bytes that no link has taken.
    pub unsent: usize,
    /// A chunk took a rail, so the send ends only when the receiver says that it has everything.
    pub striped: bool,
    /// It is a notice on offer, which is too late to cancel: its put has gone.
    pub follows_put: bool,
    /// The bytes of a frame that a lane has not taken yet, kept because a packer gives each byte only once.
    packed: Vec<u8>,
}

impl Source {
    /// The bytes of a span that goes in one frame.
    #[inline]
    pub fn inline(&mut self, span: Span) -> Result<&[u8]> {
        if self.data.as_slice().is_none() && self.packed.len() != span.end - span.offset {
            self.packed.resize(span.end - span.offset, 0);
            self.data.copy_out(span.offset, &mut self.packed)?;
        }
        Ok(self.data.as_slice().map_or(&self.packed, |bytes| &bytes[span.offset..span.end]))
    }
}

/// A part of a source.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub source: usize,
    pub offset: usize,
    pub end: usize,
}

/// A span that the peer has asked for, to be sent in `Data` chunks.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub span: Span,
    pub sink: u64,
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
    /// Waits until earlier gets have read the target's memory.
    Fence,
    /// Waits until the accesses up to this one have taken effect, which on a GPU is later than their arrival.
    Confirm {
        serial: u64,
        /// The next item is the notice of that access.
        guards_notice: bool,
    },
    /// The next item is this access, for which a copy between two GPUs' memory may stand in.
    Shortcut {
        serial: u64,
        key: Box<RemoteKey>,
    },
    /// Waits until the link's device has finished this many accesses.
    Device(u64),
    Flush(Flush),
    Close,
}

/// An access that began before it could be known whether the target's memory is within reach.
pub(super) struct Deferred {
    pub serial: u64,
    pub key: RemoteKey,
    /// What is sent if it is not.
    pub frames: Item,
}

impl Item {
    /// The item itself, or what a deferred one would send.
    pub fn access(&self) -> &Self {
        if let Self::Deferred(deferred) = self { &deferred.frames } else { self }
    }
}

/// An answer to one of the peer's accesses. These keep their order among themselves.
pub(super) enum Reply {
    Control(Control),
    Data(Wanted),
    /// A put that is on its way into a GPU's memory. It holds back what follows.
    Landing(Box<Buffer>),
}

#[derive(Default)]
pub(super) struct Outbox {
    /// Frames that may overtake everything else.
    pub controls: VecDeque<Control>,
    pub queue: OperationQueue<Item>,
    /// Stream sends that have passed through `queue`, so that they wait for credit out of its way.
    pub stream: OperationQueue<Span>,
    pub replies: VecDeque<Reply>,
    pub pulls: VecDeque<Wanted>,
    pub sources: Slab<Source>,
    offers_made: u32,
    /// The sources that have been offered, for cancels. Some have ended since.
    by_token: HashMap<Token, usize>,
}

impl Outbox {
    pub fn add_source(&mut self, data: Buffer, token: Option<Token>) -> Span {
        let end = data.len();
        let source = Source {
            exposed: None,
            data,
            token,
            offer: None,
            unpulled: end,
            pulled: false,
            unsent: end,
            striped: false,
            follows_put: false,
            packed: Vec::new(),
        };
        Span { source: self.sources.insert(source), offset: 0, end }
    }

    /// An id that leads back to `source`, and that a late answer to an earlier offer will not have.
    pub fn next_offer(&mut self, source: usize) -> u64 {
        self.offers_made = self.offers_made.wrapping_add(1);
        u64::from(self.offers_made) << 32 | source as u64
    }

    /// Notes that a link has taken the offer of a source.
    pub fn note_offered(&mut self, index: usize, offer: u64, exposed: Option<Exposed>) {
        let Self { sources, by_token, .. } = self;
        if by_token.len() > 2 * sources.len() + ROOMY {
            by_token.retain(|token, index| {
                sources.get(*index).is_some_and(|source| source.token == Some(*token))
            });
        }
        let source = &mut sources[index];
        (source.offer, source.exposed) = (Some(offer), exposed);
        by_token.extend(source.token.map(|token| (token, index)));
    }

    /// The source of the operation with this token, if that has been offered.
    pub fn offered_for(&self, token: Token) -> Option<usize> {
        let index = *self.by_token.get(&token)?;
        (self.sources.get(index)?.token == Some(token)).then_some(index)
    }

    /// The source of an offer that is still open.
    pub fn offered(&self, offer: u64) -> Option<usize> {
        let index = offer as u32 as usize;
        (self.sources.get(index)?.offer == Some(offer)).then_some(index)
    }

    /// Whether none of the caller's operations waits for its turn.
    #[inline]
    pub fn is_caught_up(&self) -> bool {
        self.queue.is_empty() && self.stream.is_empty()
    }

    /// Whether nothing is owed to the peer but offers that it has not answered.
    pub fn is_drained(&self) -> bool {
        self.is_caught_up() && self.controls.is_empty() && self.replies.is_empty() && self.pulls.is_empty()
    }

    /// Gives back the memory of a backlog that has cleared.
    #[inline]
    pub fn tidy(&mut self) {
        if self.sources.capacity().max(self.queue.capacity()) > ROOMY
            && self.sources.is_empty()
            && self.is_drained()
        {
            *self = Self { offers_made: self.offers_made, ..Self::default() };
        }
    }
}
