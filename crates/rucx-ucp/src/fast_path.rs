//! The calls that are made for each message try a fast path before their general one.
//!
//! A fast path runs only if the worker's lock is biased to this thread, runs none of the caller's code, and has no effect
//! when it declines. It is written once and compiled twice. The exported function holds the [`FastPath::Short`]
//! copy, which makes no call and so saves few registers. If that declines, it jumps to a function that holds the
//! [`FastPath::Contiguous`] copy and then the general path.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use rucx_core::{EndpointId, Engine, Outcome, Started, Token};

use crate::abi::*;
use crate::boundary::{CReturn, catch};
use crate::endpoint::Endpoint;
use crate::operation::{Kind, Options, activate, option, report_at_once};
use crate::request::Request;
use crate::worker::{Core, State};

/// Which copy of a fast path is running. It is a constant in each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FastPath {
    /// Takes only [plain bytes](Options::of_plain_bytes) and no null buffer, and copies at most [`Self::SHORT_BYTES`].
    Short,
    /// Takes any contiguous host memory.
    Contiguous,
}

impl FastPath {
    /// So many bytes are copied through registers.
    pub const SHORT_BYTES: usize = 16;
    /// The options that can make a buffer something other than plain bytes.
    pub const LAYOUT_OPTIONS: u32 = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
}

/// `#[apply(export_with_fast_path)]` exports a function whose first statement is `let fast_path = |path| ...;`.
///
/// That closure returns the call's result, or `None` to decline. The rest of the body is the general path. Arguments
/// reach both unchecked.
macro_rules! export_with_fast_path {
    (fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> Result<ucs_status_ptr_t> {
        let fast_path = |$path:ident| $fast:expr;
        $($general:tt)*
    }) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> ucs_status_ptr_t {
            // Being generic gives each copy its own closures, which are then called once and so inlined.
            #[inline(always)]
            fn fast<const SHORT: bool>($($argument: $type),*) -> Option<ucs_status_ptr_t> {
                use $crate::fast_path::FastPath::{Contiguous, Short};
                let $path = if SHORT { Short } else { Contiguous };
                $fast
            }

            // With the same arguments and calling convention, calling this is a jump.
            #[inline(never)]
            extern "C" fn general($($argument: $type),*) -> ucs_status_ptr_t {
                $crate::boundary::entry_point(
                    stringify!($name),
                    #[inline(always)]
                    || -> Result<ucs_status_ptr_t> {
                        if let Some(result) = fast::<false>($($argument),*) {
                            return Ok(result);
                        }
                        $($general)*
                    },
                )
            }

            $crate::fast_path::fast_or_general(
                stringify!($name),
                #[inline(always)]
                || fast::<true>($($argument),*),
                || general($($argument),*),
            )
        }
    };
}
pub(crate) use export_with_fast_path;

/// Runs `general` if `fast` declines, but not if it panics, since it may have had its effect.
#[inline(always)]
pub fn fast_or_general(
    function: &'static str,
    fast: impl FnOnce() -> Option<ucs_status_ptr_t>,
    general: impl FnOnce() -> ucs_status_ptr_t,
) -> ucs_status_ptr_t {
    match catch(function, fast) {
        Ok(Some(result)) => result,
        Ok(None) => general(),
        Err(status) => CReturn::failure(status),
    }
}

/// Runs `fast`, if the lock costs this thread nothing. It must not run the caller's code.
#[inline(always)]
pub fn try_inline<R>(core: &Core, fast: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
    // SAFETY: only the caller's code would enter the lock again.
    unsafe { core.if_biased(fast) }
}

/// Tries one of the engine's fast paths for an operation that then is complete, and so needs no request. Its
/// `buffer` must be known to be in host memory.
#[inline(always)]
pub fn try_complete_inline(
    ep: Option<&Endpoint>,
    buffer: *const c_void,
    options: Options,
    fast: impl FnOnce(&mut Engine, EndpointId) -> Option<Started>,
) -> Option<ucs_status_ptr_t> {
    try_complete_inline_unchecked(
        ep,
        options,
        #[inline(always)]
        |state, id| if state.is_host(buffer, options) { fast(&mut state.engine, id) } else { None },
    )
}

/// Likewise, for a `fast` that checks its own pointers.
#[inline(always)]
pub fn try_complete_inline_unchecked(
    ep: Option<&Endpoint>,
    options: Options,
    fast: impl FnOnce(&mut State, EndpointId) -> Option<Started>,
) -> Option<ucs_status_ptr_t> {
    if options.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        return None;
    }
    let (core, id) = ep?.try_route()?;
    let started = try_inline(
        core,
        #[inline(always)]
        |state| fast(state, id),
    )?;
    matches!(started, Started::Done(_)).then_some(ptr::null_mut())
}

/// Likewise, for a receive that then is complete.
#[inline(always)]
pub fn try_receive_inline(
    core: &Core,
    buffer: *const c_void,
    options: Options,
    kind: Kind,
    fast: impl FnOnce(&mut Engine) -> Option<Outcome>,
) -> Option<ucs_status_ptr_t> {
    // The general path refuses a request that is null.
    if option!(options.request if UCP_OP_ATTR_FIELD_REQUEST).is_some_and(|request| request.is_null()) {
        return None;
    }
    try_inline(
        core,
        #[inline(always)]
        |state| {
            let outcome = if state.is_host(buffer, options) { fast(&mut state.engine) } else { None }?;
            Some(report_at_once(core, options, kind, Ok(outcome)))
        },
    )
}

/// Likewise, for an operation that then is pending.
#[inline(always)]
pub fn try_start_inline(
    core: &Core,
    buffer: *const c_void,
    options: Options,
    kind: Kind,
    fast: impl FnOnce(&mut Engine, Token) -> Option<Started>,
) -> Option<ucs_status_ptr_t> {
    if options.is_immediate_only() {
        return None;
    }
    try_inline(
        core,
        #[inline(always)]
        |state| {
            let request = match option!(options.request if UCP_OP_ATTR_FIELD_REQUEST) {
                Some(handle) => Request(NonNull::new(handle)?),
                None => state.requests.first_free?,
            };
            if !state.is_host(buffer, options) {
                return None;
            }
            let _pending = fast(&mut state.engine, request.token())?;
            activate(core, state, request, options, kind);
            Some(request.handle())
        },
    )
}

#[test]
fn a_panic_in_a_fast_path_gives_an_error_and_does_not_start_the_operation_again() {
    let fast = || panic!("this panic is part of the test");
    let result = fast_or_general("a test", fast, || unreachable!("the general path ran"));
    assert_eq!(result as ucs_status_t, UCS_ERR_IO_ERROR);
}
