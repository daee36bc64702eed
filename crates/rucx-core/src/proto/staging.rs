//! Waiting for a GPU, without blocking: sends whose bytes are being fetched, and buffers that are landing.
//!
//! An operation on a GPU buffer ends only once the GPU has let go of it, whether it went well or not.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Protocol;
use super::endpoint::Endpoint;
use super::hub::Hub;
use super::outbox::{Item, Outbox, Reply, Span};
use super::sink::{Purpose, Sink};
use super::wire::{Control, Envelope, INLINE_LIMIT};
use crate::buffer::{Buffer, EndpointId, Outcome, Started, Token};
use crate::memory::{Denial, gpu};
use crate::transport::{FetchId, Fetched, Receiver};
use crate::transport::{OfferClaim, PeerHandle};
use crate::{Error, Result};

/// How many of the messages behind one that waits have their bytes fetched meanwhile.
const LOOKAHEAD: usize = 8;

#[derive(Default)]
pub(crate) struct Copies {
    /// Sealed buffers, oldest first.
    landings: VecDeque<(Buffer, Then)>,
    /// The endpoints that cannot send until a copy is over.
    waiting: Vec<EndpointId>,
    /// The sources of the endpoint being pumped whose bytes cannot be had.
    spoiled: Vec<(usize, Error)>,
}

/// What follows a landing.
pub(super) enum Then {
    Report(Option<Token>, Result<Outcome>),
    /// It was the caller's access with this serial number. A put that has a notice has no token.
    Access {
        endpoint: EndpointId,
        serial: u64,
        token: Option<Token>,
        length: usize,
        _neighbour: Option<Arc<PeerHandle>>,
    },
    /// It was copied from a neighbour's offer.
    Fetch(FetchId, OfferClaim),
}

impl Copies {
    pub fn is_idle(&self) -> bool {
        self.landings.is_empty() && self.waiting.is_empty()
    }

    pub(super) fn land(&mut self, mut buffer: Buffer, then: Then) {
        if let Some(staged) = buffer.staged() {
            staged.seal();
        }
        self.landings.push_back((buffer, then));
    }

    /// Drops a buffer that nobody waits for, as soon as that blocks nothing.
    pub(super) fn discard(&mut self, mut buffer: Buffer) {
        if is_busy(&mut buffer) {
            self.land(buffer, Then::Report(None, Ok(Outcome::default())));
        }
    }

    #[inline]
    pub(super) fn has_spoiled(&self) -> bool {
        !self.spoiled.is_empty()
    }

    /// Has the endpoint pumped in the next progress call.
    pub(super) fn wait(&mut self, endpoint: EndpointId) {
        if !self.waiting.contains(&endpoint) {
            self.waiting.push(endpoint);
        }
    }
}

impl Hub {
    /// Receives a whole message that is at hand.
    #[inline(always)]
    pub fn fill(&mut self, token: Token, buffer: Buffer, tag: u64, bytes: &[u8]) -> Result<Started> {
        if buffer.as_slice().is_some() {
            return buffer.fill(tag, bytes).map(Started::Done);
        }
        self.fill_layout(token, buffer, tag, bytes)
    }

    #[inline(never)]
    fn fill_layout(&mut self, token: Token, mut buffer: Buffer, tag: u64, bytes: &[u8]) -> Result<Started> {
        let copied = buffer.check_fit(tag, bytes.len()).and_then(|()| buffer.copy_in(0, bytes));
        self.conclude(token, buffer, copied.map(|()| Outcome { tag, length: bytes.len() }))
    }

    /// Ends an operation that has no more use for its buffer: now, or once that has landed.
    #[inline]
    pub(super) fn conclude(
        &mut self,
        token: Token,
        mut buffer: Buffer,
        result: Result<Outcome>,
    ) -> Result<Started> {
        if buffer.is_on_gpu() && is_busy(&mut buffer) {
            self.copies.land(buffer, Then::Report(Some(token), result));
            return Ok(Started::Pending);
        }
        result.and_then(|outcome| buffer.finish().map(|()| Started::Done(outcome)))
    }

    /// Has an event tell of an operation, unless it is pending.
    #[inline(always)]
    pub(super) fn report(&mut self, token: Token, started: Result<Started>) {
        match started {
            Ok(Started::Pending) => {}
            Ok(Started::Done(outcome)) => self.events.done(token, Ok(outcome)),
            Err(error) => self.events.done(token, Err(error)),
        }
    }

    /// [`Hub::fill`], with an event.
    #[inline(always)]
    pub(super) fn fill_and_report(&mut self, token: Token, buffer: Buffer, tag: u64, bytes: &[u8]) {
        if buffer.as_slice().is_some() {
            return self.events.done(token, buffer.fill(tag, bytes));
        }
        let started = self.fill_layout(token, buffer, tag, bytes);
        self.report(token, started);
    }

    /// [`Hub::conclude`], with an event.
    #[inline]
    pub(super) fn end(&mut self, token: Token, buffer: Buffer, result: Result<Outcome>) {
        let started = self.conclude(token, buffer, result);
        self.report(token, started);
    }
}

/// Hands on a GPU's sink that has all its bytes.
#[cold]
pub(super) fn complete(endpoint: &mut Endpoint, sink: Sink, hub: &mut Hub) {
    match (&sink.purpose, &sink.error) {
        (Purpose::Put, _) => await_landing(endpoint, sink.buffer, hub),
        (&Purpose::Answer { token, serial }, None) => {
            endpoint.accesses.copying.push_back(serial);
            let (endpoint, token, length) = (endpoint.id, Some(token), sink.length);
            hub.copies.land(sink.buffer, Then::Access { endpoint, serial, token, length, _neighbour: None });
        }
        _ => sink.complete(None, hub),
    }
}

/// A short put that has come for a GPU's region.
#[cold]
pub(super) fn handle_put(endpoint: &mut Endpoint, region: u64, address: u64, bytes: &[u8], hub: &mut Hub) {
    let mut sink = endpoint.target.open_put(region, address, bytes.len(), hub);
    sink.write(0, bytes);
    endpoint.target.note_put(sink.error.as_ref().map_or(Ok(()), |error| Err(denial_of(error))));
    await_landing(endpoint, sink.buffer, hub);
}

/// Makes a put that has come for a GPU's region hold back the replies behind it until it has landed.
#[cold]
fn await_landing(endpoint: &mut Endpoint, mut window: Buffer, hub: &mut Hub) {
    is_busy(&mut window);
    endpoint.outbox.replies.push_back(Reply::Landing(Box::new(window)));
    hub.mark(endpoint.id);
}

/// Seals a buffer, and returns whether the GPU is still at work on it.
#[cold]
fn is_busy(buffer: &mut Buffer) -> bool {
    buffer.staged().is_some_and(|staged| {
        staged.seal();
        !staged.is_idle()
    })
}

impl Protocol {
    /// Acts on the copies that are over.
    pub fn tend_copies(&mut self) {
        while let Some((buffer, then)) = self.hub.copies.landings.pop_front_if(|(buffer, _)| !is_busy(buffer))
        {
            self.handle_landing(buffer, then);
        }
        self.hub.dirty.append(&mut self.hub.copies.waiting);
    }

    fn handle_landing(&mut self, mut buffer: Buffer, then: Then) {
        let copied = buffer.staged().map_or(Ok(()), gpu::Staged::take_result);
        match then {
            Then::Report(None, _) => {}
            Then::Report(Some(token), result) => {
                self.hub.events.done(token, result.and_then(|outcome| copied.map(|()| outcome)))
            }
            Then::Access { endpoint: id, serial, token, length, .. } => {
                if let Some(endpoint) = self.endpoints.get_mut(id) {
                    endpoint.accesses.handle_copied(serial, copied.as_ref().err(), token.is_none());
                    self.hub.mark(id);
                }
                if let Some(token) = token {
                    self.hub.events.done(token, copied.map(|()| Outcome { tag: 0, length }));
                }
            }
            Then::Fetch(id, hold) => {
                let whole = copied.is_ok() && hold.is_intact();
                self.fetched(id, buffer, if whole { Fetched::Done } else { Fetched::Failed });
            }
        }
    }
}

/// Whether the start of a span of a GPU buffer is on the host. If not, the endpoint is pumped again later.
///
/// If the bytes cannot be had, that ends just their operation, unless the peer has a part and cannot be told.
#[cold]
pub(super) fn prepare(
    id: EndpointId,
    outbox: &mut Outbox,
    envelope: Envelope,
    span: Span,
    hub: &mut Hub,
) -> Result<bool> {
    let Outbox { sources, queue, stream, pulls, .. } = outbox;
    let can_be_told = span.offset == 0 || matches!(envelope, Envelope::Data { .. });
    let Some(staged) = sources[span.source].data.staged() else { return Ok(true) };
    match staged.prepare(span.offset, span.end) {
        Ok(true) => return Ok(true),
        Ok(false) => {}
        Err(error) if !can_be_told => return Err(error),
        Err(error) => hub.copies.spoiled.push((span.source, error)),
    }
    // A short message would otherwise wait for its own copy only after the one before it had left.
    // Longer ones than this may yet be offered.
    let eager = if matches!(envelope, Envelope::Data { .. }) { 0 } else { span.end.min(gpu::PIECE) }
        .max(INLINE_LIMIT);
    let queued = queue.iter().take(LOOKAHEAD).map_while(|item| match item {
        Item::Message { source, .. } => Some((*source, eager)),
        _ => None,
    });
    let unsent = stream.iter().chain(pulls.iter().map(|wanted| &wanted.span)).take(LOOKAHEAD);
    for (index, longest) in
        queued.chain(unsent.filter(|span| span.offset == 0).map(|span| (span.source, gpu::PIECE)))
    {
        let data = &mut sources[index].data;
        if data.len() <= longest
            && let Some(staged) = data.staged()
        {
            let _ = staged.prepare(0, 0);
        }
    }
    hub.copies.wait(id);
    Ok(false)
}

/// Ends the sends that [`prepare`] found spoiled.
#[cold]
pub(super) fn drop_spoiled(endpoint: &mut Endpoint, hub: &mut Hub) {
    let Endpoint { outbox, accesses, .. } = endpoint;
    for (index, error) in std::mem::take(&mut hub.copies.spoiled) {
        let Some(source) = outbox.sources.try_remove(index) else { continue };
        let is_queued = |item: &Item| matches!(item, Item::Message { source, .. } if *source == index);
        if let Some(Item::Message { envelope: Envelope::Put { .. }, .. }) =
            outbox.queue.iter().find(|item| is_queued(item))
        {
            // Its own number is not known here. The next flush in the queue is behind it, or else any later one.
            let serial = outbox.queue.iter().find_map(|item| match item {
                Item::Flush(flush) => Some(flush.coverage.serial),
                _ => None,
            });
            accesses.failures.note(serial.unwrap_or(accesses.issued), error.clone(), true);
            if source.token.is_none() {
                accesses.failed_put = Some(error.clone());
            }
        }
        outbox.queue.retain(|item| !is_queued(item));
        outbox.stream.retain(|span| span.source != index);
        outbox.pulls.retain(|wanted| wanted.span.source != index);
        outbox.controls.extend(source.offer.map(|offer| Control::Withdraw { offer, faulted: false }));
        for reply in &mut outbox.replies {
            if let Reply::Data(wanted) = reply
                && wanted.span.source == index
            {
                *reply =
                    Reply::Control(Control::Refused { sink: wanted.sink, denial: denial_of(&error) as u64 });
            }
        }
        drop(source.exposed);
        hub.copies.land(source.data, Then::Report(source.token, Err(error)));
    }
}

/// What the initiator is told when a copy to or from a region fails.
pub(super) fn denial_of(error: &Error) -> Denial {
    if error.kind() == crate::ErrorKind::AccessDenied {
        return Denial::Unknown;
    }
    tracing::warn!("a peer's access to GPU memory failed: {error}");
    Denial::GpuFailed
}

/// Lets the GPU finish with a failed endpoint's buffers before their sends end. Returns whether any will.
#[cold]
pub(super) fn salvage(outbox: &mut Outbox, error: &Error, hub: &mut Hub) -> bool {
    let mut postponed = false;
    hub.copies.spoiled.clear();
    for (_, source) in &mut outbox.sources {
        if is_busy(&mut source.data) {
            (source.exposed, postponed) = (None, postponed || source.token.is_some());
            let data = std::mem::replace(&mut source.data, Buffer::empty());
            hub.copies.land(data, Then::Report(source.token.take(), Err(error.clone())));
        }
    }
    for reply in outbox.replies.drain(..) {
        if let Reply::Landing(window) = reply {
            hub.copies.discard(*window);
        }
    }
    postponed
}

/// Drops the put at the front of the replies once it is in the GPU's memory. Returns whether it did.
#[cold]
pub(super) fn pass_landing(endpoint: &mut Endpoint, hub: &mut Hub) -> bool {
    let Endpoint { id, outbox: Outbox { replies, .. }, target, .. } = endpoint;
    let landed = replies
        .pop_front_if(|reply| if let Reply::Landing(window) = reply { !is_busy(window) } else { false });
    let Some(Reply::Landing(mut window)) = landed else {
        hub.copies.wait(*id);
        return false;
    };
    if let Err(error) = window.finish() {
        let (failure, mut replies) = (denial_of(&error), replies.iter_mut());
        match replies.find(|reply| matches!(reply, Reply::Control(Control::Flushed { .. }))) {
            Some(Reply::Control(Control::Flushed { denial, .. })) => *denial = failure as u64,
            _ => target.note_put(Err(failure)),
        }
    }
    true
}
