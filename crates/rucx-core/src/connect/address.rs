//! A worker's address: who it is, the token that opens it, and every way to reach it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use zerocopy::{FromBytes, IntoBytes};

use super::rdma::PortEntry;
use crate::codec::{Fields, Wrapping, push_section};
use crate::{Error, ErrorKind, Result};

const WRAPPING: Wrapping =
    Wrapping { magic: *b"rucA", what: "worker address", error: ErrorKind::InvalidAddress };
const PREFIX: &str = "rucx-";

/// The kinds of section. A reader skips those that it does not know.
const NEIGHBOURS: u8 = 1;
const TCP: u8 = 2;
const RDMA: u8 = 3;

/// What peers need in order to connect to a worker. Whoever has it may connect, so treat it as a secret.
///
/// It travels as [bytes](Address::as_bytes), or as the text that `Display` writes and `FromStr` reads.
#[derive(Clone)]
pub struct Address(Arc<Contents>);

struct Contents {
    bytes: Box<[u8]>,
    identity: Identity,
    ways: Ways,
}

#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub worker: u64,
    pub context: u64,
    pub token: [u8; 16],
    /// Equal where processes share a kernel and a network namespace, or 0 if that is not known.
    pub host: u64,
}

/// How a context can be reached.
#[derive(Clone, Default)]
pub(super) struct Ways {
    /// It has a Unix socket, at which neighbours set up shared memory.
    pub neighbours: bool,
    pub port: u16,
    /// Where that TCP port is open, best first.
    pub ips: Vec<IpAddr>,
    pub rdma: Vec<PortEntry>,
}

impl Address {
    pub(super) fn new(identity: Identity, ways: Ways) -> Self {
        let Identity { worker, context, token, host } = identity;
        let mut contents = [worker, context, host].map(u64::to_le_bytes).concat();
        contents.extend(token);
        if ways.neighbours {
            push_section(&mut contents, NEIGHBOURS, &[]);
        }
        if !ways.ips.is_empty() {
            let mut section = ways.port.to_le_bytes().to_vec();
            for ip in &ways.ips {
                match ip {
                    IpAddr::V4(ip) => section.extend([4].into_iter().chain(ip.octets())),
                    IpAddr::V6(ip) => section.extend([6].into_iter().chain(ip.octets())),
                }
            }
            push_section(&mut contents, TCP, &section);
        }
        if !ways.rdma.is_empty() {
            push_section(&mut contents, RDMA, ways.rdma.as_bytes());
        }
        Self(Arc::new(Contents { bytes: WRAPPING.wrap(&contents).into(), identity, ways }))
    }

    /// Reads what [`Address::as_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (whole, fields) = WRAPPING.unwrap(bytes)?;
        let (identity, ways) = decode(fields).ok_or_else(|| WRAPPING.damaged())?;
        Ok(Self(Arc::new(Contents { bytes: whole.into(), identity, ways })))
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

    pub(super) fn ways(&self) -> &Ways {
        &self.0.ways
    }

    /// How errors refer to the worker.
    pub(crate) fn name(&self) -> String {
        match self.ways().ips.iter().find(|ip| !ip.is_loopback()) {
            Some(ip) => format!("worker {:016x} at {ip}", self.worker_id()),
            None => format!("worker {:016x}", self.worker_id()),
        }
    }
}

fn decode(mut fields: Fields<'_>) -> Option<(Identity, Ways)> {
    let (worker, context, host) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let identity = Identity { worker, context, host, token: fields.array()? };
    let mut ways = Ways::default();
    while !fields.0.is_empty() {
        match fields.section()? {
            (NEIGHBOURS, _) => ways.neighbours = true,
            (TCP, mut section) => {
                ways.port = section.u16()?;
                while let Some(version) = section.u8() {
                    ways.ips.push(match version {
                        4 => section.array::<4>()?.into(),
                        6 => section.array::<16>()?.into(),
                        _ => return None,
                    });
                }
            }
            (RDMA, section) => ways.rdma = <[PortEntry]>::ref_from_bytes(section.0).ok()?.to_vec(),
            _ => {}
        }
    }
    (worker != 0 && context != 0).then_some((identity, ways))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PREFIX)?;
        self.as_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = text.trim().strip_prefix(PREFIX);
        let digits = digits.ok_or_else(|| WRAPPING.refuse(&format!("does not start with `{PREFIX}`")))?;
        let value = |digit: u8| char::from(digit).to_digit(16);
        let byte = |pair: &[u8]| Some((value(pair[0])? << 4 | value(*pair.get(1)?)?) as u8);
        let bytes: Option<Vec<u8>> = digits.as_bytes().chunks(2).map(byte).collect();
        Self::from_bytes(&bytes.ok_or_else(|| WRAPPING.damaged())?)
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
