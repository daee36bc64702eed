//! RDMA for rucx: reliable, ordered pipes of messages, and remote memory, over libibverbs.
//!
//! The library is loaded at run time, so a program that uses this crate runs where it is absent.
//! [`discover`] finds the [`Port`]s that work. An [`Iface`] holds one worker's queues on one port, and
//! its [`Link`]s lead to peers, by any [`Service`]. The [`AsyncThread`] progresses ifaces whose worker is busy.
//!
//! This crate is an internal part of `rucx`, and its interface may change with any release.

mod address;
mod async_thread;
mod device;
mod error;
pub mod ffi;
mod iface;
mod iova;
mod memory;
mod port;
mod queue;
mod reliable;
mod speed;

pub use address::{Fabric, PortAddress};
pub use async_thread::AsyncThread;
pub use device::{Atomics, Device};
pub use error::{Error, Result};
pub use ffi::Library;
pub use iface::{
    Action, Batch, BufferLease, Closed, Event, Iface, Link, LinkAddress, MAX_COPIED_WRITE, Message, Transfer,
    TransferError,
};
pub use iova::{lease_address, leased_memory, region_address};
pub use memory::{Access, Registration, on_memory_pressure};
pub use port::{Discovery, Options, Port, Service, discover};
pub use queue::RemoteAddress;
pub use speed::Speed;

/// The longest message.
pub const MAX_MESSAGE: usize = (8 << 10) + 128;
/// The best length for the pieces of a long stream: it just fills two datagrams of the largest MTU.
pub const BULK_MESSAGE: usize = 2 * (4096 - size_of::<reliable::Header>());

/// A number that a third party cannot guess.
fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| Error::os("getrandom", error.raw_os_error()))
}
