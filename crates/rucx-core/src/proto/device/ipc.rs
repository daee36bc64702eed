//! One copy between the device memory of two processes on a host, in place of a rendezvous' chunks or an access's
//! frames.
//!
//! Each operation is first set up to travel as frames, so every refusal simply leaves the slower way.

use std::sync::{Arc, Weak};

use super::{Continuation, DeviceCopies, have_taken_effect};
use crate::buffer::Buffer;
use crate::codec::Fields;
use crate::memory::RemoteKey;
use crate::memory::device::{Handle, forget};
use crate::proto::inbox::{Purpose, Sink};
use crate::proto::outbox::Item;
use crate::proto::wire::{Control, Rts};
use crate::proto::{Endpoint, EndpointIo, Envelope};
use crate::transport::{Exposed, Exposure, LinkId, PeerHandle, RegionGuard, Sent, Timing, Transports};
use crate::{Error, Result};

/// The kind of the frame that tells where in device memory the next RTS's bytes are.
pub const IPC_HANDLE: u8 = 0x60;

/// What an [`IPC_HANDLE`] frame said.
struct Export {
    rts: u64,
    /// Lets either side see whether the other has begun, or has withdrawn.
    slot: u64,
    address: u64,
    handle: Handle,
}

/// What an endpoint knows of its peer's device memory.
#[derive(Default)]
pub(in crate::proto) struct IpcState {
    /// By the low half of the RTS's id. A later RTS reuses that, so stale ones never pile up.
    exports: foldhash::HashMap<u32, Export>,
    /// The latest access that a copy was started for: its region, its serial number, and its guard.
    latest: Option<(u64, u64, Weak<RegionGuard>)>,
    /// The process whose memory may have been mapped.
    process: Option<u128>,
}

impl Drop for IpcState {
    fn drop(&mut self) {
        self.process.into_iter().for_each(forget);
    }
}

impl DeviceCopies {
    /// Lets the peer fetch a device buffer by itself, if there is a way.
    pub(in crate::proto) fn expose(
        &self,
        data: &mut Buffer,
        rts: u64,
        link: LinkId,
        transports: &mut Transports,
    ) -> (Option<Exposure>, Option<Exposed>) {
        if !data.is_on_gpu() {
            return (None, None);
        }
        if self.allows_ipc
            && let Some(exposed) = send_ipc_handle(data, rts, link, transports)
        {
            return (None, Some(exposed));
        }
        transports.expose_gpu(link, data).unzip()
    }
}

fn send_ipc_handle(
    data: &mut Buffer,
    rts: u64,
    link: LinkId,
    transports: &mut Transports,
) -> Option<Exposed> {
    let (slot, exposed) = transports.expose_for_ipc(link)?;
    let (handle, address) = data.staged()?.share()?;
    let bytes = [[rts, slot, address].map(u64::to_le_bytes).as_flattened(), &handle.to_bytes()].concat();
    let sent =
        transports.send(link, IPC_HANDLE, bytes.len(), Timing::Soon, |frame| frame.copy_from_slice(&bytes));
    (sent != Sent::Blocked).then_some(exposed)
}

#[cold]
pub fn handle_ipc_handle(endpoint: &mut Endpoint, bytes: &[u8], copies: &DeviceCopies) -> Result<()> {
    let decode = |mut fields: Fields<'_>| {
        let (rts, slot, address) = (fields.u64()?, fields.u64()?, fields.u64()?);
        Some(Export { rts, slot, address, handle: Handle::decode(&mut fields)? })
    };
    let export = decode(Fields(bytes)).ok_or_else(|| Error::protocol("a GPU's handle is malformed"))?;
    if copies.allows_ipc && endpoint.initiator.local_peer != 0 && export.handle.may_open() {
        endpoint.ipc.get_or_insert_default().exports.insert(export.rts as u32, export);
    }
    Ok(())
}

/// Starts the copy of an RTS's bytes into a device buffer. Gives the sink back if they have to be sent.
#[cold]
pub fn fetch(io: &mut EndpointIo<'_>, rts: Rts, mut sink: Sink) -> Option<Sink> {
    let Endpoint { ipc, lanes, counters, .. } = &mut *io.endpoint;
    let mut start = || {
        let ipc = ipc.as_mut()?;
        let export = ipc.exports.remove(&(rts.id as u32)).filter(|export| export.rts == rts.id)?;
        let staged = sink.buffer.staged()?;
        let claim = io.transports.claim_for_ipc(lanes.main.link?, export.slot)?;
        ipc.process = Some(export.handle.process);
        let has_started = staged.exchange((&export.handle, export.address), rts.length, false, None);
        counters.fallbacks += u64::from(!has_started);
        has_started.then_some(claim)
    };
    let Some(claim) = start() else { return Some(sink) };
    let buffer = std::mem::replace(&mut sink.buffer, Buffer::empty());
    let id = io.begin_fetch(sink);
    io.worker.common.copies.keep(buffer, Continuation::Fetch(id, claim));
    None
}

/// Lets a copy stand in for the access that is queued next, if both ends may turn out to allow one.
pub fn plan_ipc_copy(io: &mut EndpointIo<'_>, serial: u64, key: &RemoteKey, buffer: &mut Buffer) {
    let is_local = io.worker.common.copies.allows_ipc && io.endpoint.initiator.local_peer == key.context;
    if is_local && key.gpu.as_deref().is_some_and(Handle::may_open) && buffer.is_on_gpu() {
        io.endpoint.enqueue(None, Item::IpcCopy { serial, key: Box::new(key.clone()) }, io.worker);
    }
}

/// Acts on an [`Item::IpcCopy`], and returns whether it is over.
///
/// A copy may not overtake frames, and a link guards one region at a time. So only copies that follow each other
/// into one region run together.
#[cold]
pub fn try_ipc_copy(io: &mut EndpointIo<'_>, serial: u64, key: &RemoteKey) -> bool {
    let shared_guard = match io.endpoint.ipc.as_ref().and_then(|ipc| ipc.latest.as_ref()) {
        Some((region, last, guard)) if (*region, *last + 1) == (key.extent.id, serial) => guard.upgrade(),
        _ => None,
    };
    if shared_guard.is_none() && !have_taken_effect(io, serial - 1) {
        return false;
    }
    let entered =
        io.endpoint.lanes.main.link.and_then(|link| io.transports.guard_region(link, key, shared_guard));
    if entered.and_then(|entered| copy_instead(io, serial, key, entered)).is_none() {
        io.endpoint.counters.fallbacks += 1;
    }
    true
}

/// Starts a copy in place of the access at the front of the queue.
fn copy_instead(
    io: &mut EndpointIo<'_>,
    serial: u64,
    key: &RemoteKey,
    (guard, peer): (Arc<RegionGuard>, Arc<PeerHandle>),
) -> Option<()> {
    let Endpoint { outbox, inbox, ipc, counters, .. } = &mut *io.endpoint;
    let handle = key.gpu.as_deref()?;
    let start = |buffer: &mut Buffer, address, is_put| {
        let length = buffer.len();
        buffer.staged()?.exchange((handle, address), length, is_put, Some(guard.clone())).then_some(length)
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
            let Purpose::Reply { token, .. } = inbox.sinks.get(sink as usize)?.purpose else { return None };
            counters.direct.received(start(&mut inbox.sinks[sink as usize].buffer, address, false)?);
            (inbox.sinks.remove(sink as usize).buffer, Some(token), length)
        }
        _ => return None,
    };
    outbox.queue.pop_front();
    let ipc = ipc.get_or_insert_default();
    (ipc.latest, ipc.process) = (Some((key.extent.id, serial, Arc::downgrade(&guard))), Some(handle.process));
    io.worker.common.copies.await_access(io.endpoint, buffer, (token, serial), length, Some(peer));
    Some(())
}
