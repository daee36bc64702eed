//! Listeners. A connection request belongs to the caller, not to its listener, so any worker may accept it.

use std::ffi::c_void;
use std::net::SocketAddr;
use std::ptr::NonNull;

use rucx_core::{ConnectionRequest, EndpointOptions, Guard, ListenerId, Result};

use crate::abi::*;
use crate::boundary::{Fields, Out, apply, export, invalid, required};
use crate::progress::{Borrowed, call_back};
use crate::worker::{Core, State, Worker, WorkerRef, with_state};
use crate::{endpoint, reserve, socket, status};

pub struct Listener {
    pub worker: WorkerRef,
    id: ListenerId,
    address: SocketAddr,
    handler: Handler,
    argument: *mut c_void,
    context: rucx_core::Context,
}

#[derive(Clone, Copy)]
enum Handler {
    /// The caller accepts or rejects.
    Request(unsafe extern "C" fn(ucp_conn_request_h, *mut c_void)),
    /// Everybody is accepted.
    Endpoint(unsafe extern "C" fn(ucp_ep_h, *mut c_void)),
}

/// Hands a client to the listener's handler. Without a listener, it is rejected.
#[cold]
pub fn on_connection_request<'a>(
    core: &Core,
    guard: &'a Guard<'_, State>,
    mut state: Borrowed<'a>,
    id: ListenerId,
    request: Box<ConnectionRequest>,
) -> Borrowed<'a> {
    let Some(listener) = state.listeners.get(&id) else { return state };
    // SAFETY: a listener stays in the map for as long as it lives.
    let Listener { handler, argument, .. } = *unsafe { listener.as_ref() };
    match handler {
        Handler::Request(handle) => {
            // SAFETY: the handler is the caller's.
            call_back(guard, state, || unsafe { handle(Box::into_raw(request).cast(), argument) }).0
        }
        Handler::Endpoint(handle) => match reserve::check_creation("an endpoint")
            .and_then(|()| state.engine.accept(*request, EndpointOptions::default()))
        {
            Ok(id) => {
                let endpoint = endpoint::open_handle(core, &mut state, id).handle();
                // SAFETY: likewise.
                call_back(guard, state, || unsafe { handle(endpoint, argument) }).0
            }
            Err(error) => {
                status::report("accepting a client", error);
                state
            }
        },
    }
}

/// Takes back a request that the caller has passed in order to answer it.
pub fn take_request(request: ucp_conn_request_h) -> Result<ConnectionRequest> {
    let request = required(NonNull::new(request), "conn_request")?;
    // SAFETY: `on_connection_request` leaked this box to the caller, and a request is answered once.
    Ok(*unsafe { Box::from_raw(request.as_ptr().cast()) })
}

#[apply(export)]
fn ucp_listener_create(
    worker: &Worker,
    params: Fields<ucp_listener_params_t>,
    listener: Out<NonNull<Listener>>,
) -> Result<ucs_status_t> {
    let at = socket::from_c(params.sockaddr().required()?)?;
    let (handler, argument) = match (params.conn_handler().get(), params.accept_handler().get()) {
        (Some(given), None) => (Handler::Request(required(given.cb, "conn_handler.cb")?), given.arg),
        (None, Some(given)) => (Handler::Endpoint(required(given.cb, "accept_handler.cb")?), given.arg),
        _ => return Err(invalid("a listener needs either a `conn_handler` or an `accept_handler`")),
    };
    reserve::check_creation("a listener")?;
    with_state(&worker.core, |state| {
        let (id, address) = state.engine.listen(at)?;
        let (context, worker) = (worker.context.inner.clone(), WorkerRef::new(&worker.core));
        let new = Box::leak(Box::new(Listener { worker, id, address, handler, argument, context }));
        state.listeners.insert(id, *listener.write(new.into()));
        Ok(UCS_OK)
    })
}

#[apply(export)]
fn ucp_listener_destroy(handle: Option<NonNull<Listener>>) -> Result<()> {
    // SAFETY: the caller vouches for the handle.
    let Some(listener) = handle.map(|handle| unsafe { handle.as_ref() }) else { return Ok(()) };
    if listener.context.is_inherited() {
        return Ok(());
    }
    if let Some(core) = listener.worker.get() {
        with_state(core, |state| {
            state.listeners.remove(&listener.id);
            state.engine.stop_listening(listener.id);
        });
    }
    // SAFETY: `ucp_listener_create` boxed it, and the worker no longer knows it.
    drop(handle.map(|handle| unsafe { Box::from_raw(handle.as_ptr()) }));
    Ok(())
}

#[apply(export)]
fn ucp_listener_query(listener: &Listener, attr: Fields<ucp_listener_attr_t>) -> Result<ucs_status_t> {
    attr.sockaddr().set(socket::to_c(listener.address));
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_conn_request_query(
    conn_request: &ConnectionRequest,
    attr: Fields<ucp_conn_request_attr_t>,
) -> Result<ucs_status_t> {
    attr.client_address().set(socket::to_c(conn_request.remote()));
    attr.client_id().set(conn_request.client_id().unwrap_or(0));
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_listener_reject(_listener: ucp_listener_h, request: ucp_conn_request_h) -> Result<ucs_status_t> {
    take_request(request)?.reject();
    Ok(UCS_OK)
}
