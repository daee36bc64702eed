//! What a message in the program's hands has from the engine, and gives back when it is dropped.

use std::borrow::Cow;
use std::sync::Arc;

use rucx_core::{Block, EndpointId, Payload};

use crate::endpoint::release_reply_endpoint;
use crate::progress::WorkerInner;

pub(crate) struct MessageResources<'a> {
    /// Borrowed at first, which spares each message two atomic instructions.
    pub worker: Cow<'a, Arc<WorkerInner>>,
    pub block: Option<Block>,
    /// Data that has not been received.
    pub payload: Option<Payload>,
    /// A counted reference to the reply endpoint.
    pub reply: Option<EndpointId>,
}

impl<'a> MessageResources<'a> {
    #[inline]
    pub fn new(worker: &'a Arc<WorkerInner>, block: Option<Block>, payload: Option<Payload>) -> Self {
        Self { worker: Cow::Borrowed(worker), block, payload, reply: None }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.block.as_deref().unwrap_or_default()
    }

    pub fn into_owned(mut self) -> MessageResources<'static> {
        let worker = Cow::Owned(Arc::clone(&self.worker));
        MessageResources {
            worker,
            block: self.block.take(),
            payload: self.payload.take(),
            reply: self.reply.take(),
        }
    }
}

impl Drop for MessageResources<'_> {
    #[inline]
    fn drop(&mut self) {
        self.worker.with(|state| {
            if let Some(block) = self.block.take() {
                state.engine.recycle(block);
            }
            if let Some(payload) = self.payload.take() {
                state.engine.discard(payload, None);
            }
            if let Some(endpoint) = self.reply {
                release_reply_endpoint(&mut state.engine, endpoint);
            }
        });
    }
}
