//! The `ud` service: every link shares one queue pair, and is only a [`Pipe`] and a route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::wire::{Keys, State, Wire};
use super::{Closed, Event, LinkAddress, Message, Opened, Storage, Transfer};
use crate::memory::Buffer;
use crate::queue::*;
use crate::reliable::{Header, Pipe, Spares};
use crate::{Error, Port, Result};

/// The device writes a datagram after this much room for its global route header.
const ROUTE_HEADER: usize = 40;
/// A call names no link: it is an empty header and the caller's ticket. Beyond this many, callers must repeat.
const MOST_CALLERS: usize = 64;

struct End {
    pipe: Pipe,
    destination: Arc<Destination>,
    /// The peer's name for the link.
    peer: u64,
    /// Until the peer has been heard, this goes out in place of every datagram.
    call: Option<Box<LinkAddress>>,
    ended: Option<Closed>,
}

/// A send that fails, as one with no route may, stops the queue pair that all links share.
#[derive(Clone, Copy, PartialEq)]
enum Health {
    Working,
    Stopped,
    /// It can start again once its last completions have been seen.
    Reset,
}

pub(super) struct Datagrams {
    /// The ends that are connected.
    ends: FxHashMap<u64, End>,
    touched: Keys,
    /// Ends that wait for the send queue, and ends with a short timer running.
    starved: Keys,
    busy: Keys,
    callers: Vec<LinkAddress>,
    spares: Spares,
    health: Health,
    sends: SendQueue,
    supply: SendSupply,
    receiver: Receiver,
    port: Arc<Port>,
}

impl Datagrams {
    pub fn open(port: &Arc<Port>, count: usize) -> Result<Opened> {
        let completions = CompletionQueue::new(&port.device, 3 * count)?;
        let pair = QueuePair::datagram(port, &completions, count, 2 * count)?;
        let mut buffers = Buffer::allocate(&port.device, 3 * count, port.mtu() + 64)?;
        let mut receiver = Receiver::new(buffers.split_off(count));
        receiver.restock(&pair)?;
        let wire = Self {
            ends: FxHashMap::default(),
            touched: Keys::default(),
            starved: Keys::default(),
            busy: Keys::default(),
            callers: Vec::new(),
            spares: Spares::default(),
            health: Health::Working,
            sends: SendQueue::new(pair),
            supply: SendSupply { buffers, room: count, low_room: 1 },
            receiver,
            port: port.clone(),
        };
        Ok((Box::new(wire), completions))
    }

    fn can_send(&self) -> bool {
        self.health == Health::Working && self.sends.is_ready(&self.supply)
    }

    /// Stages all that an end's pipe has to send.
    fn transmit(&mut self, key: u64) {
        let Some(end @ End { ended: None, .. }) = self.ends.get_mut(&key) else { return };
        loop {
            let ready = self.health == Health::Working && self.sends.is_ready(&self.supply);
            let Some(mut buffer) = ready.then(|| self.supply.buffers.pop()).flatten() else {
                break self.starved.push(key);
            };
            buffer.resize(usize::MAX);
            let Some(length) = end.pipe.poll_transmit(end.peer, &mut buffer) else {
                break self.supply.buffers.push(buffer);
            };
            match &end.call {
                None => buffer.resize(length),
                Some(ticket) => {
                    let call = [Header::default().as_bytes(), ticket.as_bytes()].concat();
                    buffer.resize(call.len());
                    buffer.copy_from_slice(&call);
                }
            }
            let operation = Operation::Datagram(end.destination.clone());
            self.sends.stage(Work::new(operation, Payload::Buffer(buffer)), &mut self.supply);
        }
        if end.pipe.is_busy() {
            self.busy.push(key);
        }
    }

    /// Posts what is staged, along with what was waiting for room.
    fn flush(&mut self) {
        while self.can_send()
            && let Some(key) = self.starved.pop()
        {
            self.transmit(key);
            self.touched.push(key);
        }
        if let Err(error) = self.sends.post(&mut self.supply) {
            self.stop(&error);
        }
    }

    fn stop(&mut self, cause: &Error) {
        if self.health == Health::Working {
            tracing::debug!("{}: restarting the datagram queue: {cause}", self.port.name());
            self.health = Health::Stopped;
        }
    }

    /// Takes one step back to health. The queue pair keeps its number, and the pipes repeat what it lost.
    fn restart(&mut self) -> Result<()> {
        match self.health {
            Health::Working => {}
            Health::Stopped => {
                self.sends.pair.halt();
                self.sends.pair.reset()?;
                self.health = Health::Reset;
            }
            Health::Reset => {
                self.health = Health::Stopped;
                self.sends.clear(&mut self.supply);
                self.receiver.reclaim();
                self.sends.pair.start_datagrams(&self.port)?;
                self.receiver.restock(&self.sends.pair)?;
                self.health = Health::Working;
            }
        }
        Ok(())
    }

    fn handle_datagram(&mut self, datagram: &[u8]) {
        let Ok((header, payload)) = Header::ref_from_prefix(datagram) else { return };
        let key = header.link.get();
        let Some(end @ End { ended: None, .. }) = self.ends.get_mut(&key) else {
            let is_call = key == 0 && self.callers.len() < MOST_CALLERS;
            return self.callers.extend(LinkAddress::read_from_bytes(payload).ok().filter(|_| is_call));
        };
        end.call = None;
        end.pipe.handle_datagram(header, payload, &mut self.spares);
        let finished = end.pipe.peer_has_finished();
        self.transmit(key);
        self.touched.push(key);
        if finished {
            self.end(key, Closed::ByPeer);
        }
    }

    fn run_timers(&mut self, key: u64, now: Instant) {
        let Some(end @ End { ended: None, .. }) = self.ends.get_mut(&key) else { return };
        end.pipe.handle_time(now);
        match end.pipe.has_timed_out() {
            true => self.end(key, Closed::TimedOut),
            false => self.transmit(key),
        }
    }
}

impl Wire for Datagrams {
    fn open(&mut self, _: u64) -> Result<u32> {
        Ok(self.sends.pair.number())
    }

    /// Either end may send at once: what arrives too early is dropped, and repeated.
    fn connect(&mut self, key: u64, peer: &LinkAddress, _: bool, timeout: Duration) -> Result<()> {
        let destination = Destination::new(&self.port, &peer.port, peer.queue.get())?;
        let pipe = Pipe::new(self.port.address.packet_size(&peer.port), timeout);
        self.ends.insert(key, End { pipe, destination, peer: peer.key.get(), call: None, ended: None });
        Ok(())
    }

    #[inline]
    fn is_writable(&mut self, key: u64) -> bool {
        if !self.can_send() {
            self.starved.push(key);
            return false;
        }
        self.ends.get(&key).is_some_and(|end| end.ended.is_none() && end.pipe.is_writable())
    }

    #[inline]
    fn stage(&mut self, key: u64, length: usize, fill: &mut dyn FnMut(&mut [u8])) {
        if let Some(end) = self.ends.get_mut(&key) {
            end.pipe.send(length, fill, &mut self.spares);
            self.transmit(key);
        }
    }

    fn post(&mut self, _: u64) {
        self.flush();
    }

    fn transfer(&mut self, key: u64, _: Transfer) {
        self.end(key, Closed::Failed(Error::Unusable("datagrams cannot reach remote memory".into())));
    }

    /// Later segments are acknowledged unasked, within a tick.
    fn ask(&mut self, key: u64, again: bool) {
        if let Some(end) = self.ends.get_mut(&key).filter(|_| !again) {
            end.pipe.ask();
            self.transmit(key);
            self.flush();
        }
    }

    fn call(&mut self, key: u64, own: LinkAddress) {
        self.ends.entry(key).and_modify(|end| end.call = Some(Box::new(own)));
    }

    fn take_caller(&mut self) -> Option<LinkAddress> {
        self.callers.pop()
    }

    fn handle_completions(&mut self, completions: &[Completion]) {
        for completion in completions {
            if let Some(status) = completion.failure() {
                self.stop(&Error::Unusable(self.port.device.describe_status(status)));
            }
            match completion.origin() {
                Origin::Send { serial } => self.sends.retire(serial, &mut self.supply, |_| {}),
                Origin::Receive { slot } => {
                    let Some(buffer) = self.receiver.take(slot, completion) else { continue };
                    if completion.failure().is_none() {
                        self.handle_datagram(buffer.get(ROUTE_HEADER..).unwrap_or_default());
                    }
                    self.receiver.give_back(buffer);
                }
            }
        }
        if self.health == Health::Working
            && let Err(error) = self.receiver.restock(&self.sends.pair)
        {
            self.stop(&error);
        }
        self.flush();
    }

    fn handle_time(&mut self, now: Instant, round: bool) {
        if let Err(error) = self.restart() {
            tracing::debug!("{}: {error}", self.port.name());
        }
        if round {
            self.ends.keys().for_each(|&key| self.busy.push(key));
        }
        for _ in 0..self.busy.len() {
            self.busy.pop().into_iter().for_each(|key| self.run_timers(key, now));
        }
        self.flush();
    }

    fn is_hurried(&self) -> bool {
        let recovering = |key| self.ends.get(&key).is_some_and(|end| end.pipe.is_recovering());
        self.health != Health::Working || self.busy.iter().any(recovering)
    }

    fn touched(&mut self) -> &mut Keys {
        &mut self.touched
    }

    #[inline]
    fn poll(&mut self, key: u64) -> Option<Event> {
        let pipe = &mut self.ends.get_mut(&key)?.pipe;
        let message = pipe.poll_message()?;
        if pipe.must_answer() {
            self.transmit(key);
            self.flush();
        }
        Some(Event::Message(Message(Storage::Copied(message))))
    }

    #[inline]
    fn recycle(&mut self, message: Message) {
        if let Storage::Copied(bytes) = message.0 {
            self.spares.give(bytes);
        }
    }

    fn state(&self, key: u64) -> State {
        match self.ends.get(&key) {
            Some(End { ended: Some(cause), .. }) => State::Ended(cause.clone()),
            Some(End { pipe, .. }) if !pipe.has_delivered() => State::Sending,
            Some(End { pipe, .. }) if !pipe.is_drained() => State::Delivered,
            _ => State::Drained,
        }
    }

    fn finish(&mut self, key: u64) {
        if let Some(end) = self.ends.get_mut(&key) {
            end.pipe.finish();
            self.transmit(key);
            self.flush();
        }
    }

    fn end(&mut self, key: u64, cause: Closed) {
        if let Some(End { ended: ended @ None, .. }) = self.ends.get_mut(&key) {
            *ended = Some(cause);
            self.touched.push(key);
        }
    }

    fn remove(&mut self, key: u64) {
        self.ends.remove(&key);
    }
}
