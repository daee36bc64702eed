//! The device interface: all that a kind of device memory must supply.
//!
//! Staging, pipelining, sharing between processes and the protocols are written once, against these traits. Every
//! method may be called on any thread, and leaves that thread's current context as it was.

use std::any::Any;
use std::sync::Arc;

use super::MemoryKind;
use super::devices::Device;
use crate::Result;
use crate::sys::fork::Descriptor;

/// Frees or unmaps device memory when the last clone is dropped.
pub(super) type Owner = Arc<dyn Send + Sync>;

/// One copy: its destination, its source and its length.
pub(super) type Transfer = (u64, u64, usize);

/// The allocation that a device pointer lies in.
#[derive(Clone, Copy)]
pub(super) struct Allocation {
    pub kind: MemoryKind,
    pub base: u64,
    /// Absent where the application maps memory itself, so that a buffer may run on into the next mapping.
    pub length: Option<u64>,
}

/// The memory that another process maps through one handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    /// Tells it from all other memory that its process ever has at that address.
    pub id: u64,
    pub base: u64,
    pub length: u64,
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.base + self.length
    }

    pub fn overlaps(&self, address: u64, length: u64) -> bool {
        self.base < address + length && address < self.end()
    }
}

/// A segment's handle, whose meaning is the driver's.
pub(super) struct Export {
    pub kind: u64,
    pub bytes: [u8; 64],
    pub file: Option<Descriptor>,
}

/// A vendor's driver, once it is loaded.
pub(super) trait Driver: Sync {
    /// The allocation at `address`, or `None` for host memory. This creates nothing.
    fn locate(&self, address: u64) -> Option<Allocation>;

    /// Whether `address` is host memory that the driver has pinned.
    fn is_pinned(&self, address: u64) -> bool;

    /// The PCI addresses of the devices that the application has started, or of its only one. This creates nothing.
    fn pci_addresses_in_use(&self) -> Vec<String>;

    /// The segment at `address`, if other processes can map that memory.
    fn segment(&self, address: u64) -> Option<Segment>;

    /// Like `locate`, and also gives the device that copies the allocation, from [`Device::find_or_add`]. Afterwards, the
    /// application's synchronous copies to and from the allocation are over when they return.
    fn resolve(&'static self, address: u64) -> Result<Option<(Allocation, Arc<Device>)>>;

    /// Allocates zeros on the device with this number, or else on the one that the application uses.
    fn allocate(
        &'static self,
        ordinal: Option<u32>,
        kind: MemoryKind,
        length: usize,
    ) -> Result<(Allocation, Arc<Device>, Owner)>;

    /// Waits for the application's stream that produces the memory at `address`, which is `device`'s or else pinned.
    ///
    /// # Safety
    /// `stream` must be a live stream of this driver, or a constant that names a default one.
    unsafe fn await_stream(&'static self, address: u64, device: Option<&Device>, stream: usize)
    -> Result<()>;
}

/// The application's context on one device. The application may destroy it at any time, and all calls then fail.
pub(super) trait DeviceContext: Any + Send + Sync {
    /// Fails once the context has been destroyed, and with it all its pinned memory.
    fn check(&self) -> Result<()>;

    /// A stream that never waits for the application's work.
    fn create_stream(&self) -> Result<Box<dyn Stream>>;

    /// `count` chunks of `size` bytes of pinned host memory.
    fn create_pool(&self, count: u32, size: usize) -> Result<Box<dyn Pool>>;

    /// The segment at `address` and its handle, if other processes can map that memory.
    fn export(&self, address: u64) -> Result<Option<(Segment, Export)>>;

    /// Maps another process's segment, and gives its address here. After `WouldBlock` or `Exhausted`, another try may work.
    fn import(&self, export: &Export, length: usize) -> Result<(u64, Owner)>;

    /// A DMA-BUF of whole pages, if the device makes any.
    fn dma_buf(&self, address: u64, length: usize) -> Result<Option<Descriptor>>;

    /// The device's PCI address, such as `0000:3B:00.0`.
    fn pci_address(&self) -> Result<String>;
}

/// Batches of asynchronous copies that complete in order. Dropping it waits for them.
pub(super) trait Stream: Send {
    /// Starts copies that have no order among themselves. Each end is device memory, or a chunk of a [`Pool`]. After an
    /// error none of them runs.
    ///
    /// # Safety
    /// All ranges must stay valid and unwritten, and the destinations unread, until `poll` has reported the batch.
    unsafe fn submit(&mut self, batch: &[Transfer]) -> Result<()>;

    /// The result of the oldest batch, once the device no longer touches its memory.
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
