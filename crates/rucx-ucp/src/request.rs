//! Requests: our record, which lies just below the handle, and the pool that recycles it.
//!
//! The worker's lock guards a record, but for `status`: that is stored last, and whoever sees it change may
//! read `info` with no lock. A request that the caller still holds outlives its worker.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicI8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rucx_core::{Error, ErrorKind, MemoryKind, Outcome, Place, Result, Selector, Token};

use crate::abi::*;
use crate::boundary::{Fields, Out, apply, catch, entry_point, export, invalid, required};
use crate::fast_path::try_inline;
use crate::operation::{Callback, Kind};
use crate::worker::{Core, Worker, WorkerRef};
use crate::{gpu, nesting, reserve, status};

/// The most that `ucp_request_query` has to say, with its terminator.
pub const DESCRIPTION_LIMIT: usize = 128;
/// What `malloc` would give the caller's bytes.
const ALIGNMENT: usize = 16;

/// Who must free a record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// It is on the free list.
    Pool,
    /// The caller, until it frees the request.
    Caller,
    /// The operation: the caller has freed the request already.
    Operation,
    /// It is the caller's own memory.
    External,
}

#[repr(C)]
pub struct Record {
    status: AtomicI8,
    pub owner: Cell<Owner>,
    /// Where its operation's data is.
    pub memory: Cell<MemoryKind>,
    pub kind: Cell<Kind>,
    pub callback: Cell<Callback>,
    info: Cell<ucp_tag_recv_info_t>,
    next_free: Cell<Option<Request>>,
    worker: WorkerRef,
}

impl Record {
    /// How far below its handle a record starts.
    pub const HEADROOM: usize = size_of::<Self>().next_multiple_of(ALIGNMENT);

    fn new(core: &Core, owner: Owner, kind: Kind, callback: Callback) -> Self {
        Self {
            status: AtomicI8::new(UCS_INPROGRESS),
            owner: Cell::new(owner),
            memory: Cell::new(MemoryKind::Host),
            kind: Cell::new(kind),
            callback: Cell::new(callback),
            info: Cell::new(ucp_tag_recv_info_t { sender_tag: 0, length: 0 }),
            next_free: Cell::new(None),
            worker: WorkerRef::new(core),
        }
    }

    pub fn status(&self) -> ucs_status_t {
        self.status.load(Acquire)
    }
}

/// A request as the caller knows it: the address of its own bytes.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Request(pub NonNull<c_void>);

impl Deref for Request {
    type Target = Record;

    fn deref(&self) -> &Record {
        // SAFETY: the caller vouches for a handle that it passes, and a record outlasts its operation.
        unsafe { self.record().as_ref() }
    }
}

impl Request {
    fn record(self) -> NonNull<Record> {
        // SAFETY: there is that much room below every handle.
        unsafe { self.0.byte_sub(Record::HEADROOM).cast() }
    }

    pub fn handle(self) -> *mut c_void {
        self.0.as_ptr()
    }

    pub fn token(self) -> Token {
        Token(self.handle().expose_provenance() as u64)
    }

    pub fn of(token: Token) -> Self {
        // SAFETY: the engine hands back only tokens that `token` made.
        Self(unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(token.0 as usize)) })
    }

    /// Makes a pending request of the caller's own, uninitialised memory.
    #[inline(always)]
    pub fn init_external(self, core: &Core, kind: Kind, callback: Callback) {
        // SAFETY: the caller left the room that `ucp_context_query` asked for.
        unsafe { self.record().write(Record::new(core, Owner::External, kind, callback)) }
    }

    /// Publishes the result. From here on, a request in the caller's memory may be gone.
    pub fn publish(self, status: ucs_status_t, info: ucp_tag_recv_info_t) {
        self.info.set(info);
        self.status.store(status, Release);
    }

    /// Completes a receive or an atomic that succeeded, if it needs neither a callback nor recycling.
    #[inline(always)]
    pub fn try_complete_inline(self, outcome: Outcome) -> bool {
        let is_simple = !self.callback.get().is_some() && self.owner.get() != Owner::Operation;
        if is_simple {
            self.kind.get().store_fetched(&outcome);
            self.publish(UCS_OK, ucp_tag_recv_info_t { sender_tag: outcome.tag, length: outcome.length });
        }
        is_simple
    }

    /// Frees the request, now or when it completes. Its callback no longer runs unless `keep_callback`.
    pub fn release(self, keep_callback: bool) {
        let Some(core) = self.worker.get() else { return self.release_orphan() };
        if self.owner.get() != Owner::Caller {
            return;
        }
        // Only under the lock can the request not complete between the test and the change of owner.
        core.with(|guard| {
            if self.status.load(Relaxed) != UCS_INPROGRESS {
                return guard.borrow().requests.recycle(self);
            }
            self.owner.set(Owner::Operation);
            if !keep_callback {
                self.callback.set(Callback::NONE);
            }
        })
    }

    #[inline(always)]
    fn try_recycle_inline(self) -> Option<()> {
        try_inline(self.worker.get()?, |state| {
            let is_complete =
                self.owner.get() == Owner::Caller && self.status.load(Relaxed) != UCS_INPROGRESS;
            is_complete.then(|| state.requests.recycle(self))
        })
    }

    #[cold]
    fn release_orphan(self) {
        // SAFETY: only a pool detaches a request from its worker, so it is one of `RequestSpec::allocate`'s, and only the caller has it.
        unsafe { RequestSpec::free(self) }
    }
}

/// The size of a context's requests, and the caller's functions for them. A copy lies below each pooled record, which may outlive the context.
#[derive(Clone, Copy)]
pub struct RequestSpec {
    layout: Layout,
    init: ucp_request_init_callback_t,
    cleanup: ucp_request_cleanup_callback_t,
}

/// What lies below a pooled record.
struct Prefix {
    spec: RequestSpec,
    previous: Option<Request>,
}

impl RequestSpec {
    /// How far below its handle a pooled request starts.
    const HEADROOM: usize = size_of::<Prefix>().next_multiple_of(ALIGNMENT) + Record::HEADROOM;

    pub fn new(
        size: usize,
        init: ucp_request_init_callback_t,
        cleanup: ucp_request_cleanup_callback_t,
    ) -> Result<Self> {
        let layout = Layout::from_size_align(size.saturating_add(Self::HEADROOM), ALIGNMENT);
        let layout = layout.map_err(|_| invalid(format!("a `request_size` of {size} is too large")))?;
        Ok(Self { layout, init, cleanup })
    }

    /// A pool keeps its requests, so only one for a close may come from the reserve.
    fn allocate(self, core: &Core, kind: Kind, previous: Option<Request>) -> Result<Request> {
        // SAFETY: the layout has room for a prefix, a record and the caller's bytes, in that order.
        unsafe {
            let start = match kind {
                Kind::Close(_) => NonNull::new(alloc::alloc_zeroed(self.layout)),
                _ => reserve::allocate_outside(self.layout),
            };
            let start = start.ok_or_else(|| reserve::exhausted("a request"))?;
            let request = Request(start.add(Self::HEADROOM).cast());
            start.cast().write(Prefix { spec: self, previous });
            request.record().write(Record::new(core, Owner::Pool, Kind::Plain, Callback::NONE));
            if let Some(init) = self.init {
                init(request.handle());
            }
            Ok(request)
        }
    }

    /// # Safety
    /// The request came from `allocate`, and nobody uses it again.
    unsafe fn free(request: Request) {
        // SAFETY: `allocate` put the prefix at the start of the allocation.
        unsafe {
            let start = request.0.byte_sub(Self::HEADROOM);
            let spec = start.cast::<Prefix>().read().spec;
            if let Some(cleanup) = spec.cleanup {
                cleanup(request.handle());
            }
            alloc::dealloc(start.as_ptr().cast(), spec.layout);
        }
    }
}

/// A worker's requests.
pub struct Pool {
    pub first_free: Option<Request>,
    /// All the requests, as a list that needs no memory of its own.
    newest: Option<Request>,
    spec: RequestSpec,
}

impl Pool {
    pub fn new(spec: RequestSpec) -> Self {
        Self { first_free: None, newest: None, spec }
    }

    /// The request that the next operation gets, if it turns out to need one.
    pub fn peek(&mut self, core: &Core, kind: Kind) -> Result<Request> {
        match self.first_free {
            Some(request) => Ok(request),
            None => self.grow(core, kind),
        }
    }

    #[cold]
    fn grow(&mut self, core: &Core, kind: Kind) -> Result<Request> {
        let request = self.spec.allocate(core, kind, self.newest)?;
        self.newest = Some(request);
        self.first_free = Some(request);
        Ok(request)
    }

    /// Makes a pending request of the one that `peek` has just returned.
    pub fn take(&mut self, request: Request, kind: Kind, callback: Callback) {
        self.first_free = request.next_free.get();
        request.status.store(UCS_INPROGRESS, Relaxed);
        request.owner.set(Owner::Caller);
        request.memory.set(MemoryKind::Host);
        request.kind.set(kind);
        request.callback.set(callback);
    }

    pub fn recycle(&mut self, request: Request) {
        request.owner.set(Owner::Pool);
        request.next_free.set(self.first_free.replace(request));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        while let Some(request) = self.newest {
            // SAFETY: every request in the list is one of `RequestSpec::allocate`'s, which put a prefix there.
            self.newest =
                unsafe { request.0.byte_sub(RequestSpec::HEADROOM).cast::<Prefix>().as_ref() }.previous;
            if request.owner.get() != Owner::Caller {
                // SAFETY: the caller has let go of it, and the engine is gone.
                unsafe { RequestSpec::free(request) };
                continue;
            }
            // The caller may still test and free this one.
            request.worker.clear();
            if request.status() == UCS_INPROGRESS {
                request.publish(UCS_ERR_CANCELED, ucp_tag_recv_info_t { sender_tag: 0, length: 0 });
            }
        }
    }
}

/// The request in what an operation returned, or else its status.
pub fn split(result: ucs_status_ptr_t) -> Result<Request, ucs_status_t> {
    // A status is a small negative number, or 0, cast to a pointer.
    let is_status = result.addr().wrapping_sub(UCS_ERR_LAST as usize) <= UCS_ERR_LAST.unsigned_abs().into();
    NonNull::new(result).filter(|_| !is_status).map(Request).ok_or(result as ucs_status_t)
}

/// Lets an operation go on with no request, and returns its status so far.
pub fn detach(result: ucs_status_ptr_t) -> ucs_status_t {
    match split(result) {
        Ok(request) => {
            request.release(false);
            UCS_INPROGRESS
        }
        Err(status) => status,
    }
}

/// The request's status, and through `ended` what it received.
fn test(request: ucs_status_ptr_t, ended: impl FnOnce(ucp_tag_recv_info_t)) -> ucs_status_t {
    let request = match split(request) {
        Ok(request) => request,
        Err(UCS_OK) => return UCS_ERR_INVALID_PARAM,
        Err(status) => return status,
    };
    let status = request.status();
    if status != UCS_INPROGRESS {
        ended(request.info.get());
    }
    status
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    test(request, |_| {})
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    out: Option<Out<ucp_tag_recv_info_t>>,
) -> ucs_status_t {
    test(request, |info| _ = out.map(|out| out.write(info)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length: Option<Out<usize>>,
) -> ucs_status_t {
    test(request, |info| _ = length.map(|length| length.write(info.length)))
}

/// What is not a request needs no freeing.
fn release(request: ucs_status_ptr_t, keep_callback: bool) -> Result<()> {
    if let Ok(request) = split(request) {
        request.release(keep_callback);
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    #[inline(never)]
    extern "C" fn free_general(request: *mut c_void) {
        entry_point("ucp_request_free", || release(request, false))
    }
    let recycled = catch(
        "ucp_request_free",
        #[inline(always)]
        || split(request).ok()?.try_recycle_inline(),
    );
    if recycled == Ok(None) {
        free_general(request);
    }
}

#[apply(export)]
fn ucp_request_release(request: *mut c_void) -> Result<()> {
    release(request, true)
}

/// The interface defines this to fail: callers make their own requests.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(_worker: ucp_worker_h) -> *mut c_void {
    ptr::null_mut()
}

/// To cancel a send that went by its own shared memory, MPICH may pass a stale pointer to something else.
/// So a record is trusted only if it names the worker.
#[apply(export)]
fn ucp_request_cancel(worker: Option<NonNull<Worker>>, request: *mut c_void) -> Result<()> {
    let Some(request) = split(request).ok().filter(|request| request.status() == UCS_INPROGRESS) else {
        return Ok(());
    };
    // SAFETY: the caller vouches for the worker of a request that has not ended.
    let core = &unsafe { required(worker, "worker")?.as_ref() }.core;
    if !request.worker.is(core) {
        return Ok(());
    }
    core.with(|guard| {
        let mut state = guard.borrow();
        if let Kind::Tagged { tag, mask } = request.kind.get()
            && state.engine.cancel(request.token(), Place::Receive(Selector { tag, mask, from: None }))
        {
            let cancelled = Error::new(ErrorKind::Cancelled, "the receive was cancelled");
            nesting::complete_cancelled(guard, state, request, Err(cancelled));
        }
    });
    Ok(())
}

#[apply(export)]
fn ucp_request_query(request: *mut c_void, attr: Fields<ucp_request_attr_t>) -> Result<ucs_status_t> {
    let request = required(split(request).ok(), "request")?;
    let status = request.status();
    attr.status().set(status);
    attr.mem_type().set(gpu::type_of(request.memory.get()));
    if let Some(string) = attr.debug_string().get() {
        let string = required(NonNull::new(string), "debug_string")?;
        let size = attr.debug_string_size().required()?;
        let text = format!("{}: {}\0", request.kind.get(), status::text(status).to_string_lossy());
        // SAFETY: the caller vouches for `size` bytes of room, and the text is terminated.
        unsafe { libc::snprintf(string.as_ptr(), size, c"%s".as_ptr(), text.as_ptr()) };
    }
    Ok(UCS_OK)
}
