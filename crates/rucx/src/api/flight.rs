//! An operation while the engine has its buffer. Here is the promise that the buffer outlives that.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tracing::Panic;
use zerocopy::FromZeros;

use super::command::Command;
use super::core::Core;
use super::inline::Begun;
use super::state::State;
use super::{Output, Owned};
use crate::{Error, ErrorKind, Result};
use rucx_core::{Buffer, Outcome, Place, Started, Token};

/// The most memory that a worker keeps for blocking calls with a deadline.
const SPARE_LIMIT: usize = 1 << 20;

enum Stage {
    Running(Token),
    Ended(Result<Outcome>),
    Reported,
}

/// Starts an operation by a shortcut, or else by `slowly`.
#[inline(always)]
fn launch<'a>(
    core: &Core,
    command: Command<'a>,
    mut buffer: Buffer,
    deadline: Option<Instant>,
    slowly: impl FnOnce(&Core, Command<'a>, Buffer, Option<Instant>) -> Result<Begun>,
) -> Stage {
    match if deadline.is_none() { command.try_start_inline(core, &mut buffer) } else { None } {
        Some(Begun::Done(outcome)) => Stage::Ended(Ok(outcome)),
        Some(Begun::Running(token)) => Stage::Running(token),
        None => match slowly(core, command, buffer, deadline) {
            Ok(Begun::Done(outcome)) => Stage::Ended(Ok(outcome)),
            Ok(Begun::Running(token)) => Stage::Running(token),
            Err(error) => Stage::Ended(Err(error)),
        },
    }
}

#[inline(never)]
fn launch_general(
    core: &Core,
    command: Command<'_>,
    buffer: Buffer,
    deadline: Option<Instant>,
) -> Result<Begun> {
    let (place, closes) = (command.place(), matches!(command, Command::Close(_)));
    let begun = core.try_with(
        #[inline(always)]
        |state| {
            if command.consumes() {
                state.begin_deferred();
            }
            let token = state.records.next_token();
            if let Started::Done(outcome) = command.start(state, buffer, token)? {
                return Ok(Begun::Done(outcome));
            }
            state.records.open(place);
            if let Some(deadline) = deadline {
                state.set_deadline(token, deadline);
            }
            Ok(Begun::Running(token))
        },
    );
    if closes {
        core.do_chores();
    }
    begun
}

/// Like [`launch_general`], for a blocking call, from which a panic of the subscriber's goes on. The engine has
/// let go of the buffer by then.
#[inline(never)]
fn launch_borrowed(
    core: &Core,
    command: Command<'_>,
    buffer: Buffer,
    deadline: Option<Instant>,
) -> Result<Begun> {
    let begun = launch_general(core, command, buffer, deadline);
    if let Some(panic) = Panic::take_held() {
        if let Ok(Begun::Running(token)) = begun {
            drop(Unwinding { core, token });
        }
        panic.resume();
    }
    begun
}

/// Frees the record if it has a result. `None` says that the operation is overdue.
#[inline]
fn poll_record(core: &Core, token: Token, context: &mut Context<'_>) -> Poll<Option<Result<Outcome>>> {
    let polled = core.try_with(|state| {
        Ok(if let Some(result) = state.records.take_result(token) {
            (Poll::Ready(Some(result)), None)
        } else if state.records.get(token).overdue {
            (Poll::Ready(None), None)
        } else {
            (Poll::Pending, state.records.register(token, context.waker()))
        })
    });
    polled.map_or_else(|inherited| Poll::Ready(Some(Err(inherited))), |(poll, _old_waker)| poll)
}

/// An operation that owns its buffer. Unless it is polled to its end, abandoned or detached, it leaks.
///
/// Each method must be given the core that started it.
pub(super) struct Flight<B> {
    buffer: ManuallyDrop<Option<B>>,
    stage: Stage,
}

impl<B> Flight<B> {
    /// A flight that has been reported, in exchange for this one.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self { buffer: ManuallyDrop::new(None), stage: Stage::Reported })
    }
}

impl<B: Send + 'static> Flight<B> {
    #[inline(always)]
    pub fn start<T: Owned<Buffer = B>>(
        core: &Core,
        command: Command<'_>,
        mut buffer: B,
        deadline: Option<Instant>,
    ) -> Self {
        // SAFETY: while the stage is `Running` the buffer is only ever moved: to the worker, which keeps it
        // until the operation ends.
        let lent = unsafe { T::lend(&mut buffer) };
        let buffer = ManuallyDrop::new(Some(buffer));
        Self { stage: launch(core, command, lent, deadline, launch_general), buffer }
    }

    /// Like [`Flight::start`], for a receive that is to [stay out of the engine](super::deferred) for now.
    /// It must not be polled or waited for before [`Flight::begin`].
    #[cold]
    pub fn defer<T: Owned<Buffer = B>>(
        core: &Core,
        command: Command<'static>,
        mut buffer: B,
        deadline: Option<Instant>,
    ) -> Self {
        // SAFETY: as in `start`. Withdrawing the operation drops `lent`, wherever it is.
        let lent = unsafe { T::lend(&mut buffer) };
        let buffer = ManuallyDrop::new(Some(buffer));
        let token = core.try_with(|state| Ok(state.defer(command, lent, deadline)));
        Self { stage: token.map_or_else(|error| Stage::Ended(Err(error)), Stage::Running), buffer }
    }

    /// Whether it is still deferred, so that dropping it would lose nothing.
    pub fn is_deferred(&self, core: &Core) -> bool {
        let Stage::Running(token) = self.stage else { return false };
        core.tidy(|state| state.deferred.contains(token)) == Some(true)
    }

    /// Begins a flight that was deferred.
    #[cold]
    pub fn begin(&self, core: &Core) {
        if self.is_deferred(core) {
            core.with(State::begin_deferred);
        }
    }

    #[inline]
    pub fn is_finished(&self, core: &Core) -> bool {
        let Stage::Running(token) = self.stage else { return true };
        let finished = core.tidy(|state| {
            let record = state.records.get(token);
            record.result.is_some() || record.overdue
        });
        finished.unwrap_or(true)
    }

    /// The result and the buffer, which is missing if the operation is overdue.
    #[inline]
    pub fn poll(&mut self, core: &Core, context: &mut Context<'_>) -> Poll<(Result<Outcome>, Option<B>)> {
        if let Stage::Running(token) = self.stage {
            match std::task::ready!(poll_record(core, token, context)) {
                Some(result) => self.stage = Stage::Ended(result),
                None => return Poll::Ready(self.give_up(core)),
            }
        }
        match std::mem::replace(&mut self.stage, Stage::Reported) {
            Stage::Ended(result) => Poll::Ready((result, self.buffer.take())),
            _ => panic!("an operation was polled after it had ended"),
        }
    }

    #[inline(always)]
    pub fn wait(&mut self, core: &Arc<Core>) -> (Result<Outcome>, Option<B>) {
        let outcome = match self.stage {
            Stage::Running(token) => core.spin_for(token),
            Stage::Ended(Ok(outcome)) => Some(outcome),
            _ => None,
        };
        let Some(outcome) = outcome else { return core.block(|context| self.poll(core, context)) };
        self.stage = Stage::Reported;
        (Ok(outcome), self.buffer.take())
    }

    #[cold]
    fn give_up(&mut self, core: &Core) -> (Result<Outcome>, Option<B>) {
        let text = "the deadline passed while the operation was under way; it may still happen";
        let result = self.leave(core, false).and(Err(Error::new(ErrorKind::Overdue, text)));
        (result, None)
    }

    pub fn cancel(&mut self, core: &Core) -> bool {
        let Stage::Running(token) = self.stage else { return false };
        let cancelled = core.tidy(|state| {
            let withdrawn = state.withdraw(token);
            if withdrawn {
                state
                    .records
                    .finish(token, Err(Error::new(ErrorKind::Cancelled, "the operation was cancelled")));
            }
            withdrawn
        });
        core.do_chores();
        cancelled == Some(true)
    }

    /// Cancels the operation if it can, and otherwise leaves it to the worker.
    #[inline]
    pub fn abandon(&mut self, core: &Core) {
        if !matches!(self.stage, Stage::Reported) {
            let _ = self.leave(core, true);
        }
    }

    /// Leaves the operation to the worker. Fails if the operation already has.
    #[inline]
    pub fn detach(&mut self, core: &Core) -> Result<()> {
        self.leave(core, false)
    }

    fn leave(&mut self, core: &Core, withdraw: bool) -> Result<()> {
        let result = match std::mem::replace(&mut self.stage, Stage::Reported) {
            Stage::Running(token) => core.try_with(|state| {
                if state.records.get(token).result.is_some() || (withdraw && state.withdraw(token)) {
                    let result = state.records.get(token).result.take();
                    state.records.release(token);
                    return result.transpose().map(drop);
                }
                state.records.adopt(token, Box::new(self.buffer.take()));
                Ok(())
            }),
            Stage::Ended(result) => result.map(drop),
            Stage::Reported => Ok(()),
        };
        drop(self.buffer.take());
        result
    }
}

/// Runs an operation on a buffer that may be borrowed. However this ends, the engine has let go of it.
#[inline(always)]
pub(super) fn run<T: Output>(
    core: &Arc<Core>,
    command: Command<'_>,
    buffer: &mut T::Buffer,
    deadline: Option<Instant>,
) -> Result<Outcome> {
    // SAFETY: with a deadline the engine never sees `lent`. Without one, `launch_borrowed` does not unwind
    // before the operation has ended, and `await_borrowed` neither returns nor unwinds before that.
    let lent = unsafe { T::lend(buffer) };
    if let Some(deadline) = deadline {
        return run_on_copy(core, command, lent, T::RECEIVES, deadline);
    }
    match launch(core, command, lent, None, launch_borrowed) {
        Stage::Running(token) => await_borrowed(core, token),
        Stage::Ended(result) => result,
        Stage::Reported => unreachable!("the operation has only just been launched"),
    }
}

#[inline(always)]
fn await_borrowed(core: &Arc<Core>, token: Token) -> Result<Outcome> {
    let unwinding = Unwinding { core, token };
    let result =
        core.spin_for(token).map(Ok).or_else(|| core.block(|context| poll_record(core, token, context)));
    std::mem::forget(unwinding);
    result.expect("an operation without a deadline is never overdue")
}

/// Holds up a panic, such as a handler's or a subscriber's, until the engine has let go of a borrowed buffer.
struct Unwinding<'a> {
    core: &'a Core,
    token: Token,
}

impl Drop for Unwinding<'_> {
    fn drop(&mut self) {
        let Self { core, token } = *self;
        let withdrawn = core.with(|state| {
            let withdrawn = state.withdraw(token);
            let record = state.records.get(token);
            // The peer may never take a send, so only an abort is sure to end it.
            if let (false, None, Some(Place::Endpoint(endpoint))) = (withdrawn, &record.result, record.place)
            {
                state.abort(endpoint);
            }
            withdrawn
        });
        core.settle(|state| withdrawn || state.records.get(token).result.is_some());
        core.with(|state| state.records.release(token));
    }
}

/// An operation that is under way cannot give its buffer up, so one that has to return in time gets a copy.
#[inline(never)]
fn run_on_copy(
    core: &Arc<Core>,
    command: Command<'_>,
    mut original: Buffer,
    receives: bool,
    deadline: Instant,
) -> Result<Outcome> {
    let length = original.len();
    let mut copy = core.try_with(|state| Ok(std::mem::take(&mut state.spare)))?.into_vec();
    if copy.len() < length {
        let text = || format!("no memory to copy {length} bytes for a call with a deadline; use `start()`");
        let memory = <[u8]>::new_box_zeroed_with_elems(length);
        copy = memory.map_err(|_| Error::new(ErrorKind::Exhausted, text()))?.into_vec();
    }
    if !receives {
        original.copy_out(0, &mut copy[..length])?;
    }
    // SAFETY: as in `Flight::start`.
    let lent = unsafe { Buffer::flat(copy.as_mut_ptr(), length) };
    let buffer = ManuallyDrop::new(Some(copy));
    let flight = Flight { stage: launch(core, command, lent, Some(deadline), launch_general), buffer };
    let (result, copy) = Abandoning { core, flight }.flight.wait(core);
    let copy = copy.unwrap_or_default();
    if receives && let Ok(outcome) = result {
        original.fill(0, &copy[..outcome.length])?;
    }
    if copy.len() <= SPARE_LIMIT {
        core.with(|state| state.spare = copy.into_boxed_slice());
    }
    result
}

/// Abandons a flight if waiting for it panics.
struct Abandoning<'a> {
    core: &'a Core,
    flight: Flight<Vec<u8>>,
}

impl Drop for Abandoning<'_> {
    fn drop(&mut self) {
        self.flight.abandon(self.core);
    }
}
