//! An operation as Python holds it: polled by an event loop, or waited for by a thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use rucx_core::{EndpointId, ErrorKind, ListenerId, Token};

use crate::connection::Connection;
use crate::errors::{Failure, Result, failure};
use crate::frames;
use crate::inbox::{Channel, Room};
use crate::matching::{MaskedReceive, Tags};
use crate::memory::{Kind, Memory};
use crate::release::{Deferred, deferring};
use crate::state::{Stage, State, WaitQueue, Waker};
use crate::stream::Read;
use crate::worker::Shared;

/// How often a blocked thread looks for a signal that was delivered to another thread.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

pub enum Task {
    Connect(EndpointId, Stage),
    Accept(ListenerId),
    /// Takes a peer that has connected to the worker's address.
    AcceptOpened,
    AwaitEnd(EndpointId),
    AwaitStop(ListenerId),
    /// Sends, puts and closes. They have begun, and go on even if nobody waits.
    Finish(Vec<Token>),
    /// Likewise, an atomic, which yields the old value.
    Atomic(Vec<Token>),
    Get(EndpointId, Vec<Token>),
    GetMany(EndpointId, Vec<Token>),
    Receive(EndpointId, u64, Room),
    /// Yields the tag too.
    ReceiveMasked(EndpointId, MaskedReceive),
    Probe(EndpointId, Tags),
    /// Like `Receive`, but yields `None` after the peer's close.
    Iterate(EndpointId),
    ReceiveFrames(EndpointId),
    Read(EndpointId, Read),
    ReadInto(EndpointId, Read),
}

enum Value {
    None,
    Count(u64),
    /// A tag, and a length or new memory.
    Tagged(u64, usize, Option<Memory>),
    /// New memory.
    Bytes(Memory),
    Frames(EndpointId, frames::Assembly),
    Client(EndpointId),
}

impl Task {
    /// Where it waits, unless that is for transfers that it has to itself.
    fn queue(&self) -> Option<WaitQueue> {
        Some(match *self {
            Self::Finish(_) | Self::Atomic(_) | Self::Get(..) | Self::GetMany(..) => return None,
            Self::Connect(id, _) => WaitQueue::Connected(id),
            Self::Accept(listener) => WaitQueue::Clients(listener),
            Self::AcceptOpened => WaitQueue::Opened,
            Self::AwaitEnd(id) => WaitQueue::Ended(id),
            Self::AwaitStop(listener) => WaitQueue::Stopped(listener),
            Self::Receive(id, tag, _) | Self::ReceiveMasked(id, MaskedReceive { picked: Some(tag), .. }) => {
                WaitQueue::Messages(id, Channel::Tag(tag))
            }
            Self::ReceiveMasked(id, _) | Self::Probe(id, _) => WaitQueue::Matches(id),
            Self::Iterate(id) => WaitQueue::Messages(id, Channel::Tag(0)),
            Self::ReceiveFrames(id) => WaitQueue::Messages(id, Channel::Frames),
            Self::Read(id, _) | Self::ReadInto(id, _) => WaitQueue::Stream(id),
        })
    }

    fn poll(&mut self, py: Python<'_>, state: &mut State) -> Result<Option<Value>> {
        Ok(match self {
            Self::Receive(id, tag, room) => {
                match (state.take_message(py, (*id, Channel::Tag(*tag)), room)?, room) {
                    (message, Room::New(_)) => message.map(|(memory, _)| Value::Bytes(memory)),
                    (message, Room::Given(_)) => message.map(|(_, length)| Value::Count(length as u64)),
                }
            }
            Self::ReceiveMasked(id, receive) => receive.poll(py, state, *id)?.map(|(tag, memory, length)| {
                Value::Tagged(tag, length, matches!(receive.room, Room::New(_)).then_some(memory))
            }),
            Self::Probe(id, tags) => {
                state.probe(*id, *tags)?.map(|(tag, length)| Value::Tagged(tag, length, None))
            }
            Self::Iterate(id) => match Self::Receive(*id, 0, Room::New(Kind::Bytes)).poll(py, state) {
                Err(Failure::Engine(error)) if error.kind() == ErrorKind::PeerClosed => Some(Value::None),
                result => result?,
            },
            Self::ReceiveFrames(id) => frames::take(py, state, *id)?.map(|whole| Value::Frames(*id, whole)),
            Self::Read(id, read) => read.poll_bytes(py, state, *id)?.map(Value::Bytes),
            Self::ReadInto(id, read) => read.poll(state, *id)?.map(|_| Value::None),
            Self::Connect(id, stage) => {
                let peer = state.peer(*id)?;
                match &peer.end {
                    _ if peer.stage >= *stage => Some(Value::None),
                    Some(error) => return Err(error.clone().into()),
                    None => None,
                }
            }
            Self::Accept(listener) => {
                let closed = || failure(ErrorKind::Closed, "the listener is closed");
                state.clients.get_mut(listener).ok_or_else(closed)?.pop_front().map(Value::Client)
            }
            Self::AcceptOpened => {
                state.opened.pop_front().inspect(|&id| state.engine.adopt(id)).map(Value::Client)
            }
            Self::AwaitEnd(id) => match state.peers.get(id).map(|peer| &peer.end) {
                Some(None) => None,
                Some(Some(error)) if error.kind() != ErrorKind::PeerClosed => {
                    return Err(error.clone().into());
                }
                _ => Some(Value::None),
            },
            Self::AwaitStop(listener) => (!state.clients.contains_key(listener)).then_some(Value::None),
            Self::Atomic(tokens) => {
                let Some(result) = state.completions.take_result(tokens[0]) else { return Ok(None) };
                tokens.clear();
                Some(Value::Count(result?.old_value()))
            }
            Self::Finish(tokens) | Self::Get(_, tokens) | Self::GetMany(_, tokens) => loop {
                let Some(&token) = tokens.last() else { break Some(Value::None) };
                let Some(result) = state.completions.take_result(token) else { break None };
                tokens.pop();
                result?;
            },
        })
    }

    /// Ends a task that has no result. Whatever it has taken goes back, and so does a buffer that it would write.
    fn undo(&mut self, py: Python<'_>, state: &mut State) {
        let (id, undone) = match self {
            Self::Finish(tokens) | Self::Atomic(tokens) => {
                return tokens.drain(..).for_each(|token| state.detach(token));
            }
            Self::GetMany(id, tokens) => {
                (*id, tokens.pop().map_or(Ok(()), |get| abandon_get_many(state, get)))
            }
            Self::Get(id, tokens) => {
                (*id, tokens.pop().map_or(Ok(()), |get| abandon_get(py, state, *id, get)))
            }
            Self::Receive(id, tag, Room::Given(memory))
            | Self::ReceiveMasked(id, MaskedReceive { room: Room::Given(memory), picked: Some(tag), .. }) => {
                (*id, state.give_back(py, *id, *tag, memory))
            }
            Self::Read(id, read) | Self::ReadInto(id, read) => (*id, read.undo(state, *id)),
            _ => return,
        };
        // Data would be missing, and that must not pass in silence.
        if undone.is_err() {
            state.abort(id);
        }
    }
}

fn abandon_get(py: Python<'_>, state: &mut State, id: EndpointId, token: Token) -> Result<()> {
    let length = state.completions.buffer(token).as_ref().map_or(0, Memory::len);
    let result = if state.cancel(id, token) { Ok(()) } else { state.redirect(py, id, token, length) };
    state.detach(token);
    result
}

fn abandon_get_many(state: &mut State, token: Token) -> Result<()> {
    let result = state.progress_until(|state| Ok(state.engine.abandon_blocks(token)));
    if result.is_ok() {
        // The caller may now free or resize the buffer.
        *state.completions.buffer(token) = None;
    }
    state.detach(token);
    result
}

/// A task that has not ended.
struct Pending {
    task: Task,
    /// Its slot and the wait queue that this is in, from when it first has to wait.
    waiter: Option<(Token, WaitQueue)>,
}

impl Pending {
    /// The result if there is one. Otherwise `waker` is woken when there may be.
    fn poll(&mut self, py: Python<'_>, state: &mut State, waker: Waker) -> Option<Result<Value>> {
        let queue = self.task.queue().filter(|queue| !matches!(queue, WaitQueue::Matches(_)));
        let first = queue.and_then(|queue| state.completions.first_waiter(queue));
        if (first.is_none() || first == self.waiter.map(|(token, _)| token))
            && let Some(result) = self.task.poll(py, state).transpose()
        {
            if result.is_err() {
                self.task.undo(py, state);
            }
            self.dequeue(state);
            return Some(result);
        }
        state.burst.latest = None;
        let token = self.enqueue(state)?;
        drop(state.completions.replace_waker(token, Some(waker)));
        None
    }

    /// Returns the slot to wait on.
    fn enqueue(&mut self, state: &mut State) -> Option<Token> {
        if let Task::Finish(tokens) | Task::Atomic(tokens) | Task::Get(_, tokens) | Task::GetMany(_, tokens) =
            &self.task
        {
            return tokens.last().copied();
        }
        let queue = self.task.queue()?;
        if self.waiter.is_some_and(|(_, own)| own != queue) {
            self.dequeue(state);
        }
        let (waiter, _) = *self.waiter.get_or_insert_with(|| (state.completions.insert(None), queue));
        state.completions.enqueue(waiter, queue);
        Some(waiter)
    }

    fn dequeue(&mut self, State { completions, .. }: &mut State) {
        let Some((waiter, queue)) = self.waiter.take() else { return };
        let was_first = completions.first_waiter(queue) == Some(waiter);
        // A future that stayed in the table would keep its event loop alive.
        drop(completions.replace_waker(waiter, None));
        completions.remove(waiter);
        if was_first {
            completions.wake_first(queue);
        }
        if let WaitQueue::Messages(id, _) = queue {
            completions.wake_all(WaitQueue::Matches(id));
        }
    }
}

#[pyclass(module = "rucx._native")]
pub struct Operation {
    shared: Arc<Shared>,
    pending: Option<Pending>,
}

impl Operation {
    pub fn new(shared: &Arc<Shared>, task: Task) -> Self {
        Self { shared: shared.clone(), pending: Some(Pending { task, waiter: None }) }
    }

    fn advance(&mut self, py: Python<'_>, waker: Waker) -> PyResult<Option<Py<PyAny>>> {
        let pending =
            self.pending.as_mut().ok_or_else(|| PyRuntimeError::new_err("the operation has ended"))?;
        let Some(result) = self.shared.with(py, |state| Ok(pending.poll(py, state, waker)))? else {
            return Ok(None);
        };
        self.pending = None;
        Ok(Some(match result? {
            Value::None => py.None(),
            Value::Count(count) => count.into_py_any(py)?,
            Value::Tagged(tag, length, None) => (tag, length).into_py_any(py)?,
            Value::Tagged(tag, _, Some(memory)) => (tag, memory.object(py)).into_py_any(py)?,
            Value::Bytes(memory) => memory.object(py).into_py_any(py)?,
            Value::Frames(id, whole) => {
                // If the message is lost, none that follows it may be delivered.
                let abort = |_: &_| self.shared.unless_forked(py, |state| state.abort(id));
                whole.into_list(py).inspect_err(abort)?.into_py_any(py)?
            }
            Value::Client(id) => Connection::new(&self.shared, id).into_py_any(py)?,
        }))
    }

    fn block(&mut self, py: Python<'_>, deadline: Option<Instant>) -> PyResult<Py<PyAny>> {
        let shared = self.shared.clone();
        // Even a time-out of zero gets one round of progress.
        let mut expired = false;
        shared.engine.block(|call| {
            loop {
                match self.advance(py, Waker::Thread(call.waker().clone()))? {
                    Some(value) => return Ok(value),
                    None if expired => return Err(failure(ErrorKind::DeadlineExceeded, "timed out").into()),
                    None => {}
                }
                let until = deadline.into_iter().chain([Instant::now() + SIGNAL_CHECK]).min();
                let progress = || shared.engine.with(State::progress) == Some(true);
                deferring(py, || py.detach(|| call.wait(until, progress)));
                py.check_signals()?;
                expired = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            }
        })
    }
}

#[pymethods]
impl Operation {
    /// Takes a place in the wait queue without a poll, so that later callers cannot overtake.
    fn reserve(&mut self, py: Python<'_>) {
        self.shared.unless_forked(py, |state| self.pending.as_mut()?.enqueue(state));
    }

    /// The result, or `NotImplemented` if there is none yet. Then `waker` is among those of a later turn.
    fn poll(&mut self, py: Python<'_>, waker: Py<PyAny>) -> PyResult<Py<PyAny>> {
        Ok(self.advance(py, Waker::Future(Deferred::new(waker)))?.unwrap_or_else(|| py.NotImplemented()))
    }

    /// Blocks until the result is there, with the GIL released.
    pub fn wait(&mut self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let result = match timeout {
            Some(seconds) if seconds.is_nan() => Err(PyValueError::new_err("the time-out is not a number")),
            _ => {
                let limit = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
                self.block(py, limit.and_then(|limit| Instant::now().checked_add(limit)))
            }
        };
        self.abandon(py);
        result
    }

    /// Stops waiting for the result.
    fn abandon(&mut self, py: Python<'_>) {
        let Some(mut pending) = self.pending.take() else { return };
        self.shared.unless_forked(py, |state| {
            pending.task.undo(py, state);
            pending.dequeue(state);
        });
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if self.pending.is_some() {
            Python::attach(|py| self.abandon(py));
        }
    }
}
