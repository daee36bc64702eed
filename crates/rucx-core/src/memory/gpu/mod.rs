//! Memory that the CPU cannot touch. This is the seam between the protocol and a GPU's driver.
//!
//! Above it, a GPU buffer is a [`Staged`] layout, whose bytes take time to come and to land, and a [`Handle`] is
//! what a neighbour opens. Only `device` and `handle` call the driver, so another maker's GPUs would be a
//! second [`MemoryKind`] there.
#![allow(unsafe_code)]

mod copier;
mod device;
mod handle;
mod staged;

use std::sync::Arc;

pub(crate) use self::copier::{PIECE, is_behind};
use self::device::Device;
pub use self::device::Watch;
pub(crate) use self::device::{Tenant, advance, drain, forget, has_driver, is_in_use};
pub(crate) use self::handle::Handle;
pub(crate) use self::staged::Staged;
use crate::buffer::Buffer;
use crate::{Config, Error, ErrorKind, Result};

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

/// One run of GPU memory. It only names the memory: whoever starts a copy vouches for it.
#[derive(Clone)]
pub struct GpuRun {
    address: u64,
    length: usize,
    allocation: device::Allocation,
    device: Arc<Device>,
}

impl GpuRun {
    /// The run at `address`, for a caller who says that it is GPU memory. Pinned host memory, which CUDA
    /// programs often take for that, gives `None`.
    pub fn stated(config: &impl AsRef<Config>, address: u64, length: usize) -> Result<Option<Self>> {
        check_allowed(config)?;
        device::locate_stated(address, length)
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
        device::kind_of(&self.allocation)
    }

    /// Whether an RDMA device may be asked to register it. Managed memory would be pinned on the host.
    pub(crate) fn suits_devices(&self) -> bool {
        self.kind() == MemoryKind::Cuda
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
        device::allocate(gpu, kind, length)
    }

    /// Waits for all the work in one of the application's streams. A default stream is that of the run's context.
    ///
    /// # Safety
    /// `stream` must be a live `CUstream`, or one of the constants that name a default stream.
    pub unsafe fn await_stream(&self, stream: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        Ok(unsafe { self.device.context.synchronize(stream) }?)
    }

    /// A part, which must be inside.
    pub fn part(&self, offset: usize, length: usize) -> Self {
        assert!(offset <= self.length && length <= self.length - offset);
        Self { address: self.address + offset as u64, length, ..self.clone() }
    }
}

fn check_allowed(config: &impl AsRef<Config>) -> Result<()> {
    if config.as_ref().allows_device_memory() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Unsupported, "TLS rules GPU memory out; add `cuda` to it"))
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
