//! The fast path of a blocking send, by which a burst of short messages shares its system calls.
//!
//! The first message leaves at once. Those that follow close behind are left with the link, which writes them when it
//! has enough, with the next call that waits, or else from the progress thread.

use std::time::{Duration, Instant};

use rucx_core::EndpointId;

use crate::state::State;

/// After a longer pause, a write of its own adds little to what a message costs the program.
const LONGEST_GAP: Duration = Duration::from_micros(20);

#[derive(Default)]
pub struct Burst {
    /// When the latest send ended, unless some call has waited since.
    pub latest: Option<Instant>,
    /// Some message has been left with a link.
    pub has_buffered: bool,
}

impl State {
    /// Returns whether the message needs nothing more. If not, it has left no trace.
    pub fn try_send_short(&mut self, id: EndpointId, tag: u64, bytes: &[u8]) -> bool {
        if self.peers.get(&id).is_none_or(|peer| peer.end.is_some()) {
            return false;
        }
        if self.engine.try_send_tag_inline(id, tag, bytes).is_some() {
            return true;
        }
        let (Some(latest), now) = (&mut self.burst.latest, Instant::now()) else { return false };
        let is_sent = now - *latest < LONGEST_GAP && self.engine.try_buffer_tag(id, tag, bytes);
        (*latest, self.burst.has_buffered) = (now, self.burst.has_buffered || is_sent);
        is_sent
    }
}
