//! An operation that has been described, and the ways to run it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::budget;
use super::command::Command;
use super::core::Core;
use super::flight::{self, Flight};
use super::operation::Yield;
use super::{Operation, Output, Owned};
use crate::Result;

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
    pub(super) core: &'a Arc<Core>,
    pub(super) command: Command<'a>,
    pub(super) buffer: T::Buffer,
    pub(super) deadline: Option<Instant>,
}

impl<'a, T: Output> Request<'a, T> {
    #[inline(always)]
    pub(super) fn new(core: &'a Arc<Core>, command: Command<'a>, buffer: T::Buffer) -> Self {
        Self { core, command, buffer, deadline: None }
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

    /// Runs the operation to its end, making progress on the worker. It spins briefly, then sleeps.
    ///
    /// If a handler or the `tracing` subscriber panics meanwhile, the operation is cancelled before the panic
    /// goes on. Where it is too late for that, its endpoint is aborted.
    #[inline(always)]
    pub fn wait(mut self) -> Result<T> {
        let outcome = flight::run::<T>(self.core, self.command, &mut self.buffer, self.deadline)?;
        Ok(T::succeed(self.buffer, outcome))
    }
}

impl<'a, T: Owned> Request<'a, T> {
    /// Begins the operation.
    #[inline(always)]
    pub fn start(self) -> Operation<'a, T> {
        let yields = if self.command.consumes() { Yield::Never } else { Yield::AnyTime };
        Operation::new(self.core, yields, self.launch())
    }

    /// Begins the operation, and leaves it to end as the worker makes progress. Only an error that is known
    /// at once is reported.
    #[inline(always)]
    pub fn detach(self) -> Result<()> {
        let core = self.core;
        self.launch().detach(core)
    }

    #[inline(always)]
    pub(super) fn launch(self) -> Flight<T::Buffer> {
        Flight::start::<T>(self.core, self.command, self.buffer, self.deadline)
    }
}

impl<'a, T: Owned> IntoFuture for Request<'a, T> {
    type Output = Result<T, T::Error>;
    type IntoFuture = Operation<'a, T>;

    #[inline(always)]
    fn into_future(self) -> Operation<'a, T> {
        match self.command.as_receive() {
            Some(receive) if budget::is_spent() => {
                let flight = Flight::defer::<T>(self.core, receive, self.buffer, self.deadline);
                Operation::new(self.core, Yield::BeforeBeginning, flight)
            }
            _ => self.start(),
        }
    }
}

impl<T: Output> fmt::Debug for Request<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("deadline", &self.deadline).finish_non_exhaustive()
    }
}
