//! Accesses that the link's hardware does by itself, as an RDMA card does.
//!
//! Such an access overtakes none that went as frames, unless its buffer is a GPU's and no fence lies between, and whatever is queued after it waits for it. Failover could
//! not tell whether one had taken effect, so it has none.

use super::RemoteAddress;
use crate::Error;
use crate::buffer::{Buffer, Outcome, Started, Token};
use crate::memory::Denial;
use crate::proto::inbox::{Purpose, Sink};
use crate::proto::outbox::Item;
use crate::proto::wire::Control;
use crate::proto::{Common, Endpoint, EndpointIo, device};
use crate::transport::{Fetched, RmaOp, peer_lost, unmapped_buffer};

#[derive(Default)]
pub(in crate::proto) struct Offloads {
    /// How many the link has been given, and has finished. They end in order.
    issued: u64,
    done: u64,
    /// The worker's count of fences at the latest one.
    fences: u64,
}

impl Offloads {
    pub fn are_done(&self) -> bool {
        self.done >= self.issued
    }
}

/// Gives an access and its buffer to the link, if that can do it.
#[inline]
pub(super) fn try_start(
    io: &mut EndpointIo<'_>,
    at: RemoteAddress<'_>,
    op: RmaOp,
    buffer: &mut Buffer,
    token: Token,
) -> Option<Started> {
    let is_for_link = at.key.ports.is_some() && !device::may_copy_directly(io, at.key, buffer);
    if is_for_link { start(io, at, op, buffer, token) } else { None }
}

fn start(
    io: &mut EndpointIo<'_>,
    at: RemoteAddress<'_>,
    op: RmaOp,
    buffer: &mut Buffer,
    token: Token,
) -> Option<Started> {
    let EndpointIo { endpoint, worker, transports } = io;
    let Endpoint { id, lanes, initiator, outbox, inbox, counters, .. } = &mut **endpoint;
    // Otherwise one short access from memory that is not registered would take all behind it off the link's hardware.
    let may_overtake = |(serial, fences)| initiator.is_confirmed(serial) && fences == worker.rma.fences;
    let is_next =
        initiator.are_confirmed() || (buffer.is_on_gpu() && may_overtake(initiator.on_device.unfenced_since));
    let link = lanes.main.link.filter(|_| is_next && lanes.main.journal.is_none());
    let (post, size) = (transports.by_device(link?, at.key, at.address, op, buffer)?, buffer.len());
    // The port nearest to a GPU may be a rail's, whatever the size.
    let weight = if buffer.is_on_gpu() { usize::MAX } else { size };
    let (fetches, length) = match op {
        RmaOp::Put => {
            counters.direct.sent(size);
            (false, 0)
        }
        RmaOp::Get => {
            counters.direct.received(size);
            (true, size)
        }
        RmaOp::Atomic(atomic) => (atomic.fetch, 0),
    };
    // The number is only for flushes to find its failure by. The target has nothing to confirm.
    let serial = initiator.issue();
    initiator.handle_reply(serial);
    let sink = Sink::new(Buffer::empty(), length, Purpose::Offload { token: Some(token), serial, fetches });
    let offloads = &mut initiator.offloads;
    let is_fenced = std::mem::replace(&mut offloads.fences, worker.rma.fences) != worker.rma.fences;
    let fetch = worker.fetches.insert((*id, sink));
    let is_copied = post(fetch, std::mem::replace(buffer, Buffer::empty()), is_fenced).is_some();
    if is_copied {
        worker.fetches[fetch].1.purpose = Purpose::Offload { token: None, serial, fetches };
    }
    inbox.fetching += 1;
    offloads.issued += 1;
    let issued = offloads.issued;
    match outbox.queue.back_mut() {
        Some(Item::Offloaded(count)) => *count = issued,
        _ => endpoint.enqueue(None, Item::Offloaded(issued), worker),
    }
    // The target sees nothing of this access, and may be the side that dials rails.
    if endpoint.note_rendezvous(weight, worker) {
        endpoint.outbox.controls.push_back(Control::WantsRails);
    }
    Some(if is_copied { Started::DONE } else { Started::Pending })
}

/// Whether an [`Item::Offloaded`] that has left the front of the queue is over.
pub fn have_ended(EndpointIo { endpoint, transports, .. }: &mut EndpointIo<'_>, count: u64) -> bool {
    let have_ended = endpoint.initiator.offloads.done >= count;
    let is_awaited = !endpoint.outbox.queue.is_empty() || endpoint.is_closing();
    if let Some(link) = endpoint.lanes.main.link.filter(|_| is_awaited && !have_ended) {
        transports.request_completions(link);
    }
    have_ended
}

/// Completes an access that the link has done. A refusal is reported as that of frames would be.
pub fn handle_offloaded(endpoint: &mut Endpoint, sink: Sink, outcome: Fetched, common: &mut Common) {
    let Sink { purpose: Purpose::Offload { token, serial, fetches }, length, .. } = sink else { return };
    drop(sink);
    let Endpoint { id, ref mut initiator, ref mut inbox, ref name, .. } = *endpoint;
    inbox.fetching -= 1;
    initiator.offloads.done += 1;
    common.schedule(id);
    let refusal = || Error::from(Denial::Unknown).about(name);
    let result = match outcome {
        Fetched::Found(old) if fetches => Ok(Outcome::of_atomic(old)),
        Fetched::Done | Fetched::Found(_) => Ok(Outcome { tag: 0, length }),
        Fetched::Refused if fetches => Err(refusal()),
        Fetched::Refused => {
            initiator.failures.note(serial, refusal(), false);
            Ok(Outcome::default())
        }
        Fetched::Faulted => Err(unmapped_buffer()),
        Fetched::Failed | Fetched::Withdrawn => Err(peer_lost().about(name)),
    };
    match (token, result) {
        (Some(token), result) => initiator.complete((token, serial), Buffer::empty(), result, common),
        (None, Err(error)) => initiator.failures.note(serial, error, false),
        (None, Ok(_)) => {}
    }
}
