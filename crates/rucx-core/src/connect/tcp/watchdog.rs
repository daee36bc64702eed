//! Noticing that a TCP peer has fallen silent, and delivering a closed socket's last bytes.
//!
//! Only the peer's kernel has to answer, so a peer that computes for hours stays alive. Keep-alive probes
//! cover a socket with nothing to deliver. The kernel sends none for one that has, which the watchdog covers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, Shutdown};
use rustix_futex_sync::Mutex;
use socket2::SockRef;
use tokio::sync::Notify;

use crate::connect::Service;
use crate::connect::clock::{LONG_WAIT, Stopwatch};
use crate::connect::handshake::canonical;
use crate::sys::tcp_state;
use crate::transport::tcp::Socket;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a closed socket is kept while its peer takes nothing.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(super) struct Watchdog {
    sockets: Arc<Mutex<Vec<Watched>>>,
    /// Tells of a write to a socket that had delivered everything, so that an idle process needs no timer.
    pub writes: Arc<Notify>,
}

struct Watched {
    socket: Weak<Socket>,
    /// Present while something is undelivered.
    silence: Option<Silence>,
}

struct Silence {
    /// The count of the peer's segments, which has not changed since the watch started.
    segments: u32,
    watch: Stopwatch,
    /// At the last check the kernel was waiting for an answer to a probe or a retransmission.
    was_unanswered: bool,
    next_warning: Duration,
}

impl Watchdog {
    /// Watches a socket for as long as it lives. This must run on the service thread.
    pub fn watch(&self, socket: &Arc<Socket>) {
        let mut sockets = self.sockets.lock();
        sockets.push(Watched { socket: Arc::downgrade(socket), silence: None });
        if sockets.len() == 1 {
            tokio::spawn(self.clone().run());
        }
    }

    async fn run(self) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let is_idle = {
                let mut sockets = self.sockets.lock();
                sockets.retain_mut(Watched::check);
                if sockets.is_empty() {
                    return sockets.shrink_to_fit();
                }
                sockets.iter().all(|watched| watched.silence.is_none())
            };
            if is_idle {
                self.writes.notified().await;
            }
        }
    }
}

impl Watched {
    /// Returns whether the socket needs watching any longer.
    fn check(&mut self) -> bool {
        let Some(socket) = self.socket.upgrade() else { return false };
        // The flag spares an idle socket the system calls.
        let is_busy = (socket.written.swap(false, Relaxed) || self.silence.is_some())
            && tcp_state::undelivered(&*socket) > 0;
        let Some(segments) = is_busy.then(|| tcp_state::segments_received(&*socket)).flatten() else {
            self.silence = None;
            return true;
        };
        self.silence.take_if(|silence| silence.segments != segments);
        let start = || Silence {
            segments,
            watch: Stopwatch::start(),
            was_unanswered: false,
            next_warning: LONG_WAIT,
        };
        let silence = self.silence.get_or_insert_with(start);
        // Silence is not enough: two peers whose buffers are both full may send nothing for longer than the timeout.
        let (is_unanswered, time) = (tcp_state::is_unanswered(&*socket), silence.watch.elapsed());
        if !(std::mem::replace(&mut silence.was_unanswered, is_unanswered) && is_unanswered) {
            return true;
        }
        if time >= socket.timeout() {
            socket.time_out();
            return false;
        }
        if time >= silence.next_warning && socket.timeout() > silence.next_warning * 2 {
            let peer = canonical(SockRef::from(&*socket).peer_addr())
                .map(|peer| peer.to_string())
                .unwrap_or_default();
            tracing::warn!(
                "still waiting, after {time:.0?}, for {peer}: its host is down or the link is cut"
            );
            silence.next_warning = time * 2;
        }
        true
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
