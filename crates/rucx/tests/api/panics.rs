//! Panics inside a call.
