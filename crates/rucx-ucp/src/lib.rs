//! `libucp.so.0`: the C interface of UCX 1.22, as `include/` declares it, translated to rucx.
//!
//! The headers document the functions. Here a signature says what a C caller vouches for: a handle is
//! `Option<&T>`, one that the call frees is `Option<Box<T>>`, a result is `Out<T>`, and a structure with a mask
//! is `Option<Fields<T>>`. `operation` has the one way in which every operation starts, and `progress` the way
//! in which it ends. A callback runs with its worker locked and nothing borrowed, so it may call the library.
#![allow(unsafe_code)]

pub mod abi;
mod active;
mod boundary;
mod compat;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod gpu;
mod listener;
mod log;
mod memory;
mod nesting;
mod operation;
mod paths;
mod progress;
mod remote;
mod request;
mod reserve;
mod socket;
mod status;
mod stream;
mod tag;
mod tier;
mod wakeup;
mod worker;
