//! `libucp.so.0`: the C interface of UCX 1.22, as `include/` declares it, translated to rucx.

pub mod abi;
