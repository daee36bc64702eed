//! What a context's workers and its service thread share.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix_futex_sync::Mutex;

use super::channel::Channel;
use super::mailbox::Mailbox;
use super::ports::{Ports, Strangers};
use super::ud_manager::UdConnectionManager;
use super::watch::Watchdog;
use crate::memory::Regions;
use crate::sys::interfaces::Interface;
use crate::sys::{fork, random_id};
use crate::transport::verbs::Devices;
use crate::{Config, Result};

/// For how long a list of the interfaces counts as current.
const FRESH: Duration = Duration::from_secs(1);

pub(crate) struct ContextShared {
    pub config: Config,
    pub regions: Arc<Regions>,
    /// See [`Identity::host`](super::address::Identity::host).
    pub(super) host: u64,
    pub(super) mailboxes: Mutex<HashMap<u64, Arc<Mailbox>>>,
    pub(super) ports: Mutex<Option<Ports>>,
    pub(super) ud_managers: Mutex<HashMap<u8, Arc<UdConnectionManager>>>,
    pub(super) strangers: Strangers,
    pub(super) watchdog: Watchdog,
    interfaces: Mutex<Option<(Instant, Arc<[Interface]>)>>,
    rdma: OnceLock<Option<Arc<Devices>>>,
}

impl ContextShared {
    pub fn new(config: Config) -> Result<Self> {
        // The first table of a process draws foldhash's seed, under a lock.
        fork::postpone(foldhash::fast::RandomState::default);
        Ok(Self {
            config,
            regions: Arc::new(Regions::new(random_id()?)),
            host: host_id().unwrap_or(0),
            mailboxes: Mutex::default(),
            ports: Mutex::default(),
            ud_managers: Mutex::default(),
            strangers: Strangers::new(),
            watchdog: Watchdog::default(),
            interfaces: Mutex::default(),
            rdma: OnceLock::new(),
        })
    }

    pub fn id(&self) -> u64 {
        self.regions.context
    }

    /// The addresses of the interfaces that are up, whatever the settings allow.
    pub fn interfaces(&self) -> Result<Arc<[Interface]>> {
        let mut known = self.interfaces.lock();
        if let Some((_, interfaces)) = known.as_ref().filter(|(time, _)| time.elapsed() < FRESH) {
            return Ok(interfaces.clone());
        }
        let interfaces = Interface::all()?.into_iter().filter(|interface| interface.is_up).collect();
        Ok(known.insert((Instant::now(), interfaces)).1.clone())
    }

    /// The name of the interface that has one of this host's addresses, or nothing if that is not known.
    pub(super) fn device_of(&self, ip: IpAddr) -> String {
        let interfaces = self.interfaces().unwrap_or_default();
        let exact = interfaces.iter().find(|interface| interface.ip == ip);
        let found = exact.or_else(|| interfaces.iter().find(|interface| interface.is_beside(ip)));
        found.map(|interface| interface.name.clone()).unwrap_or_default()
    }

    /// Why messages may not go over TCP through this device, if they may not.
    pub(super) fn objection_to_tcp(&self, device: &str) -> Option<&'static str> {
        let Config { transports, net_devices, .. } = &self.config;
        if !transports.tcp {
            return Some("TLS rules TCP out");
        }
        (net_devices.is_restricted() && !net_devices.allows(device))
            .then_some("NET_DEVICES rules the device out")
    }

    /// Whether messages may go over a handshake's own socket.
    pub(super) fn carries(&self, channel: &Channel) -> bool {
        channel.local().is_some_and(|local| self.objection_to_tcp(&self.device_of(local.ip())).is_none())
    }

    /// Why not even handshakes may go over TCP through this device. Those of RDMA links need no leave from `TLS`.
    pub(super) fn objection_to_meeting(&self, device: &str) -> Option<&'static str> {
        let objection = self.objection_to_tcp(device)?;
        let is_allowed = || !self.restricts_meetings() || self.config.net_devices.allows(device);
        (self.rdma().is_none() || !is_allowed()).then_some(objection)
    }

    /// Whether handshakes must keep to some interfaces. A list of RDMA ports alone leaves them all.
    pub(super) fn restricts_meetings(&self) -> bool {
        let devices = &self.config.net_devices;
        let lists_no_interface = || {
            devices
                .lists_none_of(self.interfaces().unwrap_or_default().iter().map(|interface| &*interface.name))
        };
        devices.is_restricted() && !(self.rdma().is_some() && lists_no_interface())
    }

    /// The RDMA ports that may be used, if there is one. The first call opens them.
    pub fn rdma(&self) -> Option<&Arc<Devices>> {
        self.rdma.get_or_init(|| Devices::find(&self.config)).as_ref()
    }

    /// The silence after which a link ends. Failover leaves most of the time for finding another.
    pub(super) fn timeout(&self, failover: bool) -> Duration {
        self.config.peer_timeout / if failover { 4 } else { 1 }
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
