//! The log's line for each operation, at the level `trace`. It never has a payload, an address or a key.

use super::Engine;
use crate::buffer::EndpointId;
use crate::proto::{Envelope, Selector};

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Send(Envelope),
    Receive(Selector),
    Other(&'static str),
}

impl Engine {
    #[inline(always)]
    pub(super) fn trace(&self, endpoint: Option<EndpointId>, operation: Operation, length: usize) {
        if tracing::Level::TRACE <= tracing::level_filters::LevelFilter::current() {
            self.log_operation(endpoint, operation, length);
        }
    }

    #[cold]
    #[inline(never)]
    fn log_operation(&self, endpoint: Option<EndpointId>, operation: Operation, length: usize) {
        let what = match operation {
            Operation::Send(Envelope::Tag(tag)) => format!("send with tag {tag:#x}"),
            Operation::Send(Envelope::Active { id, .. }) => format!("active message with id {id}"),
            Operation::Send(_) => "stream send".to_owned(),
            Operation::Receive(Selector { tag, mask, .. }) => {
                format!("receive of tag {tag:#x} under mask {mask:#x}")
            }
            Operation::Other(name) => name.to_owned(),
        };
        match endpoint.and_then(|id| self.protocol.endpoints.get(id)) {
            Some(peer) => tracing::trace!("{}: {what}, {length} bytes", peer.name),
            None => tracing::trace!("{what}, {length} bytes"),
        }
    }
}
