//! What an endpoint can say about the paths to its peer.

use std::fmt;
use std::net::SocketAddr;

use rucx_verbs::PortAddress;

use super::tcp::Speed;

/// One way to a peer, in use or not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// `self`, `shm`, `tcp`, `rc` or `ud`.
    pub transport: &'static str,
    /// This side's device, such as `eth0`, `mlx5_0:1` or `memory`. It is empty where none is known.
    pub device: String,
    /// This side's socket address.
    pub local: Option<SocketAddr>,
    /// The peer's socket address.
    pub remote: Option<SocketAddr>,
    /// What the path is used for.
    pub state: PathState,
    /// The bytes of messages that went out over it.
    pub bytes_sent: u64,
    /// The bytes of messages that came in over it.
    pub bytes_received: u64,
    /// What it carries is encrypted and authenticated.
    pub is_encrypted: bool,
    /// This side has found that only small packets get through, and keeps to those.
    pub drops_large_packets: bool,
    /// The peer's RDMA port.
    pub(crate) port: Option<PortAddress>,
    /// What its two interfaces report, for TCP.
    pub(crate) speed: Speed,
    /// This side picked it, and not the peer.
    pub(crate) is_own_choice: bool,
}

/// What a [`Path`] is used for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathState {
    /// It carries everything that has an order.
    Main,
    /// It carries parts of large messages.
    Rail,
    /// Nothing, for this reason.
    PassedOver(String),
}

impl Path {
    /// Why the path has its [state](Self::state), in words.
    pub fn reason(&self) -> String {
        let why = match (&self.state, self.transport) {
            (PathState::PassedOver(why), _) => return why.clone(),
            (_, "self") => "the peer is this worker",
            (_, "shm") => "the peer is on this host",
            _ if !self.is_own_choice => "the peer chose it",
            _ if self.drops_large_packets => "no other works, though it drops large packets",
            (PathState::Rail, _) => "it works, and adds an interface on each side",
            (PathState::Main, _) => "it is the best that works",
        };
        if self.speed == Speed::UNKNOWN { why.to_owned() } else { format!("{why} ({})", self.speed) }
    }

    pub(crate) fn new(transport: &'static str, device: &str) -> Self {
        let (device, state) = (device.to_owned(), PathState::Main);
        Self {
            transport,
            device,
            local: None,
            remote: None,
            state,
            bytes_sent: 0,
            bytes_received: 0,
            is_encrypted: false,
            drops_large_packets: false,
            port: None,
            speed: Speed::UNKNOWN,
            is_own_choice: false,
        }
    }

    pub(crate) fn in_memory(transport: &'static str) -> Self {
        Self::new(transport, "memory")
    }

    /// Whether the peer is on this host. A connection to one of the host's own addresses comes from that address.
    pub(crate) fn stays_on_host(&self) -> bool {
        match self.local.zip(self.remote) {
            Some((local, remote)) => local.ip() == remote.ip() || remote.ip().to_canonical().is_loopback(),
            None => self.port.is_none(),
        }
    }

    /// How many of an RDMA path's two ports the other path uses too.
    pub(super) fn ports_shared_with(&self, other: &Self) -> usize {
        usize::from(self.device == other.device) + usize::from(self.port == other.port)
    }

    pub(crate) fn passed_over(self, why: impl fmt::Display) -> Self {
        Self { state: PathState::PassedOver(why.to_string()), ..self }
    }

    /// Whether both lead to the same place by the same transport.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let place = |path: &Self| (path.transport, path.remote.map(|remote| remote.ip()));
        place(self) == place(other) && (self.port.is_none() || self.ports_shared_with(other) == 2)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.transport)?;
        if !self.device.is_empty() {
            write!(f, "/{}", self.device)?;
        }
        if let Some(remote) = self.remote {
            write!(f, " to {remote}")?;
        }
        if let Some(port) = self.port {
            write!(f, " to {port}")?;
        }
        if self.is_encrypted {
            f.write_str(", encrypted")?;
        }
        match &self.state {
            PathState::Main => Ok(()),
            PathState::Rail => f.write_str(" (rail)"),
            PathState::PassedOver(why) => write!(f, " (not used: {why})"),
        }
    }
}
