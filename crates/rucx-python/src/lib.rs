//! `rucx._native`: the engine for Python, under both the asyncio API and the blocking one.
//!
//! Each method of a connection returns an `Operation`, which an event loop polls and a script blocks on.
//! A message stays in its connection's inbox until the poll that returns it, so giving up loses nothing.
#![cfg(feature = "extension")]

mod blocks;
mod burst;
mod connection;
mod dlpack;
mod errors;
mod frames;
mod gpu;
mod inbox;
mod matching;
mod memory;
mod operation;
mod references;
mod release;
mod report;
mod state;
mod stream;
mod transfers;
mod worker;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::connection::{Connection, Listener};
    #[pymodule_export]
    use crate::gpu::GpuBytes;
    #[pymodule_export]
    use crate::memory::Region;
    #[pymodule_export]
    use crate::operation::Operation;
    #[pymodule_export]
    use crate::worker::{Context, Worker};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
