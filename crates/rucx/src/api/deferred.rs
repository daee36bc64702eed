//! Receives that were awaited just as their task had to yield.
//!
//! A future may be dropped at the yield, and a receive that had matched would lose its message. So these stay out
//! of the engine until they are polled again. All of them begin, in order, before anything else can take a message.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::command::Command;
use super::state::State;
use rucx_core::{Buffer, Started, Token};

/// How long a receive stays out if nobody polls it again, since its sender may be waiting for the match.
const LONGEST_DELAY: Duration = Duration::from_millis(50);
/// A task that makes more at once than this is gathering them, and the search for one to cancel must stay short.
const MOST: usize = 64;

struct Receive {
    token: Token,
    command: Command<'static>,
    buffer: Buffer,
    deadline: Option<Instant>,
    begin_by: Instant,
}

#[derive(Default)]
pub(super) struct Deferred(VecDeque<Receive>);

impl Deferred {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// When the receives must begin at the latest.
    pub fn begin_by(&self) -> Option<Instant> {
        self.0.iter().map(|receive| receive.begin_by).min()
    }

    fn position(&self, token: Token) -> Option<usize> {
        self.0.iter().position(|receive| receive.token == token)
    }

    pub fn contains(&self, token: Token) -> bool {
        self.position(token).is_some()
    }

    /// Takes a receive back, if it is here.
    pub fn remove(&mut self, token: Token) -> bool {
        self.position(token).and_then(|index| self.0.remove(index)).is_some()
    }
}

impl State {
    /// Opens the record of a receive that is to begin later.
    pub fn defer(&mut self, command: Command<'static>, buffer: Buffer, deadline: Option<Instant>) -> Token {
        if self.deferred.0.len() == MOST {
            self.begin_deferred();
        }
        let token = self.records.open(command.place());
        let latest = Instant::now() + LONGEST_DELAY;
        let begin_by = deadline.map_or(latest, |deadline| deadline.min(latest));
        self.deferred.0.push_back(Receive { token, command, buffer, deadline, begin_by });
        self.set_alarm(begin_by);
        token
    }

    #[inline(always)]
    pub fn begin_deferred(&mut self) {
        if !self.deferred.is_empty() {
            self.begin_each_deferred();
        }
    }

    /// No task waits for these records, so ending one leaves nobody to wake.
    #[cold]
    fn begin_each_deferred(&mut self) {
        for Receive { token, command, buffer, deadline, .. } in std::mem::take(&mut self.deferred.0) {
            match (command.start(self, buffer, token), deadline) {
                (Ok(Started::Done(outcome)), _) => self.records.finish(token, Ok(outcome)),
                (Ok(Started::Pending), Some(deadline)) => self.set_deadline(token, deadline),
                (Ok(Started::Pending), None) => {}
                (Err(error), _) => self.records.finish(token, Err(error)),
            }
        }
    }
}
