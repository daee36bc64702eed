//! A context's listening TCP sockets, and the addresses that it advertises for them.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::SockRef;

use super::devices::{Device, Speed, is_link_local};
use super::planning::scoped;
use super::{Entry, Section};
use crate::connect::handshake::canonical;
use crate::connect::{ContextShared, accept};
use crate::sys::fork::Descriptor;
use crate::{Error, ErrorKind, Result};

/// The most addresses that a worker's address lists, and the most that get a socket each.
const MAX_LISTED: usize = 400;
const MAX_BOUND: usize = 64;

/// The addresses that peers are told to try, best first. Those that are unlikely to add a path get only the `room`
/// in a worker's address that the others leave.
fn advertised<'a>(context: &ContextShared, all: &'a [Device], room: usize) -> Vec<(&'a Device, Entry)> {
    let is_wanted = |device: &&Device| {
        let mut siblings = all.iter().filter(|other| other.name == device.name).map(|other| other.ip);
        if is_link_local(device.ip) {
            // It is a last resort, and handshakes alone are not worth the room that it takes.
            context.tcp_exclusion(&device.name).is_none()
                && siblings.all(is_link_local)
                && !device.is_bridge_port()
        } else {
            // One loopback address is enough.
            let is_redundant =
                device.ip.is_loopback() && siblings.any(|other| other.is_loopback() && other < device.ip);
            context.handshake_exclusion(&device.name).is_none() && !is_redundant
        }
    };
    let wanted: Vec<_> = all.iter().filter(is_wanted).collect();
    let has_choice = wanted.iter().filter(|device| !device.ip.is_loopback()).count() > 1;
    let entry = |device: &'a Device| {
        let speed =
            if has_choice && !device.ip.is_loopback() { device.qualities().0 } else { Speed::UNKNOWN };
        (device, Entry { ip: device.ip, speed })
    };
    let mut listed: Vec<_> = wanted.into_iter().map(entry).collect();
    listed.sort_by_key(|&(_, Entry { ip, speed })| {
        (!ip.is_loopback(), is_link_local(ip), Reverse(speed.megabits()), ip.is_ipv6())
    });
    listed.truncate(if context.restricts_handshakes() { MAX_BOUND } else { MAX_LISTED });
    drop_spares(&mut listed, room);
    listed
}

fn drop_spares(listed: &mut Vec<(&Device, Entry)>, room: usize) {
    let is_doubtful = |device: &Device| device.is_virtual() || is_link_local(device.ip);
    // The host may be reachable by nothing else. Even so, a container's cable is no way to it.
    let has_uplink = listed.iter().any(|(device, _)| !device.ip.is_loopback() && !is_doubtful(device));
    let mut length: usize = listed.iter().map(|(_, entry)| entry.length()).sum();
    for index in (0..listed.len()).rev() {
        if length <= room {
            return;
        }
        let (device, entry) = listed[index];
        let is_alias = |(other, _): &(&Device, _)| {
            other.link_name() == device.link_name() && other.subnet_contains(device.ip)
        };
        let is_cable = device.is_virtual() && is_link_local(device.ip);
        if is_cable || (has_uplink && is_doubtful(device)) || listed[..index].iter().any(is_alias) {
            length -= entry.length();
            listed.remove(index);
        }
    }
}

/// Listens on one port at every address that the host has now. Returns the sockets that are not `open` already.
pub(crate) fn listen(
    context: &ContextShared,
    open: &[SocketAddr],
    room: usize,
) -> Result<(Section, Vec<(SocketAddr, Descriptor)>)> {
    // RDMA handshakes use TCP even when `TLS` excludes it.
    if !context.config.transports.tcp && context.rdma().is_none() {
        return Ok(Default::default());
    }
    let devices = context.current_devices()?;
    let listed = advertised(context, &devices, room.saturating_sub(Section::OVERHEAD));
    if listed.is_empty() {
        return Ok(Default::default());
    }
    let bind = if context.restricts_handshakes() { bind_each } else { bind_wildcard };
    // A port that is free at one address may be taken at the next, so even the kernel's choice needs tries.
    let (ports, tries) = context.config.tcp_ports.clone().map_or((0..=0, 16), |range| (range, 1));
    let known = open.last().map(SocketAddr::port);
    for port in known.into_iter().chain(std::iter::repeat_n(ports.clone(), tries).flatten()) {
        let mut ports = Ports { open, section: Section { port, entries: Vec::new() }, new: Vec::new() };
        match bind(&listed, &mut ports) {
            Err(error) if error.kind() == ErrorKind::AddressInUse => {}
            result => return result.map(|()| (ports.section, ports.new)),
        }
    }
    let text = format!("no TCP port from {} to {} is free; widen TCP_PORT_RANGE", ports.start(), ports.end());
    Err(Error::new(ErrorKind::Exhausted, text))
}

/// One try at listening.
struct Ports<'a> {
    open: &'a [SocketAddr],
    section: Section,
    new: Vec<(SocketAddr, Descriptor)>,
}

impl Ports<'_> {
    /// Listens at `address`, and notes the port, which the kernel picks if it is 0.
    fn bind(&mut self, mut address: SocketAddr) -> Result<()> {
        if !self.open.contains(&address) {
            let socket = accept::listen(&address.into())?;
            self.section.port = canonical(SockRef::from(&socket).local_addr()).unwrap_or(address).port();
            address.set_port(self.section.port);
            self.new.push((address, socket));
        }
        Ok(())
    }
}

fn bind_wildcard(listed: &[(&Device, Entry)], ports: &mut Ports<'_>) -> Result<()> {
    let [any_v4, any_v6] = [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()]
        .map(|any| SocketAddr::new(any, ports.section.port));
    ports.section.entries = listed.iter().map(|(_, entry)| *entry).collect();
    // One socket serves both families.
    if ports.open.contains(&any_v6) || listed.iter().any(|(device, _)| device.ip.is_ipv6()) {
        match ports.bind(any_v6) {
            Err(error) if !matches!(error.kind(), ErrorKind::AddressInUse | ErrorKind::Exhausted) => {}
            result => return result,
        }
        // A sandbox may forbid IPv6 alone.
        ports.section.entries.retain(|entry| entry.ip.is_ipv4());
    }
    ports.bind(any_v4)
}

fn bind_each(listed: &[(&Device, Entry)], ports: &mut Ports<'_>) -> Result<()> {
    for &(device, entry) in listed {
        match ports.bind(scoped(device, device.ip, ports.section.port)) {
            Ok(()) => ports.section.entries.push(entry),
            Err(error) if matches!(error.kind(), ErrorKind::AddressInUse | ErrorKind::Exhausted) => {
                return Err(error);
            }
            // The address is not usable yet, has gone, or is of a family that a sandbox forbids.
            Err(error) => tracing::debug!("not listening at {}: {error}", device.ip),
        }
    }
    Ok(())
}
