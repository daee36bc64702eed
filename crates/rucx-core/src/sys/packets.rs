//! Unix sockets that carry whole packets, with descriptors, between the processes of one user.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, Shutdown,
};
use socket2::{Domain, SockAddr, SockRef, Socket, Type};

use super::fork::{self, Descriptor};
use super::limit;
use super::process::Process;

const CONTROL: usize = rustix::cmsg_space!(ScmRights(2));

fn new_socket() -> io::Result<Descriptor> {
    fork::postpone(|| Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None).map(Descriptor::new))
}

pub(crate) struct Listener(Descriptor);

impl Listener {
    /// A name that starts with a zero is abstract.
    pub fn new(name: &Path) -> io::Result<Self> {
        let socket = new_socket()?;
        SockRef::from(&socket).bind(&SockAddr::unix(name)?)?;
        SockRef::from(&socket).listen(libc::SOMAXCONN)?;
        Ok(Self(socket))
    }

    /// Waits for a process of this user's. Returns `None` after [`Self::shut_down`].
    pub fn accept(&self) -> io::Result<Option<Packets>> {
        loop {
            let mut wait = [PollFd::new(&self.0, PollFlags::IN)];
            retry_on_intr(|| poll(&mut wait, None))?;
            if wait[0].revents().contains(PollFlags::HUP) {
                return Ok(None);
            }
            match fork::postpone(|| SockRef::from(&self.0).accept().map(|(new, _)| Descriptor::new(new))) {
                Ok(new) if is_same_user(&new) => return Ok(Some(Packets(new))),
                Ok(_) => {}
                Err(error) => match Errno::from_io_error(&error) {
                    Some(Errno::AGAIN | Errno::CONNABORTED | Errno::INTR) => {}
                    Some(Errno::MFILE) if limit::double_limit() => {}
                    _ => return Err(error),
                },
            }
        }
    }

    pub fn shut_down(&self) {
        let _ = rustix::net::shutdown(&self.0, Shutdown::Both);
    }
}

fn is_same_user(socket: &Descriptor) -> bool {
    getsockopt(socket, sockopt::PeerCredentials)
        .is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

/// A connection. Any number of threads may use it at once.
pub(crate) struct Packets(Descriptor);

impl Packets {
    /// This never waits, also if the listener's process is stopped.
    pub fn connect(name: &Path) -> io::Result<Self> {
        let socket = new_socket()?;
        SockRef::from(&socket).connect(&SockAddr::unix(name)?)?;
        SockRef::from(&socket).set_nonblocking(false)?;
        if is_same_user(&socket) { Ok(Self(socket)) } else { Err(io::ErrorKind::PermissionDenied.into()) }
    }

    /// The process at the other end, unless a PID namespace hides it.
    pub fn peer(&self) -> Option<Process> {
        Process::behind(&self.0)
    }

    pub fn stays_in_process(&self) -> bool {
        self.peer().is_some_and(|peer| peer.0 == Process::this().0)
    }

    /// Waits for room. A packet takes at most two descriptors.
    pub fn send(&self, packet: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        loop {
            match rustix::net::sendmsg(&self.0, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL) {
                Err(Errno::INTR) => {}
                // Descriptors that are on their way count against the sender's limit.
                Err(Errno::TOOMANYREFS) if limit::double_limit() => {}
                result => return Ok(result.map(drop)?),
            }
        }
    }

    /// Returns whether the packet has gone.
    pub fn try_send(&self, packet: &[u8]) -> bool {
        rustix::net::send(&self.0, packet, SendFlags::NOSIGNAL | SendFlags::DONTWAIT).is_ok()
    }

    /// Waits for a packet, and returns it with the descriptors that we had room for. `None` is the connection's end.
    pub fn receive<'a>(&self, room: &'a mut [u8]) -> Option<(&'a [u8], Vec<Descriptor>)> {
        let mut space = [MaybeUninit::uninit(); CONTROL];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive = || {
            rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(room)], &mut control, RecvFlags::CMSG_CLOEXEC)
        };
        let (length, mut files) = (retry_on_intr(receive).ok()?.bytes, Vec::new());
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received.map(Descriptor::new));
            }
        }
        (length > 0).then_some((&room[..length], files))
    }

    pub fn is_readable_within(&self, time: Duration) -> bool {
        self.has_within(PollFlags::IN, time)
    }

    pub fn hangs_up_within(&self, time: Duration) -> bool {
        self.has_within(PollFlags::RDHUP, time)
    }

    fn has_within(&self, event: PollFlags, time: Duration) -> bool {
        let time = Timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
        poll(&mut [PollFd::new(&self.0, event)], Some(&time)) == Ok(1)
    }

    /// The peer reads the connection's end.
    pub fn stop_sending(&self) {
        let _ = rustix::net::shutdown(&self.0, Shutdown::Write);
    }

    /// Ends the connection for both sides, and wakes the threads that wait on it.
    pub fn shut_down(&self) {
        let _ = rustix::net::shutdown(&self.0, Shutdown::Both);
    }
}
