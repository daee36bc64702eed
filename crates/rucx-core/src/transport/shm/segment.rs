//! The memory that the two ends of a link share: a half for each direction.
//!
//! A half is a few control words, a ring, and a word for each large message in flight. Only pages that are
//! touched cost anything, and a quiet link touches the first of each half.
#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::Result;
use crate::sys::fork::Descriptor;
use crate::sys::process::List;
use crate::sys::shared::{SharedMemory, create_file};
use crate::sys::sync::AtomicU64;

/// The words at the start of a half. Those that change often have a pair of cache lines to themselves, since
/// processors fetch lines in pairs.
#[repr(C)]
pub(crate) struct Control {
    /// How far the reader has come.
    pub consumed: AtomicU64,
    /// The stamp of the last record that the reader has taken from the reply slot. It is read only after a hang-up.
    pub reply_slot_taken: AtomicU64,
    _first_gap: [AtomicU64; 14],
    /// How the reader learns of new records.
    pub listening: AtomicU64,
    /// The reader's count of closed regions, or 0 if the writer may not copy from its memory.
    pub epoch: AtomicU64,
    /// Not 0 once the reader has decided on that.
    pub decided: AtomicU64,
    /// The reader's doorbell slot plus one, once its worker has the link.
    pub slot: AtomicU64,
    /// Not 0 once the writer has closed the link, and has made its last copy.
    pub closed: AtomicU64,
    _second_gap: [AtomicU64; 11],
    /// What the writer's cross-memory call is for, or 0, and the thread that makes it.
    pub call_subject: AtomicU64,
    pub call_thread: AtomicU64,
    _third_gap: AtomicU64,
    /// The words of the first transfers lie in the page that is in use anyway.
    first_transfers: [AtomicU64; 13],
}

const _: () = assert!(size_of::<Control>() == REPLY_SLOT.start);
/// The cache line that the two ends write in turn. Only that of the connecting side's half is used.
pub(super) const REPLY_SLOT: Range<usize> = 384..384 + LINE;
pub(super) const RING: Range<usize> = 512..2 << 20;
const HALF: usize = RING.end + (64 << 10);
pub(super) const LINE: usize = 64;
pub(super) const TRANSFERS: usize = 4096;
/// The reader's side of the writer's cross-memory call.
const LIST: usize = RING.end + TRANSFERS * 8;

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

    /// Closes the link for a side that never had it.
    pub fn abandon(&self, side: Side) {
        self.halves(side).0.closed.store(1, SeqCst);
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
pub(crate) struct Draft<'a> {
    pub header: &'a AtomicU64,
    pub room: &'a mut [u8],
}

#[derive(Clone)]
pub(crate) struct Half {
    start: NonNull<u8>,
    base: usize,
    memory: Arc<SharedMemory>,
}

// SAFETY: `start` leads into the mapping, which the half keeps alive and which is shared by nature.
unsafe impl Send for Half {}
// SAFETY: as above.
unsafe impl Sync for Half {}

impl Deref for Half {
    type Target = Control;

    #[inline]
    fn deref(&self) -> &Control {
        // SAFETY: a half starts a page and is longer than its control words, which are all atomic.
        unsafe { self.start.cast().as_ref() }
    }
}

impl Half {
    /// The word at an offset within the ring. It needs no check to stay inside the half.
    #[inline]
    pub fn ring_word(&self, offset: usize) -> &AtomicU64 {
        self.word(offset % RING.end)
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < HALF);
        // SAFETY: the word is aligned and inside the half.
        unsafe { self.start.add(offset & !7).cast().as_ref() }
    }

    /// A published record's bytes. A faulty peer could change them, so readers look at each once.
    #[inline]
    pub fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        let offset = offset % RING.end;
        assert!(length <= HALF - RING.end);
        // SAFETY: the bytes are inside the half, and any values of them are valid.
        unsafe { slice::from_raw_parts(self.start.add(offset).as_ptr(), length) }
    }

    /// A record with its header at `offset` and its bytes at `start`.
    #[inline]
    pub fn draft(&mut self, offset: usize, start: usize, length: usize) -> Draft<'_> {
        assert!(length <= HALF - RING.end);
        debug_assert!(offset + 8 <= start && start <= RING.end);
        // SAFETY: the room is inside the half, and the ring's one writer has it until it publishes.
        let room = unsafe { slice::from_raw_parts_mut(self.start.add(start % RING.end).as_ptr(), length) };
        Draft { header: self.ring_word(offset), room }
    }

    /// Has this core fetch the cache lines of some bytes, and with `FOR_WRITING` take them over.
    #[inline]
    pub fn prefetch<const FOR_WRITING: bool>(&self, offset: usize, length: usize) {
        let mut done = 0;
        loop {
            let _line = self.start.as_ptr().wrapping_add(offset + done);
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch has no effect that a program could see, whatever the address.
            unsafe {
                if FOR_WRITING {
                    std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
                } else {
                    std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
                }
            }
            done += LINE;
            if done >= length {
                break;
            }
        }
    }

    pub fn list(&self) -> List<'_> {
        const { assert!(LIST + 4096 <= HALF) };
        // SAFETY: the words are aligned, and less than a page, which is inside the half.
        List(unsafe { self.start.add(LIST).cast().as_ref() })
    }

    /// The word of a transfer below [`TRANSFERS`].
    pub fn transfer_word(&self, index: usize) -> &AtomicU64 {
        self.first_transfers.get(index).unwrap_or_else(|| self.word(RING.end + index * 8))
    }

    /// Whether the connecting side writes this half.
    pub fn is_first(&self) -> bool {
        self.base == 0
    }

    pub fn discard(&self, pages: Range<usize>) {
        self.memory.discard(self.base + pages.start..self.base + pages.end);
    }
}
