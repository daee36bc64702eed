//! The sender's side of a zero-copy rendezvous: a buffer that the receiver's devices may read.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_verbs::{Access, BufferLease, Registration};

use super::cache::{Need, Purpose};
use super::plan::{WORTH_CACHING, WORTH_REGISTERING_GPU, WORTH_SPLITTING};
use super::{NewLink, gpu};
use crate::buffer::Buffer;
use crate::transport::{Exposed, Exposure};

/// Below this length, copying is cheaper than a registration for one transfer.
const WORTH_REGISTERING: usize = 64 << 10;
/// In place of an exposure's address: the sender's buffer is not all mapped. No lease has this name.
pub(super) const UNMAPPED: u64 = 0;

/// A send's buffer, registered for the main link and the first rail to read.
pub(crate) struct RendezvousSource {
    /// None if the buffer is not all mapped.
    main: Option<BufferLease>,
    rail: Option<Arc<Registration>>,
}

/// Registers a send's bytes for a link's peer, unless that would cost more than copying them.
fn register(
    end: &NewLink,
    bytes: &[u8],
    address: Option<u64>,
) -> Option<rucx_verbs::Result<Arc<Registration>>> {
    let (start, length) = (bytes.as_ptr(), bytes.len());
    let need = Need { device: end.device(), start, length, purpose: Purpose::Lease(address) };
    // SAFETY: an `Exposed` is dropped before its buffer.
    unsafe {
        end.devices
            .cached(&need)
            .or_else(|| (length >= WORTH_REGISTERING).then(|| need.register(Access::RELAXED)))
    }
}

impl RendezvousSource {
    pub(super) fn on_host(
        main: &NewLink,
        rail: Option<&NewLink>,
        bytes: &[u8],
    ) -> Option<(Exposure, Exposed)> {
        if bytes.len() < WORTH_CACHING {
            return None;
        }
        let registration = match register(main, bytes, None)? {
            Ok(registration) => registration,
            // A copy would end the process. This way the receiver fails the message, for both sides.
            Err(rucx_verbs::Error::Unmapped) => return Some(Self { main: None, rail: None }.expose()),
            Err(error) => {
                tracing::debug!("{error}; the message will be copied instead");
                return None;
            }
        };
        // Both devices see the bytes at the same address, so the exposure needs only one.
        let address = registration.remote_of(bytes.as_ptr()).address;
        let lease = BufferLease::new(main.raw.iface(), registration, bytes.as_ptr())?;
        let rail = rail.filter(|_| bytes.len() >= WORTH_SPLITTING).and_then(|rail| {
            register(rail, bytes, Some(address))?
                .inspect_err(|error| tracing::debug!("{error}; the message will take one rail"))
                .ok()
        });
        Some(Self { main: Some(lease), rail }.expose())
    }

    pub(super) fn on_gpu(main: &NewLink, buffer: &mut Buffer) -> Option<(Exposure, Exposed)> {
        let run = buffer.staged()?.rdma_run().filter(|run| run.len() >= WORTH_REGISTERING_GPU)?;
        let address = rucx_verbs::lease_address(run.address(), run.len());
        // SAFETY: an `Exposed` is dropped before its buffer.
        let registration = unsafe { gpu::register(main.device(), run, Access::REMOTE_READ, address) }.ok()?;
        let lease = BufferLease::new(main.raw.iface(), Arc::new(registration), run.start())?;
        Some(Self { main: Some(lease), rail: None }.expose())
    }

    /// The exposure's key holds the main link's remote key, and above it the rail's or 0.
    fn expose(self) -> (Exposure, Exposed) {
        let (address, main_key) =
            self.main.as_ref().map_or((UNMAPPED, 0), |lease| (lease.name(), lease.key()));
        let rail_key = self.rail.as_ref().map_or(0, |rail| rail.remote().key);
        let key = u64::from(rail_key) << 32 | u64::from(main_key);
        (Exposure { key, address }, Exposed::Verbs(Box::new(self)))
    }

    /// The reader needs every part, so the main link's lease decides.
    pub fn withdraw(&self) -> bool {
        let is_withdrawn = self.main.as_ref().is_none_or(BufferLease::revoke);
        if let Some(rail) = self.rail.as_ref().filter(|_| is_withdrawn) {
            rail.revoke();
        }
        is_withdrawn
    }
}
