//! A peer that copies to and from our memory by itself, and how its access is revoked.
//!
//! The peer announces what it is about to copy, and then checks that it may. We withdraw that right, and then read
//! what the peer has announced. Each stores before it loads, so one of us sees the other. If a call is announced, we
//! revoke its [list](crate::sys::process::List), which fails a call that has not begun. One that has begun cannot be
//! stopped halfway, so we wait only while the thread may be inside it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::runtime::Handle;

use crate::memory::DirectPeer;
use crate::transport::poller::hangs_up_within;
use crate::transport::shm::PeerWorker;
use crate::transport::shm::segment::Half;

/// The epoch of a target whose regions are not open to the peer's own copies.
pub(crate) const CLOSED: u64 = 0;
/// Stands in for a region's id while a sender writes chunks of messages.
pub(crate) const ASSISTING: u64 = u64::MAX;
/// The longest time between two checks of a peer that is waited for.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(8);

pub(crate) struct CmaInitiator {
    /// The half that the peer writes.
    pub half: Half,
    pub worker: Arc<PeerWorker>,
    /// The context's service thread.
    pub service: Handle,
}

impl CmaInitiator {
    pub(super) fn new(half: Half, worker: Arc<PeerWorker>) -> Self {
        Self { half, worker, service: Handle::current() }
    }

    /// Whether the peer has closed the link, after its last record and its last copy.
    pub fn has_closed(&self) -> bool {
        self.half.closed.load(SeqCst) != 0
    }

    /// Whether it has done that or has died, now or within a time below a second.
    pub fn hangs_up_within(&self, time: Duration) -> bool {
        self.has_closed() || hangs_up_within(&*self.worker, time)
    }

    pub(super) fn is_trusted_to_write(&self) -> bool {
        self.worker.context.watchable_process.is_some()
    }

    pub(super) fn has_announced_copy(&self) -> bool {
        self.half.call_subject.load(SeqCst) != 0
    }

    /// Whether the peer's thread may be inside the call that it announced last.
    pub(super) fn may_be_copying(&self) -> bool {
        let thread = self.half.call_thread.load(SeqCst);
        self.worker.context.watchable_process.is_some_and(|process| process.may_be_copying(thread))
            && !self.hangs_up_within(Duration::ZERO)
    }

    /// Returns whether no call for `subject`, a region's id or [`ASSISTING`], can copy any more. The right to begin
    /// another must have been withdrawn.
    pub fn try_revoke(&self, subject: u64) -> bool {
        if self.half.call_subject.load(SeqCst) != subject {
            return true;
        }
        self.half.list().revoke();
        !self.may_be_copying()
    }
}

impl DirectPeer for CmaInitiator {
    fn admit(&self, epoch: u64) {
        if self.is_trusted_to_write() {
            self.half.epoch.store(epoch, SeqCst);
        } else {
            tracing::debug!("/proc does not show a peer, so it writes to this process through the ring");
        }
        self.half.decided.store(1, SeqCst);
    }

    fn announce_epoch(&self, epoch: u64) {
        let _ = self.half.epoch.fetch_update(SeqCst, SeqCst, |old| (old != CLOSED).then_some(epoch));
    }

    fn revoke(&self, subject: u64) {
        let mut pause = Duration::ZERO;
        while !self.try_revoke(subject) {
            pause = (pause * 2).clamp(Duration::from_micros(10), LONGEST_PAUSE);
            if self.hangs_up_within(pause) {
                return;
            }
        }
    }
}
