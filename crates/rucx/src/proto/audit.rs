//! The check that a worker whose endpoints are closed, and whose messages are received, holds nothing.

use super::{Counters, Protocol};

impl Protocol {
    pub fn assert_empty(&self) {
        let (hub, counters) = (&self.hub, self.counters());
        let Counters { posted_receives, unexpected_messages, unexpected_bytes, .. } = counters;
        let leftovers = [
            ("endpoints", self.endpoints.len()),
            ("posted receives", posted_receives as usize),
            ("unexpected messages", unexpected_messages as usize),
            ("bytes of the budget", unexpected_bytes as usize),
            ("parcels", hub.parcels.entries.len()),
            ("fetches", hub.fetches.len()),
            ("flushes of the worker", hub.joins.len()),
            ("receives to post again", hub.jilted.len()),
            ("timed waits", hub.timed.len()),
            ("unflushed endpoints", hub.unflushed.len()),
        ];
        for (what, count) in leftovers {
            assert_eq!(count, 0, "{what} are left");
        }
    }
}
