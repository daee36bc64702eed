//! The list of transports, as far as connecting goes. A new one adds a line to each item here, and takes its place in
//! the order in which `dial` and `remote` try them.

use std::sync::Arc;

use super::handshake::{Handshake, HandshakeParams};
use super::mailbox::{LinkKey, Linked};
use super::{Address, ContextRuntime, ContextShared, LocalSide, Path, PathState, Task};
use super::{accept, answer, shm, tcp, verbs};
use crate::codec::{Fields, push_section};
use crate::transport::Linger;
use crate::transport::shm::Segment;
use crate::{Error, ErrorKind, Result};

/// The kinds of section in a worker's address.
const SHM: u8 = 1;
const TCP: u8 = 2;
const VERBS: u8 = 3;

/// Where a context accepts connections, as its workers' addresses say.
#[derive(Clone, Default)]
pub(super) struct Sections {
    /// It has a Unix socket, whose name follows from its id.
    pub shm: bool,
    pub tcp: tcp::Section,
    pub verbs: verbs::Section,
}

impl Sections {
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let all = [(SHM, self.shm.then(Vec::new)), (TCP, self.tcp.encode()), (VERBS, self.verbs.encode())];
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
                (SHM, _) => sections.shm = true,
                (TCP, contents) => sections.tcp = tcp::Section::decode(contents)?,
                (VERBS, contents) => sections.verbs = verbs::Section::decode(contents)?,
                _ => return None,
            }
        }
        Some(sections)
    }
}

/// The tasks that accept connections to a context's workers.
pub(super) struct Acceptors {
    pub sections: Sections,
    _tasks: Vec<Task>,
    _file: Option<shm::SocketFile>,
}

impl Acceptors {
    pub fn start(ContextRuntime { shared, service, .. }: &ContextRuntime) -> Result<Self> {
        let (unix_sockets, file) = shm::listen(shared)?;
        let (tcp, tcp_sockets) = tcp::listen(shared)?;
        let (verbs, mut tasks) = verbs::listen(shared, service)?;
        let sections = Sections { shm: !unix_sockets.is_empty(), tcp, verbs };
        for socket in unix_sockets.into_iter().chain(tcp_sockets) {
            tasks.push(service.spawn(accept::run(shared.clone(), Arc::new(socket), answer::serve))?);
        }
        Ok(Self { sections, _tasks: tasks, _file: file })
    }
}

/// The transport that a handshake has arrived at.
pub(super) enum Choice {
    Shm(Segment),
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
        handshake: Handshake,
        theirs: &HandshakeParams,
    ) -> Result<Box<Linked>> {
        // A link in shared memory is lost only with its peer, so it has nothing to fail over to.
        let (shm_context, failover) = match self {
            Self::Shm(_) => (theirs.context.get(), false),
            _ => (0, local.failover),
        };
        let (link, mut path) = match self {
            Self::Shm(segment) => shm::into_link(&local.context, handshake, &segment, theirs)?,
            Self::Tcp => tcp::into_link(local, handshake.channel, theirs),
            Self::Verbs(probed) => probed.into_link(handshake.channel),
        };
        path.state = if id.lane == 0 { PathState::Main } else { PathState::Rail };
        let (peer, tried) = (theirs.worker.get(), Vec::new());
        Ok(Box::new(Linked {
            id,
            link,
            path,
            failover,
            peer,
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
        let rdma = if has_rdma { "; it has no RDMA port that fits one of ours" } else { "" };
        let text = format!("{}: no path leads to it: {shm}; {tcp}{rdma}", address.name());
        Err(Error::new(ErrorKind::Unreachable, text))
    }

    /// The paths that an address lists, each with the reason to give if it is not in use.
    pub fn alternatives(&self, address: &Address) -> Vec<Path> {
        const UNNEEDED: &str = "another path was better, or answered first";
        let mut paths = vec![shm::path().passed_over(shm::exclusion(self, address).unwrap_or(UNNEEDED))];
        paths.extend(
            verbs::plan(&self.context, address).into_iter().map(|pair| pair.path.passed_over(UNNEEDED)),
        );
        let (routes, unusable) = tcp::plan(&self.context, address);
        for route in routes {
            paths.push(
                route.path().passed_over(self.context.tcp_exclusion(&route.device).unwrap_or(UNNEEDED)),
            );
        }
        paths.extend(unusable.0.into_iter().map(|(path, why)| path.passed_over(why)));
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
