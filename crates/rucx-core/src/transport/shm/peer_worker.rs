//! Another worker on this host, as all of a context's links to it share it.
//!
//! A link has no descriptor of its own. The worker's [socket](crate::transport::doorbell::SharedDoorbell) wakes it
//! and tells of its death, and the end of one link is a word in that link's memory.
//!
//! The service thread watches that socket. All of the worker's peers on the host have the same one, and Linux lets
//! a file be in only 500 `epoll` sets that are themselves in a set, as a worker's may be.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rustix::net::SendFlags;
use rustix_futex_sync::Mutex;
use slab::Slab;
use tokio::io::Interest;

use crate::Result;
use crate::memory::StatusPage;
use crate::sys::fork::Descriptor;
use crate::sys::process::Process;
use crate::sys::ready;
use crate::sys::shared::SharedMemory;
use crate::transport::doorbell::{Doorbell, DoorbellPage};
use crate::transport::poller::hangs_up_within;

/// How often the socket is looked at while the kernel has no room to watch it.
const UNWATCHED_INTERVAL: Duration = Duration::from_millis(100);

/// What the workers of one context have in common.
pub(crate) struct PeerContext {
    /// Its status page.
    pub(super) status: Arc<SharedMemory>,
    /// Present if we could tell that it is stopped. Otherwise it may never write to our memory.
    pub(super) watchable_process: Option<Process>,
}

pub(crate) struct PeerWorker {
    doorbell: DoorbellPage,
    pub(super) context: Arc<PeerContext>,
    socket: Arc<Descriptor>,
    has_gone: AtomicBool,
    /// The doorbell slots of our links to it.
    links: Mutex<Slab<(Weak<Doorbell>, usize)>>,
    /// The task that runs [`PeerWorker::watch`], which must end with this.
    pub watcher: OnceLock<Box<dyn Send + Sync>>,
}

/// While this lasts, a link's slot is rung when its peer has gone.
pub(super) struct DeathWatch(Arc<PeerWorker>, usize);

impl PeerContext {
    pub fn map(status: Descriptor, process: Option<Process>) -> Result<Self> {
        let watchable_process = process.filter(|process| process.can_be_watched());
        Ok(Self { status: Arc::new(StatusPage::map(&status)?), watchable_process })
    }
}

impl PeerWorker {
    pub fn map(context: Arc<PeerContext>, doorbell: Descriptor, socket: Descriptor) -> Result<Self> {
        Ok(Self::new(context, DoorbellPage::map(doorbell)?, socket))
    }

    pub(super) fn new(context: Arc<PeerContext>, doorbell: DoorbellPage, socket: Descriptor) -> Self {
        let (has_gone, links, watcher) = Default::default();
        Self { doorbell, context, socket: Arc::new(socket), has_gone, links, watcher }
    }

    pub(super) fn ring(&self, slot: usize) {
        if self.doorbell.ring(slot) {
            // A full socket has wake-ups waiting, and a closed one has nobody to wake.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
    }

    /// Waits until the worker has gone, and then tells the links.
    pub fn watch(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let (this, socket) = (Arc::downgrade(self), self.socket.clone());
        async move {
            while !hangs_up_within(&socket, Duration::ZERO) {
                if ready(socket.as_fd(), Interest::READABLE).await.is_err() {
                    tokio::time::sleep(UNWATCHED_INTERVAL).await;
                }
            }
            let Some(this) = this.upgrade() else { return };
            // A link that is added after this finds the flag, since each is read once when it is new.
            this.has_gone.store(true, SeqCst);
            for (_, (doorbell, slot)) in &*this.links.lock() {
                doorbell.upgrade().inspect(|doorbell| doorbell.ring(*slot));
            }
        }
    }

    pub(super) fn has_gone(&self) -> bool {
        self.has_gone.load(SeqCst)
    }

    pub(super) fn death_watch(self: &Arc<Self>, doorbell: &Arc<Doorbell>, slot: usize) -> DeathWatch {
        DeathWatch(self.clone(), self.links.lock().insert((Arc::downgrade(doorbell), slot)))
    }
}

impl Drop for DeathWatch {
    fn drop(&mut self) {
        self.0.links.lock().remove(self.1);
    }
}

/// The descriptor hangs up when the worker has gone.
impl AsFd for PeerWorker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
