//! The caller's side of remote memory: puts, gets, atomics, fences and flushes.
//!
//! An access takes the fastest way that is open: this context's own region, a neighbour's mapped
//! memory, a kernel copy, an RDMA device, or frames. Each call returns `None` if it has queued its operation.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::Protocol;
use super::endpoint::Endpoint;
use super::flush::{Flush, Join, Waiter};
use super::hub::Hub;
use super::messages::Manner;
use super::outbox::{Delivery, Item};
use super::sharing::GpuAccess;
use super::sink::{Purpose, Sink};
use super::wire::{Control, Envelope};
use crate::memory::{Access, Atomic, Denial, Region, RemoteKey, View};
use crate::op::{Buffer, EndpointId, Outcome, Started, Token};
use crate::transport::verbs::Errand;
use crate::transport::{Fetched, LinkId, Transports, peer_lost};
use crate::{Error, Result};

impl Protocol {
    /// The key's memory, if it is mapped here and may be used now.
    #[inline(always)]
    pub fn view<'a>(&self, id: EndpointId, key: &'a RemoteKey) -> Option<&'a View> {
        (self.endpoints.get(id)?.accesses.direct == key.context).then(|| key.view())?
    }

    pub fn is_neighbour(&self, id: EndpointId, key: &RemoteKey) -> bool {
        self.endpoints.get(id).is_some_and(|endpoint| endpoint.accesses.neighbour == key.context)
    }

    #[expect(clippy::too_many_arguments, reason = "the parts of one put")]
    pub fn put(
        &mut self,
        transports: &mut Transports,
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        mut data: Buffer,
        notice: Option<u64>,
        token: Token,
    ) -> Result<Option<Started>> {
        let fences = self.fences;
        let (endpoint, hub) = self.open_endpoint(id)?;
        let length = data.len();
        key.extent.locate(address, length, Access::WriteOnly)?;
        if notice.is_none()
            && by_device(endpoint, hub, transports, (key, address, Errand::Put), &mut data, fences, token)
        {
            return Ok(None);
        }
        if key.gpu.is_some() || data.is_on_gpu() {
            let serial = begin_access(endpoint, fences, hub);
            GpuAccess { key, address, buffer: data, serial, token }.put(endpoint, notice, hub);
            return Ok(None);
        }
        let direct = Direct::find(endpoint, key, hub, transports);
        let done = direct.is_some_and(|direct| direct.put(address, &mut data));
        let envelope = Envelope::Put { region: key.extent.id, address };
        if done {
            endpoint.counters.direct.sent(length);
        } else {
            begin_access(endpoint, fences, hub);
            let bytes = data.as_slice().filter(|_| notice.is_none());
            if let Some(started) = bytes
                .and_then(|bytes| self.send_inline(transports, id, envelope, &[], bytes, Manner::Soon(token)))
            {
                return Ok(Some(started));
            }
            let endpoint = &mut self.endpoints[id];
            let source = endpoint.outbox.add_source(data, notice.is_none().then_some(token)).source;
            endpoint.enqueue(
                Item::Message { envelope, header: Box::default(), source, delivery: Delivery::Eager },
                &mut self.hub,
            );
        }
        match notice {
            Some(tag) => self
                .queue_message(id, Envelope::Notice(tag), &[], Buffer::empty(), Delivery::Eager, token)
                .map(|()| None),
            None => Ok(done.then_some(Started::DONE)),
        }
    }

    pub fn get(
        &mut self,
        transports: &mut Transports,
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        mut buffer: Buffer,
        token: Token,
    ) -> Result<Option<Started>> {
        let fences = self.fences;
        let (endpoint, hub) = self.open_endpoint(id)?;
        let length = buffer.len();
        key.extent.locate(address, length, Access::ReadOnly)?;
        if by_device(endpoint, hub, transports, (key, address, Errand::Get), &mut buffer, fences, token) {
            return Ok(None);
        }
        if key.gpu.is_some() || buffer.is_on_gpu() {
            let serial = begin_access(endpoint, fences, hub);
            GpuAccess { key, address, buffer, serial, token }.get(endpoint, hub);
            return Ok(None);
        }
        if Direct::find(endpoint, key, hub, transports).is_some_and(|direct| direct.get(address, &mut buffer))
        {
            endpoint.counters.direct.received(length);
            return buffer.finish().map(|()| Some(Started::Done(Outcome { tag: 0, length })));
        }
        let serial = begin_access(endpoint, fences, hub);
        let sink =
            endpoint.inbox.sinks.insert(Sink::new(buffer, length, Purpose::Answer { token, serial })) as u64;
        endpoint.enqueue(
            Item::Access {
                request: Control::Get { sink, region: key.extent.id, address, length },
                token: None,
            },
            hub,
        );
        Ok(None)
    }

    pub fn atomic(
        &mut self,
        transports: &mut Transports,
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
        token: Token,
    ) -> Result<Option<Started>> {
        let fences = self.fences;
        let (endpoint, hub) = self.open_endpoint(id)?;
        atomic.locate(&key.extent, address)?;
        if key.gpu.is_some() {
            return Err(Denial::OnGpu.into());
        }
        if let Some(old) =
            Direct::find(endpoint, key, hub, transports).and_then(|direct| direct.atomic(address, atomic))
        {
            return Ok(Some(Started::Done(Outcome { tag: old, length: 0 })));
        }
        let errand = (key, address, Errand::Atomic(atomic));
        if by_device(endpoint, hub, transports, errand, &mut Buffer::empty(), fences, token) {
            return Ok(None);
        }
        let serial = begin_access(endpoint, fences, hub);
        let sink = atomic.fetch.then(|| {
            endpoint.inbox.sinks.insert(Sink::new(Buffer::empty(), 0, Purpose::Answer { token, serial }))
        });
        let request =
            Control::Atomic { sink: sink.unwrap_or(0) as u64, region: key.extent.id, address, atomic };
        if atomic.fetch && endpoint.ready && endpoint.lanes.main.send_control(transports, request) {
            return Ok(Some(Started::Pending));
        }
        endpoint.enqueue(Item::Access { request, token: (!atomic.fetch).then_some(token) }, hub);
        Ok(None)
    }

    pub fn fence(&mut self) {
        fence(Ordering::SeqCst);
        self.fences += 1;
    }

    #[inline]
    pub fn flush(
        &mut self,
        transports: &Transports,
        id: EndpointId,
        token: Token,
    ) -> Result<Option<Started>> {
        fence(Ordering::SeqCst);
        self.endpoint(id)?;
        let endpoint = &mut self.endpoints[id];
        match flush_state(endpoint, transports) {
            Some(result) => result.map(|()| Some(Started::DONE)),
            None => {
                queue_flush(endpoint, Waiter::Caller(token), &mut self.hub);
                Ok(None)
            }
        }
    }

    pub fn flush_all(&mut self, transports: &Transports, token: Token) -> Result<Option<Started>> {
        fence(Ordering::SeqCst);
        let Self { endpoints, hub, .. } = self;
        let (mut join, index) = (Join { token, left: 0, error: None }, hub.joins.vacant_key());
        let mut unflushed = std::mem::take(&mut hub.unflushed);
        unflushed.retain(|&id| {
            let Some(endpoint) = endpoints.get_mut(id) else { return false };
            // The failure of an endpoint is its own business, unless accesses were lost with it.
            let excused = endpoint.life.failure.is_some() && endpoint.accesses.are_confirmed();
            let Some(result) = flush_state(endpoint, transports) else {
                join.left += 1;
                queue_flush(endpoint, Waiter::Worker(index), hub);
                return true;
            };
            join.error = join.error.take().or(result.err().filter(|_| !excused));
            endpoint.accesses.listed = false;
            false
        });
        hub.unflushed = unflushed;
        if join.left == 0 {
            return join.error.map_or(Ok(Some(Started::DONE)), Err);
        }
        hub.joins.insert(join);
        Ok(None)
    }
}

/// The result of a flush that has nothing to wait for.
#[inline]
fn flush_state(endpoint: &mut Endpoint, transports: &Transports) -> Option<Result<()>> {
    let Endpoint { life, lanes, outbox, accesses, name, .. } = endpoint;
    if let Some(error) = &life.failure {
        return Some(if life.watched || life.lost_something { Err(error.clone()) } else { Ok(()) });
    }
    let reached = life.connected || !(life.watched || life.through_listener);
    let written = outbox.is_caught_up() && lanes.main.sending.is_none() && lanes.main.is_flushed(transports);
    (reached
        && written
        && accesses.are_confirmed()
        && accesses.flushes.is_empty()
        && accesses.copying.is_empty())
    .then(|| accesses.take_refusal().map_err(|error| error.about(name)))
}

fn queue_flush(endpoint: &mut Endpoint, waiter: Waiter, hub: &mut Hub) {
    endpoint.enqueue(Item::Flush(Flush { waiter, serial: endpoint.accesses.issued, refusal: None }), hub);
}

/// Numbers an access that travels as frames. These keep their order by themselves, except that the
/// target reads a long get's bytes as it sends them, so a fence has to wait for those.
#[inline]
fn begin_access(endpoint: &mut Endpoint, fences: u64, hub: &mut Hub) -> u64 {
    let fenced = std::mem::replace(&mut endpoint.accesses.fences, fences) != fences;
    if fenced && !endpoint.accesses.is_confirmed(endpoint.accesses.last_on_gpu) {
        endpoint.enqueue(Item::Confirm { serial: endpoint.accesses.last_on_gpu, guards_notice: false }, hub);
    }
    if fenced && (endpoint.accesses.long_gets > 0 || !endpoint.ready) {
        endpoint.enqueue(Item::Fence, hub);
    }
    endpoint.note_unflushed(hub);
    endpoint.accesses.issue()
}

/// Gives an access and its buffer to the link's device, if that can do it. Such an access overtakes none
/// that went as frames, and whatever is queued after it waits for it. Failover could not tell whether
/// one had taken effect, so it has none.
#[inline(always)]
fn by_device(
    endpoint: &mut Endpoint,
    hub: &mut Hub,
    transports: &mut Transports,
    (key, address, errand): (&RemoteKey, u64, Errand),
    buffer: &mut Buffer,
    fences: u64,
    token: Token,
) -> bool {
    let Endpoint { id, lanes, accesses, outbox, inbox, counters, .. } = endpoint;
    let is_free = || accesses.are_confirmed() && lanes.main.journal.is_none();
    let link = lanes.main.link.filter(|_| key.ports.is_some() && is_free());
    let Some(start) = link.and_then(|link| transports.by_device(link, key, address, errand, buffer)) else {
        return false;
    };
    let (answers, length) = match errand {
        Errand::Put => (false, 0),
        Errand::Get => (true, buffer.len()),
        Errand::Atomic(atomic) => (atomic.fetch, 0),
    };
    match errand {
        Errand::Put => counters.direct.sent(buffer.len()),
        Errand::Get => counters.direct.received(length),
        Errand::Atomic(_) => {}
    }
    let fetch =
        hub.fetches.insert((*id, Sink::new(Buffer::empty(), length, Purpose::Device { token, answers })));
    let fenced = std::mem::replace(&mut accesses.fences, fences) != fences;
    start(fetch, std::mem::replace(buffer, Buffer::empty()), fenced);
    inbox.fetching += 1;
    accesses.device_issued += 1;
    outbox.queue.pop_back_if(|item| matches!(item, Item::Device(_)));
    endpoint.enqueue(Item::Device(endpoint.accesses.device_issued), hub);
    true
}

/// Ends an access that a device has done. A refusal is reported as that of frames would be.
pub(super) fn end_by_device(endpoint: &mut Endpoint, sink: Sink, outcome: Fetched, hub: &mut Hub) {
    let Sink { purpose: Purpose::Device { token, answers }, length, buffer, .. } = sink else { return };
    drop(buffer);
    endpoint.accesses.device_done += 1;
    hub.mark(endpoint.id);
    let result = match outcome {
        Fetched::Found(tag) if answers => Ok(Outcome { tag, length }),
        Fetched::Done | Fetched::Found(_) => Ok(Outcome { tag: 0, length }),
        Fetched::Refused if answers => Err(Error::from(Denial::Unknown).about(&endpoint.name)),
        Fetched::Refused => {
            endpoint.accesses.refusal.get_or_insert(Denial::Unknown);
            Ok(Outcome { tag: 0, length })
        }
        Fetched::Failed | Fetched::Faulted | Fetched::Withdrawn => Err(peer_lost().about(&endpoint.name)),
    };
    hub.events.done(token, result);
}

/// A way into the target's memory that needs no help from the target. Where one fails, the access
/// goes as frames, and the target says why if it must.
enum Direct<'a> {
    Own(Arc<Region>),
    Mapped(&'a View),
    Kernel(&'a Transports, LinkId, &'a RemoteKey),
}

impl<'a> Direct<'a> {
    #[inline]
    fn find(
        endpoint: &Endpoint,
        key: &'a RemoteKey,
        hub: &mut Hub,
        transports: &'a Transports,
    ) -> Option<Self> {
        if endpoint.accesses.direct != key.context {
            return None;
        }
        match key.view() {
            Some(view) => Some(Self::Mapped(view)),
            None if key.context == hub.regions.context => {
                hub.region(key.extent.id).ok().cloned().map(Self::Own)
            }
            None => Some(Self::Kernel(transports, endpoint.lanes.main.link?, key)),
        }
    }

    fn put(&self, address: u64, data: &mut Buffer) -> bool {
        for_each_run(data.len(), |offset, end| {
            let address = address + offset as u64;
            data.read(offset, end, |bytes| {
                let done = match *self {
                    Self::Own(ref region) => {
                        region.write(address, bytes.len(), |room| room.copy_from_slice(bytes)).is_ok()
                    }
                    Self::Mapped(view) => view.put(address, bytes),
                    Self::Kernel(transports, link, key) => transports.put(link, key, address, bytes),
                };
                if done { bytes.len() } else { 0 }
            })
        })
    }

    fn get(&self, address: u64, buffer: &mut Buffer) -> bool {
        for_each_run(buffer.len(), |offset, end| {
            let address = address + offset as u64;
            buffer.write(offset, end, |room| {
                let done = match *self {
                    Self::Own(ref region) => {
                        region.read(address, room.len(), |bytes| room.copy_from_slice(bytes)).is_ok()
                    }
                    Self::Mapped(view) => view.get(address, room),
                    Self::Kernel(transports, link, key) => transports.get(link, key, address, room),
                };
                if done { room.len() } else { 0 }
            })
        })
    }

    fn atomic(&self, address: u64, atomic: Atomic) -> Option<u64> {
        match self {
            Self::Own(region) => region.atomic(address, atomic).ok(),
            Self::Mapped(view) => view.atomic(address, atomic),
            Self::Kernel(..) => None,
        }
    }
}

/// Calls `step` with what is left of `0..length` until that is nothing. Returns false if a step stalls.
fn for_each_run(length: usize, mut step: impl FnMut(usize, usize) -> Result<usize>) -> bool {
    let mut offset = 0;
    while offset < length {
        let Ok(count @ 1..) = step(offset, length) else { return false };
        offset += count;
    }
    true
}
