//! Messages that the worker knows of before it has all their bytes.

use slotmap::SlotMap;

use super::matching::Receive;
use super::wire::Rts;
use crate::buffer::{Block, EndpointId};
use crate::{Error, ErrorKind};

slotmap::new_key_type! {
    pub(crate) struct RendezvousId;
}

/// The right to receive a message's bytes once they can be had.
pub struct RendezvousHandle {
    pub(super) id: RendezvousId,
    length: usize,
}

impl RendezvousHandle {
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
    Coming(RendezvousHandle),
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

pub(super) enum RendezvousState {
    Offered(EndpointId, Rts),
    /// On their way into a block, and from there into a receive that has matched meanwhile.
    Arriving(Option<(Receive, u64)>),
    Here(Block),
    Lost(Loss),
}

/// Why a message's bytes will never come.
#[derive(Clone)]
pub(super) enum Loss {
    /// The sender has cancelled it, so it vanishes unless the caller has claimed it.
    Withdrawn,
    /// It has failed by itself, on both sides.
    Failed(Error),
    /// It was lost with its connection, which leaves a [gap](super::matching::Gaps).
    WithSender(EndpointId, Error),
}

impl Loss {
    pub fn error(&self) -> Error {
        match self {
            Self::Withdrawn => Error::new(ErrorKind::Cancelled, "the sender cancelled the message"),
            Self::Failed(error) | Self::WithSender(_, error) => error.clone(),
        }
    }
}

pub(super) struct Entry {
    pub whereabouts: RendezvousState,
    /// The caller has the parcel, and waits for its bytes or for an error.
    pub is_claimed: bool,
}

#[derive(Default)]
pub(super) struct RendezvousTable {
    pub entries: SlotMap<RendezvousId, Entry>,
    /// How many messages in the unexpected queue have parcels that have vanished.
    pub vanished: usize,
}

impl RendezvousTable {
    pub fn add(&mut self, length: usize, whereabouts: RendezvousState, is_claimed: bool) -> RendezvousHandle {
        RendezvousHandle { id: self.entries.insert(Entry { whereabouts, is_claimed }), length }
    }

    pub fn has_vanished(&self, payload: &Payload) -> bool {
        matches!(payload, Payload::Coming(parcel) if !self.entries.contains_key(parcel.id))
    }

    pub fn claim(&mut self, parcel: &RendezvousHandle) {
        if let Some(entry) = self.entries.get_mut(parcel.id) {
            entry.is_claimed = true;
        }
    }

    /// Returns the receive that had matched the message, if one had.
    pub fn lose(&mut self, id: RendezvousId, loss: &Loss) -> Option<Receive> {
        let entry = self.entries.get_mut(id)?;
        let before = std::mem::replace(&mut entry.whereabouts, RendezvousState::Lost(loss.clone()));
        if let RendezvousState::Arriving(Some((receive, _))) = before {
            self.entries.remove(id);
            return Some(receive);
        }
        if matches!(loss, Loss::Withdrawn) && !entry.is_claimed {
            self.entries.remove(id);
            self.vanished += 1;
        }
        None
    }
}
