//! The owner of a context's service thread. The context's handles and its workers keep it alive; its tasks do not.

use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::attachments::Attachments;
use super::{ContextShared, Service, Task};
use crate::memory::{RemoteKey, View, device};
use crate::sys::pulse::LivenessFutex;
use crate::{Config, Result};

pub(crate) struct ContextRuntime {
    pub service: Service,
    pub shared: Arc<ContextShared>,
    liveness: Mutex<Option<Task>>,
    attachments: Mutex<Attachments>,
    _devices: device::DevicesRef,
}

impl ContextRuntime {
    pub fn new(config: Config) -> Result<Self> {
        Ok(Self {
            service: Service::new(),
            shared: Arc::new(ContextShared::new(config)?),
            liveness: Mutex::default(),
            attachments: Mutex::default(),
            _devices: device::DevicesRef::new(),
        })
    }

    /// Has the service thread hold the status page's liveness futex. This must come before any handshake over the
    /// Unix socket.
    pub(super) fn hold_liveness_futex(&self) -> Result<()> {
        let mut task = self.liveness.lock();
        if task.is_none() {
            let page = self.shared.regions.status_page()?.memory.clone();
            *task = Some(self.service.spawn(async {
                let _futex = LivenessFutex::start(page);
                std::future::pending().await
            })?);
        }
        Ok(())
    }

    /// Starts to map a key's memory, or takes the mapping if that has come. It never waits for the owner.
    #[inline]
    pub fn attach(&self, key: &RemoteKey) {
        if key.view.get().is_some() || self.service.is_inherited() {
            return;
        }
        let ContextShared { config, regions, .. } = &*self.shared;
        if !key.mappable || !config.transports.shm {
            key.view.get_or_init(|| None);
        } else if key.context == regions.context {
            key.view.get_or_init(|| {
                let (region, status) = (regions.find(key.extent.id)?, regions.status_page().ok()?);
                View::map(region.file.as_ref()?, &status.file, key.extent)
            });
        } else {
            key.attachment.get_or_init(|| self.attachments.lock().start(self, key));
            key.is_resolving();
        }
    }
}

impl Drop for ContextRuntime {
    fn drop(&mut self) {
        if !self.service.is_inherited() {
            // The tasks that accept peers would otherwise keep the shared state alive.
            self.shared.ports.lock().take();
        }
    }
}
