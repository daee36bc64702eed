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
        let is_kept = |name: &str| match (&*self.transport, name) {
            ("shm", "mm") => true,
            // The user may have ruled it out.
            ("shm", "cma") => Self::has(context, "cma"),
            (own, name) => own == name,
        };
        // Excluding the others keeps GPU memory allowed, where naming it would get a warning on a host that has none.
        let others: Vec<_> =
            ["self", "mm", "cma", "tcp", "rc", "ud"].into_iter().filter(|name| !is_kept(name)).collect();
        let mut config = context.config().clone().with("TLS", &format!("^{}", others.join(",")))?;
        config.set("NET_DEVICES", if self.is_network() { &self.device } else { "all" })?;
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
