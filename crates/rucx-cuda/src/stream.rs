//! A stream of our own: batches of copies that end in order, never wait for the application's work, and are polled.
//!
//! Behind each batch the stream advances a [`Counter`]. Polling an event instead takes five calls more, for the context and
//! for the rules of graph capture, so that is left to drivers which cannot write a value.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_uint;
use std::time::{Duration, Instant};

use crate::counter::Counter;
use crate::driver::{Code, CopyAttributes, NOT_READY, NOT_SUPPORTED, Opaque, call};
use crate::{Context, Driver, Result};

const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const SOURCE_IN_STREAM_ORDER: c_uint = 1;
/// A GPU that has faulted writes no counter, so the driver is asked whenever a stream has stood still for this long.
const FAULT_CHECK: Duration = Duration::from_millis(10);

/// One copy: its destination, its source and its length.
pub type Transfer = (u64, u64, usize);

/// A queue of batches of copies. Dropping it waits for them.
pub struct Stream {
    context: Context,
    handle: Opaque,
    counter: Option<Counter>,
    /// The last value that the stream was asked to write.
    count: u32,
    /// What follows each batch that has not been reported, oldest first.
    running: VecDeque<Marker>,
    spare_events: Vec<Opaque>,
    /// When the stream was last known to be sound.
    checked: Instant,
    takes_batches: bool,
}

#[derive(Clone, Copy)]
enum Marker {
    Count(u32),
    Event(Opaque),
}

impl Stream {
    /// Makes a stream in `context`.
    pub fn new(context: &Context) -> Result<Self> {
        let mut handle = Opaque::default();
        // SAFETY: writes one handle.
        context.run(|driver| unsafe { call!(driver, cuStreamCreate(&mut handle, STREAM_NON_BLOCKING)) })?;
        Ok(Self {
            context: context.clone(),
            handle,
            counter: Counter::new(context),
            count: 0,
            running: VecDeque::new(),
            spare_events: Vec::new(),
            checked: Instant::now(),
            takes_batches: true,
        })
    }

    /// Starts copies that have no order among themselves. Each end is GPU memory or pinned: with other host memory the
    /// driver may block. After an error none of them runs, but some may have been made.
    ///
    /// # Safety
    /// All ranges must stay valid and unwritten, and the destinations unread, until [`Self::poll`] reports the batch.
    pub unsafe fn submit(&mut self, batch: &[Transfer]) -> Result<()> {
        let marker = self.context.clone().enqueue(|driver| {
            // SAFETY: by the caller's promise.
            unsafe { self.copy(driver, batch) }?;
            self.mark(driver).inspect_err(|_| self.drain())
        })?;
        if self.running.is_empty() {
            self.checked = Instant::now();
        }
        self.running.push_back(marker);
        Ok(())
    }

    /// # Safety
    /// As for [`Self::submit`].
    unsafe fn copy(&mut self, driver: &Driver, batch: &[Transfer]) -> Result<()> {
        if batch.len() > 1 && self.takes_batches {
            let (to, from, lengths): (Vec<_>, Vec<_>, Vec<_>) = batch.iter().copied().collect();
            let attributes = CopyAttributes { source_order: SOURCE_IN_STREAM_ORDER, ..Default::default() };
            let (to, from, lengths, count) = (to.as_ptr(), from.as_ptr(), lengths.as_ptr(), batch.len());
            // SAFETY: the arrays have `count` items, and one set of attributes is for all. The caller vouches for the ranges.
            let started = unsafe {
                call!(
                    driver,
                    cuMemcpyBatchAsync(to, from, lengths, count, &attributes, &0, 1, &mut 0, self.handle)
                )
            };
            if started.is_ok() {
                return Ok(());
            }
            // Whatever the driver objects to, single copies either work or tell which of them is at fault.
            self.takes_batches = false;
        }
        for &(to, from, length) in batch {
            // SAFETY: by the caller's promise.
            let started = unsafe { call!(driver, cuMemcpyAsync(to, from, length, self.handle)) };
            if started.is_err() && batch.len() > 1 {
                self.drain();
            }
            started?;
        }
        Ok(())
    }

    fn mark(&mut self, driver: &Driver) -> Result<Marker> {
        if let Some(counter) = &self.counter {
            let count = self.count.wrapping_add(1);
            // SAFETY: the counter outlives the stream's work.
            match unsafe { (driver.cuStreamWriteValue32_v2)(self.handle, counter.address, count, 0) } {
                NOT_SUPPORTED if self.count == 0 && self.running.is_empty() => self.counter = None,
                code => {
                    driver.check("cuStreamWriteValue32", code)?;
                    self.count = count;
                    return Ok(Marker::Count(count));
                }
            }
        }
        if self.spare_events.is_empty() {
            let mut event = Opaque::default();
            // SAFETY: writes one handle.
            unsafe { call!(driver, cuEventCreate(&mut event, EVENT_DISABLE_TIMING)) }?;
            self.spare_events.push(event);
        }
        // SAFETY: the stream and the event are of the current context.
        unsafe { call!(driver, cuEventRecord(self.spare_events[0], self.handle)) }?;
        Ok(Marker::Event(self.spare_events.swap_remove(0)))
    }

    /// The result of the oldest batch, once the GPU has let go of its memory.
    pub fn poll(&mut self) -> Option<Result<()>> {
        let result = match *self.running.front()? {
            Marker::Count(count)
                if self.counter.as_ref().is_some_and(|counter| counter.has_reached(count)) =>
            {
                self.checked = Instant::now();
                Ok(())
            }
            Marker::Count(_) if self.checked.elapsed() < FAULT_CHECK => return None,
            Marker::Count(_) => {
                // SAFETY: the stream is ours, and its context lives.
                let result =
                    self.query("cuStreamQuery", |driver| unsafe { (driver.cuStreamQuery)(self.handle) });
                if result.is_none() {
                    self.checked = Instant::now();
                }
                result?
            }
            Marker::Event(event) => {
                // SAFETY: likewise the event.
                let result = self.query("cuEventQuery", |driver| unsafe { (driver.cuEventQuery)(event) })?;
                self.spare_events.push(event);
                result
            }
        };
        self.running.pop_front();
        Some(result)
    }

    /// What `query` says, unless that is that the work is not over.
    fn query(&self, name: &'static str, query: impl FnOnce(&Driver) -> Code) -> Option<Result<()>> {
        let ended = self.context.run(|driver| match query(driver) {
            NOT_READY => Ok(None),
            code => driver.check(name, code).inspect_err(|_| self.drain()).map(Some),
        });
        ended.transpose()
    }

    /// Waits until no copy runs, where no marker can tell. A context that has failed answers at once.
    fn drain(&self) {
        // SAFETY: the stream is ours.
        self.context.clean_up(|driver| unsafe { call!(driver, cuStreamSynchronize(self.handle)) });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.running.is_empty() {
            self.drain();
        }
        let recorded = self.running.iter().filter_map(|marker| match marker {
            Marker::Event(event) => Some(event),
            Marker::Count(_) => None,
        });
        // SAFETY: the events and the stream are ours, and are not used again.
        self.context.clean_up(|driver| unsafe {
            for &event in recorded.chain(&self.spare_events) {
                (driver.cuEventDestroy_v2)(event);
            }
            call!(driver, cuStreamDestroy_v2(self.handle))
        });
    }
}
