//! Requests: the options of every `*_nbx` call, and how an operation ends.

use super::*;

types! {
    /// Ends a send, a remote access, a flush or a close.
    ucp_send_nbx_callback_t = Option<unsafe extern "C" fn(
        request: *mut c_void, status: ucs_status_t, user_data: *mut c_void,
    )>;
    /// Ends a tagged receive.
    ucp_tag_recv_nbx_callback_t = Option<unsafe extern "C" fn(
        request: *mut c_void, status: ucs_status_t, tag_info: *const ucp_tag_recv_info_t,
        user_data: *mut c_void,
    )>;
    /// Ends a stream receive, with the number of bytes that came.
    ucp_stream_recv_nbx_callback_t = Option<unsafe extern "C" fn(
        request: *mut c_void, status: ucs_status_t, length: usize, user_data: *mut c_void,
    )>;
    /// Ends the receive of an active message's data.
    ucp_am_recv_data_nbx_callback_t = Option<unsafe extern "C" fn(
        request: *mut c_void, status: ucs_status_t, length: usize, user_data: *mut c_void,
    )>;
}

structures! {
    /// The tag and the length in bytes of a matched message.
    struct ucp_tag_recv_info_t {
        sender_tag: ucp_tag_t,
        length: usize,
    }

    /// Options of one operation. With an empty mask, the buffer is plain bytes and nothing is called back.
    struct ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        cb: ucp_request_cb_t,
        datatype: ucp_datatype_t,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: ucs_memory_type_t,
        recv_info: ucp_request_recv_info_t,
        memh: ucp_mem_h,
        remote_datatype: ucp_datatype_t,
        remote: *const c_void,
        remote_count: usize,
    }

    /// The callback, of the kind that suits the operation.
    union ucp_request_cb_t as "__typeof__(((ucp_request_param_t *)0)->cb)" {
        send: ucp_send_nbx_callback_t,
        recv: ucp_tag_recv_nbx_callback_t,
        recv_stream: ucp_stream_recv_nbx_callback_t,
        recv_am: ucp_am_recv_data_nbx_callback_t,
    }

    /// Where a receive that completes in place reports what it got.
    union ucp_request_recv_info_t as "__typeof__(((ucp_request_param_t *)0)->recv_info)" {
        length: *mut usize,
        tag_info: *mut ucp_tag_recv_info_t,
    }

    /// Facts about a request. The caller provides `debug_string` and its size.
    struct ucp_request_attr_t {
        field_mask: u64,
        debug_string: *mut c_char => UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
        debug_string_size: usize => UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
        status: ucs_status_t => UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
        mem_type: ucs_memory_type_t => UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3,
    }
}

constants! {
    // Bits of `op_attr_mask`. NO_IMM_CMPL always calls back; FORCE_IMM_CMPL fails rather than return a
    // request.
    u32 {
        UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
        UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
        UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
        UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
        UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
        UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
        UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
        UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19,
    }
}
