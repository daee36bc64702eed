//! The target's side of one region: the checked puts, gets and atomics that its workers apply.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::access_lock::AccessLock;
use super::device::GpuRun;
use super::{Access, Atomic, Denial, Extent, Registration, racy};
use crate::sys::fork::Descriptor;
use crate::sys::process::{List, Process, Source};

pub(crate) struct Region {
    pub extent: Extent,
    /// The extent as same-host peers check it before they copy. The id becomes 0 when the region closes.
    pub(super) record: [AtomicU64; 4],
    pub lock: AccessLock,
    /// Safe Rust may race with accesses. Any other owner has promised that none overlaps a write.
    pub may_race: AtomicBool,
    /// What same-host peers map, if the library allocated the memory.
    pub file: Option<Descriptor>,
    /// Present if the memory is a GPU's, which only a [window](Region::window) reaches.
    pub gpu: Option<GpuRun>,
    /// Present if the context has RDMA connections.
    pub registration: Option<Arc<dyn Registration>>,
}

impl Region {
    /// # Safety
    /// The extent's memory must be valid, for what its access allows, until the region is closed.
    pub(crate) unsafe fn new(
        extent: Extent,
        file: Option<Descriptor>,
        gpu: Option<GpuRun>,
        registration: Option<Arc<dyn Registration>>,
    ) -> Self {
        let (record, may_race) = (extent.words().map(AtomicU64::new), AtomicBool::new(false));
        Self { extent, record, lock: AccessLock::new(), may_race, file, gpu, registration }
    }

    pub(crate) fn record_address(&self) -> u64 {
        self.record.as_ptr() as u64
    }

    pub fn is_open(&self) -> bool {
        self.record[0].load(SeqCst) != 0
    }

    /// Runs `body` on the address of the byte at `offset`, and keeps the region open meanwhile.
    pub(super) fn with_pointer<R>(
        &self,
        offset: usize,
        body: impl FnOnce(NonNull<u8>) -> R,
    ) -> Result<R, Denial> {
        if self.gpu.is_some() {
            return Err(Denial::OnGpu);
        }
        self.while_open(|| body(self.pointer(offset)))
    }

    pub(super) fn pointer(&self, offset: usize) -> NonNull<u8> {
        NonNull::new((self.extent.address as usize + offset) as *mut u8).unwrap_or(NonNull::dangling())
    }

    #[inline]
    pub(crate) fn while_open<R>(&self, body: impl FnOnce() -> R) -> Result<R, Denial> {
        // Locked before the check, so that a close either is seen or waits for us.
        let _guard = self.lock.shared();
        self.is_open().then(body).ok_or(Denial::Unknown)
    }

    pub fn get(&self, address: u64, room: &mut [u8]) -> Result<(), Denial> {
        let offset = self.extent.locate(address, room.len(), Access::ReadOnly)?;
        // SAFETY: the bytes are inside the region, which is open, and of which no slice exists.
        self.with_pointer(offset, |start| unsafe {
            racy::copy(room.as_mut_ptr(), start.as_ptr(), room.len())
        })
    }

    #[inline]
    pub fn put(&self, address: u64, bytes: &[u8]) -> Result<(), Denial> {
        let offset = self.extent.locate(address, bytes.len(), Access::WriteOnly)?;
        // SAFETY: as in `get`, and the region's owner expects peers to write.
        self.with_pointer(offset, |start| unsafe { racy::copy(start.as_ptr(), bytes.as_ptr(), bytes.len()) })
    }

    /// Does a same-host peer's puts or gets for it, in one cross-memory call. Each is an address in that process and a
    /// run of the region.
    pub fn copy_for(
        &self,
        (process, list): (Process, List<'_>),
        is_put: bool,
        blocks: impl Iterator<Item = (u64, Source)> + Clone,
    ) -> Result<io::Result<()>, Denial> {
        let wanted = if is_put { Access::WriteOnly } else { Access::ReadOnly };
        blocks
            .clone()
            .try_for_each(|(_, run)| self.extent.locate(run.address, run.length, wanted).map(drop))?;
        // SAFETY: the runs are inside the region, which is open and lets peers do this, and of which no slice exists.
        self.with_pointer(0, |_| unsafe { process.copy_listed(list, is_put, blocks) })
    }

    pub fn atomic(&self, address: u64, atomic: Atomic) -> Result<u64, Denial> {
        let offset = atomic.locate(&self.extent, address)?;
        // A device's atomics are not atomic with respect to the CPU's, so all go to one or the other.
        if let Some(registration) = &self.registration
            && registration.has_device_domain()
        {
            return self.with_pointer(offset, |_| registration.atomic(address, atomic))?;
        }
        // SAFETY: the word is aligned and inside the region, which is open.
        self.with_pointer(offset, |word| unsafe { atomic.apply(word) })
    }
}
