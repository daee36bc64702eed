//! What the kernel knows of a TCP connection.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// Bytes written to the socket that the peer's kernel has not acknowledged.
pub(crate) fn undelivered(socket: impl AsFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut count) };
    count.max(0) as usize
}

/// How many segments have come from the peer's kernel, keep-alive probes included.
pub(crate) fn segments_heard(socket: impl AsFd) -> Option<u32> {
    field(socket, SEGMENTS_IN).map(u32::from_ne_bytes)
}

/// The bytes a second that the connection delivered when it was last busy.
pub(crate) fn delivery_rate(socket: impl AsFd) -> Option<u64> {
    field(socket, DELIVERY_RATE).map(u64::from_ne_bytes)
}

/// For how long an unread connection has been open, if nothing has come over it.
pub(crate) fn silence_since_opening(socket: impl AsFd) -> Duration {
    let millis = field(&socket, LAST_DATA_RECEIVED).filter(|_| rustix::io::ioctl_fionread(&socket) == Ok(0));
    Duration::from_millis(millis.map_or(0, u32::from_ne_bytes).into())
}

/// Whether a retransmission or a probe has had no answer.
pub(crate) fn is_unanswered(socket: impl AsFd) -> bool {
    field::<2>(socket, RETRANSMITS_AND_PROBES).is_some()
}

/// Whether the connection has been reset, or is over in both directions.
pub(crate) fn is_closed(socket: impl AsFd) -> bool {
    field(socket, STATE) == Some([TCP_CLOSE])
}

/// Keeps retransmissions and window probes at most `interval` apart. Linux before 6.15 cannot.
pub(crate) fn limit_backoff(socket: impl AsFd, interval: Duration) {
    let (fd, millis) = (socket.as_fd().as_raw_fd(), interval.as_millis() as libc::c_int);
    // SAFETY: the kernel reads one int.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw const millis).cast(), 4) };
}

const TCP_RTO_MAX_MS: libc::c_int = 44;
const TCP_CLOSE: u8 = 7;

/// Where fields lie in `struct tcp_info` of `linux/tcp.h`.
const STATE: usize = 0;
const RETRANSMITS_AND_PROBES: usize = 2;
const LAST_DATA_RECEIVED: usize = 52;
const SEGMENTS_IN: usize = 140;
const DELIVERY_RATE: usize = 160;

/// A field that is not zero, as an old kernel or a sandbox that imitates one would leave it.
fn field<const N: usize>(socket: impl AsFd, offset: usize) -> Option<[u8; N]> {
    let mut info = [0u8; 256];
    let mut size = info.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes to `info`.
    unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut size,
        )
    };
    info[offset..].first_chunk().copied().filter(|bytes| *bytes != [0; N])
}
