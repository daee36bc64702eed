//! Setting up TCP: its section of an address, which interfaces the settings allow, and making a socket a link.

mod devices;
mod history;
mod planning;
mod ports;
mod rails;
mod route;
mod watchdog;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

use self::devices::Device;
pub(super) use self::devices::Speed;
use self::history::History;
pub(super) use self::planning::plan;
pub(super) use self::ports::listen;
pub(super) use self::route::Route;
pub(super) use self::watchdog::linger;
use super::handshake::{Channel, HandshakeParams};
use super::{Address, ContextShared, LocalSide, Path};
use crate::Result;
use crate::codec::Fields;
use crate::sys::tcp_state::keep_alive;
use crate::transport::NewLink;
use crate::transport::tcp::{self, Socket};

/// For how long a list of the interfaces counts as current.
const DEVICES_LIFETIME: Duration = Duration::from_secs(1);
const RAIL_TIMEOUT: Duration = Duration::from_secs(5);
const RULED_OUT: &str = "TLS rules TCP out";

/// What a context keeps for TCP.
#[derive(Default)]
pub(super) struct State {
    devices: Mutex<Option<(Instant, Arc<[Device]>)>>,
    history: Mutex<History>,
    watchdog: watchdog::Watchdog,
}

/// A context's TCP port, and the addresses at which it is open, best first.
#[derive(Clone, Default)]
pub(super) struct Section {
    port: u16,
    entries: Vec<Entry>,
}

#[derive(Clone, Copy)]
struct Entry {
    ip: IpAddr,
    speed: Speed,
}

impl Entry {
    fn length(&self) -> usize {
        if self.ip.is_ipv4() { 1 + 4 } else { 1 + 16 }
    }
}

impl Section {
    /// The bytes that it takes in an address besides its entries.
    const OVERHEAD: usize = 5;

    pub fn encode(&self) -> Option<Vec<u8>> {
        let mut bytes = self.port.to_le_bytes().to_vec();
        for Entry { ip, speed: Speed(speed) } in &self.entries {
            match ip {
                IpAddr::V4(ip) => bytes.extend([speed << 3 | 4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => bytes.extend([speed << 3 | 6].into_iter().chain(ip.octets())),
            }
        }
        (!self.entries.is_empty()).then_some(bytes)
    }

    pub fn decode(mut fields: Fields<'_>) -> Option<Self> {
        let mut section = Self { port: fields.u16()?, entries: Vec::new() };
        while let Some(first) = fields.u8() {
            let ip = match first & 7 {
                4 => fields.array::<4>()?.into(),
                6 => fields.array::<16>()?.into(),
                _ => return None,
            };
            section.entries.push(Entry { ip, speed: Speed(first >> 3) });
        }
        Some(section)
    }

    /// The best address that another host could use.
    pub fn external_ip(&self) -> Option<IpAddr> {
        self.entries.iter().map(|entry| entry.ip).find(|ip| !ip.is_loopback())
    }

    fn speed_of(&self, ip: IpAddr) -> Speed {
        self.entries.iter().find(|entry| entry.ip == ip).map_or(Speed::UNKNOWN, |entry| entry.speed)
    }
}

impl ContextShared {
    /// The addresses of the interfaces that were lately up, whatever the settings allow, or none if they cannot be listed.
    fn devices(&self) -> Arc<[Device]> {
        let known = self.tcp.devices.lock().clone().filter(|(time, _)| time.elapsed() < DEVICES_LIFETIME);
        known.map_or_else(|| self.current_devices().unwrap_or_default(), |(_, devices)| devices)
    }

    fn current_devices(&self) -> Result<Arc<[Device]>> {
        let devices = Arc::<[_]>::from(Device::all()?);
        *self.tcp.devices.lock() = Some((Instant::now(), devices.clone()));
        Ok(devices)
    }

    /// The speed of a connection that was made without a plan, to a worker that has this address.
    pub(super) fn speed_of_socket(&self, channel: &Channel, address: &Address) -> Speed {
        let (devices, name) = (self.devices(), self.device_of_socket(channel));
        let ours =
            devices.iter().find(|device| device.name == name).map_or(Speed::UNKNOWN, |own| own.qualities().0);
        channel.remote().map_or(ours, |remote| ours.with(address.sections().tcp.speed_of(remote.ip())))
    }

    pub(super) fn has_lately_failed(&self, route: &Route) -> bool {
        self.tcp.history.lock().has_failed(route)
    }

    /// Notes that a context's port has let us in, so that a refusal there is not a firewall's.
    pub(super) fn note_reached(&self, context: u64) {
        self.tcp.history.lock().note_reached(context);
    }

    pub(super) fn has_reached(&self, context: u64) -> bool {
        self.tcp.history.lock().has_reached(context)
    }

    /// The name of the interface that has one of this host's addresses, or nothing if that is not known.
    pub(super) fn device_of(&self, ip: IpAddr) -> String {
        let interfaces = self.devices();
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
        let (devices, interfaces) = (&self.config.net_devices, || self.devices());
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
    for interface in context.devices().iter() {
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
        .entries
        .is_empty()
        .then_some("the peer offers no TCP; see its TLS and NET_DEVICES settings")
}

pub(super) fn into_link(
    local: &LocalSide,
    channel: Channel,
    theirs: &HandshakeParams,
    is_rail: bool,
) -> (NewLink, Path) {
    let mut path = path(&local.context.device_of_socket(&channel), channel.local(), channel.remote());
    (path.drops_large_packets, path.is_encrypted) = (channel.has_small_packets, channel.tls.is_some());
    if path.stays_on_host() {
        // Nothing within a host is congested, and some algorithms hold segments back to pace them.
        let _ = socket2::SockRef::from(&channel.socket).set_tcp_congestion(b"reno");
    }
    let (mut timeout, watchdog) = (local.link_timeout(local.peer_timeout()), &local.context.tcp.watchdog);
    keep_alive(&channel.socket, timeout, local.link_timeout(theirs.peer_timeout()));
    if is_rail {
        // Giving a rail up loses nothing, and until then its part of a message is held up.
        timeout = timeout.min(local.context.config.peer_timeout / 4).min(RAIL_TIMEOUT);
    }
    let socket = Arc::new(Socket::new(channel.socket, timeout, watchdog.writes.clone()));
    watchdog.watch(&socket);
    (NewLink::Tcp(tcp::NewLink { socket, tls: channel.tls }), path)
}
