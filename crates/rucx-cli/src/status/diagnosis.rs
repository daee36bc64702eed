//! Why a job does not move, as far as two looks at it can tell.

use rucx_core::{Awaited, EndpointStatus, ProcessName, WorkerStatus};
use serde::Serialize;

use super::asking::{Process, is_stopped};
use super::text::{Tags, peer_of};
use crate::units;

#[derive(Serialize)]
pub struct Diagnosis {
    pub pid: u32,
    /// `docs/program.md` lists them.
    pub kind: &'static str,
    pub text: String,
}

/// A million peers that are stopped have one cause.
const MOST_OF_A_KIND: usize = 4;

pub fn diagnose(before: &[Process], now: &[Process]) -> Vec<Diagnosis> {
    let mut found = Vec::new();
    for process in now {
        let mut causes = Vec::new();
        match process.state {
            "stopped" => causes.push(("stopped", "it is stopped, by a signal or a debugger".to_owned())),
            "silent" => causes.push(("stopped", "it does not answer: it may be frozen".to_owned())),
            _ => {}
        }
        for id in &process.silent_workers {
            let why = "its program computes inside a callback, or with BACKGROUND_PROGRESS off";
            causes.push(("no_progress", format!("nobody makes progress on worker {id}: {why}")));
        }
        for worker in &process.workers {
            causes.extend(worker.endpoints.iter().filter_map(absent_peer).take(MOST_OF_A_KIND));
            let earlier =
                before.iter().flat_map(|process| &process.workers).find(|earlier| earlier.id == worker.id);
            if earlier.is_some_and(|earlier| activity(earlier) == activity(worker)) {
                causes.extend(deadlocks(worker, Tags::of(process)));
            }
        }
        let (pid, title) = (process.pid, process.title());
        found.extend(causes.into_iter().map(|(kind, text)| Diagnosis {
            pid,
            kind,
            text: format!("{title}: {text}"),
        }));
    }
    found
}

fn activity(worker: &WorkerStatus) -> (u64, u64, u64) {
    let messages = worker.endpoints.iter().map(|endpoint| endpoint.queues.messages).sum();
    (messages, worker.posted_receives.count, worker.unmatched_messages.count)
}

fn absent_peer(endpoint: &EndpointStatus) -> Option<(&'static str, String)> {
    let (peer, queues) = (peer_of(endpoint), &endpoint.queues);
    let is_connecting = queues.state == "connecting";
    if queues.silent_for.is_none() && !is_connecting {
        return None;
    }
    let is_here = |name: &&ProcessName| name.host == ProcessName::own().host;
    Some(if endpoint.peer.as_ref().filter(is_here).is_some_and(|name| is_stopped(name.pid)) {
        ("peer_stopped", format!("its peer, {peer}, is stopped"))
    } else if let Some(silence) = queues.silent_for {
        let why = "it is stopped, cut off, or computes with BACKGROUND_PROGRESS off";
        ("peer_silent", format!("its peer, {peer}, has not answered for {}: {why}", units::time(silence)))
    } else {
        (
            "not_connected",
            format!("it has no connection to {peer} yet: that is stopped, or cannot be reached"),
        )
    })
}

fn deadlocks(worker: &WorkerStatus, tags: Tags) -> Vec<(&'static str, String)> {
    let both_send = |endpoint: &EndpointStatus| {
        let sends = &endpoint.queues.sends.oldest;
        let send = sends.iter().find(|send| matches!(send.waits_for, Awaited::Receive | Awaited::Credit))?;
        let text = format!(
            "both sides are sending and nobody receives: it waits to send {} to {}, whose own messages lie unmatched here. \
             Post a receive before the send",
            tags.describe(send),
            peer_of(endpoint)
        );
        (endpoint.queues.unmatched > 0).then_some(("both_send", text))
    };
    let mut found: Vec<_> = worker.endpoints.iter().filter_map(both_send).take(MOST_OF_A_KIND).collect();
    if worker.posted_receives.count > 0 {
        let errors = worker.endpoints.iter().filter_map(|endpoint| endpoint.queues.error.as_ref());
        let text = |error| format!("a receive waits, perhaps for a peer that has gone: {error}");
        found.extend(errors.take(MOST_OF_A_KIND).map(|error| ("peer_failed", text(error))));
    }
    let Some(message) = worker.unmatched_messages.oldest.first() else { return found };
    let sender = worker.endpoints.iter().find(|endpoint| Some(endpoint.queues.id) == message.endpoint);
    let (tag, sender) =
        (tags.tag(message), sender.map_or_else(|| "a peer that has gone".to_owned(), peer_of));
    match worker.posted_receives.oldest.first() {
        Some(receive) => found.push((
            "tag_mismatch",
            format!("a receive waits for {} while {tag}, from {sender}, lies unmatched", tags.tag(receive)),
        )),
        None if found.is_empty() => {
            found.push((
                "no_receive",
                format!("{tag}, from {sender}, lies unmatched, and no receive is posted"),
            ));
        }
        None => {}
    }
    found
}
