//! Reads of a connection's byte stream. One that is cancelled puts back what it has taken.

use pyo3::Python;
use rucx_core::{EndpointId, ErrorKind, StreamRead, Token};

use crate::errors::Result;
use crate::memory::Memory;
use crate::state::{State, WaitQueue, Waker};

pub struct Read {
    memory: Memory,
    /// Whether only a full buffer will do.
    exact: bool,
    /// How many bytes came from those that were put back.
    filled: usize,
    receive: Option<Token>,
}

impl Read {
    pub fn new(memory: Memory, exact: bool) -> Self {
        Self { memory, exact, filled: 0, receive: None }
    }

    /// The number of bytes read, once the read is over. An inexact read yields 0 at the end of the stream.
    pub fn poll(&mut self, state: &mut State, id: EndpointId) -> Result<Option<usize>> {
        let unread = &mut state.peer(id)?.unread;
        let token = match self.receive {
            Some(token) => token,
            None => {
                let count = unread.len().min(self.memory.len());
                self.memory.write(&unread.make_contiguous()[..count])?;
                unread.drain(..count);
                if unread.is_empty() {
                    unread.shrink_to_fit();
                }
                if count == self.memory.len() || (count > 0 && !self.exact) {
                    return Ok(Some(count));
                }
                self.filled = count;
                let until = if self.exact { StreamRead::All } else { StreamRead::Available { unit: 1 } };
                let token = state.start(Some((&self.memory, count)), |engine, buffer, token| {
                    engine.receive_stream(id, buffer, until, token)
                });
                drop(state.completions.replace_waker(token, Some(Waker::Queue(WaitQueue::Stream(id)))));
                *self.receive.insert(token)
            }
        };
        let Some(result) = state.completions.take_result(token) else { return Ok(None) };
        self.receive = None;
        match result {
            Ok(outcome) => Ok(Some(std::mem::take(&mut self.filled) + outcome.length)),
            Err(error) if error.kind() == ErrorKind::PeerClosed && !self.exact => Ok(Some(0)),
            Err(error) => Err(error.into()),
        }
    }

    /// Like [`poll`](Self::poll) for a read into new memory, but gives memory of just the length that was read.
    pub fn poll_bytes(
        &mut self,
        py: Python<'_>,
        state: &mut State,
        id: EndpointId,
    ) -> Result<Option<Memory>> {
        let Some(length) = self.poll(state, id)? else { return Ok(None) };
        if length == self.memory.len() {
            return Ok(Some(self.memory.clone()));
        }
        // If there is no room for the copy, `undo` puts the bytes back.
        self.filled = length;
        let bytes = &self.memory.on_host().unwrap_or_default()[..length];
        Ok(Some(Memory::joined(py, [bytes].into_iter())?))
    }

    /// Leaves the stream as if the read had never begun.
    pub fn undo(&mut self, state: &mut State, id: EndpointId) -> Result<()> {
        if let Some(token) = self.receive.take() {
            state.cancel(id, token);
            // A read that cannot be cancelled is over, or is landing on a GPU.
            let ended = state.progress_until(|state| Ok(state.completions.is_complete(token)));
            ended.inspect_err(|_| state.detach(token))?;
            if let Some(Ok(outcome)) = state.completions.take_result(token) {
                self.filled += outcome.length;
            }
        }
        if let Some(peer) = state.peers.get_mut(&id).filter(|_| self.filled > 0) {
            let mut bytes = self.memory.read(self.filled)?;
            bytes.try_reserve_exact(peer.unread.len())?;
            bytes.extend(&peer.unread);
            peer.unread = bytes.into();
        }
        Ok(())
    }
}
