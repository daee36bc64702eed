//! The safe Rust API.
//!
//! Every handle leads to one [`core::Core`]: the engine and a [`state::State`] behind a lock that costs a
//! single thread almost nothing. Handlers, wakers and the destructors of buffers run outside that lock.

mod active;
#[cfg(feature = "tokio")]
mod async_stream;
mod budget;
mod buffer;
mod command;
mod context;
mod core;
mod deferred;
#[cfg(feature = "tokio")]
mod driver;
mod endpoint;
mod flight;
mod gpu;
mod held;
mod inbox;
mod inline;
mod listener;
mod next;
mod operation;
mod output;
mod records;
mod region;
mod remote;
mod request;
mod sleep;
mod state;
mod stream;
mod tag;
mod worker;

pub use active::{ActiveMessage, Envelope};
pub use buffer::{Memory, MemoryMut, Packed, Pieces, RawMemory, ReceiveBuffer, SendBuffer};
pub use context::Context;
pub use endpoint::{Destination, Endpoint, EndpointOptions};
pub use gpu::GpuBuffer;
pub use listener::Listener;
pub use next::Next;
pub use operation::Operation;
pub use output::{Failed, Output, Owned, Received};
pub use region::Region;
pub use remote::Word;
pub use request::Request;
pub use stream::Stream;
pub use tag::{Claimed, Message, Probed, Selector};
pub use worker::{SharedWorker, Signal, Worker};
