//! Going on without a rail, outside failover mode.
//!
//! A rail carries only chunks of rendezvous messages, whose senders keep their buffers until the FIN. So each side
//! says how many bytes it has had over the rail, and the other sends the rest again over the lanes that are left.

use std::collections::VecDeque;

use super::Lane;
use crate::proto::outbox::{Outbox, Requested, Span};
use crate::proto::wire::Control;
use crate::proto::{Endpoint, LinkEvent, WorkerState};
use crate::transport::MAX_LANES;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(in crate::proto) struct Rail {
    state: State,
    /// Oldest first. Those of messages that have ended leave only from the front.
    sent: VecDeque<Chunk>,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    InUse,
    /// It was lost with nothing under way, so the peer is told only if it asks.
    Lost,
    Reported,
}

struct Chunk {
    rts: u64,
    requested: Requested,
    /// The rail's count of sent bytes after it.
    end: u64,
}

impl Rail {
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.state == State::InUse
    }

    fn forget_ended(&mut self, outbox: &Outbox) {
        while self.sent.pop_front_if(|chunk| outbox.source_of_rts(chunk.rts).is_none()).is_some() {}
    }
}

impl Lane {
    /// Remembers the chunk that this rail has just taken.
    pub fn note_chunk(&mut self, requested: Requested, outbox: &Outbox) {
        self.rail.forget_ended(outbox);
        if let (Some(rts), None) = (outbox.sources[requested.span.source].rts, &self.journal) {
            self.rail.sent.push_back(Chunk { rts, requested, end: self.chunks_sent });
        }
    }
}

/// A rail's link has delivered its last.
pub(in crate::proto) fn handle_link_end(
    endpoint: &mut Endpoint,
    index: usize,
    error: Error,
    worker: &mut WorkerState,
) {
    give_up(endpoint, index, error, worker);
    // A peer that exits hangs up on every lane, and a write to it could reset the main one with data unread.
    if !(endpoint.lanes[index].rail.sent.is_empty() && endpoint.inbox.cleared.is_empty()) {
        report(endpoint, index);
    }
}

/// The peer has given a rail up, having `received` that many bytes over it.
pub(in crate::proto) fn handle_rail_lost(
    endpoint: &mut Endpoint,
    index: usize,
    received: u64,
    worker: &mut WorkerState,
) -> Result<()> {
    if !(1..MAX_LANES.into()).contains(&index) || endpoint.lanes.main.journal.is_some() {
        return Err(Error::protocol("it has lost a rail that cannot be lost"));
    }
    if index >= endpoint.lanes.count() {
        endpoint.lanes.rails.resize_with(index, Lane::default);
    }
    give_up(endpoint, index, Error::new(ErrorKind::TimedOut, "the peer has lost it"), worker);
    report(endpoint, index);
    let Endpoint { lanes, outbox, .. } = endpoint;
    let lane = &mut lanes[index];
    lane.chunks_sent = lane.chunks_sent.min(received);
    for Chunk { rts, requested, end } in std::mem::take(&mut lane.rail.sent) {
        let missing = end.saturating_sub(received).min(requested.span.len() as u64) as usize;
        if let Some(source) = outbox.source_of_rts(rts).filter(|_| missing > 0) {
            outbox.sources[source].unsent += missing;
            let span = Span { offset: requested.span.end - missing, ..requested.span };
            outbox.cleared.push_back(Requested { span, ..requested });
        }
    }
    Ok(())
}

fn give_up(
    Endpoint { id, lanes, outbox, .. }: &mut Endpoint,
    index: usize,
    error: Error,
    worker: &mut WorkerState,
) {
    let lane = &mut lanes[index];
    if !lane.rail.is_in_use() {
        return;
    }
    (lane.rail.state, lane.broken) = (State::Lost, true);
    lane.rail.forget_ended(outbox);
    lane.chunks_received =
        lane.chunks_received.saturating_sub(std::mem::take(&mut lane.arriving).left as u64);
    // The rest of that chunk counts as sent and lost.
    if let Some(span) = lane.sending.take()
        && let Some(source) = outbox.sources.get_mut(span.source)
    {
        source.unsent -= span.len();
    }
    worker.link_events.push(LinkEvent::RailLost(*id, index as u8, error));
    worker.common.schedule(*id);
}

fn report(Endpoint { lanes, inbox, outbox, .. }: &mut Endpoint, index: usize) {
    let lane = &mut lanes[index];
    if std::mem::replace(&mut lane.rail.state, State::Reported) == State::Reported {
        return;
    }
    // A sender waits for the FIN if it has used the rail, even if nothing has come over that.
    inbox.sinks.iter_mut().for_each(|(_, sink)| sink.striped = true);
    outbox.controls.push_back(Control::RailLost { lane: index, received: lane.chunks_received });
}
