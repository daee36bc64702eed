//! When a TCP link writes the frames that it has gathered.
//!
//! One write for a burst of frames costs far less than one for each, but the link is told neither where a burst ends
//! nor whether the program will compute after it. Programs repeat themselves, so each burst is expected to be as long
//! as the one before, and is written with its last frame. Whatever is left waits for the next progress call.

use std::time::{Duration, Instant};

/// A wait this much longer than the frames themselves could take shows that the program went away.
const STALL: Duration = Duration::from_micros(30);
const TIME_PER_FRAME: Duration = Duration::from_micros(2);
/// For this many bursts after such a stall, this many frames of each are written one by one.
const CAUTIOUS_BURSTS: u32 = 32;
const CAUTIOUS_FRAMES: u32 = 16;

#[derive(Default)]
pub(super) struct Burst {
    /// The frames since the last progress call, and those of the burst before.
    frames: u32,
    expected: u32,
    cautious_bursts: u32,
    /// Since when gathered frames have been waiting.
    waiting_since: Option<Instant>,
}

impl Burst {
    #[inline]
    pub fn add_frame(&mut self) {
        self.frames = self.frames.saturating_add(1);
    }

    /// Whether the latest frame should leave now.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.frames == self.expected.max(1) || (self.cautious_bursts > 0 && self.frames <= CAUTIOUS_FRAMES)
    }

    /// Notes whether anything is left gathered, after a frame or a write.
    #[inline]
    pub fn set_waiting(&mut self, is_waiting: bool) {
        if !is_waiting {
            self.waiting_since = None;
        } else if self.waiting_since.is_none() {
            self.waiting_since = Some(Instant::now());
        }
    }

    /// A progress call has come.
    pub fn end(&mut self) {
        let allowed = STALL + TIME_PER_FRAME * self.frames;
        let has_stalled = self.waiting_since.take().is_some_and(|since| since.elapsed() > allowed);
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
        let mut burst = Burst::default();
        for (count, due) in [(1, &[1][..]), (4, &[1]), (4, &[4]), (6, &[4]), (1, &[]), (1, &[1])] {
            assert_eq!(frames_that_are_due(&mut burst, count), due);
            burst.end();
        }
    }

    #[test]
    fn after_frames_were_left_waiting_a_short_burst_leaves_frame_by_frame() {
        let mut burst = Burst::default();
        frames_that_are_due(&mut burst, 4);
        burst.waiting_since = Instant::now().checked_sub(Duration::from_millis(1));
        burst.end();
        assert_eq!(frames_that_are_due(&mut burst, 3), [1, 2, 3]);
    }
}
