//! The protocols between endpoints, the same on every transport. They make no system call, read no clock and are
//! safe code.
//!
//! Each of `tag`, `am`, `stream`, `rma`, `rndv`, `credit` and `close` has its own state, the calls that start its
//! operations, the handlers of its frames, and its fast path. Calls and handlers only change state and *schedule*
//! their endpoint. [`Protocol::advance`] then transmits what is due and completes what is over.

mod am;
#[cfg(any(test, fuzzing))]
pub(crate) mod audit;
mod cancel;
mod close;
mod counters;
mod credit;
mod device;
mod endpoint;
mod event;
mod inbox;
mod lane;
mod outbox;
mod receive;
mod rma;
mod rndv;
mod set_aside;
mod state;
mod status;
mod stream;
mod tag;
mod transmit;
mod wire;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use slotmap::SlotMap;

pub use self::am::{ActiveMessage, CopiedAm};
pub use self::counters::{Counters, Traffic};
pub(crate) use self::endpoint::Endpoint;
use self::endpoint::EndpointIo;
pub use self::event::Event;
pub(crate) use self::event::{Events, LinkEvent};
pub use self::outbox::Delivery;
pub(crate) use self::rma::{Group, RemoteAddress};
pub(crate) use self::rndv::Policy as RendezvousPolicy;
pub use self::rndv::{Payload, RendezvousHandle};
pub(crate) use self::state::{Origin, Owner, Role};
pub use self::status::{Awaited, EndpointQueues, Entry, Queue};
pub use self::stream::StreamRead;
pub use self::tag::{Selector, Unreceived, WholeMessage};
pub(crate) use self::transmit::InlineSend;
pub(crate) use self::wire::{Envelope, INLINE_ACTIVE};
pub use self::wire::{INLINE_LIMIT, MAX_HEADER};
use self::worker::{Common, WorkerState};
use crate::buffer::EndpointId;
use crate::config::Config;
use crate::memory::Regions;
use crate::transport::Transports;
use crate::{Error, Result};

/// How often memory that a backlog needed is given back.
const TRIM_MILLIS: u64 = 1000;

/// One worker's protocol state.
pub(crate) struct Protocol {
    pub endpoints: SlotMap<EndpointId, Endpoint>,
    pub worker: WorkerState,
    /// The totals of the endpoints that are gone, and of the progress thread.
    pub retired: Counters,
    retired_by_transport: BTreeMap<&'static str, u64>,
    trimmed_at: u64,
}

impl Protocol {
    pub fn new(config: &Config, regions: Arc<Regions>, am_alignment: usize) -> Self {
        Self {
            endpoints: SlotMap::default(),
            worker: WorkerState::new(config, regions, am_alignment),
            retired: Counters::default(),
            retired_by_transport: BTreeMap::new(),
            trimmed_at: 0,
        }
    }

    #[inline]
    pub fn events(&mut self) -> &mut Events {
        &mut self.worker.common.events
    }

    pub fn add_endpoint(&mut self, name: String, role: Role) -> EndpointId {
        self.endpoints.insert_with_key(|id| Endpoint::new(id, name, role))
    }

    /// An endpoint that the program has not closed. It may have failed.
    #[inline]
    pub fn endpoint(&self, id: EndpointId) -> Result<&Endpoint> {
        self.endpoints.get(id).filter(|endpoint| endpoint.role.owner != Owner::Closed).ok_or_else(close::gone)
    }

    /// An endpoint on which the program may start an operation.
    pub fn open_endpoint(&mut self, id: EndpointId) -> Result<&mut Endpoint> {
        let endpoint = self.endpoints.get_mut(id).ok_or_else(close::gone)?;
        endpoint.check_open().map(|()| endpoint)
    }

    /// Likewise, if there is memory for one more operation in its queues.
    fn begin_operation<'a>(
        &'a mut self,
        id: EndpointId,
        transports: &'a mut Transports,
    ) -> Result<EndpointIo<'a>> {
        self.finish_batch(transports);
        let endpoint = self.endpoints.get_mut(id).ok_or_else(close::gone)?;
        endpoint.check_open()?;
        self.worker.common.headroom.admit(endpoint.longest_queue())?;
        Ok(EndpointIo { endpoint, worker: &mut self.worker, transports })
    }

    /// Has an endpoint advanced, after a change from outside the protocol.
    pub fn schedule(&mut self, id: EndpointId) {
        self.worker.common.schedule(id);
    }

    pub fn fail(&mut self, id: EndpointId, error: &Error) {
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.fail(error, &mut self.worker.common);
        }
    }

    /// Keeps an endpoint that the peer has opened, as an active message's reference does, and ends the program's sleep.
    pub fn announce(&mut self, id: EndpointId) {
        self.endpoints[id].reply_refs += 1;
        self.events().push(Event::Alarm);
    }

    /// Gives the program an endpoint that the peer opened.
    pub fn hand_over(&mut self, id: EndpointId, watched: bool) {
        let (endpoint, events) = (&mut self.endpoints[id], &mut self.worker.common.events);
        (endpoint.role.owner, endpoint.role.watched) = (Owner::Program, watched);
        endpoint.stream.list_if_readable(id, events);
        // One that active messages refer to has had its failure reported already.
        if let Some(error) = endpoint.state.error().filter(|_| endpoint.reply_refs == 0) {
            events.push(Event::Failed(id, error.clone()));
        }
    }

    #[inline]
    pub fn has_scheduled(&self) -> bool {
        !self.worker.common.scheduled.is_empty()
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_scheduled() || !self.worker.common.events.is_empty()
    }

    /// Advances the scheduled endpoints. Returns whether there are [link events](WorkerState::link_events).
    #[inline]
    pub fn advance(&mut self, transports: &mut Transports) -> bool {
        self.has_scheduled() && self.advance_scheduled(transports)
    }

    #[inline(never)]
    fn advance_scheduled(&mut self, transports: &mut Transports) -> bool {
        while let Some(id) = self.worker.common.scheduled.pop() {
            let Some(endpoint) = self.endpoints.get_mut(id) else { continue };
            if !(EndpointIo { endpoint, worker: &mut self.worker, transports }).advance() {
                self.remove(id);
            }
            if self.worker.tags.has_receives_to_repost() {
                self.repost_receives();
            }
        }
        !self.worker.link_events.is_empty()
    }

    fn remove(&mut self, id: EndpointId) {
        let Some(mut endpoint) = self.endpoints.remove(id) else { return };
        let Self { endpoints, worker, .. } = self;
        endpoint.stream.shut_down(&close::gone(), &mut worker.common);
        self.retired.add(&endpoint.counters);
        add_bytes(&mut self.retired_by_transport, &endpoint);
        worker.rma.unflushed.remove(&id);
        // A search at each removal would be quadratic, so these are swept once half may be stale.
        if worker.rma.unfenced.len().max(worker.common.events.readable.len()) > 2 * endpoints.len() {
            worker.rma.unfenced.retain(|&id| endpoints.contains_key(id));
            worker.common.events.readable.retain(|&id| endpoints.contains_key(id));
        }
        worker.link_events.push(LinkEvent::Removed(id));
    }

    /// Whether a sleeping worker must be woken by a timer, since no link will tell of what it waits for.
    pub fn awaits_tick(&self) -> bool {
        let WorkerState { closing, rma, common, .. } = &self.worker;
        !closing.is_empty() || !rma.awaiting_mapping.is_empty() || common.budget.is_short_of_memory()
    }

    /// Whether something waits that no link will tell of, and that takes microseconds: an access for its mapping or
    /// for others to join it, an RTS for its receive, or a compound operation to hear of its parts.
    #[inline]
    pub fn needs_polling(&self) -> bool {
        self.has_work_for_next_poll() | !self.worker.rma.awaiting_mapping.is_empty()
    }

    /// Whether that is something which a worker must not sleep on.
    #[inline]
    pub fn has_work_for_next_poll(&self) -> bool {
        self.worker.rndv.has_timers()
            | !self.worker.rma.batch.is_empty()
            | !self.worker.common.events.parts.is_empty()
    }

    /// Looks at what [`Protocol::needs_polling`] waits for. `now` counts from any start.
    pub fn poll(&mut self, transports: &mut Transports, now: Duration) {
        self.finish_batch(transports);
        self.finish_parts();
        self.worker.common.scheduled.append(&mut self.worker.rma.awaiting_mapping);
        self.buffer_unmatched(now);
    }

    /// Tells the protocol the time, in milliseconds from any start.
    pub fn tick(&mut self, now: u64) {
        self.set_time(now);
        for &id in &self.worker.closing {
            if let Some(endpoint) = self.endpoints.get_mut(id) {
                endpoint.close.tick(now);
                self.worker.common.schedule(id);
            }
        }
        if now.saturating_sub(self.trimmed_at) >= TRIM_MILLIS {
            self.trimmed_at = now;
            self.worker.trim();
        }
    }

    /// Sets only the time from which the ages of new operations count.
    pub fn set_time(&mut self, now: u64) {
        self.worker.common.now = now;
        self.worker.tags.posted.set_time(now);
    }

    /// What the worker has [carried](Endpoint::bytes_carried) by each transport that it has used.
    pub fn bytes_by_transport(&self) -> BTreeMap<String, u64> {
        let mut bytes = self.retired_by_transport.clone();
        self.endpoints.values().for_each(|endpoint| add_bytes(&mut bytes, endpoint));
        bytes.into_iter().map(|(transport, bytes)| (transport.to_owned(), bytes)).collect()
    }

    pub fn counters(&self) -> Counters {
        let WorkerState { tags, rndv, common, .. } = &self.worker;
        let mut total = self.retired;
        self.endpoints.values().for_each(|endpoint| total.add(&endpoint.counters()));
        total.posted_receives = tags.posted.len() as u64;
        total.unexpected_messages = tags.unexpected.len().saturating_sub(rndv.withdrawn) as u64;
        total.unexpected_bytes = common.budget.held() as u64;
        total
    }
}

fn add_bytes(totals: &mut BTreeMap<&'static str, u64>, endpoint: &Endpoint) {
    if let Some(bytes) = endpoint.bytes_carried() {
        *totals.entry(endpoint.transport).or_default() += bytes;
    }
}
