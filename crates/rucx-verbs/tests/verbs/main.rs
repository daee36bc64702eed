//! Tests on an injected verbs table. With `RDMA_VM` set, those of `links` use two real ports instead.
#![allow(unsafe_code)]

mod discovery;
mod fake;
mod links;
