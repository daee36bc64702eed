//! Put, get, fence and flush.

use std::ffi::c_void;
use std::ptr::NonNull;

use rucx_core::{Access, Buffer, EndpointId, Engine, INLINE_LIMIT, Place, Result, Started, Token};

use crate::abi::*;
use crate::boundary::{Fields, apply, export, invalid, required, unsupported};
use crate::datatype::{Data, array, is_valid_range};
use crate::endpoint::Endpoint;
use crate::fast_path::{export_with_fast_path, try_complete_inline};
use crate::memory::{Key, lies_within};
use crate::operation::{
    DONE, Kind, Options, Param, after_earlier_events, option, start, transfer, would_block,
};
use crate::request::detach;
use crate::reserve;
use crate::worker::{Core, Worker, with_state};

/// A generous bound on what a piece of a list costs if it has to wait, in queues that grow by doubling.
const PIECE_BYTES: usize = 512;

#[apply(export_with_fast_path)]
fn ucp_put_nbx(
    ep: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let fast_path = |path| {
        let data = Data::outgoing(buffer, count).bytes(param.options(), path)?;
        try_complete_inline(ep, buffer, param.options(), |engine, id| {
            engine.try_put_inline(id, &key?.inner, address, data)
        })
    };
    let ((core, id), options, data) = (Endpoint::route(ep)?, param.options(), Data::outgoing(buffer, count));
    let Some(Key { inner: key, .. }) = key.filter(|_| count > 0 && !options.is_immediate_only()) else {
        return put_special_case(core, id, buffer, count, address, key, options);
    };
    transfer(
        core,
        options,
        Kind::Plain,
        data,
        #[inline(always)]
        move |engine, data, token| engine.put(id, key, address, data, None, token),
        |_, _, _| Err(would_block()),
    )
}

/// A put of nothing, of a list of pieces, or one that must end at once.
#[inline(never)]
fn put_special_case(
    core: &Core,
    id: EndpointId,
    buffer: *const c_void,
    count: usize,
    address: u64,
    key: Option<&Key>,
    options: Options,
) -> Result<ucs_status_ptr_t> {
    if count == 0 {
        return start(core, options, Kind::Plain, |_, _| Ok(DONE));
    }
    if options.datatype() == UCP_DATATYPE_SGL {
        return access_sgl(core, id, (buffer, count), true, options);
    }
    let (key, mut data) =
        (&required(key, "rkey")?.inner, Data::outgoing(buffer, count).buffer(core, options)?);
    if data.len() > INLINE_LIMIT || data.is_on_gpu() {
        return Err(would_block());
    }
    // With a copy of its own, a put that has got under way is as good as done.
    let copy = Buffer::packed(Copied(data.to_vec()?));
    let result = start(core, Options::NONE, Kind::Plain, |engine, token| {
        match engine.put(id, key, address, copy, None, token)? {
            Started::Pending if engine.cancel(token, Place::Endpoint(id)) => Err(would_block()),
            started => Ok(started),
        }
    })?;
    match detach(result) {
        UCS_OK.. => start(core, options, Kind::Plain, |_, _| Ok(DONE)),
        _ => Ok(result),
    }
}

struct Copied(Vec<u8>);

impl rucx_core::Pack for Copied {
    fn packed_length(&self) -> usize {
        self.0.len()
    }

    fn pack(&mut self, offset: usize, dest: &mut [u8]) -> usize {
        dest.copy_from_slice(&self.0[offset..][..dest.len()]);
        dest.len()
    }
}

/// Puts or gets a scatter-gather list, as one operation.
#[inline(never)]
fn access_sgl(
    core: &Core,
    id: EndpointId,
    (local, count): (*const c_void, usize),
    is_put: bool,
    options: Options,
) -> Result<ucs_status_ptr_t> {
    let remote = option!(options.remote if UCP_OP_ATTR_FIELD_REMOTE).unwrap_or_default();
    let local = Fields(required(NonNull::new(local.cast_mut()), "buffer")?.cast::<ucp_dt_local_sgl_t>());
    let remote = Fields(required(NonNull::new(remote.cast_mut()), "remote")?.cast::<ucp_dt_remote_sgl_t>());
    if option!(options.remote_datatype if UCP_OP_ATTR_FIELD_REMOTE_DATATYPE) != Some(UCP_DATATYPE_SGL)
        || option!(options.remote_count if UCP_OP_ATTR_FIELD_REMOTE_COUNT).unwrap_or(count) != count
    {
        return Err(invalid("a local list needs a remote list with as many pieces"));
    }
    if local.has(UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES) {
        return Err(unsupported("`counts` and `strides` in a scatter-gather list"));
    }
    let starts = array(local.buffers().get().unwrap_or_default(), count, "`buffers`")?;
    let lengths = array(local.lengths().get().unwrap_or_default(), count, "`lengths`")?;
    let remote_lengths = array(remote.lengths().get().unwrap_or_default(), count, "`lengths`")?;
    let addresses = array(remote.remote_addrs().get().unwrap_or_default(), count, "`remote_addrs`")?;
    let keys = array(remote.rkeys().get().unwrap_or_default().cast::<Option<&Key>>(), count, "`rkeys`")?;
    reserve::check_room(count.saturating_mul(PIECE_BYTES), "the pieces of a scatter-gather list")?;
    let (right, verb) = if is_put { (Access::WriteOnly, "written") } else { (Access::ReadOnly, "read") };
    let pieces = (0..count).filter(|&index| lengths[index] > 0).map(|index| {
        let (key, address, length) =
            (&required(keys[index], "rkeys")?.inner, addresses[index], lengths[index]);
        if remote_lengths[index] != length || !is_valid_range(starts[index], length) {
            return Err(invalid(format!("piece {index} is null, or its two lengths differ")));
        }
        let is_allowed = [Access::ReadWrite, right].contains(&key.access());
        if !is_allowed || !lies_within(address, length, key.address(), key.len()) {
            return Err(invalid(format!("the key of piece {index} does not let it be {verb}")));
        }
        let as_bytes = Options { mask: options.mask & !UCP_OP_ATTR_FIELD_DATATYPE, ..options };
        let data = if is_put {
            Data::outgoing(starts[index], length)
        } else {
            Data::incoming(starts[index], length)
        };
        Ok((key, address, data.buffer(core, as_bytes)?))
    });
    let pieces = pieces.collect::<Result<Vec<_>>>()?;
    if options.is_immediate_only() {
        return Err(would_block());
    }
    start(core, options, Kind::Plain, |engine, token| engine.access_pieces(id, is_put, pieces, token))
}

#[apply(export_with_fast_path)]
fn ucp_get_nbx(
    ep: Option<&Endpoint>,
    buffer: *mut c_void,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let fast_path = |path| {
        let data = Data::incoming(buffer, count).bytes_mut(param.options(), path)?;
        try_complete_inline(ep, buffer, param.options(), |engine, id| {
            engine.try_get_inline(id, &key?.inner, address, data)
        })
    };
    let ((core, id), options) = (Endpoint::route(ep)?, param.options());
    if options.datatype() == UCP_DATATYPE_SGL {
        return match count {
            0 => start(core, options, Kind::Plain, |_, _| Ok(DONE)),
            _ => access_sgl(core, id, (buffer, count), false, options),
        };
    }
    transfer(
        core,
        options,
        Kind::Plain,
        Data::incoming(buffer, count),
        #[inline(always)]
        move |engine, dest, token| match count {
            0 => Ok(DONE),
            _ => engine.get(id, &required(key, "rkey")?.inner, address, dest, token),
        },
        |_, _, _| Err(would_block()),
    )
}

#[apply(export)]
fn ucp_worker_fence(worker: &Worker) -> Result<ucs_status_t> {
    with_state(&worker.core, |state| state.engine.fence());
    Ok(UCS_OK)
}

/// Flushes one endpoint, or all. MPI does so after each access, so it is a per-message path.
#[inline(always)]
fn flush(engine: &mut Engine, id: Option<EndpointId>, token: Token) -> Result<Started> {
    let started = match id {
        Some(id) => engine.flush(id, token)?,
        None => engine.flush_all(token)?,
    };
    Ok(after_earlier_events(engine, started, token))
}

#[apply(export)]
fn ucp_ep_flush_nbx(endpoint: Option<&Endpoint>, param: Param) -> Result<ucs_status_ptr_t> {
    let (core, id) = Endpoint::route(endpoint)?;
    start(
        core,
        param.options(),
        Kind::Plain,
        #[inline(always)]
        |engine, token| {
            // What a closed endpoint has yet to finish is the worker's.
            let is_closed = endpoint.is_some_and(Endpoint::is_closed);
            flush(engine, (!is_closed).then_some(id), token)
        },
    )
}

#[apply(export)]
fn ucp_worker_flush_nbx(worker: &Worker, param: Param) -> Result<ucs_status_ptr_t> {
    start(&worker.core, param.options(), Kind::Plain, |engine, token| flush(engine, None, token))
}
