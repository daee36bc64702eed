//! What the kernel knows of a TCP connection.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use linux_raw_sys::net::{TCP_RTO_MAX_MS, tcp_info};
use socket2::{SockRef, TcpKeepalive};

/// The kernel does not export its `tcpi_state`s.
const TCP_CLOSE: u8 = 7;
/// The limits on the seconds between keep-alive probes, and on their number.
const MAX_INTERVAL: u64 = 120;
const MAX_PROBES: u64 = 127;

/// Bytes written to the socket that the peer's kernel has not acknowledged.
pub(crate) fn undelivered(socket: impl AsFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut count) };
    count.max(0) as usize
}

/// How many segments have come from the peer's kernel, keep-alive probes included.
pub(crate) fn segments_received(socket: impl AsFd) -> Option<u32> {
    Some(info(socket).tcpi_segs_in).filter(|&count| count != 0)
}

/// The bytes a second that the connection delivered when it was last busy.
pub(crate) fn delivery_rate(socket: impl AsFd) -> Option<u64> {
    Some(info(socket).tcpi_delivery_rate).filter(|&rate| rate != 0)
}

/// For how long an unread connection has been open, if nothing has come over it.
pub(crate) fn silence_since_opening(socket: impl AsFd) -> Duration {
    let is_silent = rustix::io::ioctl_fionread(&socket) == Ok(0);
    Duration::from_millis(if is_silent { info(socket).tcpi_last_data_recv.into() } else { 0 })
}

/// Whether a retransmission or a probe has had no answer.
pub(crate) fn is_unanswered(socket: impl AsFd) -> bool {
    let info = info(socket);
    info.tcpi_retransmits != 0 || info.tcpi_probes != 0
}

/// Whether the connection has been reset, or is over in both directions.
pub(crate) fn is_closed(socket: impl AsFd) -> bool {
    info(socket).tcpi_state == TCP_CLOSE
}

/// Has the kernel give up on an idle connection after `timeout` of silence, and probe often enough for the peer's
/// time-out too. If it cannot count that long, it would give up too early, and so is left as it is.
pub(crate) fn keep_alive(socket: impl AsFd, timeout: Duration, peer_timeout: Duration) {
    if timeout.as_secs() > MAX_INTERVAL * MAX_PROBES {
        return;
    }
    let interval = (timeout.min(peer_timeout).as_secs() / 4).clamp(1, MAX_INTERVAL);
    let probes = (timeout.as_secs() / interval).saturating_sub(1).clamp(1, MAX_PROBES);
    let interval = Duration::from_secs(interval);
    let options = TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(probes as u32);
    let _ = SockRef::from(&socket).set_tcp_keepalive(&options);
    limit_backoff(socket, interval);
}

/// Keeps retransmissions and window probes at most `interval` apart. Linux before 6.15 cannot.
fn limit_backoff(socket: impl AsFd, interval: Duration) {
    let (fd, millis) = (socket.as_fd().as_raw_fd(), interval.as_millis() as libc::c_int);
    // SAFETY: the kernel reads one int.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS as _, (&raw const millis).cast(), 4) };
}

/// Fields that an old kernel, or a sandbox that imitates one, does not know stay zero.
fn info(socket: impl AsFd) -> tcp_info {
    let (fd, mut size) = (socket.as_fd().as_raw_fd(), size_of::<tcp_info>() as libc::socklen_t);
    // SAFETY: the struct is plain integers, and the kernel writes at most `size` bytes to it.
    unsafe {
        let mut info: tcp_info = std::mem::zeroed();
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut size);
        info
    }
}
