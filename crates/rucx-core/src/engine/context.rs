//! What a program's workers share: the settings, the open regions, and the threads.

use std::collections::BTreeSet;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::background::ProgressThread;
use crate::connect::ContextRuntime;
use crate::memory::{Regions, RemoteKey, View, device};
use crate::sys::fork::ProcessLocal;
use crate::sys::identity::ProcessName;
use crate::sys::interfaces::Interface;
use crate::sys::{barrier, limit};
use crate::{Config, Result};

/// How long [`RemoteKey::local_pointer`] waits for the owner to hand the memory over.
const POINTER_TIMEOUT: Duration = Duration::from_secs(2);

static WARNED: ProcessLocal<BTreeSet<String>> = ProcessLocal::new();

/// The library's settings and shared state. It makes workers and regions. Clones are handles of the same context.
#[derive(Clone)]
pub struct Context(Arc<ContextRuntime>, Arc<ProgressThread>);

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
        let context = Self(Arc::new(ContextRuntime::new(config)?), Arc::new(ProgressThread::new()));
        for missing in context.missing() {
            // Programs such as Open MPI make several contexts.
            if WARNED.with(|warned| warned.insert(missing.clone())) {
                tracing::warn!("{missing}; `rucx info` lists those that can");
            }
        }
        Ok(context)
    }

    /// What the settings name and this host lacks, in words.
    #[doc(hidden)]
    pub fn missing(&self) -> Vec<String> {
        if !self.config().is_set("TLS") && !self.config().is_set("NET_DEVICES") {
            return Vec::new();
        }
        // A sandbox may hide interfaces that work.
        let Ok(interfaces) = Interface::all() else { return Vec::new() };
        let (transports, mut devices): (Vec<_>, Vec<_>) = self.resources().into_iter().unzip();
        devices.extend(interfaces.into_iter().map(|interface| interface.name));
        devices.extend(self.0.shared.unencrypted_paths().map(|path| path.device));
        self.config().missing(&transports, &devices)
    }

    pub(crate) fn process(&self) -> &ProcessName {
        &self.0.shared.process
    }

    /// The settings.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.0.shared.config
    }

    /// Whether this is a forked child's copy of its parent's context, which the child must leave alone.
    #[doc(hidden)]
    pub fn is_inherited(&self) -> bool {
        self.0.service.is_inherited()
    }

    /// Each usable transport and device, under UCX's names.
    #[doc(hidden)]
    pub fn resources(&self) -> Vec<(&'static str, String)> {
        let mut resources = self.0.shared.resources();
        resources.extend(device::resources(self.config()));
        resources
    }

    /// Whether the settings allow GPU memory, and there seems to be a driver. This does not load it.
    #[doc(hidden)]
    pub fn may_use_gpus(&self) -> bool {
        !device::resources(self.config()).is_empty()
    }

    pub(crate) fn runtime(&self) -> &Arc<ContextRuntime> {
        &self.0
    }

    pub(super) fn progress_thread(&self) -> &ProgressThread {
        &self.1
    }

    /// The run at `address`, if one of this context's regions in a GPU's memory holds it. This asks no driver.
    #[doc(hidden)]
    pub fn mapped_gpu_run(&self, address: u64, length: usize) -> Option<device::GpuRun> {
        self.regions().gpu_run(address, length)
    }

    pub(crate) fn regions(&self) -> &Arc<Regions> {
        &self.0.shared.regions
    }

    /// See [`ContextRuntime::attach`].
    pub(crate) fn attach(&self, key: &RemoteKey) {
        self.0.attach(key);
    }
}

impl RemoteKey {
    /// The region's start in this process, if its owner is on this host and had the library allocate
    /// it. The pointer is valid for as long as the key lives, and for writing only if the key allows puts.
    /// A key that allows no gets has none.
    ///
    /// The first call may wait for the owner, and gives `None` if that is stopped.
    pub fn local_pointer(&self, context: &Context) -> Option<NonNull<u8>> {
        context.attach(self);
        if let Some(attachment) = self.attachment.get() {
            attachment.wait(POINTER_TIMEOUT);
        }
        if self.is_resolving() { None } else { self.view().map(View::start) }
    }
}

impl AsRef<Config> for Context {
    fn as_ref(&self) -> &Config {
        self.config()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}
