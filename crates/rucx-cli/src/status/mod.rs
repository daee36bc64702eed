//! `rucx status`: what running processes wait for, and why.

mod asking;
mod diagnosis;
mod text;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use rucx_core::{EndpointStatus, WorkerStatus};
use serde::Serialize;
use serde_json::json;

use crate::peer::printable;
use crate::print_line;
use asking::Process;

/// Between the two looks that tell a job that stands from one that moves. Peers have this long to answer.
const PAUSE: Duration = Duration::from_millis(250);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    /// The processes to show in full. Without any, it lists yours that use rucx
    #[arg(value_name = "PID")]
    pids: Vec<u32>,

    /// Print JSON, a line for each look
    #[arg(long)]
    json: bool,

    /// Show it again every second, with rates, until the processes have ended
    #[arg(short, long)]
    watch: bool,
}

/// Of one endpoint, a second.
#[derive(Serialize)]
struct Rates {
    worker: String,
    endpoint: u64,
    bytes_sent: f64,
    bytes_received: f64,
    messages: f64,
}

impl Rates {
    fn of(
        EndpointStatus { queues: now, .. }: &EndpointStatus,
        before: &WorkerStatus,
        seconds: f64,
    ) -> Option<Self> {
        let old = &before.endpoints.iter().find(|old| old.queues.id == now.id)?.queues;
        let rate = |now: u64, old: u64| now.saturating_sub(old) as f64 / seconds;
        Some(Self {
            worker: before.id.clone(),
            endpoint: now.id,
            bytes_sent: rate(now.bytes_sent, old.bytes_sent),
            bytes_received: rate(now.bytes_received, old.bytes_received),
            messages: rate(now.messages, old.messages),
        })
    }

    fn all(before: &[Process], now: &[Process], seconds: f64) -> Vec<Self> {
        let mut rates = Vec::new();
        for worker in now.iter().flat_map(|process| &process.workers) {
            for old in before.iter().flat_map(|process| &process.workers).filter(|old| old.id == worker.id) {
                rates.extend(worker.endpoints.iter().filter_map(|endpoint| Self::of(endpoint, old, seconds)));
            }
        }
        rates
    }
}

pub fn main(Options { pids, json, watch }: Options) -> Result<()> {
    let is_list = pids.is_empty() && !watch;
    let (mut before, mut since) = (asking::ask(&pids, !is_list)?, Instant::now());
    if let Some(&pid) = pids.iter().find(|&&pid| before.iter().all(|process| process.pid != pid)) {
        bail!("process {pid} {}", why_not_found(pid));
    }
    if is_list {
        return if json { print_line(json!({ "processes": before })) } else { text::list(&before) };
    }
    loop {
        std::thread::sleep(if watch { WATCH_INTERVAL } else { PAUSE });
        let (now, seconds) = (asking::ask(&pids, watch)?, since.elapsed().as_secs_f64());
        let diagnoses = diagnosis::diagnose(&before, &now);
        if json {
            print_line(
                json!({ "processes": now, "rates": Rates::all(&before, &now, seconds), "diagnoses": diagnoses }),
            )?;
        } else {
            now.iter().try_for_each(|process| text::show(process, watch.then_some((&before, seconds))))?;
            diagnoses
                .iter()
                .try_for_each(|found| print_line(format!("diagnosis: {}", printable(&found.text))))?;
        }
        if !watch || now.is_empty() {
            return Ok(());
        }
        if !json {
            print_line("")?;
        }
        (before, since) = (now, Instant::now());
    }
}

fn why_not_found(pid: u32) -> &'static str {
    let network = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    match fs::metadata(format!("/proc/{pid}")) {
        Err(_) => "does not exist",
        Ok(folder) if folder.uid() != rustix::process::geteuid().as_raw() => {
            "is another user's, and only that user may ask it"
        }
        Ok(_) if network(&pid.to_string()).is_some_and(|own| Some(own) != network("self")) => {
            "is in another network namespace; ask from there, as with `nsenter --net`"
        }
        Ok(_) => {
            "does not use rucx, or has no peer yet; for an MPI job, name the ranks that `rucx status` lists"
        }
    }
}
