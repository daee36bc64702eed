//! An operation as Python holds it: polled by an event loop, or waited for by a thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use rucx_core::ErrorKind;
use rucx_core::{EndpointId, ListenerId, Outcome, Place, Token};

use crate::connection::Connection;
use crate::errors::{Failure, Result, failure};
use crate::frames;
use crate::inbox::{self, Channel, Room};
use crate::lines::{Serial, Topic, Waker};
use crate::memory::{Kind, Memory};
use crate::state::{Stage, State};
use crate::stream::Read;
use crate::worker::Shared;

/// How often a blocked thread looks for a signal that was delivered to another thread.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

pub enum Task {
    Connect(EndpointId, Stage),
    Accept(ListenerId),
    /// Sends, puts and closes. They have begun, and go on even if nobody waits.
    Finish(Vec<Token>),
    Get(EndpointId, Option<Token>),
    Receive(EndpointId, u64),
    /// Like `Receive`, but yields `None` after the peer's close.
    Iterate(EndpointId),
    ReceiveInto(EndpointId, u64, Memory),
    ReceiveFrames(EndpointId),
    Read(EndpointId, Read),
    ReadInto(EndpointId, Read),
}

enum Value {
    None,
    Count(usize),
    /// New memory.
    Bytes(Memory),
    Frames(EndpointId, frames::Assembly),
    Client(EndpointId),
}

impl Task {
    fn topic(&self, serial: Serial) -> Topic {
        match *self {
            Self::Connect(id, _) => Topic::Connected(id),
            Self::Accept(listener) => Topic::Clients(listener),
            Self::Finish(_) | Self::Get(..) => Topic::Own(serial),
            Self::Receive(id, tag) | Self::ReceiveInto(id, tag, _) => Topic::Messages(id, Channel::Tag(tag)),
            Self::Iterate(id) => Topic::Messages(id, Channel::Tag(0)),
            Self::ReceiveFrames(id) => Topic::Messages(id, Channel::Frames),
            Self::Read(id, _) | Self::ReadInto(id, _) => Topic::Stream(id),
        }
    }

    fn poll(&mut self, py: Python<'_>, state: &mut State, topic: Topic) -> Result<Option<Value>> {
        let mut receive = |id, tag| {
            let message = inbox::take(py, state, (id, Channel::Tag(tag)), Room::New(Kind::Bytes))?;
            Ok(message.map(|(memory, _)| Value::Bytes(memory)))
        };
        Ok(match self {
            Self::Receive(id, tag) => receive(*id, *tag)?,
            Self::Iterate(id) => match receive(*id, 0) {
                Err(Failure::Engine(error)) if error.kind() == ErrorKind::PeerClosed => Some(Value::None),
                result => result?,
            },
            Self::ReceiveInto(id, tag, memory) => {
                let message = inbox::take(py, state, (*id, Channel::Tag(*tag)), Room::Given(memory))?;
                message.map(|(_, length)| Value::Count(length))
            }
            Self::ReceiveFrames(id) => frames::take(py, state, *id)?.map(|whole| Value::Frames(*id, whole)),
            Self::Read(id, read) => read.poll_bytes(py, state, *id)?.map(Value::Bytes),
            Self::ReadInto(id, read) => read.poll(state, *id)?.map(|_| Value::None),
            Self::Connect(id, stage) => {
                let peer = state.peers.get(*id)?;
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
            Self::Finish(tokens) => loop {
                let Some(&token) = tokens.last() else { break Some(Value::None) };
                let Some(result) = watch(state, token, topic) else { break None };
                tokens.pop();
                result?;
            },
            Self::Get(_, get) => {
                let result = get.and_then(|token| watch(state, token, topic));
                get.take_if(|_| result.is_some());
                result.transpose()?.map(|_| Value::None)
            }
        })
    }

    /// Ends a task that has no result. Whatever it has taken goes back, and so does a buffer that it would write.
    fn undo(&mut self, py: Python<'_>, state: &mut State) {
        let (id, undone) = match self {
            Self::Finish(tokens) => return tokens.drain(..).for_each(|token| state.transfers.orphan(token)),
            Self::Get(id, Some(token)) => (*id, abandon_get(py, state, *id, *token)),
            Self::ReceiveInto(id, tag, memory) => {
                (*id, inbox::give_back(py, state, (*id, Channel::Tag(*tag)), memory))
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

/// A transfer's result. If there is none yet, `topic` is woken when there is.
fn watch(state: &mut State, token: Token, topic: Topic) -> Option<rucx_core::Result<Outcome>> {
    state.transfers.set_topic(token, topic);
    state.transfers.take(token)
}

fn abandon_get(py: Python<'_>, state: &mut State, id: EndpointId, token: Token) -> Result<()> {
    let mut result = Ok(());
    if !state.transfers.is_finished(token) {
        if state.engine.cancel(token, Place::Endpoint(id)) {
            state.transfers.finish(token, Ok(Outcome::default()));
        } else {
            result = state.rehome(py, id, token, state.transfers.memory(token).map_or(0, Memory::len));
        }
    }
    state.transfers.orphan(token);
    result
}

#[pyclass(module = "rucx._native")]
pub struct Operation {
    shared: Arc<Shared>,
    /// `None` once it has ended.
    task: Option<Task>,
    /// Set while it is in a line.
    serial: Option<Serial>,
}

impl Operation {
    pub fn new(shared: &Arc<Shared>, task: Task) -> Self {
        Self { shared: shared.clone(), task: Some(task), serial: None }
    }

    /// The result if there is one, and otherwise the count of changes that this poll has seen.
    fn advance(
        &mut self,
        py: Python<'_>,
        waker: Option<Waker>,
    ) -> PyResult<std::result::Result<Py<PyAny>, u64>> {
        let task = self.task.as_mut().ok_or_else(|| PyRuntimeError::new_err("the operation has ended"))?;
        let (result, changes) = self.shared.with(py, |state| {
            state.serials += 1;
            let serial = self.serial.unwrap_or(Serial(state.serials));
            let topic = task.topic(serial);
            let result = state
                .lines
                .is_turn_of(serial, topic)
                .then(|| task.poll(py, state, topic).transpose())
                .flatten();
            if result.is_none() {
                if self.serial.replace(serial).is_none() {
                    state.lines.join(serial, topic);
                }
                if let Some(waker) = waker {
                    state.lines.set_waker(serial, topic, waker);
                }
            } else {
                if matches!(result, Some(Err(_))) {
                    task.undo(py, state);
                }
                if self.serial.take().is_some() {
                    state.lines.leave(serial, topic);
                }
            }
            Ok((result, state.lines.changes))
        })?;
        let Some(result) = result else { return Ok(Err(changes)) };
        self.task = None;
        Ok(Ok(match result? {
            Value::None => py.None(),
            Value::Count(count) => count.into_py_any(py)?,
            Value::Bytes(memory) => memory.object(py).into_py_any(py)?,
            Value::Frames(id, whole) => match whole.into_list(py) {
                Ok(list) => list.into_py_any(py)?,
                Err(error) => {
                    // The message is lost, so none that follows it may be delivered.
                    self.shared.with(py, |state| {
                        state.abort(id);
                        Ok(())
                    })?;
                    return Err(error.into());
                }
            },
            Value::Client(id) => Connection::new(&self.shared, id).into_py_any(py)?,
        }))
    }

    fn block(&mut self, py: Python<'_>, deadline: Option<Instant>) -> PyResult<Py<PyAny>> {
        // Even a time-out of zero gets one round of progress.
        let mut expired = false;
        loop {
            let seen = match self.advance(py, None)? {
                Ok(value) => return Ok(value),
                Err(_) if expired => return Err(failure(ErrorKind::DeadlineExceeded, "timed out").into()),
                Err(seen) => seen,
            };
            let pause = Instant::now() + SIGNAL_CHECK;
            self.shared.await_change(py, seen, deadline.map_or(pause, |deadline| deadline.min(pause)));
            py.check_signals()?;
            expired = deadline.is_some_and(|deadline| Instant::now() >= deadline);
        }
    }
}

#[pymethods]
impl Operation {
    /// Takes a place in line without a poll, so that later callers cannot overtake.
    fn reserve(&mut self, py: Python<'_>) -> Result<()> {
        self.shared.with(py, |state| {
            if let (Some(task), None) = (&self.task, self.serial) {
                state.serials += 1;
                let serial = *self.serial.insert(Serial(state.serials));
                state.lines.join(serial, task.topic(serial));
            }
            Ok(())
        })
    }

    /// The result, or `NotImplemented` if there is none yet. Then `waker` is among those of a later turn.
    fn poll(&mut self, py: Python<'_>, waker: Py<PyAny>) -> PyResult<Py<PyAny>> {
        Ok(self.advance(py, Some(Waker::new(waker)))?.unwrap_or_else(|_| py.NotImplemented()))
    }

    /// Blocks until the result is there, with the GIL released.
    fn wait(&mut self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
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
        let Some(mut task) = self.task.take() else { return };
        let _ = self.shared.with(py, |state| {
            task.undo(py, state);
            if let Some(serial) = self.serial.take() {
                state.lines.leave(serial, task.topic(serial));
            }
            Ok(())
        });
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if self.task.is_some() {
            Python::attach(|py| self.abandon(py));
        }
    }
}
