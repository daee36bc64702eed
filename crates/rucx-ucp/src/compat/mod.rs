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
mod rma;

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

/// Defines methods that each set a member of `cb` to a trampoline for a deprecated type of callback.
macro_rules! callbacks {
    ($($method:ident($old:ty) as $member:ident $(($extra:ident: $type:ty => $passed:expr))?;)*) => {$(
        fn $method(&mut self, callback: $old) -> &mut Self {
            unsafe extern "C" fn trampoline(
                request: *mut c_void, status: ucs_status_t, $($extra: $type,)? old: *mut c_void,
            ) {
                // SAFETY: the user data is the old callback, or null.
                unsafe { mem::transmute::<*mut c_void, $old>(old).map(|call| call(request, status $(, $passed)?)) };
            }
            let old = callback.map(|old| old as _).unwrap_or_default();
            self.cb(ucp_request_cb_t { $member: Some(trampoline) }).user_data(old)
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

    callbacks! {
        on_send(ucp_send_callback_t) as send;
        // This callback may change what it is given, so it gets a copy.
        on_tag(ucp_tag_recv_callback_t) as recv(info: *const ucp_tag_recv_info_t => &mut { *info });
        on_stream(ucp_stream_recv_callback_t) as recv_stream(length: usize => length);
    }

    /// Deprecated tagged receives always yield a request.
    fn always_request(&mut self) -> &mut Self {
        self.with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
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
