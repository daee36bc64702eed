//! Receives and probes with a mask. They pick the tag of the oldest message that matches, and then go on as any other.

use pyo3::Python;
use rucx_core::EndpointId;

use crate::errors::Result;
use crate::inbox::{Channel, Room};
use crate::memory::Memory;
use crate::state::{Peer, State, WaitQueue};

/// The tags that equal `tag` in the bits that are set in `mask`.
#[derive(Clone, Copy)]
pub struct Tags {
    pub tag: u64,
    pub mask: u64,
}

impl Tags {
    fn of(self, channel: Channel) -> Option<u64> {
        match channel {
            Channel::Tag(tag) if (tag ^ self.tag) & self.mask == 0 => Some(tag),
            _ => None,
        }
    }
}

impl State {
    /// The tag and the length of the oldest message that matches, once no receive of that tag is ahead of the caller.
    pub fn probe(&mut self, id: EndpointId, tags: Tags) -> Result<Option<(u64, usize)>> {
        let Peer { inbox, gaps, end, .. } = self.peer(id)?;
        let oldest = inbox.by_age().find_map(|channel| tags.of(channel));
        let Some((tag, length)) = oldest.and_then(|tag| Some((tag, inbox.get(Channel::Tag(tag), 0)?.len())))
        else {
            let gap = gaps.iter().find_map(|(&channel, error)| tags.of(channel).map(|_| error));
            return gap.or(end.as_ref()).map_or(Ok(None), |error| Err(error.clone().into()));
        };
        let is_taken = self.completions.first_waiter(WaitQueue::Messages(id, Channel::Tag(tag))).is_some();
        Ok((!is_taken).then_some((tag, length)))
    }
}

pub struct MaskedReceive {
    pub tags: Tags,
    pub room: Room,
    /// The tag that it has picked, in whose queue it is first.
    pub picked: Option<u64>,
}

impl MaskedReceive {
    /// The message's tag, memory and length, once all of it is here.
    pub fn poll(
        &mut self,
        py: Python<'_>,
        state: &mut State,
        id: EndpointId,
    ) -> Result<Option<(u64, Memory, usize)>> {
        loop {
            if self.picked.is_none() {
                self.picked = state.probe(id, self.tags)?.map(|(tag, _)| tag);
            }
            let Some(tag) = self.picked else { return Ok(None) };
            let message = state.take_message(py, (id, Channel::Tag(tag)), &self.room)?;
            if message.is_some() || state.peer(id)?.inbox.get(Channel::Tag(tag), 0).is_some() {
                return Ok(message.map(|(memory, length)| (tag, memory, length)));
            }
            // Its sender has taken the message back.
            self.picked = None;
        }
    }
}
