//! The host's side of transfers that GPU code starts.

use super::*;

structures! {
    /// One local or remote buffer.
    struct ucp_device_mem_list_elem_t {
        field_mask: u64,
        memh: ucp_mem_h,
        local_addr: *mut c_void,
        length: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        ep: ucp_ep_h,
    }

    /// An array of buffers, `element_size` bytes apart.
    struct ucp_device_mem_list_params_t {
        field_mask: u64,
        element_size: usize,
        num_elements: usize,
        worker: ucp_worker_h,
        elements: *const ucp_device_mem_list_elem_t,
    }

    /// Where a counter lies.
    struct ucp_device_counter_params_t {
        field_mask: u64,
        mem_type: ucs_memory_type_t,
        memh: ucp_mem_h,
    }
}

constants! {
    // Bits of `field_mask` in `ucp_device_mem_list_elem_t`.
    u64 {
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_MEMH = 1 << 0,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_RKEY = 1 << 1,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_LOCAL_ADDR = 1 << 2,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_REMOTE_ADDR = 1 << 3,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_LENGTH = 1 << 4,
        UCP_DEVICE_MEM_LIST_ELEM_FIELD_EP = 1 << 5,
    }

    // Bits of `field_mask` in `ucp_device_mem_list_params_t`.
    u64 {
        UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENTS = 1 << 0,
        UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENT_SIZE = 1 << 1,
        UCP_DEVICE_MEM_LIST_PARAMS_FIELD_NUM_ELEMENTS = 1 << 2,
        UCP_DEVICE_MEM_LIST_PARAMS_FIELD_WORKER = 1 << 3,
    }

    // Bits of `field_mask` in `ucp_device_counter_params_t`.
    u64 {
        UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE = 1 << 0,
        UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH = 1 << 1,
    }
}
