//! Messages that the worker knows of before it has all their bytes.

use slotmap::SlotMap;

use super::matching::Receive;
use super::wire::Offer;
use crate::Error;
use crate::op::{Block, EndpointId};

slotmap::new_key_type! {
    pub(crate) struct ParcelId;
}

/// The right to receive a message's bytes once they can be had.
pub struct Parcel {
    pub(super) id: ParcelId,
    length: usize,
}

impl Parcel {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }
}

/// A message's bytes, or the promise of them.
pub enum Payload {
    /// They have all arrived.
    Here(Block),
    /// They are with the sender, or on their way.
    Coming(Parcel),
}

impl Payload {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        match self {
            Self::Here(block) => block.len(),
            Self::Coming(parcel) => parcel.len(),
        }
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

pub(super) enum Whereabouts {
    Offered(EndpointId, Offer),
    /// On their way into a block, and from there into a receive that has matched meanwhile.
    Arriving(Option<(Receive, u64)>),
    Here(Block),
    Lost(Error),
}

/// How much the caller knows of a parcel, and so whether it may vanish without a word.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Known {
    No,
    Probed,
    Claimed,
}

pub(super) struct Entry {
    pub whereabouts: Whereabouts,
    pub known: Known,
}

#[derive(Default)]
pub(super) struct Parcels {
    pub entries: SlotMap<ParcelId, Entry>,
    /// How many messages in the unexpected queue have parcels that have vanished.
    pub vanished: usize,
}

impl Parcels {
    pub fn add(&mut self, length: usize, whereabouts: Whereabouts, known: Known) -> Parcel {
        Parcel { id: self.entries.insert(Entry { whereabouts, known }), length }
    }

    pub fn has_vanished(&self, payload: &Payload) -> bool {
        matches!(payload, Payload::Coming(parcel) if !self.entries.contains_key(parcel.id))
    }

    pub fn mark(&mut self, payload: &Payload, known: Known) {
        if let Payload::Coming(parcel) = payload
            && let Some(entry) = self.entries.get_mut(parcel.id)
        {
            entry.known = known;
        }
    }

    /// The bytes will never come. The message vanishes, unless the caller knows at least `enough` of
    /// it to be waiting for an error. Returns the receive that had matched it, if one had.
    pub fn lose(&mut self, id: ParcelId, error: &Error, enough: Known) -> Option<Receive> {
        let entry = self.entries.get_mut(id)?;
        let before = std::mem::replace(&mut entry.whereabouts, Whereabouts::Lost(error.clone()));
        if let Whereabouts::Arriving(Some((receive, _))) = before {
            self.entries.remove(id);
            return Some(receive);
        }
        if entry.known < enough {
            self.entries.remove(id);
            self.vanished += 1;
        }
        None
    }
}
