//! How a port is named on the wire, and which ports can reach each other.

use std::fmt;
use std::net::Ipv6Addr;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::ffi::{IBV_MTU_256, IBV_MTU_4096};

/// The bit of a partition key that marks a full member. Limited members talk only to full ones.
pub(crate) const FULL_MEMBER: u16 = 0x8000;

/// The kind of network that a port is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fabric {
    /// InfiniBand.
    InfiniBand = 1,
    /// RoCE v1: Ethernet frames, which no router forwards.
    RoceV1,
    /// RoCE v2: UDP.
    RoceV2,
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// All that a peer must know to send to a port. Any bytes make a harmless value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct PortAddress {
    pub(crate) gid: [u8; 16],
    pub(crate) lid: U16,
    pub(crate) partition: U16,
    pub(crate) fabric: u8,
    /// An `IBV_MTU` code.
    pub(crate) mtu: u8,
    /// How many reads and atomics of one connection it serves at once.
    pub(crate) read_depth: u8,
    /// The lowest bit says that packets must carry a global route header even within a subnet. Above it is the speed,
    /// as eight times the binary logarithm of its Gb/s.
    pub(crate) traits: u8,
}

impl PortAddress {
    pub(crate) fn traits(is_global: bool, megabits: u64) -> u8 {
        (((megabits as f64 / 1000.0).log2() * 8.0).round().min(127.0) as u8) << 1 | u8::from(is_global)
    }

    /// The speed of the slower of the two ports in Mbit/s, within 5%. An unknown one counts as 1,000.
    pub fn megabits_to(&self, peer: &Self) -> u64 {
        ((f64::from(self.traits.min(peer.traits) >> 1) / 8.0).exp2() * 1000.0) as u64
    }

    fn ip(&self) -> Ipv6Addr {
        self.gid.into()
    }

    /// How promising a path to `peer` is, as the number of leading bits that the GIDs share; or
    /// `None` if there can be none. Only an answer from the peer proves a path.
    pub fn affinity(&self, peer: &Self) -> Option<u32> {
        let (ours, theirs) = (self.partition.get(), peer.partition.get());
        let possible = self.fabric == peer.fabric
            && (ours ^ theirs) & !FULL_MEMBER == 0
            && (ours | theirs) & FULL_MEMBER != 0
            && self.ip().to_ipv4_mapped().is_some() == peer.ip().to_ipv4_mapped().is_some();
        let shared = (self.ip().to_bits() ^ peer.ip().to_bits()).leading_zeros();
        // Past the subnet, equal bits are chance.
        possible.then_some(shared.min(if self.ip().to_ipv4_mapped().is_some() { 120 } else { 64 }))
    }

    /// The `IBV_MTU` code of the path to `peer`.
    pub(crate) fn path_mtu(&self, peer: &Self) -> u32 {
        u32::from(self.mtu.min(peer.mtu)).clamp(IBV_MTU_256, IBV_MTU_4096)
    }

    /// The most bytes that one packet to `peer` carries.
    pub(crate) fn packet_size(&self, peer: &Self) -> usize {
        128 << self.path_mtu(peer)
    }

    pub(crate) fn needs_global_route(&self, peer: &Self) -> bool {
        (self.traits | peer.traits) & 1 != 0 || self.gid[..8] != peer.gid[..8]
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fabric == Fabric::InfiniBand as u8 {
            true => write!(f, "LID {} (GID {})", self.lid, self.ip()),
            false => write!(f, "GID {}", self.ip().to_canonical()),
        }
    }
}
