//! Endpoints: making, failing and closing them. The engine's user data is the handle.
//!
//! A handle lasts until its close has ended and the worker makes another, since one of Open MPI's threads may
//! flush what another has just closed. One that was given out only as a `reply_ep`, and that the caller never
//! closes, lasts as long as the worker.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ffi::{CString, c_void};
use std::ptr::{self, NonNull};
use std::thread::{self, ThreadId};

use rucx_core::{Destination, EndpointId, EndpointOptions, Engine, Error, ErrorKind, Guard, Result, Started};

use crate::abi::*;
use crate::boundary::{Fields, Out, Packed, apply, export, invalid, required};
use crate::launcher;
use crate::operation::{DONE, Kind, Options, Param, after_earlier_events, start};
use crate::progress::{Borrowed, call_back};
use crate::worker::{Core, State, Worker, WorkerRef, unpack_address};
use crate::{listener, reserve, socket, status};

const MAX_SHAREABLE: usize = 64;

/// The worker's lock guards the cells.
pub struct Endpoint {
    worker: WorkerRef,
    id: EndpointId,
    pub context: rucx_core::Context,
    state: Cell<EndpointState>,
    /// How many more times it has been handed out than once. See [`Endpoints::share`].
    sharers: Cell<u32>,
    handler: Cell<Option<ucp_err_handler_t>>,
    pub user_data: Cell<Option<*mut c_void>>,
    pub name: RefCell<Option<String>>,
    /// The names of transports and devices that queries have pointed at.
    pub interned: RefCell<Vec<CString>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum EndpointState {
    /// The caller knows it only as a `reply_ep`. It holds a reference, which `Engine::return_endpoint` releases.
    ReplyOnly,
    Open,
    Closing,
}

impl Endpoint {
    /// The worker and the id behind an argument.
    #[inline(always)]
    pub fn route<'a>(endpoint: Option<&Self>) -> Result<(&'a Core, EndpointId)> {
        let endpoint = required(endpoint, "ep")?;
        Ok((endpoint.worker.core()?, endpoint.id))
    }

    pub fn try_route<'a>(&self) -> Option<(&'a Core, EndpointId)> {
        Some((self.worker.get()?, self.id))
    }

    /// The handle that the caller has for `id`, if it has one and has not closed it.
    #[inline]
    pub fn of(engine: &Engine, id: EndpointId) -> Option<&Self> {
        // SAFETY: `Endpoints::make` stored this, and the engine forgets it before the handle is freed.
        unsafe { ptr::with_exposed_provenance::<Self>(engine.user_data(id)? as usize).as_ref() }
    }

    /// Whether the caller has begun to close it. The worker's lock must be held.
    pub fn is_closed(&self) -> bool {
        self.state.get() == EndpointState::Closing
    }

    pub fn handle(&self) -> ucp_ep_h {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// What the error handler and a stream poll are given.
    pub fn argument(&self) -> *mut c_void {
        self.user_data.get().or(self.handler.get().map(|handler| handler.arg)).unwrap_or_default()
    }

    fn apply_params(&self, params: &Fields<ucp_ep_params_t>) {
        self.handler.set(params.err_handler().get().or(self.handler.get()));
        self.user_data.set(params.user_data().get().or(self.user_data.get()));
        if params.name().is_present() {
            self.name.replace(params.name().string());
        }
    }
}

/// A handle's memory. It is no `Box`, because the caller has pointers to it too.
pub struct OwnedEndpoint(NonNull<Endpoint>);

// SAFETY: all that can be done with it is to drop it.
unsafe impl Send for OwnedEndpoint {}

impl Drop for OwnedEndpoint {
    fn drop(&mut self) {
        // SAFETY: `Endpoints::make` boxed it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A worker's handles.
#[derive(Default)]
pub struct Endpoints {
    /// The newest that could be shared, each with its peer and the thread that made it.
    shareable: VecDeque<(u64, ThreadId, EndpointId)>,
    open: HashMap<NonNull<Endpoint>, OwnedEndpoint>,
    closed: Vec<OwnedEndpoint>,
}

impl Endpoints {
    /// An endpoint to `peer` that another thread has just made.
    ///
    /// Threads of Open MPI that first send to a peer at the same time each make an endpoint, and then all go on
    /// with one of them. Two connections would let their later messages overtake their first.
    fn share<'a>(&self, engine: &'a Engine, peer: u64) -> Option<&'a Endpoint> {
        let me = thread::current().id();
        let &(_, _, id) = self.shareable.iter().rfind(|&&(to, maker, _)| to == peer && maker != me)?;
        Endpoint::of(engine, id).inspect(|endpoint| endpoint.sharers.update(|count| count + 1))
    }

    fn allow_sharing(&mut self, peer: u64, id: EndpointId) {
        if self.shareable.len() == MAX_SHAREABLE {
            self.shareable.pop_front();
        }
        self.shareable.push_back((peer, thread::current().id(), id));
    }

    fn make<'a>(
        &mut self,
        core: &Core,
        engine: &mut Engine,
        id: EndpointId,
        state: EndpointState,
    ) -> &'a Endpoint {
        let endpoint = &*Box::leak(Box::new(Endpoint {
            worker: WorkerRef::new(core),
            id,
            context: engine.context().clone(),
            state: Cell::new(state),
            sharers: Cell::new(0),
            handler: Cell::new(None),
            user_data: Cell::new(None),
            name: RefCell::default(),
            interned: RefCell::default(),
        }));
        engine.set_user_data(id, endpoint.handle().expose_provenance() as u64);
        self.open.insert(endpoint.into(), OwnedEndpoint(endpoint.into()));
        // Only now are closed handles freed: see the top of the file.
        self.closed = Vec::new();
        endpoint
    }

    #[inline(never)]
    pub fn free(&mut self, endpoint: NonNull<Endpoint>) {
        self.closed.extend(self.open.remove(&endpoint));
    }

    /// Detaches all handles from the worker.
    pub fn detach_all(&mut self) -> Vec<OwnedEndpoint> {
        // SAFETY: the map owns them.
        self.open.keys().for_each(|endpoint| unsafe { endpoint.as_ref() }.worker.clear());
        self.open.drain().map(|(_, endpoint)| endpoint).collect()
    }
}

/// The handle for an endpoint that the caller has just connected or accepted. It may have had it for replies.
pub fn open_handle<'a>(core: &Core, state: &mut State, id: EndpointId) -> &'a Endpoint {
    let Some(known) = Endpoint::of(&state.engine, id).map(NonNull::from) else {
        return state.endpoints.make(core, &mut state.engine, id, EndpointState::Open);
    };
    // SAFETY: it lives until the caller closes it.
    let endpoint = unsafe { known.as_ref() };
    if endpoint.state.replace(EndpointState::Open) == EndpointState::ReplyOnly {
        state.engine.return_endpoint(id);
    }
    endpoint
}

/// The `reply_ep` for a message, or null if the caller has closed it. A new handle keeps the message's
/// reference to the endpoint.
#[inline(never)]
pub fn for_reply(core: &Core, state: &mut State, id: EndpointId) -> ucp_ep_h {
    if state.engine.user_data(id) == Some(0) {
        return state.endpoints.make(core, &mut state.engine, id, EndpointState::ReplyOnly).handle();
    }
    let handle = Endpoint::of(&state.engine, id).map_or(ptr::null_mut(), Endpoint::handle);
    state.engine.return_endpoint(id);
    handle
}

/// Tells the caller that an endpoint has ended.
#[cold]
pub fn fail<'a>(
    guard: &'a Guard<'_, State>,
    mut state: Borrowed<'a>,
    id: EndpointId,
    error: Error,
) -> Borrowed<'a> {
    let Some(endpoint) = Endpoint::of(&state.engine, id) else { return state };
    let (handle, argument) = (endpoint.handle(), endpoint.argument());
    let handler = endpoint.handler.get().and_then(|handler| handler.cb);
    if endpoint.state.get() == EndpointState::ReplyOnly {
        endpoint.state.set(EndpointState::Open);
        state.engine.return_endpoint(id);
    }
    // Peers leave at the end of every job. If that loses anything, the operation says so.
    let status = if matches!(error.kind(), ErrorKind::PeerClosed | ErrorKind::PeerLost) {
        tracing::info!("endpoint: {error}");
        status::of(&error)
    } else {
        status::report("endpoint", error)
    };
    // SAFETY: the handler is the caller's.
    call_back(guard, state, || handler.map(|handler| unsafe { handler(argument, handle, status) })).0
}

fn options_from(params: &Fields<ucp_ep_params_t>, worker: &Worker) -> Result<EndpointOptions> {
    // A `conn_request` has been taken by now, so that this failure rejects its client.
    reserve::check_creation("an endpoint")?;
    let flags = params.flags().get().unwrap_or(0);
    let mode = params.err_mode().get().unwrap_or(UCP_ERR_HANDLING_MODE_NONE);
    if mode > UCP_ERR_HANDLING_MODE_FAILOVER {
        return Err(invalid(format!("there is no error handling mode {mode}")));
    }
    if mode != UCP_ERR_HANDLING_MODE_NONE {
        launcher::note_error_handling();
    }
    let by_socket = params.has(UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_CONN_REQUEST);
    let local = params.local_sockaddr().get();
    Ok(EndpointOptions {
        is_patient: mode == UCP_ERR_HANDLING_MODE_NONE,
        // Callers flush a connection to a listener to learn whether it is established, in any mode.
        watched: mode != UCP_ERR_HANDLING_MODE_NONE || by_socket,
        failover: mode == UCP_ERR_HANDLING_MODE_FAILOVER,
        no_loopback: flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0,
        client_id: (flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0).then_some(worker.client_id),
        local: local.map(socket::from_c).transpose()?,
    })
}

fn connect(engine: &mut Engine, params: &Fields<ucp_ep_params_t>, worker: &Worker) -> Result<EndpointId> {
    let flags = params.flags().get().unwrap_or(0);
    let address = params.address().get();
    let socket = params.sockaddr().get();
    let is_client = flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0;
    let destination = match (socket, params.conn_request().get(), address) {
        (Some(socket), _, _) if is_client => Destination::Socket(socket::from_c(socket)?),
        (_, Some(request), _) => {
            return engine.accept(listener::take_request(request)?, options_from(params, worker)?);
        }
        (_, _, Some(address)) => {
            let address = Packed(required(NonNull::new(address.cast_mut().cast()), "address")?);
            Destination::Worker(unpack_address(&address)?)
        }
        _ => {
            return Err(invalid(
                "name the peer by `address`, by `conn_request`, or by `sockaddr` with CLIENT_SERVER",
            ));
        }
    };
    engine.connect(destination, options_from(params, worker)?)
}

/// The id of the worker that is asked for, if one endpoint to it would be as good as another.
fn plain_peer(params: &Fields<ucp_ep_params_t>, worker: &Worker) -> Option<u64> {
    let is_plain = worker.context.has_only_tags && !params.has(!UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    let address = params.address().get().filter(|_| is_plain)?;
    Some(unpack_address(&Packed(NonNull::new(address.cast_mut().cast())?)).ok()?.worker_id())
}

#[apply(export)]
fn ucp_ep_create(
    worker: &Worker,
    params: Fields<ucp_ep_params_t>,
    ep: Out<ucp_ep_h>,
) -> Result<ucs_status_t> {
    worker.core.with(|guard| {
        let mut state = guard.borrow();
        let peer = plain_peer(&params, worker);
        if let Some(shared) = peer.and_then(|peer| state.endpoints.share(&state.engine, peer)) {
            ep.write(shared.handle());
            return Ok(UCS_OK);
        }
        let id = connect(&mut state.engine, &params, worker)?;
        if let Some(peer) = peer {
            state.endpoints.allow_sharing(peer, id);
        }
        let endpoint = open_handle(&worker.core, &mut state, id);
        endpoint.apply_params(&params);
        ep.write(endpoint.handle());
        Ok(UCS_OK)
    })
}

#[apply(export)]
fn ucp_ep_modify_nb(ep: &Endpoint, params: Fields<ucp_ep_params_t>) -> Result<ucs_status_ptr_t> {
    if params.has(UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR) {
        return Err(invalid("an endpoint cannot change its peer"));
    }
    ep.worker.core()?.with(|_| ep.apply_params(&params));
    Ok(ptr::null_mut())
}

/// The worker that a close of `endpoint` concerns: none if it is gone, or if it is that of a forked child's parent.
pub fn worker_for_close<'a>(endpoint: NonNull<Endpoint>) -> Option<&'a Core> {
    // SAFETY: the caller vouches for the handle.
    let endpoint = unsafe { endpoint.as_ref() };
    endpoint.worker.get().filter(|_| !endpoint.context.is_inherited())
}

pub fn close(handle: Option<NonNull<Endpoint>>, options: Options, force: bool) -> Result<ucs_status_ptr_t> {
    let handle = required(handle, "ep")?;
    let Some(core) = worker_for_close(handle) else { return Ok(ptr::null_mut()) };
    core.with(|_| {
        // SAFETY: the caller vouches for the handle.
        let Endpoint { id, ref state, ref sharers, .. } = *unsafe { handle.as_ref() };
        // Other threads still use a shared handle, so this close only flushes.
        if let Some(others) = sharers.get().checked_sub(1) {
            sharers.set(others);
            return start(
                core,
                options,
                Kind::Plain,
                |engine, token| {
                    if force { Ok(DONE) } else { engine.flush(id, token) }
                },
            );
        }
        if state.replace(EndpointState::Closing) == EndpointState::Closing {
            // This is how a caller bounds a close that waits for its peer. That close's request frees the handle.
            if force {
                return start(core, options, Kind::Plain, |engine, token| {
                    engine.abort(id);
                    Ok(after_earlier_events(engine, DONE, token))
                });
            }
            return Err(Error::new(ErrorKind::Closed, "the endpoint is being closed already"));
        }
        start(core, options, Kind::Close(handle), |engine, token| {
            // The engine may have forgotten an endpoint that was only used for replies.
            let started = if force || engine.user_data(id).is_none() {
                engine.abort(id);
                Ok(DONE)
            } else {
                engine.close(id, token)
            };
            Ok(match started {
                Ok(started) => after_earlier_events(engine, started, token),
                // The call has done its part. MPICH aborts the job if it fails, and ignores its request's status.
                Err(error) => {
                    engine.postpone(token, Err(error));
                    Started::Pending
                }
            })
        })
    })
}

#[apply(export)]
fn ucp_ep_close_nbx(endpoint: Option<NonNull<Endpoint>>, param: Param) -> Result<ucs_status_ptr_t> {
    close(endpoint, param.options(), param.options().flags() & UCP_EP_CLOSE_FLAG_FORCE != 0)
}
