//! The size from which a message is better fetched by the kernel than copied through the ring.
//!
//! The kernel costs microseconds a message, and pins each page. The ring costs a second copy, which is cheap between
//! cores that share a cache and many times dearer between others. So a link times its own copies, and the size follows them.

use std::ops::RangeInclusive;
use std::time::Duration;

const SIZES: RangeInclusive<usize> = 12 << 10..=256 << 10;
/// The size before any copy is timed. It is low, since the ring's pages are worth touching only for lasting traffic.
const USUAL: usize = 20 << 10;
/// The time of a shorter copy says little.
pub(super) const LEAST_TIMED: usize = 8 << 10;
/// Messages are a flood once this many bytes have been written without an answer.
const FLOOD: usize = 512 << 10;

/// The kernel's time for a message, against the time that writing it into the ring takes.
const NANOS_A_MESSAGE: usize = 2400;
/// Bytes that the program has just written must leave its core either way, and the kernel's reads take them from the
/// buffer that it will write next.
const NANOS_A_KIB: usize = 160;
/// In a flood, both sides copy at once, and one call serves several messages.
const NANOS_A_KIB_IN_A_FLOOD: usize = 40;

pub(super) struct Crossover {
    usual: Threshold<NANOS_A_KIB>,
    in_a_flood: Threshold<NANOS_A_KIB_IN_A_FLOOD>,
}

impl Crossover {
    pub fn new() -> Self {
        Self { usual: Threshold(USUAL), in_a_flood: Threshold(USUAL) }
    }

    /// `most` is the longest message that the ring could hold several of.
    pub fn size(&self, most: usize, unanswered: usize) -> usize {
        (if unanswered < FLOOD { self.usual.0 } else { self.in_a_flood.0 }).min(most.max(USUAL))
    }

    pub fn note_copy(&mut self, length: usize, took: Duration) {
        self.usual.note_copy(length, took);
        self.in_a_flood.note_copy(length, took);
    }

    /// Creeps up, so that the ring is tried again now and then. A flood's first messages do that for the rest.
    pub fn note_rendezvous(&mut self, length: usize) {
        if length < *SIZES.end() {
            self.usual.set(self.usual.0 + self.usual.0 / 64);
        }
    }
}

struct Threshold<const NANOS_A_KIB: usize>(usize);

impl<const NANOS_A_KIB: usize> Threshold<NANOS_A_KIB> {
    /// Moves by a fixed step, so that a copy that was interrupted counts for no more than another.
    fn note_copy(&mut self, length: usize, took: Duration) {
        let by_kernel = NANOS_A_MESSAGE + (self.0 >> 10) * NANOS_A_KIB;
        let is_fast = took.as_nanos() * (self.0 as u128) < (by_kernel * length) as u128;
        self.set(if is_fast { self.0 + self.0 / 8 } else { self.0 - self.0 / 4 });
    }

    fn set(&mut self, size: usize) {
        self.0 = size.clamp(*SIZES.start(), *SIZES.end());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends 10,000 messages, of which the peer answers each `window`, and returns how many went through the ring.
    fn copied(crossover: &mut Crossover, length: usize, window: usize, nanos_a_kib: u64) -> usize {
        let mut unanswered = 0;
        let send = |index: &usize| {
            unanswered = if index.is_multiple_of(window) { 0 } else { unanswered };
            let is_copied = length < crossover.size(usize::MAX, unanswered);
            if is_copied {
                unanswered += length;
                crossover.note_copy(length, Duration::from_nanos(nanos_a_kib * length as u64 / 1024));
            } else {
                crossover.note_rendezvous(length);
            }
            is_copied
        };
        (0..10_000).filter(send).count()
    }

    #[test]
    fn messages_follow_the_speed_of_the_ring_both_ways() {
        for window in [1, 100] {
            let mut crossover = Crossover::new();
            assert!(copied(&mut crossover, 64 << 10, window, 15) > 9800);
            assert!((1..600).contains(&copied(&mut crossover, 64 << 10, window, 400)));
            assert!(copied(&mut crossover, 64 << 10, window, 15) > 9900);
        }
    }

    #[test]
    fn a_ring_between_far_cores_keeps_lone_messages_and_loses_a_flood() {
        assert!(copied(&mut Crossover::new(), 128 << 10, 1, 130) > 9800);
        assert!((1..=400).contains(&copied(&mut Crossover::new(), 128 << 10, 100, 130)));
    }

    #[test]
    fn a_few_long_messages_leave_the_ring_small() {
        let mut crossover = Crossover::new();
        (0..50).for_each(|_| crossover.note_rendezvous(64 << 10));
        assert!(crossover.size(usize::MAX, 0) < 64 << 10);
    }

    #[test]
    fn the_smallest_and_the_largest_messages_never_change_their_way() {
        assert_eq!(copied(&mut Crossover::new(), (12 << 10) - 1, 100, 1_000_000), 10_000);
        let mut crossover = Crossover::new();
        copied(&mut crossover, 16 << 10, 1, 0);
        assert_eq!(copied(&mut crossover, 256 << 10, 1, 0), 0);
    }

    #[test]
    fn a_ring_that_cannot_grow_gets_only_the_smallest() {
        let mut crossover = Crossover::new();
        copied(&mut crossover, 16 << 10, 1, 0);
        assert_eq!(crossover.size(512, 0), 20 << 10);
    }
}
