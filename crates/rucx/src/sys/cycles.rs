//! The processor's own clock, for waits that are shorter than a look at the system's.
#![allow(unsafe_code)]

/// A count that gains two to four a nanosecond, on processors that have one which is cheap to read.
#[inline(always)]
pub(crate) fn cycles() -> Option<u64> {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: every such processor has the instruction, and it only reads.
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    None
}
