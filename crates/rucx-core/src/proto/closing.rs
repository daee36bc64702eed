//! How an endpoint ends: by a close on either side, by an abort, or by the loss of its peer.
//!
//! An endpoint made from a worker's address closes one direction at a time, since its peer may go on
//! sending, and it lingers unseen until both have closed. One made through a listener closes as a
//! whole. Either way [`tear_down`] is the one place where pending operations are ended.
//!
//! A close succeeds only once the peer's host has every byte that was sent before it.

use super::credit::Account;
use super::endpoint::Endpoint;
use super::event::Event;
use super::hub::{Hub, Notice};
use super::life::Owner;
use super::outbox::Item;
use super::parcel::Loss;
use super::wire::{Control, Verdict};
use super::{rendezvous, staging};
use crate::buffer::{EndpointId, Token};
use crate::transport::Transports;
use crate::{Error, ErrorKind, Result};

/// After how long a close that is not [watched](super::Life::watched) reports that its peer takes nothing.
const STALL_MILLIS: u64 = 10_000;
/// Likewise if the peer has closed its end too, as a rank does that is finalising.
const STALL_MILLIS_AFTER_PEER: u64 = 1000;

pub(super) fn gone() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint is closed")
}

pub(super) fn closed_here() -> Error {
    Error::new(ErrorKind::Cancelled, "the endpoint was closed")
}

pub(super) fn peer_closed() -> Error {
    Error::new(ErrorKind::PeerClosed, "it closed the connection")
}

/// What becomes of a message that an endpoint's end has cut off.
pub(super) fn loss(from: EndpointId, error: &Error) -> Loss {
    // Programs take `PeerClosed` for the orderly end of the messages.
    let kind = if error.kind() == ErrorKind::PeerClosed { ErrorKind::PeerLost } else { error.kind() };
    Loss::WithSender(from, Error::new(kind, format!("{error}, with data under way")))
}

/// Starts an orderly close. `token` ends when what was sent is safe, or never can be.
pub(super) fn close(endpoint: &mut Endpoint, token: Option<Token>, hub: &mut Hub) {
    disown(endpoint, hub);
    let coverage = endpoint.accesses.failures.cover_for_close(endpoint.accesses.issued);
    endpoint.life.close = token.map(|token| (token, coverage));
    if endpoint.life.failure.is_none() {
        endpoint.enqueue(None, Item::Close, hub);
    }
}

/// Reports the close, if the caller waits for one.
fn end_close(endpoint: &mut Endpoint, hub: &mut Hub) {
    let Some((token, coverage)) = endpoint.life.close.take() else { return };
    let result = endpoint.life.loss.clone().map_or_else(|| endpoint.accesses.failures.check(coverage), Err);
    hub.events.ended(token, result);
    hub.timed.remove(&endpoint.id);
}

pub(super) fn abort(endpoint: &mut Endpoint, hub: &mut Hub) {
    disown(endpoint, hub);
    endpoint.fail(&closed_here(), hub);
}

fn disown(endpoint: &mut Endpoint, hub: &mut Hub) {
    (endpoint.life.owner, endpoint.ready) = (Owner::Closed, false);
    (endpoint.accesses.direct, endpoint.accesses.neighbour) = (0, 0);
    endpoint.stream.shut(&closed_here(), hub);
    end_receives(endpoint, &closed_here(), hub);
    hub.mark(endpoint.id);
}

/// Ends the tagged receives that want this endpoint alone.
fn end_receives(endpoint: &mut Endpoint, error: &Error, hub: &mut Hub) {
    if std::mem::take(&mut endpoint.life.has_receives) {
        for receive in hub.posted.take_all_from(endpoint.id) {
            hub.events.done(receive.token, Err(error.clone()));
        }
        hub.events.arrived();
    }
}

pub(super) fn handle_peer_close(endpoint: &mut Endpoint, hub: &mut Hub) {
    let error = peer_closed().about(&endpoint.name);
    endpoint.life.peer_closed = true;
    endpoint.ready = false;
    endpoint.inbox.offers.buffer_all(hub);
    endpoint.stream.end(endpoint.id, &error, hub);
    end_receives(endpoint, &error, hub);
}

/// A link has delivered its last. An error returned here fails the endpoint.
pub(super) fn handle_link_end(
    endpoint: &mut Endpoint,
    index: usize,
    error: Error,
    hub: &mut Hub,
) -> Result<()> {
    let Endpoint { id, lanes, life, inbox, outbox, .. } = endpoint;
    let lane = &mut lanes[index];
    if lane.broken {
        return Ok(());
    }
    let hung_up = error.kind() == ErrorKind::PeerLost;
    let expected = life.through_listener || life.close_sent || lane.journal.is_none();
    if index == 0 && hung_up && life.peer_closed && expected {
        return Err(peer_closed());
    }
    if lane.journal.is_some() && error.kind() != ErrorKind::Protocol {
        hub.notices.push(Notice::LaneLost(*id, index as u8, error));
    } else if index == 0 {
        return Err(error);
    } else if !inbox.sinks.is_empty() || outbox.sources.iter().any(|(_, source)| source.striped) {
        // A peer that hangs up does so on every lane, and the main one may have more to deliver.
        if !hung_up {
            return Err(error);
        }
        outbox.controls.push_back(Control::RailLost);
    }
    lane.broken = true;
    hub.mark(*id);
    Ok(())
}

/// What a close on either side needs done before the pump sends.
pub(super) fn prepare(endpoint: &mut Endpoint, hub: &mut Hub) {
    let life = &endpoint.life;
    let unwanted =
        life.owner == Owner::Nobody && life.loans == 0 && !(life.claimable && endpoint.stream.has_bytes());
    if life.peer_closed && unwanted {
        close(endpoint, None, hub);
    }
    if endpoint.life.through_listener
        && endpoint.life.owner == Owner::Closed
        && !endpoint.inbox.offers.is_empty()
    {
        abandon_offers(endpoint, hub);
    }
}

/// Gives up the messages that could not be taken in. The connection is ending by this side's wish, and a sender
/// that is closing too would otherwise wait for their receives for ever.
#[cold]
fn abandon_offers(endpoint: &mut Endpoint, hub: &mut Hub) {
    let loss = loss(endpoint.id, &closed_here().about(&endpoint.name));
    for (offer, parcel) in endpoint.inbox.offers.drain(hub) {
        rendezvous::finish(endpoint, offer, Verdict::Abandoned, hub);
        hub.parcels.lose(parcel, &loss);
    }
    (endpoint.life.drops_messages, endpoint.plain) = (true, false);
    hub.events.arrived();
}

/// Ends a close that waits for nothing more. An error returned here ends the endpoint.
pub(super) fn conclude(endpoint: &mut Endpoint, hub: &mut Hub, transports: &Transports) -> Result<()> {
    let Endpoint { id, life, lanes, outbox, inbox, accesses, .. } = &*endpoint;
    let written = outbox.is_drained()
        && outbox.sources.is_empty()
        && lanes.main.journal.as_ref().is_none_or(|journal| !journal.owes_acknowledgement())
        && lanes.iter().all(|lane| lane.sending.is_none() && !lane.is_gathering(transports));
    let received = inbox.is_idle() && inbox.offers.is_empty();
    if life.owner != Owner::Closed {
        if !(life.is_winding_down() && written && received) {
            return Ok(());
        }
        // Whether our own last bytes have arrived decides what a later close reports.
        if lanes.main.has_delivered_data(transports) {
            return Err(peer_closed());
        }
        hub.timed.insert(*id);
        return Ok(());
    }
    let acknowledged = lanes.main.journal.as_ref().is_none_or(|journal| journal.is_acknowledged());
    let sent =
        life.close_sent && written && acknowledged && accesses.are_confirmed() && accesses.copying.is_empty();
    if !sent || (life.through_listener && !received) {
        report_stall(endpoint, hub, transports);
        return Ok(());
    }
    // Only the kernel knows of this, and it does not tell.
    if life.close.is_some() && lanes.main.undelivered(transports) > 0 {
        hub.timed.insert(*id);
        report_stall(endpoint, hub, transports);
        return Ok(());
    }
    let is_over = life.through_listener || (life.peer_closed && received);
    end_close(endpoint, hub);
    if is_over { Err(Error::new(ErrorKind::PeerClosed, "the connection was closed")) } else { Ok(()) }
}

/// Fails a close that nobody could bound, once its peer has long taken nothing. The sends go on.
///
/// MPI closes every endpoint at its end, with no error handling and no deadline, and a job that has left a message
/// unreceived must still finish. A close that waits for the link itself, as on UCX, goes on waiting.
fn report_stall(endpoint: &mut Endpoint, hub: &mut Hub, transports: &Transports) {
    let Endpoint { id, life, lanes, outbox, credit, name, .. } = endpoint;
    let awaits_receiver = life.close_sent || Account::ALL.iter().any(|&account| credit[account].stalled);
    if life.watched || life.through_listener || life.close.is_none() || !awaits_receiver {
        return;
    }
    hub.timed.insert(*id);
    let left = outbox.sources.len() + outbox.queue.len() + lanes.main.undelivered(transports);
    let limit = if life.peer_closed { STALL_MILLIS_AFTER_PEER } else { STALL_MILLIS };
    if life.stall.measure(left) >= limit {
        let text =
            format!("it has not taken all that was sent, and has taken nothing for {} s", limit / 1000);
        life.loss.get_or_insert(Error::new(ErrorKind::Overdue, text).about(name));
        end_close(endpoint, hub);
    }
}

/// Closes a failed endpoint's links and ends its operations. Returns whether it must be remembered.
pub(super) fn tear_down(endpoint: &mut Endpoint, hub: &mut Hub, transports: &mut Transports) -> bool {
    if let Some(error) = endpoint.life.failure.clone()
        && !std::mem::replace(&mut endpoint.life.torn_down, true)
    {
        // The end may have come in the same breath as what a send or a flush was waiting for.
        endpoint.end_written(hub, transports);
        // What has left this process before an abort was reported as sent, and should still arrive.
        let linger = matches!(error.kind(), ErrorKind::PeerClosed | ErrorKind::Cancelled);
        let is_delivered = endpoint.lanes.main.has_delivered_data(transports);
        for link in endpoint.lanes.iter_mut().filter_map(|lane| lane.link.take()) {
            transports.close(link, linger);
        }
        end_sends(endpoint, &error, hub);
        note_losses(endpoint, &error, is_delivered, hub);
        end_arrivals(endpoint, &error, hub);
        hub.timed.remove(&endpoint.id);
        endpoint.notify(hub, Notice::Ended);
        let life = &endpoint.life;
        if life.owner == Owner::Caller || (life.owner == Owner::Nobody && life.loans > 0) {
            tracing::debug!("{error}");
            hub.events.push(Event::Failed(endpoint.id, error));
        }
    }
    end_close(endpoint, hub);
    match endpoint.life.owner {
        Owner::Caller => true,
        Owner::Nobody => endpoint.life.loans > 0 || (endpoint.life.claimable && endpoint.stream.has_bytes()),
        Owner::Closed => false,
    }
}

fn end_sends(endpoint: &mut Endpoint, error: &Error, hub: &mut Hub) {
    let Endpoint { lanes, outbox, accesses, life, .. } = endpoint;
    let mut outbox = std::mem::take(outbox);
    let postponed = staging::salvage(&mut outbox, error, hub);
    let mut tokens = std::mem::take(&mut lanes.main.gathered);
    tokens.extend(outbox.sources.into_iter().filter_map(|(_, source)| source.token));
    let mut flushes: Vec<_> = std::mem::take(&mut accesses.flushes).into_items().collect();
    for item in outbox.queue.iter() {
        match *item.access() {
            Item::Access { token, .. } => tokens.extend(token),
            Item::Flush(flush) => flushes.push(flush),
            Item::Message { .. }
            | Item::Deferred(_)
            | Item::Fence
            | Item::Device(_)
            | Item::Confirm { .. }
            | Item::Shortcut { .. }
            | Item::Close => {}
        }
    }
    for lane in lanes.iter_mut() {
        (lane.sending, lane.journal) = (None, None);
    }
    life.lost_operations = postponed
        || !tokens.is_empty()
        || !accesses.are_confirmed()
        || accesses.device_done < accesses.device_issued;
    tokens.into_iter().for_each(|token| hub.events.ended(token, Err(error.clone())));
    for flush in flushes {
        let refused = accesses.failures.report(flush.coverage);
        flush
            .waiter
            .finish(if life.lost_operations || life.watched { Err(error.clone()) } else { refused }, hub);
    }
}

/// Keeps for later closes and flushes what an endpoint's end has cost.
fn note_losses(endpoint: &mut Endpoint, error: &Error, is_delivered: bool, hub: &mut Hub) {
    let Endpoint { life, accesses, .. } = endpoint;
    if life.lost_operations || !is_delivered {
        life.loss.get_or_insert_with(|| error.clone());
    }
    // A store into a dead neighbour's mapping succeeds, and nobody knows whether it came before the death.
    let is_doubtful = life.loss.is_some() || (accesses.was_direct && error.kind() != ErrorKind::PeerClosed);
    life.concerns_worker = !accesses.are_confirmed()
        || accesses.device_done < accesses.device_issued
        || (life.watched && is_doubtful);
    if life.concerns_worker {
        endpoint.note_unflushed(hub);
    }
}

fn end_arrivals(endpoint: &mut Endpoint, error: &Error, hub: &mut Hub) {
    let mut inbox = std::mem::take(&mut endpoint.inbox);
    let loss = loss(endpoint.id, error);
    for (_, parcel) in inbox.offers.drain(hub) {
        hub.parcels.lose(parcel, &loss);
    }
    for sink in inbox.sinks.into_iter().map(|(_, sink)| sink).chain(inbox.matched) {
        sink.fail(&loss, hub);
    }
    endpoint.stream.end(endpoint.id, error, hub);
    endpoint.sharing = None;
    end_receives(endpoint, error, hub);
    Account::ALL.into_iter().for_each(|account| endpoint.grants[account].close(&mut hub.budget));
    hub.budget.forget(endpoint.id);
}
