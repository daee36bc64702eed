//! Registered memory: a caller's, and the buffers that messages are sent from and received into.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::device::{Device, Owned, create};
use crate::ffi::*;
use crate::{Error, RemoteAddress, Result};

bitflags::bitflags! {
    /// What a device may do with registered memory, besides reading it for this process.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Nothing more.
        const LOCAL_READ = 0;
        /// Write it for this process.
        const LOCAL_WRITE = IBV_ACCESS_LOCAL_WRITE;
        /// Let peers read it.
        const REMOTE_READ = IBV_ACCESS_REMOTE_READ;
        /// Let peers write it.
        const REMOTE_WRITE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        /// Let peers run atomics on it.
        const REMOTE_ATOMIC = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
        /// Reorder its accesses on the PCIe bus, where the device can. This suits memory that nobody looks at before a
        /// completion, and no region: programs poll those for the last byte of a put.
        const RELAXED = IBV_ACCESS_RELAXED_ORDERING;
    }
}

static RELEASE: OnceLock<fn() -> bool> = OnceLock::new();

/// Has `release` called whenever memory cannot be locked. If it returns true, it has unlocked some, and the call is tried again.
pub fn on_memory_pressure(release: fn() -> bool) {
    _ = RELEASE.set(release);
}

/// Runs a call that locks memory.
pub(crate) fn pinning<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    match call().map_err(Error::pinning) {
        Err(Error::LockedMemory { .. }) if RELEASE.get().is_some_and(|release| release()) => {
            call().map_err(Error::pinning)
        }
        result => result,
    }
}

/// Memory that is pinned for one device. Once this is dropped, the device no longer touches it.
pub struct Registration {
    /// Gone once it is revoked.
    region: Mutex<Option<Owned<ibv_mr>>>,
    is_revoked: AtomicBool,
    start: usize,
    length: usize,
    local_key: u32,
    /// How the device and its peers name the first byte.
    remote: RemoteAddress,
    access: Access,
    device: Arc<Device>,
}

impl Registration {
    /// Registers `length` bytes at `start`, for this process's own transfers.
    ///
    /// # Safety
    /// While a transfer or a peer may use the result, the memory stays mapped and may be accessed as `access` says.
    pub unsafe fn new(device: &Arc<Device>, start: *mut u8, length: usize, access: Access) -> Result<Self> {
        // SAFETY: by the caller's promise.
        unsafe { Self::at(device, start, length, access, start as u64) }
    }

    /// Registers them so that the device sees them at `address`. Memory for peers needs [one of its own](crate::region_address).
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn at(
        device: &Arc<Device>,
        start: *mut u8,
        length: usize,
        access: Access,
        address: u64,
    ) -> Result<Self> {
        let (functions, domain, strict) =
            (device.functions, device.domain.get(), (access - Access::RELAXED).bits());
        let register_at = |register: RegisterAt, rights| {
            // SAFETY: the domain is alive, and the caller vouches for the memory.
            unsafe {
                let region = register(domain, start.cast(), length, address, rights);
                Owned::new("ibv_reg_mr", region, functions.ibv_dereg_mr)
            }
        };
        let region = pinning(|| match (functions.ibv_reg_mr_iova2, functions.ibv_reg_mr_iova) {
            // The library drops the flag for a kernel that does not know it.
            (Some(register), _) => register_at(register, access.bits()),
            (None, Some(register)) => register_at(register, strict),
            // SAFETY: as above.
            _ if address == start as u64 => unsafe {
                create!(functions, ibv_reg_mr(domain, start.cast(), length, strict), ibv_dereg_mr)
            },
            _ => {
                Err(Error::Unusable("libibverbs lacks ibv_reg_mr_iova; install rdma-core 25 or later".into()))
            }
        });
        let region = region.map_err(|error| match error {
            // The kernel says the same of memory that it merely cannot pin, which the processor can still copy. After
            // `ibv_fork_init`, a hole fails an `madvise` first.
            Error::Call { errno: libc::EFAULT, .. } | Error::LockedMemory { .. }
                if (!device.survives_fork() || matches!(error, Error::Call { .. }))
                    && is_mapped(start, length, access) == Some(false) =>
            {
                Error::Unmapped
            }
            error => error,
        })?;
        Ok(Self::of_region(device, region, (start, length), access, address))
    }

    /// Like [`Self::at`], for a device's memory that lies at `offset` in a DMA-BUF. The descriptor may be closed afterwards.
    ///
    /// # Safety
    /// As for [`Self::new`].
    pub unsafe fn of_dma_buf(
        device: &Arc<Device>,
        (file, offset): (BorrowedFd<'_>, u64),
        (start, length): (*mut u8, usize),
        access: Access,
        address: u64,
    ) -> Result<Self> {
        let Some(register) = device.functions.ibv_reg_dmabuf_mr else {
            return Err(Error::Unusable(
                "libibverbs lacks ibv_reg_dmabuf_mr; install rdma-core 34 or later".into(),
            ));
        };
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let region = unsafe {
            let region =
                register(device.domain.get(), offset, length, address, file.as_raw_fd(), access.bits() as _);
            Owned::new("ibv_reg_dmabuf_mr", region, device.functions.ibv_dereg_mr)
        }?;
        Ok(Self::of_region(device, region, (start, length), access, address))
    }

    fn of_region(
        device: &Arc<Device>,
        region: Owned<ibv_mr>,
        (start, length): (*mut u8, usize),
        access: Access,
        address: u64,
    ) -> Self {
        // SAFETY: the region is alive.
        let ibv_mr { lkey, rkey, .. } = unsafe { *region.get() };
        Self {
            region: Some(region).into(),
            is_revoked: false.into(),
            start: start.addr(),
            length,
            local_key: lkey,
            remote: RemoteAddress { address, key: rkey },
            access,
            device: device.clone(),
        }
    }

    /// The address and the remote key of the first byte.
    pub fn remote(&self) -> RemoteAddress {
        self.remote
    }

    /// Likewise, of the byte that this process has at `pointer`.
    #[inline]
    pub fn remote_of(&self, pointer: *const u8) -> RemoteAddress {
        self.remote.plus(pointer.addr().wrapping_sub(self.start))
    }

    /// Ends the peers' access now, though others still hold this. No transfer of this process may be using it.
    pub fn revoke(&self) {
        self.is_revoked.store(true, Relaxed);
        // A second caller must wait for the first, so the lock is held meanwhile.
        *self.region.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Whether it has been [revoked](Self::revoke).
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Relaxed)
    }

    /// The scatter/gather element for some of the bytes.
    #[inline]
    pub(crate) fn sge(&self, start: *const u8, length: u32) -> ibv_sge {
        ibv_sge { addr: self.remote_of(start).address, length, lkey: self.local_key }
    }

    /// Whether this lets `device` use the `length` bytes at `start` as `access` says.
    pub fn covers(&self, device: &Arc<Device>, start: *const u8, length: usize, access: Access) -> bool {
        let offset = start.addr().wrapping_sub(self.start);
        Arc::ptr_eq(&self.device, device)
            && self.access.contains(access - Access::RELAXED)
            && self.length.checked_sub(offset).is_some_and(|room| length <= room)
    }
}

/// Whether this process may do with all the bytes what `access` needs, if the kernel's list of mappings can be read.
#[cold]
fn is_mapped(start: *const u8, length: usize, access: Access) -> Option<bool> {
    let needed = if access.contains(Access::LOCAL_WRITE) { "rw" } else { "r" };
    let mut next = start.addr();
    for line in String::from_utf8_lossy(&std::fs::read("/proc/self/maps").ok()?).lines() {
        let (range, rights) = line.split_once(' ')?;
        let (from, to) = range.split_once('-')?;
        let range = usize::from_str_radix(from, 16).ok()?..usize::from_str_radix(to, 16).ok()?;
        if range.contains(&next) && rights.starts_with(needed) {
            next = range.end;
        }
    }
    Some(next - start.addr() >= length)
}

struct Mapping {
    start: *mut u8,
    length: usize,
    process: u32,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the mapping is ours, and its last buffer is gone.
            _ = unsafe { mm::munmap(self.start.cast(), self.length) };
        }
    }
}

struct Arena {
    registration: Registration,
    _mapping: Mapping,
}

// SAFETY: the pointer is only used to unmap.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

/// The sole owner of a piece of registered memory. A queue keeps it while the device may use it.
pub(crate) struct Buffer {
    start: *mut u8,
    capacity: u32,
    length: u32,
    arena: Arc<Arena>,
}

// SAFETY: no other value refers to the piece.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Makes `count` buffers of `capacity` bytes, a multiple of 64, under one registration.
    pub fn allocate(device: &Arc<Device>, count: usize, capacity: usize) -> Result<Vec<Self>> {
        let (length, protection) = (count * capacity, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, and the arena drops its registration first. Keeping it from
        // children stops older kernels from moving our pages away from the device at a fork.
        let (start, arena) = unsafe {
            let start = mm::mmap_anonymous(std::ptr::null_mut(), length, protection, MapFlags::PRIVATE);
            let start = start.map_err(Error::system("mmap"))?.cast::<u8>();
            let mapping = Mapping { start, length, process: std::process::id() };
            mm::madvise(start.cast(), length, Advice::LinuxDontFork).map_err(Error::system("madvise"))?;
            let registration =
                Registration::new(device, start, length, Access::LOCAL_WRITE | Access::RELAXED)?;
            (start, Arc::new(Arena { registration, _mapping: mapping }))
        };
        let piece = |index| Self {
            start: start.wrapping_add(index * capacity),
            capacity: capacity as u32,
            length: capacity as u32,
            arena: arena.clone(),
        };
        Ok((0..count).map(piece).collect())
    }

    /// Sets the length, at most to the capacity.
    #[inline]
    pub fn resize(&mut self, length: usize) {
        self.length = length.min(self.capacity as usize) as u32;
    }

    #[inline]
    pub fn sge(&self) -> ibv_sge {
        self.arena.registration.sge(self.start, self.length)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the piece is mapped and ours, and the device has let go of it.
        unsafe { std::slice::from_raw_parts(self.start, self.length as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length as usize) }
    }
}
