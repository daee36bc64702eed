//! Gives an endpoint's messages to its lanes: a short one at once, and the outbox for as long as the lanes take it.
//!
//! This is the one place where a message is given its protocol: inline, eager with a body, or rendezvous.

use super::credit::Account;
use super::lane::Lane;
use super::outbox::{Item, Reply, Requested, Span};
use super::status::Label;
use super::wire::{Carriage, Control, Message};
use super::{Delivery, Endpoint, EndpointIo, Envelope, INLINE_LIMIT, Protocol, device, rma, rndv};
use crate::Result;
use crate::buffer::{Buffer, EndpointId, Started, Token};
use crate::memory::Denial;
use crate::memory::device::PIECE;
use crate::transport::{Sent, Timing, Transports};

/// Long transfers are cut into chunks, between which other messages get their turn.
const CHUNK: usize = 1 << 20;
/// Smaller chunks keep rails evenly loaded, and a stream within its credit.
const SMALL_CHUNK: usize = 256 << 10;
/// A chunk that the program packs stays in the cache, and the receiver unpacks one while the next is packed.
/// Within a host it is one frame, which is unpacked straight from the link. It is not packed straight into that: between
/// far cores, a run of chunks is slower that way.
const PACKED_CHUNK: usize = 60 << 10;
/// From this length on, a link is given many runs of a scattered body at once. It gathers shorter ones anyway.
const SCATTERED_BODY: usize = 32 << 10;
/// A lane this many times slower than the best takes a chunk only if that delays nothing.
const SLOW_LANE: u64 = 4;

/// When an inline send counts as possible.
#[derive(Clone, Copy)]
pub(crate) enum InlineSend {
    /// If it takes nothing but stores to memory.
    StoresOnly,
    /// If it leaves this process at once, whatever the rendezvous threshold.
    Now,
    /// Also if the link gathers it. The operation of this token then ends when the link has written it.
    MayGather(Token),
    /// Likewise, but no operation waits for that.
    Buffered,
}

impl Protocol {
    /// The fast path of every send. It changes nothing if anything is in the way.
    #[inline(always)]
    pub fn send_inline(
        &mut self,
        transports: &mut Transports,
        id: EndpointId,
        (envelope, header): (Envelope, &[u8]),
        bytes: &[u8],
        mode: InlineSend,
    ) -> Option<Started> {
        let endpoint = self.endpoints.get_mut(id)?;
        EndpointIo { endpoint, worker: &mut self.worker, transports }
            .send_inline(envelope, header, bytes, mode)
    }

    /// The general path of every send.
    #[inline(always)]
    pub fn send(
        &mut self,
        transports: &mut Transports,
        id: EndpointId,
        (envelope, header): (Envelope, &[u8]),
        mut data: Buffer,
        delivery: Delivery,
        token: Token,
    ) -> Result<Started> {
        self.finish_batch(transports);
        if data.as_slice().is_none() && data.len() <= INLINE_LIMIT && !data.is_on_gpu() {
            // In one piece it can take the inline path, and needs none of the program's code from here on.
            self.open_endpoint(id)?;
            let mut io =
                EndpointIo { endpoint: &mut self.endpoints[id], worker: &mut self.worker, transports };
            if !delivery.awaits_match() && io.send_in_place(envelope, header, &mut data)? {
                return Ok(Started::DONE);
            }
            let mut block = self.worker.common.pool.take(data.len())?;
            data.copy_out(0, &mut block)?;
            data = block.into();
        }
        if !delivery.awaits_match()
            && let Some(bytes) = data.as_slice()
            && let Some(started) =
                self.send_inline(transports, id, (envelope, header), bytes, InlineSend::MayGather(token))
        {
            data.into_block().into_iter().for_each(|block| self.worker.common.pool.recycle(block));
            return Ok(started);
        }
        let mut io = self.begin_operation(id, transports)?;
        io.endpoint.check_unfinished(envelope)?;
        let source = io.endpoint.outbox.add_source(data, Some(token)).source;
        io.endpoint.outbox.sources[source].label = Label::new(envelope, io.worker.common.now);
        // An RTS is one frame, so with nothing before it, it need not pass through the queue.
        if io.endpoint.sends_inline && io.send_rts(envelope, header, source, delivery) == Some(true) {
            io.worker.rma.note_unflushed(io.endpoint);
        } else {
            let item = Item::Message { envelope, header: header.into(), source, delivery };
            io.endpoint.enqueue(Some(token), item, io.worker);
        }
        Ok(Started::Pending)
    }
}

impl Endpoint {
    #[inline(always)]
    fn may_send_inline(&mut self, envelope: Envelope) -> bool {
        self.sends_inline
            && !(matches!(envelope, Envelope::Stream) && self.stream.is_finished)
            && envelope.account().is_none_or(|account| !self.flow.credit(account).is_spent())
    }

    #[inline(always)]
    fn note_inline_send(&mut self, envelope: Envelope, header: &[u8], length: usize) {
        if let Some(account) = envelope.account() {
            self.flow.credit(account).spend(header.len() + length);
        }
        self.counters.inline.sent(length);
    }
}

impl EndpointIo<'_> {
    #[inline(always)]
    pub fn send_inline(
        &mut self,
        envelope: Envelope,
        header: &[u8],
        bytes: &[u8],
        mode: InlineSend,
    ) -> Option<Started> {
        let endpoint = &mut *self.endpoint;
        let (below, timing) = match mode {
            InlineSend::StoresOnly => (endpoint.rndv.inline_below, Timing::Free),
            InlineSend::Now => (INLINE_LIMIT + 1, Timing::Now),
            InlineSend::MayGather(_) | InlineSend::Buffered => (endpoint.rndv.inline_below, Timing::Soon),
        };
        if !endpoint.may_send_inline(envelope) || header.len() + bytes.len() >= below {
            return None;
        }
        let message = Message { envelope, header, carriage: Carriage::Inline(bytes) };
        let sent = endpoint.lanes.main.send_message(self.transports, message, timing);
        if sent == Sent::Blocked {
            return None;
        }
        endpoint.note_inline_send(envelope, header, bytes.len());
        // What took only stores is in the peer's memory already, and no flush has to wait for it.
        if timing != Timing::Free {
            self.worker.rma.note_unflushed(endpoint);
        }
        if let (InlineSend::MayGather(token), Sent::Gathered) = (mode, sent) {
            endpoint.lanes.main.gathered.push(token);
            return Some(Started::Pending);
        }
        Some(Started::DONE)
    }

    /// [`EndpointIo::send_inline`] for data that is not in one piece, with no copy between. Returns whether it has gone.
    fn send_in_place(&mut self, envelope: Envelope, header: &[u8], data: &mut Buffer) -> Result<bool> {
        let (endpoint, length) = (&mut *self.endpoint, data.len());
        let is_gone = endpoint.may_send_inline(envelope)
            && header.len() + length < endpoint.rndv.inline_below
            && endpoint.lanes.main.send_in_place(self.transports, (envelope, header), data)?;
        if is_gone {
            endpoint.note_inline_send(envelope, header, length);
        }
        Ok(is_gone)
    }

    /// Moves the outbox into the lanes until it is empty or they are full.
    pub fn transmit(&mut self) -> Result<()> {
        loop {
            let Endpoint { outbox, lanes, .. } = &mut *self.endpoint;
            let mut send = |control: &mut Control| lanes.main.send_control(self.transports, *control);
            while outbox.controls.pop_front_if(&mut send).is_some() {}
            // Each queue gets one turn a round, so that none starves another.
            let mut moved = self.continue_body(0)?;
            moved |= self.next_reply()?;
            moved |= self.next_item()?;
            moved |= self.next_stream_chunk()?;
            moved |= self.next_rendezvous_chunk(0)?;
            for rail in 1..self.endpoint.lanes.count() {
                moved |= self.continue_body(rail)? | self.next_rendezvous_chunk(rail)?;
            }
            if self.worker.common.copies.has_failed_sources() {
                device::fail_sources(self.endpoint, &mut self.worker.common.copies);
            } else if !moved {
                return Ok(());
            }
        }
    }

    /// Sends a span as one message. Returns whether the lane took it; its body may be yet to follow.
    fn send_span(&mut self, lane: usize, envelope: Envelope, header: &[u8], span: Span) -> Result<bool> {
        let Endpoint { id, outbox, lanes, flow, counters, .. } = &mut *self.endpoint;
        let source = outbox.sources.get_mut(span.source).ok_or_else(rndv::ended_early)?;
        if source.data.is_on_gpu() && !self.worker.common.copies.stage(*id, outbox, envelope, span)? {
            return Ok(false);
        }
        let (source, length) = (&mut outbox.sources[span.source], span.len());
        if source.data.calls_back() && source.at_hand(span).is_none() {
            if source.data.needs_program() {
                self.worker.common.set_aside.endpoints.insert(*id);
                return Ok(false);
            }
            // A body that is packed as it goes holds up its lane if the program stops calling.
            if length <= CHUNK {
                source.pack(span)?;
            }
        }
        let is_rendezvous = source.rts.is_some();
        let has_body = header.len() + length > INLINE_LIMIT && length > 0;
        let carriage = if has_body { Carriage::Body(length) } else { Carriage::Inline(source.pack(span)?) };
        let message = Message { envelope, header, carriage };
        if lanes[lane].send_message(self.transports, message, Timing::Soon) == Sent::Blocked {
            return Ok(false);
        }
        if let Some(account) = envelope.account() {
            flow.credit(account).spend(header.len() + length);
        }
        // A rendezvous was counted whole with its RTS.
        if !is_rendezvous {
            counters.by(&carriage).sent(length);
        }
        source.striped |= lane > 0;
        if has_body {
            lanes[lane].sending = Some(span);
            self.continue_body(lane)?;
        } else {
            self.note_sent(lane, span.source, length);
        }
        Ok(true)
    }

    /// Gives a lane the next run of the body that it is sending, and returns whether it took any.
    #[inline]
    fn continue_body(&mut self, index: usize) -> Result<bool> {
        let lane = &mut self.endpoint.lanes[index];
        let Some(span) = lane.sending else { return Ok(false) };
        let source = self.endpoint.outbox.sources.get_mut(span.source).ok_or_else(rndv::ended_early)?;
        let mut taken_at_once = None;
        // A device's bytes, and those that the program packs, may keep the link waiting between runs.
        if let (Some(link), None, None) = (lane.link, &lane.journal, source.at_hand(span))
            && !(source.data.is_on_gpu() || source.data.calls_back())
        {
            self.transports.expect_body(link, span.len());
            if span.len() >= SCATTERED_BODY {
                let range = span.offset..span.end;
                taken_at_once = source.data.read_runs(range, |runs| self.transports.send_runs(link, runs));
            }
        }
        let mut is_at_hand = taken_at_once.is_some();
        let mut send = |bytes: &[u8]| {
            is_at_hand = true;
            lane.send_body(self.transports, bytes)
        };
        let taken = match (taken_at_once, source.at_hand(span)) {
            (Some(taken), _) => taken,
            (None, Some(bytes)) => send(bytes),
            (None, None) => source.data.read(span.offset, span.end, send)?,
        };
        // A link that is full says when it has room, but nothing says when a source's bytes can be had.
        if !is_at_hand && source.data.calls_back() {
            self.worker.common.set_aside.endpoints.insert(self.endpoint.id);
        } else if !is_at_hand {
            self.worker.common.copies.wait(self.endpoint.id);
        }
        lane.sending = span.after(taken);
        if taken > 0 {
            self.note_sent(index, span.source, taken);
        }
        Ok(taken > 0)
    }

    /// Completes a send whose last bytes a lane has taken.
    fn note_sent(&mut self, lane: usize, index: usize, count: usize) {
        let sources = &mut self.endpoint.outbox.sources;
        sources[index].unsent -= count;
        self.worker.common.bytes_moved += count as u64;
        if sources[index].unsent > 0 || sources[index].striped {
            return;
        }
        let source = sources.remove(index);
        if let Some(token) = source.token {
            self.complete_when_written(lane, token);
        } else if let Some(block) = source.data.into_block() {
            self.worker.common.pool.recycle(block);
        }
    }

    fn complete_when_written(&mut self, lane: usize, token: Token) {
        let lane = &mut self.endpoint.lanes[lane];
        if lane.is_gathering(self.transports) {
            lane.gathered.push(token);
        } else {
            self.worker.common.events.ended(token, Ok(()));
        }
    }

    /// Sends up to `most` bytes of what the peer has asked for. Returns how many, or `None` if the lane took nothing.
    fn send_chunk(
        &mut self,
        lane: usize,
        Requested { span, sink, .. }: Requested,
        most: usize,
    ) -> Result<Option<usize>> {
        // Such chunks are sent once they are all in host memory, so that they hold up nothing behind them.
        let Endpoint { outbox, initiator, .. } = &mut *self.endpoint;
        let source = outbox.sources.get_mut(span.source).ok_or_else(rndv::ended_early)?;
        let chunk = if source.data.is_on_gpu() {
            span.prefix(most.min(PIECE))
        } else if source.data.calls_back() && !source.data.needs_program() {
            source.pack_piece(span, if initiator.local_peer != 0 { INLINE_LIMIT } else { PACKED_CHUNK })?
        } else {
            span.prefix(most)
        };
        let sent = self.send_span(lane, Envelope::Data { sink, offset: span.offset }, &[], chunk)?;
        Ok(sent.then_some(chunk.len()))
    }

    #[inline]
    fn next_reply(&mut self) -> Result<bool> {
        let Endpoint { outbox, lanes, .. } = &mut *self.endpoint;
        match outbox.replies.front().filter(|_| lanes.main.is_free()) {
            Some(&Reply::Control(control)) if lanes.main.send_control(self.transports, control) => {
                outbox.replies.pop_front();
                Ok(true)
            }
            Some(&Reply::Data(requested)) => self.next_get_chunk(requested),
            Some(Reply::DevicePut(_)) => {
                Ok(device::finish_put(self.endpoint, &mut self.worker.common.copies))
            }
            _ => Ok(false),
        }
    }

    /// A long reply is read from its region as it goes. Its last byte travels alone, so that the get can still
    /// be refused if the region has closed meanwhile.
    fn next_get_chunk(&mut self, requested: Requested) -> Result<bool> {
        let (outbox, Requested { span, sink, .. }) = (&mut self.endpoint.outbox, requested);
        let (source, mut most) = (&mut outbox.sources[span.source], CHUNK);
        if !source.data.is_on_gpu() {
            // Reading ahead finds out that the region has closed before a chunk of zeros goes.
            if span.len() <= INLINE_LIMIT {
                source.pack(span)?;
            } else {
                most = CHUNK.min(span.len() - 1);
                source.data.read(span.offset, span.end, |_| 0)?;
            }
            if source.data.finish().is_err() {
                outbox.sources.remove(span.source);
                outbox.replies[0] = Reply::Control(Control::Refused { sink, denial: Denial::Unknown });
                return Ok(true);
            }
        }
        let Some(count) = self.send_chunk(0, requested, most)? else { return Ok(false) };
        let replies = &mut self.endpoint.outbox.replies;
        match span.after(count) {
            Some(span) => replies[0] = Reply::Data(Requested { span, ..requested }),
            None => _ = replies.pop_front(),
        }
        Ok(true)
    }

    #[inline]
    fn next_rendezvous_chunk(&mut self, lane: usize) -> Result<bool> {
        let Endpoint { id, outbox, .. } = &mut *self.endpoint;
        // These messages have been matched, so their order no longer matters.
        let is_free =
            |own: &Requested| outbox.sources.get(own.span.source).is_none_or(|own| !own.data.needs_program());
        if let Some(position @ 1..) = outbox.cleared.iter().position(is_free) {
            outbox.cleared.rotate_left(position);
            self.worker.common.set_aside.endpoints.insert(*id);
        }
        let Endpoint { outbox, lanes, .. } = &*self.endpoint;
        let Some(&requested) = outbox.cleared.front().filter(|_| lanes[lane].is_free()) else {
            return Ok(false);
        };
        // What a lost rail has swallowed is known by its count of bytes, in which an empty chunk would not show.
        let is_striped = lanes.count() > 1 && !requested.ordered && requested.span.len() > 0;
        let (suits_lane, most) =
            if is_striped { (!self.is_too_slow(lane), SMALL_CHUNK) } else { (lane == 0, CHUNK) };
        if !suits_lane {
            return Ok(false);
        }
        let Some(count) = self.send_chunk(lane, requested, most)? else { return Ok(false) };
        let Endpoint { outbox, lanes, .. } = &mut *self.endpoint;
        lanes[lane].chunks_sent += count as u64;
        if lane > 0 {
            lanes[lane].note_chunk(Requested { span: requested.span.prefix(count), ..requested }, outbox);
        }
        match requested.span.after(count) {
            Some(span) => outbox.cleared[0].span = span,
            None => _ = outbox.cleared.pop_front(),
        }
        Ok(true)
    }

    /// Whether the best lane would be through with everything before this one had delivered a chunk.
    fn is_too_slow(&self, lane: usize) -> bool {
        let Endpoint { outbox, lanes, .. } = &*self.endpoint;
        let rate_of = |lane: &Lane| self.transports.rate(lane.link.filter(|_| lane.chunks_sent > 0)?);
        let (Some(rate), Some(best)) = (rate_of(&lanes[lane]), lanes.iter().filter_map(rate_of).max()) else {
            return false;
        };
        let left = || outbox.cleared.iter().take(64).map(|requested| requested.span.len()).sum::<usize>();
        rate < best / SLOW_LANE && (left() / (2 * SMALL_CHUNK)) as u64 <= best / rate.max(1)
    }

    #[inline]
    fn next_stream_chunk(&mut self) -> Result<bool> {
        let Endpoint { outbox, lanes, .. } = &*self.endpoint;
        let Some(&span) = outbox.stream.front().filter(|_| lanes.main.is_free()) else { return Ok(false) };
        let envelope =
            if outbox.stream_end == Some(span.source) { Envelope::StreamEnd } else { Envelope::Stream };
        if self.endpoint.lacks_credit(Account::Stream)
            || !self.send_span(0, envelope, &[], span.prefix(SMALL_CHUNK))?
        {
            return Ok(false);
        }
        let stream = &mut self.endpoint.outbox.stream;
        match (span.after(SMALL_CHUNK), stream.front_mut()) {
            (Some(rest), Some(front)) => *front = rest,
            _ => _ = stream.pop_front(),
        }
        Ok(true)
    }

    #[inline]
    fn next_item(&mut self) -> Result<bool> {
        if !self.endpoint.lanes.main.is_free() {
            return Ok(false);
        }
        // The item leaves the queue meanwhile, since some look at the one behind them.
        let Some((token, mut item)) = self.endpoint.outbox.queue.pop_entry() else { return Ok(false) };
        let endpoint = &mut *self.endpoint;
        let is_over = match item {
            Item::Deferred(deferred) => return Ok(rma::resume_deferred(self, token, deferred)),
            Item::Message { envelope, ref header, source, delivery } => {
                self.send_message(envelope, header, source, delivery)
            }
            Item::Access { request, token } => Ok(self.send_access(request, token)),
            Item::List(ref mut list) => Ok(rma::send_list(self, list)),
            Item::AwaitParts { compound, count } => Ok(self.worker.rma.compounds.have_ended(compound, count)),
            Item::Fence => Ok(endpoint.initiator.long_gets == 0),
            Item::Offloaded(count) => Ok(rma::have_ended(self, count)),
            Item::Confirm { serial, guards_notice } => Ok(device::confirm(self, serial, guards_notice)),
            Item::IpcCopy { serial, owner, region } => Ok(device::try_ipc_copy(self, serial, owner, region)),
            // Stream sends and device copies have left the queue, but come before these all the same.
            Item::Flush(_) | Item::Close
                if !(endpoint.outbox.stream.is_empty()
                    && endpoint.initiator.on_device.copying.is_empty()) =>
            {
                Ok(false)
            }
            Item::Flush(flush) => Ok(rma::send_flush(self, flush)),
            Item::Close => Ok(super::close::send_close(self)),
        };
        if !matches!(is_over, Ok(true)) {
            self.endpoint.outbox.queue.restore((token, item));
        }
        is_over
    }

    fn send_access(&mut self, request: Control, token: Option<Token>) -> bool {
        if !rma::send_request(self, request) {
            return false;
        }
        if matches!(request, Control::Get { length, .. } if length > INLINE_LIMIT) {
            self.endpoint.initiator.long_gets += 1;
        }
        if let Some(token) = token {
            self.complete_when_written(0, token);
        }
        true
    }

    fn send_message(
        &mut self,
        envelope: Envelope,
        header: &[u8],
        source: usize,
        delivery: Delivery,
    ) -> Result<bool> {
        let outbox = &mut self.endpoint.outbox;
        let span = Span { source, offset: 0, end: outbox.sources[source].data.len() };
        let Some(account) = envelope.account() else { return self.send_span(0, envelope, header, span) };
        if account == Account::Stream {
            if envelope == Envelope::StreamEnd {
                outbox.stream_end = Some(source);
            }
            outbox.stream.push_back(outbox.sources[source].token, span);
            return Ok(true);
        }
        match self.send_rts(envelope, header, source, delivery) {
            Some(sent) => Ok(sent),
            None => Ok(!self.endpoint.lacks_credit(account) && self.send_span(0, envelope, header, span)?),
        }
    }

    /// Returns whether the RTS has gone, or `None` if the message is to be eager.
    fn send_rts(
        &mut self,
        envelope: Envelope,
        header: &[u8],
        source: usize,
        delivery: Delivery,
    ) -> Option<bool> {
        let account = envelope.account().filter(|&account| account != Account::Stream)?;
        let mode = rndv::choose_mode(self, source, account, delivery)?;
        Some(
            !self.endpoint.lacks_credit(Account::Rts)
                && rndv::send_rts(self, (envelope, header), source, mode, delivery),
        )
    }
}
