//! Parts of a region as the [`Buffer`] of a long put or get, which a link reads or fills over many progress calls.
//!
//! Links want slices. One is made of the region itself only where no access can race with it, and otherwise the
//! bytes pass through a bounce buffer.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::device::Staged;
use super::{Access, Denial, Region, racy};
use crate::Result;
use crate::buffer::{Buffer, Layout, VisitRuns};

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
        Ok(self.host_window(Runs::One(offset), length))
    }

    /// Likewise, several blocks of host memory taken as one. Each is an address and a length.
    pub fn window_on_blocks(
        self: &Arc<Self>,
        blocks: impl Iterator<Item = (u64, usize)>,
        wanted: Access,
    ) -> Result<Buffer, Denial> {
        if self.gpu.is_some() {
            return Err(Denial::OnGpu);
        }
        let (mut runs, mut total, mut end) = (Vec::new(), 0_usize, None);
        for (address, length) in blocks.filter(|&(_, length)| length > 0) {
            let start = self.extent.locate(address, length, wanted)?;
            if end.replace(start + length) != Some(start) {
                runs.push(Run { offset: total, start });
            }
            total = total.checked_add(length).ok_or(Denial::OutOfBounds)?;
        }
        Ok(self.host_window(Runs::Many(runs), total))
    }

    fn host_window(self: &Arc<Self>, runs: Runs, length: usize) -> Buffer {
        let (region, bounce) = (self.clone(), Vec::new());
        Buffer::with_layout(length, Window { region, runs, length, bounce, bounced: 0..0, padded: false })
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

impl Buffer {
    /// Whether it is a part of a region's host memory, whose lock it takes while it is read or written.
    pub(crate) fn is_window(&mut self) -> bool {
        self.layout::<Window>().is_some()
    }
}

/// Where a window's bytes are.
enum Runs {
    /// From this offset in the region on.
    One(usize),
    Many(Vec<Run>),
}

/// The window's bytes from `offset` up to the next run's are at `start` in the region.
struct Run {
    offset: usize,
    start: usize,
}

struct Window {
    region: Arc<Region>,
    runs: Runs,
    length: usize,
    bounce: Vec<u8>,
    /// The bytes of a get that `bounce` holds.
    bounced: Range<usize>,
    /// A get has read zeros in place of a closed region's bytes.
    padded: bool,
}

impl Window {
    /// The rest of the run that has `offset`: where it is in the region, and its length.
    fn locate(&self, offset: usize) -> (usize, usize) {
        match &self.runs {
            Runs::One(start) => (start + offset, self.length - offset),
            Runs::Many(runs) => {
                let next = runs.partition_point(|run| run.offset <= offset);
                let (run, end) = (&runs[next - 1], runs.get(next).map_or(self.length, |run| run.offset));
                (run.start + offset - run.offset, end - offset)
            }
        }
    }

    fn try_read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize, Denial> {
        if !self.bounced.contains(&offset) {
            let (at, left) = self.locate(offset);
            // SAFETY: the bytes are inside the region, which is open, and no other thread writes them meanwhile.
            let in_place = |start: NonNull<u8>| take(unsafe { slice::from_raw_parts(start.as_ptr(), left) });
            if let Some(taken) = self.region.with_exclusive(at, in_place) {
                return taken;
            }
            self.bounced = 0..0;
            self.bounce.resize(left.min(BOUNCE_SIZE), 0);
            // SAFETY: the bytes are inside the region, which is open, and of which no slice exists.
            self.region.with_pointer(at, |start| unsafe {
                racy::copy(self.bounce.as_mut_ptr(), start.as_ptr(), self.bounce.len());
            })?;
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
        let (at, left) = self.locate(offset);
        // SAFETY: the bytes are inside the region, which is open, and no other thread uses them meanwhile.
        let in_place = |start: NonNull<u8>| fill(unsafe { slice::from_raw_parts_mut(start.as_ptr(), left) });
        if let Some(filled) = self.region.with_exclusive(at, in_place) {
            return Ok(filled?);
        }
        // The caller takes an error to mean that `fill` has not run, so it must not.
        Ok(self.region.with_pointer(at, |start| {
            self.bounced = 0..0;
            self.bounce.resize(left.min(BOUNCE_SIZE), 0);
            let filled = fill(&mut self.bounce);
            // SAFETY: the bytes are inside the region, which is open, and of which no slice exists.
            unsafe { racy::copy(start.as_ptr(), self.bounce.as_ptr(), self.bounce[..filled].len()) };
            filled
        })?)
    }

    fn visit_runs(&mut self, mut range: Range<usize>, visit: VisitRuns<'_>) -> Option<usize> {
        if let Runs::One(_) = self.runs {
            return None;
        }
        let mut runs = std::iter::from_fn(|| {
            let (at, left) = (!range.is_empty()).then(|| self.locate(range.start))?;
            let length = left.min(range.len());
            range.start += length;
            Some(ptr::slice_from_raw_parts_mut(self.region.pointer(at).as_ptr(), length))
        });
        self.region.with_exclusive(0, |_| visit(&mut runs))?.ok()
    }

    fn is_random_access(&self) -> bool {
        true
    }

    unsafe fn part(&self, offset: usize, length: usize) -> Option<Buffer> {
        let Runs::One(start) = self.runs else { return None };
        Some(self.region.host_window(Runs::One(start + offset), length))
    }
}
