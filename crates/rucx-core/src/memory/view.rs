//! A same-host peer's allocated region, mapped here, so that an access is a load or a store.
//!
//! The mapping outlives the region. An access that races with the region's closing lands in pages
//! that the target no longer has, and later ones see that its marker has gone.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::status::{OpenMarker, StatusPage};
use super::{Access, Atomic, Extent, racy};
use crate::sys::shared::SharedMemory;
use crate::sys::sync::AtomicU64;

/// The length of an allocated region's file.
pub(crate) fn file_length(length: usize) -> Option<usize> {
    length.max(1).checked_next_multiple_of(rustix::param::page_size())
}

#[derive(Clone)]
pub(crate) struct View {
    start: NonNull<u8>,
    marker: NonNull<AtomicU64>,
    /// What the marker holds while the region is open.
    open: u64,
    extent: Extent,
    _memory: Arc<[SharedMemory; 2]>,
}

// SAFETY: the pointers lead into the mappings, which the view keeps alive and which are shared by nature.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// Maps the region's file, and its owner's status page.
    pub fn map(file: impl AsFd, status: impl AsFd, extent: Extent) -> Option<Self> {
        let (whole, status) = (0..file_length(extent.length)?, StatusPage::map(status).ok()?);
        let marker = OpenMarker::find(&status, extent.id)?;
        let memory = match extent.access {
            Access::ReadWrite => SharedMemory::map(file, whole).ok()?,
            Access::ReadOnly => SharedMemory::map_to_read(file, whole).ok()?,
            Access::WriteOnly | Access::None => return None,
        };
        extent.address.is_multiple_of(8).then(|| Self {
            start: memory.start(),
            marker: status.word(marker.offset).into(),
            open: marker.value,
            extent,
            _memory: Arc::new([memory, status]),
        })
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        // SAFETY: the marker is inside the status page.
        unsafe { self.marker.as_ref() }.load(Relaxed) == self.open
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
