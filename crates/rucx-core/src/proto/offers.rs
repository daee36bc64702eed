//! A peer's offers that no receive has matched, and what they cost the worker's budget.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::credit::OVERHEAD;
use super::hub::Hub;
use super::parcel::{RendezvousId, RendezvousState};
use super::wire::{Rts, SendMode};

/// An endpoint with fewer than this gets credit for more, however many those of other endpoints have.
const FEW: usize = 512;

#[derive(Default)]
pub(super) struct Offers {
    /// Each with its cost.
    by_id: HashMap<u64, (RendezvousId, usize)>,
    /// Those that are to be taken in without a receive, oldest first. Some have been matched since.
    to_buffer: VecDeque<u64>,
    /// The oldest of those and since when it has been so, while the hub lists the endpoint for them.
    pub timer: Option<(u64, Option<Duration>)>,
}

impl Offers {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn are_few(&self) -> bool {
        self.by_id.len() < FEW
    }

    pub fn capacity(&self) -> usize {
        self.by_id.capacity()
    }

    pub fn parcel_of(&self, id: u64) -> Option<RendezvousId> {
        self.by_id.get(&id).map(|&(parcel, _)| parcel)
    }

    pub fn insert(&mut self, offer: Rts, parcel: RendezvousId, header_length: usize, hub: &mut Hub) {
        let cost = OVERHEAD + header_length;
        hub.budget.hold_offer(cost);
        self.by_id.insert(offer.id, (parcel, cost));
        if offer.mode == SendMode::Buffered {
            // Behind one that finds no room, matched ones would pile up.
            if self.to_buffer.len() > 2 * self.by_id.len() {
                self.to_buffer.retain(|id| self.by_id.contains_key(id));
            }
            self.to_buffer.push_back(offer.id);
        }
    }

    pub fn remove(&mut self, id: u64, hub: &mut Hub) -> Option<RendezvousId> {
        let (parcel, cost) = self.by_id.remove(&id)?;
        hub.budget.release_offer(cost, &mut hub.dirty);
        Some(parcel)
    }

    /// Removes all, and returns their ids and parcels, oldest first.
    pub fn drain(&mut self, hub: &mut Hub) -> Vec<(u64, RendezvousId)> {
        let ids = self.in_order(|_| true);
        self.to_buffer.clear();
        ids.into_iter().filter_map(|id| Some((id, self.remove(id, hub)?))).collect()
    }

    /// Has all taken in that may be, for a peer that is closing.
    pub fn buffer_all(&mut self, hub: &Hub) {
        let may_end_unmatched = |parcel| match hub.parcels.entries[parcel].whereabouts {
            RendezvousState::Offered(_, offer) => offer.mode != SendMode::Synchronous,
            _ => false,
        };
        self.to_buffer = self.in_order(may_end_unmatched).into();
    }

    /// An id starts with the sender's count of its offers.
    fn in_order(&self, is_chosen: impl Fn(RendezvousId) -> bool) -> Vec<u64> {
        let chosen = self.by_id.iter().filter(|(_, (parcel, _))| is_chosen(*parcel));
        let mut ids: Vec<_> = chosen.map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    #[inline]
    pub fn may_have_some_to_buffer(&self) -> bool {
        !self.to_buffer.is_empty()
    }

    pub fn oldest_to_buffer(&mut self) -> Option<(u64, RendezvousId)> {
        loop {
            let id = *self.to_buffer.front()?;
            match self.parcel_of(id) {
                Some(parcel) => return Some((id, parcel)),
                None => _ = self.to_buffer.pop_front(),
            }
        }
    }
}
