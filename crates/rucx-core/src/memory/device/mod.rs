//! Device memory: memory that the CPU cannot touch, such as a GPU's.
//!
//! To the protocols, a device buffer is a [`Staged`] layout, whose bytes are copied asynchronously through host
//! memory. A same-host peer copies it directly, through [`ipc`]. Both are written against the traits in `driver`. A vendor
//! implements those in a folder of its own, and is registered in `vendors`.
#![allow(unsafe_code)]

mod copier;
mod cuda;
mod devices;
mod driver;
pub(crate) mod ipc;
mod rocm;
mod staged;
mod vendors;

use std::path::Path;
use std::sync::Arc;

pub(crate) use self::copier::PIECE;
use self::devices::Device;
pub(crate) use self::devices::{DevicesRef, advance, drain, is_behind, is_in_use};
use self::driver::{Driver, Segment};
pub(crate) use self::staged::Staged;
use self::vendors::VENDORS;
pub use self::vendors::{MemoryKind, Watch};
use crate::buffer::Buffer;
use crate::config::Config;
use crate::sys::fork::Descriptor;
use crate::sys::topology::Place;
use crate::{Error, ErrorKind, Result};

/// One run of GPU memory. It only names the memory: whoever starts a copy vouches for it.
#[derive(Clone)]
pub struct GpuRun {
    address: u64,
    length: usize,
    kind: MemoryKind,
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
        Watch::default().check_supported(address)?;
        match load_error {
            Some(error) if !has_driver => Err(error),
            _ => Err(Error::new(ErrorKind::InvalidInput, format!("there is no GPU memory at {address:#x}"))),
        }
    }

    fn resolve(driver: &'static dyn Driver, address: u64, length: usize) -> Result<Option<Self>> {
        let Some((allocation, device)) = driver.resolve(address)? else { return Ok(None) };
        let is_inside = |last: u64| match allocation.length {
            Some(length) => last - allocation.base < length,
            None => driver.locate(last).is_some(),
        };
        if !address.checked_add(length.saturating_sub(1) as u64).is_some_and(is_inside) {
            let text = format!("{length} bytes at {address:#x} run past the end of their GPU allocation");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(Some(Self { address, length, kind: allocation.kind, device }))
    }

    /// The first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The same as a pointer, which only a device may follow.
    pub(crate) fn start(&self) -> *mut u8 {
        std::ptr::without_provenance_mut(self.address as usize)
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
        self.kind
    }

    /// Whether an RDMA device may be asked to register it. Managed memory would be pinned on the host.
    pub(crate) fn supports_rdma(&self) -> bool {
        !self.kind().is_managed()
    }

    /// A DMA-BUF of the pages that it lies in, and its offset in that.
    pub(crate) fn dma_buf(&self) -> Option<(Descriptor, u64)> {
        let page = rustix::param::page_size();
        let offset = self.address % page as u64;
        let file = self
            .device
            .context
            .dma_buf(self.address - offset, (offset as usize + self.length).next_multiple_of(page));
        Some((file.inspect_err(|error| tracing::debug!("no DMA-BUF of GPU memory: {error}")).ok()??, offset))
    }

    /// Where its GPU sits in the machine.
    pub(crate) fn place(&self) -> &Place {
        &self.device.place
    }

    /// The segments that it lies in now, if other processes can map them all.
    fn segments(&self) -> Option<Vec<Segment>> {
        let (mut address, mut segments) = (self.address, Vec::new());
        while address < self.address + self.length as u64 {
            let segment = self.device.driver.segment(address)?;
            address = segment.end();
            segments.push(segment);
        }
        Some(segments)
    }

    /// Allocates zeros on the GPU with this number, or else on the one that the application uses. They are freed with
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
        Ok((Self { address: allocation.base, length, kind, device }, owner))
    }

    /// Waits for all the work in one of the application's streams. A default stream is that of the run's context, and
    /// that of the thread's.
    ///
    /// # Safety
    /// `stream` must be a live stream of the run's driver, or one of the constants that name a default stream.
    pub unsafe fn await_stream(&self, stream: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.device.driver.await_stream(self.address, Some(&self.device), stream) }
    }

    /// Likewise, for the pinned host memory at `address`.
    ///
    /// # Safety
    /// As for [`GpuRun::await_stream`], with the driver that has pinned the memory.
    pub unsafe fn await_stream_on_pinned(address: u64, stream: usize) -> Result<()> {
        let mut drivers = VENDORS.iter().filter_map(|vendor| (vendor.load)().ok());
        match drivers.find(|driver| driver.is_pinned(address)) {
            // SAFETY: by the caller's promise.
            Some(driver) => unsafe { driver.await_stream(address, None, stream) },
            None => Ok(()),
        }
    }

    /// The part at `address`, if that is inside.
    pub fn part_at(&self, address: u64, length: usize) -> Option<Self> {
        let offset = usize::try_from(address.checked_sub(self.address)?).ok()?;
        (offset.checked_add(length)? <= self.length).then(|| self.part(offset, length))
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
        let drivers = self.loaded_drivers();
        if length == 0 || self.is_surely_host(address as usize) {
            return Ok(None);
        }
        for driver in drivers {
            if config.as_ref().allows_device_memory() {
                if let Some(run) = GpuRun::resolve(driver, address, length)? {
                    return Ok(Some(run));
                }
            } else if driver.locate(address).is_some_and(|allocation| !allocation.kind.is_managed()) {
                // Managed memory can pass for the host's, but the CPU would fault on this.
                check_allowed(config)?;
            }
        }
        self.check_supported(address).map(|()| None)
    }

    /// Fails if `what`, at `address`, is in any GPU's memory.
    pub fn require_host(&mut self, address: u64, what: &str) -> Result<()> {
        let mut drivers = self.loaded_drivers();
        if self.is_surely_host(address as usize) {
            return Ok(());
        }
        if drivers.any(|driver| driver.locate(address).is_some()) {
            let text = format!("{what} must be in host memory, and {address:#x} is a GPU's");
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        self.check_supported(address)
    }
}

/// The transports and devices, under UCX's names, that `config` allows and whose drivers seem to be there.
pub(crate) fn resources(config: &Config) -> Vec<(&'static str, String)> {
    let mut resources = Vec::new();
    for (index, vendor) in VENDORS.iter().enumerate().filter(|_| config.allows_device_memory()) {
        if !Watch::default().has_loaded(index)
            && !vendor.device_files.iter().any(|path| Path::new(path).exists())
        {
            continue;
        }
        resources.push((vendor.copy_transport, vendor.name.to_owned()));
        if config.shares_device_memory() {
            resources.push((vendor.ipc_transport, vendor.name.to_owned()));
        }
    }
    resources
}

/// Where the GPUs sit that the process uses, or is about to. This loads no driver, and starts no context.
pub(crate) fn places_in_use(config: &Config) -> Vec<Place> {
    let known = devices::places();
    if !known.is_empty() || !config.allows_device_memory() {
        return known;
    }
    let addresses = Watch::default().loaded_drivers().flat_map(Driver::pci_addresses_in_use);
    addresses.map(|address| devices::place_at(&address)).collect()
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
