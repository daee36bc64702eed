//! Workers and their addresses. Every worker is behind a lock, whatever thread mode it asked for.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use rucx_core::{Address, Error, ErrorKind, Result};
use rucx_core::{Engine, GpuWatch, ListenerId, Locked, MAX_HEADER, WorkerOptions};

use crate::abi::*;
use crate::active::Inbox;
use crate::boundary::{
    Fields, Out, Packed, Stream, Text, answer, entity_name, fill, give_away, invalid, read, required,
};
use crate::context::Context;
use crate::endpoint::Endpoints;
use crate::listener::Listener;
use crate::nesting::Nesting;
use crate::request::{DESCRIPTION_LIMIT, Pool};
use crate::reserve;
use crate::wakeup::Wakeup;

/// What a handle points at: the parts of a worker that need no lock.
pub struct Worker {
    // The descriptor must leave the caller's epoll set before the engine closes it.
    pub wakeup: Wakeup,
    pub core: Arc<Core>,
    pub context: Arc<Context>,
    pub client_id: u64,
    name: String,
    thread_mode: ucs_thread_mode_t,
}

pub type Core = Locked<State>;

/// Runs a shortcut, if the lock costs this thread nothing. It must not run the caller's code.
#[inline(always)]
pub fn try_inline<R>(core: &Core, shortcut: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
    // SAFETY: only the caller's code would enter the lock again.
    unsafe { core.if_biased(shortcut) }
}

/// The parts that need it.
pub struct State {
    // The engine goes first: until it has, it may use buffers that lie in requests.
    pub engine: Engine,
    pub requests: Pool,
    pub gpus: GpuWatch,
    pub inbox: Inbox,
    pub nesting: Nesting,
    pub endpoints: Endpoints,
    pub listeners: HashMap<ListenerId, NonNull<Listener>>,
}

// SAFETY: its pointers lead to what only this worker's lock guards, or are the caller's own arguments.
unsafe impl Send for State {}

impl State {
    /// The engine, if every pointer is known to lead to host memory.
    #[inline(always)]
    pub fn engine_for_host(&mut self) -> Option<&mut Engine> {
        self.gpus.is_quiet().then_some(&mut self.engine)
    }
}

impl AsMut<Engine> for State {
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

/// The way from a request, an endpoint or a listener to its worker, which cuts it when it is destroyed.
pub struct Home(AtomicPtr<Core>);

impl Home {
    pub fn new(core: &Core) -> Self {
        Self(AtomicPtr::new(ptr::from_ref(core).cast_mut()))
    }

    #[inline(always)]
    pub fn get<'a>(&self) -> Option<&'a Core> {
        // SAFETY: the worker lives until it cuts this, and nobody may destroy a worker that is in use.
        unsafe { self.0.load(Relaxed).as_ref() }
    }

    #[inline(always)]
    pub fn core<'a>(&self) -> Result<&'a Core> {
        self.get().ok_or_else(|| Error::new(ErrorKind::Closed, "the worker has been destroyed"))
    }

    pub fn is(&self, core: &Core) -> bool {
        ptr::eq(self.0.load(Relaxed), core)
    }

    pub fn cut(&self) {
        self.0.store(ptr::null_mut(), Relaxed);
    }
}

impl Worker {
    fn address(&self) -> Result<Address> {
        reserve::check_creation("an address")?;
        self.core.with(|guard| guard.borrow().engine.address())
    }
}

pub fn unpack_address(address: &Packed) -> Result<Address> {
    Address::from_bytes(address.bytes(|byte_at| Address::packed_length(byte_at))?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_create(
    context: Option<NonNull<Context>>,
    params: Option<Fields<ucp_worker_params_t>>,
    worker: Out<Box<Worker>>,
) -> ucs_status_t {
    answer("ucp_worker_create", || {
        let (params, worker) = (required(params, "params")?, required(worker, "worker")?);
        let context = Context::share(required(context, "context")?);
        let thread_mode = read!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE).unwrap_or_default();
        if thread_mode >= UCS_THREAD_MODE_LAST {
            return Err(invalid(format!("there is no thread mode {thread_mode}")));
        }
        let mut options = WorkerOptions::default();
        if let Some(alignment) = read!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT) {
            options.alignment = alignment.max(1);
        }
        reserve::check_creation("a worker")?;
        let engine = Engine::new(&context.inner, options)?;
        let wakeup = Wakeup::new(&engine, &params)?;
        let name = read!(params.name if UCP_WORKER_PARAM_FIELD_NAME).and_then(|name| Text(name).string());
        let name = name.unwrap_or_else(|| format!("{}:{:x}", std::process::id(), engine.id()));
        let client_id = read!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0);
        let core = Locked::new(State {
            engine,
            requests: Pool::new(context.requests),
            gpus: GpuWatch::default(),
            inbox: Inbox::new(options.alignment),
            nesting: Nesting::default(),
            endpoints: Endpoints::default(),
            listeners: HashMap::new(),
        });
        worker.write(Box::new(Worker { wakeup, core, context, client_id, name, thread_mode }));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_destroy(worker: Option<Box<Worker>>) {
    answer("ucp_worker_destroy", || {
        let Some(worker) = worker else { return Ok(()) };
        if worker.context.inner.is_inherited() {
            // It is the parent's, whose peers must not hear of this.
            std::mem::forget(worker);
            return Ok(());
        }
        let orphans = worker.core.with(|guard| {
            let mut state = guard.borrow();
            for (_, listener) in state.listeners.drain() {
                // SAFETY: a listener stays in the map for as long as it lives.
                unsafe { listener.as_ref() }.home.cut();
            }
            state.endpoints.abandon()
        });
        worker.context.orphans.lock().unwrap_or_else(PoisonError::into_inner).extend(orphans);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_query(
    worker: Option<&Worker>,
    attr: Option<Fields<ucp_worker_attr_t>>,
) -> ucs_status_t {
    answer("ucp_worker_query", || {
        let (worker, attr) = (required(worker, "worker")?, required(attr, "attr")?);
        // One address serves near and far, so NET_ONLY has nothing to leave out.
        if attr.has(UCP_WORKER_ATTR_FIELD_ADDRESS) {
            let address = worker.address()?;
            fill!(attr.address if UCP_WORKER_ATTR_FIELD_ADDRESS, give_away(address.as_bytes())?.cast());
            fill!(attr.address_length if UCP_WORKER_ATTR_FIELD_ADDRESS, address.as_bytes().len());
        }
        fill!(attr.thread_mode if UCP_WORKER_ATTR_FIELD_THREAD_MODE, worker.thread_mode);
        fill!(attr.max_am_header if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER, MAX_HEADER);
        fill!(attr.name if UCP_WORKER_ATTR_FIELD_NAME, entity_name(&worker.name));
        fill!(attr.max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING, DESCRIPTION_LIMIT);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_get_address(
    worker: Option<&Worker>,
    address: Out<*mut c_void>,
    length: Out<usize>,
) -> ucs_status_t {
    answer("ucp_worker_get_address", || {
        let (out, length) = (required(address, "address")?, required(length, "address_length")?);
        let address = required(worker, "worker")?.address()?;
        out.write(give_away(address.as_bytes())?);
        length.write(address.as_bytes().len());
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_release_address(_worker: ucp_worker_h, address: *mut c_void) {
    // SAFETY: it came from `give_away`.
    unsafe { libc::free(address) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_address_query(
    address: Option<Packed>,
    attr: Option<Fields<ucp_worker_address_attr_t>>,
) -> ucs_status_t {
    answer("ucp_worker_address_query", || {
        let (address, attr) = (unpack_address(&required(address, "address")?)?, required(attr, "attr")?);
        fill!(attr.worker_uid if UCP_WORKER_ADDRESS_ATTR_FIELD_UID, address.worker_id());
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_print_info(worker: Option<&Worker>, stream: Option<Stream>) {
    answer("ucp_worker_print_info", || {
        let (worker, stream) = (required(worker, "worker")?, required(stream, "stream")?);
        let counters = worker.core.with(|guard| guard.borrow().engine.counters());
        stream.print(&format!("#\n# UCP worker '{}'\n#\n", worker.name));
        for line in counters.to_string().lines() {
            stream.print(&format!("#   {line}\n"));
        }
        stream.print("#\n");
        Ok(())
    })
}
