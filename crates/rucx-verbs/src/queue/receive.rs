//! Keeps a receive queue stocked with buffers, which it posts in batches.

use std::ptr::null_mut;
use std::sync::Arc;

use super::{Completion, Origin, QueuePair};
use crate::device::{Device, Owned};
use crate::ffi::*;
use crate::memory::Buffer;
use crate::{Error, Result};

const BATCH: usize = 16;

/// One receive queue for all of a rail's connections.
pub(crate) struct SharedReceiveQueue {
    pub(super) queue: Owned<ibv_srq>,
    device: Arc<Device>,
}

impl SharedReceiveQueue {
    pub fn new(device: &Arc<Device>, capacity: usize) -> Result<Arc<Self>> {
        let attr = ibv_srq_attr { max_wr: capacity as u32, max_sge: 1, srq_limit: 0 };
        let mut attributes = ibv_srq_init_attr { srq_context: null_mut(), attr };
        // SAFETY: the result keeps the domain alive.
        let queue = unsafe {
            let queue = (device.functions.ibv_create_srq)(device.domain.get(), &mut attributes);
            Owned::new("ibv_create_srq", queue, device.functions.ibv_destroy_srq).map_err(Error::pinning)?
        };
        Ok(Arc::new(Self { queue, device: device.clone() }))
    }
}

/// A queue that receives can be posted to.
pub(crate) trait ReceiveQueue {
    /// # Safety
    /// `chain` is a valid list whose memory the device may write until it completes.
    unsafe fn post(&self, chain: *mut ibv_recv_wr, refused: &mut *mut ibv_recv_wr) -> Option<i32>;
}

impl ReceiveQueue for SharedReceiveQueue {
    unsafe fn post(&self, chain: *mut ibv_recv_wr, refused: &mut *mut ibv_recv_wr) -> Option<i32> {
        // SAFETY: the queue is alive, and the caller vouches for the chain.
        Some(unsafe { self.device.operations().post_srq_recv?(self.queue.get(), chain, refused) })
    }
}

impl ReceiveQueue for QueuePair {
    unsafe fn post(&self, chain: *mut ibv_recv_wr, refused: &mut *mut ibv_recv_wr) -> Option<i32> {
        // SAFETY: the queue pair is alive, and the caller vouches for the chain.
        Some(unsafe { self.completions.device.operations().post_recv?(self.queue.get(), chain, refused) })
    }
}

/// The buffers of one receive queue.
pub(crate) struct Receiver {
    /// Those that the device has, by slot.
    posted: Vec<Option<Buffer>>,
    vacant: Vec<u32>,
    spare: Vec<Buffer>,
}

impl Receiver {
    pub fn new(buffers: Vec<Buffer>) -> Self {
        let count = buffers.len();
        Self {
            posted: (0..count).map(|_| None).collect(),
            vacant: (0..count as u32).collect(),
            spare: buffers,
        }
    }

    /// Takes back the buffer that `completion` is about, cut to what arrived.
    #[inline]
    pub fn take(&mut self, slot: u32, completion: &Completion) -> Option<Buffer> {
        let mut buffer = self.posted.get_mut(slot as usize)?.take()?;
        self.vacant.push(slot);
        buffer.resize(completion.length());
        Some(buffer)
    }

    #[inline]
    pub fn give_back(&mut self, buffer: Buffer) {
        self.spare.push(buffer);
    }

    /// Takes back every buffer, after the queue was reset and its completions were drained.
    pub fn reclaim(&mut self) {
        self.spare.extend(self.posted.iter_mut().filter_map(Option::take));
        self.vacant = (0..self.posted.len() as u32).collect();
    }

    /// Whether the device has fewer than half of the buffers.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.vacant.len() > self.posted.len() / 2
    }

    /// Posts the spare buffers, once they fill a batch or the device is short of them.
    #[inline]
    pub fn restock(&mut self, queue: &impl ReceiveQueue) -> Result<()> {
        while self.spare.len() >= BATCH || (self.is_low() && !self.spare.is_empty()) {
            self.post_batch(queue)?;
        }
        Ok(())
    }

    fn post_batch(&mut self, queue: &impl ReceiveQueue) -> Result<()> {
        let (mut requests, mut pieces) = ([ibv_recv_wr::default(); BATCH], [ibv_sge::default(); BATCH]);
        let (first, pieces) = (requests.as_mut_ptr(), pieces.as_mut_ptr());
        let count = self.spare.len().min(BATCH);
        for (index, (buffer, &slot)) in
            self.spare.iter_mut().rev().zip(self.vacant.iter().rev()).take(count).enumerate()
        {
            buffer.resize(usize::MAX);
            let wr_id = Origin::Receive { slot }.id();
            // SAFETY: `index` is within both arrays, and so is the next request if there is one.
            unsafe {
                let next = if index + 1 < count { first.add(index + 1) } else { null_mut() };
                *pieces.add(index) = buffer.piece();
                *first.add(index) = ibv_recv_wr { wr_id, next, sg_list: pieces.add(index), num_sge: 1 };
            }
        }
        let mut refused = first;
        // SAFETY: the buffers that the device accepts stay in `posted` until they complete.
        let returned = unsafe { queue.post(first, &mut refused) }.unwrap_or(libc::EOPNOTSUPP);
        let accepted =
            if returned == 0 { count } else { (refused.addr() - first.addr()) / size_of::<ibv_recv_wr>() };
        for slot in self.vacant.drain(self.vacant.len() - accepted..).rev() {
            self.posted[slot as usize] = self.spare.pop();
        }
        Error::check("ibv_post_recv", returned)
    }
}
