//! The `rc` service: a queue pair for each link, over one shared receive queue.
//!
//! A sender needs a credit for each message, so a link's unread messages are bounded. That lets us
//! copy them aside when a worker stops reading, and the shared queue never stays empty.
//!
//! Transfers have a queue pair of their own in each direction, made at first use. A refused key
//! breaks a queue pair at both ends, and this way it harms neither messages nor the peer's transfers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::connection::{CREDITS, Connection, Notice, Phase};
use super::wire::{Keys, State, Wire};
use super::{Closed, Event, LinkAddress, Message, Opened, Storage, Transfer};
use crate::ffi::{IBV_WC_REM_ACCESS_ERR, IBV_WC_RETRY_EXC_ERR};
use crate::memory::Buffer;
use crate::queue::*;
use crate::{Error, MAX_MESSAGE, Port, Result};

/// Requests in one send queue.
const DEPTH: usize = 64;
/// How long a halted queue pair is kept, so that it returns the receive buffer it may have been filling.
const GRACE: Duration = Duration::from_millis(50);

/// Which of a link's queue pairs a completion is from.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Messages,
    Transfers,
}

pub(super) struct Connections {
    ends: FxHashMap<u64, Connection>,
    /// The end that each queue pair serves, by its number.
    owners: FxHashMap<u32, (u64, Role)>,
    loans: FxHashMap<u32, bool>,
    touched: Keys,
    /// Ends that wait for the supply.
    starved: Keys,
    halted: VecDeque<(Instant, SendQueue)>,
    supply: SendSupply,
    receives: Arc<SharedReceiveQueue>,
    receiver: Receiver,
    completions: Arc<CompletionQueue>,
    port: Arc<Port>,
}

impl Connections {
    pub fn open(port: &Arc<Port>, count: usize) -> Result<Opened> {
        // Twice the room: the requests of a destroyed queue pair may have left completions behind.
        let room = 8 * count;
        let completions = CompletionQueue::new(&port.device, 2 * room + 2 * count)?;
        let receives = SharedReceiveQueue::new(&port.device, 2 * count)?;
        let mut buffers = Buffer::allocate(&port.device, 3 * count, MAX_MESSAGE)?;
        let mut receiver = Receiver::new(buffers.split_off(count));
        receiver.restock(&*receives)?;
        let wire = Self {
            ends: FxHashMap::default(),
            owners: FxHashMap::default(),
            loans: FxHashMap::default(),
            touched: Keys::default(),
            starved: Keys::default(),
            halted: VecDeque::new(),
            supply: SendSupply { buffers, room, low_room: room / 2 },
            receives,
            receiver,
            completions: completions.clone(),
            port: port.clone(),
        };
        Ok((Box::new(wire), completions))
    }

    fn new_pair(&self, depth: usize) -> Result<QueuePair> {
        QueuePair::connection(&self.port, &self.completions, &self.receives, depth)
    }

    fn restock(&mut self) {
        // A refusal leaves the buffers spare, for the next time.
        _ = self.receiver.restock(&*self.receives);
    }

    fn handle_receive(&mut self, key: u64, buffer: Buffer, notice: Notice) -> Result<(), Closed> {
        let Some(end) = self.ends.get_mut(&key) else {
            self.receiver.give_back(buffer);
            return Ok(());
        };
        self.touched.push(key);
        end.next_probe = None;
        match notice {
            Notice::Message { .. } if end.phase == Phase::Open => {
                end.inbox.push_back(Message(Storage::InPlace(buffer)))
            }
            _ => self.receiver.give_back(buffer),
        }
        match notice {
            _ if end.inbox.len() > CREDITS as usize => {
                return Err(Error::Unusable("the peer sent more than it had credit for".into()).into());
            }
            Notice::Message { credits } | Notice::Credit(credits) => {
                end.credits = (end.credits + credits).min(CREDITS);
                return Ok(());
            }
            Notice::Finish => return Err(Closed::ByPeer),
            Notice::Grant(queue) => end.handle_grant(&self.port, queue)?,
            Notice::Request(queue) => {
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
        self.touched.push(key);
        end.next_probe = None;
        let last_success = serial.wrapping_sub(failure.is_some().into());
        match role {
            Role::Messages => {
                end.sends.iter_mut().for_each(|sends| sends.retire(last_success, &mut self.supply, |_| {}))
            }
            Role::Transfers => end.transfers.handle_done(last_success, &mut self.supply),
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
            _ => Error::Unusable(self.port.device.describe_status(status)).into(),
        }
    }

    /// Makes a queue pair for an end's transfers, if they wait for one, and asks the peer for its other half.
    fn request_transfer_queue(&mut self, key: u64) -> Result<()> {
        if self.ends.get(&key).is_some_and(|end| end.transfers.needs_queue()) {
            let pair = self.new_pair(DEPTH)?;
            self.owners.insert(pair.number(), (key, Role::Transfers));
            self.ends.get_mut(&key).into_iter().zip([pair]).for_each(|(end, pair)| end.request(pair));
        }
        Ok(())
    }

    fn drop_transfer_queue(&mut self, key: u64) {
        if let Some(sends) = self.ends.get_mut(&key).and_then(|end| end.transfers.take_queue()) {
            self.owners.remove(&sends.pair.number());
            sends.destroy(&mut self.supply);
        }
    }

    /// Stops an end's transfers. Once their queue pair is gone, the device is done with their memory.
    fn abandon_transfers(&mut self, key: u64) {
        self.drop_transfer_queue(key);
        self.ends.get_mut(&key).into_iter().for_each(|end| end.transfers.abandon());
    }

    /// Gives freed buffers to those that waited, in turn.
    fn feed_starved(&mut self) {
        while self.supply.is_ready()
            && let Some(key) = self.starved.pop()
        {
            self.post(key);
            self.touched.push(key);
        }
    }

    /// Copies unread messages out of the receive buffers.
    fn spill(&mut self) {
        for Message(storage) in self.ends.values_mut().flat_map(|end| &mut end.inbox) {
            if let Storage::InPlace(buffer) = storage {
                let copy = Storage::Copied(buffer.to_vec());
                if let Storage::InPlace(buffer) = std::mem::replace(storage, copy) {
                    self.receiver.give_back(buffer);
                }
            }
        }
        self.restock();
    }
}

impl Wire for Connections {
    fn open(&mut self, key: u64) -> Result<u32> {
        let pair = self.new_pair(DEPTH)?;
        let number = pair.number();
        self.ends.insert(key, Connection::new(pair, self.port.longest_transfer));
        self.owners.insert(number, (key, Role::Messages));
        Ok(number)
    }

    fn connect(&mut self, key: u64, peer: &LinkAddress, second: bool, timeout: Duration) -> Result<()> {
        let far = FarEnd { port: peer.port, seed: key ^ peer.key.get(), timeout };
        self.ends
            .get_mut(&key)
            .map_or(Ok(()), |end| end.connect(&self.port, far, peer.queue.get(), second))?;
        self.post(key);
        Ok(())
    }

    #[inline]
    fn is_writable(&mut self, key: u64) -> bool {
        let Some(Connection { sends: Some(sends), credits: 1.., .. }) = self.ends.get(&key) else {
            return false;
        };
        if !self.supply.is_ready() {
            self.starved.push(key);
        }
        sends.is_ready(&self.supply)
    }

    #[inline]
    fn stage(&mut self, key: u64, length: usize, fill: &mut dyn FnMut(&mut [u8])) {
        if let Some(end) = self.ends.get_mut(&key) {
            end.stage(length, fill, &mut self.supply);
        }
    }

    fn post(&mut self, key: u64) {
        match self.ends.get_mut(&key).map(|end| end.post(&mut self.supply)) {
            Some(Err(error)) => self.end(key, error.into()),
            Some(Ok(true)) if !self.supply.is_ready() => self.starved.push(key),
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

    fn ask(&mut self, key: u64, _: bool) {
        self.ends.get_mut(&key).into_iter().for_each(Connection::ask);
        self.post(key);
    }

    fn loans(&mut self) -> Option<&mut FxHashMap<u32, bool>> {
        Some(&mut self.loans)
    }

    fn handle_completions(&mut self, completions: &[Completion]) {
        for completion in completions {
            let owner = self.owners.get(&completion.queue_number()).copied();
            let outcome = match (completion.origin(), owner) {
                (Origin::Send { .. }, None) => continue,
                (Origin::Send { serial }, Some((key, role))) => {
                    self.handle_sent(key, role, serial, completion.failure())
                }
                (Origin::Receive { slot }, _) => {
                    let Some(buffer) = self.receiver.take(slot, completion) else { continue };
                    match (owner, completion.failure()) {
                        (Some((key, Role::Messages)), None) => {
                            self.handle_receive(key, buffer, Notice::from_immediate(completion.immediate()))
                        }
                        (_, failure) => {
                            self.receiver.give_back(buffer);
                            // The only sends among a peer's transfers are its claims.
                            if failure.is_none() {
                                self.loans
                                    .entry(completion.immediate())
                                    .and_modify(|claimed| *claimed = true);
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
        self.restock();
        self.feed_starved();
    }

    fn handle_time(&mut self, now: Instant, round: bool) {
        if self.receiver.is_low() {
            self.spill();
        }
        while self.halted.front().is_some_and(|&(since, _)| now >= since + GRACE) {
            self.halted.pop_front().into_iter().for_each(|(_, sends)| sends.destroy(&mut self.supply));
        }
        self.feed_starved();
        if round {
            let probe =
                |(&key, end): (&u64, &mut Connection)| end.probe(now, &mut self.supply).then_some(key);
            let probed: Vec<_> = self.ends.iter_mut().filter_map(probe).collect();
            probed.into_iter().for_each(|key| self.post(key));
        }
    }

    fn is_hurried(&self) -> bool {
        !self.halted.is_empty()
    }

    fn touched(&mut self) -> &mut Keys {
        &mut self.touched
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
            self.receiver.give_back(buffer);
            self.restock();
        }
    }

    fn state(&self, key: u64) -> State {
        self.ends.get(&key).map_or(State::Drained, Connection::state)
    }

    fn finish(&mut self, key: u64) {
        self.abandon_transfers(key);
        self.ends.get_mut(&key).into_iter().for_each(Connection::finish);
        self.post(key);
    }

    fn end(&mut self, key: u64, cause: Closed) {
        self.abandon_transfers(key);
        let Some(sends) = self.ends.get_mut(&key).and_then(|end| end.end(cause)) else { return };
        sends.pair.halt();
        self.owners.remove(&sends.pair.number());
        self.halted.push_back((Instant::now(), sends));
        self.touched.push(key);
    }

    fn remove(&mut self, key: u64) {
        self.end(key, Closed::ByPeer);
        let unread = self.ends.remove(&key).map(|end| end.inbox);
        unread.into_iter().flatten().for_each(|message| self.recycle(message));
    }
}
