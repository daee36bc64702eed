//! What the fake devices do with the work that is posted to them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::c_int;

use rucx_verbs::ffi::*;

use super::Card;

pub struct Region {
    pub object: usize,
    pub card: usize,
    pub start: u64,
    /// The address by which requests name the first byte.
    pub iova: u64,
    pub length: usize,
    pub access: u32,
}

#[derive(Default)]
pub struct Completions {
    pub entries: VecDeque<ibv_wc>,
    pub capacity: usize,
    pub channel: Option<c_int>,
    pub armed: bool,
}

#[derive(Default)]
pub struct Pair {
    pub object: usize,
    pub card: usize,
    pub completions: usize,
    pub receives: usize,
    pub limits: ibv_qp_cap,
    pub state: u32,
    /// Of a connection: the route and the peer's number.
    pub peer: (ibv_ah_attr, u32),
    pub pending: VecDeque<Request>,
    /// Finished requests that still fill the queue, as no completion has been raised since.
    pub unreported: usize,
}

pub struct Request {
    work: ibv_send_wr,
    piece: ibv_sge,
    inline: Option<Vec<u8>>,
    route: Option<ibv_ah_attr>,
}

#[derive(Default)]
pub struct Fabric {
    pub cards: Vec<Card>,
    /// Whether the cable between the cards is pulled.
    pub cut: bool,
    /// One datagram in this many is lost.
    pub lose_one_in: Option<u32>,
    /// Whether the next datagram's send fails, which stops its queue pair.
    pub fail_next_datagram: bool,
    /// Whether the cards take requests, and never complete them.
    pub hung: bool,
    /// Whether queue pairs that enter the error state keep their last-WQE events back; and those events, by card and object.
    pub withholds_last_wqe: bool,
    pub last_wqes: Vec<(usize, usize)>,
    /// How often a send has found its receiver without a buffer.
    pub not_ready: usize,
    /// Objects that were made and not destroyed.
    pub live: usize,
    /// Calls to post sends, the sends that were inline, and those that were signalled.
    pub posts: usize,
    pub built_in_place: usize,
    pub inlined: usize,
    pub signalled: usize,
    pub routes: Vec<ibv_ah_attr>,
    pub regions: HashMap<u32, Region>,
    pub freed_keys: Vec<u32>,
    pub completions: HashMap<usize, Completions>,
    pub receives: HashMap<usize, VecDeque<(u64, ibv_sge)>>,
    pub pairs: BTreeMap<u32, Pair>,
    counter: u32,
}

unsafe impl Send for Fabric {}

impl Fabric {
    pub fn new(cards: Vec<Card>) -> Self {
        Self { cards, ..Self::default() }
    }

    pub fn next_number(&mut self) -> u32 {
        self.counter += 1;
        self.counter
    }

    pub fn modify(&mut self, number: u32, attributes: &ibv_qp_attr, mask: u32) -> c_int {
        let pair = self.pairs.get_mut(&number).unwrap();
        if ![IBV_QPS_RESET, IBV_QPS_ERR, pair.state + 1].contains(&attributes.qp_state) {
            return libc::EINVAL;
        }
        pair.state = attributes.qp_state;
        if mask & IBV_QP_AV != 0 {
            pair.peer = (attributes.ah_attr, attributes.dest_qp_num);
            self.routes.push(attributes.ah_attr);
        } else if pair.state == IBV_QPS_RESET {
            (pair.pending, pair.unreported) = Default::default();
            self.receives.remove(&pair.object);
        } else if pair.state == IBV_QPS_ERR && !self.withholds_last_wqe {
            self.last_wqes.push((pair.card, pair.object));
        }
        self.run();
        0
    }

    pub unsafe fn post(&mut self, number: u32, work: &ibv_send_wr, route: Option<ibv_ah_attr>) {
        let pair = self.pairs.get_mut(&number).unwrap();
        let piece = if work.num_sge == 0 { ibv_sge::default() } else { *work.sg_list };
        let inline =
            (work.send_flags & IBV_SEND_INLINE != 0).then(|| bytes(piece.addr, piece.length).to_vec());
        assert!(pair.state >= IBV_QPS_RTS, "a send on a queue pair that is not ready");
        assert!(
            pair.pending.len() + pair.unreported < pair.limits.max_send_wr as usize,
            "a send queue overflowed"
        );
        assert!(inline.is_none() || piece.length <= pair.limits.max_inline_data, "too much inline data");
        assert!(
            work.send_flags & IBV_SEND_SIGNALED != 0 || !self.cards[pair.card].is_efa(),
            "an unsignalled send"
        );
        self.inlined += usize::from(inline.is_some());
        self.signalled += usize::from(work.send_flags & IBV_SEND_SIGNALED != 0);
        pair.pending.push_back(Request { work: *work, piece, inline, route });
    }

    /// Does all the work that can be done.
    pub fn run(&mut self) {
        let busy = self.pairs.iter().filter(|(_, pair)| !pair.pending.is_empty() && !self.hung);
        for number in busy.map(|(&number, _)| number).collect::<Vec<_>>() {
            while let Some(request) = self.take_request(number) {
                let outcome = unsafe { self.execute(number, &request) };
                let pair = self.pairs.get_mut(&number).unwrap();
                let Some(status) = outcome else {
                    pair.pending.push_front(request);
                    break;
                };
                pair.unreported += 1;
                if status != IBV_WC_SUCCESS {
                    pair.state = IBV_QPS_ERR;
                }
                if status != IBV_WC_SUCCESS || request.work.send_flags & IBV_SEND_SIGNALED != 0 {
                    pair.unreported = 0;
                    self.complete(number, ibv_wc { wr_id: request.work.wr_id, status, ..Default::default() });
                }
            }
        }
    }

    /// EFA does the newest of a batch first.
    fn take_request(&mut self, number: u32) -> Option<Request> {
        let pair = self.pairs.get_mut(&number).unwrap();
        if self.cards[pair.card].is_efa() { pair.pending.pop_back() } else { pair.pending.pop_front() }
    }

    fn complete(&mut self, qp_num: u32, entry: ibv_wc) {
        let queue = self.completions.get_mut(&self.pairs[&qp_num].completions).unwrap();
        assert!(queue.entries.len() < queue.capacity, "a completion queue overflowed");
        queue.entries.push_back(ibv_wc { qp_num, ..entry });
        if let (true, Some(channel)) = (std::mem::take(&mut queue.armed), queue.channel) {
            unsafe { libc::eventfd_write(channel, 1) };
        }
    }

    /// Where the bytes are that a request names, if it may have them.
    fn locate(&self, card: usize, key: u32, address: u64, length: u32, access: u32) -> Option<u64> {
        if length == 0 {
            return Some(0);
        }
        let region = self
            .regions
            .get(&key)
            .filter(|region| region.card == card && region.access & access == access)?;
        let offset = address.checked_sub(region.iova)?;
        (offset + u64::from(length) <= region.length as u64).then_some(region.start + offset)
    }

    fn reaches(&self, from: usize, route: &ibv_ah_attr, to: &Pair) -> bool {
        let card = &self.cards[to.card];
        let by_gid = card.gids.iter().any(|(gid, _)| gid.octets() == route.grh.dgid.0);
        let addressed = match card.port.link_layer {
            IBV_LINK_LAYER_ETHERNET => route.is_global != 0 && by_gid,
            _ => route.dlid == card.port.lid && (route.is_global == 0 || by_gid),
        };
        addressed && (!self.cut || from == to.card) && [IBV_QPS_RTR, IBV_QPS_RTS].contains(&to.state)
    }

    /// Returns the request's status, or nothing if it must wait for a receive buffer.
    unsafe fn execute(
        &mut self,
        number: u32,
        Request { work, piece, inline, route }: &Request,
    ) -> Option<u32> {
        let pair = &self.pairs[&number];
        let (card, datagram) = (pair.card, route.is_some());
        if pair.state == IBV_QPS_ERR {
            return Some(IBV_WC_WR_FLUSH_ERR);
        }
        let (route, peer) = route.map_or(pair.peer, |route| (route, work.wr.ud.remote_qpn));
        let local_access = if work.opcode >= IBV_WR_RDMA_READ { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        let local = match inline {
            Some(bytes) => bytes.as_ptr() as u64,
            None => self
                .locate(card, piece.lkey, piece.addr, piece.length, local_access)
                .expect("a bad local key"),
        };
        assert!(
            piece.length
                <= if datagram {
                    128 << self.cards[card].port.active_mtu
                } else {
                    self.cards[card].port.max_msg_sz
                }
        );
        if datagram && std::mem::take(&mut self.fail_next_datagram) {
            return Some(IBV_WC_LOC_QP_OP_ERR);
        }
        let luck = self.next_number().wrapping_mul(0x9e37_79b9) >> 8;
        let lost = datagram && self.lose_one_in.is_some_and(|odds| luck.is_multiple_of(odds));
        let Some(target) = self.pairs.get(&peer).filter(|target| !lost && self.reaches(card, &route, target))
        else {
            return Some(if datagram { IBV_WC_SUCCESS } else { IBV_WC_RETRY_EXC_ERR });
        };
        let outbound = inline.as_deref().unwrap_or_else(|| bytes(local, piece.length));
        let (address, key, access) = match work.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                let Some((wr_id, room)) =
                    self.receives.get_mut(&target.receives).and_then(VecDeque::pop_front)
                else {
                    self.not_ready += usize::from(!datagram);
                    return datagram.then_some(IBV_WC_SUCCESS);
                };
                let skipped = if datagram { 40 } else { 0 };
                bytes(room.addr, room.length)[skipped..][..outbound.len()].copy_from_slice(outbound);
                let byte_len = (skipped + outbound.len()) as u32;
                self.complete(
                    peer,
                    ibv_wc { wr_id, byte_len, imm_data: work.imm_data, ..Default::default() },
                );
                return Some(IBV_WC_SUCCESS);
            }
            IBV_WR_RDMA_WRITE => (work.wr.rdma.remote_addr, work.wr.rdma.rkey, IBV_ACCESS_REMOTE_WRITE),
            IBV_WR_RDMA_READ => (work.wr.rdma.remote_addr, work.wr.rdma.rkey, IBV_ACCESS_REMOTE_READ),
            _ => (work.wr.atomic.remote_addr, work.wr.atomic.rkey, IBV_ACCESS_REMOTE_ATOMIC),
        };
        let Some(address) = self.locate(target.card, key, address, piece.length, access) else {
            self.pairs.get_mut(&peer).unwrap().state = IBV_QPS_ERR;
            return Some(IBV_WC_REM_ACCESS_ERR);
        };
        let remote = bytes(address, piece.length);
        if work.opcode == IBV_WR_RDMA_WRITE {
            remote.copy_from_slice(outbound);
            return Some(IBV_WC_SUCCESS);
        }
        bytes(local, piece.length).copy_from_slice(remote);
        let (word, atomic) = (address as *mut u64, &work.wr.atomic);
        match work.opcode {
            IBV_WR_ATOMIC_FETCH_AND_ADD => *word = (*word).wrapping_add(atomic.compare_add),
            IBV_WR_ATOMIC_CMP_AND_SWP if *word == atomic.compare_add => *word = atomic.swap,
            _ => {}
        }
        Some(IBV_WC_SUCCESS)
    }
}

unsafe fn bytes<'a>(start: u64, length: u32) -> &'a mut [u8] {
    if length == 0 { &mut [] } else { std::slice::from_raw_parts_mut(start as *mut u8, length as usize) }
}
