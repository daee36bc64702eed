//! The set of descriptors that a worker watches. It is also the descriptor that users sleep on.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::sys::fork::Descriptor;
use crate::{Error, Result};

/// What a descriptor stands for.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Waker,
    ShmPeer(usize),
    Tcp(usize),
}

impl Source {
    fn pack(self) -> EventData {
        EventData::new_u64(match self {
            Self::Waker => 0,
            Self::ShmPeer(index) => (index as u64) << 8 | 1,
            Self::Tcp(index) => (index as u64) << 8 | 2,
        })
    }

    fn unpack(data: EventData) -> Self {
        let index = (data.u64() >> 8) as usize;
        match data.u64() as u8 {
            1 => Self::ShmPeer(index),
            2 => Self::Tcp(index),
            _ => Self::Waker,
        }
    }
}

pub(super) struct Poller(Descriptor);

impl Poller {
    pub fn new() -> Result<Self> {
        let set =
            epoll::create(CreateFlags::CLOEXEC).map_err(|error| Error::system("creating a worker", error))?;
        Ok(Self(Descriptor::new(set)))
    }

    /// Watches for something to read, and with `writes` for room to write too.
    pub fn add(&self, fd: impl AsFd, source: Source, writes: bool) -> Result<()> {
        epoll::add(&self.0, fd, source.pack(), interest(writes))
            .map_err(|error| Error::system("watching a socket", error))
    }

    pub fn modify(&self, fd: impl AsFd, source: Source, writes: bool) {
        // This fails only for a descriptor that is not in the set, which is then polled directly.
        let _ = epoll::modify(&self.0, fd, source.pack(), interest(writes));
    }

    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Shows `handle` what is ready now, and whether it is ready for more than writing.
    pub fn poll(&self, mut handle: impl FnMut(Source, bool)) {
        let mut events = [MaybeUninit::<Event>::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) else { return };
        for &mut Event { flags, data, .. } in ready {
            // Loom cannot see that the kernel orders a wake-up after what its sender had stored.
            #[cfg(test)]
            crate::sys::sync::fence(std::sync::atomic::Ordering::SeqCst);
            handle(Source::unpack(data), flags != EventFlags::OUT);
        }
    }
}

/// Whether a socket's peer has closed it. Unread bytes do not hide that.
pub(super) fn has_hung_up(socket: impl AsFd) -> bool {
    rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

fn interest(writes: bool) -> EventFlags {
    if writes { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
