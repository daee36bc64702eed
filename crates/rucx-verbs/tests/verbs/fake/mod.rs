//! A stand-in for libibverbs: devices that a test describes, on a fabric in memory.
//!
//! It is strict where real devices are: queue depths, keys, bounds, addresses and inline sizes.
//! Like mlx5, it hands out the last freed key first.
#![allow(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

mod builders;
mod fabric;

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rucx_verbs::ffi::*;

pub use fabric::Fabric;
use fabric::{Completions, Pair, Region};

/// A device with one port.
#[derive(Clone)]
pub struct Card {
    pub name: &'static str,
    pub transport: c_int,
    pub port: ibv_port_attr,
    pub gids: Vec<(Ipv6Addr, u32)>,
    pub partitions: Vec<u16>,
    /// A call that always fails, and its errno.
    pub failing: (&'static str, c_int),
    /// It refuses more, and grants this much in any case.
    pub inline_size: u32,
    pub completions: c_int,
    pub locked_memory: usize,
}

impl Card {
    pub fn infiniband(name: &'static str, lid: u16) -> Self {
        let port = ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            active_mtu: IBV_MTU_4096,
            gid_tbl_len: 8,
            max_msg_sz: 1 << 20,
            pkey_tbl_len: 4,
            lid,
            active_width: 2,
            active_speed: 32,
            link_layer: IBV_LINK_LAYER_INFINIBAND,
            ..Default::default()
        };
        Self {
            name,
            transport: 0,
            port,
            gids: vec![(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, lid), IBV_GID_TYPE_IB)],
            partitions: vec![0xffff],
            failing: ("", 0),
            inline_size: 256,
            completions: 1 << 20,
            locked_memory: usize::MAX,
        }
    }

    /// It has no connections, takes only signalled sends, and completes them out of order.
    pub fn is_efa(&self) -> bool {
        self.failing.0 == "ibv_create_srq"
    }

    pub fn roce(name: &'static str, gids: &[(&str, u32)]) -> Self {
        let gids = gids.iter().map(|(ip, kind)| (ip.parse().unwrap(), *kind)).collect();
        let card = Self::infiniband(name, 0);
        Self {
            gids,
            port: ibv_port_attr { link_layer: IBV_LINK_LAYER_ETHERNET, active_mtu: 3, ..card.port },
            ..card
        }
    }
}

type Shared = &'static Mutex<Fabric>;

thread_local!(static CURRENT: Cell<Option<Shared>> = const { Cell::new(None) });

/// Makes a library that shows `cards` to the calling thread.
pub fn install(cards: Vec<Card>) -> (Library, Shared) {
    let fabric: Shared = Box::leak(Box::new(Mutex::new(Fabric::new(cards))));
    CURRENT.set(Some(fabric));
    (unsafe { Library::injected(&FUNCTIONS) }, fabric)
}

/// What the library hands out, followed by where it belongs. Nothing is ever freed.
#[repr(C)]
struct Object<T> {
    public: T,
    fabric: Shared,
    card: usize,
}

fn object<T>(public: T, fabric: Shared, card: usize) -> *mut T {
    Box::into_raw(Box::new(Object { public, fabric, card })).cast()
}

/// The fabric and card of a context, or of any object that starts with a pointer to one.
unsafe fn place(context: *mut ibv_context) -> (MutexGuard<'static, Fabric>, usize) {
    let device = &*(*context).device.cast::<Object<ibv_device>>();
    // A test that fails while it looks at the fabric must still be able to drop its links.
    (device.fabric.lock().unwrap_or_else(PoisonError::into_inner), device.card)
}

unsafe fn home<T>(object: *mut T) -> (MutexGuard<'static, Fabric>, usize) {
    place(*object.cast())
}

unsafe fn refuse<T>(errno: c_int) -> *mut T {
    *libc::__errno_location() = errno;
    null_mut()
}

/// Makes an object, unless the card is set to fail `call`.
unsafe fn create<T>(call: &str, fabric: &mut Fabric, card: usize, public: T) -> *mut T {
    if fabric.cards[card].failing.0 == call {
        return refuse(fabric.cards[card].failing.1);
    }
    fabric.live += 1;
    Box::into_raw(Box::new(public))
}

unsafe extern "C" fn destroy<T>(object: *mut T) -> c_int {
    let (mut fabric, _) = home(object);
    fabric.live -= 1;
    let Fabric { regions, freed_keys, .. } = &mut *fabric;
    freed_keys.extend(regions.extract_if(|_, region| region.object == object.addr()).map(|(key, _)| key));
    fabric.last_wqes.retain(|&(_, pair)| pair != object.addr());
    fabric.pairs.retain(|_, pair| pair.object != object.addr());
    0
}

unsafe extern "C" fn get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    let fabric = CURRENT.get().unwrap();
    let cards = fabric.lock().unwrap().cards.clone();
    *count = cards.len() as c_int;
    let device = |(index, card): (usize, &Card)| {
        let mut device = ibv_device { transport_type: card.transport, ..Default::default() };
        device.name.iter_mut().zip(card.name.bytes()).for_each(|(to, from)| *to = from as c_char);
        object(device, fabric, index)
    };
    cards.iter().enumerate().map(device).collect::<Vec<_>>().leak().as_mut_ptr()
}

unsafe extern "C" fn open_device(device: *mut ibv_device) -> *mut ibv_context {
    let ops = ibv_context_ops {
        poll_cq: Some(poll_cq),
        req_notify_cq: Some(req_notify_cq),
        post_srq_recv: Some(post_recv),
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        ..Default::default()
    };
    let context = ibv_context {
        device,
        ops,
        async_fd: libc::eventfd(0, 0),
        abi_compat: usize::MAX,
        ..Default::default()
    };
    let (query_port, sz) = (Some(query_port_extended as QueryPort), size_of::<verbs_context>());
    let Object { fabric, card, .. } = *device.cast::<Object<ibv_device>>();
    let extended =
        verbs_context { query_port, create_qp_ex: Some(create_qp_ex), sz, context, ..Default::default() };
    let made = create("ibv_open_device", &mut fabric.lock().unwrap(), card, extended);
    if made.is_null() { null_mut() } else { &raw mut (*made).context }
}

unsafe extern "C" fn close_device(context: *mut ibv_context) -> c_int {
    place(context).0.live -= 1;
    libc::close((*context).async_fd)
}

unsafe extern "C" fn query_device(_: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int {
    let limits =
        ibv_device_attr { max_qp_wr: 1024, max_qp_rd_atom: 8, max_qp_init_rd_atom: 8, ..Default::default() };
    *attributes =
        ibv_device_attr { atomic_cap: IBV_ATOMIC_HCA, max_srq_wr: 1 << 14, phys_port_cnt: 1, ..limits };
    0
}

unsafe extern "C" fn query_port_extended(
    context: *mut ibv_context,
    _: u8,
    port: *mut ibv_port_attr,
    _: usize,
) -> c_int {
    let (fabric, card) = place(context);
    *port = fabric.cards[card].port;
    if let ("ibv_query_port", errno) = fabric.cards[card].failing { errno } else { 0 }
}

unsafe extern "C" fn query_gid_ex(
    context: *mut ibv_context,
    _: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    _: u32,
    _: usize,
) -> c_int {
    let (fabric, card) = place(context);
    let Some(&(gid, gid_type)) = fabric.cards[card].gids.get(index as usize) else { return libc::ENODATA };
    *entry = ibv_gid_entry { gid: ibv_gid(gid.octets()), gid_type, ..Default::default() };
    0
}

unsafe extern "C" fn query_pkey(context: *mut ibv_context, _: u8, index: c_int, key: *mut u16) -> c_int {
    let (fabric, card) = place(context);
    *key = fabric.cards[card].partitions.get(index as usize).map_or(0, |key| key.to_be());
    0
}

unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    let (mut fabric, card) = place(context);
    create("ibv_alloc_pd", &mut fabric, card, ibv_pd { context })
}

unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    reg_mr_iova(pd, addr, length, addr as u64, access)
}

unsafe extern "C" fn reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    let (mut fabric, card) = home(pd);
    let offset = addr.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
    if iova % libc::sysconf(libc::_SC_PAGESIZE) as u64 != offset as u64 {
        return refuse(libc::EINVAL);
    }
    // This fails where there is a hole.
    if libc::msync(addr.byte_sub(offset), offset + length, libc::MS_ASYNC) != 0 {
        return refuse(libc::EFAULT);
    }
    let locked: usize =
        fabric.regions.values().filter(|region| region.card == card).map(|region| region.length).sum();
    if locked + length > fabric.cards[card].locked_memory {
        return refuse(libc::ENOMEM);
    }
    let key = fabric.freed_keys.pop().unwrap_or_else(|| fabric.next_number());
    let public = ibv_mr { context: (*pd).context, pd, addr, length, handle: 0, lkey: key, rkey: key };
    let made = create("ibv_reg_mr", &mut fabric, card, public);
    fabric
        .regions
        .insert(key, Region { object: made.addr(), card, start: addr as u64, iova, length, access });
    made
}

unsafe extern "C" fn create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    let (mut fabric, card) = place(context);
    create(
        "ibv_create_comp_channel",
        &mut fabric,
        card,
        ibv_comp_channel { context, fd: libc::eventfd(0, 0) },
    )
}

unsafe extern "C" fn destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    libc::close((*channel).fd) + destroy(channel)
}

unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    capacity: c_int,
    _: *mut c_void,
    channel: *mut ibv_comp_channel,
    _: c_int,
) -> *mut ibv_cq {
    let (mut fabric, card) = place(context);
    if capacity > fabric.cards[card].completions {
        return refuse(libc::EINVAL);
    }
    let made = create("ibv_create_cq", &mut fabric, card, ibv_cq { context });
    let channel = channel.as_ref().map(|channel| channel.fd);
    fabric
        .completions
        .insert(made.addr(), Completions { capacity: capacity as usize, channel, ..Default::default() });
    made
}

unsafe extern "C" fn get_cq_event(
    channel: *mut ibv_comp_channel,
    _: *mut *mut ibv_cq,
    _: *mut *mut c_void,
) -> c_int {
    libc::eventfd_read((*channel).fd, &mut 0)
}

unsafe extern "C" fn req_notify_cq(queue: *mut ibv_cq, _: c_int) -> c_int {
    home(queue).0.completions.get_mut(&queue.addr()).unwrap().armed = true;
    0
}

unsafe extern "C" fn poll_cq(queue: *mut ibv_cq, most: c_int, out: *mut ibv_wc) -> c_int {
    let (mut fabric, _) = home(queue);
    let entries = &mut fabric.completions.get_mut(&queue.addr()).unwrap().entries;
    let count = entries.len().min(most as usize);
    entries.drain(..count).enumerate().for_each(|(index, entry)| *out.add(index) = entry);
    count as c_int
}

unsafe extern "C" fn create_srq(pd: *mut ibv_pd, _: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    let (mut fabric, card) = home(pd);
    create("ibv_create_srq", &mut fabric, card, ibv_srq { context: (*pd).context })
}

unsafe extern "C" fn create_qp(pd: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    let ((mut fabric, card), attributes) = (home(pd), &mut *attributes);
    if attributes.cap.max_inline_data > fabric.cards[card].inline_size {
        return refuse(libc::EINVAL);
    }
    attributes.cap.max_inline_data = fabric.cards[card].inline_size;
    let qp_num = fabric.next_number();
    let public =
        ibv_qp { context: (*pd).context, qp_context: attributes.qp_context, qp_num, ..Default::default() };
    let made = create("ibv_create_qp", &mut fabric, card, builders::extended(public)).cast::<ibv_qp>();
    let pair = Pair {
        object: made.addr(),
        card,
        completions: attributes.send_cq.addr(),
        receives: if attributes.srq.is_null() { made.addr() } else { attributes.srq.addr() },
        limits: attributes.cap,
        ..Default::default()
    };
    if !made.is_null() {
        fabric.pairs.insert(qp_num, pair);
    }
    made
}

unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attributes: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    let (fabric, card) = place(context);
    if let ("ibv_create_qp_ex", errno) = fabric.cards[card].failing {
        return refuse(errno);
    }
    drop(fabric);
    create_qp((*attributes).pd, attributes.cast())
}

unsafe extern "C" fn get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int {
    let (mut fabric, card) = place(context);
    let Some(index) = fabric.last_wqes.iter().position(|&(own, _)| own == card) else { return -1 };
    *event = ibv_async_event {
        element: fabric.last_wqes.remove(index).1,
        event_type: IBV_EVENT_QP_LAST_WQE_REACHED,
    };
    0
}

extern "C" fn to_qp_ex(pair: *mut ibv_qp) -> *mut ibv_qp_ex {
    pair.cast()
}

unsafe extern "C" fn modify_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_uint) -> c_int {
    home(pair).0.modify((*pair).qp_num, &*attributes, mask)
}

#[repr(C)]
struct Handle(ibv_ah, ibv_ah_attr);

unsafe extern "C" fn create_ah(pd: *mut ibv_pd, route: *mut ibv_ah_attr) -> *mut ibv_ah {
    let (mut fabric, card) = home(pd);
    fabric.routes.push(*route);
    create("ibv_create_ah", &mut fabric, card, Handle(ibv_ah { context: (*pd).context }, *route)).cast()
}

unsafe extern "C" fn post_recv<T>(
    queue: *mut T,
    mut next: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    let (mut fabric, _) = home(queue);
    while let Some(request) = next.as_ref() {
        let room = if request.num_sge == 0 { ibv_sge::default() } else { *request.sg_list };
        fabric.receives.entry(queue.addr()).or_default().push_back((request.wr_id, room));
        next = request.next;
    }
    fabric.run();
    0
}

unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    _: *mut *mut ibv_send_wr,
) -> c_int {
    let (mut fabric, _) = home(pair);
    fabric.posts += 1;
    while let Some(request) = next.as_ref() {
        let route = (request.opcode == IBV_WR_SEND).then(|| (*request.wr.ud.ah.cast::<Handle>()).1);
        fabric.post((*pair).qp_num, request, route);
        next = request.next;
    }
    fabric.run();
    0
}

macro_rules! trivial {
    ($($argument:ty),* => $result:ty = $value:expr) => {{
        extern "C" fn function($(_: $argument),*) -> $result {
            $value
        }
        function
    }};
}

static FUNCTIONS: Functions = Functions {
    ibv_fork_init: trivial!(=> c_int = 0),
    ibv_is_fork_initialized: Some(trivial!(=> c_uint = IBV_FORK_UNNEEDED)),
    ibv_get_device_list: get_device_list,
    ibv_free_device_list: trivial!(*mut *mut ibv_device => () = ()),
    ibv_open_device: open_device,
    ibv_close_device: close_device,
    ibv_query_device: query_device,
    ibv_query_port: trivial!(*mut ibv_context, u8, *mut ibv_port_attr => c_int = libc::ENOSYS),
    ibv_query_gid: trivial!(*mut ibv_context, u8, c_int, *mut ibv_gid => c_int = -1),
    _ibv_query_gid_ex: Some(query_gid_ex),
    ibv_query_pkey: query_pkey,
    ibv_get_async_event: get_async_event,
    ibv_ack_async_event: trivial!(*mut ibv_async_event => () = ()),
    ibv_event_type_str: trivial!(c_uint => *const c_char = c"an event".as_ptr()),
    ibv_wc_status_str: trivial!(c_uint => *const c_char = c"a failed work request".as_ptr()),
    ibv_alloc_pd: alloc_pd,
    ibv_dealloc_pd: destroy,
    ibv_reg_mr: reg_mr,
    ibv_reg_mr_iova: Some(reg_mr_iova),
    ibv_reg_mr_iova2: Some(reg_mr_iova),
    ibv_reg_dmabuf_mr: None,
    ibv_qp_to_qp_ex: Some(to_qp_ex),
    ibv_dereg_mr: destroy,
    ibv_create_comp_channel: create_comp_channel,
    ibv_destroy_comp_channel: destroy_comp_channel,
    ibv_create_cq: create_cq,
    ibv_destroy_cq: destroy,
    ibv_get_cq_event: get_cq_event,
    ibv_ack_cq_events: trivial!(*mut ibv_cq, c_uint => () = ()),
    ibv_create_srq: create_srq,
    ibv_destroy_srq: destroy,
    ibv_create_qp: create_qp,
    ibv_modify_qp: modify_qp,
    ibv_destroy_qp: destroy,
    ibv_create_ah: create_ah,
    ibv_destroy_ah: destroy,
};
