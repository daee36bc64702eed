//! The fast paths of starting an operation and of waiting for it, for the thread that the lock is biased to.
//!
//! Each is a call whose arguments and result fit in registers. On `None` nothing has changed.

use std::sync::Arc;

use rucx_core::completion::POLLS_PER_CLOCK_READ;
use rucx_core::{Buffer, Delivery, EndpointId, Left, Outcome, Place, RemoteKey, Selector, Token};

use super::{OpArgs, Posted, Target};
use crate::Envelope;
use crate::progress::{State, WorkerInner};

impl OpArgs<'_> {
    /// On `Some` the engine has the buffer's memory, as after [`OpArgs::post`].
    /// Inlined into the program's code, where the variant is known, this match costs nothing.
    #[inline(always)]
    pub(super) fn try_post_inline(&self, worker: &WorkerInner, buffer: &mut Buffer) -> Option<Posted> {
        let mut outcome = Outcome::default();
        match *self {
            Self::Send { delivery: Delivery::Rendezvous, .. }
            | Self::SendActive(_, Envelope { delivery: Delivery::Rendezvous, .. }) => return None,
            Self::Send { endpoint, tag, .. } => {
                worker.try_send_tag_inline(endpoint, tag, buffer.as_slice()?)?
            }
            Self::SendActive(endpoint, ref envelope) => {
                worker.try_send_active_inline(endpoint, envelope, buffer.as_slice()?)?
            }
            Self::Write(endpoint) => worker.try_write_inline(endpoint, buffer.as_slice()?)?,
            Self::Receive(Selector { tag, mask, from }) => {
                return worker.try_receive_inline(tag, mask, from, buffer.as_flat()?).map(Posted::Pending);
            }
            Self::Put { target: Target { endpoint, key, address }, notice: None } => {
                worker.try_put_inline(endpoint, key, address, buffer.as_slice()?)?
            }
            Self::Get(Target { endpoint, key, address }) => {
                outcome.length = buffer.len();
                worker.try_get_inline(endpoint, key, address, buffer.as_flat()?)?
            }
            _ => return None,
        }
        Some(Posted::Done(outcome))
    }
}

impl WorkerInner {
    #[inline(always)]
    fn if_biased<R>(&self, fast_path: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        // SAFETY: only the program's code would enter the lock again, and no fast path runs that.
        unsafe { self.locked()?.if_biased(fast_path) }
    }

    pub fn try_send_tag_inline(&self, endpoint: EndpointId, tag: u64, data: &[u8]) -> Option<()> {
        self.if_biased(
            #[inline(always)]
            |state| state.engine.try_send_tag_inline(endpoint, tag, data).map(drop),
        )
    }

    fn try_send_active_inline(
        &self,
        endpoint: EndpointId,
        envelope: &Envelope<'_>,
        data: &[u8],
    ) -> Option<()> {
        let Envelope { id, header, reply, .. } = *envelope;
        self.if_biased(
            #[inline(always)]
            |state| state.engine.try_send_active_inline(endpoint, id, header, reply, data).map(drop),
        )
    }

    fn try_write_inline(&self, endpoint: EndpointId, data: &[u8]) -> Option<()> {
        self.if_biased(
            #[inline(always)]
            |state| state.engine.try_send_stream_inline(endpoint, data).map(drop),
        )
    }

    fn try_put_inline(&self, endpoint: EndpointId, key: &RemoteKey, address: u64, data: &[u8]) -> Option<()> {
        self.if_biased(|state| state.engine.try_put_inline(endpoint, key, address, data).map(drop))
    }

    fn try_get_inline(
        &self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        to: &mut [u8],
    ) -> Option<()> {
        self.if_biased(|state| state.engine.try_get_inline(endpoint, key, address, to).map(drop))
    }

    fn try_receive_inline(
        &self,
        tag: u64,
        mask: u64,
        from: Option<EndpointId>,
        to: *mut [u8],
    ) -> Option<Token> {
        self.if_biased(|State { engine, completions, delayed, .. }| {
            // Delayed receives are older, so they must be posted first.
            if !delayed.is_empty() {
                return None;
            }
            let selector = Selector { tag, mask, from };
            // SAFETY: the memory is that of the operation's buffer, which is kept until the operation ends.
            let buffer = || unsafe { Buffer::flat(to.cast(), to.len()) };
            let _pending = engine.try_receive_tag_inline(selector, buffer, completions.next_token())?;
            Some(completions.insert(Some(Place::Receive(selector))))
        })
    }

    /// Makes progress for a moment, and takes the operation's outcome if it succeeds. No waker is involved.
    pub(super) fn spin_for(self: &Arc<Self>, token: Token) -> Option<Outcome> {
        for _ in 0..POLLS_PER_CLOCK_READ {
            let mut outcome = None;
            let sufficed = self.if_biased(
                #[inline(always)]
                |State { engine, completions, .. }| {
                    outcome = completions.take_success(token);
                    if outcome.is_some() {
                        return Some(());
                    }
                    let (_, left) = engine
                        .progress_fast(|ended, outcome| completions.try_complete_inline(ended, outcome));
                    outcome = completions.take_success(token);
                    (left == Left::Nothing).then_some(())
                },
            );
            if outcome.is_none() && sufficed.is_none() {
                outcome = self.with(|state| state.completions.take_success(token))?;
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
