//! Requests: our record, which lies just below the handle, and the pool that recycles it.
//!
//! The worker's lock guards a record, but for `status`: that is stored last, and whoever sees it change may
//! read `info` with no lock. A request that the caller still holds outlives its worker.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicI8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rucx_core::{Error, ErrorKind, MemoryKind, Result};
use rucx_core::{Outcome, Place, Selector, Token};

use crate::abi::*;
use crate::boundary::{Fields, Out, answer, catch, fill, invalid, read, required};
use crate::operation::{Callback, Kind};
use crate::worker::{Core, Home, Worker, try_inline};
use crate::{gpu, nesting, reserve, status};

/// The most that `ucp_request_query` has to say, with its terminator.
pub const DESCRIPTION_LIMIT: usize = 128;
/// What `malloc` would give the caller's bytes.
const ALIGNMENT: usize = 16;

/// Who answers for a record's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeper {
    /// It is spare.
    Pool,
    /// The caller, until it frees the request.
    Caller,
    /// The operation: the caller has freed the request already.
    Operation,
    /// It is the caller's own memory.
    Foreign,
}

#[repr(C)]
pub struct Record {
    status: AtomicI8,
    pub keeper: Cell<Keeper>,
    /// Where the data of its latest transfer was.
    pub memory: Cell<MemoryKind>,
    pub kind: Cell<Kind>,
    pub callback: Cell<Callback>,
    info: Cell<ucp_tag_recv_info_t>,
    next_spare: Cell<Option<Request>>,
    home: Home,
}

impl Record {
    /// How far below its handle a record starts.
    pub const ROOM: usize = size_of::<Self>().next_multiple_of(ALIGNMENT);

    #[inline(always)]
    fn new(core: &Core, keeper: Keeper, kind: Kind, callback: Callback) -> Self {
        Self {
            status: AtomicI8::new(UCS_INPROGRESS),
            keeper: Cell::new(keeper),
            memory: Cell::new(MemoryKind::Host),
            kind: Cell::new(kind),
            callback: Cell::new(callback),
            info: Cell::new(ucp_tag_recv_info_t { sender_tag: 0, length: 0 }),
            next_spare: Cell::new(None),
            home: Home::new(core),
        }
    }

    #[inline(always)]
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

    #[inline(always)]
    fn deref(&self) -> &Record {
        // SAFETY: the caller vouches for a handle that it passes, and a record outlasts its operation.
        unsafe { self.record().as_ref() }
    }
}

impl Request {
    #[inline(always)]
    fn record(self) -> NonNull<Record> {
        // SAFETY: there is that much room below every handle.
        unsafe { self.0.byte_sub(Record::ROOM).cast() }
    }

    #[inline(always)]
    pub fn handle(self) -> *mut c_void {
        self.0.as_ptr()
    }

    #[inline(always)]
    pub fn token(self) -> Token {
        Token(self.handle().expose_provenance() as u64)
    }

    #[inline(always)]
    pub fn of(token: Token) -> Self {
        // SAFETY: the engine hands back only tokens that `token` made.
        Self(unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(token.0 as usize)) })
    }

    /// Makes a pending request of the caller's own, uninitialised memory.
    #[inline(always)]
    pub fn occupy(self, core: &Core, kind: Kind, callback: Callback) {
        // SAFETY: the caller left the room that `ucp_context_query` asked for.
        unsafe { self.record().write(Record::new(core, Keeper::Foreign, kind, callback)) }
    }

    /// Shows the result. From here on, a foreign request may be gone.
    #[inline(always)]
    pub fn publish(self, status: ucs_status_t, info: ucp_tag_recv_info_t) {
        self.info.set(info);
        self.status.store(status, Release);
    }

    /// Shows the success of a receive or an atomic, if nothing else has to be done for it.
    #[inline(always)]
    pub fn succeed_quietly(self, outcome: Outcome) -> bool {
        let is_quiet = !self.callback.get().is_some() && self.keeper.get() != Keeper::Operation;
        if is_quiet {
            self.kind.get().store_fetched(&outcome);
            self.publish(UCS_OK, ucp_tag_recv_info_t { sender_tag: outcome.tag, length: outcome.length });
        }
        is_quiet
    }

    /// Gives the request up, and its callback too unless `keep_callback`.
    #[inline(always)]
    pub fn release(self, keep_callback: bool) {
        let Some(core) = self.home.get() else { return self.release_orphan() };
        if self.keeper.get() != Keeper::Caller {
            return;
        }
        core.with(|guard| {
            if self.status.load(Relaxed) != UCS_INPROGRESS {
                return guard.borrow().requests.recycle(self);
            }
            self.keeper.set(Keeper::Operation);
            if !keep_callback {
                self.callback.set(Callback::NONE);
            }
        })
    }

    #[inline(always)]
    fn try_recycle_inline(self) -> Option<()> {
        try_inline(self.home.get()?, |state| {
            let is_over = self.keeper.get() == Keeper::Caller && self.status.load(Relaxed) != UCS_INPROGRESS;
            is_over.then(|| state.requests.recycle(self))
        })
    }

    #[cold]
    fn release_orphan(self) {
        // SAFETY: only a pool cuts a request off, so it is one of `Shape::make`'s, and only the caller has it.
        unsafe { Shape::unmake(self) }
    }
}

/// What a context's requests are like. A copy lies below each pooled record, which may outlive the context.
#[derive(Clone, Copy)]
pub struct Shape {
    layout: Layout,
    init: ucp_request_init_callback_t,
    cleanup: ucp_request_cleanup_callback_t,
}

/// What lies below a pooled record.
struct Prefix {
    shape: Shape,
    made_before: Option<Request>,
}

impl Shape {
    /// How far below its handle a pooled request starts.
    const ROOM: usize = size_of::<Prefix>().next_multiple_of(ALIGNMENT) + Record::ROOM;

    pub fn new(
        size: usize,
        init: ucp_request_init_callback_t,
        cleanup: ucp_request_cleanup_callback_t,
    ) -> Result<Self> {
        let layout = Layout::from_size_align(size.saturating_add(Self::ROOM), ALIGNMENT);
        let layout = layout.map_err(|_| invalid(format!("a `request_size` of {size} is too large")))?;
        Ok(Self { layout, init, cleanup })
    }

    /// A pool keeps its requests, so only one for a close may come from the reserve.
    fn make(self, core: &Core, kind: Kind, made_before: Option<Request>) -> Result<Request> {
        // SAFETY: the layout has room for a prefix, a record and the caller's bytes, in that order.
        unsafe {
            let start = match kind {
                Kind::Close(_) => NonNull::new(alloc::alloc_zeroed(self.layout)),
                _ => reserve::allocate_outside(self.layout),
            };
            let start = start.ok_or_else(|| reserve::exhausted("a request"))?;
            let request = Request(start.add(Self::ROOM).cast());
            start.cast().write(Prefix { shape: self, made_before });
            request.record().write(Record::new(core, Keeper::Pool, Kind::Plain, Callback::NONE));
            if let Some(init) = self.init {
                init(request.handle());
            }
            Ok(request)
        }
    }

    /// # Safety
    /// The request came from `make`, and nobody uses it again.
    unsafe fn unmake(request: Request) {
        // SAFETY: `make` put the prefix at the start of the allocation.
        unsafe {
            let start = request.0.byte_sub(Self::ROOM);
            let shape = start.cast::<Prefix>().read().shape;
            if let Some(cleanup) = shape.cleanup {
                cleanup(request.handle());
            }
            alloc::dealloc(start.as_ptr().cast(), shape.layout);
        }
    }
}

/// A worker's requests.
pub struct Pool {
    pub spare: Option<Request>,
    /// All the requests, as a list that needs no memory of its own.
    newest: Option<Request>,
    shape: Shape,
}

impl Pool {
    pub fn new(shape: Shape) -> Self {
        Self { spare: None, newest: None, shape }
    }

    /// The memory that one request takes.
    pub fn request_bytes(&self) -> usize {
        self.shape.layout.size()
    }

    /// The request that the next operation gets, if it turns out to need one.
    #[inline(always)]
    pub fn peek(&mut self, core: &Core, kind: Kind) -> Result<Request> {
        match self.spare {
            Some(request) => Ok(request),
            None => self.grow(core, kind),
        }
    }

    #[cold]
    fn grow(&mut self, core: &Core, kind: Kind) -> Result<Request> {
        let request = self.shape.make(core, kind, self.newest)?;
        self.newest = Some(request);
        self.spare = Some(request);
        Ok(request)
    }

    /// Makes a pending request of the one that `peek` has just shown.
    #[inline(always)]
    pub fn take(&mut self, request: Request, kind: Kind, callback: Callback) {
        self.spare = request.next_spare.get();
        request.status.store(UCS_INPROGRESS, Relaxed);
        request.keeper.set(Keeper::Caller);
        request.kind.set(kind);
        request.callback.set(callback);
    }

    #[inline(always)]
    pub fn recycle(&mut self, request: Request) {
        request.keeper.set(Keeper::Pool);
        request.next_spare.set(self.spare.replace(request));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        while let Some(request) = self.newest {
            // SAFETY: every request in the list is one of `Shape::make`'s, which put a prefix there.
            self.newest = unsafe { request.0.byte_sub(Shape::ROOM).cast::<Prefix>().as_ref() }.made_before;
            if request.keeper.get() != Keeper::Caller {
                // SAFETY: the caller has let go of it, and the engine is gone.
                unsafe { Shape::unmake(request) };
                continue;
            }
            request.home.cut();
            if request.status() == UCS_INPROGRESS {
                request.publish(UCS_ERR_CANCELED, ucp_tag_recv_info_t { sender_tag: 0, length: 0 });
            }
        }
    }
}

/// The request in what an operation returned, or else its status.
#[inline(always)]
pub fn split(result: ucs_status_ptr_t) -> Result<Request, ucs_status_t> {
    let is_status = result.addr().wrapping_sub(UCS_ERR_LAST as usize) <= UCS_ERR_LAST.unsigned_abs().into();
    NonNull::new(result).filter(|_| !is_status).map(Request).ok_or(result as ucs_status_t)
}

/// The request's status, and through `ended` what it received.
#[inline(always)]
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
unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    test(request, |_| {})
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    (test(request, |_| {}) != UCS_INPROGRESS).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    out: Out<ucp_tag_recv_info_t>,
) -> ucs_status_t {
    test(request, |info| _ = out.map(|out| out.write(info)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_test(request: *mut c_void, out: Out<ucp_tag_recv_info_t>) -> ucs_status_t {
    test(request, |info| _ = out.map(|out| out.write(info)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_request_test(request: *mut c_void, length: Out<usize>) -> ucs_status_t {
    test(request, |info| _ = length.map(|length| length.write(info.length)))
}

/// What is not a request needs no freeing.
#[inline(always)]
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
        answer("ucp_request_free", || release(request, false))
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

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    answer("ucp_request_release", || release(request, true))
}

/// The interface defines this to fail: callers make their own requests.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(_worker: ucp_worker_h) -> *mut c_void {
    ptr::null_mut()
}

/// To cancel a send that went by its own shared memory, MPICH may pass a stale pointer to something else.
/// So a record is believed only if it names the worker.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_cancel(worker: Option<NonNull<Worker>>, request: *mut c_void) {
    answer("ucp_request_cancel", || {
        let Some(request) = split(request).ok().filter(|request| request.status() == UCS_INPROGRESS) else {
            return Ok(());
        };
        // SAFETY: the caller vouches for the worker of a request that has not ended.
        let core = &unsafe { required(worker, "worker")?.as_ref() }.core;
        if !request.home.is(core) {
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
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: Option<Fields<ucp_request_attr_t>>,
) -> ucs_status_t {
    answer("ucp_request_query", || {
        let (request, attr) = (required(split(request).ok(), "request")?, required(attr, "attr")?);
        let status = request.status();
        fill!(attr.status if UCP_REQUEST_ATTR_FIELD_STATUS, status);
        fill!(attr.mem_type if UCP_REQUEST_ATTR_FIELD_MEM_TYPE, gpu::type_of(request.memory.get()));
        if let Some(room) = read!(attr.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let room = required(NonNull::new(room), "debug_string")?;
            let size = read!(attr.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
            let size = required(size, "debug_string_size")?;
            let text = format!("{}: {}\0", request.kind.get(), status::text(status).to_string_lossy());
            // SAFETY: the caller vouches for `size` bytes of room, and the text is terminated.
            unsafe { libc::snprintf(room.as_ptr(), size, c"%s".as_ptr(), text.as_ptr()) };
        }
        Ok(UCS_OK)
    })
}
