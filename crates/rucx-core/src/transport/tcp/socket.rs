//! A connected TCP socket, as the worker and the service thread's watchdog share it.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, Shutdown};
use tokio::sync::Notify;

use crate::config::FOREVER;
use crate::sys::fork::Descriptor;
use crate::sys::tcp_state;
use crate::transport::{peer_lost, unmapped_buffer};
use crate::{Error, ErrorKind};

pub(crate) struct Socket {
    fd: Descriptor,
    /// The milliseconds of silence after which the peer counts as dead.
    timeout: AtomicU64,
    /// Something was written since the watchdog last found everything delivered.
    pub written: AtomicBool,
    /// Wakes the watchdog when that is set.
    watchdog: Arc<Notify>,
    /// Why the connection ended, if a write or the watchdog found out first.
    cause: OnceLock<Error>,
}

impl Socket {
    pub fn new(fd: Descriptor, timeout: Duration, watchdog: Arc<Notify>) -> Self {
        let (written, cause) = Default::default();
        Self { fd, timeout: AtomicU64::new(timeout.as_millis() as u64), written, watchdog, cause }
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout.load(Relaxed))
    }

    pub(super) fn set_timeout(&self, timeout: Duration) {
        self.timeout.store(timeout.as_millis() as u64, Relaxed);
        tcp_state::keep_alive(self, timeout, timeout);
    }

    /// Writes what the kernel takes. A broken socket takes nothing: its reader, having first read all
    /// that did arrive, reports it. If `more_follows` at once, the kernel keeps a part-filled segment for that.
    pub(super) fn write(&self, parts: &[IoSlice<'_>], more_follows: bool) -> usize {
        let flags = if more_follows { SendFlags::NOSIGNAL | SendFlags::MORE } else { SendFlags::NOSIGNAL };
        let result = match parts {
            [bytes] => rustix::net::send(&self.fd, bytes, flags),
            _ => rustix::net::sendmsg(&self.fd, parts, &mut SendAncillaryBuffer::default(), flags),
        };
        if !self.written.load(Relaxed) {
            self.written.store(true, Relaxed);
            self.watchdog.notify_one();
        }
        result.unwrap_or_else(|error| {
            if !matches!(error, Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) {
                // After a bad buffer the connection is sound, but in the middle of a record that cannot be finished.
                self.end(error);
            }
            0
        })
    }

    /// Sends a segment that was kept for more.
    pub(super) fn push(&self) {
        // Setting this option has that effect even where it is set already.
        let _ = rustix::net::sockopt::set_tcp_nodelay(&self.fd, true);
    }

    /// Ends a connection whose peer has fallen silent, which the worker then notices.
    pub fn time_out(&self) {
        self.end(Errno::TIMEDOUT);
    }

    /// What has arrived can still be read, and then the reader finds the end. No FIN is sent, so the kernel's count
    /// of unacknowledged bytes stays true. The peer is told when the worker closes the link.
    fn end(&self, error: Errno) {
        self.cause(Some(error));
        let _ = rustix::net::shutdown(&self.fd, Shutdown::Read);
    }

    /// The first known reason for the connection's end.
    pub(super) fn cause(&self, error: Option<Errno>) -> Error {
        let explain = || match error {
            None | Some(Errno::CONNRESET | Errno::PIPE | Errno::CONNABORTED) => peer_lost(),
            // The kernel reports a route's complaint in place of the time-out, if there was one.
            Some(
                Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN | Errno::NETDOWN,
            ) => {
                let time = match self.timeout() {
                    FOREVER => "as long as the kernel waits".to_owned(),
                    timeout => format!("{timeout:?}"),
                };
                let text =
                    format!("silent for {time}: its host is down or the link is cut (see PEER_TIMEOUT)");
                Error::new(ErrorKind::TimedOut, text)
            }
            Some(Errno::FAULT) => unmapped_buffer(),
            Some(error) => Error::system("the connection broke", error),
        };
        self.cause.get_or_init(explain).clone()
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
