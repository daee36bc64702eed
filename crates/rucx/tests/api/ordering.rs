//! Flushes and fences.
