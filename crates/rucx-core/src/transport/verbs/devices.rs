//! The RDMA ports that a context may use, and the queues that its workers have on them.

use std::sync::Arc;
use std::task::{Wake, Waker};

use rucx_verbs::{AsyncThread, Iface, Library, Options, Port, Service};
use rustix_futex_sync::Mutex;

use super::cache::Cache;
use super::regions::RegisteredRegions;
use crate::sys::fork;
use crate::sys::topology::Place;
use crate::transport::Doorbell;
use crate::{Config, Error, ErrorKind, Result};

/// Send buffers of one worker on one port. It starts with twice as many to receive in.
const BUFFERS: usize = 128;
/// An address lists no more ports than this, and a device is asked for no more.
const MOST_PORTS: u8 = 32;

pub(crate) struct Devices {
    /// Peers know a port by its index in this list.
    pub ports: Vec<Arc<Port>>,
    /// Where each of them sits in the machine.
    pub places: Vec<Place>,
    pub(super) regions: RegisteredRegions,
    pub(super) cache: Cache,
    async_thread: Mutex<Option<AsyncThread>>,
}

/// One worker's queues, made on each port at first use.
#[derive(Default)]
pub(crate) struct WorkerIfaces(Mutex<Vec<Iface>>);

impl Devices {
    /// The ports that work and that the settings allow, if there is one.
    pub fn find(config: &Config) -> Option<Arc<Self>> {
        let is_device =
            |entry: std::fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"uverbs");
        let present = || {
            std::fs::read_dir("/sys/class/infiniband_verbs").is_ok_and(|list| list.flatten().any(is_device))
        };
        // Loading libibverbs and its providers is slow, so the kernel is asked first.
        if !((config.transports.rc || config.transports.ud) && present()) {
            return None;
        }
        let allows = |device: &str, port| config.net_devices.allows(&format!("{device}:{port}"));
        let wanted = |device: &str, port: Option<u8>| match port {
            Some(port) => allows(device, port),
            None => (1..=MOST_PORTS).any(|port| allows(device, port)),
        };
        let found = open_ports(config, wanted);
        let mut found = found.inspect_err(|error| tracing::info!("RDMA is not used: {error}")).ok()?;
        found.skipped.iter().for_each(|(name, error)| tracing::info!("{name} is not used: {error}"));
        found.ports.retain(|port| Self::services(config, port).next().is_some());
        found.ports.truncate(MOST_PORTS.into());
        (!found.ports.is_empty()).then(|| Self::new(found.ports, config.registration_cache))
    }

    pub(super) fn new(ports: Vec<Arc<Port>>, is_cached: bool) -> Arc<Self> {
        let cache = Cache::new(ports.iter().filter(|_| is_cached).map(|port| port.device().clone()));
        let place = |port: &Arc<Port>| {
            Place::of_device(format!("/sys/class/infiniband/{}/device", port.device().name()))
        };
        let places = ports.iter().map(place).collect();
        Arc::new(Self {
            ports,
            places,
            regions: RegisteredRegions::default(),
            cache,
            async_thread: Mutex::default(),
        })
    }

    pub(super) fn place_of(&self, port: &Arc<Port>) -> Option<&Place> {
        self.ports.iter().position(|own| Arc::ptr_eq(own, port)).map(|index| &self.places[index])
    }

    /// The services that work on `port` and that the settings allow.
    pub fn services(config: &Config, port: &Port) -> impl Iterator<Item = Service> {
        let allowed = [(Service::Rc, config.transports.rc), (Service::Ud, config.transports.ud)];
        allowed
            .into_iter()
            .filter(|&(service, on)| on && port.supports(service).is_ok())
            .map(|(service, _)| service)
    }

    /// A worker's interface on a port. This must run on the service thread, whose signal mask the async thread inherits.
    pub fn iface(
        &self,
        ifaces: &WorkerIfaces,
        doorbell: &Arc<Doorbell>,
        port: &Arc<Port>,
        service: Service,
    ) -> Result<Iface> {
        let mut ifaces = ifaces.0.lock();
        if let Some(iface) = ifaces.iter().find(|iface| is_on(iface, port, service)) {
            return Ok(iface.clone());
        }
        let iface = Iface::new(port, service, BUFFERS, Waker::from(doorbell.clone()))?;
        match &mut *self.async_thread.lock() {
            Some(thread) => thread,
            none => none.insert(AsyncThread::start(Cache::release_stale)?),
        }
        .add(&iface);
        ifaces.push(iface.clone());
        Ok(iface)
    }
}

pub(super) fn is_on(iface: &Iface, port: &Arc<Port>, service: Service) -> bool {
    Arc::ptr_eq(iface.port(), port) && iface.service() == service
}

impl Config {
    /// Opens every RDMA port as these settings would, even those that they rule out, for `rucx info`.
    #[doc(hidden)]
    pub fn survey_rdma(&self) -> rucx_verbs::Result<rucx_verbs::Discovery> {
        open_ports(self, |_, _| true)
    }

    /// Whether these settings allow an RDMA port, or a device's first, for `rucx doctor`.
    #[doc(hidden)]
    pub fn allows_rdma(&self, name: &str) -> bool {
        let port = if name.contains(':') { name.to_owned() } else { format!("{name}:1") };
        (self.transports.rc || self.transports.ud) && self.net_devices.allows(&port)
    }
}

fn open_ports(
    config: &Config,
    wanted: impl Fn(&str, Option<u8>) -> bool,
) -> rucx_verbs::Result<rucx_verbs::Discovery> {
    // Both the loader and libibverbs' list of devices have a lock for the whole process.
    fork::postpone(|| rucx_verbs::discover(Library::system()?, &options(config), wanted))
}

fn options(config: &Config) -> Options {
    let mut options = Options::default();
    (options.gid_index, options.partition_key, options.mtu) =
        (config.gid_index, config.partition_key, config.path_mtu);
    options.service_level = config.service_level.unwrap_or(0);
    options.traffic_class = config.traffic_class;
    options.retry_timeout = config.retry_timeout;
    options
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        Doorbell::wake(&self);
    }
}

#[doc(hidden)]
impl From<rucx_verbs::Error> for Error {
    #[cold]
    fn from(error: rucx_verbs::Error) -> Self {
        let exhausted = matches!(error, rucx_verbs::Error::LockedMemory { .. });
        Self::new(if exhausted { ErrorKind::Exhausted } else { ErrorKind::Unreachable }, error.to_string())
    }
}
