//! Fast communication between processes.

mod error;

pub use error::{Error, ErrorKind, Result};
