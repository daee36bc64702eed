//! The application's contexts, which we borrow: made current for one call, and never trusted to live on.
//!
//! Destroying or resetting a context frees all that was made in it, and touching any of that afterwards is
//! undefined. So we allocate one pinned byte in each, and look its buffer id up to learn whether it lives.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use crate::driver::{Handle, PORTABLE, call};
use crate::{Allocation, Driver, Error, Result};

const CAPTURE_MODE_RELAXED: c_uint = 2;
const CONTEXT_IS_DESTROYED: c_uint = 709;

/// A context on one GPU.
#[derive(Clone)]
pub struct Context(Arc<Borrowed>);

struct Borrowed {
    driver: &'static Driver,
    handle: Handle,
    ordinal: u32,
    /// Present if this is a device's primary context, retained by us.
    primary: Option<Primary>,
    /// The address and the buffer id of the pinned byte.
    sentinel: (u64, u64),
}

struct Primary(&'static Driver, c_int);

impl Context {
    /// The context that the CUDA runtime uses for this GPU, started if it is not running.
    pub fn primary(driver: &'static Driver, ordinal: u32) -> Result<Self> {
        let (device, mut handle) = (driver.device(ordinal)?, Handle::default());
        // SAFETY: writes one handle.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        Self::new(driver, handle, ordinal, Some(Primary(driver, device)))
    }

    /// The context that owns `allocation`. Pooled and mapped memory has none, and gets its GPU's primary one.
    pub fn owning(driver: &'static Driver, allocation: &Allocation) -> Result<Self> {
        match allocation.context {
            Some(handle) => Self::new(driver, handle, allocation.ordinal, None),
            None => Self::primary(driver, allocation.ordinal),
        }
    }

    /// The calling thread's current context, or else the first GPU's primary one.
    pub fn current(driver: &'static Driver) -> Result<Self> {
        let (mut handle, mut device) = (Handle::default(), 0);
        // SAFETY: writes one handle.
        unsafe { call!(driver, cuCtxGetCurrent(&mut handle)) }?;
        if handle == Handle::default() {
            return Self::primary(driver, 0);
        }
        // SAFETY: writes one integer, which is also the GPU's number.
        unsafe { call!(driver, cuCtxGetDevice(&mut device)) }?;
        Self::new(driver, handle, device as u32, None)
    }

    fn new(driver: &'static Driver, handle: Handle, ordinal: u32, primary: Option<Primary>) -> Result<Self> {
        let _current = Current::enter(driver, handle)?;
        let mut byte = ptr::null_mut();
        // SAFETY: writes one pointer.
        unsafe { call!(driver, cuMemHostAlloc(&mut byte, 1, PORTABLE)) }?;
        let sentinel = (byte as u64, driver.buffer_id(byte as u64));
        Ok(Self(Arc::new(Borrowed { driver, handle, ordinal, primary, sentinel })))
    }

    /// Whether [`Self::owning`] would give this context for `allocation`, provided that it still lives.
    pub fn owns(&self, allocation: &Allocation) -> bool {
        match allocation.context {
            Some(handle) => handle == self.0.handle,
            None => self.0.primary.is_some() && allocation.ordinal == self.0.ordinal,
        }
    }

    /// Whether the application has neither destroyed nor reset it. A new one may have the same handle.
    pub fn is_alive(&self) -> bool {
        self.0.is_alive()
    }

    /// Fails unless it [is alive](Self::is_alive).
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }

    /// Waits for all the work in one of the application's streams.
    ///
    /// # Safety
    /// `stream` must be a live `CUstream`, or one of the constants that name a default stream.
    pub unsafe fn synchronize(&self, stream: usize) -> Result<()> {
        // SAFETY: by the caller's promise.
        self.run(|driver| unsafe { call!(driver, cuStreamSynchronize(Handle(stream))) })
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Runs `calls` with this context current, unless it is gone.
    pub(crate) fn run<T>(&self, calls: impl FnOnce(&'static Driver) -> Result<T>) -> Result<T> {
        self.0.run(calls)
    }

    /// Frees something with `calls`, unless it went with the context. Nobody could act on a failure.
    pub(crate) fn clean_up(&self, calls: impl FnOnce(&'static Driver) -> Result<()>) {
        let _ = self.run(calls);
    }
}

impl Borrowed {
    fn is_alive(&self) -> bool {
        self.driver.buffer_id(self.sentinel.0) == self.sentinel.1
    }

    fn check(&self) -> Result<()> {
        if !self.is_alive() {
            let text = "the buffer's context was destroyed or reset while the buffer was in use".into();
            return Err(Error::Call { name: "cuCtxPushCurrent", code: CONTEXT_IS_DESTROYED, text });
        }
        Ok(())
    }

    fn run<T>(&self, calls: impl FnOnce(&'static Driver) -> Result<T>) -> Result<T> {
        self.check()?;
        let _current = Current::enter(self.driver, self.handle)?;
        calls(self.driver)
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // SAFETY: frees the byte that `new` allocated, which nobody uses.
        let _ = self.run(|driver| unsafe { call!(driver, cuMemFreeHost(self.sentinel.0 as *mut _)) });
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: gives back the reference that `Context::primary` took, which a reset leaves in place.
        unsafe { (self.0.cuDevicePrimaryCtxRelease_v2)(self.1) };
    }
}

/// Keeps a context current on this thread, and then restores the caller's.
///
/// It also exempts the thread from the rules of graph capture, under which polling one of our events would
/// ruin a capture that the application is making on a stream of its own.
struct Current {
    driver: &'static Driver,
    callers_capture_mode: c_uint,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Current {
    fn enter(driver: &'static Driver, context: Handle) -> Result<Self> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the context lives, and the mode is a valid one.
        unsafe {
            call!(driver, cuCtxPushCurrent_v2(context))?;
            (driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
        }
        Ok(Self { driver, callers_capture_mode: mode, stays_on_its_thread: PhantomData })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: undoes `enter`, on the same thread.
        unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.callers_capture_mode);
            (self.driver.cuCtxPopCurrent_v2)(&mut Handle::default());
        }
    }
}
