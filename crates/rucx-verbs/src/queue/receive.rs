//! Keeps a receive queue filled with buffers, which it posts in batches.

use std::ptr::null_mut;
use std::sync::Arc;

use super::{Completion, QueuePair, WrId};
use crate::device::{Device, Owned, create};
use crate::ffi::*;
use crate::memory::{Buffer, pinning};
use crate::{Error, Result};

const BATCH: usize = 16;
/// How many buffers are added at a time.
const GROWTH: usize = 128;

/// One receive queue for all of an iface's connections.
pub(crate) struct SharedReceiveQueue {
    pub(super) queue: Owned<ibv_srq>,
    device: Arc<Device>,
}

impl SharedReceiveQueue {
    pub fn new(device: &Arc<Device>, capacity: usize) -> Result<Arc<Self>> {
        let attr = ibv_srq_attr { max_wr: capacity as u32, max_sge: 1, srq_limit: 0 };
        let mut attributes = ibv_srq_init_attr { srq_context: null_mut(), attr };
        let Device { functions, domain, .. } = &**device;
        // SAFETY: the result keeps the domain alive.
        let queue = pinning(|| unsafe {
            create!(functions, ibv_create_srq(domain.get(), &mut attributes), ibv_destroy_srq)
        })?;
        Ok(Arc::new(Self { queue, device: device.clone() }))
    }

    /// Posts a receive for a [claim](WrId::Claim).
    pub fn expect_claim(&self) -> Result<()> {
        let mut request = ibv_recv_wr { wr_id: WrId::Claim.id(), ..Default::default() };
        // SAFETY: the request has no memory.
        let returned = unsafe { self.post(&mut request, &mut null_mut()) };
        Error::check("ibv_post_srq_recv", returned.unwrap_or(libc::EOPNOTSUPP))
    }
}

/// A queue that receives can be posted to.
pub(crate) trait ReceiveQueue {
    /// # Safety
    /// `chain` is a valid list whose memory the device may write until it completes.
    unsafe fn post(&self, chain: *mut ibv_recv_wr, bad_wr: &mut *mut ibv_recv_wr) -> Option<i32>;
}

impl ReceiveQueue for SharedReceiveQueue {
    unsafe fn post(&self, chain: *mut ibv_recv_wr, bad_wr: &mut *mut ibv_recv_wr) -> Option<i32> {
        // SAFETY: the queue is alive, and the caller vouches for the chain.
        Some(unsafe { self.device.operations().post_srq_recv?(self.queue.get(), chain, bad_wr) })
    }
}

impl ReceiveQueue for QueuePair {
    unsafe fn post(&self, chain: *mut ibv_recv_wr, bad_wr: &mut *mut ibv_recv_wr) -> Option<i32> {
        // SAFETY: the queue pair is alive, and the caller vouches for the chain.
        Some(unsafe { self.completions.device.operations().post_recv?(self.queue.get(), chain, bad_wr) })
    }
}

/// The buffers of one receive queue.
pub(crate) struct ReceiveBuffers {
    /// Those that the device has, by slot.
    posted: Vec<Option<Buffer>>,
    vacant: Vec<u32>,
    spare: Vec<Buffer>,
    /// The most that there may be, and the size of each.
    limit: usize,
    capacity: usize,
    device: Arc<Device>,
}

impl ReceiveBuffers {
    /// Allocates `count` send buffers, which it returns, and twice as many receive buffers, which it posts.
    /// The queue has room for `limit`.
    pub fn allocate(
        device: &Arc<Device>,
        count: usize,
        limit: usize,
        capacity: usize,
        queue: &impl ReceiveQueue,
    ) -> Result<(Self, Vec<Buffer>)> {
        let mut buffers = Buffer::allocate(device, 3 * count, capacity)?;
        let spare = buffers.split_off(count);
        let posted = spare.iter().map(|_| None).collect();
        let vacant = (0..spare.len() as u32).collect();
        let mut receiver = Self { posted, vacant, spare, limit, capacity, device: device.clone() };
        receiver.refill(queue).map(|()| (receiver, buffers))
    }

    pub fn len(&self) -> usize {
        self.posted.len()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Adds spare buffers until there are `wanted` in all, and tells whether there are.
    pub fn grow_to(&mut self, wanted: usize) -> bool {
        let size = wanted.next_multiple_of(GROWTH).min(self.limit);
        if self.len() < wanted.min(size) {
            match Buffer::allocate(&self.device, size - self.len(), self.capacity) {
                Ok(buffers) => {
                    self.vacant.extend(self.len() as u32..size as u32);
                    self.posted.resize_with(size, || None);
                    self.spare.extend(buffers);
                }
                Err(error) => {
                    tracing::debug!(
                        "{}: {error}; staying at {} receive buffers",
                        self.device.name(),
                        self.len()
                    );
                    self.limit = self.len();
                }
            }
        }
        self.len() >= wanted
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
    pub fn release(&mut self, buffer: Buffer) {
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
    pub fn refill(&mut self, queue: &impl ReceiveQueue) -> Result<()> {
        while self.spare.len() >= BATCH || (self.is_low() && !self.spare.is_empty()) {
            self.post_batch(queue)?;
        }
        Ok(())
    }

    fn post_batch(&mut self, queue: &impl ReceiveQueue) -> Result<()> {
        let (mut requests, mut sges) = ([ibv_recv_wr::default(); BATCH], [ibv_sge::default(); BATCH]);
        let (first, sges) = (requests.as_mut_ptr(), sges.as_mut_ptr());
        let count = self.spare.len().min(BATCH);
        for (index, (buffer, &slot)) in
            self.spare.iter_mut().rev().zip(self.vacant.iter().rev()).take(count).enumerate()
        {
            buffer.resize(usize::MAX);
            let wr_id = WrId::Receive { slot }.id();
            // SAFETY: `index` is within both arrays, and so is the next request if there is one.
            unsafe {
                let next = if index + 1 < count { first.add(index + 1) } else { null_mut() };
                *sges.add(index) = buffer.sge();
                *first.add(index) = ibv_recv_wr { wr_id, next, sg_list: sges.add(index), num_sge: 1 };
            }
        }
        let mut bad_wr = first;
        // SAFETY: the buffers that the device accepts stay in `posted` until they complete.
        let returned = unsafe { queue.post(first, &mut bad_wr) }.unwrap_or(libc::EOPNOTSUPP);
        let accepted =
            if returned == 0 { count } else { (bad_wr.addr() - first.addr()) / size_of::<ibv_recv_wr>() };
        for slot in self.vacant.drain(self.vacant.len() - accepted..).rev() {
            self.posted[slot as usize] = self.spare.pop();
        }
        Error::check("ibv_post_recv", returned)
    }
}
