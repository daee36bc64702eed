//! The caller's side of remote memory: puts, gets, atomics, fences and flushes.
//!
//! An access takes the fastest way that is open: this context's own region, a neighbour's mapped
//! memory, a kernel copy, an RDMA device, or frames. Each call returns `None` if it has queued its operation.

use std::sync::atomic::{Ordering, fence};

use super::Protocol;
use super::direct::{self, Direct};
use super::endpoint::Endpoint;
use super::failures::Coverage;
use super::flush::{Flush, Join, Waiter};
use super::hub::Hub;
use super::messages::Manner;
use super::outbox::{Deferred, Delivery, Item};
use super::sharing::GpuAccess;
use super::sink::{Purpose, Sink};
use super::wire::{Control, Envelope, INLINE_LIMIT};
use crate::buffer::{Buffer, EndpointId, Outcome, Started, Token};
use crate::memory::{Access, Atomic, Denial, RemoteKey, View};
use crate::transport::RmaOp;
use crate::transport::{Fetched, Transports, peer_lost, unmapped_buffer};
use crate::{Error, Result};

impl Protocol {
    /// The key's memory, if it is mapped here and may be used now.
    #[inline(always)]
    pub fn view<'a>(&self, id: EndpointId, key: &'a RemoteKey) -> Option<&'a View> {
        (self.endpoints.get(id)?.accesses.direct == key.context).then(|| key.view())?
    }

    /// Whether the key's region is a neighbour's, or may turn out to be.
    pub fn may_be_neighbour(&self, id: EndpointId, key: &RemoteKey) -> bool {
        self.endpoints
            .get(id)
            .is_some_and(|endpoint| endpoint.accesses.neighbour == key.context || !endpoint.life.connected)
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
        let (endpoint, hub) = self.endpoint_for_operation(id)?;
        let length = data.len();
        key.extent.locate(address, length, Access::WriteOnly)?;
        if notice.is_none()
            && by_device(endpoint, hub, transports, (key, address, RmaOp::Put), &mut data, fences, token)
        {
            return Ok(None);
        }
        if key.gpu.is_some() || data.is_on_gpu() {
            let serial = begin_gpu_access(endpoint, hub);
            GpuAccess { key, address, buffer: data, serial, token }.put(endpoint, notice, hub);
            return Ok(None);
        }
        let is_deferred = direct::may_open_later(endpoint, key, transports);
        let direct = Direct::find(endpoint, key, hub, transports);
        let done = direct.and_then(|direct| direct.put(address, &mut data)).transpose()?.is_some();
        let envelope = Envelope::Put { region: key.extent.id, address };
        if done {
            endpoint.counters.direct.sent(length);
        } else {
            let serial = begin_access(endpoint, is_deferred, hub);
            let bytes = data.as_slice().filter(|_| notice.is_none() && !is_deferred);
            if let Some(started) = bytes
                .and_then(|bytes| self.send_inline(transports, id, envelope, &[], bytes, Manner::Soon(token)))
            {
                return Ok(Some(started));
            }
            let (endpoint, token) = (&mut self.endpoints[id], notice.is_none().then_some(token));
            let source = endpoint.outbox.add_source(data, token).source;
            let frames =
                Item::Message { envelope, header: Box::default(), source, delivery: Delivery::Eager };
            endpoint.enqueue(token, defer_if(is_deferred, serial, key, frames), &mut self.hub);
        }
        let Some(tag) = notice else { return Ok(done.then_some(Started::DONE)) };
        let endpoint = &mut self.endpoints[id];
        endpoint.queue_message(
            Envelope::Notice(tag),
            &[],
            Buffer::empty(),
            Delivery::Eager,
            token,
            &mut self.hub,
        );
        Ok(None)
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
        let (endpoint, hub) = self.endpoint_for_operation(id)?;
        let length = buffer.len();
        key.extent.locate(address, length, Access::ReadOnly)?;
        if by_device(endpoint, hub, transports, (key, address, RmaOp::Get), &mut buffer, fences, token) {
            return Ok(None);
        }
        if key.gpu.is_some() || buffer.is_on_gpu() {
            let serial = begin_gpu_access(endpoint, hub);
            GpuAccess { key, address, buffer, serial, token }.get(endpoint, hub);
            return Ok(None);
        }
        let is_deferred = direct::may_open_later(endpoint, key, transports);
        if let Some(result) =
            Direct::find(endpoint, key, hub, transports).and_then(|direct| direct.get(address, &mut buffer))
        {
            result?;
            endpoint.counters.direct.received(length);
            return buffer.finish().map(|()| Some(Started::Done(Outcome { tag: 0, length })));
        }
        let serial = begin_access(endpoint, is_deferred, hub);
        if length > INLINE_LIMIT {
            note_unfenced(endpoint, hub);
        }
        let sink =
            endpoint.inbox.sinks.insert(Sink::new(buffer, length, Purpose::Answer { token, serial })) as u64;
        let frames = Item::Access {
            request: Control::Get { sink, region: key.extent.id, address, length },
            token: None,
        };
        endpoint.enqueue(Some(token), defer_if(is_deferred, serial, key, frames), hub);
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
        let (endpoint, hub) = self.endpoint_for_operation(id)?;
        atomic.locate(&key.extent, address)?;
        if key.gpu.is_some() {
            return Err(Denial::OnGpu.into());
        }
        // The kernel copies, but does no atomics.
        let is_deferred =
            (key.mappable || !endpoint.life.connected) && direct::may_open_later(endpoint, key, transports);
        if let Some(old) =
            Direct::find(endpoint, key, hub, transports).and_then(|direct| direct.atomic(address, atomic))
        {
            return Ok(Some(Started::Done(Outcome { tag: old, length: 0 })));
        }
        let op = (key, address, RmaOp::Atomic(atomic));
        if by_device(endpoint, hub, transports, op, &mut Buffer::empty(), fences, token) {
            return Ok(None);
        }
        let serial = begin_access(endpoint, is_deferred, hub);
        let sink = atomic.fetch.then(|| {
            endpoint.inbox.sinks.insert(Sink::new(Buffer::empty(), 0, Purpose::Answer { token, serial }))
        });
        let request =
            Control::Atomic { sink: sink.unwrap_or(0) as u64, region: key.extent.id, address, atomic };
        if atomic.fetch && endpoint.ready && !is_deferred && endpoint.send_request(request, transports) {
            return Ok(Some(Started::Pending));
        }
        let frames = Item::Access { request, token: (!atomic.fetch).then_some(token) };
        endpoint.enqueue(Some(token), defer_if(is_deferred, serial, key, frames), hub);
        Ok(None)
    }

    /// Frames keep their order by themselves, with two exceptions: the target reads a long get's bytes as it sends
    /// them, and a GPU copies later than it is asked to. Whatever follows the fence queues behind those.
    pub fn fence(&mut self) {
        fence(Ordering::SeqCst);
        self.fences += 1;
        while let Some(id) = self.hub.unfenced.pop() {
            let Some(endpoint) = self.endpoints.get_mut(id) else { continue };
            let accesses = &mut endpoint.accesses;
            accesses.unfenced = false;
            let (on_gpu, is_confirmed) = (accesses.last_on_gpu, accesses.is_confirmed(accesses.last_on_gpu));
            if endpoint.life.failure.is_some() || (accesses.are_confirmed() && accesses.copying.is_empty()) {
                continue;
            }
            if !is_confirmed {
                endpoint.enqueue(None, Item::Confirm { serial: on_gpu, guards_notice: false }, &mut self.hub);
            }
            endpoint.enqueue(None, Item::Fence, &mut self.hub);
        }
    }

    /// How many accesses the endpoint has numbered.
    pub fn access_count(&self, id: EndpointId) -> u64 {
        self.endpoints.get(id).map_or(0, |endpoint| endpoint.accesses.issued)
    }

    /// With `after`, only the failures of accesses with higher numbers are reported.
    #[inline]
    pub fn flush(
        &mut self,
        transports: &Transports,
        id: EndpointId,
        after: Option<u64>,
        token: Token,
    ) -> Result<Option<Started>> {
        fence(Ordering::SeqCst);
        self.endpoint(id)?;
        let endpoint = &mut self.endpoints[id];
        if endpoint.life.watched {
            ask_if_hung_up(endpoint, transports);
        }
        let mut coverage = endpoint.accesses.failures.cover(endpoint.accesses.issued);
        coverage.after = after.unwrap_or(coverage.after);
        match flush_state(endpoint, coverage, transports) {
            Some(result) => result.map(|()| Some(Started::DONE)),
            None => {
                self.hub.headroom.admit(endpoint.outbox.queue.len() + endpoint.accesses.flushes.len())?;
                endpoint.enqueue(
                    Some(token),
                    Item::Flush(Flush { waiter: Waiter::Caller(token), coverage }),
                    &mut self.hub,
                );
                Ok(None)
            }
        }
    }

    pub fn flush_all(&mut self, transports: &Transports, token: Token) -> Result<Option<Started>> {
        fence(Ordering::SeqCst);
        let Self { endpoints, hub, .. } = self;
        hub.headroom.admit(hub.joins.len())?;
        let (mut join, index) = (Join { token, left: 0, error: None }, hub.joins.vacant_key());
        let mut unflushed = std::mem::take(&mut hub.unflushed);
        unflushed.retain(|&id| {
            let Some(endpoint) = endpoints.get_mut(id) else { return false };
            if endpoint.life.watched && !endpoint.lanes.main.has_delivered_data(transports) {
                ask_if_hung_up(endpoint, transports);
            }
            let coverage = endpoint.accesses.failures.cover(endpoint.accesses.issued);
            let result = match &endpoint.life.failure {
                Some(error) if endpoint.life.concerns_worker => Some(Err(error.clone())),
                // The failure of an endpoint is its own business, unless something was lost with it.
                Some(_) => Some(endpoint.accesses.failures.report(coverage)),
                None => flush_state(endpoint, coverage, transports),
            };
            let Some(result) = result else {
                join.left += 1;
                endpoint.enqueue(None, Item::Flush(Flush { waiter: Waiter::Worker(index), coverage }), hub);
                return true;
            };
            join.error = join.error.take().or(result.err());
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

/// A peer may have died since the last progress call, and writing to its link succeeds all the same. So a flush
/// that needs no answer looks at the link. If that has ended, the flush asks for one after all: it then fails with
/// the endpoint, or in failover mode succeeds over the next link.
#[inline]
fn ask_if_hung_up(endpoint: &mut Endpoint, transports: &Transports) {
    let Endpoint { life, lanes, accesses, .. } = endpoint;
    if life.connected
        && life.failure.is_none()
        && accesses.are_confirmed()
        && lanes.main.link.is_none_or(|link| transports.has_hung_up(link))
    {
        accesses.last_as_frames = accesses.issue();
    }
}

/// The result of a flush that has nothing to wait for.
#[inline]
fn flush_state(endpoint: &mut Endpoint, coverage: Coverage, transports: &Transports) -> Option<Result<()>> {
    let Endpoint { life, lanes, outbox, accesses, .. } = endpoint;
    let is_over = match &life.failure {
        Some(error) if life.watched || life.lost_operations => return Some(Err(error.clone())),
        Some(_) => true,
        None => {
            let reached = life.connected || !(life.watched || life.through_listener);
            let written =
                outbox.is_caught_up() && lanes.main.sending.is_none() && lanes.main.is_flushed(transports);
            reached
                && written
                && accesses.are_confirmed()
                && accesses.flushes.is_empty()
                && accesses.copying.is_empty()
        }
    };
    is_over.then(|| accesses.failures.report(coverage))
}

/// Numbers an access that is not over when its call returns.
#[inline]
fn begin_access(endpoint: &mut Endpoint, is_deferred: bool, hub: &mut Hub) -> u64 {
    endpoint.note_unflushed(hub);
    let accesses = &mut endpoint.accesses;
    let serial = accesses.issue();
    if is_deferred {
        accesses.deferred += 1;
    } else {
        accesses.last_as_frames = serial;
    }
    serial
}

fn begin_gpu_access(endpoint: &mut Endpoint, hub: &mut Hub) -> u64 {
    note_unfenced(endpoint, hub);
    begin_access(endpoint, false, hub)
}

fn note_unfenced(endpoint: &mut Endpoint, hub: &mut Hub) {
    if !std::mem::replace(&mut endpoint.accesses.unfenced, true) {
        hub.unfenced.push(endpoint.id);
    }
}

fn defer_if(is_deferred: bool, serial: u64, key: &RemoteKey, frames: Item) -> Item {
    if is_deferred { Item::Deferred(Box::new(Deferred { serial, key: key.clone(), frames })) } else { frames }
}

/// Gives an access and its buffer to the link's device, if that can do it. Such an access overtakes none
/// that went as frames, and whatever is queued after it waits for it. Failover could not tell whether
/// one had taken effect, so it has none.
#[inline(always)]
fn by_device(
    endpoint: &mut Endpoint,
    hub: &mut Hub,
    transports: &mut Transports,
    (key, address, op): (&RemoteKey, u64, RmaOp),
    buffer: &mut Buffer,
    fences: u64,
    token: Token,
) -> bool {
    let Endpoint { id, lanes, accesses, outbox, inbox, counters, .. } = endpoint;
    let is_free = || accesses.are_confirmed() && lanes.main.journal.is_none();
    let link = lanes.main.link.filter(|_| key.ports.is_some() && is_free());
    let Some(start) = link.and_then(|link| transports.by_device(link, key, address, op, buffer)) else {
        return false;
    };
    let (answers, length) = match op {
        RmaOp::Put => (false, 0),
        RmaOp::Get => (true, buffer.len()),
        RmaOp::Atomic(atomic) => (atomic.fetch, 0),
    };
    match op {
        RmaOp::Put => counters.direct.sent(buffer.len()),
        RmaOp::Get => counters.direct.received(length),
        RmaOp::Atomic(_) => {}
    }
    // The number is only for flushes to find its failure by. The target has nothing to confirm.
    let serial = accesses.issue();
    accesses.confirm(serial);
    let fetch = hub
        .fetches
        .insert((*id, Sink::new(Buffer::empty(), length, Purpose::Device { token, serial, answers })));
    let fenced = std::mem::replace(&mut accesses.fences, fences) != fences;
    start(fetch, std::mem::replace(buffer, Buffer::empty()), fenced);
    inbox.fetching += 1;
    accesses.device_issued += 1;
    match outbox.queue.back_mut() {
        Some(Item::Device(count)) => *count = accesses.device_issued,
        _ => endpoint.enqueue(None, Item::Device(endpoint.accesses.device_issued), hub),
    }
    true
}

/// Ends an access that a device has done. A refusal is reported as that of frames would be.
pub(super) fn end_by_device(endpoint: &mut Endpoint, sink: Sink, outcome: Fetched, hub: &mut Hub) {
    let Sink { purpose: Purpose::Device { token, serial, answers }, length, buffer, .. } = sink else {
        return;
    };
    drop(buffer);
    endpoint.accesses.device_done += 1;
    hub.mark(endpoint.id);
    let result = match outcome {
        Fetched::Found(tag) if answers => Ok(Outcome { tag, length }),
        Fetched::Done | Fetched::Found(_) => Ok(Outcome { tag: 0, length }),
        Fetched::Refused if answers => Err(Error::from(Denial::Unknown).about(&endpoint.name)),
        Fetched::Refused => {
            endpoint.accesses.failures.note(
                serial,
                Error::from(Denial::Unknown).about(&endpoint.name),
                false,
            );
            Ok(Outcome { tag: 0, length })
        }
        Fetched::Faulted => Err(unmapped_buffer()),
        Fetched::Failed | Fetched::Withdrawn => Err(peer_lost().about(&endpoint.name)),
    };
    endpoint.end_access(token, serial, Buffer::empty(), result, hub);
}
