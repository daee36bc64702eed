//! Data that is scattered over several runs, or that the caller packs and unpacks itself.

use super::callbacks::{self, Callbacks};
use super::{Buffer, Layout};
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

pub(super) struct Pieces {
    runs: Vec<Buffer>,
    /// The offset of each run.
    starts: Vec<usize>,
}

impl Pieces {
    pub fn new(runs: Vec<Buffer>) -> Self {
        let starts = runs.iter().scan(0, |next, run| Some(std::mem::replace(next, *next + run.len())));
        Self { starts: starts.collect(), runs }
    }

    fn locate(&mut self, offset: usize) -> (&mut Buffer, usize) {
        let index = self.starts.partition_point(|&start| start <= offset) - 1;
        (&mut self.runs[index], offset - self.starts[index])
    }
}

impl Layout for Pieces {
    fn read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize> {
        let (run, offset) = self.locate(offset);
        run.read(offset, run.len(), take)
    }

    fn write(&mut self, offset: usize, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<usize> {
        let (run, offset) = self.locate(offset);
        run.write(offset, run.len(), fill)
    }
}

/// Holds the bytes `start..start + filled` between the caller's code and a transport.
struct Stage {
    bytes: Vec<u8>,
    start: usize,
    filled: usize,
}

impl Stage {
    fn new(total: usize, granule: usize) -> Self {
        let size = STAGE.next_multiple_of(if (1..=MAX_GRANULE).contains(&granule) { granule } else { 1 });
        Self { bytes: vec![0; total.min(size)], start: 0, filled: 0 }
    }

    /// Doubles, so that it still ends at a multiple of the granule.
    fn grow(&mut self) -> Result<()> {
        let refusal =
            |_| Error::new(ErrorKind::Exhausted, "no memory for a message that waits to be unpacked");
        self.bytes.try_reserve_exact(self.bytes.len()).map_err(refusal)?;
        self.bytes.resize(2 * self.bytes.len(), 0);
        Ok(())
    }
}

pub(super) struct Packing<P: Pack> {
    source: Callbacks<P>,
    length: usize,
    stage: Stage,
}

impl<P: Pack> Packing<P> {
    pub fn new(source: P) -> Self {
        let length = source.packed_length();
        Self { source: Callbacks::new(source), length, stage: Stage::new(length, 1) }
    }
}

impl<P: Pack> Layout for Packing<P> {
    fn read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize> {
        let stage = &mut self.stage;
        if !(stage.start..stage.start + stage.filled).contains(&offset) {
            if !callbacks::are_allowed() {
                return Ok(0);
            }
            let room = stage.bytes.len().min(self.length - offset);
            let packed = self.source.pack(offset, &mut stage.bytes[..room]);
            if packed == 0 || packed > room {
                let text =
                    format!("`pack` reported {packed} bytes at offset {offset}, given room for {room}");
                return Err(Error::new(ErrorKind::InvalidInput, text));
            }
            (stage.start, stage.filled) = (offset, packed);
        }
        Ok(take(&stage.bytes[offset - stage.start..stage.filled]))
    }

    fn calls_back(&self) -> bool {
        true
    }
}

pub(super) struct Unpacking<U: Unpack> {
    target: Callbacks<U>,
    stage: Stage,
}

impl<U: Unpack> Unpacking<U> {
    pub fn new(target: U) -> Self {
        Self { stage: Stage::new(target.capacity(), target.granule()), target: Callbacks::new(target) }
    }
}

impl<U: Unpack> Layout for Unpacking<U> {
    fn write(&mut self, offset: usize, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<usize> {
        let is_full = self.stage.filled == self.stage.bytes.len();
        if is_full && !callbacks::are_allowed() {
            self.stage.grow()?;
        } else if is_full || offset != self.stage.start + self.stage.filled {
            self.finish()?;
            self.stage.start = offset;
        }
        let count = fill(&mut self.stage.bytes[self.stage.filled..]);
        self.stage.filled += count;
        Ok(count)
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
