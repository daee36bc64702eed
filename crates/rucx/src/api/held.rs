//! What a message in the caller's hands has from the engine, and gives back when it is dropped.

use std::borrow::Cow;
use std::sync::Arc;

use super::core::Core;
use super::endpoint::return_loan;
use rucx_core::{Block, EndpointId, Payload};

pub(super) struct Held<'a> {
    pub core: Cow<'a, Arc<Core>>,
    pub block: Option<Block>,
    /// Data that has not been received.
    pub payload: Option<Payload>,
    /// A reply endpoint, on loan.
    pub loan: Option<EndpointId>,
}

impl<'a> Held<'a> {
    #[inline]
    pub fn new(core: &'a Arc<Core>, block: Option<Block>, payload: Option<Payload>) -> Self {
        Self { core: Cow::Borrowed(core), block, payload, loan: None }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.block.as_deref().unwrap_or_default()
    }

    pub fn into_owned(mut self) -> Held<'static> {
        let core = Cow::Owned(Arc::clone(&self.core));
        Held { core, block: self.block.take(), payload: self.payload.take(), loan: self.loan.take() }
    }
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.core.tidy(|state| {
            if let Some(block) = self.block.take() {
                state.engine.recycle(block);
            }
            if let Some(payload) = self.payload.take() {
                state.engine.discard(payload, None);
            }
            if let Some(endpoint) = self.loan {
                return_loan(&mut state.engine, endpoint);
            }
        });
    }
}
