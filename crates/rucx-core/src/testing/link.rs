//! Links for tests, which use every freedom that a real one has.
//!
//! They cut bodies anywhere, block, gather, delay, refuse to fetch and break, as seeded dice say. They report
//! a link as writable only where that is promised, so a protocol that forgets to ask stalls for ever.

mod records;
#[cfg(test)]
pub(crate) mod traffic;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustix_futex_sync::{Mutex, MutexGuard};
use slab::Slab;

use crate::buffer::Buffer;
use crate::testing::model::Dice;
use crate::transport::{
    BODY, Exposed, Exposure, Fetch, FetchId, Fetched, LARGEST_FRAME, LaneId, Linger, Receiver, Sent, Timing,
    Transport, carries_data, peer_lost,
};
use crate::{Error, Result};

/// A frame, or some body bytes.
pub(crate) type Record = (u8, Vec<u8>);

/// What joins two links. Each end has a side, 0 or 1.
#[derive(Clone)]
pub(crate) struct Wire(Arc<Mutex<State>>);

pub(crate) struct State {
    dice: Dice,
    /// One in how many sends blocks, and is gathered.
    blocking: usize,
    gathering: usize,
    threshold: usize,
    fetches: bool,
    /// What each side has sent, and the other has yet to hear.
    pub under_way: [VecDeque<Record>; 2],
    /// What a cut has swallowed of each side's.
    lost: [Vec<Record>; 2],
    /// The latest frames of both sides.
    pub history: VecDeque<Record>,
    pub hung_up: [bool; 2],
    pub cut: Option<Error>,
    /// Exposed bytes, and whether the receiver has begun to fetch them.
    exposed: BTreeMap<u64, (Buffer, bool)>,
}

impl Wire {
    pub fn new(seed: u64) -> Self {
        let mut dice = Dice::seeded(seed);
        Self(Arc::new(Mutex::new(State {
            blocking: dice.pick(&[0, 2, 5, 30]),
            gathering: dice.pick(&[0, 1, 4]),
            threshold: dice.pick(&[100, 16 << 10, 400 << 10]),
            fetches: dice.one_in(2),
            dice,
            under_way: Default::default(),
            lost: Default::default(),
            history: VecDeque::new(),
            hung_up: [false; 2],
            cut: None,
            exposed: BTreeMap::new(),
        })))
    }

    #[cfg(test)]
    pub fn block_sometimes(&self) {
        let blocking = &mut self.state().blocking;
        *blocking = (*blocking).max(2);
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// Loses some of what is under way, and all that follows. Each end learns of it in its own time.
    pub fn cut(&self, error: Error) {
        let State { dice, under_way, lost, cut, .. } = &mut *self.state();
        for (records, lost) in under_way.iter_mut().zip(lost) {
            lost.extend(records.drain(dice.below(records.len() + 1)..));
        }
        *cut = Some(error);
    }
}

/// A wire, and a side of it.
pub(crate) type NewLink = (Wire, usize);

/// Keeps a buffer exposed.
pub(crate) struct Lease(Wire, u64);

impl Lease {
    pub fn withdraw(&self) -> bool {
        let exposed = &mut self.0.state().exposed;
        exposed.get(&self.1).is_some_and(|(_, taken)| !taken) && exposed.remove(&self.1).is_some()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.state().exposed.remove(&self.1);
    }
}

struct Link {
    wire: Wire,
    side: usize,
    lane: LaneId,
    gathered: Vec<Record>,
    congested: bool,
    /// Body bytes that must come before any frame.
    owed: usize,
    awaited: bool,
}

struct Transfer {
    id: FetchId,
    wire: Wire,
    key: u64,
    buffer: Buffer,
}

#[derive(Default)]
pub(crate) struct Simulated {
    links: Slab<Link>,
    transfers: Vec<Transfer>,
}

impl Simulated {
    pub fn is_empty(&self) -> bool {
        self.links.is_empty() && self.transfers.is_empty()
    }

    /// Does some of what is due. Returns whether anything was due.
    pub fn poll(&mut self, receiver: &mut impl Receiver) -> bool {
        let mut due = !self.transfers.is_empty();
        for transfer in self.transfers.extract_if(.., |transfer| transfer.wire.state().dice.one_in(2)) {
            let Transfer { id, wire, key, mut buffer } = transfer;
            let mut state = wire.state();
            let State { dice, exposed, .. } = &mut *state;
            let bytes = exposed.get(&key).and_then(|(bytes, _)| bytes.as_slice());
            let bytes = bytes.filter(|bytes| bytes.len() <= buffer.len() && !dice.one_in(8));
            let copied = bytes.is_some_and(|bytes| buffer.copy_in(0, bytes).is_ok());
            drop(state);
            receiver.fetched(id, buffer, if copied { Fetched::Done } else { Fetched::Failed });
        }
        for (_, link) in &mut self.links {
            due |= link.write(receiver) | link.read(receiver);
        }
        due
    }
}

impl Transport for Simulated {
    type NewLink = NewLink;

    fn adopt(&mut self, (wire, side): NewLink, lane: LaneId) -> Result<usize> {
        let link = Link { wire, side, lane, gathered: Vec::new(), congested: false, owed: 0, awaited: false };
        Ok(self.links.insert(link))
    }

    fn close(&mut self, index: usize, _: Option<&dyn Linger>) {
        let link = self.links.remove(index);
        link.wire.state().hung_up[link.side] = true;
    }

    fn send(
        &mut self,
        index: usize,
        kind: u8,
        length: usize,
        timing: Timing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent {
        self.links[index].send(kind, length, timing, fill)
    }

    fn try_send_inline(
        &mut self,
        index: usize,
        kind: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        self.links[index].send(kind, length, Timing::Free, fill) == Sent::Gone
    }

    fn send_body(&mut self, index: usize, bytes: &[u8]) -> usize {
        let link = &mut self.links[index];
        assert!(!bytes.is_empty());
        if link.blocks() {
            link.awaited = true;
            return 0;
        }
        let count = link.wire.state().dice.up_to(bytes.len());
        link.owed = link.owed.saturating_sub(count);
        if count < bytes.len() && link.wire.state().dice.one_in(4) {
            (link.owed, link.congested, link.awaited) = (bytes.len() - count, true, true);
        }
        link.take((BODY, bytes[..count].to_vec()), true);
        count
    }

    fn is_gathering(&self, index: usize) -> bool {
        !self.links[index].gathered.is_empty()
    }

    fn undelivered(&self, index: usize) -> usize {
        let link = &self.links[index];
        let state = link.wire.state();
        link.gathered.len() + state.under_way[link.side].len() + state.lost[link.side].len()
    }

    fn has_delivered_data(&self, index: usize) -> bool {
        let Link { wire, side, gathered, .. } = &self.links[index];
        let state = wire.state();
        !gathered
            .iter()
            .chain(&state.under_way[*side])
            .chain(&state.lost[*side])
            .any(|(kind, _)| carries_data(*kind))
    }

    fn has_hung_up(&self, index: usize) -> bool {
        let link = &self.links[index];
        link.wire.state().hung_up[1 - link.side]
    }

    fn rate(&self, index: usize) -> Option<u64> {
        Some(self.links[index].wire.state().threshold as u64)
    }

    fn rendezvous_threshold(&self, index: usize, _: bool) -> usize {
        self.links[index].wire.state().threshold
    }

    #[expect(unsafe_code, reason = "reads the sender's buffer as late as a real link would")]
    fn expose(&mut self, index: usize, bytes: &[u8]) -> Option<(Exposure, Exposed)> {
        let wire = &self.links[index].wire;
        let mut state = Some(wire.state()).filter(|state| state.fetches)?;
        let key = state.dice.word();
        // SAFETY: the lease removes this, and is dropped before the bytes are.
        state.exposed.insert(key, (unsafe { Buffer::flat(bytes.as_ptr(), bytes.len()) }, false));
        Some((Exposure { key, address: 0 }, Exposed::Simulated(Lease(wire.clone(), key))))
    }

    fn fetch(&mut self, index: usize, id: FetchId, exposure: Exposure, _: usize, buffer: Buffer) -> Fetch {
        let wire = &self.links[index].wire;
        let mut state = wire.state();
        if buffer.as_slice().is_none() || state.dice.one_in(8) {
            return Fetch::Over(buffer, Fetched::Failed);
        }
        let Some((_, taken @ false)) = state.exposed.get_mut(&exposure.key) else {
            return Fetch::Over(buffer, Fetched::Withdrawn);
        };
        *taken = true;
        self.transfers.push(Transfer { id, wire: wire.clone(), key: exposure.key, buffer });
        Fetch::Started
    }

    fn poll_io(&mut self, receiver: &mut impl Receiver, _: bool) -> bool {
        self.poll(receiver)
    }

    /// A wire has no descriptor, so a worker with such links never sleeps.
    fn has_work(&self) -> bool {
        !self.is_empty()
    }

    fn prepare_to_sleep(&mut self, _: &mut impl Receiver) {}
}

impl Link {
    fn send(&mut self, kind: u8, length: usize, timing: Timing, fill: impl FnOnce(&mut [u8])) -> Sent {
        assert!(kind < BODY && length <= LARGEST_FRAME);
        if timing == Timing::Free {
            // As with a ring, a refusal changes nothing, and no writable event follows.
            if self.congested || self.owed > 0 || self.rolls_a_block() {
                return Sent::Blocked;
            }
        } else if self.blocks() || self.owed > 0 {
            self.awaited = true;
            return Sent::Blocked;
        }
        let mut frame = vec![0xaa; length];
        fill(&mut frame);
        self.take((kind, frame), matches!(timing, Timing::Soon | Timing::WithBody))
    }

    fn rolls_a_block(&self) -> bool {
        let State { dice, blocking, .. } = &mut *self.wire.state();
        dice.one_in(*blocking)
    }

    fn blocks(&mut self) -> bool {
        self.congested |= self.rolls_a_block();
        self.congested
    }

    fn take(&mut self, record: Record, may_gather: bool) -> Sent {
        self.gathered.push(record);
        let gathering = self.wire.state().gathering;
        if may_gather && self.wire.state().dice.one_in(gathering) {
            self.awaited = true;
            return Sent::Gathered;
        }
        self.flush();
        Sent::Gone
    }

    fn flush(&mut self) {
        let state = &mut *self.wire.state();
        if state.cut.is_some() {
            return state.lost[self.side].append(&mut self.gathered);
        }
        for record in self.gathered.drain(..) {
            if record.0 != BODY {
                state.history.truncate(15);
                state.history.push_front(record.clone());
            }
            state.under_way[self.side].push_back(record);
        }
    }

    fn write(&mut self, receiver: &mut impl Receiver) -> bool {
        let due = self.awaited;
        if due && !self.wire.state().dice.one_in(3) {
            self.flush();
            (self.congested, self.awaited) = (false, false);
            receiver.writable(self.lane);
        }
        due
    }

    fn read(&mut self, receiver: &mut impl Receiver) -> bool {
        // The receiver may drop a lease, so it runs with the wire unlocked.
        let (mut state, from) = (self.wire.state(), 1 - self.side);
        let (mut records, mut dice) =
            (std::mem::take(&mut state.under_way[from]), Dice::seeded(state.dice.word()));
        let end = state.cut.clone().or_else(|| state.hung_up[from].then(peer_lost));
        drop(state);
        let due = !records.is_empty() || end.is_some();
        for _ in 0..dice.pick(&[0, 1, 3, 50]) {
            match records.pop_front() {
                Some((BODY, mut bytes)) => {
                    bytes
                        .drain(..self.read_body(&bytes[..dice.up_to(bytes.len())], dice.one_in(2), receiver));
                    if !bytes.is_empty() {
                        records.push_front((BODY, bytes));
                    }
                }
                Some((kind, bytes)) => receiver.frame(self.lane, kind, &bytes),
                None => end.iter().for_each(|error| receiver.closed(self.lane, error.clone())),
            }
        }
        self.wire.state().under_way[from] = records;
        due
    }

    /// Delivers at least one of the bytes, and returns how many.
    fn read_body(&self, bytes: &[u8], in_place: bool, receiver: &mut impl Receiver) -> usize {
        let mut count = 0;
        if in_place {
            receiver.place(self.lane, &mut |room| {
                count = room.len().min(bytes.len());
                room[..count].copy_from_slice(&bytes[..count]);
                count
            });
        }
        if count > 0 {
            return count;
        }
        receiver.body(self.lane, bytes);
        bytes.len()
    }
}
