//! The table of completions: a slot for each operation in the engine, and for each caller in a wait queue.
//!
//! A slot's index is its token. Waking a caller or dropping a buffer may run the program's code, so the table only
//! queues those as [`Notification`]s, for the binding to carry out where that is safe.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::mem;
use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;

use crate::Result;
use crate::buffer::{Outcome, Token};
use crate::engine::{Engine, Place};

enum Status {
    Pending,
    /// Pending past its deadline.
    Overdue,
    /// Pending, and nobody will ask for the result.
    Detached,
    Complete(Result<Outcome>),
}

struct Slot<Q, B, W> {
    status: Status,
    /// Where the engine can cancel the operation, if at all.
    place: Option<Place>,
    deadline: Option<Instant>,
    buffer: Option<B>,
    queue: Option<Q>,
    /// Outlives the slot's user, so that a task that waits again and again never clones its waker.
    waker: Option<W>,
    /// The waker is the present user's, and has not been woken yet.
    awaited: bool,
}

/// Work that the table leaves to the binding.
pub enum Notification<B, W> {
    /// Wake the slot's caller.
    Wake(Token, W),
    /// Drop the buffer of a detached operation that has ended.
    Release(B),
}

/// The table. `Q` names a wait queue, `B` keeps an operation's buffer alive, and `W` wakes a caller.
///
/// It must be dropped after the engine, which until then may touch the buffers.
pub struct Completions<Q, B, W = Waker> {
    slots: Vec<Slot<Q, B, W>>,
    free: Vec<Token>,
    /// None is empty: a queue may be named by a tag, and there is no end to those.
    queues: HashMap<Q, VecDeque<Token>>,
    /// Emptied queues, kept so that waiting allocates nothing.
    spare_queues: Vec<VecDeque<Token>>,
    notifications: VecDeque<Notification<B, W>>,
    detached: usize,
}

impl<Q, B, W> Default for Completions<Q, B, W> {
    fn default() -> Self {
        let (slots, free, queues, spare_queues, notifications, detached) = Default::default();
        Self { slots, free, queues, spare_queues, notifications, detached }
    }
}

/// Operations.
impl<Q: Copy + Eq + Hash, B, W> Completions<Q, B, W> {
    /// The token that [`Self::insert`] will return. An operation that ends at once thus needs no slot.
    #[inline]
    pub fn next_token(&self) -> Token {
        self.free.last().copied().unwrap_or(Token(self.slots.len() as u64))
    }

    /// Takes a slot.
    #[inline]
    pub fn insert(&mut self, place: Option<Place>) -> Token {
        let token = self.free.pop().unwrap_or_else(|| self.grow());
        self.slot(token).place = place;
        token
    }

    #[cold]
    fn grow(&mut self) -> Token {
        let (place, deadline, buffer, queue, waker) = Default::default();
        self.slots.push(Slot {
            status: Status::Pending,
            place,
            deadline,
            buffer,
            queue,
            waker,
            awaited: false,
        });
        Token(self.slots.len() as u64 - 1)
    }

    #[inline]
    fn slot(&mut self, token: Token) -> &mut Slot<Q, B, W> {
        &mut self.slots[token.0 as usize]
    }

    /// What keeps the operation's buffer alive for as long as the slot is taken.
    pub fn buffer(&mut self, token: Token) -> &mut Option<B> {
        &mut self.slot(token).buffer
    }

    /// Where the engine has the operation, unless that has ended or can never be cancelled.
    pub fn place(&mut self, token: Token) -> Option<Place> {
        if self.is_complete(token) { None } else { self.slot(token).place }
    }

    /// Takes an operation out of the engine, if it has had no effect. The slot stays pending.
    pub fn cancel(&mut self, engine: &mut Engine, token: Token) -> bool {
        self.place(token).is_some_and(|place| engine.cancel(token, place))
    }

    /// Records the end of an operation.
    #[inline]
    pub fn complete(&mut self, token: Token, result: Result<Outcome>) {
        let slot = self.slot(token);
        if let Status::Detached = slot.status {
            let buffer = slot.buffer.take();
            self.notifications.extend(buffer.map(Notification::Release));
            self.detached -= 1;
            return self.remove(token);
        }
        (slot.status, slot.deadline) = (Status::Complete(result), None);
        self.wake(token);
    }

    /// The fast path of [`Self::complete`], for a success that needs no notification. On `false` nothing has changed.
    #[inline]
    pub fn try_complete_inline(&mut self, token: Token, outcome: Outcome) -> bool {
        let slot = self.slot(token);
        let is_simple = matches!(slot.status, Status::Pending) && !slot.awaited;
        if is_simple {
            (slot.status, slot.deadline) = (Status::Complete(Ok(outcome)), None);
        }
        is_simple
    }

    /// Whether the operation has a result.
    #[inline]
    pub fn is_complete(&mut self, token: Token) -> bool {
        matches!(self.slot(token).status, Status::Complete(_))
    }

    /// Whether that result is a success.
    pub fn has_succeeded(&mut self, token: Token) -> bool {
        matches!(self.slot(token).status, Status::Complete(Ok(_)))
    }

    /// Takes the result if there is one, and then frees the slot.
    #[inline]
    pub fn take_result(&mut self, token: Token) -> Option<Result<Outcome>> {
        let Status::Complete(result) = &mut self.slot(token).status else { return None };
        let result = mem::replace(result, Ok(Outcome::default()));
        self.remove(token);
        Some(result)
    }

    /// The fast path of [`Self::take_result`], for a success whose slot keeps no buffer.
    #[inline]
    pub fn take_success(&mut self, token: Token) -> Option<Outcome> {
        let slot = self.slot(token);
        let Status::Complete(Ok(outcome)) = slot.status else { return None };
        // Completion has cleared the deadline and `awaited`, and an operation is in no queue.
        slot.status = Status::Pending;
        self.free.push(token);
        Some(outcome)
    }

    /// Frees a slot whose token the engine does not hold, and drops its buffer.
    #[inline]
    pub fn remove(&mut self, token: Token) {
        let slot = self.slot(token);
        (slot.status, slot.deadline, slot.buffer, slot.awaited) = (Status::Pending, None, None, false);
        if let Some(queue) = slot.queue.take() {
            self.dequeue(token, queue);
        }
        self.free.push(token);
    }

    /// Has the slot of a pending operation freed when that ends.
    pub fn detach(&mut self, token: Token) {
        let slot = self.slot(token);
        (slot.status, slot.awaited) = (Status::Detached, false);
        self.detached += 1;
    }

    /// Whether any detached operation has yet to end.
    pub fn has_detached(&self) -> bool {
        self.detached > 0
    }
}

/// Deadlines. Most operations end in time, so these are not kept sorted: an alarm, which is rare, scans them all.
impl<Q: Copy + Eq + Hash, B, W> Completions<Q, B, W> {
    /// Sets the slot's deadline. The caller arranges for an alarm.
    pub fn set_deadline(&mut self, token: Token, deadline: Instant) {
        self.slot(token).deadline = Some(deadline);
    }

    /// Deals with the deadlines up to `now`, and returns the next one. An operation that can be cancelled completes
    /// with `error`. Any other slot becomes overdue, and its caller is woken.
    pub fn expire(
        &mut self,
        engine: &mut Engine,
        now: Instant,
        error: impl Fn() -> crate::Error,
    ) -> Option<Instant> {
        for token in (0..self.slots.len() as u64).map(Token) {
            if self.slot(token).deadline.take_if(|deadline| *deadline <= now).is_none() {
                continue;
            }
            if self.cancel(engine, token) {
                self.complete(token, Err(error()));
            } else if let Status::Pending = self.slot(token).status {
                self.slot(token).status = Status::Overdue;
                self.wake(token);
            }
        }
        self.slots.iter().filter_map(|slot| slot.deadline).min()
    }

    /// Whether the deadline has passed, and there is still no result.
    #[inline]
    pub fn is_overdue(&mut self, token: Token) -> bool {
        matches!(self.slot(token).status, Status::Overdue)
    }
}

/// Wait queues, for what changes without any operation ending, such as a listener's clients.
impl<Q: Copy + Eq + Hash, B, W> Completions<Q, B, W> {
    /// Puts the slot at the back of `queue`, unless it is queued already. Freeing the slot takes it out.
    pub fn enqueue(&mut self, token: Token, queue: Q) {
        if self.slot(token).queue.replace(queue).is_none() {
            let spare = || self.spare_queues.pop().unwrap_or_default();
            self.queues.entry(queue).or_insert_with(spare).push_back(token);
        }
    }

    fn dequeue(&mut self, token: Token, queue: Q) {
        let Entry::Occupied(mut waiters) = self.queues.entry(queue) else { return };
        if let Some(position) = waiters.get().iter().position(|&waiter| waiter == token) {
            waiters.get_mut().remove(position);
        }
        if waiters.get().is_empty() {
            self.spare_queues.push(waiters.remove());
        }
    }

    /// The queues that have waiters.
    pub fn queues(&self) -> impl Iterator<Item = Q> {
        self.queues.keys().copied()
    }

    /// The slot that has been in `queue` longest.
    pub fn first_waiter(&self, queue: Q) -> Option<Token> {
        self.queues.get(&queue)?.front().copied()
    }

    /// Wakes that slot's caller, which keeps its place.
    pub fn wake_first(&mut self, queue: Q) {
        if let Some(token) = self.first_waiter(queue) {
            self.wake(token);
        }
    }

    /// Empties `queue`, and wakes all that were in it.
    pub fn wake_all(&mut self, queue: Q) {
        let Some(mut waiters) = self.queues.remove(&queue) else { return };
        for token in waiters.drain(..) {
            self.slot(token).queue = None;
            self.wake(token);
        }
        self.spare_queues.push(waiters);
    }
}

/// Wakers. One that a method returns may be the last reference to the program's task.
impl<Q: Copy + Eq + Hash, B, W> Completions<Q, B, W> {
    /// Sets or clears whom to wake when the slot next changes, and returns the old waker.
    #[must_use]
    pub fn replace_waker(&mut self, token: Token, waker: Option<W>) -> Option<W> {
        let slot = self.slot(token);
        slot.awaited = waker.is_some();
        mem::replace(&mut slot.waker, waker)
    }

    #[inline]
    fn wake(&mut self, token: Token) {
        let slot = self.slot(token);
        if mem::take(&mut slot.awaited)
            && let Some(waker) = slot.waker.take()
        {
            self.notifications.push_back(Notification::Wake(token, waker));
        }
    }

    /// Whether [`Self::next_notification`] has something.
    #[inline]
    pub fn has_notifications(&self) -> bool {
        !self.notifications.is_empty()
    }

    /// The oldest notification.
    #[inline]
    pub fn next_notification(&mut self) -> Option<Notification<B, W>> {
        self.notifications.pop_front()
    }
}

/// Reusing a task's [`Waker`], since to clone or drop one takes an atomic read-modify-write.
impl<Q: Copy + Eq + Hash, B> Completions<Q, B> {
    /// Like [`Self::replace_waker`], but clones `waker` only if the slot has another.
    #[inline]
    #[must_use]
    pub fn register(&mut self, token: Token, waker: &Waker) -> Option<Waker> {
        let slot = self.slot(token);
        slot.awaited = true;
        match &slot.waker {
            Some(old) if old.will_wake(waker) => None,
            _ => slot.waker.replace(waker.clone()),
        }
    }

    /// Puts back the waker of a [`Notification::Wake`], or returns it if the slot has a newer one.
    #[inline]
    #[must_use]
    pub fn restore_waker(&mut self, token: Token, waker: Waker) -> Option<Waker> {
        match &mut self.slot(token).waker {
            Some(_) => Some(waker),
            empty => empty.replace(waker),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Table = Completions<u8, &'static str, char>;

    fn notified(table: &mut Table) -> Vec<String> {
        let describe = |notification| match notification {
            Notification::Wake(_, waker) => format!("wake {waker}"),
            Notification::Release(buffer) => format!("release {buffer}"),
        };
        std::iter::from_fn(|| table.next_notification()).map(describe).collect()
    }

    fn waiter(table: &mut Table, queue: u8, waker: char) -> Token {
        let token = table.insert(None);
        table.enqueue(token, queue);
        let _ = table.replace_waker(token, Some(waker));
        token
    }

    #[test]
    fn a_detached_operation_keeps_its_buffer_until_it_ends() {
        let mut table = Table::default();
        let token = table.insert(None);
        *table.buffer(token) = Some("data");
        table.detach(token);
        assert!(!table.try_complete_inline(token, Outcome::default()) && table.has_detached());
        table.complete(token, Ok(Outcome::default()));
        assert_eq!(notified(&mut table), ["release data"]);
        assert!(!table.has_detached() && table.next_token() == token);
    }

    #[test]
    fn an_awaited_operation_never_completes_without_a_wake_up() {
        let mut table = Table::default();
        let token = table.insert(None);
        let _ = table.replace_waker(token, Some('a'));
        assert!(!table.try_complete_inline(token, Outcome::default()));
        table.complete(token, Ok(Outcome { tag: 7, length: 1 }));
        assert_eq!(notified(&mut table), ["wake a"]);
        assert_eq!(table.take_result(token).unwrap().unwrap().tag, 7);
    }

    #[test]
    fn waiters_are_woken_in_order_and_leave_no_queue_behind() {
        let mut table = Table::default();
        let tokens = ['a', 'b', 'c', 'd'].map(|waker| waiter(&mut table, 1, waker));
        let other = waiter(&mut table, 2, 'e');
        table.wake_first(1);
        table.remove(tokens[2]);
        assert_eq!(table.first_waiter(1), Some(tokens[0]));
        table.wake_all(1);
        table.remove(other);
        assert_eq!(notified(&mut table), ["wake a", "wake b", "wake d"]);
        assert_eq!(table.queues().count(), 0);
    }
}
