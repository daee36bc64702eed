//! A memory barrier that one thread runs on behalf of all the others of its process.
//!
//! Two threads that each store and then load the other's word both need a fence. Where one of them
//! does so millions of times and the other rarely, the rare one pays for both here.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

/// Whether this process's threads are reached by [`run`], and may therefore leave out their fences.
/// The first call is instant while the process has one thread, and takes milliseconds otherwise.
pub(crate) fn is_available() -> bool {
    // No `OnceLock`, which a child would find locked for ever if it was forked during the first call.
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.load(Relaxed) && register() {
        REGISTERED.store(true, Relaxed);
    }
    REGISTERED.load(Relaxed)
}

fn register() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

pub(crate) fn run() {
    #[cfg(test)]
    if super::modelled::barrier() {
        return;
    }
    let attempt = || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
    // The manual does not promise that a forked child stays registered.
    if !(attempt() || register() && attempt()) {
        // A sandbox has closed since registration. No core holds a store back for this long.
        fence(SeqCst);
        std::thread::sleep(Duration::from_millis(10));
    }
}
