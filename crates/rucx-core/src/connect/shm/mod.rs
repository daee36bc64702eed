//! Setting up shared memory: a context's Unix socket, over which same-host peers pass each other descriptors.
//!
//! Each side sends its status page and its doorbell, and the dialler also the link's segment.

mod regions;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use socket2::{Domain, SockAddr};

pub(super) use self::regions::serve_region;
use super::dial::{Answered, Dial};
use super::handshake::{Channel, Handshake, HandshakeParams, Medium, new_socket};
use super::mailbox::Mailbox;
use super::race::unreachable;
use super::registry::Choice;
use super::{Address, ContextRuntime, ContextShared, LocalSide, Path, Task, accept};
use crate::sys::fork::{Birth, Descriptor};
use crate::sys::liveness::LivenessFutex;
use crate::sys::process::Process;
use crate::sys::yama;
use crate::transport::NewLink;
use crate::transport::shm::{self, Segment, ShmPeer, Side};
use crate::{Error, ErrorKind, Result};

const OTHER_HOST: &str = "the peer is on another host, or in another network namespace (see SOCKET_DIR)";

/// What a context keeps for shared memory.
#[derive(Default)]
pub(super) struct State {
    liveness: Mutex<Option<Task>>,
    attachments: Mutex<regions::Attachments>,
}

impl ContextRuntime {
    /// Has the service thread hold the liveness futex, which must come before any handshake of a worker with shared memory.
    pub(super) fn hold_liveness_futex(&self, mailbox: &Mailbox) -> Result<()> {
        if mailbox.doorbell.file.is_some()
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
    } else if mailbox.doorbell.file.is_none() {
        Some("this worker could not make its shared memory")
    } else if !address.sections().shm {
        Some("the peer offers no shared memory; see its TLS setting")
    } else {
        (!context.may_be_host(address.identity().host) && context.config.socket_dir.is_none())
            .then_some(OTHER_HOST)
    }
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

/// Starts a handshake with the context that has this id.
async fn connect(context: &ContextShared, id: u64) -> Result<Handshake> {
    let (name, file) = socket_names(context, id);
    let mut channel =
        Channel::connect(new_socket(Domain::UNIX)?, &socket_address(&name)?, Medium::Unix).await;
    // An abstract name is visible only within its network namespace.
    if let (Err(_), Some(file)) = (&channel, file) {
        channel = Channel::connect(new_socket(Domain::UNIX)?, &socket_address(&file)?, Medium::Unix)
            .await
            .or(channel);
    }
    Handshake::greet(channel?, true).await
}

/// The descriptors for this side's first record.
pub(super) fn share<'a>(
    local: &'a LocalSide,
    handshake: &Handshake,
    cma: bool,
) -> Result<Vec<BorrowedFd<'a>>> {
    // The peer may start to copy as soon as it has that record.
    if cma && local.context.config.transports.cma {
        yama::allow(&handshake.channel.socket);
    }
    let doorbell = local.mailbox.doorbell.file.as_ref().expect("both sides have checked for it");
    Ok(vec![local.context.regions.status_page()?.file.as_fd(), doorbell.as_fd()])
}

/// Offers the worker a segment for a link, and waits for its answer.
pub(super) async fn dial(dial: &Dial) -> Result<Answered> {
    let (local, peer) = (&dial.local, dial.address.identity());
    if let Some(exclusion) = exclusion(local, &dial.address) {
        return Err(unreachable(exclusion));
    }
    let mut handshake = connect(&local.context, peer.context).await.map_err(|error| match error.kind() {
        ErrorKind::Exhausted => error,
        // A refusal shows that the peer is gone only if its socket would have been visible here.
        ErrorKind::Refused if peer.host == local.context.host => error,
        _ => unreachable(OTHER_HOST),
    })?;
    handshake.set_secret(&peer.token);
    let (hello, sections) = dial.hello();
    let (mut files, (segment, file)) = (share(local, &handshake, true)?, Segment::create()?);
    files.push(file.as_fd());
    handshake.send_files(hello, &sections, &files).await?;
    // Thousands of dials may be waiting at once, so each keeps only its socket open.
    drop(file);
    Ok(Answered { answer: handshake.receive_answer().await?, handshake, choice: Choice::Shm(segment) })
}

/// Maps the segment that came with a `Hello`.
pub(super) fn map_segment(local: &LocalSide, handshake: &mut Handshake) -> Result<Segment> {
    if local.mailbox.doorbell.file.is_none() {
        return Err(Error::new(ErrorKind::Exhausted, "the worker has no shared memory"));
    }
    if handshake.channel.files.len() != 3 {
        return Err(Error::protocol("its handshake lacks a descriptor"));
    }
    Segment::map(handshake.channel.take_file()?)
}

pub(super) fn into_link(
    context: &ContextShared,
    Handshake { mut channel, is_dialler, .. }: Handshake,
    segment: &Segment,
    theirs: &HandshakeParams,
) -> Result<(NewLink, Path)> {
    let (doorbell, status_page) = (channel.take_file()?, channel.take_file()?);
    let uses_cma = context.config.transports.cma && theirs.has(HandshakeParams::CROSS_MEMORY);
    let process = if uses_cma { Process::behind(&channel.socket) } else { None };
    let side = if is_dialler { Side::Dialer } else { Side::Acceptor };
    let peer = Arc::new(ShmPeer::new(segment, side, channel.socket));
    context.regions.admit(Arc::<shm::CmaInitiator>::clone(&peer.initiator));
    Ok((
        NewLink::Shm(shm::NewLink { peer, worker: theirs.worker.get(), doorbell, process, status_page }),
        path(),
    ))
}
