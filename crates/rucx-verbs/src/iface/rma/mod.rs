//! Remote memory: the transfers of all of an iface's links, whatever carries their messages.
//!
//! Transfers have *channels*: queue pairs of their own in each direction, made at first use. A refused key breaks a queue
//! pair at both ends, and this way it harms neither messages nor the peer's transfers. `setup` opens and closes them.

mod channel;
mod lease;
mod setup;
mod signal;
mod transfer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use self::channel::{Channel, Finished};
pub use self::lease::BufferLease;
use self::lease::Leases;
pub(super) use self::setup::Step;
use self::signal::MAX_CHANNELS;
pub(super) use self::signal::SIGNAL;
use self::transfer::COPIED_PIECE;
pub use self::transfer::{Action, MAX_COPIED_WRITE, Transfer, TransferError};
use super::jobs::{Job, Jobs};
use super::{Closed, Event, Sizes};
use crate::ffi::IBV_WC_REM_ACCESS_ERR;
use crate::memory::Buffer;
use crate::queue::*;
use crate::{Port, Result};

/// Requests in one send queue.
const DEPTH: usize = 64;
/// The longest request. Its completion must come well within any time-out, and a full queue must last a fast port through
/// a pause of the async thread.
const LONGEST_PIECE: usize = 8 << 20;

/// A link's key, and the index of one of its channels.
pub(super) type ChannelId = (u64, u8);

/// What a link has to do for its transfers.
pub(super) enum Output {
    /// Send this word to the peer.
    Signal(u32),
    /// Report the transfers that are over.
    Finished,
    End(Closed),
}

struct Peer {
    remote: RemoteParams,
    finished: Finished,
    state: PeerState,
}

#[derive(Clone, Copy, PartialEq)]
enum PeerState {
    Open,
    /// A channel could not be opened, and none is tried before this time.
    Unavailable(Instant),
    /// The link was dropped.
    Closing,
}

pub(super) struct Rma {
    channels: FxHashMap<ChannelId, Channel>,
    /// The channel of each send queue, by its generation.
    owners: FxHashMap<u32, ChannelId>,
    /// The queue pairs that the peers' transfers arrive on; none while a job makes one.
    targets: FxHashMap<ChannelId, Option<QueuePair>>,
    draining: Draining<QueuePair>,
    peers: FxHashMap<u64, Peer>,
    /// The most channels, and the most targets, if they are bounded; and whether a link has lately found none free.
    limit: Option<usize>,
    is_crowded: bool,
    /// The channels that wait for send resources, and those whose last write has no completion.
    starved: VecDeque<ChannelId>,
    unsignalled: VecDeque<ChannelId>,
    resources: SendResources,
    /// Their shared receives have no buffers, and take the claims to our leases.
    connections: Connections,
    pub leases: Leases,
    pub outputs: VecDeque<(u64, Output)>,
}

impl Rma {
    /// How many entries it needs in the completion queue. The requests of a destroyed queue pair may have left some behind,
    /// so its room counts twice.
    pub fn completions(sizes: Sizes) -> usize {
        2 * Self::room(sizes) + Self::claims(sizes)
    }

    fn room(sizes: Sizes) -> usize {
        4 * sizes.sends
    }

    fn claims(sizes: Sizes) -> usize {
        8 * sizes.sends
    }

    pub fn new(
        port: &Arc<Port>,
        completions: &Arc<CompletionQueue>,
        sizes: Sizes,
        limit: Option<usize>,
    ) -> Result<Self> {
        let receives = SharedReceiveQueue::new(&port.device, Self::claims(sizes))?;
        (0..Self::claims(sizes)).try_for_each(|_| receives.expect_claim())?;
        let (buffers, room) =
            (Buffer::allocate(&port.device, sizes.sends / 2, COPIED_PIECE)?, Self::room(sizes));
        Ok(Self {
            channels: FxHashMap::default(),
            owners: FxHashMap::default(),
            targets: FxHashMap::default(),
            draining: Draining::new(),
            peers: FxHashMap::default(),
            limit,
            is_crowded: false,
            starved: VecDeque::new(),
            unsignalled: VecDeque::new(),
            resources: SendResources { buffers, room, low_room: room / 2 },
            connections: Connections { port: port.clone(), completions: completions.clone(), receives },
            leases: Leases::default(),
            outputs: VecDeque::new(),
        })
    }

    pub fn add(&mut self, key: u64, remote: RemoteParams) {
        self.peers.insert(key, Peer { remote, finished: Finished::new(), state: PeerState::Open });
    }

    pub fn set_timeout(&mut self, key: u64, timeout: Duration) {
        self.peers.entry(key).and_modify(|peer| peer.remote.timeout = Some(timeout));
    }

    /// With `has_more`, the caller [posts](Self::post_all) the transfer later.
    #[inline]
    pub fn start(&mut self, key: u64, transfer: Transfer, has_more: bool, jobs: &mut Jobs) {
        let id = (key, transfer.channel % MAX_CHANNELS);
        if let Some(channel) = self.channels.get_mut(&id) {
            channel.push(transfer);
            if !has_more {
                self.post(id);
            }
        } else if self.open(id, jobs) {
            self.channels.entry(id).or_default().push(transfer);
        } else if let Some(peer) = self.peers.get_mut(&key) {
            let mut refused = Channel::default();
            refused.push(transfer);
            self.outputs.push_back((key, setup::give_up(&mut refused, peer, setup::no_queue_pair())));
        }
    }

    /// Whether a transfer would go to the device at once. If the channel is closed, this begins to open it.
    #[inline]
    pub fn is_open(&mut self, id: ChannelId, jobs: &mut Jobs) -> bool {
        let Some(channel) = self.channels.get_mut(&id) else {
            self.open(id, jobs);
            return false;
        };
        channel.idle = Duration::ZERO;
        channel.is_proven && channel.sends().is_some()
    }

    /// Whether the link's first channel is open, and has room in its send queue.
    #[inline]
    pub fn has_room(&mut self, key: u64) -> bool {
        self.channels
            .get_mut(&(key, 0))
            .is_some_and(|channel| channel.len() < DEPTH && channel.sends().is_some())
    }

    pub fn has_transfers(&self, key: u64) -> bool {
        ids(key).any(|id| self.channels.get(&id).is_some_and(|channel| channel.len() > 0))
    }

    pub fn post_all(&mut self, key: u64) {
        ids(key).for_each(|id| self.post(id));
    }

    #[inline]
    fn post(&mut self, id: ChannelId) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        let longest = self.connections.port.longest_transfer.min(LONGEST_PIECE);
        if channel.stage(longest, &mut self.resources)
            && !self.resources.is_ready()
            && !self.starved.contains(&id)
        {
            self.starved.push_back(id);
        }
        if let Some(Err(error)) = channel.sends().map(|sends| sends.post(&mut self.resources)) {
            self.outputs.push_back((id.0, Output::End(error.into())));
        } else if channel.ends_unsignalled() && !std::mem::replace(&mut channel.is_listed, true) {
            self.unsignalled.push_back(id);
        }
    }

    /// Makes sure that a completion will tell when the channel's transfers are over.
    pub fn request_completion(&mut self, id: ChannelId) {
        self.post(id);
        if let Some(channel) = self.channels.get_mut(&id).filter(|channel| channel.ends_unsignalled()) {
            channel.push(Transfer::probe());
            self.post(id);
        }
    }

    pub fn handle_completions(&mut self, completions: &[Completion], jobs: &mut Jobs) {
        for completion in completions {
            match completion.wr_id() {
                WrId::Send { role: Role::Transfers, generation, serial } => {
                    if let Some(&id) = self.owners.get(&generation) {
                        self.handle_sent(id, serial, completion.failure(), jobs);
                    }
                }
                WrId::Claim => {
                    if completion.failure().is_none() {
                        self.leases.handle_claim(completion.immediate() as u16);
                    }
                    // This fails only on a device that has stopped anyway.
                    _ = self.connections.receives.expect_claim();
                }
                _ => {}
            }
        }
        self.resume_starved();
    }

    fn handle_sent(&mut self, id: ChannelId, serial: u32, failure: Option<u32>, jobs: &mut Jobs) {
        let (Some(channel), Some(peer)) = (self.channels.get_mut(&id), self.peers.get_mut(&id.0)) else {
            return;
        };
        channel.handle_done(
            serial.wrapping_sub(failure.is_some().into()),
            &mut self.resources,
            &mut peer.finished,
        );
        if !peer.finished.is_empty() {
            self.outputs.push_back((id.0, Output::Finished));
        }
        match failure {
            None => self.post(id),
            Some(IBV_WC_REM_ACCESS_ERR) => self.handle_denial(id, jobs),
            Some(status) => self.handle_failure(id, Closed::of_status(&self.connections.port.device, status)),
        }
    }

    /// Gives freed buffers to those that waited, in turn.
    fn resume_starved(&mut self) {
        while self.resources.is_ready()
            && let Some(id) = self.starved.pop_front()
        {
            self.post(id);
        }
    }

    /// Runs the timers. A `sweep` comes some ten times a second, with the time since the last.
    pub fn handle_time(&mut self, now: Instant, sweep: Option<Duration>, jobs: &mut Jobs) {
        self.draining.poll(now).into_iter().for_each(|pair| jobs.push(Job::Destroy(pair)));
        // A run of writes asks for a completion once it has paused, so that what follows it need not wait for one.
        for _ in 0..self.unsignalled.len() {
            let Some(id) = self.unsignalled.pop_front() else { break };
            let Some(channel) = self.channels.get_mut(&id) else { continue };
            channel.is_listed = false;
            if std::mem::take(&mut channel.is_fresh) { self.post(id) } else { self.request_completion(id) }
        }
        self.resume_starved();
        if let Some(elapsed) = sweep {
            self.sweep(elapsed, jobs);
        }
    }

    /// Whether `handle_time` should be called again within milliseconds.
    pub fn has_short_timer(&self) -> bool {
        !(self.draining.is_empty() && self.unsignalled.is_empty())
    }

    #[inline]
    pub fn poll(&mut self, key: u64) -> Option<Event> {
        let (token, outcome) = self.peers.get_mut(&key)?.finished.pop_front()?;
        Some(Event::Transferred { token, outcome })
    }
}

fn ids(key: u64) -> impl Iterator<Item = ChannelId> {
    (0..MAX_CHANNELS).map(move |index| (key, index))
}
