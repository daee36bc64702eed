//! Which links a progress call reads.
//!
//! A few busy links are polled. The others ring the worker's doorbell, so progress costs the same however many idle
//! peers there are.

use super::cma::{AssistRequest, BlocksRequest};
use super::link::Link;
use super::segment::RING;
use super::writer::SLOT;
use super::{ASSIST, ASSIST_BLOCKS, Shm, WAKE_WRITER};
use crate::Error;
use crate::transport::doorbell::SLOTS;
use crate::transport::{Activity, BODY, Receiver, Records, peer_lost};

const MOST_POLLED: usize = 16;
/// How often a link must ring, with no sleep between, before it is polled.
pub(super) const RINGS_TO_BE_POLLED: u32 = 24;
/// How much the busy links may deliver together in one progress call, so that unexpected messages stay in the cache
/// until they are received, and how much each may in any case.
pub(super) const POLL_BUDGET: usize = 128 << 10;
const LEAST_SHARE: usize = 4 << 10;
/// About what a message takes of the cache, beyond its bytes, if it has to wait for its receive.
const KEEPING: usize = 176;

impl Shm {
    #[inline]
    pub(super) fn read_polled(&mut self, receiver: &mut impl Receiver, after_fast_poll: bool) -> bool {
        if self.busy > 0 {
            self.share = (POLL_BUDGET / std::mem::take(&mut self.busy)).max(LEAST_SHARE);
        }
        let mut moved = false;
        for position in 0..if after_fast_poll { 0 } else { self.polled.len() } {
            let index = self.polled[position];
            if !self.links[index].is_empty() {
                self.drain(index, self.share, receiver);
                moved = true;
            }
        }
        moved
    }

    /// Serves the doorbell, blocked writers and cross-memory copies.
    #[inline(never)]
    pub(super) fn poll_slow(&mut self, receiver: &mut impl Receiver) -> Activity {
        let mut moved = false;
        let control_event = self.page.is_rung()
            && self.page.clone().take_marks(|slot| {
                for index in (slot..self.links.capacity()).step_by(SLOTS) {
                    moved |= self.read_rung(index, receiver);
                }
            });
        self.blocked.retain(|&index| {
            let link = &mut self.links[index];
            if link.wanted.take_if(|length| link.writer.has_room(*length, &mut self.ring_budget)).is_none() {
                return true;
            }
            // Making room may have published a `JUMP`.
            link.notify();
            receiver.writable(link.lane);
            moved = true;
            false
        });
        Activity { moved: self.fetches.advance(receiver) | self.assist() | moved, control_event, tick: false }
    }

    /// Reads a link that has rung, and polls it from now on if it keeps ringing.
    fn read_rung(&mut self, index: usize, receiver: &mut impl Receiver) -> bool {
        let Some(link) = self.links.get(index) else { return false };
        if link.remote().is_some_and(|peer| peer.has_closed() || peer.worker.has_gone()) {
            self.end(index, receiver);
            return true;
        }
        if link.is_empty() {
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
            // Its share is used up, and the writer will not ring again for what is left.
            self.page.mark(index);
        }
        true
    }

    /// Delivers the last records of a link whose peer has closed it or has gone.
    #[cold]
    pub(super) fn end(&mut self, index: usize, receiver: &mut impl Receiver) {
        // The limit is more than a ring holds. It only stops a faulty peer that goes on writing.
        self.drain(index, 2 * RING.end / SLOT * (SLOT + KEEPING), receiver);
        receiver.closed(self.links[index].lane, peer_lost());
    }

    #[inline(never)]
    fn drain(&mut self, index: usize, budget: usize, receiver: &mut impl Receiver) {
        let link = &mut self.links[index];
        self.busy += 1;
        let (lane, mut wakes_writer, mut blocks, mut spent) = (link.lane, false, None, 0);
        while spent <= budget
            && let Some(records) = link.records()
        {
            let kind = records.kind();
            let length = records.take(|bytes| {
                match kind {
                    ..BODY => receiver.frame(lane, kind, bytes),
                    BODY => receiver.body(lane, bytes),
                    ASSIST => self.assists.extend(AssistRequest::decode(index, bytes)),
                    // The initiator is through with its earlier ones.
                    ASSIST_BLOCKS => blocks = BlocksRequest::decode(bytes),
                    WAKE_WRITER => wakes_writer = true,
                    _ => {}
                }
                Some(bytes.len())
            });
            let Some(length) = length else {
                return receiver.closed(lane, Error::protocol("a record does not fit the ring"));
            };
            spent += length + KEEPING;
        }
        if wakes_writer {
            link.ring_doorbell();
        }
        if let Some(request) = blocks {
            link.assist_blocks(&request, receiver);
        }
    }

    pub(super) fn stop_polling(&mut self, mut is_chosen: impl FnMut(&mut Link) -> bool) {
        self.period = self.period.wrapping_add(1);
        self.polled.retain(|&index| {
            let link = &mut self.links[index];
            if !is_chosen(link) {
                return true;
            }
            link.listen_at(index);
            // A worker that writes to itself holds its own lock, which orders the stores.
            if let Some(peer) = link.remote() {
                let recheck = |word| self.rechecks.add(&peer.service, index, word);
                let words = [Some(link.reader.snapshot()), link.reply_slot.snapshot()];
                if link.is_empty() {
                    words.into_iter().filter(Option::is_some).for_each(recheck);
                } else {
                    // The late record could follow any number of others.
                    recheck(None);
                }
            }
            if !link.is_empty() {
                self.page.mark(index);
            }
            false
        });
    }
}
