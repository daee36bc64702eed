//! What devices need in order to read, write or do an atomic on a peer's memory, and how a long transfer is shared among rails.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use rucx_verbs::{Action, Atomics, MAX_COPIED_WRITE, Registration, RemoteAddress, Service, Transfer};

use super::cache::{Need, Purpose};
use super::regions::{self, PortKey};
use super::{NewLink, Verbs, gpu};
use crate::buffer::Buffer;
use crate::memory::RemoteKey;
use crate::memory::device::GpuRun;
use crate::transport::{Exposure, RmaOp};

/// Below this length, copying is cheaper than even a registration that is kept.
pub(super) const WORTH_CACHING: usize = 32 << 10;
/// Likewise, than a registration of GPU memory for one transfer.
pub(super) const WORTH_REGISTERING_GPU: usize = 512 << 10;
/// From this length on, a transfer is shared among rails and their queue pairs, in multiples of a full packet.
pub(super) const WORTH_SPLITTING: usize = 512 << 10;
const PACKET: usize = 4096;
/// A bit stands for each part.
const MAX_PARTS: usize = u32::BITS as usize;

/// The bytes of a transfer that one queue pair carries.
#[derive(Clone)]
pub(super) struct Part {
    pub link: usize,
    channel: u8,
    key: u32,
    bytes: Range<usize>,
    /// It covers the whole buffer. Without one, `rucx-verbs` registers or copies host memory as it must.
    registration: Option<Arc<Registration>>,
}

/// The work requests for one buffer.
pub(crate) struct RmaPlan {
    action: Action,
    /// Where the peer's devices see the first byte.
    address: u64,
    local: *mut u8,
    is_on_gpu: bool,
    /// The lease that it reads from, which it first claims so that the sender can no longer withdraw it.
    lease: Option<u16>,
    /// The id of the region that it accesses, whose key it has been checked against.
    region: Option<u64>,
    /// The part on the main link's first channel, which can also stand in for any of the others.
    first: Part,
    others: Vec<Part>,
}

// SAFETY: the pointer is into a buffer that goes wherever the plan does.
unsafe impl Send for RmaPlan {}

impl RmaPlan {
    /// Fails unless the link's device can do `action` on the first `length` bytes of the buffer.
    fn new(
        (link, end): (usize, &NewLink),
        action: Action,
        RemoteAddress { address, key }: RemoteAddress,
        buffer: &mut Buffer,
        length: usize,
    ) -> Option<Self> {
        // An empty buffer has no run, and needs no registration.
        let is_on_gpu = length > 0 && buffer.is_on_gpu();
        let local = match action {
            _ if length > buffer.len() => None,
            _ if is_on_gpu => buffer.staged()?.rdma_run().map(GpuRun::start),
            _ if length == 0 => Some(std::ptr::dangling_mut()),
            Action::Read => buffer.as_mut_slice().map(<[u8]>::as_mut_ptr),
            _ => buffer.as_slice().map(|bytes| bytes.as_ptr().cast_mut()),
        }?;
        let first = Part { link, channel: 0, key, bytes: 0..length, registration: None };
        let mut plan =
            Self { action, address, local, is_on_gpu, lease: None, region: None, first, others: Vec::new() };
        plan.first.registration = if is_on_gpu {
            Some(plan.register_gpu(end, &buffer.staged()?.only_run()?.part(0, length))?)
        } else {
            plan.register_host(end, length)
        };
        Some(plan)
    }

    fn need<'a>(&self, end: &'a NewLink, length: usize) -> Need<'a> {
        let purpose = if self.action == Action::Read { Purpose::Read } else { Purpose::Write };
        Need { device: end.device(), start: self.local, length, purpose }
    }

    /// The registration of the buffer's region, or else one from the cache.
    fn register_host(&self, end: &NewLink, length: usize) -> Option<Arc<Registration>> {
        if length <= MAX_COPIED_WRITE && self.action != Action::Read {
            return None;
        }
        let need = self.need(end, length);
        let region = end.devices.registration_of(&need);
        if region.is_some() || length < WORTH_CACHING {
            return region;
        }
        // SAFETY: the transfer that takes this ends before its buffer is given back.
        unsafe { end.devices.cached(&need) }?.ok()
    }

    /// Only a registration will do for a GPU's memory.
    fn register_gpu(&self, end: &NewLink, run: &GpuRun) -> Option<Arc<Registration>> {
        let need = self.need(end, run.len());
        match end.devices.registration_of(&need) {
            None if run.len() >= WORTH_REGISTERING_GPU => {
                // SAFETY: the transfer that takes this ends before its buffer is given back.
                unsafe { gpu::register(need.device, run, need.access(), run.address()) }.ok().map(Arc::new)
            }
            found => found,
        }
    }

    pub(super) fn is_fetch(&self) -> bool {
        self.lease.is_some()
    }

    pub(super) fn is_striped(&self) -> bool {
        !self.others.is_empty()
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &Part> {
        std::iter::once(&self.first).chain(&self.others)
    }

    pub(super) fn main_link(&self) -> usize {
        self.first.link
    }

    /// Has the first part's queue pair carry this part too, and tells whether it did not already.
    pub(super) fn move_to_main(&mut self, part: usize) -> bool {
        let Some(other) = part.checked_sub(1).map(|index| &mut self.others[index]) else { return false };
        let is_elsewhere = (other.link, other.channel) != (self.first.link, 0);
        *other = Part { bytes: other.bytes.clone(), ..self.first.clone() };
        is_elsewhere
    }

    /// One part's link, and its transfer.
    ///
    /// # Safety
    /// The plan's buffer is kept until the transfer or its link has ended.
    pub(super) unsafe fn transfer(&self, index: usize, token: u64) -> (usize, Transfer) {
        let Part { link, channel, key, ref bytes, ref registration } =
            *self.parts().nth(index).expect("it is one of the parts");
        let remote = RemoteAddress { address: self.address, key }.plus(bytes.start);
        // SAFETY: by the caller's promise.
        let transfer = unsafe {
            Transfer::new(self.action, remote, self.local.wrapping_add(bytes.start), bytes.len(), token)
        };
        let is_optional = self.is_fetch() || (link, channel) != (self.first.link, 0);
        let transfer = transfer
            .with_registration(registration.clone())
            .on_gpu(self.is_on_gpu)
            .on_channel(channel)
            .within(self.region)
            .optional(is_optional);
        (link, transfer.claiming(self.lease.filter(|_| index == 0)))
    }

    /// The transfer of a copy of the buffer, if this is a short put.
    pub(super) fn copied_write(&self, buffer: &Buffer, token: u64) -> Option<Transfer> {
        let bytes = buffer
            .as_slice()
            .filter(|bytes| self.action == Action::Write && bytes.len() <= MAX_COPIED_WRITE)?;
        let remote = RemoteAddress { address: self.address, key: self.first.key };
        Some(Transfer::copied_write(remote, bytes, token).within(self.region))
    }
}

impl Verbs {
    pub(super) fn plan_fetch(
        &self,
        index: usize,
        exposure: Exposure,
        length: usize,
        buffer: &mut Buffer,
    ) -> Option<RmaPlan> {
        let ((lease, address), end) =
            (rucx_verbs::leased_memory(exposure.address), self.rc(index).filter(|_| length > 0)?);
        let remote = RemoteAddress { address, key: exposure.key as u32 };
        let mut plan = RmaPlan {
            lease: Some(lease),
            ..RmaPlan::new((index, end), Action::Read, remote, buffer, length)?
        };
        if length >= WORTH_SPLITTING && !buffer.is_on_gpu() {
            let rail = self.first_rail(index).zip(Some((exposure.key >> 32) as u32).filter(|&key| key != 0));
            self.stripe(&mut plan, rail.into_iter());
        }
        Some(plan)
    }

    pub(super) fn plan_access(
        &self,
        index: usize,
        key: &RemoteKey,
        address: u64,
        op: RmaOp,
        buffer: &mut Buffer,
    ) -> Option<RmaPlan> {
        let end = self.rc(index).filter(|end| end.context == key.context)?;
        let port = PortKey::find(key, end.port)?;
        let action = match op {
            RmaOp::Put => Action::Write,
            RmaOp::Get => Action::Read,
            RmaOp::Atomic(atomic) => regions::action_of(atomic)
                .filter(|_| port.atomics && end.device().atomics() != Atomics::None)?,
        };
        // Where connections are bounded, frames carry the accesses until this link has one.
        if end.raw.iface().service() == Service::UdWithRc && !end.raw.is_open(0) {
            return None;
        }
        let (remote, length) = (regions::remote_address(key.extent, address, port.key), buffer.len());
        let mut plan = RmaPlan::new((index, end), action, remote, buffer, length)?;
        plan.region = Some(key.extent.id);
        let with_key = |rail: usize| Some((rail, PortKey::find(key, self.links[rail].end.port)?.key));
        if let Some(run) = buffer.staged().and_then(|staged| staged.only_run()) {
            self.move_near_gpu(&mut plan, run, self.rails(index).filter_map(with_key));
        } else if length >= WORTH_SPLITTING {
            self.stripe(&mut plan, self.rails(index).filter_map(with_key));
        }
        Some(plan)
    }

    /// Gives all of a plan's bytes to the rail that is nearest to their GPU, if that is nearer than the main link and no slower.
    /// A buffer outside any region stays, since the main link needs its registration too, in case the rail fails.
    fn move_near_gpu(&self, plan: &mut RmaPlan, run: &GpuRun, rails: impl Iterator<Item = (usize, u32)>) {
        let distance = |index: usize| {
            let end = &self.links[index].end;
            end.devices.place_of(end.raw.iface().port()).map(|place| place.distance(run.place()))
        };
        let main = plan.first.link;
        let is_better = |&(rail, _): &(usize, u32)| {
            self.links[rail].megabits >= self.links[main].megabits
                && distance(rail) < distance(main)
                && self.links[rail].end.raw.is_open(0)
        };
        let Some((link, key)) = rails.filter(is_better).min_by_key(|&(rail, _)| distance(rail)) else {
            return;
        };
        let end = &self.links[link].end;
        if let registration @ Some(_) = end.devices.registration_of(&plan.need(end, run.len())) {
            let bytes = std::mem::take(&mut plan.first.bytes);
            plan.others.push(Part { link, channel: 0, key, bytes, registration });
        }
    }

    /// Shares a plan's bytes among the channels of its link and of `rails`, each with its remote key, by their speeds.
    fn stripe(&self, plan: &mut RmaPlan, rails: impl Iterator<Item = (usize, u32)>) {
        let (main, length) = (plan.first.link, plan.first.bytes.len());
        let mut paths = Vec::new();
        for (index, key) in std::iter::once((main, plan.first.key)).chain(rails) {
            let link = &self.links[index];
            // Opening a channel takes the peer's process, which an access may not need where another channel is open.
            let is_usable = |&channel: &u8| {
                (index, channel) == (main, 0) || plan.is_fetch() || link.end.raw.is_open(channel)
            };
            let speed = link.megabits / u64::from(link.channels);
            paths.extend((0..link.channels).filter(is_usable).map(|channel| (index, channel, key, speed)));
        }
        paths.truncate(MAX_PARTS);
        let total: u64 = paths.iter().map(|&(.., speed)| speed).sum();
        for &(link, channel, key, speed) in &paths[1..] {
            let share = (length as u64 / total * speed + length as u64 % total * speed / total) as usize
                / PACKET
                * PACKET;
            if share > 0 {
                let registration = if link == main {
                    plan.first.registration.clone()
                } else {
                    plan.register_host(&self.links[link].end, length)
                };
                let end = plan.first.bytes.end;
                plan.first.bytes.end -= share;
                plan.others.push(Part { link, channel, key, bytes: end - share..end, registration });
            }
        }
    }
}
