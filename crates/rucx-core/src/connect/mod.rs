//! Making connections, and noticing when they die. All of it runs on the context's service thread, so none of it
//! depends on a worker's progress, on either side.
//!
//! A worker's [`Connector`] starts tasks there: `dial` and `answer` between two workers, `client` and `listener`
//! through a socket address. They post [`ControlEvent`]s to the worker's mailbox, above all links whose handshake is
//! over. `shm/`, `tcp/` and `verbs/` hold each transport's set-up and address section, and `registry` lists them.

mod accept;
mod address;
mod answer;
mod client;
mod clock;
mod connector;
mod context;
mod dial;
mod handshake;
mod inquiry;
mod listener;
mod mailbox;
mod pairs;
mod path;
mod race;
mod ranking;
mod registry;
mod remote;
mod service;
mod shm;
mod tcp;
mod verbs;

pub use address::Address;
pub(crate) use client::Client;
pub use client::Destination;
use connector::LocalSide;
pub use connector::Signal;
pub(crate) use connector::{Connector, ErrorHandling};
pub(crate) use context::{ContextRuntime, ContextShared};
#[cfg(test)]
pub(crate) use handshake::TlsConfigs;
pub(crate) use inquiry::Inquiry;
pub use inquiry::{ASK_AND_PING, ContextStatus, EndpointStatus, STATUS_SOCKET, WorkerStatus};
pub(crate) use listener::Listening;
pub use listener::{ConnectionRequest, ListenerId};
pub(crate) use mailbox::{ControlEvent, Key, LinkKey, Linked};
pub use path::{Path, PathState};
pub(crate) use service::{Service, Task};

use crate::transport::MAX_LANES;
