//! Handles, versions and the other small types that every topic uses.

use super::*;

opaque! {
    ucp_context, ucp_config, ucp_worker, ucp_address, ucp_ep, ucp_listener, ucp_conn_request, ucp_mem,
    ucp_rkey, ucp_recv_desc, ucp_device_local_mem_list, ucp_device_remote_mem_list,
}

types! {
    /// One instance of the library: settings, devices and mapped memory.
    ucp_context_h = *mut ucp_context;
    /// Settings for a context.
    ucp_config_t = ucp_config;
    /// Owns endpoints and posted receives, and makes progress on them.
    ucp_worker_h = *mut ucp_worker;
    /// A worker's address: bytes that may be copied anywhere, and that carry their own length.
    ucp_address_t = ucp_address;
    /// An endpoint: the connection from one worker to another.
    ucp_ep_h = *mut ucp_ep;
    /// Takes connections at a socket address.
    ucp_listener_h = *mut ucp_listener;
    /// A connection that waits to be accepted or rejected.
    ucp_conn_request_h = *mut ucp_conn_request;
    /// A mapped region of this process's memory.
    ucp_mem_h = *mut ucp_mem;
    /// An unpacked key to a peer's region.
    ucp_rkey_h = *mut ucp_rkey;
    /// A message that a probe took out of matching.
    ucp_tag_message_h = *mut ucp_recv_desc;
    /// Local regions, in a form that GPU code reads.
    ucp_device_local_mem_list_h = *mut ucp_device_local_mem_list;
    /// Remote regions, likewise.
    ucp_device_remote_mem_list_h = *mut ucp_device_remote_mem_list;
    /// What a receive picks its message by.
    ucp_tag_t = u64;
    /// How a buffer is laid out: a class in the low bits, and its detail above them.
    ucp_datatype_t = u64;
    /// One thread only, any thread but one at a time, or any threads at once.
    ucs_thread_mode_t = c_uint;
    /// Where a buffer lies. With UNKNOWN, the library finds out.
    ucs_memory_type_t = c_uint;
    /// How much a log line matters, the gravest first.
    ucs_log_level_t = c_uint;
    /// What `ucp_config_print` writes.
    ucs_config_print_flags_t = c_uint;
}

structures! {
    /// A socket address and its length.
    struct ucs_sock_addr_t {
        addr: *const sockaddr,
        addrlen: socklen_t,
    }

    /// A set of processors, a bit each.
    struct ucs_cpu_set_t {
        ucs_bits: [c_ulong; UCS_CPU_SETSIZE / c_ulong::BITS as usize],
    }
}

constants! {
    ucs_thread_mode_t {
        UCS_THREAD_MODE_SINGLE = 0,
        UCS_THREAD_MODE_SERIALIZED = 1,
        UCS_THREAD_MODE_MULTI = 2,
        UCS_THREAD_MODE_LAST = 3,
    }

    ucs_memory_type_t {
        UCS_MEMORY_TYPE_HOST = 0,
        UCS_MEMORY_TYPE_CUDA = 1,
        UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
        UCS_MEMORY_TYPE_ROCM = 3,
        UCS_MEMORY_TYPE_ROCM_MANAGED = 4,
        UCS_MEMORY_TYPE_RDMA = 5,
        UCS_MEMORY_TYPE_ZE_HOST = 6,
        UCS_MEMORY_TYPE_ZE_DEVICE = 7,
        UCS_MEMORY_TYPE_ZE_MANAGED = 8,
        UCS_MEMORY_TYPE_GAUDI = 9,
        UCS_MEMORY_TYPE_LAST = 10,
        UCS_MEMORY_TYPE_UNKNOWN = 10,
    }

    ucs_log_level_t {
        UCS_LOG_LEVEL_FATAL = 0,
        UCS_LOG_LEVEL_ERROR = 1,
        UCS_LOG_LEVEL_WARN = 2,
        UCS_LOG_LEVEL_DIAG = 3,
        UCS_LOG_LEVEL_INFO = 4,
        UCS_LOG_LEVEL_DEBUG = 5,
        UCS_LOG_LEVEL_TRACE = 6,
        UCS_LOG_LEVEL_TRACE_REQ = 7,
        UCS_LOG_LEVEL_TRACE_DATA = 8,
        UCS_LOG_LEVEL_TRACE_ASYNC = 9,
        UCS_LOG_LEVEL_TRACE_FUNC = 10,
        UCS_LOG_LEVEL_TRACE_POLL = 11,
        UCS_LOG_LEVEL_LAST = 12,
        UCS_LOG_LEVEL_PRINT = 13,
    }

    ucs_config_print_flags_t {
        UCS_CONFIG_PRINT_CONFIG = 1 << 0,
        UCS_CONFIG_PRINT_HEADER = 1 << 1,
        UCS_CONFIG_PRINT_DOC = 1 << 2,
        UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
        UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4,
    }

    // The version of UCP that this library implements.
    c_uint {
        UCP_API_MAJOR = 1,
        UCP_API_MINOR = 23,
    }

    // The room for a name, with its terminator, and the number of processors in a set.
    usize {
        UCP_ENTITY_NAME_MAX = 32,
        UCS_CPU_SETSIZE = 1024,
    }
}
