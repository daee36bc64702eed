//! Active messages, on the receiving side.
//!
//! The general path gives each a block of its own and an event. A handler that does not keep its data needs neither:
//! the fast paths copy a message from its link to the caller's stack. Short ones leave their link in bursts, and
//! wait among the events.

use super::credit::Account;
use super::wire::{Carriage, Envelope, INLINE_ACTIVE, Message, Rts};
use super::{Common, Endpoint, Event, Payload, Protocol, RendezvousHandle, WorkerState, rndv};
use crate::Result;
use crate::buffer::{Block, EndpointId, Fifo, copy};
use crate::transport::{Records, SHORT_FRAME};

/// The most short active messages that leave a link together.
const BURST: usize = 64;

/// An active message.
pub struct ActiveMessage {
    /// The handler's id.
    pub id: u16,
    /// The endpoint that leads back, if the sender asked for that. This is a counted reference: the endpoint outlives
    /// the peer's close until `Engine::return_endpoint` has been called once for each such message.
    pub reply: Option<EndpointId>,
    /// Holds the [header](Block::header), and the data unless that is remote.
    pub block: Block,
    /// Data that is still with the sender. It must be fetched or discarded.
    pub remote: Option<RendezvousHandle>,
}

impl ActiveMessage {
    /// The number of bytes of data.
    pub fn length(&self) -> usize {
        self.remote.as_ref().map_or(self.block.len(), RendezvousHandle::len)
    }

    /// Gives up the header, and keeps the data.
    pub fn into_payload(self) -> Payload {
        self.remote.map_or(Payload::Here(self.block), Payload::Coming)
    }
}

/// An active message that has been copied to the caller's room: its data, and then its header.
#[derive(Clone, Copy)]
pub struct CopiedAm {
    /// As in [`ActiveMessage`].
    pub reply: Option<EndpointId>,
    /// The bytes of data.
    pub length: usize,
    /// The bytes of the header.
    pub header_length: usize,
    /// It seems to answer a message of ours, so that no other is likely to follow it.
    pub is_answer: bool,
}

/// The frame of an active message that is [short](SHORT_FRAME) and wants no reply.
#[derive(Clone, Copy, Default)]
pub(super) struct ShortAm {
    frame: [u8; SHORT_FRAME],
    length: usize,
}

impl ShortAm {
    /// Returns the length of the header.
    #[inline(always)]
    fn fill(&mut self, frame: &[u8]) -> Option<usize> {
        let own = self.frame.get_mut(..frame.len())?;
        // The copy is what is checked, since the peer could change the frame.
        copy(own, frame);
        let (_, false, header, _) = decode(own)? else { return None };
        self.length = frame.len();
        Some(header.len())
    }
}

#[inline(always)]
pub(super) fn handle_inline(
    endpoint: &mut Endpoint,
    id_and_reply: (u16, bool),
    header: &[u8],
    bytes: &[u8],
    worker: &mut WorkerState,
) -> Result<()> {
    worker.common.events.make_room()?;
    let mut block = worker.common.pool.take_aligned(bytes.len(), worker.am_alignment, header)?;
    copy(&mut block, bytes);
    queue(endpoint, id_and_reply, block, None, &mut worker.common);
    Ok(())
}

pub(super) fn handle_rts(
    endpoint: &mut Endpoint,
    id_and_reply: (u16, bool),
    header: &[u8],
    rts: Rts,
    worker: &mut WorkerState,
) -> Result<()> {
    worker.common.events.make_room()?;
    let block = worker.common.pool.take_aligned(0, 1, header)?;
    endpoint.note_rendezvous(rts.length, worker);
    let remote = rndv::keep_unmatched(endpoint, rts, header.len(), true, worker)?;
    queue(endpoint, id_and_reply, block, Some(remote), &mut worker.common);
    Ok(())
}

/// A message counts against the budget until the program takes its event, since another worker's blocking call may
/// go on making progress for this one.
#[inline(always)]
pub(super) fn queue(
    endpoint: &mut Endpoint,
    (id, wants_reply): (u16, bool),
    block: Block,
    remote: Option<RendezvousHandle>,
    common: &mut Common,
) {
    common.budget.hold_active(block.footprint());
    let reply = reply_ref(endpoint, wants_reply);
    common.events.push(Event::Active(ActiveMessage { id, reply, block, remote }));
}

#[inline]
fn reply_ref(endpoint: &mut Endpoint, is_wanted: bool) -> Option<EndpointId> {
    endpoint.reply_refs += u64::from(is_wanted);
    is_wanted.then_some(endpoint.id)
}

impl Protocol {
    /// Drops one [reference](ActiveMessage::reply) to an endpoint.
    #[inline]
    pub fn return_endpoint(&mut self, id: EndpointId) {
        let Some(Endpoint { reply_refs, state, .. }) = self.endpoints.get_mut(id) else { return };
        *reply_refs = reply_refs.saturating_sub(1);
        if *reply_refs == 0 && (state.has_peer_closed() || state.is_failed()) {
            self.worker.common.schedule(id);
        }
    }

    /// Takes the next event off the budget, if it is an active message with a block. Returns whether it was.
    #[inline]
    pub fn release_next_active(&mut self) -> bool {
        let common = &mut self.worker.common;
        let Some(message) = common.events.next_active() else { return false };
        common.release_active(message.block.footprint());
        true
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        if self.events().short_ams.is_empty() { self.events().pop() } else { self.promote_short_am() }
    }

    /// Gives the oldest short message a block. While there is no memory for one, it stays.
    #[cold]
    fn promote_short_am(&mut self) -> Option<Event> {
        let Common { events, pool, .. } = &mut self.worker.common;
        let ShortAm { frame, length } = *events.short_ams.front()?;
        let (id, _, header, data) = decode(&frame[..length])?;
        let mut block = pool.take_aligned(data.len(), self.worker.am_alignment, header).ok()?;
        block.copy_from_slice(data);
        events.short_ams.forget_oldest(1);
        Some(Event::Active(ActiveMessage { id, reply: None, block, remote: None }))
    }
}

/// The fast paths. `None` means that nothing has changed.
impl Protocol {
    /// Moves one or more [short](ShortAm) messages from a link to the events.
    #[inline(always)]
    pub fn poll_short_ams(&mut self, records: impl Records) -> Option<()> {
        let (length, common) = (records.length(), &mut self.worker.common);
        if length > SHORT_FRAME || !common.events.are_all_short_ams() {
            return None;
        }
        let endpoint =
            self.endpoints.get_mut(records.endpoint()).filter(|endpoint| endpoint.receives_inline)?;
        let short_ams = &mut common.events.short_ams;
        let (count, header_bytes) =
            if records.is_answer() { poll_one(records, short_ams) } else { poll_burst(records, short_ams) };
        if count == 0 {
            return None;
        }
        let data_bytes = count * (length - size_of::<u64>()) - header_bytes;
        endpoint.note_inline(Account::Active, count, (data_bytes, header_bytes), common);
        Some(())
    }

    /// Copies the oldest of those to `room`, if its id has a `handler`.
    #[inline(always)]
    pub fn take_short_am<H>(
        &mut self,
        room: &mut [u8],
        handler: impl Fn(u16) -> Option<H>,
    ) -> Option<(H, CopiedAm)> {
        let short_ams = &mut self.events().short_ams;
        let ShortAm { frame, length } = short_ams.front()?;
        let (handler, _, message) = copy_out(frame.get(..*length)?, room, handler)?;
        short_ams.forget_oldest(1);
        Some((handler, message))
    }

    /// Likewise a link's next record, if that is an active message.
    #[inline(always)]
    pub fn poll_am<H>(
        &mut self,
        records: impl Records,
        room: &mut [u8],
        handler: impl Fn(u16) -> Option<H>,
    ) -> Option<(H, CopiedAm)> {
        if records.kind() != INLINE_ACTIVE {
            return None;
        }
        let endpoint =
            self.endpoints.get_mut(records.endpoint()).filter(|endpoint| endpoint.receives_inline)?;
        let is_answer = records.is_answer();
        let (handler, wants_reply, message) = records.take(
            #[inline(always)]
            |frame| copy_out(frame, room, handler),
        )?;
        endpoint.note_inline(
            Account::Active,
            1,
            (message.length, message.header_length),
            &mut self.worker.common,
        );
        Some((handler, CopiedAm { reply: reply_ref(endpoint, wants_reply), is_answer, ..message }))
    }
}

/// Returns how many it took, and the bytes of their headers.
#[inline(always)]
fn poll_one(records: impl Records, short_ams: &mut Fifo<ShortAm>) -> (usize, usize) {
    let mut header_bytes = None;
    let count = short_ams.push_many(
        1,
        #[inline(always)]
        |room| {
            header_bytes = records.take(
                #[inline(always)]
                |frame| room[0].fill(frame),
            );
            header_bytes.is_some().into()
        },
    );
    (count, header_bytes.unwrap_or(0))
}

#[inline(never)]
fn poll_burst(records: impl Records, short_ams: &mut Fifo<ShortAm>) -> (usize, usize) {
    let mut header_bytes = 0;
    let count = short_ams.push_many(BURST, |room| {
        records.take_run(
            room,
            #[inline(always)]
            |short_am, frame| short_am.fill(frame).map(|length| header_bytes += length).is_some(),
        )
    });
    (count, header_bytes)
}

/// The id, the wish for a reply, the header and the data.
#[inline(always)]
fn decode(frame: &[u8]) -> Option<(u16, bool, &[u8], &[u8])> {
    let Message { envelope, header, carriage } = Message::decode(INLINE_ACTIVE, frame)?;
    let (Envelope::Active { id, reply }, Carriage::Inline(data)) = (envelope, carriage) else { return None };
    Some((id, reply, header, data))
}

/// Copies an active message to `room`, and returns its handler and whether it wants a reply.
#[inline(always)]
fn copy_out<H>(
    frame: &[u8],
    room: &mut [u8],
    handler: impl Fn(u16) -> Option<H>,
) -> Option<(H, bool, CopiedAm)> {
    let (id, wants_reply, header, data) = decode(frame)?;
    let handler = handler(id)?;
    let (data_room, header_room) = room.get_mut(..data.len() + header.len())?.split_at_mut(data.len());
    copy(data_room, data);
    if !header.is_empty() {
        copy(header_room, header);
    }
    let message = CopiedAm { reply: None, length: data.len(), header_length: header.len(), is_answer: false };
    Some((handler, wants_reply, message))
}
