//! Tagged messages: matching in MPI's order, at a cost that does not grow with the depth of the queues.
//!
//! Both queues are lazy. Entries wait in arrival order, and most programs take the oldest. Only when none of the
//! few oldest matches are the waiting entries indexed in hash chains, keyed by the bits that a mask looks at. Past
//! [`MOST_CLASSES`](selector::MOST_CLASSES) masks, similar ones share the chains of the bits that they have in common.

mod chains;
mod gaps;
mod posted;
mod selector;
#[cfg(test)]
mod tests;
mod unexpected;

use self::gaps::Gaps;
use self::posted::Posted;
pub(crate) use self::posted::Receive;
pub use self::selector::Selector;
pub use self::unexpected::Unreceived;
use self::unexpected::{Position, Unexpected};
use super::credit::Account;
use super::event::Completer;
use super::inbox::{Purpose, Sink};
use super::rndv::{self, Loss, Payload, RendezvousState};
use super::wire::{Control, INLINE_TAG, Rts, SendMode, Verdict};
use super::{Common, Endpoint, Protocol, WorkerState, close};
use crate::buffer::{Block, Buffer, EndpointId, Outcome, Started, Token, copy};
use crate::codec::Fields;
use crate::transport::Records;
use crate::{Error, Result};

/// Copying a record of this length takes longer than a short answer's journey to its sender.
const LONG_COPY: usize = 512;

#[derive(Default)]
pub(crate) struct Matcher {
    pub posted: Posted,
    pub unexpected: Unexpected,
    gaps: Gaps,
    /// Receives whose messages were withdrawn after the match, until the next advance posts them again.
    to_repost: Vec<Receive>,
}

impl Matcher {
    /// Delivers a message whose bytes are at hand.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        from: EndpointId,
        tag: u64,
        bytes: &[u8],
        common: &mut Common,
    ) -> Result<()> {
        if let Some(oldest) = self.posted.oldest().first_mut()
            && let Some(outcome) = oldest.fill(tag, from, bytes)
        {
            common.events.succeeded(oldest.token, outcome);
            self.posted.forget(1);
            return Ok(());
        }
        self.match_or_keep(from, tag, bytes, common)
    }

    #[inline(never)]
    fn match_or_keep(&mut self, from: EndpointId, tag: u64, bytes: &[u8], common: &mut Common) -> Result<()> {
        if self.posted.len() > 0
            && let Some(Receive { buffer, token, .. }) = self.posted.take(tag, from)
        {
            common.complete_with(token, buffer, tag, bytes);
        } else {
            self.unexpected.make_room()?;
            let block = common.copy_unexpected(bytes)?;
            self.keep(tag, from, Payload::Here(block), common);
        }
        Ok(())
    }

    #[inline]
    fn keep(&mut self, tag: u64, from: EndpointId, payload: Payload, common: &mut Common) {
        self.unexpected.push(Unreceived { tag, from, payload, arrived_at: common.now });
        common.events.arrived();
    }

    /// The oldest unexpected message that `selector` matches. Withdrawn ones leave the queue only when they are met.
    #[inline]
    fn find(&mut self, selector: Selector, rndv: &mut rndv::Table) -> Option<Position> {
        loop {
            let position = self.unexpected.find(selector)?;
            if !rndv.is_withdrawn(&self.unexpected.get(position).payload) {
                return Some(position);
            }
            self.unexpected.remove(position);
            rndv.withdrawn = rndv.withdrawn.saturating_sub(1);
        }
    }

    pub(super) fn repost(&mut self, receive: Receive) {
        self.to_repost.push(receive);
    }

    pub(super) fn has_receives_to_repost(&self) -> bool {
        !self.to_repost.is_empty()
    }

    /// The error for whoever took a lost message with this selector.
    #[cold]
    fn report_loss(&mut self, selector: Selector, loss: &Loss) -> Error {
        if let Loss::WithSender(from, error) = loss {
            self.gaps.note(*from, selector, error);
        }
        loss.error()
    }

    #[cold]
    pub(super) fn fail_receive(&mut self, receive: Receive, loss: &Loss, common: &mut Common) {
        let error = self.report_loss(receive.selector, loss);
        common.complete(receive.token, receive.buffer, Err(error));
    }

    pub(super) fn trim(&mut self, rndv: &mut rndv::Table) {
        if rndv.withdrawn * 2 > self.unexpected.len() {
            self.unexpected.retain(|message| !rndv.is_withdrawn(&message.payload));
            rndv.withdrawn = 0;
        }
        self.gaps.trim(&self.unexpected);
        self.posted.trim();
        self.unexpected.trim();
    }
}

/// The program's calls.
impl Protocol {
    /// The fast path of a receive: one that no message can be waiting for. The buffer is made only if it is used.
    #[inline(always)]
    pub fn post_inline(&mut self, selector: Selector, buffer: impl FnOnce() -> Buffer, token: Token) -> bool {
        let Matcher { posted, unexpected, .. } = &mut self.worker.tags;
        unexpected.is_empty() && selector.from.is_none() && posted.try_push(selector, buffer, token)
    }

    /// The fast path of a receive that the oldest unexpected message matches, if that is whole and fits.
    #[inline(always)]
    pub fn take_unexpected_inline(&mut self, selector: Selector, room: &mut [u8]) -> Option<Outcome> {
        let WorkerState { tags, common, .. } = &mut self.worker;
        let &Unreceived { tag, from, payload: Payload::Here(ref block), .. } = tags.unexpected.oldest()?
        else {
            return None;
        };
        // The room that it leaves could let a sender go on, which takes an advance.
        if !selector.matches(tag, from) || !tags.gaps.is_empty() || common.budget.holds_senders_back() {
            return None;
        }
        let outcome = Outcome { tag, length: block.len() };
        copy(room.get_mut(..block.len())?, block);
        common.release(block);
        if let Some(Unreceived { payload: Payload::Here(block), .. }) = tags.unexpected.remove_oldest() {
            common.pool.recycle(block);
        }
        Some(outcome)
    }

    #[inline]
    pub fn receive_tag(&mut self, selector: Selector, buffer: Buffer, token: Token) -> Result<Started> {
        let receive = Receive { selector, buffer, token, sequence: self.worker.tags.posted.next_sequence() };
        if let Some(Unreceived { tag, payload, .. }) = self.claim(selector) {
            return self.collect(payload, tag, receive);
        }
        self.expect_from(selector)?;
        let WorkerState { tags, common, .. } = &mut self.worker;
        common.headroom.admit(tags.posted.len())?;
        tags.posted.push(receive);
        Ok(Started::Pending)
    }

    /// Fails if the selector wants one endpoint alone, and nothing more will come from that.
    pub fn expect_from(&mut self, selector: Selector) -> Result<()> {
        let Some(id) = selector.from else { return Ok(()) };
        let endpoint = self.open_endpoint(id)?;
        if endpoint.state.has_peer_closed() {
            return Err(close::peer_closed().about(&endpoint.name));
        }
        endpoint.has_receives = true;
        Ok(())
    }

    #[cold]
    pub(super) fn repost_receives(&mut self) {
        let mut receives = std::mem::take(&mut self.worker.tags.to_repost);
        receives.sort_by_key(|receive| receive.sequence);
        for receive in receives {
            let token = receive.token;
            let started = match self.claim(receive.selector) {
                Some(message) => self.collect(message.payload, message.tag, receive),
                None => self.expect_from(receive.selector).map(|()| {
                    self.worker.tags.posted.restore(receive);
                    Started::Pending
                }),
            };
            self.events().report(token, started);
        }
    }

    pub fn probe(&mut self, selector: Selector) -> Option<Outcome> {
        let WorkerState { tags, rndv, .. } = &mut self.worker;
        let position = tags.find(selector, rndv)?;
        let message = tags.unexpected.get(position);
        Some(Outcome { tag: message.tag, length: message.len() })
    }

    /// Takes the oldest unexpected message that `selector` matches out of matching.
    #[inline]
    pub fn claim(&mut self, selector: Selector) -> Option<Unreceived> {
        let WorkerState { tags, rndv, common, .. } = &mut self.worker;
        let position = tags.find(selector, rndv)?;
        let mut message = tags.unexpected.remove(position)?;
        match &message.payload {
            Payload::Here(block) => common.release(block),
            Payload::Coming(handle) => rndv.claim(handle),
        }
        if !tags.gaps.is_empty()
            && let Some(error) = tags.gaps.before(message.from, message.tag)
        {
            message.payload =
                rndv.void(message.payload, Loss::WithSender(message.from, error.clone()), common);
        }
        Some(message)
    }

    /// Claims a message only if all its bytes are here, and otherwise has them buffered.
    pub fn take_whole(&mut self, selector: Selector) -> Result<Option<WholeMessage>> {
        let Self { endpoints, worker, .. } = self;
        let Some(position) = worker.tags.find(selector, &mut worker.rndv) else {
            worker.common.events.watch_arrivals();
            return self.expect_from(selector).map(|()| None);
        };
        if let Payload::Coming(handle) = &worker.tags.unexpected.get(position).payload {
            let id = handle.id;
            if let RendezvousState::Unmatched(from, rts) = worker.rndv.entries[id].state {
                rndv::buffer(&mut endpoints[from], id, rts, worker)?;
            }
            if let RendezvousState::Buffering(_) = worker.rndv.entries[id].state {
                worker.common.events.watch_arrivals();
                return Ok(None);
            }
        }
        let Some(Unreceived { tag, payload, from, .. }) = self.claim(selector) else { return Ok(None) };
        match self.open(payload) {
            RendezvousState::Buffered(block) => Ok(Some(WholeMessage { tag, from, block })),
            RendezvousState::Lost(loss) => Err(self.worker.tags.report_loss(selector, &loss)),
            RendezvousState::Unmatched(..) | RendezvousState::Buffering(_) => Ok(None),
        }
    }
}

/// A tagged message that is all in the worker's memory.
pub struct WholeMessage {
    /// The sender's tag.
    pub tag: u64,
    /// The endpoint that it came over.
    pub from: EndpointId,
    /// Its bytes.
    pub block: Block,
}

pub(super) fn handle_rts(
    endpoint: &mut Endpoint,
    tag: u64,
    rts: Rts,
    worker: &mut WorkerState,
) -> Result<()> {
    endpoint.note_rendezvous(rts.length, worker);
    if let Some(receive) = worker.tags.posted.take(tag, endpoint.id) {
        rndv::accept(endpoint, rts, receive, tag, &mut worker.common);
    } else {
        worker.tags.unexpected.make_room()?;
        let payload = Payload::Coming(rndv::keep_unmatched(endpoint, rts, 0, false, worker)?);
        worker.tags.keep(tag, endpoint.id, payload, &mut worker.common);
    }
    Ok(())
}

/// A synchronous message whose bytes have come with its RTS.
pub(super) fn handle_synchronous(
    endpoint: &mut Endpoint,
    tag: u64,
    id: u64,
    bytes: &[u8],
    worker: &mut WorkerState,
) -> Result<()> {
    if let Some(Receive { buffer, token, .. }) = worker.tags.posted.take(tag, endpoint.id) {
        worker.common.complete_with(token, buffer, tag, bytes);
        rndv::send_fin(endpoint, id, Verdict::Taken, &mut worker.common);
        return Ok(());
    }
    worker.tags.unexpected.make_room()?;
    let rts = Rts { id, length: bytes.len(), mode: SendMode::Synchronous, in_pieces: false, exposure: None };
    let handle = rndv::keep_unmatched(endpoint, rts, bytes.len(), false, worker)?;
    worker.rndv.entries[handle.id].bytes = worker.common.pool.copy_of(bytes).ok();
    worker.tags.keep(tag, endpoint.id, Payload::Coming(handle), &mut worker.common);
    Ok(())
}

/// The sink for an eager message whose bytes follow as a body. It takes its place in the order now.
pub(super) fn open_body(from: EndpointId, tag: u64, length: usize, worker: &mut WorkerState) -> Result<Sink> {
    let WorkerState { tags, rndv, common, .. } = worker;
    if let Some(receive) = tags.posted.take(tag, from) {
        let error = receive.buffer.check_fit(tag, length).err();
        return Ok(Sink { error, ..Sink::for_receive(receive, tag, length) });
    }
    tags.unexpected.make_room()?;
    let block = common.take_unexpected(length)?;
    let handle = rndv.add(length, RendezvousState::Buffering(None), false);
    let sink = Sink::new(block.into(), length, Purpose::Unexpected(handle.id));
    tags.keep(tag, from, Payload::Coming(handle), common);
    Ok(sink)
}

/// The fast path for one inline message that the oldest receive wants.
#[inline(always)]
pub(super) fn poll_one(
    endpoint: &mut Endpoint,
    records: impl Records,
    WorkerState { tags, common, .. }: &mut WorkerState,
    done: &mut impl Completer,
) -> Option<()> {
    let receive = tags.posted.oldest().first_mut()?;
    let outcome = records.take(
        #[inline(always)]
        |frame| fill(receive, endpoint.id, frame),
    )?;
    let token = receive.token;
    tags.posted.forget(1);
    endpoint.note_inline(Account::Tagged, 1, (outcome.length, 0), common);
    common.events.succeed_directly(token, outcome, done);
    Some(())
}

/// Likewise for messages that a younger receive wants.
#[inline(never)]
pub(super) fn poll_out_of_order(
    endpoint: &mut Endpoint,
    mut records: impl Records,
    WorkerState { tags, common, .. }: &mut WorkerState,
    done: &mut impl Completer,
) -> Option<()> {
    let mut taken = None;
    loop {
        let filled = records.reborrow().take(|frame| {
            let (tag, bytes) = frame.split_first_chunk()?;
            tags.posted.fill_recent(u64::from_le_bytes(*tag), endpoint.id, bytes)
        });
        let Some((token, outcome)) = filled else { return taken };
        taken = Some(());
        endpoint.note_inline(Account::Tagged, 1, (outcome.length, 0), common);
        common.events.succeed_directly(token, outcome, done);
        if tags.posted.oldest().is_empty() {
            return taken;
        }
        match records.rest() {
            Some(rest) if rest.kind() == INLINE_TAG => records = rest,
            _ => return taken,
        }
    }
}

/// Likewise for a message that comes alone while no receive is posted, as to a program that probes.
#[inline(never)]
pub(super) fn poll_unexpected(
    endpoint: &mut Endpoint,
    records: impl Records,
    WorkerState { tags, common, .. }: &mut WorkerState,
) -> Option<()> {
    // Others may follow one that is no answer, and the general path takes them all in one poll.
    if !records.is_answer() {
        return None;
    }
    tags.unexpected.make_room().ok()?;
    let (tag, block) = records.take(|frame| {
        let (tag, bytes) = frame.split_first_chunk()?;
        Some((u64::from_le_bytes(*tag), common.copy_unexpected(bytes).ok()?))
    })?;
    endpoint.note_inline(Account::Tagged, 1, (block.len(), 0), common);
    tags.keep(tag, endpoint.id, Payload::Here(block), common);
    Some(())
}

/// Likewise for a synchronous one, whose FIN goes straight back.
#[inline(never)]
pub(super) fn poll_synchronous(
    endpoint: &mut Endpoint,
    mut records: impl Records,
    WorkerState { tags, common, .. }: &mut WorkerState,
    done: &mut impl Completer,
) -> Option<()> {
    let receive = tags.posted.oldest().first_mut().filter(|_| endpoint.lanes.main.is_free())?;
    let from = endpoint.id;
    let rts = records.peek(|frame| {
        let (tag, rts, bytes) = split_synchronous(frame)?;
        receive.room_for(tag, from, bytes.len()).map(|_| rts)
    })?;
    let fin = Control::Fin { rts, verdict: Verdict::Taken }.words();
    // The FIN tells only of the match, so the sender of a long message need not wait for its copy.
    let is_answered = records.length() >= LONG_COPY
        && records.reborrow().answer(fin.kind, fin.len(), |frame| fin.encode(frame));
    let outcome = records.reborrow().take(|frame| {
        let (tag, _, bytes) = split_synchronous(frame)?;
        receive.fill(tag, from, bytes)
    })?;
    if !is_answered && !records.answer(fin.kind, fin.len(), |frame| fin.encode(frame)) {
        rndv::send_fin(endpoint, rts, Verdict::Taken, common);
    }
    let token = receive.token;
    tags.posted.forget(1);
    endpoint.note_inline(Account::Rts, 1, (outcome.length, 0), common);
    common.events.succeed_directly(token, outcome, done);
    Some(())
}

/// The tag, the id of the RTS, and the bytes.
#[inline]
fn split_synchronous(frame: &[u8]) -> Option<(u64, u64, &[u8])> {
    let mut fields = Fields(frame);
    Some((fields.u64()?, fields.u64()?, fields.0))
}

/// The fast path for many inline messages, taken in runs of one length.
#[inline(never)]
pub(super) fn poll_burst(
    endpoint: &mut Endpoint,
    mut records: impl Records,
    WorkerState { tags, common, .. }: &mut WorkerState,
    done: &mut impl Completer,
) -> Option<()> {
    let (from, mut is_direct, mut taken) = (endpoint.id, common.events.is_empty(), None);
    loop {
        let length = records.length();
        let count = records.reborrow().take_run(
            tags.posted.oldest(),
            #[inline(always)]
            |receive, frame| {
                let Some(outcome) = fill(receive, from, frame) else { return false };
                is_direct = is_direct && done(receive.token, outcome);
                if !is_direct {
                    common.events.succeeded(receive.token, outcome);
                }
                true
            },
        );
        if count == 0 {
            return taken;
        }
        taken = Some(());
        tags.posted.forget(count);
        endpoint.note_inline(Account::Tagged, count, (count * (length - size_of::<u64>()), 0), common);
        if tags.posted.oldest().is_empty() {
            return taken;
        }
        match records.rest() {
            Some(rest) if rest.kind() == INLINE_TAG && !rest.is_answer() && rest.length() != length => {
                records = rest
            }
            _ => return taken,
        }
    }
}

#[inline(always)]
fn fill(receive: &mut Receive, from: EndpointId, frame: &[u8]) -> Option<Outcome> {
    let (tag, bytes) = frame.split_first_chunk()?;
    receive.fill(u64::from_le_bytes(*tag), from, bytes)
}
