//! Setting up shared memory: a context's Unix socket, over which same-host peers pass each other descriptors.

mod containers;
mod offer;
mod peers;
mod regions;

use std::path::PathBuf;

use rustix_futex_sync::Mutex;
use socket2::{Domain, SockAddr};

pub(super) use self::containers::serve_container;
pub(super) use self::offer::Offer;
pub(super) use self::peers::Peers;
pub(super) use self::regions::serve_region;
use super::dial::{Answered, Dial};
use super::handshake::{Channel, Medium, new_socket};
use super::mailbox::Mailbox;
use super::race::unreachable;
use super::{Address, ContextRuntime, ContextShared, LocalSide, Path, Task, accept};
use crate::sys::fork::{Birth, Descriptor};
use crate::sys::liveness::LivenessFutex;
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

/// Gets the worker's answer to an offer of shared memory.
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
    Offer::make(dial, channel).await
}
