//! The frames that endpoints exchange. `docs/wire-format.md` describes them.
//!
//! A message is an *envelope*, which says who consumes it, times a *carriage*, which says how its
//! bytes travel. Every other frame is a few 64-bit words.

use super::credit::Account;
use crate::buffer::copy;
use crate::codec::Fields;
use crate::memory::{Atomic, AtomicOp, Width};
use crate::transport::{Exposure, FIRST_CONTROL};

/// The most header and data that a message carries in its frame.
pub const INLINE_LIMIT: usize = 8192;
/// The longest header of an active message.
pub const MAX_HEADER: usize = 8192;
/// The most that is sent without asking, and so the most that a frame can make its receiver allocate.
pub(super) const EAGER_LIMIT: usize = 1 << 30;

pub(super) const INLINE_TAG: u8 = 0;
pub(crate) const INLINE_ACTIVE: u8 = 2 << 2;
pub(super) const INLINE_STREAM: u8 = 3 << 2;
pub(super) const ATOMIC: u8 = 0x45;
pub(super) const FETCHED: u8 = 0x46;
pub(super) const ACK: u8 = 0x4c;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Envelope {
    Tag(u64),
    /// A tagged message that is dropped if the put before it was refused.
    Notice(u64),
    Active {
        id: u16,
        reply: bool,
    },
    Stream,
    Put {
        region: u64,
        address: u64,
    },
    /// A part of what a `Cts` or a `Get` asked for.
    Data {
        sink: u64,
        offset: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Carriage<'a> {
    Inline(&'a [u8]),
    /// This many body bytes follow the frame.
    Body(usize),
    /// The bytes stay with the sender until the receiver asks.
    Rts(Rts),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rts {
    pub id: u64,
    pub length: usize,
    pub mode: SendMode,
    pub exposure: Option<Exposure>,
}

/// What an offered send waits for, in MPI's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SendMode {
    /// Its receive, unless the sender closes first. Then room at the receiver will do.
    Standard = 0,
    /// Its receive, in any case.
    Synchronous = 1,
    /// Its receive, or room at the receiver.
    Buffered = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Message<'a> {
    pub envelope: Envelope,
    /// Empty but for active messages.
    pub header: &'a [u8],
    pub carriage: Carriage<'a>,
}

/// Writes fields to the front of a frame.
struct Cursor<'a>(&'a mut [u8]);

impl Cursor<'_> {
    #[inline(always)]
    fn words<const N: usize>(&mut self, words: [u64; N]) {
        self.bytes(words.map(u64::to_le_bytes).as_flattened());
    }

    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) {
        let (front, rest) = std::mem::take(&mut self.0).split_at_mut(bytes.len());
        copy(front, bytes);
        self.0 = rest;
    }
}

impl Carriage<'_> {
    pub fn len(&self) -> usize {
        match *self {
            Self::Inline(bytes) => bytes.len(),
            Self::Body(length) | Self::Rts(Rts { length, .. }) => length,
        }
    }
}

impl<'a> Message<'a> {
    /// The frame's kind and length.
    #[inline(always)]
    pub fn shape(&self) -> (u8, usize) {
        let (envelope, fields) = match self.envelope {
            Envelope::Tag(_) => (0, 8),
            Envelope::Notice(_) => (1, 8),
            Envelope::Active { .. } => (2, 8 + self.header.len()),
            Envelope::Stream => (3, 0),
            Envelope::Put { .. } => (4, 16),
            Envelope::Data { .. } => (5, 16),
        };
        let (carriage, rest) = match self.carriage {
            Carriage::Inline(bytes) => (0, bytes.len()),
            Carriage::Body(_) => (1, 8),
            Carriage::Rts(_) => (2, 40),
        };
        (envelope << 2 | carriage, fields + rest)
    }

    #[inline(always)]
    pub fn encode(&self, frame: &mut [u8]) {
        // The data goes first. The front shares a cache line with what the reader polls, so it is best taken once.
        let data = if let Carriage::Inline(bytes) = self.carriage { bytes } else { &[] };
        let (front, room) = frame.split_at_mut(frame.len() - data.len());
        copy(room, data);
        let mut cursor = Cursor(front);
        match self.envelope {
            Envelope::Tag(tag) | Envelope::Notice(tag) => cursor.words([tag]),
            Envelope::Active { id, reply } => {
                cursor.words([u64::from(id) | (self.header.len() as u64) << 16 | u64::from(reply) << 32]);
                if !self.header.is_empty() {
                    cursor.bytes(self.header);
                }
            }
            Envelope::Stream => {}
            Envelope::Put { region, address } => cursor.words([region, address]),
            Envelope::Data { sink, offset } => cursor.words([sink, offset as u64]),
        }
        match self.carriage {
            Carriage::Inline(_) => {}
            Carriage::Body(length) => cursor.words([length as u64]),
            Carriage::Rts(Rts { id, length, mode, exposure }) => {
                let flags = mode as u64 | u64::from(exposure.is_some()) << 2;
                let (key, address) = exposure.map_or((0, 0), |exposure| (exposure.key, exposure.address));
                cursor.words([id, length as u64, flags, key, address]);
            }
        }
    }

    #[inline(always)]
    fn decode(kind: u8, frame: &'a [u8]) -> Option<Self> {
        let (mut fields, mut header) = (Fields(frame), &[][..]);
        let envelope = match kind >> 2 {
            0 => Envelope::Tag(fields.u64()?),
            1 => Envelope::Notice(fields.u64()?),
            2 => {
                let word = fields.u64()?;
                header = fields.bytes((word >> 16) as u16 as usize)?;
                Envelope::Active { id: word as u16, reply: word >> 32 & 1 != 0 }
            }
            3 => Envelope::Stream,
            4 => Envelope::Put { region: fields.u64()?, address: fields.u64()? },
            5 => Envelope::Data { sink: fields.u64()?, offset: fields.size()? },
            _ => return None,
        };
        let carriage = match kind & 3 {
            0 => Carriage::Inline(fields.0),
            1 => Carriage::Body(fields.size()?),
            2 => {
                let (id, length, flags) = (fields.u64()?, fields.size()?, fields.u64()?);
                let exposure = Exposure { key: fields.u64()?, address: fields.u64()? };
                Carriage::Rts(Rts {
                    id,
                    length,
                    mode: *[SendMode::Standard, SendMode::Synchronous, SendMode::Buffered]
                        .get(flags as usize & 3)?,
                    exposure: (flags & 4 != 0).then_some(exposure),
                })
            }
            _ => return None,
        };
        Some(Self { envelope, header, carriage })
    }
}

/// Why an offer is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Taken,
    /// The receiver has closed the connection, with neither a receive nor room for the message.
    Abandoned,
    /// The buffer at one end or the other is not all mapped.
    Faulted,
    Rejected(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Control {
    /// Asks for a part of an offer as `Data`, over the main lane alone if it must come in order.
    Cts {
        offer: u64,
        sink: u64,
        offset: usize,
        length: usize,
        ordered: bool,
    },
    /// Ends an offer that was fetched, dropped, or striped over rails.
    Fin {
        offer: u64,
        verdict: Verdict,
    },
    /// Takes an offer back, or says that it has `faulted`, so that its receive must fail.
    Withdraw {
        offer: u64,
        faulted: bool,
    },
    /// With no bytes, says that the receiver's memory is full.
    Credit {
        account: Account,
        bytes: usize,
    },
    Get {
        sink: u64,
        region: u64,
        address: u64,
        length: usize,
    },
    Atomic {
        sink: u64,
        region: u64,
        address: u64,
        atomic: Atomic,
    },
    /// The old value for an `Atomic` that fetches.
    Fetched {
        sink: u64,
        value: u64,
    },
    Refused {
        sink: u64,
        denial: u64,
    },
    /// Asks for `Flushed` once the first `serial` accesses have taken effect.
    Flush {
        serial: u64,
    },
    /// A denial other than 0 tells of a put or an atomic that was refused since the last one.
    Flushed {
        serial: u64,
        denial: u64,
    },
    /// The sender starts nothing more.
    Close,
    /// A rail broke with data under way.
    RailLost,
    /// In failover mode, how much of this lane has arrived.
    Ack {
        position: u64,
    },
}

/// A control frame, ready to be written.
pub(super) struct Words {
    pub kind: u8,
    words: [u64; 6],
    count: usize,
}

impl Words {
    #[inline(always)]
    fn new<const N: usize>(kind: u8, fields: [u64; N]) -> Self {
        let mut words = [0; 6];
        words[..N].copy_from_slice(&fields);
        Self { kind, words, count: N }
    }

    pub fn len(&self) -> usize {
        self.count * 8
    }

    #[inline]
    pub fn encode(&self, frame: &mut [u8]) {
        for (room, word) in frame.as_chunks_mut().0.iter_mut().zip(self.words) {
            *room = word.to_le_bytes();
        }
    }
}

impl Control {
    #[inline(always)]
    pub fn words(self) -> Words {
        match self {
            Self::Cts { offer, sink, offset, length, ordered } => {
                Words::new(0x40, [offer, sink, offset as u64, length as u64, ordered.into()])
            }
            Self::Fin { offer, verdict } => {
                let verdict = match verdict {
                    Verdict::Taken => 0,
                    Verdict::Abandoned => 1,
                    Verdict::Faulted => 2,
                    Verdict::Rejected(code) => 0x100 | u64::from(code),
                };
                Words::new(0x41, [offer, verdict])
            }
            Self::Withdraw { offer, faulted } => Words::new(0x42, [offer, faulted.into()]),
            Self::Credit { account, bytes } => Words::new(0x43, [account as u64, bytes as u64]),
            Self::Get { sink, region, address, length } => {
                Words::new(0x44, [sink, region, address, length as u64])
            }
            Self::Atomic { sink, region, address, atomic } => {
                let (op, expected) = match atomic.op {
                    AtomicOp::Add => (0, 0),
                    AtomicOp::And => (1, 0),
                    AtomicOp::Or => (2, 0),
                    AtomicOp::Xor => (3, 0),
                    AtomicOp::Swap => (4, 0),
                    AtomicOp::CompareSwap { expected } => (5, expected),
                };
                let how = op | (atomic.width as u64) << 8 | u64::from(atomic.fetch) << 16;
                Words::new(ATOMIC, [sink, region, address, how, atomic.operand, expected])
            }
            Self::Fetched { sink, value } => Words::new(FETCHED, [sink, value]),
            Self::Refused { sink, denial } => Words::new(0x47, [sink, denial]),
            Self::Flush { serial } => Words::new(0x48, [serial]),
            Self::Flushed { serial, denial } => Words::new(0x49, [serial, denial]),
            Self::Close => Words::new(0x4a, []),
            Self::RailLost => Words::new(0x4b, []),
            Self::Ack { position } => Words::new(ACK, [position]),
        }
    }

    #[inline(always)]
    pub fn decode(kind: u8, frame: &[u8]) -> Option<Self> {
        let mut fields = Fields(frame);
        let mut word = || fields.u64();
        Some(match kind {
            0x40 => Self::Cts {
                offer: word()?,
                sink: word()?,
                offset: word()? as usize,
                length: word()? as usize,
                ordered: word()? & 1 != 0,
            },
            0x41 => Self::Fin {
                offer: word()?,
                verdict: match word()? {
                    0 => Verdict::Taken,
                    2 => Verdict::Faulted,
                    code @ 0x100..=0x1ff => Verdict::Rejected(code as u8),
                    _ => Verdict::Abandoned,
                },
            },
            0x42 => Self::Withdraw { offer: word()?, faulted: word()? & 1 != 0 },
            0x43 => Self::Credit { account: *Account::ALL.get(word()? as usize)?, bytes: word()? as usize },
            0x44 => Self::Get { sink: word()?, region: word()?, address: word()?, length: word()? as usize },
            ATOMIC => {
                let (sink, region, address, how, operand, expected) =
                    (word()?, word()?, word()?, word()?, word()?, word()?);
                let ops = [
                    AtomicOp::Add,
                    AtomicOp::And,
                    AtomicOp::Or,
                    AtomicOp::Xor,
                    AtomicOp::Swap,
                    AtomicOp::CompareSwap { expected },
                ];
                let op = *ops.get(how as u8 as usize)?;
                let width = [Width::Bits32, Width::Bits64]
                    .into_iter()
                    .find(|width| *width as u8 == (how >> 8) as u8)?;
                Self::Atomic {
                    sink,
                    region,
                    address,
                    atomic: Atomic { op, operand, width, fetch: how >> 16 & 1 != 0 },
                }
            }
            FETCHED => Self::Fetched { sink: word()?, value: word()? },
            0x47 => Self::Refused { sink: word()?, denial: word()? },
            0x48 => Self::Flush { serial: word()? },
            0x49 => Self::Flushed { serial: word()?, denial: word()? },
            0x4a => Self::Close,
            0x4b => Self::RailLost,
            ACK => Self::Ack { position: word()? },
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Message(Message<'a>),
    Control(Control),
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn decode(kind: u8, frame: &'a [u8]) -> Option<Self> {
        match kind {
            ..FIRST_CONTROL => Message::decode(kind, frame).map(Self::Message),
            _ => Control::decode(kind, frame).map(Self::Control),
        }
    }
}
