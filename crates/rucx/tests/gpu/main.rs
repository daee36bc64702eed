//! GPU memory through the Rust API, between real processes, against whichever driver the harness loads.
//! The tests in `with_double` need the double's controls.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

#[path = "../../../../tests/gpu/harness.rs"]
mod harness;

mod buffers;
#[path = "../../examples/gpu.rs"]
mod example;
mod messages;
mod rdma;
mod remote;
mod rig;
mod sharing;
mod with_double;
