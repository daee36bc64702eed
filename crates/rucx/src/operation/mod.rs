//! The future of an operation that owns its buffer.
//!
//! The buffer outlives the engine's use of it: while the operation is pending, what [holds](Held) it is only ever moved, to the
//! table of completions, which keeps it until the operation ends.
#![allow(unsafe_code)]

mod args;
mod blocking;
mod inline;

use std::borrow::Cow;
use std::mem::{self, ManuallyDrop};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use rucx_core::{Buffer, Outcome, Started, Token};

pub(crate) use self::args::{OpArgs, Target};
use crate::buffer::Held;
use crate::progress::{State, WorkerInner};
use crate::runtime::coop::{self, Yielder};
use crate::{Error, ErrorKind, Owned, Request, Result};

/// How an operation stands once it has been given to the engine.
enum Posted {
    Done(Outcome),
    Pending(Token),
}

enum Stage {
    /// A receive that may not have been posted yet, since its task had to yield.
    Delayed(Token),
    Pending(Token),
    Complete(Result<Outcome>),
    /// The caller has had the result, or has given it up.
    Reported,
}

impl From<Result<Posted>> for Stage {
    #[inline]
    fn from(posted: Result<Posted>) -> Self {
        match posted {
            Ok(Posted::Done(outcome)) => Self::Complete(Ok(outcome)),
            Ok(Posted::Pending(token)) => Self::Pending(token),
            Err(error) => Self::Complete(Err(error)),
        }
    }
}

/// A result and the buffer, which is missing if the operation is overdue.
pub(crate) type Completion<B> = (Result<Outcome>, Option<B>);

/// An operation that has begun. It owns its buffer, and gives it back when it ends, [also on an
/// error](crate::Failed).
///
/// It advances whenever anyone makes progress on its worker, whether or not it is polled. Dropping it
/// [cancels](Self::cancel) it; if that is too late, the worker keeps the buffer until the operation ends.
#[must_use = "dropping an operation cancels it; to let it run, use `.detach()` in place of `.start()`"]
pub struct Operation<'a, T: Owned> {
    worker: Cow<'a, Arc<WorkerInner>>,
    /// Leaked, and not freed under the engine, if the destructor should panic.
    buffer: ManuallyDrop<Option<Held<T::Buffer>>>,
    stage: Stage,
    /// It takes a message, which would be lost if the future were dropped at a yield.
    consumes: bool,
    yielder: Yielder,
}

impl<'a, T: Owned> Operation<'a, T> {
    #[inline]
    fn new(
        worker: &'a Arc<WorkerInner>,
        buffer: ManuallyDrop<Option<Held<T::Buffer>>>,
        stage: Stage,
        consumes: bool,
    ) -> Self {
        Self { worker: Cow::Borrowed(worker), buffer, stage, consumes, yielder: Yielder::default() }
    }

    /// Inlined into the caller, where the variant of `args` is known.
    #[inline(always)]
    pub(crate) fn start(Request { worker, args, buffer, deadline }: Request<'a, T>) -> Self {
        let mut buffer = Held::new(buffer, T::MAY_MOVE);
        // SAFETY: see the module's invariant.
        let mut raw = unsafe { T::as_raw(buffer.get_mut()) };
        let (buffer, consumes) = (ManuallyDrop::new(Some(buffer)), args.consumes());
        let stage = match if deadline.is_none() { args.try_post_inline(worker, &mut raw) } else { None } {
            Some(posted) => Ok(posted).into(),
            None => post(worker, args, raw, deadline).into(),
        };
        Self::new(worker, buffer, stage, consumes)
    }

    /// Like [`Self::start`], for a receive that is not to be posted until it is next polled.
    #[cold]
    pub(crate) fn delay(
        worker: &'a Arc<WorkerInner>,
        receive: OpArgs<'static>,
        buffer: T::Buffer,
        deadline: Option<Instant>,
    ) -> Self {
        let mut buffer = Held::new(buffer, T::MAY_MOVE);
        // SAFETY: see the module's invariant. Cancelling drops `raw`, whether or not it has been posted.
        let raw = unsafe { T::as_raw(buffer.get_mut()) };
        let buffer = ManuallyDrop::new(Some(buffer));
        let token = worker.try_with(|state| Ok(state.delay(receive, raw, deadline)));
        Self::new(
            worker,
            buffer,
            token.map_or_else(|error| Stage::Complete(Err(error)), Stage::Delayed),
            true,
        )
    }

    fn is_unposted(&self, token: Token) -> bool {
        self.worker.with(|state| state.delayed.contains(token)) == Some(true)
    }

    #[inline]
    fn post_if_delayed(&mut self) {
        if let Stage::Delayed(token) = self.stage {
            if self.is_unposted(token) {
                self.worker.with(State::post_delayed);
            }
            self.stage = Stage::Pending(token);
        }
    }

    /// Blocks until the operation has ended, making progress on the worker.
    #[inline(always)]
    pub fn wait(mut self) -> Result<T, T::Error> {
        report(self.wait_for_completion())
    }

    #[inline(always)]
    fn wait_for_completion(&mut self) -> Completion<T::Buffer> {
        self.post_if_delayed();
        let outcome = match self.stage {
            Stage::Pending(token) => self.worker.spin_for(token),
            Stage::Complete(Ok(outcome)) => Some(outcome),
            _ => None,
        };
        let Self { worker, buffer, stage, .. } = self;
        let Some(outcome) = outcome else {
            return worker.block_on(|context| stage.poll(worker, buffer, context));
        };
        *stage = Stage::Reported;
        (Ok(outcome), buffer.take().map(Held::into_inner))
    }

    /// Polls without regard to Tokio's budget.
    #[inline]
    pub(crate) fn poll_completion(&mut self, context: &mut Context<'_>) -> Poll<Completion<T::Buffer>> {
        self.post_if_delayed();
        self.stage.poll(&self.worker, &mut self.buffer, context)
    }

    /// Whether the result is there, so that [`wait`](Self::wait) would not block. This makes no progress.
    #[inline]
    pub fn is_finished(&self) -> bool {
        let (Stage::Delayed(token) | Stage::Pending(token)) = self.stage else { return true };
        self.worker.with(|state| state.completions.is_complete(token) || state.completions.is_overdue(token))
            != Some(false)
    }

    /// Takes the operation back, if it has had no effect yet.
    ///
    /// On `true` it will never happen, and it ends at once with [`Cancelled`](crate::ErrorKind::Cancelled) and
    /// its buffer. On `false` it is under way or over, and ends as it would have.
    pub fn cancel(&mut self) -> bool {
        let (Stage::Delayed(token) | Stage::Pending(token)) = self.stage else { return false };
        let cancelled = self.worker.with(|state| {
            let cancelled = state.cancel(token);
            if cancelled {
                let error = Error::new(ErrorKind::Cancelled, "the operation was cancelled");
                state.completions.complete(token, Err(error));
            }
            cancelled
        });
        self.worker.run_notifications();
        cancelled == Some(true)
    }

    /// Leaves the operation to the worker. Fails if the operation already has.
    #[inline]
    pub(crate) fn detach(mut self) -> Result<()> {
        self.stage.detach(&self.worker, &mut self.buffer, false)
    }

    /// The same operation, borrowing nothing, so that it can be stored or spawned.
    pub fn into_owned(mut self) -> Operation<'static, T> {
        self.post_if_delayed();
        Operation {
            worker: Cow::Owned(Arc::clone(&self.worker)),
            buffer: ManuallyDrop::new(self.buffer.take()),
            stage: mem::replace(&mut self.stage, Stage::Reported),
            consumes: self.consumes,
            yielder: Yielder::default(),
        }
    }
}

impl Stage {
    #[inline]
    fn poll<B: Send + 'static>(
        &mut self,
        worker: &WorkerInner,
        buffer: &mut Option<Held<B>>,
        context: &mut Context<'_>,
    ) -> Poll<Completion<B>> {
        if let Self::Pending(token) = *self {
            match ready!(poll_slot(worker, token, context)) {
                Some(result) => *self = Self::Complete(result),
                None => return Poll::Ready((self.detach(worker, buffer, false).and(Err(overdue())), None)),
            }
        }
        match mem::replace(self, Self::Reported) {
            Self::Complete(result) => Poll::Ready((result, buffer.take().map(Held::into_inner))),
            _ => panic!("an operation was polled after it had ended"),
        }
    }

    /// Gives up the result and the buffer. The worker keeps that if the operation goes on.
    fn detach<B: Send + 'static>(
        &mut self,
        worker: &WorkerInner,
        buffer: &mut Option<B>,
        try_to_cancel: bool,
    ) -> Result<()> {
        let result = match mem::replace(self, Self::Reported) {
            Self::Delayed(token) | Self::Pending(token) => worker.try_with(|state| {
                if let Some(result) = state.completions.take_result(token) {
                    return result.map(drop);
                }
                if try_to_cancel && state.cancel(token) {
                    state.completions.remove(token);
                } else {
                    state.detach(token, buffer.take());
                }
                Ok(())
            }),
            Self::Complete(result) => result.map(drop),
            Self::Reported => Ok(()),
        };
        // Its destructor is the program's code, so it runs only now that the lock is released.
        drop(buffer.take());
        result
    }
}

/// The general path of starting an operation.
#[inline(never)]
fn post(worker: &WorkerInner, args: OpArgs<'_>, buffer: Buffer, deadline: Option<Instant>) -> Result<Posted> {
    let (place, closes) = (args.place(), matches!(args, OpArgs::Close(_)));
    let posted = worker.try_with(
        #[inline(always)]
        |state| {
            if args.consumes() {
                state.post_delayed();
            }
            let token = state.completions.next_token();
            if let Started::Done(outcome) = args.post(state, buffer, token)? {
                return Ok(Posted::Done(outcome));
            }
            state.completions.insert(place);
            state.set_deadline(token, deadline);
            Ok(Posted::Pending(token))
        },
    );
    // Other tasks may be waiting on the endpoint, and no event will tell them of this side's close.
    if closes {
        worker.run_notifications();
    }
    posted
}

/// Frees the slot if it has a result. `None` says that the operation is overdue.
#[inline]
fn poll_slot(worker: &WorkerInner, token: Token, context: &mut Context<'_>) -> Poll<Option<Result<Outcome>>> {
    // Declared here so that it is dropped with the lock released.
    let mut old_waker = None;
    let polled = worker.try_with(|State { completions, .. }| {
        let result = completions.take_result(token);
        if result.is_some() || completions.is_overdue(token) {
            return Ok(Poll::Ready(result));
        }
        old_waker = completions.register(token, context.waker());
        Ok(Poll::Pending)
    });
    polled.unwrap_or_else(|inherited| Poll::Ready(Some(Err(inherited))))
}

#[cold]
fn overdue() -> Error {
    Error::new(
        ErrorKind::Overdue,
        "the deadline passed while the operation was under way; it may still happen",
    )
}

#[inline(always)]
fn report<T: Owned>((result, buffer): Completion<T::Buffer>) -> Result<T, T::Error> {
    match result {
        Ok(outcome) => Ok(T::succeed(buffer.expect("only an overdue operation lacks its buffer"), outcome)),
        Err(error) => Err(T::fail(buffer, error)),
    }
}

impl<T: Owned> Future for Operation<'_, T> {
    type Output = Result<T, T::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        // The future may be dropped at a yield, so a receive yields only while it cannot have matched.
        let may_yield = match this.stage {
            Stage::Delayed(token) => this.is_unposted(token),
            _ => !this.consumes,
        };
        if may_yield && this.yielder.yields(context) {
            return Poll::Pending;
        }
        let completion = ready!(this.poll_completion(context));
        coop::charge(context);
        Poll::Ready(report(completion))
    }
}

impl<T: Owned> Unpin for Operation<'_, T> {}

impl<T: Owned> Drop for Operation<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Reported) {
            let _ = self.stage.detach(&self.worker, &mut self.buffer, true);
        }
    }
}

impl_debug!(Operation<'_, T> where [T: Owned], |this| finished: this.is_finished());
