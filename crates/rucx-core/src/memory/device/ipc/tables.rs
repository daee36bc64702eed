//! The words in shared memory through which an exporter and its importers agree on what may be copied now.
//!
//! Each decision is one atomic change of one word, so whichever side comes second sees what the first has done.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;

use crate::Result;
use crate::sys::fork::Descriptor;
use crate::sys::shared::{SharedMemory, create_file};
use crate::sys::sync::AtomicU64;

/// The words of a table. Only the pages in use take memory.
pub(super) const WORDS: usize = 1 << 16;

pub(super) struct Table(SharedMemory);

impl Table {
    pub fn create() -> Result<(Self, Descriptor)> {
        let file = create_file("rucx-gpu", WORDS * 8)?;
        Ok((Self::map(&file)?, file))
    }

    pub fn map(file: impl AsFd) -> Result<Self> {
        SharedMemory::map(file, 0..WORDS * 8).map(Self)
    }

    fn word(&self, number: u64) -> &AtomicU64 {
        self.0.word(number as usize % WORDS * 8)
    }
}

/// One session's grants, from number 1 on: a word for each region and each segment that the importer holds.
pub(super) struct Grants(pub Table);

const HELD: u64 = 1;
/// No copy may begin, and the importer is to release the grant.
const REVOKED: u64 = 2;
/// The exporter has not waited for a stopped importer's reads, so their bytes mean nothing.
const VOID: u64 = 4;
/// The other bits count the copies that read and those that write.
const READER: u64 = 8;
const WRITER: u64 = 1 << 32;

fn one_copy(writes: bool) -> u64 {
    if writes { WRITER } else { READER }
}

// The exporter's side.
impl Grants {
    pub fn grant(&self, grant: u64) {
        self.0.word(grant).store(HELD, SeqCst);
    }

    pub fn is_held(&self, grant: u64) -> bool {
        self.0.word(grant).load(SeqCst) & HELD != 0
    }

    pub fn revoke(&self, grant: u64) {
        self.0.word(grant).fetch_or(REVOKED, SeqCst);
        self.0.word(0).store(1, SeqCst);
    }

    /// Whether a revoked grant is no longer held. It may have been given out anew.
    pub fn is_released(&self, grant: u64) -> bool {
        self.0.word(grant).load(SeqCst) & (HELD | REVOKED) != HELD | REVOKED
    }

    /// Whether the copies under a revoked grant can do no more harm.
    pub fn try_end_copies(&self, grant: u64, is_stopped: impl FnOnce() -> bool) -> bool {
        let word = self.0.word(grant);
        match word.load(SeqCst) {
            state if state & REVOKED == 0 || state < READER => true,
            state if state < WRITER && is_stopped() => {
                word.compare_exchange(state, state | VOID, SeqCst, SeqCst).is_ok()
            }
            _ => false,
        }
    }
}

// The importer's side.
impl Grants {
    /// Whether any grant has been revoked since this was last asked.
    pub fn take_revocations(&self) -> bool {
        self.0.word(0).swap(0, SeqCst) != 0
    }

    pub fn is_revoked(&self, grant: u64) -> bool {
        self.0.word(grant).load(SeqCst) & REVOKED != 0
    }

    /// Returns whether a copy may begin. If so, [`Self::end_copy`] must follow.
    pub fn begin_copy(&self, grant: u64, writes: bool) -> bool {
        let count = |state: u64| (state & REVOKED == 0).then(|| state.wrapping_add(one_copy(writes)));
        self.0.word(grant).fetch_update(SeqCst, SeqCst, count).is_ok()
    }

    pub fn is_void(&self, grant: u64) -> bool {
        self.0.word(grant).load(SeqCst) & VOID != 0
    }

    pub fn end_copy(&self, grant: u64, writes: bool) {
        self.0.word(grant).fetch_sub(one_copy(writes), SeqCst);
    }

    pub fn release(&self, grant: u64) {
        self.0.word(grant).fetch_sub(HELD, SeqCst);
    }
}

/// One context's offers. An id is never used twice, and its low bits are the number of its word.
pub(super) struct Offers(pub Table);

const TAKEN: u64 = 1 << 63;

impl Offers {
    pub fn open(&self, id: u64) {
        self.0.word(id).store(id, SeqCst);
    }

    /// Fails if the receiver has taken the offer.
    pub fn withdraw(&self, id: u64) -> bool {
        self.0.word(id).compare_exchange(id, 0, SeqCst, SeqCst).is_ok()
    }

    /// Tells a receiver that is still copying that the bytes are gone.
    pub fn close(&self, id: u64) {
        self.0.word(id).store(0, SeqCst);
    }

    /// Fails if the sender has withdrawn the offer.
    pub fn take(&self, id: u64) -> bool {
        self.0.word(id).compare_exchange(id, id | TAKEN, SeqCst, SeqCst).is_ok()
    }

    pub fn is_still_taken(&self, id: u64) -> bool {
        self.0.word(id).load(SeqCst) == id | TAKEN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revoked_grant_waits_for_writers_and_for_readers_that_run() {
        let grants = Grants(Table::create().unwrap().0);
        grants.grant(1);
        assert!(grants.begin_copy(1, false) && grants.begin_copy(1, true));
        grants.revoke(1);
        assert!(!grants.begin_copy(1, false) && grants.take_revocations() && !grants.take_revocations());
        assert!(!grants.try_end_copies(1, || true));
        grants.end_copy(1, true);
        assert!(!grants.try_end_copies(1, || false) && !grants.is_void(1));
        assert!(grants.try_end_copies(1, || true) && grants.is_void(1) && !grants.is_released(1));
        grants.end_copy(1, false);
        grants.release(1);
        assert!(grants.is_released(1) && !grants.is_held(1));
    }

    #[test]
    fn an_offer_is_either_taken_or_withdrawn() {
        let (offers, [first, second]) =
            (Offers(Table::create().unwrap().0), [WORDS as u64, 2 * WORDS as u64]);
        offers.open(first);
        assert!(offers.withdraw(first) && !offers.take(first));
        offers.open(second);
        assert!(!offers.take(first) && offers.take(second) && !offers.withdraw(second));
        assert!(offers.is_still_taken(second));
        offers.close(second);
        assert!(!offers.is_still_taken(second));
    }
}
