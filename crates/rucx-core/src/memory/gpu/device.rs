//! The CUDA contexts that buffers have been seen in, each with a copier that the whole process shares.
//!
//! They are kept for as long as any of our own contexts lives. Any thread may move their copies on.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

pub(super) use rucx_cuda::Allocation;
use rucx_cuda::{Driver, Kind, Memory};
use rustix_futex_sync::{Mutex, RwLock};

use super::copier::Copier;
use super::handle::Handles;
use super::{GpuRun, MemoryKind, check_allowed};
use crate::sys::fork::{self, Birth, PerProcess};
use crate::sys::spawn_without_signals;
use crate::{Config, Error, ErrorKind, Result};

const SWEEP: Duration = Duration::from_millis(2);
/// After this many sweeps with nothing to do, the sweeping thread ends.
const IDLE_SWEEPS: u32 = 50;

static DEVICES: PerProcess<RwLock<Vec<Arc<Device>>>> = PerProcess::new();
static IN_USE: AtomicBool = AtomicBool::new(false);
static TENANTS: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Device {
    pub context: rucx_cuda::Context,
    pub copier: Mutex<Copier>,
    pub handles: Mutex<Handles>,
    is_swept: AtomicBool,
}

impl Device {
    /// The allocation's device. A new one takes the `context` that this gives.
    fn of(
        allocation: &Allocation,
        context: impl FnOnce() -> rucx_cuda::Result<rucx_cuda::Context>,
    ) -> Result<Arc<Self>> {
        let find = |devices: &[Arc<Self>]| {
            devices
                .iter()
                .find(|device| device.context.owns(allocation) && device.context.is_alive())
                .cloned()
        };
        if let Some(device) = find(&DEVICES.get().read()) {
            return Ok(device);
        }
        let mut devices = DEVICES.get().write();
        if let Some(device) = find(&devices) {
            return Ok(device);
        }
        devices.retain(|device| device.context.is_alive() || !device.copier.lock().advance());
        let context = context()?;
        let (copier, handles) = (Mutex::new(Copier::new(&context)?), Mutex::default());
        let device = Arc::new(Self { context, copier, handles, is_swept: AtomicBool::new(false) });
        devices.push(device.clone());
        IN_USE.store(true, Relaxed);
        Ok(device)
    }

    /// Has the running copies seen to their end even if no worker makes progress, as a peer may wait for that.
    pub fn sweep(self: &Arc<Self>) {
        if self.is_swept.swap(true, SeqCst) {
            return;
        }
        let device = Arc::downgrade(self);
        let sweeper = spawn_without_signals("rucx-gpu", move || {
            let mut idle = 0;
            loop {
                std::thread::sleep(SWEEP);
                let Some(device) = device.upgrade() else { return };
                let mut copier = device.copier.lock();
                idle = if copier.advance() { idle + 1 } else { 0 };
                if idle > IDLE_SWEEPS {
                    // Under the lock, so that whoever starts the next copy sees it.
                    return device.is_swept.store(false, SeqCst);
                }
            }
        });
        self.is_swept.fetch_and(sweeper.is_ok(), SeqCst);
    }
}

/// Whether this process has ever had a GPU buffer.
#[inline(always)]
pub(crate) fn is_in_use() -> bool {
    IN_USE.load(Relaxed)
}

/// Whether it has one still. A forked child has none of its parent's.
pub(super) fn has_devices() -> bool {
    !DEVICES.get().read().is_empty()
}

/// Moves every copy on.
pub(crate) fn advance() {
    DEVICES.get().read().iter().filter_map(|device| device.copier.try_lock()).for_each(|mut copier| {
        copier.advance();
    });
}

/// Waits for every copy that has been asked for so far.
pub(crate) fn drain() {
    let devices = DEVICES.get().read().clone();
    for device in devices {
        let receipts = device.copier.lock().receipts();
        while !receipts.iter().all(|receipt| receipt.is_over()) {
            device.copier.lock().advance();
            std::thread::yield_now();
        }
    }
}

/// Closes what we have opened of a process's memory, so that it can be freed.
pub(crate) fn forget(process: u128) {
    DEVICES.get().read().iter().for_each(|device| device.handles.lock().forget(process));
}

/// A context's share in the devices. The last one frees their streams and pinned memory.
pub(crate) struct Tenant(Birth);

impl Tenant {
    pub fn new() -> Self {
        TENANTS.fetch_add(1, SeqCst);
        Self(Birth::now())
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        if !self.0.is_inherited() && TENANTS.fetch_sub(1, SeqCst) == 1 && is_in_use() {
            let mut devices = DEVICES.get().write();
            if TENANTS.load(SeqCst) == 0 {
                devices.clear();
            }
        }
    }
}

/// Tells GPU memory from the host's, and asks the driver only if the process has loaded it.
#[derive(Default)]
pub struct Watch(rucx_cuda::Watch);

impl Watch {
    /// Whether all memory is certainly the host's.
    #[inline(always)]
    pub fn is_quiet(&self) -> bool {
        self.0.is_quiet()
    }

    #[inline]
    fn driver(&mut self) -> Option<&'static Driver> {
        self.0.driver_within(|ask| fork::postpone(ask))
    }

    /// The run at `address`, if that is GPU memory.
    pub fn detect(
        &mut self,
        config: &impl AsRef<Config>,
        address: u64,
        length: usize,
    ) -> Result<Option<GpuRun>> {
        let Some(driver) = self.driver().filter(|_| length > 0) else { return Ok(None) };
        let Some(allocation) = driver.locate(address) else { return Ok(None) };
        match check_allowed(config) {
            Ok(()) => run_in(driver, allocation, address, length).map(Some),
            Err(_) if allocation.kind == Kind::Managed => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Whether the process has loaded a GPU's driver, or the host has one. This loads nothing.
pub(crate) fn has_driver() -> bool {
    let exists = |path| std::path::Path::new(path).exists();
    Watch::default().driver().is_some() || exists("/dev/nvidiactl") || exists("/dev/dxg")
}

pub(super) fn kind_of(allocation: &Allocation) -> MemoryKind {
    match allocation.kind {
        Kind::Device => MemoryKind::Cuda,
        Kind::Managed => MemoryKind::CudaManaged,
    }
}

pub(super) fn locate_stated(address: u64, length: usize) -> Result<Option<GpuRun>> {
    let driver = Driver::load()?;
    match driver.locate(address) {
        Some(allocation) => run_in(driver, allocation, address, length).map(Some),
        None if driver.is_pinned(address) => Ok(None),
        None => Err(Error::new(ErrorKind::InvalidInput, format!("there is no GPU memory at {address:#x}"))),
    }
}

fn run_in(driver: &'static Driver, allocation: Allocation, address: u64, length: usize) -> Result<GpuRun> {
    // Memory that the application maps itself may run on from one allocation into the next.
    let last = address.checked_add(length.saturating_sub(1) as u64);
    if !last.is_some_and(|last| {
        last - allocation.base < allocation.length as u64 || driver.locate(last).is_some()
    }) {
        let text = format!("{length} bytes at {address:#x} run past the end of their GPU allocation");
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    let device = Device::of(&allocation, || rucx_cuda::Context::owning(driver, &allocation))?;
    // Programs written for UCX take a `cudaMemcpy` or `cudaMemset` that has returned to be over.
    allocation.make_synchronous(&device.context);
    Ok(GpuRun { address, length, allocation, device })
}

pub(super) fn allocate(
    gpu: Option<u32>,
    kind: MemoryKind,
    length: usize,
) -> Result<(GpuRun, Arc<dyn Send + Sync>)> {
    let kind = match kind {
        MemoryKind::Cuda => Kind::Device,
        MemoryKind::CudaManaged => Kind::Managed,
        MemoryKind::Host => return Err(Error::new(ErrorKind::InvalidInput, "host memory is not on a GPU")),
    };
    let driver = Driver::load()?;
    let context = match gpu {
        Some(gpu) => rucx_cuda::Context::primary(driver, gpu),
        None => rucx_cuda::Context::current(driver),
    }?;
    let memory = Memory::new(&context, kind, length)?;
    let allocation = driver.locate(memory.address());
    let allocation = allocation.ok_or_else(|| Error::new(ErrorKind::Other, "the driver gave host memory"))?;
    // The device keeps a context running that only we have started.
    let device = Device::of(&allocation, || Ok(context))?;
    Ok((GpuRun { address: memory.address(), length, allocation, device }, Arc::new(memory)))
}

#[doc(hidden)]
impl From<rucx_cuda::Error> for Error {
    fn from(error: rucx_cuda::Error) -> Self {
        let kind = match error {
            rucx_cuda::Error::NoDriver(_) => ErrorKind::Unsupported,
            _ if error.is_out_of_memory() => ErrorKind::Exhausted,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error.to_string())
    }
}
