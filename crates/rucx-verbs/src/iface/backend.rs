//! What differs between RC and UD in carrying messages. A backend knows its link ends by their keys.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::jobs::Jobs;
use super::{Closed, LinkAddress, Message};
use crate::queue::{Completion, Destination, QueuePair, RemoteParams};

/// What an end sends on. It is made without the iface's lock.
pub(super) enum Route {
    /// A connected queue pair, and whether the peer has connected its own already.
    Connection(QueuePair, bool),
    /// The peer's queue pair, and its name for the link.
    Datagrams(Destination, u64),
}

pub(super) trait Backend: Send {
    /// Makes an end, from the backend's own kind of route.
    fn connect(&mut self, key: u64, route: Route, remote: RemoteParams);
    fn set_timeout(&mut self, key: u64, timeout: Duration);

    /// Whether `stage` may be called. If not, the end is queued in `ready` when that may have changed.
    fn is_writable(&mut self, key: u64) -> bool;
    fn stage(&mut self, key: u64, length: usize, fill: &mut dyn FnMut(&mut [u8]));
    fn post(&mut self, key: u64);
    /// Has the peer acknowledge what was sent, soon. With `again`, it has been asked before.
    fn request_ack(&mut self, key: u64, again: bool);
    /// Sends a word about the link's channels. The peer's iface takes it without its worker.
    fn signal(&mut self, key: u64, word: u32);
    /// Takes such a word that has arrived, with its end's key.
    fn poll_signal(&mut self) -> Option<(u64, u32)>;
    /// Has an end send its own address as a connection request, until its peer answers.
    fn request_connection(&mut self, _key: u64, _own: LinkAddress) {}
    /// Takes the address in a connection request.
    fn take_request(&mut self) -> Option<LinkAddress> {
        None
    }

    /// Acts on those of the completions that are about messages.
    fn handle_completions(&mut self, completions: &[Completion]);
    /// Runs the short timers, and on a `sweep` every end's. That comes some ten times a second, with the time since the
    /// last. The completion queue has just been emptied.
    fn handle_time(&mut self, now: Instant, sweep: Option<Duration>, jobs: &mut Jobs);
    /// Whether `handle_time` should be called again within milliseconds.
    fn has_short_timer(&self) -> bool;

    /// The ends that may have something to report.
    fn ready(&mut self) -> &mut KeyQueue;
    /// Takes an end's next message.
    fn poll(&mut self, key: u64) -> Option<Message>;
    fn recycle(&mut self, message: Message);
    fn state(&self, key: u64) -> State;

    /// Tells an end's peer that nothing more will come, unless it has been told.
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
