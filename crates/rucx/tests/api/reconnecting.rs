//! Workers that connect again after a close.
