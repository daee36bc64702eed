//! Which TCP connections could lead to a peer, in which order to try them, and racing them.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::{SockRef, Socket, Type};

use super::channel::{Channel, Medium, new_socket, plain};
use super::ports::domain_of;
use super::{Address, ContextShared, Path};
use crate::sys::interfaces::Interface;
use crate::{Error, ErrorKind, Result};

/// A route gets this long to itself before the next is started beside it, and all are started within the second.
const HEAD_START: Duration = Duration::from_millis(100);
const ALL_STARTED: Duration = Duration::from_secs(2);
/// On how many interfaces a link-local address is looked for.
const MOST_LINKS: usize = 16;

#[derive(Clone)]
pub(super) struct Route {
    pub to: SocketAddr,
    /// The address to bind first, if the kernel is not to pick.
    pub from: Option<SocketAddr>,
    /// The interface on the peer's subnet, if there is one.
    pub device: String,
}

/// A way by which a handshake could reach a peer.
pub(super) trait Leads {
    fn path(&self) -> Path;
}

impl Leads for Route {
    fn path(&self) -> Path {
        Path::tcp(self.device.clone(), self.from, Some(self.to))
    }
}

impl Route {
    pub async fn connect(&self) -> Result<Channel> {
        let socket = new_socket(domain_of(self.to.ip()))?;
        let _ = SockRef::from(&socket).set_tcp_nodelay(true);
        if let Some(from) = self.from {
            let _ = SockRef::from(&socket).set_reuse_address(from.port() != 0);
            SockRef::from(&socket)
                .bind(&from.into())
                .map_err(|error| Error::system(format_args!("binding {from}"), error))?;
        }
        let channel = Channel::connect(socket, &self.to.into(), Medium::Tcp).await.map_err(|error| {
            match error.kind() {
                // A local firewall's verdict, or an address that this host cannot use.
                ErrorKind::AccessDenied | ErrorKind::InvalidAddress => {
                    Error::new(ErrorKind::Unreachable, error.to_string())
                }
                _ => error,
            }
        })?;
        // Where nobody listens on this host, the kernel may pick that very port to dial from.
        if channel.local() == Some(self.to) {
            return Err(Error::system("connecting", rustix::io::Errno::CONNREFUSED));
        }
        Ok(channel)
    }
}

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The socket address of `ip` as it is seen through an interface.
pub(super) fn through(interface: &Interface, ip: IpAddr, port: u16) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, port, 0, interface.index).into()
        }
        _ => (ip, port).into(),
    }
}

/// The address that the kernel would send from. Asking sends nothing.
fn source_for(to: SocketAddr) -> Option<IpAddr> {
    let socket = Socket::new(domain_of(to.ip()), Type::DGRAM, None).ok()?;
    socket.connect(&to.into()).ok()?;
    plain(socket.local_addr()).map(|source| source.ip())
}

/// The routes to a worker, best first, and the paths that are not worth trying.
pub(super) fn plan(site: &ContextShared, address: &Address) -> Result<(Vec<Route>, Vec<Path>)> {
    let (ways, interfaces) = (address.ways(), site.interfaces()?);
    let (mut routes, mut useless) = (Vec::new(), Vec::new());
    let elsewhere = !site.may_be_host(address.identity().host);
    let restricted = site.restricts_meetings();
    let allowed = |interface: &&Interface| site.objection_to_meeting(&interface.name).is_none();
    for &ip in &ways.ips {
        let direct = Route { to: (ip, ways.port).into(), from: None, device: String::new() };
        if elsewhere && (ip.is_loopback() || interfaces.iter().any(|interface| interface.ip == ip)) {
            useless.push(direct.path().passed_over("that address leads back to this host"));
            continue;
        }
        let before = routes.len();
        let beside = interfaces.iter().filter(|interface| interface.is_beside(ip)).filter(allowed);
        routes.extend(beside.take(if is_link_local(ip) { MOST_LINKS } else { 1 }).map(|interface| Route {
            to: through(interface, ip, ways.port),
            from: restricted.then(|| through(interface, interface.ip, 0)),
            device: interface.name.clone(),
        }));
        if routes.len() > before {
            continue;
        }
        let device = restricted.then(|| source_for(direct.to)).flatten().map(|source| site.device_of(source));
        match site.objection_to_meeting(&device.unwrap_or_default()) {
            Some(objection) => useless.push(direct.path().passed_over(objection)),
            None => routes.push(direct),
        }
    }
    routes.sort_by_key(|route| (is_link_local(route.to.ip()), route.device.is_empty()));
    Ok((routes, useless))
}

/// The routes that could carry a rail: each leaves by an interface on the peer's subnet, and is bound to it.
pub(super) fn plan_rails(site: &ContextShared, address: &Address) -> Result<Vec<Route>> {
    let interfaces = site.interfaces()?;
    let bound = |route: Route| {
        let interface =
            interfaces.iter().find(|found| found.name == route.device && found.is_beside(route.to.ip()))?;
        Some(Route { from: Some(through(interface, interface.ip, 0)), ..route })
    };
    Ok(plan(site, address)?.0.into_iter().filter_map(bound).collect())
}

/// What went wrong on each path.
#[derive(Default)]
pub(super) struct Failures(pub Vec<(Path, Error)>);

impl Failures {
    pub fn has(&self, kind: ErrorKind) -> bool {
        self.0.iter().any(|(_, error)| error.kind() == kind)
    }

    pub fn paths(&self) -> Vec<Path> {
        self.0.iter().take(32).map(|(path, error)| path.clone().passed_over(error)).collect()
    }

    /// One error for all, of the most telling kind.
    pub fn sum_up(&self) -> Error {
        use ErrorKind::*;
        const MOST_NAMED: usize = 6;
        let kinds =
            [Exhausted, AccessDenied, Rejected, Protocol, Refused, TimedOut, InvalidAddress, AddressInUse];
        let kind = kinds.into_iter().find(|&kind| self.has(kind)).unwrap_or(Unreachable);
        let mut failures: Vec<_> = self.0.iter().collect();
        failures.sort_by_key(|(_, error)| error.kind() != kind);
        let mut parts: Vec<_> =
            failures.iter().take(MOST_NAMED).map(|(path, error)| format!("{path}: {error}")).collect();
        if failures.len() > MOST_NAMED {
            parts.push(format!("and {} more paths", failures.len() - MOST_NAMED));
        }
        Error::new(kind, format!("cannot connect: {}", parts.join("; ")))
    }
}

pub(super) fn no_answer(timeout: Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?} (see CONNECT_TIMEOUT)"))
}

/// Runs `attempt` until `timeout` is over. A peer that hangs up meanwhile has refused.
pub(super) async fn within<T>(timeout: Duration, attempt: impl Future<Output = Result<T>>) -> Result<T> {
    match tokio::time::timeout(timeout, attempt).await {
        Ok(Err(error)) if error.kind() == ErrorKind::PeerLost => {
            Err(Error::new(ErrorKind::Refused, error.to_string()))
        }
        result => result.unwrap_or_else(|_| Err(no_answer(timeout))),
    }
}

/// Tries the routes side by side, each with a head start on the next, and returns the first success.
pub(super) async fn race<R: Leads, T, F: Future<Output = Result<T>>>(
    routes: Vec<R>,
    timeout: Duration,
    failures: &mut Failures,
    attempt: impl Fn(R) -> F,
) -> Option<T> {
    let head_start = HEAD_START.min(ALL_STARTED / (routes.len() as u32).max(1));
    let (mut waiting, mut running) = (routes.into_iter(), FuturesUnordered::new());
    loop {
        if let Some(route) = waiting.next() {
            let (path, attempt) = (route.path(), within(timeout, attempt(route)));
            running.push(async move { (path, attempt.await) });
        }
        let pause = if waiting.len() > 0 { head_start } else { Duration::MAX };
        match tokio::time::timeout(pause, running.next()).await {
            Ok(Some((_, Ok(success)))) => return Some(success),
            Ok(Some((path, Err(error)))) => failures.0.push((path, error)),
            Ok(None) => return None,
            Err(_) => {}
        }
    }
}
