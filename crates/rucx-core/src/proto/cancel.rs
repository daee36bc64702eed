//! Taking back an endpoint's operation that has had no effect, and taking a buffer back from one that has.

use super::endpoint::Endpoint;
use super::hub::Hub;
use super::outbox::Item;
use super::parcel::RendezvousState;
use super::sink::Purpose;
use super::wire::{Control, Envelope};
use super::{Protocol, rendezvous};
use crate::Result;
use crate::buffer::{Buffer, EndpointId, Token};

impl Protocol {
    /// Returns whether the operation was taken back. None of the places where it may wait is searched.
    pub fn cancel(&mut self, id: EndpointId, token: Token) -> bool {
        let (Some(endpoint), hub) = (self.endpoints.get_mut(id), &mut self.hub) else { return false };
        hub.mark(id);
        endpoint.stream.cancel(id, token, hub)
            || endpoint.accesses.flushes.remove(token).is_some()
            || cancel_queued(endpoint, token)
            || cancel_stream_send(endpoint, token)
            || cancel_offer(endpoint, token, hub)
    }

    #[cold]
    pub fn redirect(&mut self, id: EndpointId, token: Token, mut buffer: Buffer) -> Result<bool> {
        let inbox = self.endpoints.get_mut(id).map(|endpoint| &mut endpoint.inbox);
        let mut sinks = inbox
            .into_iter()
            .flat_map(|inbox| inbox.sinks.iter_mut().map(|(_, sink)| sink).chain(&mut inbox.matched));
        if let Some(sink) = sinks.find(|sink| {
            matches!(sink.purpose, Purpose::Receive { token: own, .. } | Purpose::Answer { token: own, .. } if own == token)
        }) {
            let room = buffer.as_mut_slice().and_then(|room| room.get_mut(..sink.length));
            let room = room.expect("a redirect is to plain memory that is long enough");
            // Chunks come in any order over rails, so all of it is copied.
            if sink.left < sink.length {
                sink.buffer.finish()?;
                sink.buffer.copy_out(0, room)?;
            }
            sink.buffer = buffer;
            return Ok(true);
        }
        let waiting = self.hub.parcels.entries.values_mut().find_map(|entry| match &mut entry.whereabouts {
            RendezvousState::Arriving(Some((receive, _))) if receive.token == token => Some(receive),
            _ => None,
        });
        Ok(waiting.map(|receive| receive.buffer = buffer).is_some())
    }
}

fn cancel_queued(endpoint: &mut Endpoint, token: Token) -> bool {
    let outbox = &mut endpoint.outbox;
    let Some((before, item)) = outbox.queue.find(token) else { return false };
    // A notice has its put's token, and goes only together with that put.
    let put = if let Item::Message { envelope: Envelope::Notice(_), .. } = item {
        match before.map(Item::access) {
            Some(&Item::Message { source, .. }) if outbox.sources[source].token.is_none() => {
                outbox.queue.remove_before(token)
            }
            _ => return false,
        }
    } else {
        None
    };
    for item in put.into_iter().chain(outbox.queue.remove(token)) {
        endpoint.accesses.deferred -= usize::from(matches!(item, Item::Deferred(_)));
        match *item.access() {
            Item::Message { source, .. } => _ = outbox.sources.remove(source),
            Item::Access {
                request: Control::Get { sink, .. } | Control::Atomic { sink, .. },
                token: None,
            } => {
                endpoint.inbox.sinks.remove(sink as usize);
            }
            _ => {}
        }
    }
    true
}

fn cancel_stream_send(endpoint: &mut Endpoint, token: Token) -> bool {
    let outbox = &mut endpoint.outbox;
    let Some((_, &span)) = outbox.stream.find(token).filter(|(_, span)| span.offset == 0) else {
        return false;
    };
    outbox.stream.remove(token);
    outbox.sources.remove(span.source);
    true
}

fn cancel_offer(endpoint: &mut Endpoint, token: Token, hub: &mut Hub) -> bool {
    let Some(index) = endpoint.outbox.offered_for(token) else { return false };
    !endpoint.outbox.sources[index].follows_put && rendezvous::withdraw(endpoint, index, hub)
}
