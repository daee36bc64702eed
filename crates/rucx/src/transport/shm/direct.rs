//! The ways in which a shared-memory link moves data without its rings.

use super::link::Peer;
use super::ticket::{Chunks, Claim, Number, Ticket};
use super::transfer::Transfer;
use super::{HELP, Shm};
use crate::codec::Fields;
use crate::memory::RemoteKey;
use crate::op::Buffer;
use crate::sys::process::{Batch, Process};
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
        if let Peer::Myself { tickets, .. } = &link.peer {
            let copied = tickets.bytes(number).map(|bytes| room[..length].copy_from_slice(bytes));
            return Fetch::Over(buffer, copied.map_or(Fetched::Failed, |()| Fetched::Done));
        }
        let Some(reach) = link.reach().cloned() else { return Fetch::Over(buffer, Fetched::Failed) };
        if chunks.count() > 1 {
            let help = [number.0, room.as_ptr() as u64].map(u64::to_le_bytes);
            self.send(index, HELP, size_of_val(&help), |record| record.copy_from_slice(help.as_flattened()));
        }
        self.transfers.push(Transfer {
            id,
            link: index,
            claim,
            reach,
            source: exposure.address,
            buffer,
            failed: false,
        });
        Fetch::Started
    }

    /// Writes a chunk of each of the oldest messages that one receiver wants help with. Returns whether there were any.
    pub(super) fn help(&mut self) -> bool {
        while let Some(index) = self.helps.front().map(|help| help.link) {
            let (link, mut batch, mut claimed) = (&self.links[index], Batch::<&[u8]>::new(), 0);
            while !batch.is_full()
                && let Some(help) = self.helps.get(claimed).filter(|help| help.link == index)
            {
                if let Some((offset, bytes)) =
                    link.reach().and_then(|_| link.tickets.start_writing(help.ticket))
                {
                    batch.push(help.destination.wrapping_add(offset as u64), bytes);
                    claimed += 1;
                } else {
                    self.helps.remove(claimed);
                }
            }
            if batch.is_empty() {
                continue;
            }
            let written =
                link.reach().is_some_and(|reach| reach.copy(|process| batch.write(process).map(|()| true)));
            self.helps.range(..claimed).for_each(|help| link.tickets.end_writing(help.ticket, written));
            if written {
                return true;
            }
            self.helps.drain(..claimed);
        }
        false
    }

    /// Runs `copy` on the peer's process while the key's region is open.
    pub fn copy_in_region(
        &self,
        index: usize,
        key: &RemoteKey,
        copy: impl FnOnce(Process) -> std::io::Result<()>,
    ) -> Fetched {
        let Peer::Neighbour { neighbour, reach: Some(reach), .. } = &self.links[index].peer else {
            return Fetched::Failed;
        };
        let mut faulted = false;
        let copy =
            |process| copy(process).inspect_err(|error| faulted = error.raw_os_error() == Some(libc::EFAULT));
        match reach.copy(|process| neighbour.visit(process, key, || copy(process))) {
            true => Fetched::Done,
            false if faulted && reach.is_alive() => Fetched::Faulted,
            false => Fetched::Failed,
        }
    }

    /// Whether [`Shm::copy_in_region`] succeeded.
    pub fn visit(
        &self,
        index: usize,
        key: &RemoteKey,
        copy: impl FnOnce(Process) -> std::io::Result<()>,
    ) -> bool {
        self.copy_in_region(index, key, copy) == Fetched::Done
    }
}
