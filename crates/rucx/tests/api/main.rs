//! The behaviour of the Rust API, over every transport. `rig.rs` has the list, and how to choose from it.

mod active;
mod allocations;
mod background;
mod batches;
mod bounds;
mod buffers;
mod calls;
mod closing;
mod connections;
mod deadlines;
mod dropping;
mod examples;
mod forking;
mod neighbours;
mod ordering;
mod owned;
mod panics;
mod processes;
mod rdma;
mod reconnecting;
mod remote;
mod rig;
mod streams;
mod tags;
mod threads;
mod with_tokio;
