//! Memory that a peer may read once, unless its owner takes it back first.
//!
//! The reader sends a claim ahead of its read, on the same queue pair, so the claim arrives first. An
//! owner that ends the registration and then finds no claim knows that the read will be refused.
//! Both the read and the claim go by the lease's [address](crate::iova), since its key may soon be another's.
#![allow(unsafe_code)]

use std::cell::Cell;

use crate::{Access, Iface, Registration, RemoteAddress, Result, iova};

/// Memory that peers on one iface can read, for as long as this lives.
pub struct BufferLease {
    registration: Cell<Option<Registration>>,
    remote: RemoteAddress,
    iface: Iface,
}

impl BufferLease {
    /// Registers `bytes` for remote reads.
    ///
    /// # Safety
    /// They stay valid until the result is dropped.
    pub unsafe fn new(iface: &Iface, bytes: *const [u8]) -> Result<Self> {
        let (device, start) = (iface.port().device(), bytes.cast::<u8>().cast_mut());
        let address = iova::lease_address(start as u64, bytes.len());
        // SAFETY: by the caller's promise; the device only reads.
        let registration =
            unsafe { Registration::at(device, start, bytes.len(), Access::REMOTE_READ, address) }?;
        if let Some(leases) = iface.lock().backend.leases() {
            leases.insert(iova::lease_number(address), false);
        }
        Ok(Self {
            remote: registration.remote(),
            registration: Some(registration).into(),
            iface: iface.clone(),
        })
    }

    /// What the reader presents.
    pub fn remote(&self) -> RemoteAddress {
        self.remote
    }

    fn number(&self) -> u32 {
        iova::lease_number(self.remote.address)
    }

    /// Takes the memory back, and returns true, unless a reader has [claimed](super::Transfer::claiming) it.
    /// A claim that comes at that very moment counts, though its read may be refused.
    pub fn revoke(&self) -> bool {
        let mut links = self.iface.lock();
        if links.is_claimed(self.number()) {
            return false;
        }
        // An earlier call deregistered it, and then found a claim.
        let Some(registration) = self.registration.take() else { return false };
        drop(registration);
        let claimed = links.is_claimed(self.number());
        links.remove_lease(self.number());
        !claimed
    }
}

impl Drop for BufferLease {
    fn drop(&mut self) {
        if self.registration.get_mut().is_some() && self.iface.0.process == std::process::id() {
            self.iface.lock().remove_lease(self.number());
        }
    }
}
