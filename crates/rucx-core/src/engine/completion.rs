//! The table of pending operations, and the way to sleep, that the Rust API and Python share.
