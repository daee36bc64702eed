//! The target's side of puts, gets and atomics that come as frames.
//!
//! Every one is checked against the region's own record. A refused get or fetching atomic is answered
//! at once; a refused put is remembered for the initiator's next flush.

use super::hub::Hub;
use super::outbox::{Outbox, Reply, Wanted};
use super::sink::{Purpose, Sink};
use super::wire::{Control, INLINE_LIMIT};
use crate::Result;
use crate::buffer::Buffer;
use crate::memory::{Access, Atomic, Denial};

#[derive(Default)]
pub(super) struct Target {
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

    /// Returns false, and does nothing, if the region is a GPU's.
    #[inline]
    pub fn handle_put(&mut self, region: u64, address: u64, bytes: &[u8], hub: &mut Hub) -> bool {
        match hub.region(region).and_then(|region| region.put(address, bytes)) {
            Err(Denial::OnGpu) => return false,
            result => self.note_put(result),
        }
        true
    }

    /// The sink for a put whose bytes follow as a body.
    pub fn open_put(&mut self, region: u64, address: u64, length: usize, hub: &mut Hub) -> Sink {
        match hub.region(region).and_then(|region| region.window(address, length, Access::WriteOnly)) {
            Ok(window) => Sink::new(window, length, Purpose::Put),
            Err(denial) => {
                self.note_put(Err(denial));
                Sink { error: Some(denial.into()), ..Sink::new(Buffer::empty(), length, Purpose::Put) }
            }
        }
    }

    #[inline]
    pub fn handle_atomic(
        &mut self,
        sink: u64,
        region: u64,
        address: u64,
        atomic: Atomic,
        hub: &mut Hub,
    ) -> Option<Control> {
        match hub.region(region).and_then(|region| region.atomic(address, atomic)) {
            Ok(value) => atomic.fetch.then_some(Control::Fetched { sink, value }),
            Err(denial) if atomic.fetch => Some(Control::Refused { sink, denial: denial as u64 }),
            Err(denial) => {
                self.refusal = self.refusal.or(Some(denial));
                None
            }
        }
    }

    pub fn handle_flush(&mut self, serial: u64) -> Control {
        Control::Flushed { serial, denial: std::mem::take(self).refusal.map_or(0, |denial| denial as u64) }
    }
}

/// The answer to a get. A short one is copied now, so that later puts cannot change it.
pub(super) fn answer_get(
    outbox: &mut Outbox,
    sink: u64,
    region: u64,
    address: u64,
    length: usize,
    hub: &mut Hub,
) -> Result<Reply> {
    let data = match hub.region(region).cloned() {
        Ok(region) if length <= INLINE_LIMIT && region.gpu.is_none() => {
            let mut block = hub.pool.take(length)?;
            region.get(address, &mut block).map(|()| block.into())
        }
        Ok(region) => region.window(address, length, Access::ReadOnly),
        Err(denial) => Err(denial),
    };
    Ok(match data {
        Ok(data) => Reply::Data(Wanted { span: outbox.add_source(data, None), sink, ordered: true }),
        Err(denial) => Reply::Control(Control::Refused { sink, denial: denial as u64 }),
    })
}
