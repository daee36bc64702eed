//! Copying to and from a peer's memory.
//!
//! Each call is announced before the right to make it is checked, so that the target can
//! [revoke it](super::initiator). For a region that right is the target's epoch, and for a message its transfer word.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use super::initiator::{CLOSED, CmaInitiator};
use crate::memory::RemoteKey;
use crate::sys::fork::Birth;
use crate::sys::liveness;
use crate::sys::process::{List, MAX_COPY, Process, is_fault, thread_id};
use crate::sys::shared::SharedMemory;
use crate::sys::sync::AtomicBool;
use crate::transport::shm::PeerWorker;
use crate::transport::shm::segment::{Half, Segment, Side};
use crate::transport::{Doorbell, Fetched};

/// How often a call is made again after the target has revoked it in the belief that it was an earlier one.
const TRIES: usize = 8;
/// How often the service thread checks whether a peer whose link has closed has left its last call.
const CLOSING_POLL: Duration = Duration::from_millis(100);

/// Keeps a link open. Once it is dropped, the peer may unmap what we were copying.
pub(crate) struct ShmPeer {
    pub outgoing: Half,
    pub initiator: Arc<CmaInitiator>,
    /// Our own worker's. If its socket closed, the peer would take us for dead.
    doorbell: Arc<Doorbell>,
    birth: Birth,
}

impl ShmPeer {
    /// Must be called on the service thread.
    pub fn new(segment: &Segment, side: Side, doorbell: Arc<Doorbell>, worker: Arc<PeerWorker>) -> Self {
        let (outgoing, incoming) = segment.halves(side);
        let initiator = Arc::new(CmaInitiator::new(incoming, worker));
        Self { outgoing, initiator, doorbell, birth: Birth::now() }
    }

    /// Whether the peer has taken the link, has given it up, or has gone. Our worker hears of the second only from this.
    pub fn check_decision(&self) -> bool {
        let has_given_up = self.initiator.has_closed();
        if has_given_up && let Some(slot) = readers_slot(&self.initiator.half) {
            self.doorbell.ring(slot);
        }
        has_given_up || self.outgoing.decided.load(SeqCst) != 0 || self.initiator.worker.has_gone()
    }
}

/// The doorbell slot of the half's reader. One that has none yet looks at the half when it takes one.
fn readers_slot(half: &Half) -> Option<usize> {
    (half.slot.load(SeqCst) as usize).checked_sub(1)
}

impl Drop for ShmPeer {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        self.initiator.half.epoch.store(CLOSED, SeqCst);
        self.outgoing.closed.store(1, SeqCst);
        if let Some(slot) = readers_slot(&self.outgoing) {
            self.initiator.worker.ring(slot);
        }
        if self.initiator.has_announced_copy() {
            // A region that closes later finds the initiator only while somebody keeps it.
            let initiator = self.initiator.clone();
            self.initiator.service.spawn(async move {
                while initiator.has_announced_copy() && !initiator.hangs_up_within(Duration::ZERO) {
                    tokio::time::sleep(CLOSING_POLL).await;
                }
            });
        }
    }
}

/// A peer as the target of our copies.
pub(crate) struct CmaPeer {
    process: Process,
    status_page: Arc<SharedMemory>,
    outgoing: Half,
    refused: AtomicBool,
    pub initiator: Arc<CmaInitiator>,
}

impl CmaPeer {
    pub fn new(process: Process, peer: &ShmPeer) -> Arc<Self> {
        let status_page = peer.initiator.worker.context.status.clone();
        let (outgoing, initiator) = (peer.outgoing.clone(), peer.initiator.clone());
        Arc::new(Self { process, status_page, outgoing, refused: AtomicBool::new(false), initiator })
    }

    /// While this holds, the process id is still the peer's.
    fn is_alive(&self) -> bool {
        liveness::is_alive(&self.status_page)
    }

    pub fn is_usable(&self) -> bool {
        !self.refused.load(Relaxed) && self.is_alive()
    }

    /// Runs `copy`, or says that it `Faulted` or `Failed`. Once the system forbids it, it is not tried again.
    pub fn copy<T>(&self, copy: impl FnOnce(Process) -> io::Result<T>) -> Result<T, Fetched> {
        if !self.is_usable() {
            return Err(Fetched::Failed);
        }
        copy(self.process).map_err(|error| {
            if is_fault(&error) {
                return Fetched::Faulted;
            }
            tracing::debug!("cross-memory access is refused, so large messages go through the ring: {error}");
            self.refused.store(true, Relaxed);
            Fetched::Failed
        })
    }

    /// What to report of a copy that faulted, given its addresses in the peer.
    #[cold]
    pub fn fault_outcome(&self, address: u64, length: usize) -> Fetched {
        let outcome = fault_outcome(self.process, address, length);
        if self.is_alive() { outcome } else { Fetched::Failed }
    }

    /// Has `copy` read or write each part of `length` bytes, given with its address, while the key's region is open.
    /// After a failure the operation goes by message, so that the target can say why.
    pub fn copy_region(
        &self,
        key: &RemoteKey,
        address: u64,
        length: usize,
        mut copy: impl FnMut(Process, List<'_>, u64, Range<usize>) -> io::Result<()>,
    ) -> Fetched {
        for start in (0..length).step_by(MAX_COPY) {
            let (address, part) = (address + start as u64, start..length.min(start + MAX_COPY));
            match self.call_in_region(key, |process, list| copy(process, list, address, part.clone())) {
                Ok(true) => {}
                Err(Fetched::Faulted) => return self.fault_outcome(address, part.len()),
                Ok(false) | Err(_) => return Fetched::Failed,
            }
        }
        Fetched::Done
    }

    /// Has `call` make one call while the key's region is open. Returns whether it did.
    pub fn call_in_region(
        &self,
        key: &RemoteKey,
        mut call: impl FnMut(Process, List<'_>) -> io::Result<()>,
    ) -> Result<bool, Fetched> {
        self.copy(|process| {
            for _ in 0..TRIES {
                let announced = Call::announce(&self.outgoing, key.extent.id);
                if !self.is_open(key)? {
                    break;
                }
                if announced.make(|list| call(process, list))? {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }

    fn is_open(&self, key: &RemoteKey) -> io::Result<bool> {
        // The epoch changes whenever a region closes. Until then an earlier check holds, and saves a system call.
        let epoch = self.outgoing.epoch.load(SeqCst);
        if epoch == CLOSED || epoch == key.checked_epoch.load(Relaxed) {
            return Ok(epoch != CLOSED);
        }
        let mut record = [0; 32];
        let open = match self.process.read(key.record, &mut record) {
            Ok(()) => record == key.extent.words().map(u64::to_ne_bytes).as_flattened(),
            // The record has been freed.
            Err(error) if is_fault(&error) => false,
            Err(error) => return Err(error),
        };
        key.checked_epoch.store(if open { epoch } else { CLOSED }, Relaxed);
        Ok(open)
    }
}

/// Some memory faults for the kernel's copy alone, and can still go through the ring.
#[cold]
pub(super) fn fault_outcome(process: Process, address: u64, length: usize) -> Fetched {
    let addresses = address..address.saturating_add(length as u64);
    if process.has_unpinnable(addresses) { Fetched::Failed } else { Fetched::Faulted }
}

/// A cross-memory call that its target knows of, until this is dropped.
pub(crate) struct Call<'a>(&'a Half);

impl<'a> Call<'a> {
    /// The subject is a region's id, or [`ASSISTING`](super::initiator::ASSISTING).
    pub fn announce(outgoing: &'a Half, subject: u64) -> Self {
        outgoing.list().reset();
        outgoing.call_thread.store(thread_id(), Relaxed);
        outgoing.call_subject.store(subject, SeqCst);
        Self(outgoing)
    }

    /// Returns false if the target had revoked the call, and nothing was copied.
    pub fn make(&self, call: impl FnOnce(List<'_>) -> io::Result<()>) -> io::Result<bool> {
        match call(self.0.list()) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && self.0.list().is_revoked() => {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.call_subject.store(0, Release);
    }
}
