//! Atomic updates. Whoever applies one, initiator or target, uses the processor's own instructions.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::{Access, Denial, Extent};

/// What an atomic does to a word with its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Adds it, wrapping around.
    Add,
    /// Keeps the bits that it has too.
    And,
    /// Sets its bits.
    Or,
    /// Flips its bits.
    Xor,
    /// Stores it.
    Swap,
    /// Stores it if the word is as expected.
    CompareSwap {
        /// The value that the word must have.
        expected: u64,
    },
}

/// The size of an atomic's word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// Four bytes.
    Bits32 = 4,
    /// Eight bytes.
    Bits64 = 8,
}

/// One atomic update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    /// What to do.
    pub op: AtomicOp,
    /// With what.
    pub operand: u64,
    /// To how large a word.
    pub width: Width,
    /// Whether the initiator wants the old value.
    pub fetch: bool,
}

macro_rules! apply {
    ($atomic:ident, $word:expr, $integer:ty) => {{
        let (word, operand) = ($word, $atomic.operand as $integer);
        u64::from(match $atomic.op {
            AtomicOp::Add => word.fetch_add(operand, SeqCst),
            AtomicOp::And => word.fetch_and(operand, SeqCst),
            AtomicOp::Or => word.fetch_or(operand, SeqCst),
            AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
            AtomicOp::Swap => word.swap(operand, SeqCst),
            AtomicOp::CompareSwap { expected } => {
                word.compare_exchange(expected as $integer, operand, SeqCst, SeqCst).unwrap_or_else(|old| old)
            }
        })
    }};
}

impl Atomic {
    /// The offset of its word in a region, if it may be applied there.
    #[inline(always)]
    pub(crate) fn locate(&self, extent: &Extent, address: u64) -> Result<usize, Denial> {
        let offset = extent.locate(address, self.width as usize, Access::ReadWrite)?;
        (address & (self.width as u64 - 1) == 0).then_some(offset).ok_or(Denial::Misaligned)
    }

    /// Returns the old value.
    ///
    /// # Safety
    /// `word` is aligned, and valid for the atomic's width.
    #[inline(always)]
    pub(crate) unsafe fn apply(self, word: NonNull<u8>) -> u64 {
        match self.width {
            // SAFETY: by the caller's promise.
            Width::Bits32 => apply!(self, unsafe { word.cast::<AtomicU32>().as_ref() }, u32),
            // SAFETY: by the caller's promise.
            Width::Bits64 => apply!(self, unsafe { word.cast::<AtomicU64>().as_ref() }, u64),
        }
    }
}
