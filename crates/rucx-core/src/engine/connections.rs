//! Gives endpoints their links: it starts the service thread's tasks, and acts on the events that they post.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;
use slotmap::{SecondaryMap, SlotMap};

use super::reports::{Stage, print_protocols, report};
use crate::buffer::EndpointId;
use crate::connect::{
    Address, ConnectionRequest, Connector, ControlEvent, ErrorHandling, Inquiry, Key, LinkKey, Linked,
    ListenerId, Listening, Path, Task,
};
use crate::proto::{Event, LinkEvent, Origin, Owner, Protocol, RendezvousPolicy, Role};
use crate::sys::{coarse_millis, random_id};
use crate::transport::{LaneId, Transports};
use crate::{Context, Error, ErrorKind, ProcessName, Result};

/// In failover mode, how long a peer that has reset a link gets to bring another.
const RETURN_AFTER_RESET: Duration = Duration::from_secs(3);

pub(super) struct Connections {
    pub all: SecondaryMap<EndpointId, Box<Connection>>,
    by_key: HashMap<Key, EndpointId>,
    pub listeners: SlotMap<ListenerId, Listening>,
    /// The clients that have come, each until its event is taken.
    pub requests: VecDeque<(ListenerId, Box<ConnectionRequest>)>,
    /// The endpoints that peers have opened, if the caller wants to hear of them.
    pub opened: Option<VecDeque<EndpointId>>,
    pub connector: Connector,
    context: Context,
    has_connected: bool,
}

/// How an endpoint came by its links, and how to get more.
#[derive(Default)]
pub(super) struct Connection {
    /// None for an endpoint within one worker.
    key: Option<Key>,
    pub address: Option<Address>,
    /// This side made the first link, so it makes the others.
    dials: bool,
    /// Once there is a link, what that was made for.
    handling: ErrorHandling,
    /// Our own program has asked for failure detection.
    wants_timeout: bool,
    pub process: Option<ProcessName>,
    pub lanes: Vec<Lane>,
    rails: Option<Task>,
    /// The paths that failed.
    pub tried: Vec<Path>,
    /// The ends of the socket, for a connection through a listener.
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
}

#[derive(Default)]
pub(super) struct Lane {
    pub path: Option<Path>,
    generation: u32,
    /// Works on the lane's next link.
    task: Option<Task>,
}

impl Connection {
    pub fn new(key: Key, handling: ErrorHandling, task: Task) -> Self {
        Self {
            key: Some(key),
            handling,
            wants_timeout: handling.watched,
            lanes: vec![Lane { task: Some(task), ..Lane::default() }],
            ..Self::default()
        }
    }

    pub fn within_worker() -> Self {
        Self {
            lanes: vec![Lane { path: Some(Path::in_memory("self")), ..Lane::default() }],
            ..Self::default()
        }
    }

    fn lane(&mut self, index: u8) -> &mut Lane {
        if self.lanes.len() <= index.into() {
            self.lanes.resize_with(usize::from(index) + 1, Lane::default);
        }
        &mut self.lanes[usize::from(index)]
    }

    fn note_tried(&mut self, tried: Vec<Path>) {
        self.tried.retain(|old| !tried.iter().any(|new| new.is_like(old)));
        self.tried.extend(tried);
    }
}

impl Connections {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            all: SecondaryMap::new(),
            by_key: HashMap::default(),
            listeners: SlotMap::default(),
            requests: VecDeque::new(),
            opened: None,
            connector: Connector::new(context.runtime())?,
            context: context.clone(),
            has_connected: false,
        })
    }

    pub fn add(
        &mut self,
        protocol: &mut Protocol,
        name: String,
        role: Role,
        connection: Connection,
    ) -> EndpointId {
        let id = protocol.add_endpoint(name, role);
        if let Some(key) = connection.key {
            self.connector.mailbox.add_endpoint(key);
            self.by_key.insert(key, id);
        }
        self.all.insert(id, Box::new(connection));
        id
    }

    /// The caller's next endpoint to a worker: one that the peer has opened, or a new one that dials it.
    pub fn pair(
        &mut self,
        protocol: &mut Protocol,
        transports: &Transports,
        address: Address,
        handling: ErrorHandling,
        watched: bool,
    ) -> Result<EndpointId> {
        self.connector.side(handling).check_reachable(&address)?;
        let (key, _guard) = loop {
            let (key, guard) = self.connector.mailbox.next_pair(address.worker_id());
            let Some(&id) = self.by_key.get(&key) else { break (key, guard) };
            // Otherwise the caller has closed this pair's endpoint already, having had it for replies.
            if protocol.endpoints[id].role.is_peers() {
                protocol.hand_over(id, watched);
                self.all[id].wants_timeout = handling.watched;
                self.start_watching(id, protocol, transports);
                self.all[id].address = Some(address);
                return Ok(id);
            }
        };
        let task = self.connector.open(&address, key, handling)?;
        let name = address.name();
        let connection = Connection {
            process: address.process(),
            address: Some(address),
            ..Connection::new(key, handling, task)
        };
        Ok(self.add(protocol, name, Role::program(Origin::Address, watched), connection))
    }

    /// Gives a link its time-out, if the peer has made it without one and our program turns out to want one.
    fn start_watching(&mut self, id: EndpointId, protocol: &Protocol, transports: &Transports) {
        let Connection { handling, wants_timeout, .. } = &mut *self.all[id];
        if let Some(link) = protocol.endpoints[id].main_link().filter(|_| *wants_timeout && !handling.watched)
        {
            handling.watched = true;
            transports.set_timeout(link, self.context.config().peer_timeout);
        }
    }

    /// Returns the inquiries, which are for the engine to answer.
    pub fn read_mailbox(&mut self, protocol: &mut Protocol, transports: &mut Transports) -> Vec<Inquiry> {
        let mut inquiries = Vec::new();
        for event in self.connector.mailbox.take_events() {
            match event {
                ControlEvent::Linked { linked, opens } => {
                    let id = match self.find(linked.id.key, protocol) {
                        Some(id) => id,
                        None if opens => self.add_opened_by_peer(&linked, protocol),
                        None => continue,
                    };
                    self.attach(id, *linked, protocol, transports);
                }
                ControlEvent::Queued { key, local, remote } => {
                    if let Some(id) = self.find(key, protocol) {
                        (self.all[id].local, self.all[id].remote) = (local, remote);
                        protocol.events().push(Event::Heard(id));
                    }
                }
                ControlEvent::Failed { id: LinkKey { key, lane, generation }, error, tried } => {
                    let Some(id) = self.find(key, protocol) else { continue };
                    self.all[id].note_tried(tried);
                    // An endpoint can do without a rail that it never had.
                    if self.all[id].lane(lane).generation < generation && (lane == 0 || generation > 1) {
                        protocol.fail(id, &error);
                    }
                }
                ControlEvent::PairEnded(key) => {
                    if let Some(id) = self.find(key, protocol)
                        && let Err(error) = self.redial_solo(id, key)
                    {
                        protocol.fail(id, &error);
                    }
                }
                ControlEvent::Request(listener, request) if self.listeners.contains_key(listener) => {
                    self.requests.push_back((listener, request));
                    protocol.events().push(Event::Request);
                }
                // Its listener has closed meanwhile. Dropping the request rejects it.
                ControlEvent::Request(..) => {}
                ControlEvent::Alarm => {
                    self.connector.clear_alarm();
                    protocol.tick(coarse_millis());
                    protocol.events().push(Event::Alarm);
                }
                ControlEvent::Inquiry(inquiry) => inquiries.push(inquiry),
            }
        }
        inquiries
    }

    /// The connection's endpoint, unless that has ended.
    fn find(&self, key: Key, protocol: &Protocol) -> Option<EndpointId> {
        self.by_key
            .get(&key)
            .copied()
            .filter(|&id| protocol.endpoints.get(id).is_some_and(|endpoint| !endpoint.state.is_failed()))
    }

    /// The endpoint for a connection that the peer has opened before the program asked for it.
    fn add_opened_by_peer(&mut self, linked: &Linked, protocol: &mut Protocol) -> EndpointId {
        let role = Role::peer(
            matches!(linked.id.key, Key::Pair { .. }) && !self.by_key.contains_key(&linked.id.key),
        );
        let name = match linked.path.remote {
            Some(remote) => format!("worker {:016x} at {}", linked.peer, remote.ip()),
            None => format!("worker {:016x}", linked.peer),
        };
        let id =
            self.add(protocol, name, role, Connection { key: Some(linked.id.key), ..Connection::default() });
        if let Some(opened) = &mut self.opened {
            protocol.announce(id);
            opened.push_back(id);
        }
        id
    }

    fn attach(
        &mut self,
        id: EndpointId,
        linked: Linked,
        protocol: &mut Protocol,
        transports: &mut Transports,
    ) {
        let Linked { link, path, dialled, failover, watched, process, context, shm_context, tried, .. } =
            linked;
        let LinkKey { lane: index, generation, .. } = linked.id;
        let connection = &mut *self.all[id];
        let (known, is_first) = (connection.lane(index).generation, index == 0 && generation == 1);
        // The peer numbers its links. Any later one needs the first, and only failover replaces one.
        let fits = is_first
            || (connection.lanes[0].generation > 0
                && failover == connection.handling.failover
                && (failover || known == 0));
        if generation <= known || !fits {
            return;
        }
        let link = match transports.adopt(link, LaneId { endpoint: id, index }) {
            Ok(link) => link,
            Err(error) => return protocol.fail(id, &error),
        };
        let (endpoint, is_on_this_host) = (&mut protocol.endpoints[id], path.stays_on_host());
        if is_first {
            if let Some(process) = &process {
                let base = connection
                    .address
                    .as_ref()
                    .filter(|_| !endpoint.role.through_listener())
                    .map(Address::short_name);
                endpoint.name = format!("{} ({process})", base.as_ref().unwrap_or(&endpoint.name));
            }
            (connection.process, endpoint.transport) = (process, path.transport);
        }
        let thresholds = self.context.config().rendezvous_thresholds;
        let threshold = if is_on_this_host { thresholds.intra } else { thresholds.inter };
        if self.context.config().proto_info {
            print_protocols(&endpoint.name, &path, threshold, transports.rendezvous_threshold(link, false));
        }
        tracing::info!("{}: {} by {path}", endpoint.name, if known == 0 { "connected" } else { "resumed" });
        endpoint.attach(index.into(), link, failover, shm_context, transports);
        *connection.lane(index) = Lane { path: Some(path), generation, task: None };
        connection.note_tried(tried);
        if is_first {
            endpoint.peer_context = context;
            endpoint.rndv = RendezvousPolicy::new(threshold);
            (connection.dials, connection.handling) =
                (dialled.is_some(), ErrorHandling { watched, failover });
            connection.address = dialled.or(connection.address.take());
            if endpoint.role.owner == Owner::Program {
                protocol.events().push(Event::Connected(id));
            }
            self.start_watching(id, protocol, transports);
            self.note_connected();
        }
        protocol.schedule(id);
    }

    pub fn note_connected(&mut self) {
        if !std::mem::replace(&mut self.has_connected, true) {
            report(&self.context, self.connector.mailbox.worker, || Stage::Connected);
        }
    }

    /// Dials again under a random id, since the peer's endpoint of this pair has ended before we had a link.
    fn redial_solo(&mut self, id: EndpointId, pair: Key) -> Result<()> {
        let (connection, key) = (&mut self.all[id], Key::Solo { id: random_id()?, mine: true });
        let Some(address) = connection.address.as_ref().filter(|_| connection.lanes[0].generation == 0)
        else {
            return Ok(());
        };
        connection.lanes[0].task = Some(self.connector.open(address, key, connection.handling)?);
        connection.key = Some(key);
        self.by_key.remove(&pair);
        self.by_key.insert(key, id);
        self.connector.mailbox.remove_endpoint(pair);
        Ok(())
    }

    pub fn handle_link_events(&mut self, protocol: &mut Protocol) {
        for event in std::mem::take(&mut protocol.worker.link_events) {
            match event {
                LinkEvent::WantsRails(id) => self.add_rails(id),
                LinkEvent::RailLost(id, lane, cause) => self.note_lost_rail(id, lane, &cause),
                LinkEvent::LaneLost(id, lane, cause) => {
                    if let Err(error) = self.replace(id, lane, cause) {
                        protocol.fail(id, &error);
                    }
                }
                LinkEvent::Ended(id) => {
                    let Some(connection) = self.all.get_mut(id) else { continue };
                    connection.rails = None;
                    connection.lanes.iter_mut().for_each(|lane| lane.task = None);
                    if let Some(key) = connection.key.filter(|key| self.by_key.get(key) == Some(&id)) {
                        self.connector.mailbox.end(key);
                    }
                }
                LinkEvent::Removed(id) => {
                    let Some(key) = self.all.remove(id).and_then(|connection| connection.key) else {
                        continue;
                    };
                    self.connector.mailbox.remove_endpoint(key);
                    if self.by_key.get(&key) == Some(&id) {
                        self.by_key.remove(&key);
                    }
                }
            }
        }
    }

    fn add_rails(&mut self, id: EndpointId) {
        if let Some(connection) = self.all.get_mut(id).filter(|connection| connection.dials)
            && let (Some(key), Some(address)) = (connection.key, &connection.address)
            && connection.lanes[0]
                .path
                .as_ref()
                .is_some_and(|path| path.remote.is_some() || path.port.is_some())
        {
            // A lane that was lost is never used again, so that late news of it cannot be taken for its successor's.
            let used = connection.lanes.iter().rposition(|lane| lane.generation > 0).unwrap_or(0);
            let first = LinkKey { key, lane: used as u8 + 1, generation: 1 };
            let in_use = connection.lanes.iter().filter_map(|lane| lane.path.clone()).collect();
            connection.rails = self.connector.add_rails(address, first, connection.handling, in_use).ok();
        }
    }

    fn note_lost_rail(&mut self, id: EndpointId, index: u8, cause: &Error) {
        let Some(connection) = self.all.get_mut(id) else { return };
        // The peer may have lost it before this side has had its link.
        let lane = std::mem::replace(connection.lane(index), Lane { generation: 1, ..Lane::default() });
        if let Some(lost) = lane.path.map(|path| path.passed_over(cause)) {
            // A peer that exits hangs up on its rails too.
            if cause.kind() != ErrorKind::PeerLost {
                tracing::warn!("going on without a rail: {lost}");
            }
            connection.note_tried(vec![lost]);
        }
        self.add_rails(id);
    }

    /// Starts to dial, or to wait for, the next link of a lane.
    fn replace(&mut self, id: EndpointId, lane: u8, cause: Error) -> Result<()> {
        let Some(connection) = self.all.get_mut(id) else { return Ok(()) };
        let key = connection.key.ok_or_else(|| cause.clone())?;
        let next = LinkKey { key, lane, generation: connection.lane(lane).generation + 1 };
        let lost = connection.lane(lane).path.take().map(|path| path.passed_over(&cause));
        connection.note_tried(lost.iter().cloned().collect());
        let task = match connection.address.as_ref().filter(|_| connection.dials) {
            Some(address) => self.connector.replace(address, next, lost, cause),
            None => {
                // A reset mostly means that the peer has exited, so it is not waited for long.
                let timeout = if cause.kind() == ErrorKind::PeerLost {
                    RETURN_AFTER_RESET
                } else {
                    self.context.config().peer_timeout / 4 * 3
                };
                self.connector
                    .post_after(timeout, ControlEvent::Failed { id: next, error: cause, tried: Vec::new() })
            }
        };
        connection.lane(lane).task = Some(task?);
        Ok(())
    }
}
