//! A completion queue, with the channel that lets a thread sleep on it.

use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::Result;
use crate::device::{Device, Owned, create, set_nonblocking};
use crate::ffi::*;
use crate::memory::pinning;

/// What a queue is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Messages,
    Transfers,
}

/// A work request's `wr_id`. On failure, no other field of its completion says which request it was.
#[derive(Clone, Copy)]
pub(crate) enum WrId {
    /// Each send queue has a generation of its own. A queue pair's number is soon another's, so a late completion
    /// could otherwise retire that one's work.
    Send {
        role: Role,
        generation: u32,
        serial: u32,
    },
    Receive {
        slot: u32,
    },
    /// A receive that has no buffer, for the claim of a lease.
    Claim,
}

impl WrId {
    pub(super) const GENERATIONS: u32 = 1 << 30;

    #[inline]
    pub(super) fn id(self) -> u64 {
        match self {
            Self::Send { role, generation, serial } => {
                (role as u64) << 62 | u64::from(generation) << 32 | u64::from(serial)
            }
            Self::Receive { slot } => 2 << 62 | u64::from(slot),
            Self::Claim => 3 << 62,
        }
    }
}

/// A work completion.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Completion(ibv_wc);

impl Completion {
    #[inline]
    pub fn wr_id(&self) -> WrId {
        let (generation, index) = ((self.0.wr_id >> 32) as u32 % WrId::GENERATIONS, self.0.wr_id as u32);
        match self.0.wr_id >> 62 {
            0 => WrId::Send { role: Role::Messages, generation, serial: index },
            1 => WrId::Send { role: Role::Transfers, generation, serial: index },
            2 => WrId::Receive { slot: index },
            _ => WrId::Claim,
        }
    }

    /// The `IBV_WC` status, if it is not success.
    pub fn failure(&self) -> Option<u32> {
        (self.0.status != IBV_WC_SUCCESS).then_some(self.0.status)
    }

    pub fn qp_number(&self) -> u32 {
        self.0.qp_num
    }

    pub fn immediate(&self) -> u32 {
        u32::from_be(self.0.imm_data)
    }

    pub(super) fn length(&self) -> usize {
        self.0.byte_len as usize
    }
}

pub(crate) struct CompletionQueue {
    pub(super) queue: Owned<ibv_cq>,
    channel: Option<Owned<ibv_comp_channel>>,
    pub(super) device: Arc<Device>,
}

impl CompletionQueue {
    /// Makes a queue for `capacity` completions; without a channel, if the device will not have one.
    pub fn new(device: &Arc<Device>, capacity: usize) -> Result<Arc<Self>> {
        let (functions, context) = (device.functions, device.context.get());
        let create = |channel: Option<Owned<ibv_comp_channel>>| {
            let raw = channel.as_ref().map_or(null_mut(), Owned::get);
            // SAFETY: the context and the channel outlive the queue.
            let queue = pinning(|| unsafe {
                create!(
                    functions,
                    ibv_create_cq(context, capacity as i32, null_mut(), raw, 0),
                    ibv_destroy_cq
                )
            })?;
            let queue = Self { queue, channel, device: device.clone() };
            queue.descriptor().map_or(Ok(()), set_nonblocking).map(|()| Arc::new(queue))
        };
        // SAFETY: the context outlives the channel.
        let channel =
            unsafe { create!(functions, ibv_create_comp_channel(context), ibv_destroy_comp_channel) };
        channel.and_then(|channel| create(Some(channel))).or_else(|error| {
            tracing::debug!("{}: {error}; trying without a completion channel", device.name());
            create(None)
        })
    }

    /// Fills the front of `batch`, and returns that part.
    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut [Completion]) -> &'a [Completion] {
        let Some(poll) = self.device.operations().poll_cq else { return &[] };
        // SAFETY: the queue is alive, and `batch` has room for that many `ibv_wc`.
        let count = unsafe { poll(self.queue.get(), batch.len() as i32, batch.as_mut_ptr().cast()) };
        // A queue that cannot be polled also raises an asynchronous event, which fails its links.
        &batch[..count.max(0) as usize]
    }

    /// Becomes readable at the first completion after [`arm`](Self::arm).
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor stays open as long as the channel.
        self.channel.as_ref().map(|channel| unsafe { BorrowedFd::borrow_raw((*channel.get()).fd) })
    }

    /// Clears the descriptor and asks for the next event; false if none will come. Completions that
    /// are in the queue already raise none, so poll once more before sleeping.
    pub fn arm(&self) -> bool {
        let (Some(channel), Some(notify)) = (&self.channel, self.device.operations().req_notify_cq) else {
            return false;
        };
        let (functions, mut queue, mut context) = (self.device.functions, null_mut(), null_mut());
        // SAFETY: both objects are alive, and each event is acknowledged once.
        unsafe {
            while (functions.ibv_get_cq_event)(channel.get(), &mut queue, &mut context) == 0 {
                (functions.ibv_ack_cq_events)(queue, 1);
            }
            notify(self.queue.get(), 0) == 0
        }
    }
}
