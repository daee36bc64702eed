//! The device interface: all that a kind of device memory must supply.
//!
//! Staging, pipelining, the caches of IPC handles and the protocols are written once, against these traits. Every
//! method may be called on any thread, and leaves that thread's current context as it was.

use std::any::Any;
use std::sync::Arc;

use super::MemoryKind;
use super::devices::Device;
use crate::Result;

/// Frees or unmaps device memory when the last clone is dropped.
pub(super) type Owner = Arc<dyn Send + Sync>;

/// The allocation that a device pointer lies in.
#[derive(Clone, Copy)]
pub(super) struct Allocation {
    pub kind: MemoryKind,
    /// Never reused within a process, unlike the address.
    pub id: u64,
    pub base: u64,
    pub length: u64,
}

/// An allocation as another process opens it.
#[derive(Clone, Copy)]
pub(super) struct Export {
    /// The driver's IPC handle.
    pub handle: [u8; 64],
    pub id: u64,
    pub base: u64,
    pub length: u64,
}

/// A vendor's driver, once it is loaded.
pub(super) trait Driver: Sync {
    /// The allocation at `address`, or `None` for host memory. This creates nothing.
    fn locate(&self, address: u64) -> Option<Allocation>;

    /// Whether `address` is host memory that the driver has pinned.
    fn is_pinned(&self, address: u64) -> bool;

    /// Like `locate`, and also gives the device that copies the allocation, from [`Device::find_or_add`].
    fn resolve(&'static self, address: u64) -> Result<Option<(Allocation, Arc<Device>)>>;

    /// Allocates zeros on the device with this number, or else on the thread's current one.
    fn allocate(
        &'static self,
        ordinal: Option<u32>,
        kind: MemoryKind,
        length: usize,
    ) -> Result<(Allocation, Arc<Device>, Owner)>;
}

/// The application's context on one device. The application may destroy it at any time, and all calls then fail.
pub(super) trait DeviceContext: Any + Send + Sync {
    /// Fails once the context has been destroyed, and with it all its pinned memory.
    fn check(&self) -> Result<()>;

    /// A stream that never waits for the application's work.
    fn create_stream(&self) -> Result<Box<dyn Stream>>;

    /// `count` chunks of `size` bytes of pinned host memory.
    fn create_pool(&self, count: u32, size: usize) -> Result<Box<dyn Pool>>;

    /// Waits for one of the application's streams.
    ///
    /// # Safety
    /// `stream` must be a live stream of this driver, or a constant that names a default one.
    unsafe fn synchronize(&self, stream: usize) -> Result<()>;

    /// An IPC handle, if the driver gives one for this kind of allocation.
    fn export(&self, allocation: &Allocation) -> Option<[u8; 64]>;

    /// Maps another process's allocation, or finds it mapped, and gives the address of its base here.
    fn import(&self, process: u128, export: &Export) -> Result<(u64, Owner)>;

    /// Unmaps what was imported from `process`, each allocation once it is out of use.
    fn close_imports(&self, process: u128);
}

/// Asynchronous copies that complete in order. Dropping it waits for them.
pub(super) trait Stream: Send {
    /// Starts a copy. Each end is device memory, or a chunk of a [`Pool`].
    ///
    /// # Safety
    /// Both ranges must stay valid and unwritten, and `to` unread, until `poll` has reported the copy.
    unsafe fn copy(&mut self, to: u64, from: u64, length: usize) -> Result<()>;

    /// The result of the oldest copy, once the device no longer touches its memory.
    fn poll(&mut self) -> Option<Result<()>>;
}

/// A fixed number of chunks of pinned host memory.
pub(super) trait Pool: Send {
    fn available(&self) -> usize;

    fn take(&mut self) -> Option<Box<dyn Chunk>>;
}

/// Sole use of one chunk, which returns to its pool when this is dropped.
pub(super) trait Chunk: Send {
    fn address(&self) -> u64;
}
