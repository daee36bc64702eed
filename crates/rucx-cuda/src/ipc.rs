//! Device memory shared between the processes of one host.
//!
//! Opening a handle is slow, so opened ones are kept. They are found by buffer id and never by address: the
//! exporter may free a buffer and get a new one in the same place.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::sync::Arc;

use crate::driver::{IpcHandle, call};
use crate::{Allocation, Context, Result};

const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

/// What another process needs to open an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Export {
    /// The driver's handle.
    pub handle: [u8; 64],
    /// The allocation's buffer id in its own process.
    pub id: u64,
    /// Its first address there.
    pub base: u64,
    /// Its length.
    pub length: u64,
}

impl Export {
    /// Exports `allocation`, which `context` owns. The driver refuses managed, pooled and mapped memory.
    pub fn new(context: &Context, allocation: &Allocation) -> Result<Self> {
        let Allocation { id, base, length, .. } = *allocation;
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: writes one handle.
        context.run(|driver| unsafe { call!(driver, cuIpcGetMemHandle(&mut handle, base)) })?;
        Ok(Self { handle: handle.0, id, base, length: length as u64 })
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.base < other.base.saturating_add(other.length)
            && other.base < self.base.saturating_add(self.length)
    }
}

/// Another process's allocation, mapped here until this is dropped.
pub struct Import {
    context: Context,
    exporter: u128,
    export: Export,
    address: u64,
}

impl Import {
    /// Where the `length` bytes at the exporter's `address` lie here, if they are inside the allocation.
    pub fn translate(&self, address: u64, length: usize) -> Option<u64> {
        let offset = address.checked_sub(self.export.base)?;
        (offset.checked_add(length as u64)? <= self.export.length)
            .then_some(self.address.checked_add(offset)?)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        // SAFETY: closes our own mapping.
        self.context.clean_up(|driver| unsafe { call!(driver, cuIpcCloseMemHandle(self.address)) });
    }
}

/// The allocations opened most recently. An open one keeps its memory in use even after its exporter has
/// freed it, so their number is bounded.
pub struct Imports {
    /// The most recently used comes last.
    open: Vec<Arc<Import>>,
    limit: usize,
}

impl Imports {
    /// Keeps at most `limit` open, besides those still in use.
    pub fn new(limit: usize) -> Self {
        Self { open: Vec::new(), limit }
    }

    /// Maps `export` into `context`, or finds it mapped. `exporter` is any number unique to its process.
    pub fn open(&mut self, context: &Context, exporter: u128, export: &Export) -> Result<Arc<Import>> {
        let same = |open: &Arc<Import>| open.exporter == exporter && open.export.id == export.id;
        let import = match self.open.iter().rposition(|open| same(open) && open.context.is(context)) {
            Some(index) => self.open.remove(index),
            None => {
                // What lay there before has been freed, and the driver may refuse to map both.
                self.open
                    .retain(|open| open.exporter != exporter || same(open) || !open.export.overlaps(export));
                let mut address = 0;
                // SAFETY: writes one address. The driver checks the handle.
                context.run(|driver| unsafe {
                    let handle = IpcHandle(export.handle);
                    call!(driver, cuIpcOpenMemHandle_v2(&mut address, handle, LAZY_ENABLE_PEER_ACCESS))
                })?;
                Arc::new(Import { context: context.clone(), exporter, export: *export, address })
            }
        };
        self.open.push(import.clone());
        self.open.drain(..self.open.len().saturating_sub(self.limit));
        Ok(import)
    }

    /// Closes all that `exporter` exported, each as soon as it is out of use.
    pub fn forget(&mut self, exporter: u128) {
        self.open.retain(|open| open.exporter != exporter);
    }
}
