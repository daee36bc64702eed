//! Opening and closing channels.
//!
//! The initiator makes a queue pair and sends a `Request`. The target answers with a `Grant` or a `Refuse`. Where channels
//! are bounded nobody waits for a free one, since its holder may be stopped: the transfer fails, and messages carry its bytes.

use std::time::{Duration, Instant};

use super::channel::{Channel, Queue};
use super::signal::Signal;
use super::{ChannelId, DEPTH, Output, Peer, PeerState, Rma, TransferError, ids};
use crate::iface::jobs::{Job, Jobs};
use crate::queue::{QueuePair, Role, SendQueue};
use crate::{Closed, Error, Result};

/// After how long an unused channel is closed, where they are bounded; and how soon if another link wants one.
const IDLE: Duration = Duration::from_secs(10);
const IDLE_WHEN_CROWDED: Duration = Duration::from_secs(1);
/// How long a peer is not asked again that had no queue pair to spare, and one that only datagrams reach.
const RETRY_DELAY: Duration = Duration::from_secs(1);
const UNREACHABLE_DELAY: Duration = Duration::from_secs(300);
/// How long the first probe of a channel may take, where messages can do without it.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// What a job does for a channel.
#[derive(Clone, Copy)]
pub(in crate::iface) enum Step {
    /// It makes the initiator's queue pair.
    Create,
    /// It makes and connects the target's.
    Accept,
    /// It connects the initiator's.
    Connect,
}

pub(super) fn no_queue_pair() -> Closed {
    Error::Unusable("one side has no queue pair left for remote memory; check `ulimit -l`".into()).into()
}

/// Fails the transfers of a channel that has no queue pair, or if one of them cannot do without it, the link.
pub(super) fn give_up(channel: &mut Channel, peer: &mut Peer, cause: Closed) -> Output {
    if !channel.is_optional() {
        return Output::End(cause);
    }
    channel.fail(usize::MAX, TransferError::Unavailable, &mut peer.finished);
    Output::Finished
}

impl Rma {
    /// Begins to open a channel that is closed, and tells whether it could.
    #[cold]
    pub(super) fn open(&mut self, id: ChannelId, jobs: &mut Jobs) -> bool {
        match self.peers.get(&id.0).map(|peer| peer.state) {
            Some(PeerState::Open) => {}
            Some(PeerState::Unavailable(until)) if self.limit.is_none() || Instant::now() >= until => {}
            _ => return false,
        }
        if self.limit.is_some_and(|limit| self.channels.len() >= limit) {
            self.is_crowded = true;
            return false;
        }
        self.channels.insert(id, Channel::default());
        self.create(id, jobs);
        true
    }

    fn create(&self, id: ChannelId, jobs: &mut Jobs) {
        let connections = self.connections.clone();
        jobs.push(Job::Make(id, Step::Create, Box::new(move || connections.make(DEPTH))));
    }

    fn signal(&mut self, (key, index): ChannelId, signal: Signal) {
        self.outputs.push_back((key, Output::Signal(signal.encode(index))));
    }

    pub fn handle_signal(&mut self, key: u64, word: u32, jobs: &mut Jobs) {
        let Some(&Peer { remote, state, .. }) = self.peers.get(&key) else { return };
        let ((signal, index), connections) = (Signal::decode(word), self.connections.clone());
        let id = (key, index);
        let is_requested =
            self.channels.get(&id).is_some_and(|channel| matches!(channel.queue, Queue::Requested(_)));
        match signal {
            // Only a faulty peer speaks again before it has our answer.
            Signal::Request(_) | Signal::Release if matches!(self.targets.get(&id), Some(None)) => {}
            Signal::Release => self.close_target(id),
            Signal::Request(queue) => {
                self.close_target(id);
                if state == PeerState::Closing || self.limit.is_some_and(|limit| self.targets.len() >= limit)
                {
                    return self.signal(id, Signal::Refuse);
                }
                self.targets.insert(id, None);
                let accept = move || {
                    let pair = connections.make(1)?;
                    pair.connect(&connections.port, &remote, queue).map(|()| pair)
                };
                jobs.push(Job::Make(id, Step::Accept, Box::new(accept)));
            }
            Signal::Grant(_) | Signal::Refuse if !is_requested => {}
            Signal::Grant(queue) => {
                let Some(pair) = self.take_pair(id) else { return };
                let connect = move || pair.connect(&connections.port, &remote, queue).map(|()| pair);
                jobs.push(Job::Make(id, Step::Connect, Box::new(connect)));
            }
            Signal::Refuse => {
                self.take_pair(id).into_iter().for_each(|pair| jobs.push(Job::Destroy(pair)));
                self.abandon(id, RETRY_DELAY, no_queue_pair());
            }
        }
    }

    /// Takes the result of a job.
    pub fn handle_made(&mut self, id: ChannelId, step: Step, made: Result<QueuePair>, jobs: &mut Jobs) {
        match (step, made, self.channels.get_mut(&id), self.targets.get_mut(&id)) {
            (Step::Create, Ok(pair), Some(channel), _) => {
                let request = Signal::Request(pair.number());
                channel.queue = Queue::Requested(pair);
                self.signal(id, request);
            }
            (Step::Accept, Ok(pair), _, Some(target)) => {
                let grant = Signal::Grant(pair.number());
                *target = Some(pair);
                self.signal(id, grant);
            }
            (Step::Connect, Ok(pair), Some(channel), _) => {
                let sends = SendQueue::new(pair, Role::Transfers);
                self.owners.insert(sends.generation(), id);
                channel.open(sends);
                self.post(id);
            }
            // The link has closed meanwhile.
            (_, Ok(pair), ..) => jobs.push(Job::Destroy(pair)),
            (Step::Accept, Err(error), ..) => {
                tracing::debug!("{}: {error}; a peer gets no queue pair", self.connections.port.name());
                self.targets.remove(&id);
                self.signal(id, Signal::Refuse);
            }
            (_, Err(error), ..) => {
                self.signal(id, Signal::Release);
                self.abandon(id, RETRY_DELAY, error.into());
            }
        }
    }

    /// Takes a channel's queue pair away. Unless that is idle, the caller drops it at once: the device is then done with the
    /// transfers' memory.
    fn take_pair(&mut self, id: ChannelId) -> Option<QueuePair> {
        match std::mem::take(&mut self.channels.get_mut(&id)?.queue) {
            Queue::Pending => None,
            Queue::Requested(pair) => Some(pair),
            Queue::Open(sends) => {
                self.owners.remove(&sends.generation());
                Some(sends.into_pair(&mut self.resources))
            }
        }
    }

    fn remove_channel(&mut self, id: ChannelId) -> Option<Channel> {
        drop(self.take_pair(id));
        self.channels.remove(&id)
    }

    fn close_target(&mut self, id: ChannelId) {
        if let Some(Some(pair)) = self.targets.remove(&id) {
            self.draining.push(pair);
        }
    }

    /// Does without a channel that could not be opened.
    fn abandon(&mut self, id: ChannelId, delay: Duration, cause: Closed) {
        if let (Some(mut channel), Some(peer)) = (self.remove_channel(id), self.peers.get_mut(&id.0)) {
            if peer.state != PeerState::Closing {
                peer.state = PeerState::Unavailable(Instant::now() + delay);
            }
            self.outputs.push_back((id.0, give_up(&mut channel, peer, cause)));
        }
    }

    /// Fails the oldest transfer. A device does nothing that follows an access error, so the later ones, atomics too, can be
    /// issued on a new queue pair.
    pub(super) fn handle_denial(&mut self, id: ChannelId, jobs: &mut Jobs) {
        drop(self.take_pair(id));
        if let (Some(channel), Some(peer)) = (self.channels.get_mut(&id), self.peers.get_mut(&id.0)) {
            channel.deny(&mut peer.finished);
            self.outputs.push_back((id.0, Output::Finished));
            self.create(id, jobs);
        }
    }

    /// A channel's queue pair has failed, or has missed its deadline.
    pub(super) fn handle_failure(&mut self, id: ChannelId, cause: Closed) {
        // Where datagrams carry the messages, nothing has shown yet that a connection can work on this path.
        if self.limit.is_some() && self.channels.get(&id).is_some_and(|channel| !channel.is_proven) {
            tracing::info!("{}: only datagrams reach a peer: {cause:?}", self.connections.port.name());
            self.signal(id, Signal::Release);
            self.abandon(id, UNREACHABLE_DELAY, cause);
        } else {
            self.outputs.push_back((id.0, Output::End(cause)));
        }
    }

    /// Looks at every channel's deadline, and closes those that have been idle for long.
    pub(super) fn sweep(&mut self, elapsed: Duration, jobs: &mut Jobs) {
        let longest_idle = if std::mem::take(&mut self.is_crowded) { IDLE_WHEN_CROWDED } else { IDLE };
        let (mut overdue, mut unused) = (Vec::new(), Vec::new());
        for (&id, channel) in &mut self.channels {
            let Some(sends) = channel.sends() else { continue };
            // A stopped peer may have no receive for a claim. The link's keepalives then find a device that has hung.
            let stalled = sends.stall(elapsed, true);
            let timeout = self.peers.get(&id.0).and_then(|peer| peer.remote.timeout);
            let is_on_trial = self.limit.is_some() && !channel.is_proven;
            if timeout.is_some_and(|timeout| stalled >= timeout) || (is_on_trial && stalled >= PROBE_TIMEOUT)
            {
                overdue.push(id);
            }
            channel.idle = if channel.len() == 0 { channel.idle + elapsed } else { Duration::ZERO };
            if channel.idle >= longest_idle {
                channel.shrink();
                unused.extend(self.limit.map(|_| id));
            }
        }
        overdue.into_iter().for_each(|id| self.handle_failure(id, Closed::TimedOut));
        for id in unused {
            self.take_pair(id).into_iter().for_each(|pair| jobs.push(Job::Destroy(pair)));
            self.channels.remove(&id);
            self.signal(id, Signal::Release);
        }
    }

    /// The link was dropped. From now on no device touches the callers' memory for it, on this side's behalf or the peer's.
    pub fn finish(&mut self, key: u64) {
        self.peers.entry(key).and_modify(|peer| peer.state = PeerState::Closing);
        for id in ids(key) {
            self.close_target(id);
            if self.channels.get(&id).is_some_and(Channel::is_detached) {
                self.request_completion(id);
            } else {
                self.remove_channel(id);
            }
        }
    }

    /// The link has ended, so all its transfers stop.
    pub fn remove(&mut self, key: u64, jobs: &mut Jobs) {
        self.peers.remove(&key);
        for id in ids(key) {
            self.close_target(id);
            if self.channels.get(&id).is_some_and(|channel| channel.len() == 0) {
                self.take_pair(id).into_iter().for_each(|pair| jobs.push(Job::Destroy(pair)));
            }
            self.remove_channel(id);
        }
    }
}
