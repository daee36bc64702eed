//! A build script cannot ask Cargo which other packages it builds, but Cargo unites the features that they ask for.

/// Whether this run of Cargo builds `libucp.so`, whose package alone asks for the feature.
pub const BUILDS_LIBRARY: bool = cfg!(feature = "library");
