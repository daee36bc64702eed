//! The commonest arrivals, taken straight from a link in shared memory: short messages that the oldest receive
//! wants, short active messages, and atomics. Whatever else comes is left for `inbound`.

use super::Protocol;
use super::credit::{MESSAGES, STREAM};
use super::endpoint::Endpoint;
use super::event::{ActiveMessage, Brief, Event};
use super::hub::Hub;
use super::matching::Receive;
use super::outbox::Reply;
use super::sink::Purpose;
use super::wire::{
    ATOMIC, Carriage, Control, Envelope, FETCHED, Frame, INLINE_ACTIVE, INLINE_STREAM, INLINE_TAG, Message,
};
use crate::op::{EndpointId, Outcome, Token, copy};
use crate::transport::shm::{IN_A_SLOT, Records};

/// The most brief active messages that leave a link together.
const BURST: usize = 64;

/// An active message that has been copied to the caller's room: its data, and then its header.
#[derive(Clone, Copy)]
pub struct Skimmed {
    /// As in [`ActiveMessage`](super::ActiveMessage).
    pub reply: Option<EndpointId>,
    /// The bytes of data.
    pub length: usize,
    /// The bytes of the header.
    pub header_length: usize,
    /// It seems to answer a message of ours, so that no other is likely to follow it.
    pub is_answer: bool,
}

/// Is offered each operation that ends. From the first that it declines on, they become events.
pub(crate) trait Done: FnMut(Token, Outcome) -> bool {}
impl<F: FnMut(Token, Outcome) -> bool> Done for F {}

impl Protocol {
    /// Takes one or more records, or returns `None`.
    #[inline(always)]
    pub fn skim(&mut self, records: Records<'_>, done: &mut impl Done) -> Option<()> {
        let endpoint = self.endpoints.get_mut(records.endpoint()).filter(|endpoint| endpoint.plain)?;
        let hub = &mut self.hub;
        match records.kind() {
            INLINE_TAG if records.is_answer() => skim_tag(endpoint, records, hub, done),
            INLINE_TAG => skim_tags(endpoint, records, hub, done),
            INLINE_STREAM => skim_stream(endpoint, records, hub, done),
            ATOMIC => skim_atomic(endpoint, records, hub),
            FETCHED => skim_fetched(endpoint, records, hub, done),
            _ => None,
        }
    }

    /// Takes the next active message, if its id has a `handler`. A burst of brief ones leaves the link together.
    #[inline(always)]
    pub fn skim_active<H>(
        &mut self,
        mut records: Records<'_>,
        room: &mut [u8],
        handler: impl Fn(u16) -> Option<H>,
    ) -> Option<(H, Skimmed)> {
        let is_wanted = |endpoint: &&mut Endpoint| endpoint.plain && records.kind() == INLINE_ACTIVE;
        let endpoint = self.endpoints.get_mut(records.endpoint()).filter(is_wanted)?;
        let is_answer = records.is_answer();
        if !is_answer
            && records.length() <= IN_A_SLOT
            && skim_briefs(endpoint, records.reborrow(), &mut self.hub)
        {
            return self.take_brief(room, handler);
        }
        let (handler, reply, message) = records.take(
            #[inline(always)]
            |frame| unpack(frame, room, handler),
        )?;
        note_inline(endpoint, MESSAGES, 1, message.length, message.header_length, &mut self.hub);
        Some((handler, Skimmed { reply: endpoint.lend(reply), is_answer, ..message }))
    }

    /// Likewise, the next of such a burst.
    #[inline(always)]
    pub fn take_brief<H>(
        &mut self,
        room: &mut [u8],
        handler: impl Fn(u16) -> Option<H>,
    ) -> Option<(H, Skimmed)> {
        let briefs = &mut self.hub.events.briefs;
        let Brief { frame, length } = briefs.front()?;
        let (handler, _, message) = unpack(frame.get(..*length)?, room, handler)?;
        briefs.forget_oldest(1);
        Some((handler, message))
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        if self.hub.events.briefs.is_empty() { self.hub.events.pop() } else { self.promote_brief() }
    }

    /// Gives the next of a burst memory of its own. While there is none, it stays.
    #[cold]
    fn promote_brief(&mut self) -> Option<Event> {
        let Hub { events, pool, alignment, .. } = &mut self.hub;
        let Brief { frame, length } = *events.briefs.front()?;
        let (id, _, header, data) = decode_active(&frame[..length])?;
        let mut block = pool.take_aligned(data.len(), *alignment, header).ok()?;
        block.copy_from_slice(data);
        events.briefs.forget_oldest(1);
        Some(Event::Active(ActiveMessage { id, reply: None, block, remote: None }))
    }
}

/// The id, the wish for a reply, the header and the data.
#[inline(always)]
fn decode_active(frame: &[u8]) -> Option<(u16, bool, &[u8], &[u8])> {
    match Frame::decode(INLINE_ACTIVE, frame)? {
        Frame::Message(Message {
            envelope: Envelope::Active { id, reply },
            header,
            carriage: Carriage::Inline(data),
        }) => Some((id, reply, header, data)),
        _ => None,
    }
}

/// Copies an active message to `room`, and returns its handler and whether it wants a reply.
#[inline(always)]
fn unpack<H>(
    frame: &[u8],
    room: &mut [u8],
    handler: impl Fn(u16) -> Option<H>,
) -> Option<(H, bool, Skimmed)> {
    let (id, reply, header, data) = decode_active(frame)?;
    let handler = handler(id)?;
    let (data_room, header_room) = room.get_mut(..data.len() + header.len())?.split_at_mut(data.len());
    copy(data_room, data);
    if !header.is_empty() {
        copy(header_room, header);
    }
    Some((
        handler,
        reply,
        Skimmed { reply: None, length: data.len(), header_length: header.len(), is_answer: false },
    ))
}

/// Moves a run of brief active messages to the events, which must be empty. Returns whether there were any.
#[inline(never)]
fn skim_briefs(endpoint: &mut Endpoint, records: Records<'_>, hub: &mut Hub) -> bool {
    let (length, mut header_bytes) = (records.length().min(IN_A_SLOT), 0);
    hub.events.briefs.refill(BURST, |briefs| {
        records.take_run(
            briefs,
            #[inline(always)]
            |brief, frame| {
                let Some(own) = brief.frame.get_mut(..frame.len()) else { return false };
                // The copy is what is checked, since the peer could change the frame.
                copy(own, frame);
                let Some((_, false, header, _)) = decode_active(own) else { return false };
                (header_bytes, brief.length) = (header_bytes + header.len(), length);
                true
            },
        )
    });
    let count = hub.events.briefs.len();
    let bytes = count * length.saturating_sub(size_of::<u64>()) - header_bytes;
    note_inline(endpoint, MESSAGES, count, bytes, header_bytes, hub);
    count > 0
}

#[inline(always)]
fn fill(receive: &mut Receive, from: EndpointId, frame: &[u8]) -> Option<Outcome> {
    let (tag, bytes) = frame.split_first_chunk()?;
    receive.fill(u64::from_le_bytes(*tag), from, bytes)
}

#[inline(always)]
fn skim_tag(
    endpoint: &mut Endpoint,
    records: Records<'_>,
    hub: &mut Hub,
    done: &mut impl Done,
) -> Option<()> {
    let receive = hub.posted.oldest().first_mut()?;
    let outcome = records.take(
        #[inline(always)]
        |frame| fill(receive, endpoint.id, frame),
    )?;
    let token = receive.token;
    hub.posted.forget(1);
    note_inline(endpoint, MESSAGES, 1, outcome.length, 0, hub);
    report(token, outcome, hub, done);
    Some(())
}

#[inline(never)]
fn skim_tags(
    endpoint: &mut Endpoint,
    mut records: Records<'_>,
    hub: &mut Hub,
    done: &mut impl Done,
) -> Option<()> {
    let (from, mut direct, mut taken) = (endpoint.id, hub.events.is_empty(), None);
    loop {
        let length = records.length();
        let count = records.reborrow().take_run(
            hub.posted.oldest(),
            #[inline(always)]
            |receive, frame| {
                let Some(outcome) = fill(receive, from, frame) else { return false };
                if !(direct && done(receive.token, outcome)) {
                    direct = false;
                    hub.events.succeeded(receive.token, outcome);
                }
                true
            },
        );
        if count == 0 {
            return taken;
        }
        taken = Some(());
        hub.posted.forget(count);
        note_inline(endpoint, MESSAGES, count, count * (length - size_of::<u64>()), 0, hub);
        match (!hub.posted.oldest().is_empty()).then(|| records.rest()) {
            Some(Some(rest)) if rest.kind() == INLINE_TAG && !rest.is_answer() && rest.length() != length => {
                records = rest
            }
            _ => return taken,
        }
    }
}

#[inline(never)]
fn skim_stream(
    endpoint: &mut Endpoint,
    records: Records<'_>,
    hub: &mut Hub,
    done: &mut impl Done,
) -> Option<()> {
    // A burst is left whole for the full path, which takes all of it in one call.
    records.is_answer().then_some(())?;
    let (token, length) = records.take(
        #[inline(always)]
        |bytes| Some((endpoint.stream.finish_oldest_with(bytes)?, bytes.len())),
    )?;
    note_inline(endpoint, STREAM, 1, length, 0, hub);
    report(token, Outcome { tag: 0, length }, hub, done);
    Some(())
}

#[inline(never)]
fn skim_atomic(endpoint: &mut Endpoint, mut records: Records<'_>, hub: &mut Hub) -> Option<()> {
    (records.is_answer() && endpoint.lanes.main.is_free() && endpoint.outbox.replies.is_empty())
        .then_some(())?;
    let request = records.reborrow().take(
        #[inline(always)]
        |frame| Control::decode(ATOMIC, frame),
    )?;
    let Control::Atomic { sink, region, address, atomic } = request else { return None };
    if let Some(reply) = endpoint.target.handle_atomic(sink, region, address, atomic, hub) {
        let words = reply.words();
        if !records.answer(words.kind, words.len(), |frame| words.encode(frame)) {
            endpoint.outbox.replies.push_back(Reply::Control(reply));
            hub.mark(endpoint.id);
        }
    }
    Some(())
}

#[inline(never)]
fn skim_fetched(
    endpoint: &mut Endpoint,
    records: Records<'_>,
    hub: &mut Hub,
    done: &mut impl Done,
) -> Option<()> {
    records.is_answer().then_some(())?;
    let (index, token, value) = records.take(
        #[inline(always)]
        |frame| {
            let Control::Fetched { sink: index, value } = Control::decode(FETCHED, frame)? else {
                return None;
            };
            let sink = endpoint.inbox.sinks.get_mut(index as usize)?;
            let Purpose::Answer { token, .. } = sink.purpose else { return None };
            sink.buffer.as_flat().map(|_| (index as usize, token, value))
        },
    )?;
    endpoint.take_sink(index, hub);
    report(token, Outcome { tag: value, length: 0 }, hub, done);
    Some(())
}

#[inline(always)]
fn report(token: Token, outcome: Outcome, hub: &mut Hub, done: &mut impl Done) {
    if !(hub.events.is_empty() && done(token, outcome)) {
        hub.events.succeeded(token, outcome);
    }
}

#[inline(always)]
pub(super) fn note_inline(
    endpoint: &mut Endpoint,
    account: usize,
    count: usize,
    bytes: usize,
    header_bytes: usize,
    hub: &mut Hub,
) {
    endpoint.counters.inline.received_many(count, bytes);
    if endpoint.grants[account].consume_many(count, bytes + header_bytes) {
        hub.mark(endpoint.id);
    }
}
