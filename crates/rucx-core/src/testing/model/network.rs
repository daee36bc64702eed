//! The model's connections: how they get links, lose them, and end.

use super::World;
use super::accesses::Remote;
use super::operations::What;
use super::streams::Reader;
use crate::EndpointId;
use crate::testing::link::Wire;
use crate::transport::{LaneId, peer_lost};
use crate::{Error, ErrorKind};

pub(super) struct End {
    pub worker: usize,
    pub id: EndpointId,
    /// The caller has closed or aborted it.
    pub closed: bool,
    failed: bool,
    pub reader: Reader,
    /// The peer's memory.
    pub remote: Remote,
}

pub(super) struct Connection {
    pub through_listener: bool,
    /// Something has happened that may lose data.
    pub faulty: bool,
    pub was_cut: bool,
    pub lanes: Vec<Lane>,
}

pub(super) struct Lane {
    pub wire: Wire,
    /// Which sides have yet to be given the wire.
    waiting: [bool; 2],
}

impl World {
    pub(super) fn connect(&mut self, workers: [usize; 2]) {
        let through_listener = self.dice.one_in(2);
        for worker in workers {
            let engine = &mut self.workers[worker];
            let (id, remote) =
                (engine.simulate_endpoint(through_listener), Remote::new(engine.context(), self.largest));
            self.ends.push(End {
                worker,
                id,
                closed: false,
                failed: false,
                reader: Reader::default(),
                remote,
            });
        }
        let lanes = vec![self.new_lane()];
        self.connections.push(Connection {
            through_listener,
            faulty: self.is_forged(self.ends.len() - 1),
            was_cut: false,
            lanes,
        });
    }

    fn new_lane(&mut self) -> Lane {
        Lane { wire: Wire::new(self.dice.below(1 << 16) as u64), waiting: [true; 2] }
    }

    pub(super) fn add_rail(&mut self, connection: usize) {
        let lanes = &self.connections[connection].lanes;
        if lanes.len() < if self.hazards.failover { 3 } else { 5 }
            && lanes[0].waiting == [false; 2]
            && self.dice.one_in(2)
        {
            let lane = self.new_lane();
            self.connections[connection].lanes.push(lane);
        }
    }

    /// Outside failover mode, this loses nothing either.
    pub(super) fn cut_rail(&mut self, connection: usize) {
        let lanes = &self.connections[connection].lanes;
        if let Some(rail) = lanes.get(1 + self.dice.below(4)).filter(|_| !self.hazards.failover) {
            rail.wire.cut(Error::new(
                self.dice.pick(&[ErrorKind::PeerLost, ErrorKind::TimedOut]),
                "the rail was cut",
            ));
        }
    }

    pub(super) fn cut(&mut self, connection: usize) {
        let Connection { lanes, faulty, was_cut, .. } = &mut self.connections[connection];
        let (lane, kind) =
            (self.dice.below(lanes.len()), self.dice.pick(&[ErrorKind::PeerLost, ErrorKind::TimedOut]));
        tracing::trace!("cut lane {lane} of connection {connection}");
        lanes[lane].wire.cut(Error::new(kind, "the link was cut"));
        *was_cut = true;
        *faulty |= !self.hazards.failover;
    }

    /// Does for one end what the service thread would. Returns whether there was anything to do.
    pub(super) fn tend_links(&mut self, end: usize) -> bool {
        let (side, endpoint, failover) = (end % 2, self.ends[end].id, self.hazards.failover);
        let mut acted = false;
        for index in 0..self.connections[end / 2].lanes.len() {
            let [alive, peer_alive] =
                [end, end ^ 1].map(|end| self.workers[self.ends[end].worker].is_alive(self.ends[end].id));
            let Lane { wire, waiting } = &mut self.connections[end / 2].lanes[index];
            let (wire, waiting) = (wire.clone(), std::mem::take(&mut waiting[side]));
            let lost = failover && alive && wire.state().hung_up[side];
            acted |= waiting || lost;
            if waiting && alive {
                tracing::trace!("gave end {end} lane {index}");
                self.engine(end).simulate_link(LaneId { endpoint, index: index as u8 }, wire, side, failover);
            } else if waiting {
                wire.state().hung_up[side] = true;
            } else if lost && peer_alive {
                self.connections[end / 2].lanes[index] = self.new_lane();
            } else if lost {
                // Looking for another link takes long enough for the other lanes to deliver.
                let lanes = &self.connections[end / 2].lanes;
                if lanes.iter().all(|lane| lane.wire.state().hung_up[side]) {
                    self.engine(end).simulate_failure(endpoint, &peer_lost());
                }
            }
        }
        acted
    }

    pub(super) fn close(&mut self, end: usize) {
        self.ends[end].closed = true;
        let index = self.record(end, What::Close, 0, None);
        self.start(index, |engine, id, _, token| engine.close(id, token));
    }

    pub(super) fn abort(&mut self, end: usize) {
        tracing::trace!("aborted end {end}");
        let id = self.ends[end].id;
        (self.ends[end].closed, self.connections[end / 2].faulty) = (true, true);
        self.engine(end).abort(id);
    }

    pub(super) fn end_of(&self, worker: usize, id: EndpointId) -> usize {
        self.ends.iter().position(|end| end.worker == worker && end.id == id).expect("a known endpoint")
    }

    pub(super) fn handle_failure(&mut self, worker: usize, id: EndpointId, error: &Error) {
        let end = self.end_of(worker, id);
        tracing::trace!("end {end} failed: {error}");
        assert!(!std::mem::replace(&mut self.ends[end].failed, true), "end {end} failed twice");
        assert!(!self.is_welcome(end), "end {end} failed for no reason: {error}");
        let forged = self.is_forged(end);
        assert!(forged || error.kind() != ErrorKind::Protocol, "end {end}: {error}");
    }

    /// Whether the peer is bound to take all that this end sends.
    pub(super) fn is_welcome(&self, end: usize) -> bool {
        let connection = &self.connections[end / 2];
        !(connection.faulty || connection.through_listener && self.ends[end ^ 1].closed)
    }
}
