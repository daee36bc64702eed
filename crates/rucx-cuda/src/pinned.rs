//! Pinned host memory, which the GPU copies to and from without the CPU: a fixed number of equal chunks.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::driver::{PORTABLE, call};
use crate::{Context, Result};

/// Up to 64 chunks, pinned all at once, since pinning is slow and may stall the GPU.
pub struct Pool(Arc<Block>);

struct Block {
    context: Context,
    address: u64,
    chunk_size: usize,
    /// One bit for each chunk that is not taken.
    free: AtomicU64,
}

/// The sole use of one chunk, until it is dropped.
pub struct Chunk {
    block: Arc<Block>,
    index: u32,
}

impl Pool {
    /// Pins `count` chunks. They last as long as `context`.
    pub fn new(context: &Context, count: u32, chunk_size: usize) -> Result<Self> {
        assert!((1..=u64::BITS).contains(&count));
        let (mut address, size) = (ptr::null_mut(), chunk_size.saturating_mul(count as usize));
        // SAFETY: writes one pointer.
        context.run(|driver| unsafe { call!(driver, cuMemHostAlloc(&mut address, size, PORTABLE)) })?;
        let free = AtomicU64::new(u64::MAX >> (u64::BITS - count));
        Ok(Self(Arc::new(Block { context: context.clone(), address: address as u64, chunk_size, free })))
    }

    /// How many chunks are not taken.
    pub fn available(&self) -> usize {
        self.0.free.load(Relaxed).count_ones() as usize
    }

    /// A chunk, unless all are taken.
    pub fn take(&mut self) -> Option<Chunk> {
        // Acquires what the chunk's last user did before the release in `Chunk::drop`.
        let index = self.0.free.load(Acquire).trailing_zeros();
        self.0.free.fetch_and(!1u64.checked_shl(index)?, Relaxed);
        Some(Chunk { block: self.0.clone(), index })
    }
}

impl Chunk {
    /// Its first byte.
    pub fn address(&self) -> u64 {
        self.block.address + u64::from(self.index) * self.block.chunk_size as u64
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.block.free.fetch_or(1 << self.index, Release);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: frees our own allocation, of which no chunk is left.
        self.context.clean_up(|driver| unsafe { call!(driver, cuMemFreeHost(self.address as *mut _)) });
    }
}
