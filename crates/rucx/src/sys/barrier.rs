//! A memory barrier that one thread runs on behalf of all others, in every process that uses rucx.
//!
//! Two threads that each store and then load the other's word both need a fence. Where one of them
//! does so millions of times and the other rarely, the rare one pays for both here.

use std::sync::OnceLock;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// Whether this process's threads are reached by [`run`], and may therefore leave out their fences.
/// The first call is instant while the process has one thread, and takes milliseconds otherwise.
pub(crate) fn is_available() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    *REGISTERED.get_or_init(|| membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok())
}

pub(crate) fn run() {
    #[cfg(test)]
    if super::modelled::barrier() {
        return;
    }
    if membarrier(MembarrierCommand::GlobalExpedited).is_err() {
        // A sandbox has closed since registration. No core holds a store back for this long.
        fence(Ordering::SeqCst);
        std::thread::sleep(Duration::from_millis(10));
    }
}
