//! The CUDA driver, found at run time, behind the few owning wrappers that rucx needs.
//!
//! Every wrapper makes its own context current for each call and restores the caller's, so it works on any
//! thread. Each may outlive its context, which belongs to the application.
//!
//! The calls are declared here and not taken from `cudarc`, whose bindings load the driver themselves and
//! panic on a missing library or symbol. We must attach only to a driver that the application has loaded,
//! and report what is missing as an error.
//!
//! This crate is a part of rucx, and promises other users nothing.

mod context;
mod counter;
mod driver;
mod error;
mod ipc;
mod memory;
mod pinned;
mod stream;
mod synchronize;

pub use context::Context;
pub use driver::{Driver, Gpu};
pub use error::{Error, Result};
pub use ipc::{Handle, Import, Segment};
pub use memory::{Allocation, Kind, Memory};
pub use pinned::{Chunk, Pool};
pub use stream::{Stream, Transfer};
