//! The kinds of device memory. A new one is registered here, and nowhere else.

use std::path::Path;

use super::driver::Driver;
use super::{cuda, rocm};
use crate::Result;
use crate::sys::host_memory::{Heap, is_on_stack};
use crate::sys::loader::LoadDetector;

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
    /// One of these exists on a host that has the driver.
    pub device_files: &'static [&'static str],
    /// How the name of the driver's library starts.
    pub library: &'static str,
    /// The driver that the process has loaded from this path, unless it is of no use.
    pub attach: fn(&Path) -> Option<&'static dyn Driver>,
    pub load: fn() -> Result<&'static dyn Driver>,
}

/// Tells device memory from the host's, and asks only drivers that the application has loaded.
#[derive(Default)]
pub struct Watch {
    libraries: LoadDetector,
    drivers: [Option<&'static dyn Driver>; VENDORS.len()],
    rocm: Option<rocm::Runtime>,
    has_driver: bool,
    /// Found with the first driver.
    heap: Heap,
}

impl Watch {
    /// Whether all memory is certainly the host's.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.libraries.is_absent()
    }

    /// Whether a process that has a driver is known to have host memory at `address`. This asks no driver.
    #[inline]
    pub(super) fn is_surely_host(&self, address: usize) -> bool {
        self.has_driver && (self.is_in_heap(address) || is_on_stack(address))
    }

    /// Likewise for `malloc`'s main heap alone, which takes no call at all.
    #[inline(always)]
    pub fn is_in_heap(&self, address: usize) -> bool {
        self.heap.contains(address)
    }

    /// Whether the process has loaded any GPU's driver.
    pub fn has_driver(&mut self) -> bool {
        self.update();
        self.has_driver
    }

    #[inline]
    pub(super) fn loaded_drivers(&mut self) -> impl Iterator<Item = &'static dyn Driver> + use<> {
        self.update();
        self.drivers.into_iter().flatten()
    }

    /// Fails for the memory of a GPU that is not supported.
    pub(super) fn check_supported(&mut self, address: u64) -> Result<()> {
        self.update();
        self.rocm.as_ref().map_or(Ok(()), |rocm| rocm.check(address))
    }

    pub(super) fn has_loaded(&mut self, vendor: usize) -> bool {
        self.update();
        self.drivers[vendor].is_some()
    }

    #[inline]
    fn update(&mut self) {
        if !self.libraries.is_up_to_date() {
            self.attach_new_drivers();
        }
    }

    #[cold]
    fn attach_new_drivers(&mut self) {
        let Self { libraries, drivers, rocm, has_driver, heap } = self;
        libraries.update(|path| {
            let is_named = |name: &str| {
                path.file_name().is_some_and(|own| own.as_encoded_bytes().starts_with(name.as_bytes()))
            };
            for (vendor, driver) in VENDORS.iter().zip(&mut *drivers) {
                if driver.is_none() && is_named(vendor.library) {
                    *driver = (vendor.attach)(path);
                }
            }
            if rocm.is_none() && is_named(rocm::LIBRARY) {
                *rocm = rocm::Runtime::attach(path);
            }
            drivers.iter().any(Option::is_some) || rocm.is_some()
        });
        if !*has_driver && (drivers.iter().any(Option::is_some) || rocm.is_some()) {
            (*has_driver, *heap) = (true, Heap::find());
        }
    }
}
