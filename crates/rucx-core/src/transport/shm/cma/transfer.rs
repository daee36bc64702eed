//! The shared word through which two processes divide the copying of one large message.
//!
//! The sender opens a transfer for its RTS, and may withdraw it until the receiver has taken it. The receiver then
//! claims chunks from the front, and the sender, if it is in progress anyway, from the back. The receiver can always
//! finish alone. It never leaves while the sender could still write, but takes the chunk of a
//! [stopped](super::initiator) sender back.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix_futex_sync::Mutex;

use crate::sys::fork::Birth;
use crate::sys::process::Source;
use crate::transport::shm::segment::{Half, TRANSFERS};

const COUNT_BITS: u32 = 19;
const COUNT: u64 = (1 << COUNT_BITS) - 1;
/// The lowest bits count chunks claimed from the front; the next hold where the unclaimed ones end.
const BACK: u64 = 1 << COUNT_BITS;
const TAKEN: u64 = 1 << (2 * COUNT_BITS);
/// The sender has claimed the chunk at the back and is writing it.
const WRITING: u64 = TAKEN << 1;
/// The sender may claim no more chunks.
const UNASSISTED: u64 = WRITING << 1;
/// The rest tell one use of the word from the next.
const GENERATION: u64 = UNASSISTED << 1;

const SMALLEST_CHUNK: usize = 8 << 10;
const LARGEST_CHUNK: usize = 512 << 10;

/// Both sides cut a message alike, by its length.
fn chunk_size(length: usize) -> usize {
    // The receiver starts before the sender does, so the first chunk is the larger.
    let size = (length / 2 + SMALLEST_CHUNK).next_multiple_of(4096).clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
    size.max(length.div_ceil(COUNT as usize))
}

fn chunk(length: usize, index: u64) -> Range<usize> {
    let size = chunk_size(length);
    let start = (index as usize).saturating_mul(size).min(length);
    start..(start + size).min(length)
}

fn unclaimed(state: u64) -> Range<u64> {
    state & COUNT..state >> COUNT_BITS & COUNT
}

/// A transfer's generation, with the index of its word in the low bits.
#[derive(Clone, Copy)]
pub(crate) struct TransferId(pub u64);

impl TransferId {
    fn index(self) -> usize {
        self.0 as usize % TRANSFERS
    }

    /// The word while the transfer is open and not taken.
    fn fresh(self) -> u64 {
        self.0 & !(GENERATION - 1)
    }

    /// Changes the word, unless a later transfer has it or `change` declines. Returns what it held.
    fn update(self, half: &Half, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let change = |state| if Self(state).fresh() == self.fresh() { change(state) } else { None };
        half.transfer_word(self.index()).fetch_update(SeqCst, SeqCst, change).ok()
    }

    /// Replaces the word of a transfer that is neither taken nor withdrawn.
    fn replace_fresh(self, half: &Half, state: u64) -> bool {
        half.transfer_word(self.index()).compare_exchange(self.fresh(), state, SeqCst, SeqCst).is_ok()
    }

    /// Claims the last unclaimed chunk for the side that assists, and returns its index.
    pub(super) fn start_writing(self, half: &Half) -> Option<u64> {
        let may_claim = |state| state & (WRITING | UNASSISTED) == 0 && !unclaimed(state).is_empty();
        let before = self.update(half, |state| may_claim(state).then(|| (state - BACK) | WRITING))?;
        Some(unclaimed(before).end - 1)
    }

    /// Whichever side comes first ends that claim. A chunk that was not written is unclaimed again.
    pub(super) fn end_writing(self, half: &Half, written: bool) {
        let step = if written { WRITING } else { WRITING - BACK };
        self.update(half, |state| (state & WRITING != 0).then(|| state - step));
    }
}

/// The transfers that a sender has open on one link, and the bytes of each.
pub(crate) struct TransferTable {
    half: Half,
    open: Mutex<slab::Slab<Source>>,
    birth: Birth,
}

impl TransferTable {
    pub fn new(half: Half) -> Arc<Self> {
        Arc::new(Self { half, open: Mutex::default(), birth: Birth::now() })
    }

    /// Only the kernel ever reads `bytes`. A receiver trusts its copy if the transfer is still open afterwards.
    pub fn open(self: &Arc<Self>, bytes: &[u8]) -> Option<TransferSource> {
        let mut open = self.open.lock();
        if open.len() == TRANSFERS {
            return None;
        }
        let index = open.insert(Source { address: bytes.as_ptr() as u64, length: bytes.len() });
        let generation = TransferId(self.half.transfer_word(index).load(SeqCst)).fresh();
        Some(TransferSource { table: self.clone(), id: TransferId(generation | index as u64) })
    }

    /// Claims the last unclaimed chunk, and returns its offset and its bytes. [`Self::end_writing`] must follow.
    pub fn start_writing(&self, id: TransferId) -> Option<(usize, Source)> {
        let Source { address, length } = *self.open.lock().get(id.index())?;
        let range = chunk(length, id.start_writing(&self.half)?);
        Some((range.start, Source { address: address + range.start as u64, length: range.len() }))
    }

    /// Ends that claim, unless the receiver has taken it back. A chunk that was not written is left to the receiver.
    pub fn end_writing(&self, id: TransferId, written: bool) {
        id.end_writing(&self.half, written);
    }
}

/// The sender's end of a transfer. Dropping it tells a receiver that is still copying that the bytes are gone.
pub(crate) struct TransferSource {
    table: Arc<TransferTable>,
    pub id: TransferId,
}

impl TransferSource {
    /// Fails if the receiver has taken the transfer.
    pub fn withdraw(&self) -> bool {
        self.id.replace_fresh(&self.table.half, self.id.fresh().wrapping_add(GENERATION))
    }
}

impl Drop for TransferSource {
    fn drop(&mut self) {
        let Self { table, id } = self;
        if !table.birth.is_inherited() {
            table.half.transfer_word(id.index()).store(id.fresh().wrapping_add(GENERATION), SeqCst);
            table.open.lock().remove(id.index());
        }
    }
}

#[derive(PartialEq, Eq)]
pub(crate) enum TransferState {
    Unclaimed,
    /// Only the sender's chunk is left.
    SenderWriting,
    Finished,
    /// The sender has given up, so what was copied cannot be trusted.
    Revoked,
}

/// The receiver's end of a transfer, which the sender can no longer withdraw.
pub(crate) struct TransferClaim {
    half: Half,
    id: TransferId,
    length: usize,
}

impl TransferClaim {
    /// Fails if the sender has withdrawn the transfer.
    pub fn take(half: &Half, id: TransferId, length: usize) -> Option<Self> {
        Self::take_chunks(half, id, length.div_ceil(chunk_size(length))).map(|claim| Self { length, ..claim })
    }

    /// Likewise, a transfer that is cut in some other way, whose chunks go by [their indexes](Self::next_index).
    pub(super) fn take_chunks(half: &Half, id: TransferId, chunks: usize) -> Option<Self> {
        let is_taken = id.replace_fresh(half, id.fresh() | TAKEN | (chunks as u64 * BACK));
        is_taken.then(|| Self { half: half.clone(), id, length: 0 })
    }

    pub(super) fn has_several_chunks(&self) -> bool {
        self.length > chunk_size(self.length)
    }

    /// Claims the first unclaimed chunk.
    pub fn next_chunk(&self) -> Option<Range<usize>> {
        Some(chunk(self.length, self.next_index()?))
    }

    pub(super) fn next_index(&self) -> Option<u64> {
        let before = self.id.update(&self.half, |state| (!unclaimed(state).is_empty()).then(|| state + 1))?;
        Some(unclaimed(before).start)
    }

    /// Leaves the sender nothing more to claim.
    pub(super) fn close(&self) {
        self.id.update(&self.half, |state| Some(state | COUNT));
    }

    /// Takes the sender's chunk back, if `try_revoke` rules its call out. It can claim no other in any case.
    pub(super) fn take_back(&self, try_revoke: impl FnOnce() -> bool) {
        self.id.update(&self.half, |state| Some(state | UNASSISTED));
        if try_revoke() {
            self.id.end_writing(&self.half, false);
        }
    }

    pub fn state(&self) -> TransferState {
        match self.half.transfer_word(self.id.index()).load(SeqCst) {
            state if TransferId(state).fresh() != self.id.fresh() => TransferState::Revoked,
            state if !unclaimed(state).is_empty() => TransferState::Unclaimed,
            state if state & WRITING != 0 => TransferState::SenderWriting,
            _ => TransferState::Finished,
        }
    }
}
