//! What a worker and the service thread share: its mail, and which of its connections have a link.
//!
//! A worker's nth endpoint to a peer and that peer's nth endpoint back are one connection. Both may dial
//! it at once, by several paths, so the worker with the lower id *settles* which link it gets.

use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashSet;
use rustix_futex_sync::Mutex;

use super::pairs::{Hold, Mismatch, Numbering, Pairs};
use super::{ConnectionRequest, ListenerId, Path};
use crate::Error;
use crate::transport::verbs::Rails;
use crate::transport::{Doorbell, NewLink};

/// Names a connection of this worker.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Pair {
        peer: u64,
        ordinal: u64,
    },
    /// A connection that only one side opens, under a random id. `mine` says whether this is that side.
    Solo {
        id: u64,
        mine: bool,
    },
}

pub(crate) enum ControlEvent {
    /// The first link of a connection, for which the worker may have no endpoint yet.
    Opened(Box<Linked>),
    Linked(Box<Linked>),
    /// A listener has the request of this connection, whose socket has these addresses.
    Heard {
        key: Key,
        local: Option<SocketAddr>,
        remote: Option<SocketAddr>,
    },
    /// The attempt to give a lane a link of this generation is over.
    Failed {
        key: Key,
        lane: u8,
        generation: u32,
        error: Error,
        tried: Vec<Path>,
    },
    /// The peer's end of this pair is gone, so the endpoint needs a connection of its own.
    Spent(Key),
    Request(ListenerId, Box<ConnectionRequest>),
    Alarm,
}

/// A link for one lane of a connection.
pub(crate) struct Linked {
    pub key: Key,
    pub lane: u8,
    /// Counts the lane's links from 1, so that an old one that comes late is not taken for the newest.
    pub generation: u32,
    pub link: NewLink,
    pub path: Path,
    /// The peer's address, if this side dialled and so is the one to dial again.
    pub dialled: Option<super::Address>,
    pub failover: bool,
    pub peer: u64,
    /// The peer's context, if the link is in shared memory, and otherwise 0.
    pub neighbour: u64,
    /// The paths that failed.
    pub tried: Vec<Path>,
    pub _hold: Option<Hold>,
}

pub(crate) struct Mailbox {
    pub worker: u64,
    pub token: [u8; 16],
    pub doorbell: Arc<Doorbell>,
    pub rails: Rails,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    mail: Vec<ControlEvent>,
    closed: bool,
    /// The connections that have, or are about to have, a link.
    live: HashSet<Key>,
    pairs: Pairs,
}

impl Mailbox {
    pub fn new(worker: u64, token: [u8; 16], doorbell: Doorbell) -> Self {
        Self { worker, token, doorbell: Arc::new(doorbell), rails: Rails::default(), state: Mutex::default() }
    }

    pub fn post(&self, mail: ControlEvent) {
        let mut state = self.state.lock();
        if !state.closed {
            state.mail.push(mail);
            drop(state);
            self.doorbell.announce_event();
        }
    }

    pub fn take_events(&self) -> Vec<ControlEvent> {
        std::mem::take(&mut self.state.lock().mail)
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.take_events();
    }

    /// Notes that a connection has its link. Returns false if that was settled before.
    pub fn settle(&self, key: Key) -> bool {
        let mut state = self.state.lock();
        let first = state.settle(key, true);
        if first {
            state.live.insert(key);
        }
        first
    }

    /// Notes that a connection will get no link. Returns false if it has one.
    pub fn give_up(&self, key: Key) -> bool {
        self.state.lock().settle(key, false)
    }

    pub fn is_settled(&self, key: Key) -> bool {
        let Key::Pair { peer, ordinal } = key else { return false };
        self.state.lock().pairs.is_settled(peer, ordinal)
    }

    pub fn is_live(&self, key: Key) -> bool {
        self.state.lock().live.contains(&key)
    }

    /// The connection that the caller's next endpoint to `peer` belongs to.
    pub fn next_pair(&self, peer: u64) -> (Key, Hold) {
        let (ordinal, hold) = self.state.lock().pairs.next(peer);
        (Key::Pair { peer, ordinal }, hold)
    }

    /// How to name the connection to its peer.
    pub(super) fn numbering(&self, key: Key) -> Numbering {
        match key {
            Key::Pair { peer, ordinal } => self.state.lock().pairs.numbering(peer, ordinal),
            Key::Solo { id, .. } => Numbering { number: id, ..Numbering::default() },
        }
    }

    /// The pair that `peer` names.
    pub(super) fn resolve(&self, peer: u64, numbering: Numbering) -> Result<(Key, Hold), Mismatch> {
        let (ordinal, hold) = self.state.lock().pairs.resolve(peer, numbering)?;
        Ok((Key::Pair { peer, ordinal }, hold))
    }

    pub(super) fn learn_epoch(&self, peer: u64, epoch: u64) {
        self.state.lock().pairs.learn(peer, epoch);
    }

    /// Notes a new endpoint of the connection.
    pub fn enter(&self, key: Key) {
        if let Key::Pair { peer, .. } = key {
            self.state.lock().pairs.enter(peer);
        }
    }

    /// Notes that the connection takes no more links.
    pub fn end(&self, key: Key) {
        let mut state = self.state.lock();
        state.settle(key, false);
        state.live.remove(&key);
    }

    /// Undoes [`Mailbox::enter`].
    pub fn leave(&self, key: Key) {
        if let Key::Pair { peer, ordinal } = key {
            self.state.lock().pairs.leave(peer, ordinal);
        }
    }
}

impl State {
    fn settle(&mut self, key: Key, has_link: bool) -> bool {
        match key {
            Key::Pair { peer, ordinal } => self.pairs.settle(peer, ordinal, has_link),
            Key::Solo { .. } => true,
        }
    }
}
