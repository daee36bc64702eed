//! What a worker tells of itself: to `rucx status`, to `rucx run`, and in its log at its end.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::Write;

use serde::{Deserialize, Serialize};

use super::Engine;
use crate::connect::{EndpointStatus, Inquiry, WorkerStatus};
use crate::sys::coarse_millis;
use crate::sys::identity::ProcessName;
use crate::{Config, Context, INLINE_LIMIT, Path, PathState};

/// A line of a file in `REPORT_DIR`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// Who wrote it.
    pub process: ProcessName,
    /// The worker that it is about.
    pub worker: u64,
    /// How far that has come.
    pub stage: Stage,
}

/// A stage in a worker's life. A process that is killed never reports the last.
#[derive(Debug, Serialize, Deserialize)]
pub enum Stage {
    /// It has been made.
    Started,
    /// It has an endpoint with a link.
    Connected,
    /// It has been destroyed, having sent this many bytes by each transport that it has used.
    Ended(BTreeMap<String, u64>),
}

/// Tells `rucx run`, if that has asked. A report that cannot be written must not harm the job.
pub(super) fn report(context: &Context, worker: u64, stage: impl FnOnce() -> Stage) {
    let (config, process) = (context.config(), context.process());
    let is_asked = |_: &_| process.rank.is_none_or(|rank| (rank as usize) < config.reporting_ranks);
    let Some(folder) = config.report_dir.as_ref().filter(is_asked) else { return };
    let line = serde_json::to_string(&Report { process: process.clone(), worker, stage: stage() });
    let name = format!("{}-{}", process.host.replace('/', "_"), process.pid);
    let file = OpenOptions::new().append(true).create(true).open(folder.join(name));
    if let Err(error) = file.and_then(|mut file| file.write_all((line? + "\n").as_bytes())) {
        tracing::debug!("cannot report to {}: {error}", folder.display());
    }
}

/// For `PROTO_INFO`. Without a threshold that is `set`, the link's `own` applies.
pub(super) fn print_protocols(name: &str, path: &Path, set: Option<usize>, own: usize) {
    let (threshold, origin) = set.map_or((own, "the link's choice at present"), |set| (set, "RNDV_THRESH"));
    let sizes = match path.state {
        PathState::Rail => "parts of large messages".to_owned(),
        _ => format!(
            "inline below {} B, eager below {threshold} B, and rendezvous from there ({origin})",
            threshold.min(INLINE_LIMIT + 1)
        ),
    };
    Config::write_to_stderr(&format!("rucx: {name}: {path}: {sizes}\n"));
}

impl Engine {
    pub(super) fn answer(&mut self, Inquiry { pings, answer }: Inquiry) {
        if answer.is_closed() {
            return;
        }
        let now = coarse_millis();
        self.protocol.set_time(now);
        let (unmatched_messages, by_sender) = self.protocol.unmatched_messages();
        let endpoints = self.protocol.endpoints.iter().map(|(id, endpoint)| EndpointStatus {
            peer: self.connections.all.get(id).and_then(|connection| connection.process.clone()),
            paths: self.paths_in_use(id).map(|path| path.to_string()).collect(),
            queues: endpoint.queues(by_sender.get(&id).copied().unwrap_or_default(), now),
        });
        let (id, endpoints, events) =
            (format!("{:016x}", self.id()), endpoints.collect(), self.backlog() as u64);
        let posted_receives = self.protocol.posted_receives();
        let _ = answer.send(WorkerStatus { id, endpoints, posted_receives, unmatched_messages, events });
        if pings {
            self.protocol.ping_peers();
        }
    }

    pub(super) fn report_end(&self) {
        let (messages, _) = self.protocol.unmatched_messages();
        if let Some(oldest) = messages.oldest.first() {
            let (count, tag) = (messages.count, oldest.tag.unwrap_or(0));
            tracing::warn!(
                "a worker was destroyed with {count} unmatched message{}; the oldest has tag {tag:#x} and {} bytes",
                if count == 1 { "" } else { "s" },
                oldest.size
            );
        }
        report(&self.context, self.id(), || Stage::Ended(self.protocol.bytes_by_transport()));
        if self.context.config().stats {
            self.print_counters();
        }
    }

    fn print_counters(&self) {
        let mut text = format!("rucx: worker {:016x}: {}\n", self.id(), self.counters());
        for (id, endpoint) in &self.protocol.endpoints {
            text += &format!("rucx:   {}: {}\n", endpoint.name, endpoint.counters());
            for path in self.paths_in_use(id) {
                text += &format!(
                    "rucx:     {path}: sent {} B, received {} B\n",
                    path.bytes_sent, path.bytes_received
                );
            }
        }
        Config::write_to_stderr(&text);
    }
}
