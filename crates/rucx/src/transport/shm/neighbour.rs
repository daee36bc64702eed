//! The process at the other end of a link, and the rules for copying to and from its regions.
//!
//! Before a copy the initiator says which region it visits, and then reads the target's epoch. To
//! close a region the target changes its epoch, and then waits until nobody visits it. Each stores
//! before it loads, so one of them sees the other.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::segment::{Half, Segment, Side};
use crate::memory::RemoteKey;
use crate::sys::fork::{Birth, Descriptor};
use crate::sys::process::Process;

const CLOSED: u64 = 0;

pub(crate) struct Neighbour {
    pub(super) outgoing: Half,
    pub(super) incoming: Half,
    /// Carries wake-ups, and hangs up when the neighbour has gone.
    pub socket: Descriptor,
    birth: Birth,
}

impl Neighbour {
    pub fn new(segment: &Segment, side: Side, socket: Descriptor) -> Self {
        let (outgoing, incoming) = segment.halves(side);
        Self { outgoing, incoming, socket, birth: Birth::now() }
    }

    pub fn announce_epoch(&self, epoch: u64) {
        self.incoming.epoch().store(epoch, SeqCst);
    }

    /// Waits until the neighbour is not copying to or from `region`, or any region.
    pub fn await_exit(&self, region: Option<u64>) {
        let mut patience = Duration::ZERO;
        loop {
            let visited = self.incoming.visiting().load(SeqCst);
            if visited == 0
                || region.is_some_and(|region| region != visited)
                || self.hangs_up_within(patience)
            {
                return;
            }
            patience = (patience * 2).clamp(Duration::from_micros(1), Duration::from_millis(10));
        }
    }

    fn hangs_up_within(&self, time: Duration) -> bool {
        let time = Timespec { tv_sec: 0, tv_nsec: time.subsec_nanos().into() };
        rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Some(&time)) == Ok(1)
    }

    /// Runs `copy` while the key's region is known to be open. Otherwise it returns `Ok(false)`, and
    /// the target can say why.
    pub(super) fn visit(
        &self,
        process: Process,
        key: &RemoteKey,
        copy: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<bool> {
        self.outgoing.visiting().store(key.extent.id, SeqCst);
        let result =
            self.is_open(process, key).and_then(|open| if open { copy().map(|()| true) } else { Ok(false) });
        self.outgoing.visiting().store(0, Release);
        result
    }

    fn is_open(&self, process: Process, key: &RemoteKey) -> io::Result<bool> {
        let epoch = self.outgoing.epoch().load(SeqCst);
        if epoch == CLOSED || epoch == key.checked_epoch.load(Relaxed) {
            return Ok(epoch != CLOSED);
        }
        let mut record = [0; 32];
        process.read(key.record, &mut record)?;
        let open = record == key.extent.words().map(u64::to_ne_bytes).as_flattened();
        key.checked_epoch.store(if open { epoch } else { CLOSED }, Relaxed);
        Ok(open)
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            self.announce_epoch(CLOSED);
            self.await_exit(None);
        }
    }
}

/// A visit that lasts until it is dropped, for copies that a GPU makes. A link has one at a time.
pub(crate) struct Visit(Half);

impl Neighbour {
    /// Begins a visit to the key's region, or joins one, if the region is open.
    pub(super) fn begin_visit(
        &self,
        process: Process,
        key: &RemoteKey,
        joined: Option<Arc<Visit>>,
    ) -> io::Result<Option<Arc<Visit>>> {
        self.outgoing.visiting().store(key.extent.id, SeqCst);
        let visit = joined.unwrap_or_else(|| Arc::new(Visit(self.outgoing.clone())));
        Ok(self.is_open(process, key)?.then_some(visit))
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.visiting().store(0, Release);
    }
}
