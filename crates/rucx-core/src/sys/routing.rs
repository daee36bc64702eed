//! Asking the kernel by which interface a packet would leave, with all its routing rules applied. Nothing is sent.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use linux_raw_sys::netlink::{NLM_F_REQUEST, RTM_GETROUTE, RTM_NEWROUTE, rtattr_type_t as Attribute};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An `nlmsghdr`, and an `rtmsg` of which only the start matters here.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
    family: u8,
    destination_bits: u8,
    source_bits: u8,
    rest: [u8; 9],
}

pub(crate) struct NextHop {
    pub device: String,
    pub has_gateway: bool,
}

pub(crate) struct RoutingTable(OwnedFd);

impl RoutingTable {
    /// A sandbox may forbid this.
    pub fn open() -> Option<Self> {
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
            .ok()
            .map(Self)
    }

    /// The route of a socket that is bound to the address `from` and to `device`, as far as those are given.
    pub fn look_up(&self, to: IpAddr, from: Option<IpAddr>, device: Option<&str>) -> Option<NextHop> {
        let mut attributes = attribute(Attribute::RTA_DST, &octets(to));
        if let Some(from) = from {
            attributes.extend(attribute(Attribute::RTA_SRC, &octets(from)));
        }
        if let Some(device) = device {
            let index = netdevice::name_to_index(&self.0, device).ok()?;
            attributes.extend(attribute(Attribute::RTA_OIF, index.as_bytes()));
        }
        let (family, bits) = if to.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let header = Header {
            length: (size_of::<Header>() + attributes.len()) as u32,
            kind: RTM_GETROUTE as u16,
            flags: NLM_F_REQUEST as u16,
            family: family as u8,
            destination_bits: bits,
            source_bits: from.map_or(0, |_| bits),
            ..Header::default()
        };
        rustix::net::send(&self.0, &[header.as_bytes(), &attributes].concat(), SendFlags::empty()).ok()?;
        // The kernel has answered by the time that the request is sent.
        let mut reply = [0; 1024];
        let (length, _) = rustix::net::recv(&self.0, &mut reply, RecvFlags::DONTWAIT).ok()?;
        let (header, attributes) = Header::read_from_prefix(&reply[..length]).ok()?;
        if header.kind != RTM_NEWROUTE as u16 {
            return None;
        }
        let index = u32::read_from_bytes(find(attributes, Attribute::RTA_OIF)?).ok()?;
        let has_gateway =
            find(attributes, Attribute::RTA_GATEWAY).or(find(attributes, Attribute::RTA_VIA)).is_some();
        Some(NextHop { device: netdevice::index_to_name(&self.0, index).ok()?, has_gateway })
    }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// A length that counts itself, a kind, and a value of whole words.
fn attribute(kind: Attribute, value: &[u8]) -> Vec<u8> {
    [[4 + value.len() as u16, kind as u16].as_bytes(), value].concat()
}

fn find(mut attributes: &[u8], wanted: Attribute) -> Option<&[u8]> {
    loop {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = attributes.get(4..length.into())?;
        if kind == wanted as u16 {
            return Some(value);
        }
        attributes = attributes.get(usize::from(length).next_multiple_of(4)..)?;
    }
}

#[test]
fn loopback_is_reached_by_its_own_device() {
    let (table, home) = (RoutingTable::open().unwrap(), IpAddr::from([127, 0, 0, 1]));
    for (from, device) in [(None, None), (Some(home), None), (Some(home), Some("lo"))] {
        let hop = table.look_up(home, from, device).unwrap();
        assert_eq!((&*hop.device, hop.has_gateway), ("lo", false));
    }
    assert!(table.look_up(home, None, Some("no such device")).is_none());
}
