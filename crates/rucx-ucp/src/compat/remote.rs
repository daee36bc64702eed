//! The deprecated calls for remote memory, the blocking ones among them.

use std::ffi::{c_uint, c_void};
use std::ptr::{self, NonNull};

use super::Call;
use crate::abi::*;
use crate::boundary::{Out, answer, required};
use crate::datatype::contiguous;
use crate::endpoint::Endpoint;
use crate::memory::Key;
use crate::operation::Param;
use crate::progress::wait;
use crate::remote::{
    detach, ucp_atomic_op_nbx, ucp_ep_flush_nbx, ucp_get_nbx, ucp_put_nbx, ucp_worker_flush_nbx,
};
use crate::worker::Worker;

const NO_OPTIONS: Param = Param(ptr::null());

/// Starts an operation on `endpoint`, and makes progress until it has ended.
fn block_on(
    function: &'static str,
    endpoint: Option<&Endpoint>,
    begin: impl FnOnce() -> ucs_status_ptr_t,
) -> ucs_status_t {
    answer(function, || Ok(wait(Endpoint::route(endpoint)?.0, begin())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_put_nb(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    length: usize,
    address: u64,
    key: Option<&Key>,
    callback: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe { ucp_put_nbx(endpoint, buffer, length, address, key, Call::new().on_send(callback).param()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_put_nbi(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    length: usize,
    address: u64,
    key: Option<&Key>,
) -> ucs_status_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        let result = ucp_put_nbx(endpoint, buffer, length, address, key, NO_OPTIONS);
        answer("ucp_put_nbi", || Ok(detach(result)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_put(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    length: usize,
    address: u64,
    key: Option<&Key>,
) -> ucs_status_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        block_on("ucp_put", endpoint, || ucp_put_nbx(endpoint, buffer, length, address, key, NO_OPTIONS))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_nb(
    endpoint: Option<&Endpoint>,
    buffer: *mut c_void,
    length: usize,
    address: u64,
    key: Option<&Key>,
    callback: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe { ucp_get_nbx(endpoint, buffer, length, address, key, Call::new().on_send(callback).param()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_nbi(
    endpoint: Option<&Endpoint>,
    buffer: *mut c_void,
    length: usize,
    address: u64,
    key: Option<&Key>,
) -> ucs_status_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        let result = ucp_get_nbx(endpoint, buffer, length, address, key, NO_OPTIONS);
        answer("ucp_get_nbi", || Ok(detach(result)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get(
    endpoint: Option<&Endpoint>,
    buffer: *mut c_void,
    length: usize,
    address: u64,
    key: Option<&Key>,
) -> ucs_status_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        block_on("ucp_get", endpoint, || ucp_get_nbx(endpoint, buffer, length, address, key, NO_OPTIONS))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_flush_nb(
    endpoint: Option<&Endpoint>,
    _flags: c_uint,
    callback: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe { ucp_ep_flush_nbx(endpoint, Call::new().on_send(callback).param()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_flush(endpoint: Option<&Endpoint>) -> ucs_status_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe { block_on("ucp_ep_flush", endpoint, || ucp_ep_flush_nbx(endpoint, NO_OPTIONS)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_flush_nb(
    worker: Option<&Worker>,
    _flags: c_uint,
    callback: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe { ucp_worker_flush_nbx(worker, Call::new().on_send(callback).param()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_flush(worker: Option<&Worker>) -> ucs_status_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        answer("ucp_worker_flush", || {
            Ok(wait(&required(worker, "worker")?.core, ucp_worker_flush_nbx(worker, NO_OPTIONS)))
        })
    }
}

/// Starts an atomic whose operand is the low `size` bytes of `value`.
///
/// # Safety
/// As for `ucp_atomic_op_nbx`.
unsafe fn atomic(
    endpoint: Option<&Endpoint>,
    opcode: ucp_atomic_op_t,
    value: u64,
    size: usize,
    address: u64,
    key: Option<&Key>,
    call: &mut Call,
) -> ucs_status_ptr_t {
    let narrow = value as u32;
    let operand = if size == 4 { NonNull::from(&narrow).cast() } else { NonNull::from(&value).cast() };
    // SAFETY: the operand is read at once; the caller vouches for the rest.
    unsafe {
        ucp_atomic_op_nbx(
            endpoint,
            opcode,
            Some(operand),
            1,
            address,
            key,
            call.datatype(contiguous(size)).param(),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_post(
    endpoint: Option<&Endpoint>,
    opcode: ucp_atomic_post_op_t,
    value: u64,
    size: usize,
    address: u64,
    key: Option<&Key>,
) -> ucs_status_t {
    let opcode = match opcode {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        _ => UCP_ATOMIC_OP_LAST,
    };
    // SAFETY: the caller's arguments are passed on.
    let result = unsafe { atomic(endpoint, opcode, value, size, address, key, &mut Call::new()) };
    answer("ucp_atomic_post", || Ok(detach(result).min(UCS_OK)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_fetch_nb(
    endpoint: Option<&Endpoint>,
    opcode: ucp_atomic_fetch_op_t,
    value: u64,
    result: *mut c_void,
    size: usize,
    address: u64,
    key: Option<&Key>,
    callback: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let opcode = match opcode {
        UCP_ATOMIC_FETCH_OP_FADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_FETCH_OP_SWAP => UCP_ATOMIC_OP_SWAP,
        UCP_ATOMIC_FETCH_OP_CSWAP => UCP_ATOMIC_OP_CSWAP,
        UCP_ATOMIC_FETCH_OP_FAND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_FETCH_OP_FOR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_FETCH_OP_FXOR => UCP_ATOMIC_OP_XOR,
        _ => UCP_ATOMIC_OP_LAST,
    };
    // SAFETY: the caller's arguments are passed on.
    unsafe {
        atomic(
            endpoint,
            opcode,
            value,
            size,
            address,
            key,
            Call::new().reply_buffer(result).on_send(callback),
        )
    }
}

/// Runs a fetching atomic on a word of type `T`. `stored` is what a compare-and-swap would store.
fn exchange<T: Copy + Into<u64>>(
    endpoint: Option<&Endpoint>,
    opcode: ucp_atomic_op_t,
    value: T,
    mut stored: T,
    address: u64,
    key: Option<&Key>,
    result: Out<T>,
) -> ucs_status_t {
    answer("a blocking atomic", || {
        let ((core, _), result) = (Endpoint::route(endpoint)?, required(result, "result")?);
        let mut call = Call::new();
        call.reply_buffer((&raw mut stored).cast());
        // SAFETY: `stored` outlasts the operation, since this waits for its end.
        let status = wait(core, unsafe {
            atomic(endpoint, opcode, value.into(), size_of::<T>(), address, key, &mut call)
        });
        if status == UCS_OK {
            result.write(stored);
        }
        Ok(status)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_add32(
    endpoint: Option<&Endpoint>,
    add: u32,
    address: u64,
    key: Option<&Key>,
) -> ucs_status_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe { ucp_atomic_post(endpoint, UCP_ATOMIC_POST_OP_ADD, add.into(), 4, address, key) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_add64(
    endpoint: Option<&Endpoint>,
    add: u64,
    address: u64,
    key: Option<&Key>,
) -> ucs_status_t {
    // SAFETY: the caller's arguments are passed on.
    unsafe { ucp_atomic_post(endpoint, UCP_ATOMIC_POST_OP_ADD, add, 8, address, key) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_fadd32(
    endpoint: Option<&Endpoint>,
    add: u32,
    address: u64,
    key: Option<&Key>,
    result: Out<u32>,
) -> ucs_status_t {
    exchange(endpoint, UCP_ATOMIC_OP_ADD, add, 0, address, key, result)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_fadd64(
    endpoint: Option<&Endpoint>,
    add: u64,
    address: u64,
    key: Option<&Key>,
    result: Out<u64>,
) -> ucs_status_t {
    exchange(endpoint, UCP_ATOMIC_OP_ADD, add, 0, address, key, result)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_swap32(
    endpoint: Option<&Endpoint>,
    swap: u32,
    address: u64,
    key: Option<&Key>,
    result: Out<u32>,
) -> ucs_status_t {
    exchange(endpoint, UCP_ATOMIC_OP_SWAP, swap, 0, address, key, result)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_swap64(
    endpoint: Option<&Endpoint>,
    swap: u64,
    address: u64,
    key: Option<&Key>,
    result: Out<u64>,
) -> ucs_status_t {
    exchange(endpoint, UCP_ATOMIC_OP_SWAP, swap, 0, address, key, result)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_cswap32(
    endpoint: Option<&Endpoint>,
    compare: u32,
    swap: u32,
    address: u64,
    key: Option<&Key>,
    result: Out<u32>,
) -> ucs_status_t {
    exchange(endpoint, UCP_ATOMIC_OP_CSWAP, compare, swap, address, key, result)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_cswap64(
    endpoint: Option<&Endpoint>,
    compare: u64,
    swap: u64,
    address: u64,
    key: Option<&Key>,
    result: Out<u64>,
) -> ucs_status_t {
    exchange(endpoint, UCP_ATOMIC_OP_CSWAP, compare, swap, address, key, result)
}
