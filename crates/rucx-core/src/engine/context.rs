//! What a program's workers share: the settings, the open regions, and the service thread.

use std::fmt;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use crate::connect::{self, ContextShared, Service, Task};
use crate::memory::{Attachments, Regions, RemoteKey, View, gpu};
use crate::sys::pulse::LivenessFutex;
use crate::sys::{barrier, limit};
use crate::transport::verbs::Devices;
use crate::transport::{Linger, tcp};
use crate::{Config, Result};

/// The library's settings and shared state. It makes workers and regions. Clones are handles of the same context.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    service: Service,
    site: Arc<ContextShared>,
    pulse: Mutex<Option<Task>>,
    attachments: Mutex<Attachments>,
    _gpus: gpu::Tenant,
}

impl Context {
    /// Makes a context with [the user's settings](Config::from_env).
    pub fn new() -> Result<Self> {
        Self::with_config(Config::from_env()?)
    }

    /// Makes a context with these settings.
    pub fn with_config(mut config: Config) -> Result<Self> {
        config.log_warnings();
        // These are instant before the service thread exists.
        barrier::is_available();
        limit::widen_table_if_alone();
        Ok(Self(Arc::new(Shared {
            service: Service::new(),
            site: Arc::new(ContextShared::new(config)?),
            pulse: Mutex::default(),
            attachments: Mutex::default(),
            _gpus: gpu::Tenant::new(),
        })))
    }

    /// The settings.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.0.site.config
    }

    /// Whether this is a forked child's copy of its parent's context, which the child must leave alone.
    #[doc(hidden)]
    pub fn is_inherited(&self) -> bool {
        self.0.service.is_inherited()
    }

    /// Each usable transport and device, under UCX's names.
    #[doc(hidden)]
    pub fn resources(&self) -> Vec<(&'static str, String)> {
        let (config, interfaces) = (self.config(), self.0.site.interfaces().unwrap_or_default());
        let transports = config.transports;
        let in_memory = [("self", transports.loopback), ("posix", transports.shm), ("cma", transports.cma)];
        let mut resources: Vec<_> =
            in_memory.iter().filter(|(_, on)| *on).map(|(name, _)| (*name, "memory".to_owned())).collect();
        for resource in interfaces.iter().map(|interface| ("tcp", interface.name.clone())) {
            if transports.tcp && config.net_devices.allows(&resource.1) && !resources.contains(&resource) {
                resources.push(resource);
            }
        }
        for port in self.0.site.rdma().iter().flat_map(|devices| &devices.ports) {
            let name =
                |service| if service == rucx_verbs::Service::Connection { "rc_verbs" } else { "ud_verbs" };
            resources.extend(
                Devices::services(config, port).map(|service| (name(service), port.name().to_owned())),
            );
        }
        if self.may_use_gpus() {
            resources.push(("cuda_copy", "cuda".to_owned()));
            resources.extend(transports.cuda_ipc.then(|| ("cuda_ipc", "cuda".to_owned())));
        }
        resources
    }

    /// Whether the settings allow GPU memory, and there seems to be a driver. This does not load it.
    #[doc(hidden)]
    pub fn may_use_gpus(&self) -> bool {
        self.config().transports.cuda_copy && gpu::has_driver()
    }

    pub(crate) fn site(&self) -> &Arc<ContextShared> {
        &self.0.site
    }

    pub(crate) fn service(&self) -> &Service {
        &self.0.service
    }

    pub(crate) fn regions(&self) -> &Arc<Regions> {
        &self.0.site.regions
    }

    /// Has the service thread hold the status page's pulse. This must come before any task that meets a neighbour.
    pub(crate) fn start_pulse(&self) -> Result<()> {
        let mut pulse = self.0.pulse.lock();
        if pulse.is_none() {
            let page = self.regions().status_page()?.memory.clone();
            *pulse = Some(self.service().spawn(async {
                let _pulse = LivenessFutex::start(page);
                std::future::pending().await
            })?);
        }
        Ok(())
    }

    /// Starts to map a key's memory, or takes the mapping if that has come. It never waits for the owner.
    pub(crate) fn attach(&self, key: &RemoteKey) {
        if key.view.get().is_some() || self.is_inherited() {
            return;
        }
        if !key.mappable || !self.config().transports.shm {
            key.view.get_or_init(|| None);
        } else if key.context == self.0.site.id() {
            key.view.get_or_init(|| {
                let (region, status) =
                    (self.regions().find(key.extent.id)?, self.regions().status_page().ok()?);
                View::map(region.file.as_ref()?, &status.file, key.extent)
            });
        } else {
            key.attachment.get_or_init(|| self.0.attachments.lock().start(self, key));
            key.is_resolving();
        }
    }
}

impl Linger for Context {
    fn socket(&self, socket: Arc<tcp::Socket>) {
        connect::linger(self.service(), socket);
    }

    fn rails(&self, rails: Vec<rucx_verbs::Rail>) {
        connect::linger_on(self.service(), rails);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.service.is_inherited() {
            self.site.close_ports();
        }
    }
}

impl AsRef<Self> for Context {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
