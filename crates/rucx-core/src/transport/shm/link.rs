//! One shared-memory link: a ring each way, and how its writer notifies the reader.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::cma::{CmaInitiator, CmaPeer, ShmPeer, TransferTable};
use super::crossover::Crossover;
use super::peer_worker::DeathWatch;
use super::poll_delay::PollDelay;
use super::reader::Reader;
use super::reply_slot::ReplySlot;
use super::segment::{Half, LINE};
use super::writer::{SLOT, Writer};
use crate::sys::sync::{compiler_fence, fence};
use crate::transport::{Doorbell, LaneId};

/// The reader's worker does not know of the link yet, and will read it when it does; or it has closed the link.
const UNADOPTED: u64 = 0;
/// The reader reads the ring in every progress call. Other values are its doorbell slot plus one.
const POLLED: u64 = u64::MAX;

/// The size that stands for a record in the reply slot.
const IN_REPLY_SLOT: usize = 1;
/// For records below this length, the latency of single cache lines counts for more than the copying.
const SHORT: usize = 1024;

pub(super) enum Peer {
    Loopback(Arc<Doorbell>),
    Remote { handle: Arc<ShmPeer>, cma: Option<Arc<CmaPeer>>, _watch: DeathWatch },
}

pub(super) struct Link {
    pub writer: Writer,
    pub reader: Reader,
    pub reply_slot: ReplySlot,
    /// The size of the records written since the last was read.
    pub unanswered: usize,
    /// The length of the last record read.
    last_length: usize,
    pub poll_delay: PollDelay,
    pub crossover: Crossover,
    pub lane: LaneId,
    pub peer: Peer,
    pub transfers: Arc<TransferTable>,
    /// The length of the record that did not fit.
    pub wanted: Option<usize>,
    /// How often the link has been read in the worker's period `active_in`.
    pub activity: u32,
    pub active_in: u32,
    /// How many lists of blocks this side is yet to copy alone, since the peer was late with its share of one.
    pub unassisted_lists: u8,
}

impl Link {
    pub fn new(outgoing: Half, incoming: Half, lane: LaneId, peer: Peer) -> Self {
        Self {
            reply_slot: ReplySlot::new(&outgoing, &incoming),
            transfers: TransferTable::new(outgoing.clone()),
            writer: Writer::new(outgoing),
            reader: Reader::new(incoming),
            unanswered: 0,
            last_length: 0,
            poll_delay: PollDelay::default(),
            crossover: Crossover::new(),
            lane,
            peer,
            wanted: None,
            activity: 0,
            active_in: 0,
            unassisted_lists: 0,
        }
    }

    /// Writes a record, if that needs no load of the reader's position.
    // Most of this folds away for a caller whose length is a constant.
    #[inline(always)]
    pub fn write(&mut self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let stamp = self.writer.stamp;
        let is_first = !self.awaits_reply();
        let draft = if self.reply_slot.takes(length) {
            self.unanswered |= IN_REPLY_SLOT;
            self.writer.stamp = stamp.after_reply_slot();
            self.reply_slot.start(length)
        } else if self.writer.fits(length) {
            self.unanswered = self.unanswered.wrapping_add(SLOT + length / SLOT * SLOT);
            self.writer.start(length)
        } else {
            return false;
        };
        fill(draft.room);
        // `Reader::word_at` or `ReplySlot::header` acquires this.
        draft.header.store(stamp.word(kind, length), Release);
        if is_first && length >= 2 * SHORT {
            self.writer.leave_gap();
        }
        self.notify();
        if is_first {
            self.poll_delay.note_request();
        } else {
            self.writer.claim_ahead(length);
        }
        true
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.reader.header().is_none() && self.reply_slot.header(self.reader.stamp).is_none()
    }

    /// Whether this end has written since it last read.
    #[inline]
    pub fn awaits_reply(&self) -> bool {
        self.unanswered != 0
    }

    /// Prefetches all the lines of a reply like the last, so that they come together with its first.
    #[inline]
    pub fn prefetch_reply(&self) {
        if (LINE - 7..SHORT).contains(&self.last_length) && self.awaits_reply() {
            self.reader.prefetch(self.last_length + 8);
        }
    }

    /// If the two ends take turns, this also prefetches the lines of this end's next records.
    #[inline]
    pub fn note_read(&mut self, length: usize) {
        (self.activity, self.last_length) = (self.activity.wrapping_add(1), length);
        if self.unanswered >= SLOT {
            self.writer.prefetch(self.unanswered / SLOT * SLOT);
            self.reply_slot.count_down_pause();
        }
        self.unanswered = 0;
    }

    /// Whether all that this end has written since it last read is one record in the reply slot.
    #[inline]
    pub fn has_only_used_reply_slot(&self) -> bool {
        self.unanswered == IN_REPLY_SLOT
    }

    /// Makes sure that the reader will see what was just published.
    #[inline]
    pub fn notify(&self) {
        // No fence, since a reader that stops polling has the link read again: see `recheck`.
        compiler_fence(SeqCst);
        if self.writer.half.listening.load(Relaxed) != POLLED {
            self.ring_doorbell();
        }
    }

    #[inline(never)]
    pub fn ring_doorbell(&self) {
        // Pairs with the fences in `listen_at` and `DoorbellPage::take_marks`.
        fence(SeqCst);
        match (self.writer.half.listening.load(Relaxed), &self.peer) {
            (UNADOPTED | POLLED, _) => {}
            (slot, Peer::Loopback(doorbell)) => doorbell.ring(slot as usize - 1),
            (slot, Peer::Remote { handle, .. }) => handle.initiator.worker.ring(slot as usize - 1),
        }
    }

    /// Has the writer ring our doorbell from now on. The caller must check the ring once more afterwards.
    pub fn listen_at(&self, slot: usize) {
        self.reader.half.listening.store(slot as u64 + 1, Relaxed);
        fence(SeqCst);
    }

    pub fn listen_by_polling(&self) {
        self.reader.half.listening.store(POLLED, Relaxed);
    }

    /// The slot goes to the next link, whose writer would trust a bit that this one's had set.
    pub fn stop_listening(&self) {
        self.reader.half.listening.store(UNADOPTED, Relaxed);
        self.reader.half.slot.store(0, Relaxed);
    }

    /// The other end, unless it is this worker.
    pub fn remote(&self) -> Option<&CmaInitiator> {
        let Peer::Remote { handle, .. } = &self.peer else { return None };
        Some(&handle.initiator)
    }

    /// The other end, if we can copy to and from its memory.
    pub fn cma(&self) -> Option<&Arc<CmaPeer>> {
        let Peer::Remote { cma, .. } = &self.peer else { return None };
        cma.as_ref().filter(|cma| cma.is_usable())
    }
}
