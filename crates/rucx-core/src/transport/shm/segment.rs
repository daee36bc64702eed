//! The memory that the two ends of a link share: a half for each direction.
//!
//! A half is a few control words, a ring, and the tickets of large messages. Only pages that are
//! touched cost anything, and a quiet link touches the first of each half.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use crate::Result;
use crate::sys::fork::Descriptor;
use crate::sys::process::List;
use crate::sys::shared::{SharedMemory, create_file};
use crate::sys::sync::AtomicU64;

/// How far the reader has come. Each of these words has a pair of cache lines to itself.
const CONSUMED: usize = 0;
/// The stamp of the last record that the reader has taken from the reply slot. The writer looks only after a hang-up.
const REPLY_SLOT_TAKEN: usize = CONSUMED + 8;
/// How the reader learns of new records.
const LISTENING: usize = 128;
/// The reader's count of closed regions, or 0 if the writer may not copy from its memory.
const EPOCH: usize = LISTENING + 8;
/// Not 0 once the reader has decided on that.
const DECIDED: usize = EPOCH + 8;
/// What the writer's cross-memory call is for, or 0, and the thread that makes it.
const VISITING: usize = 256;
const VISITOR: usize = VISITING + 8;
/// The region that the writer's GPU is copying to or from, or 0.
const GPU_VISIT: usize = VISITOR + 8;
const NEAR_TICKETS: Range<usize> = GPU_VISIT + 8..REPLY_SLOT.start;
/// The cache lines that the two ends write in turn. Only those of the dialler's half are used.
pub(super) const REPLY_SLOT: Range<usize> = 384..RING.start;
pub(super) const RING: Range<usize> = 1024..2 << 20;
const HALF: usize = RING.end + (64 << 10);
pub(super) const LINE: usize = 64;
pub(super) const TICKETS: usize = 4096;
/// The reader's side of the writer's cross-memory call.
const LIST: usize = RING.end + TICKETS * 8;

/// Which half an end writes.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Dialer,
    Acceptor,
}

pub(crate) struct Segment(Arc<SharedMemory>);

impl Segment {
    pub fn create() -> Result<(Self, Descriptor)> {
        let file = create_file("rucx-link", 2 * HALF)?;
        Ok((Self::map(&file)?, file))
    }

    pub fn map(file: impl AsFd) -> Result<Self> {
        Ok(Self(Arc::new(SharedMemory::map(file, 0..2 * HALF)?)))
    }

    /// A segment for links within one worker.
    pub(super) fn private() -> Result<Self> {
        Ok(Self(Arc::new(SharedMemory::private(2 * HALF)?)))
    }

    /// The half that `side` writes, and the one that it reads.
    pub(super) fn halves(&self, side: Side) -> (Half, Half) {
        // SAFETY: both offsets are inside the mapping.
        let half = |base| Half { start: unsafe { self.0.start().add(base) }, base, memory: self.0.clone() };
        match side {
            Side::Dialer => (half(0), half(HALF)),
            Side::Acceptor => (half(HALF), half(0)),
        }
    }
}

/// A record that the store to its header will publish.
pub(super) struct Draft<'a> {
    pub header: &'a AtomicU64,
    pub room: &'a mut [u8],
}

#[derive(Clone)]
pub(super) struct Half {
    start: NonNull<u8>,
    base: usize,
    memory: Arc<SharedMemory>,
}

// SAFETY: `start` leads into the mapping, which the half keeps alive and which is shared by nature.
unsafe impl Send for Half {}
// SAFETY: as above.
unsafe impl Sync for Half {}

impl Half {
    /// The word at an offset within the ring. It needs no check to stay inside the half.
    #[inline(always)]
    pub fn ring_word(&self, offset: usize) -> &AtomicU64 {
        self.word(offset % RING.end)
    }

    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < HALF);
        // SAFETY: the word is aligned and inside the half.
        unsafe { self.start.add(offset & !7).cast().as_ref() }
    }

    /// A published record's bytes. A faulty peer could change them, so readers look at each once.
    #[inline(always)]
    pub fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        let offset = offset % RING.end;
        assert!(length <= HALF - RING.end);
        // SAFETY: the bytes are inside the half, and any values of them are valid.
        unsafe { slice::from_raw_parts(self.start.add(offset).as_ptr(), length) }
    }

    /// A record with its header at `offset` and its bytes at `start`.
    #[inline(always)]
    pub fn draft(&mut self, offset: usize, start: usize, length: usize) -> Draft<'_> {
        assert!(length <= HALF - RING.end);
        debug_assert!(offset + 8 <= start && start <= RING.end);
        // SAFETY: the room is inside the half, and the ring's one writer has it until it publishes.
        let room = unsafe { slice::from_raw_parts_mut(self.start.add(start % RING.end).as_ptr(), length) };
        Draft { header: self.ring_word(offset), room }
    }

    /// Has this core take the cache lines of some bytes over, to write them.
    #[inline(always)]
    pub fn prefetch_to_write(&self, offset: usize, length: usize) {
        self.each_line(offset, length, |_line| {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch has no effect that a program could see, whatever the address.
            unsafe {
                std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags))
            };
        });
    }

    /// Has this core fetch the cache lines of some bytes, to read them.
    #[inline(always)]
    pub fn prefetch(&self, offset: usize, length: usize) {
        self.each_line(offset, length, |_line| {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            unsafe {
                std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, readonly, preserves_flags))
            };
        });
    }

    #[inline(always)]
    fn each_line(&self, offset: usize, length: usize, visit: impl Fn(*const u8)) {
        let first = self.start.as_ptr().wrapping_add(offset);
        visit(first);
        let mut done = LINE;
        while done < length {
            visit(first.wrapping_add(done));
            done += LINE;
        }
    }

    #[inline(always)]
    pub fn consumed(&self) -> &AtomicU64 {
        self.word(CONSUMED)
    }

    #[inline(always)]
    pub fn reply_slot_taken(&self) -> &AtomicU64 {
        self.word(REPLY_SLOT_TAKEN)
    }

    #[inline(always)]
    pub fn listening(&self) -> &AtomicU64 {
        self.word(LISTENING)
    }

    pub fn decided(&self) -> &AtomicU64 {
        self.word(DECIDED)
    }

    pub fn epoch(&self) -> &AtomicU64 {
        self.word(EPOCH)
    }

    pub fn visiting(&self) -> &AtomicU64 {
        self.word(VISITING)
    }

    pub fn visitor(&self) -> &AtomicU64 {
        self.word(VISITOR)
    }

    pub fn gpu_visit(&self) -> &AtomicU64 {
        self.word(GPU_VISIT)
    }

    pub fn list(&self) -> List<'_> {
        const { assert!(LIST + 4096 <= HALF) };
        // SAFETY: the words are aligned, and less than a page, which is inside the half.
        List(unsafe { self.start.add(LIST).cast().as_ref() })
    }

    /// The word of a ticket below [`TICKETS`]. The first few lie in the page that is in use anyway.
    pub fn ticket(&self, index: usize) -> &AtomicU64 {
        let near = NEAR_TICKETS.start + index * 8;
        self.word(if NEAR_TICKETS.contains(&near) { near } else { RING.end + index * 8 })
    }

    /// Whether the dialler writes this half.
    pub fn is_first(&self) -> bool {
        self.base == 0
    }

    pub fn discard(&self, pages: Range<usize>) {
        self.memory.discard(self.base + pages.start..self.base + pages.end);
    }
}
