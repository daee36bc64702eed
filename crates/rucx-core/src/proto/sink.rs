//! Buffers that are being filled from a peer, and what becomes of each when it is full.

use foldhash::HashMap;
use slab::Slab;

use super::event::ActiveMessage;
use super::hub::Hub;
use super::matching::{Receive, Selector};
use super::offers::Offers;
use super::outbox::ROOMY;
use super::parcel::{Loss, RendezvousId, RendezvousState};
use super::wire::Rts;
use crate::Error;
use crate::buffer::{Buffer, EndpointId, Outcome, Token};

/// Why a buffer is being filled.
pub(super) enum Purpose {
    /// For a receive. One with a rank was posted, and can be again if the sender withdraws.
    Receive {
        token: Token,
        tag: u64,
        selector: Selector,
        rank: u64,
    },
    /// The buffer is a block, for a message that has no receive yet.
    RendezvousHandle(RendezvousId),
    /// The buffer is a block, for a handler.
    Active {
        id: u16,
        reply: bool,
    },
    Put,
    /// The bytes are dropped.
    Nothing,
    /// For the caller's access of this serial number: a get, or an atomic that fetches.
    Answer {
        token: Token,
        serial: u64,
    },
    /// For an access that the link's device does. One that `answers` is a get, or an atomic that fetches.
    Device {
        token: Token,
        serial: u64,
        answers: bool,
    },
}

pub(super) struct Sink {
    pub buffer: Buffer,
    pub length: usize,
    /// The bytes that have not come.
    pub left: usize,
    pub purpose: Purpose,
    /// The offer that this answers.
    pub offer: Option<Rts>,
    /// A chunk came over a rail, so the sender waits to hear that all has come.
    pub striped: bool,
    /// The buffer has failed or is too short. The rest of the bytes are dropped.
    pub error: Option<Error>,
}

impl Sink {
    pub fn new(buffer: Buffer, length: usize, purpose: Purpose) -> Self {
        Self { buffer, length, left: length, purpose, offer: None, striped: false, error: None }
    }

    pub fn for_receive(Receive { selector, buffer, token, rank }: Receive, tag: u64, length: usize) -> Self {
        Self::new(buffer, length, Purpose::Receive { token, tag, selector, rank })
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        if self.error.is_none() {
            self.error = self.buffer.copy_in(offset, bytes).err();
        }
    }

    /// Lets `fill` write to `offset..end` itself, and returns how much it wrote.
    pub fn place(&mut self, offset: usize, end: usize, fill: impl FnMut(&mut [u8]) -> usize) -> usize {
        if self.error.is_some() {
            return 0;
        }
        self.buffer.write(offset, end, fill).unwrap_or_else(|error| {
            self.error = Some(error);
            0
        })
    }

    /// Hands a full buffer on. `reply` is the endpoint that it came from, if that has been lent.
    pub fn complete(mut self, reply: Option<EndpointId>, hub: &mut Hub) {
        let length = self.length;
        if let Purpose::Receive { token, tag, .. } = self.purpose {
            return hub.end(token, self.buffer, self.error.map_or(Ok(Outcome { tag, length }), Err));
        }
        // Whatever a put's layout still holds back reaches its place.
        if self.error.is_none() {
            let _ = self.buffer.finish();
        }
        let block = self.buffer.into_block();
        match (self.purpose, block) {
            (Purpose::Active { id, .. }, Some(block)) => {
                hub.push_active(ActiveMessage { id, reply, block, remote: None })
            }
            (Purpose::RendezvousHandle(id), Some(block)) => {
                match hub.parcels.entries.get_mut(id).map(|entry| &mut entry.whereabouts) {
                    Some(whereabouts @ RendezvousState::Arriving(None)) => {
                        *whereabouts = RendezvousState::Here(block);
                        return hub.events.arrived();
                    }
                    _ => {
                        if let Some(RendezvousState::Arriving(Some((receive, tag)))) =
                            hub.parcels.entries.remove(id).map(|entry| entry.whereabouts)
                        {
                            hub.fill_and_report(receive.token, receive.buffer, tag, &block);
                        }
                    }
                }
                hub.release(block.footprint());
                hub.pool.recycle(block);
            }
            _ => {}
        }
    }

    /// Gives up on the bytes. Returns the receive that was waiting for them, which the caller must
    /// end or post again.
    pub fn abandon(self, loss: &Loss, hub: &mut Hub) -> Option<Receive> {
        match self.purpose {
            Purpose::Receive { token, selector, rank, .. } => {
                return Some(Receive { selector, buffer: self.buffer, token, rank });
            }
            Purpose::Answer { token, .. } | Purpose::Device { token, .. } => {
                hub.end(token, self.buffer, Err(loss.error()))
            }
            Purpose::RendezvousHandle(id) => {
                hub.release(self.buffer.into_block().map_or(0, |block| block.footprint()));
                hub.events.arrived();
                return hub.parcels.lose(id, loss);
            }
            Purpose::Put => hub.copies.discard(self.buffer),
            Purpose::Active { .. } | Purpose::Nothing => {}
        }
        None
    }

    pub fn fail(self, loss: &Loss, hub: &mut Hub) {
        if let Some(receive) = self.abandon(loss, hub) {
            hub.fail_receive(receive, loss);
        }
    }
}

/// What an endpoint is in the middle of receiving.
#[derive(Default)]
pub(super) struct Inbox {
    pub sinks: Slab<Sink>,
    pub offers: Offers,
    /// The sinks of the offers that have been pulled.
    pub pulled: HashMap<u64, usize>,
    /// The sinks of matched offers, until the pump fetches or pulls them.
    pub matched: Vec<Sink>,
    /// How many of the hub's fetches are from this endpoint.
    pub fetching: usize,
}

impl Inbox {
    /// Whether no matched message is under way.
    pub fn is_idle(&self) -> bool {
        self.sinks.is_empty() && self.matched.is_empty() && self.fetching == 0
    }

    /// Gives back the memory of a backlog that has cleared.
    #[inline]
    pub fn tidy(&mut self) {
        let capacity = self.sinks.capacity().max(self.offers.capacity()).max(self.matched.capacity());
        if capacity > ROOMY && self.is_idle() && self.offers.is_empty() && self.offers.timer.is_none() {
            *self = Self::default();
        }
    }
}
