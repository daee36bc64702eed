//! The engine of rucx, for this project's own bindings, which depend on exactly this version. Any release may change
//! it: programs use the crate `rucx`.
//!
//! The modules are listed from the bottom up, and each imports only those before it.

mod error;

mod codec;

mod sys;

mod config;

mod logging;

mod buffer;

mod memory;

mod transport;

mod proto;

mod connect;

mod engine;

#[cfg(any(test, fuzzing))]
pub mod testing;

pub use buffer::{Block, Buffer, EndpointId, Outcome, Pack, Started, Token, Unpack};
pub use config::{Config, Setting, Source};
pub use connect::{ASK_AND_PING, ContextStatus, EndpointStatus, STATUS_SOCKET, WorkerStatus};
pub use connect::{Address, ConnectionRequest, Destination, ListenerId, Path, PathState, Signal};
pub use engine::*;
pub use error::{Error, ErrorKind, Result};
pub use memory::device::{GpuRun, MemoryKind, Watch as GpuWatch};
pub use memory::{Access, Atomic, AtomicOp, Denial, RemoteKey, Width};
pub use proto::{
    ActiveMessage, CopiedAm, Counters, Delivery, Event, INLINE_LIMIT, MAX_HEADER, Payload, RendezvousHandle,
    Selector, StreamRead, Traffic, Unreceived, WholeMessage,
};
pub use proto::{Awaited, EndpointQueues, Entry, Queue};
pub use sys::current_thread;
pub use sys::identity::ProcessName;
pub use sys::interfaces::Interface;
