//! The entry points of the protocols' fast paths, for bindings that call them directly.
//!
//! Each either does all that its general form would, or returns `None` having changed nothing. None
//! allocates, makes an error or runs the caller's code, so a binding can keep all its arguments in
//! registers and jump to the general form when it must.

use super::Engine;
use crate::buffer::{Buffer, EndpointId, Outcome, Started, Token};
use crate::memory::{Atomic, RemoteKey, device};
use crate::proto::{CopiedAm, Envelope, INLINE_ACTIVE, InlineSend, Selector};
use crate::transport::Records;

/// What [`Engine::progress_fast`] has left to do.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Left {
    /// Nothing.
    Nothing,
    /// Only short active messages, for [`Engine::take_short_am`] or [`Engine::next_event`].
    ShortAms,
    /// Only other active messages, for [`Engine::try_take_active_inline`] or for full progress.
    ActiveMessages,
    /// Only events, for [`Engine::next_success`] or [`Engine::next_event`].
    Events,
    /// The hot links have been polled. Sockets, timers and events remain.
    Housekeeping,
    /// Full progress.
    Everything,
}

impl Engine {
    /// See [`Engine::send_tag`].
    #[inline(always)]
    pub fn try_send_tag_inline(&mut self, endpoint: EndpointId, tag: u64, data: &[u8]) -> Option<Started> {
        self.try_send_inline(endpoint, Envelope::Tag(tag), &[], data)
    }

    /// See [`Engine::send_active`].
    #[inline(always)]
    pub fn try_send_active_inline(
        &mut self,
        endpoint: EndpointId,
        id: u16,
        header: &[u8],
        reply: bool,
        data: &[u8],
    ) -> Option<Started> {
        self.try_send_inline(endpoint, Envelope::Active { id, reply }, header, data)
    }

    /// See [`Engine::send_stream`].
    #[inline(always)]
    pub fn try_send_stream_inline(&mut self, endpoint: EndpointId, data: &[u8]) -> Option<Started> {
        self.try_send_inline(endpoint, Envelope::Stream, &[], data)
    }

    #[inline(always)]
    pub(super) fn try_send_inline(
        &mut self,
        endpoint: EndpointId,
        envelope: Envelope,
        header: &[u8],
        data: &[u8],
    ) -> Option<Started> {
        self.protocol.send_inline(
            &mut self.transports,
            endpoint,
            (envelope, header),
            data,
            InlineSend::StoresOnly,
        )
    }

    /// See [`Engine::receive_tag`]. The buffer is made only if it is used.
    #[inline(always)]
    pub fn try_receive_tag_inline(
        &mut self,
        selector: Selector,
        buffer: impl FnOnce() -> Buffer,
        token: Token,
    ) -> Option<Started> {
        self.protocol.post_inline(selector, buffer, token).then_some(Started::Pending)
    }

    /// Likewise, for a message that waits already.
    #[inline(always)]
    pub fn try_take_unexpected_inline(&mut self, selector: Selector, room: &mut [u8]) -> Option<Outcome> {
        // See `Engine::after_unseen_events`.
        if self.has_unseen_events { None } else { self.protocol.take_unexpected_inline(selector, room) }
    }

    /// See [`Engine::put`].
    #[inline(always)]
    pub fn try_put_inline(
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
    pub fn try_get_inline(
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
    pub fn try_atomic_inline(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
    ) -> Option<Started> {
        let old = self.protocol.view(endpoint, key)?.atomic(address, atomic)?;
        Some(Started::Done(Outcome::of_atomic(old)))
    }

    /// See [`Engine::progress`]. Operations that end are offered to `done`, and become events if it declines.
    /// Returns whether anything moved, and what is left for [`Engine::finish_progress`].
    #[inline(always)]
    pub fn progress_fast(&mut self, mut done: impl FnMut(Token, Outcome) -> bool) -> (bool, Left) {
        if device::is_in_use() && self.awaits_device() {
            return (false, Left::Everything);
        }
        // These checks come first, where they do not delay a message.
        let was_idle = !self.armed && !self.protocol.has_work() && self.transports.try_skip_poll();
        let (mut moved, mut has_active) = (false, false);
        let took_all = self.transports.poll_fast(
            #[inline(always)]
            |records| {
                if records.kind() != INLINE_ACTIVE {
                    self.protocol.poll_fast(records, &mut done)?;
                } else if self.protocol.poll_short_ams(records).is_none() {
                    has_active = true;
                    return Some(());
                }
                moved = true;
                Some(())
            },
        );
        let is_idle = was_idle && !(moved && self.protocol.has_work());
        let left = match (took_all, is_idle, has_active) {
            (None, ..) | (_, false, true) => Left::Everything,
            (_, true, true) => Left::ActiveMessages,
            (_, true, false) => Left::Nothing,
            _ if !was_idle || self.protocol.has_scheduled() => Left::Housekeeping,
            _ if self.protocol.events().are_all_short_ams() => Left::ShortAms,
            _ => Left::Events,
        };
        (moved, left)
    }

    /// Copies out the oldest event, if it is a short active message whose id has a `handler`.
    /// `room` must be aligned as the worker is.
    #[inline(always)]
    pub fn take_short_am<H>(
        &mut self,
        room: &mut [u8],
        handler: impl Fn(u16) -> Option<H>,
    ) -> Option<(H, CopiedAm)> {
        self.protocol.take_short_am(room, handler)
    }

    /// Likewise, the next message of one of the hot links.
    /// `position` starts at 0, and moves on over the links that have none.
    #[inline(always)]
    pub fn try_take_active_inline<H>(
        &mut self,
        position: &mut usize,
        room: &mut [u8],
        handler: impl Fn(u16) -> Option<H>,
    ) -> Option<(H, CopiedAm)> {
        while self.protocol.events().is_empty() {
            if let Some(records) = self.transports.records(*position)?
                && let Some(message) = self.protocol.poll_am(records, room, &handler)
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
        self.protocol.events().pop_success()
    }
}
