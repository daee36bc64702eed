//! Datatypes: buffers that are not plain bytes.

use super::*;

structures! {
    /// One piece of a scattered buffer. An operation's `count` is then the number of pieces.
    struct ucp_dt_iov_t {
        buffer: *mut c_void,
        length: usize,
    }

    /// The local pieces of a scattered put or get, as parallel arrays.
    struct ucp_dt_local_sgl_t {
        field_mask: u64,
        buffers: *const *mut c_void => UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
        lengths: *const usize => UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
        memhs: *const ucp_mem_h => UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
        counts: *const usize => UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
        strides: *const usize => UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4,
    }

    /// Their remote counterparts.
    struct ucp_dt_remote_sgl_t {
        field_mask: u64,
        remote_addrs: *const u64 => UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
        lengths: *const usize => UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
        rkeys: *const ucp_rkey_h => UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2,
    }

    /// The caller's own packing. A `start_*` returns the state that the others take; offsets count packed
    /// bytes.
    struct ucp_generic_dt_ops_t {
        start_pack: Option<unsafe extern "C" fn(
            context: *mut c_void, buffer: *const c_void, count: usize,
        ) -> *mut c_void>,
        start_unpack: Option<unsafe extern "C" fn(
            context: *mut c_void, buffer: *mut c_void, count: usize,
        ) -> *mut c_void>,
        packed_size: Option<unsafe extern "C" fn(state: *mut c_void) -> usize>,
        pack: Option<unsafe extern "C" fn(
            state: *mut c_void, offset: usize, dest: *mut c_void, max_length: usize,
        ) -> usize>,
        unpack: Option<unsafe extern "C" fn(
            state: *mut c_void, offset: usize, src: *const c_void, length: usize,
        ) -> ucs_status_t>,
        finish: Option<unsafe extern "C" fn(state: *mut c_void)>,
    }

    /// Asks for the `packed_size` of `count` items at `buffer`.
    struct ucp_datatype_attr_t {
        field_mask: u64,
        packed_size: usize => UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
        buffer: *const c_void => UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
        count: usize => UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2,
    }
}

constants! {
    // The classes of datatype, and where the class lies in a `ucp_datatype_t`.
    u64 {
        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_STRIDED = 1,
        UCP_DATATYPE_IOV = 2,
        UCP_DATATYPE_SGL = 4,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
    }
}
