//! Many runs of a scattered buffer at once, so that a link moves them with one system call.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;

use super::Buffer;

/// `IOV_MAX`, less the runs that a link adds of its own.
const MOST_RUNS: usize = 1020;

/// Is shown some runs, and returns how many of their bytes it has used.
pub(crate) type VisitRuns<'a> = &'a mut dyn FnMut(&mut dyn Iterator<Item = *mut [u8]>) -> usize;
/// Likewise, fills them.
pub(crate) type FillRuns<'a> = &'a mut dyn FnMut(Vec<IoSliceMut<'_>>) -> usize;

impl Buffer {
    /// Shows `take` the first runs in `range`, and passes on how many bytes it took. Returns `None` if the buffer is
    /// not scattered, or is better [read](Buffer::read) run by run.
    pub(crate) fn read_runs(
        &mut self,
        range: Range<usize>,
        mut take: impl FnMut(&[IoSlice<'_>]) -> usize,
    ) -> Option<usize> {
        self.any_layout()?.visit_runs(range, &mut |runs| {
            // SAFETY: the layout vouches for the runs during this call.
            take(&runs.take(MOST_RUNS).map(|run| IoSlice::new(unsafe { &*run })).collect::<Vec<_>>())
        })
    }

    /// Likewise, gives `fill` their room. Runs may overlap, so it must leave the writing to the kernel.
    pub(crate) fn write_runs(&mut self, range: Range<usize>, fill: FillRuns<'_>) -> Option<usize> {
        self.any_layout()?.visit_runs(range, &mut |runs| {
            // SAFETY: as above. Each borrow ends at once, as an `iovec`.
            fill(runs.take(MOST_RUNS).map(|run| IoSliceMut::new(unsafe { &mut *run })).collect())
        })
    }
}
