//! The kinds of device memory. A new one is registered here, and nowhere else.

use super::cuda;
use super::driver::Driver;
use crate::Result;

/// Where some memory is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The host's own, pinned or not.
    #[default]
    Host,
    /// On a CUDA device, as from `cudaMalloc` or `cudaMallocAsync`.
    Cuda,
    /// Moved by the CUDA driver to whoever touches it, as from `cudaMallocManaged`.
    CudaManaged,
}

impl MemoryKind {
    /// Whether the driver migrates its pages on demand, so that the CPU may touch it too.
    pub(super) fn is_managed(self) -> bool {
        self == Self::CudaManaged
    }
}

pub(super) const VENDORS: &[Vendor] = &[cuda::VENDOR];

/// What is known of a vendor before its driver is loaded.
pub(super) struct Vendor {
    /// UCX's names for its device, its staged copies, and its copies between processes.
    pub name: &'static str,
    pub copy_transport: &'static str,
    pub ipc_transport: &'static str,
    pub kinds: &'static [MemoryKind],
    /// Whether the process has loaded the driver, or the host has it. This loads nothing.
    pub is_present: fn() -> bool,
    pub load: fn() -> Result<&'static dyn Driver>,
}

/// Tells device memory from the host's, and asks only drivers that the application has loaded.
///
/// It has a field for each vendor, and no table, since every send and receive asks [`Watch::is_quiet`].
#[derive(Default)]
pub struct Watch {
    cuda: cuda::LoadDetector,
}

impl Watch {
    /// Whether all memory is certainly the host's.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.cuda.is_absent()
    }

    #[inline]
    pub(super) fn loaded_drivers(&mut self) -> impl Iterator<Item = &'static dyn Driver> {
        [cuda::loaded_driver(&mut self.cuda)].into_iter().flatten()
    }
}
