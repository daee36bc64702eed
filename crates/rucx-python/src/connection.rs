//! Connections and listeners as Python holds them. Dropping either closes it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use rucx_core::{
    Atomic, AtomicOp, Blocks, Buffer, Delivery, EndpointId, EndpointInfo, Engine, ListenerId, RemoteKey,
    Started, Token, Width,
};
use rustix_futex_sync::Mutex;

use crate::errors::Result;
use crate::inbox::Room;
use crate::matching::{MaskedReceive, Tags};
use crate::memory::{Kind, Memory};
use crate::operation::{Operation, Task};
use crate::state::{Peer, Stage, State, WaitQueue};
use crate::stream::Read;
use crate::transfers::BULK;
use crate::worker::Shared;
use crate::{blocks, frames, report};

type HostAndPort = (String, u16);

fn host_and_port(address: SocketAddr) -> HostAndPort {
    (address.ip().to_canonical().to_string(), address.port())
}

#[pyclass(frozen, module = "rucx._native")]
pub struct Connection {
    shared: Arc<Shared>,
    id: EndpointId,
    /// The key that was last used, and its stored form. A key remembers what has been proved about its region.
    last_key: Mutex<Option<(Vec<u8>, Arc<RemoteKey>)>>,
}

impl Connection {
    pub fn new(shared: &Arc<Shared>, id: EndpointId) -> Self {
        Self { shared: shared.clone(), id, last_key: Mutex::new(None) }
    }

    fn operation(&self, task: Task) -> Operation {
        Operation::new(&self.shared, task)
    }

    fn contiguous(&self, object: &Bound<'_, PyAny>, writable: bool) -> Result<Memory> {
        Memory::of(self.shared.engine.context(), object, writable)
    }

    fn data(&self, object: &Bound<'_, PyAny>) -> Result<Memory> {
        Memory::of_pieces(self.shared.engine.context(), object, false)
    }

    fn room(&self, object: &Bound<'_, PyAny>) -> Result<Memory> {
        Memory::of_pieces(self.shared.engine.context(), object, true)
    }

    /// Starts transfers, with nothing else in between.
    fn start(
        &self,
        py: Python<'_>,
        long: bool,
        start: impl FnOnce(&mut State) -> Vec<Token> + Send,
    ) -> Result<Vec<Token>> {
        self.shared.with_gil_unless(py, long, |state| {
            // The engine would go on sending to a peer that has closed its end of a pair.
            if let Peer { is_by_address: true, end: Some(error), .. } = state.peer(self.id)? {
                return Err(error.clone().into());
            }
            let tokens = start(state);
            // A short send may only have been gathered, and the caller may not come back soon.
            if !state.completions.is_complete(tokens[0]) {
                state.progress();
            }
            Ok(tokens)
        })
    }

    fn send_all(
        &self,
        py: Python<'_>,
        messages: &[Memory],
        send: impl Fn(&mut Engine, Buffer, Token) -> rucx_core::Result<Started> + Sync,
    ) -> Result<Operation> {
        let send_each =
            |state: &mut State| messages.iter().map(|data| state.start(Some((data, 0)), &send)).collect();
        let tokens = self.start(py, false, send_each)?;
        Ok(self.operation(Task::Finish(tokens)))
    }

    fn send_tag(&self, py: Python<'_>, data: Memory, tag: u64) -> Result<Operation> {
        self.send_all(py, &[data], |engine, data, token| {
            engine.send_tag(self.id, tag, data, Delivery::Auto, token)
        })
    }

    /// Starts a flush that leaves it to other tasks' accesses to report their own failures.
    fn start_flush(&self, state: &mut State, mark: u64) -> Token {
        state.start(None, |engine, _, token| engine.flush_since(self.id, mark, token))
    }

    fn target(&self, stored: &Bound<'_, PyAny>, offset: u64) -> Result<(Arc<RemoteKey>, u64)> {
        let stored = self.contiguous(stored, false)?;
        let stored = stored.on_host().unwrap_or_default();
        let mut last = self.last_key.lock();
        let key = match &*last {
            Some((known, key)) if known == stored => key.clone(),
            _ => {
                // What is no key may be of any size, so it is refused before it is copied.
                let key = Arc::new(RemoteKey::from_bytes(stored)?);
                last.insert((stored.to_vec(), key)).1.clone()
            }
        };
        let address = key.address().saturating_add(offset);
        Ok((key, address))
    }

    fn info(&self, py: Python<'_>) -> Result<(EndpointInfo, usize)> {
        self.shared.with(py, |state| {
            let unread = state.peer(self.id)?.inbox.len();
            Ok((state.engine.endpoint_info(self.id)?, unread))
        })
    }
}

#[pymethods]
impl Connection {
    fn heard(&self) -> Operation {
        self.operation(Task::Connect(self.id, Stage::Heard))
    }

    fn connected(&self) -> Operation {
        self.operation(Task::Connect(self.id, Stage::Connected))
    }

    fn send(&self, data: &Bound<'_, PyAny>, tag: u64) -> Result<Operation> {
        self.send_tag(data.py(), self.data(data)?, tag)
    }

    /// A send and the wait for it. Most short ones need no operation.
    fn send_blocking(&self, data: &Bound<'_, PyAny>, tag: u64, timeout: Option<f64>) -> Result<()> {
        let py = data.py();
        let try_send = |bytes: Option<&[u8]>| match bytes {
            Some(bytes) => self.shared.with(py, |state| Ok(state.try_send_short(self.id, tag, bytes))),
            None => Ok(false),
        };
        let bytes = data.cast_exact::<PyBytes>().ok().map(|bytes| bytes.as_bytes());
        if try_send(bytes)? {
            return Ok(());
        }
        let data = self.data(data)?;
        if try_send(data.on_host().filter(|_| bytes.is_none()))? {
            return Ok(());
        }
        self.send_tag(py, data, tag)?.wait(py, timeout)?;
        self.shared.unless_forked(py, |state| state.burst.latest = Some(Instant::now()));
        Ok(())
    }

    /// The message that `recv` would give at once, if that takes no operation.
    fn try_recv<'py>(&self, py: Python<'py>, tag: u64) -> Result<Option<Bound<'py, PyAny>>> {
        self.shared.with(py, |state| state.try_take_bytes(py, self.id, tag))
    }

    fn recv_masked(&self, tag: u64, mask: u64) -> Operation {
        let receive = MaskedReceive { tags: Tags { tag, mask }, room: Room::New(Kind::Bytes), picked: None };
        self.operation(Task::ReceiveMasked(self.id, receive))
    }

    fn recv_masked_into(&self, buffer: &Bound<'_, PyAny>, tag: u64, mask: u64) -> Result<Operation> {
        let receive =
            MaskedReceive { tags: Tags { tag, mask }, room: Room::Given(self.room(buffer)?), picked: None };
        Ok(self.operation(Task::ReceiveMasked(self.id, receive)))
    }

    fn probe(&self, tag: u64, mask: u64) -> Operation {
        self.operation(Task::Probe(self.id, Tags { tag, mask }))
    }

    fn recv(&self, tag: u64) -> Operation {
        self.operation(Task::Receive(self.id, tag, Room::New(Kind::Bytes)))
    }

    fn recv_or_end(&self) -> Operation {
        self.operation(Task::Iterate(self.id))
    }

    fn recv_into(&self, buffer: &Bound<'_, PyAny>, tag: u64) -> Result<Operation> {
        Ok(self.operation(Task::Receive(self.id, tag, Room::Given(self.room(buffer)?))))
    }

    fn send_frames(&self, frames: &Bound<'_, PyAny>) -> Result<Operation> {
        let py = frames.py();
        let not_a_list = |_| PyTypeError::new_err("frames must be an iterable of buffers");
        let frames = frames.try_iter().map_err(not_a_list)?.map(|frame| self.contiguous(&frame?, false));
        let messages = frames::pack(py, frames)?;
        self.send_all(py, &messages, |engine, data, token| {
            engine.send_active(self.id, frames::ACTIVE_ID, &[], true, data, Delivery::Auto, token)
        })
    }

    fn recv_frames(&self) -> Operation {
        self.operation(Task::ReceiveFrames(self.id))
    }

    fn write(&self, data: &Bound<'_, PyAny>) -> Result<Operation> {
        self.send_all(data.py(), &[self.data(data)?], |engine, data, token| {
            engine.send_stream(self.id, data, token)
        })
    }

    fn write_eof(&self, py: Python<'_>) -> Result<Operation> {
        let finish = |engine: &mut Engine, _, token| engine.finish_stream(self.id, token);
        Ok(self.operation(Task::Finish(self.start(py, false, |state| vec![state.start(None, finish)])?)))
    }

    fn read(&self, py: Python<'_>, size: usize, exact: bool) -> Result<Operation> {
        Ok(self.operation(Task::Read(self.id, Read::new(Memory::new(py, Kind::Bytes, size)?, exact))))
    }

    fn read_into(&self, buffer: &Bound<'_, PyAny>) -> Result<Operation> {
        Ok(self.operation(Task::ReadInto(self.id, Read::new(self.room(buffer)?, true))))
    }

    /// A put and a flush, so that its end means that the data is there.
    fn put(
        &self,
        key: &Bound<'_, PyAny>,
        data: &Bound<'_, PyAny>,
        offset: u64,
        notify: Option<u64>,
    ) -> Result<Operation> {
        let (py, (key, address), data) = (data.py(), self.target(key, offset)?, self.data(data)?);
        let tokens = self.start(py, data.len() >= BULK, |state| {
            let mark = state.engine.access_mark(self.id);
            let put =
                |engine: &mut Engine, data, token| engine.put(self.id, &key, address, data, notify, token);
            vec![state.start(Some((&data, 0)), put), self.start_flush(state, mark)]
        })?;
        Ok(self.operation(Task::Finish(tokens)))
    }

    fn get(&self, key: &Bound<'_, PyAny>, buffer: &Bound<'_, PyAny>, offset: u64) -> Result<Operation> {
        let (py, (key, address), room) = (buffer.py(), self.target(key, offset)?, self.room(buffer)?);
        let get = |engine: &mut Engine, room, token| engine.get(self.id, &key, address, room, token);
        let tokens = self.start(py, room.len() >= BULK, |state| vec![state.start(Some((&room, 0)), get)])?;
        Ok(self.operation(Task::Get(self.id, tokens)))
    }

    /// `blocks` has the remote offsets, the local ones, and the length or lengths.
    fn move_blocks<'py>(
        &self,
        key: &Bound<'py, PyAny>,
        buffer: &Bound<'py, PyAny>,
        blocks: (Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>),
        is_put: bool,
        notify: Option<u64>,
    ) -> Result<Operation> {
        let ((key, _), memory) = (self.target(key, 0)?, self.contiguous(buffer, !is_put)?);
        let ranges = blocks::parse(&blocks.0, &blocks.1, &blocks.2)?;
        let is_long = ranges.iter().fold(0, |sum, block| block.length.saturating_add(sum)) >= BULK;
        let blocks = Blocks { key: &key, ranges: &ranges, is_put, notice: notify };
        let access =
            |engine: &mut Engine, buffer, token| engine.access_blocks(self.id, blocks, buffer, token);
        let tokens =
            self.start(buffer.py(), is_long, |state| vec![state.start(Some((&memory, 0)), access)])?;
        Ok(self.operation(if is_put { Task::Finish(tokens) } else { Task::GetMany(self.id, tokens) }))
    }

    /// `name` is that of Python's method. Only a compare-and-swap has a use for `expected`.
    fn atomic(
        &self,
        name: &str,
        key: &Bound<'_, PyAny>,
        offset: u64,
        size: u8,
        value: i128,
        expected: i128,
    ) -> Result<Operation> {
        let (width, bits) = match size {
            4 => (Width::Bits32, 32),
            8 => (Width::Bits64, 64),
            _ => {
                return Err(
                    PyValueError::new_err(format!("an atomic's size must be 4 or 8, not {size}")).into()
                );
            }
        };
        let word = |number: i128| match (-(1 << (bits - 1))..1 << bits).contains(&number) {
            true => Ok(number.rem_euclid(1 << bits) as u64),
            false => Err(PyValueError::new_err(format!("{number} does not fit a word of {size} bytes"))),
        };
        let op = match name {
            "fetch_add" => AtomicOp::Add,
            "fetch_and" => AtomicOp::And,
            "fetch_or" => AtomicOp::Or,
            "fetch_xor" => AtomicOp::Xor,
            "swap" => AtomicOp::Swap,
            "compare_and_swap" => AtomicOp::CompareSwap { expected: word(expected)? },
            _ => return Err(PyValueError::new_err(format!("there is no atomic named {name:?}")).into()),
        };
        let (py, (key, address)) = (key.py(), self.target(key, offset)?);
        let atomic = Atomic { op, operand: word(value)?, width, fetch: true };
        let start = |engine: &mut Engine, _, token| engine.atomic(self.id, &key, address, atomic, token);
        Ok(self.operation(Task::Atomic(self.start(py, false, |state| vec![state.start(None, start)])?)))
    }

    fn flush(&self, py: Python<'_>) -> Result<Operation> {
        let tokens = self.start(py, false, |state| {
            let mark = state.engine.access_mark(self.id);
            vec![self.start_flush(state, mark)]
        })?;
        Ok(self.operation(Task::Finish(tokens)))
    }

    fn wait_closed(&self) -> Operation {
        self.operation(Task::AwaitEnd(self.id))
    }

    fn close(&self, py: Python<'_>) -> Operation {
        let mut tokens = Vec::new();
        self.shared.unless_forked(py, |state| {
            if state.forget(self.id) {
                tokens.push(state.start(None, |engine, _, token| engine.close(self.id, token)));
                state.progress();
            }
        });
        self.operation(Task::Finish(tokens))
    }

    fn abort(&self, py: Python<'_>) {
        self.shared.unless_forked(py, |state| state.abort(self.id));
    }

    /// Raises the reason why nothing can be sent, if there is one.
    fn check(&self, py: Python<'_>) -> Result<()> {
        self.shared.with(py, |state| {
            state.peer(self.id)?;
            Ok(state.engine.check(self.id)?)
        })
    }

    /// Whether this side has closed it, or else it has ended and every message has been received.
    fn closed(&self, py: Python<'_>) -> bool {
        let ended = self
            .shared
            .with(py, |state| state.peer(self.id).map(|peer| peer.end.is_some() && peer.inbox.is_empty()));
        ended.unwrap_or(true)
    }

    /// This side's socket address, and the peer's.
    fn addresses(&self, py: Python<'_>) -> Result<(Option<HostAndPort>, Option<HostAndPort>)> {
        self.info(py).map(|(info, _)| (info.local.map(host_and_port), info.remote.map(host_and_port)))
    }

    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (info, unread) = self.info(py)?;
        report::counters(py, &info.counters, unread)
    }

    fn paths<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        self.info(py)?.0.paths.iter().map(|path| report::path(py, path)).collect()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        Python::attach(|py| drop(self.close(py)));
    }
}

#[pyclass(frozen, module = "rucx._native")]
pub struct Listener {
    shared: Arc<Shared>,
    id: ListenerId,
    #[pyo3(get)]
    address: HostAndPort,
}

impl Listener {
    pub fn new(shared: &Arc<Shared>, id: ListenerId, address: SocketAddr) -> Self {
        Self { shared: shared.clone(), id, address: host_and_port(address) }
    }
}

#[pymethods]
impl Listener {
    fn accept(&self) -> Operation {
        Operation::new(&self.shared, Task::Accept(self.id))
    }

    fn wait_closed(&self) -> Operation {
        Operation::new(&self.shared, Task::AwaitStop(self.id))
    }

    fn close(&self, py: Python<'_>) {
        self.shared.unless_forked(py, |state| {
            if let Some(waiting) = state.clients.remove(&self.id) {
                state.engine.stop_listening(self.id);
                waiting.into_iter().for_each(|id| state.abort(id));
                state.completions.wake_first(WaitQueue::Clients(self.id));
                state.completions.wake_first(WaitQueue::Stopped(self.id));
            }
        });
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        Python::attach(|py| self.close(py));
    }
}
