//! The one place where an endpoint's links are closed and its pending operations are failed.

use super::{complete, fail_receives, is_referred_to, loss};
use crate::proto::outbox::Item;
use crate::proto::state::{Failure, State, Teardown};
use crate::proto::{Endpoint, EndpointIo, Event, LinkEvent, Owner, WorkerState};
use crate::{Error, ErrorKind};

/// Ends what a failed endpoint had under way. Returns whether it must be remembered.
pub fn tear_down(io: &mut EndpointIo<'_>) -> bool {
    if let State::Failed(Failure { error, teardown: None, .. }) = &io.endpoint.state {
        let teardown = fail_operations(io, error.clone());
        if let State::Failed(failure) = &mut io.endpoint.state {
            failure.teardown = Some(teardown);
        }
    }
    complete(io.endpoint, io.worker);
    match io.endpoint.role.owner {
        Owner::Program => true,
        Owner::Peer { .. } => is_referred_to(io.endpoint),
        Owner::Closed => false,
    }
}

fn fail_operations(io: &mut EndpointIo<'_>, error: Error) -> Teardown {
    // The end may have come in the same poll as what a send or a flush was waiting for.
    io.complete_written();
    let EndpointIo { endpoint, worker, transports } = io;
    let is_delivered = endpoint.lanes.main.has_delivered_data(transports);
    // What has left this process before an abort was reported as sent, and should still arrive.
    let lingers = matches!(error.kind(), ErrorKind::PeerClosed | ErrorKind::Cancelled);
    for lane in endpoint.lanes.iter_mut() {
        lane.link.take().into_iter().for_each(|link| transports.close(link, lingers));
        (lane.sending, lane.journal) = (None, None);
    }

    let lost_accesses = !(endpoint.initiator.are_confirmed() && endpoint.initiator.offloads.are_done());
    let lost_operations = fail_sends(endpoint, &error, lost_accesses, worker);
    if lost_operations || !is_delivered {
        endpoint.close.note_loss(&error);
    }
    // A store into a dead peer's mapping succeeds, and nobody knows whether it came before the death.
    let is_doubtful = endpoint.close.loss.is_some()
        || (endpoint.initiator.was_direct && error.kind() != ErrorKind::PeerClosed);
    let fails_worker_flush = lost_accesses || (endpoint.role.watched && is_doubtful);
    if fails_worker_flush {
        worker.rma.note_unflushed(endpoint);
    }

    fail_arrivals(endpoint, &error, worker);
    worker.closing.remove(&endpoint.id);
    worker.link_events.push(LinkEvent::Ended(endpoint.id));
    if endpoint.role.owner == Owner::Program || (endpoint.role.is_peers() && endpoint.reply_refs > 0) {
        tracing::debug!("{error}");
        worker.common.events.push(Event::Failed(endpoint.id, error));
    }
    Teardown { lost_operations, fails_worker_flush }
}

/// Returns whether any operation is lost.
fn fail_sends(endpoint: &mut Endpoint, error: &Error, lost_accesses: bool, worker: &mut WorkerState) -> bool {
    let Endpoint { role, lanes, outbox, initiator, .. } = endpoint;
    let mut outbox = std::mem::take(outbox);
    let fails_later = worker.common.copies.take_over(&mut outbox, error);
    let mut tokens = std::mem::take(&mut lanes.main.gathered);
    tokens.extend(outbox.sources.into_iter().filter_map(|(_, source)| source.token));
    let mut flushes: Vec<_> = std::mem::take(&mut initiator.flushes).into_items().collect();
    for item in outbox.queue.iter() {
        match *item.as_frames() {
            Item::Access { token, .. } => tokens.extend(token),
            Item::List(ref list) => tokens.push(list.token),
            Item::Flush(flush) => flushes.push(flush),
            _ => {}
        }
    }
    let lost_operations = lost_accesses || fails_later || !tokens.is_empty();
    tokens.into_iter().for_each(|token| worker.common.events.ended(token, Err(error.clone())));
    for flush in flushes {
        let refusal = initiator.failures.report(flush.coverage);
        flush.complete(if lost_operations || role.watched { Err(error.clone()) } else { refusal }, worker);
    }
    lost_operations
}

fn fail_arrivals(endpoint: &mut Endpoint, error: &Error, worker: &mut WorkerState) {
    let (mut inbox, loss) = (std::mem::take(&mut endpoint.inbox), loss(endpoint.id, error));
    inbox.unmatched.drain(&mut worker.common, |_, entry| _ = worker.rndv.lose(entry, &loss));
    for sink in inbox.sinks.into_iter().map(|(_, sink)| sink).chain(inbox.matched) {
        sink.fail(&loss, worker);
    }
    endpoint.stream.end(endpoint.id, error, &mut worker.common);
    endpoint.ipc = None;
    fail_receives(endpoint, error, worker);
    endpoint.flow.close(&mut worker.common.budget);
    worker.common.budget.forget(endpoint.id);
}
