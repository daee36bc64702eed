//! Memory that a peer may read once, unless its owner takes it back first.
//!
//! The reader sends a claim ahead of its read, on the same queue pair, so the claim arrives first. An
//! owner that ends the registration and then finds no claim knows that the read will be refused.
//! Both the read and the claim go by the loan's [address](crate::iova), since its key may soon be another's.
#![allow(unsafe_code)]

use std::cell::Cell;

use super::Iface;
use crate::{Access, Registration, RemoteAddress, Result, iova};

/// Memory that peers on one rail can read, for as long as this lives.
pub struct BufferLease {
    registration: Cell<Option<Registration>>,
    remote: RemoteAddress,
    rail: Iface,
}

impl BufferLease {
    /// Lends `bytes`.
    ///
    /// # Safety
    /// They stay valid until the result is dropped.
    pub unsafe fn new(rail: &Iface, bytes: *const [u8]) -> Result<Self> {
        let (device, start) = (rail.port().device(), bytes.cast::<u8>().cast_mut());
        let address = iova::loan_address(start as u64, bytes.len());
        // SAFETY: by the caller's promise; the device only reads.
        let registration =
            unsafe { Registration::at(device, start, bytes.len(), Access::REMOTE_READ, address) }?;
        rail.lock().wire.loans().map(|loans| loans.insert(iova::loan_number(address), false));
        Ok(Self {
            remote: registration.remote(),
            registration: Cell::new(Some(registration)),
            rail: rail.clone(),
        })
    }

    /// What the reader presents.
    pub fn remote(&self) -> RemoteAddress {
        self.remote
    }

    fn number(&self) -> u32 {
        iova::loan_number(self.remote.address)
    }

    /// Takes the memory back, and returns true, unless a reader has [claimed](super::Transfer::claiming) it.
    /// A claim that comes at that very moment counts, though its read may be refused.
    pub fn revoke(&self) -> bool {
        let mut links = self.rail.lock();
        if links.is_claimed(self.number()) {
            return false;
        }
        // The first try has settled it.
        let Some(registration) = self.registration.take() else { return false };
        drop(registration);
        let claimed = links.is_claimed(self.number());
        links.wire.loans().map(|loans| loans.remove(&self.number()));
        !claimed
    }
}

impl Drop for BufferLease {
    fn drop(&mut self) {
        if self.registration.get_mut().is_some() && self.rail.0.process == std::process::id() {
            self.rail.lock().wire.loans().map(|loans| loans.remove(&self.number()));
        }
    }
}
