//! The records that open a connection, and the proof that each carries. `docs/wire-format.md` describes them.
//!
//! Both sides send a [`Greeting`] with a nonce. The dialler then sends a [`Hello`], and [`Answer`]s follow.
//! Each proves knowledge of the worker's token or the listener's secret, which is itself never sent.
//!
//! Nobody can overhear a Unix socket, so there the dialler needs no challenge: each greeting goes out with its
//! sender's first record, and a connection takes one round trip less.

use std::os::fd::BorrowedFd;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::channel::{Channel, Medium};
use super::pairs::Numbering;
use super::terms::HandshakeParams;
use crate::codec::{WIRE_VERSION, other_version};
use crate::sys::random;
use crate::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"rucx";

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Greeting {
    magic: [u8; 4],
    version: u8,
    nonce: [u8; 27],
}

impl Greeting {
    async fn read(channel: &mut Channel) -> Result<Self> {
        let (mut greeting, mut filled) = (Self::default(), 0);
        while filled < size_of::<Self>() {
            filled += channel.read(&mut greeting.as_mut_bytes()[filled..]).await?;
            if !MAGIC.starts_with(&greeting.magic[..filled.min(MAGIC.len())]) {
                let text = "what answers there is not rucx; both ends must run it";
                return Err(Error::new(ErrorKind::Protocol, text));
            }
        }
        if greeting.version != WIRE_VERSION {
            return Err(Error::new(ErrorKind::Protocol, format!("it {}", other_version(greeting.version))));
        }
        Ok(greeting)
    }
}

/// What a dialler has come for.
pub(super) mod purpose {
    /// The first link of a connection to a worker.
    pub const OPEN: u8 = 1;
    /// A link for a connection that the worker knows.
    pub const JOIN: u8 = 2;
    /// A request to a listener.
    pub const KNOCK: u8 = 3;
    /// The file behind a region.
    pub const REGION: u8 = 4;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Hello {
    pub purpose: u8,
    pub lane: u8,
    /// Whether `number` is the id of a solo connection, and not the number of a pair.
    pub solo: u8,
    /// Whether `target` holds a client id.
    pub has_client_id: u8,
    pub generation: U32,
    /// The worker or the region that is wanted.
    pub target: U64,
    pub number: U64,
    pub terms: HandshakeParams,
}

/// The kinds of section that may follow a record.
pub(super) mod section {
    /// After a listener's acceptance: the worker's address.
    pub const ADDRESS: u8 = 1;
    /// After a `Hello`: tries for an RDMA path follow, and then `READY`.
    pub const TRIES: u8 = 2;
    /// After a `TRY`: one end of an RDMA link, or else in words why there is none.
    pub const TICKET: u8 = 3;
    pub const TROUBLE: u8 = 4;
    /// After the answer that ends the tries: the last one's link takes the socket's place.
    pub const KEEP: u8 = 5;
    /// After a pair's `Hello`, unless both are 0: the dialler's epoch, and the other side's as the dialler knows it.
    pub const EPOCHS: u8 = 6;
    /// After `RENUMBER`: the sender's epoch.
    pub const EPOCH: u8 = 7;
}

/// What an [`Answer`] says.
pub(super) mod verdict {
    /// This link is the one. Frames follow.
    pub const CHOSEN: u8 = 1;
    /// The dialler may choose this link.
    pub const READY: u8 = 2;
    /// The connection has another link.
    pub const TAKEN: u8 = 3;
    /// The connection is over.
    pub const SPENT: u8 = 4;
    /// The listener's program has the request, and will accept it with `READY`.
    pub const HEARD: u8 = 5;
    /// One side's half of a try for an RDMA path.
    pub const TRY: u8 = 6;
    /// The dialler counts from another epoch than ours, and is to dial again.
    pub const RENUMBER: u8 = 7;
    /// Those from here on need no proof.
    pub const UNKNOWN: u8 = 0x80;
    pub const DENIED: u8 = 0x81;
    pub const REJECTED: u8 = 0x82;
    pub const EXHAUSTED: u8 = 0x83;
    pub const UNWANTED: u8 = 0x84;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Answer {
    pub verdict: u8,
    pub terms: HandshakeParams,
}

impl Answer {
    fn refusal(&self) -> Option<Error> {
        let (kind, text) = match self.verdict {
            ..verdict::UNKNOWN => return None,
            verdict::UNKNOWN => (ErrorKind::Refused, "the worker is not there, or is no longer"),
            verdict::DENIED => {
                (ErrorKind::AccessDenied, "the token is wrong, or the two sides' SECRET settings differ")
            }
            verdict::REJECTED => (ErrorKind::Rejected, "the listener rejected the connection"),
            verdict::EXHAUSTED => {
                (ErrorKind::Exhausted, "the peer is out of descriptors or memory; see its `ulimit -n`")
            }
            verdict::UNWANTED => {
                (ErrorKind::Unreachable, "the peer's TLS or NET_DEVICES setting rules this path out")
            }
            _ => (ErrorKind::Refused, "the peer refused, for a reason that this version does not know"),
        };
        Some(Error::new(kind, text))
    }

    pub fn out_of_place(&self) -> Error {
        Error::protocol(format_args!("its handshake has an answer of kind {} out of place", self.verdict))
    }
}

/// A record as it came: its proof, the fields that this version knows, and sections.
pub(super) struct Record<T> {
    pub fields: T,
    bytes: Vec<u8>,
}

impl<T: FromBytes> Record<T> {
    pub fn decode(bytes: Vec<u8>) -> Result<Self> {
        let fields = bytes.get(blake3::OUT_LEN..).and_then(|body| T::read_from_prefix(body).ok());
        let (fields, _) = fields.ok_or_else(|| Error::protocol("a record of its handshake is too short"))?;
        Ok(Self { fields, bytes })
    }

    /// The contents of the first section of this kind.
    pub fn section(&self, kind: u8) -> Option<&[u8]> {
        let mut fields = crate::codec::Fields(&self.bytes[blake3::OUT_LEN + size_of::<T>()..]);
        std::iter::from_fn(|| fields.section())
            .find(|(found, _)| *found == kind)
            .map(|(_, contents)| contents.0)
    }
}

impl Record<Hello> {
    pub fn numbering(&self) -> Numbering {
        let mut epochs = crate::codec::Fields(self.section(section::EPOCHS).unwrap_or_default());
        let (dialler_epoch, called_epoch) = (epochs.u64().unwrap_or(0), epochs.u64().unwrap_or(0));
        Numbering { number: self.fields.number.get(), dialler_epoch, called_epoch }
    }
}

/// A channel on which records can be sent.
pub(super) struct Handshake {
    pub channel: Channel,
    /// The dialler's greeting, then the other, which between neighbours stays zero.
    greetings: [Greeting; 2],
    is_dialler: bool,
    awaits_greeting: bool,
    key: [u8; blake3::KEY_LEN],
}

impl Handshake {
    pub async fn greet(mut channel: Channel, is_dialler: bool) -> Result<Self> {
        let is_neighbour = channel.medium == Medium::Neighbour;
        let nonce = if is_neighbour && !is_dialler { [0; 27] } else { random()? };
        let ours = Greeting { magic: MAGIC, version: WIRE_VERSION, nonce };
        channel.unsent.extend(ours.as_bytes());
        let greetings = match (is_neighbour, is_dialler) {
            (true, true) => [ours, Greeting::default()],
            // A caller of another version gets our greeting, and so the reason.
            (true, false) => [
                Greeting::read(&mut channel).await.inspect_err(|_| _ = channel.flush())?,
                Greeting::default(),
            ],
            (false, _) => {
                channel.flush()?;
                let theirs = Greeting::read(&mut channel).await?;
                if is_dialler { [ours, theirs] } else { [theirs, ours] }
            }
        };
        let awaits_greeting = is_neighbour && is_dialler;
        Ok(Self { channel, greetings, is_dialler, awaits_greeting, key: [0; blake3::KEY_LEN] })
    }

    /// Sets what proofs are made with from now on.
    pub fn trust(&mut self, secret: &[u8]) {
        self.key = blake3::derive_key("rucx handshake 1", secret);
    }

    fn proof(&self, by_dialler: bool, body: &[u8]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(&[by_dialler.into()]).update(self.greetings.as_bytes()).update(body).finalize()
    }

    pub fn is_proven<T>(&self, record: &Record<T>) -> bool {
        let (proof, body) = record.bytes.split_at(blake3::OUT_LEN);
        self.proof(!self.is_dialler, body) == *proof
    }

    fn queue(&mut self, body: &[u8]) {
        let proof = self.proof(self.is_dialler, body);
        self.channel.queue_record(proof.as_bytes(), body);
    }

    pub fn send(&mut self, fields: &(impl IntoBytes + Immutable), sections: &[u8]) -> Result<()> {
        self.queue(&[fields.as_bytes(), sections].concat());
        self.channel.flush()
    }

    pub async fn send_files(
        &mut self,
        fields: &(impl IntoBytes + Immutable),
        sections: &[u8],
        files: &[BorrowedFd<'_>],
    ) -> Result<()> {
        self.queue(&[fields.as_bytes(), sections].concat());
        self.channel.flush_with(files).await
    }

    /// Sends an answer that has nothing but its verdict.
    pub fn say(&mut self, verdict: u8) -> Result<()> {
        self.send(&Answer { verdict, ..Answer::default() }, &[])
    }

    /// Turns the dialler away. This carries no proof, from which a stranger could guess at the secret.
    pub fn refuse(mut self, verdict: u8) {
        self.key = [0; blake3::KEY_LEN];
        let _ = self.say(verdict);
    }

    pub async fn hello(&mut self) -> Result<Record<Hello>> {
        Record::decode(self.channel.receive().await?)
    }

    /// The next answer. A refusal is an error.
    pub async fn answer(&mut self) -> Result<Record<Answer>> {
        if std::mem::take(&mut self.awaits_greeting) {
            Greeting::read(&mut self.channel).await?;
        }
        let record = Record::<Answer>::decode(self.channel.receive().await?)?;
        match record.fields.refusal() {
            Some(error) => Err(error),
            None if self.is_proven(&record) => Ok(record),
            None => Err(Error::new(ErrorKind::AccessDenied, "what answers there cannot prove who it is")),
        }
    }
}
