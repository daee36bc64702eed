//! `tracing`, with macros that catch a subscriber's panic and keep it until the caller can resume it.
//!
//! The subscriber is the program's code, and rucx logs in the middle of operations. Unwinding from there would
//! lose operations, and leave the engine with buffers that their owners had taken back. The workspace depends on
//! this crate under the name `tracing`, so that no place that logs can forget the guard.

use std::any::Any;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

#[doc(hidden)]
pub use tracing as unguarded;
pub use tracing::{
    Dispatch, Event, Level, Metadata, Subscriber, dispatcher, field, level_filters, subscriber,
};

/// The types that a subscriber names. The macro of this name is left out, since it has no guard.
pub mod span {
    pub use tracing::span::{Attributes, Id, Record};
}

thread_local! {
    /// glibc ends the process if it has no memory to register a destructor, so a panic that nobody takes is leaked.
    static HELD: ManuallyDrop<Cell<Option<Panic>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

/// A panic that has been caught, and that the hook has reported. Dropping it never unwinds.
pub struct Panic(Option<Box<dyn Any + Send>>);

impl Panic {
    /// The subscriber's latest panic on this thread, unless the thread is unwinding already.
    #[inline]
    pub fn take_held() -> Option<Self> {
        HELD.with(|held| held.take()).filter(|_| !thread::panicking())
    }

    /// Resumes unwinding.
    #[cold]
    pub fn resume(mut self) -> ! {
        resume_unwind(self.0.take().expect("only this method and the destructor take the payload"))
    }
}

impl Drop for Panic {
    fn drop(&mut self) {
        // The payload's destructor is the program's code too.
        if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(self.0.take()))) {
            std::mem::forget(second);
        }
    }
}

#[inline]
fn catch<R>(body: impl FnOnce() -> R) -> Result<R, Panic> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|payload| Panic(Some(payload)))
}

/// Runs the program's code where nothing may unwind. A panic ends here, and gives `None`.
#[inline]
pub fn contain<R>(body: impl FnOnce() -> R) -> Option<R> {
    catch(body).ok()
}

/// Calls the subscriber, and keeps its panic for [`Panic::take_held`].
#[doc(hidden)]
#[inline]
pub fn hold<R>(body: impl FnOnce() -> R) -> Option<R> {
    catch(body).map_err(|panic| HELD.with(|held| held.set(Some(panic)))).ok()
}

/// Defines a guarded macro for each level. `$d` is a dollar sign, which a macro has no other way to write.
macro_rules! guarded {
    ($d:tt $($level:ident)*) => {$(
        #[doc = concat!("Like [`tracing::", stringify!($level), "!`].")]
        #[macro_export]
        macro_rules! $level {
            ($d($d event:tt)+) => {{ $crate::hold(|| $crate::unguarded::$level!($d($d event)+)); }};
        }
    )*};
}
guarded!($ error warn info debug trace);

/// Like [`tracing::enabled!`].
#[macro_export]
macro_rules! enabled {
    ($($event:tt)+) => { $crate::hold(|| $crate::unguarded::enabled!($($event)+)).unwrap_or(false) };
}
