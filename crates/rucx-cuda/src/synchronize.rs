//! Waiting for the application's own work on a buffer.
//!
//! A "synchronous" copy or fill may return before it has reached the GPU's memory. Only the default stream waits for it, and
//! our streams and RDMA devices do not. A flag forbids that: on an allocation of `cuMemAlloc`'s, and otherwise on a context.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::sync::{Mutex, PoisonError};

use crate::context::{Relaxed, with_current};
use crate::driver::{Opaque, call};
use crate::memory::{CONTEXT, SYNC_MEMOPS};
use crate::{Allocation, Context, Driver, Kind, Result};

// `CUctx_flags`
const MAP_HOST: c_uint = 0x08;
const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;

const LEGACY_STREAM: Opaque = Opaque(1);
const PER_THREAD_STREAM: Opaque = Opaque(2);

impl Context {
    /// Waits for the "synchronous" copies and fills of `allocation` that have returned early, and has later ones not do so.
    /// A driver before CUDA 12.1 can promise the latter only for `cuMemAlloc`'s memory, so there this waits each time.
    pub fn make_synchronous(&self, allocation: &Allocation) {
        if allocation.is_synchronous {
            return;
        }
        if allocation.kind == Kind::Device && allocation.context.is_some() {
            let yes: *const c_uint = &1;
            // SAFETY: the value has the type of the attribute.
            let set = self.run(|driver| unsafe {
                call!(driver, cuPointerSetAttribute(yes.cast(), SYNC_MEMOPS, allocation.base))
            });
            if set.is_ok() {
                return;
            }
        }
        if self.is_flagged().get().is_none() && matches!(self.run(flag_current_context), Ok(true)) {
            let _ = self.is_flagged().set(());
        }
        // Pooled and mapped memory belongs to no context, so the application may fill it in any. The thread may have none.
        let _ = flag_current_context(self.driver());
    }
}

/// Returns whether the current context has the flag now.
fn flag_current_context(driver: &'static Driver) -> Result<bool> {
    // No thread may see the flag while another still waits for the calls before it.
    static FLAGGING: Mutex<()> = Mutex::new(());
    let (_flagging, mut flags) = (FLAGGING.lock().unwrap_or_else(PoisonError::into_inner), 0);
    // SAFETY: writes one integer.
    unsafe { call!(driver, cuCtxGetFlags(&mut flags)) }?;
    if flags & CONTEXT_SYNC_MEMOPS != 0 {
        return Ok(true);
    }
    let _relaxed = Relaxed::enter(driver);
    // SAFETY: these take no pointers.
    unsafe {
        // The call replaces all flags. Every context has `MAP_HOST`, which is not among those that can be set.
        let is_set = call!(driver, cuCtxSetFlags(flags & !MAP_HOST | CONTEXT_SYNC_MEMOPS)).is_ok();
        call!(driver, cuStreamSynchronize(LEGACY_STREAM))?;
        call!(driver, cuStreamSynchronize(PER_THREAD_STREAM))?;
        Ok(is_set)
    }
}

impl Driver {
    /// Waits for all the work in one of the application's streams, which produces the memory at `address`.
    ///
    /// A constant names a default stream of whichever context was current when the work began. So that of the thread's
    /// context is waited for, and that of the memory's: `home`, or for pinned memory the one that pinned it.
    ///
    /// # Safety
    /// `stream` must be a live `CUstream`, or one of those constants, and the memory must stay allocated during the call.
    pub unsafe fn await_stream(
        &'static self,
        address: u64,
        home: Option<&Context>,
        stream: usize,
    ) -> Result<()> {
        // SAFETY: by the caller's promise.
        let wait = |driver: &Driver| unsafe { call!(driver, cuStreamSynchronize(Opaque(stream))) };
        let (current, mut owner) = (self.current_context()?, Opaque::default());
        if let Some(current) = current {
            with_current(self, current, wait)?;
            if stream > PER_THREAD_STREAM.0 {
                return Ok(());
            }
        }
        match home {
            Some(home) => owner = home.check().map(|()| home.handle())?,
            // SAFETY: the place has the type of the attribute.
            None => _ = unsafe { self.query(address, [(CONTEXT, (&raw mut owner).cast())]) },
        }
        if owner == Opaque::default() || Some(owner) == current {
            Ok(())
        } else {
            with_current(self, owner, wait)
        }
    }
}
