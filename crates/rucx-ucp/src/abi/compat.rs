//! What only the deprecated calls use.

use super::*;

types! {
    /// Ends a send, a remote access or a flush.
    ucp_send_callback_t = Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t)>;
    /// Ends a tagged receive.
    ucp_tag_recv_callback_t = Option<unsafe extern "C" fn(
        request: *mut c_void, status: ucs_status_t, info: *mut ucp_tag_recv_info_t,
    )>;
    /// Ends a stream receive.
    ucp_stream_recv_callback_t = Option<unsafe extern "C" fn(
        request: *mut c_void, status: ucs_status_t, length: usize,
    )>;
    /// Handles an active message that has no header.
    ucp_am_callback_t = Option<unsafe extern "C" fn(
        arg: *mut c_void, data: *mut c_void, length: usize, reply_ep: ucp_ep_h, flags: c_uint,
    ) -> ucs_status_t>;
    /// Atomics that return nothing.
    ucp_atomic_post_op_t = c_uint;
    /// Atomics that return the old value.
    ucp_atomic_fetch_op_t = c_uint;
}

constants! {
    // For the `flags` that an old-style handler gets: it may keep the data.
    u32 {
        UCP_CB_PARAM_FLAG_DATA = 1 << 0,
    }

    // How `ucp_ep_close_nb` treats pending operations.
    u32 {
        UCP_EP_CLOSE_MODE_FORCE = 0,
        UCP_EP_CLOSE_MODE_FLUSH = 1,
    }

    ucp_atomic_post_op_t {
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
        UCP_ATOMIC_POST_OP_LAST = 4,
    }

    ucp_atomic_fetch_op_t {
        UCP_ATOMIC_FETCH_OP_FADD = 0,
        UCP_ATOMIC_FETCH_OP_SWAP = 1,
        UCP_ATOMIC_FETCH_OP_CSWAP = 2,
        UCP_ATOMIC_FETCH_OP_FAND = 3,
        UCP_ATOMIC_FETCH_OP_FOR = 4,
        UCP_ATOMIC_FETCH_OP_FXOR = 5,
        UCP_ATOMIC_FETCH_OP_LAST = 6,
    }
}
