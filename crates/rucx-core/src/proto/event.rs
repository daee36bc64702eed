//! What the engine tells its caller, and the queue in which that waits.

use std::collections::VecDeque;

use super::{Payload, RendezvousHandle};
use crate::buffer::{Block, EndpointId, Fifo, Outcome, Token};
use crate::connect::{ConnectionRequest, ListenerId};
use crate::transport::SHORT_FRAME;
use crate::{Error, Result};

/// Something that has happened. One that names an endpoint may be taken after the caller closed it.
pub enum Event {
    /// An operation has ended, and the engine has let go of its buffer.
    Done(Token, Result<Outcome>),
    /// An active message has come.
    Active(ActiveMessage),
    /// A tagged message waits, or has become whole, or an endpoint has ended. Only on request.
    Arrived,
    /// The endpoint's stream has bytes where it had none, or has ended.
    Readable(EndpointId),
    /// A listener has the endpoint's request. Its program may take any time to accept that.
    Heard(EndpointId),
    /// The endpoint has a path to its peer.
    Connected(EndpointId),
    /// The endpoint has ended by no act of the caller's, who must still close it. Its operations
    /// have been reported. This comes at most once.
    Failed(EndpointId, Error),
    /// A client has come to a listener.
    Request(ListenerId, Box<ConnectionRequest>),
    /// The time given to `wake_at` has come. It may also come unasked.
    Alarm,
}

/// An active message.
pub struct ActiveMessage {
    /// The handler's id.
    pub id: u16,
    /// The endpoint that leads back, if the sender asked for that. It is lent: it outlives the peer's
    /// close until `Engine::return_endpoint` has been called once for each such message.
    pub reply: Option<EndpointId>,
    /// Holds the [header](Block::header), and the data unless that is remote.
    pub block: Block,
    /// Data that is still with the sender. It must be fetched or discarded.
    pub remote: Option<RendezvousHandle>,
}

impl ActiveMessage {
    /// The number of bytes of data.
    pub fn length(&self) -> usize {
        self.remote.as_ref().map_or(self.block.len(), RendezvousHandle::len)
    }

    /// Gives up the header, and keeps the data.
    pub fn into_payload(self) -> Payload {
        self.remote.map_or(Payload::Here(self.block), Payload::Coming)
    }
}

/// The frame of an active message that fills one slot of a ring at most, and wants no reply.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShortAm {
    pub frame: [u8; SHORT_FRAME],
    pub length: usize,
}

#[derive(Default)]
pub(crate) struct Events {
    /// Those that came while there were no other events. They need no memory of their own if they are taken at once.
    pub short_ams: Fifo<ShortAm>,
    /// The successes that came while `queue` was empty. They are older than all of it, and newer than `short_ams`.
    successes: Fifo<(Token, Outcome)>,
    queue: VecDeque<Event>,
    watching_arrivals: bool,
}

impl Events {
    #[inline]
    pub fn push(&mut self, event: Event) {
        self.queue.push_back(event);
    }

    #[inline(always)]
    pub fn succeeded(&mut self, token: Token, outcome: Outcome) {
        if !(self.queue.is_empty() && self.successes.push_if_room(|| (token, outcome))) {
            self.done(token, Ok(outcome));
        }
    }

    #[inline(always)]
    pub fn pop_success(&mut self) -> Option<(Token, Outcome)> {
        let success = *self.successes.front().filter(|_| self.short_ams.is_empty())?;
        self.successes.forget_oldest(1);
        Some(success)
    }

    #[inline(never)]
    pub fn done(&mut self, token: Token, result: Result<Outcome>) {
        match result {
            Ok(outcome) if self.queue.is_empty() => self.successes.push((token, outcome)),
            result => self.push(Event::Done(token, result)),
        }
    }

    /// Reports an operation that moved nothing into this process.
    pub fn ended(&mut self, token: Token, result: Result<()>) {
        self.done(token, result.map(|()| Outcome::default()));
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Event> {
        self.pop_success()
            .map(|(token, outcome)| Event::Done(token, Ok(outcome)))
            .or_else(|| self.queue.pop_front())
    }

    /// The memory of the next event, if that is an active message with a block of its own.
    #[inline(always)]
    pub fn next_active_footprint(&self) -> Option<usize> {
        match self.queue.front() {
            Some(Event::Active(message)) if self.short_ams.is_empty() && self.successes.is_empty() => {
                Some(message.block.footprint())
            }
            _ => None,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.short_ams.is_empty() & self.are_all_short_ams()
    }

    #[inline(always)]
    pub fn are_all_short_ams(&self) -> bool {
        self.successes.is_empty() & self.queue.is_empty()
    }

    /// Takes back the newest event if it reports `token`, so that the call that started the
    /// operation can report it instead.
    pub fn retract(&mut self, token: Token) -> Option<Result<Outcome>> {
        if matches!(self.queue.back(), Some(Event::Done(done, _)) if *done == token)
            && let Some(Event::Done(_, result)) = self.queue.pop_back()
        {
            return Some(result);
        }
        let &(_, outcome) =
            self.successes.back().filter(|(done, _)| *done == token && self.queue.is_empty())?;
        self.successes.forget_back();
        Some(Ok(outcome))
    }

    pub fn tidy(&mut self) {
        if self.successes.is_empty() && self.successes.capacity() > 16 << 10 {
            self.successes = Fifo::default();
        }
        self.queue.shrink_to(16 << 10);
    }

    pub fn backlog(&self) -> usize {
        self.short_ams.len() + self.successes.len() + self.queue.len()
    }

    pub fn watch_arrivals(&mut self) {
        self.watching_arrivals = true;
    }

    #[inline]
    pub fn arrived(&mut self) {
        if std::mem::take(&mut self.watching_arrivals) {
            self.push(Event::Arrived);
        }
    }
}
