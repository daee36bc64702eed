//! Moves an endpoint's outbox into its lanes, for as long as they take it.
//!
//! This is the one place where a message is given its protocol: inline, a body, or an offer.

use super::credit::Account;
use super::endpoint::Endpoint;
use super::hub::{Hub, Notice};
use super::lane::Lane;
use super::outbox::{Delivery, Item, Reply, Span, Wanted};
use super::wire::{Carriage, Control, EAGER_LIMIT, Envelope, INLINE_LIMIT, Message, Rts, SendMode};
use super::{buffering, direct, sharing, staging};
use crate::buffer::Token;
use crate::memory::{Denial, gpu};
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
            if on_host {
                // The region may have closed while the answer waited. This finds out before a chunk of zeros goes.
                source.data.read(span.offset, span.end, |_| 0)?;
            }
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
        if self.endpoint.stalls(Account::Stream)
            || !self.send_span(0, Envelope::Stream, &[], Span { end: cut, ..span })?
        {
            return Ok(false);
        }
        let stream = &mut self.endpoint.outbox.stream;
        match stream.front_mut() {
            Some(span) if cut < span.end => span.offset = cut,
            _ => _ = stream.pop_front(),
        }
        Ok(true)
    }

    #[inline]
    fn next_item(&mut self) -> Result<bool> {
        let Endpoint { outbox, lanes, .. } = &mut *self.endpoint;
        let Some((token, item)) = lanes.main.is_free().then(|| outbox.queue.pop_entry()).flatten() else {
            return Ok(false);
        };
        if let Item::Deferred(deferred) = item {
            return Ok(direct::resume(self.endpoint, token, deferred, self.hub, self.transports));
        }
        let sent = self.send_item(&item);
        if !matches!(sent, Ok(true)) {
            self.endpoint.outbox.queue.restore((token, item));
        }
        sent
    }

    fn send_item(&mut self, item: &Item) -> Result<bool> {
        let endpoint = &mut *self.endpoint;
        Ok(match *item {
            Item::Message { envelope, ref header, source, delivery } => {
                self.send_message(envelope, header, source, delivery)?
            }
            Item::Access { request, token } => {
                if !endpoint.send_request(request, self.transports) {
                    return Ok(false);
                }
                endpoint.accesses.long_gets +=
                    usize::from(matches!(request, Control::Get { length, .. } if length > INLINE_LIMIT));
                if let Some(token) = token {
                    self.end_when_written(0, token);
                }
                true
            }
            Item::Deferred(_) => unreachable!("`next_item` has taken it apart"),
            Item::Fence => endpoint.accesses.long_gets == 0,
            Item::Device(count) => endpoint.accesses.device_done >= count,
            Item::Confirm { serial, guards_notice } => {
                sharing::confirm(endpoint, serial, guards_notice, self.hub, self.transports)
            }
            Item::Shortcut { serial, ref key } => {
                sharing::shortcut(endpoint, serial, key, self.hub, self.transports)
            }
            Item::Flush(_) | Item::Close
                if !(endpoint.outbox.stream.is_empty() && endpoint.accesses.copying.is_empty()) =>
            {
                false
            }
            Item::Flush(flush) => {
                let asked = endpoint.ask_to_confirm(flush.coverage.serial, self.transports);
                if asked {
                    endpoint.accesses.flushes.push_back(flush.waiter.token(), flush);
                }
                asked
            }
            Item::Close => {
                endpoint.life.close_sent = endpoint.ask_to_confirm(endpoint.accesses.issued, self.transports)
                    && endpoint.lanes.main.send_control(self.transports, Control::Close);
                endpoint.life.close_sent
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
        let Endpoint { outbox, lanes, credit, threshold, .. } = &mut *self.endpoint;
        let (length, token) = (outbox.sources[source].data.len(), outbox.sources[source].token);
        let span = Span { source, offset: 0, end: length };
        let (Some(account), Some(link)) = (envelope.account(), lanes.main.link) else {
            return self.send_span(0, envelope, header, span);
        };
        if envelope == Envelope::Stream {
            outbox.stream.push_back(token, span);
            return Ok(true);
        }
        let (is_on_gpu, credit) = (outbox.sources[source].data.is_on_gpu(), &credit[account]);
        // An active message's handler sees how it came, so only `Auto` lets a lack of room change that.
        let may_be_left = account == Account::Tagged || delivery == Delivery::Auto;
        let lacks_room =
            (credit.is_spent() && credit.receiver_is_full) || buffering::overdraws(length, credit.balance());
        let offered = match (delivery, *threshold) {
            (Delivery::Rendezvous, _) => Some(SendMode::Synchronous),
            (Delivery::Auto | Delivery::BySize, Some(threshold)) if length >= threshold => {
                Some(SendMode::Standard)
            }
            (Delivery::Auto | Delivery::BySize, None)
                if length >= self.transports.rendezvous_threshold(link, is_on_gpu) =>
            {
                Some(buffering::mode_by_size(length, is_on_gpu))
            }
            _ if (lacks_room && may_be_left) || length > EAGER_LIMIT => Some(SendMode::Buffered),
            _ => None,
        };
        Ok(match offered {
            Some(mode) => {
                !self.endpoint.stalls(Account::Offers) && self.offer(envelope, header, source, mode)
            }
            None => !self.endpoint.stalls(account) && self.send_span(0, envelope, header, span)?,
        })
    }

    fn offer(&mut self, envelope: Envelope, header: &[u8], index: usize, mode: SendMode) -> bool {
        let Endpoint { id: endpoint, outbox, lanes, credit, counters, life, .. } = &mut *self.endpoint;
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
        let carriage = Carriage::Rts(Rts { id, length, mode, exposure });
        if lanes.main.send_message(self.transports, Message { envelope, header, carriage }, Timing::Soon)
            == Sent::Blocked
        {
            return false;
        }
        source.follows_put = matches!(envelope, Envelope::Notice(_));
        outbox.note_offered(index, id, exposed);
        credit[Account::Offers].spend(header.len());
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
