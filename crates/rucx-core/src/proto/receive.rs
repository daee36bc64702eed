//! Hands each frame and each body byte from a peer to its protocol.
//!
//! Nothing here sends. Answers are queued and their endpoint is scheduled, for the advance that follows.
//! A frame that makes no sense fails its own endpoint and no other.

use std::sync::Arc;

use super::credit::Account;
use super::event::Completer;
use super::inbox::{Purpose, Sink};
use super::lane::{Arriving, rail};
use super::wire::{self, Carriage, Control, EAGER_LIMIT, Frame, Message, Rts, Verdict};
use super::{Endpoint, Envelope, Protocol, WorkerState, am, close, device, rma, rndv, stream, tag};
use crate::buffer::{Buffer, FillRuns, Outcome};
use crate::memory::Region;
use crate::transport::{FetchId, Fetched, LaneId, Receiver, Records};
use crate::{Error, Result};

impl Protocol {
    /// The fast paths, which take the commonest records where they lie. `None` leaves the oldest one for
    /// [`Receiver::frame`], with nothing changed. Active messages have [fast paths of their own](am).
    #[inline(always)]
    pub fn poll_fast(&mut self, mut records: impl Records, done: &mut impl Completer) -> Option<()> {
        let endpoint =
            self.endpoints.get_mut(records.endpoint()).filter(|endpoint| endpoint.receives_inline)?;
        let worker = &mut self.worker;
        match records.kind() {
            wire::INLINE_TAG => {
                let in_order = if records.is_answer() {
                    tag::poll_one(endpoint, records.reborrow(), worker, done)
                } else {
                    tag::poll_burst(endpoint, records.reborrow(), worker, done)
                };
                match in_order {
                    None if worker.tags.posted.len() == 0 => tag::poll_unexpected(endpoint, records, worker),
                    None => tag::poll_out_of_order(endpoint, records, worker, done),
                    taken => taken,
                }
            }
            wire::SYNCHRONOUS_TAG => tag::poll_synchronous(endpoint, records, worker, done),
            wire::FIN => rndv::poll_fin(endpoint, records, &mut worker.common, done),
            wire::INLINE_STREAM => stream::poll(endpoint, records, &mut worker.common, done),
            wire::ATOMIC => rma::poll_atomic(endpoint, records, worker),
            wire::FETCHED => rma::poll_fetched(endpoint, records, &mut worker.common, done),
            _ => None,
        }
    }

    /// Runs a handler, unless the endpoint has ended. An error ends it.
    #[inline(always)]
    fn handle(&mut self, lane: LaneId, handler: impl FnOnce(&mut Inbound<'_>) -> Result<()>) {
        let Some(endpoint) = self.endpoints.get_mut(lane.endpoint) else { return };
        // What a rail still delivers after it has been given up is sent again.
        if !endpoint.state.is_failed()
            && (lane.index == 0 || endpoint.lanes[lane.index.into()].rail.is_in_use())
            && let Err(error) =
                handler(&mut Inbound { endpoint, lane: lane.index.into(), worker: &mut self.worker })
        {
            endpoint.fail(&error, &mut self.worker.common);
        }
    }

    #[inline(never)]
    fn handle_frame(&mut self, lane: LaneId, kind: u8, bytes: &[u8]) {
        self.handle(lane, |inbound| inbound.frame(kind, bytes));
    }
}

impl Receiver for Protocol {
    #[inline(always)]
    fn frame(&mut self, lane: LaneId, kind: u8, bytes: &[u8]) {
        self.worker.common.bytes_moved += bytes.len() as u64;
        // The commonest frame is kept apart from the rest, so that it inlines into the link's loop.
        if kind == wire::INLINE_TAG
            && let Some((tag, bytes)) = bytes.split_first_chunk()
            && let Some(endpoint) = self.endpoints.get_mut(lane.endpoint).filter(|own| own.receives_inline)
        {
            let WorkerState { tags, common, .. } = &mut self.worker;
            endpoint.note_inline(Account::Tagged, 1, (bytes.len(), 0), common);
            if let Err(error) = tags.deliver(lane.endpoint, u64::from_le_bytes(*tag), bytes, common) {
                endpoint.fail(&error, common);
            }
        } else {
            self.handle_frame(lane, kind, bytes);
        }
    }

    fn body(&mut self, lane: LaneId, bytes: &[u8]) {
        self.handle(lane, |inbound| inbound.body(bytes));
    }

    fn place(&mut self, lane: LaneId, fill: &mut dyn FnMut(&mut [u8]) -> usize) {
        self.handle(lane, |inbound| inbound.place(fill));
    }

    fn place_runs(&mut self, lane: LaneId, most: usize, fill: FillRuns<'_>) {
        self.handle(lane, |inbound| inbound.place_runs(most, fill));
    }

    fn region(&mut self, id: u64) -> Option<Arc<Region>> {
        self.worker.rma.regions.all.find(id)
    }

    fn writable(&mut self, lane: LaneId) {
        self.schedule(lane.endpoint);
    }

    fn fetched(&mut self, id: FetchId, buffer: Buffer, outcome: Fetched) {
        let Some((from, sink)) = self.worker.fetches.remove(id) else { return };
        let (sink, worker) = (Sink { buffer, ..sink }, &mut self.worker);
        worker.common.bytes_moved += if outcome == Fetched::Done { sink.length as u64 } else { 0 };
        let Some(endpoint) = self.endpoints.get_mut(from) else {
            return sink.fail(&close::loss(from, &close::closed_here()), worker);
        };
        match (endpoint.state.error(), &sink.purpose) {
            (Some(error), _) => sink.fail(&close::loss(from, error), worker),
            (None, Purpose::Offload { .. }) => {
                rma::handle_offloaded(endpoint, sink, outcome, &mut worker.common)
            }
            (None, _) => rndv::handle_fetched(endpoint, sink, outcome, worker),
        }
    }

    fn closed(&mut self, lane: LaneId, error: Error) {
        self.handle(lane, |inbound| {
            close::handle_link_end(inbound.endpoint, inbound.lane, error, inbound.worker)
        });
    }
}

/// One lane of a live endpoint, while it delivers.
struct Inbound<'a> {
    endpoint: &'a mut Endpoint,
    lane: usize,
    worker: &'a mut WorkerState,
}

impl Inbound<'_> {
    #[inline(always)]
    fn frame(&mut self, kind: u8, bytes: &[u8]) -> Result<()> {
        // Acknowledgements belong to one link, and have no position in the journal.
        if kind != wire::ACK {
            self.note_arrival(1, bytes.len());
        }
        match Frame::decode(kind, bytes) {
            Some(Frame::Message(message)) => self.message(message),
            Some(Frame::Control(control)) => self.control(control),
            None if kind == device::IPC_OFFER => {
                device::handle_offer(self.endpoint, bytes, &self.worker.common.copies)
            }
            None if matches!(kind, rma::GET_LIST | rma::PUT_LIST) => {
                rma::handle_list(self.endpoint, kind, bytes, self.worker)
            }
            None => Err(Error::protocol(format_args!(
                "a frame of kind {kind:#x} and {} bytes is malformed",
                bytes.len()
            ))),
        }
    }

    #[inline]
    fn note_arrival(&mut self, positions: usize, bytes: usize) {
        if !self.endpoint.receives_inline
            && let Some(journal) = &mut self.endpoint.lanes[self.lane].journal
        {
            journal.note_arrival(positions, bytes);
            self.worker.common.schedule(self.endpoint.id);
        }
    }

    #[inline(always)]
    fn message(&mut self, Message { envelope, header, carriage }: Message<'_>) -> Result<()> {
        let Self { endpoint, worker, .. } = self;
        if endpoint.lanes[self.lane].arriving.left > 0 {
            return Err(Error::protocol("a message began in the middle of another"));
        }
        if !matches!(envelope, Envelope::Data { .. }) {
            endpoint.counters.by(&carriage).received(carriage.len());
        }
        let (account, bytes) = match carriage {
            Carriage::Rts(_) => (Some(Account::Rts), header.len()),
            Carriage::Synchronous(_, bytes) => (Some(Account::Rts), bytes.len()),
            _ => (envelope.account(), header.len().wrapping_add(carriage.len())),
        };
        if account.is_some_and(|account| endpoint.flow.grant(account).consume(bytes)) {
            worker.common.schedule(endpoint.id);
        }
        // Inline messages are handled here, and the others out of line.
        match (envelope, carriage) {
            (Envelope::Tag(_) | Envelope::Notice(_) | Envelope::Active { .. }, _)
                if endpoint.close.drops_messages =>
            {
                self.drop_message(carriage, Verdict::Abandoned);
                Ok(())
            }
            (Envelope::Active { id, reply }, Carriage::Inline(bytes)) => {
                am::handle_inline(endpoint, (id, reply), header, bytes, worker)
            }
            (Envelope::Stream, Carriage::Inline(bytes)) => {
                endpoint.stream.handle_bytes(endpoint.id, bytes, &mut worker.common)
            }
            (Envelope::Put { region, address }, Carriage::Inline(bytes)) => {
                rma::handle_put(endpoint, region, address, bytes, worker);
                Ok(())
            }
            _ => self.other_message(envelope, header, carriage),
        }
    }

    #[inline(never)]
    fn other_message(&mut self, envelope: Envelope, header: &[u8], carriage: Carriage<'_>) -> Result<()> {
        let Self { endpoint, worker, .. } = self;
        let sink = match (envelope, carriage) {
            // A notice would announce data that is not there.
            (Envelope::Notice(_), Carriage::Inline(_) | Carriage::Rts(_)) if endpoint.target.put_refused => {
                self.drop_message(carriage, Verdict::Taken);
                return Ok(());
            }
            (Envelope::Tag(tag) | Envelope::Notice(tag), Carriage::Inline(bytes)) => {
                return worker.tags.deliver(endpoint.id, tag, bytes, &mut worker.common);
            }
            (Envelope::Tag(tag) | Envelope::Notice(tag), Carriage::Rts(rts)) => {
                return tag::handle_rts(endpoint, tag, rts, worker);
            }
            (Envelope::Tag(tag), Carriage::Synchronous(id, bytes)) => {
                return tag::handle_synchronous(endpoint, tag, id, bytes, worker);
            }
            (Envelope::Active { id, reply }, Carriage::Rts(rts)) => {
                return am::handle_rts(endpoint, (id, reply), header, rts, worker);
            }
            (Envelope::Data { sink, offset }, Carriage::Inline(_) | Carriage::Body(_)) => {
                return self.data(sink as usize, offset, carriage);
            }
            (Envelope::StreamEnd, Carriage::Inline([])) => {
                stream::handle_end(endpoint, &mut worker.common);
                return Ok(());
            }
            (Envelope::Stream, Carriage::Body(left)) => {
                endpoint.lanes[self.lane].arriving = Arriving { sink: None, offset: 0, left };
                return Ok(());
            }
            (Envelope::Tag(_) | Envelope::Active { .. }, Carriage::Body(length)) if length > EAGER_LIMIT => {
                return Err(Error::protocol(format_args!("it sent {length} bytes without asking")));
            }
            (Envelope::Tag(tag), Carriage::Body(length)) => tag::open_body(endpoint.id, tag, length, worker)?,
            (Envelope::Active { id, reply }, Carriage::Body(length)) => {
                worker.common.events.make_room()?;
                let block = worker.common.pool.take_aligned(length, worker.am_alignment, header)?;
                Sink::new(block.into(), length, Purpose::Active { id, reply })
            }
            (Envelope::Put { region, address }, Carriage::Body(length)) => {
                endpoint.target.open_put(region, address, length, &mut worker.rma.regions)
            }
            _ => return Err(Error::protocol("that kind of message cannot travel that way")),
        };
        self.await_body(sink);
        Ok(())
    }

    /// Skips a message. A sender that waits for it gets the verdict.
    #[cold]
    fn drop_message(&mut self, carriage: Carriage<'_>, verdict: Verdict) {
        match carriage {
            Carriage::Inline(_) => {}
            Carriage::Body(length) => {
                self.await_body(Sink::failed(length, Purpose::Discard, close::closed_here()))
            }
            Carriage::Rts(Rts { id, .. }) | Carriage::Synchronous(id, _) => {
                rndv::send_fin(self.endpoint, id, verdict, &mut self.worker.common)
            }
        }
    }

    fn await_body(&mut self, sink: Sink) {
        let left = sink.length;
        let index = self.endpoint.inbox.sinks.insert(sink);
        self.endpoint.lanes[self.lane].arriving = Arriving { sink: Some(index), offset: 0, left };
        // An empty body is over already.
        self.note_filled(index, 0);
    }

    /// A chunk of what a CTS or a get asked for.
    fn data(&mut self, index: usize, offset: usize, carriage: Carriage<'_>) -> Result<()> {
        let Endpoint { inbox, lanes, counters, .. } = &mut *self.endpoint;
        let length = carriage.len();
        let sink = inbox.sink_with_room(index, offset, length)?;
        match (sink.rts, &sink.purpose) {
            (Some(_), _) => lanes[self.lane].chunks_received += length as u64,
            (None, Purpose::Reply { .. }) => counters.by(&carriage).received(length),
            (None, _) => return Err(wire::unasked()),
        }
        sink.striped |= self.lane > 0;
        if let Carriage::Inline(bytes) = carriage {
            sink.write_to_chunk_end(offset, bytes);
            self.note_filled(index, length);
        } else {
            lanes[self.lane].arriving = Arriving { sink: Some(index), offset, left: length };
        }
        Ok(())
    }

    fn body(&mut self, bytes: &[u8]) -> Result<()> {
        let Endpoint { id, lanes, inbox, stream, .. } = &mut *self.endpoint;
        let Arriving { sink, offset, left } = lanes[self.lane].arriving;
        match sink {
            _ if bytes.len() > left => return Err(wire::unasked()),
            Some(index) if left > 0 => inbox.sink_with_room(index, offset, left)?.write(offset, bytes),
            _ => stream.handle_bytes(*id, bytes, &mut self.worker.common)?,
        }
        self.note_body(bytes.len());
        Ok(())
    }

    fn place(&mut self, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<()> {
        let Endpoint { lanes, inbox, stream, .. } = &mut *self.endpoint;
        let Arriving { sink, offset, left } = lanes[self.lane].arriving;
        let count = match sink {
            _ if left == 0 => 0,
            Some(index) => inbox.sink_with_room(index, offset, left)?.place(offset, offset + left, fill),
            None => stream.place(left, fill, &mut self.worker.common),
        };
        self.note_body(count);
        Ok(())
    }

    fn place_runs(&mut self, most: usize, fill: FillRuns<'_>) -> Result<()> {
        let Endpoint { lanes, inbox, .. } = &mut *self.endpoint;
        let Arriving { sink: Some(index), offset, left: left @ 1.. } = lanes[self.lane].arriving else {
            return Ok(());
        };
        let sink = inbox.sink_with_room(index, offset, left)?;
        if sink.error.is_none()
            && let Some(count) = sink.buffer.write_runs(offset..offset + left.min(most), fill)
        {
            self.note_body(count);
        }
        Ok(())
    }

    fn note_body(&mut self, count: usize) {
        if count == 0 {
            return;
        }
        self.note_arrival(count, count);
        self.worker.common.bytes_moved += count as u64;
        let arriving = &mut self.endpoint.lanes[self.lane].arriving;
        (arriving.offset, arriving.left) = (arriving.offset + count, arriving.left - count);
        if let Arriving { sink: Some(index), offset, left } = *arriving {
            if left == 0 {
                self.endpoint.inbox.sinks[index].write_to_chunk_end(offset, &[]);
            }
            self.note_filled(index, count);
        }
    }

    /// Hands a sink to its protocol once it is full.
    fn note_filled(&mut self, index: usize, count: usize) {
        let Self { endpoint, worker, .. } = self;
        endpoint.inbox.sinks[index].left -= count;
        if endpoint.inbox.sinks[index].left > 0 {
            return;
        }
        let sink = endpoint.take_sink(index, &mut worker.common);
        if let Some(rts) = sink.rts.filter(|_| sink.striped) {
            rndv::send_fin(endpoint, rts.id, Verdict::Taken, &mut worker.common);
        }
        match sink.purpose {
            Purpose::Active { id, reply } => {
                if let Some(block) = sink.buffer.into_block() {
                    am::queue(endpoint, (id, reply), block, None, &mut worker.common);
                }
            }
            Purpose::Put => rma::complete_put(endpoint, sink, &mut worker.common),
            Purpose::Reply { token, serial } => {
                rma::complete_get(endpoint, sink, token, serial, &mut worker.common)
            }
            _ => sink.complete_message(worker),
        }
    }

    #[inline(always)]
    fn control(&mut self, control: Control) -> Result<()> {
        let Self { endpoint, worker, .. } = self;
        if let Some(bytes) = control.reply_bytes() {
            endpoint.flow.grant(Account::Replies).consume(bytes);
        }
        match control {
            // These three leave nothing to transmit, unless their handlers say so.
            Control::Fetched { sink, value } => {
                return rma::handle_reply(endpoint, sink, Ok(Outcome::of_atomic(value)), &mut worker.common);
            }
            Control::Refused { sink, denial } => {
                let error = Error::from(denial).about(&endpoint.name);
                return rma::handle_reply(endpoint, sink, Err(error), &mut worker.common);
            }
            Control::Atomic { sink, region, address, atomic } => {
                let reply =
                    endpoint.target.handle_atomic(sink, region, address, atomic, &mut worker.rma.regions);
                let Some(reply) = reply else { return Ok(()) };
                endpoint.outbox.reply(reply);
            }
            Control::Get { sink, region, address, length } => {
                rma::handle_get(endpoint, sink, (region, address), length, worker)?
            }
            Control::Ready { sink, rts } => rma::handle_ready(endpoint, sink, rts, &mut worker.common)?,
            Control::Flush { serial } => endpoint.outbox.reply(endpoint.target.handle_flush(serial)),
            Control::Flushed { serial, denial } => {
                let refusal = denial.map(|denial| Error::from(denial).about(&endpoint.name));
                endpoint.initiator.handle_flushed(serial, refusal);
            }
            Control::Cts { rts, sink, ordered } => {
                rndv::handle_cts(endpoint, rts, sink, ordered, &mut worker.common.events)?
            }
            Control::Fin { rts, verdict } => {
                rndv::handle_fin(endpoint, rts, verdict, &mut worker.common.events)?
            }
            Control::Withdraw { rts, faulted } => rndv::handle_withdraw(endpoint, rts, faulted, worker),
            Control::Credit { account, bytes } => endpoint.flow.credit(account).handle_grant(bytes),
            Control::WantsRails => _ = endpoint.note_rendezvous(usize::MAX, worker),
            Control::Close => close::handle_peer_close(endpoint, worker),
            Control::Ping if endpoint.outbox.controls.back() == Some(&Control::Pong) => {}
            Control::Ping => endpoint.outbox.controls.push_back(Control::Pong),
            Control::Pong => {
                endpoint.pinged_at = None;
                endpoint.close.handle_pong();
            }
            Control::RailLost { lane, received } => rail::handle_rail_lost(endpoint, lane, received, worker)?,
            Control::Ack { position } => match &mut endpoint.lanes[self.lane].journal {
                Some(journal) => journal.handle_ack(position)?,
                None => return Err(Error::protocol("it uses failover mode, and this side does not")),
            },
        }
        worker.common.schedule(endpoint.id);
        Ok(())
    }
}
