//! A recursive lock that costs a thread no atomic instruction while it is the only user.
//!
//! The lock is *biased* to one thread, which enters by a plain store to a slot of its own. Another
//! thread takes the mutex, revokes the bias, runs a barrier on the process's cores so that both see each
//! other's stores, and waits for the slot to empty. A thread that then has the mutex to itself for
//! long enough gets the bias.
//!
//! The progress thread only *suspends* the bias. Its holder has it back with its next entry, and loses nothing.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard, compiler_fence, yield_now};
use crate::sys::{barrier, current_thread};

/// A thread's id picks its slot. A slot is never reassigned, since its thread may be about to write to
/// it, so a thread whose slot is another's always takes the mutex.
const SLOTS: usize = 64;
const NO_THREAD: usize = 0;
/// The slot that no thread has.
const NO_SLOT: usize = 0;
/// Entries in a row after which a thread gets the bias. This doubles whenever the bias is revoked.
const FIRST_STREAK: u32 = 64;

pub(super) struct Lock {
    /// The slot whose thread may enter without the mutex.
    biased_slot: AtomicUsize,
    /// Each slot's thread while it is outside, and otherwise `NO_THREAD`. Only that thread writes this.
    outside: [AtomicUsize; SLOTS],
    owners: [AtomicUsize; SLOTS],
    /// The thread that holds the mutex.
    holder: AtomicUsize,
    /// The thread that held it last.
    last_thread: AtomicUsize,
    /// A thread has had to wait for the mutex. The progress thread then steps back.
    is_wanted: AtomicBool,
    policy: Mutex<BiasPolicy>,
}

#[derive(Default)]
struct BiasPolicy {
    streak: u32,
    revocations: u32,
    /// The slot whose bias is suspended. Its thread may still be inside, but cannot enter again without the mutex.
    suspended_slot: usize,
    /// The progress thread was the last one inside.
    was_attended: bool,
}

/// Proof that this thread is inside.
pub(super) struct Entry<'a> {
    lock: &'a Lock,
    kind: EntryKind<'a>,
    /// This is the first entry since one of the progress thread's.
    pub follows_background: bool,
}

enum EntryKind<'a> {
    Biased(#[expect(dead_code, reason = "it is only held")] BiasedEntry<'a>),
    Locked(#[expect(dead_code, reason = "it is only held")] MutexGuard<'a, BiasPolicy>),
    /// This thread was inside already.
    Nested,
}

/// Proof that this thread is inside by its bias, and was not before.
pub(super) struct BiasedEntry<'a>(&'a AtomicUsize);

impl Default for Lock {
    fn default() -> Self {
        let (biased_slot, holder, last_thread, is_wanted, policy) = Default::default();
        let slots = || std::array::from_fn(|_| AtomicUsize::new(NO_THREAD));
        Self { biased_slot, outside: slots(), owners: slots(), holder, last_thread, is_wanted, policy }
    }
}

impl Lock {
    /// Enters by the bias, or else as `slowly` does, which must call [`Lock::enter_by_mutex`].
    #[inline(always)]
    pub fn enter<'a>(&'a self, slowly: impl FnOnce() -> Entry<'a>) -> Entry<'a> {
        match self.enter_if_biased() {
            Some(entry) => Entry { lock: self, kind: EntryKind::Biased(entry), follows_background: false },
            None => slowly(),
        }
    }

    #[inline(always)]
    pub fn enter_if_biased(&self) -> Option<BiasedEntry<'_>> {
        let slot = self.biased_slot.load(Relaxed);
        let outside = &self.outside[slot % SLOTS];
        if outside.load(Relaxed) != current_thread() {
            return None;
        }
        outside.store(NO_THREAD, Relaxed);
        // Pairs with the barrier in `suspend_bias`.
        compiler_fence(std::sync::atomic::Ordering::SeqCst);
        // If the bias has been revoked meanwhile, dropping the entry empties the slot again.
        let entry = BiasedEntry(outside);
        if self.biased_slot.load(Relaxed) == slot { Some(entry) } else { None }
    }

    /// Whether this thread was the last of the program's to be inside.
    pub fn is_mine(&self) -> bool {
        self.last_thread.load(Relaxed) == current_thread()
    }

    pub fn enter_by_mutex(&self) -> Entry<'_> {
        // Threads' ids lie in their stacks, which guard pages keep an odd number of pages apart.
        let me = current_thread();
        let slot = ((me >> 12) % SLOTS).max(NO_SLOT + 1);
        let owner = || self.owners[slot].load(Relaxed);
        if self.holder.load(Relaxed) == me || (owner() == me && self.outside[slot].load(Relaxed) == NO_THREAD)
        {
            return Entry { lock: self, kind: EntryKind::Nested, follows_background: false };
        }
        let mut policy = self.policy.try_lock().unwrap_or_else(|| {
            self.is_wanted.store(true, Relaxed);
            self.policy.lock()
        });
        if self.last_thread.load(Relaxed) != me {
            self.last_thread.store(me, Relaxed);
            self.revoke_bias(&mut policy);
            policy.streak = 0;
        }
        policy.streak = policy.streak.saturating_add(1);
        // A revocation interrupts every core of the process, so threads that keep taking turns stay on the mutex.
        let has_earned_bias = policy.streak == FIRST_STREAK << policy.revocations.min(16)
            && [me, NO_THREAD].contains(&owner())
            && barrier::is_available()
            // The fast paths need the bias, and log nothing.
            && !tracing::enabled!(tracing::Level::TRACE);
        let follows_background = std::mem::take(&mut policy.was_attended);
        // A suspended bias that has not been revoked above is this thread's.
        let kind = if std::mem::replace(&mut policy.suspended_slot, NO_SLOT) != NO_SLOT || has_earned_bias {
            self.owners[slot].store(me, Relaxed);
            self.outside[slot].store(NO_THREAD, Relaxed);
            self.biased_slot.store(slot, Relaxed);
            EntryKind::Biased(BiasedEntry(&self.outside[slot]))
        } else {
            self.holder.store(me, Relaxed);
            EntryKind::Locked(policy)
        };
        Entry { lock: self, kind, follows_background }
    }

    /// Enters for the progress thread, unless another is inside or has lately wanted to be. This never waits.
    pub fn enter_in_background(&self) -> Option<Entry<'_>> {
        let is_inside = |slot: usize| slot != NO_SLOT && self.outside[slot].load(Acquire) == NO_THREAD;
        // The first look spares a program that is in a call the barrier.
        if self.is_wanted.swap(false, Relaxed) || is_inside(self.biased_slot.load(Relaxed)) {
            return None;
        }
        let mut policy = self.policy.try_lock()?;
        self.suspend_bias(&mut policy);
        if is_inside(policy.suspended_slot) {
            return None;
        }
        policy.was_attended = true;
        Some(Entry { lock: self, kind: EntryKind::Locked(policy), follows_background: false })
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Relaxed)
    }

    /// After this, the biased thread's slot shows whether it is inside.
    fn suspend_bias(&self, policy: &mut BiasPolicy) {
        let biased_slot = self.biased_slot.swap(NO_SLOT, Relaxed);
        if biased_slot != NO_SLOT {
            policy.suspended_slot = biased_slot;
            barrier::run();
        }
    }

    fn revoke_bias(&self, policy: &mut BiasPolicy) {
        self.suspend_bias(policy);
        let slot = std::mem::replace(&mut policy.suspended_slot, NO_SLOT);
        if slot == NO_SLOT {
            return;
        }
        policy.revocations += 1;
        // Pairs with the release in `BiasedEntry::drop`.
        while self.outside[slot].load(Acquire) == NO_THREAD {
            yield_now();
        }
    }
}

impl Drop for Entry<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let EntryKind::Locked(_) = self.kind {
            self.lock.holder.store(NO_THREAD, Relaxed);
        }
    }
}

impl Drop for BiasedEntry<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(current_thread(), Release);
    }
}
