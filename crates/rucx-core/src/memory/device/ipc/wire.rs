//! The packets of a session. Each is a byte for its kind, and then 64-bit words.

use crate::codec::Fields;
use crate::memory::device::driver::Segment;

pub(super) const LONGEST: usize = 1 + 5 * 8 + 64;

/// What an importer sends. All but the first are answered, in order, by segments and then [`Reply::Done`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Request {
    Hello {
        context: u64,
    },
    /// The region's extent, as its key has it.
    Region([u64; 4]),
    Offer {
        id: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reply {
    /// The first packet. It carries the session's grants and the context's offers.
    Tables,
    /// One segment and its grant. A handle that is a descriptor comes along.
    Segment { grant: u64, segment: Segment, handle_kind: u64, handle: [u8; 64] },
    /// With the grant of a region that is open, or else 0.
    Done { grant: u64 },
    /// Some grant has been revoked.
    Revoked,
}

fn packet(kind: u8, words: &[u64]) -> Vec<u8> {
    [kind].into_iter().chain(words.iter().flat_map(|word| word.to_le_bytes())).collect()
}

impl Request {
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Hello { context } => packet(1, &[context]),
            Self::Region(extent) => packet(2, &extent),
            Self::Offer { id } => packet(3, &[id]),
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        match fields.u8()? {
            1 => Some(Self::Hello { context: fields.u64()? }),
            2 => Some(Self::Region([fields.u64()?, fields.u64()?, fields.u64()?, fields.u64()?])),
            3 => Some(Self::Offer { id: fields.u64()? }),
            _ => None,
        }
    }
}

impl Reply {
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Tables => packet(1, &[]),
            Self::Segment { grant, segment: Segment { id, base, length }, handle_kind, handle } => {
                [packet(2, &[grant, id, base, length, handle_kind]), handle.into()].concat()
            }
            Self::Done { grant } => packet(3, &[grant]),
            Self::Revoked => packet(4, &[]),
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        match fields.u8()? {
            1 => Some(Self::Tables),
            2 => {
                let (grant, id, base, length) = (fields.u64()?, fields.u64()?, fields.u64()?, fields.u64()?);
                base.checked_add(length).filter(|_| length > 0)?;
                let segment = Segment { id, base, length };
                Some(Self::Segment { grant, segment, handle_kind: fields.u64()?, handle: fields.array()? })
            }
            3 => Some(Self::Done { grant: fields.u64()? }),
            4 => Some(Self::Revoked),
            _ => None,
        }
    }
}

#[test]
fn packets_are_read_as_written_and_refused_if_cut_short() {
    for request in [Request::Hello { context: 7 }, Request::Region([1, 2, 3, 4]), Request::Offer { id: 9 }] {
        let bytes = request.encode();
        assert_eq!(
            (Request::decode(&bytes), Request::decode(&bytes[..bytes.len() - 1])),
            (Some(request), None)
        );
    }
    let segment = |base| Reply::Segment {
        grant: 1,
        segment: Segment { id: 2, base, length: 4 },
        handle_kind: 1,
        handle: [5; 64],
    };
    for reply in [Reply::Tables, segment(3), Reply::Done { grant: 6 }, Reply::Revoked] {
        let bytes = reply.encode();
        assert_eq!((Reply::decode(&bytes), Reply::decode(&bytes[..bytes.len() - 1])), (Some(reply), None));
    }
    assert_eq!((segment(3).encode().len(), Reply::decode(&segment(u64::MAX).encode())), (LONGEST, None));
}
