//! A worker's doorbell: one shared page in which others say that it has something to look at.
//!
//! Same-host peers set the bit of their link, and the service thread the bit for control events. The worker reads one
//! summary word a progress call, however many idle peers it has. The page also says whether the worker may be
//! asleep, in which case whoever rings must wake it through a descriptor.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::event::EventfdFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::memory::Regions;
use crate::sys::fork::{self, Descriptor};
use crate::sys::shared::{SharedMemory, create_file};
use crate::sys::sync::{AtomicBool, fence};
use crate::{Error, Result};

const BYTES: usize = 4096;
/// Bit 0 is for control events. Bit `n` says that a bit is set in the page's cache line `n`.
const SUMMARY: usize = 0;
const ASLEEP: usize = SUMMARY + 8;
const CONTROL_EVENT: u64 = 1;
const LINE: usize = 64;
/// Links beyond this many share bits.
pub(super) const SLOTS: usize = (BYTES - LINE) * 8;

/// The page, as its owner or a peer has it mapped.
#[derive(Clone)]
pub(crate) struct DoorbellPage(Arc<SharedMemory>);

impl DoorbellPage {
    pub fn map(file: impl AsFd) -> Result<Self> {
        Ok(Self(Arc::new(SharedMemory::map(file, 0..BYTES)?)))
    }

    /// A peer's way to mark a link, after a fence that follows the publication. Returns whether the caller must also
    /// wake the owner.
    pub(super) fn ring(&self, slot: usize) -> bool {
        let (offset, bit) = place_of(slot);
        // Whoever set the bit has seen to the wake-up, and a load leaves the cache line shared.
        self.0.word(offset).load(SeqCst) & bit == 0 && self.mark(slot)
    }

    /// The owner's way, which trusts no bit that is set: the peer may have been killed or stopped halfway through its ring.
    pub(super) fn mark(&self, slot: usize) -> bool {
        let (offset, bit) = place_of(slot);
        self.0.word(offset).fetch_or(bit, SeqCst);
        self.0.word(SUMMARY).fetch_or(1 << (offset / LINE), SeqCst);
        // Pairs with the fence in `set_asleep`.
        self.is_asleep()
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.0.word(ASLEEP).load(SeqCst) != 0
    }

    pub(super) fn set_asleep(&self, asleep: bool) {
        self.0.word(ASLEEP).store(asleep.into(), SeqCst);
        fence(SeqCst);
    }

    #[inline]
    pub(super) fn is_rung(&self) -> bool {
        self.0.word(SUMMARY).load(Relaxed) != 0
    }

    /// Clears the marks, calling `visit` for each link's. Returns whether there is a control event.
    pub(super) fn take_marks(&self, mut visit: impl FnMut(usize)) -> bool {
        let summary = self.0.word(SUMMARY).swap(0, SeqCst);
        for offset in
            ones(summary & !CONTROL_EVENT).flat_map(|line| (line * LINE..(line + 1) * LINE).step_by(8))
        {
            let word = self.0.word(offset);
            if word.load(SeqCst) != 0 {
                let marks = word.swap(0, SeqCst);
                // Pairs with the fence of a sender that found its bit still set.
                fence(SeqCst);
                ones(marks).for_each(|bit| visit((offset - LINE) * 8 + bit));
            }
        }
        summary & CONTROL_EVENT != 0
    }
}

/// The offset of a slot's word, and its bit there.
fn place_of(slot: usize) -> (usize, u64) {
    (LINE + slot % SLOTS / 8, 1 << (slot % 64))
}

fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(index)
    })
}

/// The owner's side: the page, and the descriptor by which this process wakes the worker.
pub(crate) struct Doorbell {
    pub page: DoorbellPage,
    /// Without this the worker has no shared-memory links to other workers.
    pub shared: Option<SharedDoorbell>,
    waker: Descriptor,
    signalled: AtomicBool,
}

/// What a worker gives its peers on this host.
pub(crate) struct SharedDoorbell {
    /// They map this.
    pub file: Descriptor,
    /// They all have this end of a socket pair. They write to it to wake the worker, and it hangs up when that is gone.
    pub peers_end: Descriptor,
    pub own_end: Descriptor,
}

impl SharedDoorbell {
    fn new() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let pair = || socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None);
        let ends =
            fork::postpone(|| pair().map(|(own, peers)| (Descriptor::new(own), Descriptor::new(peers))));
        let (own_end, peers_end) = ends.map_err(|error| Error::system("opening a socket", error))?;
        Ok(Self { file: create_file("rucx-doorbell", BYTES)?, peers_end, own_end })
    }
}

impl Doorbell {
    /// A worker that may use shared memory is given its context's regions, whose status page its peers need too.
    pub fn new(shared: Option<&Regions>) -> Result<Self> {
        let waker = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let waker = Descriptor::new(waker.map_err(|error| Error::system("creating a worker", error))?);
        let shared = shared
            .map(|regions| regions.status_page().and_then(|_| SharedDoorbell::new()))
            .and_then(|shared| {
                shared
                    .inspect_err(|error| tracing::warn!("this worker cannot use shared memory: {error}"))
                    .ok()
            });
        let page = match &shared {
            Some(shared) => DoorbellPage::map(&shared.file)?,
            None => DoorbellPage(Arc::new(SharedMemory::private(BYTES)?)),
        };
        Ok(Self { page, shared, waker, signalled: AtomicBool::new(false) })
    }

    /// Marks a link from within this process.
    pub(super) fn ring(&self, slot: usize) {
        if self.page.mark(slot) {
            self.wake();
        }
    }

    /// Returns whether the caller must also wake the worker.
    pub fn announce_event(&self) -> bool {
        self.page.0.word(SUMMARY).fetch_or(CONTROL_EVENT, SeqCst);
        self.page.is_asleep()
    }

    /// Makes the worker's descriptor readable until the next [`Doorbell::reset`].
    pub fn wake(&self) {
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }

    pub fn signal(&self) {
        self.signalled.store(true, SeqCst);
        self.wake();
    }

    /// Forgets earlier wake-ups, and returns whether one was a signal.
    pub fn reset(&self) -> bool {
        let _ = rustix::io::read(&self.waker, &mut [0; 8]);
        self.signalled.swap(false, SeqCst)
    }

    pub(super) fn waker(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }
}

#[test]
fn the_owner_hears_of_a_link_whose_peer_died_at_any_step_of_a_ring() {
    const SLOT: usize = 700;
    let has_set_only_the_bit = |page: &DoorbellPage| {
        let (offset, bit) = place_of(SLOT);
        page.0.word(offset).store(bit, SeqCst);
    };
    let has_not_woken_the_owner = |page: &DoorbellPage| assert!(page.ring(SLOT));
    for die in [has_set_only_the_bit, has_not_woken_the_owner] {
        let (doorbell, mut marked) = (Doorbell::new(None).unwrap(), Vec::new());
        doorbell.page.set_asleep(true);
        die(&doorbell.page);
        doorbell.ring(SLOT);
        assert_eq!(rustix::io::read(doorbell.waker(), &mut [0; 8]), Ok(8));
        doorbell.page.take_marks(|slot| marked.push(slot));
        assert_eq!(marked, [SLOT]);
    }
}
