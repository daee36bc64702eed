//! Whether a neighbour is still there, and whether it had read everything before it went.
//!
//! A ring takes records just as well when its reader is dead, so success needs this to be true.

use std::sync::atomic::Ordering::Acquire;

use super::Shm;
use super::guest::CLOSED;
use super::link::Peer;
use crate::transport::{carries_data, poller};

impl Shm {
    #[inline]
    pub fn has_hung_up(&self, index: usize) -> bool {
        let link = &self.links[index];
        let Peer::ShmPeer { neighbour, .. } = &link.peer else { return false };
        // Every flush asks. A death shows in the liveness futex and a close in the epoch, without a system call.
        let is_there = link.reach().is_some() && neighbour.outgoing.epoch().load(Acquire) != CLOSED;
        !is_there && poller::has_hung_up(&neighbour.initiator.socket)
    }

    /// Whether the neighbour's service thread has yet to decide whether we may copy to its regions. It does so at the
    /// end of its side of the handshake, which may be later than ours.
    pub fn awaits_admission(&self, index: usize) -> bool {
        let link = &self.links[index];
        link.writer.half.decided().load(Acquire) == 0 && link.reach().is_some()
    }

    /// A living neighbour has whatever is in the ring.
    pub fn has_delivered_data(&self, index: usize) -> bool {
        let link = &self.links[index];
        let mut unread = link.writer.unread_kinds().chain(link.reply_slot.unread_kind(&link.writer.half));
        !(self.has_hung_up(index) && unread.any(carries_data))
    }
}
