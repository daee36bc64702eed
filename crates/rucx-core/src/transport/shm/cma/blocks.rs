//! Lists of blocks that go to or from a peer's region, copied by both sides at once.
//!
//! The initiator copies chunks of the list from the front, and asks the region's owner to do so from the back. They
//! share a [transfer word](super::transfer), as the two sides of a rendezvous do. The initiator can always finish
//! alone, and waits only for a cross-memory call that the owner is inside.

use std::ops::Range;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::transfer::TransferState;
use super::{ASSISTING, Call, CmaPeer, TransferClaim, TransferId, TransferSource};
use crate::buffer::Buffer;
use crate::memory::{DirectPeer, RemoteKey};
use crate::sys::process::{LIST_RUNS, Source};
use crate::transport::shm::ASSIST_BLOCKS;
use crate::transport::shm::link::Link;
use crate::transport::shm::writer::RingBudget;
use crate::transport::{LONGEST_BLOCK, MOST_BLOCKS, Receiver};

/// A shorter list is over before the owner could join in.
const LEAST_SHARED: usize = 256 << 10;
/// The bytes from which a chunk is full, for one side alone and for two. Two wait for each other's last chunk.
const LONE_CHUNK: usize = 1 << 20;
const SHARED_CHUNK: usize = 128 << 10;
/// An owner that takes longer over its chunk has lost its core, or is stopped.
const LATE: Duration = Duration::from_micros(400);
/// For how many lists it is then not asked.
const PAUSE: u8 = 32;

/// Asks a region's owner to copy chunks of a list.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct BlocksRequest {
    transfer: u64,
    region: u64,
    is_put: u64,
    /// Where the initiator has the list's entries, and how many there are.
    entries: u64,
    count: u64,
}

impl BlocksRequest {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes).ok().filter(|request| request.count <= MOST_BLOCKS as u64)
    }
}

/// A block: its address in the owner and in the initiator, and its length.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    in_owner: u64,
    in_initiator: u64,
    length: u64,
}

/// Cuts a list, given its lengths, into chunks that one call copies. Both sides cut alike.
fn chunks(lengths: impl ExactSizeIterator<Item = usize>, full: usize) -> impl Iterator<Item = Range<usize>> {
    let (count, mut start, mut bytes) = (lengths.len(), 0, 0);
    lengths.zip(1..).filter_map(move |(length, end)| {
        bytes += length;
        if bytes < full && end - start < LIST_RUNS && end < count {
            return None;
        }
        bytes = 0;
        Some(std::mem::replace(&mut start, end)..end)
    })
}

fn copy_chunk(owner: &CmaPeer, key: &RemoteKey, is_put: bool, blocks: &mut [(u64, Buffer)]) -> bool {
    let copied = owner.call_in_region(key, |process, list| {
        if is_put {
            process.write_listed(list, blocks.iter().filter_map(|(at, data)| Some((*at, data.as_slice()?))))
        } else {
            let rooms = blocks.iter_mut().filter_map(|(at, room)| Some((*at, room.as_mut_slice()?)));
            process.read_listed(list, rooms)
        }
    });
    copied == Ok(true)
}

/// A list that the owner has been asked to assist with.
struct SharedList {
    claim: TransferClaim,
    chunks: Vec<Range<usize>>,
    /// Comes before the entries, so that an owner which reads them late finds the transfer over.
    _transfer: TransferSource,
    _entries: Vec<Entry>,
}

impl Link {
    /// The initiator's side. See [`Transport::copy_blocks`](crate::transport::Transport::copy_blocks).
    pub(in crate::transport::shm) fn copy_blocks(
        &mut self,
        key: &RemoteKey,
        is_put: bool,
        blocks: &mut [(u64, Buffer)],
        budget: &mut RingBudget,
    ) -> bool {
        let shared = self.share(key, is_put, blocks, budget);
        let Some(owner) = self.cma() else {
            shared.inspect(|shared| self.end_sharing(&shared.claim));
            return false;
        };
        let Some(SharedList { claim, chunks, .. }) = &shared else {
            let chunks: Vec<_> = chunks(blocks.iter().map(|(_, block)| block.len()), LONE_CHUNK).collect();
            return chunks.into_iter().all(|chunk| copy_chunk(owner, key, is_put, &mut blocks[chunk]));
        };
        let (mut waits_since, mut is_late) = (None, false);
        let is_copied = loop {
            if let Some(index) = claim.next_index() {
                let chunk = chunks.get(index as usize).cloned();
                if !chunk.is_some_and(|chunk| copy_chunk(owner, key, is_put, &mut blocks[chunk])) {
                    break false;
                }
                continue;
            }
            match claim.state() {
                TransferState::Finished => break true,
                // Only a faulty owner leaves the word so.
                TransferState::Revoked => break false,
                _ if is_late => break false,
                _ if waits_since.get_or_insert_with(Instant::now).elapsed() < LATE => std::hint::spin_loop(),
                _ => {
                    claim.take_back(|| {
                        owner.initiator.revoke(ASSISTING);
                        true
                    });
                    is_late = true;
                }
            }
        };
        if !is_copied {
            self.end_sharing(claim);
        }
        if is_late {
            self.unassisted_lists = PAUSE;
        }
        is_copied
    }

    /// Asks the owner to assist, if that may pay.
    fn share(
        &mut self,
        key: &RemoteKey,
        is_put: bool,
        blocks: &[(u64, Buffer)],
        budget: &mut RingBudget,
    ) -> Option<SharedList> {
        let lengths = blocks.iter().map(|(_, block)| block.len());
        if lengths.clone().sum::<usize>() < LEAST_SHARED || !self.cma()?.initiator.is_trusted_to_write() {
            return None;
        }
        if self.unassisted_lists > 0 {
            self.unassisted_lists -= 1;
            return None;
        }
        // Requests must not fill the ring of an owner that never reads it.
        let size = size_of::<BlocksRequest>();
        if self.writer.unread_kinds().nth(1).is_some() || !self.writer.has_room(size, budget) {
            return None;
        }
        let entry = |(address, block): &(u64, Buffer)| {
            let in_initiator = block.as_slice()?.as_ptr() as u64;
            Some(Entry { in_owner: *address, in_initiator, length: block.len() as u64 })
        };
        let entries = blocks.iter().map(entry).collect::<Option<Vec<_>>>()?;
        let (transfer, chunks) = (self.transfers.open(&[])?, Vec::from_iter(chunks(lengths, SHARED_CHUNK)));
        let claim = TransferClaim::take_chunks(&self.writer.half, transfer.id, chunks.len())?;
        let request = BlocksRequest {
            transfer: transfer.id.0,
            region: key.extent.id,
            is_put: is_put.into(),
            entries: entries.as_ptr() as u64,
            count: entries.len() as u64,
        };
        let is_sent = self.write(ASSIST_BLOCKS, size, |record| record.copy_from_slice(request.as_bytes()));
        is_sent.then_some(SharedList { claim, chunks, _transfer: transfer, _entries: entries })
    }

    /// Makes sure that the owner touches the blocks no more.
    #[cold]
    fn end_sharing(&self, claim: &TransferClaim) {
        claim.close();
        self.remote().inspect(|owner| owner.revoke(ASSISTING));
    }

    /// The owner's side. Whatever it cannot do is left to the initiator, which finds out why.
    #[inline(never)]
    pub(in crate::transport::shm) fn assist_blocks(
        &self,
        request: &BlocksRequest,
        receiver: &mut impl Receiver,
    ) {
        let (Some(initiator), Some(region)) = (self.cma(), receiver.region(request.region)) else { return };
        let mut entries = vec![Entry::default(); request.count as usize];
        // If these are stale, so is the transfer, and no chunk can be claimed.
        let is_read = initiator.copy(|process| process.read(request.entries, entries.as_mut_bytes())).is_ok();
        if !is_read || entries.iter().any(|entry| entry.length > LONGEST_BLOCK as u64) {
            return;
        }
        let chunks = Vec::from_iter(chunks(entries.iter().map(|entry| entry.length as usize), SHARED_CHUNK));
        let transfer = TransferId(request.transfer);
        for _ in &chunks {
            // The call is announced before the chunk is claimed, so an initiator that sees a claim can revoke it.
            let call = Call::announce(&self.writer.half, ASSISTING);
            let Some(index) = transfer.start_writing(&self.reader.half) else { return };
            let blocks =
                entries[chunks.get(index as usize).cloned().unwrap_or_default()].iter().map(|entry| {
                    (entry.in_initiator, Source { address: entry.in_owner, length: entry.length as usize })
                });
            let mut is_allowed = false;
            let was_called = initiator.copy(|process| {
                call.make(|list| {
                    let copied = region.copy_for((process, list), request.is_put != 0, blocks);
                    is_allowed = copied.is_ok();
                    copied.unwrap_or(Ok(()))
                })
            });
            let is_copied = is_allowed && was_called == Ok(true);
            transfer.end_writing(&self.reader.half, is_copied);
            if !is_copied {
                return;
            }
        }
    }
}

#[test]
fn chunks_cover_a_list_and_each_fits_one_call() {
    let cut = |lengths: &[usize]| Vec::from_iter(chunks(lengths.iter().copied(), 100));
    assert!(cut(&[]).is_empty());
    assert_eq!(cut(&[60, 60, 100, 1, 98]), [0..2, 2..3, 3..5]);
    assert_eq!(cut(&[0; LIST_RUNS + 1]), [0..LIST_RUNS, LIST_RUNS..LIST_RUNS + 1]);
}
