//! What a worker's lock guards, and how the engine's events change it. Nothing here runs the caller's code.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;
use tracing::Panic;

use super::deferred::Deferred;
use super::inbox::{Handler, Inboxes};
use super::records::{Chore, Records, Topic};
use crate::{ConnectionRequest, Error, ErrorKind, Result};
use rucx_core::{ActiveMessage, EndpointId, Engine, Event, Left, ListenerId, Started, Token};

pub(super) struct State {
    // The engine is dropped first: until then it may touch the buffers in `records`.
    pub engine: Engine,
    pub records: Records,
    pub deferred: Deferred,
    pub inboxes: Inboxes,
    pub requests: HashMap<ListenerId, VecDeque<ConnectionRequest>>,
    pub sleepers: Sleepers,
    /// Memory for the next blocking call with a deadline.
    pub spare: Box<[u8]>,
    /// The time that the engine was last asked to wake at.
    alarm: Option<Instant>,
}

/// Arming consumes the descriptor's readiness, so only one thread at a time may sleep on it.
#[derive(Default)]
pub(super) struct Sleepers {
    /// A blocked thread is asleep on the descriptor.
    pub occupied: bool,
    /// Other blocked threads, to be woken with it.
    pub queue: Vec<Waker>,
    /// An event loop watches the descriptor too.
    pub event_loop: bool,
}

/// The caller's code that an event has made due.
pub(super) enum Upcall {
    Chore(Chore),
    Handle(Handler, ActiveMessage),
    /// The subscriber has panicked inside the engine.
    Unwind(Panic),
}

impl AsMut<Engine> for State {
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl State {
    pub fn new(engine: Engine) -> Self {
        Self {
            engine,
            records: Records::default(),
            deferred: Deferred::default(),
            inboxes: Inboxes::default(),
            requests: HashMap::default(),
            sleepers: Sleepers::default(),
            spare: Box::default(),
            alarm: None,
        }
    }

    /// Makes progress. Returns whether anything moved, and the first of the caller's code that is due.
    #[inline(always)]
    pub fn turn(&mut self) -> (bool, Option<Upcall>) {
        match self.engine.progress_fast(|token, outcome| self.records.succeed_quietly(token, outcome)) {
            (moved, Left::Nothing) if !self.records.has_chores() && !self.inboxes.has_due() => (moved, None),
            (moved, left) => self.turn_general(moved, left),
        }
    }

    #[inline(never)]
    fn turn_general(&mut self, moved: bool, left: Left) -> (bool, Option<Upcall>) {
        let moved = self.engine.finish_progress(left) | moved;
        (moved, Panic::take_held().map(Upcall::Unwind).or_else(|| self.next_upcall()))
    }

    /// Takes events until one needs the caller's code.
    #[inline]
    pub fn next_upcall(&mut self) -> Option<Upcall> {
        loop {
            if let Some(chore) = self.records.next_chore() {
                return Some(Upcall::Chore(chore));
            }
            if let Some((handler, message)) = self.inboxes.next_due(&mut self.engine) {
                return Some(Upcall::Handle(handler, message));
            }
            match self.engine.next_event()? {
                Event::Done(token, result) => self.records.finish(token, result),
                Event::Active(message) => match self.inboxes.idle_handler(message.id) {
                    Some(handler) => return Some(Upcall::Handle(handler, message)),
                    None => self.note(Event::Active(message)),
                },
                event => self.note(event),
            }
        }
    }

    /// Records an event, leaving handlers for later.
    pub fn note(&mut self, event: Event) {
        match event {
            Event::Done(token, result) => self.records.finish(token, result),
            Event::Active(message) => {
                self.records.notify(Topic::Inbox(message.id));
                self.inboxes.push(&mut self.engine, message);
            }
            Event::Arrived => self.records.notify(Topic::Arrivals),
            Event::Readable(endpoint) => {
                self.records.notify(Topic::Endpoint(endpoint));
                self.records.notify(Topic::Streams);
            }
            Event::Heard(_) => {}
            Event::Connected(endpoint) => self.records.notify(Topic::Endpoint(endpoint)),
            Event::Failed(endpoint, _) => self.note_end(endpoint),
            Event::Request(listener, request) => {
                if let Some(requests) = self.requests.get_mut(&listener) {
                    requests.push_back(*request);
                    self.records.notify(Topic::Listener(listener));
                }
            }
            Event::Alarm => self.enforce_deadlines(),
        }
    }

    fn note_end(&mut self, endpoint: EndpointId) {
        self.records.retire(Topic::Endpoint(endpoint));
        self.records.notify(Topic::Arrivals);
    }

    pub fn close(&mut self, endpoint: EndpointId, token: Token) -> Result<Started> {
        self.begin_deferred();
        self.note_end(endpoint);
        self.engine.close(endpoint, token)
    }

    pub fn abort(&mut self, endpoint: EndpointId) {
        self.begin_deferred();
        self.note_end(endpoint);
        self.engine.abort(endpoint);
    }

    pub fn arm(&mut self) -> bool {
        !self.inboxes.has_due() && self.engine.arm()
    }

    /// Takes an operation out of the engine, if it has had no effect.
    pub fn withdraw(&mut self, token: Token) -> bool {
        if self.deferred.remove(token) {
            return true;
        }
        let record = self.records.get(token);
        record.result.is_none() && record.place.is_some_and(|place| self.engine.cancel(token, place))
    }

    pub fn set_deadline(&mut self, token: Token, deadline: Instant) {
        self.records.get(token).deadline = Some(deadline);
        self.set_alarm(deadline);
    }

    pub fn set_alarm(&mut self, time: Instant) {
        if self.alarm.is_none_or(|alarm| time < alarm) {
            self.alarm = Some(time);
            self.engine.wake_at(time);
        }
    }

    /// Most operations end in time, so deadlines are not kept sorted: an alarm, which is rare, looks at all.
    #[cold]
    fn enforce_deadlines(&mut self) {
        let now = Instant::now();
        if self.deferred.begin_by().is_some_and(|time| time <= now) {
            self.begin_deferred();
        }
        // An operation that ended before the alarm was heard is in time.
        while let Some(event) = self.engine.next_event() {
            if !matches!(event, Event::Alarm) {
                self.note(event);
            }
        }
        let mut next = self.deferred.begin_by();
        for token in self.records.tokens() {
            let deadline = &mut self.records.get(token).deadline;
            if deadline.take_if(|deadline| *deadline <= now).is_none() {
                next = next.into_iter().chain(*deadline).min();
            } else if self.withdraw(token) {
                self.records.finish(token, Err(deadline_exceeded()));
            } else {
                self.records.get(token).overdue = true;
                self.records.wake(token);
            }
        }
        self.alarm = next;
        if let Some(next) = next {
            self.engine.wake_at(next);
        }
    }
}

pub(super) fn deadline_exceeded() -> Error {
    Error::new(ErrorKind::DeadlineExceeded, "the deadline passed; the operation did not happen, and will not")
}
