//! A whole message in the worker's memory, as the program holds it.

use std::ops::Deref;
use std::sync::{Arc, Weak};

use rucx_core::{Block, EndpointId, WholeMessage};

use crate::progress::WorkerInner;
use crate::{Endpoint, Memory};

/// A whole message, in the worker's memory. It dereferences to its bytes, and can be sent on as it is.
pub struct Message<'a> {
    tag: u64,
    from: EndpointId,
    /// Absent only while the message is dropped.
    block: Option<Block>,
    worker: Origin<'a>,
}

enum Origin<'a> {
    /// This spares each message two atomic instructions.
    Borrowed(&'a Arc<WorkerInner>),
    /// The worker keeps a message that is being sent on, so that must not keep the worker.
    Weak(Weak<WorkerInner>),
}

impl<'a> Message<'a> {
    #[inline]
    pub(crate) fn new(worker: &'a Arc<WorkerInner>, WholeMessage { tag, from, block }: WholeMessage) -> Self {
        Self { tag, from, block: Some(block), worker: Origin::Borrowed(worker) }
    }

    /// The sender's tag, or 0 for the reply to a [call](Endpoint::call).
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The endpoint that it came over, which equals this side's other handles of that connection. There is none once
    /// this side has closed it, or once a peer that this side never connected to has.
    pub fn sender(&self) -> Option<Endpoint> {
        self.with_worker(|worker| Endpoint::if_open(worker, self.from))?
    }

    /// The same message, borrowing nothing. Its bytes are not copied.
    pub fn into_owned(mut self) -> Message<'static> {
        let worker = Origin::Weak(self.with_worker(Arc::downgrade).unwrap_or_default());
        Message { tag: self.tag, from: self.from, block: self.block.take(), worker }
    }

    #[inline]
    fn with_worker<R>(&self, body: impl FnOnce(&Arc<WorkerInner>) -> R) -> Option<R> {
        match &self.worker {
            Origin::Borrowed(worker) => Some(body(worker)),
            Origin::Weak(worker) => worker.upgrade().as_ref().map(body),
        }
    }
}

impl Deref for Message<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.block.as_deref().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Message<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

// SAFETY: a block's bytes stay at one address, and nobody else has them.
#[expect(unsafe_code, reason = "vouches for the block")]
unsafe impl Memory for Message<'_> {
    #[inline]
    fn bytes(&self) -> *const [u8] {
        &raw const **self
    }
}

impl Drop for Message<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.with_worker(|worker| worker.with(|state| state.engine.recycle(block)));
        }
    }
}

impl_debug!(Message<'_>, |this| tag: this.tag, length: this.len());
