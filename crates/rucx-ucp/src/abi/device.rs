//! The host's side of transfers that GPU code starts.

use super::*;

structures! {
    /// One local or remote buffer.
    struct ucp_device_mem_list_elem_t {
        field_mask: u64,
        memh: ucp_mem_h => UCP_DEVICE_MEM_LIST_ELEM_FIELD_MEMH = 1 << 0,
        local_addr: *mut c_void => UCP_DEVICE_MEM_LIST_ELEM_FIELD_LOCAL_ADDR = 1 << 2,
        length: usize => UCP_DEVICE_MEM_LIST_ELEM_FIELD_LENGTH = 1 << 4,
        remote_addr: u64 => UCP_DEVICE_MEM_LIST_ELEM_FIELD_REMOTE_ADDR = 1 << 3,
        rkey: ucp_rkey_h => UCP_DEVICE_MEM_LIST_ELEM_FIELD_RKEY = 1 << 1,
        ep: ucp_ep_h => UCP_DEVICE_MEM_LIST_ELEM_FIELD_EP = 1 << 5,
    }

    /// An array of buffers, `element_size` bytes apart.
    struct ucp_device_mem_list_params_t {
        field_mask: u64,
        element_size: usize => UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENT_SIZE = 1 << 1,
        num_elements: usize => UCP_DEVICE_MEM_LIST_PARAMS_FIELD_NUM_ELEMENTS = 1 << 2,
        worker: ucp_worker_h => UCP_DEVICE_MEM_LIST_PARAMS_FIELD_WORKER = 1 << 3,
        elements: *const ucp_device_mem_list_elem_t => UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENTS = 1 << 0,
    }

    /// Where a counter lies.
    struct ucp_device_counter_params_t {
        field_mask: u64,
        mem_type: ucs_memory_type_t => UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE = 1 << 0,
        memh: ucp_mem_h => UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH = 1 << 1,
    }
}
