//! Accesses that need no help from the target: to this context's own region, to a neighbour's mapped memory, or by a
//! kernel copy. Where none of these works, the access goes as frames, and the target says why if it must.
//!
//! No call waits for a peer, so an access may begin before its link is there or its region is mapped. It is then
//! *deferred*: it waits in the endpoint's queue, and the ways are tried when its turn comes. A target that makes no
//! progress would never serve its frames.

use std::sync::Arc;

use super::endpoint::Endpoint;
use super::hub::Hub;
use super::outbox::{Deferred, Item};
use super::wire::{Control, Envelope};
use crate::Result;
use crate::buffer::{Buffer, Outcome, Token};
use crate::memory::{Atomic, Region, RemoteKey, View};
use crate::transport::{Fetched, LinkId, Transports, unmapped_buffer};

pub(super) enum Direct<'a> {
    Own(Arc<Region>),
    Mapped(&'a View),
    Kernel(&'a Transports, LinkId, &'a RemoteKey),
}

impl<'a> Direct<'a> {
    /// The way for an access that begins now.
    #[inline]
    pub fn find(
        endpoint: &mut Endpoint,
        key: &'a RemoteKey,
        hub: &mut Hub,
        transports: &'a Transports,
    ) -> Option<Self> {
        if endpoint.accesses.direct != key.context {
            return None;
        }
        Self::to_neighbour(endpoint, key, hub, transports)
    }

    #[inline]
    fn to_neighbour(
        endpoint: &mut Endpoint,
        key: &'a RemoteKey,
        hub: &mut Hub,
        transports: &'a Transports,
    ) -> Option<Self> {
        endpoint.accesses.was_direct = true;
        match key.view() {
            Some(view) => Some(Self::Mapped(view)),
            None if key.context == hub.regions.context => {
                hub.region(key.extent.id).ok().cloned().map(Self::Own)
            }
            None => Some(Self::Kernel(transports, endpoint.lanes.main.link?, key)),
        }
    }

    /// Returns `None` if the put has to go as frames.
    pub fn put(&self, address: u64, data: &mut Buffer) -> Option<Result<()>> {
        for_each_run(data.len(), |offset, end, outcome| {
            let address = address + offset as u64;
            data.read(offset, end, |bytes| {
                *outcome = match *self {
                    Self::Own(ref region) => done_if(region.put(address, bytes).is_ok()),
                    Self::Mapped(view) => done_if(view.put(address, bytes)),
                    Self::Kernel(transports, link, key) => transports.put(link, key, address, bytes),
                };
                if *outcome == Fetched::Done { bytes.len() } else { 0 }
            })
        })
    }

    /// Likewise.
    pub fn get(&self, address: u64, buffer: &mut Buffer) -> Option<Result<()>> {
        for_each_run(buffer.len(), |offset, end, outcome| {
            let address = address + offset as u64;
            buffer.write(offset, end, |room| {
                *outcome = match *self {
                    Self::Own(ref region) => done_if(region.get(address, room).is_ok()),
                    Self::Mapped(view) => done_if(view.get(address, room)),
                    Self::Kernel(transports, link, key) => transports.get(link, key, address, room),
                };
                if *outcome == Fetched::Done { room.len() } else { 0 }
            })
        })
    }

    pub fn atomic(&self, address: u64, atomic: Atomic) -> Option<u64> {
        match self {
            Self::Own(region) => region.atomic(address, atomic).ok(),
            Self::Mapped(view) => view.atomic(address, atomic),
            Self::Kernel(..) => None,
        }
    }
}

fn done_if(done: bool) -> Fetched {
    if done { Fetched::Done } else { Fetched::Failed }
}

/// Calls `step` with what is left of `0..length` until that is nothing. Returns `None` if a step stalls.
fn for_each_run(
    length: usize,
    mut step: impl FnMut(usize, usize, &mut Fetched) -> Result<usize>,
) -> Option<Result<()>> {
    let mut offset = 0;
    while offset < length {
        let mut outcome = Fetched::Failed;
        match step(offset, length, &mut outcome) {
            Ok(count @ 1..) => offset += count,
            // As frames, the bytes would be copied by a CPU, whose process that would end.
            _ if outcome == Fetched::Faulted => return Some(Err(unmapped_buffer())),
            _ => return None,
        }
    }
    Some(Ok(()))
}

/// Whether an access that cannot be direct now might be when its turn comes. Ask this before [`Direct::find`],
/// since the mapping may arrive in between.
#[inline]
pub(super) fn may_open_later(endpoint: &Endpoint, key: &RemoteKey, transports: &Transports) -> bool {
    let accesses = &endpoint.accesses;
    !endpoint.life.connected
        || (accesses.neighbour == key.context
            && (is_opening(endpoint, key, transports) || accesses.deferred > 0))
}

/// Whether the neighbour's service thread is about to open a way.
#[inline]
fn is_opening(endpoint: &Endpoint, key: &RemoteKey, transports: &Transports) -> bool {
    key.is_resolving() || endpoint.lanes.main.link.is_some_and(|link| transports.awaits_admission(link))
}

/// Acts on a deferred access that has been taken from the front of the queue. Returns false if it has to wait.
#[cold]
pub(super) fn resume(
    endpoint: &mut Endpoint,
    token: Option<Token>,
    deferred: Box<Deferred>,
    hub: &mut Hub,
    transports: &Transports,
) -> bool {
    let Deferred { serial, ref key, ref frames } = *deferred;
    let accesses = &endpoint.accesses;
    let is_open = accesses.neighbour == key.context && accesses.is_confirmed(accesses.last_as_frames);
    let may_open = is_open && is_opening(endpoint, key, transports);
    let direct = if is_open { Direct::to_neighbour(endpoint, key, hub, transports) } else { None };
    let ended = direct.and_then(|direct| perform(&direct, endpoint, frames));
    if ended.is_none() && may_open {
        endpoint.outbox.queue.restore((token, Item::Deferred(deferred)));
        if !hub.mapping.contains(&endpoint.id) {
            hub.mapping.push(endpoint.id);
        }
        return false;
    }
    endpoint.accesses.deferred -= 1;
    let Some((buffer, result)) = ended else {
        endpoint.accesses.last_as_frames = endpoint.accesses.last_as_frames.max(serial);
        endpoint.outbox.queue.restore((token, deferred.frames));
        return true;
    };
    endpoint.accesses.confirm(serial);
    // A put without a token has a notice behind it, which has the token and must not announce a failure.
    let is_notice = |item: &Item| matches!(item, Item::Message { envelope: Envelope::Notice(_), .. });
    let token = match token {
        None if result.is_err() => match endpoint.outbox.queue.pop_front_if(is_notice) {
            Some(Item::Message { source, .. }) => endpoint.outbox.sources.remove(source).token,
            _ => None,
        },
        token => token,
    };
    if let Some(token) = token {
        endpoint.end_access(token, serial, buffer, result, hub);
    }
    true
}

/// Does what `frames` would ask the target to do. If that has ended it, returns its buffer and its result.
fn perform(direct: &Direct<'_>, endpoint: &mut Endpoint, frames: &Item) -> Option<(Buffer, Result<Outcome>)> {
    let Endpoint { outbox, inbox, counters, .. } = endpoint;
    match *frames {
        Item::Message { envelope: Envelope::Put { address, .. }, source, .. } => {
            let result = direct.put(address, &mut outbox.sources[source].data)?;
            let data = outbox.sources.remove(source).data;
            counters.direct.sent(data.len());
            Some((data, result.map(|()| Outcome::default())))
        }
        Item::Access { request: Control::Get { sink, address, length, .. }, .. } => {
            let result = direct.get(address, &mut inbox.sinks.get_mut(sink as usize)?.buffer)?;
            counters.direct.received(length);
            Some((inbox.sinks.remove(sink as usize).buffer, result.map(|()| Outcome { tag: 0, length })))
        }
        Item::Access { request: Control::Atomic { sink, address, atomic, .. }, .. } => {
            let old = direct.atomic(address, atomic)?;
            if atomic.fetch {
                inbox.sinks.try_remove(sink as usize);
            }
            Some((Buffer::empty(), Ok(Outcome { tag: old, length: 0 })))
        }
        _ => None,
    }
}
