//! A context's listening TCP sockets, and the addresses that it advertises for them.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::SockRef;

use super::Section;
use super::routes::{is_link_local, scoped};
use crate::connect::handshake::canonical;
use crate::connect::{ContextShared, accept};
use crate::sys::fork::Descriptor;
use crate::sys::interfaces::Interface;
use crate::{Error, ErrorKind, Result};

/// The most addresses that a worker's address lists, and the most that get a socket each.
const MAX_LISTED: usize = 400;
const MAX_BOUND: usize = 64;
/// The names of interfaces that mostly lead to containers and guests of this host.
const VIRTUAL: [&str; 7] = ["docker", "veth", "br-", "virbr", "cni", "podman", "dummy"];

/// The addresses that peers are told to try, best first.
fn advertised(context: &ContextShared) -> Result<Vec<Interface>> {
    let all = context.interfaces()?;
    let is_wanted = |interface: &&Interface| {
        let Interface { name, ip, .. } = interface;
        let mut siblings = all.iter().filter(|other| other.name == *name).map(|other| other.ip);
        if is_link_local(*ip) {
            // It is a last resort, and handshakes alone are not worth the room that it takes.
            context.tcp_exclusion(name).is_none() && siblings.all(is_link_local)
        } else {
            // One loopback address is enough.
            let is_redundant = ip.is_loopback() && siblings.any(|other| other.is_loopback() && other < *ip);
            context.handshake_exclusion(name).is_none() && !is_redundant
        }
    };
    let mut interfaces: Vec<_> = all.iter().filter(is_wanted).cloned().collect();
    // Reading a speed can take milliseconds, and loopback plus one address needs no ranking.
    let has_choice = interfaces.len() > 2;
    interfaces.sort_by_cached_key(|interface @ &Interface { ip, .. }| {
        let is_virtual = VIRTUAL.iter().any(|prefix| interface.name.starts_with(prefix));
        let speed = (has_choice && !is_virtual).then(|| interface.speed());
        (!ip.is_loopback(), is_link_local(ip), is_virtual, Reverse(speed), ip.is_ipv6())
    });
    interfaces.truncate(if context.restricts_handshakes() { MAX_BOUND } else { MAX_LISTED });
    Ok(interfaces)
}

/// Listens on one port at every advertised address.
pub(crate) fn listen(context: &ContextShared) -> Result<(Section, Vec<Descriptor>)> {
    // RDMA handshakes use TCP even when `TLS` excludes it.
    let is_needed = context.config.transports.tcp || context.rdma().is_some();
    let interfaces = if is_needed { advertised(context)? } else { Vec::new() };
    if interfaces.is_empty() {
        return Ok(Default::default());
    }
    let bind = if context.restricts_handshakes() { bind_each } else { bind_wildcard };
    // A port that is free at one address may be taken at the next, so even the kernel's choice needs tries.
    let (ports, tries) = context.config.tcp_ports.clone().map_or((0..=0, 16), |range| (range, 1));
    for port in std::iter::repeat_n(ports.clone(), tries).flatten() {
        let mut section = Section { port, ips: Vec::new() };
        match bind(&interfaces, &mut section) {
            Err(error) if error.kind() == ErrorKind::AddressInUse => {}
            sockets => return Ok((section, sockets?)),
        }
    }
    let text = format!("no TCP port from {} to {} is free; widen TCP_PORT_RANGE", ports.start(), ports.end());
    Err(Error::new(ErrorKind::Exhausted, text))
}

/// Listens at `address`, and notes the port, which the kernel picks if it is 0.
fn bind(address: SocketAddr, section: &mut Section) -> Result<Descriptor> {
    let socket = accept::listen(&address.into())?;
    section.port = canonical(SockRef::from(&socket).local_addr()).unwrap_or(address).port();
    Ok(socket)
}

fn bind_wildcard(interfaces: &[Interface], section: &mut Section) -> Result<Vec<Descriptor>> {
    section.ips = interfaces.iter().map(|interface| interface.ip).collect();
    let has_ipv6 = section.ips.iter().any(IpAddr::is_ipv6);
    let any = if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { IpAddr::from(Ipv4Addr::UNSPECIFIED) };
    Ok(vec![bind((any, section.port).into(), section)?])
}

fn bind_each(interfaces: &[Interface], section: &mut Section) -> Result<Vec<Descriptor>> {
    let mut sockets = Vec::new();
    for interface in interfaces {
        match bind(scoped(interface, interface.ip, section.port), section) {
            Ok(socket) => sockets.push(socket),
            // The address is not usable yet, or has gone.
            Err(error) if error.kind() == ErrorKind::InvalidAddress => continue,
            Err(error) => return Err(error),
        }
        section.ips.push(interface.ip);
    }
    Ok(sockets)
}
