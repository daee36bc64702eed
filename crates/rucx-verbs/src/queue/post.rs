//! Hands a batch of requests to the device, with one doorbell.
//!
//! The `ibv_wr_*` calls build each request in the device's queue. Where a provider lacks them, a chain of `ibv_send_wr`
//! is built here, which the provider then translates.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::pair::QKEY;
use super::{Operation, QueuePair, RemoteAddress, Work};
use crate::ffi::*;
use crate::{Error, Result};

/// The longest batch.
pub(super) const BATCH: usize = 16;

pub(super) struct Request<'a> {
    pub work: &'a Work,
    pub id: u64,
    pub is_signalled: bool,
}

impl Request<'_> {
    #[inline]
    fn flags(&self, inline_size: usize) -> u32 {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        flag(IBV_SEND_SIGNALED, self.is_signalled)
            | flag(IBV_SEND_INLINE, self.work.is_inline(inline_size))
            | flag(IBV_SEND_FENCE, self.work.fenced)
    }
}

impl QueuePair {
    /// Posts from 1 to [`BATCH`] requests.
    ///
    /// # Safety
    /// What they point to stays valid until they are retired, or if it is inline, during the call.
    #[inline]
    pub(super) unsafe fn post_sends<'a>(&self, requests: impl Iterator<Item = Request<'a>>) -> Result<()> {
        // SAFETY: by the caller's promise.
        let returned = unsafe {
            if self.is_extended { self.build_in_place(requests) } else { self.post_chain(requests) }
        };
        Error::check("ibv_post_send", returned.unwrap_or(libc::EOPNOTSUPP))
    }

    /// # Safety
    /// As for [`Self::post_sends`].
    unsafe fn build_in_place<'a>(&self, mut requests: impl Iterator<Item = Request<'a>>) -> Option<i32> {
        let pair = self.queue.get().cast::<ibv_qp_ex>();
        // SAFETY: the queue pair is an extended one, which is this thread's from `wr_start` on.
        unsafe {
            let (complete, abort) = ((*pair).wr_complete?, (*pair).wr_abort?);
            (*pair).wr_start?(pair);
            let built = requests.try_for_each(|request| {
                let (flags, sge) = (request.flags(self.inline_size), request.work.sge());
                ((*pair).wr_id, (*pair).wr_flags) = (request.id, flags);
                match request.work.operation {
                    Operation::Send { immediate } => (*pair).wr_send_imm?(pair, immediate.to_be()),
                    Operation::Datagram(ref to) => {
                        (*pair).wr_send?(pair);
                        (*pair).wr_set_ud_addr?(pair, to.handle(), to.queue, QKEY);
                    }
                    Operation::Write(at) => (*pair).wr_rdma_write?(pair, at.key, at.address),
                    Operation::Read(at) => (*pair).wr_rdma_read?(pair, at.key, at.address),
                    Operation::FetchAdd(at, addend) => {
                        (*pair).wr_atomic_fetch_add?(pair, at.key, at.address, addend)
                    }
                    Operation::CompareSwap(at, compare, swap) => {
                        (*pair).wr_atomic_cmp_swp?(pair, at.key, at.address, compare, swap)
                    }
                }
                if flags & IBV_SEND_INLINE != 0 {
                    (*pair).wr_set_inline_data?(pair, sge.addr as *mut _, sge.length as usize);
                } else if sge.length > 0 {
                    (*pair).wr_set_sge?(pair, sge.lkey, sge.addr, sge.length);
                } else {
                    (*pair).wr_set_sge_list?(pair, 0, &sge);
                }
                Some(())
            });
            if built.is_none() {
                abort(pair);
            }
            built.map(|()| complete(pair))
        }
    }

    /// # Safety
    /// As for [`Self::post_sends`].
    unsafe fn post_chain<'a>(&self, requests: impl Iterator<Item = Request<'a>>) -> Option<i32> {
        let mut chain = [const { MaybeUninit::<(ibv_send_wr, ibv_sge)>::uninit() }; BATCH];
        let (chain, mut first) = (chain.as_mut_ptr().cast::<(ibv_send_wr, ibv_sge)>(), null_mut());
        let mut link = &raw mut first;
        // SAFETY: each entry lies within the array, and is written before the chain leads to it.
        unsafe {
            for (index, request) in (0..BATCH).zip(requests) {
                let (entry, sge) = (chain.add(index), request.work.sge());
                let work = ibv_send_wr {
                    wr_id: request.id,
                    sg_list: &raw mut (*entry).1,
                    // Some devices read an element of length 0 as one of 2 GiB.
                    num_sge: (sge.length > 0).into(),
                    send_flags: request.flags(self.inline_size),
                    ..describe(&request.work.operation)
                };
                entry.write((work, sge));
                *link = &raw mut (*entry).0;
                link = &raw mut (*entry).0.next;
            }
            Some(self.completions.device.operations().post_send?(self.queue.get(), first, &mut null_mut()))
        }
    }
}

#[inline]
fn describe(operation: &Operation) -> ibv_send_wr {
    let memory = |at: RemoteAddress| ibv_send_target { rdma: rdma { remote_addr: at.address, rkey: at.key } };
    let word = |at: RemoteAddress, compare_add, swap| ibv_send_target {
        atomic: atomic { remote_addr: at.address, compare_add, swap, rkey: at.key },
    };
    let (opcode, wr) = match *operation {
        Operation::Send { immediate } => {
            return ibv_send_wr {
                opcode: IBV_WR_SEND_WITH_IMM,
                imm_data: immediate.to_be(),
                ..Default::default()
            };
        }
        Operation::Datagram(ref to) => (
            IBV_WR_SEND,
            ibv_send_target { ud: ud { ah: to.handle(), remote_qpn: to.queue, remote_qkey: QKEY } },
        ),
        Operation::Write(at) => (IBV_WR_RDMA_WRITE, memory(at)),
        Operation::Read(at) => (IBV_WR_RDMA_READ, memory(at)),
        Operation::FetchAdd(at, addend) => (IBV_WR_ATOMIC_FETCH_AND_ADD, word(at, addend, 0)),
        Operation::CompareSwap(at, compare, swap) => (IBV_WR_ATOMIC_CMP_AND_SWP, word(at, compare, swap)),
    };
    ibv_send_wr { opcode, wr, ..Default::default() }
}
