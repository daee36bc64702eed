//! What RC and UD share: turning completions into events, timers, liveness sockets and closing. It also passes
//! signals between the backend, which carries them, and the transfers, which they are about.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::backend::{Backend, Route, State};
use super::jobs::Jobs;
use super::rma::{Output, Rma};
use super::{Closed, Event};
use crate::queue::{Completion, CompletionQueue, RemoteParams};
use crate::{Error, Port, Result};

/// How often the short timers run, and how often every link is looked at.
const TICK: Duration = Duration::from_millis(1);
const SWEEP: Duration = Duration::from_millis(90);
/// The most time that one sweep counts, so that a process which was itself suspended does not blame its peers.
const LONGEST_SWEEP: Duration = Duration::from_millis(500);
/// How long a closed link whose messages have all arrived tries to tell its peer that it is closed.
const LINGER: Duration = Duration::from_millis(500);
/// A worker reads the clock once in this many looks at the completion queue.
const POLLS_PER_CLOCK: u32 = 16;

#[derive(Default)]
struct Link {
    /// Present while events are wanted: from `enable_events` until the last one.
    token: Option<u64>,
    blocked: bool,
    /// Somebody waits for all that was sent to arrive.
    flushing: bool,
    socket: Option<Box<dyn AsFd + Send>>,
}

/// What wakes the worker.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arming {
    /// It is not asleep.
    Polling,
    /// The completion channel.
    Device,
    /// There is no channel, so the async thread polls for it.
    AsyncThread,
}

pub(super) struct Links {
    pub backend: Box<dyn Backend>,
    /// Absent where the links cannot reach remote memory.
    pub rma: Option<Rma>,
    pub jobs: Jobs,
    links: FxHashMap<u64, Link>,
    /// Links that were dropped, and when, whose messages are still on their way.
    closing: Vec<(u64, Instant)>,
    completions: Arc<CompletionQueue>,
    batch: [Completion; 16],
    /// An epoll set, made with the first liveness socket.
    socket_set: Option<OwnedFd>,
    polls: u32,
    last_tick: Instant,
    last_sweep: Instant,
    pub arming: Arming,
    port: Arc<Port>,
}

impl Links {
    pub fn new(
        backend: Box<dyn Backend>,
        rma: Option<Rma>,
        completions: Arc<CompletionQueue>,
        port: Arc<Port>,
    ) -> Self {
        let now = Instant::now();
        Self {
            backend,
            rma,
            jobs: Jobs::default(),
            completions,
            links: FxHashMap::default(),
            closing: Vec::new(),
            batch: Default::default(),
            socket_set: None,
            polls: 0,
            last_tick: now,
            last_sweep: now,
            arming: Arming::Polling,
            port,
        }
    }

    pub fn open(&mut self, key: u64) {
        self.links.insert(key, Link::default());
    }

    pub fn connect(&mut self, key: u64, route: Route, remote: RemoteParams) {
        self.backend.connect(key, route, remote);
        if let Some(rma) = &mut self.rma {
            rma.add(key, remote);
        }
    }

    /// Does something to the transfers, if the links have any, and then what that asks of the links.
    #[inline]
    pub fn with_rma<R>(&mut self, action: impl FnOnce(&mut Rma, &mut Jobs) -> R) -> Option<R> {
        let rma = self.rma.as_mut()?;
        let result = action(rma, &mut self.jobs);
        while let Some((key, output)) = rma.outputs.pop_front() {
            match output {
                Output::Signal(word) => self.backend.signal(key, word),
                Output::Finished => self.backend.ready().push(key),
                Output::End(cause) => self.backend.end(key, cause),
            }
        }
        Some(result)
    }

    pub fn has(&self, key: u64) -> bool {
        self.links.contains_key(&key)
    }

    pub fn is_delivered(&mut self, key: u64) -> bool {
        let delivered = matches!(self.backend.state(key), State::Drained);
        if !delivered {
            let again = std::mem::replace(&mut self.links.entry(key).or_default().flushing, true);
            self.backend.request_ack(key, again);
        }
        delivered
    }

    pub fn enable_events(&mut self, key: u64, token: u64) {
        self.links.entry(key).or_default().token = Some(token);
        self.backend.ready().push(key);
    }

    pub fn watch_socket(&mut self, key: u64, socket: Box<dyn AsFd + Send>) -> Result<()> {
        let set = match &mut self.socket_set {
            Some(set) => set,
            none => none
                .insert(epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::system("epoll_create"))?),
        };
        let once = epoll::EventFlags::RDHUP | epoll::EventFlags::ONESHOT;
        epoll::add(set, &socket, epoll::EventData::new_u64(key), once).map_err(Error::system("epoll_ctl"))?;
        self.links.entry(key).or_default().socket = Some(socket);
        Ok(())
    }

    #[inline]
    pub fn send(&mut self, key: u64, length: usize, fill: &mut dyn FnMut(&mut [u8])) -> bool {
        let writable = self.backend.is_writable(key);
        match writable {
            true => self.backend.stage(key, length, fill),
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
        while let Some(&key) = self.backend.ready().front() {
            if let Some(link @ &mut Link { token: Some(token), .. }) = self.links.get_mut(&key) {
                let transferred = self.rma.as_mut().and_then(|rma| rma.poll(key));
                if let Some(event) = transferred.or_else(|| self.backend.poll(key).map(Event::Message)) {
                    return Some((token, event));
                }
                match self.backend.state(key) {
                    State::Ended(cause) => {
                        link.token = None;
                        self.with_rma(|rma, jobs| rma.remove(key, jobs));
                        return Some((token, Event::Closed(cause)));
                    }
                    State::Drained if std::mem::take(&mut link.flushing) => {
                        return Some((token, Event::Writable));
                    }
                    _ if link.flushing => self.backend.request_ack(key, true),
                    _ => {}
                }
                if link.blocked && self.backend.is_writable(key) {
                    link.blocked = false;
                    return Some((token, Event::Writable));
                }
            }
            self.backend.ready().pop();
        }
        None
    }

    /// Handles one batch of completions, and tells whether there were any.
    #[inline]
    fn reap(&mut self) -> bool {
        let completions = self.completions.poll(&mut self.batch);
        if completions.is_empty() {
            return false;
        }
        self.backend.handle_completions(completions);
        if let Some(rma) = &mut self.rma {
            rma.handle_completions(completions, &mut self.jobs);
        }
        self.with_rma(|_, _| {});
        while let Some((key, word)) = self.backend.poll_signal() {
            self.with_rma(|rma, jobs| rma.handle_signal(key, word, jobs));
        }
        true
    }

    /// Empties the completion queue, or does as much work as that would take were nothing added.
    pub fn reap_all(&mut self) -> bool {
        (0..1024).take_while(|_| self.reap()).count() > 0
    }

    /// Runs the timers, and tells whether there were completions.
    fn tick_if_due(&mut self, now: Instant) -> bool {
        if now < self.last_tick + TICK {
            return false;
        }
        self.last_tick = now;
        let sweep = (now >= self.last_sweep + SWEEP).then(|| (now - self.last_sweep).min(LONGEST_SWEEP));
        // A peer's last messages came before its socket closed, so look at them in that order.
        let lost =
            if sweep.is_some() || !self.closing.is_empty() { self.closed_sockets() } else { Vec::new() };
        let completed = self.reap_all();
        lost.into_iter().for_each(|(key, cause)| self.backend.end(key, cause));
        if sweep.is_some() {
            self.last_sweep = now;
            if self.port.device.is_broken() {
                let cause = Closed::Failed(Error::Unusable("the device reported a fatal error".into()));
                self.links.keys().for_each(|&key| self.backend.end(key, cause.clone()));
            }
        }
        self.backend.handle_time(now, sweep, &mut self.jobs);
        self.with_rma(|rma, jobs| rma.handle_time(now, sweep, jobs));
        if !self.closing.is_empty() {
            self.remove_closed(now);
        }
        completed
    }

    /// Tells the peer of a dropped link that nothing more will come, unless writes are still on their way. Returns whether it
    /// has been told.
    fn finish(&mut self, key: u64) -> bool {
        let is_writing = self.rma.as_ref().is_some_and(|rma| rma.has_transfers(key));
        if !is_writing {
            self.backend.finish(key);
        }
        !is_writing
    }

    /// Forgets the dropped links that have nothing more to deliver.
    fn remove_closed(&mut self, now: Instant) {
        let mut closing = std::mem::take(&mut self.closing);
        closing.retain(|&(key, since)| {
            let (is_finished, state) = (self.finish(key), self.backend.state(key));
            let waiting = match state {
                State::Sending => true,
                State::Delivered => now < since + LINGER,
                State::Drained => !is_finished,
                State::Ended(_) => false,
            };
            if !waiting {
                self.with_rma(|rma, jobs| rma.remove(key, jobs));
                self.backend.remove(key);
                let socket = self.links.remove(&key).and_then(|link| link.socket);
                // A last byte tells the peer that the path has failed, and not this process.
                if let (Some(socket), State::Ended(Closed::TimedOut | Closed::Failed(_))) = (socket, state) {
                    _ = rustix::net::send(socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
                }
            }
            waiting
        });
        self.closing = closing;
    }

    /// The links whose peer's kernel closed the liveness socket. One that merely timed out says nothing
    /// about the peer, as it may have taken another network. A last byte says that the path has failed,
    /// and not the peer.
    fn closed_sockets(&mut self) -> Vec<(u64, Closed)> {
        let mut events = [const { MaybeUninit::uninit() }; 256];
        let Some(Ok((events, _))) =
            self.socket_set.as_ref().map(|set| epoll::wait(set, &mut events, Some(&Timespec::default())))
        else {
            return Vec::new();
        };
        let cause = |key: u64| {
            let socket = self.links.get(&key)?.socket.as_ref()?;
            match rustix::net::recv(socket, &mut [0], RecvFlags::DONTWAIT) {
                Ok((1.., _)) => Some((key, Closed::TimedOut)),
                Ok(_) | Err(Errno::CONNRESET | Errno::PIPE) => Some((key, Closed::PeerExited)),
                Err(_) => None,
            }
        };
        events.iter().map(|event| { event.data }.u64()).filter_map(cause).collect()
    }

    pub fn arm(&mut self) -> bool {
        self.arming = if self.completions.arm() { Arming::Device } else { Arming::AsyncThread };
        self.reap_all();
        !self.has_events()
    }

    pub fn has_events(&mut self) -> bool {
        while let Some(key) = self.backend.ready().front() {
            if self.links.get(key).is_some_and(|link| link.token.is_some()) {
                return true;
            }
            // Its events are not enabled, and `enable_events` queues it again.
            self.backend.ready().pop();
        }
        false
    }

    /// The async thread's turn: returns whether it should come back soon.
    pub fn progress_if_unpolled(&mut self, now: Instant) -> bool {
        let polled = now < self.last_tick + 2 * TICK;
        if polled && self.arming == Arming::Polling {
            return false;
        }
        let completed = self.tick_if_due(now);
        let has_timer = self.backend.has_short_timer() || self.rma.as_ref().is_some_and(Rma::has_short_timer);
        completed || has_timer || self.arming == Arming::AsyncThread
    }

    pub fn close(&mut self, key: u64) {
        self.links.entry(key).or_default().token = None;
        self.with_rma(|rma, _| rma.finish(key));
        self.finish(key);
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
