//! The application's contexts, which we borrow: made current for one call, and never trusted to live on.
//!
//! Destroying or resetting a context frees all that was made in it, and touching any of that afterwards is
//! undefined. So we allocate one pinned byte in each, and look its buffer id up to learn whether it lives.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;
use std::ptr;
use std::sync::{Arc, OnceLock};

use crate::driver::{Opaque, PORTABLE, SUCCESS, call};
use crate::{Allocation, Driver, Error, Result};

const CAPTURE_MODE_RELAXED: c_uint = 2;
const CONTEXT_IS_DESTROYED: c_uint = 709;

/// A context on one GPU.
#[derive(Clone)]
pub struct Context(Arc<Borrowed>);

struct Borrowed {
    driver: &'static Driver,
    handle: Opaque,
    ordinal: u32,
    /// Present if this is a device's primary context, retained by us.
    primary: Option<Primary>,
    /// The address and the buffer id of the pinned byte.
    sentinel: (u64, u64),
    /// From CUDA 12 on, a number that no later context has, even with the same handle.
    id: Option<u64>,
    /// Set once its synchronous copies are known to be so.
    is_flagged: OnceLock<()>,
}

struct Primary(&'static Driver, c_int);

impl Context {
    /// The context that the CUDA runtime uses for this GPU, started if it is not running.
    pub fn primary(driver: &'static Driver, ordinal: u32) -> Result<Self> {
        let (device, mut handle) = (driver.device(ordinal)?, Opaque::default());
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

    /// The calling thread's current context, if it has one.
    pub fn current(driver: &'static Driver) -> Result<Option<Self>> {
        let (Some(handle), mut device) = (driver.current_context()?, 0) else { return Ok(None) };
        // SAFETY: writes one integer, which is also the GPU's number.
        unsafe { call!(driver, cuCtxGetDevice(&mut device)) }?;
        Self::new(driver, handle, device as u32, None).map(Some)
    }

    fn new(driver: &'static Driver, handle: Opaque, ordinal: u32, primary: Option<Primary>) -> Result<Self> {
        with_current(driver, handle, |driver| {
            let mut byte = ptr::null_mut();
            // SAFETY: writes one pointer.
            unsafe { call!(driver, cuMemHostAlloc(&mut byte, 1, PORTABLE)) }?;
            let (sentinel, id) = ((byte as u64, driver.buffer_id(byte as u64)), driver.current_context_id());
            let is_flagged = OnceLock::new();
            Ok(Self(Arc::new(Borrowed { driver, handle, ordinal, primary, sentinel, id, is_flagged })))
        })
    }

    /// The number of its GPU.
    pub fn ordinal(&self) -> u32 {
        self.0.ordinal
    }

    /// The driver that made it.
    pub fn driver(&self) -> &'static Driver {
        self.0.driver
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

    pub(crate) fn handle(&self) -> Opaque {
        self.0.handle
    }

    pub(crate) fn is_flagged(&self) -> &OnceLock<()> {
        &self.0.is_flagged
    }

    /// Like [`Self::run`], for `calls` that only add work to streams of ours, which no graph capture objects to. If the
    /// context is current already, one call shows both that and that it lives.
    pub(crate) fn enqueue<T>(&self, calls: impl FnOnce(&'static Driver) -> Result<T>) -> Result<T> {
        let Borrowed { driver, id, .. } = *self.0;
        if id.is_some() && driver.current_context_id() == id { calls(driver) } else { self.run(calls) }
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
        with_current(self.driver, self.handle, calls)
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

impl Driver {
    pub(crate) fn current_context(&self) -> Result<Option<Opaque>> {
        let mut handle = Opaque::default();
        // SAFETY: writes one handle.
        unsafe { call!(self, cuCtxGetCurrent(&mut handle)) }?;
        Ok((handle != Opaque::default()).then_some(handle))
    }

    fn current_context_id(&self) -> Option<u64> {
        let mut id = 0;
        // SAFETY: writes one integer. Null names the current context.
        (unsafe { (self.cuCtxGetId)(Opaque::default(), &mut id) } == SUCCESS).then_some(id)
    }
}

/// Runs `calls` with a live context current and the thread [`Relaxed`], and then restores the caller's state.
pub(crate) fn with_current<T>(
    driver: &'static Driver,
    context: Opaque,
    calls: impl FnOnce(&'static Driver) -> Result<T>,
) -> Result<T> {
    struct Pushed(&'static Driver);

    impl Drop for Pushed {
        fn drop(&mut self) {
            // SAFETY: undoes the push, on the same thread.
            unsafe { (self.0.cuCtxPopCurrent_v2)(&mut Opaque::default()) };
        }
    }

    // SAFETY: the context lives.
    unsafe { call!(driver, cuCtxPushCurrent_v2(context)) }?;
    let _guards = (Relaxed::enter(driver), Pushed(driver));
    calls(driver)
}

/// Exempts this thread from the rules of graph capture, under which a query or an allocation of ours would ruin a capture
/// that the application is making on a stream of its own.
pub(crate) struct Relaxed {
    driver: &'static Driver,
    callers_mode: c_uint,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Relaxed {
    pub fn enter(driver: &'static Driver) -> Self {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the mode is a valid one.
        unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        Self { driver, callers_mode: mode, stays_on_its_thread: PhantomData }
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: undoes `enter`, on the same thread.
        unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.callers_mode) };
    }
}
