//! What peers can make a worker hold.
