//! `rucx perftest`: turns flags into jobs, runs each against a peer, and reports.

mod flags;
mod plot;
mod report;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::{Args, ValueHint};
use rucx::Context;

use crate::peer::{Peer, PeerOptions, Route};
use crate::units;
use flags::{Job, TestFlags};
use report::{Output, Report, Row};

const DEFAULT_SWEEP: &str = "8:4M";

#[derive(Args)]
#[command(mut_arg("listen", |listen| listen.conflicts_with_all(["TestFlags", "batch", "sweep", "plot", "json", "csv"])))]
pub struct Options {
    #[command(flatten)]
    peer_options: PeerOptions,

    /// The processors to pin threads to, in turn; on one host, the client's and then the server's
    #[arg(short, long, value_delimiter = ',', value_parser = parse_cpu)]
    cpus: Vec<usize>,

    #[command(flatten)]
    flags: TestFlags,

    /// A file with a test on each line: a name, then flags; several files give every combination
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    batch: Vec<PathBuf>,

    /// Run at every size from MIN to MAX, doubling each time [default: 8:4M]
    #[arg(long, value_name = "MIN:MAX", value_parser = parse_sweep)]
    #[arg(num_args = 0..=1,  default_missing_value = DEFAULT_SWEEP)]
    sweep: Option<std::vec::Vec<usize>>,

    /// Draw latency and bandwidth against size; without -b, this implies --sweep
    #[arg(long, value_name = "FILE.svg", value_hint = ValueHint::FilePath, help_heading = "Output")]
    plot: Option<PathBuf>,

    #[command(flatten)]
    output: Output,
}

pub fn main(mut options: Options) -> Result<()> {
    if options.peer_options.host.is_none() {
        options.flags.sleep_if_oversubscribed();
    }
    if options.plot.is_some() && options.batch.is_empty() && options.sweep.is_none() {
        options.sweep = parse_sweep(DEFAULT_SWEEP).ok();
    }
    let Options { peer_options, cpus, flags, batch, .. } = &options;
    if peer_options.listen {
        return peer_options.serve(&crate::context()?, cpus);
    }
    let jobs = flags.jobs(batch, options.sweep.as_deref())?;
    jobs.iter().try_for_each(|job| job.test.check(if peer_options.host.is_some() { 1 } else { 2 }))?;
    if let Some(path) = &options.plot {
        let is_svg = path.extension().is_none_or(|extension| extension.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "--plot draws SVG, so {} is the wrong name for it", path.display());
        try_writing(path).with_context(|| format!("cannot write {}", path.display()))?;
    }

    let context = crate::context()?;
    let mut peer = match &peer_options.host {
        Some(host) => Peer::dial(&context, host, peer_options.port, cpus.clone())?,
        None => {
            let theirs = cpus.iter().cycle().skip(flags.threads()).take(cpus.len());
            Peer::start(&context, [cpus.clone(), theirs.copied().collect()])?
        }
    };
    let mut report = Report::new(options.output, &jobs);
    let second = peer_options.host.is_none().then(|| tcp_beside_shared_memory(&context)).flatten();
    let outcome = run(&mut peer, &jobs, second.as_ref(), &mut report);
    // What was measured before a failure is still worth having.
    let outcome = if report.rows.is_empty() { outcome } else { report.finish().and(outcome) };
    peer.end(outcome)?;

    let Some(path) = &options.plot else { return Ok(()) };
    fs::write(path, plot::draw(&report.rows)?).with_context(|| format!("cannot write {}", path.display()))
}

/// Runs the jobs on the best path, and then on the `second`.
fn run(peer: &mut Peer, jobs: &[Job], second: Option<&Route>, report: &mut Report) -> Result<()> {
    let passes: Vec<_> = [None].into_iter().chain(second.map(|route| Some([route, route]))).collect();
    let total = (passes.len() * jobs.len()) as f64;
    for routes in passes {
        for job in jobs {
            let mut progress = |share| report.show_progress(job, (report.rows.len() as f64 + share) / total);
            progress(0.0);
            let found = peer.measure(&job.test, routes, &mut progress);
            report.clear_progress();
            let found = found.with_context(|| format!("{} at {}", job.name, units::size(job.test.size())))?;
            report.add(Row::new(job, &found))?;
        }
    }
    Ok(())
}

/// On one host, TCP gets rows of its own where the settings allow both it and shared memory.
fn tcp_beside_shared_memory(context: &Context) -> Option<Route> {
    Route::local_tcp(context).filter(|_| Route::has(context, "shm"))
}

/// Finds out, before a long run, whether its result can be written. It leaves the file as it was.
fn try_writing(path: &Path) -> io::Result<()> {
    match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            File::options().write(true).open(path).map(drop)
        }
        Err(error) => Err(error),
    }
}

fn parse_cpu(text: &str) -> Result<usize, String> {
    let cpu = text.parse().ok().filter(|&cpu| cpu < rustix::thread::CpuSet::MAX_CPU);
    cpu.ok_or_else(|| "it takes numbers of processors, such as 0,1".to_owned())
}

fn parse_sweep(text: &str) -> Result<Vec<usize>, String> {
    let (least, most) = text.split_once(':').ok_or("it takes two sizes, such as 8:4M")?;
    let (least, most) = (units::parse_size(least)?, units::parse_size(most)?);
    if least == 0 || least > most {
        return Err("the sizes must rise, from at least 1".to_owned());
    }
    Ok(std::iter::successors(Some(least), |size| size.checked_mul(2).filter(|&next| next <= most)).collect())
}
