//! Letting go of Python objects, but never under a worker's lock.
//!
//! The last reference to an object runs its `__del__`, which may use the worker. So what a thread drops while it
//! has the lock, or has left the interpreter, waits until it is back.

use std::cell::{Cell, RefCell};
use std::ops::Deref;

use pyo3::Python;

thread_local! {
    static DEFERRING: Cell<bool> = const { Cell::new(false) };
    static WAITING: RefCell<Vec<Box<dyn Send>>> = const { RefCell::new(Vec::new()) };
}

/// A value whose destructor may run Python code.
pub struct Deferred<T: Send + 'static>(Option<T>);

impl<T: Send> Deferred<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the destructor takes the value")
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        if DEFERRING.get() {
            WAITING.with_borrow_mut(|waiting| waiting.push(Box::new(self.0.take())));
        }
    }
}

/// Runs `body`, and only then the destructors of the [`Deferred`] values that it dropped.
pub fn deferring<R>(_: Python<'_>, body: impl FnOnce() -> R) -> R {
    struct Scope;

    impl Drop for Scope {
        fn drop(&mut self) {
            DEFERRING.set(false);
            drop(WAITING.try_with(RefCell::take));
        }
    }

    DEFERRING.set(true);
    let _scope = Scope;
    body()
}
