//! The host's IPv4 addresses, for a process that may open no netlink socket, as a hardened service may not.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};
use zerocopy::{FromBytes, FromZeros};

use super::Interface;

const MOST_ADDRESSES: usize = 256;

/// An `ifreq`. Its value is a socket address or the flags.
#[derive(Clone, Copy, FromBytes)]
#[repr(C, align(8))]
struct Request {
    name: [u8; 16],
    value: [u8; 24],
}

const _: () = assert!(size_of::<Request>() == size_of::<libc::ifreq>());

impl Request {
    fn ip(&self) -> Ipv4Addr {
        Ipv4Addr::new(self.value[4], self.value[5], self.value[6], self.value[7])
    }

    fn ask(mut self, socket: &Socket, question: libc::c_ulong) -> Option<Self> {
        // SAFETY: each question that is asked here reads and writes one `ifreq`.
        (unsafe { libc::ioctl(socket.as_raw_fd(), question as _, &raw mut self) } == 0).then_some(self)
    }
}

pub(super) fn list() -> io::Result<Vec<Interface>> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let mut entries = vec![Request::new_zeroed(); MOST_ADDRESSES];
    let mut list = libc::ifconf {
        ifc_len: size_of_val(&entries[..]) as libc::c_int,
        ifc_ifcu: libc::__c_anonymous_ifc_ifcu { ifcu_buf: entries.as_mut_ptr().cast() },
    };
    // SAFETY: the kernel writes at most `ifc_len` bytes to the entries, and then says how many it wrote.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFCONF as _, &raw mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    entries.truncate(list.ifc_len as usize / size_of::<Request>());
    let describe = |entry: Request| {
        let [low, high, ..] = entry.ask(&socket, libc::SIOCGIFFLAGS)?.value;
        let working = libc::IFF_UP | libc::IFF_RUNNING;
        Some(Interface {
            name: CStr::from_bytes_until_nul(&entry.name).ok()?.to_string_lossy().into_owned(),
            ip: entry.ip().into(),
            prefix: entry.ask(&socket, libc::SIOCGIFNETMASK)?.ip().to_bits().count_ones() as u8,
            index: 0,
            is_up: i32::from(u16::from_ne_bytes([low, high])) & working == working,
        })
    };
    Ok(entries.into_iter().filter_map(describe).collect())
}

#[test]
fn it_lists_what_netlink_does() {
    let mut expected = Interface::all().unwrap();
    expected.retain(|interface| interface.ip.is_ipv4());
    assert_eq!(list().unwrap(), expected);
}
