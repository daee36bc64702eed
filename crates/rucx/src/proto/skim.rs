//! The commonest arrivals, taken straight from a ring: short tagged messages that the oldest receive wants,
//! and short active messages. Whatever else comes is left for `inbound`.

use super::Protocol;
use super::credit::MESSAGES;
use super::endpoint::Endpoint;
use super::hub::Hub;
use super::wire::{Carriage, Envelope, Frame, INLINE_ACTIVE, INLINE_TAG, Message};
use crate::op::{EndpointId, Outcome, Token, copy};
use crate::transport::shm::Records;

/// An active message that has been copied to the caller's room: its data, and then its header.
#[derive(Clone, Copy)]
pub struct Skimmed {
    /// The handler's id.
    pub id: u16,
    /// As in [`ActiveMessage`](super::ActiveMessage).
    pub reply: Option<EndpointId>,
    /// The bytes of data.
    pub length: usize,
    /// The bytes of the header.
    pub header_length: usize,
    /// It seems to answer a message of ours, so that no other is likely to follow it.
    pub is_answer: bool,
}

impl Protocol {
    /// Fills receives, and offers each to `done`. From the first that it declines on, they become events.
    /// Returns whether there were any.
    #[inline(never)]
    pub fn skim_tags(&mut self, records: Records<'_>, mut done: impl FnMut(Token, Outcome) -> bool) -> bool {
        let (from, hub) = (records.endpoint(), &mut self.hub);
        let Some(endpoint) = self.endpoints.get_mut(from).filter(|endpoint| endpoint.plain) else {
            return false;
        };
        let (mut count, mut total, mut direct) = (0, 0, hub.events.is_empty());
        let any = records.take_while(
            usize::MAX,
            #[inline(always)]
            |kind, frame| {
                let (INLINE_TAG, Some((tag, bytes))) = (kind, frame.split_first_chunk()) else {
                    return false;
                };
                let outcome = Outcome { tag: u64::from_le_bytes(*tag), length: bytes.len() };
                let Some(token) = hub.posted.fill_oldest(outcome.tag, from, bytes) else { return false };
                (count, total) = (count + 1, total + bytes.len());
                if !(direct && done(token, outcome)) {
                    direct = false;
                    hub.events.succeeded(token, outcome);
                }
                true
            },
        );
        note_inline(endpoint, count, total, 0, hub);
        any
    }

    #[inline(always)]
    pub fn skim_active(
        &mut self,
        mut records: Records<'_>,
        room: &mut [u8],
        wanted: impl Fn(u16) -> bool,
    ) -> Option<Skimmed> {
        let endpoint = self
            .endpoints
            .get_mut(records.endpoint())
            .filter(|endpoint| endpoint.plain && !records.are_none())?;
        let (is_answer, mut skimmed) = (records.are_awaited(), None);
        records.take_while(
            0,
            #[inline(always)]
            |kind, frame| {
                if kind == INLINE_ACTIVE
                    && let Some(Frame::Message(message)) = Frame::decode(INLINE_ACTIVE, frame)
                    && let Message {
                        envelope: Envelope::Active { id, reply },
                        header,
                        carriage: Carriage::Inline(data),
                    } = message
                    && let Some(room) = room.get_mut(..data.len() + header.len()).filter(|_| wanted(id))
                {
                    let (data_room, header_room) = room.split_at_mut(data.len());
                    copy(data_room, data);
                    copy(header_room, header);
                    note_inline(endpoint, 1, data.len(), header.len(), &mut self.hub);
                    skimmed = Some(Skimmed {
                        id,
                        reply: endpoint.lend(reply),
                        length: data.len(),
                        header_length: header.len(),
                        is_answer,
                    });
                }
                skimmed.is_some()
            },
        );
        skimmed
    }
}

#[inline(always)]
pub(super) fn note_inline(
    endpoint: &mut Endpoint,
    count: usize,
    bytes: usize,
    header_bytes: usize,
    hub: &mut Hub,
) {
    endpoint.counters.inline.received_many(count, bytes);
    if endpoint.grants[MESSAGES].consume_many(count, bytes + header_bytes) {
        hub.mark(endpoint.id);
    }
}
