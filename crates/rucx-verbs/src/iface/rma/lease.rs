//! Memory that a peer may read for one message, unless its owner takes it back first.
//!
//! The reader sends a claim ahead of its read, on the same queue pair, so the claim arrives first. An
//! owner that ends the registration and then finds no claim knows that the read will be refused.
//!
//! A registration may serve many leases, and outlive them. Ending it early makes their readers' devices refuse too, so
//! those must ask for the bytes in another way.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Iface, Registration, iova};

/// Enough numbers stay free for a new one to be found at once, and for a late claim to find its own unused.
const MAX_LEASES: usize = 60_000;

/// Whether a peer has begun to read each lease of an iface, by its number.
#[derive(Default)]
pub(in crate::iface) struct Leases {
    claimed: FxHashMap<u16, bool>,
    last: u16,
}

impl Leases {
    fn insert(&mut self) -> Option<u16> {
        if self.claimed.len() >= MAX_LEASES {
            return None;
        }
        // A name is never 0.
        while self.last == 0 || self.claimed.contains_key(&self.last) {
            self.last = self.last.wrapping_add(1);
        }
        let number = self.last;
        self.last = number.wrapping_add(1);
        self.claimed.insert(number, false);
        Some(number)
    }

    pub(super) fn handle_claim(&mut self, number: u16) {
        self.claimed.entry(number).and_modify(|claimed| *claimed = true);
    }
}

/// Bytes that a peer on one iface is expected to read.
pub struct BufferLease {
    registration: Arc<Registration>,
    number: u16,
    name: u64,
    iface: Iface,
}

impl BufferLease {
    /// Leases the bytes from `start` on, unless the iface has too many leases or no remote memory. The registration is for
    /// remote reads alone, at a [`lease_address`](crate::lease_address).
    pub fn new(iface: &Iface, registration: Arc<Registration>, start: *const u8) -> Option<Self> {
        let number = iface.lock().rma.as_mut()?.leases.insert()?;
        let name = iova::lease_name(number, registration.remote_of(start).address);
        Some(Self { registration, number, name, iface: iface.clone() })
    }

    /// What the reader needs besides the key. It is never 0, and [`leased_memory`](crate::leased_memory) takes it apart.
    pub fn name(&self) -> u64 {
        self.name
    }

    /// The remote key.
    pub fn key(&self) -> u32 {
        self.registration.remote().key
    }

    fn is_claimed(&self) -> bool {
        let mut links = self.iface.lock();
        links.reap_all();
        links.rma.as_ref().is_some_and(|rma| rma.leases.claimed.get(&self.number) == Some(&true))
    }

    /// Takes the memory back, and returns true, unless a reader has [claimed](super::Transfer::claiming) it.
    /// A claim that comes at that very moment counts, though its read may be refused.
    pub fn revoke(&self) -> bool {
        if self.is_claimed() {
            return false;
        }
        self.registration.revoke();
        !self.is_claimed()
    }
}

impl Drop for BufferLease {
    fn drop(&mut self) {
        if self.iface.0.process == std::process::id()
            && let Some(rma) = &mut self.iface.lock().rma
        {
            rma.leases.claimed.remove(&self.number);
        }
    }
}
