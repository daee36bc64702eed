//! How long to leave a link alone after writing to it.
//!
//! A look for the answer takes the cache line away from the other end. If that end is just writing the answer, the
//! line travels three times instead of once. So the first look waits until the answer is likely to be there.

use crate::sys::cycles;

/// The longest wait, in [`cycles`]: what a line needs to reach a far core and be answered.
const LONGEST: u64 = 700;
/// Every question shortens the wait by this part of a cycle, and a look that was too early lengthens it by a whole one.
/// With larger steps the two ends would disagree, and the quicker one would always be early.
const PARTS: u64 = 4;

#[derive(Default)]
pub(super) struct PollDelay {
    /// When the latest question was written.
    asked_at: u64,
    /// In [`PARTS`].
    wait: u64,
    /// Nobody has looked for its answer yet.
    is_due: bool,
}

impl PollDelay {
    #[inline(always)]
    pub fn note_question(&mut self) {
        let Some(now) = cycles() else { return };
        let turn = now.wrapping_sub(std::mem::replace(&mut self.asked_at, now));
        // An answer needs about half a turn. Without a limit near that, two ends would outwait each other.
        self.wait = self.wait.saturating_sub(1).min((turn / 4 * 3).min(LONGEST) * PARTS);
        self.is_due = true;
    }

    /// Waits, if this is the first look. Returns whether it is.
    #[inline(always)]
    pub fn before_look(&mut self) -> bool {
        if !self.is_due {
            return false;
        }
        self.is_due = false;
        while cycles().is_some_and(|now| now.wrapping_sub(self.asked_at) < self.wait / PARTS) {}
        true
    }

    #[inline(always)]
    pub fn note_early_look(&mut self) {
        self.wait += PARTS;
    }
}
