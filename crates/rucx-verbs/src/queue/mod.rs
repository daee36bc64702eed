//! The device's queues. Each owns the buffers posted to it until their completions give them back.
#![allow(unsafe_code)]

mod completion;
mod pair;
mod receive;
mod send;

pub(crate) use completion::{Completion, CompletionQueue, WrId};
pub(crate) use pair::{Destination, QueuePair, RemoteParams};
pub(crate) use receive::{ReceiveBuffers, SharedReceiveQueue};
pub use send::RemoteAddress;
pub(crate) use send::{Operation, Payload, SendQueue, SendResources, Work};
