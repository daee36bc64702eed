//! NVIDIA's GPUs behind the device interface. No other module calls `rucx_cuda`.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rucx_cuda::{Context, Handle, Kind, Memory};

use super::MemoryKind;
use super::devices::Device;
use super::driver::{
    Allocation, Chunk, DeviceContext, Driver, Export, Owner, Pool, Segment, Stream, Transfer,
};
use super::vendors::Vendor;
use crate::sys::fork::Descriptor;
use crate::{Error, ErrorKind, Result};

pub(super) const VENDOR: Vendor = Vendor {
    name: "cuda",
    copy_transport: "cuda_copy",
    ipc_transport: "cuda_ipc",
    kinds: &[MemoryKind::Cuda, MemoryKind::CudaManaged],
    // WSL has the second in place of the first.
    device_files: &["/dev/nvidiactl", "/dev/dxg"],
    library: "libcuda.so",
    attach: |path| Some(rucx_cuda::Driver::attach(path.as_os_str()).ok()?),
    load: || Ok(rucx_cuda::Driver::load()?),
};

// The kinds of an `Export`.
const IPC_HANDLE: u64 = 1;
const DESCRIPTOR: u64 = 2;
const FABRIC_HANDLE: u64 = 3;

const KNOWN_BUFFERS: usize = 256;

impl Driver for rucx_cuda::Driver {
    fn locate(&self, address: u64) -> Option<Allocation> {
        self.locate(address).map(Allocation::from)
    }

    fn is_pinned(&self, address: u64) -> bool {
        self.is_pinned(address)
    }

    fn pci_addresses_in_use(&self) -> Vec<String> {
        let ordinals = self.gpus_in_use().unwrap_or_default();
        ordinals.into_iter().filter_map(|ordinal| Some(self.gpu(ordinal).ok()?.bus)).collect()
    }

    fn segment(&self, address: u64) -> Option<Segment> {
        self.segment(address).map(Segment::from)
    }

    fn resolve(&'static self, address: u64) -> Result<Option<(Allocation, Arc<Device>)>> {
        let Some(allocation) = self.locate(address) else { return Ok(None) };
        let device = device_of(self, &allocation, || Context::owning(self, &allocation))?;
        Ok(Some((allocation.into(), device)))
    }

    fn allocate(
        &'static self,
        ordinal: Option<u32>,
        kind: MemoryKind,
        length: usize,
    ) -> Result<(Allocation, Arc<Device>, Owner)> {
        let context = match ordinal {
            Some(ordinal) => Context::primary(self, ordinal)?,
            // Starting a context on a GPU that the application does not use would cost it much of that GPU's memory.
            None => match Context::current(self)?
                .or_else(|| Device::newest_context(|own: &CudaContext| own.context.clone()))
            {
                Some(context) => context,
                None => Context::primary(self, self.gpus_in_use()?.first().copied().unwrap_or(0))?,
            },
        };
        let memory =
            Memory::new(&context, if kind.is_managed() { Kind::Managed } else { Kind::Device }, length)?;
        let Some(allocation) = self.locate(memory.address()) else {
            return Err(Error::new(ErrorKind::Other, "the driver gave host memory"));
        };
        // The device takes over this context, which may be a primary one that only we keep running.
        let device = device_of(self, &allocation, || Ok(context))?;
        Ok((Allocation { base: memory.address(), ..allocation.into() }, device, Arc::new(memory)))
    }

    unsafe fn await_stream(
        &'static self,
        address: u64,
        device: Option<&Device>,
        stream: usize,
    ) -> Result<()> {
        let home = device.and_then(Device::context_as).map(|own: &CudaContext| &own.context);
        // SAFETY: by the caller's promise.
        Ok(unsafe { self.await_stream(address, home, stream) }?)
    }
}

fn device_of(
    driver: &'static rucx_cuda::Driver,
    allocation: &rucx_cuda::Allocation,
    context: impl FnOnce() -> rucx_cuda::Result<Context>,
) -> Result<Arc<Device>> {
    let device = Device::find_or_add(
        driver,
        |known: &CudaContext| known.owns(allocation),
        || Ok(CudaContext { context: context()?, buffers: [const { AtomicU64::new(0) }; KNOWN_BUFFERS] }),
    )?;
    if let Some(own) = device.context_as::<CudaContext>() {
        // Programs written for UCX take a `cudaMemcpy` or `cudaMemset` that has returned to be complete.
        own.context.make_synchronous(allocation);
    }
    Ok(device)
}

struct CudaContext {
    context: Context,
    /// The ids of some of its allocations. Finding one again shows that the context lives, without another call.
    buffers: [AtomicU64; KNOWN_BUFFERS],
}

impl CudaContext {
    fn owns(&self, allocation: &rucx_cuda::Allocation) -> bool {
        if !self.context.owns(allocation) {
            return false;
        }
        let known = &self.buffers[allocation.id as usize % KNOWN_BUFFERS];
        if allocation.id != 0 && known.load(Relaxed) == allocation.id {
            return true;
        }
        let is_alive = self.context.is_alive();
        if is_alive && allocation.has_context() {
            known.store(allocation.id, Relaxed);
        }
        is_alive
    }
}

impl DeviceContext for CudaContext {
    fn check(&self) -> Result<()> {
        Ok(self.context.check()?)
    }

    fn create_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(rucx_cuda::Stream::new(&self.context)?))
    }

    fn create_pool(&self, count: u32, size: usize) -> Result<Box<dyn Pool>> {
        Ok(Box::new(rucx_cuda::Pool::new(&self.context, count, size)?))
    }

    fn export(&self, address: u64) -> Result<Option<(Segment, Export)>> {
        let Some(segment) = self.context.driver().segment(address) else { return Ok(None) };
        let export = match self.context.export(&segment)? {
            Handle::Ipc(bytes) => Export { kind: IPC_HANDLE, bytes, file: None },
            Handle::Descriptor(file) => {
                Export { kind: DESCRIPTOR, bytes: [0; 64], file: Some(Descriptor::new(file)) }
            }
            Handle::Fabric(bytes) => Export { kind: FABRIC_HANDLE, bytes, file: None },
        };
        Ok(Some((segment.into(), export)))
    }

    fn import(&self, export: &Export, length: usize) -> Result<(u64, Owner)> {
        let handle = match (export.kind, &export.file) {
            (IPC_HANDLE, _) => Handle::Ipc(export.bytes),
            (DESCRIPTOR, Some(file)) => Handle::Descriptor(file.as_fd()),
            (DESCRIPTOR, None) => {
                return Err(Error::new(ErrorKind::Exhausted, "there was no room for a descriptor"));
            }
            (FABRIC_HANDLE, _) => Handle::Fabric(export.bytes),
            _ => return Err(Error::protocol("its GPU's handle is of an unknown kind")),
        };
        let import = self.context.import(&handle, length)?;
        Ok((import.address(), Arc::new(import)))
    }

    fn dma_buf(&self, address: u64, length: usize) -> Result<Option<Descriptor>> {
        Ok(self.context.dma_buf(address, length)?.map(Descriptor::new))
    }

    fn pci_address(&self) -> Result<String> {
        Ok(self.context.driver().gpu(self.context.ordinal())?.bus)
    }
}

impl Stream for rucx_cuda::Stream {
    unsafe fn submit(&mut self, batch: &[Transfer]) -> Result<()> {
        // SAFETY: by the caller's promise.
        Ok(unsafe { self.submit(batch) }?)
    }

    fn poll(&mut self) -> Option<Result<()>> {
        self.poll().map(|result| Ok(result?))
    }
}

impl Pool for rucx_cuda::Pool {
    fn available(&self) -> usize {
        self.available()
    }

    fn take(&mut self) -> Option<Box<dyn Chunk>> {
        Some(Box::new(rucx_cuda::Pool::take(self)?))
    }
}

impl Chunk for rucx_cuda::Chunk {
    fn address(&self) -> u64 {
        self.address()
    }
}

impl From<rucx_cuda::Allocation> for Allocation {
    fn from(allocation: rucx_cuda::Allocation) -> Self {
        let kind = match allocation.kind {
            Kind::Device => MemoryKind::Cuda,
            Kind::Managed => MemoryKind::CudaManaged,
        };
        Self {
            kind,
            base: allocation.base,
            length: allocation.has_context().then_some(allocation.length as u64),
        }
    }
}

impl From<rucx_cuda::Segment> for Segment {
    fn from(segment: rucx_cuda::Segment) -> Self {
        Self { id: segment.id, base: segment.base, length: segment.length as u64 }
    }
}

#[doc(hidden)]
impl From<rucx_cuda::Error> for Error {
    fn from(error: rucx_cuda::Error) -> Self {
        let kind = match error {
            rucx_cuda::Error::NoDriver(_) => ErrorKind::Unsupported,
            _ if error.is_out_of_memory() => ErrorKind::Exhausted,
            _ if error.is_already_mapped() => ErrorKind::WouldBlock,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error.to_string())
    }
}
