//! A recursive lock that costs a thread no atomic instruction while it is the only user.
//!
//! The lock is *biased* to one thread, which enters by a plain store to a seat of its own. Another
//! thread takes the mutex, withdraws the bias, runs a barrier on every core so that both see each
//! other's stores, and waits for the seat to empty. A thread that then has the mutex to itself for
//! long enough earns the bias.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicUsize, compiler_fence};

use parking_lot::{Mutex, MutexGuard};

use crate::sys::{barrier, current_thread};

/// How many threads can ever hold the bias. A seat is never reassigned, since its thread may be
/// about to write to it.
const SEATS: usize = 8;
const NOBODY: usize = 0;
/// Entries in a row that earn the bias. This doubles whenever the bias is withdrawn.
const FIRST_STREAK: u32 = 64;

#[derive(Default)]
struct Seat {
    thread: AtomicUsize,
    /// How many times that thread is inside. Only it writes this.
    depth: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Lock {
    /// The thread that may enter without the mutex.
    favourite: AtomicUsize,
    /// The index of its seat.
    seat: AtomicUsize,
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
pub(super) struct Entry<'a>(Way<'a>);

enum Way<'a> {
    Seated(&'a AtomicUsize),
    Locked {
        holder: &'a AtomicUsize,
        _history: MutexGuard<'a, History>,
    },
    /// An outer entry of this thread holds the mutex.
    Nested,
}

impl Lock {
    #[inline(always)]
    pub fn enter(&self) -> Entry<'_> {
        let me = current_thread();
        let seat = &self.seats[self.seat.load(Relaxed) % SEATS];
        if seat.thread.load(Relaxed) == me {
            let depth = seat.depth.load(Relaxed);
            seat.depth.store(depth + 1, Relaxed);
            // Pairs with the barrier in `withdraw_bias`.
            compiler_fence(std::sync::atomic::Ordering::SeqCst);
            if self.favourite.load(Relaxed) == me || depth > 0 {
                return Entry(Way::Seated(&seat.depth));
            }
            seat.depth.store(0, Release);
        }
        self.enter_slowly(me)
    }

    /// Enters only if this thread was the last one inside.
    pub fn enter_if_mine(&self) -> Option<Entry<'_>> {
        (self.last_thread.load(Relaxed) == current_thread()).then(|| self.enter())
    }

    #[inline(never)]
    fn enter_slowly(&self, me: usize) -> Entry<'_> {
        if self.holder.load(Relaxed) == me {
            return Entry(Way::Nested);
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
            seat.depth.store(1, Relaxed);
            return Entry(Way::Seated(&seat.depth));
        }
        self.holder.store(me, Relaxed);
        Entry(Way::Locked { holder: &self.holder, _history: history })
    }

    fn grant_bias(&self, me: usize) -> Option<&Seat> {
        let index = self.seats.iter().position(|seat| [me, NOBODY].contains(&seat.thread.load(Relaxed)))?;
        barrier::is_available().then(|| {
            self.seats[index].thread.store(me, Relaxed);
            self.seat.store(index, Relaxed);
            self.favourite.store(me, Relaxed);
            &self.seats[index]
        })
    }

    fn withdraw_bias(&self, history: &mut History) {
        if self.favourite.swap(NOBODY, Relaxed) == NOBODY {
            return;
        }
        history.withdrawals += 1;
        barrier::run();
        // Acquires the favourite's last exit.
        while self.seats[self.seat.load(Relaxed) % SEATS].depth.load(Acquire) != 0 {
            std::thread::yield_now();
        }
    }
}

impl Drop for Entry<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match &self.0 {
            Way::Seated(depth) => depth.store(depth.load(Relaxed) - 1, Release),
            Way::Locked { holder, .. } => holder.store(NOBODY, Relaxed),
            Way::Nested => {}
        }
    }
}
