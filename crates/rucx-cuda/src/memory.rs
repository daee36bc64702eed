//! GPU memory: what a pointer points at, and allocations of our own.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};

use crate::driver::{Opaque, SUCCESS, call};
use crate::ipc::{AS_DESCRIPTOR, AS_FABRIC};
use crate::{Context, Driver, Result, Segment};

// `CUpointer_attribute`
pub(crate) const CONTEXT: c_uint = 1;
const MEMORY_TYPE: c_uint = 2;
pub(crate) const SYNC_MEMOPS: c_uint = 6;
const BUFFER_ID: c_uint = 7;
const IS_MANAGED: c_uint = 8;
const DEVICE_ORDINAL: c_uint = 9;
const IS_LEGACY_IPC_CAPABLE: c_uint = 10;
const RANGE_START: c_uint = 11;
const RANGE_SIZE: c_uint = 12;
const ALLOWED_HANDLE_TYPES: c_uint = 14;
const MEMPOOL_HANDLE: c_uint = 17;
const MAPPING_SIZE: c_uint = 18;
const MAPPING_BASE: c_uint = 19;
const MEMORY_BLOCK_ID: c_uint = 20;

const MEMORY_TYPE_HOST: u32 = 1;
const MEMORY_TYPE_DEVICE: u32 = 2;
const ATTACH_GLOBAL: c_uint = 1;

/// A kind of memory that is best left to the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The CPU cannot touch it.
    Device,
    /// The driver moves its pages to whoever touches them.
    Managed,
}

/// The allocation that a pointer lies in. For memory that the application maps itself, that is the whole reserved range.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    /// Its kind.
    pub kind: Kind,
    /// Its GPU.
    pub ordinal: u32,
    /// A number that no other allocation of this process ever has.
    pub id: u64,
    /// Its first address.
    pub base: u64,
    /// Its length.
    pub length: usize,
    pub(crate) context: Option<Opaque>,
    pub(crate) is_synchronous: bool,
    has_ipc_handle: bool,
}

impl Allocation {
    /// Whether it ends with its context, as all but pooled and mapped memory does.
    pub fn has_context(&self) -> bool {
        self.context.is_some()
    }
}

impl Driver {
    /// The allocation that `address` lies in, or `None` for host memory, pinned or not. Needs no context.
    pub fn locate(&self, address: u64) -> Option<Allocation> {
        let (mut context, mut memory_type, mut managed, mut ordinal) = (Opaque::default(), 0u32, 0u32, 0u32);
        let (mut id, mut base, mut length, mut synchronous, mut ipc) = (0u64, 0u64, 0usize, 0u32, 0u32);
        let queries = [
            (CONTEXT, (&raw mut context).cast()),
            (MEMORY_TYPE, (&raw mut memory_type).cast()),
            (IS_MANAGED, (&raw mut managed).cast()),
            (DEVICE_ORDINAL, (&raw mut ordinal).cast()),
            (BUFFER_ID, (&raw mut id).cast()),
            (RANGE_START, (&raw mut base).cast()),
            (RANGE_SIZE, (&raw mut length).cast()),
            (SYNC_MEMOPS, (&raw mut synchronous).cast()),
            (IS_LEGACY_IPC_CAPABLE, (&raw mut ipc).cast()),
        ];
        // SAFETY: each place has the type of its attribute.
        let kind = match unsafe { self.query(address, queries) } {
            true if managed != 0 => Kind::Managed,
            true if memory_type == MEMORY_TYPE_DEVICE => Kind::Device,
            // A driver that is not started, or is shutting down, has no memory.
            _ => return None,
        };
        let context = (context != Opaque::default()).then_some(context);
        let (is_synchronous, has_ipc_handle) = (synchronous != 0, ipc != 0);
        Some(Allocation { kind, ordinal, id, base, length, context, is_synchronous, has_ipc_handle })
    }

    /// The segment that `address` lies in, unless no other process could map it. Needs no context.
    pub fn segment(&self, address: u64) -> Option<Segment> {
        let Allocation { id, base, length, has_ipc_handle, .. } =
            self.locate(address).filter(|allocation| allocation.kind == Kind::Device)?;
        if has_ipc_handle {
            return Some(Segment { id, base, length, handle_type: None });
        }
        let (mut allowed, mut pool, mut id, mut base, mut length) = (0u64, 0usize, 0u64, 0u64, 0usize);
        let queries = [
            (ALLOWED_HANDLE_TYPES, (&raw mut allowed).cast()),
            (MEMPOOL_HANDLE, (&raw mut pool).cast()),
            (MEMORY_BLOCK_ID, (&raw mut id).cast()),
            (MAPPING_BASE, (&raw mut base).cast()),
            (MAPPING_SIZE, (&raw mut length).cast()),
        ];
        // SAFETY: each place has room for its attribute.
        let is_mapping = unsafe { self.query(address, queries) } && pool == 0;
        let handle_type =
            [AS_DESCRIPTOR, AS_FABRIC].into_iter().find(|&kind| allowed as c_uint & kind != 0)?;
        // Block ids and buffer ids are counted apart.
        let segment = Segment { id: id | 1 << 63, base, length, handle_type: Some(handle_type) };
        (is_mapping && address.wrapping_sub(base) < length as u64).then_some(segment)
    }

    /// Whether `address` is in host memory that the driver has pinned.
    pub fn is_pinned(&self, address: u64) -> bool {
        let mut memory_type = 0u32;
        // SAFETY: the place has the type of the attribute.
        unsafe { self.query(address, [(MEMORY_TYPE, (&raw mut memory_type).cast())]) };
        memory_type == MEMORY_TYPE_HOST
    }

    /// The id of the allocation at `address`, pinned ones included, or zero.
    pub(crate) fn buffer_id(&self, address: u64) -> u64 {
        let mut id = 0u64;
        // SAFETY: the place has the type of the attribute.
        unsafe { self.query(address, [(BUFFER_ID, (&raw mut id).cast())]) };
        id
    }

    /// Stores attributes of `address`, which is not followed, each in its place. Returns whether the call succeeded.
    ///
    /// # Safety
    /// Each place has room for its attribute.
    pub(crate) unsafe fn query<const N: usize>(
        &self,
        address: u64,
        queries: [(c_uint, *mut c_void); N],
    ) -> bool {
        let (attributes, places) = (queries.map(|query| query.0), queries.map(|query| query.1));
        // SAFETY: by the caller's promise.
        unsafe {
            (self.cuPointerGetAttributes)(N as c_uint, attributes.as_ptr(), places.as_ptr(), address)
                == SUCCESS
        }
    }
}

/// GPU memory that is freed when dropped. Its methods wait for the GPU, so they are not for a progress loop.
pub struct Memory {
    context: Context,
    address: u64,
    length: usize,
}

impl Memory {
    /// Allocates `length` zeroed bytes.
    pub fn new(context: &Context, kind: Kind, length: usize) -> Result<Self> {
        let (mut address, size) = (0, length.max(1));
        // SAFETY: writes one address.
        context.run(|driver| unsafe {
            match kind {
                Kind::Device => call!(driver, cuMemAlloc_v2(&mut address, size)),
                Kind::Managed => call!(driver, cuMemAllocManaged(&mut address, size, ATTACH_GLOBAL)),
            }
        })?;
        let memory = Self { context: context.clone(), address, length };
        // SAFETY: fills what was just allocated.
        memory.finish(|driver| unsafe { call!(driver, cuMemsetD8_v2(address, 0, size)) })?;
        Ok(memory)
    }

    /// Its first address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Copies `bytes` in at `offset`. Panics if they do not fit.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.at(offset, bytes.len());
        // SAFETY: both ranges are valid, and the copy is over when `finish` returns.
        self.finish(|driver| unsafe { call!(driver, cuMemcpy(to, bytes.as_ptr() as u64, bytes.len())) })
    }

    /// Fills `bytes` from `offset` on. Panics if there are too few.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.at(offset, bytes.len());
        // SAFETY: both ranges are valid, and the copy is over when `finish` returns.
        self.finish(|driver| unsafe { call!(driver, cuMemcpy(bytes.as_mut_ptr() as u64, from, bytes.len())) })
    }

    fn at(&self, offset: usize, count: usize) -> u64 {
        let length = self.length;
        assert!(offset <= length && count <= length - offset, "{count} bytes at {offset} exceed {length}");
        self.address + offset as u64
    }

    /// Runs `work` on the default stream and waits: the driver's "synchronous" calls may return early.
    fn finish(&self, work: impl FnOnce(&Driver) -> Result<()>) -> Result<()> {
        self.context.run(|driver| {
            work(driver)?;
            // SAFETY: null names the default stream.
            unsafe { call!(driver, cuStreamSynchronize(Opaque::default())) }
        })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: frees our own allocation.
        self.context.clean_up(|driver| unsafe { call!(driver, cuMemFree_v2(self.address)) });
    }
}
