//! The `ud` service: every link shares one queue pair, and is only a [`Pipe`] and a route.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::backend::{Backend, KeyQueue, Route, State};
use super::jobs::Jobs;
use super::{Closed, LinkAddress, Message, Sizes, Storage};
use crate::queue::*;
use crate::reliable::{Header, Pipe, VecPool};
use crate::{Error, Port, Result};

/// The device writes a datagram after this much room for its global route header.
const GRH_SIZE: usize = 40;
/// A connection request is an empty header and the sender's address. Beyond this many, senders must retransmit.
const MAX_REQUESTS: usize = 64;
/// The receive buffers to have for each link. A datagram that finds none is lost.
const BUFFERS_A_LINK: usize = 16;

struct End {
    pipe: Pipe,
    destination: Destination,
    /// The peer's name for the link.
    peer: u64,
    /// Until the peer has been heard, a connection request with this address goes out in place of every datagram.
    request: Option<Box<LinkAddress>>,
    /// The signals that wait for room in the pipe.
    signals: VecDeque<u32>,
    is_finished: bool,
    ended: Option<Closed>,
}

/// A send that fails, as one with no route may, stops the queue pair that all links share.
#[derive(Clone, Copy, PartialEq)]
enum QpState {
    Working,
    Stopped,
    /// It can start again once its last completions have been seen.
    Reset,
}

pub(super) struct UdBackend {
    /// The ends that are connected.
    ends: FxHashMap<u64, End>,
    ready: KeyQueue,
    /// Ends that wait for the send queue, and ends with a short timer running.
    starved: KeyQueue,
    busy: KeyQueue,
    requests: Vec<LinkAddress>,
    signals: VecDeque<(u64, u32)>,
    pool: VecPool,
    qp_state: QpState,
    sends: SendQueue,
    resources: SendResources,
    receiver: ReceiveBuffers,
    port: Arc<Port>,
}

impl UdBackend {
    /// How many entries it needs in the completion queue.
    pub fn completions(sizes: Sizes) -> usize {
        sizes.sends + sizes.most_receives
    }

    pub fn new(port: &Arc<Port>, pair: QueuePair, sizes: Sizes) -> Result<Self> {
        let (receiver, buffers) =
            ReceiveBuffers::allocate(&port.device, sizes.sends, sizes.most_receives, port.mtu() + 64, &pair)?;
        Ok(Self {
            ends: FxHashMap::default(),
            ready: KeyQueue::default(),
            starved: KeyQueue::default(),
            busy: KeyQueue::default(),
            requests: Vec::new(),
            signals: VecDeque::new(),
            pool: VecPool::default(),
            qp_state: QpState::Working,
            sends: SendQueue::new(pair, Role::Messages),
            resources: SendResources { buffers, room: sizes.sends, low_room: 1 },
            receiver,
            port: port.clone(),
        })
    }

    fn can_send(&self) -> bool {
        self.qp_state == QpState::Working && self.sends.is_ready(&self.resources)
    }

    /// Stages all that an end's pipe has to send.
    fn transmit(&mut self, key: u64) {
        let Some(end @ End { ended: None, .. }) = self.ends.get_mut(&key) else { return };
        loop {
            if let Some(word) = end.signals.pop_front_if(|_| end.pipe.outgoing.is_writable()) {
                end.pipe.outgoing.push_control(word);
            }
            let ready = self.qp_state == QpState::Working && self.sends.is_ready(&self.resources);
            let Some(mut buffer) = ready.then(|| self.resources.buffers.pop()).flatten() else {
                break self.starved.push(key);
            };
            buffer.resize(usize::MAX);
            let Some(length) = end.pipe.poll_transmit(end.peer, &mut buffer) else {
                break self.resources.buffers.push(buffer);
            };
            match &end.request {
                None => buffer.resize(length),
                Some(own) => {
                    let request = [Header::default().as_bytes(), own.as_bytes()].concat();
                    buffer.resize(request.len());
                    buffer.copy_from_slice(&request);
                }
            }
            let operation = Operation::Datagram(end.destination.clone());
            self.sends.stage(Work::new(operation, Payload::Buffer(buffer)), &mut self.resources);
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
            self.ready.push(key);
        }
        if let Err(error) = self.sends.post(&mut self.resources) {
            self.stop(&error);
        }
    }

    fn refill(&mut self) {
        if self.qp_state == QpState::Working
            && let Err(error) = self.receiver.refill(&self.sends.pair)
        {
            self.stop(&error);
        }
    }

    fn stop(&mut self, cause: &Error) {
        if self.qp_state == QpState::Working {
            tracing::debug!("{}: restarting the datagram queue: {cause}", self.port.name());
            self.qp_state = QpState::Stopped;
        }
    }

    /// Takes one step of the recovery. The queue pair keeps its number, and the pipes retransmit what it lost.
    fn restart(&mut self) -> Result<()> {
        match self.qp_state {
            QpState::Working => {}
            QpState::Stopped => {
                self.sends.pair.set_error_state();
                self.sends.pair.reset()?;
                self.qp_state = QpState::Reset;
            }
            QpState::Reset => {
                self.qp_state = QpState::Stopped;
                self.sends.clear(&mut self.resources);
                self.receiver.reclaim();
                self.sends.pair.start_datagrams(&self.port)?;
                self.receiver.refill(&self.sends.pair)?;
                self.qp_state = QpState::Working;
            }
        }
        Ok(())
    }

    fn handle_datagram(&mut self, datagram: &[u8]) {
        let Ok((header, payload)) = Header::ref_from_prefix(datagram) else { return };
        let key = header.link.get();
        let Some(end @ End { ended: None, .. }) = self.ends.get_mut(&key) else {
            if key == 0 && self.requests.len() < MAX_REQUESTS {
                self.requests.extend(LinkAddress::read_from_bytes(payload).ok());
            }
            return;
        };
        end.request = None;
        end.pipe.handle_datagram(header, payload, &mut self.pool);
        self.signals.extend(end.pipe.incoming.controls.drain(..).map(|word| (key, word)));
        let finished = end.pipe.incoming.is_finished();
        self.transmit(key);
        self.ready.push(key);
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

impl Backend for UdBackend {
    /// Either end may send at once: what arrives too early is dropped, and retransmitted.
    fn connect(&mut self, key: u64, route: Route, remote: RemoteParams) {
        let Route::Datagrams(destination, peer) = route else {
            unreachable!("a `ud` iface makes no connections for messages")
        };
        let (pipe, signals) =
            (Pipe::new(self.port.address.packet_size(&remote.port), remote.timeout), VecDeque::new());
        self.ends.insert(
            key,
            End { pipe, destination, peer, request: None, signals, is_finished: false, ended: None },
        );
        self.receiver.grow_to(BUFFERS_A_LINK * self.ends.len());
        self.refill();
    }

    fn set_timeout(&mut self, key: u64, timeout: Duration) {
        self.ends.entry(key).and_modify(|end| end.pipe.timeout = Some(timeout));
    }

    #[inline]
    fn is_writable(&mut self, key: u64) -> bool {
        if !self.can_send() {
            self.starved.push(key);
            return false;
        }
        self.ends.get(&key).is_some_and(|end| end.ended.is_none() && end.pipe.outgoing.is_writable())
    }

    #[inline]
    fn stage(&mut self, key: u64, length: usize, fill: &mut dyn FnMut(&mut [u8])) {
        if let Some(end) = self.ends.get_mut(&key) {
            end.pipe.send(length, fill, &mut self.pool);
            self.transmit(key);
        }
    }

    fn post(&mut self, _: u64) {
        self.flush();
    }

    fn signal(&mut self, key: u64, word: u32) {
        if let Some(end @ End { is_finished: false, .. }) = self.ends.get_mut(&key) {
            end.signals.push_back(word);
            self.transmit(key);
            self.flush();
        }
    }

    #[inline]
    fn poll_signal(&mut self) -> Option<(u64, u32)> {
        self.signals.pop_front()
    }

    /// Later segments are acknowledged unasked, within a tick.
    fn request_ack(&mut self, key: u64, again: bool) {
        if let Some(end) = self.ends.get_mut(&key).filter(|_| !again) {
            end.pipe.request_ack();
            self.transmit(key);
            self.flush();
        }
    }

    fn request_connection(&mut self, key: u64, own: LinkAddress) {
        self.ends.entry(key).and_modify(|end| end.request = Some(Box::new(own)));
    }

    fn take_request(&mut self) -> Option<LinkAddress> {
        self.requests.pop()
    }

    fn handle_completions(&mut self, completions: &[Completion]) {
        for completion in completions {
            match completion.wr_id() {
                WrId::Send { role: Role::Messages, generation, serial }
                    if generation == self.sends.generation() =>
                {
                    self.sends.retire(serial, &mut self.resources, |_| {});
                }
                WrId::Receive { slot } => {
                    let Some(buffer) = self.receiver.take(slot, completion) else { continue };
                    if completion.failure().is_none() {
                        self.handle_datagram(buffer.get(GRH_SIZE..).unwrap_or_default());
                    }
                    self.receiver.release(buffer);
                }
                _ => continue,
            }
            if let Some(status) = completion.failure() {
                self.stop(&self.port.device.status_error(status));
            }
        }
        self.refill();
        self.flush();
    }

    fn handle_time(&mut self, now: Instant, sweep: Option<Duration>, _: &mut Jobs) {
        if let Err(error) = self.restart() {
            tracing::debug!("{}: {error}", self.port.name());
        }
        if sweep.is_some() {
            self.ends.keys().for_each(|&key| self.busy.push(key));
        }
        for _ in 0..self.busy.len() {
            let Some(key) = self.busy.pop() else { break };
            self.run_timers(key, now);
        }
        self.flush();
    }

    fn has_short_timer(&self) -> bool {
        let recovering = |key| self.ends.get(key).is_some_and(|end| end.pipe.is_recovering());
        self.qp_state != QpState::Working || self.busy.iter().any(recovering)
    }

    fn ready(&mut self) -> &mut KeyQueue {
        &mut self.ready
    }

    #[inline]
    fn poll(&mut self, key: u64) -> Option<Message> {
        let pipe = &mut self.ends.get_mut(&key)?.pipe;
        let message = pipe.incoming.poll_message()?;
        if pipe.incoming.must_ack() {
            self.transmit(key);
            self.flush();
        }
        Some(Message(Storage::Copied(message)))
    }

    #[inline]
    fn recycle(&mut self, message: Message) {
        if let Storage::Copied(bytes) = message.0 {
            self.pool.give(bytes);
        }
    }

    fn state(&self, key: u64) -> State {
        match self.ends.get(&key) {
            Some(End { ended: Some(cause), .. }) => State::Ended(cause.clone()),
            Some(End { pipe, .. }) if !pipe.outgoing.has_delivered() => State::Sending,
            Some(End { pipe, .. }) if !pipe.outgoing.is_empty() => State::Delivered,
            _ => State::Drained,
        }
    }

    fn finish(&mut self, key: u64) {
        if let Some(end @ End { is_finished: false, .. }) = self.ends.get_mut(&key) {
            end.is_finished = true;
            end.signals.clear();
            end.pipe.outgoing.finish();
            self.transmit(key);
            self.flush();
        }
    }

    fn end(&mut self, key: u64, cause: Closed) {
        if let Some(End { ended: ended @ None, .. }) = self.ends.get_mut(&key) {
            *ended = Some(cause);
            self.ready.push(key);
        }
    }

    fn remove(&mut self, key: u64) {
        self.ends.remove(&key);
    }
}
