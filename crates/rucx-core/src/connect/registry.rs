//! The list of transports, as far as connecting goes. A new one adds a line to each item here, and takes its place in
//! the order in which `dial` and `remote` try them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use super::handshake::{Handshake, HandshakeParams};
use super::mailbox::{LinkKey, Linked};
use super::{Address, ContextRuntime, ContextShared, LocalSide, Path, PathState, Task};
use super::{accept, answer, shm, tcp, verbs};
use crate::codec::{Fields, push_section};
use crate::transport::Linger;
use crate::{Error, ErrorKind, Result};

/// The kinds of section in a worker's address.
const SHM: u8 = 1;
const TCP: u8 = 2;
const VERBS: u8 = 3;
const PROCESS: u8 = 4;

/// A host whose addresses keep changing must not use up the descriptors.
const MAX_TCP_SOCKETS: usize = 256;

/// Where a context accepts connections, as its workers' addresses say.
#[derive(Clone, Default)]
pub(super) struct Sections {
    /// It has a Unix socket, whose name follows from its id. The number tells [which `/dev/shm`](ContextShared::shm_directory) it sees.
    pub shm: Option<u32>,
    pub tcp: tcp::Section,
    pub verbs: verbs::Section,
    /// As much of its [`ProcessName`](crate::ProcessName) as there is room for.
    pub process: Option<Vec<u8>>,
}

impl Sections {
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let shm = self.shm.map(|directory| directory.to_le_bytes().to_vec());
        let all = [
            (SHM, shm),
            (TCP, self.tcp.encode()),
            (VERBS, self.verbs.encode()),
            (PROCESS, self.process.clone()),
        ];
        for (kind, contents) in all {
            if let Some(contents) = contents {
                push_section(bytes, kind, &contents);
            }
        }
    }

    pub fn decode(mut fields: Fields<'_>) -> Option<Self> {
        let mut sections = Self::default();
        while !fields.0.is_empty() {
            match fields.section()? {
                (SHM, mut contents) => sections.shm = Some(u32::from_le_bytes(contents.array()?)),
                (TCP, contents) => sections.tcp = tcp::Section::decode(contents)?,
                (VERBS, contents) => sections.verbs = verbs::Section::decode(contents)?,
                (PROCESS, contents) => sections.process = Some(contents.0.to_vec()),
                _ => return None,
            }
        }
        Some(sections)
    }
}

/// The tasks that accept connections to a context's workers.
#[derive(Default)]
pub(super) struct Acceptors {
    /// What the newest worker's address says.
    pub sections: Sections,
    /// Those of shared memory and RDMA, which are started once.
    lasting: Option<(Vec<Task>, Option<shm::SocketFile>)>,
    /// Older workers' addresses may still name a socket that the newest does not need.
    tcp: VecDeque<(SocketAddr, Task)>,
}

impl Acceptors {
    /// Listens wherever the host can be reached now, and returns the sections for a new worker's address.
    pub fn update(&mut self, ContextRuntime { shared, service, .. }: &ContextRuntime) -> Result<Sections> {
        let serve = |socket| service.spawn(accept::run(shared.clone(), Arc::new(socket), answer::serve));
        if self.lasting.is_none() {
            let (sockets, file) = shm::listen(shared)?;
            let (verbs, mut tasks) = verbs::listen(shared, service)?;
            self.sections =
                Sections { shm: (!sockets.is_empty()).then_some(0), verbs, ..Sections::default() };
            tasks.extend(sockets.into_iter().map(serve).collect::<Result<Vec<_>>>()?);
            self.lasting = Some((tasks, file));
        }
        let shm = self.sections.shm.map(|_| shared.shm_directory());
        let mut sections = Sections { shm, tcp: tcp::Section::default(), ..self.sections.clone() };
        let open: Vec<_> = self.tcp.iter().map(|(address, _)| *address).collect();
        match tcp::listen(shared, &open, Address::room_beside(&sections)) {
            Ok((section, sockets)) => {
                sections.tcp = section;
                for (address, socket) in sockets {
                    self.tcp.push_back((address, serve(socket)?));
                }
            }
            Err(error) if error.kind() == ErrorKind::Exhausted || shm.is_none() => return Err(error),
            // A sandbox may forbid network sockets.
            Err(error) => tracing::info!("other hosts cannot reach this worker by TCP: {error}"),
        }
        self.tcp.drain(..self.tcp.len().saturating_sub(MAX_TCP_SOCKETS));
        self.sections = sections.clone();
        Ok(sections)
    }
}

/// The transport that a handshake has arrived at.
pub(super) enum Choice {
    Shm(shm::Offer),
    /// The handshake's own socket.
    Tcp,
    Verbs(Box<verbs::ProbedLink>),
}

impl Choice {
    /// Makes the link, once both sides have agreed on it.
    pub fn into_link(
        self,
        local: &LocalSide,
        id: LinkKey,
        mut handshake: Handshake,
        theirs: &HandshakeParams,
    ) -> Result<Box<Linked>> {
        // A link in shared memory is lost only with its peer, so it has nothing to fail over to.
        let (shm_context, failover) = match self {
            Self::Shm(_) => (theirs.context.get(), false),
            _ => (0, local.failover),
        };
        let process = handshake.peer.take();
        let (link, mut path) = match self {
            Self::Shm(offer) => (offer.into_link(local, handshake.channel, theirs)?, shm::path()),
            Self::Tcp => tcp::into_link(local, handshake.channel, theirs, id.lane > 0),
            Self::Verbs(probed) => probed.into_link(handshake.channel),
        };
        path.state = if id.lane == 0 { PathState::Main } else { PathState::Rail };
        let (peer, tried) = (theirs.worker.get(), Vec::new());
        Ok(Box::new(Linked {
            id,
            link,
            path,
            failover,
            watched: local.watched,
            peer,
            context: theirs.context.get(),
            process,
            shm_context,
            dialled: None,
            tried,
            _guard: None,
        }))
    }
}

impl LocalSide {
    /// Fails if the settings of the two sides leave no transport between them.
    pub fn check_reachable(&self, address: &Address) -> Result<()> {
        let Some(shm) = shm::exclusion(self, address) else { return Ok(()) };
        let has_rdma = self.context.rdma().is_some();
        let Some(tcp) = tcp::exclusion(&self.context, address) else { return Ok(()) };
        if !verbs::plan(&self.context, address).is_empty() {
            return Ok(());
        }
        let rdma = match self.context.unencrypted_paths().next() {
            Some(path) => format!("; {}", path.reason()),
            None if has_rdma => "; it has no RDMA port that fits one of ours".to_owned(),
            None => String::new(),
        };
        let text = format!("{}: no path leads to it: {shm}; {tcp}{rdma}", address.name());
        Err(Error::new(ErrorKind::Unreachable, text))
    }

    /// The paths that an address lists, each with the reason to give if it is not in use beside `main`.
    pub fn alternatives(&self, address: &Address, main: &Path) -> Vec<Path> {
        let unneeded = |path: &Path| match (main.transport, path.transport) {
            ("shm", _) => "shared memory is faster".to_owned(),
            ("rc" | "ud", "tcp") => "RDMA is faster".to_owned(),
            ("tcp", "tcp") if path.speed.megabits() < main.speed.megabits() => {
                format!("it is slower: {} against {}", path.speed, main.speed)
            }
            ("tcp", "tcp") if path.speed != main.speed => "a slower path answered first".to_owned(),
            _ => "another path was as good, and answered first".to_owned(),
        };
        let pass_over = |path: Path, exclusion: Option<&str>| {
            let why = exclusion.map_or_else(|| unneeded(&path), str::to_owned);
            path.passed_over(why)
        };
        let mut paths = vec![pass_over(shm::path(), shm::exclusion(self, address))];
        paths.extend(verbs::plan(&self.context, address).into_iter().map(|pair| pass_over(pair.path, None)));
        let (routes, unusable) = tcp::plan(&self.context, address);
        paths.extend(
            routes.iter().map(|route| pass_over(route.path(), self.context.tcp_exclusion(&route.device))),
        );
        paths.extend(unusable.all.into_iter().map(|(path, why)| path.passed_over(why)));
        paths
    }
}

impl ContextShared {
    /// Each usable transport and device, under UCX's names.
    pub fn resources(&self) -> Vec<(&'static str, String)> {
        [shm::resources(self), tcp::resources(self), verbs::resources(self)].concat()
    }
}

impl Linger for Arc<ContextRuntime> {
    fn socket(&self, socket: Arc<crate::transport::tcp::Socket>) {
        tcp::linger(&self.service, socket);
    }

    fn ifaces(&self, ifaces: Vec<rucx_verbs::Iface>) {
        verbs::linger(&self.service, ifaces);
    }
}
