//! How an endpoint ends: by a close on either side, by an abort, or by the loss of its peer.
//!
//! An endpoint made from a worker's address closes one direction at a time, since its peer may go on
//! sending, and it lingers unseen until both have closed. One made through a listener closes as a
//! whole. Either way [`tear_down`] is the one place where pending operations are ended.

use super::endpoint::Endpoint;
use super::event::Event;
use super::hub::{Hub, Notice};
use super::outbox::Item;
use super::parcel::{Known, Whereabouts};
use super::wire::{Control, Verdict};
use super::{rendezvous, staging};
use crate::op::Token;
use crate::transport::Transports;
use crate::{Error, ErrorKind, Result};

/// How long a close waits for the peer's kernel to have everything. The socket lingers on after that.
const DELIVERY_MILLIS: u64 = 1000;
/// How long a closing peer's offers wait for receives, where they cannot be taken in without one.
const OFFER_MILLIS: u64 = 2000;
/// Messages from this size on are worth opening rails for.
const LARGE: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The peer opened it, and the caller has not asked for it.
    Nobody,
    Caller,
    /// The caller has closed it.
    Closed,
}

pub(crate) struct Life {
    pub owner: Owner,
    pub through_listener: bool,
    /// It is the listener's end, whose client is waiting for it.
    pub accepted: bool,
    /// The caller wants to hear of the peer's absence, even where nothing was lost by it.
    pub watched: bool,
    /// A later `connect` may come for it.
    pub claimable: bool,
    pub connected: bool,
    pub failure: Option<Error>,
    /// How many active messages have given it out.
    pub loans: u64,
    /// Some tagged receive has wanted this endpoint alone.
    pub(super) has_receives: bool,
    pub(super) close_sent: bool,
    pub(super) peer_closed: bool,
    /// An operation failed with it, or an access was left unconfirmed.
    pub(super) lost_something: bool,
    close_token: Option<Token>,
    torn_down: bool,
    met_large_message: bool,
    /// When a timed wait was first seen by the clock, and how long it has lasted.
    pub(super) wait: Option<(u64, u64)>,
}

impl Life {
    pub fn new(owner: Owner, through_listener: bool, watched: bool) -> Self {
        Self {
            owner,
            through_listener,
            accepted: false,
            watched,
            claimable: false,
            connected: false,
            failure: None,
            loans: 0,
            has_receives: false,
            close_sent: false,
            peer_closed: false,
            lost_something: false,
            close_token: None,
            torn_down: false,
            met_large_message: false,
            wait: None,
        }
    }

    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        self.peer_closed || self.owner == Owner::Closed
    }

    /// The peer has closed the connection as a whole, and only what is under way is finished.
    #[inline]
    pub(super) fn is_winding_down(&self) -> bool {
        self.peer_closed && self.through_listener
    }

    #[inline]
    pub(super) fn takes_sends(&self) -> bool {
        self.owner != Owner::Closed && !self.is_winding_down()
    }

    /// Returns whether this is the first message that is worth rails.
    pub(super) fn meets_large_message(&mut self, length: usize) -> bool {
        length >= LARGE && !std::mem::replace(&mut self.met_large_message, true)
    }

    fn has_waited(&self, millis: u64) -> bool {
        self.wait.is_some_and(|(_, waited)| waited >= millis)
    }
}

pub(super) fn gone() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint is closed")
}

pub(super) fn closed_here() -> Error {
    Error::new(ErrorKind::Cancelled, "the endpoint was closed")
}

pub(super) fn peer_closed() -> Error {
    Error::new(ErrorKind::PeerClosed, "it closed the connection")
}

/// Starts an orderly close. `token` ends when what was sent is safe.
pub(super) fn close(endpoint: &mut Endpoint, token: Option<Token>, hub: &mut Hub) {
    disown(endpoint, hub);
    if endpoint.life.failure.is_none() {
        endpoint.life.close_token = token;
        endpoint.enqueue(Item::Close, hub);
    }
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
    if !endpoint.life.is_winding_down() {
        return;
    }
    settle_offers(endpoint, hub);
    if endpoint.life.owner != Owner::Closed {
        let offered = endpoint.outbox.sources.iter().filter(|(_, source)| source.is_on_offer());
        for (index, token) in offered.map(|(index, source)| (index, source.token)).collect::<Vec<_>>() {
            if let (true, Some(token)) = (rendezvous::withdraw(endpoint, index, hub), token) {
                hub.events.ended(token, Err(peer_closed().about(&endpoint.name)));
            }
        }
    }
}

/// Takes in a closing peer's unmatched messages, so that they can be received after it has gone.
fn settle_offers(endpoint: &mut Endpoint, hub: &mut Hub) {
    for id in endpoint.inbox.offers.values().copied().collect::<Vec<_>>() {
        let Whereabouts::Offered(_, offer) = hub.parcels.entries[id].whereabouts else { continue };
        let adopted = !offer.synchronous
            && hub.budget.can_hold(offer.length)
            && rendezvous::adopt(endpoint, id, offer, hub).is_ok();
        if !adopted && endpoint.life.has_waited(OFFER_MILLIS) {
            endpoint.inbox.offers.remove(&offer.id);
            rendezvous::finish(endpoint, offer.id, Verdict::Abandoned, hub);
            hub.parcels.lose(id, &peer_closed().about(&endpoint.name), Known::Probed);
        }
    }
}

/// Ends a close that waits for nothing more. An error returned here ends the endpoint.
pub(super) fn conclude(endpoint: &mut Endpoint, hub: &mut Hub, transports: &Transports) -> Result<()> {
    let Endpoint { id, life, lanes, outbox, inbox, accesses, .. } = endpoint;
    if life.is_winding_down() && !inbox.offers.is_empty() {
        hub.timed.insert(*id);
        return Ok(());
    }
    let written = outbox.is_drained()
        && lanes.iter().all(|lane| lane.sending.is_none() && !lane.is_gathering(transports));
    let transfers_over = outbox.sources.is_empty() && inbox.is_idle();
    if life.is_winding_down() && life.owner != Owner::Closed {
        return if written && transfers_over { Err(peer_closed()) } else { Ok(()) };
    }
    let acknowledged = lanes.main.journal.as_ref().is_none_or(|journal| journal.is_acknowledged());
    if !(life.close_sent
        && written
        && acknowledged
        && accesses.are_confirmed()
        && accesses.copying.is_empty())
        || (life.through_listener && !transfers_over)
    {
        return Ok(());
    }
    if life.close_token.is_some() {
        let delivered = lanes.main.link.is_none_or(|link| transports.undelivered(link) == 0);
        if !(delivered || life.peer_closed || life.has_waited(DELIVERY_MILLIS)) {
            hub.timed.insert(*id);
            return Ok(());
        }
    }
    hub.timed.remove(id);
    if let Some(token) = life.close_token.take() {
        hub.events.ended(token, accesses.take_refusal());
    }
    let over = life.through_listener || (life.peer_closed && transfers_over && inbox.offers.is_empty());
    if over { Err(Error::new(ErrorKind::PeerClosed, "the connection was closed")) } else { Ok(()) }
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
        for link in endpoint.lanes.iter_mut().filter_map(|lane| lane.link.take()) {
            transports.close(link, linger);
        }
        end_sends(endpoint, &error, hub);
        end_arrivals(endpoint, &error, hub);
        hub.timed.remove(&endpoint.id);
        endpoint.notify(hub, Notice::Ended);
        let life = &endpoint.life;
        if life.owner == Owner::Caller || (life.owner == Owner::Nobody && life.loans > 0) {
            tracing::debug!("{error}");
            hub.events.push(Event::Failed(endpoint.id, error));
        }
    }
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
    let mut flushes = std::mem::take(&mut accesses.flushes);
    for item in outbox.queue {
        match item {
            Item::Access { token, .. } => tokens.extend(token),
            Item::Flush(flush) => flushes.push_back(flush),
            Item::Message { .. }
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
    life.lost_something = postponed
        || !tokens.is_empty()
        || !accesses.are_confirmed()
        || accesses.device_done < accesses.device_issued;
    let outcome = |fails: bool| if fails { Err(error.clone()) } else { Ok(()) };
    tokens.into_iter().for_each(|token| hub.events.ended(token, outcome(true)));
    for flush in flushes {
        flush.waiter.finish(outcome(life.lost_something || life.watched || flush.refusal.is_some()), hub);
    }
    if let Some(token) = life.close_token.take() {
        hub.events.ended(token, outcome(life.lost_something).and(accesses.take_refusal()));
    }
}

fn end_arrivals(endpoint: &mut Endpoint, error: &Error, hub: &mut Hub) {
    let inbox = std::mem::take(&mut endpoint.inbox);
    inbox.sinks.into_iter().map(|(_, sink)| sink).chain(inbox.matched).for_each(|sink| sink.fail(error, hub));
    for parcel in inbox.offers.into_values() {
        hub.parcels.lose(parcel, error, Known::Probed);
    }
    endpoint.stream.end(endpoint.id, error, hub);
    endpoint.sharing = None;
    end_receives(endpoint, error, hub);
    endpoint.grants.iter_mut().for_each(|grant| grant.close(&mut hub.budget));
    hub.budget.forget(endpoint.id);
}
