//! Making a queue pair, and moving it through its states.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::{CompletionQueue, SharedReceiveQueue};
use crate::device::{Owned, create};
use crate::ffi::*;
use crate::memory::pinning;
use crate::{Atomics, Error, Port, PortAddress, Result};

/// The Q_Key of all our UD queue pairs: "rucx". Its top bit is clear, as that needs privilege.
pub(super) const QKEY: u32 = 0x7275_6378;
/// Retransmissions before a connection fails. Soft-RoCE takes 7, the most there can be, as "for ever".
const RETRIES: u8 = 6;
/// A link that has no time-out gets as many as there can be, and this long for each, as on UCX.
const MOST_RETRIES: u8 = 7;
const RETRY_TIMEOUT: Duration = Duration::from_millis(1100);
/// A receiver with no buffer is alive: retry every 0.64 ms (code 12), for ever (code 7).
const MIN_RNR_TIMER: u8 = 12;
const RNR_RETRIES: u8 = 7;
/// Sizes of inline data to ask for in turn: a device reveals its limit only by refusing.
const INLINE_SIZES: [u32; 4] = [220, 92, 32, 0];

/// What all the queue pairs of one link know of its other end.
#[derive(Clone, Copy)]
pub(crate) struct RemoteParams {
    pub port: PortAddress,
    /// Random, and the same at both ends. It picks the first packets' numbers, so that a stray packet
    /// of an earlier connection is not taken for ours.
    pub seed: u64,
    /// The silence after which it counts as dead, if any does.
    pub timeout: Option<Duration>,
}

/// Makes the queue pairs of connections that share their receives. It takes no lock of ours.
#[derive(Clone)]
pub(crate) struct Connections {
    pub port: Arc<Port>,
    pub completions: Arc<CompletionQueue>,
    pub receives: Arc<SharedReceiveQueue>,
}

impl Connections {
    pub fn make(&self, sends: usize) -> Result<QueuePair> {
        QueuePair::connection(&self.port, &self.completions, &self.receives, sends)
    }
}

pub(crate) struct QueuePair {
    pub(super) queue: Owned<ibv_qp>,
    pub(super) depth: usize,
    /// As much as the device has granted.
    pub(super) inline_size: usize,
    /// It is an `ibv_qp_ex`, which takes the `ibv_wr_*` calls.
    pub(super) is_extended: bool,
    /// Every send must be signalled, and may complete out of order.
    pub(super) is_unordered: bool,
    /// Its `qp_context` points here.
    has_reached_last_wqe: Arc<AtomicBool>,
    pub completions: Arc<CompletionQueue>,
    _receives: Option<Arc<SharedReceiveQueue>>,
}

impl QueuePair {
    /// Makes a datagram queue pair that is ready for use.
    pub fn datagram(
        port: &Port,
        completions: &Arc<CompletionQueue>,
        sends: usize,
        receives: usize,
    ) -> Result<Self> {
        let pair = Self::new(port, completions, None, sends, receives)?;
        pair.start_datagrams(port).map(|()| pair)
    }

    /// Makes one end of a reliable connection, which still has to [`connect`](Self::connect).
    pub fn connection(
        port: &Port,
        completions: &Arc<CompletionQueue>,
        receives: &Arc<SharedReceiveQueue>,
        sends: usize,
    ) -> Result<Self> {
        let pair = Self::new(port, completions, Some(receives), sends, 0)?;
        let atomics = if port.device.atomics() == Atomics::None { 0 } else { IBV_ACCESS_REMOTE_ATOMIC };
        let qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics;
        let mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        pair.enter(IBV_QPS_INIT, ibv_qp_attr { qp_access_flags, ..placed_on(port) }, mask).map(|()| pair)
    }

    fn new(
        port: &Port,
        completions: &Arc<CompletionQueue>,
        shared: Option<&Arc<SharedReceiveQueue>>,
        sends: usize,
        receives: usize,
    ) -> Result<Self> {
        let depth = sends.min(port.device.attributes.max_qp_wr.max(1) as usize);
        let (is_unordered, flag) =
            (shared.is_none() && port.is_unordered(), Arc::new(AtomicBool::new(false)));
        let create = |max_inline_data, is_extended| {
            let mut attributes = ibv_qp_init_attr {
                qp_context: Arc::as_ptr(&flag).cast_mut().cast(),
                send_cq: completions.queue.get(),
                recv_cq: completions.queue.get(),
                srq: shared.map_or(null_mut(), |shared| shared.queue.get()),
                cap: ibv_qp_cap {
                    max_send_wr: depth as u32,
                    max_recv_wr: receives as u32,
                    max_send_sge: 1,
                    max_recv_sge: (receives > 0).into(),
                    max_inline_data,
                },
                qp_type: if shared.is_some() { IBV_QPT_RC } else { IBV_QPT_UD },
                sq_sig_all: 0,
            };
            // SAFETY: the result keeps the domain, both queues and the flag alive.
            let queue = pinning(|| unsafe { create_qp(port, &mut attributes, is_extended) })?;
            Ok(Self {
                queue,
                depth,
                inline_size: attributes.cap.max_inline_data as usize,
                is_extended,
                is_unordered,
                has_reached_last_wqe: flag.clone(),
                completions: completions.clone(),
                _receives: shared.cloned(),
            })
        };
        // A device that signals every send has little to gain from the calls that build them in place.
        let create = |size| {
            if is_unordered {
                create(size, false)
            } else {
                create(size, true).or_else(|_| create(size, false))
            }
        };
        INLINE_SIZES[1..]
            .iter()
            .fold(create(INLINE_SIZES[0]), |made, &smaller| made.or_else(|_| create(smaller)))
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number does not change.
        unsafe { (*self.queue.get()).qp_num }
    }

    /// Takes a new or [reset](Self::reset) datagram queue pair into service.
    pub fn start_datagrams(&self, port: &Port) -> Result<()> {
        let attributes = ibv_qp_attr { qkey: QKEY, ..placed_on(port) };
        self.enter(IBV_QPS_INIT, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)?;
        self.enter(IBV_QPS_RTR, attributes, 0)?;
        self.enter(IBV_QPS_RTS, attributes, IBV_QP_SQ_PSN)
    }

    /// Joins this queue pair to number `queue` at the peer.
    pub fn connect(&self, port: &Port, remote: &RemoteParams, queue: u32) -> Result<()> {
        let RemoteParams { port: ref peer, seed, timeout } = *remote;
        let (share, retries) = match timeout {
            Some(timeout) => (timeout / 2 / u32::from(RETRIES + 1), RETRIES),
            None => (RETRY_TIMEOUT, MOST_RETRIES),
        };
        let attributes = ibv_qp_attr {
            ah_attr: port.route_to(peer),
            path_mtu: port.address.path_mtu(peer),
            dest_qp_num: queue,
            sq_psn: (seed as u32 ^ queue.reverse_bits() >> 8) & 0xff_ffff,
            rq_psn: (seed as u32 ^ self.number().reverse_bits() >> 8) & 0xff_ffff,
            max_dest_rd_atomic: port.address.read_depth,
            max_rd_atomic: port.device.attributes.max_qp_init_rd_atom.clamp(0, peer.read_depth.into()) as u8,
            timeout: timeout_code(port.options.retry_timeout.unwrap_or(share)),
            retry_cnt: retries,
            min_rnr_timer: MIN_RNR_TIMER,
            rnr_retry: RNR_RETRIES,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        self.enter(
            IBV_QPS_RTR,
            attributes,
            path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        )?;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.enter(IBV_QPS_RTS, attributes, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Enters the error state, which stops all traffic. What is still posted completes with a flush error.
    pub fn set_error_state(&self) {
        // This fails only on a device that has stopped anyway.
        _ = self.enter(IBV_QPS_ERR, ibv_qp_attr::default(), 0);
    }

    /// # Safety
    /// `pair` is one of ours, and its event has not been acknowledged.
    pub unsafe fn handle_last_wqe(pair: *mut ibv_qp) {
        // SAFETY: the flag outlives the queue pair, whose destruction waits for that acknowledgement.
        unsafe { (*(*pair).qp_context.cast::<AtomicBool>()).store(true, Relaxed) }
    }

    /// Whether it is in the error state, and has completed the last receive that it took from its shared queue.
    pub(super) fn has_reached_last_wqe(&self) -> bool {
        self.has_reached_last_wqe.load(Relaxed)
    }

    /// Drops everything that is posted, with no completions.
    pub fn reset(&self) -> Result<()> {
        self.enter(IBV_QPS_RESET, ibv_qp_attr::default(), 0)
    }

    fn enter(&self, state: u32, attributes: ibv_qp_attr, mask: u32) -> Result<()> {
        let mut attributes = ibv_qp_attr { qp_state: state, ..attributes };
        let modify = self.completions.device.functions.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        Error::check("ibv_modify_qp", unsafe {
            modify(self.queue.get(), &mut attributes, mask | IBV_QP_STATE)
        })
    }
}

/// Makes a queue pair, and leaves what the device has granted in `attributes`.
///
/// # Safety
/// What the attributes point to outlives the result, as does the port's device.
unsafe fn create_qp(
    port: &Port,
    attributes: &mut ibv_qp_init_attr,
    is_extended: bool,
) -> Result<Owned<ibv_qp>> {
    let (device, functions) = (&port.device, port.device.functions);
    if !is_extended {
        // SAFETY: by the caller's promise.
        return unsafe { create!(functions, ibv_create_qp(device.domain.get(), attributes), ibv_destroy_qp) };
    }
    let unsupported = || Error::os("ibv_create_qp_ex", Some(libc::EOPNOTSUPP));
    let create = device.extended().and_then(|extended| extended.create_qp_ex).ok_or_else(unsupported)?;
    let extend = functions.ibv_qp_to_qp_ex.ok_or_else(unsupported)?;
    let connected = IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ;
    let send_ops_flags = match (attributes.qp_type, device.atomics()) {
        (IBV_QPT_UD, _) => IBV_QP_EX_WITH_SEND,
        (_, Atomics::None) => connected,
        _ => connected | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
    };
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, .. } = *attributes;
    let mut extended = ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: device.domain.get(),
        send_ops_flags,
        ..Default::default()
    };
    // SAFETY: by the caller's promise.
    unsafe {
        let queue = Owned::new(
            "ibv_create_qp_ex",
            create(device.context.get(), &mut extended),
            functions.ibv_destroy_qp,
        )?;
        attributes.cap = extended.cap;
        if extend(queue.get()) == queue.get().cast() { Ok(queue) } else { Err(unsupported()) }
    }
}

fn placed_on(port: &Port) -> ibv_qp_attr {
    ibv_qp_attr { port_num: port.number, pkey_index: port.partition_index, ..Default::default() }
}

/// The longest wait within `timeout`: a code stands for 4.096 µs × 2^code, and 0 for "for ever".
fn timeout_code(timeout: Duration) -> u8 {
    (timeout.as_nanos() / 4096).max(2).ilog2().min(31) as u8
}
