//! Streams.

use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use rucx_core::{Outcome, StreamRead};

use crate::abi::*;
use crate::boundary::{Out, answer, required, shortcut_or};
use crate::datatype::{Data, element_size};
use crate::endpoint::Endpoint;
use crate::operation::{Kind, Param, not_now, send_at_once, transfer, try_end_inline};
use crate::reserve;
use crate::tier::{Contiguous, Simplest, Tier};
use crate::worker::Worker;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    shortcut_or(
        "ucp_stream_send_nbx",
        #[inline(always)]
        || try_stream_send_inline::<Simplest>(endpoint, buffer, count, param),
        || stream_send_general(endpoint, buffer, count, param),
    )
}

#[inline(always)]
fn try_stream_send_inline<T: Tier>(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    param: Param,
) -> Option<Outcome> {
    let options = param.options();
    let data = Data::outgoing(buffer, count).bytes::<T>(options)?;
    try_end_inline(
        endpoint,
        options,
        #[inline(always)]
        |engine, peer| engine.try_send_stream_inline(peer, data),
    )
}

#[inline(never)]
extern "C" fn stream_send_general(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    answer(
        "ucp_stream_send_nbx",
        #[inline(always)]
        || {
            if try_stream_send_inline::<Contiguous>(endpoint, buffer, count, param).is_some() {
                return Ok(ptr::null_mut());
            }
            let (core, id) = Endpoint::route(endpoint)?;
            transfer(
                core,
                param.options(),
                Kind::Plain,
                Data::outgoing(buffer, count),
                #[inline(always)]
                move |engine, data, token| engine.send_stream(id, data, token),
                move |engine, data, _| send_at_once(data, |bytes| engine.try_send_stream(id, bytes)),
            )
        },
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut c_void,
    count: usize,
    length: Option<NonNull<usize>>,
    param: Param,
) -> ucs_status_ptr_t {
    answer(
        "ucp_stream_recv_nbx",
        #[inline(always)]
        || {
            let ((core, id), options) = (Endpoint::route(endpoint)?, param.options());
            let read = match options.flags() & UCP_STREAM_RECV_FLAG_WAITALL {
                0 => StreamRead::Available { unit: element_size(options.datatype()).unwrap_or(1).max(1) },
                _ => StreamRead::All,
            };
            transfer(
                core,
                options,
                Kind::Bytes { in_place: length },
                Data::incoming(buffer, count),
                #[inline(always)]
                move |engine, room, token| engine.receive_stream(id, room, read, token),
                move |engine, room, token| {
                    let needed = if let StreamRead::Available { unit } = read { unit } else { room.len() };
                    if engine.stream_available(id)? < needed.min(room.len()) {
                        return Err(not_now());
                    }
                    engine.receive_stream(id, room, read, token)
                },
            )
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_data_nb(
    endpoint: Option<&Endpoint>,
    length: Out<usize>,
) -> ucs_status_ptr_t {
    answer("ucp_stream_recv_data_nb", || {
        let ((core, id), length) = (Endpoint::route(endpoint)?, required(length, "length")?);
        reserve::check_operation()?;
        core.with(|guard| {
            let mut state = guard.borrow();
            let Some(block) = state.engine.take_stream(id)? else { return Ok(ptr::null_mut()) };
            length.write(block.len());
            Ok(state.inbox.lend(block))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_data_release(endpoint: Option<&Endpoint>, data: *mut c_void) {
    answer("ucp_stream_data_release", || crate::active::release(Endpoint::route(endpoint)?.0, data))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: Option<&Worker>,
    entries: Option<NonNull<MaybeUninit<ucp_stream_poll_ep_t>>>,
    capacity: usize,
    _flags: c_uint,
) -> isize {
    answer("ucp_stream_worker_poll", || {
        required(worker, "worker")?.core.with(|guard| {
            let state = &mut *guard.borrow();
            let mut count = 0;
            while count < capacity {
                let entries = required(entries, "poll_eps")?;
                let Some(id) = state.engine.next_readable() else { break };
                let Some(endpoint) = Endpoint::of(&state.engine, id) else { continue };
                let (ep, user_data) = (endpoint.handle(), endpoint.argument());
                // SAFETY: the caller vouches for `capacity` entries.
                unsafe { entries.add(count).as_mut() }.write(ucp_stream_poll_ep_t {
                    ep,
                    user_data,
                    flags: 0,
                    reserved: [0; 16],
                });
                count += 1;
            }
            Ok(count as isize)
        })
    })
}
