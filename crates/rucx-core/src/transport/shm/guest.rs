//! A neighbour as the owner of some memory sees it: one that copies there by itself, and must be shut out again.
//!
//! The neighbour says what it is about to copy, and then checks that it may. The owner withdraws that right, and
//! then looks at what the neighbour has said. Each stores before it loads, so one of them sees the other. If a call
//! is announced, the owner revokes its [list](crate::sys::process::List), which fails a call that has not begun. One
//! that has begun cannot be stopped halfway, so the owner waits only while the thread may be inside it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::runtime::Handle;

use super::neighbour::Visit;
use super::segment::Half;
use crate::memory::DirectPeer;
use crate::sys::fork::Descriptor;
use crate::sys::process::Process;

/// The epoch of an owner whose regions are not open to the neighbour's own copies.
pub(super) const CLOSED: u64 = 0;
/// Stands in for a region's id while a sender writes chunks of messages.
pub(super) const HELPING: u64 = u64::MAX;

/// The longest time between two looks at a neighbour that is waited for.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(8);

pub(crate) struct CmaInitiator {
    /// The half that the neighbour writes.
    pub(super) half: Half,
    /// Carries wake-ups, and hangs up when the neighbour has made its last copy.
    pub(super) socket: Descriptor,
    /// The context's service thread.
    pub(super) service: Handle,
    /// Present if we could tell that it is stopped. Otherwise it is never let in.
    process: Option<Process>,
}

impl CmaInitiator {
    pub(super) fn new(half: Half, socket: Descriptor, service: Handle) -> Self {
        let process = Process::behind(&socket).filter(|process| process.can_be_watched());
        Self { half, socket, service, process }
    }

    pub(super) fn may_enter(&self) -> bool {
        self.process.is_some()
    }

    /// Opens our regions to the neighbour's own copies, if it could be shut out again.
    pub fn admit(&self, epoch: u64) {
        if self.may_enter() {
            self.half.epoch().store(epoch, SeqCst);
        } else {
            tracing::debug!("/proc does not show a neighbour, so it writes to this process through the ring");
        }
        self.half.decided().store(1, SeqCst);
    }

    /// Has the neighbour check its keys again, unless it is shut out altogether.
    pub fn announce_epoch(&self, epoch: u64) {
        let _ = self.half.epoch().fetch_update(SeqCst, SeqCst, |old| (old != CLOSED).then_some(epoch));
    }

    /// Whether the neighbour has announced any copy.
    pub(super) fn is_inside(&self) -> bool {
        self.half.visiting().load(SeqCst) != 0 || self.half.gpu_visit().load(SeqCst) != 0
    }

    /// Whether the neighbour's thread may be inside the call that it announced last.
    pub(super) fn may_be_copying(&self) -> bool {
        let thread = self.half.visitor().load(SeqCst);
        self.process.is_some_and(|process| process.may_be_copying(thread))
            && !self.hangs_up_within(Duration::ZERO)
    }

    /// Returns whether no call for `subject`, a region's id or [`HELPING`], can copy any more. The right to begin
    /// another must have been withdrawn.
    pub(super) fn try_expel(&self, subject: u64) -> bool {
        if self.half.visiting().load(SeqCst) != subject {
            return true;
        }
        self.half.list().revoke();
        !self.may_be_copying()
    }

    /// Waits until the neighbour can no longer copy for `subject`, under the same condition.
    pub fn expel(&self, subject: u64) {
        let is_stopped = || self.process.is_none_or(Process::is_stopped);
        let mut pause = Duration::ZERO;
        while !(self.try_expel(subject) && Visit::try_expel(&self.half, subject, is_stopped)) {
            pause = (pause * 2).clamp(Duration::from_micros(10), LONGEST_PAUSE);
            if self.hangs_up_within(pause) {
                return;
            }
        }
    }

    pub(super) fn hangs_up_within(&self, time: Duration) -> bool {
        let time = Timespec { tv_sec: 0, tv_nsec: time.subsec_nanos().into() };
        rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Some(&time)) == Ok(1)
    }
}

impl DirectPeer for CmaInitiator {
    fn admit(&self, epoch: u64) {
        Self::admit(self, epoch);
    }

    fn announce_epoch(&self, epoch: u64) {
        Self::announce_epoch(self, epoch);
    }

    fn expel(&self, region: u64) {
        Self::expel(self, region);
    }
}
