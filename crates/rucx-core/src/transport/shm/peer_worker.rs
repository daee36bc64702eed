//! Another worker on this host, as all of a context's links to it share it.
//!
//! A link has no descriptor of its own. The worker's [socket](crate::transport::doorbell::SharedDoorbell) wakes it
//! and tells of its death, and the end of one link is a word in that link's memory.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::net::SendFlags;

use crate::Result;
use crate::memory::StatusPage;
use crate::sys::fork::Descriptor;
use crate::sys::shared::SharedMemory;
use crate::transport::doorbell::DoorbellPage;

pub(crate) struct PeerWorker {
    pub(super) doorbell: DoorbellPage,
    /// Its context's status page.
    pub(super) status: Arc<SharedMemory>,
    pub(super) socket: Descriptor,
}

impl PeerWorker {
    pub fn map(status: Descriptor, doorbell: Descriptor, socket: Descriptor) -> Result<Self> {
        Ok(Self {
            doorbell: DoorbellPage::map(doorbell)?,
            status: Arc::new(StatusPage::map(&status)?),
            socket,
        })
    }

    pub(super) fn ring(&self, slot: usize) {
        if self.doorbell.ring(slot) {
            // A full socket has wake-ups waiting, and a closed one has nobody to wake.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
    }
}

/// The descriptor hangs up when the worker has gone.
impl AsFd for PeerWorker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
