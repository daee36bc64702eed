//! One shared-memory link: a ring each way, and how its writer gets the reader's attention.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use rustix::net::SendFlags;

use super::ShmPeer;
use super::crossover::Crossover;
use super::guest::CmaInitiator;
use super::poll_delay::PollDelay;
use super::reader::Reader;
use super::reply_slot::ReplySlot;
use super::ring::{SLOT, Writer};
use super::segment::LINE;
use super::ticket::Tickets;
use crate::sys::process::{Process, is_fault};
use crate::sys::pulse;
use crate::sys::shared::SharedMemory;
use crate::sys::sync::{AtomicBool, compiler_fence, fence};
use crate::transport::doorbell::Bell;
use crate::transport::{Doorbell, Fetched, LaneId};

/// The reader's worker does not know of the link yet, and will look at it when it does.
const UNADOPTED: u64 = 0;
/// The reader looks at the ring in every progress call. Other values are its doorbell slot plus one.
const POLLED: u64 = u64::MAX;

/// The size that stands for a record in the reply slot.
const IN_REPLY_SLOT: usize = 1;
/// For records below this length, the journeys of single cache lines count for more than the copying.
const SHORT: usize = 1024;

/// The means to copy to and from a neighbour's memory.
pub(super) struct CmaPeer {
    process: Process,
    status_page: Arc<SharedMemory>,
    refused: AtomicBool,
    pub initiator: Arc<CmaInitiator>,
}

impl CmaPeer {
    pub fn new(process: Process, status_page: Arc<SharedMemory>, guest: Arc<CmaInitiator>) -> Arc<Self> {
        Arc::new(Self { process, status_page, refused: AtomicBool::new(false), initiator: guest })
    }

    /// While this holds, the process id is still the neighbour's.
    fn is_alive(&self) -> bool {
        pulse::is_beating(&self.status_page)
    }

    pub fn is_usable(&self) -> bool {
        !self.refused.load(Relaxed) && self.is_alive()
    }

    /// Runs `copy`, or says that it `Faulted` or `Failed`. Once the system forbids it, it is not tried again.
    pub fn copy<T>(&self, copy: impl FnOnce(Process) -> io::Result<T>) -> Result<T, Fetched> {
        if !self.is_usable() {
            return Err(Fetched::Failed);
        }
        copy(self.process).map_err(|error| {
            if is_fault(&error) {
                return Fetched::Faulted;
            }
            tracing::debug!("cross-memory access is refused, so large messages go through the ring: {error}");
            self.refused.store(true, Relaxed);
            Fetched::Failed
        })
    }

    /// What to report of a copy that faulted, and whose side in the neighbour is given.
    #[cold]
    pub fn judge_fault(&self, address: u64, length: usize) -> Fetched {
        let outcome = judge_fault(self.process, address, length);
        if self.is_alive() { outcome } else { Fetched::Failed }
    }
}

/// Some memory faults for the kernel's copy alone, and can still go through the ring.
#[cold]
pub(super) fn judge_fault(process: Process, address: u64, length: usize) -> Fetched {
    let addresses = address..address.saturating_add(length as u64);
    if process.has_unpinnable(addresses) { Fetched::Failed } else { Fetched::Faulted }
}

pub(super) enum Peer {
    /// This worker itself.
    Myself {
        doorbell: Arc<Doorbell>,
    },
    ShmPeer {
        neighbour: Arc<ShmPeer>,
        worker: u64,
        reach: Option<Arc<CmaPeer>>,
    },
}

pub(super) struct Link {
    pub writer: Writer,
    pub reader: Reader,
    pub reply_slot: ReplySlot,
    /// The size of the records written since the last was read.
    pub unanswered: usize,
    /// The length of the last record read.
    pub last_length: usize,
    pub poll_delay: PollDelay,
    pub crossover: Crossover,
    pub lane: LaneId,
    pub peer: Peer,
    pub peer_bell: Bell,
    pub tickets: Arc<Tickets>,
    /// The length of the record that did not fit.
    pub wanted: Option<usize>,
    /// How often the link has rung or been read since `active_in`, which counts sleeps and quiet spells.
    pub activity: u32,
    pub active_in: u32,
}

impl Link {
    /// Writes a record, if that needs no look at the reader.
    #[inline(always)]
    pub fn write(&mut self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let stamp = self.writer.stamp;
        let is_first = !self.is_awaiting();
        let draft = if self.reply_slot.takes(length) {
            (self.unanswered, self.writer.stamp) =
                (self.unanswered | IN_REPLY_SLOT, stamp.after_reply_slot());
            self.reply_slot.start(length)
        } else if self.writer.fits(length) {
            self.unanswered = self.unanswered.wrapping_add(SLOT + length / SLOT * SLOT);
            self.writer.start(length)
        } else {
            return false;
        };
        fill(draft.room);
        // The reader acquires this.
        draft.header.store(stamp.word(kind, length), Release);
        if is_first && length >= SHORT {
            self.writer.leave_gap();
        }
        self.announce();
        if is_first {
            self.poll_delay.note_question();
        } else {
            self.writer.look_ahead(length);
        }
        true
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.reader.header().is_none() && self.reply_slot.header(self.reader.stamp).is_none()
    }

    /// Whether this end has written since it last read.
    #[inline(always)]
    pub fn is_awaiting(&self) -> bool {
        self.unanswered != 0
    }

    /// Whether an earlier message is likely to be under way still. Short records do not count, as they may only
    /// acknowledge the peer's.
    pub fn is_bursting(&self) -> bool {
        self.unanswered >= SHORT || self.tickets.are_out()
    }

    /// Asks for all the lines of an answer like the last, so that they come together with its first.
    #[inline(always)]
    pub fn anticipate_answer(&self) {
        if (LINE - 7..SHORT).contains(&self.last_length)
            && self.is_awaiting()
            && !self.reply_slot.anticipate(self.last_length)
        {
            self.reader.anticipate(self.last_length + 8);
        }
    }

    /// If the two ends take turns, this also asks for the lines of this end's next records.
    #[inline(always)]
    pub fn note_read(&mut self, length: usize) {
        (self.activity, self.last_length) = (self.activity.wrapping_add(1), length);
        if self.is_awaiting() {
            let unanswered = std::mem::take(&mut self.unanswered);
            if unanswered >= SLOT {
                self.writer.anticipate(unanswered / SLOT * SLOT);
            }
        }
    }

    /// Makes sure that the reader will see what was just published.
    #[inline(always)]
    pub fn announce(&self) {
        // No fence, since a reader that stops polling has the link looked at again: see `recheck`.
        compiler_fence(SeqCst);
        if self.writer.half.listening().load(Relaxed) != POLLED {
            self.ring_bell();
        }
    }

    #[inline(never)]
    pub fn ring_bell(&self) {
        // Pairs with the fences in `listen_at` and `Bell::answer`.
        fence(SeqCst);
        match self.writer.half.listening().load(Relaxed) {
            UNADOPTED | POLLED => {}
            slot => self.ring_slot(slot),
        }
    }

    fn ring_slot(&self, slot: u64) {
        if !self.peer_bell.ring(slot as usize - 1) {
            return;
        }
        match &self.peer {
            Peer::Myself { doorbell } => doorbell.wake(),
            // A full socket has wake-ups waiting, and a closed one has nobody to wake.
            Peer::ShmPeer { neighbour, .. } => {
                _ = rustix::net::send(&neighbour.initiator.socket, &[0], SendFlags::NOSIGNAL)
            }
        }
    }

    /// Has the writer ring our bell from now on. The caller must look at the ring once more afterwards.
    pub fn listen_at(&self, slot: usize) {
        self.reader.half.listening().store(slot as u64 + 1, Relaxed);
        fence(SeqCst);
    }

    pub fn listen_by_polling(&self) {
        self.reader.half.listening().store(POLLED, Relaxed);
    }

    pub fn reach(&self) -> Option<&Arc<CmaPeer>> {
        match &self.peer {
            Peer::ShmPeer { reach, .. } => reach.as_ref().filter(|reach| reach.is_usable()),
            Peer::Myself { .. } => None,
        }
    }
}
