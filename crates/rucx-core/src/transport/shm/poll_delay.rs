//! How long to leave a link alone after writing to it.
//!
//! A poll for the reply takes the cache line away from the other end. If that end is just writing the reply, the
//! line travels three times instead of once. So the first poll waits until the reply is likely to be there.

use crate::sys::cycles;

/// The longest wait, in [`cycles`]: what a line needs to reach a far core and be answered.
const LONGEST: u64 = 700;
/// Every request shortens the wait by this part of a cycle, and a poll that was too early lengthens it by a whole one.
/// With larger steps the two ends would disagree, and the quicker one would always be early.
const PARTS: u64 = 4;

#[derive(Default)]
pub(super) struct PollDelay {
    /// When the latest request was written.
    sent_at: u64,
    /// In [`PARTS`].
    wait: u64,
    /// Nobody has polled for its reply yet.
    is_due: bool,
}

impl PollDelay {
    #[inline]
    pub fn note_request(&mut self) {
        let Some(now) = cycles() else { return };
        let turn = now.wrapping_sub(std::mem::replace(&mut self.sent_at, now));
        // A reply needs about half a turn. Without a limit near that, two ends would outwait each other.
        self.wait = self.wait.saturating_sub(1).min((turn / 4 * 3).min(LONGEST) * PARTS);
        self.is_due = true;
    }

    /// Waits, if this is the first poll. Returns whether it is.
    #[inline]
    pub fn before_poll(&mut self) -> bool {
        if !self.is_due {
            return false;
        }
        self.is_due = false;
        while cycles().is_some_and(|now| now.wrapping_sub(self.sent_at) < self.wait / PARTS) {}
        true
    }

    #[inline]
    pub fn note_early_poll(&mut self) {
        self.wait += PARTS;
    }
}
