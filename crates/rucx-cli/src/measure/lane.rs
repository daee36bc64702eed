//! One thread's part in a test: how it waits, and how the client paces it.
//!
//! A test goes in rounds. The client names a number of iterations, the server says that it is ready, and both
//! run them. Zero ends the test.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rucx::{Endpoint, Operation, Owned, Path, PathState, Worker};

use super::histogram::Histogram;
use super::payload::Home;
use super::{Amount, Side, Test};

/// How many idle turns of polling pass before another thread is offered the processor.
const TURNS: u32 = 2048;
/// How many operations of a round are timed singly, where reading the clock for each would slow them.
const SAMPLES: u64 = 1024;

/// What one kind of test does, on either side.
pub trait Workload {
    /// Runs the iterations with these numbers. When it returns on the client, they have taken effect.
    fn round(&mut self, numbers: Range<u64>, times: &mut Histogram) -> Result<()>;

    /// Checks the data, after the last round.
    fn check(&mut self) -> Result<()>;
}

/// The number of a lane's latest iteration, in a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct Odometer(pub AtomicU64);

pub struct Lane<'a> {
    pub test: &'a Test,
    pub side: Side,
    /// The same on both sides. It keeps apart the messages of lanes that share a worker.
    pub index: u16,
    pub worker: &'a Worker,
    pub endpoint: &'a Endpoint,
    pub odometer: &'a Odometer,
}

/// An operation that may have ended already.
pub enum Pending<'a, T: Owned> {
    Done(T),
    Running(Operation<'a, T>),
}

impl<'a, T: Owned> Pending<'a, T> {
    #[inline]
    fn is_over(&self) -> bool {
        match self {
            Self::Done(_) => true,
            Self::Running(operation) => operation.is_finished(),
        }
    }

    /// For an operation that borrows something short-lived.
    #[inline]
    pub fn outliving(operation: Operation<'_, T>) -> Result<Self> {
        match operation.is_finished() {
            true => Ok(Self::Done(operation.wait().map_err(Into::into)?)),
            false => Ok(Self::Running(operation.into_owned())),
        }
    }
}

/// The timed part of a lane.
pub struct Timing {
    pub iterations: u64,
    pub span: Range<Instant>,
    pub times: Histogram,
}

impl<'a> Lane<'a> {
    pub fn home(&self) -> Home<'a> {
        Home {
            test: self.test,
            context: self.worker.context(),
            memory: self.test.memories[self.side as usize],
        }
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
    pub fn until<T>(&self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut idle = 0;
        loop {
            if let Some(value) = ready()? {
                return Ok(value);
            }
            idle = if self.worker.progress() { 0 } else { idle + 1 };
            if idle == if self.test.sleeps { 1 } else { TURNS } {
                idle = 0;
                if let Some(failure) = self.pause() {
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
    pub fn finish<T: Owned>(&self, operation: Operation<'_, T>) -> Result<T> {
        self.until(|| Ok(operation.is_finished().then_some(())))?;
        Ok(operation.wait().map_err(Into::into)?)
    }

    #[inline(always)]
    pub fn settle<T: Owned>(&self, pending: Pending<'_, T>) -> Result<T> {
        match pending {
            Pending::Done(value) => Ok(value),
            Pending::Running(operation) => self.finish(operation),
        }
    }

    /// Starts an operation for each number, with at most the test's window of them under way, and ends them
    /// in order. While none is under way, it first lets `at_once` try to do the whole of one on a borrowed
    /// buffer, which saves handing a buffer over and back.
    #[inline(always)]
    pub fn pipeline<'o, S, T: Owned>(
        &self,
        state: &mut S,
        numbers: Range<u64>,
        at_once: impl Fn(&mut S, u64) -> Result<bool>,
        start: impl Fn(&mut S, u64) -> Result<Pending<'o, T>>,
        end: impl Fn(&mut S, u64, T) -> Result<()>,
    ) -> Result<()> {
        let window = self.test.window();
        let mut queue = VecDeque::new();
        for number in numbers.clone() {
            self.note(number);
            if queue.is_empty() && at_once(state, number)? {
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
                while queue.len() == window || queue.front().is_some_and(Pending::is_over) {
                    let oldest = number + 1 - queue.len() as u64;
                    end(state, oldest, self.settle(queue.pop_front().expect("a window is not empty"))?)?;
                }
            }
        }
        let oldest = numbers.end - queue.len() as u64;
        queue
            .into_iter()
            .zip(oldest..)
            .try_for_each(|(pending, number)| end(state, number, self.settle(pending)?))
    }

    /// Like [`pipeline`](Self::pipeline), for round trips. Without a window it times a sample of them.
    #[inline(always)]
    pub fn round_trips<'o, S, T: Owned>(
        &self,
        state: &mut S,
        numbers: Range<u64>,
        times: &mut Histogram,
        at_once: impl Fn(&mut S, u64) -> Result<bool>,
        start: impl Fn(&mut S, u64) -> Result<Pending<'o, T>>,
        end: impl Fn(&mut S, u64, T) -> Result<()>,
    ) -> Result<()> {
        if self.test.window() > 1 {
            return self.pipeline(state, numbers, at_once, start, end);
        }
        let skipped = ((numbers.end - numbers.start) / SAMPLES + 1).next_power_of_two() - 1;
        let clock_cost = (0..16).map(|_| Instant::now().elapsed()).min().unwrap_or_default();
        for number in numbers {
            let began = (number & skipped == 0).then(Instant::now);
            if !at_once(state, number)? {
                let value = self.settle(start(state, number)?)?;
                end(state, number, value)?;
            }
            if let Some(began) = began {
                times.record(began.elapsed().saturating_sub(clock_cost));
            }
            self.note(number);
        }
        Ok(())
    }

    /// Whether the peer's region is reached by loads and stores, so that no access to it has to wait.
    pub fn is_mapped(&self) -> bool {
        !self.test.registers && self.test.is_on_host() && self.is_shared()
    }

    pub fn is_shared(&self) -> bool {
        self.endpoint
            .paths()
            .iter()
            .any(|path: &Path| path.state == PathState::Main && path.transport == "shm")
    }

    #[inline]
    pub fn note(&self, number: u64) {
        self.odometer.0.store(number, Relaxed);
    }

    /// Sends something other than the test's data.
    pub fn tell(&self, bytes: &[u8]) -> Result<()> {
        self.finish(self.endpoint.send(self.control_tag(), bytes.to_vec()).start()).map(drop)
    }

    pub fn hear(&self) -> Result<Vec<u8>> {
        let received = self.finish(self.worker.receive(self.control_tag(), vec![0; 1024]).start())?;
        Ok(received.bytes().to_vec())
    }

    /// The client's part, but for [ending the test](Self::dismiss).
    pub fn lead(&self, workload: &mut dyn Workload) -> Result<Timing> {
        let mut pace = Pace { next: 1, count: 1 };
        self.spend(self.test.warm_up, &mut pace, workload)?;
        let timing = self.spend(self.test.timed, &mut pace, workload)?;
        workload.check()?;
        Ok(timing)
    }

    fn spend(&self, amount: Amount, pace: &mut Pace, workload: &mut dyn Workload) -> Result<Timing> {
        let now = Instant::now();
        let mut timing = Timing { iterations: 0, span: now..now, times: Histogram::default() };
        loop {
            let count = match amount {
                Amount::Iterations(total) => total - timing.iterations,
                Amount::Time(total) if timing.span.end - timing.span.start < total => pace.count,
                Amount::Time(_) => 0,
            };
            if count == 0 {
                return Ok(timing);
            }
            self.tell(&count.to_le_bytes())?;
            self.hear()?;
            let began = Instant::now();
            workload.round(pace.take(count), &mut timing.times)?;
            timing.span = if timing.iterations == 0 { began } else { timing.span.start }..Instant::now();
            timing.iterations += count;
            if let Amount::Time(total) = amount {
                let growth = (total / 8).div_duration_f64(timing.span.end - began).min(8.0);
                pace.count = (count as f64 * growth).ceil() as u64;
            }
        }
    }

    pub fn dismiss(&self) -> Result<()> {
        self.tell(&0_u64.to_le_bytes())
    }

    /// The server's part.
    pub fn follow(&self, workload: &mut dyn Workload) -> Result<()> {
        let (mut pace, mut unused) = (Pace { next: 1, count: 0 }, Histogram::default());
        loop {
            match u64::from_le_bytes(self.hear()?[..].try_into()?) {
                0 => return workload.check(),
                count => {
                    self.tell(&[])?;
                    workload.round(pace.take(count), &mut unused)?;
                }
            }
        }
    }
}

struct Pace {
    /// The number of the next iteration.
    next: u64,
    /// How many iterations are likely to fill a round.
    count: u64,
}

impl Pace {
    fn take(&mut self, count: u64) -> Range<u64> {
        let numbers = self.next..self.next.saturating_add(count);
        self.next = numbers.end;
        numbers
    }
}

/// Times the turns of a ping-pong. The clock is read while a message is on its way, so that costs nothing.
pub struct Laps<'a> {
    last: Option<Instant>,
    times: &'a mut Histogram,
}

impl<'a> Laps<'a> {
    pub fn new(times: &'a mut Histogram) -> Self {
        Self { last: None, times }
    }

    #[inline]
    pub fn lap(&mut self) {
        let now = Instant::now();
        if let Some(last) = self.last.replace(now) {
            self.times.record((now - last) / 2);
        }
    }
}
