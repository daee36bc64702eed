//! Working with Tokio. Futures respect its cooperative budget even without the `tokio` feature.

pub(crate) mod coop;
#[cfg(feature = "tokio")]
mod driver;
#[cfg(feature = "tokio")]
pub(crate) mod io;
