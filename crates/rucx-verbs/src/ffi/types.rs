//! Structures and constants. A field whose name starts with `_` stands for members that we do not
//! use; an object that the library allocates lists only its first members.

use std::ffi::{c_char, c_int, c_uint, c_void};

macro_rules! structures {
    ($($extent:ident $name:ident { $($field:ident: $type:ty),* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every field is made of integers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(super) const STRUCTURES: &[super::tests::Structure] = &[$(super::tests::Structure {
            name: stringify!($name),
            extent: stringify!($extent),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct ibv_gid(pub [u8; 16]);

#[repr(C)]
#[derive(Clone, Copy)]
pub union ibv_send_target {
    pub rdma: rdma,
    pub atomic: atomic,
    pub ud: ud,
}

pub type PostReceive<Queue> =
    unsafe extern "C" fn(*mut Queue, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;

structures! {
    prefix ibv_device { _ops: [usize; 2], node_type: c_int, transport_type: c_int, name: [c_char; 64] }
    whole ibv_context_ops {
        _before_poll: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_shared: [usize; 7],
        post_srq_recv: Option<PostReceive<ibv_srq>>,
        _before_send: [usize; 4],
        post_send: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int>,
        post_recv: Option<PostReceive<ibv_qp>>,
        _rest: [usize; 5]
    }
    whole ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t, abi_compat: usize
    }
    suffix verbs_context {
        query_port: Option<super::QueryPort>, _operations: [usize; 32], create_qp_ex: Option<super::CreateQp>,
        _shared_queues: [usize; 4], _placeholder: u64, sz: usize, context: ibv_context
    }
    whole ibv_device_attr {
        _identity: [u64; 12], _vendor: [u32; 4], max_qp_wr: c_int, _flags_to_max_cq: [c_int; 4], max_cqe: c_int,
        _max_mr_and_pd: [c_int; 2], max_qp_rd_atom: c_int, _other_read_limits: [c_int; 2],
        max_qp_init_rd_atom: c_int, _max_ee_init: c_int, atomic_cap: c_uint, _max_ee_to_srq: [c_int; 12],
        max_srq_wr: c_int, _max_srq_sge: c_int, _max_pkeys: u16, _ack_delay: u8, phys_port_cnt: u8
    }
    whole ibv_port_attr {
        state: c_uint, max_mtu: c_uint, active_mtu: c_uint, gid_tbl_len: c_int, port_cap_flags: u32,
        max_msg_sz: u32, _violations: [u32; 2], pkey_tbl_len: u16, lid: u16, _subnet_manager: [u8; 7],
        active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, flags: u8, port_cap_flags2: u16,
        active_speed_ex: u32
    }
    whole ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    whole ibv_async_event { element: usize, event_type: c_uint }
    prefix ibv_pd { context: *mut ibv_context }
    whole ibv_mr {
        context: *mut ibv_context, pd: *mut ibv_pd, addr: *mut c_void, length: usize, handle: u32, lkey: u32, rkey: u32
    }
    prefix ibv_comp_channel { context: *mut ibv_context, fd: c_int }
    prefix ibv_cq { context: *mut ibv_context }
    prefix ibv_srq { context: *mut ibv_context }
    prefix ibv_ah { context: *mut ibv_context }
    whole ibv_qp {
        context: *mut ibv_context, qp_context: *mut c_void, _owners: [usize; 4], handle: u32, qp_num: u32,
        _state_and_type: [c_uint; 2], mutex: libc::pthread_mutex_t, cond: libc::pthread_cond_t, events_completed: u32
    }
    prefix ibv_qp_ex {
        qp_base: ibv_qp, comp_mask: u64, wr_id: u64, wr_flags: c_uint,
        wr_atomic_cmp_swp: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64, u64)>,
        wr_atomic_fetch_add: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u64)>,
        _windows: [usize; 2],
        wr_rdma_read: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
        wr_rdma_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
        _write_with_immediate: usize,
        wr_send: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_send_imm: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
        _other_sends: [usize; 2],
        wr_set_ud_addr: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_ah, u32, u32)>,
        _xrc: usize,
        wr_set_inline_data: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut c_void, usize)>,
        _inline_list: usize,
        wr_set_sge: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
        wr_set_sge_list: Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_sge)>,
        wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
        wr_abort: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>
    }
    whole ibv_wc {
        wr_id: u64, status: c_uint, opcode: c_uint, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32,
        src_qp: u32, wc_flags: c_uint, _source: [u8; 6]
    }
    whole ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    whole ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8
    }
    whole ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    whole ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }
    whole ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    whole ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: c_uint, sq_sig_all: c_int
    }
    whole ibv_qp_init_attr_ex {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: c_uint, sq_sig_all: c_int, comp_mask: u32, pd: *mut ibv_pd, _other_services: [usize; 7],
        send_ops_flags: u64
    }
    whole ibv_qp_attr {
        qp_state: c_uint, cur_qp_state: c_uint, path_mtu: c_uint, path_mig_state: c_uint, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: c_uint, cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr, pkey_index: u16, _alternate_and_drain: [u8; 4], max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        _alternate: [u8; 2], rate_limit: u32
    }
    whole ibv_sge { addr: u64, length: u32, lkey: u32 }
    target rdma { remote_addr: u64, rkey: u32 }
    target atomic { remote_addr: u64, compare_add: u64, swap: u64, rkey: u32 }
    target ud { ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32 }
    whole ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: c_uint,
        send_flags: c_uint, imm_data: u32, wr: ibv_send_target, _other_services: [u64; 7]
    }
    whole ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
}

constants! {
    c_int { IBV_TRANSPORT_IWARP = 1 }
    u8 { IBV_LINK_LAYER_INFINIBAND = 1, IBV_LINK_LAYER_ETHERNET = 2, IBV_QPF_GRH_REQUIRED = 1 }
    u64 {
        IBV_QP_EX_WITH_RDMA_WRITE = 1, IBV_QP_EX_WITH_SEND = 1 << 2, IBV_QP_EX_WITH_SEND_WITH_IMM = 1 << 3,
        IBV_QP_EX_WITH_RDMA_READ = 1 << 4, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 1 << 5,
        IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 1 << 6
    }
    c_uint {
        IBV_FORK_UNNEEDED = 2, IBV_QP_INIT_ATTR_PD = 1, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
        IBV_ATOMIC_NONE = 0, IBV_ATOMIC_HCA = 1, IBV_ATOMIC_GLOB = 2,
        IBV_PORT_DOWN = 1, IBV_PORT_INIT = 2, IBV_PORT_ARMED = 3, IBV_PORT_ACTIVE = 4,
        IBV_MTU_256 = 1, IBV_MTU_4096 = 5,
        IBV_GID_TYPE_IB = 0, IBV_GID_TYPE_ROCE_V1 = 1, IBV_GID_TYPE_ROCE_V2 = 2,
        IBV_EVENT_CQ_ERR = 0, IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_PORT_ERR = 10, IBV_EVENT_SRQ_ERR = 14,
        IBV_EVENT_QP_LAST_WQE_REACHED = 16,
        IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4,
        IBV_ACCESS_REMOTE_ATOMIC = 8, IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
        IBV_QPT_RC = 2, IBV_QPT_UD = 4,
        IBV_QPS_RESET = 0, IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6,
        IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
        IBV_QP_QKEY = 1 << 6, IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10, IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17, IBV_QP_DEST_QPN = 1 << 20,
        IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND = 2, IBV_WR_SEND_WITH_IMM = 3, IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5, IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
        IBV_SEND_FENCE = 1, IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8,
        IBV_WC_SUCCESS = 0, IBV_WC_LOC_QP_OP_ERR = 2, IBV_WC_WR_FLUSH_ERR = 5, IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10, IBV_WC_RETRY_EXC_ERR = 12
    }
}
