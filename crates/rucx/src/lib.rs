//! Fast communication between processes: tagged messages, active messages, streams and remote memory, over
//! shared memory, TCP and RDMA. The best path to each peer is found without settings.
//!
//! ```
//! # fn main() -> rucx::Result<()> {
//! # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
//! let context = rucx::Context::new()?;
//! let (alice, bob) = (context.worker()?, context.worker()?);
//!
//! // Between processes, the address travels as bytes or as text.
//! let to_bob = alice.connect(bob.address()?)?;
//! to_bob.send(7, "hello").wait()?;
//!
//! let mut buffer = [0; 64];
//! let received = bob.receive(7, &mut buffer).wait()?;
//! assert_eq!(received.bytes(), b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! A [`Context`] holds the [settings](Config), and makes [`Worker`]s and [`Region`]s. A worker receives messages,
//! and makes an [`Endpoint`] for each peer, from the peer's [`Address`] or through a [`Listener`].
//!
//! | | to send | to receive |
//! | --- | --- | --- |
//! | tagged messages | [`Endpoint::send`] | [`Worker::receive`], [`Worker::receive_message`] |
//! | active messages | [`Endpoint::send_active`] | [`Worker::receive_active`], [`Worker::set_handler`] |
//! | calls with a reply | [`Endpoint::call`] | [`Worker::receive_call`] |
//! | the stream | [`Endpoint::write`] | [`Endpoint::read`], [`Endpoint::read_exact`] |
//! | remote memory | [`Endpoint::put`], [`Endpoint::put_many`], [`Endpoint::fetch_add`] | [`Endpoint::get`], [`Endpoint::get_many`] |
//!
//! These methods only describe what to do, as a [`Request`] or a [`Next`]. Add a `.timeout(..)` if you like, then
//! `.wait()` to block, or `.await`. A blocking call can borrow its buffer; a future owns it, and gives it back.
//!
//! Futures need no runtime: [`Worker::block_on`] runs them. With the `tokio` feature, `Context::tokio_worker`
//! makes a worker that Tokio drives.

/// Implements `Debug` for a handle: its name, the fields given, and `..`.
macro_rules! impl_debug {
    ($name:ident $(<$($argument:tt),*>)? $(where [$($generic:tt)*])? $(, |$this:ident| $($field:ident: $value:expr),*)?) => {
        impl$(<$($generic)*>)? std::fmt::Debug for $name$(<$($argument),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $(let $this = self;)?
                f.debug_struct(stringify!($name))$($(.field(stringify!($field), &$value))*)?.finish_non_exhaustive()
            }
        }
    };
}

mod active;
mod buffer;
mod call;
mod context;
mod endpoint;
mod gpu;
mod listener;
mod message;
mod next;
mod operation;
mod output;
mod progress;
mod region;
mod request;
mod resources;
mod rma;
mod runtime;
mod stream;
mod tag;
mod worker;

pub use active::{ActiveMessage, Envelope};
pub use buffer::{Element, Memory, MemoryMut, Packed, Pieces, Plain, RawMemory, ReceiveBuffer, SendBuffer};
pub use call::{Call, IncomingCall};
pub use context::Context;
pub use endpoint::{Destination, Endpoint, EndpointOptions};
pub use gpu::GpuBuffer;
pub use listener::{ConnectionRequest, Listener};
pub use message::Message;
pub use next::Next;
pub use operation::Operation;
pub use output::{Failed, Output, Owned, Received};
pub use region::{Region, RegionPart};
pub use request::Request;
pub use rma::{RemoteKey, Word};
pub use stream::Stream;
pub use tag::{Claimed, Probed, Selector};
pub use worker::{SharedWorker, Signal, Worker};

// Only values cross from the engine as they are. Whatever has a worker's or a context's state is wrapped above.
pub use rucx_core::{
    Access, Address, BlockRange as Block, Config, Counters, Error, ErrorKind, MemoryKind, Pack, Path,
    PathState, Result, Setting, Source, Traffic, Unpack,
};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
