//! Fast communication between processes.

mod config;
mod error;
mod logging;

pub use config::{Config, Setting, Source};
pub use error::{Error, ErrorKind, Result};
