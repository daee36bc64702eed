//! One transport on one device, and the settings that allow nothing else.

use std::fmt;

use anyhow::{Result, ensure};
use rucx::Context;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub transport: String,
    pub device: String,
}

impl Route {
    /// What the context's settings allow, and this host has.
    pub fn all(context: &Context) -> Vec<Self> {
        let route = |(transport, device): (&str, String)| {
            let transport = match transport.trim_end_matches("_verbs") {
                "posix" => "shm",
                name => name,
            };
            Self { transport: transport.to_owned(), device }
        };
        context.resources().into_iter().map(route).collect()
    }

    /// Those that lead to other processes.
    pub fn to_other_processes(context: &Context) -> Vec<Self> {
        let mut routes = Self::all(context);
        routes.retain(|route| route.transport == "shm" || route.is_network());
        routes
    }

    /// Whether the settings allow `transport`, and this host has it.
    pub fn has(context: &Context, transport: &str) -> bool {
        Self::all(context).iter().any(|route| route.transport == transport)
    }

    /// The best for TCP within this host.
    pub fn local_tcp(context: &Context) -> Option<Self> {
        let routes = Self::all(context).into_iter().filter(|route| route.transport == "tcp");
        routes.min_by_key(|route| route.device != "lo")
    }

    pub fn is_network(&self) -> bool {
        matches!(&*self.transport, "tcp" | "rc" | "ud")
    }

    /// A context that has only this route. It fails unless `context` has it too.
    pub fn restrict(&self, context: &Context) -> Result<Context> {
        ensure!(Self::all(context).contains(self), "{self} is not available");
        let transport = match &*self.transport {
            // In TLS, "shm" includes cross-memory access, which the user may have ruled out.
            "shm" if !Self::has(context, "cma") => "mm",
            name => name,
        };
        // Naming what the host lacks would get a warning.
        let gpus = ["cuda_copy", "cuda_ipc"].into_iter().filter(|name| Self::has(context, name));
        let transports: Vec<_> = [transport].into_iter().chain(gpus).collect();
        let mut config = context.config().clone().with("TLS", &transports.join(","))?;
        if self.is_network() {
            config.set("NET_DEVICES", &self.device)?;
        }
        Ok(Context::with_config(config)?)
    }
}

impl From<&rucx::Path> for Route {
    fn from(path: &rucx::Path) -> Self {
        Self { transport: path.transport.to_string(), device: path.device.to_string() }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = if self.is_network() {
            format!("{}/{}", self.transport, self.device)
        } else {
            self.transport.clone()
        };
        f.pad(&super::control::printable(&name))
    }
}
