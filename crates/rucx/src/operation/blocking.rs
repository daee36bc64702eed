//! Blocking calls, whose buffer may be borrowed. However one ends, the engine has let go of the buffer by then.

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::Instant;

use rucx_core::{Buffer, Outcome, Place, Token};
use tracing::Panic;
use zerocopy::FromZeros;

use super::{OpArgs, Operation, Posted, poll_slot, post};
use crate::progress::WorkerInner;
use crate::{Error, ErrorKind, Output, Request, Result};

/// The largest bounce buffer that a worker keeps for reuse.
const MAX_KEPT_BOUNCE_BUFFER: usize = 1 << 20;

impl<T: Output> Request<'_, T> {
    /// Runs the operation to its end, making progress on the worker. It spins briefly, then sleeps.
    ///
    /// If a handler or the `tracing` subscriber panics meanwhile, the operation is cancelled before the panic
    /// goes on. Where it is too late for that, its endpoint is aborted.
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        let Self { worker, args, mut buffer, deadline } = self;
        // SAFETY: with a deadline the engine never sees `raw`. Without one, neither `post_borrowed` nor
        // `wait_borrowed` unwinds before the operation has ended, and the latter does not return before that.
        let mut raw = unsafe { T::as_raw(&mut buffer) };
        let outcome = if let Some(deadline) = deadline {
            run_on_bounce_buffer(worker, args, raw, T::RECEIVES, deadline)?
        } else {
            let posted = match args.try_post_inline(worker, &mut raw) {
                Some(posted) => posted,
                None => post_borrowed(worker, args, raw)?,
            };
            match posted {
                Posted::Done(outcome) => outcome,
                Posted::Pending(token) => wait_borrowed(worker, token)?,
            }
        };
        Ok(T::succeed(buffer, outcome))
    }
}

/// Like [`post`], and lets a panic of the subscriber's go on.
#[inline(never)]
fn post_borrowed(worker: &WorkerInner, args: OpArgs<'_>, buffer: Buffer) -> Result<Posted> {
    let posted = post(worker, args, buffer, None);
    if let Some(panic) = Panic::take_held() {
        if let Ok(Posted::Pending(token)) = posted {
            drop(CancelOnDrop { worker, token });
        }
        panic.resume();
    }
    posted
}

#[inline(always)]
fn wait_borrowed(worker: &Arc<WorkerInner>, token: Token) -> Result<Outcome> {
    let guard = CancelOnDrop { worker, token };
    let result = match worker.spin_for(token) {
        Some(outcome) => Some(Ok(outcome)),
        None => worker.block_on(|context| poll_slot(worker, token, context)),
    };
    mem::forget(guard);
    result.expect("an operation without a deadline is never overdue")
}

/// Holds up a panic, such as a handler's or a subscriber's, until the engine has let go of a borrowed buffer.
struct CancelOnDrop<'a> {
    worker: &'a WorkerInner,
    token: Token,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let Self { worker, token } = *self;
        let cancelled = worker.with(|state| {
            let cancelled = state.cancel(token);
            // The peer may never take a send, so only an abort is sure to end it.
            if !cancelled && let Some(Place::Endpoint(endpoint)) = state.completions.place(token) {
                state.abort(endpoint);
            }
            cancelled
        });
        if cancelled == Some(false) {
            worker.drain_until(|state| state.completions.is_complete(token));
        }
        worker.with(|state| state.completions.remove(token));
    }
}

/// An operation that is under way cannot give its buffer up, so one that has to return in time works on a copy.
#[inline(never)]
fn run_on_bounce_buffer(
    worker: &Arc<WorkerInner>,
    args: OpArgs<'_>,
    mut original: Buffer,
    receives: bool,
    deadline: Instant,
) -> Result<Outcome> {
    let length = original.len();
    let mut copy = worker.try_with(|state| Ok(mem::take(&mut state.bounce_buffer)))?;
    if copy.len() < length {
        let text = || format!("no memory to copy {length} bytes for a call with a deadline; use `start()`");
        copy = u8::new_vec_zeroed(length).map_err(|_| Error::new(ErrorKind::Exhausted, text()))?;
    }
    if !receives {
        original.copy_out(0, &mut copy[..length])?;
    }
    // SAFETY: the operation owns `copy`, and so keeps it for as long as the engine needs it.
    let raw = unsafe { Buffer::flat(copy.as_mut_ptr(), length) };
    let copy = ManuallyDrop::new(Some(copy));
    let stage = post(worker, args, raw, Some(deadline)).into();
    let (result, copy) = Operation::<Vec<u8>>::new(worker, copy, stage, receives).wait_for_completion();
    let copy = copy.unwrap_or_default();
    if receives && let Ok(outcome) = result {
        original.fill(0, &copy[..outcome.length])?;
    }
    if copy.len() <= MAX_KEPT_BOUNCE_BUFFER {
        worker.with(|state| state.bounce_buffer = copy);
    }
    result
}
