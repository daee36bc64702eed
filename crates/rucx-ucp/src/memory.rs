//! Mapped regions and the keys to them. A `ucp_mem_h` is a [`Mapping`]. Both keep their context alive.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::PoisonError;

use rucx_core::Mapping;
use rucx_core::{Access, MemoryKind, RemoteKey, Result};

use crate::abi::*;
use crate::boundary::{
    Fields, Out, Packed, Stream, Text, answer, fill, give_away, invalid, read, required, unsupported,
};
use crate::context::Context;
use crate::datatype::is_run;
use crate::endpoint::Endpoint;
use crate::gpu::{Stated, type_of};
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
    let stated = Stated::new(read!(params.memory_type if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE))?;
    let length = required(read!(params.length if UCP_MEM_MAP_PARAM_FIELD_LENGTH), "length")?;
    let start = read!(params.address if UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
    let flags = read!(params.flags if UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
    let protection = read!(params.prot if UCP_MEM_MAP_PARAM_FIELD_PROT).unwrap_or(u32::MAX);
    let allows = |bit| protection & bit != 0;
    let access = match (allows(UCP_MEM_MAP_PROT_REMOTE_READ), allows(UCP_MEM_MAP_PROT_REMOTE_WRITE)) {
        (true, true) => Access::ReadWrite,
        (true, false) => Access::ReadOnly,
        (false, true) => Access::WriteOnly,
        (false, false) => Access::None,
    };
    let kind = if let Stated::Kind(kind) = stated { kind } else { MemoryKind::Host };
    let locate =
        || stated.locate((context, &mut gpus.lock().unwrap_or_else(PoisonError::into_inner)), start, length);
    // SAFETY: the caller vouches for its memory until the unmapping, or gives up what lies at a fixed address.
    unsafe {
        let is_page = !start.is_null() && start.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize == 0;
        match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
            (allocate, true) if !allocate || !is_page => {
                Err(invalid("FIXED needs ALLOCATE and a page's address"))
            }
            (true, _) if length == 0 => Mapping::existing(context, ptr::null_mut(), 0, access),
            (true, true) if kind != MemoryKind::Host => Err(unsupported("GPU memory at a FIXED address")),
            (true, true) => Mapping::allocate_at(context, start.cast(), length, access),
            (true, false) => allocate(context, kind, length, access),
            (false, _) if is_run(start, length) => match locate()? {
                Some(run) => Mapping::on_gpu(context, run, access),
                None => Mapping::existing(context, start.cast(), length, access),
            },
            (false, _) => Err(invalid(format!(
                "there cannot be {length} bytes at {start:p}; to get some, pass ALLOCATE"
            ))),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: Option<&Context>,
    params: Option<Fields<ucp_mem_map_params_t>>,
    region: Out<Box<Mapping>>,
) -> ucs_status_t {
    answer("ucp_mem_map", || {
        let (context, region) = (required(context, "context")?, required(region, "memh")?);
        reserve::check_creation("a region")?;
        region.write(Box::new(map(context, &required(params, "params")?)?));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_unmap(_context: ucp_context_h, region: Option<Box<Mapping>>) -> ucs_status_t {
    answer("ucp_mem_unmap", || {
        drop(required(region, "memh")?);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_query(
    region: Option<&Mapping>,
    attr: Option<Fields<ucp_mem_attr_t>>,
) -> ucs_status_t {
    answer("ucp_mem_query", || {
        let (mapping, attr) = (required(region, "memh")?, required(attr, "attr")?);
        fill!(attr.address if UCP_MEM_ATTR_FIELD_ADDRESS, mapping.start().cast());
        fill!(attr.length if UCP_MEM_ATTR_FIELD_LENGTH, mapping.len());
        fill!(attr.mem_type if UCP_MEM_ATTR_FIELD_MEM_TYPE, type_of(mapping.gpu_run().map_or(MemoryKind::Host, |run| run.kind())));
        Ok(UCS_OK)
    })
}

/// Advice concerns pages that a device has yet to pin. Nothing is pinned here, so it is only checked.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_advise(
    _context: ucp_context_h,
    region: Option<&Mapping>,
    params: Option<Fields<ucp_mem_advise_params_t>>,
) -> ucs_status_t {
    answer("ucp_mem_advise", || {
        let (mapping, params) = (required(region, "memh")?, required(params, "params")?);
        let start = required(read!(params.address if UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS), "address")?;
        let length = required(read!(params.length if UCP_MEM_ADVISE_PARAM_FIELD_LENGTH), "length")?;
        match required(read!(params.advice if UCP_MEM_ADVISE_PARAM_FIELD_ADVICE), "advice")? {
            _ if !lies_within(start as u64, length, mapping.start() as u64, mapping.len()) => {
                Err(invalid(format!("the {length} bytes at {start:p} are not all in the region")))
            }
            UCP_MADV_NORMAL | UCP_MADV_WILLNEED => Ok(UCS_OK),
            advice => Err(invalid(format!("there is no advice {advice}"))),
        }
    })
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

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_print_info(
    specification: Text,
    context: Option<&Context>,
    stream: Option<Stream>,
) {
    answer("ucp_mem_print_info", || {
        let (context, stream) = (required(context, "context")?, required(stream, "stream")?);
        let size = parse_size(&required(specification.string(), "mem_spec")?);
        stream.print(&match size.and_then(|(size, kind)| allocate(&context.inner, kind, size, Access::ReadWrite)) {
            Ok(mapping) => format!(
                "#\n# UCP memory allocation\n#\n#   {} bytes of {} memory at {:p}, with a key of {} bytes\n#\n",
                mapping.len(),
                if mapping.gpu_run().is_some() { "GPU" } else { "host" },
                mapping.start(),
                mapping.key().to_bytes().len()
            ),
            Err(error) => format!("<{error}>\n"),
        });
        Ok(())
    })
}

fn pack(region: Option<&Mapping>, buffer: Out<*mut c_void>, size: Out<usize>) -> Result<ucs_status_t> {
    let (buffer, size) = (required(buffer, "buffer")?, required(size, "size")?);
    let bytes = required(region, "memh")?.key().to_bytes();
    buffer.write(give_away(&bytes)?);
    size.write(bytes.len());
    Ok(UCS_OK)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_pack(
    region: Option<&Mapping>,
    params: Option<Fields<ucp_memh_pack_params_t>>,
    buffer: Out<*mut c_void>,
    size: Out<usize>,
) -> ucs_status_t {
    answer("ucp_memh_pack", || {
        let flags = params.and_then(|params| read!(params.flags if UCP_MEMH_PACK_PARAM_FIELD_FLAGS));
        if flags.unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT != 0 {
            return Err(unsupported("exported memory handles"));
        }
        pack(region, buffer, size)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_pack(
    _context: ucp_context_h,
    region: Option<&Mapping>,
    buffer: Out<*mut c_void>,
    size: Out<usize>,
) -> ucs_status_t {
    answer("ucp_rkey_pack", || pack(region, buffer, size))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    _params: *const ucp_memh_buffer_release_params_t,
) {
    // SAFETY: it came from `give_away`.
    unsafe { libc::free(buffer) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_buffer_release(buffer: *mut c_void) {
    // SAFETY: it came from `give_away`.
    unsafe { libc::free(buffer) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(
    endpoint: Option<&Endpoint>,
    packed: Option<Packed>,
    key: Out<Box<Key>>,
) -> ucs_status_t {
    answer("ucp_ep_rkey_unpack", || {
        let (endpoint, packed, key) =
            (required(endpoint, "ep")?, required(packed, "rkey_buffer")?, required(key, "rkey")?);
        reserve::check_creation("a key")?;
        let inner = RemoteKey::from_bytes(packed.bytes(|byte_at| RemoteKey::packed_length(byte_at))?)?;
        key.write(Box::new(Key { inner, context: endpoint.context.clone() }));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_destroy(key: Option<Box<Key>>) {
    answer("ucp_rkey_destroy", || {
        drop(key);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_ptr(key: Option<&Key>, address: u64, pointer: Out<*mut u8>) -> ucs_status_t {
    answer("ucp_rkey_ptr", || {
        let (Key { inner: key, context }, pointer) = (required(key, "rkey")?, required(pointer, "addr")?);
        // Callers ask in order to find out, so neither answer is logged.
        let Some(start) = key.local_pointer(context) else { return Ok(UCS_ERR_UNREACHABLE) };
        if !lies_within(address, 0, key.address(), key.len()) {
            return Ok(UCS_ERR_INVALID_ADDR);
        }
        pointer.write(start.as_ptr().wrapping_add((address - key.address()) as usize));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_compare(
    _worker: ucp_worker_h,
    first: Option<&Key>,
    second: Option<&Key>,
    params: Option<Fields<ucp_rkey_compare_params_t>>,
    order: Out<c_int>,
) -> ucs_status_t {
    answer("ucp_rkey_compare", || {
        if params.is_some_and(|params| params.has(u64::MAX)) {
            return Err(invalid("the field mask must be 0"));
        }
        let (first, second) = (required(first, "rkey1")?, required(second, "rkey2")?);
        required(order, "result")?.write(first.inner.cmp(&second.inner) as c_int);
        Ok(UCS_OK)
    })
}
