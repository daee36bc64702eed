//! What the library needs of Linux, each piece behind a safe interface.

pub(crate) mod barrier;
pub(crate) mod fork;
pub(crate) mod host_memory;
pub(crate) mod identity;
pub(crate) mod interfaces;
pub(crate) mod limit;
pub(crate) mod liveness;
pub(crate) mod loader;
pub(crate) mod memory_limit;
#[cfg(test)]
pub(crate) mod modelled;
pub(crate) mod packets;
pub(crate) mod probe;
pub(crate) mod process;
mod processor;
mod readiness;
pub(crate) mod routing;
pub(crate) mod shared;
pub(crate) mod sync;
pub(crate) mod tcp_state;
mod thread;
pub(crate) mod topology;
pub(crate) mod unmaps;
pub(crate) mod yama;

pub(crate) use processor::{cycles, overlaps_store_misses};
pub(crate) use readiness::ready;
pub use thread::current_thread;
pub(crate) use thread::{Thread, is_realtime, may_be_runnable, spawn_without_signals};

use crate::{Error, Result};

/// Bytes that nobody can guess.
pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::system("getting random bytes", std::io::Error::other(error.to_string())))?;
    Ok(bytes)
}

/// A number that nobody can guess, and never 0.
pub(crate) fn random_id() -> Result<u64> {
    Ok(u64::from_le_bytes(random()?).max(1))
}

/// Milliseconds on a clock that moves once a scheduler tick and costs a few nanoseconds to read.
#[inline]
pub(crate) fn coarse_millis() -> u64 {
    #[cfg(test)]
    if modelled::is_exploring() {
        return 0;
    }
    let now = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

impl Error {
    /// Callers spin on this one, so it is made once.
    pub fn would_block() -> Self {
        static ERROR: std::sync::OnceLock<Error> = std::sync::OnceLock::new();
        fork::get_or_init(&ERROR, || {
            Error::new(crate::ErrorKind::WouldBlock, "the operation cannot finish at once")
        })
        .clone()
    }
}
