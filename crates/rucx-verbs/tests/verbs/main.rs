//! Tests on an injected verbs table. `tests/rdma/run` has those on real devices.
#![allow(unsafe_code)]

mod bench;
mod discovery;
mod fake;
mod links;
mod transfers;
