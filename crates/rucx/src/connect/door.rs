//! What a worker and the service thread share: its mail, and which of its connections have a link.
//!
//! A worker's nth endpoint to a peer and that peer's nth endpoint back are one connection. Both may dial
//! it at once, by several paths, so the worker with the lower id *settles* which link it gets.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::ordinals::Ordinals;
use super::{ConnectionRequest, ListenerId, Path};
use crate::Error;
use crate::transport::verbs::Rails;
use crate::transport::{Doorbell, NewLink};

/// How many peers are remembered after their last endpoint has gone.
const MOST_RETIRED: usize = 1024;

/// Names a connection, in a way that both its ends can work out.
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

pub(crate) enum Mail {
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
}

pub(crate) struct Door {
    pub worker: u64,
    pub token: [u8; 16],
    pub doorbell: Arc<Doorbell>,
    pub rails: Rails,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    mail: Vec<Mail>,
    closed: bool,
    /// The connections that have, or are about to have, a link.
    live: HashSet<Key>,
    peers: HashMap<u64, Pairs>,
    retired: VecDeque<u64>,
}

#[derive(Default)]
struct Pairs {
    /// Those that have been given a link, or given up.
    settled: Ordinals,
    /// Those that the caller has had, or that ended before it asked.
    used: Ordinals,
    endpoints: usize,
    is_retired: bool,
}

impl Door {
    pub fn new(worker: u64, token: [u8; 16], doorbell: Doorbell) -> Self {
        Self { worker, token, doorbell: Arc::new(doorbell), rails: Rails::default(), state: Mutex::default() }
    }

    pub fn post(&self, mail: Mail) {
        let mut state = self.state.lock();
        if !state.closed {
            state.mail.push(mail);
            drop(state);
            self.doorbell.announce_mail();
        }
    }

    pub fn take_mail(&self) -> Vec<Mail> {
        std::mem::take(&mut self.state.lock().mail)
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.take_mail();
    }

    /// Notes that a connection has its link. Returns false if that was settled before.
    pub fn settle(&self, key: Key) -> bool {
        let mut state = self.state.lock();
        let first = state.settle(key);
        if first {
            state.live.insert(key);
        }
        first
    }

    /// Notes that a connection will get no link. Returns false if it has one.
    pub fn give_up(&self, key: Key) -> bool {
        self.state.lock().settle(key)
    }

    pub fn is_settled(&self, key: Key) -> bool {
        let Key::Pair { peer, ordinal } = key else { return false };
        self.state.lock().peers.get(&peer).is_some_and(|pairs| pairs.settled.contains(ordinal))
    }

    pub fn is_live(&self, key: Key) -> bool {
        self.state.lock().live.contains(&key)
    }

    /// The connection that the caller's next endpoint to `peer` belongs to.
    pub fn next_pair(&self, peer: u64) -> Key {
        let mut state = self.state.lock();
        let used = &mut state.peers.entry(peer).or_default().used;
        let ordinal = used.first_absent();
        used.insert(ordinal);
        Key::Pair { peer, ordinal }
    }

    /// Notes a new endpoint of the connection.
    pub fn enter(&self, key: Key) {
        if let Key::Pair { peer, .. } = key {
            self.state.lock().peers.entry(peer).or_default().endpoints += 1;
        }
    }

    /// Notes that the connection takes no more links.
    pub fn end(&self, key: Key) {
        let mut state = self.state.lock();
        state.settle(key);
        state.live.remove(&key);
    }

    /// Undoes [`Door::enter`].
    pub fn leave(&self, key: Key) {
        let Key::Pair { peer, ordinal } = key else { return };
        let State { peers, retired, .. } = &mut *self.state.lock();
        let Some(pairs) = peers.get_mut(&peer) else { return };
        pairs.used.insert(ordinal);
        pairs.endpoints -= 1;
        if pairs.endpoints == 0 && !std::mem::replace(&mut pairs.is_retired, true) {
            retired.push_back(peer);
        }
        if retired.len() > MOST_RETIRED
            && let Some(oldest) = retired.pop_front()
            && let Some(pairs) = peers.remove(&oldest).filter(|pairs| pairs.endpoints > 0)
        {
            peers.insert(oldest, Pairs { is_retired: false, ..pairs });
        }
    }
}

impl State {
    fn settle(&mut self, key: Key) -> bool {
        match key {
            Key::Pair { peer, ordinal } => self.peers.entry(peer).or_default().settled.insert(ordinal),
            Key::Solo { .. } => true,
        }
    }
}
