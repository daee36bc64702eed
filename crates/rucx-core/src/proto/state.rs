//! Where an endpoint stands between its making and its end, and whose it is.

use crate::Error;

/// The state of the connection. As in TCP, each direction closes by itself.
pub(crate) enum State {
    /// The main lane has had no link yet. Operations queue.
    Connecting,
    Open,
    /// Our `Close` frame has gone.
    CloseSent,
    /// The peer's has come.
    PeerClosed,
    BothClosed,
    /// Every endpoint ends here, also after an orderly close.
    Failed(Failure),
}

pub(crate) struct Failure {
    pub error: Error,
    was_connected: bool,
    /// Absent until the endpoint's operations have been completed, which its next advance does.
    pub(super) teardown: Option<Teardown>,
}

/// What later flushes must know of an endpoint's end.
#[derive(Clone, Copy)]
pub(super) struct Teardown {
    /// An operation failed with it, or an access was left unconfirmed.
    pub lost_operations: bool,
    /// The next flush of the whole worker must report the failure.
    pub fails_worker_flush: bool,
}

impl State {
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        if let Self::Failed(failure) = self { Some(&failure.error) } else { None }
    }

    #[inline]
    pub fn is_failed(&self) -> bool {
        matches!(self, Self::Failed(_))
    }

    /// Whether the endpoint has, or has had, a link.
    #[inline]
    pub fn has_connected(&self) -> bool {
        !matches!(self, Self::Connecting | Self::Failed(Failure { was_connected: false, .. }))
    }

    pub(super) fn has_sent_close(&self) -> bool {
        matches!(self, Self::CloseSent | Self::BothClosed)
    }

    #[inline]
    pub(super) fn has_peer_closed(&self) -> bool {
        matches!(self, Self::PeerClosed | Self::BothClosed)
    }

    pub(super) fn handle_connected(&mut self) {
        if let Self::Connecting = self {
            *self = Self::Open;
        }
    }

    pub(super) fn handle_close_sent(&mut self) {
        *self = if self.has_peer_closed() { Self::BothClosed } else { Self::CloseSent };
    }

    pub(super) fn handle_peer_close(&mut self) {
        *self = if self.has_sent_close() { Self::BothClosed } else { Self::PeerClosed };
    }

    pub(super) fn fail(&mut self, error: Error) {
        *self = Self::Failed(Failure { error, was_connected: self.has_connected(), teardown: None });
    }
}

/// How an endpoint came about, and what the program wants of it.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub origin: Origin,
    pub owner: Owner,
    /// The program wants to hear of the peer's absence, even where nothing was lost by it.
    pub watched: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// From a worker's address, at this end or the other.
    Address,
    /// By dialling a listener.
    Client,
    /// By accepting a client, which is waiting for it.
    Server,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The peer opened it, and the program has not asked for it. If it is `claimable`, a later `connect` may.
    Peer {
        claimable: bool,
    },
    Program,
    /// The program has closed it.
    Closed,
}

impl Role {
    pub fn program(origin: Origin, watched: bool) -> Self {
        Self { origin, owner: Owner::Program, watched }
    }

    pub fn peer(claimable: bool) -> Self {
        Self { origin: Origin::Address, owner: Owner::Peer { claimable }, watched: false }
    }

    pub fn is_peers(self) -> bool {
        matches!(self.owner, Owner::Peer { .. })
    }

    /// Such a connection closes as a whole, and not one direction at a time.
    #[inline]
    pub fn through_listener(self) -> bool {
        self.origin != Origin::Address
    }
}
