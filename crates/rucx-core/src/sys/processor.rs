//! What is asked of the processor itself: its clock, for the shortest waits, and its make.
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

/// Whether it is known to fetch the cache lines of a row of stores together, as AMD's do from Zen 5 on.
pub(crate) fn overlaps_store_misses() -> bool {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    {
        use std::arch::x86_64::__cpuid;
        use std::sync::OnceLock;

        static OVERLAPS: OnceLock<bool> = OnceLock::new();
        *super::fork::get_or_init(&OVERLAPS, || {
            #[allow(unused_unsafe, reason = "only older compilers ask for it")]
            // SAFETY: every such processor has these leaves, and the instruction only reads.
            let (vendor, signature) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
            let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
            vendor.to_le_bytes() == *b"Auth" && family >= 0x1a
        })
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    false
}
