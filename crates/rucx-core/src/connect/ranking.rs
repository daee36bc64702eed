//! The one order in which network paths are tried, over TCP and over RDMA.

use std::cmp::Reverse;

use crate::sys::topology::Distance;

/// What is known of a path before it is tried. Better ones come first, and an earlier field outweighs all later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    /// It has lately failed to lead to a peer.
    pub has_failed: bool,
    /// The speed of the slower of its two ends, in Mbit/s.
    pub speed: Reverse<u64>,
    /// From this side's device to the processor, or to the GPU that holds the data.
    pub distance: Distance,
    /// How unlikely its two addresses make it that the path works, as when they are in different subnets.
    pub doubt: u8,
}
