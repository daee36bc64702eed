//! Runs one side of one test through the library's safe API, with a thread and an endpoint for each lane.

mod accesses;
mod atomics;
mod histogram;
mod lane;
mod messages;
mod payload;
mod test;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context as _, Result};
use rucx::{Context, Counters, Endpoint, GpuBuffer, Path, PathState, Pieces, SharedWorker, Worker};
use rustix::thread::CpuSet;

use accesses::{Accesses, Exposed};
use atomics::Atomics;
use histogram::Histogram;
use lane::{Lane, Odometer, Timing, Workload};
use messages::Messages;
use payload::Payload;
pub use test::{Amount, Kind, Layout, Memory, Side, Test};

/// Finds each lane its counterpart on the other side.
pub trait Meeting: Sync {
    /// Returns the endpoint, and an index that both sides agree on. A lane without a worker calls this too,
    /// so that its counterpart learns why.
    fn meet(&self, worker: Result<&Worker, &rucx::Error>) -> Result<(Endpoint, u16)>;
}

/// One side of a test.
pub struct Bench<'a> {
    pub test: &'a Test,
    pub context: &'a Context,
    /// The processors to pin the lanes to, in turn.
    pub cpus: &'a [usize],
    pub meeting: &'a dyn Meeting,
}

/// What the client found.
pub struct Measurement {
    /// Messages, accesses or atomics, over all lanes. A ping-pong has two to an iteration.
    pub operations: u64,
    pub seconds: f64,
    /// One way for a ping-pong, there and back for a get or an atomic, and otherwise unknown.
    pub median: Option<f64>,
    pub p99: Option<f64>,
    /// Those of the first lane.
    pub paths: Vec<Path>,
    pub counters: Counters,
}

impl Measurement {
    pub fn rate(&self) -> f64 {
        self.operations as f64 / self.seconds
    }

    pub fn main_path(&self) -> Option<&Path> {
        self.paths.iter().find(|path| matches!(path.state, PathState::Main))
    }
}

impl Bench<'_> {
    /// Runs the client's side. Now and then it calls `show` with the share that is done.
    pub fn lead(&self, show: &mut dyn FnMut(f64)) -> Result<Measurement> {
        let mut lanes = self.run(Side::Client, show, |lane, workload| {
            let timing = lane.lead(workload)?;
            let seen = (lane.endpoint.paths(), lane.endpoint.counters()?);
            lane.dismiss()?;
            Ok((timing, seen))
        })?;
        let (Timing { mut iterations, mut span, mut times }, (paths, counters)) = lanes.remove(0);
        for (other, _) in lanes {
            iterations += other.iterations;
            span = span.start.min(other.span.start)..span.end.max(other.span.end);
            Histogram::add(&mut times, &other.times);
        }
        Ok(Measurement {
            operations: iterations * if self.test.kind.is_ping_pong() { 2 } else { 1 },
            seconds: (span.end - span.start).as_secs_f64(),
            median: times.percentile(50),
            p99: times.percentile(99),
            paths,
            counters,
        })
    }

    /// Runs the server's side.
    pub fn follow(&self) -> Result<()> {
        self.run(Side::Server, &mut |_| (), |lane, workload| lane.follow(workload)).map(drop)
    }

    fn run<T: Send>(&self, side: Side, show: &mut dyn FnMut(f64), part: Part<T>) -> Result<Vec<T>> {
        let shared = self.test.shares_worker.then(|| self.context.shared_worker());
        let odometers: Vec<_> = (0..self.test.threads).map(|_| Odometer::default()).collect();
        let (running, all_ended) = mpsc::channel::<()>();
        let began = Instant::now();
        thread::scope(|scope| {
            let mut lanes = Vec::new();
            for (ordinal, odometer) in odometers.iter().enumerate() {
                let (running, shared) = (running.clone(), shared.clone());
                lanes.push(scope.spawn(move || {
                    let _running = running;
                    self.run_lane(side, ordinal, shared, odometer, part)
                }));
            }
            drop(running);
            while all_ended.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                show(self.share_done(began.elapsed(), odometers[0].0.load(Relaxed)));
            }
            lanes
                .into_iter()
                .map(|lane| lane.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
                .collect()
        })
    }

    fn share_done(&self, elapsed: Duration, iterations: u64) -> f64 {
        match (self.test.warm_up, self.test.timed) {
            (Amount::Iterations(first), Amount::Iterations(then)) => {
                iterations as f64 / (first as f64 + then as f64)
            }
            (_, Amount::Iterations(timed)) => iterations as f64 / timed as f64,
            (Amount::Time(first), Amount::Time(then)) => elapsed.div_duration_f64(first + then),
            (_, Amount::Time(timed)) => elapsed.div_duration_f64(timed),
        }
        .min(1.0)
    }

    fn run_lane<T>(
        &self,
        side: Side,
        ordinal: usize,
        shared: Option<rucx::Result<SharedWorker>>,
        odometer: &Odometer,
        part: Part<T>,
    ) -> Result<T> {
        let worker = shared.unwrap_or_else(|| self.context.shared_worker());
        let (endpoint, index) = self.meeting.meet(worker.as_deref())?;
        let lane = Lane { test: self.test, side, index, worker: &*worker?, endpoint: &endpoint, odometer };
        let result = self.pin(ordinal).and_then(|()| match self.test.layouts[side as usize] {
            _ if lane.home().memory != Memory::Host => {
                // This starts the GPU, which would otherwise happen in the first round.
                let _first: GpuBuffer = Payload::new(vec![0], lane.home())?;
                play::<GpuBuffer, T>(&lane, part)
            }
            Layout::Contig => play::<Vec<u8>, T>(&lane, part),
            Layout::Iov => play::<Pieces<Vec<u8>>, T>(&lane, part),
        });
        match result {
            // The test is over, whether or not the peer is still there to see the close.
            Ok(_) => drop(endpoint.close().timeout(Duration::from_secs(2)).wait()),
            Err(_) => endpoint.abort(),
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

/// What a side does with a workload.
type Part<T> = fn(&Lane<'_>, &mut dyn Workload) -> Result<T>;

fn play<P: Payload, T>(lane: &Lane<'_>, part: Part<T>) -> Result<T> {
    let (kind, size) = (lane.test.kind, lane.test.size());
    if !(kind.is_put_or_get() || kind.is_atomic()) {
        return part(lane, &mut Messages::<P>::new(lane));
    }
    let (exposed, key) = Exposed::swap(lane)?;
    match size {
        _ if kind.is_put_or_get() => part(lane, &mut Accesses::<P>::new(lane, &exposed, &key)),
        4 => part(lane, &mut Atomics::<u32>::new(lane, &key)),
        _ => part(lane, &mut Atomics::<u64>::new(lane, &key)),
    }
}
