//! Memory of our own for messages that have no receive yet, and the pool that recycles it.

use std::ops::{Deref, DerefMut};

use zerocopy::FromZeros;

use super::copy;
use super::headroom::Margin;
use crate::{Error, ErrorKind, Result};

const SMALLEST: usize = 64;
const LARGEST: usize = 1 << 20;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;
/// The most that a pool keeps for reuse.
const IDLE_LIMIT: usize = 8 << 20;
/// What a block costs beyond its capacity: its record, and its entry in a queue.
const OVERHEAD: usize = 128;

/// Received bytes. They stay at one address for as long as the block lives.
pub struct Block(Box<Storage>);

struct Storage {
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
    /// An active message's header follows its data.
    header_length: usize,
}

impl Block {
    /// The header that came with an active message.
    pub fn header(&self) -> &[u8] {
        &self.0.bytes[self.0.end..][..self.0.header_length]
    }

    /// The memory that keeping this block costs.
    pub fn footprint(&self) -> usize {
        self.0.bytes.len() + OVERHEAD
    }

    /// Drops the first `count` bytes.
    pub(crate) fn consume(&mut self, count: usize) {
        self.0.start += count;
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0.bytes[self.0.start..self.0.end]
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0.bytes[self.0.start..self.0.end]
    }
}

/// Spare blocks, by size in powers of two.
#[derive(Default)]
pub(crate) struct Pool {
    spare: [Vec<Block>; CLASSES],
    idle_bytes: usize,
    margin: Margin,
}

impl Pool {
    /// A block of `length` bytes with unspecified contents.
    #[inline]
    pub fn take(&mut self, length: usize) -> Result<Block> {
        self.take_aligned(length, 1, &[])
    }

    #[inline]
    pub fn copy_of(&mut self, bytes: &[u8]) -> Result<Block> {
        let mut block = self.take(bytes.len())?;
        copy(&mut block, bytes);
        Ok(block)
    }

    /// A block that starts at a multiple of `alignment`, a power of two, and carries `header`.
    #[inline]
    pub fn take_aligned(&mut self, length: usize, alignment: usize, header: &[u8]) -> Result<Block> {
        let needed = length.saturating_add(alignment - 1 + header.len());
        let mut block = match class_of(needed).and_then(|class| self.spare[class].pop()) {
            Some(block) => {
                self.idle_bytes -= block.footprint();
                block
            }
            None => allocate(needed, &mut self.margin)?,
        };
        let storage = &mut *block.0;
        storage.start = storage.bytes.as_ptr().addr().wrapping_neg() & (alignment - 1);
        storage.end = storage.start + length;
        storage.header_length = header.len();
        if !header.is_empty() {
            storage.bytes[storage.end..][..header.len()].copy_from_slice(header);
        }
        Ok(block)
    }

    #[inline]
    pub fn recycle(&mut self, block: Block) {
        if let Some(class) = class_of(block.0.bytes.len())
            && self.idle_bytes < IDLE_LIMIT
        {
            self.idle_bytes += block.footprint();
            self.spare[class].push(block);
        }
    }
}

#[inline]
fn class_of(capacity: usize) -> Option<usize> {
    (capacity <= LARGEST).then(|| (capacity.saturating_sub(1) / SMALLEST * 2 + 1).ilog2() as usize)
}

#[cold]
fn allocate(needed: usize, margin: &mut Margin) -> Result<Block> {
    let capacity = class_of(needed).map_or(needed, |class| SMALLEST << class);
    let exhausted = || {
        let text = format!("no memory for a message of {needed} bytes; check `ulimit -v` and MAX_UNEXPECTED");
        Error::new(ErrorKind::Exhausted, text)
    };
    if !margin.admits(capacity.saturating_add(OVERHEAD)) {
        return Err(exhausted());
    }
    let bytes = <[u8]>::new_box_zeroed_with_elems(capacity).map_err(|_| exhausted())?;
    Ok(Block(Box::new(Storage { bytes, start: 0, end: 0, header_length: 0 })))
}
