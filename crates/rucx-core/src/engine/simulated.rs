//! What a simulation does to an engine in place of the service thread and the clock.

use super::Engine;
use crate::Error;
use crate::buffer::EndpointId;
use crate::proto::{Origin, Protocol, Role};
use crate::testing::link::Wire;
use crate::transport::{LaneId, NewLink};

impl Engine {
    /// An endpoint of the caller's that has no link yet.
    pub(crate) fn simulate_endpoint(&mut self, through_listener: bool) -> EndpointId {
        let origin = if through_listener { Origin::Server } else { Origin::Address };
        self.protocol.add_endpoint("the simulated peer".to_owned(), Role::program(origin, true))
    }

    /// Whether the endpoint could use a link.
    pub(crate) fn is_alive(&self, id: EndpointId) -> bool {
        self.protocol.endpoints.get(id).is_some_and(|endpoint| !endpoint.state.is_failed())
    }

    pub(crate) fn simulate_link(&mut self, lane: LaneId, wire: Wire, side: usize, failover: bool) {
        let link = self.transports.adopt(NewLink::Simulated((wire, side)), lane).unwrap();
        let endpoint = &mut self.protocol.endpoints[lane.endpoint];
        endpoint.attach(lane.index.into(), link, failover, 0, &mut self.transports);
        self.protocol.schedule(lane.endpoint);
        self.advance();
    }

    pub(crate) fn simulate_failure(&mut self, id: EndpointId, error: &Error) {
        self.protocol.fail(id, error);
        self.advance();
    }

    /// Makes progress at a given millisecond. Returns whether more could come of doing so again.
    pub(crate) fn simulate_turn(&mut self, now: u64) -> bool {
        assert!(!self.protocol.has_scheduled(), "a call left an endpoint scheduled");
        let due = self.transports.simulated.poll(&mut self.protocol);
        // Far ahead of the real clock, which some calls read, so that its ticks change nothing.
        let now = now + (1 << 50);
        self.protocol.tick(now);
        self.advance();
        self.protocol.poll(&mut self.transports, std::time::Duration::from_millis(now));
        self.advance();
        due
    }

    /// Ends a round of the fast paths, which leave the endpoints that they have scheduled to their caller.
    pub(crate) fn simulate_return(&mut self) {
        self.advance();
    }

    pub(crate) fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    pub(crate) fn has_simulated_links(&self) -> bool {
        !self.transports.simulated.is_empty()
    }
}

#[cfg(test)]
impl Engine {
    pub(crate) fn adopt_without_handshake(
        &mut self,
        link: NewLink,
    ) -> (EndpointId, crate::transport::LinkId) {
        let endpoint = self.simulate_endpoint(false);
        let link = self.transports.adopt(link, LaneId { endpoint, index: 0 }).unwrap();
        self.protocol.endpoints[endpoint].attach(0, link, false, 0, &mut self.transports);
        self.protocol.schedule(endpoint);
        self.advance();
        (endpoint, link)
    }

    pub(crate) fn transports(&mut self) -> &mut crate::transport::Transports {
        &mut self.transports
    }
}
