//! The accesses of one endpoint that have failed, until the flushes that must report them have ended.
//!
//! A flush reports every failure before it that no flush had reported when it began. Flushes that overlap may
//! belong to different threads, so one does not take a failure away from another.

use std::collections::VecDeque;

use crate::{Error, Result};

/// The accesses that a flush answers for: those with serial numbers above `after`, up to `serial`.
#[derive(Clone, Copy)]
pub(in crate::proto) struct Coverage {
    pub after: u64,
    pub serial: u64,
}

struct Failure {
    serial: u64,
    error: Error,
    /// The access's own operation has reported it too.
    is_reported: bool,
}

#[derive(Default)]
pub(in crate::proto) struct Failures {
    /// By serial number.
    list: VecDeque<Failure>,
    /// The last access that a flush has begun for, and the last that one has ended for.
    covered: u64,
    reported: u64,
}

impl Failures {
    #[cold]
    pub fn note(&mut self, serial: u64, error: Error, is_reported: bool) {
        // A program that never flushes must not pile these up. The next flush covers both, and needs only one.
        let stands_for_it = |last: &Failure| last.serial > self.covered && (is_reported || !last.is_reported);
        if serial <= self.covered || !self.list.back().is_some_and(stands_for_it) {
            let position = self.list.partition_point(|failure| failure.serial <= serial);
            self.list.insert(position, Failure { serial, error, is_reported });
        }
    }

    /// Begins a flush behind the access with this serial number.
    #[inline]
    pub fn cover(&mut self, serial: u64) -> Coverage {
        self.covered = self.covered.max(serial);
        Coverage { after: self.reported, serial }
    }

    /// Begins a close, which does not repeat what operations have reported before it.
    pub fn cover_for_close(&mut self, serial: u64) -> Coverage {
        self.list.retain(|failure| !failure.is_reported);
        self.cover(serial)
    }

    /// The first failure that is covered. Those accesses must have ended.
    pub fn check(&self, Coverage { after, serial }: Coverage) -> Result<()> {
        match self.list.get(self.list.partition_point(|failure| failure.serial <= after)) {
            Some(failure) if failure.serial <= serial => Err(failure.error.clone()),
            _ => Ok(()),
        }
    }

    /// Ends a flush. They end in the order in which they began.
    #[inline]
    pub fn report(&mut self, coverage: Coverage) -> Result<()> {
        if self.list.is_empty() {
            return Ok(());
        }
        let mut missed = Ok(());
        while let Some(failure) = self.list.pop_front_if(|failure| failure.serial <= coverage.after) {
            // A flush that leaves out earlier accesses must not swallow a failure that nothing has reported.
            if !failure.is_reported && failure.serial > self.reported {
                missed = missed.and(Err(failure.error));
            }
        }
        self.reported = self.reported.max(coverage.serial);
        missed.and_then(|()| self.check(coverage))
    }
}
