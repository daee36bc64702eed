//! Noticing that a TCP peer has fallen silent, and seeing a closed socket's last bytes off.
//!
//! Only the peer's kernel has to answer, so a peer that computes for hours stays alive. Keep-alive probes
//! cover a socket with nothing to deliver. The kernel sends none for one that has, which the watchdog covers.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rucx_verbs::Iface;
use rustix::net::{RecvFlags, Shutdown};
use rustix_futex_sync::Mutex;
use socket2::{SockRef, TcpKeepalive};

use super::{ContextShared, Service, rdma};
use crate::sys::tcp_state;
use crate::transport::tcp::Socket;

const ROUND: Duration = Duration::from_millis(250);
/// How long a closed socket is kept while its peer takes nothing.
const LINGER: Duration = Duration::from_secs(2);
/// The kernel's limits on the seconds between probes, and on their number.
const LONGEST_INTERVAL: u64 = 120;
const MOST_PROBES: u64 = 127;

/// Has the kernel give up after `timeout` of silence, and probe often enough for the peer's time-out too.
pub(super) fn keep_alive(socket: impl AsFd, timeout: Duration, peer_timeout: Duration) {
    let interval = (timeout.min(peer_timeout).as_secs() / 4).clamp(1, LONGEST_INTERVAL);
    let probes = (timeout.as_secs() / interval).saturating_sub(1).max(1);
    let interval = Duration::from_secs(interval);
    let options = TcpKeepalive::new().with_time(interval).with_interval(interval);
    let fd = socket.as_fd();
    let socket = SockRef::from(&fd);
    if timeout.as_secs() <= LONGEST_INTERVAL * MOST_PROBES {
        let _ = socket.set_tcp_keepalive(&options.with_retries(probes.min(MOST_PROBES) as u32));
        tcp_state::limit_backoff(fd, interval);
    }
    let _ = socket.set_tcp_nodelay(true);
}

#[derive(Default)]
pub(super) struct Watchdog(Mutex<Vec<Ward>>);

struct Ward {
    socket: Weak<Socket>,
    /// The count of the peer's segments, and when it last changed, while something is undelivered.
    heard: Option<(u32, Instant)>,
    /// At the last round the kernel was waiting for an answer to a probe or a retransmission.
    was_unanswered: bool,
}

/// Watches a socket for as long as it lives. This must run on the service thread.
pub(super) fn guard(site: &Arc<ContextShared>, socket: &Arc<Socket>) {
    let mut wards = site.watchdog.0.lock();
    wards.push(Ward { socket: Arc::downgrade(socket), heard: None, was_unanswered: false });
    if wards.len() == 1 {
        tokio::spawn(patrol(site.clone()));
    }
}

async fn patrol(site: Arc<ContextShared>) {
    loop {
        tokio::time::sleep(ROUND).await;
        let mut wards = site.watchdog.0.lock();
        wards.retain_mut(Ward::check);
        if wards.is_empty() {
            return wards.shrink_to_fit();
        }
    }
}

impl Ward {
    /// Returns whether the socket needs watching any longer.
    fn check(&mut self) -> bool {
        let Some(socket) = self.socket.upgrade() else { return false };
        let busy = (socket.written.swap(false, Relaxed) || self.heard.is_some())
            && tcp_state::undelivered(&*socket) > 0;
        let Some(count) = busy.then(|| tcp_state::segments_heard(&*socket)).flatten() else {
            self.heard = None;
            return true;
        };
        let since =
            self.heard.filter(|(before, _)| *before == count).map_or_else(Instant::now, |(_, since)| since);
        self.heard = Some((count, since));
        // Two peers whose buffers are both full may have nothing to say for longer than the time-out.
        let unanswered = tcp_state::is_unanswered(&*socket);
        let dead = std::mem::replace(&mut self.was_unanswered, unanswered)
            && unanswered
            && since.elapsed() >= socket.timeout;
        if dead {
            socket.time_out();
        }
        !dead
    }
}

/// Closes a socket once the peer has what was written. To close it with unread bytes would discard those.
pub(crate) fn linger(service: &Service, socket: Arc<Socket>) {
    let mut left = tcp_state::undelivered(&*socket);
    if left == 0 {
        return;
    }
    let _ = rustix::net::shutdown(&*socket, Shutdown::Write);
    service.finish(async move {
        let (mut moved_at, mut pause) = (Instant::now(), Duration::from_millis(1));
        loop {
            // With this flag TCP drops the bytes, and copies none.
            let drained = rustix::net::recv(&*socket, &mut vec![0; 1 << 16][..], RecvFlags::TRUNC);
            let now_left = tcp_state::undelivered(&*socket);
            if now_left < std::mem::replace(&mut left, now_left) {
                moved_at = Instant::now();
            }
            // The end of the stream counts as one byte.
            if left <= 1 || moved_at.elapsed() >= LINGER || tcp_state::is_closed(&*socket) {
                return;
            }
            if !matches!(drained, Ok((_, 1..))) {
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(ROUND / 8);
            }
            tokio::task::yield_now().await;
        }
    });
}

/// Tends a destroyed worker's RDMA rails until its peers have what it sent.
pub(crate) fn linger_on(service: &Service, rails: Vec<Iface>) {
    if !service.is_inherited() && rails.iter().any(Iface::is_closing) {
        let is_over = move || {
            rails.iter().for_each(Iface::progress);
            !rails.iter().any(Iface::is_closing)
        };
        service.finish(async { _ = tokio::time::timeout(2 * LINGER, rdma::glance_until(is_over)).await });
    }
}
