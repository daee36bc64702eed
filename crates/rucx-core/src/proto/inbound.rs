//! What each frame and each body byte from a peer does.
//!
//! Nothing here sends. Answers are queued and their endpoint is marked, for the pump that follows.
//! A frame that makes no sense fails its own endpoint and no other.

use super::Protocol;
use super::credit::Account;
use super::endpoint::Endpoint;
use super::event::ActiveMessage;
use super::hub::{Hub, Notice};
use super::lane::Arriving;
use super::matching::Unreceived;
use super::outbox::Reply;
use super::parcel::{Payload, RendezvousHandle, RendezvousState};
use super::sink::{Purpose, Sink};
use super::wire::{
    ACK, Carriage, Control, EAGER_LIMIT, Envelope, Frame, INLINE_TAG, Message, Rts, SendMode, Verdict,
};
use super::{closing, poll_fast, rendezvous, sharing, staging, target};
use crate::buffer::{Buffer, Outcome, copy};
use crate::memory::Denial;
use crate::transport::{FetchId, Fetched, LaneId, Receiver};
use crate::{Error, ErrorKind, Result};

impl Receiver for Protocol {
    #[inline(always)]
    fn frame(&mut self, lane: LaneId, kind: u8, bytes: &[u8]) {
        // The common case, kept apart from the rest so that it inlines into the transport's loop.
        if kind == INLINE_TAG
            && let Some((tag, bytes)) = bytes.split_first_chunk()
            && let Some(endpoint) = self.endpoints.get_mut(lane.endpoint).filter(|endpoint| endpoint.plain)
        {
            poll_fast::note_inline(endpoint, Account::Tagged, 1, bytes.len(), 0, &mut self.hub);
            if let Err(error) = self.hub.deliver(lane.endpoint, u64::from_le_bytes(*tag), bytes) {
                endpoint.fail(&error, &mut self.hub);
            }
        } else {
            self.other_frame(lane, kind, bytes);
        }
    }

    fn body(&mut self, lane: LaneId, bytes: &[u8]) {
        self.handle(lane, |inbound| inbound.body(bytes));
    }

    fn place(&mut self, lane: LaneId, fill: &mut dyn FnMut(&mut [u8]) -> usize) {
        self.handle(lane, |inbound| inbound.place(fill));
    }

    fn writable(&mut self, lane: LaneId) {
        self.hub.mark(lane.endpoint);
    }

    fn fetched(&mut self, id: FetchId, buffer: Buffer, outcome: Fetched) {
        let Some((from, sink)) = self.hub.fetches.remove(id) else { return };
        let sink = Sink { buffer, ..sink };
        match self.endpoints.get_mut(from) {
            Some(endpoint) if endpoint.life.failure.is_none() => {
                rendezvous::handle_fetched(endpoint, sink, outcome, &mut self.hub)
            }
            endpoint => {
                let error = endpoint.and_then(|endpoint| endpoint.life.failure.clone());
                sink.fail(&closing::loss(from, &error.unwrap_or_else(closing::closed_here)), &mut self.hub)
            }
        }
    }

    fn closed(&mut self, lane: LaneId, error: Error) {
        self.handle(lane, |inbound| {
            closing::handle_link_end(inbound.endpoint, inbound.lane, error, inbound.hub)
        });
    }
}

impl Protocol {
    #[inline(never)]
    fn other_frame(&mut self, lane: LaneId, kind: u8, bytes: &[u8]) {
        self.handle(
            lane,
            #[inline(always)]
            |inbound| {
                if kind != ACK {
                    inbound.note_arrival(1, bytes.len());
                }
                match Frame::decode(kind, bytes) {
                    Some(Frame::Message(message)) => inbound.message(message),
                    Some(Frame::Control(control)) => inbound.control(control),
                    None if kind == sharing::SHARE => {
                        sharing::handle_share(inbound.endpoint, bytes, inbound.hub)
                    }
                    None => Err(Error::protocol(format_args!(
                        "a frame of kind {kind:#x} and {} bytes is malformed",
                        bytes.len()
                    ))),
                }
            },
        );
    }

    #[inline(always)]
    fn handle(&mut self, lane: LaneId, body: impl FnOnce(&mut Inbound<'_>) -> Result<()>) {
        let Some(endpoint) =
            self.endpoints.get_mut(lane.endpoint).filter(|endpoint| endpoint.life.failure.is_none())
        else {
            return;
        };
        if let Err(error) = body(&mut Inbound { endpoint, lane: lane.index.into(), hub: &mut self.hub }) {
            endpoint.fail(&error, &mut self.hub);
        }
    }
}

/// One lane of a live endpoint, while it delivers.
struct Inbound<'a> {
    endpoint: &'a mut Endpoint,
    lane: usize,
    hub: &'a mut Hub,
}

impl Inbound<'_> {
    #[inline(always)]
    fn note_arrival(&mut self, positions: usize, bytes: usize) {
        if !self.endpoint.plain {
            self.endpoint.lanes[self.lane].note_arrival(positions, bytes);
            self.hub.mark(self.endpoint.id);
        }
    }

    #[inline(always)]
    fn message(&mut self, Message { envelope, header, carriage }: Message<'_>) -> Result<()> {
        let Self { endpoint, hub, .. } = self;
        if endpoint.lanes[self.lane].arriving.left > 0 {
            return Err(Error::protocol("a message began in the middle of another"));
        }
        if !matches!(envelope, Envelope::Data { .. }) {
            endpoint.counters.by(&carriage).received(carriage.len());
        }
        let (account, bytes) = match carriage {
            Carriage::Rts(_) => (Some(Account::Offers), header.len()),
            _ => (envelope.account(), header.len().wrapping_add(carriage.len())),
        };
        if account.is_some_and(|account| endpoint.grants[account].consume(bytes)) {
            hub.mark(endpoint.id);
        }
        match (envelope, carriage) {
            (Envelope::Tag(_) | Envelope::Notice(_) | Envelope::Active { .. }, _)
                if endpoint.life.drops_messages =>
            {
                self.drop_message(carriage);
                Ok(())
            }
            (Envelope::Active { id, reply }, Carriage::Inline(bytes)) => {
                let mut block = hub.pool.take_aligned(bytes.len(), hub.alignment, header)?;
                copy(&mut block, bytes);
                let reply = endpoint.lend(reply);
                hub.push_active(ActiveMessage { id, reply, block, remote: None });
                Ok(())
            }
            (Envelope::Stream, Carriage::Inline(bytes)) => {
                endpoint.stream.handle_bytes(endpoint.id, bytes, hub)
            }
            (Envelope::Put { region, address }, Carriage::Inline(bytes)) => {
                if !endpoint.target.handle_put(region, address, bytes, hub) {
                    staging::handle_put(endpoint, region, address, bytes, hub);
                }
                Ok(())
            }
            _ => self.rarer_message(envelope, header, carriage),
        }
    }

    /// An earlier message has been abandoned, and this one must not be delivered past that gap.
    #[cold]
    fn drop_message(&mut self, carriage: Carriage<'_>) {
        match carriage {
            Carriage::Inline(_) => {}
            Carriage::Body(length) => self.await_body(Sink {
                error: Some(closing::closed_here()),
                ..Sink::new(Buffer::empty(), length, Purpose::Nothing)
            }),
            Carriage::Rts(offer) => rendezvous::finish(self.endpoint, offer.id, Verdict::Abandoned, self.hub),
        }
    }

    #[inline(never)]
    fn rarer_message(&mut self, envelope: Envelope, header: &[u8], carriage: Carriage<'_>) -> Result<()> {
        let Self { endpoint, hub, .. } = self;
        let void = matches!(envelope, Envelope::Notice(_)) && endpoint.target.put_refused;
        match (envelope, carriage) {
            (Envelope::Notice(_), Carriage::Inline(_)) if void => {}
            (Envelope::Notice(_), Carriage::Rts(offer)) if void => {
                rendezvous::finish(endpoint, offer.id, Verdict::Taken, hub)
            }
            (Envelope::Tag(tag) | Envelope::Notice(tag), Carriage::Inline(bytes)) => {
                hub.deliver(endpoint.id, tag, bytes)?
            }
            (Envelope::Tag(_) | Envelope::Active { .. }, Carriage::Body(length)) if length > EAGER_LIMIT => {
                return Err(Error::protocol(format_args!("it sent {length} bytes without asking")));
            }
            (Envelope::Tag(tag), Carriage::Body(length)) => {
                let sink = self.open_tagged(tag, length)?;
                self.await_body(sink);
            }
            (Envelope::Tag(tag) | Envelope::Notice(tag), Carriage::Rts(offer)) => {
                self.note_offer(offer);
                match self.hub.posted.take(tag, self.endpoint.id) {
                    Some(receive) => rendezvous::accept(self.endpoint, offer, receive, tag, self.hub),
                    None => {
                        let payload = Payload::Coming(self.shelve(offer, None)?);
                        self.hub.announce(Unreceived { tag, payload, from: self.endpoint.id });
                    }
                }
            }
            (Envelope::Active { id, reply }, Carriage::Body(length)) => {
                let block = hub.pool.take_aligned(length, hub.alignment, header)?;
                self.await_body(Sink::new(block.into(), length, Purpose::Active { id, reply }));
            }
            (Envelope::Active { id, reply }, Carriage::Rts(offer)) => {
                let (block, reply) = (hub.pool.take_aligned(0, 1, header)?, endpoint.lend(reply));
                self.note_offer(offer);
                let remote = Some(self.shelve(offer, Some(header))?);
                self.hub.push_active(ActiveMessage { id, reply, block, remote });
            }
            (Envelope::Stream, Carriage::Body(left)) => {
                endpoint.lanes[self.lane].arriving = Arriving { sink: None, offset: 0, left }
            }
            (Envelope::Put { region, address }, Carriage::Body(length)) => {
                let sink = endpoint.target.open_put(region, address, length, hub);
                self.await_body(sink);
            }
            (Envelope::Data { sink, offset }, Carriage::Inline(_) | Carriage::Body(_)) => {
                self.data(sink as usize, offset, carriage)?
            }
            _ => return Err(Error::protocol("that kind of message cannot travel that way")),
        }
        Ok(())
    }

    fn open_tagged(&mut self, tag: u64, length: usize) -> Result<Sink> {
        let (hub, from) = (&mut *self.hub, self.endpoint.id);
        if let Some(receive) = hub.posted.take(tag, from) {
            return Ok(Sink {
                error: receive.buffer.check_fit(tag, length).err(),
                ..Sink::for_receive(receive, tag, length)
            });
        }
        let block = hub.pool.take(length)?;
        hub.budget.hold(block.footprint());
        let parcel = hub.parcels.add(length, RendezvousState::Arriving(None), false);
        let sink = Sink::new(block.into(), length, Purpose::RendezvousHandle(parcel.id));
        hub.announce(Unreceived { tag, from, payload: Payload::Coming(parcel) });
        Ok(sink)
    }

    fn note_offer(&mut self, offer: Rts) {
        if self.endpoint.life.meets_large_message(offer.length) {
            self.hub.notices.push(Notice::WantsRails(self.endpoint.id));
        }
    }

    /// Keeps an offer until somebody asks for its bytes. One with a header is an active message's, which goes to
    /// the caller at once.
    fn shelve(&mut self, offer: Rts, header: Option<&[u8]>) -> Result<RendezvousHandle> {
        let Self { endpoint: Endpoint { id, inbox, life, .. }, hub, .. } = self;
        if inbox.offers.parcel_of(offer.id).is_some() {
            return Err(Error::protocol("it made one offer twice"));
        }
        hub.budget.check_offer(super::credit::OVERHEAD + header.map_or(0, <[u8]>::len))?;
        let parcel = hub.parcels.add(offer.length, RendezvousState::Offered(*id, offer), header.is_some());
        inbox.offers.insert(offer, parcel.id, header.map_or(0, <[u8]>::len), hub);
        if offer.mode == SendMode::Buffered || life.is_closing() {
            hub.mark(*id);
        }
        Ok(parcel)
    }

    fn await_body(&mut self, sink: Sink) {
        let left = sink.length;
        let index = self.endpoint.inbox.sinks.insert(sink);
        self.endpoint.lanes[self.lane].arriving = Arriving { sink: Some(index), offset: 0, left };
        self.note_filled(index, 0);
    }

    fn data(&mut self, index: usize, offset: usize, carriage: Carriage<'_>) -> Result<()> {
        let Endpoint { inbox, lanes, counters, .. } = &mut *self.endpoint;
        let length = carriage.len();
        let sink = inbox.sinks.get_mut(index).filter(|sink| {
            let asked = sink.offer.is_some() || matches!(sink.purpose, Purpose::Answer { .. });
            asked && length <= sink.left && offset <= sink.length - length
        });
        let sink = sink.ok_or_else(unasked)?;
        sink.striped |= self.lane > 0;
        match sink.offer {
            Some(_) => lanes[self.lane].chunks_received += length as u64,
            None => counters.by(&carriage).received(length),
        }
        match carriage {
            Carriage::Inline(bytes) => {
                sink.write(offset, bytes);
                self.note_filled(index, length);
            }
            _ => lanes[self.lane].arriving = Arriving { sink: Some(index), offset, left: length },
        }
        Ok(())
    }

    fn body(&mut self, bytes: &[u8]) -> Result<()> {
        let Arriving { sink, offset, left } = self.endpoint.lanes[self.lane].arriving;
        if bytes.len() > left {
            return Err(unasked());
        }
        match sink.filter(|_| left > 0) {
            Some(index) => self.sink_for(index, offset, left)?.write(offset, bytes),
            None => self.endpoint.stream.handle_bytes(self.endpoint.id, bytes, self.hub)?,
        }
        self.advance(bytes.len());
        Ok(())
    }

    fn place(&mut self, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<()> {
        let Arriving { sink, offset, left } = self.endpoint.lanes[self.lane].arriving;
        let count = match sink {
            _ if left == 0 => 0,
            Some(index) => self.sink_for(index, offset, left)?.place(offset, offset + left, fill),
            None => self.endpoint.stream.place(left, fill, self.hub),
        };
        self.advance(count);
        Ok(())
    }

    /// A faulty peer can end a sink under an arriving body, so it is checked at each use.
    fn sink_for(&mut self, index: usize, offset: usize, left: usize) -> Result<&mut Sink> {
        self.endpoint
            .inbox
            .sinks
            .get_mut(index)
            .filter(|sink| left <= sink.left && offset <= sink.length - left)
            .ok_or_else(unasked)
    }

    fn advance(&mut self, count: usize) {
        if count == 0 {
            return;
        }
        self.note_arrival(count, count);
        let arriving = &mut self.endpoint.lanes[self.lane].arriving;
        (arriving.offset, arriving.left) = (arriving.offset + count, arriving.left - count);
        if let Some(index) = arriving.sink {
            self.note_filled(index, count);
        }
    }

    fn note_filled(&mut self, index: usize, count: usize) {
        let left = &mut self.endpoint.inbox.sinks[index].left;
        *left -= count;
        if *left > 0 {
            return;
        }
        let mut sink = self.endpoint.take_sink(index, self.hub);
        let Self { endpoint, hub, .. } = self;
        let mut reply = None;
        match sink.purpose {
            Purpose::Active { reply: wanted, .. } => reply = endpoint.lend(wanted),
            Purpose::Put => {
                endpoint.target.note_put(sink.error.as_ref().map_or(Ok(()), |_| Err(Denial::Unknown)))
            }
            _ => {}
        }
        if let Some(offer) = sink.offer.filter(|_| sink.striped) {
            rendezvous::finish(endpoint, offer.id, Verdict::Taken, hub);
        }
        match sink.purpose {
            _ if sink.buffer.is_on_gpu() && sink.error.is_none() => staging::complete(endpoint, sink, hub),
            Purpose::Put if sink.buffer.is_on_gpu() => staging::complete(endpoint, sink, hub),
            Purpose::Answer { token, serial } => {
                let result = sink.error.map_or(Ok(Outcome { tag: 0, length: sink.length }), Err);
                endpoint.end_access(token, serial, sink.buffer, result, hub);
            }
            _ => sink.complete(reply, hub),
        }
    }

    /// Ends a get or an atomic that has no data coming.
    #[inline]
    fn answer(&mut self, sink: u64, result: Result<Outcome>) -> Result<()> {
        let Some(&Sink { purpose: Purpose::Answer { token, serial }, .. }) =
            self.endpoint.inbox.sinks.get(sink as usize)
        else {
            return Err(unasked());
        };
        let buffer = self.endpoint.take_sink(sink as usize, self.hub).buffer;
        self.endpoint.end_access(token, serial, buffer, result, self.hub);
        Ok(())
    }

    #[inline(always)]
    fn control(&mut self, control: Control) -> Result<()> {
        let Self { endpoint, hub, .. } = self;
        if let Some(bytes) = control.reply_bytes() {
            endpoint.grants[Account::Replies].consume(bytes);
        }
        match control {
            Control::Fetched { sink, value } => {
                return self.answer(sink, Ok(Outcome { tag: value, length: 0 }));
            }
            Control::Refused { sink, denial } => {
                let error =
                    Error::from(Denial::from_wire(denial).unwrap_or(Denial::Unknown)).about(&endpoint.name);
                return self.answer(sink, Err(error));
            }
            Control::Cts { offer, sink, offset, length, ordered } => {
                rendezvous::handle_cts(endpoint, offer, sink, offset, length, ordered, hub)?
            }
            Control::Fin { offer, verdict } => rendezvous::handle_fin(endpoint, offer, verdict, hub)?,
            Control::Withdraw { offer, faulted } => {
                rendezvous::handle_withdraw(endpoint, offer, faulted, hub)
            }
            Control::Credit { account, bytes } => endpoint.credit[account].handle_grant(bytes),
            Control::Get { sink, region, address, length } => {
                let reply = target::answer_get(&mut endpoint.outbox, sink, region, address, length, hub)?;
                endpoint.outbox.replies.push_back(reply);
            }
            Control::Atomic { sink, region, address, atomic } => {
                let Some(reply) = endpoint.target.handle_atomic(sink, region, address, atomic, hub) else {
                    return Ok(());
                };
                endpoint.outbox.replies.push_back(Reply::Control(reply));
            }
            Control::Flush { serial } => {
                endpoint.outbox.replies.push_back(Reply::Control(endpoint.target.handle_flush(serial)))
            }
            Control::Flushed { serial, denial } => {
                let refusal =
                    Denial::from_wire(denial).map(|denial| Error::from(denial).about(&endpoint.name));
                endpoint.accesses.handle_flushed(serial, refusal)
            }
            Control::Close => closing::handle_peer_close(endpoint, hub),
            Control::RailLost => {
                return Err(Error::new(
                    ErrorKind::PeerLost,
                    "one of the links was reset with data under way",
                ));
            }
            Control::Ack { position } => {
                let journal = endpoint.lanes[self.lane].journal.as_mut();
                journal
                    .ok_or_else(|| Error::protocol("it uses failover mode, and this side does not"))?
                    .handle_ack(position)?;
            }
        }
        hub.mark(endpoint.id);
        Ok(())
    }
}

#[cold]
fn unasked() -> Error {
    Error::protocol("it sent data that was neither announced nor asked for")
}
