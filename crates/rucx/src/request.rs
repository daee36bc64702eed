//! An operation that has been described, and the ways to run it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::operation::OpArgs;
use crate::progress::WorkerInner;
use crate::runtime::coop;
use crate::{Operation, Output, Owned, Result};

/// An operation that has not begun, and will yield a `T`. Choose how to run it:
///
/// | | buffer | |
/// | --- | --- | --- |
/// | [`.wait()`](Self::wait) | borrowed or owned | blocks until it has ended |
/// | `.await` | owned | needs [someone to make progress](crate::Worker::block_on) |
/// | [`.start()`](Self::start) | owned | begins it now, and returns a future that can be cancelled |
/// | [`.detach()`](Self::detach) | owned | begins it now, and leaves it to the worker |
///
/// Operations are ordered by when they begin.
#[must_use = "nothing happens until you call `.wait()`, `.start()` or `.detach()`, or await it"]
pub struct Request<'a, T: Output> {
    pub(crate) worker: &'a Arc<WorkerInner>,
    pub(crate) args: OpArgs<'a>,
    pub(crate) buffer: T::Buffer,
    pub(crate) deadline: Option<Instant>,
}

impl<'a, T: Output> Request<'a, T> {
    #[inline]
    pub(crate) fn new(worker: &'a Arc<WorkerInner>, args: OpArgs<'a>, buffer: T::Buffer) -> Self {
        Self { worker, args, buffer, deadline: None }
    }

    /// Gives up at `deadline`. The error then says whether the operation happened:
    ///
    /// - [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded): it did not, and never will.
    /// - [`Overdue`](crate::ErrorKind::Overdue): it is under way and may still happen. The worker keeps the
    ///   buffer until it ends, so a message that was being received is lost.
    ///
    /// [`wait`](Self::wait) cannot leave a borrowed buffer behind, so with a deadline it works on a copy.
    /// `.start().wait()` copies nothing.
    #[inline]
    pub fn deadline(self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Sets the [deadline](Self::deadline) to `timeout` from now.
    #[inline]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(timeout), ..self }
    }
}

impl<'a, T: Owned> Request<'a, T> {
    /// Begins the operation.
    #[inline(always)]
    pub fn start(self) -> Operation<'a, T> {
        Operation::start(self)
    }

    /// Begins the operation, and leaves it to end as the worker makes progress. Only an error that is known
    /// at once is reported.
    ///
    /// Nothing holds a loop of these back. A server should [reply to calls](crate::Worker::receive_call) instead.
    #[inline(always)]
    pub fn detach(self) -> Result<()> {
        self.start().detach()
    }
}

impl<'a, T: Owned> IntoFuture for Request<'a, T> {
    type Output = Result<T, T::Error>;
    type IntoFuture = Operation<'a, T>;

    #[inline(always)]
    fn into_future(self) -> Operation<'a, T> {
        match self.args.as_receive() {
            // The first poll will yield, and the future may be dropped there.
            Some(receive) if coop::is_spent() => {
                Operation::delay(self.worker, receive, self.buffer, self.deadline)
            }
            _ => self.start(),
        }
    }
}

impl_debug!(Request<'_, T> where [T: Output], |this| deadline: this.deadline);
