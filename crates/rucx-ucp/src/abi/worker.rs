//! Workers: progress, addresses and sleeping.

use super::*;

structures! {
    /// How to make a worker. `event_fd` is an epoll descriptor of the caller's, for the worker to join.
    struct ucp_worker_params_t {
        field_mask: u64,
        thread_mode: ucs_thread_mode_t => UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
        cpu_mask: ucs_cpu_set_t => UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
        events: c_uint => UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
        user_data: *mut c_void => UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
        event_fd: c_int => UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
        flags: u64 => UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
        name: *const c_char => UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
        am_alignment: usize => UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
        client_id: u64 => UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8,
    }

    /// Facts about a worker. The caller releases `address`.
    struct ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: ucs_thread_mode_t => UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
        address_flags: u32 => UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
        address: *mut ucp_address_t => UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
        address_length: usize => UCP_WORKER_ATTR_FIELD_ADDRESS,
        max_am_header: usize => UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
        name: [c_char; UCP_ENTITY_NAME_MAX] => UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
        max_debug_string: usize => UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5,
    }

    /// Facts about an address.
    struct ucp_worker_address_attr_t {
        field_mask: u64,
        worker_uid: u64 => UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0,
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

    // For `address_flags`: leave out the paths that work only within this machine.
    u32 {
        UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0,
    }
}
