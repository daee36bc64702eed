//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use rucx_core::{Delivery, Outcome, Payload, Selector, Unreceived};

use crate::abi::*;
use crate::boundary::{Answer, Out, answer, catch, invalid, required, shortcut_or};
use crate::datatype::Data;
use crate::endpoint::Endpoint;
use crate::operation::{
    Kind, Options, Param, not_now, send_at_once, start_with, transfer, try_end_inline, try_start_inline,
};
use crate::reserve;
use crate::tier::{Contiguous, Simplest, Tier};
use crate::worker::Worker;

/// What a probe returns for a message that it leaves in place.
const SEEN: NonNull<Unreceived> = NonNull::dangling();

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: Param,
) -> ucs_status_ptr_t {
    shortcut_or(
        "ucp_tag_send_nbx",
        #[inline(always)]
        || try_tag_send_inline::<Simplest>(endpoint, buffer, count, tag, param),
        || tag_send_general(endpoint, buffer, count, tag, param),
    )
}

#[inline(always)]
fn try_tag_send_inline<T: Tier>(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: Param,
) -> Option<Outcome> {
    let options = param.options();
    let data = Data::outgoing(buffer, count).bytes::<T>(options)?;
    try_end_inline(
        endpoint,
        options,
        #[inline(always)]
        |engine, peer| engine.try_send_tag_inline(peer, tag, data),
    )
}

#[inline(never)]
extern "C" fn tag_send_general(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: Param,
) -> ucs_status_ptr_t {
    answer(
        "ucp_tag_send_nbx",
        #[inline(always)]
        || {
            if try_tag_send_inline::<Contiguous>(endpoint, buffer, count, tag, param).is_some() {
                return Ok(ptr::null_mut());
            }
            let (core, id) = Endpoint::route(endpoint)?;
            transfer(
                core,
                param.options(),
                Kind::Plain,
                Data::outgoing(buffer, count),
                #[inline(always)]
                move |engine, data, token| engine.send_tag(id, tag, data, Delivery::Auto, token),
                move |engine, data, _| send_at_once(data, |bytes| engine.try_send_tag(id, tag, bytes)),
            )
        },
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: Param,
) -> ucs_status_ptr_t {
    answer("ucp_tag_send_sync_nbx", || {
        let (core, id) = Endpoint::route(endpoint)?;
        transfer(
            core,
            param.options(),
            Kind::Plain,
            Data::outgoing(buffer, count),
            |engine, data, token| engine.send_tag(id, tag, data, Delivery::Rendezvous, token),
            |_, _, _| Err(not_now()),
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: Option<&Worker>,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: Param,
) -> ucs_status_ptr_t {
    let options = param
        .options()
        .without(Simplest::LEAVES | UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    let options = options.filter(|_| !buffer.is_null());
    let posted = catch(
        "ucp_tag_recv_nbx",
        #[inline(always)]
        || try_tag_recv_inline(worker?, buffer, count, tag, mask, options?),
    );
    match posted {
        Ok(Some(request)) => request,
        Ok(None) => tag_recv_general(worker, buffer, count, tag, mask, param),
        Err(status) => Answer::failure(status),
    }
}

#[inline(always)]
fn try_tag_recv_inline(
    worker: &Worker,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    options: Options,
) -> Option<ucs_status_ptr_t> {
    let room = ManuallyDrop::new(Data::incoming(buffer, count).plain(options)?);
    try_start_inline(
        &worker.core,
        options,
        Kind::Tagged { tag, mask },
        #[inline(always)]
        |engine, token| {
            engine.try_receive_tag_inline(
                Selector { tag, mask, from: None },
                || ManuallyDrop::into_inner(room),
                token,
            )
        },
    )
}

#[inline(never)]
extern "C" fn tag_recv_general(
    worker: Option<&Worker>,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: Param,
) -> ucs_status_ptr_t {
    answer(
        "ucp_tag_recv_nbx",
        #[inline(always)]
        || {
            let worker = required(worker, "worker")?;
            if let Some(request) = try_tag_recv_inline(worker, buffer, count, tag, mask, param.options()) {
                return Ok(request);
            }
            transfer(
                &worker.core,
                param.options(),
                Kind::Tagged { tag, mask },
                Data::incoming(buffer, count),
                #[inline(always)]
                move |engine, room, token| {
                    engine.receive_tag(Selector { tag, mask, from: None }, room, token)
                },
                move |engine, room, token| {
                    let (tag, block) =
                        engine.take_whole(Selector { tag, mask, from: None })?.ok_or_else(not_now)?;
                    engine.fetch(Payload::Here(block), tag, room, token)
                },
            )
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_probe_nb(
    worker: Option<&Worker>,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    remove: c_int,
    info: Out<ucp_tag_recv_info_t>,
) -> Option<NonNull<Unreceived>> {
    answer("ucp_tag_probe_nb", || {
        let selector = Selector { tag, mask, from: None };
        if remove != 0 {
            reserve::check_operation()?;
        }
        let found = required(worker, "worker")?.core.with(|guard| {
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
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: Option<&Worker>,
    buffer: *mut c_void,
    count: usize,
    message: Option<NonNull<Unreceived>>,
    param: Param,
) -> ucs_status_ptr_t {
    answer("ucp_tag_msg_recv_nbx", || {
        let (worker, message, options) =
            (required(worker, "worker")?, required(message, "message")?, param.options());
        if message == SEEN {
            return Err(invalid("the message must come from a probe with `remove` set"));
        }
        // SAFETY: a probe boxed it.
        let Unreceived { tag, ref payload, .. } = *unsafe { message.as_ref() };
        let mut room = Data::incoming(buffer, count).buffer(&worker.core, options)?;
        if options.is_now_or_never() && (matches!(payload, Payload::Coming(_)) || room.is_on_gpu()) {
            return Err(not_now());
        }
        start_with(
            &worker.core,
            options,
            Kind::Tagged { tag, mask: u64::MAX },
            room,
            |engine, room, token| {
                // SAFETY: the caller gives the message up to the receive that starts here.
                let message = unsafe { Box::from_raw(message.as_ptr()) };
                engine.fetch(message.payload, tag, room, token)
            },
        )
    })
}
