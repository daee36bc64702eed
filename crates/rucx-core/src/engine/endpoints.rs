//! The calls that make, describe and end endpoints and listeners.

use std::net::SocketAddr;

use super::Engine;
use super::connections::Connection;
use crate::buffer::{EndpointId, Started, Token};
use crate::connect::{Client, ConnectionRequest, Destination, ErrorHandling, ListenerId, Path};
use crate::proto::{Counters, Origin, Owner, RendezvousPolicy, Role, Selector};
use crate::sys::random_id;
use crate::transport::LaneId;
use crate::{Error, Result};

/// What an endpoint is made with.
#[derive(Clone, Copy, Debug)]
pub struct EndpointOptions {
    /// The default time-outs do not apply.
    pub is_patient: bool,
    /// A flush waits for the connection, and reports its failure even if nothing was lost by that.
    pub watched: bool,
    /// Survive the loss of a link.
    pub failover: bool,
    /// An endpoint to this very worker is paired with the next such one, and not with itself.
    pub no_loopback: bool,
    /// A number for a listener to see.
    pub client_id: Option<u64>,
    /// The socket address to dial a listener from.
    pub local: Option<SocketAddr>,
}

impl Default for EndpointOptions {
    fn default() -> Self {
        Self {
            is_patient: false,
            watched: true,
            failover: false,
            no_loopback: false,
            client_id: None,
            local: None,
        }
    }
}

impl EndpointOptions {
    fn handling(&self) -> ErrorHandling {
        ErrorHandling { watched: !self.is_patient, failover: self.failover }
    }
}

/// The state of an endpoint.
#[derive(Clone, Debug)]
pub struct EndpointInfo {
    /// It has, or has had, a path to its peer.
    pub connected: bool,
    /// Why it has ended.
    pub failure: Option<Error>,
    /// This side's socket address, for an endpoint through a listener.
    pub local: Option<SocketAddr>,
    /// The peer's socket address, likewise.
    pub remote: Option<SocketAddr>,
    /// The paths in use, main one first, and then those that were passed over.
    pub paths: Vec<Path>,
    /// What has gone through it.
    pub counters: Counters,
}

/// Making endpoints.
impl Engine {
    /// Makes an endpoint, which can be used at once. This never waits for the peer.
    pub fn connect(&mut self, to: Destination, options: EndpointOptions) -> Result<EndpointId> {
        self.watches_peers |= options.watched;
        let id = match to {
            Destination::Worker(address) if address.worker_id() == self.id() => self.connect_to_self(options),
            Destination::Worker(address) => {
                self.read_mailbox();
                self.advance();
                self.connections.pair(
                    &mut self.protocol,
                    &self.transports,
                    address,
                    options.handling(),
                    options.watched,
                )
            }
            Destination::Socket(socket) => self.connect_to_listener(socket.to_string(), to, options),
            Destination::Host(ref name) => self.connect_to_listener(name.clone(), to, options),
        };
        self.finish_call();
        id.inspect(|&id| {
            if self.protocol.endpoints.get(id).is_some_and(|endpoint| !endpoint.rndv.loops_back) {
                self.start_background_progress();
            }
        })
    }

    fn connect_to_listener(
        &mut self,
        name: String,
        to: Destination,
        options: EndpointOptions,
    ) -> Result<EndpointId> {
        let (EndpointOptions { client_id, local: from, watched, .. }, id) = (options, random_id()?);
        let remote = if let Destination::Socket(remote) = to { Some(remote) } else { None };
        let client = Client { to, from, id, client_id };
        let mut connection = Connection::new(
            client.key(),
            options.handling(),
            self.connections.connector.request(client, options.handling())?,
        );
        connection.remote = remote;
        Ok(self.connections.add(
            &mut self.protocol,
            format!("server {name}"),
            Role::program(Origin::Client, watched),
            connection,
        ))
    }

    fn connect_to_self(&mut self, options: EndpointOptions) -> Result<EndpointId> {
        if let Some(id) = self.other_end.take_if(|_| options.no_loopback)
            && self.protocol.endpoints.get(id).is_some_and(|endpoint| endpoint.role.is_peers())
        {
            self.protocol.hand_over(id, options.watched);
            return Ok(id);
        }
        let mut add = |role| {
            self.connections.add(
                &mut self.protocol,
                "this worker".to_owned(),
                role,
                Connection::within_worker(),
            )
        };
        let first = add(Role::program(Origin::Address, options.watched));
        let second = if options.no_loopback {
            *self.other_end.insert(add(Role { watched: options.watched, ..Role::peer(true) }))
        } else {
            first
        };
        let [here, there] = [first, second].map(|endpoint| LaneId { endpoint, index: 0 });
        let links = self
            .transports
            .loop_back(here, there)
            .inspect_err(|_| [first, second].into_iter().for_each(|id| self.protocol.abort(id)))?;
        for (id, link) in
            [(first, links.0), (second, links.1)].into_iter().take(if first == second { 1 } else { 2 })
        {
            self.protocol.endpoints[id].attach(
                0,
                link,
                false,
                self.context.regions().context,
                &mut self.transports,
            );
            self.protocol.endpoints[id].peer_context = self.context.regions().context;
            let policy = &mut self.protocol.endpoints[id].rndv;
            *policy = RendezvousPolicy::new(self.context.config().rendezvous_thresholds.intra);
            policy.loops_back = first == second;
            self.protocol.schedule(id);
        }
        self.connections.note_connected();
        tracing::info!("this worker: connected by {}", Path::in_memory("self"));
        Ok(first)
    }

    /// From now on, keeps each endpoint that a peer opens by this worker's address for [`Engine::next_opened`].
    pub fn watch_opened(&mut self) {
        self.connections.opened.get_or_insert_default();
    }

    /// The next such endpoint. It is the caller's once it has been [adopted](Engine::adopt), or `connect` has given it.
    #[inline]
    pub fn next_opened(&mut self) -> Option<EndpointId> {
        self.connections.opened.as_mut()?.pop_front()
    }

    /// Makes an endpoint from [`Engine::next_opened`] the caller's.
    pub fn adopt(&mut self, endpoint: EndpointId) {
        if self.protocol.endpoints.get(endpoint).is_some_and(|endpoint| endpoint.role.is_peers()) {
            self.watches_peers = true;
            self.protocol.hand_over(endpoint, true);
        }
    }

    /// Listens, and says where. Each client comes as an [`Event::Request`](crate::Event::Request).
    pub fn listen(&mut self, at: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let connections = &mut self.connections;
        let id = connections.listeners.try_insert_with_key(|id| connections.connector.listen(id, at))?;
        Ok((id, connections.listeners[id].address))
    }

    /// The client that an [`Event::Request`](crate::Event::Request) has announced, and the listener that it came to.
    pub fn take_request(&mut self) -> Option<(ListenerId, Box<ConnectionRequest>)> {
        self.connections.requests.pop_front()
    }

    /// Frees a listener's port. Its endpoints go on.
    pub fn stop_listening(&mut self, listener: ListenerId) {
        self.connections.listeners.remove(listener);
    }

    /// Makes an endpoint for a client of any worker's listener.
    pub fn accept(&mut self, request: ConnectionRequest, options: EndpointOptions) -> Result<EndpointId> {
        self.watches_peers |= options.watched;
        let (key, local, remote) = (request.key(), request.local(), request.remote());
        let mut connection = Connection::new(
            key,
            options.handling(),
            self.connections.connector.accept(request, options.handling())?,
        );
        (connection.local, connection.remote) = (Some(local), Some(remote));
        self.start_background_progress();
        let role = Role::program(Origin::Server, options.watched);
        Ok(self.connections.add(&mut self.protocol, format!("client {remote}"), role, connection))
    }
}

/// Ending them.
impl Engine {
    /// Finishes what has been started, and closes. It succeeds once the peer's host has every byte, and waits for
    /// a peer that has no room until it has. The endpoint is no longer the caller's, even after an error.
    pub fn close(&mut self, endpoint: EndpointId, token: Token) -> Result<Started> {
        self.protocol.finish_batch(&mut self.transports);
        // The link is about to go, and what has arrived on it must stay readable.
        if self.protocol.endpoint(endpoint)?.role.through_listener() {
            self.poll_everything();
        }
        let started = self.protocol.close(endpoint, token);
        self.launch(started, token)
    }

    /// Closes at once. Pending operations end with `Cancelled`, and so does a close that is under way.
    pub fn abort(&mut self, endpoint: EndpointId) {
        self.protocol.finish_batch(&mut self.transports);
        self.protocol.abort(endpoint);
        self.finish_call();
    }

    /// Drops an [active message's reference](crate::ActiveMessage::reply) to its endpoint.
    #[inline]
    pub fn return_endpoint(&mut self, endpoint: EndpointId) {
        self.protocol.return_endpoint(endpoint);
        if self.protocol.has_scheduled() {
            self.finish_call();
        }
    }
}

/// Asking about them.
impl Engine {
    /// Whether the caller connected or accepted the endpoint, and has not closed it.
    pub fn is_owned(&self, endpoint: EndpointId) -> bool {
        self.protocol.endpoint(endpoint).is_ok_and(|endpoint| endpoint.role.owner == Owner::Program)
    }

    /// Fails as a send would.
    pub fn check(&mut self, endpoint: EndpointId) -> Result<()> {
        self.protocol.open_endpoint(endpoint).map(drop)
    }

    /// Fails as a receive from this endpoint alone would, so also once the peer has closed its end.
    pub fn check_arrivals(&mut self, endpoint: EndpointId) -> Result<()> {
        self.protocol.expect_from(Selector { tag: 0, mask: 0, from: Some(endpoint) })
    }

    /// The caller's word for the endpoint, which starts as 0. A closed endpoint has none.
    #[inline]
    pub fn user_data(&self, endpoint: EndpointId) -> Option<u64> {
        self.protocol
            .endpoints
            .get(endpoint)
            .filter(|endpoint| endpoint.role.owner != Owner::Closed)
            .map(|endpoint| endpoint.user_data)
    }

    /// Sets that word.
    #[inline]
    pub fn set_user_data(&mut self, endpoint: EndpointId, data: u64) {
        if let Some(endpoint) = self.protocol.endpoints.get_mut(endpoint) {
            endpoint.user_data = data;
        }
    }

    /// Describes an endpoint that the caller has not closed.
    pub fn endpoint_info(&self, id: EndpointId) -> Result<EndpointInfo> {
        let (endpoint, connection) = (self.protocol.endpoint(id)?, &self.connections.all[id]);
        let mut paths: Vec<_> = self.paths_in_use(id).collect();
        let side = self.connections.connector.side(ErrorHandling::default());
        let alternatives = connection.address.as_ref().zip(paths.first());
        let alternatives =
            alternatives.map(|(address, main)| side.alternatives(address, main)).unwrap_or_default();
        for path in
            connection.tried.iter().cloned().chain(alternatives).chain(side.context.unencrypted_paths())
        {
            if !paths.iter().any(|known| known.is_like(&path)) {
                paths.push(path);
            }
        }
        let (connected, failure) = (endpoint.state.has_connected(), endpoint.state.error().cloned());
        Ok(EndpointInfo {
            connected,
            failure,
            local: connection.local,
            remote: connection.remote,
            paths,
            counters: endpoint.counters(),
        })
    }

    pub(super) fn paths_in_use(&self, id: EndpointId) -> impl Iterator<Item = Path> {
        self.connections
            .all
            .get(id)
            .into_iter()
            .flat_map(|connection| &connection.lanes)
            .enumerate()
            .filter_map(move |(index, lane)| {
                let (bytes_sent, bytes_received) = self.protocol.endpoints[id].traffic_of(index);
                Some(Path { bytes_sent, bytes_received, ..lane.path.clone()? })
            })
    }
}
