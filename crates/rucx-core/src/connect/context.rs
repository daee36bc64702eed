//! What a context's workers and its service thread share, and the owner of that thread.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use foldhash::HashMap;
use rustix_futex_sync::Mutex;

use super::accept::PendingHandshakes;
use super::mailbox::Mailbox;
use super::registry::Acceptors;
use super::{Service, shm, tcp, verbs};
use crate::memory::{Regions, device};
use crate::sys::{fork, random_id};
use crate::{Config, Result};

/// The context's handles and its workers keep this alive. Its tasks hold only [`ContextShared`].
pub(crate) struct ContextRuntime {
    pub service: Service,
    pub shared: Arc<ContextShared>,
    pub(super) shm: shm::State,
    _devices: device::DevicesRef,
}

pub(crate) struct ContextShared {
    pub config: Config,
    pub regions: Arc<Regions>,
    /// See [`Identity::host`](super::address::Identity::host).
    pub(super) host: u64,
    /// The workers that have given out their address.
    pub(super) mailboxes: Mutex<HashMap<u64, Arc<Mailbox>>>,
    pub(super) acceptors: Mutex<Option<Acceptors>>,
    pub(super) pending: PendingHandshakes,
    pub(super) tcp: tcp::State,
    pub(super) verbs: verbs::State,
}

impl ContextRuntime {
    pub fn new(config: Config) -> Result<Self> {
        // The first table of a process draws foldhash's seed, under a lock.
        fork::postpone(foldhash::fast::RandomState::default);
        let shared = Arc::new(ContextShared {
            config,
            regions: Arc::new(Regions::new(random_id()?)),
            host: host_id().unwrap_or(0),
            mailboxes: Mutex::default(),
            acceptors: Mutex::default(),
            pending: PendingHandshakes::new(),
            tcp: tcp::State::default(),
            verbs: verbs::State::default(),
        });
        Ok(Self {
            service: Service::new(),
            shared,
            shm: shm::State::default(),
            _devices: device::DevicesRef::new(),
        })
    }
}

impl Drop for ContextRuntime {
    fn drop(&mut self) {
        if !self.service.is_inherited() {
            // The tasks that accept peers would otherwise keep the shared state alive.
            self.shared.acceptors.lock().take();
        }
    }
}

impl ContextShared {
    pub fn id(&self) -> u64 {
        self.regions.context
    }

    /// Whether the host may be this one. It also may where either side could not tell.
    pub(super) fn may_be_host(&self, host: u64) -> bool {
        self.host == host || self.host == 0 || host == 0
    }
}

fn host_id() -> Option<u64> {
    let mut identity = std::fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    identity.extend(std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino().to_le_bytes());
    blake3::hash(&identity).as_bytes().first_chunk().copied().map(u64::from_le_bytes)
}
