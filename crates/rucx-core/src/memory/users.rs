//! Who in this process is using a region's memory.
//!
//! Any number of threads may make [racy](super::racy) copies and atomics at once. A link wants a slice, so that it
//! can send or receive in place, and the thread that makes one must be alone.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sys::fork::Birth;
use crate::sys::sync::{AtomicU64, yield_now};

/// One thread is alone inside.
const ALONE: u64 = 1;
/// Somebody may use the memory at any time, without entering.
const FOR_GOOD: u64 = 2;
/// The rest count the threads that are inside together, or wait to be.
const TOGETHER: u64 = 4;

pub(crate) struct Users {
    state: AtomicU64,
    birth: Birth,
}

pub(crate) struct Entry<'a>(&'a AtomicU64, u64);

impl Users {
    pub fn new() -> Self {
        Self { state: AtomicU64::new(0), birth: Birth::now() }
    }

    #[inline]
    pub fn enter(&self) -> Entry<'_> {
        if self.state.fetch_add(TOGETHER, SeqCst) & ALONE != 0 {
            self.wait_while(ALONE);
        }
        Entry(&self.state, TOGETHER)
    }

    pub fn enter_alone(&self) -> Option<Entry<'_>> {
        self.state.compare_exchange(0, ALONE, SeqCst, Relaxed).ok().map(|_| Entry(&self.state, ALONE))
    }

    /// Once this has returned, nobody is ever alone again.
    #[inline]
    pub fn enter_for_good(&self) {
        if self.state.load(Acquire) & (FOR_GOOD | ALONE) != FOR_GOOD {
            self.state.fetch_or(FOR_GOOD, SeqCst);
            self.wait_while(ALONE);
        }
    }

    pub fn wait_for_all(&self) {
        self.wait_while(!FOR_GOOD);
    }

    #[cold]
    fn wait_while(&self, bits: u64) {
        // A forked child does not have the threads that were inside.
        while self.state.load(SeqCst) & bits != 0 && !self.birth.is_inherited() {
            yield_now();
        }
    }
}

impl Drop for Entry<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Release);
    }
}

#[test]
fn a_thread_that_is_alone_never_meets_another() {
    use crate::sys::modelled::{explore, race, touch};
    static MEMORY: [u8; 1] = [0];
    for for_good in [false, true] {
        explore(move || {
            let users = std::rc::Rc::new(Users::new());
            let shared = users.clone();
            let lend = || (0..2).for_each(|_| drop(users.enter_alone().inspect(|_| touch(&MEMORY, true))));
            race(lend, move || {
                let _entry =
                    if for_good { (shared.enter_for_good(), None) } else { ((), Some(shared.enter())) };
                touch(&MEMORY, false);
            });
        });
    }
}
