//! Setting up shared memory: a context's Unix socket, over which same-host peers pass each other descriptors.
//!
//! Each side sends its status page, its doorbell and the socket that wakes it, and the dialler also the link's segment.
//! The handshake's own socket is then closed.

mod containers;
mod peers;
mod regions;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use socket2::{Domain, SockAddr};
use tokio::io::Interest;

pub(super) use self::containers::serve_container;
use self::peers::ContextKey;
pub(super) use self::peers::Peers;
pub(super) use self::regions::serve_region;
use super::dial::{Answered, Dial};
use super::handshake::{Channel, Handshake, HandshakeParams, Medium, new_socket};
use super::mailbox::Mailbox;
use super::race::unreachable;
use super::registry::Choice;
use super::{Address, ContextRuntime, ContextShared, LocalSide, Path, Task, accept};
use crate::sys::fork::{Birth, Descriptor};
use crate::sys::liveness::LivenessFutex;
use crate::sys::{ready, yama};
use crate::transport::NewLink;
use crate::transport::shm::{self, PeerWorker, Segment, ShmPeer, Side};
use crate::{Error, ErrorKind, Result};

pub(super) const DIRECTORY: &str = "/dev/shm";
const OTHER_HOST: &str =
    "the peer is on another host, or in a container with its own network and /dev/shm (see SOCKET_DIR)";

/// What a context keeps for shared memory.
#[derive(Default)]
pub(super) struct State {
    liveness: Mutex<Option<Task>>,
    attachments: Mutex<regions::Attachments>,
}

impl ContextRuntime {
    /// Has the service thread hold the liveness futex, which must come before any handshake of a worker with shared memory.
    pub(super) fn hold_liveness_futex(&self, mailbox: &Mailbox) -> Result<()> {
        if mailbox.doorbell.shared.is_some()
            && !self.service.is_inherited()
            && let task @ None = &mut *self.shm.liveness.lock()
        {
            let page = self.shared.regions.status_page()?.memory.clone();
            *task = Some(self.service.spawn(async {
                let _futex = LivenessFutex::start(page);
                std::future::pending().await
            })?);
        }
        Ok(())
    }
}

pub(super) fn path() -> Path {
    Path::in_memory("shm")
}

pub(super) fn resources(context: &ContextShared) -> Vec<(&'static str, String)> {
    let allowed = context.config.transports;
    let all = [("self", allowed.loopback), ("posix", allowed.shm), ("cma", allowed.cma)];
    all.into_iter().filter(|(_, is_allowed)| *is_allowed).map(|(name, _)| (name, "memory".into())).collect()
}

/// Why shared memory cannot lead to the worker, if the settings or the address say so.
pub(super) fn exclusion(
    LocalSide { context, mailbox, .. }: &LocalSide,
    address: &Address,
) -> Option<&'static str> {
    if !context.config.transports.shm {
        Some("TLS rules shared memory out")
    } else if mailbox.doorbell.shared.is_none() {
        Some("this worker could not make its shared memory")
    } else if address.sections().shm.is_none() {
        Some("the peer offers no shared memory; see its TLS setting")
    } else {
        let may_be_near = context.may_be_host(address.identity().host) || shares_directory(context, address);
        (!may_be_near && context.config.socket_dir.is_none()).then_some(OTHER_HOST)
    }
}

fn shares_directory(context: &ContextShared, address: &Address) -> bool {
    address.sections().shm.is_some_and(|theirs| theirs != 0 && theirs == context.shm_directory())
}

/// The names of a context's Unix socket: an abstract one, and one in `SOCKET_DIR` if that is set.
fn socket_names(context: &ContextShared, id: u64) -> (PathBuf, Option<PathBuf>) {
    let name = format!("rucx-{id:016x}");
    (format!("\0{name}").into(), context.config.socket_dir.as_ref().map(|directory| directory.join(name)))
}

fn socket_address(name: &PathBuf) -> Result<SockAddr> {
    SockAddr::unix(name).map_err(|error| Error::system("naming a socket", error))
}

/// Removes a Unix socket's name from the file system when dropped.
pub(super) struct SocketFile(PathBuf, Birth);

impl Drop for SocketFile {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            let _ = std::fs::remove_file(&self.0);
        }
    }
}

pub(super) fn listen(context: &ContextShared) -> Result<(Vec<Descriptor>, Option<SocketFile>)> {
    let (mut sockets, (name, file)) = (Vec::new(), socket_names(context, context.id()));
    if !context.config.transports.shm {
        return Ok((sockets, None));
    }
    let listen = |name| accept::listen(&socket_address(name)?);
    match listen(&name) {
        Ok(socket) => sockets.push(socket),
        Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
        // A sandbox may forbid abstract sockets, and other transports still work.
        Err(error) => tracing::warn!("this host's processes cannot reach us by shared memory: {error}"),
    }
    if let Some(file) = &file {
        sockets
            .push(listen(file).map_err(|error| error.about(format_args!("SOCKET_DIR, {}", file.display())))?);
    }
    Ok((sockets, file.map(|file| SocketFile(file, Birth::now()))))
}

/// Connects to the context that has this id.
async fn connect(context: &ContextShared, id: u64) -> Result<Channel> {
    let (name, file) = socket_names(context, id);
    let mut channel =
        Channel::connect(new_socket(Domain::UNIX)?, &socket_address(&name)?, Medium::Unix).await;
    // An abstract name is visible only within its network namespace.
    if let (Err(_), Some(file)) = (&channel, file) {
        channel = Channel::connect(new_socket(Domain::UNIX)?, &socket_address(&file)?, Medium::Unix)
            .await
            .or(channel);
    }
    channel
}

/// Lets a peer copy to and from our memory, which it may start to do as soon as it has this side's first record.
fn allow_copies(context: &ContextShared, peer: ContextKey) {
    if let Some(process) = peer.process
        && context.config.transports.cma
        && !context.peers.knows(peer)
    {
        yama::allow(process);
    }
}

/// The descriptors for this side's first record.
pub(super) fn share(local: &LocalSide) -> Result<Vec<BorrowedFd<'_>>> {
    let doorbell = local.mailbox.doorbell.shared.as_ref().expect("both sides have checked for it");
    Ok(vec![
        local.context.regions.status_page()?.file.as_fd(),
        doorbell.file.as_fd(),
        doorbell.peers_end.as_fd(),
    ])
}

/// Offers the worker a segment for a link, and waits for its answer.
pub(super) async fn dial(dial: &Dial) -> Result<Answered> {
    let (local, peer) = (&dial.local, dial.address.identity());
    if let Some(exclusion) = exclusion(local, &dial.address) {
        return Err(unreachable(exclusion));
    }
    let (context, _turn) = (&local.context, local.context.peers.turn(peer.context).await);
    let (channel, _request) = match connect(context, peer.context).await {
        Ok(channel) => (channel, None),
        Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
        // A refusal shows that the peer is gone only if its socket would have been visible here.
        Err(error) if error.kind() == ErrorKind::Refused && peer.host == context.host() => return Err(error),
        Err(_) if shares_directory(context, &dial.address) => Box::pin(containers::connect(dial))
            .await
            .map(|(channel, request)| (channel, Some(Box::new(request))))?,
        Err(_) => return Err(unreachable(OTHER_HOST)),
    };
    let key = ContextKey::behind(&channel, peer.context);
    allow_copies(context, key);
    let mut handshake = Handshake::greet(context, channel, true).await?;
    handshake.set_secret(&peer.token);
    let (hello, sections) = dial.hello();
    let (mut files, (segment, file)) = (share(local)?, Segment::create()?);
    files.push(file.as_fd());
    handshake.send_files(hello, &sections, &files).await?;
    drop(file);
    Answered::receive(handshake, Choice::Shm(Offer { segment, peer: key, worker: None })).await
}

/// What a link is made of, once its handshake is over.
pub(super) struct Offer {
    segment: Segment,
    peer: ContextKey,
    /// The dialler finds it in the answer.
    worker: Option<Arc<PeerWorker>>,
}

impl Offer {
    /// Maps what came with a `Hello`.
    pub fn take(
        local: &LocalSide,
        Handshake { channel, .. }: &mut Handshake,
        theirs: &HandshakeParams,
    ) -> Result<Self> {
        if local.mailbox.doorbell.shared.is_none() {
            return Err(Error::new(ErrorKind::Exhausted, "the worker has no shared memory"));
        }
        if channel.files.len() != 4 {
            return Err(Error::protocol("its handshake lacks a descriptor"));
        }
        let segment = Segment::map(channel.take_file()?)?;
        let peer = ContextKey::behind(channel, theirs.context.get());
        if theirs.has(HandshakeParams::CROSS_MEMORY) {
            allow_copies(&local.context, peer);
        }
        Ok(Self {
            segment,
            peer,
            worker: Some(local.context.peers.worker(channel, peer, theirs.worker.get())?),
        })
    }
}

pub(super) fn into_link(
    LocalSide { context, mailbox, .. }: &LocalSide,
    Handshake { mut channel, is_dialler, .. }: Handshake,
    Offer { segment, peer: key, worker }: Offer,
    theirs: &HandshakeParams,
) -> Result<(NewLink, Path)> {
    let worker = worker.map_or_else(|| context.peers.worker(&mut channel, key, theirs.worker.get()), Ok)?;
    let side = if is_dialler { Side::Dialer } else { Side::Acceptor };
    let peer = Arc::new(ShmPeer::new(&segment, side, mailbox.doorbell.clone(), worker));
    context.regions.admit(Arc::<shm::CmaInitiator>::clone(&peer.initiator));
    // The side that finishes second finds the other linked, and closes the socket. So does one that gives up.
    if !peer.is_linked() {
        let (socket, peer) = (channel.socket, Arc::downgrade(&peer));
        tokio::spawn(async move {
            if ready(socket.as_fd(), Interest::READABLE).await.is_ok() {
                peer.upgrade().filter(|peer| !peer.is_linked()).inspect(|peer| peer.close_for_peer());
            }
        });
    }
    let uses_cma = context.config.transports.cma && theirs.has(HandshakeParams::CROSS_MEMORY);
    Ok((NewLink::Shm(shm::NewLink { peer, process: key.process.filter(|_| uses_cma) }), path()))
}
