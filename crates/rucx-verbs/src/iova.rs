//! The addresses at which peers see our memory (I/O virtual addresses).
//!
//! A device may hand out a remote key again as soon as it is free, as mlx5 does, and a program reuses its buffers. So a key
//! and a pointer could open the next buffer to a peer that is late. Each registration for peers therefore lies at an address of
//! its own, where the device finds a late access out of bounds.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A region's address keeps the pointer's bits within a slot of 1 GiB: the kernel needs the offset in the page, and huge
/// pages more. Regions begin in the first 2³² slots.
const REGION_SLOT_BITS: u32 = 30;
/// Memory that is leased lies above them, in slots of 2 MiB. Only the low bits of its address are sent, and the bits above
/// those name the lease.
const LEASES: u64 = 1 << 63;
const LEASE_SLOT_BITS: u32 = 21;
const LEASE_BITS: u32 = 48;

fn low_bits(value: u64, count: u32) -> u64 {
    value & ((1 << count) - 1)
}

/// Where peers see the region that begins at `start`. Its owner and its key's holders work that out alike, from its random id.
pub fn region_address(id: u64, start: u64) -> u64 {
    u64::from(id as u32) << REGION_SLOT_BITS | low_bits(start, REGION_SLOT_BITS)
}

/// An address at which to register memory for leases. It is reused only after 2²⁶ slots.
pub fn lease_address(start: u64, length: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let offset = low_bits(start, LEASE_SLOT_BITS);
    let slot = NEXT.fetch_add(((offset + length as u64) >> LEASE_SLOT_BITS) + 1, Relaxed);
    // The upper half is left for the ends of registrations.
    LEASES | low_bits(slot << LEASE_SLOT_BITS, LEASE_BITS - 1) | offset
}

/// What a reader is told of the lease with this number, whose first byte the device sees at `address`.
pub(crate) fn lease_name(number: u16, address: u64) -> u64 {
    u64::from(number) << LEASE_BITS | low_bits(address, LEASE_BITS)
}

/// The number of the lease with this [name](crate::BufferLease::name), and where devices see its first byte.
pub fn leased_memory(name: u64) -> (u16, u64) {
    ((name >> LEASE_BITS) as u16, LEASES | low_bits(name, LEASE_BITS))
}
