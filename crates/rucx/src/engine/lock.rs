//! A recursive lock that costs a thread no atomic instruction while it is the only user.
//!
//! The lock is *biased* to one thread, which enters by a plain store to a seat of its own. Another
//! thread takes the mutex, withdraws the bias, runs a barrier on every core so that both see each
//! other's stores, and waits for the seat to empty. A thread that then has the mutex to itself for
//! long enough earns the bias.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard, compiler_fence, yield_now};
use crate::sys::{barrier, current_thread};

/// A thread's id picks its seat. A seat is never reassigned, since its thread may be about to write to
/// it, so a thread whose seat is another's always takes the mutex.
const SEATS: usize = 64;
const NOBODY: usize = 0;
/// Entries in a row that earn the bias. This doubles whenever the bias is withdrawn.
const FIRST_STREAK: u32 = 64;

#[derive(Default)]
struct Seat {
    thread: AtomicUsize,
    /// Whether that thread is inside. Only it writes this.
    taken: AtomicBool,
}

pub(super) struct Lock {
    /// The thread that may enter without the mutex.
    favourite: AtomicUsize,
    seats: [Seat; SEATS],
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
    Seated(&'a AtomicBool),
    Locked(#[expect(dead_code, reason = "it is only held")] MutexGuard<'a, History>),
    /// This thread was inside already.
    Nested,
}

/// Proof that this thread is inside by its bias, and was not before.
pub(super) struct Seated<'a>(&'a AtomicBool);

impl Default for Lock {
    fn default() -> Self {
        let (favourite, holder, last_thread, history) = Default::default();
        Self { favourite, seats: std::array::from_fn(|_| Seat::default()), holder, last_thread, history }
    }
}

impl Lock {
    #[inline(always)]
    pub fn enter(&self) -> Entry<'_> {
        let way = match self.enter_if_biased() {
            Some(seated) => Way::Seated(ManuallyDrop::new(seated).0),
            None => self.enter_slowly(current_thread()),
        };
        Entry { lock: self, way }
    }

    #[inline(always)]
    pub fn enter_if_biased(&self) -> Option<Seated<'_>> {
        let me = current_thread();
        let seat = self.seat(me);
        if self.favourite.load(Relaxed) != me || seat.taken.load(Relaxed) {
            return None;
        }
        seat.taken.store(true, Relaxed);
        // Pairs with the barrier in `withdraw_bias`.
        compiler_fence(std::sync::atomic::Ordering::SeqCst);
        Some(Seated(&seat.taken)).filter(|_| self.favourite.load(Relaxed) == me)
    }

    #[inline(always)]
    fn seat(&self, thread: usize) -> &Seat {
        // Threads' ids lie in their stacks, which guard pages keep an odd number of pages apart.
        &self.seats[(thread >> 12) % SEATS]
    }

    /// Enters only if this thread was the last one inside.
    pub fn enter_if_mine(&self) -> Option<Entry<'_>> {
        (self.last_thread.load(Relaxed) == current_thread()).then(|| self.enter())
    }

    #[inline(never)]
    fn enter_slowly(&self, me: usize) -> Way<'_> {
        let seat = self.seat(me);
        if self.holder.load(Relaxed) == me || (seat.thread.load(Relaxed) == me && seat.taken.load(Relaxed)) {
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
            && let Some(seat) = self.grant_bias(me)
        {
            seat.taken.store(true, Relaxed);
            return Way::Seated(&seat.taken);
        }
        self.holder.store(me, Relaxed);
        Way::Locked(history)
    }

    fn grant_bias(&self, me: usize) -> Option<&Seat> {
        let seat = self.seat(me);
        ([me, NOBODY].contains(&seat.thread.load(Relaxed)) && barrier::is_available()).then(|| {
            seat.thread.store(me, Relaxed);
            self.favourite.store(me, Relaxed);
            seat
        })
    }

    fn withdraw_bias(&self, history: &mut History) {
        let favourite = self.favourite.swap(NOBODY, Relaxed);
        if favourite == NOBODY {
            return;
        }
        history.withdrawals += 1;
        barrier::run();
        // Acquires the favourite's last exit.
        while self.seat(favourite).taken.load(Acquire) {
            yield_now();
        }
    }
}

impl Drop for Entry<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match &self.way {
            Way::Seated(taken) => taken.store(false, Release),
            Way::Locked(_) => self.lock.holder.store(NOBODY, Relaxed),
            Way::Nested => {}
        }
    }
}

impl Drop for Seated<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}
