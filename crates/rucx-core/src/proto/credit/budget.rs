//! What a worker holds for its peers that the program has not asked for, against `MAX_UNEXPECTED`.
//!
//! An endpoint that finds no room is remembered, and is scheduled again once a quarter has been given back.

use foldhash::HashSet;

use super::window::Windows;
use super::{Account, OVERHEAD};
use crate::buffer::{EndpointId, can_spare, room_under_limits};

/// However low the limit, active messages that wait for the next progress call, and unmatched RTSs, get this much.
const LEAST_ACTIVE: usize = 256 << 10;
const LEAST_RTS: usize = 1 << 20;
/// Holding less than this, the worker does not ask whether the process is short of memory.
const SMALL_BACKLOG: usize = 64 << 10;
/// An RTS lies wholly in tables that double, so it takes up to this many times its cost.
const RTS_WEIGHT: usize = 3;

const RAISE_SETTING: &str = "raise RUCX_MAX_UNEXPECTED or set it to inf";
const RAISE_ULIMIT: &str = "give it more memory: check `ulimit -d` and `ulimit -v`";

/// A count of bytes, and the endpoints that wait for it to fall.
struct Quota {
    held: usize,
    limit: usize,
    starved: HashSet<EndpointId>,
}

impl Quota {
    fn new(limit: usize) -> Self {
        Self { held: 0, limit, starved: HashSet::default() }
    }

    /// A sender that has been refused must not be let in for one message at a time.
    fn has_room(&self, was_full: bool) -> bool {
        if was_full { self.held <= self.limit / 4 * 3 } else { self.held < self.limit }
    }

    #[inline]
    fn release(&mut self, bytes: usize, scheduled: &mut Vec<EndpointId>) {
        self.held = self.held.saturating_sub(bytes);
        if !self.starved.is_empty() && self.has_room(true) {
            scheduled.extend(self.starved.drain());
        }
    }
}

pub(crate) struct Budget {
    /// The bytes of messages and streams.
    data: Quota,
    /// The part of `data` that is active messages. They may go on while tagged ones have filled the rest, since
    /// their handlers consume them as they come, and MPI's control traffic is among them.
    active: Quota,
    /// The records of RTSs that no receive has matched.
    rts: Quota,
    pub(super) windows: Windows,
    /// Up to this footprint, more may be held without asking again whether the process has the memory.
    affordable: usize,
    /// From this one on, the answer is taken to be no. Asking takes as long as many messages.
    unaffordable: usize,
    /// The endpoints that have been refused for want of memory since the last trim.
    short_of_memory: HashSet<EndpointId>,
    warned: bool,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self {
            data: Quota::new(limit.max(1)),
            active: Quota::new((limit / 4).max(LEAST_ACTIVE)),
            rts: Quota::new((limit / 2).max(LEAST_RTS)),
            windows: Windows::new((limit / 2).min(1 << 30)),
            affordable: SMALL_BACKLOG,
            unaffordable: usize::MAX,
            short_of_memory: HashSet::default(),
            warned: false,
        }
    }

    pub fn held(&self) -> usize {
        self.data.held
    }

    #[inline]
    pub fn holds_senders_back(&self) -> bool {
        !self.data.starved.is_empty()
    }

    #[cfg(any(test, fuzzing))]
    pub fn held_besides(&self) -> usize {
        self.active.held + self.rts.held
    }

    #[inline]
    pub fn hold(&mut self, bytes: usize) {
        self.data.held += bytes;
    }

    /// Adds the endpoints that this makes room for to `scheduled`.
    #[inline]
    pub fn release(&mut self, bytes: usize, scheduled: &mut Vec<EndpointId>) {
        self.data.release(bytes, scheduled);
    }

    #[inline]
    pub fn hold_active(&mut self, bytes: usize) {
        self.hold(bytes);
        self.active.held += bytes;
    }

    #[inline]
    pub fn release_active(&mut self, bytes: usize, scheduled: &mut Vec<EndpointId>) {
        self.release(bytes, scheduled);
        self.active.release(bytes, scheduled);
    }

    pub fn hold_rts(&mut self, bytes: usize) {
        self.rts.held += bytes;
    }

    pub fn release_rts(&mut self, bytes: usize, scheduled: &mut Vec<EndpointId>) {
        self.rts.release(bytes, scheduled);
    }

    /// A message that is buffered keeps its RTS's place in the tables, which the footprint no longer shows.
    pub fn note_buffered(&mut self) {
        self.affordable = self.affordable.saturating_sub(RTS_WEIGHT * OVERHEAD).max(SMALL_BACKLOG);
    }

    /// Whether an endpoint may have more credit in an account. If not, it is scheduled again when it may.
    pub fn admits(&mut self, account: Account, was_full: bool, endpoint: EndpointId) -> bool {
        let has_room = match account {
            Account::Tagged | Account::Stream => self.data.has_room(was_full),
            Account::Active => self.data.has_room(was_full) || self.active.has_room(was_full),
            Account::Rts => self.rts.has_room(was_full),
            Account::Replies => true,
        };
        if has_room {
            return self.has_memory_for(endpoint);
        }
        self.starve(endpoint, RAISE_SETTING);
        match account {
            Account::Active => _ = self.active.starved.insert(endpoint),
            Account::Rts => _ = self.rts.starved.insert(endpoint),
            _ => {}
        }
        false
    }

    /// Whether a rendezvous message may be brought into the worker's memory. It may exceed the limit by `slack`.
    /// If not, its endpoint is scheduled again when there is more room.
    pub fn admits_message(&mut self, length: usize, slack: usize, endpoint: EndpointId) -> bool {
        let room = self.data.limit.saturating_sub(self.data.held);
        if room > 0 && length <= room.saturating_add(slack) {
            return self.has_memory_for(endpoint);
        }
        self.starve(endpoint, RAISE_SETTING);
        false
    }

    /// The next size of a window whose credit is being given back. The backlog has the first claim on memory.
    pub(super) fn resize_window(&mut self, window: usize) -> usize {
        let footprint = self.footprint();
        self.windows
            .resize(window, || room_under_limits().unwrap_or(usize::MAX).saturating_sub(2 * footprint))
    }

    /// About the memory that the backlog takes.
    fn footprint(&self) -> usize {
        self.data.held + RTS_WEIGHT * self.rts.held
    }

    /// Under a limit on the process's memory, senders are held back before a queue fails to grow. The queues' next
    /// doubling takes no more than is held already, and as much again is left for the windows that are open.
    fn has_memory_for(&mut self, endpoint: EndpointId) -> bool {
        let footprint = self.footprint();
        if (self.affordable..self.unaffordable).contains(&footprint) {
            if can_spare(2 * footprint) {
                (self.affordable, self.unaffordable) = (footprint + footprint / 8, usize::MAX);
            } else {
                self.unaffordable = footprint - footprint / 8;
            }
        }
        if footprint >= self.affordable {
            self.await_memory(endpoint);
        }
        footprint < self.affordable
    }

    /// Has an endpoint scheduled again when there may be more memory.
    pub fn await_memory(&mut self, endpoint: EndpointId) {
        // Whatever leaves the backlog frees memory, in either quota.
        self.starve(endpoint, RAISE_ULIMIT);
        self.rts.starved.insert(endpoint);
        self.short_of_memory.insert(endpoint);
    }

    /// The program may have taken memory since, or given some back, so those that wait for it try again.
    pub fn trim(&mut self, scheduled: &mut Vec<EndpointId>) {
        (self.affordable, self.unaffordable) = (SMALL_BACKLOG, usize::MAX);
        scheduled.extend(self.short_of_memory.drain());
    }

    /// Whether a sender waits for memory. Nothing tells us when the program frees some.
    pub fn is_short_of_memory(&self) -> bool {
        !self.short_of_memory.is_empty()
    }

    fn starve(&mut self, endpoint: EndpointId, remedy: &str) {
        self.data.starved.insert(endpoint);
        if !std::mem::replace(&mut self.warned, true) {
            tracing::warn!(
                "there is no room for more data that waits for receives ({} bytes do), so senders are now held back; \
                 if the program stalls here, {remedy}",
                self.data.held + self.rts.held
            );
        }
    }

    pub fn forget(&mut self, endpoint: EndpointId) {
        for quota in [&mut self.data, &mut self.active, &mut self.rts] {
            quota.starved.remove(&endpoint);
        }
        self.short_of_memory.remove(&endpoint);
    }
}
