//! The layout of a handshake's records. `docs/wire-format.md` describes them.

use std::time::Duration;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::codec::Fields;
use crate::connect::LocalSide;
use crate::{Error, ErrorKind, Result};

/// What each side says of itself.
#[derive(Clone, Copy, Default, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct HandshakeParams {
    pub worker: U64,
    pub context: U64,
    timeout_millis: U32,
    flags: u8,
}

impl HandshakeParams {
    pub const FAILOVER: u8 = 1;
    pub const CROSS_MEMORY: u8 = 2;
    /// The sender's program wants a silent peer to be reported.
    pub const WATCHED: u8 = 4;
    /// The sender's settings let messages use the handshake's own socket.
    pub const ALLOWS_TCP: u8 = 8;

    pub fn new(local @ LocalSide { context, mailbox, failover, watched }: &LocalSide) -> Self {
        let timeout_millis = u32::try_from(local.peer_timeout().as_millis()).unwrap_or(u32::MAX).into();
        Self { worker: mailbox.worker.into(), context: context.id().into(), timeout_millis, flags: 0 }
            .with(Self::FAILOVER, *failover)
            .with(Self::WATCHED, *watched)
            .with(Self::CROSS_MEMORY, context.config.transports.cma)
    }

    pub fn with(self, flag: u8, is_set: bool) -> Self {
        Self { flags: self.flags | if is_set { flag } else { 0 }, ..self }
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The sender's `PEER_TIMEOUT`.
    pub fn peer_timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_millis.get().into())
    }
}

/// What a dialler wants.
#[derive(Clone, Copy, Default, PartialEq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Purpose {
    /// The first link of a connection to a worker.
    #[default]
    Open = 1,
    /// A link for a connection that the worker knows.
    Join = 2,
    /// A connection through a listener.
    Request = 3,
    /// The file behind a region.
    Region = 4,
    /// A Unix socket in `/dev/shm`, for as long as this connection lasts.
    Socket = 5,
}

/// The dialler's first record.
#[derive(Clone, Copy, Default, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Hello {
    pub purpose: Purpose,
    pub lane: u8,
    /// Whether `number` is the id of a solo connection, and not the number of a pair.
    pub is_solo: bool,
    /// Whether `target` holds a client id.
    pub has_client_id: bool,
    pub generation: U32,
    /// The worker or the region that is wanted.
    pub target: U64,
    pub number: U64,
    pub params: HandshakeParams,
}

#[derive(Clone, Copy, PartialEq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Verdict {
    /// This link is the one. Frames follow.
    Chosen = 1,
    /// The dialler may choose this link.
    Ready = 2,
    /// The connection has another link.
    Taken = 3,
    /// The connection is over.
    Ended = 4,
    /// The listener's program has the request, and will accept it with `Ready`.
    Queued = 5,
    /// One side's half of a probe of an RDMA path.
    Probe = 6,
    /// The dialler counts from another epoch than ours, and is to dial again.
    Renumber = 7,
    /// From the acceptor: TLS starts now. From the dialler, within TLS: it is the one who sent the `Hello`.
    Encrypt = 8,
    // The rest are refusals, which carry no proof.
    Unknown = 0x80,
    Denied = 0x81,
    Rejected = 0x82,
    Exhausted = 0x83,
    Excluded = 0x84,
    Unencrypted = 0x85,
}

impl Verdict {
    pub(super) fn refusal(self) -> Option<Error> {
        use ErrorKind::*;
        let (kind, text) = match self {
            Self::Unknown => (Refused, "the worker is not there, or is no longer"),
            Self::Denied => (AccessDenied, "the token is wrong, or the two sides' SECRET settings differ"),
            Self::Rejected => (Rejected, "the listener rejected the connection"),
            Self::Exhausted => (Exhausted, "the peer is out of descriptors or memory; see its `ulimit -n`"),
            Self::Excluded => (Unreachable, "the peer's TLS or NET_DEVICES setting rules this path out"),
            Self::Unencrypted => return Some(super::encryption::disagreement()),
            _ => return None,
        };
        Some(Error::new(kind, text))
    }

    pub fn out_of_place(self) -> Error {
        Error::protocol(format_args!("its handshake has an answer of kind {} out of place", self as u8))
    }
}

/// Every record after the `Hello`.
#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Answer {
    pub verdict: Verdict,
    pub params: HandshakeParams,
}

impl From<Verdict> for Answer {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, params: HandshakeParams::default() }
    }
}

/// The kinds of section that may follow a record.
#[derive(Clone, Copy)]
pub(crate) enum Section {
    /// After a listener's acceptance: the worker's address.
    Address = 1,
    /// After a `Hello`: probes of RDMA paths follow, and then `Ready`.
    ProbesFollow = 2,
    /// After a `Probe`: one end of an RDMA link, or else in words why there is none.
    ProbeAddress = 3,
    ProbeError = 4,
    /// After the answer that ends the probes: the last one's link takes the socket's place.
    KeepProbed = 5,
    /// After a pair's `Hello`, unless both are 0: the dialler's epoch, and the acceptor's as the dialler knows it.
    Epochs = 6,
    /// After `Renumber`: the sender's epoch.
    Epoch = 7,
    /// After a side's first record that is private and no refusal: its process.
    Process = 8,
}

impl Section {
    pub fn encode(self, contents: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        crate::codec::push_section(&mut bytes, self as u8, contents);
        bytes
    }
}

/// A record as it came: its proof, its fields and its sections.
pub(crate) struct Record<T> {
    pub fields: T,
    pub(super) bytes: Vec<u8>,
}

impl<T: TryFromBytes> Record<T> {
    pub(super) fn decode(bytes: Vec<u8>) -> Result<Self> {
        let body = bytes.get(blake3::OUT_LEN..).filter(|body| body.len() >= size_of::<T>());
        let body = body.ok_or_else(|| Error::protocol("a record of its handshake is too short"))?;
        let (fields, _) = T::try_read_from_prefix(body)
            .map_err(|_| Error::protocol("a record of its handshake is of no known kind"))?;
        Ok(Self { fields, bytes })
    }

    /// The contents of the first section of this kind.
    pub fn section(&self, kind: Section) -> Option<Fields<'_>> {
        let mut rest = Fields(&self.bytes[blake3::OUT_LEN + size_of::<T>()..]);
        let (_, contents) = std::iter::from_fn(|| rest.section()).find(|(found, _)| *found == kind as u8)?;
        Some(contents)
    }
}
