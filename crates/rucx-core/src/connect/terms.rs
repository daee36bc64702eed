//! What each side says of itself in a handshake, and the link that follows from both sides' words.

use std::sync::Arc;
use std::time::Duration;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::channel::{Channel, Medium};
use super::mailbox::{Key, Linked, Mailbox};
use super::rdma::Wired;
use super::{ContextShared, Path, PathState, watch};
use crate::Result;
use crate::sys::process::Process;
use crate::transport::shm::{self, Segment, ShmPeer, Side};
use crate::transport::{NewLink, tcp};

const FAILOVER: u8 = 1;
const CROSS_MEMORY: u8 = 2;
/// From a listener: its settings let messages use the client's own socket.
const CARRIES_MESSAGES: u8 = 8;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct HandshakeParams {
    pub worker: U64,
    pub context: U64,
    /// The sender's `PEER_TIMEOUT`.
    timeout_millis: U32,
    flags: u8,
}

impl HandshakeParams {
    pub fn new(site: &ContextShared, mailbox: &Mailbox, failover: bool) -> Self {
        let timeout = u32::try_from(site.config.peer_timeout.as_millis()).unwrap_or(u32::MAX);
        let terms = Self {
            worker: mailbox.worker.into(),
            context: site.id().into(),
            timeout_millis: timeout.into(),
            flags: 0,
        };
        terms.with(FAILOVER, failover).with(CROSS_MEMORY, site.config.transports.cma)
    }

    fn with(self, flag: u8, set: bool) -> Self {
        Self { flags: self.flags | if set { flag } else { 0 }, ..self }
    }

    pub fn carrying_messages(self, set: bool) -> Self {
        self.with(CARRIES_MESSAGES, set)
    }

    pub fn carries_messages(&self) -> bool {
        self.flags & CARRIES_MESSAGES != 0
    }

    /// Whether both the sender and this side allow cross-memory access.
    pub fn shares_cross_memory(&self, site: &ContextShared) -> bool {
        site.config.transports.cma && self.flags & CROSS_MEMORY != 0
    }

    pub fn wants_failover(&self) -> bool {
        self.flags & FAILOVER != 0
    }
}

/// A link that is ready for use, and that no lane has yet.
pub(super) struct Candidate {
    link: NewLink,
    pub path: Path,
    theirs: HandshakeParams,
    failover: bool,
}

impl Candidate {
    /// A link in shared memory. The channel must hold the peer's status page and doorbell.
    pub fn shared(
        site: &ContextShared,
        mut channel: Channel,
        segment: &Segment,
        side: Side,
        theirs: HandshakeParams,
    ) -> Result<Self> {
        let (bell, status_page) = (channel.take_file()?, channel.take_file()?);
        let process = theirs.shares_cross_memory(site).then(|| Process::behind(&channel.socket)).flatten();
        let peer = Arc::new(ShmPeer::new(segment, side, channel.socket));
        site.regions.admit(Arc::<shm::CmaInitiator>::clone(&peer.initiator));
        let link = shm::NewLink { peer, worker: theirs.worker.get(), bell, process, status_page };
        Ok(Self { link: NewLink::Shm(link), path: Path::in_memory("shm"), theirs, failover: false })
    }

    fn tcp(site: &Arc<ContextShared>, channel: Channel, theirs: HandshakeParams, failover: bool) -> Self {
        let (local, remote) = (channel.local(), channel.remote());
        let path =
            Path::tcp(local.map(|local| site.device_of(local.ip())).unwrap_or_default(), local, remote);
        if local
            .zip(remote)
            .is_some_and(|(local, remote)| local.ip() == remote.ip() || remote.ip().is_loopback())
        {
            // Nothing within a host is congested, and some algorithms hold segments back to pace them.
            let _ = socket2::SockRef::from(&channel.socket).set_tcp_congestion(b"reno");
        }
        let (share, timeout) = (if failover { 4 } else { 1 }, site.timeout(failover));
        watch::keep_alive(
            &channel.socket,
            timeout,
            Duration::from_millis(theirs.timeout_millis.get().into()) / share,
        );
        let socket = Arc::new(tcp::Socket::new(channel.socket, timeout));
        watch::guard(site, &socket);
        Self { link: NewLink::Tcp(socket), path, theirs, failover }
    }

    /// The RDMA link that a handshake has yielded, or else a TCP link over its socket.
    pub fn remote(
        site: &Arc<ContextShared>,
        channel: Channel,
        wired: Option<Wired>,
        theirs: HandshakeParams,
        failover: bool,
    ) -> Self {
        let Some(Wired { link, path }) = wired else { return Self::tcp(site, channel, theirs, failover) };
        // A device tells nobody when a process dies, but the kernel closes its sockets.
        if channel.medium == Medium::Tcp
            && let Err(error) = link.pipe.watch_socket(channel.socket)
        {
            tracing::debug!("only its silence will tell of a peer's end: {error}");
        }
        Self { link: NewLink::Verbs(link), path, theirs, failover }
    }

    pub fn into_lane(self, key: Key, lane: u8, generation: u32) -> Linked {
        let Self { link, path, theirs, failover } = self;
        let neighbour = if matches!(link, NewLink::Shm(_)) { theirs.context.get() } else { 0 };
        let path = Path { state: if lane == 0 { PathState::Main } else { PathState::Rail }, ..path };
        let peer = theirs.worker.get();
        Linked {
            key,
            lane,
            generation,
            link,
            path,
            dialled: None,
            failover,
            peer,
            neighbour,
            tried: Vec::new(),
            _hold: None,
        }
    }
}
