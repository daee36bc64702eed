//! Framed messages: lists of buffers, sent as active messages.
//!
//! The first is the *head*: the number of frames, an entry for each, and the bytes of the short ones. Numbers are
//! 64 bits, little-endian. An entry is twice the frame's length, plus one if the frame travels apart. Those
//! that do follow in order, each as a message of its own, so that they are not copied.

use std::collections::VecDeque;

use pyo3::prelude::*;
use pyo3::types::PyList;
use rucx_core::{EndpointId, ErrorKind};

use crate::errors::{Failure, Result, failure};
use crate::inbox::{Channel, Room};
use crate::memory::{self, Kind, Memory};
use crate::state::State;

pub const ACTIVE_ID: u16 = 0x5059;
/// Frames from this size on travel apart.
const APART: usize = 16 << 10;
/// How many frames are fetched at a time, to hide the round trip of each.
const AHEAD: usize = 16;
/// How many short frames a send holds before it joins them. Holding one takes a few small allocations, and Rust
/// aborts when such a one fails.
const BATCH: usize = 1024;
const ROOM: &Room = &Room::New(Kind::ByteArray);

/// The messages that carry `frames`.
pub fn pack(py: Python<'_>, frames: impl Iterator<Item = Result<Memory>>) -> Result<Vec<Memory>> {
    fn bytes_of(frames: &[Memory]) -> impl Iterator<Item = &[u8]> + Clone {
        frames.iter().filter_map(Memory::on_host)
    }
    let (mut table, mut messages) = (Vec::new(), Vec::new());
    // The short frames: whole batches, and then those of the batch that is being filled.
    let (mut batches, mut batch) = (Vec::new(), Vec::new());
    for frame in frames {
        let frame = frame?;
        let is_short = frame.on_host().is_some_and(|bytes| bytes.len() < APART);
        push(&mut table, (2 * frame.len() as u64 + u64::from(!is_short)).to_le_bytes())?;
        push(if is_short { &mut batch } else { &mut messages }, frame)?;
        if batch.len() == BATCH {
            push(&mut batches, Memory::joined(py, bytes_of(&batch))?)?;
            batch.clear();
        }
    }
    let count = (table.len() as u64).to_le_bytes();
    let parts = [&count, table.as_flattened()].into_iter().chain(bytes_of(&batches)).chain(bytes_of(&batch));
    messages.try_reserve_exact(1)?;
    messages.insert(0, Memory::joined(py, parts)?);
    Ok(messages)
}

fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    list.try_reserve(1)?;
    list.push(item);
    Ok(())
}

/// A framed message whose head has come. The peer chooses the number of frames, so nothing is made for the short
/// ones until Python makes it, which raises `MemoryError` where Rust would abort.
pub struct Assembly {
    head: Memory,
    /// The frames that travel apart and have come, in order.
    apart: Vec<Memory>,
    /// The lengths of those that have not.
    missing: VecDeque<usize>,
}

/// An entry of a head.
enum Frame<'a> {
    Short(&'a [u8]),
    Apart(usize),
}

/// Calls `each` for each frame of a head, and fails if that is malformed.
fn walk<'a>(head: &'a Memory, mut each: impl FnMut(Frame<'a>) -> Result<()>) -> Result<()> {
    let (count, rest) = head.on_host().unwrap_or_default().split_first_chunk().ok_or_else(malformed)?;
    let table_length = (u64::from_le_bytes(*count) as usize).saturating_mul(8);
    let (table, mut rest) = rest.split_at_checked(table_length).ok_or_else(malformed)?;
    for entry in table.as_chunks().0 {
        let entry = u64::from_le_bytes(*entry) as usize;
        each(match entry % 2 {
            1 => Frame::Apart(entry / 2),
            _ => Frame::Short(rest.split_off(..entry / 2).ok_or_else(malformed)?),
        })?;
    }
    if rest.is_empty() { Ok(()) } else { Err(malformed()) }
}

impl Assembly {
    fn new(head: Memory) -> Result<Self> {
        let mut missing = Vec::new();
        walk(&head, |frame| match frame {
            Frame::Apart(length) => push(&mut missing, length),
            Frame::Short(_) => Ok(()),
        })?;
        Ok(Self { head, apart: Vec::new(), missing: missing.into() })
    }

    /// The frames of a whole message. Making a list can run Python code, so the worker must not be locked.
    pub fn into_list(self, py: Python<'_>) -> Result<Bound<'_, PyList>> {
        let (list, mut apart) = (PyList::empty(py), self.apart.iter());
        walk(&self.head, |frame| {
            Ok(match frame {
                Frame::Short(bytes) => list.append(memory::copy_of(py, Kind::ByteArray, bytes)?),
                Frame::Apart(_) => list.append(apart.next().and_then(|frame| frame.object(py))),
            }?)
        })?;
        Ok(list)
    }
}

fn malformed() -> Failure {
    failure(ErrorKind::Protocol, "the peer sent a malformed list of frames")
}

/// Takes the oldest framed message, once all of it is here.
pub fn take(py: Python<'_>, state: &mut State, id: EndpointId) -> Result<Option<Assembly>> {
    let source = (id, Channel::Frames);
    loop {
        let peer = state.peer(id)?;
        if let Some(whole) = peer.assembly.take_if(|assembly| assembly.missing.is_empty()) {
            return Ok(Some(whole));
        }
        for index in 1..peer.assembly.as_ref().map_or(0, |assembly| assembly.missing.len().min(AHEAD)) {
            state.fetch(py, source, index, ROOM)?;
        }
        let Some((memory, length)) = state.take_message(py, source, ROOM)? else { return Ok(None) };
        let peer = state.peer(id)?;
        let added = match &mut peer.assembly {
            None => Assembly::new(memory).map(|new| peer.assembly = Some(new)),
            Some(assembly) => match assembly.missing.pop_front() {
                Some(expected) if expected == length => push(&mut assembly.apart, memory),
                _ => Err(malformed()),
            },
        };
        // The next message could not be told from the rest of this one.
        added.inspect_err(|_| state.abort(id))?;
    }
}
