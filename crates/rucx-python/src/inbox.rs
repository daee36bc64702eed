//! The messages that have come over one connection. Each stays here until the poll that returns it.
//!
//! A rendezvous message's bytes move only once somebody asks for them, and then straight to their place.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use pyo3::prelude::*;
use rucx_core::{EndpointId, Engine, ErrorKind, Payload, Token};

use crate::errors::{Result, failure};
use crate::memory::{self, Kind, Memory};
use crate::state::{State, WaitQueue, Waker};

/// A sequence of messages that is independent of all others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    Tag(u64),
    Frames,
}

#[derive(Default)]
pub struct Inbox {
    /// Each message with its number, which counts arrivals. No queue is empty.
    channels: HashMap<Channel, VecDeque<(u64, Message)>>,
    arrivals: u64,
    /// Each message's channel, by its number. It is kept only once somebody has asked for it.
    by_age: Option<BTreeMap<u64, Channel>>,
}

impl Inbox {
    pub fn len(&self) -> usize {
        self.channels.values().map(VecDeque::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.channels.is_empty()
    }

    pub fn get(&mut self, channel: Channel, index: usize) -> Option<&mut Message> {
        self.channels.get_mut(&channel)?.get_mut(index).map(|(_, message)| message)
    }

    /// The channel of each message, oldest first.
    pub fn by_age(&mut self) -> impl Iterator<Item = Channel> {
        let index = || {
            let queues = self.channels.iter();
            queues
                .flat_map(|(&channel, queue)| queue.iter().map(move |&(number, _)| (number, channel)))
                .collect()
        };
        self.by_age.get_or_insert_with(index).values().copied()
    }

    fn push(&mut self, channel: Channel, message: Message) {
        self.arrivals += 1;
        self.channels.entry(channel).or_default().push_back((self.arrivals, message));
        if let Some(by_age) = &mut self.by_age {
            by_age.insert(self.arrivals, channel);
        }
    }

    fn pop(&mut self, channel: Channel) -> Option<Message> {
        let queue = self.channels.get_mut(&channel)?;
        let (number, message) = queue.pop_front()?;
        if queue.is_empty() {
            self.channels.remove(&channel);
        }
        if let Some(by_age) = &mut self.by_age {
            by_age.remove(&number);
        }
        Some(message)
    }

    pub fn into_messages(self) -> impl Iterator<Item = Message> {
        self.channels.into_values().flatten().map(|(_, message)| message)
    }
}

pub enum Message {
    Waiting(Payload),
    Fetching { token: Token, length: usize },
}

impl Message {
    pub fn len(&self) -> usize {
        match self {
            Self::Waiting(payload) => payload.len(),
            Self::Fetching { length, .. } => *length,
        }
    }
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
        peer.inbox.push(channel, Message::Waiting(payload));
        if peer.inbox.by_age.is_some() {
            self.completions.wake_all(WaitQueue::Matches(from));
        }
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
        self.peers.get_mut(&id)?.inbox.get(channel, index)
    }

    /// The fast path of a receive: a tag's oldest message as `bytes`, if all of it is here and no receive is ahead.
    pub fn try_take_bytes<'py>(
        &mut self,
        py: Python<'py>,
        id: EndpointId,
        tag: u64,
    ) -> Result<Option<Bound<'py, PyAny>>> {
        let channel = Channel::Tag(tag);
        let is_first = self.completions.first_waiter(WaitQueue::Messages(id, channel)).is_none();
        let inbox = &mut self.peer(id)?.inbox;
        let (true, Some(Message::Waiting(Payload::Here(block)))) = (is_first, inbox.get(channel, 0)) else {
            return Ok(None);
        };
        let bytes = memory::copy_of(py, Kind::Bytes, block)?;
        if let Some(Message::Waiting(Payload::Here(block))) = inbox.pop(channel) {
            self.engine.unhold(block.footprint());
            self.engine.recycle(block);
        }
        Ok(Some(bytes))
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
        let length = message.len();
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
            self.peer(id)?.inbox.pop(channel);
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
                        let later = Vec::from_iter(std::iter::from_fn(|| peer.inbox.pop(channel)));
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
