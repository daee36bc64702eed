//! The sender's side of a rendezvous: when to use one, the RTS, and the receiver's answers.

use super::buffering::{mode_by_size, overdraws};
use crate::buffer::{Outcome, Token};
use crate::proto::credit::Account;
use crate::proto::event::Completer;
use crate::proto::outbox::{KEPT_CAPACITY, Outbox, Requested, Span};
use crate::proto::wire::{Carriage, Control, EAGER_LIMIT, FIN, Message, Rts, SendMode, Verdict};
use crate::proto::{
    Common, Delivery, Endpoint, EndpointIo, Envelope, Events, INLINE_LIMIT, LinkEvent, WorkerState,
};
use crate::transport::{Records, Sent, Timing, unmapped_buffer};
use crate::{Error, ErrorKind, Result};

/// Messages from this size on are worth opening rails for.
const WORTH_RAILS: usize = 512 << 10;
/// An eager message is packed whole before it leaves. From this size on, it is faster within a host to have each chunk
/// unpacked while the next is packed.
const WORTH_PIPELINING: usize = 12 << 10;

/// How one endpoint uses rendezvous.
pub(crate) struct Policy {
    /// The user's threshold. Without one, the link decides.
    threshold: Option<usize>,
    /// Shorter messages fit in a frame, and are below that threshold.
    pub inline_below: usize,
    /// The endpoint's peer is that very endpoint, so it has both buffers of a rendezvous.
    pub loops_back: bool,
    has_asked_for_rails: bool,
}

impl Policy {
    pub fn new(threshold: Option<usize>) -> Self {
        let inline_below = threshold.unwrap_or(usize::MAX).min(INLINE_LIMIT + 1);
        Self { threshold, inline_below, loops_back: false, has_asked_for_rails: false }
    }
}

impl Endpoint {
    /// Asks for rails at the first large rendezvous in either direction, and tells whether this was it. Only one side
    /// can dial them.
    pub(in crate::proto) fn note_rendezvous(&mut self, length: usize, worker: &mut WorkerState) -> bool {
        let is_first = length >= WORTH_RAILS && !std::mem::replace(&mut self.rndv.has_asked_for_rails, true);
        if is_first {
            worker.link_events.push(LinkEvent::WantsRails(self.id));
            worker.common.schedule(self.id);
        }
        is_first
    }
}

/// The mode of a message's rendezvous, or `None` if it is eager.
#[inline]
pub fn choose_mode(
    io: &mut EndpointIo<'_>,
    source: usize,
    account: Account,
    delivery: Delivery,
) -> Option<SendMode> {
    let Endpoint { outbox, lanes, flow, rndv, initiator, .. } = &mut *io.endpoint;
    let data = &mut outbox.sources[source].data;
    let (length, is_on_device, credit) = (data.len(), data.is_on_gpu(), flow.credit(account));
    let lacks_room = (credit.is_spent() && credit.receiver_is_full) || overdraws(length, credit.balance());
    // An active message's handler sees how it came, so only `Auto` lets a lack of room change that.
    let may_change = account == Account::Tagged || delivery == Delivery::Auto;
    match (delivery, rndv.threshold) {
        (Delivery::Rendezvous | Delivery::Synchronous, _) => Some(SendMode::Synchronous),
        (Delivery::Auto | Delivery::BySize, Some(threshold)) if length >= threshold => {
            Some(SendMode::Standard)
        }
        (Delivery::Auto | Delivery::BySize, None)
            if length >= io.transports.rendezvous_threshold(lanes.main.link?, is_on_device)
                || (length >= WORTH_PIPELINING && data.calls_back() && initiator.local_peer != 0) =>
        {
            Some(mode_by_size(length, is_on_device))
        }
        _ if (lacks_room && may_change) || length > EAGER_LIMIT => Some(SendMode::Buffered),
        _ => None,
    }
}

/// Returns whether the lane took it.
pub fn send_rts(
    EndpointIo { endpoint, worker, transports }: &mut EndpointIo<'_>,
    (envelope, header): (Envelope, &[u8]),
    index: usize,
    mode: SendMode,
    delivery: Delivery,
) -> bool {
    let Endpoint { outbox, lanes, flow, counters, rndv, peer_context, .. } = &mut **endpoint;
    let (id, source) = (outbox.next_rts_id(index), &mut outbox.sources[index]);
    let (length, in_pieces) = (source.data.len(), source.data.calls_back());
    let has_bytes = delivery == Delivery::Synchronous
        && matches!(envelope, Envelope::Tag(_))
        && length < rndv.inline_below
        && source.data.as_slice().is_some();
    // In failover mode every byte must pass through the journal.
    let link = lanes.main.link.filter(|_| lanes.main.journal.is_none() && !has_bytes);
    let (exposure, exposed) = match (link, source.data.as_slice()) {
        (Some(link), Some(bytes)) => transports.expose(link, bytes).unzip(),
        (Some(link), None) => {
            worker.common.copies.expose(&mut source.data, id, (link, *peer_context), transports)
        }
        (None, _) => (None, None),
    };
    let carriage = match source.data.as_slice() {
        Some(bytes) if has_bytes => Carriage::Synchronous(id, bytes),
        _ => Carriage::Rts(Rts { id, length, mode, in_pieces, exposure }),
    };
    if lanes.main.send_message(transports, Message { envelope, header, carriage }, Timing::Soon)
        == Sent::Blocked
    {
        return false;
    }
    counters.by(&carriage).sent(length);
    flow.credit(Account::Rts).spend(header.len() + if has_bytes { length } else { 0 });
    (source.rts, source.exposed) = (Some(id), exposed);
    source.label.needs_only_room = mode == SendMode::Buffered;
    // Bytes that have gone cannot be taken back, and neither can the put before a notice.
    if !has_bytes && !matches!(envelope, Envelope::Notice(_)) {
        outbox.allow_withdrawal(index);
    }
    endpoint.note_rendezvous(length, worker);
    true
}

pub fn handle_cts(
    endpoint: &mut Endpoint,
    rts: u64,
    sink: u64,
    ordered: bool,
    events: &mut Events,
) -> Result<()> {
    // The RTS may have been withdrawn while this was on its way.
    let Some(index) = endpoint.outbox.source_of_rts(rts) else { return Ok(()) };
    let source = &mut endpoint.outbox.sources[index];
    if source.cleared {
        return Err(Error::protocol("it asked for one message twice"));
    }
    if source.data.would_fault(source.data.len(), false) {
        endpoint.outbox.controls.push_back(Control::Withdraw { rts, faulted: true });
        return handle_fin(endpoint, rts, Verdict::Faulted, events);
    }
    (source.cleared, source.exposed) = (true, None);
    let span = Span { source: index, offset: 0, end: source.data.len() };
    let ordered = ordered || !source.data.is_random_access();
    endpoint.outbox.cleared.push_back(Requested { span, sink, ordered });
    Ok(())
}

pub fn handle_fin(endpoint: &mut Endpoint, rts: u64, verdict: Verdict, events: &mut Events) -> Result<()> {
    let Some(index) = endpoint.outbox.source_of_rts(rts) else { return Ok(()) };
    // After a CTS, a FIN only ever confirms a striped transfer whose chunks have all gone.
    let source = &endpoint.outbox.sources[index];
    if source.cleared && (source.unsent > 0 || !source.striped) {
        return Err(ended_early());
    }
    let result = match verdict {
        Verdict::Taken => Ok(()),
        Verdict::Abandoned => {
            Err(Error::new(ErrorKind::PeerClosed, "it closed the connection without receiving a message"))
        }
        Verdict::Faulted => Err(unmapped_buffer()),
        Verdict::Rejected(code) => {
            Err(Error::new(ErrorKind::Rejected, "the receiver turned the message down").with_code(code))
        }
    };
    let result = result.map_err(|error| error.about(&endpoint.name));
    if let (Verdict::Abandoned | Verdict::Faulted, Err(error)) = (verdict, &result) {
        // Nobody may be waiting for the send, so the close must tell too.
        endpoint.close.note_loss(error);
    }
    if let Some(token) = endpoint.outbox.sources.remove(index).token {
        events.ended(token, result);
    }
    Ok(())
}

/// The fast path for the FIN of a plain buffer that was taken without a CTS.
#[inline(never)]
pub fn poll_fin(
    endpoint: &mut Endpoint,
    records: impl Records,
    common: &mut Common,
    done: &mut impl Completer,
) -> Option<()> {
    // A close waits for the last FIN, and a long backlog's memory is given back after it.
    if endpoint.is_closing() || endpoint.outbox.sources.capacity() > KEPT_CAPACITY {
        return None;
    }
    let (index, token) = records.take(|frame| {
        let Control::Fin { rts, verdict: Verdict::Taken } = Control::decode(FIN, frame)? else { return None };
        let index = endpoint.outbox.source_of_rts(rts)?;
        let source = &endpoint.outbox.sources[index];
        source
            .token
            .filter(|_| !source.cleared && source.data.as_slice().is_some())
            .map(|token| (index, token))
    })?;
    endpoint.outbox.sources.remove(index);
    common.events.succeed_directly(token, Outcome::default(), done);
    Some(())
}

/// Takes back the RTS of this token, unless the receiver has begun to take its bytes.
pub fn withdraw(outbox: &mut Outbox, token: Token) -> bool {
    let Some(index) = outbox.withdrawable(token) else { return false };
    let source = &outbox.sources[index];
    let Some(rts) = source.rts.filter(|_| !source.cleared) else { return false };
    if source.exposed.as_ref().is_some_and(|exposed| !exposed.withdraw()) {
        return false;
    }
    outbox.sources.remove(index);
    outbox.controls.push_back(Control::Withdraw { rts, faulted: false });
    true
}

#[cold]
pub fn ended_early() -> Error {
    Error::protocol("it ended a transfer that it had asked for")
}
