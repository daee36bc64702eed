//! What differs between RC and UD. A backend knows its link ends by their keys.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Closed, Event, LinkAddress, Message, Transfer};
use crate::Result;
use crate::queue::{Completion, CompletionQueue};

pub(super) trait Backend: Send {
    fn completions(&self) -> &Arc<CompletionQueue>;
    /// Makes an end, and returns the number of the queue pair that it receives on.
    fn open(&mut self, key: u64) -> Result<u32>;
    fn connect(&mut self, key: u64, peer: &LinkAddress, second: bool, timeout: Duration) -> Result<()>;

    /// Whether `stage` may be called. If not, the end is queued in `ready` when that may have changed.
    fn is_writable(&mut self, key: u64) -> bool;
    fn stage(&mut self, key: u64, length: usize, fill: &mut dyn FnMut(&mut [u8]));
    fn post(&mut self, key: u64);
    fn transfer(&mut self, key: u64, transfer: Transfer);
    /// Has the peer acknowledge what was sent, soon. With `again`, it has been asked before.
    fn request_ack(&mut self, key: u64, again: bool);
    /// Whether a peer has begun to read each leased buffer, by its number.
    fn leases(&mut self) -> Option<&mut FxHashMap<u32, bool>> {
        None
    }
    /// Has an end send its own address as a connection request, until its peer answers.
    fn request_connection(&mut self, _key: u64, _own: LinkAddress) {}
    /// Takes the address in a connection request.
    fn take_request(&mut self) -> Option<LinkAddress> {
        None
    }

    fn handle_completions(&mut self, completions: &[Completion]);
    /// Runs the short timers; on a `sweep`, some ten times a second, every end's. The completion
    /// queue has just been emptied.
    fn handle_time(&mut self, now: Instant, sweep: bool);
    /// Whether `handle_time` should be called again within milliseconds.
    fn has_short_timer(&self) -> bool;

    /// The ends that may have something to report.
    fn ready(&mut self) -> &mut KeyQueue;
    /// Takes an end's next message or finished transfer.
    fn poll(&mut self, key: u64) -> Option<Event>;
    fn recycle(&mut self, message: Message);
    fn state(&self, key: u64) -> State;

    /// Stops an end's transfers, and tells its peer that nothing more will come.
    fn finish(&mut self, key: u64);
    /// Stops an end altogether. What has arrived can still be polled.
    fn end(&mut self, key: u64, cause: Closed);
    fn remove(&mut self, key: u64);
}

/// How far an end's messages have got.
pub(super) enum State {
    /// Some may not have arrived.
    Sending,
    /// All have arrived, but our `Fin` may not have.
    Delivered,
    /// Nothing is on its way.
    Drained,
    Ended(Closed),
}

/// A queue of keys, each at most once.
#[derive(Default)]
pub(super) struct KeyQueue {
    order: VecDeque<u64>,
    members: FxHashSet<u64>,
}

impl KeyQueue {
    #[inline]
    pub fn push(&mut self, key: u64) {
        if self.members.insert(key) {
            self.order.push_back(key);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<u64> {
        self.order.pop_front().inspect(|key| _ = self.members.remove(key))
    }
}

impl std::ops::Deref for KeyQueue {
    type Target = VecDeque<u64>;

    #[inline]
    fn deref(&self) -> &VecDeque<u64> {
        &self.order
    }
}
