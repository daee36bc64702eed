//! The library, its settings and contexts.

use super::*;

types! {
    /// Prepares the caller's bytes of a request: once when they are allocated, not at each reuse.
    ucp_request_init_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;
    /// Undoes that, before the bytes are freed.
    ucp_request_cleanup_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;
}

structures! {
    /// How to make a context. Only `features` is required.
    struct ucp_params_t {
        field_mask: u64,
        features: u64 => UCP_PARAM_FIELD_FEATURES = 1 << 0,
        request_size: usize => UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
        request_init: ucp_request_init_callback_t => UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
        request_cleanup: ucp_request_cleanup_callback_t => UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
        tag_sender_mask: u64 => UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4,
        mt_workers_shared: c_int => UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
        estimated_num_eps: usize => UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
        estimated_num_ppn: usize => UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 1 << 7,
        name: *const c_char => UCP_PARAM_FIELD_NAME = 1 << 8,
        node_local_id: usize => UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9,
    }

    /// Facts about a context. `request_size` is the room to leave below a request that the caller provides.
    struct ucp_context_attr_t {
        field_mask: u64,
        request_size: usize => UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
        thread_mode: ucs_thread_mode_t => UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
        memory_types: u64 => UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
        name: [c_char; UCP_ENTITY_NAME_MAX] => UCP_ATTR_FIELD_NAME = 1 << 3,
        device_counter_size: usize => UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4,
    }

    /// Facts about the library.
    struct ucp_lib_attr_t {
        field_mask: u64,
        max_thread_level: ucs_thread_mode_t => UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0,
    }
}

constants! {
    // What a context will be used for.
    u64 {
        UCP_FEATURE_TAG = 1 << 0,
        UCP_FEATURE_RMA = 1 << 1,
        UCP_FEATURE_AMO32 = 1 << 2,
        UCP_FEATURE_AMO64 = 1 << 3,
        UCP_FEATURE_WAKEUP = 1 << 4,
        UCP_FEATURE_STREAM = 1 << 5,
        UCP_FEATURE_AM = 1 << 6,
        UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
        UCP_FEATURE_DEVICE = 1 << 8,
    }
}
