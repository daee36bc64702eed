//! Which TCP connections could lead to a peer, and in which order to try them.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use socket2::{Domain, SockRef, Socket, Type};

use crate::connect::handshake::{Channel, Medium, canonical, new_socket};
use crate::connect::race::{Failures, unreachable};
use crate::connect::{Address, ContextShared, Path};
use crate::sys::interfaces::Interface;
use crate::{Error, ErrorKind, Result};

/// On how many interfaces a link-local address is looked for.
const MAX_SCOPES: usize = 16;

pub(crate) struct Route {
    pub to: SocketAddr,
    /// The address to bind first, if the kernel is not to pick.
    pub from: Option<SocketAddr>,
    /// The interface on the peer's subnet, if there is one.
    pub device: String,
}

impl Route {
    pub fn path(&self) -> Path {
        super::path(&self.device, self.from, Some(self.to))
    }

    pub async fn connect(&self) -> Result<Channel> {
        let fd = new_socket(Domain::for_address(self.to))?;
        let socket = SockRef::from(&fd);
        let _ = socket.set_tcp_nodelay(true);
        if let Some(from) = self.from {
            let _ = socket.set_reuse_address(from.port() != 0);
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

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The socket address of `ip`, with the interface as its scope if it needs one.
pub(super) fn scoped(interface: &Interface, ip: IpAddr, port: u16) -> SocketAddr {
    match ip {
        IpAddr::V6(v6) if is_link_local(ip) => SocketAddrV6::new(v6, port, 0, interface.index).into(),
        _ => (ip, port).into(),
    }
}

/// The address that the kernel would send from. Asking sends nothing.
fn source_for(to: SocketAddr) -> Option<IpAddr> {
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None).ok()?;
    socket.connect(&to.into()).ok()?;
    canonical(socket.local_addr()).map(|source| source.ip())
}

/// The routes to a worker, best first, and those that are not worth trying.
pub(crate) fn plan(context: &ContextShared, address: &Address) -> (Vec<Route>, Failures) {
    let (mut routes, mut unusable) = (Vec::new(), Failures::default());
    let interfaces = match context.interfaces() {
        Ok(interfaces) => interfaces,
        Err(error) => return (routes, Failures(vec![(super::path("", None, None), error)])),
    };
    let (section, is_elsewhere) = (&address.sections().tcp, !context.may_be_host(address.identity().host));
    let is_restricted = context.restricts_handshakes();
    for &ip in &section.ips {
        let routed = Route { to: (ip, section.port).into(), from: None, device: String::new() };
        // Many hosts have the same address on a bridge such as `docker0`.
        if is_elsewhere && (ip.is_loopback() || interfaces.iter().any(|interface| interface.ip == ip)) {
            unusable.push(routed.path(), unreachable("that address leads back to this host"));
            continue;
        }
        let before = routes.len();
        let on_subnet = interfaces.iter().filter(|interface| {
            interface.subnet_contains(ip) && context.handshake_exclusion(&interface.name).is_none()
        });
        routes.extend(on_subnet.take(if is_link_local(ip) { MAX_SCOPES } else { 1 }).map(|interface| {
            Route {
                to: scoped(interface, ip, section.port),
                from: is_restricted.then(|| scoped(interface, interface.ip, 0)),
                device: interface.name.clone(),
            }
        }));
        if routes.len() == before {
            // The kernel's routing table picks the interface, which the settings must still allow.
            let source = if is_restricted { source_for(routed.to) } else { None };
            match context.handshake_exclusion(&source.map(|ip| context.device_of(ip)).unwrap_or_default()) {
                Some(exclusion) => unusable.push(routed.path(), unreachable(exclusion)),
                None => routes.push(routed),
            }
        }
    }
    routes.sort_by_key(|route| (is_link_local(route.to.ip()), route.device.is_empty()));
    (routes, unusable)
}

/// The routes that could carry a rail: each leaves by an interface on the peer's subnet, and is bound to it.
pub(crate) fn plan_rails(context: &ContextShared, address: &Address) -> Vec<Route> {
    let interfaces = context.interfaces().unwrap_or_default();
    let bind = |route: Route| {
        let is_its = |found: &&Interface| found.name == route.device && found.subnet_contains(route.to.ip());
        let interface = interfaces.iter().find(is_its)?;
        Some(Route { from: Some(scoped(interface, interface.ip, 0)), ..route })
    };
    plan(context, address).0.into_iter().filter_map(bind).collect()
}
