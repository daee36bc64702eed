//! The `rc` service: a queue pair for each link, over one shared receive queue.
//!
//! A sender needs a credit for each message, so a link's unread messages are bounded. That lets us
//! copy them aside when a worker stops reading, and the shared queue never stays empty.
//!
//! Transfers have a queue pair of their own in each direction, made at first use. A refused key
//! breaks a queue pair at both ends, and this way it harms neither messages nor the peer's transfers.

mod connection;
mod lease;
mod transfer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::backend::{Backend, KeyQueue, State};
use super::{Closed, Event, LinkAddress, Message, Storage};
use crate::ffi::{IBV_WC_REM_ACCESS_ERR, IBV_WC_RETRY_EXC_ERR};
use crate::memory::Buffer;
use crate::queue::*;
use crate::{Error, MAX_MESSAGE, Port, Result};
use connection::{CREDITS, Connection, Control, Phase};
pub use lease::BufferLease;
pub use transfer::{Action, Transfer, TransferError};

/// Requests in one send queue.
const DEPTH: usize = 64;
/// How long a queue pair in the error state is kept, so that it returns the receive buffer it may have been filling.
const GRACE: Duration = Duration::from_millis(50);

/// Which of a link's queue pairs a completion is from.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Messages,
    Transfers,
}

pub(super) struct RcBackend {
    ends: FxHashMap<u64, Connection>,
    /// The end that each queue pair serves, by its number.
    owners: FxHashMap<u32, (u64, Role)>,
    leases: FxHashMap<u32, bool>,
    ready: KeyQueue,
    /// Ends that wait for send resources.
    starved: KeyQueue,
    draining: VecDeque<(Instant, SendQueue)>,
    resources: SendResources,
    receives: Arc<SharedReceiveQueue>,
    receiver: ReceiveBuffers,
    completions: Arc<CompletionQueue>,
    port: Arc<Port>,
}

impl RcBackend {
    pub fn open(port: &Arc<Port>, count: usize) -> Result<Box<dyn Backend>> {
        // Twice the room: the requests of a destroyed queue pair may have left completions behind.
        let room = 8 * count;
        let completions = CompletionQueue::new(&port.device, 2 * room + 2 * count)?;
        let receives = SharedReceiveQueue::new(&port.device, 2 * count)?;
        let (receiver, buffers) = ReceiveBuffers::allocate(&port.device, count, MAX_MESSAGE, &*receives)?;
        Ok(Box::new(Self {
            ends: FxHashMap::default(),
            owners: FxHashMap::default(),
            leases: FxHashMap::default(),
            ready: KeyQueue::default(),
            starved: KeyQueue::default(),
            draining: VecDeque::new(),
            resources: SendResources { buffers, room, low_room: room / 2 },
            receives,
            receiver,
            completions,
            port: port.clone(),
        }))
    }

    fn update(&mut self, key: u64, change: impl FnOnce(&mut Connection)) {
        if let Some(end) = self.ends.get_mut(&key) {
            change(end);
        }
    }

    fn refill(&mut self) {
        // A failed post leaves the buffers spare, for the next time.
        _ = self.receiver.refill(&*self.receives);
    }

    fn handle_receive(&mut self, key: u64, buffer: Buffer, control: Control) -> Result<(), Closed> {
        let Some(end) = self.ends.get_mut(&key) else {
            self.receiver.release(buffer);
            return Ok(());
        };
        self.ready.push(key);
        end.next_probe = None;
        match control {
            Control::Message { .. } if end.phase == Phase::Open => {
                end.inbox.push_back(Message(Storage::InPlace(buffer)))
            }
            _ => self.receiver.release(buffer),
        }
        match control {
            _ if end.inbox.len() > CREDITS as usize => {
                return Err(Error::Unusable("the peer sent more than it had credit for".into()).into());
            }
            Control::Message { credits } | Control::Credit(credits) => {
                end.credits = (end.credits + credits).min(CREDITS);
                return Ok(());
            }
            Control::Fin => return Err(Closed::ByPeer),
            Control::Grant(queue) => end.handle_grant(&self.port, queue)?,
            Control::Request(queue) => {
                let pair = QueuePair::connection(&self.port, &self.completions, &self.receives, 1)?;
                end.handle_request(&self.port, pair, queue)?;
            }
        }
        self.post(key);
        Ok(())
    }

    /// Retires the work that `serial` completes.
    fn handle_sent(&mut self, key: u64, role: Role, serial: u32, failure: Option<u32>) -> Result<(), Closed> {
        let Some(end) = self.ends.get_mut(&key) else { return Ok(()) };
        self.ready.push(key);
        end.next_probe = None;
        let last_success = serial.wrapping_sub(failure.is_some().into());
        if role == Role::Transfers {
            end.transfers.handle_done(last_success, &mut self.resources);
        } else if let Some(sends) = &mut end.sends {
            sends.retire(last_success, &mut self.resources, |_| {});
        }
        match failure {
            None => {}
            Some(IBV_WC_REM_ACCESS_ERR) if role == Role::Transfers => {
                end.transfers.handle_denial();
                self.drop_transfer_queue(key);
                self.request_transfer_queue(key)?;
            }
            Some(status) => return Err(self.cause_of(status)),
        }
        self.post(key);
        Ok(())
    }

    fn cause_of(&self, status: u32) -> Closed {
        match status {
            IBV_WC_RETRY_EXC_ERR => Closed::TimedOut,
            _ => self.port.device.status_error(status).into(),
        }
    }

    /// Makes a queue pair for an end's transfers, if they wait for one, and asks the peer for its other half.
    fn request_transfer_queue(&mut self, key: u64) -> Result<()> {
        if let Some(end) = self.ends.get_mut(&key).filter(|end| end.transfers.needs_queue()) {
            let pair = QueuePair::connection(&self.port, &self.completions, &self.receives, DEPTH)?;
            self.owners.insert(pair.number(), (key, Role::Transfers));
            end.request(pair);
        }
        Ok(())
    }

    fn drop_transfer_queue(&mut self, key: u64) {
        if let Some(sends) = self.ends.get_mut(&key).and_then(|end| end.transfers.take_queue()) {
            self.owners.remove(&sends.pair.number());
            sends.destroy(&mut self.resources);
        }
    }

    /// Stops an end's transfers. Once their queue pair is gone, the device is done with their memory.
    fn abandon_transfers(&mut self, key: u64) {
        self.drop_transfer_queue(key);
        self.update(key, |end| end.transfers.abandon());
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

    /// Copies unread messages out of the receive buffers.
    fn spill(&mut self) {
        for Message(storage) in self.ends.values_mut().flat_map(|end| &mut end.inbox) {
            if let Storage::InPlace(buffer) = storage {
                let copy = Storage::Copied(buffer.to_vec());
                if let Storage::InPlace(buffer) = std::mem::replace(storage, copy) {
                    self.receiver.release(buffer);
                }
            }
        }
        self.refill();
    }
}

impl Backend for RcBackend {
    fn completions(&self) -> &Arc<CompletionQueue> {
        &self.completions
    }

    fn open(&mut self, key: u64) -> Result<u32> {
        let pair = QueuePair::connection(&self.port, &self.completions, &self.receives, DEPTH)?;
        let number = pair.number();
        self.ends.insert(key, Connection::new(pair, self.port.longest_transfer));
        self.owners.insert(number, (key, Role::Messages));
        Ok(number)
    }

    fn connect(&mut self, key: u64, peer: &LinkAddress, second: bool, timeout: Duration) -> Result<()> {
        let remote = RemoteParams { port: peer.port, seed: key ^ peer.key.get(), timeout };
        if let Some(end) = self.ends.get_mut(&key) {
            end.connect(&self.port, remote, peer.queue.get(), second)?;
        }
        self.post(key);
        Ok(())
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

    fn transfer(&mut self, key: u64, transfer: Transfer) {
        if let Some(Connection { phase: Phase::Open, transfers, .. }) = self.ends.get_mut(&key) {
            transfers.push(transfer);
            match self.request_transfer_queue(key) {
                Ok(()) => self.post(key),
                Err(error) => self.end(key, error.into()),
            }
        }
    }

    fn request_ack(&mut self, key: u64, _: bool) {
        self.update(key, Connection::request_ack);
        self.post(key);
    }

    fn leases(&mut self) -> Option<&mut FxHashMap<u32, bool>> {
        Some(&mut self.leases)
    }

    fn handle_completions(&mut self, completions: &[Completion]) {
        for completion in completions {
            let owner = self.owners.get(&completion.qp_number()).copied();
            let outcome = match (completion.wr_id(), owner) {
                (WrId::Send { .. }, None) => continue,
                (WrId::Send { serial }, Some((key, role))) => {
                    self.handle_sent(key, role, serial, completion.failure())
                }
                (WrId::Receive { slot }, _) => {
                    let Some(buffer) = self.receiver.take(slot, completion) else { continue };
                    match (owner, completion.failure()) {
                        (Some((key, Role::Messages)), None) => {
                            self.handle_receive(key, buffer, Control::from_immediate(completion.immediate()))
                        }
                        (_, failure) => {
                            self.receiver.release(buffer);
                            // The only sends among a peer's transfers are its claims.
                            if let (None, Some(claimed)) =
                                (failure, self.leases.get_mut(&completion.immediate()))
                            {
                                *claimed = true;
                            }
                            failure.map_or(Ok(()), |status| Err(self.cause_of(status)))
                        }
                    }
                }
            };
            if let (Err(cause), Some((key, _))) = (outcome, owner) {
                self.end(key, cause);
            }
        }
        self.refill();
        self.resume_starved();
    }

    fn handle_time(&mut self, now: Instant, sweep: bool) {
        if self.receiver.is_low() {
            self.spill();
        }
        while let Some((_, sends)) = self.draining.pop_front_if(|&mut (since, _)| now >= since + GRACE) {
            sends.destroy(&mut self.resources);
        }
        self.resume_starved();
        if sweep {
            let probe =
                |(&key, end): (&u64, &mut Connection)| end.probe(now, &mut self.resources).then_some(key);
            let probed: Vec<_> = self.ends.iter_mut().filter_map(probe).collect();
            probed.into_iter().for_each(|key| self.post(key));
        }
    }

    fn has_short_timer(&self) -> bool {
        !self.draining.is_empty()
    }

    fn ready(&mut self) -> &mut KeyQueue {
        &mut self.ready
    }

    #[inline]
    fn poll(&mut self, key: u64) -> Option<Event> {
        let end = self.ends.get_mut(&key)?;
        if let Some(event) = end.transfers.poll_finished() {
            return Some(event);
        }
        let message = end.inbox.pop_front()?;
        if end.handle_read() {
            self.post(key);
        }
        Some(Event::Message(message))
    }

    #[inline]
    fn recycle(&mut self, message: Message) {
        if let Storage::InPlace(buffer) = message.0 {
            self.receiver.release(buffer);
            self.refill();
        }
    }

    fn state(&self, key: u64) -> State {
        self.ends.get(&key).map_or(State::Drained, Connection::state)
    }

    fn finish(&mut self, key: u64) {
        self.abandon_transfers(key);
        self.update(key, Connection::finish);
        self.post(key);
    }

    fn end(&mut self, key: u64, cause: Closed) {
        self.abandon_transfers(key);
        let Some(sends) = self.ends.get_mut(&key).and_then(|end| end.end(cause)) else { return };
        sends.pair.set_error_state();
        self.owners.remove(&sends.pair.number());
        self.draining.push_back((Instant::now(), sends));
        self.ready.push(key);
    }

    fn remove(&mut self, key: u64) {
        self.end(key, Closed::ByPeer);
        let unread = self.ends.remove(&key).map(|end| end.inbox);
        unread.into_iter().flatten().for_each(|message| self.recycle(message));
    }
}
