//! Support for tests and fuzzers. None of it is in the product.

pub mod formats;
pub(crate) mod link;
pub(crate) mod model;
