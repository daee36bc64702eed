//! What both services share: turning completions into events, timers, lifelines and closing.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::wire::{State, Wire};
use super::{Closed, Event};
use crate::queue::{Completion, CompletionQueue};
use crate::{Error, Port, Result};

/// How often the short timers run, and how often every link is looked at.
const TICK: Duration = Duration::from_millis(1);
const ROUND: Duration = Duration::from_millis(90);
/// How long a closed link whose messages have all arrived tries to tell its peer that it is closed.
const FAREWELL: Duration = Duration::from_millis(500);
/// A worker reads the clock once in this many looks at the completion queue.
const POLLS_PER_CLOCK: u32 = 16;

#[derive(Default)]
struct Link {
    /// Present while events are wanted: after adoption, and until the last one.
    token: Option<u64>,
    blocked: bool,
    /// Somebody waits for all that was sent to arrive.
    awaited: bool,
    lifeline: Option<Box<dyn AsFd + Send>>,
}

pub(super) struct Links {
    pub wire: Box<dyn Wire>,
    links: FxHashMap<u64, Link>,
    /// Links that were dropped, and when, whose messages are still on their way.
    closing: Vec<(u64, Instant)>,
    completions: Arc<CompletionQueue>,
    batch: [Completion; 16],
    /// An epoll set, made with the first lifeline.
    lifelines: Option<OwnedFd>,
    polls: u32,
    last_tick: Instant,
    last_round: Instant,
    /// Whether the worker has armed, and if so whether the device will wake it.
    pub sleeping: Option<bool>,
    port: Arc<Port>,
}

impl Links {
    pub fn new(wire: Box<dyn Wire>, completions: Arc<CompletionQueue>, port: Arc<Port>) -> Self {
        let now = Instant::now();
        Self {
            wire,
            links: FxHashMap::default(),
            closing: Vec::new(),
            completions,
            batch: Default::default(),
            lifelines: None,
            polls: 0,
            last_tick: now,
            last_round: now,
            sleeping: None,
            port,
        }
    }

    pub fn open(&mut self, key: u64) -> Result<u32> {
        self.wire.open(key).inspect(|_| _ = self.links.insert(key, Link::default()))
    }

    pub fn has(&self, key: u64) -> bool {
        self.links.contains_key(&key)
    }

    pub fn is_delivered(&mut self, key: u64) -> bool {
        let delivered = matches!(self.wire.state(key), State::Drained);
        if !delivered {
            let again = std::mem::replace(&mut self.links.entry(key).or_default().awaited, true);
            self.wire.ask(key, again);
        }
        delivered
    }

    /// Whether a peer has begun to read the loan with this number.
    pub fn is_claimed(&mut self, number: u32) -> bool {
        self.reap_all();
        self.wire.loans().is_some_and(|loans| loans.get(&number) == Some(&true))
    }

    pub fn enable_events(&mut self, key: u64, token: u64) {
        self.links.entry(key).or_default().token = Some(token);
        self.wire.touched().push(key);
    }

    pub fn watch_socket(&mut self, key: u64, lifeline: Box<dyn AsFd + Send>) -> Result<()> {
        let set = match &mut self.lifelines {
            Some(set) => set,
            none => none
                .insert(epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::system("epoll_create"))?),
        };
        let once = epoll::EventFlags::RDHUP | epoll::EventFlags::ONESHOT;
        epoll::add(set, &lifeline, epoll::EventData::new_u64(key), once)
            .map_err(Error::system("epoll_ctl"))?;
        self.links.entry(key).or_default().lifeline = Some(lifeline);
        Ok(())
    }

    #[inline]
    pub fn send(&mut self, key: u64, length: usize, fill: &mut dyn FnMut(&mut [u8])) -> bool {
        let writable = self.wire.is_writable(key);
        match writable {
            true => self.wire.stage(key, length, fill),
            false => self.links.entry(key).or_default().blocked = true,
        }
        writable
    }

    #[inline]
    pub fn poll(&mut self) -> Option<(u64, Event)> {
        self.next_event().or_else(|| {
            self.reap();
            self.polls += 1;
            if self.polls == POLLS_PER_CLOCK {
                self.polls = 0;
                self.tick_if_due(Instant::now());
            }
            self.next_event()
        })
    }

    fn next_event(&mut self) -> Option<(u64, Event)> {
        while let Some(key) = self.wire.touched().first() {
            if let Some(link @ &mut Link { token: Some(token), .. }) = self.links.get_mut(&key) {
                if let Some(event) = self.wire.poll(key) {
                    return Some((token, event));
                }
                match self.wire.state(key) {
                    State::Ended(cause) => {
                        link.token = None;
                        return Some((token, Event::Closed(cause)));
                    }
                    State::Drained if std::mem::take(&mut link.awaited) => {
                        return Some((token, Event::Writable));
                    }
                    _ if link.awaited => self.wire.ask(key, true),
                    _ => {}
                }
                if link.blocked && self.wire.is_writable(key) {
                    link.blocked = false;
                    return Some((token, Event::Writable));
                }
            }
            self.wire.touched().pop();
        }
        None
    }

    /// Handles one batch of completions, and tells whether there were any.
    #[inline]
    fn reap(&mut self) -> bool {
        let completions = self.completions.poll(&mut self.batch);
        if !completions.is_empty() {
            self.wire.handle_completions(completions);
        }
        !completions.is_empty()
    }

    /// Empties the completion queue, or does as much work as that would take were nothing added.
    fn reap_all(&mut self) -> bool {
        (0..1024).take_while(|_| self.reap()).count() > 0
    }

    /// Runs the timers, and tells whether the device had news.
    fn tick_if_due(&mut self, now: Instant) -> bool {
        if now < self.last_tick + TICK {
            return false;
        }
        self.last_tick = now;
        let round = now >= self.last_round + ROUND;
        // A peer's last messages came before its lifeline closed, so look at them in that order.
        let lost = if round || !self.closing.is_empty() { self.closed_lifelines() } else { Vec::new() };
        let news = self.reap_all();
        lost.into_iter().for_each(|(key, cause)| self.wire.end(key, cause));
        if round {
            self.last_round = now;
            if self.port.device.is_broken() {
                let cause = Closed::Failed(Error::Unusable("the device reported a fatal error".into()));
                self.links.keys().for_each(|&key| self.wire.end(key, cause.clone()));
            }
        }
        self.wire.handle_time(now, round);
        self.closing.retain(|&(key, since)| {
            let state = self.wire.state(key);
            let waiting = match state {
                State::Sending => true,
                State::Delivered => now < since + FAREWELL,
                State::Drained | State::Ended(_) => false,
            };
            if !waiting {
                self.wire.remove(key);
                let lifeline = self.links.remove(&key).and_then(|link| link.lifeline);
                if let (Some(lifeline), State::Ended(Closed::TimedOut | Closed::Failed(_))) =
                    (lifeline, state)
                {
                    _ = rustix::net::send(lifeline, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
                }
            }
            waiting
        });
        news
    }

    /// The links whose peer's kernel closed the lifeline. One that merely timed out says nothing
    /// about the peer, as it may have taken another network. A last byte says that the path has failed,
    /// and not the peer.
    fn closed_lifelines(&mut self) -> Vec<(u64, Closed)> {
        let mut events = [const { MaybeUninit::uninit() }; 256];
        let Some(Ok((events, _))) =
            self.lifelines.as_ref().map(|set| epoll::wait(set, &mut events, Some(&Timespec::default())))
        else {
            return Vec::new();
        };
        let cause = |key: u64| match rustix::net::recv(
            self.links.get(&key)?.lifeline.as_ref()?,
            &mut [0],
            RecvFlags::DONTWAIT,
        ) {
            Ok((1.., _)) => Some((key, Closed::TimedOut)),
            Ok(_) | Err(Errno::CONNRESET | Errno::PIPE) => Some((key, Closed::PeerExited)),
            Err(_) => None,
        };
        events.iter().map(|event| { event.data }.u64()).filter_map(cause).collect()
    }

    pub fn arm(&mut self) -> bool {
        self.sleeping = Some(self.completions.arm());
        self.reap_all();
        !self.has_events()
    }

    pub fn has_events(&mut self) -> bool {
        // Links that nobody has adopted have none.
        while self
            .wire
            .touched()
            .first()
            .is_some_and(|key| self.links.get(&key).is_none_or(|link| link.token.is_none()))
        {
            self.wire.touched().pop();
        }
        self.wire.touched().len() > 0
    }

    /// The keeper's turn: returns whether it should come back soon.
    pub fn stand_in(&mut self, now: Instant) -> bool {
        let attended = now < self.last_tick + 2 * TICK;
        if attended && self.sleeping.is_none() {
            return false;
        }
        let news = self.tick_if_due(now);
        news || self.wire.is_hurried() || self.sleeping == Some(false)
    }

    pub fn close(&mut self, key: u64) {
        self.links.entry(key).or_default().token = None;
        self.wire.finish(key);
        self.closing.push((key, Instant::now()));
    }

    /// Does all that is due.
    pub fn progress(&mut self, now: Instant) {
        self.reap_all();
        self.tick_if_due(now);
    }

    pub fn is_closing(&self) -> bool {
        !self.closing.is_empty()
    }
}
