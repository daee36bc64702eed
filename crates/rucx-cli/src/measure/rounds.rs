//! How the client paces a test, and what it measures.
//!
//! A test goes in rounds. The client names a number of iterations, the server says that it is ready, and both
//! run them. Zero ends the test. Iterations are numbered from 1, through the warm-up and on.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use rucx::{Counters, Path};

use super::thread::TestThread;
use super::{Amount, Side};

/// Latencies in nanoseconds.
pub type Histogram = hdrhistogram::Histogram<u64>;

/// Exact to half a percent. It has its full range from the start, so that no timed loop allocates.
fn histogram() -> Histogram {
    Histogram::new_with_max(u64::MAX, 2).expect("the range and the precision are valid")
}

/// What one kind of test does, on either side.
pub trait Workload {
    /// Runs the iterations with these numbers. When it returns on the client, they have taken effect.
    fn round(&mut self, numbers: Range<u64>, times: &mut Histogram) -> Result<()>;

    /// Checks the data, after the last round.
    fn check(&mut self) -> Result<()>;
}

/// What the client found.
pub struct Measurement {
    /// Messages, accesses or atomics, over all threads. A ping-pong has two to an iteration.
    pub operations: u64,
    span: Range<Instant>,
    times: Histogram,
    /// Those of the first thread.
    pub paths: Vec<Path>,
    pub counters: Counters,
}

impl Measurement {
    pub fn seconds(&self) -> f64 {
        (self.span.end - self.span.start).as_secs_f64()
    }

    pub fn rate(&self) -> f64 {
        self.operations as f64 / self.seconds()
    }

    /// In seconds: one way for a ping-pong, a round trip for a get or an atomic, and otherwise unknown.
    pub fn latency(&self, percentile: f64) -> Option<f64> {
        // The histogram gives the top of a bucket, which would bias every result upwards.
        let middle = self.times.median_equivalent(self.times.value_at_percentile(percentile));
        (!self.times.is_empty()).then_some(middle as f64 / 1e9)
    }

    /// Adds another thread's.
    pub fn merge(mut self, other: Self) -> Self {
        self.operations += other.operations;
        self.span = self.span.start.min(other.span.start)..self.span.end.max(other.span.end);
        self.times += other.times;
        self
    }
}

/// Runs all the rounds of one thread. Only the client has a measurement.
pub fn run(thread: &TestThread<'_>, workload: &mut dyn Workload) -> Result<Option<Measurement>> {
    let mut rounds = Rounds { thread, workload, next: 1, length: 1, times: histogram() };
    if thread.side == Side::Server {
        while let count @ 1.. = u64::from_le_bytes(thread.receive_control()?[..].try_into()?) {
            thread.send_control(&[])?;
            rounds.run_one(count)?;
        }
        return rounds.workload.check().map(|()| None);
    }
    rounds.run_for(thread.test.warm_up)?;
    let (iterations, span) = rounds.run_for(thread.test.timed)?;
    // The server must still be there for these: a check may access its memory, and a closed endpoint has no paths.
    rounds.workload.check()?;
    let (paths, counters) = (thread.endpoint.paths(), thread.endpoint.counters()?);
    thread.send_control(&0_u64.to_le_bytes())?;
    let operations = iterations * if thread.test.kind.is_ping_pong() { 2 } else { 1 };
    Ok(Some(Measurement { operations, span, times: rounds.times, paths, counters }))
}

struct Rounds<'a> {
    thread: &'a TestThread<'a>,
    workload: &'a mut dyn Workload,
    /// The number of the next iteration.
    next: u64,
    /// How many iterations the next round has, where the amount is a time.
    length: u64,
    times: Histogram,
}

impl Rounds<'_> {
    fn run_one(&mut self, count: u64) -> Result<()> {
        let numbers = self.next..self.next.saturating_add(count);
        self.next = numbers.end;
        self.workload.round(numbers, &mut self.times)
    }

    /// The client's warm-up or timed phase. Returns its iterations, and when they began and ended.
    fn run_for(&mut self, amount: Amount) -> Result<(u64, Range<Instant>)> {
        self.times.reset();
        let now = Instant::now();
        let (mut iterations, mut span) = (0, now..now);
        loop {
            let count = match amount {
                Amount::Iterations(total) if iterations < total => total,
                Amount::Time(total) if span.end - span.start < total => self.length,
                _ => return Ok((iterations, span)),
            };
            self.thread.send_control(&count.to_le_bytes())?;
            self.thread.receive_control()?;
            let began = Instant::now();
            self.run_one(count)?;
            span = if iterations == 0 { began } else { span.start }..Instant::now();
            iterations += count;
            if let Amount::Time(total) = amount {
                // Aim at an eighth of the time, which bounds the overrun. A short round is a poor estimate,
                // so grow by steps.
                let growth = (total / 8).div_duration_f64(span.end - began).min(8.0);
                self.length = (count as f64 * growth).ceil() as u64;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measurement(times: impl Iterator<Item = u64>) -> Measurement {
        let (span, counters) = (Instant::now()..Instant::now(), Counters::default());
        let mut found = Measurement { operations: 0, span, times: histogram(), paths: Vec::new(), counters };
        times.for_each(|time| found.times.saturating_record(time));
        found
    }

    #[test]
    fn percentiles_are_close_at_every_scale() {
        assert_eq!(measurement(0..0).latency(50.0), None);
        for step in [1, 3, 1_000, 77_777, 9_000_000_000] {
            let half = |first| measurement((first..=200).step_by(2).map(|n: u64| n * step));
            let all = half(1).merge(half(2));
            for percent in [1, 50, 99, 100] {
                let ratio = all.latency(percent as f64).unwrap() * 1e9 / (2 * percent * step) as f64;
                assert!((ratio - 1.0).abs() < 0.005, "{percent}% at a step of {step}: {ratio}");
            }
        }
    }
}
