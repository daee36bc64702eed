//! The deprecated calls of `ucp_compat.h`, which both MPIs use. Each is its `*_nbx` successor with certain
//! options; an old callback travels as the user data of one that calls it.

/// Exports a table of deprecated calls. A body only passes its arguments on to other exported functions.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the successor asks of each argument what the caller has vouched for.
            unsafe { $body }
        }
    )*};
}

mod messages;
mod remote;

use std::ffi::{c_uint, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr::NonNull;

use rucx_core::Result;

use crate::abi::*;
use crate::boundary::{apply, export};
use crate::endpoint::{self, Endpoint};
use crate::operation::{Options, Param};
use crate::progress::wait;

/// A `ucp_request_param_t` under construction. Like a caller's, it has only the fields in its mask.
struct Call(MaybeUninit<ucp_request_param_t>);

/// Defines methods that each set a field and its bit.
macro_rules! setters {
    ($($field:ident: $type:ty = $bit:ident;)*) => {$(
        fn $field(&mut self, value: $type) -> &mut Self {
            // SAFETY: this writes one field, and reads none.
            unsafe { (*self.0.as_mut_ptr()).$field = value };
            self.with($bit)
        }
    )*};
}

impl Call {
    fn new() -> Self {
        let mut param = MaybeUninit::<ucp_request_param_t>::uninit();
        // SAFETY: this writes one field, and reads none.
        unsafe { (*param.as_mut_ptr()).op_attr_mask = 0 };
        Self(param)
    }

    fn with(&mut self, bit: u32) -> &mut Self {
        // SAFETY: `new` set the mask.
        unsafe { (*self.0.as_mut_ptr()).op_attr_mask |= bit };
        self
    }

    setters! {
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS;
        request: *mut c_void = UCP_OP_ATTR_FIELD_REQUEST;
        cb: ucp_request_cb_t = UCP_OP_ATTR_FIELD_CALLBACK;
        datatype: ucp_datatype_t = UCP_OP_ATTR_FIELD_DATATYPE;
        user_data: *mut c_void = UCP_OP_ATTR_FIELD_USER_DATA;
        reply_buffer: *mut c_void = UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    }

    #[inline(always)]
    fn on_send(&mut self, callback: ucp_send_callback_t) -> &mut Self {
        unsafe extern "C" fn trampoline(request: *mut c_void, status: ucs_status_t, old: *mut c_void) {
            // SAFETY: the user data is the old callback, or null.
            unsafe {
                mem::transmute::<*mut c_void, ucp_send_callback_t>(old).map(|call| call(request, status))
            };
        }
        self.cb(ucp_request_cb_t { send: Some(trampoline) })
            .user_data(callback.map(|old| old as _).unwrap_or_default())
    }

    /// Old tagged receives always yield a request.
    #[inline(always)]
    fn on_tag(&mut self, callback: ucp_tag_recv_callback_t) -> &mut Self {
        unsafe extern "C" fn trampoline(
            request: *mut c_void,
            status: ucs_status_t,
            info: *const ucp_tag_recv_info_t,
            old: *mut c_void,
        ) {
            // SAFETY: the user data is the old callback, or null. It gets a copy, which it may change.
            unsafe {
                let mut info = *info;
                if let Some(call) = mem::transmute::<*mut c_void, ucp_tag_recv_callback_t>(old) {
                    call(request, status, &mut info);
                }
            }
        }
        self.cb(ucp_request_cb_t { recv: Some(trampoline) })
            .user_data(callback.map(|old| old as _).unwrap_or_default())
            .with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
    }

    #[inline(always)]
    fn on_stream(&mut self, callback: ucp_stream_recv_callback_t) -> &mut Self {
        unsafe extern "C" fn trampoline(
            request: *mut c_void,
            status: ucs_status_t,
            length: usize,
            old: *mut c_void,
        ) {
            // SAFETY: the user data is the old callback, or null.
            unsafe {
                mem::transmute::<*mut c_void, ucp_stream_recv_callback_t>(old)
                    .map(|call| call(request, status, length))
            };
        }
        self.cb(ucp_request_cb_t { recv_stream: Some(trampoline) })
            .user_data(callback.map(|old| old as _).unwrap_or_default())
    }

    /// The argument, good for as long as `self` is.
    fn param(&self) -> Param {
        Param(self.0.as_ptr())
    }
}

#[apply(export)]
fn ucp_ep_close_nb(endpoint: Option<NonNull<Endpoint>>, mode: c_uint) -> Result<ucs_status_ptr_t> {
    endpoint::close(endpoint, Options::NONE, mode == UCP_EP_CLOSE_MODE_FORCE)
}

#[apply(export)]
fn ucp_disconnect_nb(endpoint: Option<NonNull<Endpoint>>) -> Result<ucs_status_ptr_t> {
    endpoint::close(endpoint, Options::NONE, false)
}

#[apply(export)]
fn ucp_ep_destroy(endpoint: Option<NonNull<Endpoint>>) -> Result<()> {
    if let Some(core) = endpoint.and_then(endpoint::worker_for_close) {
        wait(core, endpoint::close(endpoint, Options::NONE, false)?);
    }
    Ok(())
}
