//! What a context's workers and its service thread share, and the owner of that thread.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use rustix_futex_sync::Mutex;

use super::accept::PendingHandshakes;
use super::handshake::TlsConfigs;
use super::mailbox::Mailbox;
use super::registry::Acceptors;
use super::{Service, Task, shm, tcp, verbs};
use crate::memory::{Regions, device};
use crate::sys::identity::ProcessName;
use crate::sys::{fork, random_id};
use crate::{Config, Result};

/// The context's handles and its workers keep this alive. Its tasks hold only [`ContextShared`].
pub(crate) struct ContextRuntime {
    pub service: Service,
    pub shared: Arc<ContextShared>,
    pub(super) shm: shm::State,
    /// Absent inside if `rucx status` cannot be answered.
    pub(super) inquiries: OnceLock<Option<Task>>,
    _devices: device::DevicesRef,
}

pub(crate) struct ContextShared {
    pub config: Config,
    pub regions: Arc<Regions>,
    pub process: ProcessName,
    /// It is read at first need.
    host: Mutex<Option<Host>>,
    /// All workers that have used the service thread.
    pub(super) workers: Mutex<HashMap<u64, Arc<Mailbox>>>,
    /// The workers that have given out their address.
    pub(super) mailboxes: Mutex<HashMap<u64, Arc<Mailbox>>>,
    pub(super) acceptors: Mutex<Acceptors>,
    pub(super) pending: PendingHandshakes,
    pub(super) peers: shm::Peers,
    pub(super) tls: TlsConfigs,
    pub(super) tcp: tcp::State,
    pub(super) verbs: verbs::State,
}

impl ContextRuntime {
    pub fn new(config: Config) -> Result<Self> {
        // The first table of a process draws foldhash's seed, under a lock.
        fork::postpone(foldhash::fast::RandomState::default);
        let shared = Arc::new(ContextShared {
            regions: Arc::new(Regions::new(random_id()?, &config)),
            config,
            process: ProcessName::own(),
            workers: Mutex::default(),
            host: Mutex::default(),
            mailboxes: Mutex::default(),
            acceptors: Mutex::default(),
            pending: PendingHandshakes::new(),
            peers: shm::Peers::default(),
            tls: TlsConfigs::default(),
            tcp: tcp::State::default(),
            verbs: verbs::State::default(),
        });
        Ok(Self {
            service: Service::new(),
            shared,
            shm: shm::State::default(),
            inquiries: OnceLock::new(),
            _devices: device::DevicesRef::new(),
        })
    }
}

impl Drop for ContextRuntime {
    fn drop(&mut self) {
        if !self.service.is_inherited() {
            // The tasks that accept peers would otherwise keep the shared state alive.
            *self.shared.acceptors.lock() = Acceptors::default();
        }
    }
}

impl ContextShared {
    pub fn id(&self) -> u64 {
        self.regions.context
    }

    /// See [`Identity::host`](super::address::Identity::host).
    pub(super) fn host(&self) -> u64 {
        self.host.lock().get_or_insert_with(Host::now).network
    }

    /// A process can be restored on another host, or in another container.
    pub(super) fn refresh_host(&self) -> u64 {
        self.host.lock().insert(Host::now()).network
    }

    /// Whether the host may be this one. It also may where either side could not tell.
    pub(super) fn may_be_host(&self, host: u64) -> bool {
        [host, 0].contains(&self.host()) || host == 0
    }

    /// Equal where processes share `/dev/shm`, or 0 if that is not known.
    pub(super) fn shm_directory(&self) -> u32 {
        self.host.lock().get_or_insert_with(Host::now).shm_directory
    }
}

/// Hashes that tell whether two processes share a kernel and one of its objects.
struct Host {
    network: u64,
    shm_directory: u32,
}

impl Host {
    fn now() -> Self {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
        let id_of = |path| {
            let object = std::fs::metadata(path).ok()?;
            let identity =
                [&boot.as_ref().ok()?[..], &object.dev().to_le_bytes(), &object.ino().to_le_bytes()].concat();
            blake3::hash(&identity).as_bytes().first_chunk().copied().map(u64::from_le_bytes)
        };
        let [network, shm_directory] =
            ["/proc/thread-self/ns/net", shm::DIRECTORY].map(|path| id_of(path).unwrap_or(0));
        Self { network, shm_directory: shm_directory as u32 }
    }
}
