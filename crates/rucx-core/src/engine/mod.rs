//! One worker's state: its transports, the protocol above them, and its mailbox from the service thread.
//!
//! The engine has no locks and runs none of the program's handlers. Calls start operations,
//! [`Engine::progress`] moves them on, and what has happened waits as [`Event`]s until the caller
//! takes it, with the engine no longer borrowed.

mod background;
mod blocks;
pub mod completion;
mod connections;
mod context;
mod endpoints;
mod inline;
#[cfg(test)]
mod interleavings;
mod lock;
mod locked;
mod mapping;
mod operations;
mod reports;
#[cfg(any(test, fuzzing))]
mod simulated;
mod trace;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use blocks::{BlockRange, Blocks};
pub use context::Context;
pub use endpoints::{EndpointInfo, EndpointOptions};
pub use inline::Left;
pub use locked::{Guard, Locked, Registered};
pub use mapping::Mapping;
pub use operations::Place;
pub use reports::{Report, Stage};

use self::background::Presence;
use self::connections::Connections;
use crate::buffer::{EndpointId, Outcome, Token};
use crate::connect::{Address, Signal};
use crate::memory::device;
use crate::proto::{Counters, Event, Protocol};
use crate::sys::coarse_millis;
use crate::transport::{PollScope, Transports};
use crate::{Error, ErrorKind, Result};

/// How often a sleeping worker wakes while a close waits for the kernel to deliver, an access for a mapping, or a
/// sender for memory.
const TICK_POLL: Duration = Duration::from_millis(5);

/// What a worker is made with.
#[derive(Clone, Copy, Debug)]
pub struct WorkerOptions {
    /// Active messages' data starts at a multiple of this power of two.
    pub alignment: usize,
}

impl Default for WorkerOptions {
    fn default() -> Self {
        Self { alignment: 8 }
    }
}

/// A worker. Dropping it abandons its operations: no buffer is touched afterwards.
pub struct Engine {
    // Transports go first: they wait for peers that are writing into a receive's buffer.
    transports: Transports,
    protocol: Protocol,
    connections: Connections,
    /// The unclaimed end of a pair within this worker.
    other_end: Option<EndpointId>,
    /// Somebody may be asleep on the descriptor.
    armed: bool,
    presence: Arc<Presence>,
    /// The progress thread has left events, and the program has made no progress call since.
    has_unseen_events: bool,
    /// The caller has asked to hear of some peer's death.
    watches_peers: bool,
    /// Where the time that the protocol is told starts.
    born: Instant,
    context: Context,
}

impl Engine {
    /// Makes a worker.
    pub fn new(context: &Context, options: WorkerOptions) -> Result<Self> {
        if !options.alignment.is_power_of_two() || options.alignment > 1 << 21 {
            let text = format!("an alignment of {} is not a power of two up to 2 MiB", options.alignment);
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let connections = Connections::new(context)?;
        let transports =
            Transports::new(connections.connector.doorbell(), Box::new(context.runtime().clone()))?;
        let mut protocol = Protocol::new(context.config(), context.regions().clone(), options.alignment);
        protocol.set_time(coarse_millis());
        reports::report(context, connections.connector.mailbox.worker, || Stage::Started);
        Ok(Self {
            presence: Presence::new(transports.heartbeat(), transports.poller()),
            transports,
            protocol,
            connections,
            other_end: None,
            armed: false,
            has_unseen_events: false,
            watches_peers: false,
            born: Instant::now(),
            context: context.clone(),
        })
    }

    /// The context that the worker was made from.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The number that the worker's address carries.
    pub fn id(&self) -> u64 {
        self.connections.connector.mailbox.worker
    }

    /// What peers need to connect. The first call in a context opens its sockets.
    pub fn address(&mut self) -> Result<Address> {
        self.connections.connector.address().inspect(|_| self.start_background_progress())
    }

    /// Moves operations on, without blocking. Returns whether anything happened or awaits the caller.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.finish_progress(Left::Everything)
    }

    /// Does what [`Engine::progress_fast`] has left. It is otherwise like [`Engine::progress`].
    #[inline(always)]
    pub fn finish_progress(&mut self, left: Left) -> bool {
        self.has_unseen_events = false;
        let scope = match left {
            _ if self.armed => {
                self.protocol.set_time(coarse_millis());
                PollScope::Thorough
            }
            Left::Nothing | Left::ShortAms | Left::Events | Left::Housekeeping => PollScope::AfterFastPoll,
            Left::ActiveMessages | Left::Everything => PollScope::Usual,
        };
        let moved = self.poll(scope) | self.protocol.has_work();
        // The poll may have taken a sleeper's wake-up, for something that came just too late for this call.
        if self.armed && (moved || self.transports.has_work()) {
            self.disarm();
        }
        moved
    }

    /// Like [`Engine::progress`], for a caller that is about to arm. Somebody who sleeps already is left asleep.
    #[inline]
    pub fn poll_before_sleep(&mut self) -> bool {
        !self.armed && self.progress()
    }

    /// Makes progress on behalf of a caller that is busy elsewhere. Returns whether anything moved.
    fn assist(&mut self) -> bool {
        let moved = self.poll_everything();
        self.wake_for_work();
        moved
    }

    #[inline(always)]
    fn poll(&mut self, scope: PollScope) -> bool {
        if device::is_in_use() && self.awaits_device() && !self.poll_devices() {
            return false;
        }
        let activity = self.transports.poll(&mut self.protocol, scope);
        if activity.control_event {
            self.read_mailbox();
        }
        if activity.tick {
            self.tick();
        }
        self.advance();
        if self.protocol.needs_polling() {
            self.poll_protocol();
        }
        let flushed = self.transports.flush(&mut self.protocol);
        if flushed {
            self.advance();
        }
        activity.moved | activity.control_event | flushed
    }

    #[cold]
    fn tick(&mut self) {
        self.protocol.tick(coarse_millis());
        self.context.runtime().service.make_way();
    }

    #[inline(never)]
    fn poll_protocol(&mut self) {
        self.protocol.poll(&mut self.transports, self.born.elapsed());
        self.advance();
        self.transports.poll_again_soon();
    }

    /// Moves copies on. Returns whether the links may be read: while the devices are behind, more would only pile up.
    #[cold]
    fn poll_devices(&mut self) -> bool {
        device::advance();
        self.protocol.poll_copies();
        if !device::is_behind() {
            return true;
        }
        self.advance();
        if self.transports.flush(&mut self.protocol) {
            self.advance();
        }
        false
    }

    #[inline(never)]
    fn poll_everything(&mut self) -> bool {
        self.poll(PollScope::Thorough)
    }

    #[inline(always)]
    fn advance(&mut self) {
        if self.protocol.advance(&mut self.transports) {
            self.handle_link_events();
        }
    }

    #[cold]
    fn read_mailbox(&mut self) {
        for inquiry in self.connections.read_mailbox(&mut self.protocol, &mut self.transports) {
            self.answer(inquiry);
        }
    }

    #[cold]
    fn handle_link_events(&mut self) {
        loop {
            self.connections.handle_link_events(&mut self.protocol);
            if !self.protocol.advance(&mut self.transports) {
                return;
            }
        }
    }

    /// Whether [`Engine::next_event`] has something.
    #[inline]
    pub fn has_events(&self) -> bool {
        !self.protocol.worker.common.events.is_empty()
    }

    /// How many events wait.
    pub fn backlog(&self) -> usize {
        self.protocol.worker.common.events.len()
    }

    /// Has an operation that is over reported by an event, after those that wait.
    pub fn postpone(&mut self, token: Token, result: Result<Outcome>) {
        self.protocol.events().done(token, result);
        self.wake_for_work();
    }

    /// The oldest thing that has happened.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        // The room that an active message leaves is made first, so that the event need not be moved twice.
        if self.protocol.release_next_active() && self.protocol.has_scheduled() {
            self.finish_call();
        }
        self.protocol.next_event()
    }

    /// Prepares to sleep. On `true` the descriptor becomes readable once there is work; on `false`
    /// there is work now, or a signal has come, and the caller must not sleep.
    pub fn arm(&mut self) -> bool {
        self.armed = false;
        let signalled = self.connections.connector.doorbell().reset();
        if signalled || self.has_work() {
            self.stay_awake();
            return false;
        }
        self.transports.prepare_to_sleep(&mut self.protocol);
        if self.poll_everything() || self.has_work() {
            self.stay_awake();
            return false;
        }
        if let Some(limit) = self.longest_sleep() {
            self.wake_at(Instant::now() + limit);
        }
        self.armed = true;
        self.presence.note_armed();
        true
    }

    /// When a timer must end a sleep, since the descriptor will not tell of all that the worker waits for.
    fn longest_sleep(&self) -> Option<Duration> {
        let tick = self.protocol.awaits_tick().then_some(TICK_POLL);
        tick.into_iter().chain(self.transports.longest_sleep()).min()
    }

    fn stay_awake(&mut self) {
        self.transports.stay_awake();
        self.presence.note_awake();
    }

    /// A handle by which any thread can end a sleep, with no lock.
    pub fn signal(&self) -> Signal {
        self.connections.connector.signal()
    }

    /// Asks for an [`Event::Alarm`] at `time`, which also ends a sleep. Only the earliest time that
    /// was asked for is kept, so ask again after each alarm.
    pub fn wake_at(&mut self, time: Instant) {
        self.connections.connector.set_alarm(time);
    }

    /// Totals over all the endpoints that the worker has had, and the depths of its queues.
    pub fn counters(&self) -> Counters {
        self.protocol.counters()
    }

    fn has_work(&self) -> bool {
        self.has_events() || self.has_transfers_to_move()
    }

    /// Whether something would be left undone by a sleep on the descriptor.
    fn has_transfers_to_move(&self) -> bool {
        self.protocol.has_scheduled()
            || self.protocol.has_work_for_next_poll()
            || self.transports.has_work()
            || (device::is_in_use() && self.awaits_device())
    }

    #[inline(always)]
    fn awaits_device(&self) -> bool {
        !self.protocol.worker.common.copies.is_idle() || device::is_behind()
    }

    /// Sends what a call has queued, and wakes a sleeper if the call left work behind.
    #[inline]
    fn finish_call(&mut self) {
        self.advance();
        self.wake_for_work();
    }

    #[inline(always)]
    fn wake_for_work(&mut self) {
        if self.armed {
            self.disarm_if_there_is_work();
        }
    }

    #[cold]
    fn disarm_if_there_is_work(&mut self) {
        if self.has_work() {
            self.disarm();
        }
    }

    #[cold]
    fn disarm(&mut self) {
        self.armed = false;
        self.stay_awake();
        self.connections.connector.doorbell().wake();
    }
}

/// The descriptor to sleep on after [`Engine::arm`]. It lives as long as the engine.
impl AsFd for Engine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.transports.as_fd()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            self.report_end();
        }
    }
}
