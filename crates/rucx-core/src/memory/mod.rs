//! Memory that peers may reach: regions on the target's side, keys and views on the initiator's.

mod access_lock;
mod atomic;
mod attachment;
pub(crate) mod device;
mod hooks;
mod key;
mod racy;
mod region;
mod regions;
mod status;
mod view;
mod window;

pub use atomic::{Atomic, AtomicOp, Width};
pub(crate) use attachment::Attachment;
pub(crate) use hooks::{DirectPeer, Registration};
pub(crate) use key::OnGpu;
pub use key::RemoteKey;
pub(crate) use region::Region;
pub(crate) use regions::Regions;
pub(crate) use status::{OpenMarker, StatusPage};
pub(crate) use view::{View, file_length};

use crate::{Error, ErrorKind};

/// What peers may do with a region. An atomic needs both rights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Access {
    /// Nothing.
    None,
    /// Get.
    ReadOnly,
    /// Put.
    WriteOnly,
    /// Get, put and atomics.
    #[default]
    ReadWrite,
}

impl Access {
    const ALL: [Self; 4] = [Self::None, Self::ReadOnly, Self::WriteOnly, Self::ReadWrite];

    pub(crate) fn includes(self, wanted: Self) -> bool {
        self as u8 & wanted as u8 == wanted as u8
    }
}

/// A region as its key describes it, and as its owner records it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Extent {
    /// Random, so that knowing it is the right to use the region.
    pub id: u64,
    pub address: u64,
    pub length: usize,
    pub access: Access,
}

impl Extent {
    /// The offset of `length` bytes at `address`, if they are inside and may be used as `wanted`.
    #[inline]
    pub fn locate(&self, address: u64, length: usize, wanted: Access) -> Result<usize, Denial> {
        let offset = address.wrapping_sub(self.address) as usize;
        if offset > self.length || length > self.length - offset {
            return Err(Denial::OutOfBounds);
        }
        self.access.includes(wanted).then_some(offset).ok_or(Denial::Forbidden)
    }

    /// The form in which a same-host peer reads it from the owner's memory.
    pub fn words(&self) -> [u64; 4] {
        [self.id, self.address, self.length as u64, self.access as u64]
    }
}

/// Why an access was refused. The numbers travel on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// The target has no such region.
    Unknown = 1,
    /// The access reaches outside the region.
    OutOfBounds = 2,
    /// The region does not allow it.
    Forbidden = 3,
    /// An atomic is not at a multiple of its width.
    Misaligned = 4,
    /// The CPU cannot touch the region.
    OnGpu = 5,
    /// A copy to or from the region has failed.
    GpuFailed = 6,
}

impl Denial {
    pub(crate) fn from_wire(code: u64) -> Option<Self> {
        let known = [Self::OutOfBounds, Self::Forbidden, Self::Misaligned, Self::OnGpu, Self::GpuFailed];
        (code != 0).then(|| known.into_iter().find(|&denial| denial as u64 == code).unwrap_or(Self::Unknown))
    }
}

impl From<Denial> for Error {
    #[cold]
    fn from(denial: Denial) -> Self {
        use ErrorKind::*;
        let (kind, why) = match denial {
            Denial::Unknown => (AccessDenied, "the region has been unmapped, or the key is not this peer's"),
            Denial::OutOfBounds => (AccessDenied, "it reaches outside the key's region"),
            Denial::Forbidden => (AccessDenied, "the region's permissions forbid it"),
            Denial::Misaligned => (InvalidInput, "an atomic's address must be a multiple of its width"),
            Denial::OnGpu => (Unsupported, "atomics do not work on a GPU's memory"),
            Denial::GpuFailed => (Other, "the target's GPU failed; its log has the driver's error"),
        };
        Self::new(kind, format!("remote access refused: {why}"))
    }
}
