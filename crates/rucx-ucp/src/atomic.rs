//! Atomics. The operand is read before the call returns; only `reply_buffer` is used later.

use std::ffi::c_void;
use std::ptr::NonNull;

use rucx_core::{Atomic, AtomicOp, Result, Started, Width};

use crate::abi::*;
use crate::boundary::{apply, invalid, required};
use crate::datatype::contiguous;
use crate::endpoint::Endpoint;
use crate::fast_path::{FastPath, export_with_fast_path, try_complete_inline_unchecked};
use crate::gpu::{check_host, may_be_host};
use crate::memory::Key;
use crate::operation::{DONE, Kind, Options, Param, option, start_locked, would_block};
use crate::worker::State;

#[apply(export_with_fast_path)]
fn ucp_atomic_op_nbx(
    ep: Option<&Endpoint>,
    opcode: ucp_atomic_op_t,
    buffer: Option<NonNull<c_void>>,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let fast_path = |path| {
        // Counters are what atomics are most used for.
        let is_counter = opcode == UCP_ATOMIC_OP_ADD && param.options().datatype() == contiguous(8);
        if path == FastPath::Short && !is_counter {
            return None;
        }
        let options =
            param.options().without(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FLAG_NO_IMM_CMPL)?;
        let width = atomic_width(count, options).ok()?;
        try_complete_inline_unchecked(
            ep,
            options,
            #[inline(always)]
            |state, id| {
                let is_host = |word: NonNull<c_void>| state.gpus.is_in_heap(word.addr().get());
                let are_host = || is_declared_host(options) || words(buffer, options).all(is_host);
                if !(state.gpus.is_quiet() || (path == FastPath::Contiguous && are_host())) {
                    return None;
                }
                let (atomic, kind) = describe_atomic(opcode, buffer, width, options).ok()?;
                let Started::Done(old) = state.engine.try_atomic_inline(id, &key?.inner, address, atomic)?
                else {
                    return None;
                };
                kind.store_fetched(&old);
                Some(DONE)
            },
        )
    };
    let ((core, id), key, options) = (Endpoint::route(ep)?, &required(key, "rkey")?.inner, param.options());
    check_host(options.memory_type(), "an atomic's operand")?;
    let width = atomic_width(count, options).map_err(invalid)?;
    core.with(|guard| {
        let mut state = guard.borrow();
        if !(state.gpus.is_quiet() || is_declared_host(options)) {
            words(buffer, options).try_for_each(|word| require_host(&mut state, word))?;
        }
        let (atomic, kind) = describe_atomic(opcode, buffer, width, options).map_err(invalid)?;
        if options.is_immediate_only() {
            return Err(would_block());
        }
        start_locked(core, guard, state, options, kind, |engine, token| {
            engine.atomic(id, key, address, atomic, token)
        })
    })
}

/// The caller's words that an atomic reads or writes.
#[inline(always)]
fn words(buffer: Option<NonNull<c_void>>, options: Options) -> impl Iterator<Item = NonNull<c_void>> {
    buffer.into_iter().chain(reply_buffer(options))
}

#[inline(always)]
fn reply_buffer(options: Options) -> Option<NonNull<c_void>> {
    option!(options.reply_buffer if UCP_OP_ATTR_FIELD_REPLY_BUFFER).and_then(NonNull::new)
}

/// A `memh` says nothing of the reply's buffer, so only a type counts.
#[inline(always)]
fn is_declared_host(options: Options) -> bool {
    options.memory_type() == Some(UCS_MEMORY_TYPE_HOST)
}

/// The processor reads and writes an atomic's words, and would fault on a GPU's.
pub fn require_host(state: &mut State, word: NonNull<c_void>) -> Result<()> {
    state.gpus.require_host(word.as_ptr() as u64, "an atomic's operand and result")
}

/// The word that the arguments describe, or what is wrong with them.
#[inline(always)]
fn atomic_width(count: usize, options: Options) -> Result<Width, &'static str> {
    match options.datatype() {
        _ if !may_be_host(options.memory_type()) => Err("an atomic's operand must be in host memory"),
        datatype if count == 1 && datatype == contiguous(8) => Ok(Width::Bits64),
        datatype if count == 1 && datatype == contiguous(4) => Ok(Width::Bits32),
        _ => Err("an atomic takes one element of a contiguous datatype of 4 or 8 bytes"),
    }
}

/// Likewise, what they ask for.
#[inline(always)]
fn describe_atomic(
    opcode: ucp_atomic_op_t,
    buffer: Option<NonNull<c_void>>,
    width: Width,
    options: Options,
) -> Result<(Atomic, Kind), &'static str> {
    let reply = reply_buffer(options);
    // SAFETY: the caller vouches for a word in each of its buffers.
    let read = |word: NonNull<c_void>| unsafe {
        match width {
            Width::Bits32 => word.cast::<u32>().read_unaligned().into(),
            Width::Bits64 => word.cast::<u64>().read_unaligned(),
        }
    };
    let given = read(buffer.ok_or("`buffer` is null")?);
    let (op, operand) = match opcode {
        UCP_ATOMIC_OP_ADD => (AtomicOp::Add, given),
        UCP_ATOMIC_OP_SWAP => (AtomicOp::Swap, given),
        // UCP passes the value to compare in `buffer`, and the one to store in `reply_buffer`.
        UCP_ATOMIC_OP_CSWAP => (
            AtomicOp::CompareSwap { expected: given },
            read(reply.ok_or("a compare-and-swap needs a `reply_buffer`")?),
        ),
        UCP_ATOMIC_OP_AND => (AtomicOp::And, given),
        UCP_ATOMIC_OP_OR => (AtomicOp::Or, given),
        UCP_ATOMIC_OP_XOR => (AtomicOp::Xor, given),
        _ => return Err("there is no such atomic operation"),
    };
    Ok((
        Atomic { op, operand, width, fetch: reply.is_some() },
        reply.map_or(Kind::Plain, |reply| Kind::Fetch { reply, width }),
    ))
}
