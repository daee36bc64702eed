//! One peer's RTSs that no receive has matched, and what they cost the worker's budget.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::{RendezvousHandle, RendezvousId, RendezvousState, Table};
use crate::buffer::can_allocate;
use crate::proto::credit::OVERHEAD;
use crate::proto::wire::{Rts, SendMode};
use crate::proto::{Common, Endpoint, WorkerState};
use crate::{Error, ErrorKind, Result};

/// An endpoint with fewer than this gets credit for more, however many other endpoints have.
const FEW: usize = 512;
/// Tables for more than this must leave the last memory to the allocations that cannot fail.
const MANY: usize = 4096;

#[derive(Default)]
pub(in crate::proto) struct UnmatchedRts {
    /// Each with its cost.
    by_id: HashMap<u64, (RendezvousId, usize)>,
    /// Those that may be buffered, oldest first. Some have been matched since. It has room for all of `by_id`, so that
    /// the end of a connection needs no memory.
    to_buffer: VecDeque<u64>,
    /// The oldest of those and since when it has been so, while the endpoint is among the table's timers.
    pub timer: Option<(u64, Option<Duration>)>,
}

/// Keeps an RTS, which came with `extra_bytes`, until somebody asks for its message. An active message's handle goes
/// to the program at once, so it `is_claimed`.
pub fn keep_unmatched(
    endpoint: &mut Endpoint,
    rts: Rts,
    extra_bytes: usize,
    is_claimed: bool,
    WorkerState { rndv, common, .. }: &mut WorkerState,
) -> Result<RendezvousHandle> {
    if rts.mode == SendMode::Buffered || endpoint.is_closing() {
        common.schedule(endpoint.id);
    }
    endpoint.inbox.unmatched.make_room(rndv)?;
    let UnmatchedRts { by_id, to_buffer, .. } = &mut endpoint.inbox.unmatched;
    if by_id.contains_key(&rts.id) {
        return Err(Error::protocol("it sent one RTS twice"));
    }
    let cost = OVERHEAD + extra_bytes;
    common.budget.hold_rts(cost);
    let handle = rndv.add(rts.length, RendezvousState::Unmatched(endpoint.id, rts), is_claimed);
    by_id.insert(rts.id, (handle.id, cost));
    if rts.mode == SendMode::Buffered {
        // Behind one that finds no room, matched ones would pile up.
        if to_buffer.len() > 2 * by_id.len() {
            to_buffer.retain(|id| by_id.contains_key(id));
        }
        to_buffer.push_back(rts.id);
    }
    Ok(handle)
}

impl UnmatchedRts {
    /// Makes room for one more. Senders are held back before this fails, unless the program has taken the memory since
    /// they got their credit.
    fn make_room(&mut self, Table { entries, .. }: &mut Table) -> Result<()> {
        let Self { by_id, to_buffer, .. } = self;
        let missing = by_id.len().saturating_sub(to_buffer.len()) + 1;
        let has_room = entries.len() < entries.capacity()
            && by_id.len() < by_id.capacity()
            && to_buffer.len() + missing <= to_buffer.capacity();
        let mut grow = || {
            (entries.len() < MANY || can_allocate(0))
                && entries
                    .try_reserve(1)
                    .and(by_id.try_reserve(1))
                    .and(to_buffer.try_reserve(missing))
                    .is_ok()
        };
        if has_room || grow() {
            return Ok(());
        }
        let text = "no memory for more messages that wait for receives; check `ulimit -d` and `ulimit -v`";
        Err(Error::new(ErrorKind::Exhausted, text))
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn are_few(&self) -> bool {
        self.by_id.len() < FEW
    }

    pub fn capacity(&self) -> usize {
        self.by_id.capacity()
    }

    pub fn remove(&mut self, id: u64, common: &mut Common) -> Option<RendezvousId> {
        let (entry, cost) = self.by_id.remove(&id)?;
        common.budget.release_rts(cost, &mut common.scheduled);
        Some(entry)
    }

    /// Removes all, oldest first, and has `end` deal with each id and entry.
    pub fn drain(&mut self, common: &mut Common, mut end: impl FnMut(u64, RendezvousId)) {
        self.line_up(|_| true);
        while let Some(id) = self.to_buffer.pop_front() {
            self.remove(id, common).into_iter().for_each(|entry| end(id, entry));
        }
    }

    /// Has all buffered that may be, for a peer that is closing.
    pub fn buffer_all(&mut self, table: &Table) {
        self.line_up(|entry| matches!(table.entries[entry].state, RendezvousState::Unmatched(_, rts) if rts.mode != SendMode::Synchronous));
    }

    /// Fills `to_buffer` anew. An id starts with the sender's count of its RTSs.
    fn line_up(&mut self, is_chosen: impl Fn(RendezvousId) -> bool) {
        self.to_buffer.clear();
        self.to_buffer
            .extend(self.by_id.iter().filter(|(_, (entry, _))| is_chosen(*entry)).map(|(&id, _)| id));
        self.to_buffer.make_contiguous().sort_unstable();
    }

    #[inline]
    pub fn may_have_some_to_buffer(&self) -> bool {
        !self.to_buffer.is_empty()
    }

    pub(super) fn oldest_to_buffer(&mut self) -> Option<RendezvousId> {
        loop {
            match self.by_id.get(self.to_buffer.front()?) {
                Some(&(entry, _)) => return Some(entry),
                None => _ = self.to_buffer.pop_front(),
            }
        }
    }
}
