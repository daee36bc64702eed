//! A short poll before a worker is armed.
//!
//! A sleep and its wake-up cost tens of microseconds, and an answer often comes sooner than that. The poll lasts for
//! as long as it has lately been worth it, so a program whose messages are far apart spends next to nothing on it.

use std::time::{Duration, Instant};

use crate::worker::{Core, with_state};

/// Longer than a peer needs to wake up and answer, so that two sides that both sleep find their way back to polling.
const LONGEST: Duration = Duration::from_micros(100);
/// From then on the poll yields, since the peer may be waiting for this very core.
const YIELD_AFTER: Duration = Duration::from_micros(3);
const POLLS_PER_CLOCK_READ: u32 = 16;

#[derive(Default)]
pub struct Spin {
    time: Duration,
    /// When the latest poll gave up.
    gave_up_at: Option<Instant>,
}

/// Makes progress, with events left queued, until something moves or the time is up. Returns whether anything moved.
pub fn poll_briefly(core: &Core) -> bool {
    // The lock is released between polls, since other threads may want to send.
    let has_moved = || with_state(core, |state| state.engine.poll_before_sleep());
    let start = Instant::now();
    let limit = with_state(core, |state| {
        // The last sleep was so short that a full poll would have saved it.
        if state.spin.gave_up_at.take().is_some_and(|then| start - then < 2 * LONGEST) {
            state.spin.time = LONGEST;
        }
        state.spin.time
    });
    let mut elapsed = Duration::ZERO;
    while elapsed < limit {
        if (0..POLLS_PER_CLOCK_READ).any(|_| has_moved()) {
            return true;
        }
        elapsed = start.elapsed();
        if elapsed > YIELD_AFTER {
            std::thread::yield_now();
        }
    }
    with_state(core, |state| state.spin = Spin { time: limit / 4, gave_up_at: Some(start + elapsed) });
    false
}
