//! The shared word through which two processes divide the copying of one large message.
//!
//! The sender issues a ticket with its offer, and may take it back until the receiver has taken it
//! up. The receiver then claims chunks from the front, and the sender, if it is in progress anyway,
//! from the back. The receiver can always finish alone. It never leaves while the sender could still write, but takes
//! the chunk of a [stopped](super::guest) sender back.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix_futex_sync::Mutex;

use super::segment::{Half, TICKETS};
use crate::sys::fork::Birth;
use crate::sys::process::Source;
use crate::sys::sync::AtomicU64;

const COUNT_BITS: u32 = 19;
const COUNT: u64 = (1 << COUNT_BITS) - 1;
/// The lowest bits count chunks claimed from the front; the next hold where the unclaimed ones end.
const BACK: u64 = 1 << COUNT_BITS;
const TAKEN: u64 = 1 << (2 * COUNT_BITS);
/// The sender has claimed the chunk at the back and is writing it.
const WRITING: u64 = TAKEN << 1;
/// The sender may claim no more chunks.
const UNAIDED: u64 = WRITING << 1;
/// The rest tell one use of the word from the next.
const GENERATION: u64 = UNAIDED << 1;

const SMALLEST_CHUNK: usize = 8 << 10;
const LARGEST_CHUNK: usize = 512 << 10;

/// How a message of some length is cut. Both sides work it out alike.
#[derive(Clone, Copy)]
pub(super) struct Chunks {
    length: usize,
    size: usize,
}

impl Chunks {
    pub fn of(length: usize) -> Self {
        // The receiver starts before the sender does, so the first chunk is the larger.
        let size = (length / 2 + SMALLEST_CHUNK).next_multiple_of(4096).clamp(SMALLEST_CHUNK, LARGEST_CHUNK);
        Self { length, size: size.max(length.div_ceil(COUNT as usize)) }
    }

    pub fn count(self) -> u64 {
        self.length.div_ceil(self.size) as u64
    }

    fn range(self, index: u64) -> Range<usize> {
        let start = (index as usize).saturating_mul(self.size).min(self.length);
        start..(start + self.size).min(self.length)
    }
}

/// A ticket as it travels: its generation, with its index in the low bits.
#[derive(Clone, Copy)]
pub(super) struct Number(pub u64);

impl Number {
    fn index(self) -> usize {
        self.0 as usize % TICKETS
    }

    fn fresh(self) -> u64 {
        self.0 & !(GENERATION - 1)
    }

    fn owns(self, state: u64) -> bool {
        state & !(GENERATION - 1) == self.fresh()
    }

    /// Whichever side comes first ends the sender's claim. A chunk that was not written is unclaimed again.
    fn end_writing(self, word: &AtomicU64, written: bool) {
        let step = if written { WRITING } else { WRITING - BACK };
        let _ = word.fetch_update(SeqCst, SeqCst, |state| {
            (self.owns(state) && state & WRITING != 0).then(|| state - step)
        });
    }
}

fn unclaimed(state: u64) -> Range<u64> {
    state & COUNT..state >> COUNT_BITS & COUNT
}

/// The tickets that a sender has out on one link, and the bytes that each stands for.
pub(super) struct Tickets {
    half: Half,
    issued: Mutex<slab::Slab<Source>>,
    birth: Birth,
}

/// An issued ticket. Dropping it tells a receiver that is still copying that the bytes are gone.
pub(crate) struct Ticket {
    tickets: Arc<Tickets>,
    pub(super) number: Number,
}

impl Tickets {
    pub fn new(half: Half) -> Arc<Self> {
        Arc::new(Self { half, issued: Mutex::default(), birth: Birth::now() })
    }

    /// Only the kernel ever reads `bytes` through the ticket. A receiver trusts its copy if the ticket is still out.
    pub fn issue(self: &Arc<Self>, bytes: &[u8]) -> Option<Ticket> {
        let mut issued = self.issued.lock();
        let source = Source { address: bytes.as_ptr() as u64, length: bytes.len() };
        let index = (issued.len() < TICKETS).then(|| issued.insert(source))?;
        let generation = Number(self.half.ticket(index).load(SeqCst)).fresh();
        Some(Ticket { tickets: self.clone(), number: Number(generation | index as u64) })
    }

    pub fn are_out(&self) -> bool {
        !self.issued.lock().is_empty()
    }

    /// Claims the last unclaimed chunk, and returns its offset and its bytes. [`Tickets::end_writing`] must follow.
    pub fn start_writing(&self, number: Number) -> Option<(usize, Source)> {
        let Source { address, length } = *self.issued.lock().get(number.index())?;
        let is_open =
            |state| number.owns(state) && state & (WRITING | UNAIDED) == 0 && !unclaimed(state).is_empty();
        let claim = |state| is_open(state).then(|| (state - BACK) | WRITING);
        let before = self.half.ticket(number.index()).fetch_update(SeqCst, SeqCst, claim).ok()?;
        let range = Chunks::of(length).range(unclaimed(before).end - 1);
        Some((range.start, Source { address: address + range.start as u64, length: range.len() }))
    }

    /// Ends that claim, unless the receiver has taken it back. A chunk that was not written is left to the receiver.
    pub fn end_writing(&self, number: Number, written: bool) {
        number.end_writing(self.half.ticket(number.index()), written);
    }
}

impl Ticket {
    fn word(&self) -> &AtomicU64 {
        self.tickets.half.ticket(self.number.index())
    }

    /// Takes the ticket back, unless the receiver has taken it up.
    pub fn withdraw(&self) -> bool {
        let fresh = self.number.fresh();
        self.word().compare_exchange(fresh, fresh.wrapping_add(GENERATION), SeqCst, SeqCst).is_ok()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.tickets.birth.is_inherited() {
            self.word().store(self.number.fresh().wrapping_add(GENERATION), SeqCst);
            self.tickets.issued.lock().remove(self.number.index());
        }
    }
}

/// The receiver's hold on a ticket.
pub(super) struct Claim {
    half: Half,
    number: Number,
    chunks: Chunks,
}

pub(super) enum Standing {
    Unclaimed,
    /// Only the sender's chunk is left.
    SenderWriting,
    Finished,
    /// The sender has given up, so what was copied cannot be trusted.
    Revoked,
}

impl Claim {
    /// Takes a ticket up, unless the sender has withdrawn it.
    pub fn take(half: &Half, number: Number, chunks: Chunks) -> Option<Self> {
        let taken = number.fresh() | TAKEN | (chunks.count() * BACK);
        half.ticket(number.index()).compare_exchange(number.fresh(), taken, SeqCst, SeqCst).ok()?;
        Some(Self { half: half.clone(), number, chunks })
    }

    fn word(&self) -> &AtomicU64 {
        self.half.ticket(self.number.index())
    }

    /// Claims the first unclaimed chunk.
    pub fn next(&self) -> Option<Range<usize>> {
        let claim = |state| (self.number.owns(state) && !unclaimed(state).is_empty()).then(|| state + 1);
        Some(self.chunks.range(unclaimed(self.word().fetch_update(SeqCst, SeqCst, claim).ok()?).start))
    }

    /// Leaves the sender nothing more to claim.
    pub fn close(&self) {
        let _ = self
            .word()
            .fetch_update(SeqCst, SeqCst, |state| self.number.owns(state).then_some(state | COUNT));
    }

    /// Lets the sender finish the chunk that it has, but claim no other.
    pub fn refuse_help(&self) {
        let _ = self
            .word()
            .fetch_update(SeqCst, SeqCst, |state| self.number.owns(state).then_some(state | UNAIDED));
    }

    /// Takes the sender's chunk back. Help must have been refused, and then the sender's call ruled out.
    pub fn take_back(&self) {
        self.number.end_writing(self.word(), false);
    }

    pub fn standing(&self) -> Standing {
        match self.word().load(SeqCst) {
            state if !self.number.owns(state) => Standing::Revoked,
            state if !unclaimed(state).is_empty() => Standing::Unclaimed,
            state if state & WRITING != 0 => Standing::SenderWriting,
            _ => Standing::Finished,
        }
    }
}
