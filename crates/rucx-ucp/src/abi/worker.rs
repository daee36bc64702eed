//! Workers: progress, addresses and sleeping.

use super::*;

structures! {
    /// How to make a worker. `event_fd` is an epoll descriptor of the caller's, for the worker to join.
    struct ucp_worker_params_t {
        field_mask: u64,
        thread_mode: ucs_thread_mode_t,
        cpu_mask: ucs_cpu_set_t,
        events: c_uint,
        user_data: *mut c_void,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
        am_alignment: usize,
        client_id: u64,
    }

    /// Facts about a worker. The caller releases `address`.
    struct ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: ucs_thread_mode_t,
        address_flags: u32,
        address: *mut ucp_address_t,
        address_length: usize,
        max_am_header: usize,
        name: [c_char; UCP_ENTITY_NAME_MAX],
        max_debug_string: usize,
    }

    /// Facts about an address.
    struct ucp_worker_address_attr_t {
        field_mask: u64,
        worker_uid: u64,
    }
}

constants! {
    // What wakes a sleeping worker.
    u32 {
        UCP_WAKEUP_RMA = 1 << 0,
        UCP_WAKEUP_AMO = 1 << 1,
        UCP_WAKEUP_TAG_SEND = 1 << 2,
        UCP_WAKEUP_TAG_RECV = 1 << 3,
        UCP_WAKEUP_TX = 1 << 10,
        UCP_WAKEUP_RX = 1 << 11,
        UCP_WAKEUP_EDGE = 1 << 16,
    }

    // For a worker's `flags`.
    u64 {
        UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0,
    }

    // Bits of `field_mask` in `ucp_worker_params_t`.
    u64 {
        UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
        UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
        UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
        UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
        UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
        UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
        UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
        UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8,
    }

    // For `address_flags`: leave out the paths that work only within this machine.
    u32 {
        UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0,
    }

    // Bits of `field_mask` in `ucp_worker_attr_t`.
    u64 {
        UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
        UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
        UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
        UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
        UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
        UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5,
    }

    // Bits of `field_mask` in `ucp_worker_address_attr_t`.
    u64 {
        UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0,
    }
}
