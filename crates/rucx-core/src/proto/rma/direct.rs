//! Accesses that need no help from the target: to this context's own region, to a same-host peer's mapped memory, or by a
//! kernel copy. Where none of these works, the access goes as frames, and the target says why if it must.
//!
//! No call waits for a peer, so an access may begin before its link is there or its region is mapped. It is then
//! *deferred*: it waits in the endpoint's queue, and the ways are tried when its turn comes. A target that makes no
//! progress would never serve its frames.

use std::sync::Arc;

use super::List;
use super::target::RegionCache;
use crate::Result;
use crate::buffer::{Buffer, Outcome, Token};
use crate::memory::{Atomic, Region, RemoteKey, View};
use crate::proto::outbox::Item;
use crate::proto::wire::Control;
use crate::proto::{Endpoint, EndpointIo, Envelope};
use crate::transport::{Fetched, LinkId, Transports, unmapped_buffer};

/// An access that began before it could be known whether the target's memory is within reach.
pub(in crate::proto) struct Deferred {
    pub(super) serial: u64,
    pub(super) key: RemoteKey,
    /// What is sent if it is not.
    pub frames: Item,
}

pub(super) enum Direct<'a> {
    Own(Arc<Region>),
    Mapped(&'a View),
    Kernel(&'a Transports, LinkId, &'a RemoteKey),
}

impl<'a> Direct<'a> {
    /// The way for an access that begins now.
    #[inline]
    pub fn find(io: &'a mut EndpointIo<'_>, key: &'a RemoteKey) -> Option<Self> {
        if io.endpoint.initiator.direct_peer != key.context {
            return None;
        }
        Self::to_local_peer(io.endpoint, &mut io.worker.rma.regions, io.transports, key)
    }

    #[inline]
    fn to_local_peer(
        endpoint: &mut Endpoint,
        regions: &mut RegionCache,
        transports: &'a Transports,
        key: &'a RemoteKey,
    ) -> Option<Self> {
        endpoint.initiator.was_direct = true;
        match key.view() {
            Some(view) => Some(Self::Mapped(view)),
            None if key.context == regions.all.context => {
                regions.get(key.extent.id).ok().cloned().map(Self::Own)
            }
            None => Some(Self::Kernel(transports, endpoint.lanes.main.link?, key)),
        }
    }

    /// Returns `None` if the put has to go as frames.
    pub fn put(&self, address: u64, data: &mut Buffer) -> Option<Result<()>> {
        self.suits(data)?;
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
        self.suits(buffer)?;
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

    /// A buffer that is a part of a region holds that region's lock, and must not wait for another's or its own.
    fn suits(&self, buffer: &mut Buffer) -> Option<()> {
        (!(matches!(self, Self::Own(_)) && buffer.is_window())).then_some(())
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
pub(super) fn may_open_later(io: &EndpointIo<'_>, key: &RemoteKey) -> bool {
    let Endpoint { state, initiator, .. } = &*io.endpoint;
    !state.has_connected()
        || (initiator.local_peer == key.context && (is_opening(io, key) || initiator.deferred > 0))
}

/// Whether the peer's service thread is about to open a way.
#[inline]
fn is_opening(io: &EndpointIo<'_>, key: &RemoteKey) -> bool {
    key.is_resolving() || io.endpoint.lanes.main.link.is_some_and(|link| io.transports.awaits_admission(link))
}

/// Acts on a deferred access that has been taken from the front of the queue. Returns false if it has to wait.
#[cold]
pub fn resume_deferred(io: &mut EndpointIo<'_>, token: Option<Token>, mut deferred: Box<Deferred>) -> bool {
    let (Deferred { serial, key, frames }, initiator) = (&mut *deferred, &io.endpoint.initiator);
    let is_allowed = initiator.local_peer == key.context && initiator.is_confirmed(initiator.last_as_frames);
    let (serial, may_open) = (*serial, is_allowed && is_opening(io, key));
    let EndpointIo { endpoint, worker, transports } = io;
    let ended = match frames {
        _ if !is_allowed => None,
        Item::List(list) => copy_list(list, key, endpoint, &mut worker.rma.regions, transports),
        _ => Direct::to_local_peer(endpoint, &mut worker.rma.regions, transports, key)
            .and_then(|direct| perform(&direct, endpoint, frames)),
    };
    let Endpoint { id, initiator, outbox, .. } = &mut **endpoint;
    if ended.is_none() && may_open {
        outbox.queue.restore((token, Item::Deferred(deferred)));
        if !worker.rma.awaiting_mapping.contains(id) {
            worker.rma.awaiting_mapping.push(*id);
        }
        return false;
    }
    initiator.deferred -= 1;
    let Some((buffer, result)) = ended else {
        initiator.last_as_frames = initiator.last_as_frames.max(serial);
        outbox.queue.restore((token, deferred.frames));
        return true;
    };
    initiator.confirm(serial);
    // A put without a token has a notice behind it, which has the token and must not announce a failure.
    let token = if token.is_none() && result.is_err() { outbox.drop_notice() } else { token };
    if let Some(token) = token {
        initiator.complete((token, serial), buffer, result, &mut worker.common);
    }
    true
}

/// Like [`perform`], for a list.
fn copy_list(
    List { is_put, blocks, .. }: &mut List,
    key: &RemoteKey,
    endpoint: &mut Endpoint,
    regions: &mut RegionCache,
    transports: &mut Transports,
) -> Option<(Buffer, Result<Outcome>)> {
    let link = match Direct::to_local_peer(endpoint, regions, transports, key)? {
        Direct::Kernel(_, link, _) => Some(link),
        _ => None,
    };
    // After a failure, the blocks are tried one by one to find out why.
    if !link.is_some_and(|link| transports.copy_blocks(link, key, *is_put, blocks)) {
        let direct = Direct::to_local_peer(endpoint, regions, transports, key)?;
        for (address, block) in &mut *blocks {
            if let Err(error) =
                if *is_put { direct.put(*address, block) } else { direct.get(*address, block) }?
            {
                return Some((Buffer::empty(), Err(error)));
            }
        }
    }
    let (length, traffic) =
        (blocks.iter().map(|(_, block)| block.len()).sum(), &mut endpoint.counters.direct);
    if *is_put {
        traffic.sent(length)
    } else {
        traffic.received(length)
    }
    Some((Buffer::empty(), Ok(Outcome::default())))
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
            Some((Buffer::empty(), Ok(Outcome::of_atomic(old))))
        }
        _ => None,
    }
}
