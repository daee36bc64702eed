//! NVIDIA's GPUs behind the device interface. No other module calls `rucx_cuda`.

use std::path::Path;
use std::sync::Arc;

pub(super) use rucx_cuda::LoadDetector;
use rucx_cuda::{Context, Imports, Kind, Memory};
use rustix_futex_sync::Mutex;

use super::MemoryKind;
use super::devices::Device;
use super::driver::{Allocation, Chunk, DeviceContext, Driver, Export, Owner, Pool, Stream};
use super::handle::CACHED_HANDLES;
use super::vendors::Vendor;
use crate::sys::fork;
use crate::{Error, ErrorKind, Result};

pub(super) const VENDOR: Vendor = Vendor {
    name: "cuda",
    copy_transport: "cuda_copy",
    ipc_transport: "cuda_ipc",
    kinds: &[MemoryKind::Cuda, MemoryKind::CudaManaged],
    is_present,
    load: || Ok(rucx_cuda::Driver::load()?),
};

fn is_present() -> bool {
    // WSL has the second device file in place of the first.
    loaded_driver(&mut LoadDetector::default()).is_some()
        || ["/dev/nvidiactl", "/dev/dxg"].iter().any(|path| Path::new(path).exists())
}

#[inline]
pub(super) fn loaded_driver(watch: &mut LoadDetector) -> Option<&'static dyn Driver> {
    // A child forked while we query the dynamic loader would find the loader's lock held for ever.
    Some(watch.driver_guarded(|query| fork::postpone(query))?)
}

impl Driver for rucx_cuda::Driver {
    fn locate(&self, address: u64) -> Option<Allocation> {
        self.locate(address).map(Allocation::from)
    }

    fn is_pinned(&self, address: u64) -> bool {
        self.is_pinned(address)
    }

    fn resolve(&'static self, address: u64) -> Result<Option<(Allocation, Arc<Device>)>> {
        let Some(allocation) = self.locate(address) else { return Ok(None) };
        let device = device_of(self, &allocation, || Context::owning(self, &allocation))?;
        if let Some(cuda) = device.context_as::<CudaContext>() {
            // Programs written for UCX take a `cudaMemcpy` or `cudaMemset` that has returned to be complete.
            allocation.make_synchronous(&cuda.context);
        }
        Ok(Some((allocation.into(), device)))
    }

    fn allocate(
        &'static self,
        ordinal: Option<u32>,
        kind: MemoryKind,
        length: usize,
    ) -> Result<(Allocation, Arc<Device>, Owner)> {
        let context = match ordinal {
            Some(ordinal) => Context::primary(self, ordinal),
            None => Context::current(self),
        }?;
        let memory =
            Memory::new(&context, if kind.is_managed() { Kind::Managed } else { Kind::Device }, length)?;
        let Some(allocation) = self.locate(memory.address()) else {
            return Err(Error::new(ErrorKind::Other, "the driver gave host memory"));
        };
        // The device takes over this context, which may be a primary one that only we keep running.
        let device = device_of(self, &allocation, || Ok(context))?;
        Ok((Allocation { base: memory.address(), ..allocation.into() }, device, Arc::new(memory)))
    }
}

fn device_of(
    driver: &'static rucx_cuda::Driver,
    allocation: &rucx_cuda::Allocation,
    context: impl FnOnce() -> rucx_cuda::Result<Context>,
) -> Result<Arc<Device>> {
    Device::find_or_add(
        driver,
        |known: &CudaContext| known.context.owns(allocation),
        || Ok(CudaContext { driver, context: context()?, imports: Mutex::new(Imports::new(CACHED_HANDLES)) }),
    )
}

struct CudaContext {
    driver: &'static rucx_cuda::Driver,
    context: Context,
    imports: Mutex<Imports>,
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

    unsafe fn synchronize(&self, stream: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        Ok(unsafe { self.context.synchronize(stream) }?)
    }

    fn export(&self, allocation: &Allocation) -> Option<[u8; 64]> {
        let allocation = self.driver.locate(allocation.base).filter(|found| found.kind == Kind::Device)?;
        Some(rucx_cuda::Export::new(&self.context, &allocation).ok()?.handle)
    }

    fn import(&self, process: u128, export: &Export) -> Result<(u64, Owner)> {
        let Export { handle, id, base, length } = *export;
        let export = rucx_cuda::Export { handle, id, base, length };
        let import = self.imports.lock().open(&self.context, process, &export)?;
        // The cache finds an import by its id, so a peer could describe one allocation in two ways.
        match import.translate(base, length as usize) {
            Some(address) => Ok((address, import)),
            None => Err(Error::new(ErrorKind::Other, "the handle does not fit its allocation")),
        }
    }

    fn close_imports(&self, process: u128) {
        self.imports.lock().forget(process);
    }
}

impl Stream for rucx_cuda::Stream<()> {
    unsafe fn copy(&mut self, to: u64, from: u64, length: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.copy(to, from, length, ()) }.map_err(|((), error)| error.into())
    }

    fn poll(&mut self) -> Option<Result<()>> {
        self.poll().map(|((), result)| Ok(result?))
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
        Self { kind, id: allocation.id, base: allocation.base, length: allocation.length as u64 }
    }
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
