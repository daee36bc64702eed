//! One copy between the device memory of two processes on a host, in place of a rendezvous' chunks or an access's
//! frames. It does not depend on the link.
//!
//! Each operation is first set up to travel as frames, so every refusal simply leaves the slower way.

use std::sync::Arc;

use super::{Continuation, DeviceCopies, have_taken_effect};
use crate::buffer::Buffer;
use crate::codec::Fields;
use crate::memory::device::ipc::{Lookup, Session, Source, Unreachable};
use crate::memory::{Extent, RemoteKey, device};
use crate::proto::inbox::{Inbox, Purpose, Sink};
use crate::proto::outbox::{Item, Outbox};
use crate::proto::wire::{Control, Rts};
use crate::proto::{Endpoint, EndpointIo, Envelope};
use crate::transport::{Exposed, Exposure, LinkId, Sent, Timing, Transports};
use crate::{Error, Result};

/// The kind of the frame that tells where in device memory the next RTS's bytes are.
pub const IPC_OFFER: u8 = 0x60;

/// What an [`IPC_OFFER`] frame said.
#[derive(Clone, Copy)]
struct Offered {
    rts: u64,
    source: Source,
    address: u64,
}

/// What an endpoint knows of its peer's device memory.
#[derive(Default)]
pub(in crate::proto) struct IpcState {
    /// By the low half of the RTS's id. A later RTS reuses that, so stale ones never pile up.
    offers: foldhash::HashMap<u32, Offered>,
    /// The latest access that a copy was started for.
    latest: u64,
    reach: Reach,
}

#[derive(Default)]
enum Reach {
    #[default]
    Untried,
    Session(Arc<Session>),
    Unreachable,
}

impl DeviceCopies {
    /// Lets the peer fetch a device buffer by itself, if there is a way.
    ///
    /// Nothing says whether the peer at the end of a network is on this host. So a link that can expose the buffer does, and the
    /// frame only invites the peer, until that has shown that it can reach us.
    pub(in crate::proto) fn expose(
        &self,
        data: &mut Buffer,
        rts: u64,
        (link, peer): (LinkId, u64),
        transports: &mut Transports,
    ) -> (Option<Exposure>, Option<Exposed>) {
        let Some(staged) = data.staged() else { return (None, None) };
        let (Some(regions), Some(run)) = (&self.shared, staged.only_run().cloned()) else {
            return transports.expose_gpu(link, data).unzip();
        };
        let by_link = if regions.ipc.is_reached_by(peer) { None } else { transports.expose_gpu(link, data) };
        let offer = if by_link.is_none() { regions.ipc.offer(&run) } else { None };
        let (id, fingerprint) = offer.as_ref().map_or((0, 0), |offer| (offer.id, offer.fingerprint));
        let words = [rts, id, fingerprint, run.address()].map(u64::to_le_bytes);
        let bytes = words.as_flattened();
        let sent =
            transports.send(link, IPC_OFFER, bytes.len(), Timing::Soon, |frame| frame.copy_from_slice(bytes));
        match offer {
            Some(offer) if sent != Sent::Blocked => (None, Some(Exposed::Device(Box::new(offer)))),
            _ => by_link.unzip(),
        }
    }

    /// The session with the endpoint's peer, which has said that it listens.
    fn session(&self, endpoint: &mut Endpoint) -> Option<Arc<Session>> {
        let (regions, reach) = (self.shared.as_ref()?, &mut endpoint.ipc.get_or_insert_default().reach);
        if let Reach::Untried = reach {
            *reach = match regions.ipc.session(endpoint.peer_context) {
                Ok(session) => Reach::Session(session),
                Err(Unreachable::ForGood) => Reach::Unreachable,
                Err(Unreachable::ForNow) => Reach::Untried,
            };
        }
        if let Reach::Session(session) = reach { Some(session.clone()) } else { None }
    }
}

#[cold]
pub fn handle_offer(endpoint: &mut Endpoint, bytes: &[u8], copies: &DeviceCopies) -> Result<()> {
    let decode = |mut fields: Fields<'_>| Some((fields.u64()?, fields.u64()?, fields.u64()?, fields.u64()?));
    let (rts, id, fingerprint, address) =
        decode(Fields(bytes)).ok_or_else(|| Error::protocol("its offer of GPU memory is malformed"))?;
    if id == 0 && device::is_in_use() {
        copies.session(endpoint);
    } else if id != 0 && copies.shared.is_some() {
        let offered = Offered { rts, source: Source::Offer { id, fingerprint }, address };
        endpoint.ipc.get_or_insert_default().offers.insert(rts as u32, offered);
    }
    Ok(())
}

/// Has the endpoint advanced again if a lookup that gave no route may yet give one, and returns whether it may.
fn await_answer(io: &mut EndpointIo<'_>, lookup: &Lookup) -> bool {
    let (id, awaiting) = (io.endpoint.id, &mut io.worker.rma.awaiting_mapping);
    match lookup {
        Lookup::Pending => io.worker.common.copies.wait(id),
        Lookup::Overdue if !awaiting.contains(&id) => awaiting.push(id),
        Lookup::Refused => io.endpoint.counters.fallbacks += 1,
        _ => {}
    }
    matches!(lookup, Lookup::Pending | Lookup::Overdue)
}

/// Starts the copy of an RTS's bytes into a device buffer, or puts the sink back among the matched ones until that is
/// possible. Gives the sink back if the bytes have to be sent.
#[cold]
pub fn fetch(io: &mut EndpointIo<'_>, rts: Rts, mut sink: Sink) -> Option<Sink> {
    let offered = io.endpoint.ipc.as_mut().and_then(|ipc| ipc.offers.remove(&(rts.id as u32)));
    let Some(offered) = offered.filter(|offered| offered.rts == rts.id) else { return Some(sink) };
    let (Some(session), Some(staged)) = (io.worker.common.copies.session(io.endpoint), sink.buffer.staged())
    else {
        return Some(sink);
    };
    let Some(run) = staged.idle_run() else { return Some(sink) };
    match session.find_route(run, offered.source, (offered.address, rts.length), false) {
        Lookup::Ready(route) => {
            staged.exchange(route, false);
            let buffer = std::mem::replace(&mut sink.buffer, Buffer::empty());
            let id = io.begin_fetch(sink);
            io.worker.common.copies.keep(buffer, Continuation::Fetch(id));
        }
        lookup if await_answer(io, &lookup) => {
            io.endpoint.ipc.get_or_insert_default().offers.insert(rts.id as u32, offered);
            io.endpoint.inbox.matched.push(sink);
        }
        _ => return Some(sink),
    }
    None
}

/// Whether a copy may stand in for an access, as far as is known. It is faster than any link.
#[inline]
pub fn may_copy_directly(io: &mut EndpointIo<'_>, key: &RemoteKey, buffer: &mut Buffer) -> bool {
    key.gpu.is_some_and(|gpu| gpu.is_shared) && has_route(io, key, buffer)
}

#[cold]
fn has_route(io: &mut EndpointIo<'_>, key: &RemoteKey, buffer: &mut Buffer) -> bool {
    let Some(run) = buffer.staged().and_then(|staged| staged.only_run()) else { return false };
    let copies = &io.worker.common.copies;
    match io.endpoint.peer_context {
        0 => copies.shared.is_some(),
        peer if peer == key.context => {
            copies.session(io.endpoint).is_some_and(|session| !session.lacks_route(run, key.extent))
        }
        _ => false,
    }
}

/// Lets a copy stand in for the access that is queued next, if both ends may turn out to allow one.
pub fn plan_ipc_copy(io: &mut EndpointIo<'_>, serial: u64, key: &RemoteKey, buffer: &mut Buffer) {
    if may_copy_directly(io, key, buffer) {
        io.endpoint.enqueue(
            None,
            Item::IpcCopy { serial, owner: key.context, region: key.extent },
            io.worker,
        );
    }
}

/// Acts on an [`Item::IpcCopy`], and returns whether it is over.
#[cold]
pub fn try_ipc_copy(io: &mut EndpointIo<'_>, serial: u64, owner: u64, region: Extent) -> bool {
    // An access may have been planned before the link told whether the key is the peer's.
    if owner != io.endpoint.peer_context {
        return true;
    }
    let Some(session) = io.worker.common.copies.session(io.endpoint) else { return true };
    let follows_copy = io.endpoint.ipc.as_ref().is_some_and(|ipc| ipc.latest > 0 && ipc.latest + 1 == serial);
    let Endpoint { outbox, inbox, .. } = &mut *io.endpoint;
    let Some((buffer, address, is_put)) = next_access(outbox, inbox, region.id) else { return true };
    let length = buffer.len();
    let Some(run) = buffer.staged().and_then(|staged| staged.idle_run()) else { return true };
    let route = match session.find_route(run, Source::Region(region), (address, length), is_put) {
        Lookup::Ready(route) => route,
        lookup => return !await_answer(io, &lookup),
    };
    // A copy may not overtake frames.
    if !follows_copy && !have_taken_effect(io, serial - 1) {
        return false;
    }
    let Endpoint { outbox, inbox, counters, ipc, .. } = &mut *io.endpoint;
    let (mut buffer, token, received) = match outbox.queue.pop_front() {
        Some(Item::Message { source, .. }) => {
            counters.direct.sent(length);
            let source = outbox.sources.remove(source);
            (source.data, source.token, 0)
        }
        Some(Item::Access { request: Control::Get { sink, .. }, .. }) => {
            counters.direct.received(length);
            let Sink { buffer, purpose, .. } = inbox.sinks.remove(sink as usize);
            (buffer, if let Purpose::Reply { token, .. } = purpose { Some(token) } else { None }, length)
        }
        _ => unreachable!("the access is still at the front"),
    };
    buffer.staged().expect("it has a run").exchange(route, is_put);
    ipc.get_or_insert_default().latest = serial;
    io.worker.common.copies.await_access(io.endpoint, buffer, (token, serial), received);
    true
}

/// The buffer and the remote address of the access at the front of the queue, and whether it is a put. The one that a copy was
/// planned for may have been cancelled, and then another item is in its place.
fn next_access<'a>(
    outbox: &'a mut Outbox,
    inbox: &'a mut Inbox,
    id: u64,
) -> Option<(&'a mut Buffer, u64, bool)> {
    match *outbox.queue.front()? {
        Item::Message { envelope: Envelope::Put { region, address }, source, .. } if region == id => {
            Some((&mut outbox.sources[source].data, address, true))
        }
        Item::Access { request: Control::Get { sink, region, address, .. }, .. } if region == id => {
            Some((&mut inbox.sinks.get_mut(sink as usize)?.buffer, address, false))
        }
        _ => None,
    }
}
