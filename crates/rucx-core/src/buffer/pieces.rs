//! Data that is scattered over several runs of the caller's memory, as an I/O vector's is.
#![allow(unsafe_code)]

use std::ops::Range;
use std::{ptr, slice};

use super::{Layout, VisitRuns, copy};
use crate::Result;

/// Runs shorter than this are not worth a record of their own, so a link is shown a copy of several.
const SHORT_RUN: usize = 2 << 10;
const STAGE: usize = 16 << 10;

/// A run that has the bytes from `offset` up to the next run's. If there are none, it may be null.
struct Run {
    start: *mut u8,
    offset: usize,
}

pub(super) struct Pieces {
    /// The last is empty, and only marks the end.
    runs: Vec<Run>,
    /// The run that was used last.
    cursor: usize,
    /// A copy of short runs, and its offset.
    stage: (Vec<u8>, usize),
}

// SAFETY: whoever makes the pieces gives up their memory, to any thread, while they live.
unsafe impl Send for Pieces {}

impl Pieces {
    /// # Safety
    /// As for [`Buffer::flat`](super::Buffer::flat), for every run.
    pub unsafe fn new(pieces: impl Iterator<Item = (*const u8, usize)>) -> Self {
        let mut end = 0;
        let run = |(start, length): (*const u8, usize)| {
            end += length;
            Run { start: start.cast_mut(), offset: end - length }
        };
        let runs = pieces.chain([(ptr::null(), 0)]).map(run).collect();
        Self { runs, cursor: 0, stage: (Vec::new(), 0) }
    }

    pub fn len(&self) -> usize {
        self.runs[self.runs.len() - 1].offset
    }

    /// The start of all the bytes, if they are one run.
    pub fn only_run(&self) -> Option<*const u8> {
        (self.runs.get(1)?.offset == self.len()).then(|| self.runs[0].start.cast_const())
    }

    /// The rest of the run that has `offset`, which must be inside.
    #[inline]
    fn rest_of_run(&mut self, offset: usize) -> (*mut u8, usize) {
        if !(self.runs[self.cursor].offset..self.runs[self.cursor + 1].offset).contains(&offset) {
            self.cursor = self.runs.partition_point(|run| run.offset <= offset) - 1;
        }
        let (run, end) = (&self.runs[self.cursor], self.runs[self.cursor + 1].offset);
        (run.start.wrapping_add(offset - run.offset), end - offset)
    }

    #[inline]
    fn bytes(&mut self, offset: usize) -> &[u8] {
        let (start, length) = self.rest_of_run(offset);
        // SAFETY: they are within one run, which the maker vouched for.
        unsafe { slice::from_raw_parts(start, length) }
    }

    #[inline]
    fn room(&mut self, offset: usize) -> &mut [u8] {
        let (start, length) = self.rest_of_run(offset);
        // SAFETY: likewise. Only receives ask for this, and they have sole use of the memory.
        unsafe { slice::from_raw_parts_mut(start, length) }
    }

    /// Shows `visit` each part of a run that lies in the `length` bytes at `offset`, with its offset in those.
    #[inline]
    fn for_each_part(&mut self, offset: usize, length: usize, mut visit: impl FnMut(*mut u8, Range<usize>)) {
        if length == 0 {
            return;
        }
        let (start, count) = self.rest_of_run(offset);
        let mut done = count.min(length);
        visit(start, 0..done);
        for pair in self.runs[self.cursor + 1..].windows(2) {
            let end = (pair[1].offset - offset).min(length);
            if end > done {
                visit(pair[0].start, done..end);
                done = end;
            } else if done == length {
                break;
            }
        }
    }
}

impl Layout for Pieces {
    fn read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize> {
        if !(self.stage.1..self.stage.1 + self.stage.0.len()).contains(&offset) {
            if self.bytes(offset).len() >= SHORT_RUN {
                return Ok(take(self.bytes(offset)));
            }
            let mut stage = std::mem::take(&mut self.stage.0);
            stage.resize(STAGE.min(self.len() - offset), 0);
            self.copy_out(offset, &mut stage)?;
            self.stage = (stage, offset);
        }
        Ok(take(&self.stage.0[offset - self.stage.1..]))
    }

    fn write(&mut self, offset: usize, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<usize> {
        Ok(fill(self.room(offset)))
    }

    fn visit_runs(&mut self, Range { start, end }: Range<usize>, visit: VisitRuns<'_>) -> Option<usize> {
        if self.len() / self.runs.len() < SHORT_RUN / 2 || self.rest_of_run(start).1 >= end - start {
            return None;
        }
        let pairs = self.runs[self.cursor..].windows(2).take_while(|pair| pair[0].offset < end);
        Some(visit(&mut pairs.filter(|pair| pair[0].offset < pair[1].offset).map(|pair| {
            let part = pair[0].offset.max(start)..pair[1].offset.min(end);
            ptr::slice_from_raw_parts_mut(pair[0].start.wrapping_add(part.start - pair[0].offset), part.len())
        })))
    }

    fn is_random_access(&self) -> bool {
        true
    }

    fn copy_out(&mut self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.for_each_part(offset, to.len(), |start, part| {
            // SAFETY: as in `bytes`.
            copy(&mut to[part.clone()], unsafe { slice::from_raw_parts(start, part.len()) });
        });
        Ok(())
    }

    fn copy_in(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.for_each_part(offset, bytes.len(), |start, part| {
            // SAFETY: as in `room`.
            copy(unsafe { slice::from_raw_parts_mut(start, part.len()) }, &bytes[part]);
        });
        Ok(())
    }
}
