//! Checks for tests and fuzzers that need the protocol's insides.

use super::wire::Frame;
use super::{Counters, Protocol, WorkerState};

pub(super) fn encode(frame: Frame<'_>) -> (u8, Vec<u8>) {
    let (kind, length) = match frame {
        Frame::Message(message) => message.shape(),
        Frame::Control(control) => (control.words().kind, control.words().len()),
    };
    let mut bytes = vec![0; length];
    match frame {
        Frame::Message(message) => message.encode(&mut bytes),
        Frame::Control(control) => control.words().encode(&mut bytes),
    }
    (kind, bytes)
}

/// Bytes that are a frame must be the same frame once it is written again.
pub(crate) fn check_frame(kind: u8, bytes: &[u8]) {
    if let Some(frame) = Frame::decode(kind, bytes) {
        let (same_kind, again) = encode(frame);
        assert!(same_kind == kind && again.len() <= bytes.len());
        assert_eq!(Frame::decode(kind, &again), Some(frame));
    }
}

impl Protocol {
    /// A worker whose endpoints are closed, and whose messages are received, must hold nothing.
    pub fn assert_empty(&self) {
        let WorkerState { common, tags, rndv, rma, closing, fetches, .. } = &self.worker;
        let Counters { posted_receives, unexpected_messages, unexpected_bytes, .. } = self.counters();
        let leftovers = [
            ("endpoints", self.endpoints.len()),
            ("posted receives", posted_receives as usize),
            ("unexpected messages", unexpected_messages as usize),
            ("bytes of the budget", unexpected_bytes as usize),
            ("bytes of active messages and RTSs", common.budget.held_besides()),
            ("rendezvous", rndv.entries.len()),
            ("fetches", fetches.len()),
            ("compound operations", rma.compounds.all.len()),
            ("flushes of the worker", rma.flushes.len()),
            ("receives to post again", tags.has_receives_to_repost().into()),
            ("timed closes", closing.len()),
            ("unflushed endpoints", rma.unflushed.len()),
        ];
        for (what, count) in leftovers {
            assert_eq!(count, 0, "{what} are left");
        }
    }
}
