//! The guards of a shared-memory link, for copies that a GPU makes between neighbours.

use std::sync::Arc;

use super::ShmPeer;
use super::link::Peer;
use super::neighbour::Visit;
use super::ticket::{Chunks, Claim, Number, Standing};
use crate::memory::RemoteKey;
use crate::transport::{Exposed, LinkId, Transports};

/// A receiver's hold on an offer, which its sender can no longer withdraw.
pub(crate) struct Hold(Claim);

impl Hold {
    /// Whether the sender has kept the bytes all along.
    pub fn is_intact(&self) -> bool {
        matches!(self.0.standing(), Standing::Finished)
    }
}

impl Transports {
    /// A ticket for an offer, and its number, if the link has one to spare.
    pub fn issue_ticket(&self, link: LinkId) -> Option<(u64, Exposed)> {
        let LinkId::Shm(index) = link else { return None };
        let ticket = self.shm.links[index as usize].tickets.issue(&[])?;
        Some((ticket.number.0, Exposed::Shm(ticket)))
    }

    /// Takes that ticket up, unless it has been withdrawn.
    pub fn take_ticket(&self, link: LinkId, number: u64) -> Option<Hold> {
        let LinkId::Shm(index) = link else { return None };
        Claim::take(&self.shm.links[index as usize].reader.half, Number(number), Chunks::of(0)).map(Hold)
    }

    /// Keeps the key's region from closing. The peer heeds the visit only while the neighbour is kept too.
    pub fn begin_visit(
        &self,
        link: LinkId,
        key: &RemoteKey,
        joined: Option<Arc<Visit>>,
    ) -> Option<(Arc<Visit>, Arc<ShmPeer>)> {
        let LinkId::Shm(index) = link else { return None };
        let Peer::ShmPeer { neighbour, reach: Some(reach), .. } = &self.shm.links[index as usize].peer else {
            return None;
        };
        let visit = reach.copy(|process| neighbour.begin_visit(process, key, joined)).ok()??;
        Some((visit, neighbour.clone()))
    }
}
