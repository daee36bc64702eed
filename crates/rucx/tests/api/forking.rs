//! A forked child, and its parent.
