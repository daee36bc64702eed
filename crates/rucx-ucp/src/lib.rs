//! `libucp.so.0`: the C interface of UCX 1.23, as `include/` declares it, translated to rucx.
//!
//! The headers document the functions. Here a signature says what a C caller vouches for: a handle is `&T`, one that
//! the call frees is `Box<T>`, a result is `Option<Out<T>>`, a structure with a mask is `Fields<T>`, and whatever may be null
//! is an `Option`. `boundary` makes a C function of such a signature, and `fast_path` does so for the calls that are
//! made for each message. `operation` has the one way in which every operation starts, and `progress` the way in which
//! it ends. A callback runs with its worker locked and nothing borrowed, so it may call the library.
#![allow(unsafe_code)]

pub mod abi;
mod am;
mod atomic;
mod boundary;
mod compat;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod fast_path;
mod gpu;
mod launcher;
mod listener;
mod log;
mod memory;
mod nesting;
mod operation;
mod paths;
mod progress;
mod request;
mod reserve;
mod rma;
mod socket;
mod spin;
mod status;
mod stream;
mod tag;
mod wakeup;
mod worker;
