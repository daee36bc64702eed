//! A recursive lock that costs a thread no atomic instruction while it is the only user.
//!
//! The lock is *biased* to one thread, which enters by a plain store to a slot of its own. Another
//! thread takes the mutex, revokes the bias, runs a barrier on the process's cores so that both see each
//! other's stores, and waits for the slot to empty. A thread that then has the mutex to itself for
//! long enough gets the bias.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::sync::{AtomicUsize, Mutex, MutexGuard, compiler_fence, yield_now};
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
    policy: Mutex<BiasPolicy>,
}

#[derive(Default)]
struct BiasPolicy {
    streak: u32,
    revocations: u32,
}

/// Proof that this thread is inside.
pub(super) struct Entry<'a> {
    lock: &'a Lock,
    kind: EntryKind<'a>,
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
        let (biased_slot, holder, last_thread, policy) = Default::default();
        let slots = || std::array::from_fn(|_| AtomicUsize::new(NO_THREAD));
        Self { biased_slot, outside: slots(), owners: slots(), holder, last_thread, policy }
    }
}

impl Lock {
    #[inline(always)]
    pub fn enter(&self) -> Entry<'_> {
        let kind = match self.enter_if_biased() {
            Some(entry) => EntryKind::Biased(entry),
            None => self.enter_by_mutex(current_thread()),
        };
        Entry { lock: self, kind }
    }

    #[inline(always)]
    pub fn enter_if_biased(&self) -> Option<BiasedEntry<'_>> {
        let slot = self.biased_slot.load(Relaxed);
        let outside = &self.outside[slot % SLOTS];
        if outside.load(Relaxed) != current_thread() {
            return None;
        }
        outside.store(NO_THREAD, Relaxed);
        // Pairs with the barrier in `revoke_bias`.
        compiler_fence(std::sync::atomic::Ordering::SeqCst);
        // If the bias has been revoked meanwhile, dropping the entry empties the slot again.
        let entry = BiasedEntry(outside);
        if self.biased_slot.load(Relaxed) == slot { Some(entry) } else { None }
    }

    /// Enters only if this thread was the last one inside.
    pub fn enter_if_mine(&self) -> Option<Entry<'_>> {
        (self.last_thread.load(Relaxed) == current_thread()).then(|| self.enter())
    }

    #[inline(never)]
    fn enter_by_mutex(&self, me: usize) -> EntryKind<'_> {
        // Threads' ids lie in their stacks, which guard pages keep an odd number of pages apart.
        let slot = ((me >> 12) % SLOTS).max(NO_SLOT + 1);
        let owner = || self.owners[slot].load(Relaxed);
        if self.holder.load(Relaxed) == me || (owner() == me && self.outside[slot].load(Relaxed) == NO_THREAD)
        {
            return EntryKind::Nested;
        }
        let mut policy = self.policy.lock();
        if self.last_thread.load(Relaxed) != me {
            self.last_thread.store(me, Relaxed);
            self.revoke_bias(&mut policy);
            policy.streak = 0;
        }
        policy.streak = policy.streak.saturating_add(1);
        // A revocation interrupts every core of the process, so threads that keep taking turns stay on the mutex.
        if policy.streak == FIRST_STREAK << policy.revocations.min(16)
            && [me, NO_THREAD].contains(&owner())
            && barrier::is_available()
        {
            self.owners[slot].store(me, Relaxed);
            self.outside[slot].store(NO_THREAD, Relaxed);
            self.biased_slot.store(slot, Relaxed);
            return EntryKind::Biased(BiasedEntry(&self.outside[slot]));
        }
        self.holder.store(me, Relaxed);
        EntryKind::Locked(policy)
    }

    fn revoke_bias(&self, policy: &mut BiasPolicy) {
        let biased_slot = self.biased_slot.swap(NO_SLOT, Relaxed);
        if biased_slot == NO_SLOT {
            return;
        }
        policy.revocations += 1;
        barrier::run();
        // Pairs with the release in `BiasedEntry::drop`.
        while self.outside[biased_slot].load(Acquire) == NO_THREAD {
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
