//! Device memory shared with the other processes of one host, and with RDMA devices.
//!
//! `cuMemAlloc`'s memory has IPC handles. Memory that the application maps itself, as PyTorch's expandable segments and
//! vLLM's allocator do, is shared one physical allocation at a time, by the type of handle that its creator asked for.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::context::Relaxed;
use crate::driver::{AccessDescription, IpcHandle, call};
use crate::{Context, Driver, Result};

const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
const LOCATION_DEVICE: c_uint = 1;
const READ_WRITE: c_uint = 3;
const DMA_BUF_SUPPORTED: c_uint = 124;
const RANGE_AS_DMA_BUF: c_uint = 1;

// `CUmemAllocationHandleType`
pub(crate) const AS_DESCRIPTOR: c_uint = 1;
pub(crate) const AS_FABRIC: c_uint = 8;

/// The memory that one handle shares: an allocation, or one mapping within a reserved range.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// No other memory that this process ever has at the same address has this number.
    pub id: u64,
    /// Its first address.
    pub base: u64,
    /// Its length.
    pub length: usize,
    /// How a mapping is exported. `cuMemAlloc`'s memory has none.
    pub(crate) handle_type: Option<c_uint>,
}

/// What another process needs to map a [`Segment`].
pub enum Handle<File> {
    /// A `CUipcMemHandle`.
    Ipc([u8; 64]),
    /// A descriptor of a physical allocation.
    Descriptor(File),
    /// A `CUmemFabricHandle`.
    Fabric([u8; 64]),
}

/// Another process's segment, mapped here until this is dropped.
pub struct Import {
    address: u64,
    way: Way,
}

enum Way {
    Ipc(Context),
    Mapped { _mapping: Mapping },
}

impl Context {
    /// Exports a segment of this context's memory.
    pub fn export(&self, segment: &Segment) -> Result<Handle<OwnedFd>> {
        let (mut bytes, mut descriptor) = (IpcHandle([0; 64]), -1 as c_int);
        // SAFETY: each call writes one handle of the type that it is asked for. A new descriptor is ours alone.
        self.run(|driver| unsafe {
            let Some(handle_type) = segment.handle_type else {
                return call!(driver, cuIpcGetMemHandle(&mut bytes, segment.base))
                    .map(|()| Handle::Ipc(bytes.0));
            };
            let start = segment.base as *mut c_void;
            let physical =
                Physical::new(driver, |handle| call!(driver, cuMemRetainAllocationHandle(handle, start)))?;
            if handle_type == AS_FABRIC {
                physical.export((&raw mut bytes).cast(), handle_type).map(|()| Handle::Fabric(bytes.0))
            } else {
                physical.export((&raw mut descriptor).cast(), handle_type)?;
                Ok(Handle::Descriptor(OwnedFd::from_raw_fd(descriptor)))
            }
        })
    }

    /// Maps the `length` bytes that another process has exported, for this context's GPU to read and write.
    pub fn import(&self, handle: &Handle<BorrowedFd<'_>>, length: usize) -> Result<Import> {
        self.run(|driver| {
            let (shareable, handle_type) = match handle {
                Handle::Ipc(bytes) => {
                    let (mut address, handle) = (0, IpcHandle(*bytes));
                    // SAFETY: writes one address. The driver checks the handle.
                    unsafe {
                        call!(driver, cuIpcOpenMemHandle_v2(&mut address, handle, LAZY_ENABLE_PEER_ACCESS))
                    }?;
                    return Ok(Import { address, way: Way::Ipc(self.clone()) });
                }
                Handle::Descriptor(file) => (file.as_raw_fd() as usize as *mut c_void, AS_DESCRIPTOR),
                Handle::Fabric(bytes) => (bytes.as_ptr().cast_mut().cast(), AS_FABRIC),
            };
            // SAFETY: writes one handle, and only reads the other.
            let physical = Physical::new(driver, |handle| unsafe {
                call!(driver, cuMemImportFromShareableHandle(handle, shareable, handle_type))
            })?;
            let mapping = Mapping::new(&physical, length, self.ordinal())?;
            Ok(Import { address: mapping.address, way: Way::Mapped { _mapping: mapping } })
        })
    }

    /// A DMA-BUF of whole pages of this context's memory, or `None` if the GPU or its kernel module makes none.
    pub fn dma_buf(&self, address: u64, length: usize) -> Result<Option<OwnedFd>> {
        self.run(|driver| {
            let (device, mut is_supported, mut descriptor) = (driver.device(self.ordinal())?, 0, -1 as c_int);
            // SAFETY: each call writes one integer. A new descriptor is ours alone.
            unsafe {
                // A driver that does not know the attribute fails, and leaves the zero.
                (driver.cuDeviceGetAttribute)(&mut is_supported, DMA_BUF_SUPPORTED, device);
                if is_supported == 0 {
                    return Ok(None);
                }
                let place = (&raw mut descriptor).cast();
                call!(driver, cuMemGetHandleForAddressRange(place, address, length, RANGE_AS_DMA_BUF, 0))?;
                Ok(Some(OwnedFd::from_raw_fd(descriptor)))
            }
        })
    }
}

impl Import {
    /// Where the segment's first byte lies here.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Way::Ipc(context) = &self.way {
            // SAFETY: closes our own mapping.
            context.clean_up(|driver| unsafe { call!(driver, cuIpcCloseMemHandle(self.address)) });
        }
    }
}

/// One reference to a physical allocation.
struct Physical(&'static Driver, u64);

impl Physical {
    fn new(driver: &'static Driver, get: impl FnOnce(&mut u64) -> Result<()>) -> Result<Self> {
        let mut handle = 0;
        get(&mut handle).map(|()| Self(driver, handle))
    }

    /// # Safety
    /// `place` has room for a handle of that type.
    unsafe fn export(&self, place: *mut c_void, handle_type: c_uint) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { call!(self.0, cuMemExportToShareableHandle(place, self.1, handle_type, 0)) }
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: gives back our own reference. A mapping has another.
        unsafe { (self.0.cuMemRelease)(self.1) };
    }
}

/// Addresses that we have reserved for a physical allocation. They belong to the process, and outlive any context.
struct Mapping {
    driver: &'static Driver,
    address: u64,
    length: usize,
    is_mapped: bool,
}

impl Mapping {
    fn new(&Physical(driver, handle): &Physical, length: usize, ordinal: u32) -> Result<Self> {
        // The length is a multiple of the allocation's granularity, and so then is the address.
        let (mut address, alignment) = (0, 1 << length.trailing_zeros().min(29));
        let access = AccessDescription { location: [LOCATION_DEVICE, ordinal], flags: READ_WRITE };
        // SAFETY: the first call writes one address, and the others concern only what that has reserved.
        unsafe {
            call!(driver, cuMemAddressReserve(&mut address, length, alignment, 0, 0))?;
            let mut mapping = Self { driver, address, length, is_mapped: false };
            call!(driver, cuMemMap(address, length, 0, handle, 0))?;
            mapping.is_mapped = true;
            call!(driver, cuMemSetAccess(address, length, &access, 1)).map(|()| mapping)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let _relaxed = Relaxed::enter(self.driver);
        // SAFETY: undoes `new`.
        unsafe {
            if self.is_mapped {
                (self.driver.cuMemUnmap)(self.address, self.length);
            }
            (self.driver.cuMemAddressFree)(self.address, self.length);
        }
    }
}
