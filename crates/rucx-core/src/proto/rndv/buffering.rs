//! Bringing rendezvous messages into the worker's own memory, so that their senders need not wait for receives.
//!
//! A link uses rendezvous wherever that is faster, and may time its copies to find out. Whether the send waits for
//! its receive must not depend on that: two ranks that both send and then receive would hang now and then. So the
//! receiver buffers a [`SendMode::Buffered`] message that finds no receive, and all that a closing peer has
//! announced. Only a lack of room keeps these waiting.

use std::time::Duration;

use super::{RendezvousId, RendezvousState, buffer};
use crate::proto::wire::{Rts, SendMode};
use crate::proto::{Endpoint, Protocol, WorkerState};

/// Sends shorter than this do not wait for their receives. UCX's limit depends on the transport and on the
/// processor, and was never above 580 KB.
pub(super) const BUFFERED_BELOW: usize = 1 << 20;
/// Likewise from a device, whose messages a buffer on the host slows much more. Every link sends shorter ones than
/// this eagerly at times.
const BUFFERED_BELOW_ON_DEVICE: usize = 32 << 10;
/// A shorter message counts as this long, so that a backlog of them does not start thousands of transfers at once.
const LEAST_TRANSFER: usize = 4 << 10;
/// How long an RTS waits for its receive, which saves a copy that takes about as long.
const DELAY: Duration = Duration::from_micros(20);
/// Likewise, while the worker is copying other messages of the same sender, and so is likely to get to it.
const DELAY_WHILE_BUSY: Duration = Duration::from_millis(2);

/// The mode of a send that the program has left to the library.
pub(super) fn mode_by_size(length: usize, is_on_device: bool) -> SendMode {
    let below = if is_on_device { BUFFERED_BELOW_ON_DEVICE } else { BUFFERED_BELOW };
    if length < below { SendMode::Buffered } else { SendMode::Standard }
}

/// Whether a message is too long to be eager on this much credit, however the threshold is set.
pub(super) fn overdraws(length: usize, balance: usize) -> bool {
    length > balance.saturating_add(BUFFERED_BELOW)
}

/// Starts the timer for an endpoint's oldest unmatched RTS. A close waits for no timer.
pub fn start_buffering(endpoint: &mut Endpoint, worker: &mut WorkerState) {
    if endpoint.is_closing() {
        while buffer_oldest(endpoint, worker).is_some() {}
    } else if endpoint.inbox.unmatched.timer.is_none()
        && let Some((_, rts)) = oldest_that_fits(endpoint, worker)
    {
        endpoint.inbox.unmatched.timer = Some((rts.id, None));
        worker.rndv.timers.push(endpoint.id);
    }
}

/// The oldest RTS that may be buffered, if there is room for its message.
fn oldest_that_fits(endpoint: &mut Endpoint, worker: &mut WorkerState) -> Option<(RendezvousId, Rts)> {
    let entry = endpoint.inbox.unmatched.oldest_to_buffer()?;
    let RendezvousState::Unmatched(_, rts) = worker.rndv.entries[entry].state else { return None };
    // Had it been eager, any room at all would have done for it.
    let slack = if rts.length < BUFFERED_BELOW { rts.length } else { 0 };
    worker.common.budget.admits_message(rts.length, slack, endpoint.id).then_some((entry, rts))
}

/// Returns the length of the message.
fn buffer_oldest(endpoint: &mut Endpoint, worker: &mut WorkerState) -> Option<usize> {
    let (entry, rts) = oldest_that_fits(endpoint, worker)?;
    let under_way = endpoint.inbox.matched.len() + endpoint.inbox.sinks.len() + worker.fetches.len();
    let started = worker.common.headroom.admit(under_way).and_then(|()| buffer(endpoint, entry, rts, worker));
    // The message waits for memory, or for its receive.
    started.inspect_err(|_| worker.common.budget.await_memory(endpoint.id)).ok().map(|()| rts.length)
}

impl Protocol {
    /// Buffers the messages that have waited long enough. `now` counts from any start.
    pub(in crate::proto) fn buffer_unmatched(&mut self, now: Duration) {
        let Self { endpoints, worker, .. } = self;
        let mut timers = std::mem::take(&mut worker.rndv.timers);
        timers.retain(|&id| {
            let Some(endpoint) = endpoints.get_mut(id) else { return false };
            let Some((timed, since)) = endpoint.inbox.unmatched.timer.take() else { return false };
            let Some((_, oldest)) = oldest_that_fits(endpoint, worker) else { return false };
            // A receiver that works its way through the messages starts the time anew with each.
            let since = since.filter(|_| timed == oldest.id).unwrap_or(now);
            if now.saturating_sub(since) < delay(endpoint) {
                endpoint.inbox.unmatched.timer = Some((oldest.id, Some(since)));
                return true;
            }
            // A little at a time, since the receives may be about to come. The next advance starts a new timer.
            let mut taken = 0;
            while taken < BUFFERED_BELOW
                && let Some(length) = buffer_oldest(endpoint, worker)
            {
                taken += length.max(LEAST_TRANSFER);
            }
            false
        });
        worker.rndv.timers = timers;
    }
}

fn delay(endpoint: &Endpoint) -> Duration {
    match (endpoint.inbox.is_idle(), endpoint.outbox.sources.is_empty()) {
        (false, _) => DELAY_WHILE_BUSY,
        // Each side waits for the other to take its message.
        (true, false) => Duration::ZERO,
        (true, true) => DELAY,
    }
}
