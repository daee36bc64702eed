//! Active messages, and the received data that the caller keeps.
//!
//! The caller knows a message by the address of its data, which for a rendezvous is only a name. A message
//! stays with `deliver` while its handler runs, so that its header does too, and is filed only if it is kept.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::ptr::{self, NonNull};

use rucx_core::{
    ActiveMessage, Block, CopiedAm, Delivery, Guard, INLINE_LIMIT, Outcome, Payload, RendezvousHandle,
};
use rucx_core::{ErrorKind, Result};

use crate::abi::*;
use crate::boundary::{Fields, answer, invalid, read, required, shortcut_or};
use crate::datatype::{Data, array};
use crate::endpoint::{self, Endpoint};
use crate::operation::{
    Kind, Options, Param, admit, not_now, option, send_at_once, start_with, transfer, try_end_inline,
};
use crate::progress::{Borrowed, call_back};
use crate::reserve;
use crate::tier::{Contiguous, Simplest, Tier};
use crate::worker::{Core, State, Worker};

#[derive(Clone, Copy, Default)]
enum Handler {
    #[default]
    None,
    Current(ucp_am_recv_callback_t, *mut c_void),
    /// Has not asked for data that it can keep.
    Fleeting(ucp_am_recv_callback_t, *mut c_void),
    /// Takes neither a header nor a rendezvous.
    Deprecated(ucp_am_callback_t, *mut c_void),
}

/// A message whose handler is running.
struct Open {
    data: NonNull<[u8]>,
    remote: Option<RendezvousHandle>,
    /// The handler has received or released it already.
    is_spent: bool,
}

/// A message that the caller has asked to receive or to release.
struct Claim {
    data: NonNull<[u8]>,
    remote: Option<RendezvousHandle>,
    /// Holds `data`, unless `deliver` still does.
    block: Option<Block>,
}

#[derive(Default)]
pub struct Inbox {
    /// By id.
    handlers: Vec<Handler>,
    /// More than one only if a handler makes progress, as a blocking call does.
    open: Vec<Open>,
    /// A handler cannot be refused the data that it keeps, so this must never need much memory at once.
    kept: BTreeMap<*mut c_void, (Block, Option<RendezvousHandle>)>,
    /// Absent while a handler looks at it, and where the worker's data needs a greater alignment.
    pub room: Option<Box<Room>>,
}

/// Holds a short message for a fleeting handler.
#[repr(align(64))]
pub struct Room([u8; INLINE_LIMIT]);

/// How many messages one link may deliver in one progress call.
const TURN: c_uint = 1024;

impl Inbox {
    pub fn new(alignment: usize) -> Self {
        Self {
            room: (alignment <= align_of::<Room>()).then(|| Box::new(Room([0; INLINE_LIMIT]))),
            ..Self::default()
        }
    }

    /// Keeps a block until the caller releases the address that this returns.
    pub fn lend(&mut self, mut block: Block) -> *mut c_void {
        let data = block.as_mut_ptr().cast();
        self.kept.insert(data, (block, None));
        data
    }

    #[inline(always)]
    pub fn is_deprecated(&self, id: u16) -> bool {
        matches!(self.handlers.get(usize::from(id)), Some(Handler::Deprecated(..)))
    }

    fn set_handler(&mut self, id: u16, handler: Handler) -> Result<()> {
        let id = usize::from(id);
        let missing = (id + 1).saturating_sub(self.handlers.len());
        self.handlers.try_reserve(missing).map_err(|_| reserve::exhausted("the table of handlers"))?;
        self.handlers.resize(self.handlers.len() + missing, Handler::None);
        self.handlers[id] = handler;
        Ok(())
    }

    fn find_open(&mut self, data: *mut c_void) -> Option<&mut Open> {
        self.open.iter_mut().rfind(|open| open.data.as_ptr().cast() == data && !open.is_spent)
    }

    fn is_remote(&mut self, data: *mut c_void) -> bool {
        self.find_open(data).is_some_and(|open| open.remote.is_some())
            || self.kept.get(&data).is_some_and(|(_, remote)| remote.is_some())
    }

    fn claim(&mut self, data: *mut c_void) -> Result<Claim> {
        if let Some(open) = self.find_open(data) {
            open.is_spent = true;
            return Ok(Claim { data: open.data, remote: open.remote.take(), block: None });
        }
        let (block, remote) = self.kept.remove(&data).ok_or_else(|| {
            invalid(format!(
                "{data:p} is not data that this worker lent, or it was received or released before"
            ))
        })?;
        Ok(Claim { data: NonNull::from(&*block), remote, block: Some(block) })
    }
}

/// Runs the fleeting handlers of messages from neighbours, the `SHORT` ones or the others, and returns how many.
#[inline(always)]
pub fn try_deliver_inline<const SHORT: bool>(core: &Core) -> c_uint {
    core.with(
        #[inline(always)]
        |guard| {
            let mut state = guard.borrow();
            let Some(mut room) = state.inbox.room.take() else { return 0 };
            let (mut count, mut position) = (0, 0);
            loop {
                let State { engine, inbox, .. } = &mut *state;
                let handler = |id: u16| match inbox.handlers.get(usize::from(id)) {
                    Some(&Handler::Fleeting(Some(handle), argument)) => Some((handle, argument)),
                    _ => None,
                };
                let next = match SHORT {
                    true => engine.take_short_am(&mut room.0, handler),
                    false => engine.try_take_active_inline(&mut position, &mut room.0, handler),
                };
                let Some(((handle, argument), message)) = next else { break };
                let reply_ep =
                    message.reply.map_or(ptr::null_mut(), |id| endpoint::for_reply(core, &mut state, id));
                let recv_attr = if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP };
                let (data, CopiedAm { length, header_length, .. }) = (room.0.as_mut_ptr(), message);
                let header = if header_length == 0 { ptr::null() } else { data.wrapping_add(length).cast() };
                // SAFETY: the handler is the caller's, and the room outlasts the call.
                (state, _) = call_back(guard, state, || unsafe {
                    handle(
                        argument,
                        header,
                        header_length,
                        data.cast(),
                        length,
                        &ucp_am_recv_param_t { recv_attr, reply_ep },
                    )
                });
                count += 1;
                position += usize::from(message.is_answer || count % TURN == 0);
            }
            state.inbox.room = Some(room);
            count
        },
    )
}

/// Runs the message's handler.
#[inline(always)]
pub fn deliver<'a>(
    core: &Core,
    guard: &'a Guard<'_, State>,
    mut state: Borrowed<'a>,
    message: ActiveMessage,
) -> Borrowed<'a> {
    let length = message.length();
    let ActiveMessage { id, reply, mut block, remote } = message;
    let reply_ep = reply.map_or(ptr::null_mut(), |id| endpoint::for_reply(core, &mut state, id));
    let mut recv_attr =
        if remote.is_some() { UCP_AM_RECV_ATTR_FLAG_RNDV } else { UCP_AM_RECV_ATTR_FLAG_DATA };
    if !reply_ep.is_null() {
        recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
    }
    let handler = state.inbox.handlers.get(usize::from(id)).copied().unwrap_or_default();
    let (data, is_simple) = (NonNull::from(&mut *block), remote.is_none());
    let header = block.header();
    state.inbox.open.push(Open { data, remote, is_spent: false });
    let data = data.as_ptr().cast();
    // SAFETY: the handler is the caller's, and the block outlasts the call.
    let (mut state, verdict) = call_back(guard, state, || unsafe {
        match handler {
            Handler::Current(Some(handle), argument) | Handler::Fleeting(Some(handle), argument) => {
                let start = if header.is_empty() { ptr::null() } else { header.as_ptr().cast() };
                handle(
                    argument,
                    start,
                    header.len(),
                    data,
                    length,
                    &ucp_am_recv_param_t { recv_attr, reply_ep },
                )
            }
            Handler::Deprecated(Some(handle), argument) if is_simple && header.is_empty() => {
                handle(argument, data, length, reply_ep, UCP_CB_PARAM_FLAG_DATA)
            }
            _ => report_unhandled(id, handler),
        }
    });
    match state.inbox.open.pop() {
        Some(Open { remote, is_spent: false, .. }) if verdict == UCS_INPROGRESS => {
            state.inbox.kept.insert(data, (block, remote));
            return state;
        }
        Some(Open { remote: Some(parcel), .. }) => {
            state
                .engine
                .discard(Payload::Coming(parcel), (verdict < UCS_OK).then_some(verdict.unsigned_abs()));
        }
        _ => {}
    }
    state.engine.recycle(block);
    state
}

#[cold]
fn report_unhandled(id: u16, handler: Handler) -> ucs_status_t {
    match handler {
        Handler::Deprecated(Some(_), _) => tracing::warn!(
            "dropped an active message with id {id}: its header or rendezvous needs a handler \
             from ucp_worker_set_am_recv_handler"
        ),
        _ => tracing::warn!("dropped an active message: no handler is set for its id, {id}"),
    }
    UCS_ERR_INVALID_PARAM
}

/// Takes back the data of a message or of a stream.
pub fn release(core: &Core, data: *mut c_void) -> Result<()> {
    core.with(|guard| {
        let mut state = guard.borrow();
        let Claim { remote, block, .. } = state.inbox.claim(data)?;
        if let Some(parcel) = remote {
            state.engine.discard(Payload::Coming(parcel), None);
        }
        if let Some(block) = block {
            state.engine.recycle(block);
        }
        Ok(())
    })
}

#[inline(always)]
fn narrow(id: c_uint) -> Result<u16> {
    id.try_into().map_err(|_| invalid("the id of an active message must be below 65536"))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: Option<&Worker>,
    param: Option<Fields<ucp_am_handler_param_t>>,
) -> ucs_status_t {
    answer("ucp_worker_set_am_recv_handler", || {
        let (worker, param) = (required(worker, "worker")?, required(param, "param")?);
        let id = narrow(required(read!(param.id if UCP_AM_HANDLER_PARAM_FIELD_ID), "id")?)?;
        // Every handler gets whole messages.
        let flags = read!(param.flags if UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        let kind =
            if flags & UCP_AM_FLAG_PERSISTENT_DATA == 0 { Handler::Fleeting } else { Handler::Current };
        let handler = kind(
            required(read!(param.cb if UCP_AM_HANDLER_PARAM_FIELD_CB), "cb")?,
            read!(param.arg if UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default(),
        );
        worker.core.with(|guard| guard.borrow().inbox.set_handler(id, handler))?;
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: Option<&Worker>,
    id: u16,
    callback: ucp_am_callback_t,
    argument: *mut c_void,
    _flags: u32,
) -> ucs_status_t {
    answer("ucp_worker_set_am_handler", || {
        let handler = Handler::Deprecated(callback, argument);
        required(worker, "worker")?.core.with(|guard| guard.borrow().inbox.set_handler(id, handler))?;
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: Option<&Endpoint>,
    id: c_uint,
    header: *const u8,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    shortcut_or(
        "ucp_am_send_nbx",
        #[inline(always)]
        || try_am_send_inline::<Simplest>(endpoint, id, header, header_length, buffer, count, param),
        || am_send_general(endpoint, id, header, header_length, buffer, count, param),
    )
}

#[inline(always)]
fn try_am_send_inline<T: Tier>(
    endpoint: Option<&Endpoint>,
    id: c_uint,
    header: *const u8,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: Param,
) -> Option<Outcome> {
    let options = param.options();
    let (data, flags) = (Data::outgoing(buffer, count).bytes::<T>(options)?, options.flags());
    let header = match header_length {
        0 => &[],
        _ if !T::TAKES_ODDITIES => return None,
        _ => Data::outgoing(header.cast(), header_length).bytes::<T>(Options::NONE)?,
    };
    if id > u16::MAX.into() || flags & UCP_AM_SEND_FLAG_RNDV != 0 {
        return None;
    }
    try_end_inline(
        endpoint,
        options,
        #[inline(always)]
        |engine, peer| {
            engine.try_send_active_inline(peer, id as u16, header, flags & UCP_AM_SEND_FLAG_REPLY != 0, data)
        },
    )
}

#[inline(never)]
extern "C" fn am_send_general(
    endpoint: Option<&Endpoint>,
    id: c_uint,
    header: *const u8,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    answer(
        "ucp_am_send_nbx",
        #[inline(always)]
        || {
            if try_am_send_inline::<Contiguous>(endpoint, id, header, header_length, buffer, count, param)
                .is_some()
            {
                return Ok(ptr::null_mut());
            }
            let ((core, endpoint), options) = (Endpoint::route(endpoint)?, param.options());
            let (id, header, flags) =
                (narrow(id)?, array(header, header_length, "the header")?, options.flags());
            let reply = flags & UCP_AM_SEND_FLAG_REPLY != 0;
            let delivery = match flags & (UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV) {
                // MPICH crashes if a short message comes by rendezvous.
                0 => Delivery::BySize,
                UCP_AM_SEND_FLAG_EAGER => Delivery::Eager,
                UCP_AM_SEND_FLAG_RNDV => Delivery::Rendezvous,
                _ => return Err(invalid("an active message cannot be both EAGER and RNDV")),
            };
            transfer(
                core,
                options,
                Kind::Plain,
                Data::outgoing(buffer, count),
                #[inline(always)]
                move |engine, data, token| {
                    engine.send_active(endpoint, id, header, reply, data, delivery, token)
                },
                move |engine, data, _| match delivery {
                    Delivery::Rendezvous => Err(not_now()),
                    _ => {
                        send_at_once(data, |bytes| engine.try_send_active(endpoint, id, header, reply, bytes))
                    }
                },
            )
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: Option<&Worker>,
    descriptor: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    answer("ucp_am_recv_data_nbx", || {
        let (core, options) = (&required(worker, "worker")?.core, param.options());
        let in_place =
            option!(options.recv_info.length if UCP_OP_ATTR_FIELD_RECV_INFO).and_then(NonNull::new);
        core.with(|guard| {
            if options.is_now_or_never() && guard.borrow().inbox.is_remote(descriptor) {
                return Err(not_now());
            }
            // The descriptor is ours even if the receive fails, unless the caller can try again with more memory.
            let mut room = Data::incoming(buffer, count).buffer(core, options).inspect_err(|error| {
                if error.kind() != ErrorKind::Exhausted {
                    _ = release(core, descriptor);
                }
            })?;
            if options.is_now_or_never() && room.is_on_gpu() {
                return Err(not_now());
            }
            let kind = Kind::Bytes { in_place };
            admit(core, &mut guard.borrow(), options, kind)?;
            let Claim { data, remote, block } = guard.borrow().inbox.claim(descriptor)?;
            start_with(core, options, kind, room, |engine, room, token| {
                let started = match remote {
                    // A receive of nothing is how some callers decline.
                    Some(parcel) if count == 0 => {
                        engine.discard(Payload::Coming(parcel), None);
                        Ok(crate::operation::NOTHING)
                    }
                    Some(parcel) => engine.fetch(Payload::Coming(parcel), 0, room, token),
                    // SAFETY: the data lies in `block`, or in that of the running handler.
                    None => engine.fill(room, unsafe { data.as_ref() }, token),
                };
                if let Some(block) = block {
                    engine.recycle(block);
                }
                started
            })
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_data_release(worker: Option<&Worker>, data: *mut c_void) {
    answer("ucp_am_data_release", || release(&required(worker, "worker")?.core, data))
}
