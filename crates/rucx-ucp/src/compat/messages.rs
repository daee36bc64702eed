//! The deprecated calls for tags, streams, active messages and requests.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{self, NonNull};

use rucx_core::Unreceived;

use super::Call;
use crate::abi::*;
use crate::am::ucp_am_send_nbx;
use crate::boundary::Out;
use crate::endpoint::Endpoint;
use crate::request::{split, ucp_request_check_status, ucp_tag_recv_request_test};
use crate::stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx};
use crate::tag::{ucp_tag_msg_recv_nbx, ucp_tag_recv_nbx, ucp_tag_send_nbx, ucp_tag_send_sync_nbx};
use crate::worker::Worker;

forward! {
    fn ucp_tag_send_nb(
        ep: Option<&Endpoint>, buffer: *const c_void, count: usize, datatype: ucp_datatype_t, tag: ucp_tag_t,
        callback: ucp_send_callback_t,
    ) -> ucs_status_ptr_t {
        ucp_tag_send_nbx(ep, buffer, count, tag, Call::new().datatype(datatype).on_send(callback).param())
    }

    fn ucp_tag_send_nbr(
        ep: Option<&Endpoint>, buffer: *const c_void, count: usize, datatype: ucp_datatype_t, tag: ucp_tag_t,
        request: *mut c_void,
    ) -> ucs_status_t {
        let result = ucp_tag_send_nbx(ep, buffer, count, tag, Call::new().datatype(datatype).request(request).param());
        split(result).err().unwrap_or(UCS_INPROGRESS)
    }

    fn ucp_tag_send_sync_nb(
        ep: Option<&Endpoint>, buffer: *const c_void, count: usize, datatype: ucp_datatype_t, tag: ucp_tag_t,
        callback: ucp_send_callback_t,
    ) -> ucs_status_ptr_t {
        ucp_tag_send_sync_nbx(ep, buffer, count, tag, Call::new().datatype(datatype).on_send(callback).param())
    }

    fn ucp_tag_recv_nb(
        worker: Option<&Worker>, buffer: *mut c_void, count: usize, datatype: ucp_datatype_t, tag: ucp_tag_t,
        mask: ucp_tag_t, callback: ucp_tag_recv_callback_t,
    ) -> ucs_status_ptr_t {
        let mut call = Call::new();
        call.datatype(datatype).on_tag(callback).always_request();
        ucp_tag_recv_nbx(worker, buffer, count, tag, mask, call.param())
    }

    fn ucp_tag_recv_nbr(
        worker: Option<&Worker>, buffer: *mut c_void, count: usize, datatype: ucp_datatype_t, tag: ucp_tag_t,
        mask: ucp_tag_t, request: *mut c_void,
    ) -> ucs_status_t {
        let mut call = Call::new();
        call.datatype(datatype).request(request).always_request();
        split(ucp_tag_recv_nbx(worker, buffer, count, tag, mask, call.param())).err().unwrap_or(UCS_OK)
    }

    fn ucp_tag_msg_recv_nb(
        worker: Option<&Worker>, buffer: *mut c_void, count: usize, datatype: ucp_datatype_t,
        message: Option<NonNull<Unreceived>>, callback: ucp_tag_recv_callback_t,
    ) -> ucs_status_ptr_t {
        let mut call = Call::new();
        call.datatype(datatype).on_tag(callback).always_request();
        ucp_tag_msg_recv_nbx(worker, buffer, count, message, call.param())
    }

    fn ucp_stream_send_nb(
        ep: Option<&Endpoint>, buffer: *const c_void, count: usize, datatype: ucp_datatype_t,
        callback: ucp_send_callback_t, _flags: c_uint,
    ) -> ucs_status_ptr_t {
        ucp_stream_send_nbx(ep, buffer, count, Call::new().datatype(datatype).on_send(callback).param())
    }

    fn ucp_stream_recv_nb(
        ep: Option<&Endpoint>, buffer: *mut c_void, count: usize, datatype: ucp_datatype_t,
        callback: ucp_stream_recv_callback_t, length: Option<NonNull<usize>>, flags: c_uint,
    ) -> ucs_status_ptr_t {
        let mut call = Call::new();
        call.datatype(datatype).flags(flags).on_stream(callback);
        ucp_stream_recv_nbx(ep, buffer, count, length, call.param())
    }

    fn ucp_am_send_nb(
        ep: Option<&Endpoint>, id: u16, buffer: *const c_void, count: usize, datatype: ucp_datatype_t,
        callback: ucp_send_callback_t, flags: c_uint,
    ) -> ucs_status_ptr_t {
        let mut call = Call::new();
        call.datatype(datatype).flags(flags & UCP_AM_SEND_REPLY | UCP_AM_SEND_FLAG_EAGER).on_send(callback);
        ucp_am_send_nbx(ep, id.into(), ptr::null(), 0, buffer, count, call.param())
    }

    fn ucp_request_is_completed(request: *mut c_void) -> c_int {
        (ucp_request_check_status(request) != UCS_INPROGRESS).into()
    }

    fn ucp_request_test(request: *mut c_void, info: Option<Out<ucp_tag_recv_info_t>>) -> ucs_status_t {
        ucp_tag_recv_request_test(request, info)
    }
}
