//! Runs one side of one test through the library's safe API, with an endpoint for each thread.

mod atomics;
mod messages;
mod payload;
mod rma;
mod rounds;
mod test;
mod thread;

use std::panic;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use rucx::{Context, Endpoint, GpuBuffer, Pieces, Selector, SharedWorker, Worker};
use rustix::thread::CpuSet;

use atomics::Atomics;
use messages::Messages;
use payload::Payload;
use rma::{Rma, TargetRegion};
pub use rounds::Measurement;
pub use test::{Amount, Kind, Layout, Memory, Side, Test};
use thread::{IterationCounter, TestThread};

/// Connects a thread to one of the other side's, and returns the endpoint and an index that both agree on.
/// A thread that has no worker calls it too, so that the other side learns why.
pub type Connect<'a> = dyn Fn(Result<&Worker, &rucx::Error>) -> Result<(Endpoint, u16)> + Sync + 'a;

/// One side of a test.
pub struct TestRun<'a> {
    pub test: &'a Test,
    pub side: Side,
    pub context: &'a Context,
    /// The processors to pin the threads to, in turn.
    pub cpus: &'a [usize],
    pub connect: &'a Connect<'a>,
}

impl TestRun<'_> {
    /// Only the client has a measurement. Now and then this calls `progress` with the share that is done.
    pub fn run(&self, progress: &mut dyn FnMut(f64)) -> Result<Option<Measurement>> {
        let shared = self.test.shares_worker.then(|| self.context.shared_worker());
        let counters: Vec<_> = (0..self.test.threads).map(|_| IterationCounter::default()).collect();
        // A join has no timeout, but this channel disconnects when the last thread ends.
        let (running, all_ended) = mpsc::channel::<()>();
        let began = Instant::now();
        let results: Result<Vec<_>> = std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (ordinal, counter) in counters.iter().enumerate() {
                let (running, shared) = (running.clone(), shared.clone());
                threads.push(scope.spawn(move || {
                    let _running = running;
                    self.run_thread(ordinal, shared, counter)
                }));
            }
            drop(running);
            while all_ended.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                progress(self.share_done(began.elapsed(), counters[0].0.load(Relaxed)));
            }
            let results = threads.into_iter().map(|thread| thread.join());
            results.map(|result| result.unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
        });
        Ok(results?.into_iter().flatten().reduce(Measurement::merge))
    }

    fn share_done(&self, elapsed: Duration, iterations: u64) -> f64 {
        let share = match (self.test.warm_up, self.test.timed) {
            (Amount::Iterations(first), Amount::Iterations(then)) => {
                iterations as f64 / (first as f64 + then as f64)
            }
            (_, Amount::Iterations(timed)) => iterations as f64 / timed as f64,
            (Amount::Time(first), Amount::Time(then)) => elapsed.div_duration_f64(first + then),
            (_, Amount::Time(timed)) => elapsed.div_duration_f64(timed),
        };
        share.min(1.0)
    }

    fn run_thread(
        &self,
        ordinal: usize,
        shared: Option<rucx::Result<SharedWorker>>,
        counter: &IterationCounter,
    ) -> Result<Option<Measurement>> {
        let Self { test, side, .. } = *self;
        let worker = shared.unwrap_or_else(|| self.context.shared_worker());
        let (endpoint, index) = (self.connect)(worker.as_deref())?;
        let thread = TestThread { test, side, index, worker: &*worker?, endpoint: &endpoint, counter };
        let result = self.pin(ordinal).and_then(|()| match test.layouts[side as usize] {
            _ if thread.buffer_spec().memory != Memory::Host => {
                // This starts the GPU, which would otherwise happen in the first round.
                let _first: GpuBuffer = Payload::new(vec![0], thread.buffer_spec())?;
                run_workload::<GpuBuffer>(&thread)
            }
            Layout::Contig => run_workload::<Vec<u8>>(&thread),
            Layout::Iov => run_workload::<Pieces<Vec<u8>>>(&thread),
        });
        match result {
            // The test is over, whether or not the peer is still there to see the close.
            Ok(_) => drop(endpoint.close().timeout(Duration::from_secs(2)).wait()),
            Err(_) => {
                // This is what ends the other side's wait.
                endpoint.abort();
                // What it has sent would get a warning beside the error.
                while endpoint.claim(Selector::ANY).wait().is_ok() {}
            }
        }
        result
    }

    fn pin(&self, ordinal: usize) -> Result<()> {
        let Some(&cpu) = self.cpus.iter().cycle().nth(ordinal) else { return Ok(()) };
        let mut set = CpuSet::new();
        set.set(cpu);
        rustix::thread::sched_setaffinity(None, &set).with_context(|| format!("cannot run on CPU {cpu}"))
    }
}

fn run_workload<P: Payload>(thread: &TestThread<'_>) -> Result<Option<Measurement>> {
    let kind = thread.test.kind;
    if !(kind.is_put_or_get() || kind.is_atomic()) {
        return rounds::run(thread, &mut Messages::<P>::new(thread));
    }
    let (region, key) = TargetRegion::exchange(thread)?;
    match thread.test.size() {
        _ if kind.is_put_or_get() => rounds::run(thread, &mut Rma::<P>::new(thread, &region, &key)),
        4 => rounds::run(thread, &mut Atomics::<u32>::new(thread, &key)),
        _ => rounds::run(thread, &mut Atomics::<u64>::new(thread, &key)),
    }
}
