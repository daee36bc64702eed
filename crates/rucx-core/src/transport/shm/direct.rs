//! The ways in which a shared-memory link moves data without its rings.

use super::guest::HELPING;
use super::link::{Peer, judge_fault};
use super::neighbour::Visitor;
use super::ticket::{Chunks, Claim, Number, Ticket};
use super::transfer::Transfer;
use super::{HELP, Shm};
use crate::buffer::Buffer;
use crate::codec::Fields;
use crate::memory::RemoteKey;
use crate::sys::process::{Batch, Process, Source, is_fault};
use crate::transport::{Exposure, Fetch, FetchId, Fetched};

/// A receiver's request that we write chunks of a message into its buffer.
pub(super) struct Help {
    pub link: usize,
    ticket: Number,
    destination: u64,
}

impl Help {
    pub fn decode(link: usize, bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        Some(Self { link, ticket: Number(fields.u64()?), destination: fields.u64()? })
    }
}

impl Shm {
    /// Whether the peer is likely to be able to fetch by itself, judging by whether we could from it.
    fn can_fetch(&self, index: usize) -> bool {
        let link = &self.links[index];
        link.reach().is_some() || matches!(link.peer, Peer::Myself { .. })
    }

    pub fn rendezvous_threshold(&self, index: usize, is_on_gpu: bool) -> usize {
        if !self.can_fetch(index) {
            return 128 << 10;
        }
        let link = &self.links[index];
        // Only the kernel's copy is dear enough for the ring to be weighed against it.
        let is_for_kernel = link.reach().is_some() && !is_on_gpu;
        let most = if is_for_kernel { link.writer.longest_body(&self.permits) } else { 0 };
        link.crossover.size(link.is_bursting(), most)
    }

    pub fn expose(&mut self, index: usize, bytes: &[u8]) -> Option<(Exposure, Ticket)> {
        self.links[index].crossover.note_offer(bytes.len());
        let ticket = self.links[index].tickets.issue(bytes)?;
        Some((Exposure { key: ticket.number.0, address: bytes.as_ptr() as u64 }, ticket))
    }

    pub fn fetch(
        &mut self,
        index: usize,
        id: FetchId,
        exposure: Exposure,
        length: usize,
        mut buffer: Buffer,
    ) -> Fetch {
        let link = &self.links[index];
        let (number, chunks) = (Number(exposure.key), Chunks::of(length));
        let (true, Some(room)) = (self.can_fetch(index), buffer.as_mut_slice()) else {
            return Fetch::Over(buffer, Fetched::Failed);
        };
        let Some(claim) = Claim::take(&link.reader.half, number, chunks) else {
            return Fetch::Over(buffer, Fetched::Withdrawn);
        };
        if let Peer::Myself { .. } = &link.peer {
            // Nothing here borrows the sender's bytes, and they may not all be mapped, so the kernel reads them.
            let outcome = match Process::this().read(exposure.address, &mut room[..length]) {
                Ok(()) => Fetched::Done,
                Err(error) if is_fault(&error) => judge_fault(Process::this(), exposure.address, length),
                Err(_) => Fetched::Failed,
            };
            return Fetch::Over(buffer, outcome);
        }
        let Some(reach) = link.reach().cloned() else { return Fetch::Over(buffer, Fetched::Failed) };
        if chunks.count() > 1 && reach.initiator.may_enter() {
            let help = [number.0, room.as_ptr() as u64].map(u64::to_le_bytes);
            self.send(index, HELP, size_of_val(&help), |record| record.copy_from_slice(help.as_flattened()));
        }
        self.transfers.push(Transfer::new(
            id,
            index,
            claim,
            reach,
            Source { address: exposure.address, length },
            buffer,
        ));
        Fetch::Started
    }

    /// Writes a chunk of each of the oldest messages that one receiver wants help with. Returns whether there were any.
    pub(super) fn help(&mut self) -> bool {
        while let Some(index) = self.helps.front().map(|help| help.link) {
            let link = &self.links[index];
            let (Peer::ShmPeer { neighbour, .. }, Some(reach)) = (&link.peer, link.reach()) else {
                self.helps.pop_front();
                continue;
            };
            let (call, mut batch) = (neighbour.announce(HELPING), Batch::<Source>::new());
            while !batch.is_full()
                && let Some(help) = self.helps.get(batch.len()).filter(|help| help.link == index)
            {
                match link.tickets.start_writing(help.ticket) {
                    Some((offset, source)) => {
                        batch.push(help.destination.wrapping_add(offset as u64), source)
                    }
                    None => _ = self.helps.remove(batch.len()),
                }
            }
            if batch.is_empty() {
                continue;
            }
            let claimed = batch.len();
            // After a fault the receiver copies the chunks itself, and so finds out which buffer is to blame.
            let written = reach.copy(|process| call.make(|list| batch.write(process, list))) == Ok(true);
            self.helps.range(..claimed).for_each(|help| link.tickets.end_writing(help.ticket, written));
            if written {
                return true;
            }
            self.helps.drain(..claimed);
        }
        false
    }

    /// Lets `copy` read or write the key's region in the peer's process, for as long as that is open.
    pub fn copy_in_region(
        &self,
        index: usize,
        key: &RemoteKey,
        copy: impl FnOnce(Visitor<'_>) -> Fetched,
    ) -> Fetched {
        let Peer::ShmPeer { neighbour, reach: Some(reach), .. } = &self.links[index].peer else {
            return Fetched::Failed;
        };
        copy(Visitor { neighbour, reach, key })
    }
}
