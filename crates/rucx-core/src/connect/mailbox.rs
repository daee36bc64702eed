//! What a worker and the service thread share: its control events, and which of its connections have a link.
//!
//! A worker's nth endpoint to a peer and that peer's nth endpoint back are one connection. Both may dial it at once,
//! by several paths, and the first link to [claim](Mailbox::claim) it is the one that it gets.

use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashSet;
use rustix_futex_sync::Mutex;

use super::pairs::{Numbering, PairGuard, Pairs};
use super::{Address, ConnectionRequest, Inquiry, ListenerId, Path};
use crate::sys::identity::ProcessName;
use crate::sys::{random, random_id};
use crate::transport::verbs::WorkerIfaces;
use crate::transport::{Doorbell, NewLink};
use crate::{Error, Result};

/// Names a connection of this worker.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    /// A connection that both workers may open.
    Pair { peer: u64, ordinal: u64 },
    /// A connection that only one side opens, under a random id. `mine` says whether this is that side.
    Solo { id: u64, mine: bool },
}

/// Names one link of a connection.
#[derive(Clone, Copy)]
pub(crate) struct LinkKey {
    pub key: Key,
    pub lane: u8,
    /// Counts the lane's links from 1, so that an old one that comes late is not taken for the newest.
    pub generation: u32,
}

impl Key {
    pub fn first_link(self) -> LinkKey {
        LinkKey { key: self, lane: 0, generation: 1 }
    }
}

pub(crate) enum ControlEvent {
    /// If the link `opens` its connection, the worker may have no endpoint for it yet.
    Linked { linked: Box<Linked>, opens: bool },
    /// A listener has the request of this connection, whose socket has these addresses.
    Queued { key: Key, local: Option<SocketAddr>, remote: Option<SocketAddr> },
    /// The attempt to make this link is over.
    Failed { id: LinkKey, error: Error, tried: Vec<Path> },
    /// The peer's end of this pair is gone, so the endpoint needs a connection of its own.
    PairEnded(Key),
    /// A client waits at one of the worker's listeners.
    Request(ListenerId, Box<ConnectionRequest>),
    /// `rucx status` asks.
    Inquiry(Inquiry),
    /// A deadline has passed.
    Alarm,
}

/// A link whose handshake is over.
pub(crate) struct Linked {
    pub id: LinkKey,
    pub link: NewLink,
    pub path: Path,
    /// The peer's address, if this side dialled and so is the one to dial again.
    pub dialled: Option<Address>,
    pub failover: bool,
    /// It ends after `PEER_TIMEOUT` of silence, whether or not that is set.
    pub watched: bool,
    /// The peer's worker, and its context.
    pub peer: u64,
    pub context: u64,
    /// The same context, if the link is in shared memory, and otherwise 0.
    pub shm_context: u64,
    pub process: Option<ProcessName>,
    /// The paths that failed.
    pub tried: Vec<Path>,
    pub _guard: Option<PairGuard>,
}

pub(crate) struct Mailbox {
    pub worker: u64,
    pub(super) token: [u8; 16],
    pub(super) doorbell: Arc<Doorbell>,
    pub(super) ifaces: WorkerIfaces,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    events: Vec<ControlEvent>,
    is_closed: bool,
    /// The connections that have, or are about to have, a link.
    live: HashSet<Key>,
    pairs: Pairs,
}

impl Mailbox {
    pub(super) fn new(doorbell: Doorbell) -> Result<Self> {
        let (worker, token, doorbell) = (random_id()?, random()?, Arc::new(doorbell));
        Ok(Self { worker, token, doorbell, ifaces: WorkerIfaces::default(), state: Mutex::default() })
    }

    /// Must be called on the service thread.
    pub(super) fn post(self: &Arc<Self>, event: ControlEvent) {
        let mut state = self.state.lock();
        if state.is_closed {
            return;
        }
        // A worker that nobody makes progress on must not pile them up.
        if let ControlEvent::Inquiry(_) = event {
            state.events.retain(|old| !matches!(old, ControlEvent::Inquiry(old) if old.answer.is_closed()));
        }
        let is_first = state.events.is_empty();
        state.events.push(event);
        drop(state);
        if self.doorbell.announce_event() && is_first {
            // Whoever wakes may take this core. So the tasks that are ready go first, and one wake-up serves them all.
            let this = self.clone();
            tokio::spawn(async move {
                if !this.state.lock().events.is_empty() {
                    this.doorbell.wake();
                }
            });
        }
    }

    pub fn take_events(&self) -> Vec<ControlEvent> {
        std::mem::take(&mut self.state.lock().events)
    }

    /// Drops the events, and with them their links, which tells the peers that the worker is gone.
    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.take_events();
    }

    pub(super) fn with_pairs<R>(&self, body: impl FnOnce(&mut Pairs) -> R) -> R {
        body(&mut self.state.lock().pairs)
    }

    /// Notes that a connection has its link. Returns false if it has another, or has been abandoned.
    pub(super) fn claim(&self, key: Key) -> bool {
        let mut state = self.state.lock();
        let is_first = state.decide(key, true);
        if is_first {
            state.live.insert(key);
        }
        is_first
    }

    /// Notes that a connection will get no link. Returns false if it has one.
    pub(super) fn abandon(&self, key: Key) -> bool {
        self.state.lock().decide(key, false)
    }

    /// Notes that the connection takes no more links.
    pub fn end(&self, key: Key) {
        let mut state = self.state.lock();
        state.decide(key, false);
        state.live.remove(&key);
    }

    pub(super) fn is_decided(&self, key: Key) -> bool {
        matches!(key, Key::Pair { peer, ordinal } if self.state.lock().pairs.is_decided(peer, ordinal))
    }

    pub(super) fn is_live(&self, key: Key) -> bool {
        self.state.lock().live.contains(&key)
    }

    /// The connection that the caller's next endpoint to `peer` belongs to.
    pub fn next_pair(&self, peer: u64) -> (Key, PairGuard) {
        let (ordinal, guard) = self.state.lock().pairs.next(peer);
        (Key::Pair { peer, ordinal }, guard)
    }

    /// How to name the connection to its peer.
    pub(super) fn numbering(&self, key: Key) -> Numbering {
        match key {
            Key::Pair { peer, ordinal } => self.state.lock().pairs.numbering(peer, ordinal),
            Key::Solo { id, .. } => Numbering { number: id, ..Numbering::default() },
        }
    }

    pub fn add_endpoint(&self, key: Key) {
        if let Key::Pair { peer, .. } = key {
            self.state.lock().pairs.add_endpoint(peer);
        }
    }

    pub fn remove_endpoint(&self, key: Key) {
        if let Key::Pair { peer, ordinal } = key {
            self.state.lock().pairs.remove_endpoint(peer, ordinal);
        }
    }
}

impl State {
    fn decide(&mut self, key: Key, has_link: bool) -> bool {
        match key {
            Key::Pair { peer, ordinal } => self.pairs.decide(peer, ordinal, has_link),
            // It has one dialler, which chooses.
            Key::Solo { .. } => true,
        }
    }
}
