//! When a TCP link writes the frames that it has gathered.
//!
//! One write for a burst of frames costs far less than one for each, but the link is told neither where a burst ends
//! nor whether the program will compute after it. Programs repeat themselves, so each burst is expected to be as long
//! as the one before, and is written with its last frame. Whatever is left waits for the next progress call.

use std::time::{Duration, Instant};

/// Gathered frames that have waited this long show that the program went away after its burst.
const STALL: Duration = Duration::from_micros(50);
/// For this many bursts after such a stall, short ones are written frame by frame. For longer ones that would cost
/// more than the wait for the progress thread does.
const CAUTIOUS_BURSTS: u32 = 32;
const SHORT_BURST: u32 = 16;

pub(super) struct Burst {
    /// The frames since the last progress call, and those of the burst before.
    frames: u32,
    expected: u32,
    cautious_bursts: u32,
    /// Since when gathered frames of a short burst have been waiting.
    waiting_since: Option<Instant>,
}

impl Burst {
    pub fn new() -> Self {
        Self { frames: 0, expected: 1, cautious_bursts: 0, waiting_since: None }
    }

    #[inline]
    pub fn add_frame(&mut self) {
        self.frames = self.frames.wrapping_add(1);
    }

    /// Whether the latest frame should leave now.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.frames == self.expected || (self.frames <= SHORT_BURST && self.cautious_bursts > 0)
    }

    /// Notes whether anything is left gathered, after a frame or a write.
    #[inline]
    pub fn set_waiting(&mut self, is_waiting: bool) {
        if self.frames <= SHORT_BURST {
            self.waiting_since = is_waiting.then(|| self.waiting_since.unwrap_or_else(Instant::now));
        }
    }

    /// A progress call has come.
    #[inline]
    pub fn end(&mut self) {
        let since = self.waiting_since.take();
        let has_stalled = since.is_some_and(|since| self.frames <= SHORT_BURST && since.elapsed() > STALL);
        self.cautious_bursts =
            if has_stalled { CAUTIOUS_BURSTS } else { self.cautious_bursts.saturating_sub(1) };
        if self.frames > 0 {
            self.expected = std::mem::take(&mut self.frames);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames_that_are_due(burst: &mut Burst, count: u32) -> Vec<u32> {
        let due = (1..=count).filter(|_| {
            burst.add_frame();
            burst.is_due()
        });
        due.collect()
    }

    #[test]
    fn a_burst_as_long_as_the_last_leaves_with_its_last_frame() {
        let mut burst = Burst::new();
        for (count, due) in [(1, &[1][..]), (4, &[1]), (4, &[4]), (6, &[4]), (1, &[]), (1, &[1])] {
            assert_eq!(frames_that_are_due(&mut burst, count), due);
            burst.end();
        }
    }

    #[test]
    fn after_frames_were_left_waiting_a_short_burst_leaves_frame_by_frame() {
        let mut burst = Burst::new();
        frames_that_are_due(&mut burst, 4);
        burst.waiting_since = Instant::now().checked_sub(Duration::from_millis(1));
        burst.end();
        assert_eq!(frames_that_are_due(&mut burst, 3), [1, 2, 3]);
    }
}
