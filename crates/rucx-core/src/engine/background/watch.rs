//! When the progress thread looks at one worker, and when it takes over.
//!
//! Each sample and each takeover costs the program some microseconds of a core. So the interval is short only while
//! takeovers move something, and grows while the program polls for itself.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};

use super::{Presence, Turn};

pub(super) const SHORTEST_INTERVAL: Duration = Duration::from_micros(200);
const LONGEST_INTERVAL: Duration = Duration::from_millis(4);
/// Joining the set makes the kernel walk all of the worker's descriptors under one lock for the whole host, and being in it
/// costs each arrival a little. So the descriptor leaves only once the program has polled through this many samples.
const HEARTBEATS_TO_LEAVE: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Sampling,
    /// The program seems to be asleep on the descriptor. It gets the first chance when that becomes readable.
    StandingBy,
    /// The thread has taken over, and has `moved` something since or not.
    Attending {
        moved: bool,
    },
}

pub(super) struct Watch {
    pub presence: Arc<Presence>,
    /// The descriptor has become readable since the last step.
    pub is_ready: bool,
    mode: Mode,
    due: Option<Instant>,
    interval: Duration,
    is_in_set: bool,
    /// How many samples have found the program polling, since the descriptor was last needed.
    heartbeats: u32,
}

impl Watch {
    pub fn new(presence: Arc<Presence>) -> Self {
        Self {
            presence,
            is_ready: false,
            mode: Mode::Sampling,
            // The program is still setting the worker up, and a takeover would only be in its way.
            due: Some(Instant::now() + LONGEST_INTERVAL),
            interval: LONGEST_INTERVAL,
            is_in_set: false,
            heartbeats: 0,
        }
    }

    /// Whether the worker has asked for samples again.
    pub fn is_recalled(&self) -> bool {
        self.mode != Mode::Sampling && !self.presence.is_watched()
    }

    /// Does what is due, and returns when the next step is. The descriptor joins `set` under `key` while it is needed.
    pub fn step(&mut self, set: BorrowedFd<'_>, key: u64) -> Option<Instant> {
        let (before, is_ready) = (self.mode, std::mem::take(&mut self.is_ready));
        if self.presence.take_hurry() {
            self.interval = SHORTEST_INTERVAL;
            self.due = self.due.map(|_| Instant::now());
        }
        let is_due = self.due.is_some_and(|due| due <= Instant::now());
        match self.mode {
            _ if self.is_recalled() => self.sample_again(),
            Mode::Sampling if is_due => self.sample(),
            Mode::StandingBy if is_ready => self.sample_again(),
            Mode::Attending { .. } if is_ready || is_due => self.attend(),
            _ => {}
        }
        if before != Mode::Sampling && self.mode == Mode::Sampling {
            // It would wake the thread for each message of a program that polls.
            let _ = epoll::modify(set, &*self.presence, EventData::new_u64(key), EventFlags::empty());
        } else if before == Mode::Sampling && self.mode != Mode::Sampling && self.listen(set, key).is_err() {
            // The kernel is short of memory or of watches. Samples then have to do.
            self.interval = LONGEST_INTERVAL;
            self.sample_again();
        } else if self.is_in_set && self.heartbeats >= HEARTBEATS_TO_LEAVE {
            self.is_in_set = epoll::delete(set, &*self.presence).is_err();
        }
        self.due
    }

    fn listen(&mut self, set: BorrowedFd<'_>, key: u64) -> rustix::io::Result<()> {
        // The descriptor stays readable until the program has heard of what the thread has done, hence the edge.
        let (data, flags) = (EventData::new_u64(key), EventFlags::IN | EventFlags::ET);
        self.heartbeats = 0;
        if self.is_in_set {
            return epoll::modify(set, &*self.presence, data, flags);
        }
        epoll::add(set, &*self.presence, data, flags).map(|()| self.is_in_set = true)
    }

    fn sample(&mut self) {
        if self.presence.take_heartbeat() {
            self.heartbeats = self.heartbeats.saturating_add(1);
            self.interval = (self.interval + self.interval / 4).min(LONGEST_INTERVAL);
            self.due = Some(Instant::now() + self.interval);
        } else if self.presence.watch_if_armed() {
            (self.mode, self.due) = (Mode::StandingBy, None);
        } else {
            self.attend();
        }
    }

    fn attend(&mut self) {
        let Some(Turn { moved, next }) = self.presence.attend() else { return self.sample_again() };
        self.mode = Mode::Attending { moved: moved || self.mode == Mode::Attending { moved: true } };
        self.due = next.map(|delay| Instant::now() + delay);
    }

    fn sample_again(&mut self) {
        self.interval = match self.mode {
            Mode::Attending { moved: true } => SHORTEST_INTERVAL,
            Mode::Attending { moved: false } | Mode::Sampling => (self.interval * 2).min(LONGEST_INTERVAL),
            Mode::StandingBy => self.interval,
        };
        self.presence.stop_watching();
        self.presence.take_heartbeat();
        (self.mode, self.due) = (Mode::Sampling, Some(Instant::now() + self.interval));
    }
}
