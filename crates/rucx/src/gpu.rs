//! Buffers in a GPU's memory.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use rucx_core::{Buffer, GpuRun};

use crate::buffer::within;
use crate::{Context, MemoryKind, ReceiveBuffer, Result, SendBuffer};

/// How much a blocking write hands to the GPU before it waits.
const WRITE_CHUNK: usize = 4 << 20;

/// Bytes on a GPU. They can be sent, received into, put, got and [registered](Context::register_gpu) as host
/// memory can, owned or by reference. Clones and [slices](Self::slice) share the memory.
///
/// Your kernels and copies on the bytes must have finished before an operation begins: it waits for none of your
/// streams. When it has ended, any stream sees its result.
#[derive(Clone)]
pub struct GpuBuffer {
    address: u64,
    length: usize,
    /// Absent if there are no bytes, or they are pinned host memory.
    pub(crate) run: Option<GpuRun>,
    _owner: Arc<dyn Send + Sync>,
}

impl GpuBuffer {
    /// Allocates `length` zeroed bytes on the GPU with this number, in the context that the CUDA runtime uses.
    /// This loads the driver, and fails with [`Unsupported`](crate::ErrorKind::Unsupported) if there is none.
    pub fn new(context: &Context, gpu: u32, kind: MemoryKind, length: usize) -> Result<Self> {
        let (run, owner) = GpuRun::allocate(&context.0, Some(gpu), kind, length)?;
        Ok(Self { address: run.address(), length, run: Some(run), _owner: owner })
    }

    /// The `length` bytes at a CUDA pointer: to device, managed or pinned memory. `owner` is dropped when the
    /// last clone is.
    ///
    /// # Safety
    /// The bytes must stay valid until then. Pinned ones are also bound by the rules of
    /// [`RawMemory`](crate::RawMemory).
    pub unsafe fn from_raw(
        context: &Context,
        address: u64,
        length: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let run = if length == 0 { None } else { GpuRun::stated(&context.0, address, length)? };
        Ok(Self { address, length, run, _owner: Arc::new(owner) })
    }

    /// A buffer that must not outlive the memory's real owner.
    pub(crate) fn borrowing(run: &GpuRun) -> Self {
        Self { address: run.address(), length: run.len(), run: Some(run.clone()), _owner: Arc::new(()) }
    }

    /// The pointer to give to CUDA.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Where the bytes are.
    pub fn kind(&self) -> MemoryKind {
        self.run.as_ref().map_or(MemoryKind::Host, GpuRun::kind)
    }

    /// A part of the bytes. It fails if the range goes past the end.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = within(range, self.length, "a GPU buffer")?;
        let (address, length) = (self.address + start as u64, end - start);
        let run = self.run.as_ref().map(|run| run.part(start, length));
        Ok(Self { address, length, run, _owner: self._owner.clone() })
    }

    /// Fills `buffer` with the bytes at `offset`, and waits for the GPU. It fails if they go past the end.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let part = self.slice(offset..offset.saturating_add(buffer.len()))?;
        // SAFETY: the view ends with this statement.
        unsafe { part.view() }.copy_out(0, buffer)
    }

    /// Copies `data` to `offset`, and waits for the GPU. It fails, and writes nothing, if that goes past the end.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let part = self.slice(offset..offset.saturating_add(data.len()))?;
        // SAFETY: the view is dropped before `part`.
        let mut view = unsafe { part.view() };
        data.chunks(WRITE_CHUNK).enumerate().try_for_each(|(index, bytes)| {
            view.copy_in(index * WRITE_CHUNK, bytes).and_then(|()| view.finish())
        })
    }

    /// # Safety
    /// `self` or a clone must outlive the view.
    unsafe fn view(&self) -> Buffer {
        // SAFETY: the owner keeps the memory valid. The CPU never touches a GPU's, so races there cannot
        // reach Rust's; for pinned memory the caller of `from_raw` has ruled them out.
        unsafe {
            match &self.run {
                Some(run) => Buffer::on_gpu([run.clone()]),
                None => Buffer::flat(std::ptr::with_exposed_provenance(self.address as usize), self.length),
            }
        }
    }
}

macro_rules! impl_buffer {
    ($($trait:ident::$method:ident for $buffer:ty;)*) => {$(
        // SAFETY: the memory stays in place for as long as the buffer lives.
        unsafe impl $trait for $buffer {
            unsafe fn $method(&mut self) -> Buffer {
                // SAFETY: the caller keeps `self` until the engine has let go.
                unsafe { self.view() }
            }
        }
    )*};
}

impl_buffer! {
    SendBuffer::as_raw for GpuBuffer;
    SendBuffer::as_raw for &GpuBuffer;
    ReceiveBuffer::as_raw_mut for GpuBuffer;
    ReceiveBuffer::as_raw_mut for &mut GpuBuffer;
}

impl fmt::Debug for GpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuBuffer({} bytes at {:#x}, {:?})", self.length, self.address, self.kind())
    }
}
