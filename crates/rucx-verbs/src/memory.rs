//! Registered memory: a caller's, and the buffers that messages are sent from and received into.
//!
//! Nothing is cached by address, so unmapping memory cannot leave a stale registration behind.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::device::{Device, Owned};
use crate::ffi::*;
use crate::{Error, Result};

/// What a device may do with registered memory, besides reading it for this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub(crate) u32);

impl Access {
    /// Nothing more.
    pub const LOCAL_READ: Self = Self(0);
    /// Write it for this process.
    pub const LOCAL_WRITE: Self = Self(IBV_ACCESS_LOCAL_WRITE);
    /// Let peers read it.
    pub const REMOTE_READ: Self = Self(IBV_ACCESS_REMOTE_READ);
    /// Let peers write it.
    pub const REMOTE_WRITE: Self = Self(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    /// Let peers run atomics on it.
    pub const REMOTE_ATOMIC: Self = Self(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
}

impl std::ops::BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Memory that is pinned for one device. Once this is dropped, the device no longer touches it.
pub struct Registration {
    region: Owned<ibv_mr>,
    access: Access,
    device: Arc<Device>,
}

impl Registration {
    /// Registers `length` bytes at `start`.
    ///
    /// # Safety
    /// Until the result is dropped, the memory stays mapped and may be accessed as `access` says.
    pub unsafe fn new(device: &Arc<Device>, start: *mut u8, length: usize, access: Access) -> Result<Self> {
        let functions = device.functions;
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let region = unsafe {
            let region = (functions.ibv_reg_mr)(device.domain.get(), start.cast(), length, access.0);
            Owned::new("ibv_reg_mr", region, functions.ibv_dereg_mr).map_err(Error::pinning)?
        };
        Ok(Self { region, access, device: device.clone() })
    }

    #[inline]
    fn fields(&self) -> &ibv_mr {
        // SAFETY: the region is alive, and its fields do not change.
        unsafe { &*self.region.get() }
    }

    /// What a peer presents to reach the memory.
    pub fn remote_key(&self) -> u32 {
        self.fields().rkey
    }

    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.fields().lkey
    }

    /// Whether this lets `device` use the `length` bytes at `start` as `access` says.
    pub fn covers(&self, device: &Arc<Device>, start: *const u8, length: usize, access: Access) -> bool {
        let offset = start.addr().wrapping_sub(self.fields().addr.addr());
        Arc::ptr_eq(&self.device, device)
            && self.access | access == self.access
            && self.fields().length.checked_sub(offset).is_some_and(|room| length <= room)
    }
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
            let registration = Registration::new(device, start, length, Access::LOCAL_WRITE)?;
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
    pub fn piece(&self) -> ibv_sge {
        ibv_sge { addr: self.start as u64, length: self.length, lkey: self.arena.registration.local_key() }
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
