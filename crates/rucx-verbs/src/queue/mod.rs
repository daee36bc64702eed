//! The device's queues. Each owns the buffers posted to it until their completions give them back.
#![allow(unsafe_code)]

mod completion;
mod destination;
mod draining;
mod pair;
mod post;
mod receive;
mod send;
mod work;

pub(crate) use completion::{Completion, CompletionQueue, Role, WrId};
pub(crate) use destination::{AddressHandles, Destination};
pub(crate) use draining::Draining;
pub(crate) use pair::{Connections, QueuePair, RemoteParams};
pub(crate) use receive::{ReceiveBuffers, SharedReceiveQueue};
pub(crate) use send::{SendQueue, SendResources};
pub use work::RemoteAddress;
pub(crate) use work::{Operation, Payload, Work};
