//! A readers-writer lock on a region's memory, within this process.
//!
//! Any number of threads may make [racy](super::racy) copies and atomics at once, under the shared lock. A link wants a
//! slice, so that it can send or receive in place, which takes the exclusive lock. That one is never waited for.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sys::fork::Birth;
use crate::sys::sync::{AtomicU64, yield_now};

const EXCLUSIVE: u64 = 1;
/// The shared lock is held for the rest of the region's life.
const SHARED_FOREVER: u64 = 2;
/// The other bits count the threads that hold the shared lock, or wait for it.
const SHARED: u64 = 4;

pub(crate) struct AccessLock {
    state: AtomicU64,
    birth: Birth,
}

pub(crate) struct Guard<'a>(&'a AtomicU64, u64);

impl AccessLock {
    pub fn new() -> Self {
        Self { state: AtomicU64::new(0), birth: Birth::now() }
    }

    #[inline]
    pub fn shared(&self) -> Guard<'_> {
        if self.state.fetch_add(SHARED, SeqCst) & EXCLUSIVE != 0 {
            self.wait_while(EXCLUSIVE);
        }
        Guard(&self.state, SHARED)
    }

    pub fn try_exclusive(&self) -> Option<Guard<'_>> {
        self.state.compare_exchange(0, EXCLUSIVE, SeqCst, Relaxed).ok().map(|_| Guard(&self.state, EXCLUSIVE))
    }

    /// Once this has returned, nobody ever gets the exclusive lock.
    #[inline]
    pub fn share_forever(&self) {
        if self.state.load(Acquire) & (SHARED_FOREVER | EXCLUSIVE) != SHARED_FOREVER {
            self.state.fetch_or(SHARED_FOREVER, SeqCst);
            self.wait_while(EXCLUSIVE);
        }
    }

    pub fn wait_until_free(&self) {
        self.wait_while(!SHARED_FOREVER);
    }

    #[cold]
    fn wait_while(&self, bits: u64) {
        // A forked child does not have the threads that held the lock.
        while self.state.load(SeqCst) & bits != 0 && !self.birth.is_inherited() {
            yield_now();
        }
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Release);
    }
}

#[test]
fn the_exclusive_lock_excludes_every_other_access() {
    use crate::sys::modelled::{explore, race, touch};
    static MEMORY: [u8; 1] = [0];
    for forever in [false, true] {
        explore(move || {
            let lock = std::rc::Rc::new(AccessLock::new());
            let other = lock.clone();
            let exclusive =
                || (0..2).for_each(|_| drop(lock.try_exclusive().inspect(|_| touch(&MEMORY, true))));
            race(exclusive, move || {
                let _guard = if forever { (other.share_forever(), None) } else { ((), Some(other.shared())) };
                touch(&MEMORY, false);
            });
        });
    }
}
