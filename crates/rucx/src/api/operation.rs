//! The future of an operation that has begun.

use std::borrow::Cow;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::Owned;
use super::budget::{self, Budget};
use super::core::Core;
use super::flight::Flight;
use crate::Result;
use rucx_core::Outcome;

/// An operation that has begun. It owns its buffer, and gives it back when it ends, [also on an
/// error](crate::Failed).
///
/// It advances whenever anyone makes progress on its worker, whether or not it is polled. Dropping it
/// [cancels](Self::cancel) it; if that is too late, the worker keeps the buffer until the operation ends.
#[must_use = "dropping an operation cancels it; to let it run, use `.detach()` in place of `.start()`"]
pub struct Operation<'a, T: Owned> {
    core: Cow<'a, Arc<Core>>,
    flight: Flight<T::Buffer>,
    yields: Yield,
    budget: Budget,
}

/// When an operation yields to a task whose budget is spent. Its future may be dropped there.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Yield {
    /// Dropping it loses no message.
    AnyTime,
    /// It is a receive that has been deferred.
    BeforeBeginning,
    /// It is a receive that may have its message.
    Never,
}

impl<'a, T: Owned> Operation<'a, T> {
    #[inline(always)]
    pub(super) fn new(core: &'a Arc<Core>, yields: Yield, flight: Flight<T::Buffer>) -> Self {
        Self { core: Cow::Borrowed(core), flight, yields, budget: Budget::default() }
    }

    #[inline(always)]
    fn begin(&mut self) {
        if self.yields == Yield::BeforeBeginning {
            self.flight.begin(&self.core);
            self.yields = Yield::Never;
        }
    }

    /// Blocks until the operation has ended, making progress on the worker.
    #[inline(always)]
    pub fn wait(mut self) -> Result<T, T::Error> {
        self.begin();
        report(self.flight.wait(&self.core))
    }

    /// Whether the result is there, so that [`wait`](Self::wait) would not block. This makes no progress.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.flight.is_finished(&self.core)
    }

    /// Takes the operation back, if it has had no effect yet.
    ///
    /// On `true` it will never happen, and it ends at once with [`Cancelled`](crate::ErrorKind::Cancelled) and
    /// its buffer. On `false` it is under way or over, and ends as it would have.
    pub fn cancel(&mut self) -> bool {
        self.flight.cancel(&self.core)
    }

    /// The same operation, borrowing nothing, so that it can be stored or spawned.
    pub fn into_owned(mut self) -> Operation<'static, T> {
        self.begin();
        let core = Cow::Owned(Arc::clone(&self.core));
        Operation { core, flight: self.flight.take(), yields: self.yields, budget: Budget::default() }
    }
}

#[inline(always)]
fn report<T: Owned>((result, buffer): (Result<Outcome>, Option<T::Buffer>)) -> Result<T, T::Error> {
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
        let may_yield = match this.yields {
            Yield::AnyTime => true,
            Yield::BeforeBeginning => this.flight.is_deferred(&this.core),
            Yield::Never => false,
        };
        if may_yield && this.budget.yields(context) {
            return Poll::Pending;
        }
        this.begin();
        let ended = std::task::ready!(this.flight.poll(&this.core, context));
        budget::charge(context);
        Poll::Ready(report(ended))
    }
}

impl<T: Owned> Unpin for Operation<'_, T> {}

impl<T: Owned> Drop for Operation<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flight.abandon(&self.core);
    }
}

impl<T: Owned> fmt::Debug for Operation<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("finished", &self.is_finished()).finish_non_exhaustive()
    }
}
