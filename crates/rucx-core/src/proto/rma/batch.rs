//! Gathers a run of short puts, or of gets, that the kernel would copy one by one, so that one call copies them all.
//!
//! Nothing says whether more accesses will follow the one at hand, and a program that waits for each would only be
//! slowed. So gathering is tried, and is left alone for ever longer while the batches stay short. A batch is copied
//! before the worker's next other operation, and by its next progress call, so the order of operations is kept.

use super::RemoteAddress;
use crate::buffer::{Buffer, EndpointId, Outcome, Token};
use crate::memory::{Access, RemoteKey};
use crate::proto::{Endpoint, Protocol};
use crate::transport::Transports;

/// For longer accesses, the system call is a small part of the cost.
const LONGEST_BLOCK: usize = 64 << 10;
const MOST_BLOCKS: usize = 256;
const MOST_BYTES: usize = 4 << 20;
/// How many accesses go by themselves before the first try, and at most between two.
const FIRST_PAUSE: u32 = 8;
const LONGEST_PAUSE: u32 = 16 << 10;

pub(in crate::proto) struct Batch {
    /// What the gathered accesses have in common, while there are any.
    target: Option<(EndpointId, RemoteKey, Access)>,
    /// Each one's address in the target, and its buffer.
    blocks: Vec<(u64, Buffer)>,
    tokens: Vec<Token>,
    bytes: usize,
    /// How many accesses are yet to go by themselves, and how many will after the next batch of one.
    left_of_pause: u32,
    pause: u32,
}

impl Batch {
    pub fn new() -> Self {
        let (blocks, tokens) = Default::default();
        Self { target: None, blocks, tokens, bytes: 0, left_of_pause: FIRST_PAUSE, pause: FIRST_PAUSE }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.target.is_none()
    }
}

impl Protocol {
    /// Takes a put (`WriteOnly`) or a get (`ReadOnly`) and its buffer into the batch, if it suits that.
    #[inline]
    pub(super) fn try_gather(
        &mut self,
        transports: &mut Transports,
        RemoteAddress { endpoint: id, key, address }: RemoteAddress<'_>,
        access: Access,
        buffer: &mut Buffer,
        token: Token,
    ) -> bool {
        let (batch, length) = (&mut self.worker.rma.batch, buffer.len());
        let Some(endpoint) = self.endpoints.get_mut(id) else { return false };
        let is_for_kernel = endpoint.initiator.direct_peer == key.context
            && key.context != self.worker.rma.regions.all.context
            && key.gpu.is_none()
            && !key.is_resolving()
            && key.view().is_none();
        let is_suited = is_for_kernel
            && buffer.as_flat().is_some()
            && length <= LONGEST_BLOCK
            && key.extent.locate(address, length, access).is_ok()
            && !endpoint.is_draining();
        match &batch.target {
            _ if !is_suited => return false,
            Some((own, own_key, own_access))
                if (*own, own_key.extent, *own_access) == (id, key.extent, access) => {}
            Some(_) => return false,
            None if batch.left_of_pause > 0 => {
                batch.left_of_pause -= 1;
                return false;
            }
            None => {
                batch.target = Some((id, key.clone(), access));
                // No message may overtake the batch, and no fast poll may stand in for the one that copies it.
                endpoint.sends_inline = false;
                transports.poll_again_soon();
            }
        }
        batch.blocks.push((address, std::mem::replace(buffer, Buffer::empty())));
        batch.tokens.push(token);
        batch.bytes += length;
        if batch.blocks.len() == MOST_BLOCKS || batch.bytes >= MOST_BYTES {
            self.copy_batch(transports);
        }
        true
    }

    /// Copies what has been gathered, and completes it.
    #[inline]
    pub fn finish_batch(&mut self, transports: &mut Transports) {
        if !self.worker.rma.batch.is_empty() {
            self.copy_batch(transports);
        }
    }

    #[inline(never)]
    fn copy_batch(&mut self, transports: &mut Transports) {
        let (batch, common) = (&mut self.worker.rma.batch, &mut self.worker.common);
        let Some((id, key, access)) = batch.target.take() else { return };
        let is_put = access == Access::WriteOnly;
        let endpoint =
            self.endpoints.get_mut(id).filter(|endpoint| endpoint.initiator.direct_peer == key.context);
        let link = endpoint.as_ref().and_then(|endpoint| endpoint.lanes.main.link);
        let is_copied =
            link.is_some_and(|link| transports.copy_blocks(link, &key, is_put, &mut batch.blocks));
        if is_copied && batch.blocks.len() > 1 {
            batch.pause = FIRST_PAUSE;
        } else {
            (batch.left_of_pause, batch.pause) = (batch.pause, (batch.pause * 8).min(LONGEST_PAUSE));
        }
        batch.bytes = 0;
        common.schedule(id);
        let Some(Endpoint { initiator, counters, .. }) = endpoint.filter(|_| is_copied) else {
            return self.start_one_by_one(transports, id, &key, is_put);
        };
        initiator.was_direct = true;
        for ((_, buffer), token) in batch.blocks.drain(..).zip(batch.tokens.drain(..)) {
            let length = buffer.len();
            if is_put {
                counters.direct.sent(length)
            } else {
                counters.direct.received(length)
            }
            common.events.succeeded(token, Outcome { tag: 0, length: if is_put { 0 } else { length } });
        }
    }

    /// Finds out which accesses of a failed batch are to blame, and why. Copying a block twice does no harm.
    #[cold]
    fn start_one_by_one(
        &mut self,
        transports: &mut Transports,
        id: EndpointId,
        key: &RemoteKey,
        is_put: bool,
    ) {
        let batch = &mut self.worker.rma.batch;
        batch.left_of_pause += MOST_BLOCKS as u32;
        for ((address, buffer), token) in
            std::mem::take(&mut batch.blocks).into_iter().zip(std::mem::take(&mut batch.tokens))
        {
            let at = RemoteAddress { endpoint: id, key, address };
            let started = if is_put {
                self.put(transports, at, buffer, None, token)
            } else {
                self.get(transports, at, buffer, token)
            };
            if let (Err(error), Some(endpoint)) = (&started, self.endpoints.get_mut(id)) {
                endpoint.initiator.note_failure(error);
                self.worker.rma.note_unflushed(endpoint);
            }
            self.events().report(token, started);
        }
    }
}
