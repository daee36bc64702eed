//! The target's side of puts, gets and atomics that come as frames.
//!
//! Every one is checked against the region's own record. A refused get or fetching atomic is answered at once; a
//! refused put is remembered for the initiator's next flush.

use std::sync::Arc;

use crate::Result;
use crate::memory::{Access, Atomic, Denial, Region, Regions};
use crate::proto::credit::Account;
use crate::proto::inbox::{Purpose, Sink};
use crate::proto::outbox::{Reply, Requested};
use crate::proto::wire::{ATOMIC, Control};
use crate::proto::{Common, Endpoint, INLINE_LIMIT, WorkerState, device};
use crate::transport::Records;

/// The context's regions. The one that was used last is found without their lock.
pub(in crate::proto) struct RegionCache {
    pub all: Arc<Regions>,
    last: Option<Arc<Region>>,
}

impl RegionCache {
    pub(super) fn new(all: Arc<Regions>) -> Self {
        Self { all, last: None }
    }

    pub(super) fn get(&mut self, id: u64) -> Result<&Arc<Region>, Denial> {
        if self.last.as_ref().is_none_or(|region| region.extent.id != id) {
            self.last = self.all.find(id);
        }
        self.last.as_ref().filter(|region| region.is_open()).ok_or(Denial::Unknown)
    }

    pub fn trim(&mut self) {
        self.last = None;
    }
}

#[derive(Default)]
pub(in crate::proto) struct Target {
    /// The first refusal since the last flush.
    refusal: Option<Denial>,
    /// The latest put was refused, so a notice that follows it is void.
    pub put_refused: bool,
}

impl Target {
    pub fn note_put(&mut self, result: Result<(), Denial>) {
        self.put_refused = result.is_err();
        self.refusal = self.refusal.or(result.err());
    }

    /// The sink for a put whose bytes are yet to be written.
    pub fn open_put(&mut self, region: u64, address: u64, length: usize, regions: &mut RegionCache) -> Sink {
        match regions.get(region).and_then(|region| region.window(address, length, Access::WriteOnly)) {
            Ok(window) => Sink::new(window, length, Purpose::Put),
            Err(denial) => {
                self.note_put(Err(denial));
                Sink::failed(length, Purpose::Put, denial.into())
            }
        }
    }

    /// Returns the reply, if one is due.
    #[inline]
    pub fn handle_atomic(
        &mut self,
        sink: u64,
        region: u64,
        address: u64,
        atomic: Atomic,
        regions: &mut RegionCache,
    ) -> Option<Control> {
        match regions.get(region).and_then(|region| region.atomic(address, atomic)) {
            Ok(value) => atomic.fetch.then_some(Control::Fetched { sink, value }),
            Err(denial) if atomic.fetch => Some(Control::Refused { sink, denial }),
            Err(denial) => {
                self.refusal = self.refusal.or(Some(denial));
                None
            }
        }
    }

    pub fn handle_flush(&mut self, serial: u64) -> Control {
        Control::Flushed { serial, denial: std::mem::take(self).refusal }
    }
}

/// A put whose bytes are at hand.
#[inline]
pub fn handle_put(
    endpoint: &mut Endpoint,
    region: u64,
    address: u64,
    bytes: &[u8],
    worker: &mut WorkerState,
) {
    match worker.rma.regions.get(region).and_then(|region| region.put(address, bytes)) {
        Err(Denial::OnGpu) => {
            let mut sink = endpoint.target.open_put(region, address, bytes.len(), &mut worker.rma.regions);
            sink.write(0, bytes);
            complete_put(endpoint, sink, &mut worker.common);
        }
        result => endpoint.target.note_put(result),
    }
}

/// A put's sink has been given all its bytes.
pub fn complete_put(endpoint: &mut Endpoint, mut sink: Sink, common: &mut Common) {
    endpoint.target.note_put(sink.error.as_ref().map_or(Ok(()), |error| Err(device::denial_of(error))));
    if sink.buffer.is_on_gpu() {
        device::await_put(endpoint, sink.buffer, common);
    }
}

/// Queues the reply to a get. A short one is copied now, so that later puts cannot change it.
pub fn handle_get(
    endpoint: &mut Endpoint,
    sink: u64,
    (region, address): (u64, u64),
    length: usize,
    worker: &mut WorkerState,
) -> Result<()> {
    let data = match worker.rma.regions.get(region) {
        Ok(region) if length <= INLINE_LIMIT && region.gpu.is_none() => {
            let mut block = worker.common.pool.take(length)?;
            region.get(address, &mut block).map(|()| block.into())
        }
        region => region.and_then(|region| region.window(address, length, Access::ReadOnly)),
    };
    let outbox = &mut endpoint.outbox;
    let reply = match data {
        Ok(data) => Reply::Data(Requested { span: outbox.add_source(data, None), sink, ordered: true }),
        Err(denial) => Reply::Control(Control::Refused { sink, denial }),
    };
    outbox.replies.push_back(reply);
    Ok(())
}

/// The fast path for one atomic, whose reply goes straight back if nothing is queued before it.
#[inline(never)]
pub fn poll_atomic(
    endpoint: &mut Endpoint,
    mut records: impl Records,
    worker: &mut WorkerState,
) -> Option<()> {
    if !(records.is_answer() && endpoint.lanes.main.is_free() && endpoint.outbox.replies.is_empty()) {
        return None;
    }
    let request = records.reborrow().take(|frame| Control::decode(ATOMIC, frame))?;
    let Control::Atomic { sink, region, address, atomic } = request else { return None };
    if let Some(reply) = endpoint.target.handle_atomic(sink, region, address, atomic, &mut worker.rma.regions)
    {
        let (words, is_credit_due) = (reply.words(), endpoint.flow.grant(Account::Replies).consume(0));
        let is_sent = records.answer(words.kind, words.len(), |frame| words.encode(frame));
        if !is_sent {
            endpoint.outbox.reply(reply);
        }
        if is_credit_due || !is_sent {
            worker.common.schedule(endpoint.id);
        }
    }
    Some(())
}
