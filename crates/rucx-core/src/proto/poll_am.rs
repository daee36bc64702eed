//! Active messages, taken straight from a link in shared memory for a handler that does not keep them.
//!
//! Short ones leave their link together and wait among the events. Others are copied out one by one.

use super::Protocol;
use super::credit::Account;
use super::event::{ActiveMessage, Event, ShortAm};
use super::hub::Hub;
use super::poll_fast::note_inline;
use super::wire::{Carriage, Envelope, Frame, INLINE_ACTIVE, Message};
use crate::buffer::{EndpointId, Fifo, copy};
use crate::transport::{Records, SHORT_FRAME};

/// The most short active messages that leave a link together.
const BURST: usize = 64;

/// An active message that has been copied to the caller's room: its data, and then its header.
#[derive(Clone, Copy)]
pub struct CopiedAm {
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
    /// Takes one or more active messages if they are [brief](ShortAm), or returns `None`.
    #[inline(always)]
    pub fn poll_short_ams(&mut self, records: impl Records) -> Option<()> {
        let (length, events) = (records.length(), &mut self.hub.events);
        (length <= SHORT_FRAME && events.are_all_short_ams()).then_some(())?;
        let endpoint = self.endpoints.get_mut(records.endpoint()).filter(|endpoint| endpoint.plain)?;
        let (count, header_bytes) = if records.is_answer() {
            let mut header_bytes = 0;
            let count = events.short_ams.push_many(
                1,
                #[inline(always)]
                |short_ams| {
                    let header_length = records.take(
                        #[inline(always)]
                        |frame| short_ams[0].fill(frame),
                    );
                    header_length.map_or(0, |length| {
                        header_bytes = length;
                        1
                    })
                },
            );
            (count, header_bytes)
        } else {
            poll_am_burst(records, &mut events.short_ams)
        };
        (count > 0).then_some(())?;
        let bytes = count * (length - size_of::<u64>()) - header_bytes;
        note_inline(endpoint, Account::Active, count, bytes, header_bytes, &mut self.hub);
        Some(())
    }

    /// Copies out the next record, if it is an active message whose id has a `handler`.
    #[inline(always)]
    pub fn poll_am<H>(
        &mut self,
        records: impl Records,
        room: &mut [u8],
        handler: impl Fn(u16) -> Option<H>,
    ) -> Option<(H, CopiedAm)> {
        (records.kind() == INLINE_ACTIVE).then_some(())?;
        let endpoint = self.endpoints.get_mut(records.endpoint()).filter(|endpoint| endpoint.plain)?;
        let is_answer = records.is_answer();
        let (handler, reply, message) = records.take(
            #[inline(always)]
            |frame| unpack(frame, room, handler),
        )?;
        note_inline(endpoint, Account::Active, 1, message.length, message.header_length, &mut self.hub);
        Some((handler, CopiedAm { reply: endpoint.lend(reply), is_answer, ..message }))
    }

    /// Likewise, the oldest short one.
    #[inline(always)]
    pub fn take_short_am<H>(
        &mut self,
        room: &mut [u8],
        handler: impl Fn(u16) -> Option<H>,
    ) -> Option<(H, CopiedAm)> {
        let short_ams = &mut self.hub.events.short_ams;
        let ShortAm { frame, length } = short_ams.front()?;
        let (handler, _, message) = unpack(frame.get(..*length)?, room, handler)?;
        short_ams.forget_oldest(1);
        Some((handler, message))
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        if self.hub.events.short_ams.is_empty() { self.hub.events.pop() } else { self.promote_short_am() }
    }

    /// Takes the next event off the budget, if it is an active message that counts. Returns whether that has made
    /// room for a sender.
    #[inline(always)]
    pub fn release_next_active(&mut self) -> bool {
        let Some(footprint) = self.hub.events.next_active_footprint() else { return false };
        self.hub.release_active(footprint);
        self.needs_pump()
    }

    /// Gives the oldest short message memory of its own. While there is none, it stays.
    #[cold]
    fn promote_short_am(&mut self) -> Option<Event> {
        let Hub { events, pool, alignment, .. } = &mut self.hub;
        let ShortAm { frame, length } = *events.short_ams.front()?;
        let (id, _, header, data) = decode_active(&frame[..length])?;
        let mut block = pool.take_aligned(data.len(), *alignment, header).ok()?;
        block.copy_from_slice(data);
        events.short_ams.forget_oldest(1);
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
) -> Option<(H, bool, CopiedAm)> {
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
        CopiedAm { reply: None, length: data.len(), header_length: header.len(), is_answer: false },
    ))
}

/// Returns how many it took, and the bytes of their headers.
#[inline(never)]
fn poll_am_burst(records: impl Records, short_ams: &mut Fifo<ShortAm>) -> (usize, usize) {
    let mut header_bytes = 0;
    let count = short_ams.push_many(
        BURST,
        #[inline(always)]
        |short_ams| {
            records.take_run(
                short_ams,
                #[inline(always)]
                |short_am, frame| short_am.fill(frame).map(|length| header_bytes += length).is_some(),
            )
        },
    );
    (count, header_bytes)
}

impl ShortAm {
    /// Returns the length of the header.
    #[inline(always)]
    fn fill(&mut self, frame: &[u8]) -> Option<usize> {
        let own = self.frame.get_mut(..frame.len())?;
        // The copy is what is checked, since the peer could change the frame.
        copy(own, frame);
        let (_, false, header, _) = decode_active(own)? else { return None };
        self.length = frame.len();
        Some(header.len())
    }
}
