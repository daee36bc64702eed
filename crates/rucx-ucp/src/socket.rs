//! Socket addresses, between C's form and Rust's.

use std::mem;
use std::net::{SocketAddr, SocketAddrV4, SocketAddrV6};

use libc::{AF_INET, AF_INET6, in_addr, in6_addr, sa_family_t, sockaddr_in, sockaddr_in6, sockaddr_storage};
use rucx_core::Result;

use crate::abi::ucs_sock_addr_t;
use crate::boundary::invalid;

/// Reads an address that the caller has passed. As in UCX, its family gives its length: some callers leave
/// `addrlen` unset, or set it to that of a plain `sockaddr`.
pub fn from_c(address: ucs_sock_addr_t) -> Result<SocketAddr> {
    if address.addr.is_null() {
        return Err(invalid("the socket address is null"));
    }
    // SAFETY: the caller vouches for a whole address, which starts with its family.
    unsafe {
        match address.addr.cast::<sa_family_t>().read_unaligned().into() {
            AF_INET => {
                let v4 = address.addr.cast::<sockaddr_in>().read_unaligned();
                Ok(SocketAddrV4::new(u32::from_be(v4.sin_addr.s_addr).into(), u16::from_be(v4.sin_port))
                    .into())
            }
            AF_INET6 => {
                let v6 = address.addr.cast::<sockaddr_in6>().read_unaligned();
                let port = u16::from_be(v6.sin6_port);
                Ok(SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), port, v6.sin6_flowinfo, v6.sin6_scope_id)
                    .into())
            }
            family => Err(invalid(format!("the address family {family} is neither IPv4 nor IPv6"))),
        }
    }
}

pub fn to_c(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: zeros are a valid `sockaddr_storage`, which has the size and alignment for any address.
    unsafe {
        let mut storage: sockaddr_storage = mem::zeroed();
        match address {
            SocketAddr::V4(v4) => (&raw mut storage).cast::<sockaddr_in>().write(sockaddr_in {
                sin_family: AF_INET as sa_family_t,
                sin_port: v4.port().to_be(),
                sin_addr: in_addr { s_addr: v4.ip().to_bits().to_be() },
                sin_zero: [0; 8],
            }),
            SocketAddr::V6(v6) => (&raw mut storage).cast::<sockaddr_in6>().write(sockaddr_in6 {
                sin6_family: AF_INET6 as sa_family_t,
                sin6_port: v6.port().to_be(),
                sin6_flowinfo: v6.flowinfo(),
                sin6_addr: in6_addr { s6_addr: v6.ip().octets() },
                sin6_scope_id: v6.scope_id(),
            }),
        }
        storage
    }
}
