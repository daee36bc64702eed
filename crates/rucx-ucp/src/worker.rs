//! Workers and their addresses. Every worker is behind a lock, whatever thread mode it asked for.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use rucx_core::{
    Address, Engine, Error, ErrorKind, GpuWatch, ListenerId, Locked, MAX_HEADER, Registered, Result,
    WorkerOptions,
};

use crate::abi::*;
use crate::am::AmReceiver;
use crate::boundary::{CFile, Fields, Out, Packed, apply, entity_name, export, invalid, malloc_copy};
use crate::context::Context;
use crate::endpoint::Endpoints;
use crate::gpu;
use crate::listener::Listener;
use crate::nesting::Nesting;
use crate::operation::{Options, Param};
use crate::request::{DESCRIPTION_LIMIT, Pool};
use crate::reserve;
use crate::spin::Spin;
use crate::wakeup::Wakeup;

/// What a handle points at: the parts of a worker that need no lock.
pub struct Worker {
    // The descriptor must leave the caller's epoll set before the engine closes it.
    pub wakeup: Wakeup,
    pub core: Registered<State>,
    pub context: Arc<Context>,
    pub client_id: u64,
    name: String,
    thread_mode: ucs_thread_mode_t,
}

pub type Core = Locked<State>;

/// The parts that need it.
pub struct State {
    // The engine goes first: until it has, it may use buffers that lie in requests.
    pub engine: Engine,
    pub requests: Pool,
    pub gpus: GpuWatch,
    pub am: AmReceiver,
    pub nesting: Nesting,
    pub spin: Spin,
    pub endpoints: Endpoints,
    pub listeners: HashMap<ListenerId, NonNull<Listener>>,
}

// SAFETY: its pointers lead to what only this worker's lock guards, or are the caller's own arguments.
unsafe impl Send for State {}

impl State {
    /// Whether the buffer at `start` is known to be in host memory. This makes no call, for which the fast paths would have to
    /// save registers in every process.
    #[inline(always)]
    pub fn is_host(&self, start: *const c_void, options: Options) -> bool {
        #[cold]
        fn unlikely() {}
        if self.gpus.is_quiet() {
            return true;
        }
        unlikely();
        // The mask is read again, since keeping it until here would cost every call a register.
        gpu::is_declared_host(Param(options.param).options()) || self.gpus.is_in_heap(start.addr())
    }
}

impl AsMut<Engine> for State {
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

/// Runs `body` with the worker locked and its state borrowed, so `body` must not run the caller's code.
pub fn with_state<R>(core: &Core, body: impl FnOnce(&mut State) -> R) -> R {
    core.with(|guard| body(&mut guard.borrow()))
}

/// A pointer from a request, an endpoint or a listener to its worker, which clears it when it is destroyed.
pub struct WorkerRef(AtomicPtr<Core>);

impl WorkerRef {
    pub fn new(core: &Core) -> Self {
        Self(AtomicPtr::new(ptr::from_ref(core).cast_mut()))
    }

    pub fn get<'a>(&self) -> Option<&'a Core> {
        // SAFETY: the worker lives until it clears this, and nobody may destroy a worker that is in use.
        unsafe { self.0.load(Relaxed).as_ref() }
    }

    pub fn core<'a>(&self) -> Result<&'a Core> {
        self.get().ok_or_else(|| Error::new(ErrorKind::Closed, "the worker has been destroyed"))
    }

    pub fn is(&self, core: &Core) -> bool {
        ptr::eq(self.0.load(Relaxed), core)
    }

    pub fn clear(&self) {
        self.0.store(ptr::null_mut(), Relaxed);
    }
}

impl Worker {
    fn address(&self) -> Result<Address> {
        reserve::check_creation("an address")?;
        with_state(&self.core, |state| state.engine.address())
    }
}

pub fn unpack_address(address: &Packed) -> Result<Address> {
    Address::from_bytes(address.bytes(|byte_at| Address::packed_length(byte_at))?)
}

#[apply(export)]
fn ucp_worker_create(
    context: NonNull<Context>,
    params: Fields<ucp_worker_params_t>,
    worker: Out<Box<Worker>>,
) -> Result<ucs_status_t> {
    let context = Context::share(context);
    let thread_mode = params.thread_mode().get().unwrap_or_default();
    if thread_mode >= UCS_THREAD_MODE_LAST {
        return Err(invalid(format!("there is no thread mode {thread_mode}")));
    }
    let mut options = WorkerOptions::default();
    options.alignment = params.am_alignment().get().unwrap_or(options.alignment).max(1);
    reserve::check_creation("a worker")?;
    let engine = Engine::new(&context.inner, options)?;
    let wakeup = Wakeup::new(&engine, &params)?;
    let name = params.name().string();
    let name = name.unwrap_or_else(|| format!("{}:{:x}", std::process::id(), engine.id()));
    let client_id = params.client_id().get().unwrap_or(0);
    let core = Locked::register(State {
        engine,
        requests: Pool::new(context.requests),
        gpus: GpuWatch::default(),
        am: AmReceiver::new(options.alignment),
        nesting: Nesting::default(),
        spin: Spin::default(),
        endpoints: Endpoints::default(),
        listeners: HashMap::new(),
    });
    worker.write(Box::new(Worker { wakeup, core, context, client_id, name, thread_mode }));
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_worker_destroy(worker: Option<Box<Worker>>) -> Result<()> {
    let Some(worker) = worker else { return Ok(()) };
    if worker.context.inner.is_inherited() {
        // It is the parent's, and dropping it would close the parent's connections.
        std::mem::forget(worker);
        return Ok(());
    }
    let orphans = with_state(&worker.core, |state| {
        for (_, listener) in state.listeners.drain() {
            // SAFETY: a listener stays in the map for as long as it lives.
            unsafe { listener.as_ref() }.worker.clear();
        }
        state.endpoints.detach_all()
    });
    worker.context.orphans.lock().unwrap_or_else(PoisonError::into_inner).extend(orphans);
    Ok(())
}

#[apply(export)]
fn ucp_worker_query(worker: &Worker, attr: Fields<ucp_worker_attr_t>) -> Result<ucs_status_t> {
    // One address serves peers on this host and on others, so NET_ONLY has nothing to leave out.
    if attr.has(UCP_WORKER_ATTR_FIELD_ADDRESS) {
        let address = worker.address()?;
        attr.address().set(malloc_copy(address.as_bytes())?.cast());
        attr.address_length().set(address.as_bytes().len());
    }
    attr.thread_mode().set(worker.thread_mode);
    attr.max_am_header().set(MAX_HEADER);
    attr.name().set(entity_name(&worker.name));
    attr.max_debug_string().set(DESCRIPTION_LIMIT);
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_worker_get_address(
    worker: &Worker,
    address: Out<*mut c_void>,
    address_length: Out<usize>,
) -> Result<ucs_status_t> {
    let own = worker.address()?;
    address.write(malloc_copy(own.as_bytes())?);
    address_length.write(own.as_bytes().len());
    Ok(UCS_OK)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_release_address(_worker: ucp_worker_h, address: *mut c_void) {
    // SAFETY: it came from `malloc_copy`.
    unsafe { libc::free(address) }
}

#[apply(export)]
fn ucp_worker_address_query(
    address: Packed,
    attr: Fields<ucp_worker_address_attr_t>,
) -> Result<ucs_status_t> {
    let address = unpack_address(&address)?;
    attr.worker_uid().set(address.worker_id());
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_worker_print_info(worker: &Worker, stream: CFile) -> Result<()> {
    let counters = with_state(&worker.core, |state| state.engine.counters());
    stream.print_block(&format!("UCP worker '{}'", worker.name), &counters.to_string());
    Ok(())
}
