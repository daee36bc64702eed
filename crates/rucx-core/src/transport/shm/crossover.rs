//! The size from which a message is better fetched by the kernel than copied through the ring.
//!
//! The kernel costs microseconds a message. The ring costs a second copy, which is cheap between cores that share a
//! cache and many times dearer between others. So a link times its own copies, and the size follows them.

use std::ops::RangeInclusive;
use std::time::Duration;

const SIZES: RangeInclusive<usize> = 12 << 10..=256 << 10;
/// The size before any copy is timed. It is low, since the ring's pages are worth touching only for lasting traffic.
const USUAL: usize = 20 << 10;
/// Both ways take about as long for a message that needs this many nanoseconds to be written into the ring.
const EVEN_NANOS: usize = 3600;
/// The time of a shorter copy says little.
pub(super) const LEAST_TIMED: usize = 8 << 10;

pub(super) struct Crossover(usize);

impl Crossover {
    pub fn new() -> Self {
        Self(USUAL)
    }

    /// `most` is the longest message that the ring could hold several of.
    pub fn size(&self, most: usize) -> usize {
        self.0.min(most.max(USUAL))
    }

    /// Moves by a fixed step, so that a copy that was interrupted counts for no more than another.
    pub fn note_copy(&mut self, length: usize, took: Duration) {
        let is_fast = took.as_nanos() * (self.0 as u128) < (EVEN_NANOS * length) as u128;
        self.set(if is_fast { self.0 + self.0 / 16 } else { self.0 - self.0 / 16 });
    }

    /// Creeps up, so that the ring is tried again now and then.
    pub fn note_rendezvous(&mut self, length: usize) {
        if length < *SIZES.end() {
            self.set(self.0 + self.0 / 512);
        }
    }

    fn set(&mut self, size: usize) {
        self.0 = size.clamp(*SIZES.start(), *SIZES.end());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends 10,000 lone messages, and returns how many of them went through the ring.
    fn copied(crossover: &mut Crossover, length: usize, nanos_a_kib: u64) -> usize {
        let send = |_: &usize| {
            let is_copied = length < crossover.size(usize::MAX);
            if is_copied {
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
        let mut crossover = Crossover::new();
        assert!(copied(&mut crossover, 64 << 10, 15) > 9000);
        assert!((1..400).contains(&copied(&mut crossover, 64 << 10, 200)));
        assert!(copied(&mut crossover, 64 << 10, 15) > 9900);
    }

    #[test]
    fn a_slow_ring_loses_messages_that_it_had_at_first() {
        assert_eq!(copied(&mut Crossover::new(), 16 << 10, 15), 10_000);
        assert!((1..400).contains(&copied(&mut Crossover::new(), 16 << 10, 400)));
    }

    #[test]
    fn the_smallest_and_the_largest_messages_never_change_their_way() {
        assert_eq!(copied(&mut Crossover::new(), (12 << 10) - 1, 1_000_000), 10_000);
        assert_eq!(copied(&mut Crossover(*SIZES.end()), 256 << 10, 0), 0);
    }

    #[test]
    fn a_ring_that_cannot_grow_gets_only_the_smallest() {
        assert_eq!(Crossover(*SIZES.end()).size(512), 20 << 10);
    }
}
