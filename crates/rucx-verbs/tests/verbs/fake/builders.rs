//! The `ibv_wr_*` calls, which gather a chain for `post_send`.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use rucx_verbs::ffi::*;

thread_local!(static BUILT: RefCell<Vec<(ibv_send_wr, Option<ibv_sge>)>> = const { RefCell::new(Vec::new()) });

pub fn extended(qp_base: ibv_qp) -> ibv_qp_ex {
    ibv_qp_ex {
        qp_base,
        wr_atomic_cmp_swp: Some(compare_swap),
        wr_atomic_fetch_add: Some(fetch_add),
        wr_rdma_read: Some(access::<IBV_WR_RDMA_READ>),
        wr_rdma_write: Some(access::<IBV_WR_RDMA_WRITE>),
        wr_send: Some(send),
        wr_send_imm: Some(send_with_immediate),
        wr_set_ud_addr: Some(set_address),
        wr_set_inline_data: Some(set_inline),
        wr_set_sge: Some(set_sge),
        wr_set_sge_list: Some(set_no_sge),
        wr_start: Some(clear),
        wr_complete: Some(complete),
        wr_abort: Some(clear),
        ..Default::default()
    }
}

unsafe fn begin(pair: *mut ibv_qp_ex, opcode: u32, request: ibv_send_wr) {
    let request = ibv_send_wr { wr_id: (*pair).wr_id, send_flags: (*pair).wr_flags, opcode, ..request };
    BUILT.with_borrow_mut(|built| built.push((request, None)));
}

fn aimed_at(wr: ibv_send_target) -> ibv_send_wr {
    ibv_send_wr { wr, ..Default::default() }
}

unsafe extern "C" fn compare_swap(
    pair: *mut ibv_qp_ex,
    rkey: u32,
    remote_addr: u64,
    compare_add: u64,
    swap: u64,
) {
    let atomic = atomic { remote_addr, compare_add, swap, rkey };
    begin(pair, IBV_WR_ATOMIC_CMP_AND_SWP, aimed_at(ibv_send_target { atomic }));
}

unsafe extern "C" fn fetch_add(pair: *mut ibv_qp_ex, rkey: u32, remote_addr: u64, compare_add: u64) {
    let atomic = atomic { remote_addr, compare_add, swap: 0, rkey };
    begin(pair, IBV_WR_ATOMIC_FETCH_AND_ADD, aimed_at(ibv_send_target { atomic }));
}

unsafe extern "C" fn access<const OPCODE: u32>(pair: *mut ibv_qp_ex, rkey: u32, remote_addr: u64) {
    begin(pair, OPCODE, aimed_at(ibv_send_target { rdma: rdma { remote_addr, rkey } }));
}

unsafe extern "C" fn send(pair: *mut ibv_qp_ex) {
    begin(pair, IBV_WR_SEND, ibv_send_wr::default());
}

unsafe extern "C" fn send_with_immediate(pair: *mut ibv_qp_ex, imm_data: u32) {
    begin(pair, IBV_WR_SEND_WITH_IMM, ibv_send_wr { imm_data, ..Default::default() });
}

extern "C" fn set_address(_: *mut ibv_qp_ex, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) {
    BUILT.with_borrow_mut(|built| built.last_mut().unwrap().0.wr.ud = ud { ah, remote_qpn, remote_qkey });
}

extern "C" fn set_sge(_: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    BUILT.with_borrow_mut(|built| built.last_mut().unwrap().1 = Some(ibv_sge { addr, length, lkey }));
}

extern "C" fn set_inline(pair: *mut ibv_qp_ex, start: *mut c_void, length: usize) {
    set_sge(pair, 0, start as u64, length as u32);
}

extern "C" fn set_no_sge(pair: *mut ibv_qp_ex, count: usize, _: *const ibv_sge) {
    assert_eq!(count, 0);
    set_sge(pair, 0, 0, 0);
}

extern "C" fn clear(_: *mut ibv_qp_ex) {
    BUILT.take();
}

unsafe extern "C" fn complete(pair: *mut ibv_qp_ex) -> c_int {
    let (mut built, mut next) = (BUILT.take(), null_mut());
    for (request, sge) in built.iter_mut().rev() {
        let sge = sge.as_mut().expect("mlx5 ends a request only with its data");
        (request.num_sge, request.sg_list, request.next) = ((sge.length > 0).into(), sge, next);
        next = request;
    }
    super::home(pair).0.built_in_place += 1;
    super::post_send(pair.cast(), next, null_mut())
}
