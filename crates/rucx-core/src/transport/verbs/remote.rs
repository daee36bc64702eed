//! What connections do without the peer's help: fetch an offer, over two rails if there are two, and
//! put, get and update words in its regions.
#![allow(unsafe_code)]

use rucx_verbs::{
    Access, Action, BufferLease, Registration, RemoteAddress, Service, Transfer, TransferError,
};
use slab::Slab;

use super::gpu::{Local, WORTH_REGISTERING};
use super::pinned::{action_of, device_address};
use super::{NewLink, Verbs};
use crate::buffer::Buffer;
use crate::memory::{Atomic, RemoteKey};
use crate::transport::{Exposure, Fetch, FetchId, Fetched, Receiver};

/// Below this length, the sender copies: that is cheaper than registering on both sides.
const WORTH_LENDING: usize = 64 << 10;
/// From this length on, the halves of an offer take a rail each.
const WORTH_SPLITTING: usize = 512 << 10;
/// In place of an exposure's address: the sender's buffer is not all mapped. No loan lies there.
const UNMAPPED: u64 = 0;

/// What an access does.
#[derive(Clone, Copy)]
pub(crate) enum RmaOp {
    Put,
    Get,
    Atomic(Atomic),
}

/// An offer's bytes, as the main link and the first rail may read them.
pub(crate) struct Loans {
    /// None if the buffer is not all mapped.
    main: Option<BufferLease>,
    _rail: Option<Registration>,
}

impl Loans {
    /// The reader needs both halves, so the main link's loan decides.
    pub fn withdraw(&self) -> bool {
        self.main.as_ref().is_none_or(BufferLease::revoke)
    }
}

/// A buffer that devices are using.
struct Job {
    id: FetchId,
    buffer: Buffer,
    /// The links that still work on it.
    links: [Option<usize>; 2],
    outcome: Option<Fetched>,
}

#[derive(Default)]
pub(super) struct Jobs {
    active: Slab<Job>,
    stopped: Vec<Job>,
}

impl Jobs {
    pub fn finish(
        &mut self,
        token: u64,
        link: usize,
        outcome: Result<u64, TransferError>,
        receiver: &mut impl Receiver,
    ) {
        let job = &mut self.active[token as usize];
        job.note_end(
            link,
            match outcome {
                Ok(0) => Fetched::Done,
                Ok(old) => Fetched::Found(old),
                Err(TransferError::Denied) => Fetched::Refused,
                Err(TransferError::Unmapped) => Fetched::Faulted,
            },
        );
        if job.links == [None; 2] {
            self.active.remove(token as usize).report(receiver);
        }
    }

    /// Notes that a link's device has let go of everything.
    pub fn give_up(&mut self, link: usize) {
        let on_link = self.active.iter().filter(|(_, job)| job.links.contains(&Some(link)));
        for index in on_link.map(|(index, _)| index).collect::<Vec<_>>() {
            self.active[index].note_end(link, Fetched::Failed);
            if self.active[index].links == [None; 2] {
                self.stopped.push(self.active.remove(index));
            }
        }
    }

    pub fn has_stopped(&self) -> bool {
        !self.stopped.is_empty()
    }

    pub fn report_stopped(&mut self, receiver: &mut impl Receiver) -> bool {
        self.has_stopped() && self.stopped.drain(..).map(|job| job.report(receiver)).count() > 0
    }
}

impl Job {
    fn note_end(&mut self, link: usize, outcome: Fetched) {
        self.links = self.links.map(|other| other.filter(|&other| other != link));
        self.outcome = self.outcome.filter(|&earlier| earlier != Fetched::Done).or(Some(outcome));
    }

    fn report(self, receiver: &mut impl Receiver) {
        receiver.fetched(self.id, self.buffer, self.outcome.unwrap_or(Fetched::Failed));
    }
}

impl Verbs {
    /// The link's end, if it can reach remote memory.
    fn connection(&self, index: usize) -> Option<&NewLink> {
        Some(&self.links[index].end).filter(|end| end.pipe.iface().service() == Service::Rc)
    }

    /// The first rail of a main link's endpoint, if it works and can reach remote memory.
    fn partner(&self, index: usize) -> Option<(usize, &NewLink)> {
        let (main, index) = (self.links[index].lane, self.links[index].partner?);
        self.links
            .get(index)
            .filter(|link| link.lane.endpoint == main.endpoint && !link.end.pipe.has_ended())?;
        Some((index, self.connection(index)?))
    }

    /// The exposure's key holds the main link's remote key, and above it the rail's or 0.
    pub fn expose(&self, index: usize, bytes: &[u8]) -> Option<(Exposure, Loans)> {
        let end = self.connection(index).filter(|_| bytes.len() >= WORTH_LENDING)?;
        // SAFETY: an `Exposed` is dropped before its buffer.
        let main = match unsafe { BufferLease::new(end.pipe.iface(), bytes) } {
            Ok(main) => main,
            // A copy would end the process. This way the receiver fails the message, for both sides.
            Err(rucx_verbs::Error::Unmapped) => {
                return Some((Exposure { key: 0, address: UNMAPPED }, Loans { main: None, _rail: None }));
            }
            Err(error) => {
                tracing::debug!("{error}; the message will be copied instead");
                return None;
            }
        };
        let (RemoteAddress { address, key }, half) = (main.remote(), bytes.len() / 2);
        let rail = self.partner(index).filter(|_| bytes.len() >= WORTH_SPLITTING).and_then(|(_, end)| {
            let (device, start) = (end.pipe.iface().port().device(), bytes[half..].as_ptr().cast_mut());
            // SAFETY: as above; the device only reads.
            unsafe {
                Registration::at(
                    device,
                    start,
                    bytes.len() - half,
                    Access::REMOTE_READ,
                    address + half as u64,
                )
            }
            .inspect_err(|error| tracing::debug!("{error}; the message will take one rail"))
            .ok()
        });
        let key = u64::from(rail.as_ref().map_or(0, |rail| rail.remote().key)) << 32 | u64::from(key);
        Some((Exposure { key, address }, Loans { main: Some(main), _rail: rail }))
    }

    /// The same for a GPU's buffer, on the main link alone.
    pub fn expose_gpu(&self, index: usize, buffer: &mut Buffer) -> Option<(Exposure, Loans)> {
        let (end, length) = (self.connection(index)?, buffer.len());
        let start = buffer.staged().filter(|_| length >= WORTH_REGISTERING)?.peer_memory()?;
        // SAFETY: an `Exposed` is dropped before its buffer.
        let main =
            unsafe { BufferLease::new(end.pipe.iface(), std::ptr::slice_from_raw_parts(start, length)) }
                .ok()?;
        let RemoteAddress { address, key } = main.remote();
        Some((Exposure { key: key.into(), address }, Loans { main: Some(main), _rail: None }))
    }

    fn fetch_to_gpu(
        &mut self,
        index: usize,
        id: FetchId,
        exposure: Exposure,
        length: usize,
        mut buffer: Buffer,
    ) -> Fetch {
        let local = self.connection(index).and_then(|end| Local::of(end, &mut buffer, length, Action::Read));
        let Some(local) = local else { return Fetch::Over(buffer, Fetched::Failed) };
        let (at, token) = (
            RemoteAddress { address: exposure.address, key: exposure.key as u32 },
            self.jobs.active.vacant_key(),
        );
        // SAFETY: the job keeps the buffer, which the message fits, until the transfer or its link has ended.
        let transfer = unsafe { Transfer::new(Action::Read, at, local.start, length, token as u64) };
        self.links[index].end.pipe.transfer(transfer.with_registration(local.within).claiming(true));
        self.jobs.active.insert(Job { id, buffer, links: [Some(index), None], outcome: None });
        Fetch::Started
    }

    pub fn fetch(
        &mut self,
        index: usize,
        id: FetchId,
        exposure: Exposure,
        length: usize,
        mut buffer: Buffer,
    ) -> Fetch {
        if exposure.address == UNMAPPED {
            return Fetch::Over(buffer, Fetched::Faulted);
        }
        if buffer.is_on_gpu() {
            return self.fetch_to_gpu(index, id, exposure, length, buffer);
        }
        let room =
            buffer.as_mut_slice().and_then(|room| room.get_mut(..length)).filter(|room| !room.is_empty());
        let (Some(room), Some(main)) = (room, self.connection(index)) else {
            return Fetch::Over(buffer, Fetched::Failed);
        };
        let partner = self.partner(index).filter(|_| exposure.key >> 32 != 0);
        let (first, second) = room.split_at_mut(if partner.is_some() { length / 2 } else { length });
        let token = self.jobs.active.vacant_key() as u64;
        let read = |end: &NewLink, room: &mut [u8], offset: usize, key: u64| {
            let at = RemoteAddress { address: exposure.address.wrapping_add(offset as u64), key: key as u32 };
            let within = end.devices.registration_of(end.pipe.iface().port(), room.as_ptr(), room.len());
            // SAFETY: the job keeps the buffer until the transfer or its link has ended.
            let transfer = unsafe { Transfer::new(Action::Read, at, room.as_mut_ptr(), room.len(), token) };
            end.pipe.transfer(transfer.with_registration(within).claiming(offset == 0));
        };
        read(main, first, 0, exposure.key);
        partner.inspect(|(_, end)| read(end, second, first.len(), exposure.key >> 32));
        let links = [Some(index), partner.map(|(index, _)| index)];
        self.jobs.active.insert(Job { id, buffer, links, outcome: None });
        Fetch::Started
    }

    /// What the link's devices need in order to do an access by themselves, if they can.
    pub fn plan(
        &self,
        index: usize,
        key: &RemoteKey,
        address: u64,
        op: RmaOp,
        buffer: &mut Buffer,
    ) -> Option<(Action, RemoteAddress, Local)> {
        let end = self.connection(index).filter(|end| end.context == key.context)?;
        let port = (*key.ports.as_ref()?.get(usize::from(end.port))?)?;
        let has_atomics =
            || port.atomics && end.pipe.iface().port().device().atomics() != rucx_verbs::Atomics::None;
        let action = match op {
            RmaOp::Put => Action::Write,
            RmaOp::Get => Action::Read,
            RmaOp::Atomic(atomic) => action_of(atomic).filter(|_| has_atomics())?,
        };
        let at = RemoteAddress { address: device_address(key.extent, address), key: port.key };
        Some((action, at, Local::of(end, buffer, buffer.len(), action)?))
    }

    /// Starts an access that has been planned.
    pub fn access(
        &mut self,
        index: usize,
        id: FetchId,
        plan: (Action, RemoteAddress, Local),
        buffer: Buffer,
        fenced: bool,
    ) {
        let ((action, at, local), token) = (plan, self.jobs.active.vacant_key() as u64);
        // SAFETY: the job keeps the buffer until the transfer or its link has ended.
        let transfer = unsafe { Transfer::new(action, at, local.start, buffer.len(), token) };
        self.links[index].end.pipe.transfer(transfer.with_registration(local.within).fenced(fenced));
        self.jobs.active.insert(Job { id, buffer, links: [Some(index), None], outcome: None });
    }
}
