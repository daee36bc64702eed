//! The target's side of remote memory: which regions are open, and the checked way into each.
//!
//! Once [`Regions::close`] has returned, nobody is inside the region and nobody can enter it.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::{Mutex, RwLock};

use super::device::{self, GpuRun, Staged};
use super::users::Users;
use super::{Access, Atomic, Denial, DirectPeer, Extent, Registration, StatusPage, racy};
use crate::Result;
use crate::buffer::{Buffer, Layout};
use crate::sys::fork::Descriptor;

/// The size of the buffer through which a long put or get passes while others use the region too.
const BOUNCE: usize = 128 << 10;

pub(crate) struct Region {
    pub extent: Extent,
    /// The extent as neighbours check it before they copy. The id becomes 0 when the region closes.
    record: [AtomicU64; 4],
    pub(crate) users: Users,
    /// Safe Rust may race with accesses. Any other owner has promised that none overlaps a write.
    pub(crate) may_race: AtomicBool,
    /// What neighbours map, if the library allocated the memory.
    pub file: Option<Descriptor>,
    /// Present if the memory is a GPU's, which only a [window](Region::window) reaches.
    pub gpu: Option<GpuRun>,
    /// Present if the context has RDMA connections.
    pub registration: Option<Arc<dyn Registration>>,
}

impl Region {
    /// # Safety
    /// The extent's memory must be valid, for what its access allows, until the region is closed.
    pub(crate) unsafe fn new(
        extent: Extent,
        file: Option<Descriptor>,
        gpu: Option<GpuRun>,
        registration: Option<Arc<dyn Registration>>,
    ) -> Self {
        Self {
            extent,
            record: extent.words().map(AtomicU64::new),
            users: Users::new(),
            may_race: AtomicBool::new(false),
            file,
            gpu,
            registration,
        }
    }

    pub(crate) fn record_address(&self) -> u64 {
        self.record.as_ptr() as u64
    }

    pub fn is_open(&self) -> bool {
        self.record[0].load(SeqCst) != 0
    }

    /// Runs `body` on the address of the byte at `offset`, and keeps the region open meanwhile.
    fn visit<R>(&self, offset: usize, body: impl FnOnce(NonNull<u8>) -> R) -> Result<R, Denial> {
        if self.gpu.is_some() {
            return Err(Denial::OnGpu);
        }
        self.while_open(|| body(self.place(offset)))
    }

    fn place(&self, offset: usize) -> NonNull<u8> {
        NonNull::new((self.extent.address as usize + offset) as *mut u8).unwrap_or(NonNull::dangling())
    }

    /// Like [`Region::visit`], for a `body` that makes a slice. It does not run if that could meet a racing access.
    fn lend<R>(&self, offset: usize, body: impl FnOnce(NonNull<u8>) -> R) -> Option<Result<R, Denial>> {
        let _entry = if self.may_race.load(Relaxed) { self.users.enter_alone()? } else { self.users.enter() };
        Some(self.is_open().then(|| body(self.place(offset))).ok_or(Denial::Unknown))
    }

    #[inline]
    pub(crate) fn while_open<R>(&self, body: impl FnOnce() -> R) -> Result<R, Denial> {
        let _entry = self.users.enter();
        self.is_open().then(body).ok_or(Denial::Unknown)
    }

    pub fn get(&self, address: u64, room: &mut [u8]) -> Result<(), Denial> {
        let offset = self.extent.locate(address, room.len(), Access::ReadOnly)?;
        // SAFETY: the bytes are inside the region, which is open and lent to nobody.
        self.visit(offset, |start| unsafe { racy::copy(room.as_mut_ptr(), start.as_ptr(), room.len()) })
    }

    #[inline]
    pub fn put(&self, address: u64, bytes: &[u8]) -> Result<(), Denial> {
        let offset = self.extent.locate(address, bytes.len(), Access::WriteOnly)?;
        // SAFETY: as in `get`, and the region's owner expects peers to write.
        self.visit(offset, |start| unsafe { racy::copy(start.as_ptr(), bytes.as_ptr(), bytes.len()) })
    }

    pub fn atomic(&self, address: u64, atomic: Atomic) -> Result<u64, Denial> {
        let offset = atomic.locate(&self.extent, address)?;
        if let Some(registration) = &self.registration
            && registration.has_device_domain()
        {
            return self.visit(offset, |_| registration.atomic(address, atomic))?;
        }
        // SAFETY: the word is aligned and inside the region, which is open.
        self.visit(offset, |word| unsafe { atomic.apply(word) })
    }

    /// A part of the region as the buffer of a long put or get. Once the region is closed, a put fails at
    /// once. A get reads zeros, since its link may be in the middle of a body, and fails when it is finished.
    pub fn window(self: &Arc<Self>, address: u64, length: usize, wanted: Access) -> Result<Buffer, Denial> {
        let offset = self.extent.locate(address, length, wanted)?;
        if let Some(run) = &self.gpu {
            // SAFETY: the run is valid until the region is closed, which waits for the GPU.
            return Ok(unsafe { Staged::new([run.part(offset, length)], Some(self.clone())) }.into());
        }
        Ok(Buffer::with_layout(
            length,
            Window {
                region: self.clone(),
                start: offset,
                length,
                bounce: Vec::new(),
                bounced: 0..0,
                padded: false,
            },
        ))
    }
}

struct Window {
    region: Arc<Region>,
    /// The offset in the region.
    start: usize,
    length: usize,
    bounce: Vec<u8>,
    /// The bytes of a get that `bounce` holds.
    bounced: Range<usize>,
    padded: bool,
}

impl Window {
    fn address(&self, offset: usize) -> u64 {
        self.region.extent.address + (self.start + offset) as u64
    }

    fn try_read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize, Denial> {
        let left = self.length - offset;
        if !self.bounced.contains(&offset) {
            // SAFETY: the bytes are inside the region, which is open, and no other thread writes them meanwhile.
            let in_place = |start: NonNull<u8>| take(unsafe { slice::from_raw_parts(start.as_ptr(), left) });
            if let Some(taken) = self.region.lend(self.start + offset, in_place) {
                return taken;
            }
            self.bounced = 0..0;
            self.bounce.resize(left.min(BOUNCE), 0);
            self.region.get(self.address(offset), &mut self.bounce)?;
            self.bounced = offset..offset + self.bounce.len();
        }
        Ok(take(&self.bounce[offset - self.bounced.start..]))
    }
}

impl Layout for Window {
    fn finish(&mut self) -> Result<()> {
        if self.padded { Err(Denial::Unknown.into()) } else { Ok(()) }
    }

    fn read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize> {
        let taken = self.try_read(offset, take);
        self.padded |= taken.is_err();
        Ok(taken.unwrap_or_else(|_| take(&[0; 4096])))
    }

    fn write(&mut self, offset: usize, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<usize> {
        let left = self.length - offset;
        // SAFETY: the bytes are inside the region, which is open, and no other thread uses them meanwhile.
        let in_place = |start: NonNull<u8>| fill(unsafe { slice::from_raw_parts_mut(start.as_ptr(), left) });
        if let Some(filled) = self.region.lend(self.start + offset, in_place) {
            return Ok(filled?);
        }
        // The caller takes an error to mean that `fill` has not run, so it must not.
        let _entry = self.region.users.enter();
        if !self.region.is_open() {
            return Err(Denial::Unknown.into());
        }
        self.bounce.resize(left.min(BOUNCE), 0);
        let filled = fill(&mut self.bounce);
        let place = self.region.place(self.start + offset);
        // SAFETY: the bytes are inside the region, which is open and lent to nobody.
        unsafe { racy::copy(place.as_ptr(), self.bounce.as_ptr(), self.bounce[..filled].len()) };
        Ok(filled)
    }
}

/// A context's open regions, and the neighbours that could be copying into them.
pub(crate) struct Regions {
    /// The context's id, which its keys carry.
    pub context: u64,
    open: RwLock<HashMap<u64, Arc<Region>>>,
    direct_peers: Mutex<DirectPeers>,
    status_page: OnceLock<StatusPage>,
}

struct DirectPeers {
    /// Counts closings, from 1. A neighbour checks a key again whenever this has changed.
    epoch: u64,
    peers: Vec<Weak<dyn DirectPeer>>,
}

impl Regions {
    pub fn new(context: u64) -> Self {
        Self {
            context,
            open: RwLock::default(),
            direct_peers: Mutex::new(DirectPeers { epoch: 1, peers: Vec::new() }),
            status_page: OnceLock::new(),
        }
    }

    /// The page is made at first need.
    pub fn status_page(&self) -> Result<&StatusPage> {
        if let Some(page) = self.status_page.get() {
            return Ok(page);
        }
        let page = StatusPage::new()?;
        Ok(self.status_page.get_or_init(|| page))
    }

    pub fn find(&self, id: u64) -> Option<Arc<Region>> {
        self.open.read().get(&id).cloned()
    }

    pub(crate) fn count(&self) -> usize {
        self.open.read().len()
    }

    pub(crate) fn insert(&self, region: Arc<Region>) {
        self.open.write().insert(region.extent.id, region);
    }

    /// Lets a neighbour copy to and from regions by itself.
    pub fn admit(&self, peer: Arc<dyn DirectPeer>) {
        let mut direct = self.direct_peers.lock();
        if direct.peers.len() == direct.peers.capacity() {
            direct.peers.retain(|peer| peer.strong_count() > 0);
        }
        peer.admit(direct.epoch);
        direct.peers.push(Arc::downgrade(&peer));
    }

    pub(crate) fn close(&self, region: &Region) {
        self.open.write().remove(&region.extent.id);
        region.record[0].store(0, SeqCst);
        let peers: Vec<_> = {
            let mut direct = self.direct_peers.lock();
            direct.epoch += 1;
            let peers = direct.peers.iter().filter_map(Weak::upgrade);
            peers.inspect(|peer| peer.announce_epoch(direct.epoch)).collect()
        };
        for peer in peers {
            peer.expel(region.extent.id);
        }
        region.users.wait_for_all();
        if region.gpu.is_some() {
            device::drain();
        }
        if let Some(registration) = &region.registration {
            registration.close();
        }
    }
}
