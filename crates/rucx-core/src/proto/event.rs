//! What the protocol tells the layers above it, and the queue in which the program's events wait.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::ActiveMessage;
use super::am::ShortAm;
use crate::buffer::{EndpointId, Fifo, Outcome, Started, Token, make_room};
use crate::{Error, Result};

/// An empty queue keeps room for this many events.
const KEPT_CAPACITY: usize = 16 << 10;

/// Something that has happened. One that names an endpoint may be taken after the program closed it.
pub enum Event {
    /// An operation has ended, and the engine has let go of its buffer.
    Done(Token, Result<Outcome>),
    /// An active message has come.
    Active(ActiveMessage),
    /// A tagged message waits, or has become whole, or an endpoint has ended. Only on request.
    Arrived,
    /// The endpoint's stream has bytes where it had none, or has ended.
    Readable(EndpointId),
    /// A listener has the endpoint's request. Its program may take any time to accept that.
    Heard(EndpointId),
    /// The endpoint has a path to its peer.
    Connected(EndpointId),
    /// The endpoint has ended by no act of the program's, which must still close it. Its operations
    /// have been reported. This comes at most once.
    Failed(EndpointId, Error),
    /// A client has come to a listener. Each such event is good for one `Engine::take_request`.
    Request,
    /// The time given to `wake_at` has come. It may also come unasked.
    Alarm,
}

/// Something that the protocol needs of the code that makes connections.
pub(crate) enum LinkEvent {
    /// Large messages have begun to flow.
    WantsRails(EndpointId),
    /// The endpoint goes on without this rail.
    RailLost(EndpointId, u8, Error),
    /// In failover mode, a lane needs a new link.
    LaneLost(EndpointId, u8, Error),
    /// The endpoint will never need a link again.
    Ended(EndpointId),
    Removed(EndpointId),
}

/// One queue in three parts, oldest first. The commonest events have compact parts of their own, which they
/// join only while the later parts are empty.
#[derive(Default)]
pub(crate) struct Events {
    pub(super) short_ams: Fifo<ShortAm>,
    successes: Fifo<(Token, Outcome)>,
    others: VecDeque<Event>,
    watching_arrivals: bool,
    /// The endpoints whose streams have had bytes added since they were last named.
    pub(super) readable: VecDeque<EndpointId>,
    /// The parts of compound operations that have ended, each with its error. The program never sees these.
    pub(super) parts: Vec<(Token, Option<Error>)>,
}

impl Events {
    #[inline]
    pub fn push(&mut self, event: Event) {
        self.others.push_back(event);
    }

    /// Comes before an active message is charged to the budget and pushed.
    #[inline]
    pub(super) fn make_room(&mut self) -> Result<()> {
        make_room(&mut self.others)
    }

    #[inline(always)]
    pub fn succeeded(&mut self, token: Token, outcome: Outcome) {
        let is_next = self.others.is_empty() && token.compound().is_none();
        if !(is_next && self.successes.push_if_room(|| (token, outcome))) {
            self.done(token, Ok(outcome));
        }
    }

    /// Gives a success straight to `direct`, unless that would overtake an event or `direct` declines.
    #[inline(always)]
    pub(super) fn succeed_directly(&mut self, token: Token, outcome: Outcome, direct: &mut impl Completer) {
        if !(self.is_empty() && direct(token, outcome)) {
            self.succeeded(token, outcome);
        }
    }

    #[inline(never)]
    pub fn done(&mut self, token: Token, result: Result<Outcome>) {
        match result {
            _ if token.compound().is_some() => self.parts.push((token, result.err())),
            Ok(outcome) if self.others.is_empty() => self.successes.push((token, outcome)),
            result => self.push(Event::Done(token, result)),
        }
    }

    /// Reports an operation that moved nothing into this process.
    pub fn ended(&mut self, token: Token, result: Result<()>) {
        self.done(token, result.map(|()| Outcome::default()));
    }

    /// Reports an operation, unless it is pending.
    #[inline]
    pub(super) fn report(&mut self, token: Token, started: Result<Started>) {
        match started {
            Ok(Started::Pending) => {}
            Ok(Started::Done(outcome)) => self.done(token, Ok(outcome)),
            Err(error) => self.done(token, Err(error)),
        }
    }

    /// Takes the oldest event, if that is a success.
    #[inline(always)]
    pub fn pop_success(&mut self) -> Option<(Token, Outcome)> {
        let success = *self.successes.front().filter(|_| self.short_ams.is_empty())?;
        self.successes.forget_oldest(1);
        Some(success)
    }

    /// Takes the oldest event. No short active message may be waiting.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<Event> {
        match self.pop_success() {
            Some((token, outcome)) => Some(Event::Done(token, Ok(outcome))),
            None => self.others.pop_front(),
        }
    }

    /// The oldest event, if that is an active message with a block of its own.
    #[inline]
    pub(super) fn next_active(&self) -> Option<&ActiveMessage> {
        match self.others.front() {
            Some(Event::Active(message)) if self.short_ams.is_empty() && self.successes.is_empty() => {
                Some(message)
            }
            _ => None,
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.short_ams.is_empty() & self.are_all_short_ams()
    }

    #[inline(always)]
    pub fn are_all_short_ams(&self) -> bool {
        self.successes.is_empty() & self.others.is_empty()
    }

    pub fn len(&self) -> usize {
        self.short_ams.len() + self.successes.len() + self.others.len()
    }

    /// Takes back the newest event if it reports `token`, so that the call that started the
    /// operation can report it instead.
    pub fn retract(&mut self, token: Token) -> Option<Result<Outcome>> {
        if self.others.is_empty() {
            let &(_, outcome) = self.successes.back().filter(|(done, _)| *done == token)?;
            self.successes.forget_back();
            return Some(Ok(outcome));
        }
        match self.others.pop_back_if(|event| matches!(event, Event::Done(done, _) if *done == token)) {
            Some(Event::Done(_, result)) => Some(result),
            _ => None,
        }
    }

    /// Corrects successes that were [pushed](Events::push) before it was known that they had failed.
    pub(super) fn turn_into_failures(&mut self, mut failures: HashMap<Token, Error>) {
        if failures.is_empty() {
            return;
        }
        for event in &mut self.others {
            if let Event::Done(token, result) = event
                && let Some(error) = failures.remove(token)
            {
                *result = Err(error);
            }
        }
    }

    pub fn watch_arrivals(&mut self) {
        self.watching_arrivals = true;
    }

    #[inline]
    pub(super) fn arrived(&mut self) {
        if std::mem::take(&mut self.watching_arrivals) {
            self.push(Event::Arrived);
        }
    }

    pub(super) fn trim(&mut self) {
        if self.successes.is_empty() && self.successes.capacity() > KEPT_CAPACITY {
            self.successes = Fifo::default();
        }
        self.others.shrink_to(KEPT_CAPACITY);
    }
}

/// Is offered each operation that a fast path completes. From the first that it declines on, they become events.
pub(crate) trait Completer: FnMut(Token, Outcome) -> bool {}
impl<F: FnMut(Token, Outcome) -> bool> Completer for F {}
