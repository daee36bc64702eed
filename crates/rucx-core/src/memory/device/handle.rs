//! IPC handles: how a same-host peer names device memory, in an RTS or in a key, and how we map it.

use std::sync::OnceLock;

use foldhash::HashSet;

use super::GpuRun;
use super::devices::Device;
use super::driver::{Allocation, Export, Owner};
use crate::codec::Fields;
use crate::sys::{fork, random};

/// How many of its peers' allocations one device keeps mapped, and how many of its own handles it remembers.
pub(super) const CACHED_HANDLES: usize = 64;
/// Stands for a handle that the driver would not give. The memory's own process needs none.
const NO_HANDLE: [u8; 64] = [0; 64];

/// One allocation of some process.
#[derive(Clone, Copy)]
pub(crate) struct Handle {
    pub process: u128,
    export: Export,
}

/// What one device remembers, since making a handle is slow, and so is failing to open one.
#[derive(Default)]
pub(super) struct HandleCache {
    /// The newest comes last.
    exported: Vec<Export>,
    /// The processes and ids of allocations that could not be mapped.
    refused: HashSet<(u128, u64)>,
}

impl HandleCache {
    pub fn forget(&mut self, process: u128) {
        self.refused.retain(|(refused, _)| *refused != process);
    }
}

/// Random, since pids repeat across containers. A forked child cannot use a driver that its parent has started,
/// so it never shares this number.
fn this_process() -> u128 {
    static ID: OnceLock<u128> = OnceLock::new();
    *fork::get_or_init(&ID, || random().map_or_else(|_| std::process::id().into(), u128::from_le_bytes))
}

/// The offset of the `length` bytes at `address` in the `size` bytes at `base`, if they are inside.
fn offset_in(base: u64, size: u64, address: u64, length: usize) -> Option<u64> {
    let offset = address.checked_sub(base)?;
    (offset.checked_add(length as u64)? <= size).then_some(offset)
}

impl Handle {
    /// One that nobody can open.
    pub const NONE: Self =
        Self { process: 0, export: Export { handle: NO_HANDLE, id: 0, base: 0, length: 0 } };

    pub fn of(GpuRun { allocation, device, .. }: &GpuRun) -> Self {
        let (process, exported) = (this_process(), &mut device.handles.lock().exported);
        let Allocation { id, base, length, .. } = *allocation;
        if let Some(&export) = exported.iter().rfind(|export| export.id == id) {
            return Self { process, export };
        }
        let export =
            Export { handle: device.context.export(allocation).unwrap_or(NO_HANDLE), id, base, length };
        if exported.len() == CACHED_HANDLES {
            exported.remove(0);
        }
        exported.push(export);
        Self { process, export }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let Export { handle, id, base, length } = self.export;
        [&self.process.to_le_bytes(), [id, base, length].map(u64::to_le_bytes).as_flattened(), &handle]
            .concat()
    }

    pub fn decode(fields: &mut Fields<'_>) -> Option<Self> {
        let process = u128::from_le_bytes(fields.array()?);
        let (id, base, length, handle) = (fields.u64()?, fields.u64()?, fields.u64()?, fields.array()?);
        Some(Self { process, export: Export { handle, id, base, length } })
    }

    /// Whether it is worth trying to open.
    pub fn may_open(&self) -> bool {
        self.export.handle != NO_HANDLE || self.process == this_process()
    }

    /// Where `device` finds the `length` bytes at their owner's `address`, for as long as the second value lives.
    pub(super) fn open(&self, device: &Device, address: u64, length: usize) -> Option<(u64, Option<Owner>)> {
        // A process cannot import its own handles, and has no need to.
        if self.process == this_process() {
            let allocation = device.driver.locate(address).filter(|found| found.id == self.export.id)?;
            return offset_in(allocation.base, allocation.length, address, length).map(|_| (address, None));
        }
        let (refused, name) = (&mut device.handles.lock().refused, (self.process, self.export.id));
        if !self.may_open() || refused.contains(&name) {
            return None;
        }
        match device.context.import(self.process, &self.export) {
            Ok((base, import)) => {
                let offset = offset_in(self.export.base, self.export.length, address, length)?;
                Some((base.checked_add(offset)?, Some(import)))
            }
            Err(error) => {
                tracing::debug!("a same-host peer's GPU memory will be staged through the host's: {error}");
                if refused.len() >= CACHED_HANDLES {
                    refused.clear();
                }
                refused.insert(name);
                None
            }
        }
    }
}
