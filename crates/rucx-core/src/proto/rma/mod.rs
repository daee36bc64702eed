//! Remote memory access: puts, gets and atomics, and the fences and flushes that order and complete them.
//!
//! An access takes the fastest way that is open. It is [`direct`] if this process can touch the target's memory,
//! [offloaded](offload) if the link's hardware can, and otherwise goes as frames, which the [`target`] serves.
//! Many blocks make one [`compound`] operation.

mod batch;
mod compound;
mod direct;
mod failures;
mod flush;
mod initiator;
mod list;
mod offload;
mod target;

use std::sync::Arc;

use foldhash::HashSet;
use slab::Slab;

use self::batch::Batch;
use self::compound::Compounds;
pub(crate) use self::compound::Group;
use self::direct::Direct;
pub(super) use self::direct::{Deferred, resume_deferred};
pub(super) use self::failures::Coverage;
use self::flush::WorkerFlush;
pub(super) use self::flush::{Flush, request_confirmation, send_flush};
pub(super) use self::initiator::{Initiator, complete_get, handle_reply, poll_fetched, send_request};
pub(super) use self::list::{GET_LIST, List, PUT_LIST, handle_list, handle_ready, send_list};
pub(super) use self::offload::{handle_offloaded, have_ended};
use self::target::RegionCache;
pub(super) use self::target::{Target, complete_put, handle_get, handle_put, poll_atomic};
use super::inbox::{Purpose, Sink};
use super::outbox::Item;
use super::wire::Control;
use super::{Endpoint, EndpointIo, Envelope, INLINE_LIMIT, InlineSend, Protocol, device};
use crate::Result;
use crate::buffer::{Buffer, EndpointId, Outcome, Started, Token};
use crate::memory::{Access, Atomic, Denial, Regions, RemoteKey, View};
use crate::transport::{RmaOp, Transports};

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub(crate) struct RemoteAddress<'a> {
    pub endpoint: EndpointId,
    pub key: &'a RemoteKey,
    /// In the target's process, within what the key covers.
    pub address: u64,
}

/// What concerns the accesses of all of a worker's endpoints.
pub(super) struct WorkerRma {
    pub regions: RegionCache,
    pub batch: Batch,
    pub compounds: Compounds,
    /// The endpoints that a flush of the worker has to look at.
    pub unflushed: HashSet<EndpointId>,
    pub flushes: Slab<WorkerFlush>,
    /// The endpoints with accesses that later messages could overtake.
    pub unfenced: Vec<EndpointId>,
    /// How many fences the program has made.
    fences: u64,
    /// The endpoints whose next access waits for the peer's service thread to open its region.
    pub awaiting_mapping: Vec<EndpointId>,
}

impl WorkerRma {
    pub fn new(regions: Arc<Regions>) -> Self {
        Self {
            regions: RegionCache::new(regions),
            batch: Batch::new(),
            compounds: Compounds::default(),
            unflushed: HashSet::default(),
            flushes: Slab::new(),
            unfenced: Vec::new(),
            fences: 0,
            awaiting_mapping: Vec::new(),
        }
    }

    #[inline]
    pub fn note_unflushed(&mut self, endpoint: &mut Endpoint) {
        if !std::mem::replace(&mut endpoint.initiator.is_unflushed, true) {
            self.unflushed.insert(endpoint.id);
        }
    }

    fn note_unfenced(&mut self, endpoint: &mut Endpoint) {
        if !std::mem::replace(&mut endpoint.initiator.is_unfenced, true) {
            self.unfenced.push(endpoint.id);
        }
    }
}

impl Protocol {
    /// The fast path of every access: the key's memory, if it is mapped here and may be used now.
    #[inline(always)]
    pub fn view<'a>(&self, id: EndpointId, key: &'a RemoteKey) -> Option<&'a View> {
        if self.endpoints.get(id)?.initiator.direct_peer == key.context { key.view() } else { None }
    }

    /// Whether the key's region is on this host and within reach, or may turn out to be.
    pub fn may_be_local(&self, id: EndpointId, key: &RemoteKey) -> bool {
        self.endpoints
            .get(id)
            .is_some_and(|own| own.initiator.local_peer == key.context || !own.state.has_connected())
    }

    pub fn put(
        &mut self,
        transports: &mut Transports,
        at: RemoteAddress<'_>,
        mut data: Buffer,
        notice: Option<u64>,
        token: Token,
    ) -> Result<Started> {
        if notice.is_none() && self.try_gather(transports, at, Access::WriteOnly, &mut data, token) {
            return Ok(Started::Pending);
        }
        let (mut io, RemoteAddress { key, address, .. }) =
            (self.begin_operation(at.endpoint, transports)?, at);
        key.extent.locate(address, data.len(), Access::WriteOnly)?;
        let Some(tag) = notice else {
            if let Some(started) = offload::try_start(&mut io, at, RmaOp::Put, &mut data, token) {
                return Ok(started);
            }
            return io.put(at, data, Some(token));
        };
        // The operation is the notice, and the put before it has no token.
        let _ = io.put(at, data, None)?;
        let notice = io.endpoint.outbox.add_eager(Envelope::Notice(tag), Buffer::empty(), Some(token));
        io.endpoint.enqueue(Some(token), notice, io.worker);
        Ok(Started::Pending)
    }

    pub fn get(
        &mut self,
        transports: &mut Transports,
        at: RemoteAddress<'_>,
        mut buffer: Buffer,
        token: Token,
    ) -> Result<Started> {
        if self.try_gather(transports, at, Access::ReadOnly, &mut buffer, token) {
            return Ok(Started::Pending);
        }
        let (mut io, RemoteAddress { key, address, .. }) =
            (self.begin_operation(at.endpoint, transports)?, at);
        let length = buffer.len();
        key.extent.locate(address, length, Access::ReadOnly)?;
        if let Some(started) = offload::try_start(&mut io, at, RmaOp::Get, &mut buffer, token) {
            return Ok(started);
        }
        let (serial, is_deferred) = if key.gpu.is_some() || buffer.is_on_gpu() {
            (io.begin_device_access(key, &mut buffer), false)
        } else {
            let is_deferred = direct::may_open_later(&io, key);
            if let Some(result) =
                Direct::find(&mut io, key).and_then(|direct| direct.get(address, &mut buffer))
            {
                result?;
                io.endpoint.counters.direct.received(length);
                return buffer.finish().map(|()| Started::Done(Outcome { tag: 0, length }));
            }
            // The target reads a long get's bytes as it sends them, so later frames could overtake that.
            if length > INLINE_LIMIT {
                io.worker.rma.note_unfenced(io.endpoint);
            }
            (io.begin_access(is_deferred), is_deferred)
        };
        let sink = io.endpoint.inbox.sinks.insert(Sink::new(buffer, length, Purpose::Reply { token, serial }))
            as u64;
        let frames = Item::Access {
            request: Control::Get { sink, region: key.extent.id, address, length },
            token: None,
        };
        io.enqueue_access(Some(token), frames, is_deferred.then_some((serial, key)))
    }

    pub fn atomic(
        &mut self,
        transports: &mut Transports,
        at: RemoteAddress<'_>,
        atomic: Atomic,
        token: Token,
    ) -> Result<Started> {
        let (mut io, RemoteAddress { key, address, .. }) =
            (self.begin_operation(at.endpoint, transports)?, at);
        atomic.locate(&key.extent, address)?;
        if key.gpu.is_some() {
            return Err(Denial::OnGpu.into());
        }
        // The kernel copies, but does no atomics, so only a mapping is worth waiting for.
        let is_deferred =
            (key.mappable || !io.endpoint.state.has_connected()) && direct::may_open_later(&io, key);
        if let Some(old) = Direct::find(&mut io, key).and_then(|direct| direct.atomic(address, atomic)) {
            return Ok(Started::Done(Outcome::of_atomic(old)));
        }
        if let Some(started) =
            offload::try_start(&mut io, at, RmaOp::Atomic(atomic), &mut Buffer::empty(), token)
        {
            return Ok(started);
        }
        let serial = io.begin_access(is_deferred);
        let reply = || Sink::new(Buffer::empty(), 0, Purpose::Reply { token, serial });
        let sink = if atomic.fetch { io.endpoint.inbox.sinks.insert(reply()) as u64 } else { 0 };
        let request = Control::Atomic { sink, region: key.extent.id, address, atomic };
        if atomic.fetch && io.endpoint.sends_inline && !is_deferred && send_request(&mut io, request) {
            return Ok(Started::Pending);
        }
        let frames = Item::Access { request, token: (!atomic.fetch).then_some(token) };
        io.enqueue_access(Some(token), frames, is_deferred.then_some((serial, key)))
    }
}

impl EndpointIo<'_> {
    #[inline]
    fn put(&mut self, at: RemoteAddress<'_>, mut data: Buffer, token: Option<Token>) -> Result<Started> {
        let RemoteAddress { key, address, .. } = at;
        let envelope = Envelope::Put { region: key.extent.id, address };
        if key.gpu.is_some() || data.is_on_gpu() {
            let serial = self.begin_device_access(key, &mut data);
            let frames = self.endpoint.outbox.add_eager(envelope, data, token);
            self.endpoint.enqueue(token, frames, self.worker);
            if token.is_none() {
                // A device may fail the put later. The notice then ends with that error, which must be kept apart.
                self.endpoint.initiator.failures.cover(serial);
                self.endpoint.enqueue(None, Item::Confirm { serial, guards_notice: true }, self.worker);
            }
            return Ok(Started::Pending);
        }
        let is_deferred = direct::may_open_later(self, key);
        if let Some(result) = Direct::find(self, key).and_then(|direct| direct.put(address, &mut data)) {
            result?;
            self.endpoint.counters.direct.sent(data.len());
            return Ok(Started::DONE);
        }
        let serial = self.begin_access(is_deferred);
        if !is_deferred
            && let Some((token, bytes)) = token.zip(data.as_slice())
            && let Some(started) = self.send_inline(envelope, &[], bytes, InlineSend::MayGather(token))
        {
            return Ok(started);
        }
        let frames = self.endpoint.outbox.add_eager(envelope, data, token);
        self.enqueue_access(token, frames, is_deferred.then_some((serial, key)))
    }

    /// Numbers an access that is not over when its call returns.
    #[inline]
    fn begin_access(&mut self, is_deferred: bool) -> u64 {
        self.worker.rma.note_unflushed(self.endpoint);
        let initiator = &mut self.endpoint.initiator;
        let serial = initiator.issue();
        if is_deferred {
            initiator.deferred += 1;
        } else {
            initiator.last_as_frames = serial;
        }
        serial
    }

    /// Likewise with device memory at one end or both. Its frames must be queued next.
    #[cold]
    fn begin_device_access(&mut self, key: &RemoteKey, buffer: &mut Buffer) -> u64 {
        self.worker.rma.note_unfenced(self.endpoint);
        let (initiator, fences) = (&mut self.endpoint.initiator, self.worker.rma.fences);
        if initiator.on_device.unfenced_since.1 != fences {
            initiator.on_device.unfenced_since = (initiator.issued, fences);
        }
        let serial = self.begin_access(false);
        if key.gpu.is_some() {
            self.endpoint.initiator.on_device.latest = serial;
            device::plan_ipc_copy(self, serial, key, buffer);
        }
        serial
    }

    fn enqueue_access(
        &mut self,
        token: Option<Token>,
        frames: Item,
        deferred: Option<(u64, &RemoteKey)>,
    ) -> Result<Started> {
        let item = match deferred {
            Some((serial, key)) => Item::Deferred(Box::new(Deferred { serial, key: key.clone(), frames })),
            None => frames,
        };
        self.endpoint.enqueue(token, item, self.worker);
        Ok(Started::Pending)
    }
}
