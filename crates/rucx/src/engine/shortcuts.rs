//! The commonest operations, in the case where nothing is in their way.
//!
//! Each either does all that its full form would, or returns `None` having changed nothing. None
//! allocates, makes an error or runs the caller's code, so a binding can keep all its arguments in
//! registers and jump to the full form when it must.

use super::Engine;
use crate::memory::{Atomic, RemoteKey, gpu};
use crate::op::{Buffer, EndpointId, Outcome, Started, Token};
use crate::proto::{Envelope, INLINE_ACTIVE, INLINE_TAG, Manner, Selector, Skimmed};

/// What [`Engine::progress_quickly`] came upon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    /// Nothing is left to do.
    Nothing,
    /// Active messages wait, for [`Engine::take_active_quickly`] or for full progress.
    ActiveMessages,
}

impl Engine {
    /// See [`Engine::send_tag`].
    #[inline(always)]
    pub fn send_tag_quickly(&mut self, endpoint: EndpointId, tag: u64, data: &[u8]) -> Option<Started> {
        self.send_quickly(endpoint, Envelope::Tag(tag), &[], data)
    }

    /// See [`Engine::send_active`].
    #[inline(always)]
    pub fn send_active_quickly(
        &mut self,
        endpoint: EndpointId,
        id: u16,
        header: &[u8],
        reply: bool,
        data: &[u8],
    ) -> Option<Started> {
        self.send_quickly(endpoint, Envelope::Active { id, reply }, header, data)
    }

    /// See [`Engine::send_stream`].
    #[inline(always)]
    pub fn send_stream_quickly(&mut self, endpoint: EndpointId, data: &[u8]) -> Option<Started> {
        self.send_quickly(endpoint, Envelope::Stream, &[], data)
    }

    #[inline(always)]
    pub(super) fn send_quickly(
        &mut self,
        endpoint: EndpointId,
        envelope: Envelope,
        header: &[u8],
        data: &[u8],
    ) -> Option<Started> {
        self.protocol.send_inline(&mut self.transports, endpoint, envelope, header, data, Manner::Quickly)
    }

    /// See [`Engine::receive_tag`]. The buffer is made only if it is used.
    #[inline(always)]
    pub fn receive_tag_quickly(
        &mut self,
        selector: Selector,
        buffer: impl FnOnce() -> Buffer,
        token: Token,
    ) -> Option<Started> {
        let hub = &mut self.protocol.hub;
        let unmatched = hub.unexpected.is_empty() && selector.from.is_none();
        (unmatched && hub.posted.push_quickly(selector, buffer, token)).then_some(Started::Pending)
    }

    /// See [`Engine::put`].
    #[inline(always)]
    pub fn put_quickly(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        data: &[u8],
    ) -> Option<Started> {
        self.protocol.view(endpoint, key)?.put(address, data).then_some(Started::DONE)
    }

    /// See [`Engine::get`].
    #[inline(always)]
    pub fn get_quickly(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        room: &mut [u8],
    ) -> Option<Started> {
        let outcome = Outcome { tag: 0, length: room.len() };
        self.protocol.view(endpoint, key)?.get(address, room).then_some(Started::Done(outcome))
    }

    /// See [`Engine::atomic`].
    #[inline(always)]
    pub fn atomic_quickly(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
    ) -> Option<Started> {
        let old = self.protocol.view(endpoint, key)?.atomic(address, atomic)?;
        Some(Started::Done(Outcome { tag: old, length: 0 }))
    }

    /// See [`Engine::progress`]. Receives that end are offered to `done`, and become events if it declines.
    /// After `None` the caller must make full progress.
    #[inline(always)]
    pub fn progress_quickly(&mut self, mut done: impl FnMut(Token, Outcome) -> bool) -> Option<Found> {
        if gpu::is_in_use() {
            return None;
        }
        let mut found = Found::Nothing;
        self.transports.skim(
            #[inline(always)]
            |kind, records| {
                found = match kind {
                    INLINE_TAG if self.protocol.skim_tags(records, &mut done) => found,
                    INLINE_ACTIVE => Found::ActiveMessages,
                    _ => return None,
                };
                Some(())
            },
        )?;
        (!self.armed && !self.protocol.has_work()).then_some(found)
    }

    /// Copies out the next message of one of the busy links, if it is a short active one whose id is `wanted`.
    /// `position` starts at 0, and moves on over the links that have none. `room` must be aligned as the worker is.
    #[inline(always)]
    pub fn take_active_quickly(
        &mut self,
        position: &mut usize,
        room: &mut [u8],
        wanted: impl Fn(u16) -> bool,
    ) -> Option<Skimmed> {
        while self.protocol.hub.events.is_empty() {
            if let Some(message) =
                self.protocol.skim_active(self.transports.records(*position)?, room, &wanted)
            {
                return Some(message);
            }
            *position += 1;
        }
        None
    }

    /// See [`Engine::next_event`]. This takes the oldest event only if it is that of a success.
    #[inline(always)]
    pub fn next_success(&mut self) -> Option<(Token, Outcome)> {
        self.protocol.hub.events.pop_success()
    }
}
