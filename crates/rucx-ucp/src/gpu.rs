//! Memory types: what the caller says a pointer is, and what it turns out to be.

use std::ffi::c_void;

use rucx_core::{Context, GpuRun, GpuWatch, Mapping, MemoryKind, Result};

use crate::abi::*;
use crate::boundary::unsupported;
use crate::memory::lies_within;
use crate::operation::{Options, option};

/// The kind of memory that the caller has declared, if it has.
pub fn declared_kind(memory_type: Option<ucs_memory_type_t>) -> Result<Option<MemoryKind>> {
    match memory_type.filter(|&memory_type| !is_unknown(memory_type)) {
        None => Ok(None),
        Some(UCS_MEMORY_TYPE_HOST) => Ok(Some(MemoryKind::Host)),
        Some(UCS_MEMORY_TYPE_CUDA) => Ok(Some(MemoryKind::Cuda)),
        Some(UCS_MEMORY_TYPE_CUDA_MANAGED) => Ok(Some(MemoryKind::CudaManaged)),
        Some(other) => Err(unsupported(&format!("memory type {other}: only host and CUDA memory"))),
    }
}

/// The caller's `memh`, which holds the operation's buffer.
#[inline(always)]
pub fn mapping<'a>(options: Options) -> Option<&'a Mapping> {
    let memh = option!(options.memh if UCP_OP_ATTR_FIELD_MEMH)?;
    // SAFETY: the caller vouches for the handle.
    unsafe { memh.cast::<Mapping>().as_ref() }
}

/// Whether the caller has said, by a type or by a handle, that its buffer is in host memory.
#[inline(always)]
pub fn is_declared_host(options: Options) -> bool {
    options.memory_type() == Some(UCS_MEMORY_TYPE_HOST)
        || mapping(options).is_some_and(|own| own.gpu_run().is_none())
}

/// Like [`locate`], for an operation's buffer, which need not be looked up again if it lies in a region.
pub fn locate_buffer(
    context: &Context,
    watch: &mut GpuWatch,
    options: Options,
    start: *const c_void,
    length: usize,
) -> Result<Option<GpuRun>> {
    let declared = declared_kind(options.memory_type())?;
    if declared == Some(MemoryKind::Host) || length == 0 {
        return Ok(None);
    }
    let mapped = match mapping(options) {
        Some(own) if lies_within(start as u64, length, own.start() as u64, own.len()) => {
            return Ok(own.gpu_run().and_then(|run| run.part_at(start as u64, length)));
        }
        _ => context.mapped_gpu_run(start as u64, length),
    };
    if mapped.is_some() { Ok(mapped) } else { locate(context, watch, declared, start, length) }
}

/// The memory at `start`, if it is a GPU's.
pub fn locate(
    context: &Context,
    watch: &mut GpuWatch,
    declared: Option<MemoryKind>,
    start: *const c_void,
    length: usize,
) -> Result<Option<GpuRun>> {
    match declared {
        None => watch.detect(context, start as u64, length),
        Some(kind) if kind == MemoryKind::Host || length == 0 => Ok(None),
        Some(_) => GpuRun::stated(context, start as u64, length),
    }
}

/// Whether memory of that type is the host's, in a process that has not loaded a GPU's driver.
pub fn may_be_host(memory_type: Option<ucs_memory_type_t>) -> bool {
    memory_type.is_none_or(|memory_type| memory_type == UCS_MEMORY_TYPE_HOST || is_unknown(memory_type))
}

/// `UNKNOWN` is one past the last type, so its number grew with UCX: up to 1.15, in 1.16, and up to 1.20 it was
/// that of a type which came later, and which rucx does not have.
fn is_unknown(memory_type: ucs_memory_type_t) -> bool {
    matches!(
        memory_type,
        UCS_MEMORY_TYPE_RDMA | UCS_MEMORY_TYPE_ZE_HOST | UCS_MEMORY_TYPE_GAUDI | UCS_MEMORY_TYPE_UNKNOWN
    )
}

/// Fails for a stated type other than the host's, where `what` can be nowhere else.
pub fn check_host(memory_type: Option<ucs_memory_type_t>, what: &str) -> Result<()> {
    if may_be_host(memory_type) { Ok(()) } else { Err(unsupported(&format!("{what} outside host memory"))) }
}

pub fn type_of(kind: MemoryKind) -> ucs_memory_type_t {
    match kind {
        MemoryKind::Cuda => UCS_MEMORY_TYPE_CUDA,
        MemoryKind::CudaManaged => UCS_MEMORY_TYPE_CUDA_MANAGED,
        _ => UCS_MEMORY_TYPE_HOST,
    }
}

/// A bit for each type that the context can use.
pub fn usable_types(context: &Context) -> u64 {
    let cuda = 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED;
    1 << UCS_MEMORY_TYPE_HOST | if context.may_use_gpus() { cuda } else { 0 }
}
