//! The atomics, fences and mutex of the code whose interleavings are checked. Unit tests get [loom's](super::modelled).

#[cfg(not(test))]
pub(crate) use {
    rustix_futex_sync::{Mutex, MutexGuard},
    std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, compiler_fence, fence},
    std::thread::yield_now,
};

#[cfg(test)]
pub(crate) use super::modelled::{
    AtomicBool, AtomicU64, AtomicUsize, Mutex, MutexGuard, compiler_fence, fence, yield_now,
};
