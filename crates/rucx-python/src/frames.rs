//! Framed messages: lists of buffers, sent as active messages.
//!
//! The first is the *head*: the number of frames, an entry for each, and the bytes of the short ones. Numbers are
//! 64 bits, little-endian. An entry is twice the frame's length, plus one if the frame travels apart. Those
//! that do follow in order, each as a message of its own, so that they are not copied.

use std::collections::VecDeque;

use pyo3::{PyResult, Python};
use rucx::ErrorKind;
use rucx::raw::EndpointId;

use crate::errors::{Failure, Result, failure};
use crate::inbox::{self, Channel, Room};
use crate::memory::{Kind, Memory};
use crate::state::State;

pub const ACTIVE_ID: u16 = 0x5059;
/// Frames from this size on travel apart.
const APART: usize = 16 << 10;
/// How many frames are fetched at a time, to hide the round trip of each.
const AHEAD: usize = 16;
const ROOM: Room<'static> = Room::New(Kind::ByteArray);

/// The messages that carry `frames`.
pub fn pack(py: Python<'_>, frames: &[Memory]) -> PyResult<Vec<Memory>> {
    let mut table = (frames.len() as u64).to_le_bytes().to_vec();
    let (mut head, mut messages) = (vec![&[][..]], Vec::new());
    for frame in frames {
        let short = frame.on_host().filter(|bytes| bytes.len() < APART);
        table.extend((2 * frame.len() as u64 + u64::from(short.is_none())).to_le_bytes());
        match short {
            Some(bytes) => head.push(bytes),
            None => messages.push(frame.clone()),
        }
    }
    head[0] = &table;
    messages.insert(0, Memory::joined(py, Kind::Bytes, &head)?);
    Ok(messages)
}

/// A framed message whose head has come.
pub struct Assembly {
    frames: Vec<Option<Memory>>,
    /// The places and lengths of the frames that have not.
    missing: VecDeque<(usize, usize)>,
}

impl Assembly {
    fn new(py: Python<'_>, head: &[u8]) -> Result<Self> {
        let (count, rest) = head.split_first_chunk().ok_or_else(malformed)?;
        let table_length = (u64::from_le_bytes(*count) as usize).saturating_mul(8);
        let (table, mut rest) = rest.split_at_checked(table_length).ok_or_else(malformed)?;
        let mut assembly = Self { frames: Vec::with_capacity(table_length / 8), missing: VecDeque::new() };
        for (place, entry) in table.as_chunks().0.iter().enumerate() {
            let entry = u64::from_le_bytes(*entry) as usize;
            if entry % 2 == 1 {
                assembly.missing.push_back((place, entry / 2));
                assembly.frames.push(None);
            } else {
                let bytes = rest.split_off(..entry / 2).ok_or_else(malformed)?;
                assembly.frames.push(Some(Memory::joined(py, Kind::ByteArray, &[bytes])?));
            }
        }
        if rest.is_empty() { Ok(assembly) } else { Err(malformed()) }
    }
}

fn malformed() -> Failure {
    failure(ErrorKind::Protocol, "the peer sent a malformed list of frames")
}

/// Takes the oldest framed message, once all of it is here.
pub fn take(py: Python<'_>, state: &mut State, id: EndpointId) -> Result<Option<Vec<Memory>>> {
    let source = (id, Channel::Frames);
    loop {
        let peer = state.peers.get(id)?;
        if let Some(whole) = peer.assembly.take_if(|assembly| assembly.missing.is_empty()) {
            return Ok(Some(whole.frames.into_iter().flatten().collect()));
        }
        for index in 1..peer.assembly.as_ref().map_or(0, |assembly| assembly.missing.len().min(AHEAD)) {
            inbox::fetch(py, state, source, index, ROOM)?;
        }
        let Some((memory, length)) = inbox::take(py, state, source, ROOM)? else { return Ok(None) };
        let peer = state.peers.get(id)?;
        let added = match &mut peer.assembly {
            None => {
                Assembly::new(py, memory.on_host().unwrap_or_default()).map(|new| peer.assembly = Some(new))
            }
            Some(assembly) => match assembly.missing.pop_front() {
                Some((place, expected)) if expected == length => {
                    assembly.frames[place] = Some(memory);
                    Ok(())
                }
                _ => Err(malformed()),
            },
        };
        // The next message could not be told from the rest of this one.
        added.inspect_err(|_| state.abort(id))?;
    }
}
