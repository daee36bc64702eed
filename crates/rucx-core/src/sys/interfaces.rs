//! This host's network addresses.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::net::IpAddr;
use std::{io, ptr};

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
        let mut first = ptr::null_mut();
        // SAFETY: the call stores a list in `first`.
        if unsafe { libc::getifaddrs(&mut first) } != 0 {
            return Err(Error::system("listing network interfaces", io::Error::last_os_error()));
        }
        // SAFETY: each link is null or leads to an entry, until the list is freed below.
        let entries =
            std::iter::successors(unsafe { first.as_ref() }, |entry| unsafe { entry.ifa_next.as_ref() });
        let interfaces = entries.filter_map(Self::from_entry).collect();
        // SAFETY: nothing refers to the list any more.
        unsafe { libc::freeifaddrs(first) };
        Ok(interfaces)
    }

    fn from_entry(entry: &libc::ifaddrs) -> Option<Self> {
        const UP: u32 = (libc::IFF_UP | libc::IFF_RUNNING) as u32;
        // SAFETY: an entry's name is a C string, and its addresses are null or as long as their family says.
        let (name, (ip, index), mask) =
            unsafe { (CStr::from_ptr(entry.ifa_name), ip_of(entry.ifa_addr)?, ip_of(entry.ifa_netmask)) };
        let prefix = mask.map_or(0, |(mask, _)| bits_of(mask).0.count_ones() as u8);
        Some(Self {
            name: name.to_string_lossy().into_owned(),
            ip,
            prefix,
            index,
            is_up: entry.ifa_flags & UP == UP,
        })
    }

    /// The link's speed in Mbit/s, where the driver reports one.
    pub fn speed(&self) -> Option<u64> {
        std::fs::read_to_string(format!("/sys/class/net/{}/speed", self.name)).ok()?.trim().parse().ok()
    }

    /// Whether `other` is in this address's subnet.
    pub(crate) fn is_beside(&self, other: IpAddr) -> bool {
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

/// # Safety
/// `address` is null, or as long as its family says.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<(IpAddr, u32)> {
    // SAFETY: by the caller's promise.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => Some((
                address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr.to_ne_bytes().into(),
                0,
            )),
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some((address.sin6_addr.s6_addr.into(), address.sin6_scope_id))
            }
            _ => None,
        }
    }
}
