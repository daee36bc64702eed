//! One-sided transfers: regions, their keys, put, get, atomics and ordering.

use super::*;

types! {
    /// How memory is about to be used.
    ucp_mem_advice_t = c_uint;
    /// What an atomic does to the remote word.
    ucp_atomic_op_t = c_uint;
}

structures! {
    /// What to map or allocate.
    struct ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut c_void => UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
        length: usize => UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
        flags: c_uint => UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
        prot: c_uint => UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
        memory_type: ucs_memory_type_t => UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
        exported_memh_buffer: *const c_void => UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5,
    }

    /// Facts about a region.
    struct ucp_mem_attr_t {
        field_mask: u64,
        address: *mut c_void => UCP_MEM_ATTR_FIELD_ADDRESS = 1 << 0,
        length: usize => UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
        mem_type: ucs_memory_type_t => UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2,
    }

    /// Advice on a part of a region. Every field is required.
    struct ucp_mem_advise_params_t {
        field_mask: u64,
        address: *mut c_void => UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1 << 0,
        length: usize => UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1 << 1,
        advice: ucp_mem_advice_t => UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 1 << 2,
    }

    /// How to pack a region.
    struct ucp_memh_pack_params_t {
        field_mask: u64,
        flags: u64 => UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1 << 0,
    }

    /// No options so far: the mask is 0.
    struct ucp_memh_buffer_release_params_t {
        field_mask: u64,
    }

    /// No options so far: the mask is 0.
    struct ucp_rkey_compare_params_t {
        field_mask: u64,
    }
}

constants! {
    // For a region's `flags`. ALLOCATE makes new memory, at exactly `address` if FIXED.
    u32 {
        UCP_MEM_MAP_NONBLOCK = 1 << 0,
        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        UCP_MEM_MAP_FIXED = 1 << 2,
        UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
        UCP_MEM_MAP_LOCK = 1 << 4,
    }

    // For a region's `prot`. The default is all four.
    u32 {
        UCP_MEM_MAP_PROT_LOCAL_READ = 1 << 0,
        UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
        UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
    }

    ucp_mem_advice_t {
        UCP_MADV_NORMAL = 0,
        UCP_MADV_WILLNEED = 1,
    }

    // Pack a handle that another process can map, instead of a remote key.
    u64 {
        UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0,
    }

    ucp_atomic_op_t {
        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
        UCP_ATOMIC_OP_LAST = 6,
    }

    // Stands for the address when a `ucp_dt_remote_sgl_t` supplies it.
    u64 {
        UCP_REMOTE_ADDR_INVALID = u64::MAX,
    }
}
