//! Frames that carry the program's data.
//!
//! A message is an *envelope*, which says who consumes it, times a *carriage*, which says how its bytes travel.
//! The frame's kind has the envelope in its upper bits and the carriage in its lowest two.

use crate::buffer::copy;
use crate::codec::Fields;
use crate::transport::Exposure;

pub(crate) const INLINE_TAG: u8 = 0;
pub(crate) const SYNCHRONOUS_TAG: u8 = 3;
pub(crate) const INLINE_ACTIVE: u8 = 2 << 2;
pub(crate) const INLINE_STREAM: u8 = 3 << 2;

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
    /// An empty message behind the stream's last byte.
    StreamEnd,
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
pub(crate) enum Carriage<'a> {
    Inline(&'a [u8]),
    /// This many body bytes follow the frame.
    Body(usize),
    /// Ready to send: the bytes stay with the sender until the receiver fetches them or sends a CTS.
    Rts(Rts),
    /// A synchronous RTS of this id that brings its few bytes along, so that a FIN alone can answer it.
    Synchronous(u64, &'a [u8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rts {
    pub id: u64,
    pub length: usize,
    pub mode: SendMode,
    /// Each `Data` chunk will end where the sender's pack function ended a piece.
    pub in_pieces: bool,
    /// What lets the receiver fetch the bytes by itself.
    pub exposure: Option<Exposure>,
}

/// What a rendezvous send waits for, in MPI's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendMode {
    /// Its receive, unless the sender closes first. Then room at the receiver will do.
    Standard = 0,
    /// Its receive, in any case.
    Synchronous = 1,
    /// Its receive, or room at the receiver.
    Buffered = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Message<'a> {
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
            Self::Inline(bytes) | Self::Synchronous(_, bytes) => bytes.len(),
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
            Envelope::StreamEnd => (6, 0),
        };
        let (carriage, rest) = match self.carriage {
            Carriage::Inline(bytes) => (0, bytes.len()),
            Carriage::Body(_) => (1, 8),
            Carriage::Rts(_) => (2, 40),
            Carriage::Synchronous(_, bytes) => (3, 8 + bytes.len()),
        };
        (envelope << 2 | carriage, fields + rest)
    }

    #[inline(always)]
    pub fn encode(&self, frame: &mut [u8]) {
        // The data goes first. The front shares a cache line with what the reader polls, so it is best taken once.
        let data = if let Carriage::Inline(bytes) | Carriage::Synchronous(_, bytes) = self.carriage {
            bytes
        } else {
            &[]
        };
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
            Envelope::Stream | Envelope::StreamEnd => {}
            Envelope::Put { region, address } => cursor.words([region, address]),
            Envelope::Data { sink, offset } => cursor.words([sink, offset as u64]),
        }
        match self.carriage {
            Carriage::Inline(_) => {}
            Carriage::Body(length) => cursor.words([length as u64]),
            Carriage::Synchronous(id, _) => cursor.words([id]),
            Carriage::Rts(Rts { id, length, mode, in_pieces, exposure }) => {
                let flags = mode as u64 | u64::from(exposure.is_some()) << 2 | u64::from(in_pieces) << 3;
                let (key, address) = exposure.map_or((0, 0), |exposure| (exposure.key, exposure.address));
                cursor.words([id, length as u64, flags, key, address]);
            }
        }
    }

    #[inline(always)]
    pub fn decode(kind: u8, frame: &'a [u8]) -> Option<Self> {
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
            6 => Envelope::StreamEnd,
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
                    in_pieces: flags & 8 != 0,
                    exposure: (flags & 4 != 0).then_some(exposure),
                })
            }
            _ => Carriage::Synchronous(fields.u64()?, fields.0),
        };
        Some(Self { envelope, header, carriage })
    }
}
