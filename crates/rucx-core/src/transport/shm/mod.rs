//! Links within one host, and within one worker: a ring each way, and one kernel copy for large messages.
//!
//! A few busy links are polled. The others ring the worker's doorbell, so progress costs the same
//! however many idle peers there are.

mod crossover;
mod delivery;
mod direct;
mod guest;
mod header;
#[cfg(test)]
mod interleavings;
mod lending;
mod link;
mod neighbour;
mod poll_delay;
mod reader;
mod recheck;
mod records;
mod reply_slot;
mod ring;
mod segment;
mod stale_slots;
#[cfg(test)]
mod tests;
mod ticket;
mod transfer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use slab::Slab;

use self::crossover::{Crossover, LEAST_TIMED};
use self::direct::Help;
pub(crate) use self::guest::CmaInitiator;
pub(crate) use self::lending::Hold;
use self::link::{CmaPeer, Link, Peer};
pub(crate) use self::neighbour::{ShmPeer, Visit};
use self::poll_delay::PollDelay;
use self::reader::Reader;
use self::recheck::{Recheck, Rechecks};
pub(crate) use self::records::RingRecords;
use self::reply_slot::ReplySlot;
use self::ring::{Permits, SLOT, Writer};
use self::segment::Half;
pub(crate) use self::segment::{Segment, Side};
pub(crate) use self::ticket::Ticket;
use self::ticket::Tickets;
use self::transfer::Transfers;
use super::doorbell::{Bell, SLOTS};
use super::poller::{Poller, Source};
use super::{BODY, Doorbell, LaneId, Receiver, Records, Sent, peer_lost};
use crate::memory::StatusPage;
use crate::sys::fork::Descriptor;
use crate::sys::process::Process;
use crate::sys::shared::SharedMemory;
use crate::{Error, Result};

/// Asks the sender to write some of a large message's chunks itself.
const HELP: u8 = 0xfe;
/// Says that the writer sleeps until there is room, so the reader must ring once it has come this far.
const NUDGE: u8 = 0xfd;

const MOST_POLLED: usize = 16;
/// How often a link must ring, with no sleep between, before it is polled.
const RINGS_TO_BE_POLLED: u32 = 24;
const RING_GROWTH: usize = 3 << 20;
/// How much the busy links may deliver together in one progress call, so that what has to wait for its receive
/// stays in the cache, and how much each may in any case.
const TURN: usize = 128 << 10;
const LEAST_SHARE: usize = 1 << 10;

/// What the handshake with a neighbour yields.
pub(crate) struct NewLink {
    pub peer: Arc<ShmPeer>,
    pub worker: u64,
    pub bell: Descriptor,
    pub status_page: Descriptor,
    /// Its process, if cross-memory access is to be tried.
    pub process: Option<Process>,
}

/// A neighbouring worker's doorbell and its context's status page, mapped once for all the links to it.
#[derive(Clone)]
struct Pages {
    bell: Bell,
    status: Arc<SharedMemory>,
    links: usize,
}

pub(super) struct Shm {
    links: Slab<Link>,
    polled: Vec<usize>,
    /// Links whose ring is full.
    blocked: Vec<usize>,
    transfers: Transfers,
    helps: VecDeque<Help>,
    permits: Permits,
    /// How many links the present poll has read, and what each may deliver, going by the poll before.
    busy: usize,
    share: usize,
    /// Counts sleeps and quiet spells, after which links must earn polling anew.
    period: u32,
    doorbell: Arc<Doorbell>,
    bell: Bell,
    rechecks: Arc<Rechecks>,
    pages: HashMap<u64, Pages>,
}

impl Shm {
    pub fn new(doorbell: &Arc<Doorbell>) -> Self {
        Self {
            links: Slab::new(),
            polled: Vec::new(),
            blocked: Vec::new(),
            transfers: Transfers::new(),
            helps: VecDeque::new(),
            permits: Permits(RING_GROWTH),
            busy: 0,
            share: TURN,
            period: 0,
            doorbell: doorbell.clone(),
            bell: doorbell.bell.clone(),
            rechecks: Rechecks::new(doorbell),
            pages: HashMap::default(),
        }
    }

    pub fn adopt(&mut self, new: NewLink, lane: LaneId, poller: &Poller) -> Result<usize> {
        let pages = match self.pages.get(&new.worker) {
            Some(pages) => pages.clone(),
            None => Pages {
                bell: Bell::map(&new.bell)?,
                status: Arc::new(StatusPage::map(&new.status_page)?),
                links: 0,
            },
        };
        poller.add(&new.peer.initiator.socket, Source::ShmPeer(self.links.vacant_key()), false)?;
        self.pages.entry(new.worker).or_insert_with(|| pages.clone()).links += 1;
        let halves = (new.peer.outgoing.clone(), new.peer.initiator.half.clone());
        let reach =
            new.process.map(|process| CmaPeer::new(process, pages.status, new.peer.initiator.clone()));
        let peer = Peer::ShmPeer { neighbour: new.peer, worker: new.worker, reach };
        Ok(self.insert(halves, lane, peer, pages.bell))
    }

    /// Joins two lanes of this worker, or one to itself.
    pub fn loop_back(&mut self, first: LaneId, second: LaneId) -> Result<(usize, usize)> {
        let (there, back) = Segment::private()?.halves(Side::Dialer);
        let back = if first == second { there.clone() } else { back };
        let mut insert = |halves, lane| {
            let peer = Peer::Myself { doorbell: self.doorbell.clone() };
            self.insert(halves, lane, peer, self.bell.clone())
        };
        let index = insert((there.clone(), back.clone()), first);
        Ok((index, if first == second { index } else { insert((back, there), second) }))
    }

    fn insert(&mut self, halves: (Half, Half), lane: LaneId, peer: Peer, peer_bell: Bell) -> usize {
        let index = self.links.insert(Link {
            reply_slot: ReplySlot::new(&halves.0, &halves.1),
            unanswered: 0,
            last_length: 0,
            poll_delay: PollDelay::default(),
            crossover: Crossover::new(),
            tickets: Tickets::new(halves.0.clone()),
            writer: Writer::new(halves.0),
            reader: Reader::new(halves.1),
            lane,
            peer,
            peer_bell,
            wanted: None,
            activity: 0,
            active_in: self.period,
        });
        self.links[index].listen_at(index);
        self.bell.ring(index);
        index
    }

    pub fn close(&mut self, index: usize, poller: &Poller) {
        let mut link = self.links.remove(index);
        link.writer.return_permit(&mut self.permits);
        for list in [&mut self.polled, &mut self.blocked] {
            list.retain(|&other| other != index);
        }
        self.helps.retain(|help| help.link != index);
        self.transfers.give_up(index);
        if let Peer::ShmPeer { neighbour, worker, .. } = &link.peer {
            poller.remove(&neighbour.initiator.socket);
            self.pages.entry(*worker).and_modify(|pages| pages.links -= 1);
            if self.pages.get(worker).is_some_and(|pages| pages.links == 0) {
                self.pages.remove(worker);
            }
        }
    }

    #[inline(always)]
    pub fn send(&mut self, index: usize, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let link = &mut self.links[index];
        let written = (link.reply_slot.takes(length) || link.writer.has_room(length, &mut self.permits))
            && link.write(kind, length, fill);
        if !written {
            self.block(index, length);
        }
        written
    }

    #[inline(always)]
    pub fn send_freely(
        &mut self,
        index: usize,
        kind: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent {
        let Some(link) = self.links.get_mut(index) else { return Sent::Blocked };
        if link.write(kind, length, fill) { Sent::Gone } else { Sent::Blocked }
    }

    #[cold]
    fn block(&mut self, index: usize, length: usize) {
        let wanted = &mut self.links[index].wanted;
        if wanted.is_none() {
            self.blocked.push(index);
        }
        *wanted = Some(wanted.map_or(length, |other| other.min(length)));
    }

    pub fn send_body(&mut self, index: usize, bytes: &[u8]) -> usize {
        let piece = &bytes[..self.links[index].writer.piece_length(bytes.len(), &mut self.permits)];
        // Of each body, only the last piece that is long enough.
        let is_timed = piece.len() >= LEAST_TIMED && bytes.len() - piece.len() < LEAST_TIMED;
        let started = is_timed.then(Instant::now);
        if !self.send(index, BODY, piece.len(), |room| room.copy_from_slice(piece)) {
            return 0;
        }
        if let Some(started) = started {
            self.links[index].crossover.note_copy(piece.len(), started.elapsed());
        }
        piece.len()
    }

    /// Returns whether anything moved, and whether there is control_event.
    #[inline(always)]
    pub fn poll(&mut self, receiver: &mut impl Receiver, after_fast_poll: bool) -> (bool, bool) {
        if self.busy > 0 {
            self.share = (TURN / std::mem::take(&mut self.busy)).max(LEAST_SHARE);
        }
        let mut moved = false;
        for position in 0..if after_fast_poll { 0 } else { self.polled.len() } {
            let index = self.polled[position];
            if !self.links[index].is_empty() {
                self.drain(index, self.share, receiver);
                moved = true;
            }
        }
        if self.has_chores() {
            let (more, control_event) = self.do_chores(receiver);
            return (moved | more, control_event);
        }
        (moved, false)
    }

    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        self.bell.is_rung() || !(self.blocked.is_empty() & self.transfers.is_empty() & self.helps.is_empty())
    }

    #[inline(never)]
    fn do_chores(&mut self, receiver: &mut impl Receiver) -> (bool, bool) {
        let (mut moved, mut control_event) = (false, false);
        if self.bell.is_rung() {
            control_event = self.bell.clone().answer(|slot| {
                for index in (slot..self.links.capacity()).step_by(SLOTS) {
                    moved |= self.answer(index, receiver);
                }
            });
        }
        let Self { blocked, links, permits, .. } = self;
        blocked.retain(|&index| {
            let link = &mut links[index];
            let has_room = link.wanted.take_if(|length| link.writer.has_room(*length, permits)).is_some();
            if has_room {
                link.announce();
                receiver.writable(link.lane);
                moved = true;
            }
            !has_room
        });
        (self.transfers.advance(receiver) | self.help() | moved, control_event)
    }

    /// Reads a link that has rung, and polls it from now on if it keeps ringing.
    fn answer(&mut self, index: usize, receiver: &mut impl Receiver) -> bool {
        if self.links.get(index).is_none_or(|link| link.is_empty()) {
            return false;
        }
        self.drain(index, self.share, receiver);
        let link = &mut self.links[index];
        if link.active_in != self.period {
            (link.activity, link.active_in) = (0, self.period);
        }
        let earned = link.activity >= RINGS_TO_BE_POLLED && self.polled.len() < MOST_POLLED;
        if earned && !self.polled.contains(&index) {
            link.listen_by_polling();
            self.polled.push(index);
        } else if !link.is_empty() {
            self.bell.ring(index);
        }
        true
    }

    #[inline(never)]
    fn drain(&mut self, index: usize, budget: usize, receiver: &mut impl Receiver) {
        let link = &mut self.links[index];
        self.busy += 1;
        let (lane, mut nudged, mut spent) = (link.lane, false, 0);
        while spent <= budget
            && let Some(records) = link.records()
        {
            let kind = records.kind();
            let Some(length) = records.take(
                #[inline(always)]
                |bytes| {
                    match kind {
                        ..BODY => receiver.frame(lane, kind, bytes),
                        BODY => receiver.body(lane, bytes),
                        HELP => self.helps.extend(Help::decode(index, bytes)),
                        NUDGE => nudged = true,
                        _ => {}
                    }
                    Some(bytes.len())
                },
            ) else {
                return receiver.closed(lane, Error::protocol("a record does not fit the ring"));
            };
            spent += length + SLOT;
        }
        if nudged {
            link.ring_bell();
        }
    }

    /// Empties a link's socket of wake-ups, and reports the link once its peer has gone.
    pub fn check_socket(&mut self, index: usize, receiver: &mut impl Receiver) -> bool {
        let Some(Link { peer: Peer::ShmPeer { neighbour, .. }, lane, .. }) = self.links.get(index) else {
            return false;
        };
        let lane = *lane;
        match rustix::io::read(&neighbour.initiator.socket, &mut [0; 256]) {
            Ok(1..) | Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => false,
            Ok(0) | Err(_) => {
                self.drain(index, 4 * segment::RING.end, receiver);
                receiver.closed(lane, peer_lost());
                true
            }
        }
    }

    #[inline(always)]
    pub fn is_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Whether a sleeping worker would leave something undone.
    pub fn has_work(&self) -> bool {
        let unannounced = |&index: &usize| !self.links[index].writer.ends_with_urgent();
        self.bell.is_rung()
            || self.transfers.has_work()
            || !self.helps.is_empty()
            || (self.bell.is_asleep() && self.blocked.iter().any(unannounced))
    }

    pub fn prepare_to_sleep(&mut self) {
        self.stop_polling(|_| true);
        for &index in &self.blocked {
            self.links[index].writer.write_urgent(NUDGE);
            self.links[index].announce();
        }
        // A sender that ends its chunk does not ring, and neither does one that is stopped.
        if let Some(transfer) = self.transfers.oldest() {
            self.rechecks.add(&transfer.reach.initiator.service, Recheck { slot: transfer.link, word: None });
        }
        self.bell.set_asleep(true);
    }

    pub fn stay_awake(&self) {
        self.bell.set_asleep(false);
    }

    /// Stops paying for the links that have been quiet since the last call.
    pub fn tidy(&mut self) {
        self.stop_polling(|link| std::mem::take(&mut link.activity) == 0);
        for (_, link) in &mut self.links {
            if link.writer.trim(&mut self.permits) {
                link.announce();
            }
        }
    }

    fn stop_polling(&mut self, mut chosen: impl FnMut(&mut Link) -> bool) {
        self.period = self.period.wrapping_add(1);
        self.polled.retain(|&index| {
            let link = &mut self.links[index];
            if !chosen(link) {
                return true;
            }
            link.listen_at(index);
            // A worker that writes to itself holds its own lock, which orders the stores.
            if let Peer::ShmPeer { neighbour, .. } = &link.peer {
                let add =
                    |word| self.rechecks.add(&neighbour.initiator.service, Recheck { slot: index, word });
                let words = [Some(link.reader.snapshot()), link.reply_slot.snapshot()];
                if link.is_empty() {
                    words.into_iter().filter(Option::is_some).for_each(add);
                } else {
                    // The late record could follow any number of others.
                    add(None);
                }
            }
            if !link.is_empty() {
                self.bell.ring(index);
            }
            false
        });
    }
}
