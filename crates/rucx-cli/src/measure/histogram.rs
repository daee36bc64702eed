//! Percentiles of any number of times, in bounded memory and to within half a percent.

use std::time::Duration;

/// How many bits are kept below a time's highest.
const PRECISION: u32 = 7;

/// How many times fell in each bucket.
pub struct Histogram(Vec<u64>);

impl Default for Histogram {
    fn default() -> Self {
        Self(vec![0; bucket(u64::MAX) + 1])
    }
}

impl Histogram {
    #[inline]
    pub fn record(&mut self, time: Duration) {
        self.0[bucket(time.as_nanos() as u64)] += 1;
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(count, more)| *count += more);
    }

    /// The seconds that `percent` of the times do not exceed, if there are any.
    pub fn percentile(&self, percent: u64) -> Option<f64> {
        let rank = (self.0.iter().sum::<u64>() * percent).div_ceil(100).max(1);
        let mut seen = 0;
        let index = self.0.iter().position(|count| {
            seen += count;
            seen >= rank
        })?;
        let shift = (index >> PRECISION).saturating_sub(1);
        let lowest = (index - (shift << PRECISION)) << shift;
        Some((lowest + (1 << shift) / 2) as f64 / 1e9)
    }
}

#[inline]
fn bucket(nanoseconds: u64) -> usize {
    let shift = (nanoseconds | 1).ilog2().saturating_sub(PRECISION);
    (shift << PRECISION) as usize + (nanoseconds >> shift) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_close_at_every_scale() {
        assert_eq!(Histogram::default().percentile(50), None);
        for step in [1, 3, 1_000, 77_777, 9_000_000_000] {
            let mut halves = [Histogram::default(), Histogram::default()];
            (1..=200).for_each(|n| halves[n as usize % 2].record(Duration::from_nanos(n * step)));
            let [mut all, other] = halves;
            all.add(&other);
            for percent in [1, 50, 99, 100] {
                let ratio = all.percentile(percent).unwrap() * 1e9 / (2 * percent * step) as f64;
                assert!((ratio - 1.0).abs() < 0.005, "{percent}% at a step of {step}: {ratio}");
            }
        }
    }
}
