//! Taking back an endpoint's operation that has had no effect, and taking a buffer back from one that has.

use super::inbox::Purpose;
use super::outbox::{Item, Outbox};
use super::wire::Control;
use super::{Endpoint, Protocol, rndv};
use crate::Result;
use crate::buffer::{Buffer, EndpointId, Token};

impl Protocol {
    /// Returns whether the operation was taken back. None of the places where it may wait is searched.
    pub fn cancel(&mut self, id: EndpointId, token: Token) -> bool {
        let (Some(endpoint), common) = (self.endpoints.get_mut(id), &mut self.worker.common) else {
            return false;
        };
        // What waited behind the operation may be able to go now.
        common.schedule(id);
        endpoint.stream.cancel(id, token, common)
            || endpoint.initiator.flushes.remove(token).is_some()
            || cancel_queued(endpoint, token)
            || cancel_stream_send(&mut endpoint.outbox, token)
            || rndv::withdraw(&mut endpoint.outbox, token)
    }

    /// Has a receive or a get go on in `buffer`, which must be plain memory that is long enough.
    #[cold]
    pub fn redirect(&mut self, id: EndpointId, token: Token, mut buffer: Buffer) -> Result<bool> {
        let inbox = self.endpoints.get_mut(id).map(|endpoint| &mut endpoint.inbox);
        let mut sinks = inbox
            .into_iter()
            .flat_map(|inbox| inbox.sinks.iter_mut().map(|(_, sink)| sink).chain(&mut inbox.matched));
        let sink = sinks.find(|sink| match sink.purpose {
            Purpose::Receive { token: own, .. } | Purpose::Reply { token: own, .. } => own == token,
            _ => false,
        });
        let Some(sink) = sink else {
            return Ok(self
                .worker
                .rndv
                .waiting_receive(token)
                .map(|receive| receive.buffer = buffer)
                .is_some());
        };
        let room = buffer.as_mut_slice().and_then(|room| room.get_mut(..sink.length));
        let room = room.expect("a redirect is to plain memory that is long enough");
        // Chunks come in any order over rails, so all of it is copied.
        if sink.left < sink.length {
            sink.buffer.finish()?;
            sink.buffer.copy_out(0, room)?;
        }
        sink.buffer = buffer;
        Ok(true)
    }
}

fn cancel_queued(endpoint: &mut Endpoint, token: Token) -> bool {
    let Endpoint { outbox, inbox, initiator, .. } = endpoint;
    let Some((before, item)) = outbox.queue.find(token) else { return false };
    // A notice has its put's token, and goes only together with that put.
    let put = match before.map(Item::as_frames) {
        _ if !item.is_notice() => None,
        Some(&Item::Message { source, .. }) if outbox.sources[source].token.is_none() => {
            outbox.queue.remove_before(token)
        }
        _ => return false,
    };
    for item in put.into_iter().chain(outbox.queue.remove(token)) {
        initiator.deferred -= usize::from(matches!(item, Item::Deferred(_)));
        match *item.as_frames() {
            Item::Message { source, .. } => _ = outbox.sources.remove(source),
            Item::Access {
                request: Control::Get { sink, .. } | Control::Atomic { sink, .. },
                token: None,
            } => {
                inbox.sinks.remove(sink as usize);
            }
            _ => {}
        }
    }
    true
}

fn cancel_stream_send(outbox: &mut Outbox, token: Token) -> bool {
    let Some((_, &span)) = outbox.stream.find(token).filter(|(_, span)| span.offset == 0) else {
        return false;
    };
    outbox.stream.remove(token);
    outbox.sources.remove(span.source);
    true
}
