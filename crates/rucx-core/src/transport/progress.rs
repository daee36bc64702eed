//! Polling all transports, each as often as its traffic earns.
//!
//! A system call costs as much as many messages in shared memory, so the busier a fast transport is, the less often
//! `epoll` is asked. It is still asked at every tick of the coarse clock, which bounds a quiet link's latency.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::{LinkId, Poller, Receiver, Transport, Transports};
use crate::sys::coarse_millis;

/// While at most memory is polled, how many progress calls pass between reads of the clock.
const CLOCK_STRIDE: u32 = 32;
const TRIM_MILLIS: u64 = 1000;

/// How a transport finds its next record. The one that is last in this order sets the worker's schedule.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Polling {
    /// It expects none.
    Idle,
    /// In [`Transport::poll_memory`].
    Memory,
    /// In [`Transport::poll_io`], with no system call.
    Device,
    /// In [`Transport::poll_io`], with one.
    Socket,
    /// Through the poller.
    Epoll,
}

impl Polling {
    /// How many rounds of [`Transport::poll_io`] pass between calls of `epoll`. It is a power of two.
    fn epoll_stride(self) -> u32 {
        match self {
            Self::Memory | Self::Device => 32,
            Self::Socket => 16,
            Self::Idle | Self::Epoll => 1,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PollScope {
    /// As usual, but for the links that a fast poll has just read. What it has left there is cheaper to take once its
    /// receives are posted.
    AfterFastPoll,
    /// Quiet sockets may be left for a later call.
    Usual,
    Thorough,
}

/// What a poll found.
#[derive(Default)]
pub(crate) struct Activity {
    pub moved: bool,
    /// The service thread has posted an event to the worker's mailbox.
    pub control_event: bool,
    /// The coarse clock has ticked, which it does every few milliseconds.
    pub tick: bool,
}

pub(super) struct Schedule {
    /// Progress calls until the next round of [`Transport::poll_io`]. It is at least 1 between calls.
    countdown: u32,
    rounds: u32,
    /// Set in each such round, for another thread to see that somebody polls.
    heartbeat: Arc<AtomicBool>,
    ticked_at: u64,
    trimmed_at: u64,
}

impl Schedule {
    pub fn new() -> Self {
        let now = coarse_millis();
        Self { countdown: 1, rounds: 0, heartbeat: Arc::default(), ticked_at: now, trimmed_at: now }
    }
}

/// Whether a method returns true for any transport.
macro_rules! any_transport {
    ($transports:expr, $method:ident) => {{
        let mut found = false;
        each_transport!($transports, |transport| found = found || transport.$method());
        found
    }};
}

impl Transports {
    /// Delivers what has arrived.
    #[inline(always)]
    pub fn poll(&mut self, receiver: &mut impl Receiver, scope: PollScope) -> Activity {
        let (mut moved, mut control_event) = (false, false);
        each_transport!(self, |transport| {
            let found = transport.poll_memory(receiver, scope == PollScope::AfterFastPoll);
            moved |= found.moved;
            control_event |= found.control_event;
        });
        if moved {
            // The program may be busy with these messages for so long that its next round of I/O would come too late.
            self.schedule.heartbeat.store(true, Relaxed);
        }
        self.schedule.countdown -= 1;
        if self.schedule.countdown > 0 && scope != PollScope::Thorough {
            return Activity { moved, control_event, tick: false };
        }
        let (more, tick) = self.poll_io(receiver, scope == PollScope::Thorough);
        Activity { moved: moved | more, control_event, tick }
    }

    /// A flag that polling sets, at least once in [`CLOCK_STRIDE`] calls.
    pub fn heartbeat(&self) -> Arc<AtomicBool> {
        self.schedule.heartbeat.clone()
    }

    /// The descriptor, as a handle that may outlive the worker.
    pub fn poller(&self) -> Poller {
        self.poller.clone()
    }

    /// Makes the next progress call a full one.
    pub fn poll_again_soon(&mut self) {
        self.schedule.countdown = 1;
    }

    /// Whether [`Transports::poll_fast`] may stand in for this call's poll. If so, it counts as one.
    #[inline(always)]
    pub fn try_skip_poll(&mut self) -> bool {
        let may_skip = self.schedule.countdown > 1
            && !any_transport!(self, needs_flush)
            && !any_transport!(self, needs_full_poll);
        if may_skip {
            self.schedule.countdown -= 1;
        }
        may_skip
    }

    /// Returns whether anything moved, and whether the clock did.
    #[inline(never)]
    fn poll_io(&mut self, receiver: &mut impl Receiver, is_thorough: bool) -> (bool, bool) {
        let (mut moved, mut beside_memory) = (false, false);
        each_transport!(self, |transport| beside_memory |= transport.polling() == Polling::Memory);
        each_transport!(self, |transport| moved |= transport.poll_io(receiver, beside_memory));
        self.schedule.heartbeat.store(true, Relaxed);
        let now = coarse_millis();
        let tick = std::mem::replace(&mut self.schedule.ticked_at, now) != now;
        self.schedule.rounds = self.schedule.rounds.wrapping_add(1);
        let is_epoll_due = any_transport!(self, receives_through_poller)
            && self.schedule.rounds & (self.polling().epoll_stride() - 1) == 0;
        if is_thorough || tick || is_epoll_due {
            self.poller.poll(|link, is_readable| {
                moved |= dispatch!(self, link, handle_ready(is_readable, receiver))
            });
        }
        if now - self.schedule.trimmed_at >= TRIM_MILLIS {
            self.schedule.trimmed_at = now;
            each_transport!(self, |transport| transport.trim());
        }
        let may_skip_rounds = match self.polling() {
            Polling::Memory => true,
            // Open MPI polls its worker for windows beside the one for messages. A rare caller must not wait for many calls.
            Polling::Idle => !tick && !any_transport!(self, receives_through_poller),
            _ => false,
        };
        self.schedule.countdown = if may_skip_rounds { CLOCK_STRIDE } else { 1 };
        (moved, tick)
    }

    #[inline]
    fn polling(&self) -> Polling {
        let mut polling = Polling::Idle;
        each_transport!(self, |transport| polling = polling.max(transport.polling()));
        polling
    }

    /// Writes what the links have gathered, and returns whether anybody was waiting for that.
    #[inline(always)]
    pub fn flush(&mut self, receiver: &mut impl Receiver) -> bool {
        any_transport!(self, needs_flush) && self.flush_links(receiver)
    }

    /// Whether some link has gathered what [`Transports::flush`] would write.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        any_transport!(self, needs_flush)
    }

    #[inline(never)]
    fn flush_links(&mut self, receiver: &mut impl Receiver) -> bool {
        // Whoever writes to a socket expects a reply on it.
        self.poll_again_soon();
        let mut moved = false;
        each_transport!(self, |transport| moved |= transport.flush(receiver));
        moved
    }

    /// Whether a sleeping worker would leave something undone.
    pub fn has_work(&self) -> bool {
        any_transport!(self, has_work)
    }

    /// From now on every arrival makes the descriptor readable. The caller must poll once more.
    pub fn prepare_to_sleep(&mut self, receiver: &mut impl Receiver) {
        each_transport!(self, |transport| transport.prepare_to_sleep(receiver));
    }

    /// See [`Transport::longest_sleep`].
    pub fn longest_sleep(&self) -> Option<Duration> {
        let mut limit = None;
        each_transport!(self, |transport| limit = limit.into_iter().chain(transport.longest_sleep()).min());
        limit
    }

    pub fn stay_awake(&self) {
        each_transport!(self, |transport| transport.stay_awake());
    }
}

impl AsFd for Transports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
