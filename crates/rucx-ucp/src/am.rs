//! Active messages, and the received data that the caller keeps.
//!
//! The caller knows a message by the address of its data, which for a rendezvous is only a name. A message
//! stays with `deliver` while its handler runs, so that its header does too, and enters `kept` only if the handler keeps it.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::ptr::{self, NonNull};

use rucx_core::{
    ActiveMessage, Block, CopiedAm, Delivery, ErrorKind, Guard, INLINE_LIMIT, Payload, RendezvousHandle,
    Result,
};

use crate::abi::*;
use crate::boundary::{Fields, apply, export, invalid};
use crate::datatype::{Data, array};
use crate::endpoint::{self, Endpoint};
use crate::fast_path::{FastPath, export_with_fast_path, try_complete_inline};
use crate::operation::{
    DONE, Kind, Options, Param, option, reserve_request, send_immediately, start_with, transfer, would_block,
};
use crate::progress::{Borrowed, call_back};
use crate::reserve;
use crate::worker::{Core, State, Worker, with_state};

#[derive(Clone, Copy, Default)]
enum Handler {
    #[default]
    None,
    Persistent(ucp_am_recv_callback_t, *mut c_void),
    /// Did not ask for `PERSISTENT_DATA`, so its data need only last for the call.
    Transient(ucp_am_recv_callback_t, *mut c_void),
    /// Takes neither a header nor a rendezvous.
    Deprecated(ucp_am_callback_t, *mut c_void),
}

/// A message whose handler is running.
struct Delivering {
    data: NonNull<[u8]>,
    remote: Option<RendezvousHandle>,
    /// The handler has received or released it already.
    is_claimed: bool,
}

/// A message that the caller has asked to receive or to release.
struct Claim {
    data: NonNull<[u8]>,
    remote: Option<RendezvousHandle>,
    /// Holds `data`, unless `deliver` still does.
    block: Option<Block>,
}

#[derive(Default)]
pub struct AmReceiver {
    /// By id.
    handlers: Vec<Handler>,
    /// More than one only if a handler makes progress, as a blocking call does.
    delivering: Vec<Delivering>,
    /// A handler cannot be refused the data that it keeps, so this must never need much memory at once.
    kept: BTreeMap<*mut c_void, (Block, Option<RendezvousHandle>)>,
    /// Absent while a handler looks at it, and where the worker's data needs a greater alignment.
    pub scratch: Option<Box<Scratch>>,
}

/// Holds a short message for a transient handler.
#[repr(align(64))]
pub struct Scratch([u8; INLINE_LIMIT]);

/// How many messages one link may deliver in one progress call.
const LINK_BATCH: c_uint = 1024;

impl AmReceiver {
    pub fn new(alignment: usize) -> Self {
        Self {
            scratch: (alignment <= align_of::<Scratch>()).then(|| Box::new(Scratch([0; INLINE_LIMIT]))),
            ..Self::default()
        }
    }

    /// Keeps a block until the caller releases the address that this returns.
    pub fn keep(&mut self, mut block: Block) -> *mut c_void {
        let data = block.as_mut_ptr().cast();
        self.kept.insert(data, (block, None));
        data
    }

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

    fn find_delivering(&mut self, data: *mut c_void) -> Option<&mut Delivering> {
        self.delivering
            .iter_mut()
            .rfind(|delivering| delivering.data.as_ptr().cast() == data && !delivering.is_claimed)
    }

    fn is_remote(&mut self, data: *mut c_void) -> bool {
        self.find_delivering(data).is_some_and(|delivering| delivering.remote.is_some())
            || self.kept.get(&data).is_some_and(|(_, remote)| remote.is_some())
    }

    fn claim(&mut self, data: *mut c_void) -> Result<Claim> {
        if let Some(delivering) = self.find_delivering(data) {
            delivering.is_claimed = true;
            return Ok(Claim { data: delivering.data, remote: delivering.remote.take(), block: None });
        }
        let (block, remote) = self.kept.remove(&data).ok_or_else(|| {
            invalid(format!(
                "{data:p} is not data that this worker lent, or it was received or released before"
            ))
        })?;
        Ok(Claim { data: NonNull::from(&*block), remote, block: Some(block) })
    }
}

/// Runs the transient handlers of messages in shared-memory rings, the `SHORT` ones or the others, and returns how many.
#[inline(always)]
pub fn try_deliver_inline<const SHORT: bool>(core: &Core) -> c_uint {
    core.with(
        #[inline(always)]
        |guard| {
            let mut state = guard.borrow();
            let Some(mut scratch) = state.am.scratch.take() else { return 0 };
            let (mut count, mut position) = (0, 0);
            loop {
                let State { engine, am, .. } = &mut *state;
                let handler = |id: u16| match am.handlers.get(usize::from(id)) {
                    Some(&Handler::Transient(Some(handle), argument)) => Some((handle, argument)),
                    _ => None,
                };
                let next = match SHORT {
                    true => engine.take_short_am(&mut scratch.0, handler),
                    false => engine.try_take_active_inline(&mut position, &mut scratch.0, handler),
                };
                let Some(((handle, argument), message)) = next else { break };
                let reply_ep =
                    message.reply.map_or(ptr::null_mut(), |id| endpoint::for_reply(core, &mut state, id));
                let recv_attr = if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP };
                let (data, CopiedAm { length, header_length, .. }) = (scratch.0.as_mut_ptr(), message);
                let header = if header_length == 0 { ptr::null() } else { data.wrapping_add(length).cast() };
                // SAFETY: the handler is the caller's, and the scratch buffer outlasts the call.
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
                // Go on to the next link, so that a busy one starves no other.
                position += usize::from(message.is_answer || count % LINK_BATCH == 0);
            }
            state.am.scratch = Some(scratch);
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
    let handler = state.am.handlers.get(usize::from(id)).copied().unwrap_or_default();
    let (data, is_simple) = (NonNull::from(&mut *block), remote.is_none());
    let header = block.header();
    state.am.delivering.push(Delivering { data, remote, is_claimed: false });
    let data = data.as_ptr().cast();
    // SAFETY: the handler is the caller's, and the block outlasts the call.
    let (mut state, status) = call_back(guard, state, || unsafe {
        match handler {
            Handler::Persistent(Some(handle), argument) | Handler::Transient(Some(handle), argument) => {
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
    match state.am.delivering.pop() {
        Some(Delivering { remote, is_claimed: false, .. }) if status == UCS_INPROGRESS => {
            state.am.kept.insert(data, (block, remote));
            return state;
        }
        Some(Delivering { remote: Some(rendezvous), .. }) => {
            state
                .engine
                .discard(Payload::Coming(rendezvous), (status < UCS_OK).then_some(status.unsigned_abs()));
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

/// Frees the data of a message or of a stream.
pub fn release(core: &Core, data: *mut c_void) -> Result<()> {
    with_state(core, |state| {
        let Claim { remote, block, .. } = state.am.claim(data)?;
        if let Some(rendezvous) = remote {
            state.engine.discard(Payload::Coming(rendezvous), None);
        }
        if let Some(block) = block {
            state.engine.recycle(block);
        }
        Ok(())
    })
}

fn checked_id(id: c_uint) -> Result<u16> {
    id.try_into().map_err(|_| invalid("the id of an active message must be below 65536"))
}

#[apply(export)]
fn ucp_worker_set_am_recv_handler(
    worker: &Worker,
    param: Fields<ucp_am_handler_param_t>,
) -> Result<ucs_status_t> {
    let id = checked_id(param.id().required()?)?;
    // Every handler gets whole messages.
    let flags = param.flags().get().unwrap_or(0);
    let kind =
        if flags & UCP_AM_FLAG_PERSISTENT_DATA == 0 { Handler::Transient } else { Handler::Persistent };
    let handler = kind(param.cb().required()?, param.arg().get().unwrap_or_default());
    with_state(&worker.core, |state| state.am.set_handler(id, handler))?;
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    callback: ucp_am_callback_t,
    argument: *mut c_void,
    _flags: u32,
) -> Result<ucs_status_t> {
    let handler = Handler::Deprecated(callback, argument);
    with_state(&worker.core, |state| state.am.set_handler(id, handler))?;
    Ok(UCS_OK)
}

#[apply(export_with_fast_path)]
fn ucp_am_send_nbx(
    ep: Option<&Endpoint>,
    id: c_uint,
    header: *const u8,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let fast_path = |path| {
        let options = param.options();
        let (data, flags) = (Data::outgoing(buffer, count).bytes(options, path)?, options.flags());
        let header = match (header_length, path) {
            (0, _) => &[],
            (_, FastPath::Short) => return None,
            _ => Data::outgoing(header.cast(), header_length).bytes(Options::NONE, path)?,
        };
        if id > u16::MAX.into() || flags & UCP_AM_SEND_FLAG_RNDV != 0 {
            return None;
        }
        try_complete_inline(
            ep,
            buffer,
            options,
            #[inline(always)]
            |engine, peer| {
                engine.try_send_active_inline(
                    peer,
                    id as u16,
                    header,
                    flags & UCP_AM_SEND_FLAG_REPLY != 0,
                    data,
                )
            },
        )
    };
    let ((core, endpoint), options) = (Endpoint::route(ep)?, param.options());
    let (id, header, flags) = (checked_id(id)?, array(header, header_length, "the header")?, options.flags());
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
        move |engine, data, token| engine.send_active(endpoint, id, header, reply, data, delivery, token),
        move |engine, data, _| match delivery {
            Delivery::Rendezvous => Err(would_block()),
            _ => send_immediately(data, |bytes| engine.try_send_active(endpoint, id, header, reply, bytes)),
        },
    )
}

#[apply(export)]
fn ucp_am_recv_data_nbx(
    worker: &Worker,
    descriptor: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: Param,
) -> Result<ucs_status_ptr_t> {
    let (core, options) = (&worker.core, param.options());
    let in_place = option!(options.recv_info.length if UCP_OP_ATTR_FIELD_RECV_INFO).and_then(NonNull::new);
    core.with(|guard| {
        if options.is_immediate_only() && guard.borrow().am.is_remote(descriptor) {
            return Err(would_block());
        }
        // The descriptor is ours even if the receive fails, unless the caller can try again with more memory.
        let mut dest = Data::incoming(buffer, count).buffer(core, options).inspect_err(|error| {
            if error.kind() != ErrorKind::Exhausted {
                _ = release(core, descriptor);
            }
        })?;
        if options.is_immediate_only() && dest.is_on_gpu() {
            return Err(would_block());
        }
        let kind = Kind::Bytes { in_place };
        // Fail for lack of memory now, while the caller still has the descriptor.
        reserve_request(core, &mut guard.borrow(), options, kind)?;
        let Claim { data, remote, block } = guard.borrow().am.claim(descriptor)?;
        start_with(core, options, kind, dest, |engine, dest, token| {
            let started = match remote {
                // A receive of nothing is how some callers decline.
                Some(rendezvous) if count == 0 => {
                    engine.discard(Payload::Coming(rendezvous), None);
                    Ok(DONE)
                }
                Some(rendezvous) => engine.fetch(Payload::Coming(rendezvous), 0, dest, token),
                // SAFETY: the data lies in `block`, or in that of the running handler.
                None => engine.fill(dest, unsafe { data.as_ref() }, token),
            };
            if let Some(block) = block {
                engine.recycle(block);
            }
            started
        })
    })
}

#[apply(export)]
fn ucp_am_data_release(worker: &Worker, data: *mut c_void) -> Result<()> {
    release(&worker.core, data)
}
