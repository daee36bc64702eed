//! Streams.

use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use rucx_core::{Result, StreamRead};

use crate::abi::*;
use crate::boundary::{Out, apply, export, required};
use crate::datatype::{Data, element_size};
use crate::endpoint::Endpoint;
use crate::fast_path::{export_with_fast_path, try_complete_inline};
use crate::operation::{Kind, Param, send_immediately, transfer, would_block};
use crate::reserve;
use crate::worker::{Worker, with_state};

#[apply(export_with_fast_path)]
fn ucp_stream_send_nbx(
    ep: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let fast_path = |path| {
        let data = Data::outgoing(buffer, count).bytes(param.options(), path)?;
        try_complete_inline(
            ep,
            buffer,
            param.options(),
            #[inline(always)]
            |engine, id| engine.try_send_stream_inline(id, data),
        )
    };
    let (core, id) = Endpoint::route(ep)?;
    transfer(
        core,
        param.options(),
        Kind::Plain,
        Data::outgoing(buffer, count),
        #[inline(always)]
        move |engine, data, token| engine.send_stream(id, data, token),
        move |engine, data, _| send_immediately(data, |bytes| engine.try_send_stream(id, bytes)),
    )
}

#[apply(export)]
fn ucp_stream_recv_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut c_void,
    count: usize,
    length: Option<NonNull<usize>>,
    param: Param,
) -> Result<ucs_status_ptr_t> {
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
        move |engine, dest, token| engine.receive_stream(id, dest, read, token),
        move |engine, dest, token| {
            let needed = if let StreamRead::Available { unit } = read { unit } else { dest.len() };
            if engine.stream_available(id)? < needed.min(dest.len()) {
                return Err(would_block());
            }
            engine.receive_stream(id, dest, read, token)
        },
    )
}

#[apply(export)]
fn ucp_stream_recv_data_nb(endpoint: Option<&Endpoint>, length: Out<usize>) -> Result<ucs_status_ptr_t> {
    let (core, id) = Endpoint::route(endpoint)?;
    reserve::check_operation()?;
    with_state(core, |state| {
        let Some(block) = state.engine.take_stream(id)? else { return Ok(ptr::null_mut()) };
        length.write(block.len());
        Ok(state.am.keep(block))
    })
}

#[apply(export)]
fn ucp_stream_data_release(endpoint: Option<&Endpoint>, data: *mut c_void) -> Result<()> {
    crate::am::release(Endpoint::route(endpoint)?.0, data)
}

#[apply(export)]
fn ucp_stream_worker_poll(
    worker: &Worker,
    entries: Option<NonNull<MaybeUninit<ucp_stream_poll_ep_t>>>,
    capacity: usize,
    _flags: c_uint,
) -> Result<isize> {
    with_state(&worker.core, |state| {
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
}
