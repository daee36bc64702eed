//! This host's network addresses.

mod ioctl;

use std::net::IpAddr;

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use crate::{Error, Result};

/// One IP address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The interface's name, such as `eth0`.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
    /// How many of its leading bits name the subnet.
    pub prefix: u8,
    /// The kernel's number for the interface, where the address is link-local, and otherwise 0.
    pub index: u32,
    /// Whether the interface is up and has a carrier.
    pub is_up: bool,
}

impl Interface {
    /// Every address of every interface.
    pub fn all() -> Result<Vec<Self>> {
        match getifaddrs() {
            Ok(entries) => Ok(entries.filter_map(Self::from_entry).collect()),
            Err(error) => ioctl::list().map_err(|_| Error::system("listing network interfaces", error)),
        }
    }

    fn from_entry(entry: InterfaceAddress) -> Option<Self> {
        let (ip, index) = ip_and_scope(entry.address?)?;
        let prefix = entry.netmask.and_then(ip_and_scope).map_or(0, |(mask, _)| bits_of(mask).0.count_ones());
        let is_up = entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING);
        Some(Self { name: entry.interface_name, ip, prefix: prefix as u8, index, is_up })
    }

    /// The link's speed in Mbit/s, where the driver reports one.
    pub fn speed(&self) -> Option<u64> {
        let link = self.name.split(':').next()?;
        std::fs::read_to_string(format!("/sys/class/net/{link}/speed")).ok()?.trim().parse().ok()
    }

    /// Whether `other` is in this address's subnet.
    pub(crate) fn subnet_contains(&self, other: IpAddr) -> bool {
        let ((mine, width), (theirs, their_width)) = (bits_of(self.ip), bits_of(other));
        width == their_width && (mine ^ theirs).checked_shr(width - u32::from(self.prefix)).unwrap_or(0) == 0
    }
}

fn bits_of(ip: IpAddr) -> (u128, u32) {
    match ip {
        IpAddr::V4(ip) => (ip.to_bits().into(), 32),
        IpAddr::V6(ip) => (ip.to_bits(), 128),
    }
}

fn ip_and_scope(address: SockaddrStorage) -> Option<(IpAddr, u32)> {
    match address.as_sockaddr_in6() {
        Some(address) => Some((address.ip().into(), address.scope_id())),
        None => Some((address.as_sockaddr_in()?.ip().into(), 0)),
    }
}
