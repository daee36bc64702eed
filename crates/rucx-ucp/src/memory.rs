//! Mapped regions and the keys to them. A `ucp_mem_h` is a [`Mapping`]. Both keep their context alive.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::PoisonError;

use rucx_core::{Access, Mapping, MemoryKind, RemoteKey, Result};

use crate::abi::*;
use crate::boundary::{
    CFile, Fields, Out, Packed, Text, apply, export, invalid, malloc_copy, required, unsupported,
};
use crate::context::Context;
use crate::datatype::is_valid_range;
use crate::endpoint::Endpoint;
use crate::gpu::{self, type_of};
use crate::reserve;

pub struct Key {
    pub inner: RemoteKey,
    context: rucx_core::Context,
}

/// Whether `length` bytes at `address` lie within the `size` bytes at `start`.
pub fn lies_within(address: u64, length: usize, start: u64, size: usize) -> bool {
    address
        .checked_sub(start)
        .and_then(|offset| offset.checked_add(length as u64))
        .is_some_and(|end| end <= size as u64)
}

fn allocate(
    context: &rucx_core::Context,
    kind: MemoryKind,
    length: usize,
    access: Access,
) -> Result<Mapping> {
    match kind {
        MemoryKind::Host => Mapping::allocate(context, length, access),
        _ => Mapping::allocate_on_gpu(context, kind, length, access),
    }
}

fn map(
    Context { inner: context, gpus, .. }: &Context,
    params: &Fields<ucp_mem_map_params_t>,
) -> Result<Mapping> {
    if params.has(UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER) {
        return Err(unsupported("exported memory handles"));
    }
    let declared = gpu::declared_kind(params.memory_type().get())?;
    let length = params.length().required()?;
    let start = params.address().get().unwrap_or_default();
    let flags = params.flags().get().unwrap_or(0);
    // Without the field, everything is allowed.
    let protection = params.prot().get().unwrap_or(u32::MAX);
    let allows = |bit| protection & bit != 0;
    let access = match (allows(UCP_MEM_MAP_PROT_REMOTE_READ), allows(UCP_MEM_MAP_PROT_REMOTE_WRITE)) {
        (true, true) => Access::ReadWrite,
        (true, false) => Access::ReadOnly,
        (false, true) => Access::WriteOnly,
        (false, false) => Access::None,
    };
    let kind = declared.unwrap_or(MemoryKind::Host);
    let locate = || {
        gpu::locate(
            context,
            &mut gpus.lock().unwrap_or_else(PoisonError::into_inner),
            declared,
            start,
            length,
        )
    };
    // SAFETY: the caller vouches for its memory until the unmapping, or gives up what lies at a fixed address.
    unsafe {
        let is_page =
            !start.is_null() && start.addr().is_multiple_of(libc::sysconf(libc::_SC_PAGESIZE) as usize);
        match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
            (allocate, true) if !allocate || !is_page => {
                Err(invalid("FIXED needs ALLOCATE and a page's address"))
            }
            (true, _) if length == 0 => Mapping::existing(context, ptr::null_mut(), 0, access),
            (true, true) if kind != MemoryKind::Host => Err(unsupported("GPU memory at a FIXED address")),
            (true, true) => Mapping::allocate_at(context, start.cast(), length, access),
            (true, false) => allocate(context, kind, length, access),
            (false, _) if is_valid_range(start, length) => match locate()? {
                Some(run) => Mapping::on_gpu(context, run, access),
                None => Mapping::existing(context, start.cast(), length, access),
            },
            (false, _) => Err(invalid(format!(
                "there cannot be {length} bytes at {start:p}; to get some, pass ALLOCATE"
            ))),
        }
    }
}

#[apply(export)]
fn ucp_mem_map(
    context: &Context,
    params: Fields<ucp_mem_map_params_t>,
    memh: Out<Box<Mapping>>,
) -> Result<ucs_status_t> {
    reserve::check_creation("a region")?;
    memh.write(Box::new(map(context, &params)?));
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_mem_unmap(_context: ucp_context_h, memh: Box<Mapping>) -> Result<ucs_status_t> {
    drop(memh);
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_mem_query(memh: &Mapping, attr: Fields<ucp_mem_attr_t>) -> Result<ucs_status_t> {
    attr.address().set(memh.start().cast());
    attr.length().set(memh.len());
    attr.mem_type().set(type_of(memh.gpu_run().map_or(MemoryKind::Host, |run| run.kind())));
    Ok(UCS_OK)
}

/// Advice concerns pages that a device has yet to pin. Nothing is pinned here, so it is only checked.
#[apply(export)]
fn ucp_mem_advise(
    _context: ucp_context_h,
    memh: &Mapping,
    params: Fields<ucp_mem_advise_params_t>,
) -> Result<ucs_status_t> {
    let start = params.address().required()?;
    let length = params.length().required()?;
    match params.advice().required()? {
        _ if !lies_within(start as u64, length, memh.start() as u64, memh.len()) => {
            Err(invalid(format!("the {length} bytes at {start:p} are not all in the region")))
        }
        UCP_MADV_NORMAL | UCP_MADV_WILLNEED => Ok(UCS_OK),
        advice => Err(invalid(format!("there is no advice {advice}"))),
    }
}

/// The size and the kind in a text such as `64k` or `1MB,cuda`.
fn parse_size(specification: &str) -> Result<(usize, MemoryKind)> {
    let lower = specification.to_ascii_lowercase();
    let (size, kind) = lower.split_once(',').unwrap_or((&lower, "host"));
    let kind = match kind {
        "host" => MemoryKind::Host,
        "cuda" => MemoryKind::Cuda,
        "cuda-managed" => MemoryKind::CudaManaged,
        _ => return Err(unsupported(&format!("{kind:?} memory"))),
    };
    let digits = size.trim_end_matches(char::is_alphabetic);
    let power =
        ["", "k", "m", "g", "t"].iter().position(|unit| *unit == size[digits.len()..].trim_end_matches('b'));
    let size = digits
        .parse::<usize>()
        .ok()
        .zip(power)
        .and_then(|(number, power)| number.checked_mul(1 << (10 * power)));
    size.map(|size| (size, kind))
        .ok_or_else(|| invalid(format!("{specification:?} is not a size such as 64k")))
}

#[apply(export)]
fn ucp_mem_print_info(specification: Text, context: &Context, stream: CFile) -> Result<()> {
    let size = parse_size(&required(specification.string(), "mem_spec")?);
    match size.and_then(|(size, kind)| allocate(&context.inner, kind, size, Access::ReadWrite)) {
        Ok(mapping) => {
            let (length, start, key) = (mapping.len(), mapping.start(), mapping.key().to_bytes().len());
            let kind = if mapping.gpu_run().is_some() { "GPU" } else { "host" };
            let text = format!("{length} bytes of {kind} memory at {start:p}, with a key of {key} bytes");
            stream.print_block("UCP memory allocation", &text);
        }
        Err(error) => stream.print(&format!("<{error}>\n")),
    }
    Ok(())
}

fn pack(memh: &Mapping, buffer: Out<*mut c_void>, size: Out<usize>) -> Result<ucs_status_t> {
    let bytes = memh.key().to_bytes();
    buffer.write(malloc_copy(&bytes)?);
    size.write(bytes.len());
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_memh_pack(
    memh: &Mapping,
    params: Option<Fields<ucp_memh_pack_params_t>>,
    buffer: Out<*mut c_void>,
    size: Out<usize>,
) -> Result<ucs_status_t> {
    let flags = params.and_then(|params| params.flags().get());
    if flags.unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT != 0 {
        return Err(unsupported("exported memory handles"));
    }
    pack(memh, buffer, size)
}

#[apply(export)]
fn ucp_rkey_pack(
    _context: ucp_context_h,
    memh: &Mapping,
    buffer: Out<*mut c_void>,
    size: Out<usize>,
) -> Result<ucs_status_t> {
    pack(memh, buffer, size)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    _params: *const ucp_memh_buffer_release_params_t,
) {
    // SAFETY: it came from `malloc_copy`.
    unsafe { libc::free(buffer) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_buffer_release(buffer: *mut c_void) {
    // SAFETY: it came from `malloc_copy`.
    unsafe { libc::free(buffer) }
}

#[apply(export)]
fn ucp_ep_rkey_unpack(ep: &Endpoint, rkey_buffer: Packed, rkey: Out<Box<Key>>) -> Result<ucs_status_t> {
    reserve::check_creation("a key")?;
    let inner = RemoteKey::from_bytes(rkey_buffer.bytes(|byte_at| RemoteKey::packed_length(byte_at))?)?;
    rkey.write(Box::new(Key { inner, context: ep.context.clone() }));
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_rkey_destroy(key: Option<Box<Key>>) -> Result<()> {
    drop(key);
    Ok(())
}

#[apply(export)]
fn ucp_rkey_ptr(rkey: &Key, address: u64, addr: Out<*mut u8>) -> Result<ucs_status_t> {
    let Key { inner: rkey, context } = rkey;
    // Callers ask in order to find out, so neither failure is logged.
    let Some(start) = rkey.local_pointer(context) else { return Ok(UCS_ERR_UNREACHABLE) };
    if !lies_within(address, 0, rkey.address(), rkey.len()) {
        return Ok(UCS_ERR_INVALID_ADDR);
    }
    addr.write(start.as_ptr().wrapping_add((address - rkey.address()) as usize));
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_rkey_compare(
    _worker: ucp_worker_h,
    rkey1: &Key,
    rkey2: &Key,
    params: Option<Fields<ucp_rkey_compare_params_t>>,
    result: Out<c_int>,
) -> Result<ucs_status_t> {
    if params.is_some_and(|params| params.has(u64::MAX)) {
        return Err(invalid("the field mask must be 0"));
    }
    result.write(rkey1.inner.cmp(&rkey2.inner) as c_int);
    Ok(UCS_OK)
}
