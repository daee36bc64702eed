//! The messages that have come over one connection. Each stays here until the poll that returns it.
//!
//! A large message is only an offer at first. Its bytes move once somebody asks, straight to their place.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use pyo3::Python;
use rucx_core::ErrorKind;
use rucx_core::{EndpointId, Engine, Payload, Token};

use crate::errors::{Result, failure};
use crate::lines::Topic;
use crate::memory::{Kind, Memory};
use crate::state::State;
use crate::transfers::Transfers;

/// A sequence of messages that is independent of all others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    Tag(u64),
    Frames,
}

struct Message {
    length: usize,
    /// Its bytes or the offer of them, until a fetch takes that.
    payload: Option<Payload>,
    fetch: Option<Token>,
}

impl Message {
    /// Takes the payload, and stops counting it against the worker's budget.
    fn take_payload(&mut self, engine: &mut Engine) -> Option<Payload> {
        if let Some(Payload::Here(block)) = &self.payload {
            engine.unhold(block.footprint());
        }
        self.payload.take()
    }

    /// A sender that still has the bytes is told that nobody has received them.
    fn abandon(mut self, engine: &mut Engine, transfers: &mut Transfers) {
        if let Some(payload) = self.take_payload(engine) {
            engine.abandon(payload);
        }
        if let Some(token) = self.fetch {
            transfers.orphan(token);
        }
    }
}

/// No queue is empty.
#[derive(Default)]
pub struct Inbox(HashMap<Channel, VecDeque<Message>>);

impl Inbox {
    pub fn push(&mut self, channel: Channel, payload: Payload, engine: &mut Engine) {
        if let Payload::Here(block) = &payload {
            engine.hold(block.footprint());
        }
        let message = Message { length: payload.len(), payload: Some(payload), fetch: None };
        self.0.entry(channel).or_default().push_back(message);
    }

    fn pop(&mut self, channel: Channel) {
        if let Entry::Occupied(mut queue) = self.0.entry(channel) {
            queue.get_mut().pop_front();
            if queue.get().is_empty() {
                queue.remove();
            }
        }
    }

    pub fn len(&self) -> usize {
        self.0.values().map(VecDeque::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(self, engine: &mut Engine, transfers: &mut Transfers) {
        self.0.into_values().flatten().for_each(|message| message.abandon(engine, transfers));
    }

    fn clear_channel(&mut self, channel: Channel, engine: &mut Engine, transfers: &mut Transfers) {
        self.0.remove(&channel).into_iter().flatten().for_each(|message| message.abandon(engine, transfers));
    }
}

/// Where a receive wants its message.
#[derive(Clone, Copy)]
pub enum Room<'a> {
    New(Kind),
    Given(&'a Memory),
}

/// Starts to fetch a channel's message number `index`, unless that has been done. Returns the fetch and the
/// message's length, if there is such a message.
pub fn fetch(
    py: Python<'_>,
    state: &mut State,
    (id, channel): (EndpointId, Channel),
    index: usize,
    room: Room<'_>,
) -> Result<Option<(Token, usize)>> {
    let State { engine, transfers, peers, .. } = state;
    let queue = peers.get(id)?.inbox.0.get_mut(&channel);
    let Some(message) = queue.and_then(|queue| queue.get_mut(index)) else { return Ok(None) };
    let length = message.length;
    let memory = match (room, message.fetch) {
        (Room::Given(memory), _) if memory.len() < length => {
            let text =
                format!("a message of {length} bytes does not fit a buffer of {}; it is kept", memory.len());
            return Err(failure(ErrorKind::InvalidInput, text));
        }
        (_, Some(token)) => return Ok(Some((token, length))),
        (Room::Given(memory), None) => memory.clone(),
        (Room::New(kind), None) => Memory::new(py, kind, length)?,
    };
    let token = transfers.start(Some((&memory, 0)), Some(Topic::Messages(id, channel)), |buffer, token| {
        let payload = message.take_payload(engine).expect("a message without a fetch has its payload");
        engine.fetch(payload, 0, buffer, token)
    });
    message.fetch = Some(token);
    Ok(Some((token, length)))
}

/// Takes a channel's oldest message, once all of it is here. Returns its memory and its length.
pub fn take(
    py: Python<'_>,
    state: &mut State,
    (id, channel): (EndpointId, Channel),
    room: Room<'_>,
) -> Result<Option<(Memory, usize)>> {
    loop {
        let Some((token, length)) = fetch(py, state, (id, channel), 0, room)? else {
            let peer = state.peers.get(id)?;
            return peer
                .gaps
                .get(&channel)
                .or(peer.end.as_ref())
                .map_or(Ok(None), |end| Err(end.clone().into()));
        };
        let memory = state.transfers.memory(token).expect("a fetch has memory").clone();
        let Some(result) = state.transfers.take(token) else { return Ok(None) };
        state.peers.get(id)?.inbox.pop(channel);
        match (result, room) {
            // A sender in another language has taken the message back.
            (Err(error), _) if error.kind() == ErrorKind::Cancelled && channel != Channel::Frames => continue,
            (Err(error), _) => {
                // The message was lost with its connection. Later ones must not pass for its successors, nor an
                // orderly close for the end of them.
                if state.engine.check(id).is_err() {
                    let peer = state.peers.get(id)?;
                    peer.inbox.clear_channel(channel, &mut state.engine, &mut state.transfers);
                    peer.gaps.insert(channel, error.clone());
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
pub fn give_back(
    py: Python<'_>,
    state: &mut State,
    (id, channel): (EndpointId, Channel),
    buffer: &Memory,
) -> Result<()> {
    let first = state.peers.0.get(&id).and_then(|peer| peer.inbox.0.get(&channel)?.front());
    match first {
        Some(&Message { length, fetch: Some(token), .. })
            if state.transfers.memory(token).is_some_and(|memory| memory.is(buffer)) =>
        {
            state.rehome(py, id, token, length)
        }
        _ => Ok(()),
    }
}
