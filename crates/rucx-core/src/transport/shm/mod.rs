//! Links within one host, and within one worker: a ring each way, and [`cma`] for large messages and RMA.

mod cma;
mod crossover;
mod header;
#[cfg(test)]
mod interleavings;
mod link;
mod peer_worker;
mod poll_delay;
mod polling;
mod reader;
mod recheck;
mod records;
mod reply_slot;
mod segment;
mod stale_slots;
#[cfg(test)]
pub(super) mod tests;
mod writer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use slab::Slab;

use self::cma::{AssistRequest, CmaPeer, Fetches};
pub(crate) use self::cma::{CmaInitiator, ShmPeer, TransferSource};
use self::crossover::LEAST_TIMED;
use self::link::{Link, Peer};
pub(crate) use self::peer_worker::{PeerContext, PeerWorker};
use self::polling::POLL_BUDGET;
use self::recheck::Rechecks;
pub(crate) use self::records::RingRecords;
pub(crate) use self::segment::{Segment, Side};
use self::writer::RingBudget;
use super::doorbell::DoorbellPage;
use super::poller::Poller;
use super::{
    Activity, BODY, Doorbell, Exposed, Exposure, Fetch, FetchId, Fetched, LaneId, Linger, LinkId, Polling,
    Receiver, Sent, Timing, Transport, carries_data,
};
use crate::Result;
use crate::buffer::Buffer;
use crate::memory::RemoteKey;
use crate::sys::process::Process;

/// The kind of an [`AssistRequest`].
const ASSIST: u8 = 0xfe;
/// Says that the writer sleeps until there is room, so the reader must ring its doorbell once it has come this far.
const WAKE_WRITER: u8 = 0xfd;
/// The kind of a [`BlocksRequest`](cma::BlocksRequest).
const ASSIST_BLOCKS: u8 = 0xfc;

pub(crate) struct NewLink {
    pub peer: Arc<ShmPeer>,
    /// The peer's process, if cross-memory attach is to be tried.
    pub process: Option<Process>,
}

pub(crate) struct Shm {
    links: Slab<Link>,
    /// Links that are read in every progress call. The others ring the doorbell.
    polled: Vec<usize>,
    /// Links whose ring is full.
    blocked: Vec<usize>,
    fetches: Fetches,
    assists: VecDeque<AssistRequest>,
    ring_budget: RingBudget,
    /// How many links the present poll has read, and what each may deliver, going by the poll before.
    busy: usize,
    share: usize,
    /// Counts sleeps and trims, after which links must earn polling anew.
    period: u32,
    doorbell: Arc<Doorbell>,
    /// The doorbell's page again, to save every progress call a load.
    page: DoorbellPage,
    rechecks: Arc<Rechecks>,
}

impl Shm {
    pub(super) fn new(doorbell: &Arc<Doorbell>, poller: Poller) -> Result<Self> {
        if let Some(shared) = &doorbell.shared {
            poller.add(&shared.own_end, LinkId::Shm(0), false)?;
        }
        Ok(Self {
            links: Slab::new(),
            polled: Vec::new(),
            blocked: Vec::new(),
            fetches: Fetches::new(),
            assists: VecDeque::new(),
            ring_budget: RingBudget(3 << 20),
            busy: 0,
            share: POLL_BUDGET,
            period: 0,
            doorbell: doorbell.clone(),
            page: doorbell.page.clone(),
            rechecks: Rechecks::new(doorbell),
        })
    }

    /// Joins two lanes of this worker, or one to itself.
    pub fn loop_back(&mut self, first: LaneId, second: LaneId) -> Result<(usize, usize)> {
        let (there, back) = Segment::private()?.halves(Side::Dialer);
        let back = if first == second { there.clone() } else { back };
        let mut insert = |outgoing, incoming, lane| {
            self.insert(Link::new(outgoing, incoming, lane, Peer::Loopback(self.doorbell.clone())))
        };
        let index = insert(there.clone(), back.clone(), first);
        Ok((index, if first == second { index } else { insert(back, there, second) }))
    }

    fn insert(&mut self, link: Link) -> usize {
        let index = self.links.insert(link);
        self.links[index].reader.half.slot.store(index as u64 + 1, Relaxed);
        self.links[index].listen_at(index);
        // The peer may have written already, and had no slot to ring.
        self.page.mark(index);
        index
    }

    #[cold]
    fn block(&mut self, index: usize, length: usize) {
        let wanted = &mut self.links[index].wanted;
        if wanted.is_none() {
            self.blocked.push(index);
        }
        *wanted = Some(wanted.map_or(length, |other| other.min(length)));
    }
}

impl Transport for Shm {
    type NewLink = NewLink;

    fn adopt(&mut self, new: NewLink, lane: LaneId) -> Result<usize> {
        let _watch = new.peer.initiator.worker.death_watch(&self.doorbell, self.links.vacant_key());
        let (outgoing, incoming) = (new.peer.outgoing.clone(), new.peer.initiator.half.clone());
        let cma = new.process.map(|process| CmaPeer::new(process, &new.peer));
        Ok(self.insert(Link::new(outgoing, incoming, lane, Peer::Remote { handle: new.peer, cma, _watch })))
    }

    /// The peer's mapping keeps what was written, so nothing has to linger.
    fn close(&mut self, index: usize, _: Option<&dyn Linger>) {
        let mut link = self.links.remove(index);
        link.stop_listening();
        link.writer.return_budget(&mut self.ring_budget);
        self.polled.retain(|&other| other != index);
        self.blocked.retain(|&other| other != index);
        self.assists.retain(|assist| assist.link != index);
        self.fetches.abort(index);
    }

    #[inline(always)]
    fn send(
        &mut self,
        index: usize,
        kind: u8,
        length: usize,
        _: Timing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent {
        let link = &mut self.links[index];
        let has_room = link.reply_slot.takes(length) || link.writer.has_room(length, &mut self.ring_budget);
        if has_room && link.write(kind, length, fill) {
            return Sent::Gone;
        }
        self.block(index, length);
        Sent::Blocked
    }

    // A call would add a third to the instructions of a short message.
    #[inline(always)]
    fn try_send_inline(
        &mut self,
        index: usize,
        kind: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let Some(link) = self.links.get_mut(index) else { return false };
        link.write(kind, length, fill)
    }

    fn lend_frame(&mut self, index: usize, length: usize) -> Option<&mut [u8]> {
        let link = &mut self.links[index];
        if !link.writer.fits(length) && link.writer.has_room(length, &mut self.ring_budget) {
            // Making room may have published a `JUMP`, and no record may follow that.
            link.notify();
        }
        (link.writer.fits(length) && !link.reply_slot.takes(length)).then(|| link.writer.lend(length))
    }

    fn send_body(&mut self, index: usize, bytes: &[u8]) -> usize {
        let piece = &bytes[..self.links[index].writer.piece_length(bytes.len(), &mut self.ring_budget)];
        // Reading the clock costs too, so of each body only the last piece that is long enough is timed.
        let is_timed = piece.len() >= LEAST_TIMED && bytes.len() - piece.len() < LEAST_TIMED;
        let started = is_timed.then(Instant::now);
        if self.send(index, BODY, piece.len(), Timing::Now, |room| room.copy_from_slice(piece))
            == Sent::Blocked
        {
            return 0;
        }
        // Page faults are paid once, and say nothing of the next lap.
        if let Some(started) = started.filter(|_| self.links[index].writer.has_been_here_before()) {
            self.links[index].crossover.note_copy(piece.len(), started.elapsed());
        }
        piece.len()
    }

    fn has_delivered_data(&self, index: usize) -> bool {
        // A living peer has whatever is in the ring, but a ring takes records just as well when its reader is dead.
        let link = &self.links[index];
        let mut unread = link.writer.unread_kinds().chain(link.reply_slot.unread_kind(&link.writer.half));
        !(self.has_hung_up(index) && unread.any(carries_data))
    }

    #[inline]
    fn has_hung_up(&self, index: usize) -> bool {
        let link = &self.links[index];
        let Some(peer) = link.remote() else { return false };
        // Every flush asks. With cross-memory attach, the liveness futex tells of a death without a system call.
        peer.has_closed() || (link.cma().is_none() && peer.hangs_up_within(Duration::ZERO))
    }

    fn rendezvous_threshold(&self, index: usize, is_on_gpu: bool) -> usize {
        let link = &self.links[index];
        let longest_eager = match (link.cma(), &link.peer) {
            // If we cannot fetch from the peer, it probably cannot fetch from us.
            (None, Peer::Remote { .. }) => return 128 << 10,
            // Only a copy between processes is dear enough for the ring to be weighed against it.
            (Some(_), _) if !is_on_gpu => link.writer.longest_body(&self.ring_budget),
            _ => 0,
        };
        link.crossover.size(longest_eager, link.unanswered)
    }

    fn expose(&mut self, index: usize, bytes: &[u8]) -> Option<(Exposure, Exposed)> {
        self.links[index].crossover.note_rendezvous(bytes.len());
        let source = self.links[index].transfers.open(bytes)?;
        Some((Exposure { key: source.id.0, address: bytes.as_ptr() as u64 }, Exposed::Shm(source)))
    }

    fn fetch(
        &mut self,
        index: usize,
        id: FetchId,
        exposure: Exposure,
        length: usize,
        buffer: Buffer,
    ) -> Fetch {
        self.start_fetch(index, id, exposure, length, buffer)
    }

    fn put(&self, index: usize, key: &RemoteKey, address: u64, bytes: &[u8]) -> Fetched {
        let Some(cma) = self.links[index].cma() else { return Fetched::Failed };
        cma.copy_region(key, address, bytes.len(), |process, list, at, part| {
            process.write_listed(list, [(at, &bytes[part])])
        })
    }

    fn get(&self, index: usize, key: &RemoteKey, address: u64, room: &mut [u8]) -> Fetched {
        let Some(cma) = self.links[index].cma() else { return Fetched::Failed };
        cma.copy_region(key, address, room.len(), |process, list, at, part| {
            process.read_listed(list, [(at, &mut room[part])])
        })
    }

    fn copy_blocks(
        &mut self,
        index: usize,
        key: &RemoteKey,
        is_put: bool,
        blocks: &mut [(u64, Buffer)],
    ) -> bool {
        self.links[index].copy_blocks(key, is_put, blocks, &mut self.ring_budget)
    }

    /// The peer's service thread decides at the end of its side of the handshake, which may be later than ours.
    fn awaits_admission(&self, index: usize) -> bool {
        let link = &self.links[index];
        link.writer.half.decided.load(Acquire) == 0 && link.cma().is_some()
    }

    #[inline(always)]
    fn poll_memory(&mut self, receiver: &mut impl Receiver, after_fast_poll: bool) -> Activity {
        let moved = self.read_polled(receiver, after_fast_poll);
        let rest = if self.needs_full_poll() { self.poll_slow(receiver) } else { Activity::default() };
        Activity { moved: moved | rest.moved, ..rest }
    }

    /// Empties the worker's own socket of wake-ups.
    fn handle_ready(&mut self, _: usize, _: bool, _: &mut impl Receiver) -> bool {
        if let Some(shared) = &self.doorbell.shared {
            let _ = rustix::io::read(&shared.own_end, &mut [0; 256]);
        }
        false
    }

    #[inline(always)]
    fn needs_full_poll(&self) -> bool {
        self.page.is_rung() || !(self.blocked.is_empty() & self.fetches.is_empty() & self.assists.is_empty())
    }

    #[inline]
    fn polling(&self) -> Polling {
        if self.polled.is_empty() { Polling::Idle } else { Polling::Memory }
    }

    fn trim(&mut self) {
        self.stop_polling(|link| std::mem::take(&mut link.activity) == 0);
        for (_, link) in &mut self.links {
            if link.writer.trim(&mut self.ring_budget) {
                link.notify();
            }
        }
    }

    fn has_work(&self) -> bool {
        // A link that has blocked since the worker armed has not asked its reader for a wake-up.
        let has_not_asked = |&index: &usize| !self.links[index].writer.ends_with_urgent();
        self.page.is_rung()
            || self.fetches.has_work()
            || !self.assists.is_empty()
            || (self.page.is_asleep() && self.blocked.iter().any(has_not_asked))
    }

    fn prepare_to_sleep(&mut self, _: &mut impl Receiver) {
        self.stop_polling(|_| true);
        for &index in &self.blocked {
            self.links[index].writer.write_urgent(WAKE_WRITER);
            self.links[index].notify();
        }
        self.page.set_asleep(true);
    }

    fn longest_sleep(&self) -> Option<Duration> {
        self.fetches.longest_sleep()
    }

    fn stay_awake(&self) {
        self.page.set_asleep(false);
    }
}
