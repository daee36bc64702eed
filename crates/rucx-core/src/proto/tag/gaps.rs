//! Where a sender's messages were lost, so that none of its later ones is delivered as if nothing were missing.
//!
//! A lost message keeps its place in the queue, and the receive that takes it fails. That receive's selector says
//! which sequence the program is reading: from then on, the sender's messages that it matches fail too. Those with
//! other tags had arrived whole, and stay readable.

use foldhash::{HashMap, HashSet};

use super::{Selector, Unexpected};
use crate::Error;
use crate::buffer::EndpointId;

/// The sequences of one sender that have a gap.
struct Broken {
    error: Error,
    masks: Vec<u64>,
    /// Each mask with the bits of a tag that it selects.
    sequences: HashSet<(u64, u64)>,
}

#[derive(Default)]
pub(crate) struct Gaps(HashMap<EndpointId, Broken>);

impl Gaps {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A receive with this selector has met a message that was lost with its sender.
    pub fn note(&mut self, from: EndpointId, Selector { tag, mask, .. }: Selector, error: &Error) {
        let new = || Broken { error: error.clone(), masks: Vec::new(), sequences: HashSet::default() };
        let broken = self.0.entry(from).or_insert_with(new);
        if !broken.masks.contains(&mask) {
            broken.masks.push(mask);
        }
        broken.sequences.insert((mask, tag & mask));
    }

    /// Why a message must not be delivered, if it lies past a gap.
    pub fn before(&self, from: EndpointId, tag: u64) -> Option<&Error> {
        let broken = self.0.get(&from)?;
        broken
            .masks
            .iter()
            .any(|&mask| broken.sequences.contains(&(mask, tag & mask)))
            .then_some(&broken.error)
    }

    /// Forgets the senders that have no message left. Nothing more comes from one that has lost any.
    pub fn trim(&mut self, unexpected: &Unexpected) {
        // The queue is read only when it is short beside what that may free.
        if !self.is_empty() && unexpected.len() <= 1024 * self.0.len() {
            let senders: HashSet<_> = unexpected.iter().map(|message| message.from).collect();
            self.0.retain(|from, _| senders.contains(from));
        }
    }
}
