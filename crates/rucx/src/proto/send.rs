//! Moves an endpoint's outbox into its lanes, for as long as they take it.
//!
//! This is the one place where a message is given its protocol: inline, a body, or an offer.

use super::credit::STREAM;
use super::endpoint::Endpoint;
use super::hub::{Hub, Notice};
use super::lane::Lane;
use super::outbox::{Delivery, Item, Reply, Span, Wanted};
use super::wire::{Carriage, Control, EAGER_LIMIT, Envelope, INLINE_LIMIT, Message, Offer};
use super::{sharing, staging};
use crate::memory::{Denial, gpu};
use crate::op::Token;
use crate::transport::{Sent, Timing, Transports};
use crate::{Error, Result};

/// Long transfers are cut into chunks, between which other messages get their turn.
const CHUNK: usize = 1 << 20;
/// Smaller chunks keep rails evenly loaded, and a stream within its credit.
const SMALL_CHUNK: usize = 256 << 10;
/// A lane this many times slower than the best takes a chunk only if that delays nothing.
const SLOW_LANE: u64 = 4;

pub(super) struct Sender<'a> {
    pub endpoint: &'a mut Endpoint,
    pub hub: &'a mut Hub,
    pub transports: &'a mut Transports,
}

impl Sender<'_> {
    pub fn run(&mut self) -> Result<()> {
        loop {
            let Endpoint { outbox, lanes, .. } = &mut *self.endpoint;
            while outbox
                .controls
                .front()
                .is_some_and(|&control| lanes.main.send_control(self.transports, control))
            {
                outbox.controls.pop_front();
            }
            // Each queue gets one turn a round, so that none starves another.
            let mut moved = self.continue_body(0)?;
            moved |= self.next_reply()?;
            moved |= self.next_item()?;
            moved |= self.next_stream_chunk()?;
            moved |= self.next_pulled_chunk(0)?;
            for rail in 1..self.endpoint.lanes.count() {
                moved |= self.continue_body(rail)? | self.next_pulled_chunk(rail)?;
            }
            if self.hub.copies.has_spoiled() {
                staging::drop_spoiled(self.endpoint, self.hub);
            } else if !moved {
                return Ok(());
            }
        }
    }

    /// Sends a span as one message. Returns whether the lane took it; its body may be yet to follow.
    fn send_span(&mut self, lane: usize, envelope: Envelope, header: &[u8], span: Span) -> Result<bool> {
        let Endpoint { id, outbox, lanes, credit, counters, .. } = &mut *self.endpoint;
        let source = outbox.sources.get_mut(span.source).ok_or_else(finished_early)?;
        if source.data.is_on_gpu() && !staging::prepare(*id, outbox, envelope, span, self.hub)? {
            return Ok(false);
        }
        let source = &mut outbox.sources[span.source];
        let length = span.end - span.offset;
        let was_offered = source.offer.is_some();
        let has_body = header.len() + length > INLINE_LIMIT && length > 0;
        let carriage = if has_body { Carriage::Body(length) } else { Carriage::Inline(source.inline(span)?) };
        if lanes[lane].send_message(self.transports, Message { envelope, header, carriage }, Timing::Soon)
            == Sent::Blocked
        {
            return Ok(false);
        }
        if let Some(account) = envelope.account() {
            credit[account].spend(header.len() + length);
        }
        if !was_offered {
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
        let source = self.endpoint.outbox.sources.get_mut(span.source).ok_or_else(finished_early)?;
        let mut is_at_hand = false;
        let taken = source.data.read(span.offset, span.end, |bytes| {
            is_at_hand = true;
            lane.send_body(self.transports, bytes)
        })?;
        if !is_at_hand {
            self.hub.copies.wait(self.endpoint.id);
        }
        lane.sending =
            Some(Span { offset: span.offset + taken, ..span }).filter(|span| span.offset < span.end);
        if taken > 0 {
            self.note_sent(index, span.source, taken);
        }
        Ok(taken > 0)
    }

    /// Ends a send whose last bytes a lane has taken.
    fn note_sent(&mut self, lane: usize, index: usize, count: usize) {
        let sources = &mut self.endpoint.outbox.sources;
        sources[index].unsent -= count;
        if sources[index].unsent > 0 || sources[index].striped {
            return;
        }
        let source = sources.remove(index);
        match source.token {
            Some(token) => self.end_when_written(lane, token),
            None => source.data.into_block().into_iter().for_each(|block| self.hub.pool.recycle(block)),
        }
    }

    fn end_when_written(&mut self, lane: usize, token: Token) {
        let lane = &mut self.endpoint.lanes[lane];
        if lane.is_gathering(self.transports) {
            lane.gathered.push(token);
        } else {
            self.hub.events.ended(token, Ok(()));
        }
    }

    /// Sends the next chunk of what the peer wants. Returns what is left, or `None` if nothing went.
    fn send_chunk(&mut self, lane: usize, wanted: Wanted, size: usize) -> Result<Option<Wanted>> {
        let Span { offset, end, .. } = wanted.span;
        // A GPU's chunk is sent once it is all on the host, so that it holds up nothing behind it.
        let source = self.endpoint.outbox.sources.get_mut(wanted.span.source);
        let is_on_gpu = source.is_some_and(|source| source.data.is_on_gpu());
        let cut = end.min(offset + if is_on_gpu { size.min(gpu::PIECE) } else { size });
        let sent = self.send_span(
            lane,
            Envelope::Data { sink: wanted.sink, offset },
            &[],
            Span { end: cut, ..wanted.span },
        )?;
        Ok(sent.then_some(Wanted { span: Span { offset: cut, ..wanted.span }, ..wanted }))
    }

    #[inline]
    fn next_reply(&mut self) -> Result<bool> {
        let Endpoint { outbox, lanes, .. } = &mut *self.endpoint;
        match outbox.replies.front().filter(|_| lanes.main.is_free()) {
            Some(&Reply::Control(control)) if lanes.main.send_control(self.transports, control) => {}
            Some(&Reply::Data(wanted)) => return self.answer_get(wanted),
            Some(Reply::Landing(_)) => return Ok(staging::pass_landing(self.endpoint, self.hub)),
            _ => return Ok(false),
        }
        self.endpoint.outbox.replies.pop_front();
        Ok(true)
    }

    /// A long answer is read from its region as it goes. Its last byte travels alone, so that the get can still
    /// be refused if the region has closed meanwhile.
    fn answer_get(&mut self, wanted: Wanted) -> Result<bool> {
        let (outbox, Wanted { span, sink, .. }) = (&mut self.endpoint.outbox, wanted);
        let (source, mut size) = (&mut outbox.sources[span.source], span.end - span.offset);
        let on_host = !source.data.is_on_gpu();
        if on_host && size <= INLINE_LIMIT {
            source.inline(span)?;
        } else {
            size = CHUNK.min(size - usize::from(on_host));
        }
        if on_host && source.data.finish().is_err() {
            outbox.sources.remove(span.source);
            outbox.replies[0] = Reply::Control(Control::Refused { sink, denial: Denial::Unknown as u64 });
            return Ok(true);
        }
        let Some(left) = self.send_chunk(0, wanted, size)? else { return Ok(false) };
        self.endpoint.outbox.replies[0] = Reply::Data(left);
        self.endpoint.outbox.replies.pop_front_if(|_| left.span.offset == left.span.end);
        Ok(true)
    }

    #[inline]
    fn next_pulled_chunk(&mut self, lane: usize) -> Result<bool> {
        let Endpoint { outbox, lanes, .. } = &*self.endpoint;
        let Some(&wanted) = outbox.pulls.front().filter(|_| lanes[lane].is_free()) else { return Ok(false) };
        let striping = lanes.count() > 1 && !wanted.ordered;
        if if striping { self.is_too_slow(lane) } else { lane > 0 } {
            return Ok(false);
        }
        let Some(left) = self.send_chunk(lane, wanted, if striping { SMALL_CHUNK } else { CHUNK })? else {
            return Ok(false);
        };
        self.endpoint.lanes[lane].chunks_sent += (left.span.offset - wanted.span.offset) as u64;
        self.endpoint.outbox.pulls[0] = left;
        self.endpoint.outbox.pulls.pop_front_if(|left| left.span.offset == left.span.end);
        Ok(true)
    }

    /// Whether the best lane would be through with everything before this one had delivered a chunk.
    fn is_too_slow(&self, lane: usize) -> bool {
        let Endpoint { outbox, lanes, .. } = &*self.endpoint;
        let rate_of = |lane: &Lane| self.transports.rate(lane.link.filter(|_| lane.chunks_sent > 0)?);
        let (Some(rate), Some(best)) = (rate_of(&lanes[lane]), lanes.iter().filter_map(rate_of).max()) else {
            return false;
        };
        let left =
            || outbox.pulls.iter().take(64).map(|wanted| wanted.span.end - wanted.span.offset).sum::<usize>();
        rate < best / SLOW_LANE && (left() / (2 * SMALL_CHUNK)) as u64 <= best / rate.max(1)
    }

    #[inline]
    fn next_stream_chunk(&mut self) -> Result<bool> {
        let Endpoint { outbox, lanes, .. } = &*self.endpoint;
        let Some(&span) = outbox.stream.front().filter(|_| lanes.main.is_free()) else { return Ok(false) };
        let cut = span.end.min(span.offset + SMALL_CHUNK);
        if self.stalls(STREAM) || !self.send_span(0, Envelope::Stream, &[], Span { end: cut, ..span })? {
            return Ok(false);
        }
        self.endpoint.outbox.stream[0].offset = cut;
        self.endpoint.outbox.stream.pop_front_if(|span| span.offset == span.end);
        Ok(true)
    }

    fn stalls(&mut self, account: usize) -> bool {
        let Endpoint { credit, counters, .. } = &mut *self.endpoint;
        let spent = credit[account].is_spent();
        counters.credit_stalls += u64::from(spent && !credit[account].stalled);
        credit[account].stalled = spent;
        spent
    }

    #[inline]
    fn next_item(&mut self) -> Result<bool> {
        let Endpoint { outbox, lanes, .. } = &mut *self.endpoint;
        let Some(item) = outbox.queue.pop_front_if(|_| lanes.main.is_free()) else { return Ok(false) };
        let sent = self.send_item(&item);
        if !matches!(sent, Ok(true)) {
            self.endpoint.outbox.queue.push_front(item);
        }
        sent
    }

    fn send_item(&mut self, item: &Item) -> Result<bool> {
        let Endpoint { outbox, lanes, accesses, life, .. } = &mut *self.endpoint;
        Ok(match *item {
            Item::Message { envelope, ref header, source, delivery } => {
                self.send_message(envelope, header, source, delivery)?
            }
            Item::Access { request, token } => {
                if !lanes.main.send_control(self.transports, request) {
                    return Ok(false);
                }
                accesses.long_gets +=
                    usize::from(matches!(request, Control::Get { length, .. } if length > INLINE_LIMIT));
                if let Some(token) = token {
                    self.end_when_written(0, token);
                }
                true
            }
            Item::Fence => accesses.long_gets == 0,
            Item::Device(count) => accesses.device_done >= count,
            Item::Confirm { serial, guards_notice } => {
                sharing::confirm(self.endpoint, serial, guards_notice, self.hub, self.transports)
            }
            Item::Shortcut { serial, ref key } => {
                sharing::shortcut(self.endpoint, serial, key, self.hub, self.transports)
            }
            Item::Flush(_) | Item::Close if !(outbox.stream.is_empty() && accesses.copying.is_empty()) => {
                false
            }
            Item::Flush(flush) => {
                let asked =
                    accesses.ask(flush.serial, |request| lanes.main.send_control(self.transports, request));
                accesses.flushes.extend(asked.then_some(flush));
                asked
            }
            Item::Close => {
                life.close_sent = accesses
                    .ask(accesses.issued, |request| lanes.main.send_control(self.transports, request))
                    && lanes.main.send_control(self.transports, Control::Close);
                life.close_sent
            }
        })
    }

    fn send_message(
        &mut self,
        envelope: Envelope,
        header: &[u8],
        source: usize,
        delivery: Delivery,
    ) -> Result<bool> {
        let Endpoint { outbox, lanes, credit, .. } = &mut *self.endpoint;
        let span = Span { source, offset: 0, end: outbox.sources[source].data.len() };
        let (Some(account), Some(link)) = (envelope.account(), lanes.main.link) else {
            return self.send_span(0, envelope, header, span);
        };
        if envelope == Envelope::Stream {
            outbox.stream.push_back(span);
            return Ok(true);
        }
        let unwelcome = credit[account].is_spent() && credit[account].receiver_is_full;
        let offered = match delivery {
            Delivery::Rendezvous => true,
            Delivery::Eager => unwelcome && !matches!(envelope, Envelope::Active { .. }),
            Delivery::Auto | Delivery::BySize => {
                let of_link =
                    || self.transports.rendezvous_threshold(link, outbox.sources[source].data.is_on_gpu());
                (unwelcome && delivery == Delivery::Auto)
                    || span.end >= self.hub.threshold.unwrap_or_else(of_link)
            }
        };
        if offered || span.end > EAGER_LIMIT {
            return Ok(self.offer(envelope, header, source, delivery == Delivery::Rendezvous));
        }
        Ok((unwelcome || !self.stalls(account)) && self.send_span(0, envelope, header, span)?)
    }

    fn offer(&mut self, envelope: Envelope, header: &[u8], index: usize, synchronous: bool) -> bool {
        let Endpoint { id: endpoint, outbox, lanes, counters, life, .. } = &mut *self.endpoint;
        let id = outbox.next_offer(index);
        let source = &mut outbox.sources[index];
        let link = lanes.main.link.filter(|_| lanes.main.journal.is_none());
        let (mut exposure, mut exposed) = link
            .zip(source.data.as_slice())
            .and_then(|(link, bytes)| self.transports.expose(link, bytes))
            .unzip();
        if let Some(link) = link.filter(|_| source.data.is_on_gpu()) {
            (exposure, exposed) = sharing::expose(&mut source.data, id, link, self.hub, self.transports);
        }
        let length = source.data.len();
        let carriage = Carriage::Offer(Offer { id, length, synchronous, exposure });
        if lanes.main.send_message(self.transports, Message { envelope, header, carriage }, Timing::Soon)
            == Sent::Blocked
        {
            return false;
        }
        (source.offer, source.exposed) = (Some(id), exposed);
        source.follows_put = matches!(envelope, Envelope::Notice(_));
        counters.rendezvous.sent(length);
        if life.meets_large_message(length) {
            self.hub.notices.push(Notice::WantsRails(*endpoint));
        }
        true
    }
}

#[cold]
fn finished_early() -> Error {
    Error::protocol("it ended a transfer that it had asked for")
}
