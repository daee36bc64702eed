//! What a program's workers and regions share.

use crate::{Config, Result};

/// The library's settings and shared state. It makes workers and regions. Clones are handles of the same context.
#[derive(Clone)]
pub struct Context(pub(crate) rucx_core::Context);

impl Context {
    /// Makes a context with [the user's settings](Config::from_env).
    pub fn new() -> Result<Self> {
        Self::with_config(Config::from_env()?)
    }

    /// Makes a context with these settings.
    pub fn with_config(config: Config) -> Result<Self> {
        rucx_core::Context::with_config(config).map(Self)
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        self.0.config()
    }

    /// The transports and devices that the settings allow, for the `rucx` program.
    #[doc(hidden)]
    pub fn resources(&self) -> Vec<(&'static str, String)> {
        self.0.resources()
    }

    /// What the settings name and this host lacks, likewise.
    #[doc(hidden)]
    pub fn missing(&self) -> Vec<String> {
        self.0.missing()
    }
}

impl_debug!(Context);
