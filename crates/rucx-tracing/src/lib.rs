//! `tracing`, with macros that let no panic of the subscriber's out.
//!
//! The subscriber is the program's code, and rucx logs in the middle of operations. Unwinding from there would
//! lose operations, and leave the engine with buffers that their owners had taken back. The workspace depends on
//! this crate under the name `tracing`, so that no place that logs can forget the guard.

use std::panic::{AssertUnwindSafe, catch_unwind};

#[doc(hidden)]
pub use tracing as unguarded;
pub use tracing::{
    Dispatch, Event, Level, Metadata, Subscriber, dispatcher, field, level_filters, subscriber,
};

/// The types that a subscriber names. The macro of this name is left out, since it has no guard.
pub mod span {
    pub use tracing::span::{Attributes, Id, Record};
}

/// Runs the program's code where nothing may unwind. After a panic, which the hook has reported, it gives `None`.
#[inline]
pub fn contain<R>(body: impl FnOnce() -> R) -> Option<R> {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(value) => Some(value),
        Err(payload) => {
            // The payload's destructor is the program's code too.
            if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
                std::mem::forget(second);
            }
            None
        }
    }
}

/// Like [`tracing::error!`].
#[macro_export]
macro_rules! error {
    ($($event:tt)+) => {{ $crate::contain(|| $crate::unguarded::error!($($event)+)); }};
}

/// Like [`tracing::warn!`].
#[macro_export]
macro_rules! warn {
    ($($event:tt)+) => {{ $crate::contain(|| $crate::unguarded::warn!($($event)+)); }};
}

/// Like [`tracing::info!`].
#[macro_export]
macro_rules! info {
    ($($event:tt)+) => {{ $crate::contain(|| $crate::unguarded::info!($($event)+)); }};
}

/// Like [`tracing::debug!`].
#[macro_export]
macro_rules! debug {
    ($($event:tt)+) => {{ $crate::contain(|| $crate::unguarded::debug!($($event)+)); }};
}

/// Like [`tracing::trace!`].
#[macro_export]
macro_rules! trace {
    ($($event:tt)+) => {{ $crate::contain(|| $crate::unguarded::trace!($($event)+)); }};
}

/// Like [`tracing::enabled!`].
#[macro_export]
macro_rules! enabled {
    ($($event:tt)+) => { $crate::contain(|| $crate::unguarded::enabled!($($event)+)).unwrap_or(false) };
}
