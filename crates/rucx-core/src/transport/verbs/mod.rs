//! Links over RDMA devices. A message holds one frame or some body bytes, and then the kind byte.
//!
//! `rucx-verbs` makes messages reliable and ordered. RC links can also read and write the peer's memory: see `rma`.

mod devices;
mod regions;
mod rma;
#[cfg(test)]
pub(super) mod tests;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use rucx_verbs::{Action, BULK_MESSAGE, Closed, Event, Iface, MAX_MESSAGE, Message, Service};
use slab::Slab;

pub(crate) use self::devices::{Devices, WorkerIfaces};
pub(crate) use self::regions::{PortKey, RegisteredRegion};
use self::rma::Operations;
pub(crate) use self::rma::{RendezvousSource, RmaPlan};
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
const _: () = assert!(LARGEST_FRAME < MAX_MESSAGE);

pub(crate) struct NewLink {
    /// It carries messages that have no kind.
    pub raw: rucx_verbs::Link,
    pub devices: Arc<Devices>,
    /// The peer's context, and the index of the peer's port in that context's list.
    pub context: u64,
    pub port: u8,
    /// The silence after which the peer counts as dead.
    pub timeout: Duration,
}

struct Link {
    end: NewLink,
    lane: LaneId,
    /// The link of the endpoint's first rail, if this is its main one.
    rail: Option<usize>,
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
        let (port, timeout) = (self.end.raw.iface().port().name(), self.end.timeout);
        match cause {
            Closed::ByPeer | Closed::PeerExited => peer_lost(),
            Closed::TimedOut => Error::new(
                ErrorKind::TimedOut,
                format!(
                    "silent on {port} for up to {timeout:?}: its host is down or the link is cut (see PEER_TIMEOUT)"
                ),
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

pub(super) struct Verbs {
    // Links are dropped first: until then, devices may use the buffers of operations.
    links: Slab<Link>,
    operations: Operations,
    /// Each with the last message that it delivered, whose buffer it needs back.
    ifaces: Vec<(Iface, Option<Message>)>,
    poller: Poller,
}

impl Verbs {
    pub fn new(poller: Poller) -> Self {
        Self { links: Slab::new(), operations: Operations::default(), ifaces: Vec::new(), poller }
    }

    /// The link's end, if it can reach remote memory.
    fn rc(&self, index: usize) -> Option<&NewLink> {
        Some(&self.links[index].end).filter(|end| end.raw.iface().service() == Service::Rc)
    }

    /// The first rail of a main link's endpoint, if it works and can reach remote memory.
    fn rc_rail(&self, index: usize) -> Option<(usize, &NewLink)> {
        let (main, index) = (self.links[index].lane, self.links[index].rail?);
        // The rail may have closed, and another link have taken its index.
        self.links
            .get(index)
            .filter(|link| link.lane.endpoint == main.endpoint && !link.end.raw.has_ended())?;
        Some((index, self.rc(index)?))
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
                        self.operations.complete(token, index, outcome, receiver)
                    }
                    Event::Closed(cause) => {
                        receiver.closed(link.lane, link.explain(cause));
                        self.operations.abort(index);
                    }
                }
            }
        }
        self.operations.report_aborted(receiver) | moved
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
        let index = self.links.vacant_key();
        if lane.index == 1
            && let Some((_, main)) =
                self.links.iter_mut().find(|(_, link)| link.lane == LaneId { index: 0, ..lane })
        {
            main.rail = Some(index);
        }
        end.raw.enable_events(index as u64);
        Ok(self.links.insert(Link { end, lane, rail: None, sent: 0, delivered: Cell::new(0), received: 0 }))
    }

    /// What was sent is still delivered, for as long as the interface makes progress.
    fn close(&mut self, index: usize, _: Option<&dyn Linger>) {
        self.links.remove(index).send_final_ack();
        self.operations.abort(index);
    }

    fn close_all(&mut self, linger: &dyn Linger) {
        self.links.drain().for_each(|link| link.send_final_ack());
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
        let link = &mut self.links[index];
        let is_taken = send_record(&mut link.end.raw.batch(), kind, length, fill);
        link.sent += u64::from(is_taken && carries_data(kind));
        Sent::gone_if(is_taken)
    }

    fn send_body(&mut self, index: usize, bytes: &[u8]) -> usize {
        let Link { end, sent, .. } = &mut self.links[index];
        let (mut batch, mut taken) = (end.raw.batch(), 0);
        for piece in bytes.chunks(BULK_MESSAGE - 1) {
            if !send_record(&mut batch, BODY, piece.len(), |room| room.copy_from_slice(piece)) {
                break;
            }
            *sent += 1;
            taken += piece.len();
        }
        taken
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

    fn expose(&mut self, index: usize, bytes: &[u8]) -> Option<(Exposure, Exposed)> {
        RendezvousSource::on_host(self.rc(index)?, self.rc_rail(index).map(|(_, rail)| rail), bytes)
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
        if exposure.address == rma::UNMAPPED {
            return Fetch::Over(buffer, Fetched::Faulted);
        }
        let Some(parts) = self.plan_fetch(index, exposure, length, &mut buffer) else {
            return Fetch::Over(buffer, Fetched::Failed);
        };
        self.post(id, buffer, parts, false);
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
        let end = self.rc(index).filter(|end| end.context == key.context)?;
        let port = PortKey::find(key, end.port)?;
        let has_atomics =
            || port.atomics && end.raw.iface().port().device().atomics() != rucx_verbs::Atomics::None;
        let action = match op {
            RmaOp::Put => Action::Write,
            RmaOp::Get => Action::Read,
            RmaOp::Atomic(atomic) => regions::action_of(atomic).filter(|_| has_atomics())?,
        };
        let (remote, range) = (regions::remote_address(key.extent, address, port.key), 0..buffer.len());
        RmaPlan::new(end, action, remote, buffer, range)
    }

    fn start_rma(&mut self, index: usize, id: FetchId, plan: RmaPlan, buffer: Buffer, fenced: bool) {
        self.post(id, buffer, [Some((index, plan)), None], fenced);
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
        self.operations.has_aborted() || self.ifaces.iter().any(|(iface, _)| iface.has_events())
    }

    fn prepare_to_sleep(&mut self, _: &mut impl Receiver) {
        self.ifaces.iter().for_each(|(iface, _)| _ = iface.arm());
    }

    fn stay_awake(&self) {
        self.ifaces.iter().for_each(|(iface, _)| iface.disarm());
    }
}
