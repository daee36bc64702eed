//! Making connections, and noticing when they die. All of it runs on the context's service thread, so
//! none of it depends on a worker's progress, on either side.
//!
//! A worker's [`Connector`] starts tasks there. What they achieve comes back as [`ControlEvent`] through the
//! worker's `Mailbox`: above all links, whose handshake is over and which the transports then adopt.

mod address;
mod answer;
mod attachments;
mod channel;
mod connector;
mod dial;
mod handshake;
mod listener;
mod mailbox;
mod neighbour;
mod pairs;
mod path;
mod ports;
mod rdma;
mod routes;
mod runtime;
mod service;
mod site;
mod terms;
mod ud_manager;
mod watch;

use std::net::SocketAddr;

pub use address::Address;
pub(crate) use connector::Connector;
pub use connector::Signal;
pub(crate) use dial::Dial;
pub use listener::{ConnectionRequest, ListenerId};
pub(crate) use listener::{Knock, Listening};
pub(crate) use mailbox::{ControlEvent, Key, Linked};
pub use path::{Path, PathState};
pub(crate) use runtime::ContextRuntime;
pub(crate) use service::{Service, Task};
pub(crate) use site::ContextShared;
pub(crate) use watch::{linger, linger_on};

/// The most lanes that an endpoint has.
const MOST_LANES: u8 = 16;

/// Where an endpoint leads.
#[derive(Clone, Debug)]
pub enum Destination {
    /// To a worker.
    Worker(Address),
    /// To a listener.
    Socket(SocketAddr),
    /// To a listener at `host:port`.
    Host(String),
}
