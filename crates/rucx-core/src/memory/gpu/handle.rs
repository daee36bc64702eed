//! GPU memory as a neighbour names it, in an offer or in a key, and the opening of that.

use std::sync::{Arc, OnceLock};

use foldhash::HashSet;
use rucx_cuda::{Driver, Export, Import, Imports, Kind};

use super::GpuRun;
use super::device::Device;
use crate::codec::Fields;
use crate::sys::random;

/// How many of its neighbours' allocations one device keeps open, and how many of its own it remembers.
const MOST_KEPT: usize = 64;
/// Stands for a handle that the driver would not give. The memory's own process needs none.
const NO_HANDLE: [u8; 64] = [0; 64];

/// One allocation of some process.
#[derive(Clone, Copy)]
pub(crate) struct Handle {
    pub process: u128,
    export: Export,
}

/// A device's memory of handles, since making and opening them is slow.
pub(super) struct Handles {
    /// The newest comes last.
    exported: Vec<Export>,
    imported: Imports,
    /// Processes and their allocations that could not be opened.
    refused: HashSet<(u128, u64)>,
}

impl Default for Handles {
    fn default() -> Self {
        Self { exported: Vec::new(), imported: Imports::new(MOST_KEPT), refused: HashSet::default() }
    }
}

impl Handles {
    pub fn forget(&mut self, process: u128) {
        self.imported.forget(process);
        self.refused.retain(|(refused, _)| *refused != process);
    }
}

/// A forked child cannot use CUDA if its parent has, so it never shares this number.
fn this_process() -> u128 {
    static ID: OnceLock<u128> = OnceLock::new();
    *crate::sys::fork::get_or_init(&ID, || {
        random().map_or_else(|_| std::process::id().into(), u128::from_le_bytes)
    })
}

impl Handle {
    /// One that nobody can open.
    pub const NONE: Self =
        Self { process: 0, export: Export { handle: NO_HANDLE, id: 0, base: 0, length: 0 } };

    pub(crate) fn of(GpuRun { allocation, device, .. }: &GpuRun) -> Self {
        let exported = &mut device.handles.lock().exported;
        let export =
            exported.iter().rfind(|export| export.id == allocation.id).copied().unwrap_or_else(|| {
                let export =
                    (allocation.kind == Kind::Device).then(|| Export::new(&device.context, allocation).ok());
                let (id, base, length) = (allocation.id, allocation.base, allocation.length as u64);
                let export = export.flatten().unwrap_or(Export { handle: NO_HANDLE, id, base, length });
                exported.drain(..exported.len().saturating_sub(MOST_KEPT - 1));
                exported.push(export);
                export
            });
        Self { process: this_process(), export }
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

    /// Where `device` reaches the `length` bytes at their owner's `address`, for as long as the import lives.
    pub(super) fn open(
        &self,
        device: &Device,
        address: u64,
        length: usize,
    ) -> Option<(u64, Option<Arc<Import>>)> {
        if self.process == this_process() {
            let allocation =
                Driver::load().ok()?.locate(address).filter(|found| found.id == self.export.id)?;
            let end = (address - allocation.base).checked_add(length as u64)?;
            return (end <= allocation.length as u64).then_some((address, None));
        }
        let (mut handles, name) = (device.handles.lock(), (self.process, self.export.id));
        if !self.may_open() || handles.refused.contains(&name) {
            return None;
        }
        match handles.imported.open(&device.context, self.process, &self.export) {
            Ok(import) => Some((import.translate(address, length)?, Some(import))),
            Err(error) => {
                tracing::debug!("a neighbour's GPU memory will pass through the host's: {error}");
                if handles.refused.len() >= MOST_KEPT {
                    handles.refused.clear();
                }
                handles.refused.insert(name);
                None
            }
        }
    }
}
