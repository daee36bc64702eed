//! Receives that were awaited just as their task had to yield.
//!
//! A future may be dropped at the yield, and a receive that had matched would lose its message. So these are not
//! posted until they are polled again. All of them are posted, in order, before anything else can take a message.

use std::time::{Duration, Instant};

use rucx_core::{Buffer, Started, Token};

use super::State;
use crate::operation::OpArgs;

/// How long a receive stays unposted if nobody polls it again, since its sender may be waiting for the match.
const MAX_DELAY: Duration = Duration::from_millis(50);
/// A task that makes more at once than this is gathering them, and the search for one to cancel must stay short.
const MAX_DELAYED: usize = 64;

struct Receive {
    token: Token,
    args: OpArgs<'static>,
    buffer: Buffer,
    deadline: Option<Instant>,
    post_by: Instant,
}

#[derive(Default)]
pub(crate) struct DelayedReceives(Vec<Receive>);

impl DelayedReceives {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// When the receives must be posted at the latest.
    pub fn post_by(&self) -> Option<Instant> {
        self.0.iter().map(|receive| receive.post_by).min()
    }

    pub fn contains(&self, token: Token) -> bool {
        self.0.iter().any(|receive| receive.token == token)
    }

    /// Takes a receive back, if it is here.
    pub fn remove(&mut self, token: Token) -> bool {
        self.0.extract_if(.., |receive| receive.token == token).next().is_some()
    }
}

impl State {
    /// Takes a slot for a receive that is to be posted later.
    pub fn delay(&mut self, args: OpArgs<'static>, buffer: Buffer, deadline: Option<Instant>) -> Token {
        if self.delayed.0.len() == MAX_DELAYED {
            self.post_delayed();
        }
        let token = self.completions.insert(args.place());
        let latest = Instant::now() + MAX_DELAY;
        let post_by = deadline.map_or(latest, |deadline| deadline.min(latest));
        self.delayed.0.push(Receive { token, args, buffer, deadline, post_by });
        self.set_alarm(post_by);
        token
    }

    #[inline]
    pub fn post_delayed(&mut self) {
        if !self.delayed.is_empty() {
            self.post_each_delayed();
        }
    }

    #[cold]
    fn post_each_delayed(&mut self) {
        for Receive { token, args, buffer, deadline, .. } in std::mem::take(&mut self.delayed.0) {
            // No task waits on these slots yet, so completing one leaves nobody to wake.
            match args.post(self, buffer, token) {
                Ok(Started::Pending) => self.set_deadline(token, deadline),
                Ok(Started::Done(outcome)) => self.completions.complete(token, Ok(outcome)),
                Err(error) => self.completions.complete(token, Err(error)),
            }
        }
    }
}
