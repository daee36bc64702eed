//! The protocol between endpoints, the same on every transport. It makes no system call, reads no
//! clock and has no unsafe code.
//!
//! The caller's side is in `messages` and `access`, the peer's in `inbound`. Both only change state
//! and mark endpoints; [`Protocol::pump`] then sends what is due and ends what is over.

mod access;
#[cfg(any(test, fuzzing))]
pub(crate) mod audit;
mod budget;
mod buffering;
mod cancel;
mod closing;
mod counters;
mod credit;
mod direct;
mod endpoint;
mod event;
mod failures;
mod flush;
mod hub;
mod inbound;
mod journal;
mod lane;
mod life;
mod matching;
mod messages;
mod offers;
mod outbox;
mod parcel;
mod poll_am;
mod poll_fast;
mod rendezvous;
mod send;
mod sharing;
mod sink;
mod staging;
mod stream;
mod target;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use slotmap::SlotMap;

pub use self::counters::{Counters, Traffic};
pub(crate) use self::endpoint::Endpoint;
pub use self::event::{ActiveMessage, Event};
use self::hub::Hub;
pub(crate) use self::hub::Notice;
pub(crate) use self::life::{Life, Owner};
pub use self::matching::{Selector, Unreceived};
pub(crate) use self::messages::Manner;
pub use self::outbox::Delivery;
pub use self::parcel::{Payload, RendezvousHandle};
pub use self::poll_am::CopiedAm;
pub use self::stream::StreamRead;
pub(crate) use self::wire::{Envelope, INLINE_ACTIVE};
pub use self::wire::{INLINE_LIMIT, MAX_HEADER};
use crate::buffer::{EndpointId, Started, Token};
use crate::config::Config;
use crate::memory::Regions;
use crate::transport::Transports;
use crate::{Error, Result};

const TIDY_MILLIS: u64 = 1000;

pub(crate) struct Protocol {
    pub endpoints: SlotMap<EndpointId, Endpoint>,
    pub hub: Hub,
    /// How many fences the caller has made.
    fences: u64,
    /// The totals of the endpoints that are gone.
    retired: Counters,
    tidied_at: u64,
}

impl Protocol {
    pub fn new(config: &Config, regions: Arc<Regions>, alignment: usize) -> Self {
        Self {
            endpoints: SlotMap::default(),
            hub: Hub::new(config, regions, alignment),
            fences: 0,
            retired: Counters::default(),
            tidied_at: 0,
        }
    }

    pub fn add_endpoint(&mut self, name: String, life: Life) -> EndpointId {
        self.endpoints.insert_with_key(|id| Endpoint::new(id, name, life))
    }

    /// An endpoint that the caller has not closed. It may have failed.
    #[inline]
    pub fn endpoint(&self, id: EndpointId) -> Result<&Endpoint> {
        self.endpoints
            .get(id)
            .filter(|endpoint| endpoint.life.owner != Owner::Closed)
            .ok_or_else(closing::gone)
    }

    /// An endpoint on which the caller may start an operation.
    pub fn open_endpoint(&mut self, id: EndpointId) -> Result<(&mut Endpoint, &mut Hub)> {
        let endpoint = self.endpoints.get_mut(id).ok_or_else(closing::gone)?;
        endpoint.check_open()?;
        Ok((endpoint, &mut self.hub))
    }

    /// Likewise, if there is memory for one more.
    fn endpoint_for_operation(&mut self, id: EndpointId) -> Result<(&mut Endpoint, &mut Hub)> {
        let (endpoint, hub) = self.open_endpoint(id)?;
        let Endpoint { outbox, inbox, accesses, .. } = &*endpoint;
        let queued = outbox.queue.len().max(outbox.sources.len()).max(inbox.sinks.len() + inbox.fetching);
        hub.headroom.admit(queued.max(accesses.flushes.len()))?;
        Ok((endpoint, hub))
    }

    /// Has an endpoint pumped, after a change from outside the protocol.
    pub fn mark(&mut self, id: EndpointId) {
        self.hub.mark(id);
    }

    pub fn fail(&mut self, id: EndpointId, error: &Error) {
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.fail(error, &mut self.hub);
        }
    }

    /// Returns `None` if the close has been queued.
    pub fn close(&mut self, id: EndpointId, token: Token) -> Result<Option<Started>> {
        let endpoint = self.endpoint(id)?;
        // An endpoint that has sent nothing has nothing to wait for, least of all its connection.
        let unused = !endpoint.life.connected && !endpoint.life.accepted && endpoint.is_caught_up();
        let unused = unused && endpoint.life.failure.is_none();
        closing::close(&mut self.endpoints[id], (!unused).then_some(token), &mut self.hub);
        Ok(unused.then_some(Started::DONE))
    }

    /// This also ends a close that is under way.
    pub fn abort(&mut self, id: EndpointId) {
        let is_callers =
            |endpoint: &&mut Endpoint| endpoint.life.owner != Owner::Closed || endpoint.life.close.is_some();
        if let Some(endpoint) = self.endpoints.get_mut(id).filter(is_callers) {
            closing::abort(endpoint, &mut self.hub);
        }
    }

    /// Returns whether the endpoint has to be pumped for it.
    #[inline]
    pub fn return_loan(&mut self, id: EndpointId) -> bool {
        let Some(Endpoint { life, .. }) = self.endpoints.get_mut(id) else { return false };
        life.loans = life.loans.saturating_sub(1);
        let due = life.loans == 0 && (life.peer_closed || life.failure.is_some());
        if due {
            self.hub.mark(id);
        }
        due
    }

    #[inline(always)]
    pub fn needs_pump(&self) -> bool {
        !self.hub.dirty.is_empty()
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.needs_pump() || !self.hub.events.is_empty()
    }

    /// Pumps the marked endpoints. Returns whether the hub has notices.
    #[inline(always)]
    pub fn pump(&mut self, transports: &mut Transports) -> bool {
        self.needs_pump() && self.pump_marked(transports)
    }

    #[inline(never)]
    fn pump_marked(&mut self, transports: &mut Transports) -> bool {
        while let Some(id) = self.hub.dirty.pop() {
            if self.endpoints.get_mut(id).is_some_and(|endpoint| !endpoint.pump(&mut self.hub, transports)) {
                self.remove(id);
            }
            if !self.hub.to_repost.is_empty() {
                self.post_again();
            }
        }
        !self.hub.notices.is_empty()
    }

    fn remove(&mut self, id: EndpointId) {
        let Some(mut endpoint) = self.endpoints.remove(id) else { return };
        endpoint.stream.shut(&closing::gone(), &mut self.hub);
        self.retired.add(&endpoint.counters);
        self.hub.unflushed.remove(&id);
        if self.hub.unfenced.len() > 2 * self.endpoints.len() {
            self.hub.unfenced.retain(|&id| self.endpoints.contains_key(id));
        }
        if self.hub.readable.len() > 2 * self.endpoints.len() {
            self.hub.readable.retain(|&id| self.endpoints.contains_key(id));
        }
        self.hub.notices.push(Notice::Removed(id));
    }

    pub fn awaits_tick(&self) -> bool {
        !(self.hub.timed.is_empty() && self.hub.mapping.is_empty())
    }

    /// Whether an access or an offer waits for something that no link will tell of, and that takes microseconds.
    #[inline(always)]
    pub fn needs_polling(&self) -> bool {
        !(self.hub.buffering.is_empty() & self.hub.mapping.is_empty())
    }

    /// Looks at those again. `now` counts from any start.
    pub fn poll(&mut self, now: Duration) {
        self.hub.dirty.append(&mut self.hub.mapping);
        self.buffer_offers(now);
    }

    /// Tells the protocol the time, in milliseconds from any start.
    pub fn tick(&mut self, now: u64) {
        for &id in &self.hub.timed {
            if let Some(endpoint) = self.endpoints.get_mut(id) {
                endpoint.life.stall.tick(now);
                self.hub.dirty.push(id);
            }
        }
        if now.saturating_sub(self.tidied_at) >= TIDY_MILLIS {
            self.tidied_at = now;
            self.hub.tidy();
        }
    }

    pub fn counters(&self) -> Counters {
        let mut total = self.retired;
        self.endpoints.values().for_each(|endpoint| total.add(&endpoint.counters()));
        total.posted_receives = self.hub.posted.len() as u64;
        total.unexpected_messages =
            self.hub.unexpected.len().saturating_sub(self.hub.parcels.vanished) as u64;
        total.unexpected_bytes = self.hub.budget.held() as u64;
        total
    }
}
