//! Which TCP connections could lead to a peer, and their [ranking](Rank).

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::devices::{Device, Speed, is_link_local};
use super::{Entry, Route};
use crate::connect::race::{Failures, unreachable};
use crate::connect::ranking::Rank;
use crate::connect::{Address, ContextShared};
use crate::sys::routing::RoutingTable;
use crate::sys::topology::Distance;

/// From how many of our interfaces one address is tried, and for how many of a peer's addresses more than the default
/// route is. Hosts can have hundreds.
const MAX_SOURCES: usize = 16;
const MAX_SEARCHED: usize = 8;

/// How a route leaves this host, from the likeliest to work.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    OnSubnet,
    /// By the route that any socket gets.
    Default,
    /// By a rule for its source address.
    BySource,
    /// Only for a socket that is bound to the interface. Answers may come in by another, and are then dropped.
    ByDevice,
    LinkLocal,
    /// With the address of another interface than it leaves by, which may be the only one that the peer can answer.
    Asymmetric,
}

struct Planner<'a> {
    context: &'a ContextShared,
    devices: &'a [Device],
    table: LazyCell<Option<RoutingTable>>,
    port: u16,
    found: Vec<(Route, Option<&'a Device>, Exit)>,
    unusable: Failures,
}

/// The socket address of `ip`, with the interface as its scope if it needs one.
pub(super) fn scoped(device: &Device, ip: IpAddr, port: u16) -> SocketAddr {
    match ip {
        IpAddr::V6(v6) if is_link_local(ip) => SocketAddrV6::new(v6, port, 0, device.index).into(),
        _ => (ip, port).into(),
    }
}

/// The routes to a worker, best first, and those that are not worth trying.
pub(crate) fn plan(context: &ContextShared, address: &Address) -> (Vec<Route>, Failures) {
    // Without the list, the kernel's own choice of route is still there.
    let (devices, section) = (context.devices(), &address.sections().tcp);
    let (table, is_elsewhere) =
        (LazyCell::new(RoutingTable::open as _), !context.may_be_host(address.identity().host));
    let mut planner = Planner {
        context,
        devices: &devices,
        table,
        port: section.port,
        found: Vec::new(),
        unusable: Failures::default(),
    };
    for (index, &entry) in section.entries.iter().enumerate() {
        // Many hosts have the same address on a bridge such as `docker0`.
        if is_elsewhere && (entry.ip.is_loopback() || devices.iter().any(|device| device.ip == entry.ip)) {
            planner.reject(entry, "that address leads back to this host");
        } else {
            planner.add_routes(entry, index < MAX_SEARCHED);
        }
    }
    planner.ranked()
}

impl<'a> Planner<'a> {
    fn add_routes(&mut self, entry: Entry, searches: bool) {
        let (context, ip) = (self.context, entry.ip);
        let is_allowed = |device: &&Device| context.handshake_exclusion(&device.name).is_none();
        let on_subnet = one_for_each_link(self.devices.iter().filter(|device| device.subnet_contains(ip)));
        if is_link_local(ip) {
            return on_subnet
                .into_iter()
                .filter(is_allowed)
                .for_each(|device| self.add(entry, device, Exit::LinkLocal));
        }
        if let [device] = on_subnet[..]
            && is_allowed(&device)
        {
            return self.add(entry, device, Exit::OnSubnet);
        }
        let before = self.found.len();
        let Some(table) = &*self.table else {
            on_subnet
                .into_iter()
                .filter(is_allowed)
                .for_each(|device| self.add(entry, device, Exit::BySource));
            if self.found.len() == before && !context.restricts_handshakes() {
                self.add_default(entry, "");
            }
            return;
        };
        let default = table.look_up(ip, None, None).map(|hop| hop.device);
        let is_source = |device: &&Device| {
            let is_plain = !(device.ip.is_loopback() || is_link_local(device.ip) || device.is_virtual());
            searches && is_plain && device.ip.is_ipv4() == ip.is_ipv4()
        };
        let sources = on_subnet.iter().copied().chain(self.devices.iter().filter(is_source));
        let mut exits = Vec::new();
        for device in one_for_each_link(sources.filter(is_allowed)) {
            let (name, is_on_subnet) = (device.link_name(), device.subnet_contains(ip));
            let leaves_by = table.look_up(ip, Some(device.ip), None).map(|hop| hop.device);
            if leaves_by.as_deref() == Some(name) {
                // The default route covers this, unless an address has to be bound anyway.
                if leaves_by != default || is_on_subnet {
                    exits.push((device, Exit::BySource));
                }
                continue;
            }
            // A socket that is bound to an interface takes any address to be on its link, so only a gateway tells.
            if is_on_subnet
                || table.look_up(ip, Some(device.ip), Some(name)).is_some_and(|hop| hop.has_gateway)
            {
                exits.push((device, Exit::ByDevice));
            }
            if leaves_by.is_some_and(|other| is_on_subnet || context.handshake_exclusion(&other).is_none()) {
                exits.push((device, Exit::Asymmetric));
            }
        }
        let exclusion =
            default.as_deref().map_or(Some("no route leads there"), |name| context.handshake_exclusion(name));
        if let (Some(name), None, true) = (&default, exclusion, on_subnet.is_empty()) {
            self.add_default(entry, name);
        }
        exits.into_iter().for_each(|(device, exit)| self.add(entry, device, exit));
        if let (Some(why), true) = (exclusion, self.found.len() == before) {
            self.reject(entry, why);
        }
    }

    fn add(&mut self, Entry { ip, speed }: Entry, device: &'a Device, exit: Exit) {
        let needs_source =
            !matches!(exit, Exit::OnSubnet | Exit::LinkLocal) || self.context.restricts_handshakes();
        let route = Route {
            to: scoped(device, ip, self.port),
            from: needs_source.then(|| scoped(device, device.ip, 0)),
            device: if exit == Exit::ByDevice { device.link_name() } else { &device.name }.to_owned(),
            binds_device: exit == Exit::ByDevice,
            speed,
        };
        self.found.push((route, Some(device), exit));
    }

    fn add_default(&mut self, Entry { ip, speed }: Entry, name: &str) {
        let route = Route { device: name.to_owned(), speed, ..Route::new((ip, self.port).into()) };
        self.found.push((route, self.devices.iter().find(|device| device.name == name), Exit::Default));
    }

    fn reject(&mut self, entry: Entry, why: &str) {
        self.unusable.push(Route::new((entry.ip, self.port).into()).path(), unreachable(why));
    }

    fn ranked(self) -> (Vec<Route>, Failures) {
        let has_choice = self.found.len() > 1;
        let rank = |(mut route, device, exit): (Route, Option<&Device>, Exit)| {
            // Within a host, loopback comes first without a question to any driver.
            let asks = |device: &&Device| has_choice && (device.ip.is_loopback() || !self.found_loopback());
            let (speed, distance) =
                device.filter(asks).map_or((Speed::UNKNOWN, Distance::Unknown), Device::qualities);
            route.speed = if exit == Exit::Asymmetric { Speed::LAST_RESORT } else { route.speed.with(speed) };
            let has_failed = self.context.has_lately_failed(&route);
            let is_on_subnet = device.is_some_and(|device| device.subnet_contains(route.to.ip()));
            let doubt = if is_on_subnet && exit == Exit::BySource { Exit::OnSubnet } else { exit } as u8;
            (Rank { has_failed, speed: Reverse(route.speed.megabits()), distance, doubt }, route)
        };
        let mut routes: Vec<_> = self.found.iter().cloned().map(rank).collect();
        routes.sort_by_key(|(rank, _)| *rank);
        (routes.into_iter().map(|(_, route)| route).collect(), self.unusable)
    }

    fn found_loopback(&self) -> bool {
        // A worker's address lists loopback first.
        self.found.first().is_some_and(|(route, ..)| route.to.ip().is_loopback())
    }
}

fn one_for_each_link<'a>(devices: impl Iterator<Item = &'a Device>) -> Vec<&'a Device> {
    let mut chosen = Vec::<&Device>::new();
    for device in devices {
        if chosen.len() < MAX_SOURCES && chosen.iter().all(|other| other.link_name() != device.link_name()) {
            chosen.push(device);
        }
    }
    chosen
}
