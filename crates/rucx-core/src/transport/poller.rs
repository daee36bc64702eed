//! The `epoll` set of one worker, which its transports share. It is also the descriptor that users sleep on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::LinkId;
use crate::sys::fork::Descriptor;
use crate::{Error, Result};

/// The data of a descriptor that only ends a sleep. These are the bytes of no [`LinkId`].
const WAKER: u64 = u64::MAX;

#[derive(Clone)]
pub(crate) struct Poller(Arc<Descriptor>);

impl Poller {
    pub fn new() -> Result<Self> {
        let set =
            epoll::create(CreateFlags::CLOEXEC).map_err(|error| Error::system("creating a worker", error))?;
        Ok(Self(Arc::new(Descriptor::new(set))))
    }

    pub fn add_waker(&self, fd: impl AsFd) -> Result<()> {
        self.add_data(fd, WAKER, false)
    }

    /// Watches for something to read, and with `writes` for room to write too.
    pub fn add(&self, fd: impl AsFd, link: LinkId, writes: bool) -> Result<()> {
        self.add_data(fd, zerocopy::transmute!(link), writes)
    }

    fn add_data(&self, fd: impl AsFd, data: u64, writes: bool) -> Result<()> {
        epoll::add(self, fd, EventData::new_u64(data), interest(writes))
            .map_err(|error| Error::system("watching a socket", error))
    }

    pub fn modify(&self, fd: impl AsFd, link: LinkId, writes: bool) {
        // This fails only for a descriptor that is not in the set, which is then polled directly.
        let _ = epoll::modify(self, fd, EventData::new_u64(zerocopy::transmute!(link)), interest(writes));
    }

    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(self, fd);
    }

    /// Shows `handle` the links that are ready now, and whether each is ready for more than writing.
    pub fn poll(&self, mut handle: impl FnMut(LinkId, bool)) {
        let mut events = [MaybeUninit::<Event>::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(self, &mut events, Some(&Timespec::default())) else { return };
        for &mut Event { flags, data, .. } in ready {
            // Loom cannot see that the kernel orders a wake-up after what its sender had stored.
            #[cfg(test)]
            crate::sys::sync::fence(std::sync::atomic::Ordering::SeqCst);
            if let Ok(link) = zerocopy::try_transmute!(data.u64()) {
                handle(link, flags != EventFlags::OUT);
            }
        }
    }
}

/// Whether a socket's peer has closed it, or does so within a time below a second. Unread bytes do not hide that.
pub(super) fn hangs_up_within(socket: impl AsFd, time: Duration) -> bool {
    let time = Timespec { tv_sec: 0, tv_nsec: time.subsec_nanos().into() };
    rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&time)) == Ok(1)
}

fn interest(writes: bool) -> EventFlags {
    if writes { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
