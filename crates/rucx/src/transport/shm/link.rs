//! One shared-memory link: a ring each way, and how its writer gets the reader's attention.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rustix::net::SendFlags;

use super::Neighbour;
use super::baton::Baton;
use super::ring::{Reader, SLOT, Writer, header};
use super::segment::LINE;
use super::ticket::Tickets;
use crate::sys::process::Process;
use crate::sys::pulse;
use crate::sys::sync::{AtomicBool, compiler_fence, fence};
use crate::transport::doorbell::Bell;
use crate::transport::{Doorbell, LaneId};

/// The reader's worker does not know of the link yet, and will look at it when it does.
const UNADOPTED: u64 = 0;
/// The reader looks at the ring in every progress call. Other values are its doorbell slot plus one.
const POLLED: u64 = u64::MAX;

/// The size that stands for a record in the baton.
const IN_BATON: usize = 1;
/// For records below this length, the journeys of single cache lines count for more than the copying.
const SHORT: usize = 1024;
/// How many records in a row make a burst, and how long its writer gets to fill lines undisturbed.
const BURST: u32 = 8;
const HEAD_START: Duration = Duration::from_nanos(500);

/// The means to copy to and from a neighbour's memory.
#[derive(Clone)]
pub(super) struct Reach {
    process: Process,
    bell: Bell,
    refused: Arc<AtomicBool>,
}

impl Reach {
    pub fn new(process: Process, bell: Bell) -> Self {
        Self { process, bell, refused: Arc::default() }
    }

    /// While this holds, the process id is still the neighbour's.
    pub fn is_alive(&self) -> bool {
        pulse::is_beating(&self.bell.0)
    }

    pub fn is_usable(&self) -> bool {
        !self.refused.load(Relaxed) && self.is_alive()
    }

    /// Returns whether `copy` ran and succeeded. Once the system forbids it, it is not tried again.
    pub fn copy(&self, copy: impl FnOnce(Process) -> io::Result<bool>) -> bool {
        self.is_usable()
            && copy(self.process).unwrap_or_else(|error| {
                if error.raw_os_error() != Some(libc::EFAULT) {
                    tracing::debug!(
                        "cross-memory access is refused, so large messages go through the ring: {error}"
                    );
                    self.refused.store(true, Relaxed);
                }
                false
            })
    }
}

pub(super) enum Peer {
    /// This worker itself, with the tickets of the link's other end.
    Myself {
        doorbell: Arc<Doorbell>,
        tickets: Arc<Tickets>,
    },
    Neighbour {
        neighbour: Arc<Neighbour>,
        worker: u64,
        reach: Option<Reach>,
    },
}

pub(super) struct Link {
    pub writer: Writer,
    pub reader: Reader,
    pub baton: Baton,
    /// The size of the records written since the last was read.
    pub unanswered: usize,
    /// The length of the last record read.
    pub last_length: usize,
    /// How many records have been read since the link was last written, or found empty.
    pub run: u32,
    /// How long the run before that was.
    pub last_run: u32,
    /// The last read stopped before the records did, as far as is known.
    pub has_backlog: bool,
    /// A skim has just taken some records, so the poll that follows it may leave the rest.
    pub skimmed: bool,
    pub lane: LaneId,
    pub peer: Peer,
    pub peer_bell: Bell,
    pub tickets: Arc<Tickets>,
    /// The length of the record that did not fit.
    pub wanted: Option<usize>,
    /// Both processes can do without a fence a message.
    pub may_be_polled: bool,
    /// How often the link has rung or been read since `active_in`, which counts sleeps and quiet spells.
    pub activity: u32,
    pub active_in: u32,
}

impl Link {
    /// Writes a record, if that needs no look at the reader.
    #[inline(always)]
    pub fn write(&mut self, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let (unanswered, sequence) = (self.unanswered, self.writer.sequence());
        let (draft, side) = if self.baton.takes(length) {
            self.unanswered = unanswered | IN_BATON;
            self.baton.start(length)
        } else if self.writer.fits(length) {
            self.unanswered = unanswered.wrapping_add(SLOT + length / SLOT * SLOT);
            if unanswered != 0 {
                self.writer.look_ahead(length);
            }
            (self.writer.start(length), 0)
        } else {
            return false;
        };
        fill(draft.room);
        // The reader acquires this.
        draft.header.store(header(sequence, kind, length) | side, Release);
        self.announce();
        true
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.next_kind().is_none()
    }

    /// The kind of a record that waits. Others may go before it.
    #[inline(always)]
    pub fn next_kind(&self) -> Option<u8> {
        self.reader
            .header()
            .map(|header| header as u8)
            .or_else(|| Some(self.baton.peek(self.reader.sequence())?.0))
    }

    /// Whether this end has written since it last read.
    #[inline(always)]
    pub fn is_awaiting(&self) -> bool {
        self.unanswered != 0
    }

    /// Lets a writer that is in the middle of a burst get ahead. A reader at its heels takes each cache
    /// line from it before that is full, which slows both.
    #[inline(never)]
    pub fn hang_back(&mut self, has_paused: &mut bool) {
        let is_burst =
            self.run.max(self.last_run) >= BURST && self.last_length <= SHORT && !self.is_awaiting();
        if is_burst && !self.has_backlog && !std::mem::replace(has_paused, true) {
            let until = Instant::now() + HEAD_START;
            while Instant::now() < until {
                std::hint::spin_loop();
            }
        }
        if self.is_awaiting() || self.is_empty() {
            self.last_run = std::mem::take(&mut self.run);
        }
    }

    /// Asks for all the lines of an answer like the last, so that they come together with its first.
    #[inline(always)]
    pub fn await_answer(&self) {
        if (LINE - 7..SHORT).contains(&self.last_length) && self.is_awaiting() {
            self.reader.anticipate(self.last_length + 8);
        }
    }

    /// Offers `take` the kind and bytes of each record, until it has had more than `budget` bytes. Returns
    /// false if it has declined one, or if one is malformed.
    #[inline(always)]
    pub fn read(&mut self, mut budget: usize, mut take: impl FnMut(u8, &[u8]) -> bool) -> bool {
        self.activity = self.activity.wrapping_add(1);
        // If the two ends take turns, the lines for this end's next record travel while this one is handled.
        self.has_backlog = !self.is_awaiting();
        if self.is_awaiting() {
            if self.unanswered & IN_BATON != 0 {
                self.baton.anticipate();
            }
            if self.unanswered > IN_BATON {
                self.writer.anticipate(self.unanswered & !IN_BATON);
            }
            self.unanswered = 0;
        }
        let (mut count, mut last_length) = (0, self.last_length);
        let is_sound = loop {
            // Whoever sees a header also sees the baton that goes before it.
            let header = self.reader.header();
            let length = if let Some((kind, bytes)) = self.baton.peek(self.reader.sequence()) {
                let length = bytes.len();
                if !take(kind, bytes) {
                    break false;
                }
                self.baton.take();
                length
            } else if let Some(header) = header {
                let Some((kind, bytes)) = self.reader.open(header) else {
                    if self.reader.start_lap(header) { continue } else { break false }
                };
                let length = bytes.len();
                if !take(kind, bytes) {
                    break false;
                }
                self.reader.pass(length);
                length
            } else {
                self.has_backlog = false;
                break true;
            };
            (last_length, count) = (length, count + 1);
            let Some(left) = budget.checked_sub(length + LINE / 2) else { break true };
            budget = left;
        };
        self.reader.report();
        (self.last_length, self.run) = (last_length, self.run.wrapping_add(count));
        is_sound
    }

    /// Makes sure that the reader will see what was just published.
    #[inline(always)]
    pub fn announce(&self) {
        // A reader that stops polling runs a barrier on this thread's behalf.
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
            Peer::Myself { doorbell, .. } => doorbell.wake(),
            // A full socket has wake-ups waiting, and a closed one has nobody to wake.
            Peer::Neighbour { neighbour, .. } => {
                _ = rustix::net::send(&neighbour.socket, &[0], SendFlags::NOSIGNAL)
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

    pub fn reach(&self) -> Option<&Reach> {
        match &self.peer {
            Peer::Neighbour { reach, .. } => reach.as_ref().filter(|reach| reach.is_usable()),
            Peer::Myself { .. } => None,
        }
    }
}
