//! One record for everything that a caller is waiting for: an operation in the engine, or a [`Topic`].
//!
//! A record's index is its operation's token. A free record keeps its last waker, so a task that waits again
//! and again never clones one.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;

use crate::Result;
use rucx_core::{EndpointId, ListenerId, Outcome, Place, Token};

/// Something that can change without any operation ending.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Topic {
    /// The tagged messages that wait for a receive.
    Arrivals,
    /// The active messages with this id.
    Inbox(u16),
    /// The endpoint's state and its stream.
    Endpoint(EndpointId),
    /// The streams of all endpoints.
    Streams,
    Listener(ListenerId),
}

#[derive(Default)]
pub(super) struct Record {
    pub place: Option<Place>,
    pub deadline: Option<Instant>,
    /// The deadline has passed, and the operation could not be cancelled.
    pub overdue: bool,
    pub result: Option<Result<Outcome>>,
    /// The buffer of an operation that nobody waits for any more.
    orphan: Option<Box<dyn Send>>,
    /// The list of watchers that the record is in.
    topic: Option<Topic>,
    waker: Option<Waker>,
    /// The waker belongs to the record's present user, and has not been woken yet.
    awaited: bool,
}

/// What must be done with the lock released, since it runs the caller's code.
pub(super) enum Chore {
    Wake(Token, Waker),
    Free(Box<dyn Send>),
}

#[derive(Default)]
pub(super) struct Records {
    records: Vec<Record>,
    free: Vec<Token>,
    watchers: HashMap<Topic, Vec<Token>>,
    chores: VecDeque<Chore>,
    orphans: usize,
}

impl Records {
    /// The token that [`Records::open`] will return.
    #[inline]
    pub fn next_token(&self) -> Token {
        self.free.last().copied().unwrap_or(Token(self.records.len() as u64))
    }

    #[inline(always)]
    pub fn open(&mut self, place: Option<Place>) -> Token {
        let token = self.next_token();
        if self.free.pop().is_none() {
            self.grow();
        }
        self.get(token).place = place;
        token
    }

    #[cold]
    fn grow(&mut self) {
        self.records.push(Record::default());
    }

    #[inline]
    pub fn get(&mut self, token: Token) -> &mut Record {
        &mut self.records[token.0 as usize]
    }

    pub fn tokens(&self) -> impl Iterator<Item = Token> + use<> {
        (0..self.records.len() as u64).map(Token)
    }

    /// Frees a record whose token the engine does not hold.
    #[inline]
    pub fn release(&mut self, token: Token) {
        let record = self.get(token);
        (record.deadline, record.overdue, record.result, record.awaited) = (None, false, None, false);
        if let Some(topic) = record.topic.take()
            && let Some(watchers) = self.watchers.get_mut(&topic)
        {
            watchers.retain(|&watcher| watcher != token);
        }
        self.free.push(token);
    }

    /// Frees an operation's record if it has a result.
    #[inline(always)]
    pub fn take_result(&mut self, token: Token) -> Option<Result<Outcome>> {
        let result = self.get(token).result.take()?;
        self.release(token);
        Some(result)
    }

    /// Likewise, if that is a success.
    #[inline(always)]
    pub fn take_success(&mut self, token: Token) -> Option<Outcome> {
        let record = self.get(token);
        let Some(Ok(outcome)) = record.result else { return None };
        // A success owns nothing, and has left no deadline and no waker in waiting.
        std::mem::forget(record.result.take());
        record.overdue = false;
        self.free.push(token);
        Some(outcome)
    }

    /// Ends an operation, if nothing else has to be done for it.
    #[inline(always)]
    pub fn succeed_quietly(&mut self, token: Token, outcome: Outcome) -> bool {
        let record = self.get(token);
        let is_quiet = record.orphan.is_none() && !record.awaited;
        if is_quiet {
            std::mem::forget(record.result.replace(Ok(outcome)));
            record.deadline = None;
        }
        is_quiet
    }

    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        !self.chores.is_empty()
    }

    /// Ends an operation.
    #[inline]
    pub fn finish(&mut self, token: Token, result: Result<Outcome>) {
        let record = self.get(token);
        if let Some(buffer) = record.orphan.take() {
            self.orphans -= 1;
            self.chores.push_back(Chore::Free(buffer));
            return self.release(token);
        }
        (record.result, record.deadline) = (Some(result), None);
        self.wake(token);
    }

    /// Keeps `buffer` until its operation, which is under way, ends.
    pub fn adopt(&mut self, token: Token, buffer: Box<dyn Send>) {
        let record = self.get(token);
        (record.orphan, record.awaited) = (Some(buffer), false);
        self.orphans += 1;
    }

    pub fn has_orphans(&self) -> bool {
        self.orphans > 0
    }

    /// Has `waker` woken when the record next changes. Returns the waker that it replaces, to be dropped
    /// with the lock released.
    #[inline]
    #[must_use]
    pub fn register(&mut self, token: Token, waker: &Waker) -> Option<Waker> {
        let record = self.get(token);
        record.awaited = true;
        if record.waker.as_ref().is_some_and(|old| old.will_wake(waker)) {
            return None;
        }
        record.waker.replace(waker.clone())
    }

    #[inline]
    pub fn wake(&mut self, token: Token) {
        let record = self.get(token);
        if std::mem::take(&mut record.awaited)
            && let Some(waker) = record.waker.take()
        {
            self.chores.push_back(Chore::Wake(token, waker));
        }
    }

    /// Puts back the waker of a [`Chore::Wake`], or returns it if the record has a newer one.
    #[inline]
    #[must_use]
    pub fn restore(&mut self, token: Token, waker: Waker) -> Option<Waker> {
        match &mut self.get(token).waker {
            Some(_) => Some(waker),
            empty => empty.replace(waker),
        }
    }

    /// Has the record woken at the next news of `topic`.
    pub fn watch(&mut self, token: Token, topic: Topic) {
        if self.get(token).topic.replace(topic).is_none() {
            self.watchers.entry(topic).or_default().push(token);
        }
    }

    pub fn notify(&mut self, topic: Topic) {
        while let Some(token) = self.watchers.get_mut(&topic).and_then(Vec::pop) {
            self.get(token).topic = None;
            self.wake(token);
        }
    }

    /// Gives the last news of `topic`.
    pub fn retire(&mut self, topic: Topic) {
        self.notify(topic);
        self.watchers.remove(&topic);
    }

    #[inline]
    pub fn next_chore(&mut self) -> Option<Chore> {
        self.chores.pop_front()
    }
}
