//! The one way in which an operation starts: its options, and whether it completes immediately or yields a request.

use std::cell::RefMut;
use std::ffi::c_void;
use std::fmt;
use std::ptr::{self, NonNull};

use rucx_core::{Buffer, Engine, Error, ErrorKind, Guard, Outcome, Result, Started, Token, Width};

use crate::abi::*;
use crate::boundary::{CReturn, required};
use crate::datatype::{BYTES, Data};
use crate::endpoint::Endpoint;
use crate::fast_path::FastPath;
use crate::request::Request;
use crate::worker::{Core, State};
use crate::{gpu, nesting, reserve, status};

/// An operation that has nothing to do.
pub const DONE: Started = Started::Done(Outcome { tag: 0, length: 0 });

/// The caller's `ucp_request_param_t`, and its mask.
#[derive(Clone, Copy)]
pub struct Options {
    pub mask: u32,
    pub param: *const ucp_request_param_t,
}

/// `option!(options.name if BIT)` is that field, or `None` if the mask lacks the bit.
macro_rules! option {
    ($options:ident . $($field:ident).+ if $bit:expr) => {
        // SAFETY: the caller vouches for the fields that its mask names.
        $options.has($bit).then(|| unsafe { (*$options.param).$($field).+ })
    };
}
pub(crate) use option;

/// A `ucp_request_param_t` as an argument.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Param(pub *const ucp_request_param_t);

impl Param {
    /// Null counts as an empty mask.
    pub fn options(self) -> Options {
        // SAFETY: the mask is always there.
        Options { mask: if self.0.is_null() { 0 } else { unsafe { (*self.0).op_attr_mask } }, param: self.0 }
    }
}

impl Options {
    pub const NONE: Self = Self { mask: 0, param: ptr::null() };

    pub fn has(self, bits: u32) -> bool {
        self.mask & bits != 0
    }

    /// These options, if they have none of `bits`. The code for those then drops out of whatever follows.
    pub fn without(self, bits: u32) -> Option<Self> {
        (!self.has(bits)).then_some(Self { mask: self.mask & !bits, ..self })
    }

    /// These options, if they leave a buffer plain bytes. MPI libraries name that datatype in every call.
    #[inline(always)]
    pub fn of_plain_bytes(self) -> Option<Self> {
        let is_plain = !self.has(FastPath::LAYOUT_OPTIONS)
            || (!self.has(UCP_OP_ATTR_FIELD_MEMORY_TYPE) && self.datatype() == BYTES);
        is_plain.then_some(Self { mask: self.mask & !FastPath::LAYOUT_OPTIONS, ..self })
    }

    pub fn flags(self) -> u32 {
        option!(self.flags if UCP_OP_ATTR_FIELD_FLAGS).unwrap_or(0)
    }

    pub fn datatype(self) -> ucp_datatype_t {
        option!(self.datatype if UCP_OP_ATTR_FIELD_DATATYPE).unwrap_or(BYTES)
    }

    pub fn memory_type(self) -> Option<ucs_memory_type_t> {
        option!(self.memory_type if UCP_OP_ATTR_FIELD_MEMORY_TYPE)
    }

    /// Whether the operation must complete immediately, or else fail and leave no trace.
    pub fn is_immediate_only(self) -> bool {
        self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
    }

    fn callback(self) -> Callback {
        match option!(self.cb if UCP_OP_ATTR_FIELD_CALLBACK) {
            Some(function) => Callback {
                function,
                data: option!(self.user_data if UCP_OP_ATTR_FIELD_USER_DATA).unwrap_or_default(),
            },
            None => Callback::NONE,
        }
    }
}

/// What `FORCE_IMM_CMPL` fails with.
#[cold]
pub fn would_block() -> Error {
    Error::new(ErrorKind::WouldBlock, "the operation cannot end at once")
}

/// What an operation yields, and so which type its callback has.
#[derive(Clone, Copy)]
pub enum Kind {
    /// Only a status.
    Plain,
    /// A tag and a length. This is the selector, by which it can be cancelled.
    Tagged { tag: u64, mask: u64 },
    /// A length, which goes to `in_place` if there is no request.
    Bytes { in_place: Option<NonNull<usize>> },
    /// The old value of a remote word.
    Fetch { reply: NonNull<c_void>, width: Width },
    /// The end of an endpoint, whose handle lasts until then.
    Close(NonNull<Endpoint>),
}

impl Kind {
    /// Stores a fetched word, or frees a closed endpoint, once the engine has completed the operation.
    #[inline(always)]
    pub fn finalize(self, state: &mut State, outcome: Option<&Outcome>) {
        match (self, outcome) {
            (Self::Close(endpoint), _) => state.endpoints.free(endpoint),
            (_, Some(outcome)) => self.store_fetched(outcome),
            _ => {}
        }
    }

    pub fn store_fetched(self, old: &Outcome) {
        // SAFETY: the caller vouched for a word of that width until the operation's end.
        unsafe {
            match self {
                Self::Fetch { reply, width: Width::Bits32 } => {
                    reply.cast().write_unaligned(old.old_value() as u32)
                }
                Self::Fetch { reply, width: Width::Bits64 } => reply.cast().write_unaligned(old.old_value()),
                _ => {}
            }
        }
    }

    /// Reports what a receive got, where it completed with no request.
    #[inline(always)]
    fn report_in_place(self, options: Options, info: ucp_tag_recv_info_t) {
        match self {
            Self::Tagged { .. } => {
                if let Some(out) =
                    option!(options.recv_info.tag_info if UCP_OP_ATTR_FIELD_RECV_INFO).and_then(NonNull::new)
                {
                    // SAFETY: the caller vouches for it.
                    unsafe { out.write(info) }
                }
            }
            // SAFETY: likewise.
            Self::Bytes { in_place: Some(out) } => unsafe { out.write(info.length) },
            _ => {}
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain => f.write_str("send, access or flush"),
            Self::Tagged { tag, mask } => write!(f, "receive of tag {tag:#x}/{mask:#x}"),
            Self::Bytes { .. } => f.write_str("receive"),
            Self::Fetch { .. } => f.write_str("fetching atomic"),
            Self::Close(_) => f.write_str("close"),
        }
    }
}

/// A completion callback and its argument.
#[derive(Clone, Copy)]
pub struct Callback {
    function: ucp_request_cb_t,
    data: *mut c_void,
}

impl Callback {
    pub const NONE: Self = Self { function: ucp_request_cb_t { send: None }, data: ptr::null_mut() };

    pub fn is_some(self) -> bool {
        // SAFETY: every member is a nullable function pointer.
        unsafe { self.function.send.is_some() }
    }

    #[inline]
    pub fn call(self, kind: Kind, request: Request, status: ucs_status_t, info: ucp_tag_recv_info_t) {
        let request = request.handle();
        // SAFETY: the caller gave the member that suits its operation; those of streams and messages are alike.
        unsafe {
            match kind {
                Kind::Tagged { .. } => self.function.recv.map(|call| call(request, status, &info, self.data)),
                Kind::Bytes { .. } => {
                    self.function.recv_stream.map(|call| call(request, status, info.length, self.data))
                }
                _ => self.function.send.map(|call| call(request, status, self.data)),
            };
        }
    }
}

/// A result in the caller's terms.
#[inline(always)]
pub fn translate(kind: Kind, result: Result<Outcome>) -> (ucs_status_t, ucp_tag_recv_info_t) {
    #[cold]
    fn failure(kind: Kind, error: Error) -> (ucs_status_t, ucp_tag_recv_info_t) {
        let (sender_tag, length) = match error.kind() {
            ErrorKind::Truncated { tag, length } => (tag, length),
            _ => (0, 0),
        };
        (status::report(kind, error), ucp_tag_recv_info_t { sender_tag, length })
    }
    match result {
        Ok(outcome) => (UCS_OK, ucp_tag_recv_info_t { sender_tag: outcome.tag, length: outcome.length }),
        Err(error) => failure(kind, error),
    }
}

/// Starts an operation. A request is taken only if `begin` leaves it pending, or if the caller insists on one.
#[inline(always)]
pub fn start(
    core: &Core,
    options: Options,
    kind: Kind,
    begin: impl FnOnce(&mut Engine, Token) -> Result<Started>,
) -> Result<ucs_status_ptr_t> {
    core.with(
        #[inline(always)]
        |guard| start_locked(core, guard, guard.borrow(), options, kind, begin),
    )
}

/// The request that an operation will have if it needs one. It fails if there is no memory for the operation.
#[inline(always)]
pub fn reserve_request(core: &Core, state: &mut State, options: Options, kind: Kind) -> Result<Request> {
    // A close is how a program gets memory back.
    if !matches!(kind, Kind::Close(_)) {
        reserve::check_operation()?;
    }
    match option!(options.request if UCP_OP_ATTR_FIELD_REQUEST) {
        Some(handle) => Ok(Request(required(NonNull::new(handle), "request")?)),
        None => state.requests.peek(core, kind),
    }
}

/// [`start`], for a caller that has the lock.
#[inline(always)]
pub fn start_locked<'a>(
    core: &Core,
    guard: &'a Guard<'_, State>,
    mut state: RefMut<'a, State>,
    options: Options,
    kind: Kind,
    begin: impl FnOnce(&mut Engine, Token) -> Result<Started>,
) -> Result<ucs_status_ptr_t> {
    let request = reserve_request(core, &mut state, options, kind)?;
    let result = match begin(&mut state.engine, request.token()) {
        Ok(Started::Pending) => {
            activate(core, &mut state, request, options, kind);
            return Ok(request.handle());
        }
        Ok(Started::Done(outcome))
            if !options.has(UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_NO_IMM_CMPL) =>
        {
            kind.finalize(&mut state, Some(&outcome));
            kind.report_in_place(options, translate(kind, Ok(outcome)).1);
            return Ok(ptr::null_mut());
        }
        Ok(Started::Done(outcome)) => Ok(outcome),
        Err(error) => Err(error),
    };
    Ok(complete_immediately(core, guard, state, request, options, kind, result))
}

/// Starts an operation on a buffer of any kind, and records its memory type for `ucp_request_query`.
pub fn start_with(
    core: &Core,
    options: Options,
    kind: Kind,
    mut buffer: Buffer,
    begin: impl FnOnce(&mut Engine, Buffer, Token) -> Result<Started>,
) -> Result<ucs_status_ptr_t> {
    let (memory, mut pending) = (buffer.kind(), None);
    core.with(|guard| {
        let result = start_locked(core, guard, guard.borrow(), options, kind, |engine, token| {
            begin(engine, buffer, token)
                .inspect(|started| pending = (*started == Started::Pending).then_some(token))
        });
        if let Some(token) = pending {
            Request::of(token).memory.set(memory);
        }
        result
    })
}

/// Makes `request` pending, now that the operation is known to need it.
#[inline(always)]
pub fn activate(core: &Core, state: &mut State, request: Request, options: Options, kind: Kind) {
    if options.has(UCP_OP_ATTR_FIELD_REQUEST) {
        request.init_external(core, kind, options.callback());
    } else {
        state.requests.take(request, kind, options.callback());
    }
}

/// Ends an operation that failed, or whose caller wants a request even though it is done.
#[inline(never)]
fn complete_immediately<'a>(
    core: &Core,
    guard: &'a Guard<'_, State>,
    mut state: RefMut<'a, State>,
    request: Request,
    options: Options,
    kind: Kind,
    result: Result<Outcome>,
) -> ucs_status_ptr_t {
    if options.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && !options.is_immediate_only() {
        activate(core, &mut state, request, options, kind);
        // MPICH hangs if a receive from any source calls back before it has the request.
        if matches!(kind, Kind::Tagged { mask, .. } if mask != u64::MAX) && request.callback.get().is_some() {
            state.engine.postpone(request.token(), result);
        } else {
            nesting::complete_or_postpone(guard, state, request, result);
        }
        return request.handle();
    }
    kind.finalize(&mut state, result.as_ref().ok());
    report_at_once(core, options, kind, result)
}

/// What a call returns whose operation has ended, and needs no request of ours.
#[inline(always)]
pub fn report_at_once(
    core: &Core,
    options: Options,
    kind: Kind,
    result: Result<Outcome>,
) -> ucs_status_ptr_t {
    let (status, info) = translate(kind, result);
    if matches!(status, UCS_OK | UCS_ERR_MESSAGE_TRUNCATED) {
        kind.report_in_place(options, info);
    }
    // Open MPI polls its own request whatever the call returned.
    if let Some(request) =
        option!(options.request if UCP_OP_ATTR_FIELD_REQUEST).and_then(NonNull::new).map(Request)
    {
        request.init_external(core, kind, Callback::NONE);
        request.publish(status, info);
    }
    CReturn::failure(status)
}

/// Starts an operation that moves `data`. Contiguous host memory stays on the inlined path; `immediate` replaces
/// `begin` under `FORCE_IMM_CMPL`.
#[inline(always)]
pub fn transfer(
    core: &Core,
    options: Options,
    kind: Kind,
    data: Data,
    begin: impl FnOnce(&mut Engine, Buffer, Token) -> Result<Started>,
    immediate: impl FnOnce(&mut Engine, Buffer, Token) -> Result<Started>,
) -> Result<ucs_status_ptr_t> {
    #[inline(never)]
    fn transfer_general(
        core: &Core,
        options: Options,
        kind: Kind,
        data: Data,
        begin: impl FnOnce(&mut Engine, Buffer, Token) -> Result<Started>,
    ) -> Result<ucs_status_ptr_t> {
        let mut buffer = data.buffer(core, options)?;
        if options.is_immediate_only() && buffer.is_on_gpu() {
            return Err(would_block());
        }
        start_with(core, options, kind, buffer, begin)
    }
    if options.is_immediate_only() {
        return transfer_general(core, options, kind, data, immediate);
    }
    let Some(buffer) = data.plain(options) else { return transfer_general(core, options, kind, data, begin) };
    core.with(
        #[inline(always)]
        |guard| {
            let state = guard.borrow();
            if !state.is_host(data.start(), options) {
                drop(state);
                return locate_and_start(core, guard, options, kind, data, begin);
            }
            start_locked(
                core,
                guard,
                state,
                options,
                kind,
                #[inline(always)]
                |engine, token| begin(engine, buffer, token),
            )
        },
    )
}

/// Starts an operation on [plain](Data::plain) data that may yet turn out to be a GPU's. The driver is asked at most once.
#[inline(never)]
fn locate_and_start(
    core: &Core,
    guard: &Guard<'_, State>,
    options: Options,
    kind: Kind,
    data: Data,
    begin: impl FnOnce(&mut Engine, Buffer, Token) -> Result<Started>,
) -> Result<ucs_status_ptr_t> {
    let (start, plain, mut state) =
        (data.start(), data.plain(options).expect("the caller has checked"), guard.borrow());
    let State { engine, gpus, .. } = &mut *state;
    let Some(run) = gpu::locate_buffer(engine.context(), gpus, options, start, plain.len())? else {
        return start_locked(core, guard, state, options, kind, |engine, token| begin(engine, plain, token));
    };
    drop(state);
    // SAFETY: the caller vouches for the memory.
    start_with(core, options, kind, unsafe { Buffer::on_gpu([run]) }, begin)
}

/// Sends `data` through one of the engine's `try_send_*`, which take only plain bytes.
pub fn send_immediately(mut data: Buffer, send: impl FnOnce(&[u8]) -> Result<()>) -> Result<Started> {
    if data.len() > rucx_core::INLINE_LIMIT {
        return Err(would_block());
    }
    match data.as_slice() {
        Some(bytes) => send(bytes)?,
        None => send(&data.to_vec()?)?,
    }
    Ok(DONE)
}

/// Holds a finished flush or close back behind the events that wait, so that the operations which it covers
/// have been seen to end when it does.
#[inline(always)]
pub fn after_earlier_events(engine: &mut Engine, started: Started, token: Token) -> Started {
    match started {
        Started::Done(outcome) if engine.has_events() => {
            engine.postpone(token, Ok(outcome));
            Started::Pending
        }
        _ => started,
    }
}
