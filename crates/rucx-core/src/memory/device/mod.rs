//! Device memory: memory that the CPU cannot touch, such as a GPU's.
//!
//! To the protocols, a device buffer is a [`Staged`] layout, whose bytes are copied asynchronously through host
//! memory, and a [`Handle`] is what a same-host peer maps. Both are written against the traits in `driver`. A vendor
//! implements those in a folder of its own, and is registered in `vendors`.
#![allow(unsafe_code)]

mod copier;
mod cuda;
mod devices;
mod driver;
mod handle;
mod staged;
mod vendors;

use std::sync::Arc;

pub(crate) use self::copier::PIECE;
use self::devices::Device;
pub(crate) use self::devices::{DevicesRef, advance, drain, forget, is_behind, is_in_use};
use self::driver::{Allocation, Driver};
pub(crate) use self::handle::Handle;
pub(crate) use self::staged::Staged;
use self::vendors::VENDORS;
pub use self::vendors::{MemoryKind, Watch};
use crate::buffer::Buffer;
use crate::config::Config;
use crate::{Error, ErrorKind, Result};

/// One run of GPU memory. It only names the memory: whoever starts a copy vouches for it.
#[derive(Clone)]
pub struct GpuRun {
    address: u64,
    length: usize,
    allocation: Allocation,
    device: Arc<Device>,
}

impl GpuRun {
    /// The run at `address`, for a caller who says that it is GPU memory. Pinned host memory, which
    /// programs often take for that, gives `None`.
    pub fn stated(config: &impl AsRef<Config>, address: u64, length: usize) -> Result<Option<Self>> {
        check_allowed(config)?;
        let (mut load_error, mut has_driver) = (None, false);
        for vendor in VENDORS {
            match (vendor.load)() {
                Ok(driver) => {
                    let run = Self::resolve(driver, address, length)?;
                    if run.is_some() || driver.is_pinned(address) {
                        return Ok(run);
                    }
                    has_driver = true;
                }
                Err(error) => load_error = Some(error),
            }
        }
        match load_error {
            Some(error) if !has_driver => Err(error),
            _ => Err(Error::new(ErrorKind::InvalidInput, format!("there is no GPU memory at {address:#x}"))),
        }
    }

    fn resolve(driver: &'static dyn Driver, address: u64, length: usize) -> Result<Option<Self>> {
        let Some((allocation, device)) = driver.resolve(address)? else { return Ok(None) };
        // Memory that the application maps itself may run on from one allocation into the next.
        let is_inside =
            |last: u64| last - allocation.base < allocation.length || driver.locate(last).is_some();
        if !address.checked_add(length.saturating_sub(1) as u64).is_some_and(is_inside) {
            let text = format!("{length} bytes at {address:#x} run past the end of their GPU allocation");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(Some(Self { address, length, allocation, device }))
    }

    /// The first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Its kind.
    pub fn kind(&self) -> MemoryKind {
        self.allocation.kind
    }

    /// Whether an RDMA device may be asked to register it. Managed memory would be pinned on the host.
    pub(crate) fn supports_rdma(&self) -> bool {
        !self.kind().is_managed()
    }

    /// Allocates zeros on the GPU with this number, or else in the thread's current context. They are freed with
    /// the second value.
    pub fn allocate(
        config: &impl AsRef<Config>,
        gpu: Option<u32>,
        kind: MemoryKind,
        length: usize,
    ) -> Result<(Self, Arc<dyn Send + Sync>)> {
        check_allowed(config)?;
        let Some(vendor) = VENDORS.iter().find(|vendor| vendor.kinds.contains(&kind)) else {
            return Err(Error::new(ErrorKind::InvalidInput, "host memory is not on a GPU"));
        };
        let (allocation, device, owner) = (vendor.load)()?.allocate(gpu, kind, length)?;
        Ok((Self { address: allocation.base, length, allocation, device }, owner))
    }

    /// Waits for all the work in one of the application's streams. A default stream is that of the run's context.
    ///
    /// # Safety
    /// `stream` must be a live stream of the run's driver, or one of the constants that name a default stream.
    pub unsafe fn await_stream(&self, stream: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.device.context.synchronize(stream) }
    }

    /// A part, which must be inside.
    pub fn part(&self, offset: usize, length: usize) -> Self {
        assert!(offset <= self.length && length <= self.length - offset);
        Self { address: self.address + offset as u64, length, ..self.clone() }
    }
}

impl Watch {
    /// The run at `address`, if that is GPU memory.
    pub fn detect(
        &mut self,
        config: &impl AsRef<Config>,
        address: u64,
        length: usize,
    ) -> Result<Option<GpuRun>> {
        for driver in self.loaded_drivers().filter(|_| length > 0) {
            if config.as_ref().allows_device_memory() {
                if let Some(run) = GpuRun::resolve(driver, address, length)? {
                    return Ok(Some(run));
                }
            } else if driver.locate(address).is_some_and(|allocation| !allocation.kind.is_managed()) {
                // Managed memory can pass for the host's, but the CPU would fault on this.
                check_allowed(config)?;
            }
        }
        Ok(None)
    }
}

/// The transports and devices, under UCX's names, that `config` allows and whose drivers seem to be there.
pub(crate) fn resources(config: &Config) -> Vec<(&'static str, String)> {
    let mut resources = Vec::new();
    for vendor in VENDORS.iter().filter(|vendor| config.allows_device_memory() && (vendor.is_present)()) {
        resources.push((vendor.copy_transport, vendor.name.to_owned()));
        if config.shares_device_memory() {
            resources.push((vendor.ipc_transport, vendor.name.to_owned()));
        }
    }
    resources
}

fn check_allowed(config: &impl AsRef<Config>) -> Result<()> {
    if config.as_ref().allows_device_memory() {
        return Ok(());
    }
    let names = Vec::from_iter(VENDORS.iter().map(|vendor| vendor.name)).join("` or `");
    Err(Error::new(ErrorKind::Unsupported, format!("TLS rules GPU memory out; add `{names}` to it")))
}

impl Buffer {
    /// Runs of GPU memory, taken as one.
    ///
    /// # Safety
    /// As for [`Buffer::flat`], for every run. The caller's own work on them must have finished.
    pub unsafe fn on_gpu(runs: impl IntoIterator<Item = GpuRun>) -> Self {
        // SAFETY: by the caller's promise.
        unsafe { Staged::new(runs, None) }.into()
    }

    /// Where the bytes are, or the first of them.
    pub fn kind(&mut self) -> MemoryKind {
        self.staged().map_or(MemoryKind::Host, |staged| staged.kind())
    }

    /// Whether the bytes are in GPU memory.
    #[inline]
    pub fn is_on_gpu(&mut self) -> bool {
        self.staged().is_some()
    }

    #[inline]
    pub(crate) fn staged(&mut self) -> Option<&mut Staged> {
        self.layout()
    }
}
