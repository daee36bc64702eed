//! Puts, gets and offers that involve a GPU, and the one copy that moves them between neighbours' GPUs.
//!
//! Each is first set up to travel as frames. Where the memory at both ends turns out to be shareable, a copy
//! takes the place of the frames, so every refusal simply leaves the slower way.

use std::sync::{Arc, Weak};

use super::endpoint::Endpoint;
use super::failures::Coverage;
use super::hub::Hub;
use super::outbox::{Delivery, Item};
use super::sink::{Purpose, Sink};
use super::staging::Then;
use super::wire::{Control, Envelope};
use crate::buffer::{Buffer, Token};
use crate::codec::Fields;
use crate::memory::RemoteKey;
use crate::memory::gpu::{self, Handle};
use crate::transport::{Exposed, Exposure, LinkId, Sent, Timing, Transports};
use crate::transport::{PeerHandle, RegionGuard};
use crate::{Error, Result};

/// The kind of the frame that tells where in a GPU's memory the next offer's bytes are.
pub(super) const SHARE: u8 = 0x60;

/// What a [`SHARE`] frame said.
pub(super) struct Share {
    offer: u64,
    ticket: u64,
    address: u64,
    handle: Handle,
}

/// What an endpoint knows of its neighbour's GPU memory.
#[derive(Default)]
pub(super) struct Sharing {
    /// By the low half of the offer's id. A later offer reuses that, so stale ones never pile up.
    shares: foldhash::HashMap<u32, Share>,
    /// The latest access that a copy was started for: its region, its serial number, and its visit.
    latest: Option<(u64, u64, Weak<RegionGuard>)>,
    /// The process whose memory may have been opened.
    process: Option<u128>,
}

impl Drop for Sharing {
    fn drop(&mut self) {
        self.process.into_iter().for_each(gpu::forget);
    }
}

/// Lets the peer fetch a GPU's buffer by itself, if there is a way.
#[cold]
pub(super) fn expose(
    data: &mut Buffer,
    offer: u64,
    link: LinkId,
    hub: &Hub,
    transports: &mut Transports,
) -> (Option<Exposure>, Option<Exposed>) {
    match hub.shares_gpus.then(|| share(data, offer, link, transports)).flatten() {
        Some(exposed) => (None, Some(exposed)),
        None => transports.expose_gpu(link, data).unzip(),
    }
}

/// Tells a neighbour how to copy the offer that follows. The ticket lets either side tell the other's doings.
fn share(data: &mut Buffer, offer: u64, link: LinkId, transports: &mut Transports) -> Option<Exposed> {
    let (ticket, exposed) = transports.expose_for_ipc(link)?;
    let (handle, address) = data.staged()?.share()?;
    let bytes = [[offer, ticket, address].map(u64::to_le_bytes).as_flattened(), &handle.to_bytes()].concat();
    let sent = transports.send(link, SHARE, bytes.len(), Timing::Soon, |frame| frame.copy_from_slice(&bytes));
    (sent != Sent::Blocked).then_some(exposed)
}

#[cold]
pub(super) fn handle_share(endpoint: &mut Endpoint, bytes: &[u8], hub: &Hub) -> Result<()> {
    let decode = |mut fields: Fields<'_>| {
        let (offer, ticket, address) = (fields.u64()?, fields.u64()?, fields.u64()?);
        Some(Share { offer, ticket, address, handle: Handle::decode(&mut fields)? })
    };
    let share = decode(Fields(bytes)).ok_or_else(|| Error::protocol("a GPU's handle is malformed"))?;
    if hub.shares_gpus && endpoint.accesses.neighbour != 0 && share.handle.may_open() {
        endpoint.sharing.get_or_insert_default().shares.insert(share.offer as u32, share);
    }
    Ok(())
}

/// Starts the copy of a shared offer into a GPU buffer. Gives the sink back if it has to be pulled.
#[cold]
pub(super) fn fetch(
    endpoint: &mut Endpoint,
    mut sink: Sink,
    hub: &mut Hub,
    transports: &Transports,
) -> Option<Sink> {
    let mut start = || {
        let (sharing, offer) = (endpoint.sharing.as_mut()?, sink.offer?);
        let share = sharing.shares.remove(&(offer.id as u32)).filter(|share| share.offer == offer.id)?;
        let staged = sink.buffer.staged()?;
        let hold = transports.claim_for_ipc(endpoint.lanes.main.link?, share.ticket)?;
        sharing.process = Some(share.handle.process);
        let started = staged.exchange((&share.handle, share.address), offer.length, false, None);
        endpoint.counters.fallbacks += u64::from(!started);
        started.then_some(hold)
    };
    let Some(hold) = start() else { return Some(sink) };
    let buffer = std::mem::replace(&mut sink.buffer, Buffer::empty());
    endpoint.inbox.fetching += 1;
    hub.copies.land(buffer, Then::Fetch(hub.fetches.insert((endpoint.id, sink)), hold));
    None
}

/// An access, of serial number `serial`, with a GPU's memory at one end or both.
pub(super) struct GpuAccess<'a> {
    pub key: &'a RemoteKey,
    pub address: u64,
    pub buffer: Buffer,
    pub serial: u64,
    pub token: Token,
}

impl GpuAccess<'_> {
    pub fn put(mut self, endpoint: &mut Endpoint, notice: Option<u64>, hub: &mut Hub) {
        self.announce(endpoint, hub);
        let envelope = Envelope::Put { region: self.key.extent.id, address: self.address };
        let source = endpoint.outbox.add_source(self.buffer, notice.is_none().then_some(self.token)).source;
        let message = |envelope, source| Item::Message {
            envelope,
            header: Box::default(),
            source,
            delivery: Delivery::Eager,
        };
        endpoint.enqueue(notice.is_none().then_some(self.token), message(envelope, source), hub);
        if let Some(tag) = notice {
            // The notice ends with the put's error, so that one must be kept by itself.
            endpoint.accesses.failures.cover(self.serial);
            endpoint.enqueue(None, Item::Confirm { serial: self.serial, guards_notice: true }, hub);
            let source = endpoint.outbox.add_source(Buffer::empty(), Some(self.token)).source;
            endpoint.enqueue(Some(self.token), message(Envelope::Notice(tag), source), hub);
        }
    }

    pub fn get(mut self, endpoint: &mut Endpoint, hub: &mut Hub) {
        self.announce(endpoint, hub);
        let Self { key, address, buffer, serial, token } = self;
        let length = buffer.len();
        let sink =
            endpoint.inbox.sinks.insert(Sink::new(buffer, length, Purpose::Answer { token, serial })) as u64;
        let request = Control::Get { sink, region: key.extent.id, address, length };
        endpoint.enqueue(Some(token), Item::Access { request, token: None }, hub);
    }

    fn announce(&mut self, endpoint: &mut Endpoint, hub: &mut Hub) {
        let Some(handle) = self.key.gpu.as_deref() else { return };
        endpoint.accesses.last_on_gpu = self.serial;
        let is_near = hub.shares_gpus && endpoint.accesses.neighbour == self.key.context;
        if is_near && handle.may_open() && self.buffer.is_on_gpu() {
            endpoint.enqueue(
                None,
                Item::Shortcut { serial: self.serial, key: Box::new(self.key.clone()) },
                hub,
            );
        }
    }
}

/// Whether the accesses up to `serial` have taken effect. If need be, the peer is asked.
fn have_taken_effect(endpoint: &mut Endpoint, serial: u64, transports: &mut Transports) -> bool {
    endpoint.accesses.copying.is_empty()
        && endpoint.ask_to_confirm(serial, transports)
        && endpoint.accesses.is_confirmed(serial)
}

/// Acts on an [`Item::Confirm`], and returns whether it is over. A notice ends with the error of its put.
#[cold]
pub(super) fn confirm(
    endpoint: &mut Endpoint,
    serial: u64,
    guards_notice: bool,
    hub: &mut Hub,
    transports: &mut Transports,
) -> bool {
    if !have_taken_effect(endpoint, serial, transports) {
        return false;
    }
    let Endpoint { accesses, outbox, .. } = endpoint;
    let put = Coverage { after: serial.saturating_sub(1), serial };
    if guards_notice
        && let Err(error) = accesses.failed_put.take().map_or_else(|| accesses.failures.check(put), Err)
        && let Some(Item::Message { source, .. }) = outbox.queue.pop_front()
        && let Some(token) = outbox.sources.remove(source).token
    {
        hub.events.ended(token, Err(error));
    }
    true
}

/// Acts on an [`Item::Shortcut`], and returns whether it is over.
///
/// A copy may not overtake frames, and a link visits one region at a time. So only copies that follow each
/// other into one region run together.
#[cold]
pub(super) fn shortcut(
    endpoint: &mut Endpoint,
    serial: u64,
    key: &RemoteKey,
    hub: &mut Hub,
    transports: &mut Transports,
) -> bool {
    let latest = endpoint.sharing.as_ref().and_then(|sharing| sharing.latest.as_ref());
    let joined = latest.filter(|(region, last, _)| (*region, *last + 1) == (key.extent.id, serial));
    let joined = joined.and_then(|(.., visit)| visit.upgrade());
    if joined.is_none() && !have_taken_effect(endpoint, serial - 1, transports) {
        return false;
    }
    let visit = endpoint.lanes.main.link.and_then(|link| transports.guard_region(link, key, joined));
    if visit.and_then(|visit| copy_instead(endpoint, serial, key, visit, hub)).is_none() {
        endpoint.counters.fallbacks += 1;
    }
    true
}

/// Starts a copy in place of the access at the front of the queue.
fn copy_instead(
    endpoint: &mut Endpoint,
    serial: u64,
    key: &RemoteKey,
    (visit, neighbour): (Arc<RegionGuard>, Arc<PeerHandle>),
    hub: &mut Hub,
) -> Option<()> {
    let Endpoint { id, outbox, inbox, accesses, sharing, counters, .. } = endpoint;
    let handle = key.gpu.as_deref()?;
    let start = |buffer: &mut Buffer, address, outgoing| {
        let length = buffer.len();
        buffer.staged()?.exchange((handle, address), length, outgoing, Some(visit.clone())).then_some(length)
    };
    // The access may have been cancelled, and then another is in its place.
    let (buffer, token, length) = match *outbox.queue.front()? {
        Item::Message { envelope: Envelope::Put { region, address }, source, .. }
            if region == key.extent.id =>
        {
            counters.direct.sent(start(&mut outbox.sources[source].data, address, true)?);
            let source = outbox.sources.remove(source);
            (source.data, source.token, 0)
        }
        Item::Access { request: Control::Get { sink, region, address, length }, .. }
            if region == key.extent.id =>
        {
            let Purpose::Answer { token, .. } = inbox.sinks.get(sink as usize)?.purpose else { return None };
            counters.direct.received(start(&mut inbox.sinks[sink as usize].buffer, address, false)?);
            (inbox.sinks.remove(sink as usize).buffer, Some(token), length)
        }
        _ => return None,
    };
    outbox.queue.pop_front();
    accesses.copying.push_back(serial);
    let sharing = sharing.get_or_insert_default();
    (sharing.latest, sharing.process) =
        (Some((key.extent.id, serial, Arc::downgrade(&visit))), Some(handle.process));
    hub.copies
        .land(buffer, Then::Access { endpoint: *id, serial, token, length, _neighbour: Some(neighbour) });
    Some(())
}
