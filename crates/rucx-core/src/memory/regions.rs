//! A context's table of open regions, and the closing of one.
//!
//! Once [`Regions::close`] has returned, no thread, peer or device accesses the region, and none can begin to.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use rustix_futex_sync::{Mutex, RwLock};

use super::device::GpuRun;
use super::device::ipc::Ipc;
use super::{DirectPeer, Region, StatusPage, device};
use crate::{Config, Result};

/// A context's open regions, and the same-host peers that could be copying into them.
pub(crate) struct Regions {
    /// The context's id, which its keys carry.
    pub context: u64,
    open: RwLock<HashMap<u64, Arc<Region>>>,
    /// Those in a GPU's memory, by address and then by id.
    on_gpu: RwLock<BTreeMap<(u64, u64), GpuRun>>,
    pub ipc: Ipc,
    direct_peers: Mutex<DirectPeers>,
    status_page: OnceLock<StatusPage>,
}

struct DirectPeers {
    /// Counts closings, from 1. A same-host peer checks a key again whenever this has changed.
    epoch: u64,
    peers: Vec<Weak<dyn DirectPeer>>,
}

impl Regions {
    pub fn new(context: u64, config: &Config) -> Self {
        Self {
            context,
            open: RwLock::default(),
            on_gpu: RwLock::default(),
            ipc: Ipc::new(context, config),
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

    /// The run at `address`, if an open region in a GPU's memory holds it. That saves asking the driver.
    pub fn gpu_run(&self, address: u64, length: usize) -> Option<GpuRun> {
        let on_gpu = device::is_in_use().then(|| self.on_gpu.read())?;
        on_gpu.range(..=(address, u64::MAX)).next_back()?.1.part_at(address, length)
    }

    pub(crate) fn count(&self) -> usize {
        self.open.read().len()
    }

    pub(crate) fn insert(&self, region: Arc<Region>) {
        if let Some(run) = &region.gpu {
            self.on_gpu.write().insert((region.extent.address, region.extent.id), run.clone());
        }
        self.open.write().insert(region.extent.id, region);
    }

    /// Lets a same-host peer copy to and from regions by itself.
    pub fn admit(&self, peer: Arc<dyn DirectPeer>) {
        let mut direct = self.direct_peers.lock();
        // Sweeping only when the list would grow keeps this constant in amortised time.
        if direct.peers.len() == direct.peers.capacity() {
            direct.peers.retain(|peer| peer.strong_count() > 0);
        }
        peer.admit(direct.epoch);
        direct.peers.push(Arc::downgrade(&peer));
    }

    pub(crate) fn close(&self, region: &Region) {
        self.open.write().remove(&region.extent.id);
        region.record[0].store(0, SeqCst);
        // The record is cleared first, so a peer that sees the new epoch finds its key invalid.
        let peers: Vec<_> = {
            let mut direct = self.direct_peers.lock();
            direct.epoch += 1;
            let peers = direct.peers.iter().filter_map(Weak::upgrade);
            peers.inspect(|peer| peer.announce_epoch(direct.epoch)).collect()
        };
        // Outside the lock, since this waits for a copy in progress.
        for peer in peers {
            peer.revoke(region.extent.id);
        }
        region.lock.wait_until_free();
        if region.gpu.is_some() {
            self.on_gpu.write().remove(&(region.extent.address, region.extent.id));
            self.ipc.close_region(region.extent);
            device::drain();
        }
        if let Some(registration) = &region.registration {
            registration.close();
        }
    }
}
