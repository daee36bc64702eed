//! RDMA reads, writes and atomics: the zero-copy rendezvous, over two rails if there are two, and RMA.
//!
//! GPU memory needs a kernel module of the GPU's maker, and the registration is the probe for it. Where one is refused,
//! nothing has been posted, and the bytes are staged through host memory as on any other link.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use rucx_verbs::{Access, Action, BufferLease, Registration, RemoteAddress, Transfer, TransferError};
use slab::Slab;

use super::{NewLink, Verbs};
use crate::buffer::Buffer;
use crate::transport::{Exposed, Exposure, FetchId, Fetched, Receiver};

/// Below these lengths, copying is cheaper than a registration for one transfer.
const WORTH_REGISTERING: usize = 64 << 10;
const WORTH_REGISTERING_GPU: usize = 512 << 10;
/// A shorter write is copied by the processor, whatever is registered, so it cannot come from a GPU.
const SHORTEST_ON_GPU: usize = 1 << 10;
/// From this length on, the halves of a message take a rail each.
const WORTH_SPLITTING: usize = 512 << 10;
/// In place of an exposure's address: the sender's buffer is not all mapped. No lease lies there.
pub(super) const UNMAPPED: u64 = 0;

/// A send's buffer, registered for the main link and the first rail to read.
pub(crate) struct RendezvousSource {
    /// None if the buffer is not all mapped.
    main: Option<BufferLease>,
    rail: Option<Registration>,
}

impl RendezvousSource {
    pub(super) fn on_host(
        main: &NewLink,
        rail: Option<&NewLink>,
        bytes: &[u8],
    ) -> Option<(Exposure, Exposed)> {
        if bytes.len() < WORTH_REGISTERING {
            return None;
        }
        // SAFETY: an `Exposed` is dropped before its buffer.
        let lease = match unsafe { BufferLease::new(main.raw.iface(), bytes) } {
            Ok(lease) => lease,
            // A copy would end the process. This way the receiver fails the message, for both sides.
            Err(rucx_verbs::Error::Unmapped) => return Some(Self { main: None, rail: None }.expose()),
            Err(error) => {
                tracing::debug!("{error}; the message will be copied instead");
                return None;
            }
        };
        let rail = rail.filter(|_| bytes.len() >= WORTH_SPLITTING).and_then(|rail| {
            let (first, second) = bytes.split_at(bytes.len() / 2);
            // Both devices see the bytes at the same address, so the exposure needs only one.
            let (device, seen_at) =
                (rail.raw.iface().port().device(), lease.remote().address + first.len() as u64);
            // SAFETY: as above; the device only reads.
            unsafe {
                Registration::at(
                    device,
                    second.as_ptr().cast_mut(),
                    second.len(),
                    Access::REMOTE_READ,
                    seen_at,
                )
            }
            .inspect_err(|error| tracing::debug!("{error}; the message will take one rail"))
            .ok()
        });
        Some(Self { main: Some(lease), rail }.expose())
    }

    pub(super) fn on_gpu(main: &NewLink, buffer: &mut Buffer) -> Option<(Exposure, Exposed)> {
        let length = buffer.len();
        let start = buffer.staged().filter(|_| length >= WORTH_REGISTERING_GPU)?.peer_memory()?;
        // SAFETY: an `Exposed` is dropped before its buffer.
        let lease =
            unsafe { BufferLease::new(main.raw.iface(), std::ptr::slice_from_raw_parts(start, length)) };
        Some(Self { main: Some(lease.ok()?), rail: None }.expose())
    }

    /// The exposure's key holds the main link's remote key, and above it the rail's or 0.
    fn expose(self) -> (Exposure, Exposed) {
        let main =
            self.main.as_ref().map_or(RemoteAddress { address: UNMAPPED, key: 0 }, BufferLease::remote);
        let rail_key = self.rail.as_ref().map_or(0, |rail| rail.remote().key);
        let key = u64::from(rail_key) << 32 | u64::from(main.key);
        (Exposure { key, address: main.address }, Exposed::Verbs(Box::new(self)))
    }

    /// The reader needs both halves, so the main link's lease decides.
    pub fn withdraw(&self) -> bool {
        self.main.as_ref().is_none_or(BufferLease::revoke)
    }
}

/// One link's work request, for a part of a buffer.
pub(crate) struct RmaPlan {
    action: Action,
    remote: RemoteAddress,
    local: *mut u8,
    length: usize,
    registration: Option<Arc<Registration>>,
    /// It first claims the lease that it reads from, so that the sender can no longer withdraw that.
    claims: bool,
}

impl RmaPlan {
    /// Fails unless the link's device can do `action` on that part of the buffer.
    pub(super) fn new(
        end: &NewLink,
        action: Action,
        remote: RemoteAddress,
        buffer: &mut Buffer,
        part: Range<usize>,
    ) -> Option<Self> {
        let (port, length, is_on_gpu) = (end.raw.iface().port(), part.len(), buffer.is_on_gpu());
        let start = match action {
            _ if part.end > buffer.len() => None,
            _ if is_on_gpu => buffer.staged().filter(|_| length >= SHORTEST_ON_GPU)?.peer_memory(),
            Action::Read => buffer.as_mut_slice().map(<[u8]>::as_mut_ptr),
            _ => buffer.as_slice().map(|bytes| bytes.as_ptr().cast_mut()),
        };
        let local = start?.wrapping_add(part.start);
        let mut registration = end.devices.registration_of(port, local, length);
        // `rucx-verbs` registers or copies host memory when it must. Only a registration will do for a GPU's.
        let access = if action == Action::Read { Access::LOCAL_WRITE } else { Access::LOCAL_READ };
        if is_on_gpu
            && !registration.as_ref().is_some_and(|found| found.covers(port.device(), local, length, access))
        {
            if length < WORTH_REGISTERING_GPU {
                return None;
            }
            // SAFETY: the transfer that takes this ends before its buffer is given back.
            registration =
                Some(Arc::new(unsafe { Registration::new(port.device(), local, length, access) }.ok()?));
        }
        Some(Self { action, remote, local, length, registration, claims: false })
    }
}

/// The plans for one buffer, each with its link.
type Parts = [Option<(usize, RmaPlan)>; 2];

impl Verbs {
    pub(super) fn plan_fetch(
        &self,
        index: usize,
        exposure: Exposure,
        length: usize,
        buffer: &mut Buffer,
    ) -> Option<Parts> {
        let rail = self.rc_rail(index).filter(|_| exposure.key >> 32 != 0 && !buffer.is_on_gpu());
        let mut read = |end, key: u64, part: Range<usize>| {
            let remote =
                RemoteAddress { address: exposure.address.wrapping_add(part.start as u64), key: key as u32 };
            RmaPlan::new(end, Action::Read, remote, buffer, part)
        };
        let middle = if rail.is_some() { length / 2 } else { length };
        let first = read(self.rc(index).filter(|_| length > 0)?, exposure.key, 0..middle)?;
        let second = match rail {
            Some((rail, end)) => Some((rail, read(end, exposure.key >> 32, middle..length)?)),
            None => None,
        };
        Some([Some((index, RmaPlan { claims: true, ..first })), second])
    }

    /// The plans must have been made for `buffer`.
    pub(super) fn post(&mut self, id: FetchId, buffer: Buffer, parts: Parts, fenced: bool) {
        let links = parts.each_ref().map(|part| part.as_ref().map(|(index, _)| *index));
        let token = self.operations.posted.insert(Operation { id, buffer, links, outcome: Fetched::Done });
        for (index, RmaPlan { action, remote, local, length, registration, claims }) in
            parts.into_iter().flatten()
        {
            // SAFETY: the operation keeps the buffer until the transfer or its link has ended.
            let transfer = unsafe { Transfer::new(action, remote, local, length, token as u64) };
            self.links[index]
                .end
                .raw
                .transfer(transfer.with_registration(registration).claiming(claims).fenced(fenced));
        }
    }
}

/// A buffer that devices are using.
struct Operation {
    id: FetchId,
    buffer: Buffer,
    /// The links that still work on it.
    links: [Option<usize>; 2],
    outcome: Fetched,
}

impl Operation {
    /// Notes the end of a link's part, and returns whether it was the last.
    fn end_part(&mut self, link: usize, outcome: Fetched) -> bool {
        self.links = self.links.map(|other| other.filter(|&other| other != link));
        if self.outcome == Fetched::Done {
            self.outcome = outcome;
        }
        self.links == [None; 2]
    }
}

#[derive(Default)]
pub(super) struct Operations {
    posted: Slab<Operation>,
    /// They wait for the next poll, since closing a link has no receiver to tell.
    aborted: Vec<Operation>,
}

impl Operations {
    pub fn complete(
        &mut self,
        token: u64,
        link: usize,
        outcome: Result<u64, TransferError>,
        receiver: &mut impl Receiver,
    ) {
        let outcome = match outcome {
            Ok(0) => Fetched::Done,
            Ok(old) => Fetched::Found(old),
            Err(TransferError::Denied) => Fetched::Refused,
            Err(TransferError::Unmapped) => Fetched::Faulted,
        };
        if self.posted[token as usize].end_part(link, outcome) {
            let Operation { id, buffer, outcome, .. } = self.posted.remove(token as usize);
            receiver.fetched(id, buffer, outcome);
        }
    }

    /// Notes that a link's device has let go of everything.
    pub fn abort(&mut self, link: usize) {
        let on_link = self.posted.iter().filter(|(_, operation)| operation.links.contains(&Some(link)));
        for token in on_link.map(|(token, _)| token).collect::<Vec<_>>() {
            if self.posted[token].end_part(link, Fetched::Failed) {
                self.aborted.push(self.posted.remove(token));
            }
        }
    }

    pub fn has_aborted(&self) -> bool {
        !self.aborted.is_empty()
    }

    pub fn report_aborted(&mut self, receiver: &mut impl Receiver) -> bool {
        let any = self.has_aborted();
        for Operation { id, buffer, outcome, .. } in self.aborted.drain(..) {
            receiver.fetched(id, buffer, outcome);
        }
        any
    }
}
