//! The `rc` service: a queue pair for each link, over one shared receive queue.
//!
//! A sender needs a credit for each message, so a link's unread messages are bounded. That lets us
//! copy them aside when a worker stops reading, and the shared queue never stays empty.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::transfer::Transfers;
use super::wire::{Keys, State, Wire};
use super::{Closed, Event, Message, Opened, Storage, Ticket, Transfer};
use crate::ffi::{IBV_WC_REM_ACCESS_ERR, IBV_WC_RETRY_EXC_ERR};
use crate::memory::Buffer;
use crate::queue::*;
use crate::{Error, Port, Result};

const BUFFER_SIZE: usize = 8192;
/// Requests in one link's send queue.
const DEPTH: usize = 64;
/// Unread messages of one link.
const CREDITS: u32 = 256;
/// How long a halted queue pair is kept, so that it returns the receive buffer it may have been filling.
const GRACE: Duration = Duration::from_millis(50);

/// A send's immediate data is the number of credits that it returns, and at most one of these.
const MESSAGE: u32 = 1 << 16;
const FINISH: u32 = 1 << 17;

/// Who is still sending.
#[derive(Clone, PartialEq)]
enum Phase {
    Unconnected,
    Open,
    /// The link was dropped, and the peer is yet to be told.
    Finishing,
    Finished,
    Ended(Closed),
}

struct Connection {
    phase: Phase,
    /// Gone once the connection has ended.
    sends: Option<SendQueue>,
    inbox: VecDeque<Message>,
    transfers: Transfers,
    credits: u32,
    /// Credits for messages that were read, not yet returned.
    owed: u32,
    /// When to make sure that the peer is there; none while there are signs that it is.
    next_probe: Option<Instant>,
}

pub(super) struct Connections {
    ends: FxHashMap<u64, Connection>,
    /// The key of each queue pair's end, by its number.
    keys: FxHashMap<u32, u64>,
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
        let room = 16 * count;
        let completions = CompletionQueue::new(&port.device, room + 2 * count)?;
        let receives = SharedReceiveQueue::new(&port.device, 2 * count)?;
        let mut buffers = Buffer::allocate(&port.device, 3 * count, BUFFER_SIZE)?;
        let mut receiver = Receiver::new(buffers.split_off(count));
        receiver.restock(&*receives)?;
        let wire = Self {
            ends: FxHashMap::default(),
            keys: FxHashMap::default(),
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

    fn restock(&mut self) {
        // A refusal leaves the buffers spare, for the next time.
        _ = self.receiver.restock(&*self.receives);
    }

    fn handle_receive(&mut self, key: u64, buffer: Buffer, immediate: u32) {
        let Some(end) = self.ends.get_mut(&key) else { return self.receiver.give_back(buffer) };
        end.credits = (end.credits + (immediate & 0xffff)).min(CREDITS);
        end.next_probe = None;
        self.touched.push(key);
        let overrun = end.inbox.len() > CREDITS as usize;
        if immediate & MESSAGE != 0 && matches!(end.phase, Phase::Open) {
            end.inbox.push_back(Message(Storage::InPlace(buffer)));
        } else {
            self.receiver.give_back(buffer);
        }
        if overrun {
            self.end(
                key,
                Closed::Failed(Error::Unusable("the peer sent more than it had credit for".into())),
            );
        } else if immediate & FINISH != 0 {
            self.end(key, Closed::ByPeer);
        }
    }

    /// Retires the work up to `serial`, which has succeeded.
    fn handle_sent(&mut self, key: u64, serial: u32) {
        let Some(Connection { sends: Some(sends), transfers, next_probe, .. }) = self.ends.get_mut(&key)
        else {
            return;
        };
        while let Some(work) = sends.retire(serial, &mut self.supply) {
            transfers.handle_done(&work);
            self.supply.recycle(work.payload);
        }
        *next_probe = None;
        self.touched.push(key);
    }

    fn cause_of(&self, status: u32) -> Closed {
        match status {
            IBV_WC_RETRY_EXC_ERR => Closed::Silent,
            IBV_WC_REM_ACCESS_ERR => Closed::Denied,
            _ => Closed::Failed(Error::Unusable(self.port.device.describe_status(status))),
        }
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

    /// Writes no bytes to each quiet peer. Its device answers, whatever its program is doing.
    fn probe(&mut self, now: Instant) {
        let mut probed = Vec::new();
        for (&key, end) in &mut self.ends {
            let (Phase::Open, Some(sends)) = (&end.phase, &mut end.sends) else { continue };
            if now >= *end.next_probe.get_or_insert(now + self.port.options.peer_timeout / 4)
                && sends.is_ready(&self.supply)
            {
                end.next_probe = None;
                end.inbox.shrink_to_fit();
                end.transfers.shrink();
                sends.shrink();
                sends.stage(
                    Work { operation: Operation::Write(Remote::default()), payload: Payload::None },
                    &mut self.supply,
                );
                probed.push(key);
            }
        }
        probed.into_iter().for_each(|key| self.post(key));
    }
}

impl Wire for Connections {
    fn open(&mut self, key: u64) -> Result<u32> {
        let pair = QueuePair::connection(&self.port, &self.completions, &self.receives, DEPTH)?;
        let number = pair.number();
        let end = Connection {
            phase: Phase::Unconnected,
            sends: Some(SendQueue::new(pair)),
            inbox: VecDeque::new(),
            transfers: Transfers::new(self.port.longest_transfer),
            credits: 0,
            owed: 0,
            next_probe: None,
        };
        self.ends.insert(key, end);
        self.keys.insert(number, key);
        Ok(number)
    }

    fn connect(&mut self, key: u64, peer: &Ticket, second: bool) -> Result<()> {
        if let Some(end) = self.ends.get_mut(&key)
            && let Some(sends) = &end.sends
        {
            sends.pair.connect(&self.port, &peer.port, peer.queue.get(), (key, peer.key.get()))?;
            end.phase = Phase::Open;
            if second {
                (end.credits, end.owed) = (CREDITS, CREDITS);
            }
        }
        self.post(key);
        Ok(())
    }

    #[inline]
    fn is_writable(&mut self, key: u64) -> bool {
        let Some(Connection { sends: Some(sends), credits: 1.., transfers, .. }) = self.ends.get(&key) else {
            return false;
        };
        if !self.supply.is_ready() {
            self.starved.push(key);
        }
        sends.is_ready(&self.supply) && !transfers.is_due()
    }

    #[inline]
    fn stage(&mut self, key: u64, length: usize, fill: &mut dyn FnMut(&mut [u8])) {
        if let Some(Connection { sends: Some(sends), credits, owed, .. }) = self.ends.get_mut(&key)
            && let Some(mut buffer) = self.supply.buffers.pop()
        {
            buffer.resize(length);
            fill(&mut buffer);
            *credits -= 1;
            let operation = Operation::Send { immediate: MESSAGE | std::mem::take(owed) };
            sends.stage(Work { operation, payload: Payload::Buffer(buffer) }, &mut self.supply);
        }
    }

    /// Adds whatever else is due to what is staged, and posts it all.
    fn post(&mut self, key: u64) {
        let Some(Connection { sends: Some(sends), phase, owed, transfers, .. }) = self.ends.get_mut(&key)
        else {
            return;
        };
        loop {
            let finishing = matches!(phase, Phase::Finishing);
            let notice = finishing || *owed >= CREDITS / 4;
            if !(notice || transfers.is_due()) || sends.is_full() {
                break;
            } else if !self.supply.is_ready() {
                self.starved.push(key);
                break;
            }
            let work = if notice {
                if finishing {
                    *phase = Phase::Finished;
                }
                let immediate = std::mem::take(owed) | if finishing { FINISH } else { 0 };
                Some(Work { operation: Operation::Send { immediate }, payload: Payload::None })
            } else {
                transfers.poll_work(&mut self.supply)
            };
            work.into_iter().for_each(|work| sends.stage(work, &mut self.supply));
        }
        if let Err(error) = sends.post(&mut self.supply) {
            self.end(key, Closed::Failed(error));
        }
    }

    fn transfer(&mut self, key: u64, transfer: Transfer) {
        if let Some(Connection { sends: Some(_), transfers, .. }) = self.ends.get_mut(&key) {
            transfers.push(transfer);
            self.post(key);
        }
    }

    fn handle_completions(&mut self, completions: &[Completion]) {
        for completion in completions {
            let key = self.keys.get(&completion.queue_number()).copied();
            match (completion.origin(), key, completion.failure()) {
                (Origin::Send { .. }, None, _) => {}
                (Origin::Send { serial }, Some(key), None) => {
                    self.handle_sent(key, serial);
                    self.post(key);
                }
                (Origin::Send { serial }, Some(key), Some(status)) => {
                    self.handle_sent(key, serial.wrapping_sub(1));
                    self.end(key, self.cause_of(status));
                }
                (Origin::Receive { slot }, key, failure) => {
                    let Some(buffer) = self.receiver.take(slot, completion) else { continue };
                    match (key, failure) {
                        (Some(key), None) => self.handle_receive(key, buffer, completion.immediate()),
                        _ => self.receiver.give_back(buffer),
                    }
                    if let (Some(key), Some(status)) = (key, failure) {
                        self.end(key, self.cause_of(status));
                    }
                }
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
            self.probe(now);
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
        end.owed += 1;
        if end.owed == CREDITS / 4 {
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
        match self.ends.get(&key).map(|end| (&end.phase, end.sends.as_ref().map_or(0, SendQueue::len))) {
            Some((Phase::Ended(cause), _)) => State::Ended(cause.clone()),
            None | Some((Phase::Unconnected, _) | (Phase::Finished, 0)) => State::Drained,
            Some((Phase::Finishing, 0) | (Phase::Finished, 1)) => State::Delivered,
            Some(_) => State::Sending,
        }
    }

    fn finish(&mut self, key: u64) {
        let Some(end) = self.ends.get_mut(&key) else { return };
        // A transfer cannot be called back, and its memory is about to be reused.
        if end.transfers.is_active() {
            self.end(key, Closed::ByPeer);
        } else if end.phase == Phase::Open {
            end.phase = Phase::Finishing;
            self.post(key);
        }
    }

    fn end(&mut self, key: u64, cause: Closed) {
        let Some(end) = self.ends.get_mut(&key) else { return };
        let Some(sends) = end.sends.take() else { return };
        end.phase = Phase::Ended(cause);
        self.keys.remove(&sends.pair.number());
        self.touched.push(key);
        sends.pair.halt();
        if end.transfers.is_active() {
            sends.destroy(&mut self.supply);
            end.transfers.abandon();
        } else {
            self.halted.push_back((Instant::now(), sends));
        }
    }

    fn remove(&mut self, key: u64) {
        self.end(key, Closed::ByPeer);
        let unread = self.ends.remove(&key).map(|end| end.inbox);
        unread.into_iter().flatten().for_each(|message| self.recycle(message));
    }
}
