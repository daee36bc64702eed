//! An engine that any thread may use, and the list by which a blocked thread finds its other ones.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use super::Engine;
use super::background::{Attend, Presence, Turn};
use super::lock::{Entry, Lock};
use crate::sys::fork::{Birth, ProcessLocal};

static WORKERS: ProcessLocal<Vec<Weak<dyn Assist>>> = ProcessLocal::new();

/// A caller's state around an engine, behind a recursive lock that is almost free for one thread.
pub struct Locked<T> {
    lock: Lock,
    state: RefCell<T>,
}

// SAFETY: `state` is reached only inside an entry of the lock, so by one thread at a time.
unsafe impl<T: Send> Sync for Locked<T> {}

/// The owner of a [`Locked`] state. Dropping it first takes the state away from the progress thread, so that the
/// state is dropped here, and no buffer is touched afterwards.
pub struct Registered<T> {
    locked: Arc<Locked<T>>,
    presence: Arc<Presence>,
    birth: Birth,
}

impl<T> Deref for Registered<T> {
    type Target = Locked<T>;

    #[inline]
    fn deref(&self) -> &Locked<T> {
        &self.locked
    }
}

impl<T> Drop for Registered<T> {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            // Dropping the engine in a forked child would shut down the parent's links.
            std::mem::forget(self.locked.clone());
        } else {
            self.presence.unregister();
        }
    }
}

/// Proof that this thread holds the lock. Handlers may run, and lock again, while it lives.
pub struct Guard<'a, T> {
    state: &'a RefCell<T>,
    _not_send: PhantomData<*const ()>,
}

impl<'a, T> Guard<'a, T> {
    /// Borrows the state.
    ///
    /// # Panics
    /// If it is borrowed already, as when a `pack` function calls the library.
    #[inline(always)]
    pub fn borrow(&self) -> std::cell::RefMut<'_, T> {
        self.state.borrow_mut()
    }
}

impl<T: AsMut<Engine> + Send + 'static> Locked<T> {
    /// Puts `state` behind the lock.
    pub fn register(mut state: T) -> Registered<T> {
        let presence = state.as_mut().presence.clone();
        let locked = Arc::new(Self { lock: Lock::default(), state: RefCell::new(state) });
        drop(locked.enter());
        presence.set_worker(locked.clone());
        WORKERS.with(|workers| {
            workers.retain(|worker| worker.strong_count() > 0);
            workers.push(Arc::downgrade(&locked) as Weak<dyn Assist>);
        });
        Registered { locked, presence, birth: Birth::now() }
    }

    #[inline(always)]
    fn enter(&self) -> Entry<'_> {
        self.lock.enter(|| self.enter_slowly())
    }

    #[inline(never)]
    fn enter_slowly(&self) -> Entry<'_> {
        let entry = self.lock.enter_by_mutex();
        if entry.follows_background {
            self.state.borrow_mut().as_mut().take_back();
        }
        entry
    }

    /// Runs `body` with the lock held.
    #[inline(always)]
    pub fn with<R>(&self, body: impl FnOnce(&Guard<'_, T>) -> R) -> R {
        let _entry = self.enter();
        body(&Guard { state: &self.state, _not_send: PhantomData })
    }

    /// Runs `body` if that takes no atomic instruction, and this thread is not inside already.
    ///
    /// # Safety
    /// `body` must not use this lock.
    #[inline(always)]
    pub unsafe fn if_biased<R>(&self, body: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let _entry = self.lock.enter_if_biased()?;
        // SAFETY: every borrow lies within an entry, there is no other entry, and `body` makes none.
        body(unsafe { &mut *self.state.as_ptr() })
    }

    /// Progresses the other workers that this thread was the last to use, leaving their events queued.
    /// A call that blocks does this now and then, since it may be waiting for one of them.
    /// It returns whether anything moved, or `None` if there are no such workers.
    pub fn assist_others(&self) -> Option<bool> {
        // The list is not locked during progress. Entries only ever move towards the front, so going that way misses none.
        let workers = (0..WORKERS.with(|workers| workers.len()))
            .rev()
            .filter_map(|index| WORKERS.with(|workers| workers.get(index)?.upgrade()));
        let others = workers.filter(|worker| !std::ptr::addr_eq(Arc::as_ptr(worker), self));
        let assist = |worker: Arc<dyn Assist>| {
            let moved = worker.assist();
            // This may have become the last reference, and the destructors of another worker's buffers must not
            // unwind through this one's call.
            tracing::contain(|| drop(worker));
            moved
        };
        others.map(assist).max().flatten()
    }
}

trait Assist: Send + Sync {
    fn assist(&self) -> Option<bool>;
}

impl<T: AsMut<Engine> + Send + 'static> Assist for Locked<T> {
    fn assist(&self) -> Option<bool> {
        let _entry = self.lock.is_mine().then(|| self.enter())?;
        Some(self.state.try_borrow_mut().ok()?.as_mut().assist())
    }
}

impl<T: AsMut<Engine> + Send> Attend for Locked<T> {
    fn attend(&self) -> Option<Turn> {
        let _entry = self.lock.enter_in_background()?;
        Some(self.state.try_borrow_mut().ok()?.as_mut().progress_in_background(|| self.lock.is_wanted()))
    }
}
