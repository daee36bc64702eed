//! Data that the program packs and unpacks itself.

use super::Layout;
use super::callbacks::{self, Callbacks};
use super::data::copy_out_by_runs;
use crate::{Error, ErrorKind, Result};

/// How much is packed or unpacked at a time. Some unpackers take only whole elements, so this is a
/// multiple of every likely element size.
const STAGE: usize = 15 << 12;
const MAX_GRANULE: usize = 16 << 20;

/// Data that produces its own bytes, a piece at a time and in order.
///
/// The methods run inside one of the program's calls to the library, and must not call it.
pub trait Pack: Send + 'static {
    /// How many bytes there are in all.
    fn packed_length(&self) -> usize;

    /// Writes the bytes that start at `offset` into `room`, and returns how many: at least one.
    fn pack(&mut self, offset: usize, room: &mut [u8]) -> usize;
}

/// A destination that consumes a message's bytes, a piece at a time and in order.
///
/// The methods run inside one of the program's calls to the library, and must not call it.
pub trait Unpack: Send + 'static {
    /// The longest message that it takes.
    fn capacity(&self) -> usize;

    /// Pieces end at multiples of this many bytes, but for the last, provided that it is at most 16 MiB.
    fn granule(&self) -> usize {
        1
    }

    /// Takes the bytes that start at `offset`. An error ends the receive with that error.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;
}

/// Holds the bytes `start..start + filled` between the program's code and a transport. It grows as it is used, since
/// most data never passes through it.
#[derive(Default)]
struct Stage {
    bytes: Vec<u8>,
    start: usize,
    filled: usize,
}

impl Stage {
    /// At least one byte of room behind those that it holds, and at most `most`.
    fn room(&mut self, most: usize) -> Result<&mut [u8]> {
        if self.filled == self.bytes.len() {
            let growth = most.min(self.filled.max(STAGE));
            let refusal =
                |_| Error::new(ErrorKind::Exhausted, "no memory for data that is packed or unpacked");
            self.bytes.try_reserve(growth).map_err(refusal)?;
            self.bytes.resize(self.filled + growth, 0);
        }
        let room = &mut self.bytes[self.filled..];
        let length = room.len().min(most);
        Ok(&mut room[..length])
    }
}

pub(super) struct Packing<P: Pack> {
    source: Callbacks<P>,
    length: usize,
    stage: Stage,
}

impl<P: Pack> Packing<P> {
    pub fn new(source: P, length: usize) -> Self {
        Self { source: Callbacks::new(source), length, stage: Stage::default() }
    }

    fn is_staged(&self, offset: usize) -> bool {
        (self.stage.start..self.stage.start + self.stage.filled).contains(&offset)
    }
}

fn pack(source: &mut impl Pack, offset: usize, room: &mut [u8]) -> Result<usize> {
    let packed = source.pack(offset, room);
    if packed == 0 || packed > room.len() {
        let text =
            format!("`pack` reported {packed} bytes at offset {offset}, given room for {}", room.len());
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(packed)
}

impl<P: Pack> Layout for Packing<P> {
    fn read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize> {
        if !self.is_staged(offset) {
            if !callbacks::are_allowed() {
                return Ok(0);
            }
            (self.stage.start, self.stage.filled) = (offset, 0);
            self.stage.filled =
                pack(&mut *self.source, offset, self.stage.room(STAGE.min(self.length - offset))?)?;
        }
        Ok(take(&self.stage.bytes[offset - self.stage.start..self.stage.filled]))
    }

    fn copy_out(&mut self, offset: usize, to: &mut [u8]) -> Result<()> {
        // A packer that gives only whole elements can be held to an exact end only if that is the end of its data.
        if offset + to.len() < self.length || self.is_staged(offset) {
            return copy_out_by_runs(self, offset, to);
        }
        let mut done = 0;
        while done < to.len() {
            done += pack(&mut *self.source, offset + done, &mut to[done..])?;
        }
        Ok(())
    }

    fn pack_piece(&mut self, offset: usize, room: &mut [u8]) -> Result<usize> {
        let mut done = 0;
        // What is left of the room may be too little for an element.
        while done < room.len().div_ceil(2) {
            done += pack(&mut *self.source, offset + done, &mut room[done..])?;
        }
        Ok(done)
    }

    fn calls_back(&self) -> bool {
        true
    }
}

pub(super) struct Unpacking<U: Unpack> {
    target: Callbacks<U>,
    length: usize,
    /// The staged bytes are unpacked at each multiple of this, which is one of the granule.
    stride: usize,
    /// They may also be cut wherever the sender's `pack` has cut them.
    takes_senders_pieces: bool,
    stage: Stage,
}

impl<U: Unpack> Unpacking<U> {
    pub fn new(target: U, length: usize, takes_senders_pieces: bool) -> Self {
        let granule = Some(target.granule()).filter(|granule| (1..=MAX_GRANULE).contains(granule));
        Self {
            length,
            stride: STAGE.next_multiple_of(granule.unwrap_or(1)),
            takes_senders_pieces: takes_senders_pieces || granule == Some(1),
            target: Callbacks::new(target),
            stage: Stage::default(),
        }
    }
}

impl<U: Unpack> Layout for Unpacking<U> {
    fn write(&mut self, offset: usize, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<usize> {
        // Where the program's code may not run, the bytes pile up instead. They then always come in order.
        let is_cut = offset.is_multiple_of(self.stride) || offset != self.stage.start + self.stage.filled;
        if is_cut && callbacks::are_allowed() {
            self.finish()?;
        }
        if self.stage.filled == 0 {
            self.stage.start = offset;
        }
        let count = fill(self.stage.room((self.stride - offset % self.stride).min(self.length - offset))?);
        self.stage.filled += count;
        Ok(count)
    }

    fn unpack_piece(&mut self, offset: usize, bytes: &[u8], is_last: bool) -> Result<()> {
        if !((is_last || self.takes_senders_pieces) && callbacks::are_allowed()) {
            return self.copy_in(offset, bytes);
        }
        if self.stage.filled == 0 && !bytes.is_empty() {
            return self.target.unpack(offset, bytes);
        }
        self.copy_in(offset, bytes).and_then(|()| self.finish())
    }

    fn calls_back(&self) -> bool {
        true
    }

    fn finish(&mut self) -> Result<()> {
        match std::mem::take(&mut self.stage.filled) {
            0 => Ok(()),
            filled => self.target.unpack(self.stage.start, &self.stage.bytes[..filled]),
        }
    }
}
