//! The `rc` service: a queue pair for each link's messages, over one shared receive queue.
//!
//! A sender needs a credit for each message, so a link's unread messages are bounded. That lets us
//! copy them aside when a worker stops reading, and give credit for their buffers again.

mod connection;
mod pool;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use self::connection::{Connection, Control};
use self::pool::Pool;
use super::backend::{Backend, KeyQueue, Route, State};
use super::jobs::{Job, Jobs};
use super::{Closed, Message, Sizes, Storage};
use crate::queue::*;
use crate::{Device, MAX_MESSAGE, Result};

/// Requests in one send queue.
pub(super) const DEPTH: usize = 64;

pub(super) struct RcBackend {
    ends: FxHashMap<u64, Connection>,
    /// The end of each send queue by its generation, and of each queue pair by its number.
    senders: FxHashMap<u32, u64>,
    receivers: FxHashMap<u32, u64>,
    ready: KeyQueue,
    /// Ends that wait for send resources.
    starved: KeyQueue,
    /// Ends whose unread messages may hold receive buffers.
    holding: VecDeque<u64>,
    signals: VecDeque<(u64, u32)>,
    draining: Draining<SendQueue>,
    resources: SendResources,
    pool: Pool,
    device: Arc<Device>,
}

impl RcBackend {
    /// How many entries it needs in the completion queue. The requests of a destroyed queue pair may have left some behind,
    /// so its room counts twice.
    pub fn completions(sizes: Sizes) -> usize {
        2 * Self::room(sizes) + sizes.most_receives
    }

    fn room(sizes: Sizes) -> usize {
        8 * sizes.sends
    }

    pub fn new(Connections { port, receives, .. }: &Connections, sizes: Sizes) -> Result<Self> {
        let (device, room) = (port.device.clone(), Self::room(sizes));
        let (receiver, buffers) =
            ReceiveBuffers::allocate(&device, sizes.sends, sizes.most_receives, MAX_MESSAGE, &**receives)?;
        Ok(Self {
            ends: FxHashMap::default(),
            senders: FxHashMap::default(),
            receivers: FxHashMap::default(),
            ready: KeyQueue::default(),
            starved: KeyQueue::default(),
            holding: VecDeque::new(),
            signals: VecDeque::new(),
            draining: Draining::new(),
            resources: SendResources { buffers, room, low_room: room / 2 },
            pool: Pool::new(receiver, receives.clone()),
            device,
        })
    }

    /// Changes an end, and posts what that has made due.
    fn update(&mut self, key: u64, change: impl FnOnce(&mut Connection)) {
        if let Some(end) = self.ends.get_mut(&key) {
            change(end);
            self.post(key);
        }
    }

    /// Acts on what a change to an end has returned: whether it has something to post, or why it is over.
    #[inline]
    fn follow_up(&mut self, key: u64, outcome: Result<bool, Closed>) {
        match outcome {
            Ok(false) => {}
            Ok(true) => self.post(key),
            Err(cause) => self.end(key, cause),
        }
    }

    fn handle_receive(&mut self, slot: u32, completion: &Completion) {
        let Some(buffer) = self.pool.take(slot, completion) else { return };
        let owner = self.receivers.get(&completion.qp_number());
        let Some((key, end)) = owner.and_then(|&key| Some((key, self.ends.get_mut(&key)?))) else {
            return self.pool.release(buffer);
        };
        if let Some(status) = completion.failure() {
            self.pool.release(buffer);
            return self.end(key, Closed::of_status(&self.device, status));
        }
        let control = Control::from_immediate(completion.immediate());
        if let Control::Signal(word) = control {
            self.signals.push_back((key, word));
        }
        let outcome = end.handle_receive(buffer, control, &mut self.pool);
        end.silence = Duration::ZERO;
        if !std::mem::replace(&mut end.is_listed, true) {
            self.holding.push_back(key);
        }
        self.ready.push(key);
        self.follow_up(key, outcome);
    }

    /// Retires the work that `serial` completes.
    fn handle_sent(&mut self, key: u64, serial: u32, failure: Option<u32>) {
        let Some(Connection { sends: Some(sends), silence, .. }) = self.ends.get_mut(&key) else { return };
        *silence = Duration::ZERO;
        sends.retire(serial.wrapping_sub(failure.is_some().into()), &mut self.resources, |_| {});
        self.ready.push(key);
        self.follow_up(key, failure.map_or(Ok(true), |status| Err(Closed::of_status(&self.device, status))));
    }

    /// Gives freed buffers to those that waited, in turn.
    fn resume_starved(&mut self) {
        while self.resources.is_ready()
            && let Some(key) = self.starved.pop()
        {
            self.post(key);
            self.ready.push(key);
        }
    }

    /// Frees the receive buffers of the ends that nobody has read from for a tick.
    fn spill(&mut self) {
        for _ in 0..self.holding.len() {
            let Some(key) = self.holding.pop_front() else { break };
            let Some(end) = self.ends.get_mut(&key) else { continue };
            if !std::mem::take(&mut end.was_read) || (self.pool.is_overcommitted() && self.pool.is_low()) {
                end.spill(&mut self.pool);
            }
            end.is_listed = end.holds_buffers();
            if end.is_listed {
                self.holding.push_back(key);
            } else if end.give_credit() {
                self.post(key);
            }
        }
    }
}

impl Backend for RcBackend {
    fn connect(&mut self, key: u64, route: Route, remote: RemoteParams) {
        let Route::Connection(pair, second) = route else { unreachable!("an `rc` iface makes connections") };
        let (sends, was_overcommitted) = (SendQueue::new(pair, Role::Messages), self.pool.is_overcommitted());
        self.senders.insert(sends.generation(), key);
        self.receivers.insert(sends.pair.number(), key);
        self.ends.insert(key, Connection::new(sends, second, self.pool.admit(), remote.timeout));
        if self.pool.is_overcommitted() {
            let untold = if was_overcommitted { vec![key] } else { self.ends.keys().copied().collect() };
            untold.into_iter().for_each(|key| self.update(key, |end| end.tell(Control::Overcommitted)));
        }
        self.post(key);
    }

    fn set_timeout(&mut self, key: u64, timeout: Duration) {
        self.update(key, |end| end.timeout = Some(timeout));
    }

    #[inline]
    fn is_writable(&mut self, key: u64) -> bool {
        let Some(Connection { sends: Some(sends), credits: 1.., .. }) = self.ends.get(&key) else {
            return false;
        };
        if !self.resources.is_ready() {
            self.starved.push(key);
        }
        sends.is_ready(&self.resources)
    }

    #[inline]
    fn stage(&mut self, key: u64, length: usize, fill: &mut dyn FnMut(&mut [u8])) {
        if let Some(end) = self.ends.get_mut(&key) {
            end.stage(length, fill, &mut self.resources);
        }
    }

    fn post(&mut self, key: u64) {
        match self.ends.get_mut(&key).map(|end| end.post(&mut self.resources)) {
            Some(Err(error)) => self.end(key, error.into()),
            Some(Ok(true)) if !self.resources.is_ready() => self.starved.push(key),
            _ => {}
        }
    }

    fn request_ack(&mut self, key: u64, _: bool) {
        self.post(key);
        self.update(key, Connection::request_ack);
    }

    fn signal(&mut self, key: u64, word: u32) {
        self.update(key, |end| end.tell(Control::Signal(word)));
    }

    #[inline]
    fn poll_signal(&mut self) -> Option<(u64, u32)> {
        self.signals.pop_front()
    }

    fn handle_completions(&mut self, completions: &[Completion]) {
        for completion in completions {
            match completion.wr_id() {
                WrId::Send { role: Role::Messages, generation, serial } => {
                    if let Some(&key) = self.senders.get(&generation) {
                        self.handle_sent(key, serial, completion.failure());
                    }
                }
                WrId::Receive { slot } => self.handle_receive(slot, completion),
                _ => {}
            }
        }
        self.resume_starved();
    }

    fn handle_time(&mut self, now: Instant, sweep: Option<Duration>, jobs: &mut Jobs) {
        self.spill();
        for sends in self.draining.poll(now) {
            jobs.push(Job::Destroy(sends.into_pair(&mut self.resources)));
        }
        self.resume_starved();
        if let Some(elapsed) = sweep {
            let outcomes = self.ends.iter_mut().map(|(&key, end)| (key, end.sweep(elapsed)));
            let due: Vec<_> = outcomes.filter(|(_, outcome)| *outcome != Ok(false)).collect();
            due.into_iter().for_each(|(key, outcome)| self.follow_up(key, outcome));
        }
    }

    fn has_short_timer(&self) -> bool {
        !(self.draining.is_empty() && self.holding.is_empty())
    }

    fn ready(&mut self) -> &mut KeyQueue {
        &mut self.ready
    }

    #[inline]
    fn poll(&mut self, key: u64) -> Option<Message> {
        let end = self.ends.get_mut(&key)?;
        let message = end.read()?;
        if end.give_credit() {
            self.post(key);
        }
        Some(message)
    }

    #[inline]
    fn recycle(&mut self, message: Message) {
        if let Storage::InPlace(buffer) = message.0 {
            self.pool.release(buffer);
        }
    }

    fn state(&self, key: u64) -> State {
        self.ends.get(&key).map_or(State::Drained, Connection::state)
    }

    fn finish(&mut self, key: u64) {
        self.update(key, Connection::finish);
    }

    fn end(&mut self, key: u64, cause: Closed) {
        let Some(sends) = self.ends.get_mut(&key).and_then(|end| end.end(cause)) else { return };
        self.senders.remove(&sends.generation());
        self.receivers.remove(&sends.pair.number());
        self.draining.push(sends);
        self.ready.push(key);
    }

    fn remove(&mut self, key: u64) {
        self.end(key, Closed::ByPeer);
        if let Some(end) = self.ends.remove(&key) {
            end.release(&mut self.pool);
        }
    }
}
