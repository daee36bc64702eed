//! A connected TCP socket, as the worker and the service thread's watchdog share it.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, Shutdown};

use crate::sys::fork::Descriptor;
use crate::transport::peer_lost;
use crate::{Error, ErrorKind};

pub(crate) struct Socket {
    fd: Descriptor,
    /// The silence after which the peer counts as dead.
    pub patience: Duration,
    /// Something was written since the watchdog last found everything delivered.
    pub written: AtomicBool,
    /// Why the connection ended, if a write or the watchdog found out first.
    verdict: OnceLock<Error>,
}

impl Socket {
    pub fn new(fd: Descriptor, patience: Duration) -> Self {
        Self { fd, patience, written: AtomicBool::new(true), verdict: OnceLock::new() }
    }

    /// Writes what the kernel takes. A broken socket takes nothing: its reader, having first read all
    /// that did arrive, reports it.
    pub(super) fn write(&self, parts: &[IoSlice<'_>]) -> usize {
        let result = match parts {
            [bytes] => rustix::net::send(&self.fd, bytes, SendFlags::NOSIGNAL),
            _ => rustix::net::sendmsg(
                &self.fd,
                parts,
                &mut SendAncillaryBuffer::default(),
                SendFlags::NOSIGNAL,
            ),
        };
        self.written.store(true, Relaxed);
        result.unwrap_or_else(|error| {
            if !matches!(error, Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) {
                self.cause(Some(error));
            }
            0
        })
    }

    /// Ends a connection whose peer has fallen silent, which the worker then notices.
    pub fn condemn(&self) {
        self.cause(Some(Errno::TIMEDOUT));
        let _ = rustix::net::shutdown(&self.fd, Shutdown::Both);
    }

    /// The first known reason for the connection's end.
    pub(super) fn cause(&self, error: Option<Errno>) -> Error {
        let explain = || match error {
            None | Some(Errno::CONNRESET | Errno::PIPE | Errno::CONNABORTED) => peer_lost(),
            // The kernel reports a route's complaint in place of the time-out, if there was one.
            Some(
                Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN | Errno::NETDOWN,
            ) => {
                let text = format!(
                    "silent for {:?}: its host is down or the link is cut (see PEER_TIMEOUT)",
                    self.patience
                );
                Error::new(ErrorKind::TimedOut, text)
            }
            Some(error) => Error::system("the connection broke", error),
        };
        self.verdict.get_or_init(explain).clone()
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
