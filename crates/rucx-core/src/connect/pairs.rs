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
const MAX_RETIRED: usize = 1024;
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
    pub acceptor_epoch: u64,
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
pub(crate) struct PairGuard(Arc<()>);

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
    decided: RangeSet<u64>,
    /// Those that the caller has had, or that ended before it asked.
    used: RangeSet<u64>,
    endpoints: usize,
    guard: PairGuard,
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
        self.base = first_absent(&self.decided, self.linked_end);
        // The peer will never come for these. One that has a link may still hold bytes for the caller.
        self.used.extend(self.decided.gaps(&(0..self.base)));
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
            // Two workers that have never forgotten anybody agree without an exchange of epochs.
            peer_epoch: (epoch == 0).then_some(0),
            is_retired: true,
            ..Count::default()
        })
    }

    /// Queues `peer` to be forgotten, and forgets the oldest idle peers beyond the limit.
    fn retire(&mut self, peer: u64) {
        for _ in MAX_RETIRED..=self.retired.len() {
            let Some(oldest) = self.retired.pop_front() else { break };
            let Some(count) = self.counts.get_mut(&oldest) else { continue };
            if count.endpoints > 0 {
                count.is_retired = false;
            } else if Arc::strong_count(&count.guard.0) > 1 {
                // A handshake is in progress.
                self.retired.push_back(oldest);
            } else {
                self.counts.remove(&oldest);
                self.forgotten += 1;
            }
        }
        self.retired.push_back(peer);
    }

    /// The ordinal of the caller's next endpoint to `peer`.
    pub fn next(&mut self, peer: u64) -> (u64, PairGuard) {
        let count = self.count(peer);
        let ordinal = first_absent(&count.used, 0);
        count.used.insert(ordinal..ordinal + 1);
        (ordinal, count.guard.clone())
    }

    /// What to dial the connection with.
    pub fn numbering(&mut self, peer: u64, ordinal: u64) -> Numbering {
        let count = self.count(peer);
        Numbering {
            number: ordinal.checked_sub(count.base).unwrap_or(NONE),
            dialler_epoch: count.epoch,
            acceptor_epoch: count.peer_epoch.unwrap_or(NONE),
        }
    }

    /// Takes note of a peer's epoch.
    pub fn learn(&mut self, peer: u64, epoch: u64) {
        self.count(peer).learn(epoch);
    }

    /// The ordinal of the connection that `peer` dials.
    pub fn resolve(&mut self, peer: u64, numbering: Numbering) -> Result<(u64, PairGuard), Mismatch> {
        let count = self.count(peer);
        count.learn(numbering.dialler_epoch);
        if numbering.acceptor_epoch != count.epoch {
            return Err(Mismatch::Renumber(count.epoch));
        }
        let ordinal = count.base.saturating_add(numbering.number);
        if count.peer_epoch != Some(numbering.dialler_epoch) || ordinal >= TOO_HIGH {
            return Err(Mismatch::Over);
        }
        Ok((ordinal, count.guard.clone()))
    }

    /// Notes that a connection has a link, or will get none. Returns false if that was decided before.
    pub fn decide(&mut self, peer: u64, ordinal: u64, has_link: bool) -> bool {
        let count = self.count(peer);
        if has_link {
            count.linked_end = count.linked_end.max(ordinal + 1);
        }
        let is_first = !count.decided.contains(&ordinal);
        count.decided.insert(ordinal..ordinal + 1);
        is_first
    }

    pub fn is_decided(&self, peer: u64, ordinal: u64) -> bool {
        self.counts.get(&peer).is_some_and(|count| count.decided.contains(&ordinal))
    }

    /// Notes a new endpoint to `peer`.
    pub fn add_endpoint(&mut self, peer: u64) {
        self.count(peer).endpoints += 1;
    }

    /// Undoes [`Pairs::add_endpoint`].
    pub fn remove_endpoint(&mut self, peer: u64, ordinal: u64) {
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

    use super::{MAX_RETIRED, Mismatch, Numbering, Pairs};

    /// Two workers, each of which knows the other by its index.
    #[derive(Default)]
    struct Workers {
        sides: [Pairs; 2],
        other_peers: u64,
    }

    impl Workers {
        fn create(&mut self, side: usize) -> u64 {
            let (pairs, peer) = (&mut self.sides[side], 1 - side as u64);
            let (ordinal, _guard) = pairs.next(peer);
            pairs.add_endpoint(peer);
            ordinal
        }

        fn close(&mut self, side: usize, ordinal: u64) {
            self.sides[side].decide(1 - side as u64, ordinal, false);
            self.sides[side].remove_endpoint(1 - side as u64, ordinal);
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
            self.sides[side].decide(1 - side as u64, ordinal, true);
            self.sides[1 - side].decide(side as u64, theirs, true);
            theirs
        }

        fn serve_other_peers(&mut self, side: usize) {
            for _ in 0..=MAX_RETIRED {
                self.other_peers += 1;
                let _ = self.sides[side].resolve(1 + self.other_peers, Numbering::default());
            }
        }
    }

    #[derive(Clone, Copy, Debug)]
    enum Step {
        OtherPeers,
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
        let simple = prop::sample::select(vec![Step::OtherPeers, Step::InTurn, Step::Alone, Step::Unlinked]);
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
                    Step::OtherPeers => workers.serve_other_peers(side),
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
                            _ => workers.sides[other].add_endpoint(side as u64),
                        }
                        workers.close(side, ours);
                        workers.close(other, theirs);
                    }
                    Step::Unlinked => for side in [side, other] {
                        let ordinal = workers.create(side);
                        workers.close(side, ordinal);
                    },
                }
                prop_assert!(workers.sides.iter().all(|pairs| pairs.counts.len() <= MAX_RETIRED + 1));
            }
        }
    }

    #[test]
    fn a_peer_is_not_forgotten_during_its_handshake() {
        let mut workers = Workers::default();
        let (ordinal, _guard) = workers.sides[0].resolve(1, Numbering::default()).unwrap();
        workers.sides[0].decide(1, ordinal, true);
        workers.serve_other_peers(0);
        assert!(workers.sides[0].is_decided(1, ordinal));
    }

    #[test]
    fn a_late_dial_from_a_forgotten_count_names_no_connection() {
        let mut pairs = Pairs::default();
        assert!(pairs.resolve(1, Numbering { dialler_epoch: 5, ..Numbering::default() }).is_ok());
        assert_eq!(pairs.resolve(1, Numbering::default()).err(), Some(Mismatch::Over));
    }
}
