//! GPU memory: what a pointer points at, and allocations of our own.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};

use crate::driver::{Handle, SUCCESS, call};
use crate::{Context, Driver, Result};

// `CUpointer_attribute`
const CONTEXT: c_uint = 1;
const MEMORY_TYPE: c_uint = 2;
const SYNC_MEMOPS: c_uint = 6;
const BUFFER_ID: c_uint = 7;
const IS_MANAGED: c_uint = 8;
const DEVICE_ORDINAL: c_uint = 9;
const RANGE_START: c_uint = 11;
const RANGE_SIZE: c_uint = 12;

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

/// The allocation that a pointer lies in.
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
    pub(crate) context: Option<Handle>,
    is_synchronous: bool,
}

impl Allocation {
    /// Has the driver's "synchronous" copies and fills of it really end before they return, where it can.
    pub fn make_synchronous(&self, context: &Context) {
        if !self.is_synchronous && self.kind == Kind::Device && self.context.is_some() {
            let yes: *const c_uint = &1;
            // SAFETY: the value has the type of the attribute.
            let _ = context.run(|driver| unsafe {
                call!(driver, cuPointerSetAttribute(yes.cast(), SYNC_MEMOPS, self.base))
            });
        }
    }
}

impl Driver {
    /// The allocation that `address` lies in, or `None` for host memory, pinned or not. Needs no context.
    pub fn locate(&self, address: u64) -> Option<Allocation> {
        let (mut context, mut memory_type, mut managed, mut ordinal) = (Handle::default(), 0u32, 0u32, 0u32);
        let (mut id, mut base, mut length, mut synchronous) = (0u64, 0u64, 0usize, 0u32);
        let queries: [(c_uint, *mut c_void); 8] = [
            (CONTEXT, (&raw mut context).cast()),
            (MEMORY_TYPE, (&raw mut memory_type).cast()),
            (IS_MANAGED, (&raw mut managed).cast()),
            (DEVICE_ORDINAL, (&raw mut ordinal).cast()),
            (BUFFER_ID, (&raw mut id).cast()),
            (RANGE_START, (&raw mut base).cast()),
            (RANGE_SIZE, (&raw mut length).cast()),
            (SYNC_MEMOPS, (&raw mut synchronous).cast()),
        ];
        let (attributes, places) = (queries.map(|query| query.0), queries.map(|query| query.1));
        // SAFETY: each place has the type of its attribute. The address is not followed.
        let code = unsafe { (self.cuPointerGetAttributes)(8, attributes.as_ptr(), places.as_ptr(), address) };
        let kind = match code {
            SUCCESS if managed != 0 => Kind::Managed,
            SUCCESS if memory_type == MEMORY_TYPE_DEVICE => Kind::Device,
            // A driver that is not started, or is shutting down, has no memory.
            _ => return None,
        };
        let context = (context != Handle::default()).then_some(context);
        Some(Allocation { kind, ordinal, id, base, length, context, is_synchronous: synchronous != 0 })
    }

    /// Whether `address` is in host memory that the driver has pinned.
    pub fn is_pinned(&self, address: u64) -> bool {
        let mut memory_type = 0u32;
        // SAFETY: the place has the type of the attribute. The address is not followed.
        unsafe { (self.cuPointerGetAttributes)(1, &MEMORY_TYPE, &(&raw mut memory_type).cast(), address) };
        memory_type == MEMORY_TYPE_HOST
    }

    /// The id of the allocation at `address`, pinned ones included, or zero.
    pub(crate) fn buffer_id(&self, address: u64) -> u64 {
        let mut id = 0u64;
        // SAFETY: the place has the type of the attribute. The address is not followed.
        unsafe { (self.cuPointerGetAttributes)(1, &BUFFER_ID, &(&raw mut id).cast(), address) };
        id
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
            unsafe { call!(driver, cuStreamSynchronize(Handle::default())) }
        })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: frees our own allocation.
        self.context.clean_up(|driver| unsafe { call!(driver, cuMemFree_v2(self.address)) });
    }
}
