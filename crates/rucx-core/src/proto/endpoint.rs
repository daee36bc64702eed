//! One endpoint: its lanes, its queues and each protocol's part of it, and the pass that acts on it after a change.

use super::counters::Counters;
use super::credit::{self, Account, FlowControl};
use super::inbox::{Inbox, Sink};
use super::lane::{Lane, Lanes};
use super::outbox::{Item, Outbox};
use super::state::State;
use super::stream::Stream;
use super::{Common, Owner, Role, WorkerState, close, device, rma, rndv};
use crate::buffer::{EndpointId, Outcome, Token};
use crate::transport::{FetchId, LinkId, Transports};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Endpoint {
    pub(super) id: EndpointId,
    pub state: State,
    pub role: Role,
    /// A message may go straight to the main lane: that is open, and nothing is queued. Each advance derives this.
    pub(super) sends_inline: bool,
    /// Arrivals need no bookkeeping: the endpoint has not failed, keeps no journal and drops no messages.
    pub(super) receives_inline: bool,
    pub(super) lanes: Lanes,
    pub(super) outbox: Outbox,
    pub(super) inbox: Inbox,
    pub(super) flow: FlowControl,
    /// Some tagged receive has wanted this endpoint alone.
    pub(super) has_receives: bool,
    /// How many active messages refer to this endpoint for their replies.
    pub(super) reply_refs: u64,
    pub(super) stream: Stream,
    pub(super) initiator: rma::Initiator,
    pub(super) target: rma::Target,
    pub rndv: rndv::Policy,
    pub(super) close: close::Close,
    /// The id of the peer's context, or 0 until there is a link.
    pub peer_context: u64,
    pub(super) ipc: Option<Box<device::IpcState>>,
    pub(super) counters: Counters,
    /// How errors refer to the peer.
    pub name: String,
    /// The name of its main link's transport, for reports.
    pub transport: &'static str,
    /// When an inquiry has sent a `Ping` that has had no answer.
    pub(super) pinged_at: Option<u64>,
    pub user_data: u64,
}

impl Endpoint {
    pub(super) fn new(id: EndpointId, name: String, role: Role) -> Self {
        Self {
            id,
            state: State::Connecting,
            role,
            sends_inline: false,
            receives_inline: true,
            lanes: Lanes::default(),
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            flow: FlowControl::default(),
            has_receives: false,
            reply_refs: 0,
            stream: Stream::default(),
            initiator: rma::Initiator::default(),
            target: rma::Target::default(),
            rndv: rndv::Policy::new(None),
            close: close::Close::default(),
            peer_context: 0,
            ipc: None,
            counters: Counters::default(),
            name,
            transport: "self",
            pinged_at: None,
            user_data: 0,
        }
    }

    /// Gives a lane its link, in place of any that it had. `local_peer` is the id of the peer's context if the link
    /// gives access to its memory, and otherwise 0.
    pub fn attach(
        &mut self,
        index: usize,
        link: LinkId,
        failover: bool,
        local_peer: u64,
        transports: &mut Transports,
    ) {
        if index >= self.lanes.count() {
            self.lanes.rails.resize_with(index, Lane::default);
        }
        self.counters.failovers += u64::from(self.lanes[index].journal.is_some());
        self.lanes[index].attach(link, failover, transports);
        self.receives_inline &= !failover;
        if index == 0 {
            self.state.handle_connected();
            self.initiator.set_local_peer(local_peer);
        }
        if self.lanes.count() > 1 {
            self.lanes.iter().filter_map(|lane| lane.link).for_each(|link| transports.pace(link));
        }
    }

    pub fn main_link(&self) -> Option<LinkId> {
        self.lanes.main.link
    }

    /// The bytes sent and received over one lane.
    pub fn traffic_of(&self, lane: usize) -> (u64, u64) {
        let mut rails = self.lanes.rails.iter().map(|rail| (rail.chunks_sent, rail.chunks_received));
        if lane > 0 {
            return rails.nth(lane - 1).unwrap_or_default();
        }
        // The main lane counts nothing by itself, which keeps that off the fast paths.
        let total = self.counters.total();
        rails.fold((total.bytes_sent, total.bytes_received), |rest, rail| {
            (rest.0.saturating_sub(rail.0), rest.1.saturating_sub(rail.1))
        })
    }

    pub fn counters(&self) -> Counters {
        let waiting = self.outbox.sources.iter().filter(|(_, source)| source.token.is_some()).count();
        Counters { pending_sends: (waiting + self.lanes.main.gathered.len()) as u64, ..self.counters }
    }

    pub(super) fn longest_queue(&self) -> usize {
        let Self { outbox, inbox, initiator, .. } = self;
        let receives = inbox.sinks.len() + inbox.fetching;
        outbox.queue.len().max(outbox.sources.len()).max(receives).max(initiator.flushes.len())
    }

    /// Either side has begun to close.
    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        self.state.has_peer_closed() || self.role.owner == Owner::Closed
    }

    /// The peer has closed the connection as a whole, and only what is under way is finished.
    #[inline]
    pub(super) fn is_draining(&self) -> bool {
        self.state.has_peer_closed() && self.role.through_listener()
    }

    /// Fails if the program may start nothing here.
    pub(super) fn check_open(&self) -> Result<()> {
        match self.state.error() {
            _ if self.role.owner == Owner::Closed => Err(close::gone()),
            Some(error) => Err(error.clone()),
            None if self.is_draining() => Err(close::peer_closed().about(&self.name)),
            None => Ok(()),
        }
    }

    /// Queues an item, which can be cancelled by `token`.
    pub(super) fn enqueue(&mut self, token: Option<Token>, item: Item, worker: &mut WorkerState) {
        self.sends_inline = false;
        self.outbox.queue.push_back(token, item);
        worker.rma.note_unflushed(self);
        worker.common.schedule(self.id);
    }

    /// Accounts for `count` inline messages that a fast path has taken.
    #[inline(always)]
    pub(super) fn note_inline(
        &mut self,
        account: Account,
        count: usize,
        (data_bytes, header_bytes): (usize, usize),
        common: &mut Common,
    ) {
        self.counters.inline.received_many(count, data_bytes);
        if self.flow.grant(account).consume_many(count, data_bytes + header_bytes) {
            common.schedule(self.id);
        }
    }

    /// Stops the endpoint at once. Its next advance completes its operations.
    #[cold]
    pub(super) fn fail(&mut self, error: &Error, common: &mut Common) {
        if self.state.is_failed() {
            return;
        }
        if error.kind() == ErrorKind::Protocol {
            tracing::warn!("{}: {error}", self.name);
        }
        self.state.fail(error.about(&self.name));
        (self.sends_inline, self.receives_inline) = (false, false);
        self.initiator.set_local_peer(0);
        common.schedule(self.id);
    }
}

/// An endpoint, while it may use its links. Frame handlers never get one: a link cannot send while it delivers.
pub(super) struct EndpointIo<'a> {
    pub endpoint: &'a mut Endpoint,
    pub worker: &'a mut WorkerState,
    pub transports: &'a mut Transports,
}

impl EndpointIo<'_> {
    /// Does all that can be done now. Returns whether the endpoint is needed any longer.
    pub fn advance(&mut self) -> bool {
        if !self.endpoint.state.is_failed()
            && let Err(error) = self.try_advance()
        {
            self.endpoint.fail(&error, &mut self.worker.common);
        }
        !self.endpoint.state.is_failed() || close::tear_down(self)
    }

    /// The steps that queue frames come before the one that transmits them.
    fn try_advance(&mut self) -> Result<()> {
        if !self.endpoint.receives_inline || self.endpoint.lanes.count() > 1 {
            let is_closing = self.endpoint.is_closing();
            self.endpoint.lanes.iter_mut().for_each(|lane| lane.advance(is_closing, self.transports));
        }
        self.complete_written();
        if self.endpoint.inbox.unmatched.may_have_some_to_buffer() {
            rndv::start_buffering(self.endpoint, self.worker);
        }
        if self.endpoint.is_closing() {
            close::before_transmit(self.endpoint, self.worker)?;
        }
        if !self.endpoint.inbox.matched.is_empty() {
            self.transports.begin_batch();
            rndv::start_transfers(self);
            self.transports.end_batch();
        }
        credit::return_credit(self.endpoint, &mut self.worker.common.budget);
        let Endpoint { outbox, lanes, .. } = &*self.endpoint;
        if !outbox.is_drained() || lanes.iter().any(|lane| lane.sending.is_some()) {
            self.transports.begin_batch();
            let transmitted = self.transmit();
            self.transports.end_batch();
            transmitted?;
            self.complete_written();
        }
        let endpoint = &mut *self.endpoint;
        endpoint.outbox.trim();
        endpoint.inbox.trim();
        let takes_sends = endpoint.role.owner != Owner::Closed && !endpoint.is_draining();
        endpoint.sends_inline =
            takes_sends && endpoint.lanes.main.is_free() && endpoint.outbox.is_caught_up();
        if endpoint.is_closing() { close::after_transmit(self) } else { Ok(()) }
    }

    /// Keeps a sink while a link or a device has its buffer.
    pub fn begin_fetch(&mut self, sink: Sink) -> FetchId {
        self.endpoint.inbox.fetching += 1;
        self.worker.fetches.insert((self.endpoint.id, sink))
    }

    /// Completes the sends and flushes that were waiting for gathered bytes to be written.
    #[inline]
    pub fn complete_written(&mut self) {
        let Self { endpoint: Endpoint { lanes: Lanes { main, .. }, initiator, .. }, worker, transports } =
            self;
        if (main.gathered.is_empty() && initiator.flushes.is_empty()) || main.is_gathering(transports) {
            return;
        }
        main.gathered.drain(..).for_each(|token| worker.common.events.succeeded(token, Outcome::default()));
        if !initiator.flushes.is_empty() && main.is_flushed(transports) {
            initiator.complete_flushes(worker);
        }
    }
}
