//! Reading little-endian fields from bytes that cannot be trusted, and the wrapping of addresses and keys.

use crate::{Error, ErrorKind, Result};

/// Both ends of a connection must have the same. It changes with any handshake, frame, address, key or shared layout.
pub(crate) const WIRE_VERSION: u8 = 3;

/// How a peer, an address or a key of another version is described.
pub(crate) fn other_version(version: u8) -> String {
    format!("has wire version {version}, and this side has {WIRE_VERSION}; run one release of rucx on both")
}

/// Takes fields off the front of some bytes. Each method gives `None` when too few are left.
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*first)
    }

    #[inline(always)]
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        let (first, rest) = self.0.split_at_checked(count)?;
        self.0 = rest;
        Some(first)
    }

    #[inline(always)]
    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    #[inline(always)]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline(always)]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline(always)]
    pub fn size(&mut self) -> Option<usize> {
        self.u64()?.try_into().ok()
    }

    /// The next of the sections that end a record: a kind, a length, and that many bytes.
    pub fn section(&mut self) -> Option<(u8, Fields<'a>)> {
        let (kind, length) = (self.u8()?, self.u16()?);
        Some((kind, Fields(self.bytes(length.into())?)))
    }
}

pub(crate) fn push_section(record: &mut Vec<u8>, kind: u8, contents: &[u8]) {
    record.push(kind);
    record.extend((contents.len() as u16).to_le_bytes());
    record.extend(contents);
}

/// The wrapping of a worker address or a packed key: magic, version, length, contents, checksum.
pub(crate) struct Wrapping {
    pub magic: [u8; 4],
    pub what: &'static str,
    pub error: ErrorKind,
}

/// Magic, version, length, and a byte that checks the length before anybody reads that far.
const FRONT: usize = 8;
const CHECKSUM: usize = 4;

impl Wrapping {
    pub fn wrap(&self, contents: &[u8]) -> Vec<u8> {
        let [low, high] = ((FRONT + contents.len() + CHECKSUM) as u16).to_le_bytes();
        let mut bytes = [&self.magic[..], &[WIRE_VERSION, low, high, !(low ^ high)], contents].concat();
        bytes.extend(checksum(&bytes));
        bytes
    }

    /// The whole length, from as few of the first bytes as it takes to know or to refuse.
    pub fn length(&self, mut byte_at: impl FnMut(usize) -> u8) -> Result<usize> {
        if !self.magic.iter().enumerate().all(|(index, &byte)| byte_at(index) == byte) {
            return Err(self.refuse("was not made by rucx; both ends must run rucx"));
        }
        let [version, low, high, check] = [4, 5, 6, 7].map(byte_at);
        let length = usize::from(u16::from_le_bytes([low, high]));
        if version != WIRE_VERSION {
            return Err(self.refuse(&other_version(version)));
        }
        if check != !(low ^ high) || length < FRONT + CHECKSUM {
            return Err(self.damaged());
        }
        Ok(length)
    }

    /// The contents. Bytes after the end are ignored, since callers keep these in fixed-size slots.
    pub fn unwrap<'a>(&self, bytes: &'a [u8]) -> Result<(&'a [u8], Fields<'a>)> {
        if bytes.len() < FRONT {
            return Err(self.refuse(&format!("is too short at {} bytes", bytes.len())));
        }
        let length = self.length(|index| bytes[index])?;
        let whole = bytes
            .get(..length)
            .ok_or_else(|| self.refuse(&format!("is cut short: {} of {length} bytes", bytes.len())))?;
        let (covered, sum) = whole.split_at(length - CHECKSUM);
        if sum != checksum(covered) {
            return Err(self.damaged());
        }
        Ok((whole, Fields(&covered[FRONT..])))
    }

    pub fn damaged(&self) -> Error {
        self.refuse("is damaged")
    }

    pub fn refuse(&self, why: &str) -> Error {
        Error::new(self.error, format!("the {} {why}", self.what))
    }
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM] {
    let hash = blake3::hash(bytes);
    std::array::from_fn(|index| hash.as_bytes()[index])
}
