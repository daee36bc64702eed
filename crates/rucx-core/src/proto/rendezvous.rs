//! Offers, on both sides: from the match to the last byte, and taking one back.
//!
//! The receiver fetches the bytes itself if the transport can, and then says `Finished`. Otherwise,
//! also after a fetch has failed, it sends `Cts` and the sender answers with `Data`.

use super::access;
use super::endpoint::Endpoint;
use super::hub::Hub;
use super::matching::Receive;
use super::outbox::{Span, Wanted};
use super::parcel::{Loss, RendezvousId, RendezvousState};
use super::sharing;
use super::sink::{Purpose, Sink};
use super::wire::{Control, Rts, Verdict};
use crate::buffer::Buffer;
use crate::transport::{Fetch, Fetched, Transports, unmapped_buffer};
use crate::{Error, ErrorKind, Result};

/// Starts a receive that has matched an offer.
pub(super) fn accept(endpoint: &mut Endpoint, offer: Rts, receive: Receive, tag: u64, hub: &mut Hub) {
    match receive.buffer.check_fit(tag, offer.length) {
        Ok(()) => start(endpoint, offer, Sink::for_receive(receive, tag, offer.length), hub),
        Err(error) => {
            finish(endpoint, offer.id, Verdict::Taken, hub);
            hub.events.done(receive.token, Err(error));
        }
    }
}

/// Brings an offered parcel into the worker's own memory, so that its sender need not wait for a receive.
pub(super) fn adopt(endpoint: &mut Endpoint, id: RendezvousId, offer: Rts, hub: &mut Hub) -> Result<()> {
    let block = hub.pool.take(offer.length)?;
    hub.budget.hold(block.footprint());
    endpoint.inbox.offers.remove(offer.id, hub);
    hub.parcels.entries[id].whereabouts = RendezvousState::Arriving(None);
    start(endpoint, offer, Sink::new(block.into(), offer.length, Purpose::RendezvousHandle(id)), hub);
    Ok(())
}

fn start(endpoint: &mut Endpoint, offer: Rts, sink: Sink, hub: &mut Hub) {
    endpoint.inbox.matched.push(Sink { offer: Some(offer), ..sink });
    hub.mark(endpoint.id);
}

/// Tells the sender that an offer is over.
pub(super) fn finish(endpoint: &mut Endpoint, offer: u64, verdict: Verdict, hub: &mut Hub) {
    endpoint.outbox.controls.push_back(Control::Fin { offer, verdict });
    hub.mark(endpoint.id);
}

/// Fetches or pulls the offers that have been matched since the last pump.
pub(super) fn start_transfers(endpoint: &mut Endpoint, hub: &mut Hub, transports: &mut Transports) {
    let mut matched = std::mem::take(&mut endpoint.inbox.matched);
    for sink in matched.drain(..) {
        let Some(mut sink) = (if endpoint.loops_back { copy_own(endpoint, sink, hub) } else { Some(sink) })
        else {
            continue;
        };
        let Some((link, exposure)) =
            endpoint.lanes.main.link.zip(sink.offer.and_then(|offer| offer.exposure))
        else {
            if sink.buffer.is_on_gpu() {
                sharing::fetch(endpoint, sink, hub, transports)
                    .into_iter()
                    .for_each(|sink| pull(endpoint, sink, hub));
            } else {
                pull(endpoint, sink, hub);
            }
            continue;
        };
        let (buffer, length) = (std::mem::replace(&mut sink.buffer, Buffer::empty()), sink.length);
        let id = hub.fetches.insert((endpoint.id, sink));
        endpoint.inbox.fetching += 1;
        if let Fetch::Over(buffer, outcome) = transports.fetch(link, id, exposure, length, buffer)
            && let Some((_, sink)) = hub.fetches.remove(id)
        {
            handle_fetched(endpoint, Sink { buffer, ..sink }, outcome, hub);
        }
    }
    endpoint.inbox.matched = matched;
}

/// Ends both sides of an offer that an endpoint has made to itself, if each is one run of host memory. Otherwise it
/// gives the sink back.
fn copy_own(endpoint: &mut Endpoint, mut sink: Sink, hub: &mut Hub) -> Option<Sink> {
    let Some((offer, index)) =
        sink.offer.and_then(|offer| Some((offer.id, endpoint.outbox.offered(offer.id)?)))
    else {
        return Some(sink);
    };
    let data = &endpoint.outbox.sources[index].data;
    if data.would_fault(sink.length, false) || sink.buffer.would_fault(sink.length, true) {
        fault(endpoint, offer, sink, hub);
        return None;
    }
    let (Some(bytes), Some(room)) = (data.as_slice(), sink.buffer.as_mut_slice()) else { return Some(sink) };
    room[..bytes.len()].copy_from_slice(bytes);
    if let Some(token) = endpoint.outbox.sources.remove(index).token {
        hub.events.ended(token, Ok(()));
    }
    sink.complete(None, hub);
    None
}

pub(super) fn handle_fetched(endpoint: &mut Endpoint, sink: Sink, outcome: Fetched, hub: &mut Hub) {
    endpoint.inbox.fetching -= 1;
    if let Purpose::Device { .. } = sink.purpose {
        return access::end_by_device(endpoint, sink, outcome, hub);
    }
    match (outcome, sink.offer) {
        (Fetched::Done, Some(offer)) => {
            finish(endpoint, offer.id, Verdict::Taken, hub);
            sink.complete(None, hub);
        }
        // A pull would have the CPU copy the same bytes, and crash.
        (Fetched::Faulted, Some(offer)) => fault(endpoint, offer.id, sink, hub),
        (Fetched::Withdrawn, _) | (_, None) => {
            let_go(sink, &Loss::Withdrawn, hub);
            hub.mark(endpoint.id);
        }
        _ => {
            endpoint.counters.fallbacks += u64::from(sink.buffer.as_slice().is_some());
            pull(endpoint, sink, hub);
        }
    }
}

/// Fails a transfer on both sides.
#[cold]
fn fault(endpoint: &mut Endpoint, offer: u64, sink: Sink, hub: &mut Hub) {
    finish(endpoint, offer, Verdict::Faulted, hub);
    sink.fail(&Loss::Failed(unmapped_buffer().about(&endpoint.name)), hub);
}

fn pull(endpoint: &mut Endpoint, sink: Sink, hub: &mut Hub) {
    let Some(Rts { id: offer, length, .. }) = sink.offer else { return };
    if sink.buffer.would_fault(length, true) {
        return fault(endpoint, offer, sink, hub);
    }
    let ordered = sink.buffer.as_slice().is_none();
    let sink = endpoint.inbox.sinks.insert(sink);
    endpoint.inbox.pulled.insert(offer, sink);
    endpoint.outbox.controls.push_back(Control::Cts { offer, sink: sink as u64, offset: 0, length, ordered });
    hub.mark(endpoint.id);
}

/// The sender has taken an offer back, so it must be as if that had never come. Or its buffer has `faulted`.
pub(super) fn handle_withdraw(endpoint: &mut Endpoint, offer: u64, faulted: bool, hub: &mut Hub) {
    let loss = if faulted { Loss::Failed(unmapped_buffer().about(&endpoint.name)) } else { Loss::Withdrawn };
    let inbox = &mut endpoint.inbox;
    let answers = |sink: &Sink| sink.offer.is_some_and(|answered| answered.id == offer);
    if let Some(parcel) = inbox.offers.remove(offer, hub) {
        hub.parcels.lose(parcel, &loss);
    } else if let Some(index) = inbox.pulled.remove(&offer) {
        let_go(inbox.sinks.remove(index), &loss, hub);
    } else if let Some(index) = inbox.matched.iter().position(answers) {
        let_go(inbox.matched.remove(index), &loss, hub);
    } else if let Some((_, sink)) =
        hub.fetches.values_mut().find(|(from, sink)| *from == endpoint.id && answers(sink))
    {
        // It is let go when the transport gives the buffer back.
        sink.offer = None;
    }
    hub.mark(endpoint.id);
}

fn let_go(sink: Sink, loss: &Loss, hub: &mut Hub) {
    match sink.abandon(loss, hub) {
        Some(receive) if receive.rank > 0 && matches!(loss, Loss::Withdrawn) => hub.to_repost.push(receive),
        Some(receive) => hub.fail_receive(receive, loss),
        None => {}
    }
}

pub(super) fn handle_cts(
    endpoint: &mut Endpoint,
    offer: u64,
    sink: u64,
    offset: usize,
    length: usize,
    ordered: bool,
    hub: &mut Hub,
) -> Result<()> {
    // The offer may have been withdrawn while this was on its way.
    let Some(index) = endpoint.outbox.offered(offer) else { return Ok(()) };
    let source = &mut endpoint.outbox.sources[index];
    let end = offset.checked_add(length).filter(|&end| end <= source.data.len() && length <= source.unpulled);
    let end = end.ok_or_else(|| Error::protocol("it asked for more than was offered"))?;
    if !source.pulled && source.data.would_fault(source.data.len(), false) {
        endpoint.outbox.controls.push_back(Control::Withdraw { offer, faulted: true });
        return handle_fin(endpoint, offer, Verdict::Faulted, hub);
    }
    (source.unpulled, source.pulled, source.exposed) = (source.unpulled - length, true, None);
    let ordered = ordered || source.data.as_slice().is_none();
    endpoint.outbox.pulls.push_back(Wanted { span: Span { source: index, offset, end }, sink, ordered });
    Ok(())
}

pub(super) fn handle_fin(endpoint: &mut Endpoint, offer: u64, verdict: Verdict, hub: &mut Hub) -> Result<()> {
    let Some(index) = endpoint.outbox.offered(offer) else { return Ok(()) };
    let source = &endpoint.outbox.sources[index];
    if source.pulled && (source.unsent > source.unpulled || !source.striped && source.data.is_empty()) {
        return Err(Error::protocol("it ended a transfer that it had asked for"));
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
        endpoint.life.loss.get_or_insert_with(|| error.clone());
    }
    if let Some(token) = endpoint.outbox.sources.remove(index).token {
        hub.events.ended(token, result);
    }
    Ok(())
}

/// Takes back an offer that the receiver has not begun to take.
pub(super) fn withdraw(endpoint: &mut Endpoint, index: usize, hub: &mut Hub) -> bool {
    let source = &endpoint.outbox.sources[index];
    let Some(offer) = source.offer.filter(|_| !source.pulled) else { return false };
    if source.exposed.as_ref().is_some_and(|exposed| !exposed.withdraw()) {
        return false;
    }
    endpoint.outbox.sources.remove(index);
    endpoint.outbox.controls.push_back(Control::Withdraw { offer, faulted: false });
    hub.mark(endpoint.id);
    true
}
