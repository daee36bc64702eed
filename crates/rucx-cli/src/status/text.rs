//! A status, for people.

use std::fs;

use anyhow::Result;
use rucx_core::{Awaited, EndpointStatus, Entry, Queue, WorkerStatus};

use super::asking::Process;
use crate::peer::printable;
use crate::{print_line, units};

/// The rest are summed up. `--json` has them all.
const MOST_ENDPOINTS: usize = 32;

/// How a process's tags are to be read.
#[derive(Clone, Copy)]
pub enum Tags {
    Plain,
    /// From the top: MPI's tag (24 bits), the sender's rank (20) and the communicator (20).
    OpenMpi,
}

impl Tags {
    pub fn of(process: &Process) -> Self {
        let maps = fs::read(format!("/proc/{}/maps", process.pid)).unwrap_or_default();
        if String::from_utf8_lossy(&maps).contains("/libopen-pal.") { Self::OpenMpi } else { Self::Plain }
    }

    pub fn tag(self, entry: &Entry) -> String {
        let (Some(tag), mask) = (entry.tag, entry.mask.unwrap_or(u64::MAX)) else {
            return "no tag".to_owned();
        };
        match self {
            Self::Plain if mask == u64::MAX => format!("tag {tag:#x}"),
            Self::Plain => format!("tag {tag:#x} under mask {mask:#x}"),
            Self::OpenMpi => {
                let field = |lowest_bit: u32, value: i64| match mask >> lowest_bit & 1 {
                    0 => "any".to_owned(),
                    _ => value.to_string(),
                };
                // Open MPI's own collectives have negative tags.
                let (own, source) = (field(40, tag as i64 >> 40), field(20, (tag >> 20 & 0xf_ffff) as i64));
                format!("tag {tag:#x} (MPI tag {own}, source {source}, communicator {})", tag & 0xf_ffff)
            }
        }
    }

    pub fn describe(self, entry: &Entry) -> String {
        format!("{} with {}", units::amount(entry.size), self.tag(entry))
    }
}

pub fn peer_of(endpoint: &EndpointStatus) -> String {
    endpoint.peer.as_ref().map_or_else(|| endpoint.queues.name.clone(), ToString::to_string)
}

fn line(depth: usize, text: String) -> Result<()> {
    print_line(format_args!("{:1$}{2}", "", 2 * depth, printable(&text)))
}

pub fn list(processes: &[Process]) -> Result<()> {
    if processes.is_empty() {
        return print_line("no process of yours on this host uses rucx");
    }
    print_line(format!(
        "{:>8} {:>6} {:>8} {:>10} {:>10}  STATE    COMMAND",
        "PID", "RANK", "WORKERS", "ENDPOINTS", "WAITING"
    ))?;
    for process in processes {
        let rank =
            process.name.as_ref().and_then(|name| name.rank).map_or("-".to_owned(), |rank| rank.to_string());
        let endpoints = || process.workers.iter().flat_map(|worker| &worker.endpoints);
        let receives = process.workers.iter().map(|worker| worker.posted_receives.count);
        let waiting: u64 = endpoints().map(|endpoint| endpoint.queues.sends.count).chain(receives).sum();
        let (Process { pid, state, command, .. }, workers) =
            (process, process.workers.len() + process.silent_workers.len());
        line(
            0,
            format!(
                "{pid:>8} {rank:>6} {workers:>8} {:>10} {waiting:>10}  {state:<8} {command}",
                endpoints().count()
            ),
        )?;
    }
    Ok(())
}

/// With `earlier`, an older status and the seconds since, it shows rates too.
pub fn show(process: &Process, earlier: Option<(&[Process], f64)>) -> Result<()> {
    line(0, format!("{}: {}, {}", process.title(), process.command, process.state))?;
    for worker in &process.workers {
        let before = earlier.and_then(|(processes, seconds)| {
            Some((
                processes.iter().flat_map(|process| &process.workers).find(|own| own.id == worker.id)?,
                seconds,
            ))
        });
        show_worker(worker, Tags::of(process), before)?;
    }
    process.silent_workers.iter().try_for_each(|id| line(1, format!("worker {id}: no answer")))
}

fn show_worker(worker: &WorkerStatus, tags: Tags, before: Option<(&WorkerStatus, f64)>) -> Result<()> {
    line(1, format!("worker {}", worker.id))?;
    let mut endpoints: Vec<_> = worker.endpoints.iter().collect();
    endpoints.sort_by_key(|own| {
        own.queues.sends.count + own.queues.transfers == 0 && own.queues.silent_for.is_none()
    });
    for endpoint @ EndpointStatus { paths, queues, .. } in endpoints.iter().take(MOST_ENDPOINTS) {
        let state = queues.error.as_ref().unwrap_or(&queues.state);
        let by = if paths.is_empty() { String::new() } else { format!(" by {}", paths.join(" and ")) };
        let [sent, received] = [queues.bytes_sent, queues.bytes_received].map(units::amount);
        line(
            2,
            format!(
                "endpoint {} to {}{by}: {state}; sent {sent}, received {received}",
                queues.id,
                peer_of(endpoint)
            ),
        )?;
        if let Some(rates) = before.and_then(|(worker, seconds)| super::Rates::of(endpoint, worker, seconds))
        {
            let [sent, received] = [rates.bytes_sent, rates.bytes_received].map(units::bandwidth);
            line(
                3,
                format!("sending {sent}, receiving {received}; messages {}", units::rate(rates.messages)),
            )?;
        }
        if queues.transfers > 0 {
            line(3, format!("{} transfers and flushes wait for the peer", queues.transfers))?;
        }
        show_queue(3, "pending sends", &queues.sends, tags)?;
    }
    if let Some(more @ 1..) = endpoints.len().checked_sub(MOST_ENDPOINTS) {
        line(2, format!("and {more} more endpoints"))?;
    }
    show_queue(2, "posted receives", &worker.posted_receives, tags)?;
    show_queue(2, "unmatched messages", &worker.unmatched_messages, tags)
}

fn show_queue(depth: usize, what: &str, queue: &Queue, tags: Tags) -> Result<()> {
    if queue.count == 0 {
        return Ok(());
    }
    line(depth, format!("{what}: {}, of {}", queue.count, units::amount(queue.bytes)))?;
    for entry in &queue.oldest {
        let awaited = match entry.waits_for {
            Awaited::Message => "a message",
            Awaited::Receive => "a receive",
            Awaited::Credit => "credit",
            Awaited::Connection => "the connection",
            Awaited::Link => "the link",
        };
        let endpoint = entry.endpoint.map(|id| format!(", endpoint {id}")).unwrap_or_default();
        line(
            depth + 1,
            format!("{}{endpoint}: has waited {:.1} s for {awaited}", tags.describe(entry), entry.age),
        )?;
    }
    match queue.count.saturating_sub(queue.oldest.len() as u64) {
        0 => Ok(()),
        more => line(depth + 1, format!("and {more} younger ones")),
    }
}
