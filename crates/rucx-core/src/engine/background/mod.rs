//! Background progress: a thread of the context moves a worker's transfers on while its program makes no call.
//!
//! The thread [samples](presence) each worker. When one has not been polled for a whole interval, it takes the
//! worker's lock, polls until nothing moves, and sleeps on the worker's descriptor. The program's next call takes the
//! lock back, bias and all. Events stay queued for that call, and so does whatever needs the program's code.

mod presence;
mod thread;
mod watch;

use std::time::Duration;

pub(super) use self::presence::Presence;
pub(super) use self::thread::ProgressThread;
use super::{Engine, Event};
use crate::Result;
use crate::buffer::{Started, Token, forbid_callbacks};
use crate::sys::coarse_millis;

/// The most polls in one turn, after which the context's other workers get theirs.
const POLLS_PER_TURN: usize = 32;
/// How soon the thread looks again at work that no descriptor will tell of, such as a device's copy. Spinning for
/// that would take the core from the program.
const RETRY: Duration = Duration::from_micros(50);

/// A transfer of this many bytes takes so long that some extra samples cost it nothing.
const LONG_TRANSFER: usize = 8 << 20;

/// How a turn of the progress thread has left a worker.
pub(super) struct Turn {
    moved: bool,
    /// When the next turn is due, if the worker's descriptor does not become readable before.
    next: Option<Duration>,
}

/// A worker, as the progress thread sees it.
pub(super) trait Attend: Send + Sync {
    /// Takes a turn, unless the program is using the worker or wants to.
    fn attend(&self) -> Option<Turn>;
}

impl Engine {
    /// Has the progress thread watch this worker from now on. Until it can have peers, there is nothing to move.
    pub(super) fn start_background_progress(&mut self) {
        if self.context.config().background_progress && !self.context.is_inherited() {
            self.presence.register(self.context.progress_thread());
        }
    }

    /// Programs start long transfers in order to compute meanwhile, and should lose none of that time to the sampling.
    #[inline]
    pub(super) fn note_transfer(&self, length: usize) {
        if length >= LONG_TRANSFER {
            self.presence.hurry();
        }
    }

    /// One turn of the progress thread, which ends early once the lock `is_wanted`.
    pub(super) fn progress_in_background(&mut self, is_wanted: impl Fn() -> bool) -> Turn {
        self.protocol.set_time(coarse_millis());
        let (events, bytes) = (self.backlog(), self.protocol.worker.common.bytes_moved);
        let mut dropped = std::mem::take(&mut self.protocol.worker.common.set_aside.dropped);
        let turn = forbid_callbacks(&mut dropped, || self.take_turn(is_wanted));
        let common = &mut self.protocol.worker.common;
        common.set_aside.dropped = dropped;
        self.protocol.retired.background_bytes += common.bytes_moved.wrapping_sub(bytes);
        self.protocol.retired.background_events += (common.events.len() - events) as u64;

        // A program that has looked for a message, and then sleeps, must hear of one that came in between. An event
        // makes its `arm` fail, or ends its sleep.
        let has_news = turn.moved || common.bytes_moved != bytes || !common.set_aside.is_empty();
        if has_news && common.events.is_empty() {
            common.events.push(Event::Alarm);
        }
        self.has_unseen_events = self.has_events();
        if self.armed && self.has_events() {
            self.armed = false;
            self.connections.connector.doorbell().wake();
        }
        self.presence.note_attended();
        turn
    }

    fn take_turn(&mut self, is_wanted: impl Fn() -> bool) -> Turn {
        let mut moved = false;
        for _ in 0..POLLS_PER_TURN {
            if self.poll_everything() {
                // While the thread polls, peers need make no system call to wake it.
                self.transports.stay_awake();
            } else if self.has_transfers_to_move() {
                return Turn { moved, next: Some(RETRY) };
            } else {
                self.transports.prepare_to_sleep(&mut self.protocol);
                if !self.poll_everything() {
                    let next = if self.has_transfers_to_move() { Some(RETRY) } else { self.longest_sleep() };
                    return Turn { moved, next };
                }
            }
            moved = true;
            if is_wanted() {
                break;
            }
        }
        Turn { moved, next: Some(Duration::ZERO) }
    }

    /// Holds back the end of a receive whose message the progress thread may have taken in. Without that thread, the
    /// handlers and callbacks for all that came before the message would have run first.
    #[inline]
    pub(super) fn after_unseen_events(&mut self, started: Result<Started>, token: Token) -> Result<Started> {
        match started {
            Ok(Started::Done(outcome)) if self.has_unseen_events => {
                self.postpone(token, Ok(outcome));
                Ok(Started::Pending)
            }
            started => started,
        }
    }

    /// Begins the program's first call after a turn of the progress thread.
    #[cold]
    pub(super) fn take_back(&mut self) {
        // Nobody may have polled for long, and this call's operation must not seem that old.
        self.protocol.set_time(coarse_millis());
        if !self.armed {
            self.transports.stay_awake();
        }
        self.presence.note_awake();
        self.protocol.resume_set_aside();
        self.finish_call();
    }
}
