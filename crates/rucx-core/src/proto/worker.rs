//! The state that a worker's endpoints share: each protocol's own part, and what all of them need.

use std::sync::Arc;

use foldhash::HashSet;
use slotmap::SlotMap;

use super::credit::Budget;
use super::device::DeviceCopies;
use super::inbox::Sink;
use super::set_aside::SetAside;
use super::{Events, LinkEvent, rma, rndv, tag};
use crate::Result;
use crate::buffer::{Block, Buffer, EndpointId, Headroom, Outcome, Pool, Started, Token};
use crate::config::Config;
use crate::memory::Regions;
use crate::transport::FetchId;

pub(crate) struct WorkerState {
    pub common: Common,
    pub tags: tag::Matcher,
    pub(super) rndv: rndv::Table,
    pub(super) rma: rma::WorkerRma,
    /// Active messages' data starts at a multiple of this.
    pub(super) am_alignment: usize,
    /// The endpoints whose close depends on the clock.
    pub(super) closing: HashSet<EndpointId>,
    /// The sinks whose buffers a link or a device has. They outlive their endpoints.
    pub(super) fetches: SlotMap<FetchId, (EndpointId, Sink)>,
    /// What the code that makes connections has yet to hear.
    pub link_events: Vec<LinkEvent>,
}

impl WorkerState {
    pub(super) fn new(config: &Config, regions: Arc<Regions>, am_alignment: usize) -> Self {
        Self {
            common: Common {
                events: Events::default(),
                pool: Pool::default(),
                budget: Budget::new(config.max_unexpected),
                headroom: Headroom::default(),
                copies: DeviceCopies::new(config.shares_device_memory().then(|| regions.clone())),
                set_aside: SetAside::default(),
                bytes_moved: 0,
                now: 0,
                scheduled: Vec::new(),
            },
            tags: tag::Matcher::default(),
            rndv: rndv::Table::default(),
            rma: rma::WorkerRma::new(regions),
            am_alignment,
            closing: HashSet::default(),
            fetches: SlotMap::default(),
            link_events: Vec::new(),
        }
    }

    /// Gives back memory that nothing needs any more.
    pub(super) fn trim(&mut self) {
        self.rma.regions.trim();
        self.tags.trim(&mut self.rndv);
        self.common.budget.trim(&mut self.common.scheduled);
        self.common.events.trim();
    }
}

/// What every protocol needs: memory for what arrives, and the means to complete an operation.
pub(crate) struct Common {
    pub events: Events,
    pub pool: Pool,
    pub budget: Budget,
    pub(super) headroom: Headroom,
    pub copies: DeviceCopies,
    pub set_aside: SetAside,
    /// Counts what the general paths take from links and give to them. Only its changes mean anything.
    pub bytes_moved: u64,
    /// The time of the last tick, in milliseconds.
    pub(super) now: u64,
    /// The endpoints that have something to do, some perhaps twice.
    pub(super) scheduled: Vec<EndpointId>,
}

impl Common {
    /// Has an endpoint advanced before the present call returns.
    #[inline]
    pub(super) fn schedule(&mut self, endpoint: EndpointId) {
        if self.scheduled.last() != Some(&endpoint) {
            self.scheduled.push(endpoint);
        }
    }

    /// A block for data that the program has not asked for. It counts against the budget until it is released.
    #[inline]
    pub(super) fn take_unexpected(&mut self, length: usize) -> Result<Block> {
        let block = self.pool.take(length)?;
        self.budget.hold(block.footprint());
        Ok(block)
    }

    #[inline]
    pub(super) fn copy_unexpected(&mut self, bytes: &[u8]) -> Result<Block> {
        self.pool.copy_of(bytes).inspect(|block| self.budget.hold(block.footprint()))
    }

    /// Takes such a block off the budget, and schedules the senders that waited for its room.
    #[inline]
    pub(super) fn release(&mut self, block: &Block) {
        self.budget.release(block.footprint(), &mut self.scheduled);
    }

    /// Likewise, that many bytes of active messages.
    #[inline]
    pub fn release_active(&mut self, bytes: usize) {
        self.budget.release_active(bytes, &mut self.scheduled);
    }

    /// Receives a whole message that is at hand.
    #[inline(always)]
    pub fn fill(&mut self, token: Token, buffer: Buffer, tag: u64, bytes: &[u8]) -> Result<Started> {
        if buffer.as_slice().is_some() {
            return buffer.fill(tag, bytes).map(Started::Done);
        }
        self.fill_layout(token, buffer, tag, bytes)
    }

    #[inline(never)]
    fn fill_layout(&mut self, token: Token, mut buffer: Buffer, tag: u64, bytes: &[u8]) -> Result<Started> {
        let copied = buffer.check_fit(tag, bytes.len()).and_then(|()| buffer.unpack_piece(0, bytes, true));
        self.finish(token, buffer, copied.map(|()| Outcome { tag, length: bytes.len() }))
    }

    /// Lets go of an operation's buffer. The operation stays pending while a device still copies into that.
    #[inline]
    pub(super) fn finish(
        &mut self,
        token: Token,
        buffer: Buffer,
        result: Result<Outcome>,
    ) -> Result<Started> {
        let Some(mut buffer) = self.copies.unless_busy(buffer, token, &result) else {
            return Ok(Started::Pending);
        };
        let outcome = result?;
        if buffer.needs_program() {
            self.unpack_later(token, buffer, outcome);
            return Ok(Started::Pending);
        }
        buffer.finish().map(|()| Started::Done(outcome))
    }

    /// [`Common::finish`], for an operation whose call has returned.
    #[inline]
    pub(super) fn complete(&mut self, token: Token, buffer: Buffer, result: Result<Outcome>) {
        let started = self.finish(token, buffer, result);
        self.events.report(token, started);
    }

    /// [`Common::fill`], likewise.
    #[inline]
    pub(super) fn complete_with(&mut self, token: Token, buffer: Buffer, tag: u64, bytes: &[u8]) {
        let started = self.fill(token, buffer, tag, bytes);
        self.events.report(token, started);
    }
}
