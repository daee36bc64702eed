//! Two-sided transfers: tagged messages, streams and active messages.

use super::*;

types! {
    /// Handles an active message. `UCS_INPROGRESS` keeps the data; the header lasts only for the call.
    ucp_am_recv_callback_t = Option<unsafe extern "C" fn(
        arg: *mut c_void, header: *const c_void, header_length: usize, data: *mut c_void, length: usize,
        param: *const ucp_am_recv_param_t,
    ) -> ucs_status_t>;
}

structures! {
    /// An endpoint that has stream data to read.
    struct ucp_stream_poll_ep_t {
        ep: ucp_ep_h,
        user_data: *mut c_void,
        flags: c_uint,
        reserved: [u8; 16],
    }

    /// What comes with an active message.
    struct ucp_am_recv_param_t {
        recv_attr: u64,
        reply_ep: ucp_ep_h,
    }

    /// The handler for one id.
    struct ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint => UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
        flags: u32 => UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
        cb: ucp_am_recv_callback_t => UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
        arg: *mut c_void => UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3,
    }
}

constants! {
    // For the `flags` of a stream receive: fill the whole buffer.
    u32 {
        UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0,
    }

    // For the `flags` of an active message. Without COPY_HEADER, the header must live until completion.
    u32 {
        UCP_AM_SEND_FLAG_REPLY = 1 << 0,
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        UCP_AM_SEND_FLAG_RNDV = 1 << 2,
        UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
        UCP_AM_SEND_REPLY = 1 << 0,
    }

    // For a handler's `flags`. With PERSISTENT_DATA, the handler may always keep the data.
    u32 {
        UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
        UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
    }

    // Bits of `recv_attr`. DATA: the data may be kept. RNDV: it is only a descriptor for
    // `ucp_am_recv_data_nbx`.
    u64 {
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
    }
}
