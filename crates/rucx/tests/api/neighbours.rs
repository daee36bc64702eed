//! Regions and buffers that a neighbour can reach, also while it is stopped.
