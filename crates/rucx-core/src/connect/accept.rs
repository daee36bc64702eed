//! Accepting sockets, and the limit on those that have proved nothing yet.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use rustix::io::Errno;
use rustix::net::SocketFlags;
use rustix_futex_sync::Mutex;
use socket2::{SockAddr, SockRef};
use tokio::io::Interest;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::handshake::{Channel, Handshake, Hello, Medium, Record, new_socket};
use super::{ContextShared, clock};
use crate::sys::fork::{Descriptor, postpone};
use crate::sys::{ready, tcp_state};
use crate::{Error, ErrorKind, Result};

/// How long a silent socket may keep its permit once others are waiting for one.
const GRACE: Duration = Duration::from_secs(2);

/// How many hosts get a warning, once each, so that health checks and port scans cannot fill the log.
const MOST_STRANGERS: usize = 256;

/// Permits for the handshakes that have not got as far as their `Hello`, so that they cannot use up the descriptors.
pub(super) struct PendingHandshakes {
    permits: Arc<Semaphore>,
    /// Asks those that have had their [`GRACE`] to end.
    evict: Notify,
    /// The hosts from which something that is not rucx has called.
    strangers: Mutex<HashSet<IpAddr>>,
}

impl PendingHandshakes {
    pub fn new() -> Self {
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let permits = (descriptors.unwrap_or(u64::MAX) / 8).clamp(8, 1024) as usize;
        Self { permits: Arc::new(Semaphore::new(permits)), evict: Notify::new(), strangers: Mutex::default() }
    }

    /// Such a caller sees only that its connection is closed, so the cause has to be in this side's log.
    fn warn_of_stranger(&self, remote: Option<SocketAddr>, error: &Error) {
        let Some(remote) = remote.filter(|_| error.kind() == ErrorKind::Protocol) else { return };
        let mut known = self.strangers.lock();
        if known.len() < MOST_STRANGERS && known.insert(remote.ip()) {
            drop(known);
            tracing::warn!("a client at {remote} was turned away: {error}");
        }
    }

    pub fn try_acquire(&self) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().try_acquire_owned().ok()
    }

    async fn acquire(&self) -> OwnedSemaphorePermit {
        loop {
            match timeout(GRACE / 256, self.permits.clone().acquire_owned()).await {
                Ok(Ok(permit)) => return permit,
                _ => self.evict.notify_waiters(),
            }
        }
    }
}

pub(super) fn listen(address: &SockAddr) -> Result<Descriptor> {
    let fd = new_socket(address.domain())?;
    let socket = SockRef::from(&fd);
    if address.is_ipv6() {
        let _ = socket.set_only_v6(false);
    }
    if !address.is_unix() {
        let _ = socket.set_reuse_address(true);
        // Accepted sockets inherit this.
        let _ = socket.set_tcp_nodelay(true);
    }
    let listening = socket.bind(address).and_then(|()| socket.listen(i32::MAX));
    listening.map_err(|error| Error::system("listening", error))?;
    Ok(fd)
}

/// Accepts until the socket is shut down, and has `serve` take over each handshake that gets as far as a `Hello`.
pub(super) async fn run<F: Future<Output = Result<()>> + Send>(
    context: Arc<ContextShared>,
    socket: Arc<Descriptor>,
    serve: impl Fn(Arc<ContextShared>, Handshake, Record<Hello>) -> F + Clone + Send + 'static,
) {
    let is_unix = SockRef::from(&*socket).local_addr().is_ok_and(|address| address.is_unix());
    let (medium, mut has_warned) = (if is_unix { Medium::Unix } else { Medium::Tcp }, false);
    loop {
        let accept = || rustix::net::accept_with(&*socket, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC);
        match postpone(|| accept().map(Descriptor::new)) {
            Ok(accepted) => {
                let permit = context.pending.acquire().await;
                start_handshake(context.clone(), Channel::new(accepted, medium), permit, serve.clone());
            }
            Err(Errno::AGAIN) if ready(socket.as_fd(), Interest::READABLE).await.is_ok() => {}
            Err(Errno::CONNABORTED) => {}
            Err(Errno::INVAL) => return,
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(
                        "{}",
                        Error::system("peers have to wait, since accepting them fails", error)
                    );
                }
                // Mostly descriptors have run out, and silent sockets hold some.
                context.pending.evict.notify_waiters();
                sleep(GRACE / 16).await;
            }
        }
    }
}

/// Starts the task that takes one handshake as far as its `Hello`, and then has it served.
pub(super) fn start_handshake<F: Future<Output = Result<()>> + Send>(
    context: Arc<ContextShared>,
    channel: Channel,
    permit: OwnedSemaphorePermit,
    serve: impl FnOnce(Arc<ContextShared>, Handshake, Record<Hello>) -> F + Send + 'static,
) {
    let task = async move {
        // Silence in the kernel's backlog counts too, or each batch of silent sockets would cost a whole `GRACE`.
        let silence = match channel.medium {
            Medium::Tcp => tcp_state::silence_since_opening(&channel.socket),
            Medium::Unix | Medium::Ud => Duration::ZERO,
        };
        let evicted = async {
            sleep(GRACE.saturating_sub(silence)).await;
            context.pending.evict.notified().await;
        };
        let hello = async {
            let remote = channel.remote();
            let greeted = Handshake::greet(&context, channel, false).await;
            let mut handshake =
                greeted.inspect_err(|error| context.pending.warn_of_stranger(remote, error))?;
            handshake.receive_hello().await.map(|hello| (handshake, hello))
        };
        let (handshake, hello) = tokio::select! {
            biased;
            hello = hello => hello?,
            _ = clock::timeout(context.config.connect_timeout, evicted) => return Ok(()),
        };
        drop(permit);
        serve(context, handshake, hello).await
    };
    tokio::spawn(task.unwrap_or_else(|error| tracing::debug!("a caller was not connected: {error}")));
}
