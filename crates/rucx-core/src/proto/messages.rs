//! The caller's side of tagged messages, active messages and streams.

use super::credit::Account;
use super::event::Event;
use super::hub::Hub;
use super::matching::{Receive, Selector, Unreceived};
use super::outbox::Delivery;
use super::parcel::{Loss, Payload, RendezvousHandle, RendezvousState};
use super::stream::{Stream, StreamRead};
use super::wire::{Carriage, Envelope, INLINE_LIMIT, Message, Verdict};
use super::{Owner, Protocol, closing, rendezvous};
use crate::Result;
use crate::buffer::{Block, Buffer, EndpointId, Started, Token};
use crate::transport::{Sent, Timing, Transports};

/// How hard [`Protocol::send_inline`] tries.
#[derive(Clone, Copy)]
pub(crate) enum Manner {
    /// Only if it takes nothing but stores to a ring.
    Inline,
    /// It must leave at once.
    Now,
    /// It may wait in a link, for the operation of this token.
    Soon(Token),
}

/// Sending.
impl Protocol {
    /// Sends a short message if nothing is in its way.
    #[inline(always)]
    pub fn send_inline(
        &mut self,
        transports: &mut Transports,
        id: EndpointId,
        envelope: Envelope,
        header: &[u8],
        bytes: &[u8],
        manner: Manner,
    ) -> Option<Started> {
        let endpoint = self.endpoints.get_mut(id).filter(|endpoint| endpoint.ready)?;
        let length = header.len() + bytes.len();
        let (below, timing, token) = match manner {
            Manner::Inline => (endpoint.shortcut_below, Timing::Free, None),
            Manner::Now => (INLINE_LIMIT + 1, Timing::Now, None),
            Manner::Soon(token) => (endpoint.shortcut_below, Timing::Soon, Some(token)),
        };
        if length >= below || envelope.account().is_some_and(|account| endpoint.credit[account].is_spent()) {
            return None;
        }
        let sent = endpoint.lanes.main.send_message(
            transports,
            Message { envelope, header, carriage: Carriage::Inline(bytes) },
            timing,
        );
        if sent == Sent::Blocked {
            return None;
        }
        if let Some(account) = envelope.account() {
            endpoint.credit[account].spend(length);
        }
        endpoint.counters.inline.sent(bytes.len());
        if timing != Timing::Free {
            endpoint.note_unflushed(&mut self.hub);
        }
        let Some(token) = token.filter(|_| sent == Sent::Gathered) else { return Some(Started::DONE) };
        endpoint.lanes.main.gathered.push(token);
        Some(Started::Pending)
    }

    pub fn queue_message(
        &mut self,
        id: EndpointId,
        envelope: Envelope,
        header: &[u8],
        data: Buffer,
        delivery: Delivery,
        token: Token,
    ) -> Result<()> {
        let (endpoint, hub) = self.endpoint_for_operation(id)?;
        endpoint.queue_message(envelope, header, data, delivery, token, hub);
        Ok(())
    }
}

/// Receiving tagged and active messages.
impl Protocol {
    /// Returns `None` if the receive has matched a message whose bytes are yet to come.
    #[inline(always)]
    pub fn receive(&mut self, selector: Selector, buffer: Buffer, token: Token) -> Result<Option<Started>> {
        let receive = Receive { selector, buffer, token, rank: self.hub.posted.next_rank() };
        match self.hub.claim(receive.selector) {
            Some(Unreceived { tag, payload: Payload::Here(block), .. }) => {
                let result = self.hub.fill(receive.token, receive.buffer, tag, &block);
                self.hub.pool.recycle(block);
                result.map(|started| Some(started).filter(|started| *started != Started::Pending))
            }
            Some(Unreceived { tag, payload, .. }) => {
                self.collect(payload, tag, receive);
                Ok(None)
            }
            None => {
                self.expect_from(receive.selector)?;
                self.hub.headroom.admit(self.hub.posted.len())?;
                self.hub.posted.push(receive);
                Ok(Some(Started::Pending))
            }
        }
    }

    /// Fails if the selector wants one endpoint alone, and nothing more will come from that.
    pub fn expect_from(&mut self, selector: Selector) -> Result<()> {
        let Some(id) = selector.from else { return Ok(()) };
        let (endpoint, _) = self.open_endpoint(id)?;
        if endpoint.life.peer_closed {
            return Err(closing::peer_closed().about(&endpoint.name));
        }
        endpoint.life.has_receives = true;
        Ok(())
    }

    #[cold]
    pub(super) fn post_again(&mut self) {
        let mut to_repost = std::mem::take(&mut self.hub.to_repost);
        to_repost.sort_by_key(|receive| receive.rank);
        for receive in to_repost {
            if let Some(message) = self.hub.claim(receive.selector) {
                self.collect(message.payload, message.tag, receive);
            } else if let Err(error) = self.expect_from(receive.selector) {
                self.hub.events.done(receive.token, Err(error));
            } else {
                self.hub.posted.restore(receive);
            }
        }
    }

    pub fn fetch(&mut self, payload: Payload, tag: u64, buffer: Buffer, token: Token) {
        self.collect(
            payload,
            tag,
            Receive { selector: Selector { tag, mask: u64::MAX, from: None }, buffer, token, rank: 0 },
        );
    }

    /// Gets a payload that has left matching into a receive's buffer.
    fn collect(&mut self, payload: Payload, tag: u64, receive: Receive) {
        let block = match payload {
            Payload::Here(block) => block,
            Payload::Coming(parcel) => {
                if let Some(RendezvousState::Arriving(waiting)) =
                    self.hub.parcels.entries.get_mut(parcel.id).map(|entry| &mut entry.whereabouts)
                {
                    *waiting = Some((receive, tag));
                    return;
                }
                match self.unwrap(&parcel) {
                    RendezvousState::Here(block) => block,
                    RendezvousState::Offered(from, offer) => {
                        return rendezvous::accept(
                            &mut self.endpoints[from],
                            offer,
                            receive,
                            tag,
                            &mut self.hub,
                        );
                    }
                    RendezvousState::Lost(loss) => return self.hub.fail_receive(receive, &loss),
                    RendezvousState::Arriving(_) => {
                        return self.hub.events.done(receive.token, Err(closing::gone()));
                    }
                }
            }
        };
        self.hub.fill_and_report(receive.token, receive.buffer, tag, &block);
        self.hub.pool.recycle(block);
    }

    /// Takes a parcel out of the hub and out of its endpoint, and its block off the budget.
    fn unwrap(&mut self, parcel: &RendezvousHandle) -> RendezvousState {
        let whereabouts =
            self.hub.parcels.entries.remove(parcel.id).map_or_else(
                || RendezvousState::Lost(Loss::Failed(closing::gone())),
                |entry| entry.whereabouts,
            );
        match &whereabouts {
            RendezvousState::Here(block) => self.hub.release(block.footprint()),
            RendezvousState::Offered(from, offer) => {
                _ = self.endpoints[*from].inbox.offers.remove(offer.id, &mut self.hub)
            }
            RendezvousState::Arriving(_) | RendezvousState::Lost(_) => {}
        }
        whereabouts
    }

    pub fn discard(&mut self, payload: Payload, refusal: Option<u8>) {
        self.drop_payload(payload, refusal.map_or(Verdict::Taken, Verdict::Rejected));
    }

    pub fn abandon(&mut self, payload: Payload) {
        self.drop_payload(payload, Verdict::Abandoned);
    }

    fn drop_payload(&mut self, payload: Payload, verdict: Verdict) {
        let whereabouts = match payload {
            Payload::Here(block) => RendezvousState::Here(block),
            Payload::Coming(parcel) => self.unwrap(&parcel),
        };
        match whereabouts {
            RendezvousState::Here(block) => self.hub.pool.recycle(block),
            RendezvousState::Offered(from, offer) => {
                rendezvous::finish(&mut self.endpoints[from], offer.id, verdict, &mut self.hub);
            }
            RendezvousState::Arriving(_) | RendezvousState::Lost(_) => {}
        }
    }

    pub fn take_whole(&mut self, selector: Selector) -> Result<Option<(u64, Block)>> {
        let Some(spot) = self.hub.find(selector) else {
            self.hub.events.watch_arrivals();
            return self.expect_from(selector).map(|()| None);
        };
        if let Payload::Coming(RendezvousHandle { id, .. }) = self.hub.unexpected.get(spot).payload {
            if let RendezvousState::Offered(from, offer) = self.hub.parcels.entries[id].whereabouts {
                rendezvous::adopt(&mut self.endpoints[from], id, offer, &mut self.hub)?;
            }
            if let RendezvousState::Arriving(_) = self.hub.parcels.entries[id].whereabouts {
                self.hub.events.watch_arrivals();
                return Ok(None);
            }
        }
        let Some(Unreceived { tag, payload, .. }) = self.hub.claim(selector) else { return Ok(None) };
        match payload {
            Payload::Here(block) => Ok(Some((tag, block))),
            Payload::Coming(parcel) => match self.unwrap(&parcel) {
                RendezvousState::Here(block) => Ok(Some((tag, block))),
                RendezvousState::Lost(loss) => Err(self.hub.report_loss(selector, &loss)),
                RendezvousState::Offered(..) | RendezvousState::Arriving(_) => Ok(None),
            },
        }
    }
}

/// Receiving streams.
impl Protocol {
    #[inline]
    pub fn receive_stream(
        &mut self,
        id: EndpointId,
        buffer: Buffer,
        until: StreamRead,
        token: Token,
    ) -> Result<Started> {
        self.with_stream(id, |stream, hub| stream.receive(buffer, until, token, hub))
    }

    pub fn take_stream(&mut self, id: EndpointId) -> Result<Option<Block>> {
        self.with_stream(id, |stream, hub| stream.take_block(hub))
    }

    pub fn try_read_stream(&mut self, id: EndpointId, room: &mut [u8]) -> Result<Option<usize>> {
        self.with_stream(id, |stream, hub| stream.try_read(room, hub))
    }

    pub fn stream_available(&mut self, id: EndpointId) -> Result<usize> {
        Ok(self.endpoint(id)?.stream.available())
    }

    #[inline]
    fn with_stream<R>(
        &mut self,
        id: EndpointId,
        read: impl FnOnce(&mut Stream, &mut Hub) -> Result<R>,
    ) -> Result<R> {
        let endpoint = self
            .endpoints
            .get_mut(id)
            .filter(|endpoint| endpoint.life.owner != Owner::Closed)
            .ok_or_else(closing::gone)?;
        if endpoint.grants[Account::Stream].is_due() {
            self.hub.mark(id);
        }
        read(&mut endpoint.stream, &mut self.hub)
    }

    pub fn next_readable(&mut self) -> Option<EndpointId> {
        while let Some(id) = self.hub.readable.pop_front() {
            let Some(endpoint) = self.endpoints.get_mut(id) else { continue };
            endpoint.stream.listed = false;
            if endpoint.stream.has_bytes() && endpoint.life.owner == Owner::Caller {
                return Some(id);
            }
        }
        None
    }

    /// Gives the caller an endpoint that the peer opened.
    pub fn hand_over(&mut self, id: EndpointId, watched: bool) {
        let endpoint = &mut self.endpoints[id];
        (endpoint.life.owner, endpoint.life.watched) = (Owner::Caller, watched);
        if endpoint.stream.has_bytes() {
            endpoint.stream.list(id, &mut self.hub);
        }
        if let Some(error) = endpoint.life.failure.clone().filter(|_| endpoint.life.loans == 0) {
            self.hub.events.push(Event::Failed(id, error));
        }
    }
}
