//! The receive buffers that all of an iface's connections share, and how many are promised to each.
//!
//! A peer gets a credit only for a buffer that is there, so no sender meets a receiver that is not ready, however many
//! send at once. The pool grows with the number of links, and with their traffic.

use std::sync::Arc;

use crate::memory::Buffer;
use crate::queue::{Completion, ReceiveBuffers, SharedReceiveQueue};

/// The window that every link has, the one that it starts with while buffers are plentiful, and the widest.
pub(super) const MIN_WINDOW: u32 = 8;
const USUAL_WINDOW: u32 = 32;
const MAX_WINDOW: u32 = 128;
/// The buffers for a link's sends that cost no credit.
const CONTROLS: u32 = 4;
/// The buffers that are being read, or wait to be posted in a batch.
const SLACK: usize = 32;

pub(super) struct Pool {
    buffers: ReceiveBuffers,
    queue: Arc<SharedReceiveQueue>,
    promised: usize,
}

impl Pool {
    pub fn new(buffers: ReceiveBuffers, queue: Arc<SharedReceiveQueue>) -> Self {
        Self { buffers, queue, promised: SLACK }
    }

    /// Returns the window of a new link.
    pub fn admit(&mut self) -> u32 {
        self.promised += (MIN_WINDOW + CONTROLS) as usize;
        self.buffers.grow_to(self.promised);
        self.refill();
        let has_plenty = self.promised + MAX_WINDOW as usize <= self.buffers.len();
        self.widen(MIN_WINDOW, if has_plenty { MAX_WINDOW } else { USUAL_WINDOW })
    }

    /// Returns the window `wanted` in place of `window`, if that can be had. Most of the limit is kept for links to come.
    pub fn widen(&mut self, window: u32, wanted: u32) -> u32 {
        let wanted = wanted.min(MAX_WINDOW);
        let promised = self.promised + (wanted - window) as usize;
        if promised > self.buffers.limit() / 3 || !self.buffers.grow_to(promised) {
            return window;
        }
        self.promised = promised;
        self.refill();
        wanted
    }

    /// A link with this window has gone.
    pub fn dismiss(&mut self, window: u32) {
        self.promised -= (window + CONTROLS) as usize;
    }

    /// Whether there are too many links for each to have the smallest window.
    pub fn is_overcommitted(&self) -> bool {
        self.promised > self.buffers.len()
    }

    /// Whether the device has few buffers left.
    pub fn is_low(&self) -> bool {
        self.buffers.is_low()
    }

    #[inline]
    pub fn take(&mut self, slot: u32, completion: &Completion) -> Option<Buffer> {
        self.buffers.take(slot, completion)
    }

    #[inline]
    pub fn release(&mut self, buffer: Buffer) {
        self.buffers.release(buffer);
        self.refill();
    }

    #[inline]
    fn refill(&mut self) {
        // A failed post leaves the buffers spare, for the next time.
        _ = self.buffers.refill(&*self.queue);
    }
}
