//! Socket addresses, between C's form and Rust's.

use std::net::SocketAddr;
use std::ptr;

use libc::{AF_INET, AF_INET6, sa_family_t, sockaddr_in, sockaddr_in6, sockaddr_storage};
use rucx_core::Result;
use socket2::{SockAddr, SockAddrStorage};

use crate::abi::ucs_sock_addr_t;
use crate::boundary::invalid;

/// Reads an address that the caller has passed. As in UCX, its family gives its length: some callers leave
/// `addrlen` unset, or set it to that of a plain `sockaddr`.
pub fn from_c(address: ucs_sock_addr_t) -> Result<SocketAddr> {
    if address.addr.is_null() {
        return Err(invalid("the socket address is null"));
    }
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the caller vouches for a whole address, which starts with its family, and the storage has room for any.
    unsafe {
        let length = match address.addr.cast::<sa_family_t>().read_unaligned().into() {
            AF_INET => size_of::<sockaddr_in>(),
            AF_INET6 => size_of::<sockaddr_in6>(),
            family => return Err(invalid(format!("the address family {family} is neither IPv4 nor IPv6"))),
        };
        ptr::copy_nonoverlapping(address.addr.cast::<u8>(), (&raw mut storage).cast(), length);
        Ok(SockAddr::new(storage, length as _).as_socket().expect("the family is IPv4 or IPv6"))
    }
}

pub fn to_c(address: SocketAddr) -> sockaddr_storage {
    let mut storage = SockAddr::from(address).as_storage();
    // SAFETY: that is the type which the storage wraps.
    *unsafe { storage.view_as() }
}
