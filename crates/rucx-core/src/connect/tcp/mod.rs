//! Setting up TCP: its section of an address, which interfaces the settings allow, and making a socket a link.

mod ports;
mod routes;
mod watchdog;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

pub(super) use self::ports::listen;
pub(super) use self::routes::{Route, plan, plan_rails};
pub(super) use self::watchdog::{keep_alive, linger};
use super::handshake::{Channel, HandshakeParams};
use super::{Address, ContextShared, LocalSide, Path};
use crate::Result;
use crate::codec::Fields;
use crate::sys::interfaces::Interface;
use crate::transport::NewLink;
use crate::transport::tcp::Socket;

/// For how long a list of the interfaces counts as current.
const INTERFACES_LIFETIME: Duration = Duration::from_secs(1);
const RULED_OUT: &str = "TLS rules TCP out";

/// What a context keeps for TCP.
#[derive(Default)]
pub(super) struct State {
    interfaces: Mutex<Option<(Instant, Arc<[Interface]>)>>,
    watchdog: watchdog::Watchdog,
}

/// A context's TCP port, and the addresses at which it is open, best first.
#[derive(Clone, Default)]
pub(super) struct Section {
    port: u16,
    ips: Vec<IpAddr>,
}

impl Section {
    pub fn encode(&self) -> Option<Vec<u8>> {
        let mut bytes = self.port.to_le_bytes().to_vec();
        for ip in &self.ips {
            match ip {
                IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
            }
        }
        (!self.ips.is_empty()).then_some(bytes)
    }

    pub fn decode(mut fields: Fields<'_>) -> Option<Self> {
        let mut section = Self { port: fields.u16()?, ips: Vec::new() };
        while let Some(version) = fields.u8() {
            section.ips.push(match version {
                4 => fields.array::<4>()?.into(),
                6 => fields.array::<16>()?.into(),
                _ => return None,
            });
        }
        Some(section)
    }

    /// The best address that another host could use.
    pub fn external_ip(&self) -> Option<&IpAddr> {
        self.ips.iter().find(|ip| !ip.is_loopback())
    }
}

impl ContextShared {
    /// The addresses of the interfaces that are up, whatever the settings allow.
    fn interfaces(&self) -> Result<Arc<[Interface]>> {
        match &mut *self.tcp.interfaces.lock() {
            Some((time, interfaces)) if time.elapsed() < INTERFACES_LIFETIME => Ok(interfaces.clone()),
            known => {
                let interfaces = Interface::all()?.into_iter().filter(|interface| interface.is_up).collect();
                Ok(known.insert((Instant::now(), interfaces)).1.clone())
            }
        }
    }

    /// The name of the interface that has one of this host's addresses, or nothing if that is not known.
    pub(super) fn device_of(&self, ip: IpAddr) -> String {
        let interfaces = self.interfaces().unwrap_or_default();
        let exact = interfaces.iter().find(|interface| interface.ip == ip);
        // `lo` has all of 127.0.0.0/8, but lists one address.
        let found = exact.or_else(|| interfaces.iter().find(|interface| interface.subnet_contains(ip)));
        found.map(|interface| interface.name.clone()).unwrap_or_default()
    }

    pub(super) fn device_of_socket(&self, channel: &Channel) -> String {
        channel.local().map(|local| self.device_of(local.ip())).unwrap_or_default()
    }

    /// Why messages may not go over TCP through this device, if they may not.
    pub(super) fn tcp_exclusion(&self, device: &str) -> Option<&'static str> {
        let devices = &self.config.net_devices;
        if !self.config.transports.tcp {
            return Some(RULED_OUT);
        }
        (devices.is_restricted() && !devices.allows(device)).then_some("NET_DEVICES rules the device out")
    }

    /// Whether messages may go over a handshake's own socket.
    pub(super) fn allows_tcp(&self, channel: &Channel) -> bool {
        channel.local().is_some_and(|local| self.tcp_exclusion(&self.device_of(local.ip())).is_none())
    }

    /// Whether the socket is open only for the sake of an RDMA link's handshake.
    pub(super) fn is_only_for_handshakes(&self, channel: &Channel) -> bool {
        self.rdma().is_some() && !self.allows_tcp(channel)
    }

    /// Why not even handshakes may use this device. Those of RDMA links may use TCP even when `TLS` excludes it.
    fn handshake_exclusion(&self, device: &str) -> Option<&'static str> {
        let exclusion = self.tcp_exclusion(device)?;
        let is_allowed = || !self.restricts_handshakes() || self.config.net_devices.allows(device);
        (self.rdma().is_none() || !is_allowed()).then_some(exclusion)
    }

    /// Whether handshakes must keep to some interfaces. A `NET_DEVICES` of RDMA ports alone leaves them all.
    fn restricts_handshakes(&self) -> bool {
        let (devices, interfaces) = (&self.config.net_devices, || self.interfaces().unwrap_or_default());
        let lists_no_interface =
            || devices.lists_none_of(interfaces().iter().map(|interface| &*interface.name));
        devices.is_restricted() && !(self.rdma().is_some() && lists_no_interface())
    }
}

pub(super) fn path(device: &str, local: Option<SocketAddr>, remote: Option<SocketAddr>) -> Path {
    Path { local, remote, ..Path::new("tcp", device) }
}

pub(super) fn resources(context: &ContextShared) -> Vec<(&'static str, String)> {
    let mut resources = Vec::new();
    for interface in context.interfaces().unwrap_or_default().iter() {
        // An interface is listed once for each of its addresses.
        let resource = ("tcp", interface.name.clone());
        if context.tcp_exclusion(&interface.name).is_none() && !resources.contains(&resource) {
            resources.push(resource);
        }
    }
    resources
}

/// Why TCP cannot lead to the worker, if the settings or the address say so.
pub(super) fn exclusion(context: &ContextShared, address: &Address) -> Option<&'static str> {
    if !context.config.transports.tcp {
        return Some(RULED_OUT);
    }
    address
        .sections()
        .tcp
        .ips
        .is_empty()
        .then_some("the peer offers no TCP; see its TLS and NET_DEVICES settings")
}

pub(super) fn into_link(local: &LocalSide, channel: Channel, theirs: &HandshakeParams) -> (NewLink, Path) {
    let path = path(&local.context.device_of_socket(&channel), channel.local(), channel.remote());
    if path.stays_on_host() {
        // Nothing within a host is congested, and some algorithms hold segments back to pace them.
        let _ = socket2::SockRef::from(&channel.socket).set_tcp_congestion(b"reno");
    }
    let timeout = local.link_timeout(local.context.config.peer_timeout);
    keep_alive(&channel.socket, timeout, local.link_timeout(theirs.peer_timeout()));
    let socket = Arc::new(Socket::new(channel.socket, timeout));
    local.context.tcp.watchdog.watch(&socket);
    (NewLink::Tcp(socket), path)
}
