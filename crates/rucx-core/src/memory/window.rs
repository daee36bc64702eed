//! A part of a region as the [`Buffer`] of a long put or get, which a link reads or fills over many progress calls.
//!
//! Links want slices. One is made of the region itself only where no access can race with it, and otherwise the
//! bytes pass through a bounce buffer.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::device::Staged;
use super::{Access, Denial, Region, racy};
use crate::Result;
use crate::buffer::{Buffer, Layout};

const BOUNCE_SIZE: usize = 128 << 10;

impl Region {
    /// Once the region is closed, a put fails at once. A get reads zeros, since its link may be in the middle of a
    /// body, and fails when it is finished.
    pub fn window(self: &Arc<Self>, address: u64, length: usize, wanted: Access) -> Result<Buffer, Denial> {
        let offset = self.extent.locate(address, length, wanted)?;
        if let Some(run) = &self.gpu {
            // SAFETY: the run is valid until the region is closed, which waits for the GPU.
            return Ok(unsafe { Staged::new([run.part(offset, length)], Some(self.clone())) }.into());
        }
        let (region, bounce) = (self.clone(), Vec::new());
        Ok(Buffer::with_layout(
            length,
            Window { region, start: offset, length, bounce, bounced: 0..0, padded: false },
        ))
    }

    /// Runs a `body` that makes a slice at `offset`, unless that could race with another access.
    fn with_exclusive<R>(
        &self,
        offset: usize,
        body: impl FnOnce(NonNull<u8>) -> R,
    ) -> Option<Result<R, Denial>> {
        let _guard =
            if self.may_race.load(Relaxed) { self.lock.try_exclusive()? } else { self.lock.shared() };
        Some(self.is_open().then(|| body(self.pointer(offset))).ok_or(Denial::Unknown))
    }
}

struct Window {
    region: Arc<Region>,
    /// The offset in the region.
    start: usize,
    length: usize,
    bounce: Vec<u8>,
    /// The bytes of a get that `bounce` holds.
    bounced: Range<usize>,
    /// A get has read zeros in place of a closed region's bytes.
    padded: bool,
}

impl Window {
    fn try_read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize, Denial> {
        let left = self.length - offset;
        if !self.bounced.contains(&offset) {
            // SAFETY: the bytes are inside the region, which is open, and no other thread writes them meanwhile.
            let in_place = |start: NonNull<u8>| take(unsafe { slice::from_raw_parts(start.as_ptr(), left) });
            if let Some(taken) = self.region.with_exclusive(self.start + offset, in_place) {
                return taken;
            }
            self.bounced = 0..0;
            self.bounce.resize(left.min(BOUNCE_SIZE), 0);
            self.region.get(self.region.extent.address + (self.start + offset) as u64, &mut self.bounce)?;
            self.bounced = offset..offset + self.bounce.len();
        }
        Ok(take(&self.bounce[offset - self.bounced.start..]))
    }
}

impl Layout for Window {
    fn finish(&mut self) -> Result<()> {
        if self.padded { Err(Denial::Unknown.into()) } else { Ok(()) }
    }

    fn read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize> {
        let taken = self.try_read(offset, take);
        self.padded |= taken.is_err();
        Ok(taken.unwrap_or_else(|_| take(&[0; 4096])))
    }

    fn write(&mut self, offset: usize, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<usize> {
        let left = self.length - offset;
        // SAFETY: the bytes are inside the region, which is open, and no other thread uses them meanwhile.
        let in_place = |start: NonNull<u8>| fill(unsafe { slice::from_raw_parts_mut(start.as_ptr(), left) });
        if let Some(filled) = self.region.with_exclusive(self.start + offset, in_place) {
            return Ok(filled?);
        }
        // The caller takes an error to mean that `fill` has not run, so it must not.
        Ok(self.region.with_pointer(self.start + offset, |start| {
            self.bounce.resize(left.min(BOUNCE_SIZE), 0);
            let filled = fill(&mut self.bounce);
            // SAFETY: the bytes are inside the region, which is open, and of which no slice exists.
            unsafe { racy::copy(start.as_ptr(), self.bounce.as_ptr(), self.bounce[..filled].len()) };
            filled
        })?)
    }
}
