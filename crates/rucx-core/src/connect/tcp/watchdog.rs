//! Noticing that a TCP peer has fallen silent, and delivering a closed socket's last bytes.
//!
//! Only the peer's kernel has to answer, so a peer that computes for hours stays alive. Keep-alive probes
//! cover a socket with nothing to deliver. The kernel sends none for one that has, which the watchdog covers.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, Shutdown};
use rustix_futex_sync::Mutex;
use socket2::{SockRef, TcpKeepalive};

use crate::connect::Service;
use crate::sys::tcp_state;
use crate::transport::tcp::Socket;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a closed socket is kept while its peer takes nothing.
const LINGER: Duration = Duration::from_secs(2);
/// The kernel's limits on the seconds between probes, and on their number.
const MAX_INTERVAL: u64 = 120;
const MAX_PROBES: u64 = 127;

/// Has the kernel give up after `timeout` of silence, and probe often enough for the peer's time-out too.
pub(crate) fn keep_alive(socket: impl AsFd, timeout: Duration, peer_timeout: Duration) {
    let interval = (timeout.min(peer_timeout).as_secs() / 4).clamp(1, MAX_INTERVAL);
    let probes = (timeout.as_secs() / interval).saturating_sub(1).max(1);
    let interval = Duration::from_secs(interval);
    let options = TcpKeepalive::new().with_time(interval).with_interval(interval);
    let fd = socket.as_fd();
    let socket = SockRef::from(&fd);
    // The kernel cannot count a longer timeout, and would give up too early.
    if timeout.as_secs() <= MAX_INTERVAL * MAX_PROBES {
        let _ = socket.set_tcp_keepalive(&options.with_retries(probes.min(MAX_PROBES) as u32));
        tcp_state::limit_backoff(fd, interval);
    }
    let _ = socket.set_tcp_nodelay(true);
}

#[derive(Clone, Default)]
pub(super) struct Watchdog(Arc<Mutex<Vec<Watched>>>);

struct Watched {
    socket: Weak<Socket>,
    /// The count of the peer's segments, and when it last changed, while something is undelivered.
    last_segment: Option<(u32, Instant)>,
    /// At the last check the kernel was waiting for an answer to a probe or a retransmission.
    was_unanswered: bool,
}

impl Watchdog {
    /// Watches a socket for as long as it lives. This must run on the service thread.
    pub fn watch(&self, socket: &Arc<Socket>) {
        let mut sockets = self.0.lock();
        sockets.push(Watched { socket: Arc::downgrade(socket), last_segment: None, was_unanswered: false });
        // The task ends with the last socket, so that an idle process has no timer.
        if sockets.len() == 1 {
            tokio::spawn(self.clone().run());
        }
    }

    async fn run(self) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let mut sockets = self.0.lock();
            sockets.retain_mut(Watched::check);
            if sockets.is_empty() {
                return sockets.shrink_to_fit();
            }
        }
    }
}

impl Watched {
    /// Returns whether the socket needs watching any longer.
    fn check(&mut self) -> bool {
        let Some(socket) = self.socket.upgrade() else { return false };
        // The flag spares an idle socket the system calls.
        let is_busy = (socket.written.swap(false, Relaxed) || self.last_segment.is_some())
            && tcp_state::undelivered(&*socket) > 0;
        let Some(count) = is_busy.then(|| tcp_state::segments_received(&*socket)).flatten() else {
            self.last_segment = None;
            return true;
        };
        let since = match self.last_segment {
            Some((before, since)) if before == count => since,
            _ => Instant::now(),
        };
        self.last_segment = Some((count, since));
        // Silence is not enough: two peers whose buffers are both full may send nothing for longer than the timeout.
        let is_unanswered = tcp_state::is_unanswered(&*socket);
        let was_unanswered = std::mem::replace(&mut self.was_unanswered, is_unanswered);
        let is_dead = was_unanswered && is_unanswered && since.elapsed() >= socket.timeout;
        if is_dead {
            socket.time_out();
        }
        !is_dead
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
                pause = (pause * 2).min(CHECK_INTERVAL / 8);
            }
            tokio::task::yield_now().await;
        }
    });
}
