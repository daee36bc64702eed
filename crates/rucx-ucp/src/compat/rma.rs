//! The deprecated calls for remote memory, the blocking ones among them.

use std::ffi::{c_uint, c_void};
use std::ptr::{self, NonNull};

use rucx_core::Result;

use super::Call;
use crate::abi::*;
use crate::atomic::{require_host, ucp_atomic_op_nbx};
use crate::boundary::{Out, apply, entry_point, export, required};
use crate::datatype::contiguous;
use crate::endpoint::Endpoint;
use crate::memory::Key;
use crate::operation::Param;
use crate::progress::wait;
use crate::request::detach;
use crate::rma::{ucp_ep_flush_nbx, ucp_get_nbx, ucp_put_nbx, ucp_worker_flush_nbx};
use crate::worker::{Worker, with_state};

const NO_OPTIONS: Param = Param(ptr::null());

/// Starts an operation on `endpoint`, and makes progress until it has ended.
fn block_on(
    function: &'static str,
    endpoint: Option<&Endpoint>,
    begin: impl FnOnce() -> ucs_status_ptr_t,
) -> ucs_status_t {
    entry_point(function, || Ok(wait(Endpoint::route(endpoint)?.0, begin())))
}

forward! {
    fn ucp_put_nb(
        ep: Option<&Endpoint>, buffer: *const c_void, length: usize, address: u64, key: Option<&Key>,
        callback: ucp_send_callback_t,
    ) -> ucs_status_ptr_t {
        ucp_put_nbx(ep, buffer, length, address, key, Call::new().on_send(callback).param())
    }

    fn ucp_put_nbi(
        ep: Option<&Endpoint>, buffer: *const c_void, length: usize, address: u64, key: Option<&Key>,
    ) -> ucs_status_t {
        let result = ucp_put_nbx(ep, buffer, length, address, key, NO_OPTIONS);
        entry_point("ucp_put_nbi", || Ok(detach(result)))
    }

    fn ucp_put(
        ep: Option<&Endpoint>, buffer: *const c_void, length: usize, address: u64, key: Option<&Key>,
    ) -> ucs_status_t {
        block_on("ucp_put", ep, || ucp_put_nbx(ep, buffer, length, address, key, NO_OPTIONS))
    }

    fn ucp_get_nb(
        ep: Option<&Endpoint>, buffer: *mut c_void, length: usize, address: u64, key: Option<&Key>,
        callback: ucp_send_callback_t,
    ) -> ucs_status_ptr_t {
        ucp_get_nbx(ep, buffer, length, address, key, Call::new().on_send(callback).param())
    }

    fn ucp_get_nbi(
        ep: Option<&Endpoint>, buffer: *mut c_void, length: usize, address: u64, key: Option<&Key>,
    ) -> ucs_status_t {
        let result = ucp_get_nbx(ep, buffer, length, address, key, NO_OPTIONS);
        entry_point("ucp_get_nbi", || Ok(detach(result)))
    }

    fn ucp_get(
        ep: Option<&Endpoint>, buffer: *mut c_void, length: usize, address: u64, key: Option<&Key>,
    ) -> ucs_status_t {
        block_on("ucp_get", ep, || ucp_get_nbx(ep, buffer, length, address, key, NO_OPTIONS))
    }

    fn ucp_ep_flush_nb(
        ep: Option<&Endpoint>, _flags: c_uint, callback: ucp_send_callback_t,
    ) -> ucs_status_ptr_t {
        ucp_ep_flush_nbx(ep, Call::new().on_send(callback).param())
    }

    fn ucp_ep_flush(ep: Option<&Endpoint>) -> ucs_status_t {
        block_on("ucp_ep_flush", ep, || ucp_ep_flush_nbx(ep, NO_OPTIONS))
    }

    fn ucp_worker_flush_nb(
        worker: Option<&Worker>, _flags: c_uint, callback: ucp_send_callback_t,
    ) -> ucs_status_ptr_t {
        ucp_worker_flush_nbx(worker, Call::new().on_send(callback).param())
    }
}

#[apply(export)]
fn ucp_worker_flush(worker: &Worker) -> Result<ucs_status_t> {
    // SAFETY: the caller's argument is passed on.
    Ok(wait(&worker.core, unsafe { ucp_worker_flush_nbx(Some(worker), NO_OPTIONS) }))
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
    let param = call.datatype(contiguous(size)).param();
    // SAFETY: the operand is read at once; the caller vouches for the rest.
    unsafe { ucp_atomic_op_nbx(endpoint, opcode, Some(operand), 1, address, key, param) }
}

forward! {
    fn ucp_atomic_post(
        ep: Option<&Endpoint>, opcode: ucp_atomic_post_op_t, value: u64, size: usize, address: u64, key: Option<&Key>,
    ) -> ucs_status_t {
        let opcode = match opcode {
            UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
            _ => UCP_ATOMIC_OP_LAST,
        };
        let result = atomic(ep, opcode, value, size, address, key, &mut Call::new());
        // Unlike a put, this has no buffer left in use, so it never says INPROGRESS.
        entry_point("ucp_atomic_post", || Ok(detach(result).min(UCS_OK)))
    }

    fn ucp_atomic_fetch_nb(
        ep: Option<&Endpoint>, opcode: ucp_atomic_fetch_op_t, value: u64, result: *mut c_void, size: usize,
        address: u64, key: Option<&Key>, callback: ucp_send_callback_t,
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
        atomic(ep, opcode, value, size, address, key, Call::new().reply_buffer(result).on_send(callback))
    }
}

/// Runs a fetching atomic on a word of type `T`. `stored` is what a compare-and-swap would store.
///
/// # Safety
/// As for `ucp_atomic_op_nbx`.
unsafe fn fetch_blocking<T: Copy + Into<u64>>(
    endpoint: Option<&Endpoint>,
    opcode: ucp_atomic_op_t,
    value: T,
    mut stored: T,
    address: u64,
    key: Option<&Key>,
    result: Option<Out<T>>,
) -> ucs_status_t {
    entry_point("a blocking atomic", || {
        let ((core, _), result) = (Endpoint::route(endpoint)?, required(result, "result")?);
        with_state(core, |state| require_host(state, NonNull::from(&mut *result).cast()))?;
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

/// Exports the oldest atomics, which exist once for each width of word.
macro_rules! sized_atomics {
    ($word:ty: $add:ident, $fadd:ident, $swap:ident, $cswap:ident) => {
        forward! {
            fn $add(ep: Option<&Endpoint>, add: $word, address: u64, key: Option<&Key>) -> ucs_status_t {
                ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add.into(), size_of::<$word>(), address, key)
            }

            fn $fadd(
                ep: Option<&Endpoint>, add: $word, address: u64, key: Option<&Key>, result: Option<Out<$word>>,
            ) -> ucs_status_t {
                fetch_blocking(ep, UCP_ATOMIC_OP_ADD, add, 0, address, key, result)
            }

            fn $swap(
                ep: Option<&Endpoint>, swap: $word, address: u64, key: Option<&Key>, result: Option<Out<$word>>,
            ) -> ucs_status_t {
                fetch_blocking(ep, UCP_ATOMIC_OP_SWAP, swap, 0, address, key, result)
            }

            fn $cswap(
                ep: Option<&Endpoint>, compare: $word, swap: $word, address: u64, key: Option<&Key>,
                result: Option<Out<$word>>,
            ) -> ucs_status_t {
                fetch_blocking(ep, UCP_ATOMIC_OP_CSWAP, compare, swap, address, key, result)
            }
        }
    };
}
sized_atomics!(u32: ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32);
sized_atomics!(u64: ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64);
