//! The process at the other end of a link, and the rules for copying to and from its memory.
//!
//! Each call is announced before the right to make it is checked, so that the memory's owner can
//! [prevent it](super::guest). For a region that right is the owner's epoch, and for a message its ticket.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use rustix::net::Shutdown;
use tokio::runtime::Handle;

use super::guest::{CLOSED, CmaInitiator};
use super::link::CmaPeer;
use super::segment::{Half, Segment, Side};
use crate::memory::{CopyGuard, RemoteKey};
use crate::sys::fork::{Birth, Descriptor};
use crate::sys::process::{List, MOST_AT_ONCE, Process, is_fault, thread_id};
use crate::transport::Fetched;

/// How often a call is made again after the owner has revoked it in the belief that it was an earlier one.
const TRIES: usize = 8;
/// How often the service thread looks whether a neighbour whose link has closed has left its last call.
const DEPARTURE_POLL: Duration = Duration::from_millis(100);

pub(crate) struct ShmPeer {
    pub(super) outgoing: Half,
    pub initiator: Arc<CmaInitiator>,
    birth: Birth,
}

impl ShmPeer {
    /// Must be called on the service thread.
    pub fn new(segment: &Segment, side: Side, socket: Descriptor) -> Self {
        let (outgoing, incoming) = segment.halves(side);
        Self {
            outgoing,
            initiator: Arc::new(CmaInitiator::new(incoming, socket, Handle::current())),
            birth: Birth::now(),
        }
    }

    /// Announces one call for a region, or for [`HELPING`](super::guest::HELPING).
    pub(super) fn announce(&self, subject: u64) -> Call<'_> {
        self.outgoing.list().reset();
        self.outgoing.visitor().store(thread_id(), Relaxed);
        self.outgoing.visiting().store(subject, SeqCst);
        Call(&self.outgoing)
    }

    fn is_open(&self, process: Process, key: &RemoteKey) -> io::Result<bool> {
        let epoch = self.outgoing.epoch().load(SeqCst);
        if epoch == CLOSED || epoch == key.checked_epoch.load(Relaxed) {
            return Ok(epoch != CLOSED);
        }
        let mut record = [0; 32];
        let open = match process.read(key.record, &mut record) {
            Ok(()) => record == key.extent.words().map(u64::to_ne_bytes).as_flattened(),
            // The record has been freed.
            Err(error) if is_fault(&error) => false,
            Err(error) => return Err(error),
        };
        key.checked_epoch.store(if open { epoch } else { CLOSED }, Relaxed);
        Ok(open)
    }

    /// Begins a visit to the key's region, or joins one, if the region is open.
    pub(super) fn begin_visit(
        &self,
        process: Process,
        key: &RemoteKey,
        joined: Option<Arc<Visit>>,
    ) -> io::Result<Option<Arc<Visit>>> {
        let visit = joined.unwrap_or_else(|| {
            self.outgoing.gpu_visit().store(Visit::word(key.extent.id), SeqCst);
            Arc::new(Visit(self.outgoing.clone()))
        });
        Ok(self.is_open(process, key)?.then_some(visit))
    }
}

impl Drop for ShmPeer {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        self.initiator.half.epoch().store(CLOSED, SeqCst);
        // Others may keep the socket open, but the neighbour must hear now that we copy no more.
        let _ = rustix::net::shutdown(&self.initiator.socket, Shutdown::Write);
        if self.initiator.is_inside() {
            // A region that closes later finds the guest only while somebody keeps it.
            let guest = self.initiator.clone();
            self.initiator.service.spawn(async move {
                while guest.is_inside() && !guest.hangs_up_within(Duration::ZERO) {
                    tokio::time::sleep(DEPARTURE_POLL).await;
                }
            });
        }
    }
}

/// A cross-memory call that its target knows of, until this is dropped.
pub(super) struct Call<'a>(&'a Half);

impl Call<'_> {
    /// Makes the call. Returns false if the target had revoked it, and nothing was copied.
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
        self.0.visiting().store(0, Release);
    }
}

/// The way into one region of a neighbour. Where a copy fails, the target can say why.
pub(crate) struct Visitor<'a> {
    pub(super) neighbour: &'a ShmPeer,
    pub(super) reach: &'a CmaPeer,
    pub(super) key: &'a RemoteKey,
}

impl Visitor<'_> {
    pub fn write(self, address: u64, bytes: &[u8]) -> Fetched {
        self.copy(address, bytes.len(), |process, list, start, end| {
            process.write_listed(list, address + start as u64, &bytes[start..end])
        })
    }

    pub fn read(self, address: u64, room: &mut [u8]) -> Fetched {
        self.copy(address, room.len(), |process, list, start, end| {
            process.read_listed(list, address + start as u64, &mut room[start..end])
        })
    }

    fn copy(
        self,
        address: u64,
        length: usize,
        mut part: impl FnMut(Process, List<'_>, usize, usize) -> io::Result<()>,
    ) -> Fetched {
        let Self { neighbour, reach, key } = self;
        for start in (0..length).step_by(MOST_AT_ONCE) {
            let end = length.min(start + MOST_AT_ONCE);
            let copied = reach.copy(|process| {
                for _ in 0..TRIES {
                    let call = neighbour.announce(key.extent.id);
                    if !neighbour.is_open(process, key)? {
                        break;
                    }
                    if call.make(|list| part(process, list, start, end))? {
                        return Ok(true);
                    }
                }
                Ok(false)
            });
            match copied {
                Ok(true) => {}
                Err(Fetched::Faulted) => return reach.judge_fault(address + start as u64, end - start),
                Ok(false) | Err(_) => return Fetched::Failed,
            }
        }
        Fetched::Done
    }
}

/// A visit that lasts until it is dropped, for copies that a GPU makes. A link has one at a time.
///
/// Only the visitor can tell when its GPU is done. An owner may leave a stopped visitor behind if that only reads,
/// since it can still be told that its bytes are void.
pub(crate) struct Visit(Half);

impl Visit {
    const WRITES: u64 = 1;
    const REVOKED: u64 = 2;

    /// A region's id, with room for the flags, and never 0.
    fn word(region: u64) -> u64 {
        region << 3 | 4
    }

    /// The owner's side. Returns whether the visitor that writes `half` can do the closed region no more harm.
    pub(super) fn try_expel(half: &Half, region: u64, is_stopped: impl FnOnce() -> bool) -> bool {
        let (word, reading) = (half.gpu_visit(), Self::word(region));
        match word.load(SeqCst) {
            found if found == reading => {
                is_stopped()
                    && word.compare_exchange(reading, reading | Self::REVOKED, SeqCst, SeqCst).is_ok()
            }
            found => found != reading | Self::WRITES,
        }
    }
}

impl CopyGuard for Visit {
    fn begin_writing(&self) -> bool {
        let mark = |word| (word & Self::REVOKED == 0).then_some(word | Self::WRITES);
        self.0.gpu_visit().fetch_update(SeqCst, SeqCst, mark).is_ok()
    }

    fn is_intact(&self) -> bool {
        self.0.gpu_visit().load(SeqCst) & Self::REVOKED == 0
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.gpu_visit().store(0, Release);
    }
}
