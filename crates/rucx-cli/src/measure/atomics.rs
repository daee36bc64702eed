//! The tests of atomics. Those under way may overtake each other, so the checks are sums.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::ops::Range;

use anyhow::{Result, ensure};
use rucx::RemoteKey;

use super::rounds::{Histogram, Workload};
use super::thread::{Pending, TestThread};
use super::{Kind, Side};

/// A word of either width. Conversion from `u64` wraps.
pub trait Word: rucx::Word + PartialEq + TryFrom<u64, Error: Debug> {
    fn wrapping(value: u64) -> Self {
        Self::try_from(value & u64::MAX >> (64 - 8 * size_of::<Self>())).expect("it was masked to fit")
    }
}

impl Word for u32 {}
impl Word for u64 {}

/// Works on a word of the server's that starts at zero.
pub struct Atomics<'a, W> {
    thread: &'a TestThread<'a>,
    key: &'a RemoteKey,
    iterations: u64,
    /// The sum of the old values.
    fetched: u64,
    /// What a series of compare-and-swaps has left in the word.
    swapped: u64,
    width: PhantomData<W>,
}

impl<'a, W: Word> Atomics<'a, W> {
    pub fn new(thread: &'a TestThread<'a>, key: &'a RemoteKey) -> Self {
        Self { thread, key, iterations: 0, fetched: 0, swapped: 0, width: PhantomData }
    }
}

impl<W: Word> Workload for Atomics<'_, W> {
    fn round(&mut self, numbers: Range<u64>, times: &mut Histogram) -> Result<()> {
        let (thread @ &TestThread { endpoint, test, .. }, key, one) = (self.thread, self.key, W::wrapping(1));
        self.iterations = numbers.end - 1;
        if thread.side == Side::Server {
            return Ok(());
        }
        let is_mapped = thread.is_mapped();
        if test.kind == Kind::UcpAdd {
            let add = || endpoint.fetch_add(key, 0, one).without_fetch();
            let try_inline = |_: &mut (), _| Ok(is_mapped && add().wait().map(|()| true)?);
            let start = |_: &mut (), _| Ok(Pending::Running(add().start()));
            thread.pipeline(&mut (), numbers, try_inline, start, |_, _, ()| Ok(()))?;
            // An add that fetches nothing ends before it has taken effect.
            return thread.wait(endpoint.flush().start());
        }
        let request = |number| match test.kind {
            Kind::UcpFadd => endpoint.fetch_add(key, 0, one),
            Kind::UcpSwap => endpoint.swap(key, 0, W::wrapping(number)),
            _ => endpoint.compare_and_swap(key, 0, W::wrapping(number - 1), W::wrapping(number)),
        };
        let end = |this: &mut Self, number, old: W| {
            this.fetched = this.fetched.wrapping_add(old.into());
            this.swapped += u64::from(old == W::wrapping(number - 1));
            Ok(())
        };
        let try_inline = |this: &mut Self, number| {
            Ok(is_mapped && end(this, number, request(number).wait()?).map(|()| true)?)
        };
        let start = |_: &mut Self, number| Ok(Pending::Running(request(number).start()));
        thread.round_trips(self, numbers, times, try_inline, start, end)
    }

    fn check(&mut self) -> Result<()> {
        let (thread, count) = (self.thread, self.iterations);
        if thread.side == Side::Server {
            return Ok(());
        }
        let word = thread.wait(thread.endpoint.fetch_add(self.key, 0, W::wrapping(0)).start())?;
        // Over adds or swaps, the word takes each value from 0 to `count` once.
        let series = W::wrapping((u128::from(count) * (u128::from(count) + 1) / 2) as u64);
        let adds_up = W::wrapping(self.fetched.wrapping_add(word.into())) == series;
        let is_right = match thread.test.kind {
            Kind::UcpAdd => word == W::wrapping(count),
            Kind::UcpFadd => word == W::wrapping(count) && adds_up,
            Kind::UcpSwap => adds_up,
            _ => word == W::wrapping(self.swapped) && (self.swapped == count || thread.test.window() > 1),
        };
        ensure!(is_right, "{count} atomics returned wrong values, or left a wrong one: {}", word.into());
        Ok(())
    }
}
