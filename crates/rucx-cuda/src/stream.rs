//! A stream of our own: copies that start in order, never wait for the application's work, and are polled.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_uint;

use crate::driver::{Handle, NOT_READY, call};
use crate::{Context, Driver, Error, Result};

const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;

/// A queue of copies. Each carries a `T`, which comes back when the GPU has let go of the copy's memory.
pub struct Stream<T> {
    context: Context,
    handle: Handle,
    /// Oldest first, each with the event recorded behind it.
    running: VecDeque<(Handle, T)>,
    spare_events: Vec<Handle>,
}

impl<T> Stream<T> {
    /// Makes a stream in `context`.
    pub fn new(context: &Context) -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: writes one handle.
        context.run(|driver| unsafe { call!(driver, cuStreamCreate(&mut handle, STREAM_NON_BLOCKING)) })?;
        Ok(Self { context: context.clone(), handle, running: VecDeque::new(), spare_events: Vec::new() })
    }

    /// How many copies [`Self::poll`] has yet to report.
    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// What those copies carry.
    pub fn pending(&self) -> impl Iterator<Item = &T> {
        self.running.iter().map(|(_, payload)| payload)
    }

    /// Starts a copy, or gives `payload` back. Each end is GPU memory or pinned: with other host memory the driver
    /// may block.
    ///
    /// # Safety
    /// Both ranges must stay valid and unwritten, and `to` unread, until `payload` comes back or is dropped.
    pub unsafe fn copy(
        &mut self,
        to: u64,
        from: u64,
        length: usize,
        payload: T,
    ) -> std::result::Result<(), (T, Error)> {
        let event = self.context.run(|driver| {
            if self.spare_events.is_empty() {
                let mut event = Handle::default();
                // SAFETY: writes one handle.
                unsafe { call!(driver, cuEventCreate(&mut event, EVENT_DISABLE_TIMING)) }?;
                self.spare_events.push(event);
            }
            // SAFETY: the caller vouches for the ranges; the stream and the event are of this context.
            unsafe {
                call!(driver, cuMemcpyAsync(to, from, length, self.handle))?;
                call!(driver, cuEventRecord(self.spare_events[0], self.handle))
                    .inspect_err(|_| drain(driver, self.handle))?;
            }
            Ok(self.spare_events.swap_remove(0))
        });
        match event {
            Ok(event) => self.running.push_back((event, payload)),
            Err(error) => return Err((payload, error)),
        }
        Ok(())
    }

    /// The oldest copy and its result, if it has ended.
    pub fn poll(&mut self) -> Option<(T, Result<()>)> {
        let &(event, _) = self.running.front()?;
        // SAFETY: the event is ours, and its context lives.
        let ended = self.context.run(|driver| match unsafe { (driver.cuEventQuery)(event) } {
            NOT_READY => Ok(false),
            code => {
                driver.check("cuEventQuery", code).inspect_err(|_| drain(driver, self.handle)).map(|()| true)
            }
        });
        if matches!(ended, Ok(false)) {
            return None;
        }
        self.spare_events.push(event);
        self.running.pop_front().map(|(_, payload)| (payload, ended.map(drop)))
    }
}

/// Waits until no copy runs, where no event can tell. A context that has failed answers at once.
fn drain(driver: &Driver, stream: Handle) {
    // SAFETY: the stream is ours, and its context is current.
    unsafe { (driver.cuStreamSynchronize)(stream) };
}

impl<T> Drop for Stream<T> {
    fn drop(&mut self) {
        self.context.clean_up(|driver| {
            if !self.running.is_empty() {
                drain(driver, self.handle);
            }
            // SAFETY: the events and the stream are ours, and are not used again.
            unsafe {
                for &event in self.running.iter().map(|(event, _)| event).chain(&self.spare_events) {
                    (driver.cuEventDestroy_v2)(event);
                }
                call!(driver, cuStreamDestroy_v2(self.handle))
            }
        });
    }
}
