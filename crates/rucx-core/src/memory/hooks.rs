//! What transports register with regions, so that closing a region can revoke accesses that bypass the worker.

use std::sync::Arc;

use super::{Atomic, Denial};

/// A peer that copies to and from this context's regions by itself.
///
/// It checks a key against the region's record, and trusts that check for as long as the epoch stays the same.
pub(crate) trait DirectPeer: Send + Sync {
    /// Lets it start, at this epoch.
    fn admit(&self, epoch: u64);

    /// Has it check its keys again.
    fn announce_epoch(&self, epoch: u64);

    /// Waits until it can no longer copy to or from a region whose closing has been announced.
    fn revoke(&self, region: u64);
}

/// One region's registration with the network devices.
pub(crate) trait Registration: Send + Sync {
    /// The transport's section of the key. The first call says whether a device may be the atomic domain.
    fn keys(&self, device_domain: bool) -> Arc<[u8]>;

    /// Whether the processor must leave the region's atomics to a device.
    fn has_device_domain(&self) -> bool;

    /// Has the domain's device apply an atomic that has been checked, and returns the old value.
    fn atomic(&self, address: u64, atomic: Atomic) -> Result<u64, Denial>;

    /// Once this has returned, no peer's device can reach the region.
    fn close(&self);
}
