//! A worker's address: who it is, the token that opens it, and a section for each transport.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::registry::Sections;
use crate::codec::{Fields, Wrapping};
use crate::sys::identity::ProcessName;
use crate::{Error, ErrorKind, Result};

const WRAPPING: Wrapping =
    Wrapping { magic: *b"rucA", what: "worker address", error: ErrorKind::InvalidAddress };
const PREFIX: &str = "rucx-";

/// What peers need in order to connect to a worker. Whoever has it may connect, so treat it as a secret.
///
/// It travels as [bytes](Address::as_bytes), or as the text that `Display` writes and `FromStr` reads.
#[derive(Clone)]
pub struct Address(Arc<Contents>);

struct Contents {
    bytes: Box<[u8]>,
    identity: Identity,
    sections: Sections,
}

#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub worker: u64,
    pub context: u64,
    pub token: [u8; 16],
    /// Equal where processes share a kernel and a network namespace, or 0 if that is not known.
    pub host: u64,
}

impl Address {
    pub(super) fn new(identity: Identity, sections: Sections) -> Self {
        let Identity { worker, context, token, host } = identity;
        let mut contents = [worker, context, host].map(u64::to_le_bytes).concat();
        contents.extend(token);
        sections.encode(&mut contents);
        Self(Arc::new(Contents { bytes: WRAPPING.wrap(&contents).into(), identity, sections }))
    }

    /// How many bytes an address with these sections could grow by, and still fit where MPICH keeps one.
    pub(super) fn room_beside(sections: &Sections) -> usize {
        const MPICH_ROOM: usize = 118;
        let identity = Identity { worker: 0, context: 0, token: [0; 16], host: 0 };
        MPICH_ROOM.saturating_sub(Self::new(identity, sections.clone()).as_bytes().len())
    }

    /// Reads what [`Address::as_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (whole, fields) = WRAPPING.unwrap(bytes)?;
        let (identity, sections) = decode(fields).ok_or_else(|| WRAPPING.damaged())?;
        Ok(Self(Arc::new(Contents { bytes: whole.into(), identity, sections })))
    }

    /// The address in a form that can be sent to a peer.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// The length of a packed address, from its first bytes.
    #[doc(hidden)]
    pub fn packed_length(byte_at: impl FnMut(usize) -> u8) -> Result<usize> {
        WRAPPING.length(byte_at)
    }

    /// A random number that tells the worker from all others. It is no secret.
    pub fn worker_id(&self) -> u64 {
        self.0.identity.worker
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.0.identity
    }

    pub(super) fn sections(&self) -> &Sections {
        &self.0.sections
    }

    pub(crate) fn process(&self) -> Option<ProcessName> {
        ProcessName::decode(Fields(self.sections().process.as_ref()?))
    }

    /// How errors refer to the worker.
    pub(crate) fn name(&self) -> String {
        self.process()
            .map_or_else(|| self.short_name(), |process| format!("{} ({process})", self.short_name()))
    }

    pub(crate) fn short_name(&self) -> String {
        match self.sections().tcp.external_ip() {
            Some(ip) => format!("worker {:016x} at {ip}", self.worker_id()),
            None => format!("worker {:016x}", self.worker_id()),
        }
    }
}

fn decode(mut fields: Fields<'_>) -> Option<(Identity, Sections)> {
    let (worker, context, host) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let identity = Identity { worker, context, host, token: fields.array()? };
    (worker != 0 && context != 0).then_some((identity, Sections::decode(fields)?))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", hex::encode(self.as_bytes()))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = text.trim().strip_prefix(PREFIX);
        let digits = digits.ok_or_else(|| WRAPPING.refuse(&format!("does not start with `{PREFIX}`")))?;
        Self::from_bytes(&hex::decode(digits).map_err(|_| WRAPPING.damaged())?)
    }
}

/// This leaves the token out.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({})", self.name())
    }
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl Eq for Address {}

impl std::hash::Hash for Address {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.as_bytes().hash(hasher);
    }
}
