//! The engine's shortcuts, as calls whose arguments and results fit in registers.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::Envelope;
use super::command::{Command, Target};
use super::core::Core;
use super::sleep::TURNS;
use super::state::State;
use crate::RemoteKey;
use rucx_core::{Buffer, Delivery, EndpointId, Left, Outcome, Place, Selector, Token};

/// How an operation stands once it has been started.
pub(super) enum Begun {
    Done(Outcome),
    Running(Token),
}

impl Command<'_> {
    /// Starts the operation if a shortcut can. The engine then has the buffer's memory, as after [`Command::start`].
    /// Inlined into the caller's code, where the variant is known, this match costs nothing.
    #[inline(always)]
    pub fn try_start_inline(&self, core: &Core, buffer: &mut Buffer) -> Option<Begun> {
        let mut length = 0;
        let is_done = match *self {
            Self::Send { delivery: Delivery::Rendezvous, .. }
            | Self::SendActive(_, Envelope { delivery: Delivery::Rendezvous, .. }) => false,
            Self::Send { endpoint, tag, .. } => core.try_send_tag_inline(endpoint, tag, buffer.as_slice()?),
            Self::SendActive(endpoint, ref envelope) => {
                core.try_send_active_inline(endpoint, envelope, buffer.as_slice()?)
            }
            Self::Write(endpoint) => core.try_write_inline(endpoint, buffer.as_slice()?),
            Self::Receive(Selector { tag, mask, from }) => {
                return core.try_post_inline(tag, mask, from, buffer.as_flat()?).map(Begun::Running);
            }
            Self::Put { target: Target { endpoint, key, address }, notice: None } => {
                core.try_put_inline(endpoint, key, address, buffer.as_slice()?)
            }
            Self::Get(Target { endpoint, key, address }) => {
                length = buffer.len();
                core.try_get_inline(endpoint, key, address, buffer.as_flat()?)
            }
            _ => false,
        };
        is_done.then_some(Begun::Done(Outcome { tag: 0, length }))
    }
}

impl Core {
    #[inline(always)]
    fn try_inline<R>(&self, shortcut: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        // SAFETY: only the caller's code would enter the lock again, and no shortcut runs that.
        (!self.context.0.is_inherited()).then(|| unsafe { self.locked.if_biased(shortcut) })?
    }

    pub fn try_send_tag_inline(&self, endpoint: EndpointId, tag: u64, data: &[u8]) -> bool {
        self.try_inline(
            #[inline(always)]
            |state| state.engine.try_send_tag_inline(endpoint, tag, data),
        )
        .is_some()
    }

    fn try_send_active_inline(
        &self,
        endpoint: EndpointId,
        &Envelope { id, header, reply, .. }: &Envelope<'_>,
        data: &[u8],
    ) -> bool {
        self.try_inline(
            #[inline(always)]
            |state| state.engine.try_send_active_inline(endpoint, id, header, reply, data),
        )
        .is_some()
    }

    fn try_write_inline(&self, endpoint: EndpointId, data: &[u8]) -> bool {
        self.try_inline(
            #[inline(always)]
            |state| state.engine.try_send_stream_inline(endpoint, data),
        )
        .is_some()
    }

    fn try_put_inline(&self, endpoint: EndpointId, key: &RemoteKey, address: u64, data: &[u8]) -> bool {
        self.try_inline(|state| state.engine.try_put_inline(endpoint, key, address, data)).is_some()
    }

    fn try_get_inline(&self, endpoint: EndpointId, key: &RemoteKey, address: u64, room: &mut [u8]) -> bool {
        self.try_inline(|state| state.engine.try_get_inline(endpoint, key, address, room)).is_some()
    }

    fn try_post_inline(
        &self,
        tag: u64,
        mask: u64,
        from: Option<EndpointId>,
        room: *mut [u8],
    ) -> Option<Token> {
        self.try_inline(|State { engine, records, deferred, .. }| {
            if !deferred.is_empty() {
                return None;
            }
            let (selector, token) = (Selector { tag, mask, from }, records.next_token());
            // SAFETY: the memory is that of a buffer which was lent for this operation.
            let _pending = engine.try_receive_tag_inline(
                selector,
                || unsafe { Buffer::flat(room.cast(), room.len()) },
                token,
            )?;
            Some(records.open(Some(Place::Receive(selector))))
        })
    }

    /// Makes progress for a moment, and takes the operation's outcome if it succeeds. No waker is involved.
    pub fn spin_for(self: &Arc<Self>, token: Token) -> Option<Outcome> {
        for _ in 0..TURNS {
            let mut outcome = None;
            let is_simple = self.try_inline(
                #[inline(always)]
                |State { engine, records, .. }| {
                    outcome = records.take_success(token);
                    if outcome.is_some() {
                        return Some(());
                    }
                    let (_, left) =
                        engine.progress_fast(|ended, outcome| records.succeed_quietly(ended, outcome));
                    outcome = records.take_success(token);
                    (left == Left::Nothing).then_some(())
                },
            );
            if outcome.is_none() && is_simple.is_none() {
                outcome = self.tidy(|state| state.records.take_success(token))?;
                if outcome.is_none() {
                    self.progress();
                }
            }
            if outcome.is_some() {
                return outcome;
            }
        }
        None
    }
}
