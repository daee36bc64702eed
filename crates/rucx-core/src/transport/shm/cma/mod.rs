//! Cross-memory attach: the kernel copies between two processes, for rendezvous messages and for RMA.
//!
//! The receiver of a message [fetches](fetch) it, and asks the sender to *assist* by writing some of its chunks.
//! The owner of a region likewise assists with a list of its [`blocks`].

mod blocks;
mod fetch;
mod initiator;
mod peer;
mod transfer;

pub(super) use self::blocks::BlocksRequest;
pub(crate) use self::fetch::{Fetches, PendingFetch};
pub(crate) use self::initiator::{ASSISTING, CmaInitiator};
pub(crate) use self::peer::{Call, CmaPeer, ShmPeer};
#[cfg(test)]
pub(super) use self::transfer::TransferState;
pub(crate) use self::transfer::{TransferClaim, TransferId, TransferSource, TransferTable};
use super::{ASSIST, Shm};
use crate::buffer::Buffer;
use crate::codec::Fields;
use crate::sys::process::{Batch, Process, Source, is_fault};
use crate::transport::{Exposure, Fetch, FetchId, Fetched, Timing, Transport};

/// A receiver's request that we write chunks of a message into its buffer.
pub(super) struct AssistRequest {
    pub link: usize,
    transfer: TransferId,
    destination: u64,
}

impl AssistRequest {
    pub fn decode(link: usize, bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        Some(Self { link, transfer: TransferId(fields.u64()?), destination: fields.u64()? })
    }
}

impl Shm {
    pub(super) fn start_fetch(
        &mut self,
        index: usize,
        id: FetchId,
        Exposure { key, address }: Exposure,
        length: usize,
        mut buffer: Buffer,
    ) -> Fetch {
        let link = &self.links[index];
        let sender = link.cma().cloned();
        let (true, Some(room)) = (sender.is_some() || link.remote().is_none(), buffer.as_mut_slice()) else {
            return Fetch::Over(buffer, Fetched::Failed);
        };
        let Some(claim) = TransferClaim::take(&link.reader.half, TransferId(key), length) else {
            return Fetch::Over(buffer, Fetched::Withdrawn);
        };
        let Some(sender) = sender else {
            // The sender is this worker. Nothing here borrows its bytes, and they may not all be mapped, so the kernel
            // reads them.
            let outcome = match Process::this().read(address, &mut room[..length]) {
                Ok(()) => Fetched::Done,
                Err(error) if is_fault(&error) => peer::fault_outcome(Process::this(), address, length),
                Err(_) => Fetched::Failed,
            };
            return Fetch::Over(buffer, outcome);
        };
        if claim.has_several_chunks() && sender.initiator.is_trusted_to_write() {
            // If the ring is full, we copy alone.
            let request = [key, room.as_ptr() as u64].map(u64::to_le_bytes);
            let fill = |record: &mut [u8]| record.copy_from_slice(request.as_flattened());
            self.send(index, ASSIST, size_of_val(&request), Timing::Now, fill);
        }
        let source = Source { address, length };
        let (failure, next_check) = (None, None);
        self.fetches.push(PendingFetch {
            id,
            link: index,
            claim,
            sender,
            source,
            buffer,
            failure,
            next_check,
        });
        Fetch::Started
    }

    /// Writes a chunk of each of the oldest messages that one receiver wants help with. Returns whether there were any.
    pub(super) fn assist(&mut self) -> bool {
        while let Some(index) = self.assists.front().map(|assist| assist.link) {
            let link = &self.links[index];
            let Some(receiver) = link.cma() else {
                self.assists.pop_front();
                continue;
            };
            // The call is announced before the chunks are claimed, so a receiver that sees a claim can revoke it.
            let (call, mut batch) = (Call::announce(&link.writer.half, ASSISTING), Batch::<Source>::new());
            while !batch.is_full()
                && let Some(assist) = self.assists.get(batch.len()).filter(|assist| assist.link == index)
            {
                match link.transfers.start_writing(assist.transfer) {
                    Some((offset, source)) => {
                        batch.push(assist.destination.wrapping_add(offset as u64), source)
                    }
                    None => _ = self.assists.remove(batch.len()),
                }
            }
            if batch.is_empty() {
                continue;
            }
            let claimed = batch.len();
            // After a fault the receiver copies the chunks itself, and so finds out which buffer is to blame.
            let written = receiver.copy(|process| call.make(|list| batch.write(process, list))) == Ok(true);
            self.assists
                .range(..claimed)
                .for_each(|assist| link.transfers.end_writing(assist.transfer, written));
            if written {
                return true;
            }
            self.assists.drain(..claimed);
        }
        false
    }
}
