//! Links over RDMA devices. A message holds one frame or some body bytes, and then the kind byte.
//!
//! `rucx-verbs` makes messages reliable and ordered. Links that have connections can also read and write the peer's memory:
//! `plan` prepares that, and `operations` keeps track of it.

mod cache;
mod devices;
mod gpu;
mod operations;
mod plan;
mod regions;
mod rendezvous;
#[cfg(test)]
pub(super) mod tests;

use std::cell::Cell;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use rucx_verbs::{BULK_MESSAGE, Closed, Device, Event, Iface, MAX_MESSAGE, Message, PortAddress};
use slab::Slab;

pub(crate) use self::devices::{Devices, WorkerIfaces};
use self::operations::{Accesses, Operations};
pub(crate) use self::plan::RmaPlan;
#[cfg(any(test, fuzzing))]
pub(crate) use self::regions::PortKey;
pub(crate) use self::regions::RegisteredRegion;
pub(crate) use self::rendezvous::RendezvousSource;
use super::poller::Poller;
use super::{
    BODY, Exposed, Exposure, Fetch, FetchId, Fetched, LARGEST_FRAME, LaneId, Linger, Polling, Receiver,
    RmaOp, Sent, Timing, Transport, carries_data, peer_lost,
};
use crate::buffer::Buffer;
use crate::codec::Fields;
use crate::memory::RemoteKey;
use crate::{Error, ErrorKind, Result};

/// A message that means nothing, by which a new link is tried.
pub(crate) const PROBE: u8 = 0xff;
/// A link's last message: how many that carry data its sender has received. The device's own acknowledgements are
/// asked for only now and then, and cannot be once the link has ended.
const FINAL_ACK: u8 = 0xfe;
/// How many events one interface may deliver in one progress call.
const EVENTS_A_POLL: usize = 64;
/// The rendezvous threshold where a registration would serve one message only, or none is made.
const UNCACHED_THRESHOLD: usize = 256 << 10;
const _: () = assert!(LARGEST_FRAME < MAX_MESSAGE);

pub(crate) struct NewLink {
    /// It carries messages that have no kind.
    pub raw: rucx_verbs::Link,
    pub devices: Arc<Devices>,
    /// The peer's context, and the index of the peer's port in that context's list.
    pub context: u64,
    pub port: u8,
    pub peer: PortAddress,
    /// The silence after which the peer counts as dead, if any does.
    pub timeout: Option<Duration>,
    /// Every byte must pass through the journal, so no device fetches a message.
    pub failover: bool,
}

impl NewLink {
    fn device(&self) -> &Arc<Device> {
        self.raw.iface().port().device()
    }
}

struct Link {
    end: NewLink,
    lane: LaneId,
    /// How many queue pairs its transfers may use, and the speed of its slower end in Mbit/s.
    channels: u8,
    megabits: u64,
    /// If this is its endpoint's main link: the lane and the link of each rail, and the endpoint's accesses.
    rails: Vec<(u8, usize)>,
    accesses: Accesses,
    timeout: Cell<Option<Duration>>,
    /// Its last event has been taken.
    has_ended: bool,
    /// The messages that carry data: how many have been sent, how many of those are known to have arrived, and
    /// how many have been received.
    sent: u64,
    delivered: Cell<u64>,
    received: u64,
}

impl Link {
    /// If the link has no room for this, the peer is left in doubt, and its close says so.
    fn send_final_ack(&self) {
        send_record(&mut self.end.raw.batch(), FINAL_ACK, 8, |room| {
            room.copy_from_slice(&self.received.to_le_bytes())
        });
    }

    fn receive(&mut self, message: &[u8], receiver: &mut impl Receiver) {
        let Some((&kind, bytes)) = message.split_last() else { return };
        self.received += u64::from(carries_data(kind));
        match kind {
            ..BODY => receiver.frame(self.lane, kind, bytes),
            BODY => receiver.body(self.lane, bytes),
            FINAL_ACK => self.delivered.set(Fields(bytes).u64().unwrap_or(0).max(self.delivered.get())),
            _ => {}
        }
    }

    #[cold]
    fn explain(&self, cause: Closed) -> Error {
        let (port, timeout) = (self.end.raw.iface().port().name(), self.timeout.get());
        match cause {
            Closed::ByPeer | Closed::PeerExited => peer_lost(),
            Closed::TimedOut => Error::new(
                ErrorKind::TimedOut,
                match timeout {
                    Some(timeout) => format!(
                        "silent on {port} for up to {timeout:?}: its host is down or the link is cut (see PEER_TIMEOUT)"
                    ),
                    None => format!(
                        "{port} has given up on it: its host is down or the link is cut (see RC_TIMEOUT)"
                    ),
                },
            ),
            Closed::Failed(error) => Error::from(error).about(port),
        }
    }
}

/// The kind goes last, so that the bytes keep the alignment of the device's buffer.
fn send_record(
    batch: &mut rucx_verbs::Batch<'_>,
    kind: u8,
    length: usize,
    fill: impl FnOnce(&mut [u8]),
) -> bool {
    batch.send(length + 1, |room| {
        fill(&mut room[..length]);
        room[length] = kind;
    })
}

#[derive(Default)]
struct Links {
    all: Slab<Link>,
    /// During a batch, the links that have work for which no doorbell has been rung.
    unposted: Vec<usize>,
    is_batching: bool,
}

impl Links {
    /// Whether a link's next work may wait for the end of a batch, which then posts it.
    #[inline]
    fn hold(&mut self, index: usize) -> bool {
        if self.is_batching && !self.unposted.contains(&index) {
            self.unposted.push(index);
        }
        self.is_batching
    }

    #[inline(never)]
    fn post(&mut self) {
        self.unposted.drain(..).filter_map(|index| self.all.get(index)).for_each(|link| link.end.raw.post());
    }
}

impl Index<usize> for Links {
    type Output = Link;

    #[inline]
    fn index(&self, index: usize) -> &Link {
        &self.all[index]
    }
}

impl IndexMut<usize> for Links {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Link {
        &mut self.all[index]
    }
}

pub(super) struct Verbs {
    // Links are dropped first: until then, devices may use the buffers of operations.
    links: Links,
    operations: Operations,
    /// Each with the last message that it delivered, whose buffer it needs back.
    ifaces: Vec<(Iface, Option<Message>)>,
    poller: Poller,
}

impl Verbs {
    pub fn new(poller: Poller) -> Self {
        Self { links: Links::default(), operations: Operations::default(), ifaces: Vec::new(), poller }
    }

    /// The link's end, if it can reach remote memory.
    fn rc(&self, index: usize) -> Option<&NewLink> {
        Some(&self.links[index]).filter(|link| link.channels > 0).map(|link| &link.end)
    }

    /// The rails of a main link's endpoint that work, and can reach remote memory.
    fn rails(&self, main: usize) -> impl Iterator<Item = usize> {
        let Link { lane, rails, .. } = &self.links[main];
        rails.iter().filter_map(move |&(index, rail)| {
            // The rail may have closed, and another link have taken its index.
            let link = self.links.all.get(rail).filter(|link| link.lane == LaneId { index, ..*lane })?;
            (link.channels > 0 && !link.has_ended).then_some(rail)
        })
    }

    /// The one rail that an RTS has room to name.
    fn first_rail(&self, main: usize) -> Option<usize> {
        self.rails(main).find(|&rail| self.links[rail].lane.index == 1)
    }

    #[inline(never)]
    fn poll_ifaces(&mut self, receiver: &mut impl Receiver) -> bool {
        let mut moved = false;
        for (iface, last) in &mut self.ifaces {
            for _ in 0..EVENTS_A_POLL {
                let Some((index, event)) = iface.poll(last.take()) else { break };
                let (index, link) = (index as usize, &mut self.links[index as usize]);
                moved = true;
                match event {
                    Event::Message(message) => link.receive(last.insert(message), receiver),
                    Event::Writable => receiver.writable(link.lane),
                    Event::Transferred { token, outcome } => {
                        self.operations.complete(&mut self.links, token, outcome);
                        self.operations.report(receiver);
                    }
                    Event::Closed(cause) => {
                        receiver.closed(link.lane, link.explain(cause));
                        link.has_ended = true;
                        let accesses = std::mem::take(&mut link.accesses);
                        self.operations.abort(&mut self.links, index, accesses);
                    }
                }
            }
        }
        self.operations.report(receiver) | moved
    }
}

impl Transport for Verbs {
    type NewLink = NewLink;

    fn adopt(&mut self, end: NewLink, lane: LaneId) -> Result<usize> {
        let iface = end.raw.iface();
        if !self.ifaces.iter().any(|(known, _)| devices::is_on(known, iface.port(), iface.service())) {
            if let Some(descriptor) = iface.descriptor() {
                self.poller.add_waker(descriptor)?;
            }
            // The worker may have armed already.
            iface.arm();
            self.ifaces.push((iface.clone(), None));
        }
        let (index, is_main) =
            (self.links.all.vacant_key(), |link: &Link| link.lane == LaneId { index: 0, ..lane });
        if lane.index > 0
            && let Some((_, main)) = self.links.all.iter_mut().find(|(_, link)| is_main(link))
        {
            main.rails.retain(|&(other, _)| other != lane.index);
            main.rails.push((lane.index, index));
        }
        end.raw.enable_events(index as u64);
        Ok(self.links.all.insert(Link {
            lane,
            channels: end.raw.channels(&end.peer),
            megabits: iface.port().address().megabits_to(&end.peer),
            timeout: Cell::new(end.timeout),
            end,
            rails: Vec::new(),
            accesses: Accesses::default(),
            has_ended: false,
            sent: 0,
            delivered: Cell::new(0),
            received: 0,
        }))
    }

    /// What was sent is still delivered, for as long as the interface makes progress.
    fn close(&mut self, index: usize, _: Option<&dyn Linger>) {
        let mut link = self.links.all.remove(index);
        link.send_final_ack();
        let accesses = std::mem::take(&mut link.accesses);
        drop(link);
        self.operations.abort(&mut self.links, index, accesses);
    }

    fn close_all(&mut self, linger: &dyn Linger) {
        self.links.all.drain().for_each(|link| link.send_final_ack());
        linger.ifaces(self.ifaces.drain(..).map(|(iface, _)| iface).collect());
    }

    // Out of line, so that it does not grow the shared-memory path of its callers.
    #[inline(never)]
    fn send(
        &mut self,
        index: usize,
        kind: u8,
        length: usize,
        _: Timing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent {
        let has_more = self.links.hold(index);
        let link = &mut self.links[index];
        let is_taken = send_record(&mut link.end.raw.batch().with_more(has_more), kind, length, fill);
        link.sent += u64::from(is_taken && carries_data(kind));
        Sent::gone_if(is_taken)
    }

    fn send_body(&mut self, index: usize, bytes: &[u8]) -> usize {
        let has_more = self.links.hold(index);
        let Link { end, sent, .. } = &mut self.links[index];
        let (mut batch, mut taken) = (end.raw.batch().with_more(has_more), 0);
        for piece in bytes.chunks(BULK_MESSAGE - 1) {
            if !send_record(&mut batch, BODY, piece.len(), |room| room.copy_from_slice(piece)) {
                break;
            }
            *sent += 1;
            taken += piece.len();
        }
        taken
    }

    #[inline]
    fn begin_batch(&mut self) {
        self.links.is_batching = true;
    }

    #[inline]
    fn end_batch(&mut self) {
        self.links.is_batching = false;
        if !self.links.unposted.is_empty() {
            self.links.post();
        }
    }

    fn is_in_flight(&self, index: usize) -> bool {
        let link = &self.links[index];
        let is_delivered = link.end.raw.is_delivered();
        if is_delivered {
            link.delivered.set(link.sent);
        }
        !is_delivered
    }

    fn undelivered(&self, index: usize) -> usize {
        self.is_in_flight(index).into()
    }

    fn has_delivered_data(&self, index: usize) -> bool {
        self.links[index].delivered.get() == self.links[index].sent || !self.is_in_flight(index)
    }

    fn has_hung_up(&self, index: usize) -> bool {
        self.links[index].end.raw.has_ended()
    }

    fn set_timeout(&self, index: usize, timeout: Duration) {
        self.links[index].timeout.set(Some(timeout));
        self.links[index].end.raw.set_timeout(timeout);
    }

    fn rendezvous_threshold(&self, index: usize, is_on_gpu: bool) -> usize {
        match self.rc(index) {
            Some(end) if !is_on_gpu && !end.failover && end.devices.cache.is_active() => plan::WORTH_CACHING,
            _ => UNCACHED_THRESHOLD,
        }
    }

    fn expose(&mut self, index: usize, bytes: &[u8]) -> Option<(Exposure, Exposed)> {
        RendezvousSource::on_host(
            self.rc(index)?,
            self.first_rail(index).map(|rail| &self.links[rail].end),
            bytes,
        )
    }

    fn expose_gpu(&self, index: usize, buffer: &mut Buffer) -> Option<(Exposure, Exposed)> {
        RendezvousSource::on_gpu(self.rc(index)?, buffer)
    }

    fn fetch(
        &mut self,
        index: usize,
        id: FetchId,
        exposure: Exposure,
        length: usize,
        mut buffer: Buffer,
    ) -> Fetch {
        if exposure.address == rendezvous::UNMAPPED {
            return Fetch::Over(buffer, Fetched::Faulted);
        }
        let Some(plan) = self.plan_fetch(index, exposure, length, &mut buffer) else {
            return Fetch::Over(buffer, Fetched::Failed);
        };
        self.operations.start_fetch(&mut self.links, id, plan, buffer);
        Fetch::Started
    }

    fn plan_rma(
        &self,
        index: usize,
        key: &RemoteKey,
        address: u64,
        op: RmaOp,
        buffer: &mut Buffer,
    ) -> Option<RmaPlan> {
        self.plan_access(index, key, address, op, buffer)
    }

    fn start_rma(
        &mut self,
        _: usize,
        id: FetchId,
        plan: RmaPlan,
        buffer: Buffer,
        fenced: bool,
    ) -> Option<Buffer> {
        self.operations.start_access(&mut self.links, id, plan, buffer, fenced)
    }

    fn request_completions(&self, index: usize) {
        self.links[index].end.raw.request_completions();
    }

    #[inline]
    fn poll_io(&mut self, receiver: &mut impl Receiver, _: bool) -> bool {
        !self.ifaces.is_empty() && self.poll_ifaces(receiver)
    }

    #[inline]
    fn polling(&self) -> Polling {
        if self.ifaces.is_empty() { Polling::Idle } else { Polling::Device }
    }

    fn has_work(&self) -> bool {
        self.operations.has_some_over() || self.ifaces.iter().any(|(iface, _)| iface.has_events())
    }

    fn prepare_to_sleep(&mut self, _: &mut impl Receiver) {
        self.ifaces.iter().for_each(|(iface, _)| _ = iface.arm());
    }

    fn stay_awake(&self) {
        self.ifaces.iter().for_each(|(iface, _)| iface.disarm());
    }
}
