//! How an endpoint ends: by a close on either side, by an abort, or by the loss of its peer.
//!
//! An endpoint made from a worker's address closes one direction at a time, since its peer may go on sending, and it
//! lingers unseen until both have closed. One made through a listener closes as a whole. Either way it ends in
//! [`tear_down`].
//!
//! A close succeeds only once the peer's host has every byte that was sent before it.

mod teardown;

pub(super) use self::teardown::tear_down;
use super::lane::rail;
use super::outbox::Item;
use super::rma::{self, Coverage};
use super::rndv::Loss;
use super::state::State;
use super::wire::{Control, Verdict};
use super::{Endpoint, EndpointIo, LinkEvent, Origin, Owner, Protocol, WorkerState};
use crate::buffer::{EndpointId, Started, Token};
use crate::{Error, ErrorKind, Result};

/// After how long a close that is not [watched](super::Role::watched) asks whether a peer that takes nothing runs.
const STALL_MILLIS: u64 = 10_000;
/// After how long it fails once the peer has answered that, or has closed its end too, as a rank does that is finalising.
const STALL_MILLIS_WHILE_RUNNING: u64 = 1000;

#[derive(Default)]
pub(super) struct Close {
    /// The close that the program waits for, and the accesses whose failures it reports.
    waiter: Option<(Token, Coverage)>,
    /// Why something that was sent will never reach the peer.
    loss: Option<Error>,
    /// A message of the peer's has been abandoned, so its later ones must not be delivered past that gap.
    pub drops_messages: bool,
    stall: Stall,
}

/// For how long a close has had the same amount left to do, by the ticks of the clock.
#[derive(Default)]
struct Stall {
    left: usize,
    since: Option<u64>,
    millis: u64,
    peer: Liveness,
}

/// Whether the peer's process runs and the link works, as far as a stalled close has asked.
#[derive(Clone, Copy, Default, PartialEq)]
enum Liveness {
    #[default]
    Unknown,
    Asked,
    Running,
}

impl Close {
    pub fn note_loss(&mut self, error: &Error) {
        self.loss.get_or_insert_with(|| error.clone());
    }

    pub fn tick(&mut self, now: u64) {
        self.stall.millis = now.saturating_sub(*self.stall.since.get_or_insert(now));
    }

    /// A peer that has only just gone on gets some more time for what it has been sent.
    pub fn handle_pong(&mut self) {
        if self.stall.peer == Liveness::Asked {
            self.stall = Stall { left: self.stall.left, peer: Liveness::Running, ..Stall::default() };
        }
    }
}

pub(super) fn gone() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint is closed")
}

pub(super) fn closed_here() -> Error {
    Error::new(ErrorKind::Cancelled, "the endpoint was closed")
}

pub(super) fn peer_closed() -> Error {
    Error::new(ErrorKind::PeerClosed, "it closed the connection")
}

/// What becomes of a message that an endpoint's end has cut off.
pub(super) fn loss(from: EndpointId, error: &Error) -> Loss {
    // Programs take `PeerClosed` for the orderly end of the messages.
    let kind = if error.kind() == ErrorKind::PeerClosed { ErrorKind::PeerLost } else { error.kind() };
    Loss::WithSender(from, Error::new(kind, format!("{error}, with data under way")))
}

impl Protocol {
    pub fn close(&mut self, id: EndpointId, token: Token) -> Result<Started> {
        let Endpoint { state, role, outbox, .. } = self.endpoint(id)?;
        // An endpoint that has sent nothing has nothing to wait for, least of all its connection.
        let is_unused =
            matches!(state, State::Connecting) && role.origin != Origin::Server && outbox.is_caught_up();
        begin(&mut self.endpoints[id], (!is_unused).then_some(token), &mut self.worker);
        Ok(if is_unused { Started::DONE } else { Started::Pending })
    }

    /// This also ends a close that is under way.
    pub fn abort(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.get_mut(id)
            && (endpoint.role.owner != Owner::Closed || endpoint.close.waiter.is_some())
        {
            disown(endpoint, &mut self.worker);
            endpoint.fail(&closed_here(), &mut self.worker.common);
        }
    }
}

/// Starts an orderly close. `token` ends when what was sent is safe, or never can be.
fn begin(endpoint: &mut Endpoint, token: Option<Token>, worker: &mut WorkerState) {
    disown(endpoint, worker);
    let coverage = endpoint.initiator.failures.cover_for_close(endpoint.initiator.issued);
    endpoint.close.waiter = token.map(|token| (token, coverage));
    if !endpoint.state.is_failed() {
        endpoint.enqueue(None, Item::Close, worker);
    }
}

/// Reports the close, if the program waits for one.
fn complete(Endpoint { id, close, initiator, .. }: &mut Endpoint, worker: &mut WorkerState) {
    let Some((token, coverage)) = close.waiter.take() else { return };
    worker
        .common
        .events
        .ended(token, close.loss.clone().map_or_else(|| initiator.failures.check(coverage), Err));
    worker.closing.remove(id);
}

fn disown(endpoint: &mut Endpoint, worker: &mut WorkerState) {
    (endpoint.role.owner, endpoint.sends_inline) = (Owner::Closed, false);
    endpoint.initiator.set_local_peer(0);
    endpoint.stream.shut_down(&closed_here(), &mut worker.common);
    fail_receives(endpoint, &closed_here(), worker);
    worker.common.schedule(endpoint.id);
}

/// Ends the tagged receives that want this endpoint alone.
fn fail_receives(endpoint: &mut Endpoint, error: &Error, WorkerState { tags, common, .. }: &mut WorkerState) {
    if std::mem::take(&mut endpoint.has_receives) {
        for receive in tags.posted.take_all_from(endpoint.id) {
            common.events.done(receive.token, Err(error.clone()));
        }
        common.events.arrived();
    }
}

/// Acts on an [`Item::Close`] whose turn has come, and returns whether it has gone.
pub(super) fn send_close(io: &mut EndpointIo<'_>) -> bool {
    let sent = rma::request_confirmation(io, io.endpoint.initiator.issued)
        && io.endpoint.lanes.main.send_control(io.transports, Control::Close);
    if sent {
        io.endpoint.state.handle_close_sent();
    }
    sent
}

pub(super) fn handle_peer_close(endpoint: &mut Endpoint, worker: &mut WorkerState) {
    let error = peer_closed().about(&endpoint.name);
    endpoint.state.handle_peer_close();
    endpoint.sends_inline = false;
    endpoint.inbox.unmatched.buffer_all(&worker.rndv);
    endpoint.stream.end(endpoint.id, &error, &mut worker.common);
    fail_receives(endpoint, &error, worker);
}

/// A link has delivered its last. An error returned here fails the endpoint.
pub(super) fn handle_link_end(
    endpoint: &mut Endpoint,
    index: usize,
    error: Error,
    worker: &mut WorkerState,
) -> Result<()> {
    let Endpoint { id, state, role, lanes, .. } = endpoint;
    let lane = &mut lanes[index];
    if lane.broken {
        return Ok(());
    }
    let hung_up = error.kind() == ErrorKind::PeerLost;
    // In failover mode, a peer that has closed only its own direction will come back for ours.
    let is_expected = role.through_listener() || state.has_sent_close() || lane.journal.is_none();
    if index == 0 && hung_up && state.has_peer_closed() && is_expected {
        return Err(peer_closed());
    }
    if lane.journal.is_some() && error.kind() != ErrorKind::Protocol {
        worker.link_events.push(LinkEvent::LaneLost(*id, index as u8, error));
    } else if index == 0 || error.kind() == ErrorKind::Protocol {
        return Err(error);
    } else {
        rail::handle_link_end(endpoint, index, error, worker);
        return Ok(());
    }
    lane.broken = true;
    worker.common.schedule(*id);
    Ok(())
}

/// Queues what a close on either side has made due.
pub(super) fn before_transmit(endpoint: &mut Endpoint, worker: &mut WorkerState) -> Result<()> {
    if endpoint.state.has_peer_closed() && endpoint.role.is_peers() && !is_referred_to(endpoint) {
        begin(endpoint, None, worker);
    }
    let Endpoint { role, inbox, .. } = endpoint;
    if role.through_listener() && role.owner == Owner::Closed && !inbox.unmatched.is_empty() {
        abandon_unmatched(endpoint, worker)?;
    }
    Ok(())
}

/// Whether the program may yet use an endpoint that the peer opened: to reply, or to read its stream.
fn is_referred_to(endpoint: &Endpoint) -> bool {
    endpoint.reply_refs > 0
        || (endpoint.role.owner == Owner::Peer { claimable: true } && endpoint.stream.has_bytes())
}

/// Gives up the messages that could not be buffered. The connection is ending by this side's wish, and a sender
/// that is closing too would otherwise wait for their receives for ever.
#[cold]
fn abandon_unmatched(
    endpoint: &mut Endpoint,
    WorkerState { rndv, common, .. }: &mut WorkerState,
) -> Result<()> {
    let loss = loss(endpoint.id, &closed_here().about(&endpoint.name));
    let (unmatched, controls) = (&mut endpoint.inbox.unmatched, &mut endpoint.outbox.controls);
    let exhausted =
        |_| Error::new(ErrorKind::Exhausted, "no memory to refuse the messages that wait for receives");
    controls.try_reserve(unmatched.len()).map_err(exhausted)?;
    unmatched.drain(common, |rts, entry| {
        controls.push_back(Control::Fin { rts, verdict: Verdict::Abandoned });
        rndv.lose(entry, &loss);
    });
    (endpoint.close.drops_messages, endpoint.receives_inline) = (true, false);
    common.schedule(endpoint.id);
    common.events.arrived();
    Ok(())
}

/// Completes a close that waits for nothing more. An error returned here ends the endpoint.
pub(super) fn after_transmit(io: &mut EndpointIo<'_>) -> Result<()> {
    let Endpoint { id, state, role, lanes, outbox, inbox, initiator, close, .. } = &*io.endpoint;
    let journal = lanes.main.journal.as_deref();
    let is_written = outbox.is_drained()
        && outbox.sources.is_empty()
        && journal.is_none_or(|journal| !journal.owes_acknowledgement())
        && lanes.iter().all(|lane| lane.sending.is_none() && !lane.is_gathering(io.transports));
    let is_received = inbox.is_idle() && inbox.unmatched.is_empty();
    if role.owner != Owner::Closed {
        if io.endpoint.is_draining() && is_written && is_received {
            // Whether our own last bytes have arrived decides what a later close reports.
            if lanes.main.has_delivered_data(io.transports) {
                return Err(peer_closed());
            }
            io.worker.closing.insert(*id);
        }
        return Ok(());
    }
    let is_sent = state.has_sent_close()
        && is_written
        && journal.is_none_or(|journal| journal.is_acknowledged())
        && initiator.is_quiet();
    if !is_sent || (role.through_listener() && !is_received) {
        report_stall(io);
        return Ok(());
    }
    // Only the kernel knows of this, and it sends no event, so the clock has to bring us back.
    if close.waiter.is_some() && lanes.main.undelivered(io.transports) > 0 {
        io.worker.closing.insert(*id);
        report_stall(io);
        return Ok(());
    }
    let is_over = role.through_listener() || (state.has_peer_closed() && is_received);
    complete(io.endpoint, io.worker);
    if is_over { Err(Error::new(ErrorKind::PeerClosed, "the connection was closed")) } else { Ok(()) }
}

/// Fails a close that nobody could bound, once its peer has long taken nothing although it runs. The sends go on.
///
/// MPI closes every endpoint at its end, with no error handling and no deadline, and a job that has left a message
/// unreceived must still finish. A close that waits for the link or for a stopped peer goes on waiting, as on UCX.
fn report_stall(EndpointIo { endpoint, worker, transports }: &mut EndpointIo<'_>) {
    let Endpoint { id, state, role, lanes, outbox, flow, close, name, .. } = &mut **endpoint;
    let awaits_receiver = state.has_sent_close() || flow.is_stalled();
    if role.watched || role.through_listener() || close.waiter.is_none() || !awaits_receiver {
        return;
    }
    worker.closing.insert(*id);
    let messages = outbox.sources.len() + outbox.queue.len();
    // The link must be left out once it carries our own `Ping`.
    let left =
        messages + if close.stall.peer == Liveness::Unknown { lanes.main.undelivered(transports) } else { 0 };
    if left != close.stall.left {
        close.stall = Stall { left, ..Stall::default() };
    }
    let is_running = state.has_peer_closed() || close.stall.peer == Liveness::Running;
    if close.stall.millis < if is_running { STALL_MILLIS_WHILE_RUNNING } else { STALL_MILLIS } {
        return;
    }
    if is_running {
        let text = "it has not taken all that was sent, and takes no more";
        close.note_loss(&Error::new(ErrorKind::Overdue, text).about(name));
        complete(endpoint, worker);
    } else if close.stall.peer == Liveness::Unknown {
        (close.stall.peer, close.stall.left) = (Liveness::Asked, messages);
        outbox.controls.push_back(Control::Ping);
        worker.common.schedule(*id);
    }
}
