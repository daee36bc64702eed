//! Opening memory to peers, for as long as a [`Mapping`] lives.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::memory::device::{GpuRun, MemoryKind};
use crate::memory::{Access, Extent, OnGpu, OpenMarker, Region, RemoteKey, file_length};
use crate::sys::fork::Descriptor;
use crate::sys::random_id;
use crate::sys::shared::{SharedMemory, create_unsealed, seal};
use crate::transport::verbs::RegisteredRegion;
use crate::{Buffer, Context, Error, ErrorKind, Result};

/// Each region that same-host peers can map holds a descriptor. Past this many regions, new ones are
/// reached as the caller's own memory is, so that descriptors are left for connections.
const MAX_WITH_FILES: usize = 256;

/// Memory that is open to peers. Dropping it revokes its keys, and waits for copies in progress.
pub struct Mapping {
    region: Arc<Region>,
    _allocated: Option<SharedMemory>,
    /// Where same-host peers that have mapped the memory see that it is open.
    marker: Option<OpenMarker>,
    /// What frees GPU memory that the library allocated.
    _on_gpu: Option<Arc<dyn Send + Sync>>,
    context: Context,
}

impl Mapping {
    /// Opens the caller's memory.
    ///
    /// # Safety
    /// The memory must stay valid while the mapping lives, and peers may use it as `access` allows.
    pub unsafe fn existing(context: &Context, start: *mut u8, length: usize, access: Access) -> Result<Self> {
        if (start.is_null() && length > 0)
            || length > isize::MAX as usize
            || start.addr().checked_add(length).is_none()
        {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("there are no {length} bytes at {start:p}"),
            ));
        }
        // SAFETY: by the caller's promise.
        unsafe { Self::open(context, start, length, access, None, None) }
    }

    /// Opens the caller's GPU memory.
    ///
    /// # Safety
    /// As for [`Mapping::existing`].
    pub unsafe fn on_gpu(context: &Context, run: GpuRun, access: Access) -> Result<Self> {
        // SAFETY: by the caller's promise.
        unsafe { Self::open(context, run.address() as *mut u8, run.len(), access, None, Some(run)) }
    }

    /// Allocates zeros on the GPU whose context is current on this thread, or else on one that the application uses.
    pub fn allocate_on_gpu(
        context: &Context,
        kind: MemoryKind,
        length: usize,
        access: Access,
    ) -> Result<Self> {
        let (run, owner) = GpuRun::allocate(context, None, kind, length)?;
        // SAFETY: the mapping owns the memory, and drops it only after closing the region.
        let mut mapping = unsafe { Self::on_gpu(context, run, access) }?;
        mapping._on_gpu = Some(owner);
        Ok(mapping)
    }

    /// Allocates zeros, which peers on this host reach with plain loads and stores.
    pub fn allocate(context: &Context, length: usize, access: Access) -> Result<Self> {
        // SAFETY: no place is given, so nothing is replaced.
        unsafe { Self::allocate_at(context, std::ptr::null_mut(), length, access) }
    }

    /// Like [`Mapping::allocate`], at a given page unless `start` is null.
    ///
    /// # Safety
    /// Whatever is mapped there is replaced.
    pub unsafe fn allocate_at(
        context: &Context,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Self> {
        let size = file_length(length).ok_or_else(|| {
            Error::new(ErrorKind::Exhausted, format!("{length} bytes exceed the address space"))
        })?;
        if !start.addr().is_multiple_of(rustix::param::page_size()) {
            return Err(Error::new(ErrorKind::InvalidInput, format!("{start:p} is not the start of a page")));
        }
        // The kernel weighs private memory against what the machine has, but not a file's.
        drop(SharedMemory::private(size)?);
        // No mapping can be written without being read.
        let shareable = context.config().transports.shm
            && access.includes(Access::ReadOnly)
            && context.regions().count() < MAX_WITH_FILES;
        let status = shareable.then(|| context.regions().status_page().ok()).flatten();
        let file = status.and_then(|_| create_unsealed("rucx-region", size).ok());
        // SAFETY: the caller answers for the place.
        let memory =
            unsafe { SharedMemory::map_at(NonNull::new(start), file.as_ref().map(AsFd::as_fd), 0..size)? };
        // A kernel that cannot keep same-host peers to the key's rights leaves them without the file.
        let file = file.filter(|file| seal(file, access.includes(Access::WriteOnly)).is_ok());
        // SAFETY: the mapping owns the memory, and drops it only after closing the region.
        let mut mapping =
            unsafe { Self::open(context, memory.start().as_ptr(), length, access, file, None)? };
        mapping._allocated = Some(memory);
        if let Some(status) = status.filter(|_| mapping.region.file.is_some()) {
            mapping.marker = OpenMarker::insert(&status.memory, mapping.region.extent.id);
        }
        Ok(mapping)
    }

    /// # Safety
    /// As for [`Mapping::existing`].
    unsafe fn open(
        context: &Context,
        start: *mut u8,
        length: usize,
        access: Access,
        file: Option<Descriptor>,
        gpu: Option<GpuRun>,
    ) -> Result<Self> {
        let extent = Extent { id: random_id()?, address: start as u64, length, access };
        let suits_rdma =
            context.config().transports.rc && length > 0 && gpu.as_ref().is_none_or(GpuRun::supports_rdma);
        let devices = if suits_rdma { context.runtime().shared.rdma() } else { None };
        // SAFETY: the memory outlives the mapping, whose drop closes the region and with it the registration.
        let registration =
            devices.map(|devices| unsafe { RegisteredRegion::open(devices, extent, gpu.clone()) });
        // SAFETY: the memory outlives the mapping, whose drop closes the region.
        let region = Arc::new(unsafe { Region::new(extent, file, gpu, registration) });
        context.regions().insert(region.clone());
        Ok(Self { region, _allocated: None, marker: None, _on_gpu: None, context: context.clone() })
    }

    /// Lets this process's threads race with accesses, provided that they use the memory as the next two calls say.
    pub fn allow_races(self) -> Self {
        self.region.may_race.store(true, Relaxed);
        self
    }

    /// Runs `body`, which may use the memory through atomics.
    #[inline]
    pub fn with_atomics<R>(&self, body: impl FnOnce() -> R) -> R {
        // Memory that same-host peers map is polled, and is written behind any slice's back anyway.
        let _guard = if self.marker.is_some() {
            self.allow_atomics();
            None
        } else {
            Some(self.region.lock.shared())
        };
        body()
    }

    /// From now on the memory may be used through atomics at any time.
    #[inline]
    pub fn allow_atomics(&self) {
        self.region.lock.share_forever();
    }

    /// The first byte.
    pub fn start(&self) -> *mut u8 {
        self.region.extent.address as *mut u8
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.region.extent.length
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Some of the memory as an operation's buffer, which may race with peers' accesses. The operation must end
    /// before the mapping does, or it sends zeros.
    pub fn part(&self, offset: usize, length: usize) -> Result<Buffer> {
        Ok(self.region.window(
            self.region.extent.address.wrapping_add(offset as u64),
            length,
            Access::None,
        )?)
    }

    /// The memory, if it is a GPU's.
    #[inline]
    pub fn gpu_run(&self) -> Option<&GpuRun> {
        self.region.gpu.as_ref()
    }

    /// What a peer needs to reach the memory.
    pub fn key(&self) -> RemoteKey {
        // Same-host peers that map the memory use their processors.
        self.key_for(self.marker.is_some())
    }

    /// The key. With `processor_atomics`, an RDMA device becomes the atomic domain only if the user says so.
    pub fn key_for(&self, processor_atomics: bool) -> RemoteKey {
        let (Region { extent, registration, .. }, context) = (&*self.region, &self.context);
        let device_domain =
            self.gpu_run().is_none() && context.config().device_atomics.unwrap_or(!processor_atomics);
        let ports = registration.as_ref().map(|registration| registration.keys(device_domain));
        let mappable = self.marker.is_some()
            && !registration.as_ref().is_some_and(|registration| registration.has_device_domain());
        let share =
            |run| context.config().shares_device_memory() && context.regions().ipc.share_region(*extent, run);
        RemoteKey {
            ports,
            gpu: self.gpu_run().map(|run| OnGpu { is_shared: share(run) }),
            ..RemoteKey::new(context.regions().context, *extent, self.region.record_address(), mappable)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            return;
        }
        if let Some(marker) = self.marker.take()
            && let Ok(status) = self.context.regions().status_page()
        {
            marker.remove(&status.memory);
        }
        self.context.regions().close(&self.region);
    }
}
