//! The messages that have come over one connection. Each stays here until the poll that returns it.
//!
//! A rendezvous message's bytes move only once somebody asks for them, and then straight to their place.

use std::collections::VecDeque;

use foldhash::HashMap;
use pyo3::Python;
use rucx_core::{EndpointId, Engine, ErrorKind, Payload, Token};

use crate::errors::{Result, failure};
use crate::memory::{Kind, Memory};
use crate::state::{State, WaitQueue, Waker};

/// A sequence of messages that is independent of all others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    Tag(u64),
    Frames,
}

/// No queue is empty.
pub type Inbox = HashMap<Channel, VecDeque<Message>>;

pub enum Message {
    Waiting(Payload),
    Fetching { token: Token, length: usize },
}

/// Where a receive wants its message.
pub enum Room {
    New(Kind),
    Given(Memory),
}

/// Stops counting a payload against the worker's limit on unexpected messages.
fn unhold(engine: &mut Engine, payload: Payload) -> Payload {
    if let Payload::Here(block) = &payload {
        engine.unhold(block.footprint());
    }
    payload
}

impl State {
    pub fn deliver(&mut self, from: EndpointId, channel: Channel, payload: Payload) {
        let Some(peer) = self.peers.get_mut(&from) else { return self.engine.abandon(payload) };
        if let Payload::Here(block) = &payload {
            self.engine.hold(block.footprint());
        }
        peer.inbox.entry(channel).or_default().push_back(Message::Waiting(payload));
        self.completions.wake_first(WaitQueue::Messages(from, channel));
    }

    /// A sender that still has the bytes is told that nobody has received them.
    pub fn abandon_messages(&mut self, messages: impl IntoIterator<Item = Message>) {
        for message in messages {
            match message {
                Message::Waiting(payload) => {
                    let payload = unhold(&mut self.engine, payload);
                    self.engine.abandon(payload);
                }
                Message::Fetching { token, .. } => self.detach(token),
            }
        }
    }

    fn message(&mut self, id: EndpointId, channel: Channel, index: usize) -> Option<&mut Message> {
        self.peers.get_mut(&id)?.inbox.get_mut(&channel)?.get_mut(index)
    }

    /// Starts to fetch a channel's message number `index`, unless that has been done. Returns the fetch and the
    /// message's length, if there is such a message.
    pub fn fetch(
        &mut self,
        py: Python<'_>,
        (id, channel): (EndpointId, Channel),
        index: usize,
        room: &Room,
    ) -> Result<Option<(Token, usize)>> {
        let token = self.completions.next_token();
        let Some(message) = self.message(id, channel, index) else { return Ok(None) };
        let length = match message {
            Message::Waiting(payload) => payload.len(),
            Message::Fetching { length, .. } => *length,
        };
        let memory = match (room, &*message) {
            (Room::Given(memory), _) if memory.len() < length => {
                let room = memory.len();
                let text = format!("a message of {length} bytes does not fit a buffer of {room}; it is kept");
                return Err(failure(ErrorKind::InvalidInput, text));
            }
            (_, Message::Fetching { token, .. }) => return Ok(Some((*token, length))),
            (Room::Given(memory), _) => memory.clone(),
            (Room::New(kind), _) => Memory::new(py, *kind, length)?,
        };
        if let Message::Waiting(payload) = std::mem::replace(message, Message::Fetching { token, length }) {
            self.start(Some((&memory, 0)), |engine, buffer, token| {
                let payload = unhold(engine, payload);
                engine.fetch(payload, 0, buffer, token)
            });
        }
        Ok(Some((token, length)))
    }

    /// Takes a channel's oldest message, once all of it is here. Returns its memory and its length.
    pub fn take_message(
        &mut self,
        py: Python<'_>,
        (id, channel): (EndpointId, Channel),
        room: &Room,
    ) -> Result<Option<(Memory, usize)>> {
        loop {
            let Some((token, length)) = self.fetch(py, (id, channel), 0, room)? else {
                let peer = self.peer(id)?;
                let end = peer.gaps.get(&channel).or(peer.end.as_ref());
                return end.map_or(Ok(None), |end| Err(end.clone().into()));
            };
            let memory = self.completions.buffer(token).clone().expect("a fetch has memory");
            let Some(result) = self.completions.take_result(token) else {
                let waker = Waker::Queue(WaitQueue::Messages(id, channel));
                drop(self.completions.replace_waker(token, Some(waker)));
                return Ok(None);
            };
            let inbox = &mut self.peer(id)?.inbox;
            if inbox.get_mut(&channel).is_some_and(|queue| queue.pop_front().is_some() && queue.is_empty()) {
                inbox.remove(&channel);
            }
            match (result, room) {
                // A sender in another language has taken the message back.
                (Err(error), _) if error.kind() == ErrorKind::Cancelled && channel != Channel::Frames => {
                    continue;
                }
                (Err(error), _) => {
                    // The message was lost with its connection. Later ones must not pass for its successors, nor
                    // an orderly close for the end of them.
                    if self.engine.check(id).is_err() {
                        let peer = self.peer(id)?;
                        peer.gaps.insert(channel, error.clone());
                        let later = peer.inbox.remove(&channel).unwrap_or_default();
                        self.abandon_messages(later);
                    }
                    return Err(error.into());
                }
                // An earlier receive began the fetch, and was cancelled.
                (Ok(_), Room::Given(given)) if !given.is(&memory) => {
                    given.write(memory.on_host().unwrap_or_default())?
                }
                (Ok(_), _) => {}
            }
            return Ok(Some((memory, length)));
        }
    }

    /// Gives a cancelled receive its buffer back. A message that was on its way there stays first in its channel.
    pub fn give_back(&mut self, py: Python<'_>, id: EndpointId, tag: u64, buffer: &Memory) -> Result<()> {
        if let Some(&mut Message::Fetching { token, length }) = self.message(id, Channel::Tag(tag), 0)
            && self.completions.buffer(token).as_ref().is_some_and(|memory| memory.is(buffer))
        {
            self.redirect(py, id, token, length)?;
        }
        Ok(())
    }
}
