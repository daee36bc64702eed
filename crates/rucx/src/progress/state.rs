//! What a worker's lock guards, and how the engine's events change it. Nothing here runs the program's code.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;
use rucx_core::completion::{Binding, Completions, Notification};
use rucx_core::{
    ActiveMessage, ConnectionRequest, EndpointId, Engine, Event, Left, ListenerId, Started, Token,
};
use tracing::Panic;

use super::calls::Calls;
use super::delayed::DelayedReceives;
use super::handlers::{Handler, Handlers};
use crate::{Error, ErrorKind, Result};

/// What a [`Next`](crate::Next) can wait for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum WaitQueue {
    /// The tagged messages that no receive has matched.
    Unexpected,
    /// The active messages with this id.
    Active(u16),
    /// The endpoint's state and its stream.
    Endpoint(EndpointId),
    /// The streams of all endpoints.
    Streams,
    Listener(ListenerId),
    /// The reply to the call with this number.
    Reply(u64),
}

pub(crate) struct State {
    // The engine is dropped first: until then it may touch the buffers in `completions`.
    pub engine: Engine,
    pub completions: Completions<WaitQueue, Box<dyn Send>>,
    pub delayed: DelayedReceives,
    pub handlers: Handlers,
    pub calls: Calls,
    /// Each listener's clients that have not been taken.
    pub requests: HashMap<ListenerId, VecDeque<ConnectionRequest>>,
    /// Memory for the next blocking call with a deadline.
    pub bounce_buffer: Vec<u8>,
    /// The time that the engine was last asked to wake at.
    alarm: Option<Instant>,
}

/// The program's code that an event has made due.
pub(super) enum Upcall {
    Notify(Notification<Box<dyn Send>, Waker>),
    Handle(Handler, ActiveMessage),
    /// The subscriber has panicked inside the engine.
    Unwind(Panic),
}

impl AsMut<Engine> for State {
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl Binding for State {
    fn arm(&mut self) -> bool {
        !self.handlers.has_ready() && self.engine.arm()
    }
}

impl State {
    pub fn new(engine: Engine) -> Self {
        let (completions, delayed, handlers, calls, requests, bounce_buffer, alarm) = Default::default();
        Self { engine, completions, delayed, handlers, calls, requests, bounce_buffer, alarm }
    }

    /// Returns whether anything moved, and the first upcall that is due.
    #[inline(always)]
    pub(super) fn progress(&mut self) -> (bool, Option<Upcall>) {
        let Self { engine, completions, handlers, .. } = self;
        match engine.progress_fast(|token, outcome| completions.try_complete_inline(token, outcome)) {
            (moved, Left::Nothing) if !completions.has_notifications() && !handlers.has_ready() => {
                (moved, None)
            }
            (moved, left) => self.progress_general(moved, left),
        }
    }

    #[inline(never)]
    fn progress_general(&mut self, moved: bool, left: Left) -> (bool, Option<Upcall>) {
        let moved = self.engine.finish_progress(left) | moved;
        (moved, Panic::take_held().map(Upcall::Unwind).or_else(|| self.next_upcall()))
    }

    /// Returns whether anything moved. Active messages are queued for a later call.
    pub(super) fn progress_without_upcalls(&mut self) -> bool {
        let moved = self.engine.progress();
        self.handle_events();
        moved
    }

    /// Finishes the operations whose events still wait, as after a turn of the progress thread. A program that sees an
    /// endpoint's end before them would take them for lost.
    #[cold]
    pub fn catch_up(&mut self) {
        if self.engine.has_events() {
            self.handle_events();
            // Their wakers and handlers are left to a progress call, so nobody may sleep before that.
            self.engine.signal().raise();
        }
    }

    fn handle_events(&mut self) {
        while let Some(event) = self.engine.next_event() {
            self.handle_event(event);
        }
    }

    /// Takes events until one needs the program's code.
    #[inline]
    pub(super) fn next_upcall(&mut self) -> Option<Upcall> {
        loop {
            if let Some(notification) = self.completions.next_notification() {
                return Some(Upcall::Notify(notification));
            }
            if let Some((handler, message)) = self.handlers.next_ready(&mut self.engine) {
                return Some(Upcall::Handle(handler, message));
            }
            // The two commonest events skip the call to `handle_event`.
            match self.engine.next_event()? {
                Event::Done(token, result) => self.completions.complete(token, result),
                Event::Active(message) => match self.handlers.take_idle(message.id) {
                    Some(handler) => return Some(Upcall::Handle(handler, message)),
                    None => self.handle_event(Event::Active(message)),
                },
                event => self.handle_event(event),
            }
        }
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Done(token, result) => self.completions.complete(token, result),
            Event::Active(message) if self.calls.is_reply(&message) => {
                self.calls.handle_reply(message, &mut self.engine, &mut self.completions);
            }
            Event::Active(message) => {
                self.completions.wake_all(WaitQueue::Active(message.id));
                self.handlers.push(&mut self.engine, message);
            }
            Event::Arrived => self.completions.wake_all(WaitQueue::Unexpected),
            Event::Readable(endpoint) => {
                self.completions.wake_all(WaitQueue::Endpoint(endpoint));
                self.completions.wake_all(WaitQueue::Streams);
                // This is the only news of a peer that has closed just its own direction.
                self.check_calls_to(endpoint);
            }
            Event::Heard(_) => {}
            Event::Connected(endpoint) => self.completions.wake_all(WaitQueue::Endpoint(endpoint)),
            Event::Failed(endpoint, _) => {
                self.wake_waiters_of(endpoint);
                self.check_calls_to(endpoint);
            }
            Event::Request => {
                // If the listener has gone, dropping the request rejects the client.
                if let Some((listener, request)) = self.engine.take_request()
                    && let Some(requests) = self.requests.get_mut(&listener)
                {
                    requests.push_back(*request);
                    self.completions.wake_all(WaitQueue::Listener(listener));
                }
            }
            Event::Alarm => self.enforce_deadlines(),
        }
    }

    fn wake_waiters_of(&mut self, ended: EndpointId) {
        self.completions.wake_all(WaitQueue::Endpoint(ended));
        // Some of these wait for a message from that endpoint alone.
        self.completions.wake_all(WaitQueue::Unexpected);
    }

    pub fn close(&mut self, endpoint: EndpointId, token: Token) -> Result<Started> {
        self.post_delayed();
        self.wake_waiters_of(endpoint);
        let started = self.engine.close(endpoint, token);
        self.check_calls_to(endpoint);
        started
    }

    pub fn abort(&mut self, endpoint: EndpointId) {
        self.post_delayed();
        self.wake_waiters_of(endpoint);
        self.engine.abort(endpoint);
        self.check_calls_to(endpoint);
    }

    /// A reply that is still among the events takes the place of this error.
    fn check_calls_to(&mut self, endpoint: EndpointId) {
        self.calls.check_server(endpoint, &mut self.engine, &mut self.completions);
    }

    /// Takes an operation back, if it has had no effect. Its slot stays pending.
    pub fn cancel(&mut self, token: Token) -> bool {
        self.delayed.remove(token) || self.completions.cancel(&mut self.engine, token)
    }

    /// Keeps `buffer` until its operation, which is under way, ends.
    pub fn detach(&mut self, token: Token, buffer: impl Send + 'static) {
        *self.completions.buffer(token) = Some(Box::new(buffer));
        self.completions.detach(token);
    }

    #[inline]
    pub fn set_deadline(&mut self, token: Token, deadline: Option<Instant>) {
        if let Some(deadline) = deadline {
            self.completions.set_deadline(token, deadline);
            self.set_alarm(deadline);
        }
    }

    pub(super) fn set_alarm(&mut self, time: Instant) {
        if self.alarm.is_none_or(|alarm| time < alarm) {
            self.alarm = Some(time);
            self.engine.wake_at(time);
        }
    }

    #[cold]
    fn enforce_deadlines(&mut self) {
        let now = Instant::now();
        if self.delayed.post_by().is_some_and(|time| time <= now) {
            self.post_delayed();
        }
        // An operation that ended before the alarm was handled is in time.
        while let Some(event) = self.engine.next_event() {
            if !matches!(event, Event::Alarm) {
                self.handle_event(event);
            }
        }
        let next = self.completions.expire(&mut self.engine, now, deadline_exceeded);
        self.alarm = next.into_iter().chain(self.delayed.post_by()).min();
        if let Some(alarm) = self.alarm {
            self.engine.wake_at(alarm);
        }
    }
}

pub(crate) fn deadline_exceeded() -> Error {
    Error::new(ErrorKind::DeadlineExceeded, "the deadline passed; the operation did not happen, and will not")
}
