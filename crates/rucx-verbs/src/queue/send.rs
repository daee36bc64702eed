//! A send queue: work is staged, posted in chains, and retired in order.
//!
//! Small sends go inline and give their buffer back at once. Only the last request of a chain asks
//! for a completion, and only if someone waits for it; that completion retires all before it.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use super::pair::QKEY;
use super::{Destination, QueuePair, WrId};
use crate::ffi::*;
use crate::memory::Buffer;
use crate::{Error, Result};

/// The longest chain, and the longest run of requests without a completion.
const BATCH: usize = 16;

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct RemoteAddress {
    /// Its address in the peer's process.
    pub address: u64,
    /// The remote key of its registration.
    pub key: u32,
}

pub(crate) enum Operation {
    Send { immediate: u32 },
    Datagram(Arc<Destination>),
    Write(RemoteAddress),
    Read(RemoteAddress),
    FetchAdd(RemoteAddress, u64),
    CompareSwap(RemoteAddress, u64, u64),
}

pub(crate) enum Payload {
    None,
    Buffer(Buffer),
    /// Part of a caller's registration, which outlives the work or else the queue pair.
    Registered(ibv_sge),
}

pub(crate) struct Work {
    pub operation: Operation,
    pub payload: Payload,
    /// It starts only once earlier reads and atomics are over.
    pub fenced: bool,
}

/// What all the send queues of an iface share.
pub(crate) struct SendResources {
    pub buffers: Vec<Buffer>,
    /// How many more requests the completion queue could report, were they all to fail at once.
    pub room: usize,
    /// Below this much room every chain asks for a completion, so that idle queues cannot hold it all.
    pub low_room: usize,
}

impl SendResources {
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.room > 0 && !self.buffers.is_empty()
    }

    /// Takes back the room and the buffers of requests that the device is done with.
    #[inline]
    fn reclaim(&mut self, requests: impl Iterator<Item = Work>, mut done: impl FnMut(&Payload)) {
        for work in requests {
            self.room += 1;
            done(&work.payload);
            self.recycle(work.payload);
        }
    }

    #[inline]
    fn recycle(&mut self, payload: Payload) {
        if let Payload::Buffer(buffer) = payload {
            self.buffers.push(buffer);
        }
    }
}

pub(crate) struct SendQueue {
    pub pair: QueuePair,
    /// Oldest first: what was posted, then what is staged.
    work: VecDeque<Work>,
    /// The serial number of the oldest work.
    oldest: u32,
    staged: usize,
    unsignalled: usize,
    post_error: Option<Error>,
}

impl SendQueue {
    pub fn new(pair: QueuePair) -> Self {
        Self { pair, work: VecDeque::new(), oldest: 0, staged: 0, unsignalled: 0, post_error: None }
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.work.len() >= self.pair.depth
    }

    pub fn len(&self) -> usize {
        self.work.len()
    }

    /// Whether the last work that was posted will have no completion.
    pub fn ends_unsignalled(&self) -> bool {
        self.unsignalled > 0
    }

    /// Whether there is room for one more request, here and in `resources`, and a buffer for it.
    #[inline]
    pub fn is_ready(&self, resources: &SendResources) -> bool {
        !self.is_full() && resources.is_ready()
    }

    /// Adds `work` to the next chain. The queue must be [ready](Self::is_ready).
    #[inline]
    pub fn stage(&mut self, work: Work, resources: &mut SendResources) {
        resources.room -= 1;
        self.work.push_back(work);
        self.staged += 1;
        if self.staged == BATCH {
            self.post_chain(resources);
        }
    }

    /// Posts what is staged. After an error the queue is of no more use until it is cleared.
    #[inline]
    pub fn post(&mut self, resources: &mut SendResources) -> Result<()> {
        if self.staged > 0 {
            self.post_chain(resources);
        }
        self.post_error.clone().map_or(Ok(()), Err)
    }

    fn post_chain(&mut self, resources: &mut SendResources) {
        let mut chain = [const { MaybeUninit::<(ibv_send_wr, ibv_sge)>::uninit() }; BATCH];
        let chain = chain.as_mut_ptr().cast::<(ibv_send_wr, ibv_sge)>();
        let (count, inline_size) = (std::mem::take(&mut self.staged), self.pair.inline_size);
        let start = self.work.len() - count;
        self.unsignalled += count;
        let mut signalled =
            self.unsignalled >= BATCH || self.is_full() || resources.room < resources.low_room;
        for (index, work) in self.work.range(start..).enumerate() {
            let (mut request, sge) = work.request(inline_size);
            request.wr_id = WrId::Send { serial: self.oldest.wrapping_add((start + index) as u32) }.id();
            signalled |= !work.is_inline_message(inline_size);
            // SAFETY: `index` is within the array, and so is the next request if there is one.
            unsafe {
                request.sg_list = &raw mut (*chain.add(index)).1;
                if index + 1 < count {
                    request.next = &raw mut (*chain.add(index + 1)).0;
                } else if signalled {
                    request.send_flags |= IBV_SEND_SIGNALED;
                    self.unsignalled = 0;
                }
                chain.add(index).write((request, sge));
            }
        }
        if self.post_error.is_none() {
            let post = self.pair.completions.device.operations().post_send;
            // SAFETY: the chain is complete, and what it points to stays in `work` until retired.
            let returned =
                post.map(|post| unsafe { post(self.pair.queue.get(), &raw mut (*chain).0, &mut null_mut()) });
            self.post_error = Error::check("ibv_post_send", returned.unwrap_or(libc::EOPNOTSUPP)).err();
        }
        for work in self.work.range_mut(start..).filter(|work| work.is_inline_message(inline_size)) {
            resources.recycle(std::mem::replace(&mut work.payload, Payload::None));
        }
    }

    /// Takes back the work up to the one that completed as `serial`, showing `done` each payload.
    #[inline]
    pub fn retire(&mut self, serial: u32, resources: &mut SendResources, done: impl FnMut(&Payload)) {
        let count = serial.wrapping_add(1).wrapping_sub(self.oldest);
        if count as usize <= self.work.len() - self.staged {
            self.oldest = serial.wrapping_add(1);
            resources.reclaim(self.work.drain(..count as usize), done);
        }
    }

    /// Gives back what the work holds, after the queue pair was reset.
    pub fn clear(&mut self, resources: &mut SendResources) {
        self.oldest = self.oldest.wrapping_add(self.work.len() as u32);
        resources.reclaim(self.work.drain(..), |_| {});
        (self.staged, self.unsignalled, self.post_error) = (0, 0, None);
    }

    /// Destroys the queue pair, and gives back what the work holds.
    pub fn destroy(self, resources: &mut SendResources) {
        drop(self.pair);
        resources.reclaim(self.work.into_iter(), |_| {});
    }

    /// Frees the memory that a burst left behind.
    pub fn shrink(&mut self) {
        self.work.shrink_to(BATCH);
    }
}

impl Work {
    #[inline]
    pub fn new(operation: Operation, payload: Payload) -> Self {
        Self { operation, payload, fenced: false }
    }

    /// Whether nothing waits for this work's completion, not even its buffer.
    #[inline]
    fn is_inline_message(&self, inline_size: usize) -> bool {
        matches!(self.operation, Operation::Send { .. } | Operation::Datagram(_))
            && matches!(&self.payload, Payload::Buffer(buffer) if buffer.len() <= inline_size)
    }

    #[inline]
    fn request(&self, inline_size: usize) -> (ibv_send_wr, ibv_sge) {
        let sge = match &self.payload {
            Payload::None => ibv_sge::default(),
            Payload::Buffer(buffer) => buffer.sge(),
            Payload::Registered(sge) => *sge,
        };
        // Some devices read an element of length 0 as one of 2 GiB.
        let mut request = ibv_send_wr { num_sge: (sge.length > 0).into(), ..Default::default() };
        let memory =
            |at: RemoteAddress| ibv_send_target { rdma: rdma { remote_addr: at.address, rkey: at.key } };
        let word = |at: RemoteAddress, compare_add, swap| ibv_send_target {
            atomic: atomic { remote_addr: at.address, compare_add, swap, rkey: at.key },
        };
        (request.opcode, request.wr) = match self.operation {
            Operation::Send { immediate } => {
                request.imm_data = immediate.to_be();
                (IBV_WR_SEND_WITH_IMM, request.wr)
            }
            Operation::Datagram(ref to) => {
                let ud = ud { ah: to.handle.get(), remote_qpn: to.queue, remote_qkey: QKEY };
                (IBV_WR_SEND, ibv_send_target { ud })
            }
            Operation::Write(at) => (IBV_WR_RDMA_WRITE, memory(at)),
            Operation::Read(at) => (IBV_WR_RDMA_READ, memory(at)),
            Operation::FetchAdd(at, addend) => (IBV_WR_ATOMIC_FETCH_AND_ADD, word(at, addend, 0)),
            Operation::CompareSwap(at, compare, swap) => (IBV_WR_ATOMIC_CMP_AND_SWP, word(at, compare, swap)),
        };
        let outbound = matches!(request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE);
        if outbound
            && matches!(&self.payload, Payload::Buffer(buffer) if (1..=inline_size).contains(&buffer.len()))
        {
            request.send_flags = IBV_SEND_INLINE;
        }
        if self.fenced {
            request.send_flags |= IBV_SEND_FENCE;
        }
        (request, sge)
    }
}
