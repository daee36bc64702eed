//! One thread of a test: how it waits, and the loops that issue and time its operations.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rucx::{Endpoint, Operation, Owned, PathState, Worker};

use super::payload::BufferSpec;
use super::rounds::Histogram;
use super::{Side, Test};

/// How many idle polls pass before another thread is offered the processor.
const SPINS: u32 = 2048;
/// How many operations of a round are timed singly, where reading the clock for each would slow them.
const SAMPLES: u64 = 1024;

/// The number of a thread's latest iteration, in a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct IterationCounter(pub AtomicU64);

pub struct TestThread<'a> {
    pub test: &'a Test,
    pub side: Side,
    /// The same on both sides. It keeps apart the messages of threads that share a worker.
    pub index: u16,
    pub worker: &'a Worker,
    pub endpoint: &'a Endpoint,
    pub counter: &'a IterationCounter,
}

/// An operation that may have ended already.
pub enum Pending<'a, T: Owned> {
    Done(T),
    Running(Operation<'a, T>),
}

impl<'a, T: Owned> Pending<'a, T> {
    #[inline]
    fn is_finished(&self) -> bool {
        match self {
            Self::Done(_) => true,
            Self::Running(operation) => operation.is_finished(),
        }
    }

    /// For an operation that borrows something short-lived.
    #[inline]
    pub fn detach(operation: Operation<'_, T>) -> Result<Self> {
        if operation.is_finished() {
            return Ok(Self::Done(operation.wait().map_err(Into::into)?));
        }
        Ok(Self::Running(operation.into_owned()))
    }
}

impl<'a> TestThread<'a> {
    pub fn buffer_spec(&self) -> BufferSpec<'a> {
        let memory = self.test.memories[self.side as usize];
        BufferSpec { test: self.test, context: self.worker.context(), memory }
    }

    /// The tag of the test's data. Its low half is free.
    #[inline]
    pub fn data_tag(&self) -> u64 {
        u64::from(self.index) << 48
    }

    fn control_tag(&self) -> u64 {
        self.data_tag() | 1 << 32
    }

    /// Makes progress until `ready` has a value, or the endpoint fails.
    #[inline(always)]
    pub fn progress_until<T>(&self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut idle = 0;
        loop {
            if let Some(value) = ready()? {
                return Ok(value);
            }
            idle = if self.worker.progress() { 0 } else { idle + 1 };
            if idle == if self.test.sleeps { 1 } else { SPINS } {
                idle = 0;
                if let Some(failure) = self.pause() {
                    // The peer may have sent its last message and then closed.
                    return ready()?.ok_or_else(|| failure.into());
                }
            }
        }
    }

    #[inline(never)]
    fn pause(&self) -> Option<rucx::Error> {
        let failure = self.endpoint.failure();
        match (&failure, self.test.sleeps) {
            (Some(_), _) => {}
            (None, false) => thread::yield_now(),
            // Another thread may already have taken the event that this one waits for.
            (None, true) if self.test.shares_worker => self.worker.wait_timeout(Duration::from_millis(1)),
            (None, true) => self.worker.wait(),
        }
        failure
    }

    #[inline(always)]
    pub fn wait<T: Owned>(&self, operation: Operation<'_, T>) -> Result<T> {
        self.progress_until(|| Ok(operation.is_finished().then_some(())))?;
        Ok(operation.wait().map_err(Into::into)?)
    }

    #[inline(always)]
    pub fn wait_pending<T: Owned>(&self, pending: Pending<'_, T>) -> Result<T> {
        match pending {
            Pending::Done(value) => Ok(value),
            Pending::Running(operation) => self.wait(operation),
        }
    }

    /// Starts an operation for each number, with at most the test's window of them under way, and ends them
    /// in order. While none is under way, it first lets `try_inline` try to do the whole of one on a borrowed
    /// buffer, which saves handing a buffer over and back.
    #[inline]
    pub fn pipeline<'o, S, T: Owned>(
        &self,
        state: &mut S,
        numbers: Range<u64>,
        try_inline: impl Fn(&mut S, u64) -> Result<bool>,
        start: impl Fn(&mut S, u64) -> Result<Pending<'o, T>>,
        end: impl Fn(&mut S, u64, T) -> Result<()>,
    ) -> Result<()> {
        let window = self.test.window();
        let mut queue = VecDeque::new();
        for number in numbers.clone() {
            self.set_iteration(number);
            if queue.is_empty() && try_inline(state, number)? {
                continue;
            }
            match start(state, number)? {
                Pending::Done(value) if queue.is_empty() => end(state, number, value)?,
                Pending::Running(operation) if queue.is_empty() && operation.is_finished() => {
                    end(state, number, operation.wait().map_err(Into::into)?)?
                }
                pending => queue.push_back(pending),
            }
            if queue.len() == window {
                // Ending all that are over leaves the queue empty as often as it can be.
                while queue.len() == window || queue.front().is_some_and(Pending::is_finished) {
                    let oldest = number + 1 - queue.len() as u64;
                    end(
                        state,
                        oldest,
                        self.wait_pending(queue.pop_front().expect("a window is not empty"))?,
                    )?;
                }
            }
        }
        for (number, pending) in (numbers.end - queue.len() as u64..).zip(queue) {
            end(state, number, self.wait_pending(pending)?)?;
        }
        Ok(())
    }

    /// Like [`pipeline`](Self::pipeline), for round trips. Without a window it times a sample of them.
    #[inline]
    pub fn round_trips<'o, S, T: Owned>(
        &self,
        state: &mut S,
        numbers: Range<u64>,
        times: &mut Histogram,
        try_inline: impl Fn(&mut S, u64) -> Result<bool>,
        start: impl Fn(&mut S, u64) -> Result<Pending<'o, T>>,
        end: impl Fn(&mut S, u64, T) -> Result<()>,
    ) -> Result<()> {
        if self.test.window() > 1 {
            return self.pipeline(state, numbers, try_inline, start, end);
        }
        // A mask, so that choosing a sample needs no division.
        let skipped = ((numbers.end - numbers.start) / SAMPLES + 1).next_power_of_two() - 1;
        let clock_cost = (0..16).map(|_| Instant::now().elapsed()).min().unwrap_or_default();
        for number in numbers {
            let began = (number & skipped == 0).then(Instant::now);
            if !try_inline(state, number)? {
                let value = self.wait_pending(start(state, number)?)?;
                end(state, number, value)?;
            }
            if let Some(began) = began {
                times.saturating_record(began.elapsed().saturating_sub(clock_cost).as_nanos() as u64);
            }
            self.set_iteration(number);
        }
        Ok(())
    }

    /// The client's side of a ping-pong. It records half the time from each send to the next.
    #[inline]
    pub fn ping<S, T>(
        &self,
        state: &mut S,
        numbers: Range<u64>,
        times: &mut Histogram,
        send: impl Fn(&mut S, u64) -> Result<T>,
        receive: impl Fn(&mut S, u64, T) -> Result<()>,
    ) -> Result<()> {
        let mut last = None;
        let mut record = || {
            let now = Instant::now();
            if let Some(last) = last.replace(now) {
                times.saturating_record((now - last).as_nanos() as u64 / 2);
            }
        };
        for number in numbers {
            let sending = send(state, number)?;
            // The message is on its way, so reading the clock here adds nothing to its latency.
            record();
            self.set_iteration(number);
            receive(state, number, sending)?;
        }
        record();
        Ok(())
    }

    /// Whether the peer's region is mapped into this process, so that no access to it has to wait.
    pub fn is_mapped(&self) -> bool {
        !self.test.registers && self.test.is_on_host() && self.is_over_shm()
    }

    pub fn is_over_shm(&self) -> bool {
        self.endpoint.paths().iter().any(|path| path.state == PathState::Main && path.transport == "shm")
    }

    #[inline]
    pub fn set_iteration(&self, number: u64) {
        self.counter.0.store(number, Relaxed);
    }

    /// Sends something other than the test's data.
    pub fn send_control(&self, bytes: &[u8]) -> Result<()> {
        self.wait(self.endpoint.send(self.control_tag(), bytes.to_vec()).start()).map(drop)
    }

    pub fn receive_control(&self) -> Result<Vec<u8>> {
        let received = self.wait(self.worker.receive(self.control_tag(), vec![0; 1024]).start())?;
        Ok(received.bytes().to_vec())
    }
}
