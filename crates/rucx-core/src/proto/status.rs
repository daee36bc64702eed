//! What a worker has waiting, summed up for `rucx status`. It holds no payload, token or key.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::outbox::{Item, Source};
use super::state::State;
use super::wire::{Control, Envelope};
use super::{Endpoint, Protocol};
use crate::buffer::EndpointId;

/// How many of a queue's entries are listed.
const LISTED: usize = 8;

/// A queue of operations or messages.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Queue {
    /// How many entries it has.
    pub count: u64,
    /// Their bytes.
    pub bytes: u64,
    /// The first few, oldest first.
    pub oldest: Vec<Entry>,
}

/// An operation or a message that waits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Its tag, if it is a tagged one.
    pub tag: Option<u64>,
    /// The bits of the tag that count, for a receive.
    pub mask: Option<u64>,
    /// Its length, or a receive's room.
    pub size: u64,
    /// For about how many seconds it has waited.
    pub age: f64,
    /// The [id](EndpointQueues::id) of its endpoint, if it has one.
    pub endpoint: Option<u64>,
    /// What it waits for.
    pub waits_for: Awaited,
}

/// What an [`Entry`] waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Awaited {
    /// A message that matches it.
    Message,
    /// A receive that matches it.
    Receive,
    /// Room at its receiver.
    Credit,
    /// Its endpoint's first link.
    Connection,
    /// Room in a link, or the operations before it.
    Link,
}

/// The protocols' part of an endpoint's status.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndpointQueues {
    /// A number that no other endpoint of its worker has.
    pub id: u64,
    /// How errors name the peer.
    pub name: String,
    /// `connecting`, `open`, `closing` or `failed`.
    pub state: String,
    /// Why it has failed.
    pub error: Option<String>,
    /// The bytes that have gone.
    pub bytes_sent: u64,
    /// The bytes that have come.
    pub bytes_received: u64,
    /// The messages that have gone or come.
    pub messages: u64,
    /// Sends and puts that have not ended.
    pub sends: Queue,
    /// How many of the worker's unmatched messages are from this peer.
    pub unmatched: u64,
    /// Whether something waits for room at the peer.
    pub waits_for_credit: bool,
    /// How many receives, gets and atomics are waiting for the peer's bytes, and how many flushes for its answer.
    pub transfers: u64,
    /// For how many seconds the peer has not answered an earlier inquiry's ping.
    pub silent_for: Option<f64>,
}

/// When a source was made, and what for.
#[derive(Clone, Copy, Default)]
pub(super) struct Label {
    pub tag: Option<u64>,
    pub since: Option<u64>,
    /// Its receiver buffers it as soon as that has room, so it does not depend on a receive.
    pub needs_only_room: bool,
}

impl Label {
    #[inline]
    pub fn new(envelope: Envelope, now: u64) -> Self {
        Self {
            tag: if let Envelope::Tag(tag) = envelope { Some(tag) } else { None },
            since: Some(now),
            needs_only_room: false,
        }
    }
}

/// One peer's share of the unmatched messages.
#[derive(Clone, Copy, Default)]
pub(crate) struct Unmatched {
    count: u64,
    bytes_with_sender: u64,
}

impl Queue {
    fn add(&mut self, entry: Entry) {
        (self.count, self.bytes) = (self.count + 1, self.bytes.saturating_add(entry.size));
        let place = self.oldest.partition_point(|older| older.age >= entry.age);
        if place < LISTED {
            self.oldest.truncate(LISTED - 1);
            self.oldest.insert(place, entry);
        }
    }
}

impl FromIterator<Entry> for Queue {
    fn from_iter<T: IntoIterator<Item = Entry>>(entries: T) -> Self {
        let mut queue = Self::default();
        entries.into_iter().for_each(|entry| queue.add(entry));
        queue
    }
}

fn number(id: EndpointId) -> u64 {
    slotmap::Key::data(&id).as_ffi() & u64::from(u32::MAX)
}

fn seconds(now: u64, since: u64) -> f64 {
    now.saturating_sub(since) as f64 / 1000.0
}

impl Protocol {
    pub fn posted_receives(&mut self) -> Queue {
        let now = self.worker.common.now;
        let entries = self.worker.tags.posted.iter().map(|receive| Entry {
            tag: Some(receive.selector.tag),
            mask: Some(receive.selector.mask),
            size: receive.buffer.len() as u64,
            age: seconds(now, receive.posted_at()),
            endpoint: receive.selector.from.map(number),
            waits_for: Awaited::Message,
        });
        entries.collect()
    }

    pub fn unmatched_messages(&self) -> (Queue, HashMap<EndpointId, Unmatched>) {
        let (worker, mut by_sender) = (&self.worker, HashMap::<_, Unmatched>::default());
        let messages =
            worker.tags.unexpected.iter().filter(|message| !worker.rndv.is_withdrawn(&message.payload));
        let entries = messages.map(|message| {
            let own = by_sender.entry(message.from).or_default();
            own.count += 1;
            if worker.rndv.is_with_sender(&message.payload) {
                own.bytes_with_sender += message.len() as u64;
            }
            Entry {
                tag: Some(message.tag),
                mask: None,
                size: message.len() as u64,
                age: seconds(worker.common.now, message.arrived_at),
                endpoint: Some(number(message.from)),
                waits_for: Awaited::Receive,
            }
        });
        (entries.collect(), by_sender)
    }

    /// Asks each peer for a sign of life, whose absence the next status shows.
    pub fn ping_peers(&mut self) {
        for (id, endpoint) in &mut self.endpoints {
            if matches!(endpoint.state, State::Open) && endpoint.pinged_at.is_none() {
                endpoint.pinged_at = Some(self.worker.common.now);
                endpoint.outbox.controls.push_back(Control::Ping);
                self.worker.common.schedule(id);
            }
        }
    }
}

impl Endpoint {
    pub fn queues(&self, unmatched: Unmatched, now: u64) -> EndpointQueues {
        let (total, waits_for_credit) =
            (self.counters.total(), self.flow.is_stalled() && !self.outbox.is_caught_up());
        let entry = |source: &Source| Entry {
            tag: source.label.tag,
            mask: None,
            size: source.data.len() as u64,
            age: seconds(now, source.label.since.unwrap_or(now)),
            endpoint: Some(number(self.id)),
            waits_for: match source.rts {
                _ if !self.state.has_connected() => Awaited::Connection,
                Some(_) if !source.cleared && source.label.needs_only_room => Awaited::Credit,
                Some(_) if !source.cleared => Awaited::Receive,
                None if waits_for_credit => Awaited::Credit,
                _ => Awaited::Link,
            },
        };
        let queued_flushes = self.outbox.queue.iter().filter(|item| matches!(item, Item::Flush(_))).count();
        let state = match self.state {
            State::Connecting => "connecting",
            State::Failed(_) => "failed",
            _ if self.is_closing() => "closing",
            _ => "open",
        };
        // The counters include a message from its RTS on, when its bytes have yet to move.
        let sources = self.outbox.sources.iter().map(|(_, own)| own);
        let announced =
            sources.filter(|own| own.rts.is_some() && !own.cleared).map(|own| own.data.len() as u64);
        EndpointQueues {
            id: number(self.id),
            name: self.name.clone(),
            state: state.to_owned(),
            error: self.state.error().map(ToString::to_string),
            bytes_sent: total.bytes_sent.saturating_sub(announced.sum()),
            bytes_received: total.bytes_received.saturating_sub(unmatched.bytes_with_sender),
            messages: total.messages_sent + total.messages_received,
            sends: self
                .outbox
                .sources
                .iter()
                .map(|(_, own)| own)
                .filter(|own| own.token.is_some())
                .map(entry)
                .collect(),
            unmatched: unmatched.count,
            waits_for_credit,
            transfers: (self.inbox.sinks.len()
                + self.inbox.fetching
                + self.initiator.flushes.len()
                + queued_flushes) as u64,
            silent_for: self.pinged_at.filter(|_| !self.state.is_failed()).map(|since| seconds(now, since)),
        }
    }

    /// The bytes that this side has moved by its own doing, unless it has done nothing with the peer.
    pub fn bytes_carried(&self) -> Option<u64> {
        let total = self.counters.total();
        // Loads and stores to a peer's mapped memory are not counted.
        let was_used = total.messages_sent + total.messages_received > 0 || self.initiator.was_direct;
        was_used.then(|| total.bytes_sent + self.counters.direct.bytes_received)
    }
}
