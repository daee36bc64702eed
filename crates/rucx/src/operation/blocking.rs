//! Blocking calls, whose buffer may be borrowed. However one ends, the engine has let go of the buffer by then.

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::Instant;

use rucx_core::{Blocks, Buffer, EndpointId, Outcome, Place, Token};
use tracing::Panic;
use zerocopy::FromZeros;

use super::{OpArgs, Operation, Posted, poll_slot, post};
use crate::buffer::Held;
use crate::progress::WorkerInner;
use crate::{Block, Error, ErrorKind, Output, Request, Result};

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
    if let OpArgs::Blocks(endpoint, blocks) = args {
        return run_blocks_on_bounce_buffer(worker, endpoint, blocks, original, deadline);
    }
    let length = original.len();
    let mut copy = take_bounce_buffer(worker, length)?;
    if !receives {
        original.copy_out(0, &mut copy[..length])?;
    }
    let (result, copy) = run_on(worker, args, (copy, length), receives, deadline);
    if receives && let Ok(outcome) = result {
        original.fill(0, &copy[..outcome.length])?;
    }
    keep_bounce_buffer(worker, copy);
    result
}

/// Copies only the blocks, since their buffer may be a whole cache.
fn run_blocks_on_bounce_buffer(
    worker: &Arc<WorkerInner>,
    endpoint: EndpointId,
    blocks: Blocks<'_>,
    mut original: Buffer,
    deadline: Instant,
) -> Result<Outcome> {
    blocks.check(original.len())?;
    let mut length = 0_usize;
    let packed = Vec::from_iter(blocks.ranges.iter().map(|&block| {
        let local = length;
        length = length.saturating_add(block.length);
        Block { local, ..block }
    }));
    let mut copy = take_bounce_buffer(worker, length)?;
    let places =
        || blocks.ranges.iter().zip(&packed).map(|(own, at)| (own.local, at.local..at.local + at.length));
    if blocks.is_put {
        places().try_for_each(|(offset, place)| original.copy_out(offset, &mut copy[place]))?;
    }
    let args = OpArgs::Blocks(endpoint, Blocks { ranges: &packed, ..blocks });
    let (result, copy) = run_on(worker, args, (copy, length), false, deadline);
    if !blocks.is_put && result.is_ok() {
        places().try_for_each(|(offset, place)| original.copy_in(offset, &copy[place]))?;
        original.finish()?;
    }
    keep_bounce_buffer(worker, copy);
    result.map(|_| Outcome { tag: 0, length: original.len() })
}

fn take_bounce_buffer(worker: &WorkerInner, length: usize) -> Result<Vec<u8>> {
    let kept = worker.try_with(|state| Ok(mem::take(&mut state.bounce_buffer)))?;
    if kept.len() >= length {
        return Ok(kept);
    }
    let text = || format!("no memory to copy {length} bytes for a call with a deadline; use `start()`");
    u8::new_vec_zeroed(length).map_err(|_| Error::new(ErrorKind::Exhausted, text()))
}

fn keep_bounce_buffer(worker: &WorkerInner, copy: Vec<u8>) {
    if copy.len() <= MAX_KEPT_BOUNCE_BUFFER {
        worker.with(|state| state.bounce_buffer = copy);
    }
}

/// Runs an operation on the first `length` bytes of `copy`, which comes back empty if that is overdue.
fn run_on(
    worker: &Arc<WorkerInner>,
    args: OpArgs<'_>,
    (mut copy, length): (Vec<u8>, usize),
    consumes: bool,
    deadline: Instant,
) -> (Result<Outcome>, Vec<u8>) {
    // SAFETY: the operation owns `copy`, and so keeps it for as long as the engine needs it.
    let raw = unsafe { Buffer::flat(copy.as_mut_ptr(), length) };
    let copy = ManuallyDrop::new(Some(Held::Inline(copy)));
    let stage = post(worker, args, raw, Some(deadline)).into();
    let (result, copy) = Operation::<Vec<u8>>::new(worker, copy, stage, consumes).wait_for_completion();
    (result, copy.unwrap_or_default())
}
