//! The commonest arrivals, taken straight from a link in shared memory: short messages that the oldest receive
//! wants, and atomics. Active messages are in `poll_am`, and whatever else comes is left for `inbound`.

use super::Protocol;
use super::credit::Account;
use super::endpoint::Endpoint;
use super::hub::Hub;
use super::matching::Receive;
use super::outbox::Reply;
use super::sink::Purpose;
use super::wire::{ATOMIC, Control, FETCHED, INLINE_STREAM, INLINE_TAG};
use crate::buffer::{EndpointId, Outcome, Token};
use crate::transport::Records;

/// Is offered each operation that ends. From the first that it declines on, they become events.
pub(crate) trait Done: FnMut(Token, Outcome) -> bool {}
impl<F: FnMut(Token, Outcome) -> bool> Done for F {}

impl Protocol {
    /// Takes one or more records, or returns `None`.
    #[inline(always)]
    pub fn poll_fast(&mut self, records: impl Records, done: &mut impl Done) -> Option<()> {
        let endpoint = self.endpoints.get_mut(records.endpoint()).filter(|endpoint| endpoint.plain)?;
        let hub = &mut self.hub;
        match records.kind() {
            INLINE_TAG if records.is_answer() => poll_tag(endpoint, records, hub, done),
            INLINE_TAG => poll_tags(endpoint, records, hub, done),
            INLINE_STREAM => poll_stream(endpoint, records, hub, done),
            ATOMIC => poll_atomic(endpoint, records, hub),
            FETCHED => poll_fetched(endpoint, records, hub, done),
            _ => None,
        }
    }
}

#[inline(always)]
fn fill(receive: &mut Receive, from: EndpointId, frame: &[u8]) -> Option<Outcome> {
    let (tag, bytes) = frame.split_first_chunk()?;
    receive.fill(u64::from_le_bytes(*tag), from, bytes)
}

#[inline(always)]
fn poll_tag(
    endpoint: &mut Endpoint,
    records: impl Records,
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
    note_inline(endpoint, Account::Tagged, 1, outcome.length, 0, hub);
    report(token, outcome, hub, done);
    Some(())
}

#[inline(never)]
fn poll_tags(
    endpoint: &mut Endpoint,
    mut records: impl Records,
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
        note_inline(endpoint, Account::Tagged, count, count * (length - size_of::<u64>()), 0, hub);
        match (!hub.posted.oldest().is_empty()).then(|| records.rest()) {
            Some(Some(rest)) if rest.kind() == INLINE_TAG && !rest.is_answer() && rest.length() != length => {
                records = rest
            }
            _ => return taken,
        }
    }
}

#[inline(never)]
fn poll_stream(
    endpoint: &mut Endpoint,
    records: impl Records,
    hub: &mut Hub,
    done: &mut impl Done,
) -> Option<()> {
    // A burst is left whole for the full path, which takes all of it in one call.
    records.is_answer().then_some(())?;
    let (token, length) = records.take(
        #[inline(always)]
        |bytes| Some((endpoint.stream.finish_oldest_with(bytes)?, bytes.len())),
    )?;
    note_inline(endpoint, Account::Stream, 1, length, 0, hub);
    report(token, Outcome { tag: 0, length }, hub, done);
    Some(())
}

#[inline(never)]
fn poll_atomic(endpoint: &mut Endpoint, mut records: impl Records, hub: &mut Hub) -> Option<()> {
    (records.is_answer() && endpoint.lanes.main.is_free() && endpoint.outbox.replies.is_empty())
        .then_some(())?;
    let request = records.reborrow().take(
        #[inline(always)]
        |frame| Control::decode(ATOMIC, frame),
    )?;
    let Control::Atomic { sink, region, address, atomic } = request else { return None };
    if let Some(reply) = endpoint.target.handle_atomic(sink, region, address, atomic, hub) {
        if endpoint.grants[Account::Replies].consume(0) {
            hub.mark(endpoint.id);
        }
        let words = reply.words();
        if !records.answer(words.kind, words.len(), |frame| words.encode(frame)) {
            endpoint.outbox.replies.push_back(Reply::Control(reply));
            hub.mark(endpoint.id);
        }
    }
    Some(())
}

#[inline(never)]
fn poll_fetched(
    endpoint: &mut Endpoint,
    records: impl Records,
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
    account: Account,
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
