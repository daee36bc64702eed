//! One endpoint's state, and the pump that acts on it after anything has changed.

use super::closing;
use super::counters::Counters;
use super::credit::{Account, Accounts, Credit, Grant};
use super::flush::Accesses;
use super::hub::{Hub, Notice};
use super::journal::Journal;
use super::lane::{Lane, Lanes};
use super::life::{Life, Owner};
use super::outbox::{Delivery, Item, Outbox, ROOMY, Reply};
use super::send::Sender;
use super::sharing::Sharing;
use super::sink::{Inbox, Purpose, Sink};
use super::stream::Stream;
use super::target::Target;
use super::wire::{Control, Envelope, INLINE_LIMIT};
use super::{buffering, rendezvous};
use crate::buffer::{Buffer, EndpointId, Outcome, Token};
use crate::transport::{LinkId, Timing, Transports};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Endpoint {
    pub(super) id: EndpointId,
    /// A message may go straight to the main lane: it is open, and nothing is ahead.
    pub(super) ready: bool,
    /// Arrivals need no bookkeeping: the endpoint has not failed and keeps no journal.
    pub(super) plain: bool,
    /// Its peer is itself.
    pub loops_back: bool,
    pub(super) lanes: Lanes,
    /// The size from which messages are offered, if the user has set one for this kind of path.
    pub(super) threshold: Option<usize>,
    /// Messages shorter than this may skip the queue.
    pub(super) shortcut_below: usize,
    pub(super) credit: Accounts<Credit>,
    pub(super) grants: Accounts<Grant>,
    pub(super) outbox: Outbox,
    pub(super) inbox: Inbox,
    pub(super) stream: Stream,
    pub(super) accesses: Accesses,
    pub(super) target: Target,
    pub(super) sharing: Option<Box<Sharing>>,
    pub(super) counters: Counters,
    pub life: Life,
    /// How errors refer to the peer.
    pub name: String,
    pub user_data: u64,
}

impl Endpoint {
    pub(super) fn new(id: EndpointId, name: String, life: Life) -> Self {
        Self {
            id,
            ready: false,
            plain: true,
            loops_back: false,
            lanes: Lanes::default(),
            threshold: None,
            shortcut_below: INLINE_LIMIT + 1,
            credit: Default::default(),
            grants: Default::default(),
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            stream: Stream::default(),
            accesses: Accesses::default(),
            target: Target::default(),
            sharing: None,
            counters: Counters::default(),
            life,
            name,
            user_data: 0,
        }
    }

    /// Gives a lane its link, in place of any that it had. `neighbour` is the peer's context if the
    /// link is in shared memory, and otherwise 0.
    pub fn attach(
        &mut self,
        index: usize,
        link: LinkId,
        failover: bool,
        neighbour: u64,
        transports: &mut Transports,
    ) {
        if index >= self.lanes.count() {
            self.lanes.rails.resize_with(index, Lane::default);
        }
        let lane = &mut self.lanes[index];
        if let Some(old) = lane.link.replace(link) {
            transports.close(old, false);
        }
        lane.broken = false;
        if failover {
            self.counters.failovers += u64::from(lane.journal.is_some());
            lane.journal.get_or_insert_with(Box::<Journal>::default).suspend();
            self.plain = false;
        }
        if index == 0 {
            self.life.connected = true;
            self.accesses.neighbour = neighbour;
            self.accesses.confirm(0);
        }
        if self.lanes.count() > 1 {
            self.lanes.iter().filter_map(|lane| lane.link).for_each(|link| transports.pace(link));
        }
    }

    pub fn set_threshold(&mut self, threshold: Option<usize>) {
        self.threshold = threshold;
        self.shortcut_below = threshold.unwrap_or(usize::MAX).min(INLINE_LIMIT + 1);
    }

    /// The bytes sent and received over one lane.
    pub fn traffic_of(&self, lane: usize) -> (u64, u64) {
        if lane > 0 {
            return self
                .lanes
                .rails
                .get(lane - 1)
                .map_or((0, 0), |rail| (rail.chunks_sent, rail.chunks_received));
        }
        let total = self.counters.total();
        let all = (total.bytes_sent, total.bytes_received);
        self.lanes.rails.iter().fold(all, |all, rail| {
            (all.0.saturating_sub(rail.chunks_sent), all.1.saturating_sub(rail.chunks_received))
        })
    }

    pub fn counters(&self) -> Counters {
        let waiting = self.outbox.sources.iter().filter(|(_, source)| source.token.is_some()).count();
        Counters { pending_sends: (waiting + self.lanes.main.gathered.len()) as u64, ..self.counters }
    }

    /// Whether none of the caller's operations waits to be sent.
    pub fn is_caught_up(&self) -> bool {
        self.outbox.is_caught_up()
    }

    /// Fails if the caller may start nothing here.
    pub(super) fn check_open(&self) -> Result<()> {
        match &self.life.failure {
            _ if self.life.owner == Owner::Closed => Err(closing::gone()),
            Some(error) => Err(error.clone()),
            None if self.life.is_winding_down() => Err(closing::peer_closed().about(&self.name)),
            None => Ok(()),
        }
    }

    /// Queues an item, which can be cancelled by `token`.
    pub(super) fn enqueue(&mut self, token: Option<Token>, item: Item, hub: &mut Hub) {
        self.ready = false;
        self.outbox.queue.push_back(token, item);
        self.note_unflushed(hub);
        hub.mark(self.id);
    }

    pub(super) fn queue_message(
        &mut self,
        envelope: Envelope,
        header: &[u8],
        data: Buffer,
        delivery: Delivery,
        token: Token,
        hub: &mut Hub,
    ) {
        let source = self.outbox.add_source(data, Some(token)).source;
        self.enqueue(Some(token), Item::Message { envelope, header: header.into(), source, delivery }, hub);
    }

    #[inline]
    pub(super) fn note_unflushed(&mut self, hub: &mut Hub) {
        if !std::mem::replace(&mut self.accesses.listed, true) {
            hub.unflushed.insert(self.id);
        }
    }

    /// Whether an account's credit is spent. It counts the stall, once.
    pub(super) fn stalls(&mut self, account: Account) -> bool {
        let credit = &mut self.credit[account];
        self.counters.credit_stalls += u64::from(credit.is_spent() && !credit.stalled);
        credit.stalled = credit.is_spent();
        credit.stalled
    }

    /// Sends a get, an atomic or a flush, if there is credit for its answer. Returns whether it went.
    #[inline]
    pub(super) fn send_request(&mut self, request: Control, transports: &mut Transports) -> bool {
        let reply_bytes = request.reply_bytes();
        if (reply_bytes.is_some() && self.stalls(Account::Replies))
            || !self.lanes.main.send_control(transports, request)
        {
            return false;
        }
        if let Some(bytes) = reply_bytes {
            self.credit[Account::Replies].spend(bytes);
        }
        true
    }

    /// Asks the target to confirm the accesses up to `serial`, if that is needed. Returns false if it could not.
    pub(super) fn ask_to_confirm(&mut self, serial: u64, transports: &mut Transports) -> bool {
        if self.accesses.has_asked(serial) {
            return true;
        }
        let sent = self.send_request(Control::Flush { serial }, transports);
        if sent {
            self.accesses.asked = serial;
        }
        sent
    }

    /// Ends a get or an atomic. The caller may have dropped its request, so a failure is kept for the next flush.
    #[inline]
    pub(super) fn end_access(
        &mut self,
        token: Token,
        serial: u64,
        buffer: Buffer,
        result: Result<Outcome>,
        hub: &mut Hub,
    ) {
        let refusal = result.as_ref().err().cloned();
        let started = hub.conclude(token, buffer, result);
        if let Some(error) = refusal.or_else(|| started.as_ref().err().cloned()) {
            self.accesses.failures.note(serial, error, true);
        }
        hub.report(token, started);
    }

    /// This endpoint, for an active message whose sender wants its receiver to have it.
    #[inline]
    pub(super) fn lend(&mut self, wanted: bool) -> Option<EndpointId> {
        self.life.loans += u64::from(wanted);
        wanted.then_some(self.id)
    }

    /// Removes a sink that is over, which a flush, a fence or a close may have been waiting for.
    #[inline(always)]
    pub(super) fn take_sink(&mut self, index: usize, hub: &mut Hub) -> Sink {
        let Self { id, inbox, accesses, ready, life, .. } = self;
        let sink = inbox.sinks.remove(index);
        if let Some(offer) = sink.offer {
            inbox.pulled.remove(&offer.id);
        }
        if let Purpose::Answer { serial, .. } = sink.purpose {
            accesses.handle_answer(serial);
            accesses.long_gets = accesses.long_gets.saturating_sub(usize::from(sink.length > INLINE_LIMIT));
        }
        if !*ready || life.peer_closed || !accesses.flushes.is_empty() || inbox.sinks.capacity() > ROOMY {
            hub.mark(*id);
        }
        sink
    }

    /// Stops the endpoint at once. The next pump ends its operations.
    #[cold]
    pub fn fail(&mut self, error: &Error, hub: &mut Hub) {
        if self.life.failure.is_none() {
            if error.kind() == ErrorKind::Protocol {
                tracing::warn!("{}: {error}", self.name);
            }
            self.life.failure = Some(error.about(&self.name));
            (self.ready, self.plain, self.accesses.direct, self.accesses.neighbour) = (false, false, 0, 0);
            hub.mark(self.id);
        }
    }

    /// Does all that can be done now. Returns whether the endpoint is needed any longer.
    pub(super) fn pump(&mut self, hub: &mut Hub, transports: &mut Transports) -> bool {
        if self.life.failure.is_none()
            && let Err(error) = self.advance(hub, transports)
        {
            self.fail(&error, hub);
        }
        self.life.failure.is_none() || closing::tear_down(self, hub, transports)
    }

    fn advance(&mut self, hub: &mut Hub, transports: &mut Transports) -> Result<()> {
        if !self.plain || self.lanes.count() > 1 {
            self.tend_lanes(transports);
        }
        self.end_written(hub, transports);
        if self.inbox.offers.may_have_some_to_buffer() {
            buffering::tend(self, hub);
        }
        if self.life.is_closing() {
            closing::prepare(self, hub);
        }
        if !self.inbox.matched.is_empty() {
            rendezvous::start_transfers(self, hub, transports);
        }
        for account in Account::ALL {
            if self.grants[account].is_due() {
                self.return_credit(account, hub);
            }
        }
        if !self.outbox.is_drained() || self.lanes.iter().any(|lane| lane.sending.is_some()) {
            Sender { endpoint: self, hub, transports }.run()?;
            self.end_written(hub, transports);
        }
        self.outbox.tidy();
        self.inbox.tidy();
        self.ready = self.lanes.main.is_free() && self.outbox.is_caught_up() && self.life.takes_sends();
        if self.life.is_closing() { closing::conclude(self, hub, transports) } else { Ok(()) }
    }

    /// Answers a sender that has used half of its window.
    fn return_credit(&mut self, account: Account, hub: &mut Hub) {
        // Other senders may have filled the budget. This one goes on for as long as the program takes what it sends.
        let is_wanted = match account {
            Account::Stream => self.stream.is_hungry(),
            Account::Offers => self.inbox.offers.are_few(),
            _ => false,
        };
        let grant = &mut self.grants[account];
        if account == Account::Replies {
            // Behind the answers that it pays for, so that those never exceed the window.
            self.outbox.replies.push_back(Reply::Control(grant.renew(account, &mut hub.budget)));
        } else if is_wanted || hub.budget.admits(account, grant.said_full, self.id) {
            self.outbox.controls.push_back(grant.renew(account, &mut hub.budget));
        } else {
            self.outbox.controls.extend(grant.refuse(account));
        }
    }

    /// Closes broken links, and lets journals catch up.
    fn tend_lanes(&mut self, transports: &mut Transports) {
        let closing = self.life.is_closing();
        for lane in self.lanes.iter_mut() {
            if let Some(link) = lane.link.take_if(|_| lane.broken) {
                transports.close(link, false);
            }
            if let (Some(link), Some(journal)) = (lane.link, &mut lane.journal) {
                journal.transmit(link, transports, Timing::Soon, closing);
            }
        }
    }

    /// Ends the sends and flushes that were waiting for gathered bytes to be written.
    #[inline]
    pub(super) fn end_written(&mut self, hub: &mut Hub, transports: &Transports) {
        let main = &mut self.lanes.main;
        let awaited = !(main.gathered.is_empty() && self.accesses.flushes.is_empty());
        if awaited && !main.is_gathering(transports) {
            main.gathered.drain(..).for_each(|token| hub.events.ended(token, Ok(())));
            if !self.accesses.flushes.is_empty() && main.is_flushed(transports) {
                self.accesses.finish_flushes(hub);
            }
        }
    }

    pub(super) fn notify(&self, hub: &mut Hub, notice: impl FnOnce(EndpointId) -> Notice) {
        hub.notices.push(notice(self.id));
    }
}
