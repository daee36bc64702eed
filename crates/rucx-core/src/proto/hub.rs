//! The state that all of a worker's endpoints share, and the matching of messages with receives.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashSet;
use slab::Slab;
use slotmap::SlotMap;

use super::budget::Budget;
use super::event::{ActiveMessage, Event, Events};
use super::flush::Join;
use super::matching::{Gaps, Posted, Receive, Selector, Spot, Unexpected, Unreceived};
use super::parcel::{Loss, Payload, RendezvousState, RendezvousTable};
use super::sink::Sink;
use super::staging::Copies;
use crate::buffer::{EndpointId, Headroom, Outcome, Pool};
use crate::config::Config;
use crate::memory::{Denial, Region, Regions};
use crate::transport::FetchId;
use crate::{Error, Result};

/// Something that the protocol needs of the code that makes connections.
pub(crate) enum Notice {
    /// Large messages have begun to flow.
    WantsRails(EndpointId),
    /// In failover mode, a lane needs a new link.
    LaneLost(EndpointId, u8, Error),
    /// The endpoint will never need a link again.
    Ended(EndpointId),
    Removed(EndpointId),
}

pub(crate) struct Hub {
    pub posted: Posted,
    pub unexpected: Unexpected,
    gaps: Gaps,
    pub events: Events,
    pub pool: Pool,
    pub budget: Budget,
    pub(super) headroom: Headroom,
    pub notices: Vec<Notice>,
    pub copies: Copies,
    /// Neighbours may copy between their GPUs' memory and ours.
    pub(super) shares_gpus: bool,
    pub(super) parcels: RendezvousTable,
    /// The sinks whose buffers a transport is fetching into. They outlive their endpoints.
    pub(super) fetches: SlotMap<FetchId, (EndpointId, Sink)>,
    pub(super) joins: Slab<Join>,
    /// Receives whose messages were withdrawn after the match, until the pump posts them again.
    pub(super) to_repost: Vec<Receive>,
    /// The endpoints whose streams have had bytes added since they were last named.
    pub(super) readable: VecDeque<EndpointId>,
    /// The endpoints that have something to do, some perhaps twice.
    pub(super) dirty: Vec<EndpointId>,
    /// The endpoints that are waiting for time to pass.
    pub(super) timed: HashSet<EndpointId>,
    /// The endpoints that a flush of the worker has to look at.
    pub(super) unflushed: HashSet<EndpointId>,
    /// The endpoints with accesses that later messages could overtake.
    pub(super) unfenced: Vec<EndpointId>,
    /// The endpoints with offers that are taken in unless their receives come soon.
    pub(super) buffering: Vec<EndpointId>,
    /// The endpoints whose next access waits for a neighbour's service thread to open its region.
    pub(super) mapping: Vec<EndpointId>,
    pub(super) alignment: usize,
    pub(super) regions: Arc<Regions>,
    last_region: Option<Arc<Region>>,
}

impl Hub {
    pub(super) fn new(config: &Config, regions: Arc<Regions>, alignment: usize) -> Self {
        Self {
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            gaps: Gaps::default(),
            events: Events::default(),
            pool: Pool::default(),
            budget: Budget::new(config.max_unexpected),
            headroom: Headroom::default(),
            notices: Vec::new(),
            copies: Copies::default(),
            shares_gpus: config.shares_device_memory(),
            parcels: RendezvousTable::default(),
            fetches: SlotMap::default(),
            joins: Slab::new(),
            to_repost: Vec::new(),
            readable: VecDeque::new(),
            dirty: Vec::new(),
            timed: HashSet::default(),
            unflushed: HashSet::default(),
            unfenced: Vec::new(),
            buffering: Vec::new(),
            mapping: Vec::new(),
            alignment,
            regions,
            last_region: None,
        }
    }

    /// Has an endpoint pumped before the present call returns.
    #[inline]
    pub(super) fn mark(&mut self, endpoint: EndpointId) {
        if self.dirty.last() != Some(&endpoint) {
            self.dirty.push(endpoint);
        }
    }

    /// Takes memory off the budget, and feeds the senders that were starved for it.
    #[inline]
    pub fn release(&mut self, bytes: usize) {
        self.budget.release(bytes, &mut self.dirty);
    }

    /// Likewise, the memory of an active message.
    #[inline]
    pub fn release_active(&mut self, bytes: usize) {
        self.budget.release_active(bytes, &mut self.dirty);
    }

    /// Queues an active message. It counts against the budget until the caller takes it, since another worker's
    /// blocking call may go on making progress for this one.
    #[inline(always)]
    pub(super) fn push_active(&mut self, message: ActiveMessage) {
        self.budget.hold_active(message.block.footprint());
        self.events.push(Event::Active(message));
    }

    /// Delivers a tagged message whose bytes are at hand.
    #[inline(always)]
    pub(super) fn deliver(&mut self, from: EndpointId, tag: u64, bytes: &[u8]) -> Result<()> {
        if let Some(oldest) = self.posted.oldest().first_mut()
            && let Some(outcome) = oldest.fill(tag, from, bytes)
        {
            self.events.succeeded(oldest.token, outcome);
            self.posted.forget(1);
            return Ok(());
        }
        self.match_or_keep(from, tag, bytes)
    }

    #[inline(never)]
    fn match_or_keep(&mut self, from: EndpointId, tag: u64, bytes: &[u8]) -> Result<()> {
        if let Some(Receive { buffer, token, .. }) = self.posted.take(tag, from) {
            self.fill_and_report(token, buffer, tag, bytes);
            return Ok(());
        }
        let block = self.pool.copy_of(bytes)?;
        self.budget.hold(block.footprint());
        self.announce(Unreceived { tag, from, payload: Payload::Here(block) });
        Ok(())
    }

    #[inline]
    pub(super) fn announce(&mut self, message: Unreceived) {
        self.unexpected.push(message);
        self.events.arrived();
    }

    /// The oldest waiting message that `selector` matches.
    #[inline]
    pub(super) fn find(&mut self, selector: Selector) -> Option<Spot> {
        loop {
            let spot = self.unexpected.find(selector)?;
            if !self.parcels.has_vanished(&self.unexpected.get(spot).payload) {
                return Some(spot);
            }
            self.unexpected.remove(spot);
            self.parcels.vanished = self.parcels.vanished.saturating_sub(1);
        }
    }

    pub fn probe(&mut self, selector: Selector) -> Option<Outcome> {
        let spot = self.find(selector)?;
        let message = self.unexpected.get(spot);
        Some(Outcome { tag: message.tag, length: message.len() })
    }

    #[inline]
    pub fn claim(&mut self, selector: Selector) -> Option<Unreceived> {
        let spot = self.find(selector)?;
        let message = self.unexpected.remove(spot)?;
        match &message.payload {
            Payload::Here(block) => self.release(block.footprint()),
            Payload::Coming(parcel) => self.parcels.claim(parcel),
        }
        Some(if self.gaps.is_empty() { message } else { self.void_if_past_gap(message) })
    }

    #[cold]
    fn void_if_past_gap(&mut self, message: Unreceived) -> Unreceived {
        let Some(error) = self.gaps.before(message.from, message.tag) else { return message };
        let lost = RendezvousState::Lost(Loss::WithSender(message.from, error.clone()));
        let length = message.len();
        if let Payload::Coming(parcel) = &message.payload {
            match self.parcels.entries.get(parcel.id).map(|entry| &entry.whereabouts) {
                Some(RendezvousState::Here(block)) => self.release(block.footprint()),
                // A copy that is under way finds its parcel gone.
                Some(RendezvousState::Arriving(_)) => {}
                _ => return message,
            }
            self.parcels.entries.remove(parcel.id);
        }
        Unreceived { payload: Payload::Coming(self.parcels.add(length, lost, true)), ..message }
    }

    /// The error for whoever took a lost message with this selector.
    #[cold]
    pub(super) fn report_loss(&mut self, selector: Selector, loss: &Loss) -> Error {
        if let Loss::WithSender(from, error) = loss {
            self.gaps.note(*from, selector, error);
        }
        loss.error()
    }

    #[cold]
    pub(super) fn fail_receive(&mut self, receive: Receive, loss: &Loss) {
        let error = self.report_loss(receive.selector, loss);
        self.end(receive.token, receive.buffer, Err(error));
    }

    pub(super) fn region(&mut self, id: u64) -> Result<&Arc<Region>, Denial> {
        if self.last_region.as_ref().is_none_or(|region| region.extent.id != id) {
            self.last_region = self.regions.find(id);
        }
        self.last_region.as_ref().filter(|region| region.is_open()).ok_or(Denial::Unknown)
    }

    /// Gives back memory that nothing needs any more.
    pub(super) fn tidy(&mut self) {
        self.last_region = None;
        if self.parcels.vanished * 2 > self.unexpected.len() {
            self.unexpected.retain(|message| !self.parcels.has_vanished(&message.payload));
            self.parcels.vanished = 0;
        }
        self.gaps.tidy(&self.unexpected);
        self.budget.tidy();
        self.posted.tidy();
        self.unexpected.tidy();
        self.events.tidy();
    }
}
