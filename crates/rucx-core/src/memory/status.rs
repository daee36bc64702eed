//! A context's status page: what all its same-host peers rely on, and so what none of them may write.
//!
//! It holds the [liveness futex](crate::sys::liveness), and a marker for each open region that same-host peers can map.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::Result;
use crate::sys::fork::Descriptor;
use crate::sys::shared::{SharedMemory, create_unsealed, seal};

const BYTES: usize = 4096;
const FIRST_MARKER: usize = 64;

pub(crate) struct StatusPage {
    pub memory: Arc<SharedMemory>,
    pub file: Descriptor,
}

impl StatusPage {
    pub(crate) fn new() -> Result<Self> {
        let file = create_unsealed("rucx-status", BYTES)?;
        let memory = Arc::new(SharedMemory::map(&file, 0..BYTES)?);
        // A kernel that is too old to protect the page can still share it.
        seal(&file, false).or_else(|_| seal(&file, true))?;
        Ok(Self { memory, file })
    }

    /// Maps a same-host peer's page.
    pub fn map(file: impl AsFd) -> Result<SharedMemory> {
        SharedMemory::map_to_read(file, 0..BYTES)
    }
}

/// A word that says that a region is open, for as long as it has this value.
pub(crate) struct OpenMarker {
    pub offset: usize,
    pub value: u64,
}

impl OpenMarker {
    /// Every same-host peer sees the page, and a region's id is its secret.
    fn value(region: u64) -> u64 {
        let mut value = [0; 8];
        blake3::Hasher::new().update(&region.to_le_bytes()).finalize_xof().fill(&mut value);
        u64::from_le_bytes(value).max(1)
    }

    fn search(region: u64, mut fits: impl FnMut(&Self) -> bool) -> Option<Self> {
        let value = Self::value(region);
        (FIRST_MARKER..BYTES).step_by(8).map(|offset| Self { offset, value }).find(|marker| fits(marker))
    }

    /// Puts a region's marker on our own page, if that has room.
    pub fn insert(page: &SharedMemory, region: u64) -> Option<Self> {
        Self::search(region, |marker| {
            page.word(marker.offset).compare_exchange(0, marker.value, SeqCst, Relaxed).is_ok()
        })
    }

    pub fn find(page: &SharedMemory, region: u64) -> Option<Self> {
        Self::search(region, |marker| page.word(marker.offset).load(Relaxed) == marker.value)
    }

    pub fn remove(self, page: &SharedMemory) {
        page.word(self.offset).store(0, SeqCst);
    }
}
