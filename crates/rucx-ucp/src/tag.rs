//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use rucx_core::{Delivery, Outcome, Payload, Result, Selector, Unreceived};

use crate::abi::*;
use crate::boundary::{Out, apply, export, invalid, required};
use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::fast_path::{
    FastPath, export_with_fast_path, try_complete_inline, try_receive_inline, try_start_inline,
};
use crate::operation::{Kind, Param, send_immediately, start_with, transfer, would_block};
use crate::reserve;
use crate::worker::Worker;

/// What a probe returns for a message that it leaves in place.
const SEEN: NonNull<Unreceived> = NonNull::dangling();

#[apply(export_with_fast_path)]
fn ucp_tag_send_nbx(
    ep: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let fast_path = |path| {
        let data = Data::outgoing(buffer, count).bytes(param.options(), path)?;
        try_complete_inline(
            ep,
            buffer,
            param.options(),
            #[inline(always)]
            |engine, id| engine.try_send_tag_inline(id, tag, data),
        )
    };
    let (core, id) = Endpoint::route(ep)?;
    transfer(
        core,
        param.options(),
        Kind::Plain,
        Data::outgoing(buffer, count),
        #[inline(always)]
        move |engine, data, token| engine.send_tag(id, tag, data, Delivery::Auto, token),
        move |engine, data, _| send_immediately(data, |bytes| engine.try_send_tag(id, tag, bytes)),
    )
}

#[apply(export)]
fn ucp_tag_send_sync_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let (core, id) = Endpoint::route(endpoint)?;
    transfer(
        core,
        param.options(),
        Kind::Plain,
        Data::outgoing(buffer, count),
        |engine, data, token| engine.send_tag(id, tag, data, Delivery::Synchronous, token),
        |_, _, _| Err(would_block()),
    )
}

#[apply(export_with_fast_path)]
fn ucp_tag_recv_nbx(
    worker: Option<&Worker>,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let fast_path = |path| {
        let options = match path {
            FastPath::Short if buffer.is_null() => return None,
            FastPath::Short => param
                .options()
                .without(UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)?
                .of_plain_bytes()?,
            FastPath::Contiguous => param.options(),
        };
        let (core, data) = (&worker?.core, Data::incoming(buffer, count));
        let (kind, selector) = (Kind::Tagged { tag, mask }, Selector { tag, mask, from: None });
        // A plain buffer owns nothing, and its destructor would be a call.
        let dest = ManuallyDrop::new(data.plain(options)?);
        let posted = try_start_inline(
            core,
            buffer,
            options,
            kind,
            #[inline(always)]
            |engine, token| engine.try_receive_tag_inline(selector, || ManuallyDrop::into_inner(dest), token),
        );
        if posted.is_some() || path == FastPath::Short {
            return posted;
        }
        let room = data.bytes_mut(options, path)?;
        try_receive_inline(
            core,
            buffer,
            options,
            kind,
            #[inline(always)]
            |engine| engine.try_take_unexpected_inline(selector, room),
        )
    };
    transfer(
        &required(worker, "worker")?.core,
        param.options(),
        Kind::Tagged { tag, mask },
        Data::incoming(buffer, count),
        #[inline(always)]
        move |engine, dest, token| engine.receive_tag(Selector { tag, mask, from: None }, dest, token),
        move |engine, dest, token| {
            let rucx_core::WholeMessage { tag, block, .. } =
                engine.take_whole(Selector { tag, mask, from: None })?.ok_or_else(would_block)?;
            engine.fetch(Payload::Here(block), tag, dest, token)
        },
    )
}

#[apply(export)]
fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    remove: c_int,
    info: Option<Out<ucp_tag_recv_info_t>>,
) -> Result<Option<NonNull<Unreceived>>> {
    let selector = Selector { tag, mask, from: None };
    if remove != 0 {
        reserve::check_operation()?;
    }
    let found = worker.core.with(|guard| {
        let engine = &mut guard.borrow().engine;
        if remove == 0 {
            return Some((engine.probe(selector)?, SEEN));
        }
        let message = Box::new(engine.claim(selector)?);
        Some((Outcome { tag: message.tag, length: message.len() }, Box::leak(message).into()))
    });
    let Some((outcome, message)) = found else { return Ok(None) };
    if let Some(info) = info {
        info.write(ucp_tag_recv_info_t { sender_tag: outcome.tag, length: outcome.length });
    }
    Ok(Some(message))
}

#[apply(export)]
fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    buffer: *mut c_void,
    count: usize,
    message: NonNull<Unreceived>,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let options = param.options();
    if message == SEEN {
        return Err(invalid("the message must come from a probe with `remove` set"));
    }
    // SAFETY: a probe boxed it.
    let Unreceived { tag, ref payload, .. } = *unsafe { message.as_ref() };
    let mut dest = Data::incoming(buffer, count).buffer(&worker.core, options)?;
    if options.is_immediate_only() && (matches!(payload, Payload::Coming(_)) || dest.is_on_gpu()) {
        return Err(would_block());
    }
    start_with(&worker.core, options, Kind::Tagged { tag, mask: u64::MAX }, dest, |engine, dest, token| {
        // SAFETY: the caller gives the message up to the receive that starts here.
        let message = unsafe { Box::from_raw(message.as_ptr()) };
        engine.fetch(message.payload, tag, dest, token)
    })
}
