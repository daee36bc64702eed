//! The receiver's side of a rendezvous, from the match to the last byte.

use super::buffering::BUFFERED_BELOW;
use super::{Loss, RendezvousId, RendezvousState};
use crate::Result;
use crate::buffer::Buffer;
use crate::proto::inbox::{Purpose, Sink};
use crate::proto::tag::Receive;
use crate::proto::wire::{Control, Rts, Verdict};
use crate::proto::{Common, Endpoint, EndpointIo, WorkerState, device};
use crate::transport::{Fetch, Fetched, unmapped_buffer};

/// Starts a receive that has matched an RTS.
pub fn accept(endpoint: &mut Endpoint, rts: Rts, receive: Receive, tag: u64, common: &mut Common) {
    match receive.buffer.check_fit(tag, rts.length) {
        Ok(()) => queue(endpoint, rts, Sink::for_receive(receive, tag, rts.length), common),
        Err(error) => {
            send_fin(endpoint, rts.id, Verdict::Taken, common);
            common.events.done(receive.token, Err(error));
        }
    }
}

/// Brings an unmatched message into the worker's own memory, so that its sender need not wait for a receive.
pub fn buffer(endpoint: &mut Endpoint, id: RendezvousId, rts: Rts, worker: &mut WorkerState) -> Result<()> {
    let block = worker.common.take_unexpected(rts.length)?;
    endpoint.inbox.unmatched.remove(rts.id, &mut worker.common);
    worker.common.budget.note_buffered();
    worker.rndv.entries[id].state = RendezvousState::Buffering(None);
    queue(endpoint, rts, Sink::new(block.into(), rts.length, Purpose::Unexpected(id)), &mut worker.common);
    Ok(())
}

/// A match may happen while a link delivers, and so cannot use that link.
fn queue(endpoint: &mut Endpoint, rts: Rts, sink: Sink, common: &mut Common) {
    endpoint.inbox.matched.push(Sink { rts: Some(rts), ..sink });
    common.schedule(endpoint.id);
}

pub fn send_fin(endpoint: &mut Endpoint, rts: u64, verdict: Verdict, common: &mut Common) {
    endpoint.outbox.controls.push_back(Control::Fin { rts, verdict });
    common.schedule(endpoint.id);
}

/// Starts the transfers of the RTSs that have been matched since the last advance.
pub fn start_transfers(io: &mut EndpointIo<'_>) {
    let mut matched = std::mem::take(&mut io.endpoint.inbox.matched);
    // Bytes that cannot be unpacked now would pile up in a buffer, so many of them are better left with their sender.
    for sink in matched.extract_if(.., |sink| sink.length < BUFFERED_BELOW || !sink.buffer.needs_program()) {
        let Some(rts) = sink.rts else { continue };
        let left = if io.endpoint.rndv.loops_back { copy_own(io, rts, sink) } else { Some(sink) };
        if let Some(sink) = left.and_then(|sink| fetch(io, rts, sink)) {
            send_cts(io.endpoint, rts, sink, io.worker);
        }
    }
    if !matched.is_empty() {
        io.worker.common.set_aside.endpoints.insert(io.endpoint.id);
    }
    // A device may have put some back, to wait for the sender's memory to be mapped.
    if !io.endpoint.inbox.matched.is_empty() {
        matched.append(&mut io.endpoint.inbox.matched);
    }
    io.endpoint.inbox.matched = matched;
}

/// Ends both sides of a rendezvous that an endpoint has with itself, if each buffer is one run of host memory.
/// Otherwise it gives the sink back.
fn copy_own(
    EndpointIo { endpoint, worker, .. }: &mut EndpointIo<'_>,
    rts: Rts,
    mut sink: Sink,
) -> Option<Sink> {
    let Some(index) = endpoint.outbox.source_of_rts(rts.id) else { return Some(sink) };
    let data = &endpoint.outbox.sources[index].data;
    if data.would_fault(sink.length, false) || sink.buffer.would_fault(sink.length, true) {
        fault(endpoint, rts, sink, worker);
        return None;
    }
    let (Some(bytes), Some(room)) = (data.as_slice(), sink.buffer.as_mut_slice()) else { return Some(sink) };
    room[..bytes.len()].copy_from_slice(bytes);
    if let Some(token) = endpoint.outbox.sources.remove(index).token {
        worker.common.events.ended(token, Ok(()));
    }
    sink.complete_message(worker);
    None
}

/// Has the link or a device fetch the bytes. If the sender has allowed neither, it gives the sink back.
fn fetch(io: &mut EndpointIo<'_>, rts: Rts, mut sink: Sink) -> Option<Sink> {
    let Some((link, exposure)) = io.endpoint.lanes.main.link.zip(rts.exposure) else {
        return if sink.buffer.is_on_gpu() { device::fetch(io, rts, sink) } else { Some(sink) };
    };
    let buffer = std::mem::replace(&mut sink.buffer, Buffer::empty());
    let id = io.begin_fetch(sink);
    if let Fetch::Over(buffer, outcome) = io.transports.fetch(link, id, exposure, rts.length, buffer)
        && let Some((_, sink)) = io.worker.fetches.remove(id)
    {
        handle_fetched(io.endpoint, Sink { buffer, ..sink }, outcome, io.worker);
    }
    None
}

pub fn handle_fetched(endpoint: &mut Endpoint, sink: Sink, outcome: Fetched, worker: &mut WorkerState) {
    endpoint.inbox.fetching -= 1;
    match (outcome, sink.rts) {
        (Fetched::Done, Some(rts)) => {
            send_fin(endpoint, rts.id, Verdict::Taken, &mut worker.common);
            sink.complete_message(worker);
        }
        // A CTS would have a CPU copy the same bytes, and crash.
        (Fetched::Faulted, Some(rts)) => fault(endpoint, rts, sink, worker),
        (Fetched::Withdrawn, _) | (_, None) => {
            sink.fail(&Loss::Withdrawn, worker);
            worker.common.schedule(endpoint.id);
        }
        (_, Some(rts)) => {
            endpoint.counters.fallbacks += u64::from(sink.buffer.as_slice().is_some());
            send_cts(endpoint, rts, sink, worker);
        }
    }
}

/// Fails a transfer on both sides.
#[cold]
fn fault(endpoint: &mut Endpoint, rts: Rts, sink: Sink, worker: &mut WorkerState) {
    send_fin(endpoint, rts.id, Verdict::Faulted, &mut worker.common);
    sink.fail(&Loss::Failed(unmapped_buffer().about(&endpoint.name)), worker);
}

fn send_cts(endpoint: &mut Endpoint, rts: Rts, sink: Sink, worker: &mut WorkerState) {
    if sink.buffer.would_fault(rts.length, true) {
        return fault(endpoint, rts, sink, worker);
    }
    let index = endpoint.inbox.sinks.insert(sink);
    ask_for_bytes(endpoint, rts, index, &mut worker.common);
}

/// Sends the CTS for one of the endpoint's sinks.
pub fn ask_for_bytes(endpoint: &mut Endpoint, rts: Rts, index: usize, common: &mut Common) {
    let sink = &mut endpoint.inbox.sinks[index];
    sink.rts = Some(rts);
    let ordered = !sink.buffer.is_random_access();
    endpoint.inbox.cleared.insert(rts.id, index);
    endpoint.outbox.controls.push_back(Control::Cts { rts: rts.id, sink: index as u64, ordered });
    common.schedule(endpoint.id);
}

/// The sender has taken an RTS back, so it must be as if that had never come. Or its buffer has `faulted`.
pub fn handle_withdraw(endpoint: &mut Endpoint, rts: u64, faulted: bool, worker: &mut WorkerState) {
    let loss = if faulted { Loss::Failed(unmapped_buffer().about(&endpoint.name)) } else { Loss::Withdrawn };
    let Endpoint { id, inbox, .. } = endpoint;
    let answers_it = |sink: &Sink| sink.rts.is_some_and(|own| own.id == rts);
    if let Some(entry) = inbox.unmatched.remove(rts, &mut worker.common) {
        worker.rndv.lose(entry, &loss);
    } else if let Some(index) = inbox.cleared.remove(&rts) {
        inbox.sinks.remove(index).fail(&loss, worker);
    } else if let Some(index) = inbox.matched.iter().position(answers_it) {
        inbox.matched.remove(index).fail(&loss, worker);
    } else if let Some((_, sink)) =
        worker.fetches.values_mut().find(|(from, sink)| from == id && answers_it(sink))
    {
        // It fails when the link gives its buffer back.
        sink.rts = None;
    }
}
