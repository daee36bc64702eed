//! A neighbour's allocated region, mapped here, so that an access is a load or a store.
//!
//! The mapping outlives the region. An access that races with the region's closing lands in pages
//! that the target no longer has, and later ones see the closed sign.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Access, Atomic, Extent, racy};
use crate::sys::shared::SharedMemory;
use crate::sys::sync::AtomicU64;

/// An allocated region's file: the data, then a page that holds the region's id while it is open.
pub(super) struct FileLayout {
    pub data: Range<usize>,
    pub sign: Range<usize>,
}

impl FileLayout {
    pub fn of(length: usize) -> Option<Self> {
        let page = rustix::param::page_size();
        let end = length.max(1).checked_next_multiple_of(page)?;
        Some(Self { data: 0..end, sign: end..end.checked_add(page)? })
    }
}

#[derive(Clone)]
pub(crate) struct View {
    start: NonNull<u8>,
    sign: NonNull<AtomicU64>,
    extent: Extent,
    _memory: Arc<SharedMemory>,
}

// SAFETY: the pointers lead into the mapping, which the view keeps alive and which is shared by nature.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    pub fn map(file: impl AsFd, extent: Extent) -> Option<Self> {
        let layout = FileLayout::of(extent.length)?;
        let memory = match extent.access {
            Access::ReadWrite => SharedMemory::map(file, 0..layout.sign.end),
            Access::ReadOnly => SharedMemory::map_to_read(file, 0..layout.sign.end),
            Access::WriteOnly | Access::None => return None,
        };
        let memory = Arc::new(memory.ok()?);
        let view = Self {
            start: memory.start(),
            sign: memory.word(layout.sign.start).into(),
            extent,
            _memory: memory,
        };
        (view.is_open() && extent.address.is_multiple_of(8)).then_some(view)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        // SAFETY: the sign is inside the mapping.
        unsafe { self.sign.as_ref() }.load(Relaxed) == self.extent.id
    }

    #[inline(always)]
    fn locate(&self, address: u64, length: usize, wanted: Access) -> Option<NonNull<u8>> {
        let offset = self.extent.locate(address, length, wanted).ok()?;
        // SAFETY: the extent is inside the mapping.
        self.is_open().then(|| unsafe { self.start.add(offset) })
    }

    /// Returns whether the put was allowed.
    #[inline(always)]
    pub fn put(&self, address: u64, bytes: &[u8]) -> bool {
        let Some(place) = self.locate(address, bytes.len(), Access::WriteOnly) else { return false };
        // SAFETY: the bytes are inside the mapping, to which nothing here holds a reference.
        unsafe { racy::copy(place.as_ptr(), bytes.as_ptr(), bytes.len()) };
        true
    }

    /// Returns whether the get was allowed.
    #[inline(always)]
    pub fn get(&self, address: u64, room: &mut [u8]) -> bool {
        let Some(place) = self.locate(address, room.len(), Access::ReadOnly) else { return false };
        // SAFETY: as in `put`.
        unsafe { racy::copy(room.as_mut_ptr(), place.as_ptr(), room.len()) };
        true
    }

    /// Returns the old value, if the atomic was allowed.
    #[inline(always)]
    pub fn atomic(&self, address: u64, atomic: Atomic) -> Option<u64> {
        let offset = atomic.locate(&self.extent, address).ok()?;
        // SAFETY: the word is inside the mapping, and aligned here as it is at the target.
        self.is_open().then(|| unsafe { atomic.apply(self.start.add(offset)) })
    }
}
