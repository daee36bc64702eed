//! One way to make a TCP connection, and the proof that it carries full-sized packets.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::FutureExt;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, SockRef};

use super::devices::Speed;
use crate::connect::clock::{self, Stopwatch};
use crate::connect::handshake::{Channel, Handshake, Medium, new_socket};
use crate::connect::race::{HEAD_START, unreachable};
use crate::connect::{ContextShared, Path};
use crate::{Error, ErrorKind, Result};

/// How long a full-sized packet may take there and back, once a small one has come.
const ECHO_TIMEOUT: Duration = Duration::from_secs(2);
/// With its headers, such a segment fits the least MTU that IPv6 allows.
const SMALL_SEGMENT: u32 = 1200;
const BLACK_HOLE: &str = "it passes small packets and drops large ones; give it one MTU all the way";

#[derive(Clone)]
pub(crate) struct Route {
    pub to: SocketAddr,
    /// The address to bind first, if the kernel is not to pick.
    pub from: Option<SocketAddr>,
    /// The interface by which it leaves, if that is known.
    pub device: String,
    /// It leaves by that interface only if the socket is bound to it.
    pub binds_device: bool,
    pub speed: Speed,
}

/// Notes a route as failed if its attempt ends, or is given up, while the network has kept it waiting.
struct Wait<'a>(&'a ContextShared, &'a Route, Stopwatch);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let Self(context, route, watch) = self;
        if watch.elapsed() >= HEAD_START / 4 * 3 {
            context.tcp.history.lock().note_failure(route);
        }
    }
}

impl Route {
    pub fn new(to: SocketAddr) -> Self {
        Self { to, from: None, device: String::new(), binds_device: false, speed: Speed::UNKNOWN }
    }

    pub fn path(&self) -> Path {
        Path { speed: self.speed, ..super::path(&self.device, self.from, Some(self.to)) }
    }

    /// Waits for the peer's kernel, and not for its process.
    pub async fn connect(&self, context: &ContextShared) -> Result<Channel> {
        self.watched(context, self.connect_with(None)).await
    }

    /// Starts a handshake on a channel from [`Route::connect`]. If the route drops large packets and `may_shrink`,
    /// it is used with small ones.
    pub async fn greet(
        &self,
        context: &ContextShared,
        channel: Channel,
        may_shrink: bool,
    ) -> Result<Handshake> {
        let mut handshake = Handshake::greet(context, channel, true).await?;
        if let Some(echo) =
            self.watched(context, clock::timeout(ECHO_TIMEOUT, handshake.receive_echo())).await
        {
            context.tcp.history.lock().note_success(self);
            return echo.map(|()| handshake);
        }
        if !may_shrink {
            return Err(unreachable(BLACK_HOLE));
        }
        tracing::warn!("{}: using small packets, since {BLACK_HOLE}", self.path());
        let mut handshake =
            Handshake::greet(context, self.connect_with(Some(SMALL_SEGMENT)).await?, true).await?;
        handshake.channel.has_small_packets = true;
        handshake.receive_echo().await.map(|()| handshake)
    }

    fn watched<'a, T>(
        &'a self,
        context: &'a ContextShared,
        step: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        let wait = Wait(context, self, Stopwatch::start());
        step.inspect(|_| drop(wait))
    }

    async fn connect_with(&self, segment: Option<u32>) -> Result<Channel> {
        let fd = new_socket(Domain::for_address(self.to))?;
        let socket = SockRef::from(&fd);
        let _ = socket.set_tcp_nodelay(true);
        if let Some(segment) = segment {
            // The peer is told, and keeps to it too.
            let _ = socket.set_tcp_mss(segment);
        }
        if self.binds_device {
            let binding = socket.bind_device(Some(self.device.as_bytes()));
            binding.map_err(|error| unreachable(Error::system("binding the interface", error)))?;
        }
        if let Some(from) = self.from {
            let _ = socket.set_reuse_address(from.port() != 0);
            // A port that is picked only for the connection can serve many peers.
            let _ = setsockopt(&fd, sockopt::IpBindAddressNoPort, &true);
            socket
                .bind(&from.into())
                .map_err(|error| Error::system(format_args!("binding {from}"), error))?;
        }
        match Channel::connect(fd, &self.to.into(), Medium::Tcp).await {
            // A local firewall's verdict, or an address that this host cannot use.
            Err(error) if matches!(error.kind(), ErrorKind::AccessDenied | ErrorKind::InvalidAddress) => {
                Err(unreachable(error))
            }
            // Where nobody listens on this host, the kernel may pick that very port to dial from.
            Ok(channel) if channel.local() == Some(self.to) => {
                Err(Error::system("connecting", rustix::io::Errno::CONNREFUSED))
            }
            result => result,
        }
    }
}
