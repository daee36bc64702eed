//! The addresses at which peers see our memory (I/O virtual addresses).
//!
//! A device may hand out a remote key again as soon as it is free, as mlx5 does, and a program reuses its buffers. So a key
//! and a pointer could open the next buffer to a peer that is late. Each registration for peers therefore lies at an address of
//! its own, where the device finds a late access out of bounds.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An address keeps the pointer's bits within a slot of 1 GiB: the kernel needs the offset in the page, and huge pages more.
const SLOT_BITS: u32 = 30;
const OFFSET: u64 = (1 << SLOT_BITS) - 1;
/// Regions begin in the first 2³² slots, and leases in the next.
const LEASES: u64 = 1 << 32;

/// Where peers see the region that begins at `start`. Its owner and its key's holders work that out alike, from its random id.
pub fn region_address(id: u64, start: u64) -> u64 {
    u64::from(id as u32) << SLOT_BITS | start & OFFSET
}

/// An address for a lease, which is reused only after 2³² slots.
pub(crate) fn lease_address(start: u64, length: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let slots = (((start & OFFSET) + length as u64) >> SLOT_BITS) + 1;
    (LEASES + NEXT.fetch_add(slots, Relaxed) % LEASES) << SLOT_BITS | start & OFFSET
}

/// What names the lease at `address` in a claim.
pub(crate) fn lease_number(address: u64) -> u32 {
    (address >> SLOT_BITS) as u32
}
