//! The engine's shortcuts, as calls whose arguments and results fit in registers.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::Envelope;
use super::command::{Command, Target};
use super::core::Core;
use super::sleep::TURNS;
use super::state::State;
use crate::RemoteKey;
use crate::raw::{Buffer, Delivery, EndpointId, Left, Outcome, Place, Selector, Token};

/// How an operation stands once it has been started.
pub(super) enum Begun {
    Done(Outcome),
    Running(Token),
}

impl Command<'_> {
    /// Starts the operation if a shortcut can. The engine then has the buffer's memory, as after [`Command::start`].
    /// Inlined into the caller's code, where the variant is known, this match costs nothing.
    #[inline(always)]
    pub fn start_quickly(&self, core: &Core, buffer: &mut Buffer) -> Option<Begun> {
        let mut length = 0;
        let is_done = match *self {
            Self::Send { delivery: Delivery::Rendezvous, .. }
            | Self::SendActive(_, Envelope { delivery: Delivery::Rendezvous, .. }) => false,
            Self::Send { endpoint, tag, .. } => core.send_tag_quickly(endpoint, tag, buffer.as_slice()?),
            Self::SendActive(endpoint, ref envelope) => {
                core.send_active_quickly(endpoint, envelope, buffer.as_slice()?)
            }
            Self::Write(endpoint) => core.write_quickly(endpoint, buffer.as_slice()?),
            Self::Receive(Selector { tag, mask, from }) => {
                return core.post_quickly(tag, mask, from, buffer.as_flat()?).map(Begun::Running);
            }
            Self::Put { target: Target { endpoint, key, address }, notice: None } => {
                core.put_quickly(endpoint, key, address, buffer.as_slice()?)
            }
            Self::Get(Target { endpoint, key, address }) => {
                length = buffer.len();
                core.get_quickly(endpoint, key, address, buffer.as_flat()?)
            }
            _ => false,
        };
        is_done.then_some(Begun::Done(Outcome { tag: 0, length }))
    }
}

impl Core {
    #[inline(always)]
    fn quickly<R>(&self, shortcut: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        // SAFETY: only the caller's code would enter the lock again, and no shortcut runs that.
        (!self.context.is_inherited()).then(|| unsafe { self.locked.if_biased(shortcut) })?
    }

    pub fn send_tag_quickly(&self, endpoint: EndpointId, tag: u64, data: &[u8]) -> bool {
        self.quickly(
            #[inline(always)]
            |state| state.engine.send_tag_quickly(endpoint, tag, data),
        )
        .is_some()
    }

    fn send_active_quickly(
        &self,
        endpoint: EndpointId,
        &Envelope { id, header, reply, .. }: &Envelope<'_>,
        data: &[u8],
    ) -> bool {
        self.quickly(
            #[inline(always)]
            |state| state.engine.send_active_quickly(endpoint, id, header, reply, data),
        )
        .is_some()
    }

    fn write_quickly(&self, endpoint: EndpointId, data: &[u8]) -> bool {
        self.quickly(
            #[inline(always)]
            |state| state.engine.send_stream_quickly(endpoint, data),
        )
        .is_some()
    }

    fn put_quickly(&self, endpoint: EndpointId, key: &RemoteKey, address: u64, data: &[u8]) -> bool {
        self.quickly(|state| state.engine.put_quickly(endpoint, key, address, data)).is_some()
    }

    fn get_quickly(&self, endpoint: EndpointId, key: &RemoteKey, address: u64, room: &mut [u8]) -> bool {
        self.quickly(|state| state.engine.get_quickly(endpoint, key, address, room)).is_some()
    }

    fn post_quickly(&self, tag: u64, mask: u64, from: Option<EndpointId>, room: *mut [u8]) -> Option<Token> {
        self.quickly(|State { engine, records, deferred, .. }| {
            if !deferred.is_empty() {
                return None;
            }
            let (selector, token) = (Selector { tag, mask, from }, records.next_token());
            // SAFETY: the memory is that of a buffer which was lent for this operation.
            let _pending = engine.receive_tag_quickly(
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
            let is_simple = self.quickly(
                #[inline(always)]
                |State { engine, records, .. }| {
                    outcome = records.take_success(token);
                    if outcome.is_some() {
                        return Some(());
                    }
                    let (_, left) =
                        engine.progress_quickly(|ended, outcome| records.succeed_quietly(ended, outcome));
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
