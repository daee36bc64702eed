//! A recursive lock that costs a thread no atomic instruction while it is the only user.
//!
//! The lock is *biased* to one thread, which enters by a plain store to a seat of its own. Another
//! thread takes the mutex, withdraws the bias, runs a barrier on the process's cores so that both see each
//! other's stores, and waits for the seat to empty. A thread that then has the mutex to itself for
//! long enough earns the bias.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::sync::{AtomicUsize, Mutex, MutexGuard, compiler_fence, yield_now};
use crate::sys::{barrier, current_thread};

/// A thread's id picks its seat. A seat is never reassigned, since its thread may be about to write to
/// it, so a thread whose seat is another's always takes the mutex.
const SEATS: usize = 64;
const NOBODY: usize = 0;
/// The seat that no thread has.
const NO_SEAT: usize = 0;
/// Entries in a row that earn the bias. This doubles whenever the bias is withdrawn.
const FIRST_STREAK: u32 = 64;

pub(super) struct Lock {
    /// The seat whose thread may enter without the mutex.
    favourite: AtomicUsize,
    /// Each seat's thread while it is outside, and otherwise nobody. Only that thread writes this.
    outside: [AtomicUsize; SEATS],
    owners: [AtomicUsize; SEATS],
    /// The thread that holds the mutex.
    holder: AtomicUsize,
    /// The thread that held it last.
    last_thread: AtomicUsize,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    streak: u32,
    withdrawals: u32,
}

/// Proof that this thread is inside.
pub(super) struct Entry<'a> {
    lock: &'a Lock,
    way: Way<'a>,
}

enum Way<'a> {
    Seated(#[expect(dead_code, reason = "it is only held")] Seated<'a>),
    Locked(#[expect(dead_code, reason = "it is only held")] MutexGuard<'a, History>),
    /// This thread was inside already.
    Nested,
}

/// Proof that this thread is inside by its bias, and was not before.
pub(super) struct Seated<'a>(&'a AtomicUsize);

impl Default for Lock {
    fn default() -> Self {
        let (favourite, holder, last_thread, history) = Default::default();
        let seats = || std::array::from_fn(|_| AtomicUsize::new(NOBODY));
        Self { favourite, outside: seats(), owners: seats(), holder, last_thread, history }
    }
}

impl Lock {
    #[inline(always)]
    pub fn enter(&self) -> Entry<'_> {
        let way = match self.enter_if_biased() {
            Some(seated) => Way::Seated(seated),
            None => self.enter_slowly(current_thread()),
        };
        Entry { lock: self, way }
    }

    #[inline(always)]
    pub fn enter_if_biased(&self) -> Option<Seated<'_>> {
        let seat = self.favourite.load(Relaxed);
        let outside = &self.outside[seat % SEATS];
        if outside.load(Relaxed) != current_thread() {
            return None;
        }
        outside.store(NOBODY, Relaxed);
        // Pairs with the barrier in `withdraw_bias`.
        compiler_fence(std::sync::atomic::Ordering::SeqCst);
        Some(Seated(outside)).filter(|_| self.favourite.load(Relaxed) == seat)
    }

    /// Enters only if this thread was the last one inside.
    pub fn enter_if_mine(&self) -> Option<Entry<'_>> {
        (self.last_thread.load(Relaxed) == current_thread()).then(|| self.enter())
    }

    #[inline(never)]
    fn enter_slowly(&self, me: usize) -> Way<'_> {
        // Threads' ids lie in their stacks, which guard pages keep an odd number of pages apart.
        let seat = ((me >> 12) % SEATS).max(NO_SEAT + 1);
        let owner = || self.owners[seat].load(Relaxed);
        if self.holder.load(Relaxed) == me || (owner() == me && self.outside[seat].load(Relaxed) == NOBODY) {
            return Way::Nested;
        }
        let mut history = self.history.lock();
        if self.last_thread.load(Relaxed) != me {
            self.last_thread.store(me, Relaxed);
            self.withdraw_bias(&mut history);
            history.streak = 0;
        }
        history.streak = history.streak.saturating_add(1);
        if history.streak == FIRST_STREAK << history.withdrawals.min(16)
            && [me, NOBODY].contains(&owner())
            && barrier::is_available()
        {
            self.owners[seat].store(me, Relaxed);
            self.outside[seat].store(NOBODY, Relaxed);
            self.favourite.store(seat, Relaxed);
            return Way::Seated(Seated(&self.outside[seat]));
        }
        self.holder.store(me, Relaxed);
        Way::Locked(history)
    }

    fn withdraw_bias(&self, history: &mut History) {
        let favourite = self.favourite.swap(NO_SEAT, Relaxed);
        if favourite == NO_SEAT {
            return;
        }
        history.withdrawals += 1;
        barrier::run();
        // Acquires the favourite's last exit.
        while self.outside[favourite].load(Acquire) == NOBODY {
            yield_now();
        }
    }
}

impl Drop for Entry<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Way::Locked(_) = self.way {
            self.lock.holder.store(NOBODY, Relaxed);
        }
    }
}

impl Drop for Seated<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(current_thread(), Release);
    }
}
