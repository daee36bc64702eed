//! Which of a worker's endpoints and which of a peer's are one connection, in bounded memory.
//!
//! Each side counts its connections to the other, and those with equal numbers are a pair. A worker forgets its count
//! for a peer when many others have come since their last endpoint. So each count has an *epoch*: how many counts its
//! worker had forgotten when it began. When the two sides first hear of each other's epochs, and either is not 0, both
//! number from their next connection on. An *ordinal* is this side's own name for a connection, and never changes.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use rangemap::RangeSet;

/// How many peers are remembered after their last endpoint has gone.
const MOST_RETIRED: usize = 1024;
/// A peer cannot name an ordinal from here on, so counting on from one of its numbers does not overflow.
const TOO_HIGH: u64 = 1 << 62;
/// On the wire, in place of a number or an epoch.
const NONE: u64 = u64::MAX;

/// How a dialler names a pair.
#[derive(Clone, Copy, Default)]
pub(super) struct Numbering {
    pub number: u64,
    pub dialler_epoch: u64,
    /// The other side's epoch, as far as the dialler knows it.
    pub called_epoch: u64,
}

/// Why a dialler's number names no connection.
#[derive(Debug, PartialEq)]
pub(super) enum Mismatch {
    /// The dialler must hear of this epoch of ours first.
    Renumber(u64),
    /// The number is from before one side forgot the other.
    Over,
}

/// Keeps a count from being forgotten while a connection is on its way to having an endpoint.
#[derive(Clone, Default)]
pub(crate) struct Hold(Arc<()>);

#[derive(Default)]
pub(super) struct Pairs {
    counts: HashMap<u64, Count>,
    /// Every peer without an endpoint, oldest first, and some that have one again.
    retired: VecDeque<u64>,
    forgotten: u64,
}

#[derive(Default)]
struct Count {
    epoch: u64,
    peer_epoch: Option<u64>,
    /// The ordinal whose number is 0.
    base: u64,
    /// One more than the highest ordinal that has had a link.
    linked_end: u64,
    /// Those that have been given a link, or given up.
    settled: RangeSet<u64>,
    /// Those that the caller has had, or that ended before it asked.
    used: RangeSet<u64>,
    endpoints: usize,
    hold: Hold,
    is_retired: bool,
}

fn first_absent(set: &RangeSet<u64>, from: u64) -> u64 {
    set.get(&from).map_or(from, |run| run.end)
}

impl Count {
    fn learn(&mut self, peer_epoch: u64) {
        if self.peer_epoch >= Some(peer_epoch) {
            return;
        }
        self.peer_epoch = Some(peer_epoch);
        self.base = first_absent(&self.settled, self.linked_end);
        // The peer will never come for these. One that has a link may still hold bytes for the caller.
        self.used.extend(self.settled.gaps(&(0..self.base)));
    }
}

impl Pairs {
    fn count(&mut self, peer: u64) -> &mut Count {
        if !self.counts.contains_key(&peer) {
            self.retire(peer);
        }
        let epoch = self.forgotten;
        self.counts.entry(peer).or_insert_with(|| Count {
            epoch,
            // Two workers that have never forgotten anybody agree without a word.
            peer_epoch: (epoch == 0).then_some(0),
            is_retired: true,
            ..Count::default()
        })
    }

    fn retire(&mut self, peer: u64) {
        for _ in MOST_RETIRED..=self.retired.len() {
            let Some(oldest) = self.retired.pop_front() else { break };
            let Some(count) = self.counts.get_mut(&oldest) else { continue };
            if count.endpoints > 0 {
                count.is_retired = false;
            } else if Arc::strong_count(&count.hold.0) > 1 {
                self.retired.push_back(oldest);
            } else {
                self.counts.remove(&oldest);
                self.forgotten += 1;
            }
        }
        self.retired.push_back(peer);
    }

    /// The ordinal of the caller's next endpoint to `peer`.
    pub fn next(&mut self, peer: u64) -> (u64, Hold) {
        let count = self.count(peer);
        let ordinal = first_absent(&count.used, 0);
        count.used.insert(ordinal..ordinal + 1);
        (ordinal, count.hold.clone())
    }

    /// What to dial the connection with.
    pub fn numbering(&mut self, peer: u64, ordinal: u64) -> Numbering {
        let count = self.count(peer);
        Numbering {
            number: ordinal.checked_sub(count.base).unwrap_or(NONE),
            dialler_epoch: count.epoch,
            called_epoch: count.peer_epoch.unwrap_or(NONE),
        }
    }

    /// Takes note of a peer's epoch.
    pub fn learn(&mut self, peer: u64, epoch: u64) {
        self.count(peer).learn(epoch);
    }

    /// The ordinal of the connection that `peer` dials.
    pub fn resolve(&mut self, peer: u64, numbering: Numbering) -> Result<(u64, Hold), Mismatch> {
        let count = self.count(peer);
        count.learn(numbering.dialler_epoch);
        if numbering.called_epoch != count.epoch {
            return Err(Mismatch::Renumber(count.epoch));
        }
        let ordinal = count.base.saturating_add(numbering.number);
        if count.peer_epoch != Some(numbering.dialler_epoch) || ordinal >= TOO_HIGH {
            return Err(Mismatch::Over);
        }
        Ok((ordinal, count.hold.clone()))
    }

    /// Notes that a connection has a link, or will get none. Returns false if that was settled before.
    pub fn settle(&mut self, peer: u64, ordinal: u64, has_link: bool) -> bool {
        let count = self.count(peer);
        if has_link {
            count.linked_end = count.linked_end.max(ordinal + 1);
        }
        let is_first = !count.settled.contains(&ordinal);
        count.settled.insert(ordinal..ordinal + 1);
        is_first
    }

    pub fn is_settled(&self, peer: u64, ordinal: u64) -> bool {
        self.counts.get(&peer).is_some_and(|count| count.settled.contains(&ordinal))
    }

    /// Notes a new endpoint to `peer`.
    pub fn enter(&mut self, peer: u64) {
        self.count(peer).endpoints += 1;
    }

    /// Undoes [`Pairs::enter`].
    pub fn leave(&mut self, peer: u64, ordinal: u64) {
        let Some(count) = self.counts.get_mut(&peer) else { return };
        count.used.insert(ordinal..ordinal + 1);
        count.endpoints -= 1;
        if count.endpoints == 0 && !std::mem::replace(&mut count.is_retired, true) {
            self.retire(peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{MOST_RETIRED, Mismatch, Numbering, Pairs};

    /// Two workers, each of which knows the other by its index.
    #[derive(Default)]
    struct Workers {
        sides: [Pairs; 2],
        strangers: u64,
    }

    impl Workers {
        fn create(&mut self, side: usize) -> u64 {
            let (pairs, peer) = (&mut self.sides[side], 1 - side as u64);
            let (ordinal, _hold) = pairs.next(peer);
            pairs.enter(peer);
            ordinal
        }

        fn close(&mut self, side: usize, ordinal: u64) {
            self.sides[side].settle(1 - side as u64, ordinal, false);
            self.sides[side].leave(1 - side as u64, ordinal);
        }

        fn numbering(&mut self, side: usize, ordinal: u64) -> Numbering {
            self.sides[side].numbering(1 - side as u64, ordinal)
        }

        /// Plays a dial that began with `numbering`, and returns the other side's ordinal.
        fn dial(&mut self, side: usize, ordinal: u64, mut numbering: Numbering) -> u64 {
            if let Err(Mismatch::Renumber(epoch)) = self.sides[1 - side].resolve(side as u64, numbering) {
                self.sides[side].learn(1 - side as u64, epoch);
                numbering = self.numbering(side, ordinal);
            }
            let (theirs, _) = self.sides[1 - side].resolve(side as u64, numbering).unwrap();
            self.sides[side].settle(1 - side as u64, ordinal, true);
            self.sides[1 - side].settle(side as u64, theirs, true);
            theirs
        }

        fn serve_strangers(&mut self, side: usize) {
            for _ in 0..=MOST_RETIRED {
                self.strangers += 1;
                let _ = self.sides[side].resolve(1 + self.strangers, Numbering::default());
            }
        }
    }

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Strangers,
        /// Both make this many endpoints before either has heard from the other.
        AtOnce(usize),
        /// One side's dial arrives before the other has its endpoint.
        InTurn,
        /// The other side never asks for its endpoint.
        Alone,
        /// Both close before any dial has arrived.
        Unlinked,
    }

    fn steps() -> impl Strategy<Value = Vec<(Step, usize)>> {
        let simple = prop::sample::select(vec![Step::Strangers, Step::InTurn, Step::Alone, Step::Unlinked]);
        prop::collection::vec(
            (prop_oneof![4 => simple, 1 => (1..4usize).prop_map(Step::AtOnce)], 0..2usize),
            0..12,
        )
    }

    proptest! {
        #[test]
        fn endpoints_pair_up_whoever_has_forgotten(steps in steps()) {
            let mut workers = Workers::default();
            for (step, side) in steps {
                let other = 1 - side;
                match step {
                    Step::Strangers => workers.serve_strangers(side),
                    Step::AtOnce(count) => {
                        let pairs: Vec<_> = (0..count).map(|_| (workers.create(side), workers.create(other))).collect();
                        let hellos: Vec<_> = (pairs.iter())
                            .map(|&(ours, theirs)| (workers.numbering(side, ours), workers.numbering(other, theirs)))
                            .collect();
                        for (&(ours, theirs), hellos) in pairs.iter().zip(hellos).rev() {
                            prop_assert_eq!(workers.dial(side, ours, hellos.0), theirs);
                            prop_assert_eq!(workers.dial(other, theirs, hellos.1), ours);
                            workers.close(side, ours);
                            workers.close(other, theirs);
                        }
                    }
                    Step::InTurn | Step::Alone => {
                        let ours = workers.create(side);
                        let hello = workers.numbering(side, ours);
                        let theirs = workers.dial(side, ours, hello);
                        match step {
                            Step::InTurn => prop_assert_eq!(workers.create(other), theirs),
                            _ => workers.sides[other].enter(side as u64),
                        }
                        workers.close(side, ours);
                        workers.close(other, theirs);
                    }
                    Step::Unlinked => for side in [side, other] {
                        let ordinal = workers.create(side);
                        workers.close(side, ordinal);
                    },
                }
                prop_assert!(workers.sides.iter().all(|pairs| pairs.counts.len() <= MOST_RETIRED + 1));
            }
        }
    }

    #[test]
    fn a_peer_is_not_forgotten_during_its_handshake() {
        let mut workers = Workers::default();
        let (ordinal, _hold) = workers.sides[0].resolve(1, Numbering::default()).unwrap();
        workers.sides[0].settle(1, ordinal, true);
        workers.serve_strangers(0);
        assert!(workers.sides[0].is_settled(1, ordinal));
    }

    #[test]
    fn a_late_dial_from_a_forgotten_count_names_no_connection() {
        let mut pairs = Pairs::default();
        assert!(pairs.resolve(1, Numbering { dialler_epoch: 5, ..Numbering::default() }).is_ok());
        assert_eq!(pairs.resolve(1, Numbering::default()).err(), Some(Mismatch::Over));
    }
}
