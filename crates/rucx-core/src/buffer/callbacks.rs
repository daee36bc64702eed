//! Keeps the program's pack and unpack functions, and their destructors, off the progress thread.
//!
//! A buffer can be dropped wherever its operation ends, so the rule is kept here, by the value that holds the
//! program's code, and not at each of those places.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

thread_local! {
    static ARE_FORBIDDEN: Cell<bool> = const { Cell::new(false) };
    /// It is empty between uses. glibc ends the process if it has no memory to register a destructor, so there is none.
    static DROPPED: ManuallyDrop<RefCell<Vec<Box<dyn Send>>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

pub(super) fn are_allowed() -> bool {
    !ARE_FORBIDDEN.get()
}

/// Runs `body` with the program's code forbidden. The values whose destructors were due are added to `dropped`.
pub(crate) fn forbid_callbacks<R>(dropped: &mut Vec<Box<dyn Send>>, body: impl FnOnce() -> R) -> R {
    ARE_FORBIDDEN.set(true);
    let result = body();
    ARE_FORBIDDEN.set(false);
    dropped.extend(DROPPED.with(|own| own.take()));
    result
}

/// A value of the program's. It is `None` only while it is dropped.
pub(super) struct Callbacks<T: Send + 'static>(Option<T>);

impl<T: Send> Callbacks<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Callbacks<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it has not been dropped")
    }
}

impl<T: Send> DerefMut for Callbacks<T> {
    fn deref_mut(&mut self) -> &mut T {
        debug_assert!(are_allowed());
        self.0.as_mut().expect("it has not been dropped")
    }
}

impl<T: Send> Drop for Callbacks<T> {
    fn drop(&mut self) {
        if !are_allowed() {
            DROPPED.with(|dropped| dropped.borrow_mut().push(Box::new(self.0.take())));
        }
    }
}
