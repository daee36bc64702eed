//! The exchange that opens a link, and the proof that each of its records carries.
//!
//! Both sides send a [`Greeting`] with a nonce. The dialler then sends a [`Hello`], and [`Answer`]s follow.
//! Each proves knowledge of the worker's token or the listener's secret, which is itself never sent.
//!
//! Between hosts the dialler pads its greeting to a whole segment, which the acceptor sends back. That proves the path
//! for full-sized packets in both directions, and takes no further round trip.
//!
//! Nobody can overhear a Unix socket, so there the dialler needs no challenge: each greeting goes out with its
//! sender's first record, and a connection takes one round trip less.

mod channel;
mod encryption;
mod records;
mod tls;

use std::os::fd::BorrowedFd;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

pub(super) use self::channel::{Channel, Medium, canonical, new_socket};
pub(super) use self::records::{Answer, HandshakeParams, Hello, Purpose, Record, Section, Verdict};
pub(crate) use self::tls::TlsConfigs;
use crate::codec::{WIRE_VERSION, other_version};
use crate::connect::ContextShared;
use crate::sys::identity::ProcessName;
use crate::sys::random;
use crate::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"rucx";
/// More than a jumbo frame holds, and less than a new socket's buffer.
const MAX_PADDING: u16 = 9216;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 4],
    version: u8,
    /// How many zeros follow the dialler's, which the acceptor sends back.
    padding: U16,
    /// What its sender [wishes](encryption::wish).
    encryption: u8,
    nonce: [u8; 24],
}

impl Greeting {
    async fn read(channel: &mut Channel) -> Result<Self> {
        Self::read_any_version(channel, "what answers there is not rucx; both ends must run it")
            .await?
            .of_our_version()
    }

    async fn read_any_version(channel: &mut Channel, if_foreign: &str) -> Result<Self> {
        let (mut greeting, mut filled) = (Self::default(), 0);
        while filled < size_of::<Self>() {
            filled += channel.read(&mut greeting.as_mut_bytes()[filled..]).await?;
            // Checked as it comes, since another protocol may never send a whole greeting's worth.
            if !MAGIC.starts_with(&greeting.magic[..filled.min(MAGIC.len())]) {
                return Err(Error::new(ErrorKind::Protocol, if_foreign));
            }
        }
        Ok(greeting)
    }

    fn of_our_version(self) -> Result<Self> {
        if self.version != WIRE_VERSION {
            return Err(Error::new(ErrorKind::Protocol, format!("it {}", other_version(self.version))));
        }
        Ok(self)
    }
}

/// A channel on which records can be sent.
pub(super) struct Handshake {
    pub channel: Channel,
    pub is_dialler: bool,
    /// The dialler's greeting, then the acceptor's, which over a Unix socket stays zero.
    greetings: [Greeting; 2],
    awaits_greeting: bool,
    /// Our process's name, until it has been sent.
    own_name: Option<Vec<u8>>,
    /// The peer's. It is proven once any record is.
    pub peer: Option<ProcessName>,
    key: [u8; blake3::KEY_LEN],
}

impl Handshake {
    pub async fn greet(context: &ContextShared, mut channel: Channel, is_dialler: bool) -> Result<Self> {
        let encryption = encryption::wish(&context.config);
        let is_unix = channel.medium == Medium::Unix;
        let nonce = if is_unix && !is_dialler { [0; 24] } else { random()? };
        let padding = if is_dialler { channel.segment_between_hosts().min(MAX_PADDING) } else { 0 };
        let (ours, zero) = (
            Greeting { magic: MAGIC, version: WIRE_VERSION, padding: padding.into(), encryption, nonce },
            Greeting::default(),
        );
        channel.unsent.extend(ours.as_bytes());
        if padding > 0 {
            // The acceptor is silent until it has the greeting, which must not be lost with a full-sized packet.
            channel.flush()?;
            channel.unsent.resize(padding.into(), 0);
        }
        let greetings = match (is_unix, is_dialler) {
            (true, true) => [ours, zero],
            // A dialler of another version gets our greeting, and so the reason.
            (true, false) => [Greeting::read(&mut channel).await.inspect_err(|_| _ = channel.flush())?, zero],
            (false, true) => {
                channel.flush()?;
                [ours, Greeting::read(&mut channel).await?]
            }
            (false, false) => {
                // Another protocol would take our greeting for a length or a command, so it gets none.
                let if_foreign =
                    "it is not rucx; both ends must run it, as a Dask client does with a rucx:// address";
                let theirs = Greeting::read_any_version(&mut channel, if_foreign).await?;
                channel.flush()?;
                [theirs.of_our_version()?, ours]
            }
        };
        let (awaits_greeting, own_name) = (is_unix && is_dialler, context.process.encode(usize::MAX));
        let mut handshake = Self {
            channel,
            greetings,
            is_dialler,
            awaits_greeting,
            own_name,
            peer: None,
            key: [0; blake3::KEY_LEN],
        };
        if !is_dialler && greetings[0].padding > 0 {
            handshake.channel.unsent = handshake.receive_padding().await?;
            handshake.channel.flush()?;
        }
        Ok(handshake)
    }

    /// Waits until the padding has come back. A dialler over TCP must do this first.
    pub async fn receive_echo(&mut self) -> Result<()> {
        self.receive_padding().await.map(drop)
    }

    async fn receive_padding(&mut self) -> Result<Vec<u8>> {
        let length = self.greetings[0].padding.get();
        if length > MAX_PADDING {
            return Err(Error::protocol("its greeting is too long"));
        }
        let mut padding = vec![0; length.into()];
        self.channel.fill(&mut padding).await.map(|()| padding)
    }

    /// Sets what proofs are made with from now on.
    pub fn set_secret(&mut self, secret: &[u8]) {
        self.key = blake3::derive_key("rucx handshake 1", secret);
    }

    fn proof(&self, by_dialler: bool, body: &[u8]) -> blake3::Hash {
        // The direction keeps a record from being reflected, and the nonces keep it from being replayed.
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(&[by_dialler.into()]).update(self.greetings.as_bytes()).update(body).finalize()
    }

    pub fn is_proven<T>(&self, record: &Record<T>) -> bool {
        let (proof, body) = record.bytes.split_at(blake3::OUT_LEN);
        self.proof(!self.is_dialler, body) == *proof
    }

    fn queue(&mut self, fields: impl IntoBytes + Immutable, sections: &[u8]) {
        let is_private = !self.awaits_encryption();
        let name = self.own_name.take_if(|_| is_private).map(|name| Section::Process.encode(&name));
        let body = [fields.as_bytes(), sections, &name.unwrap_or_default()].concat();
        self.channel.queue_record(self.proof(self.is_dialler, &body).as_bytes(), &body);
    }

    pub fn send(&mut self, fields: impl IntoBytes + Immutable, sections: &[u8]) -> Result<()> {
        self.queue(fields, sections);
        self.channel.flush()
    }

    pub async fn send_files(
        &mut self,
        fields: impl IntoBytes + Immutable,
        sections: &[u8],
        files: &[BorrowedFd<'_>],
    ) -> Result<()> {
        self.queue(fields, sections);
        self.channel.flush_with(files).await
    }

    pub fn send_verdict(&mut self, verdict: Verdict) -> Result<()> {
        self.send(Answer::from(verdict), &[])
    }

    /// Sends a refusal, and returns `why` as an error for this side's log.
    pub fn refuse(mut self, verdict: Verdict, why: &str) -> Result<()> {
        // A real proof would let an unauthenticated peer test guesses at the secret.
        (self.key, self.own_name) = ([0; blake3::KEY_LEN], None);
        let _ = self.send_verdict(verdict);
        Err(Error::new(ErrorKind::Refused, why))
    }

    /// The dialler's first record, whose proof the caller must check once it knows the secret.
    pub async fn receive_hello(&mut self) -> Result<Record<Hello>> {
        self.receive().await
    }

    async fn receive<T: TryFromBytes>(&mut self) -> Result<Record<T>> {
        let record = Record::decode(self.channel.receive().await?)?;
        self.peer = record.section(Section::Process).and_then(ProcessName::decode).or(self.peer.take());
        Ok(record)
    }

    /// The next answer. A refusal is an error.
    pub async fn receive_answer(&mut self) -> Result<Record<Answer>> {
        if std::mem::take(&mut self.awaits_greeting) {
            Greeting::read(&mut self.channel).await?;
        }
        let record = self.receive::<Answer>().await?;
        match record.fields.verdict.refusal() {
            Some(error) => Err(error),
            None if self.is_proven(&record) => Ok(record),
            None => Err(Error::new(ErrorKind::AccessDenied, "what answers there cannot prove who it is")),
        }
    }
}
