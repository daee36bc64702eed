//! A word of host memory that a stream writes behind its copies, so that waiting for them takes no call.
//!
//! The page is our own and only registered, so it stays readable if the application destroys the context.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

use crate::driver::call;
use crate::{Context, Driver};

const DEVICE_MAP: c_uint = 2;

pub(crate) struct Counter {
    context: Context,
    page: Page,
    /// Where the GPU finds the word.
    pub address: u64,
}

struct Page(*mut c_void, usize);

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Page {}

impl Counter {
    /// A counter at zero, unless the driver cannot register host memory.
    pub fn new(context: &Context) -> Option<Self> {
        // SAFETY: the kernel picks the address. A shared page is not copied by a fork, which would part it from the GPU.
        let page = unsafe {
            let (size, flags) =
                (libc::sysconf(libc::_SC_PAGESIZE) as usize, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
            let start = libc::mmap(ptr::null_mut(), size, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            (start != libc::MAP_FAILED).then(|| Page(start, size))?
        };
        // SAFETY: the page stays mapped until it has been unregistered.
        let register =
            |driver: &Driver| unsafe { call!(driver, cuMemHostRegister_v2(page.0, page.1, DEVICE_MAP)) };
        context.run(register).ok()?;
        let mut counter = Self { context: context.clone(), page, address: 0 };
        // SAFETY: writes one address.
        let found = context.run(|driver| unsafe {
            call!(driver, cuMemHostGetDevicePointer_v2(&mut counter.address, counter.page.0, 0))
        });
        found.ok().map(|()| counter)
    }

    /// Whether the stream has written `value`, or a later one.
    pub fn has_reached(&self, value: u32) -> bool {
        // SAFETY: the page is mapped, and only the GPU writes it. The stream fences its copies before it does.
        let written = unsafe { AtomicU32::from_ptr(self.page.0.cast()) }.load(Acquire);
        written.wrapping_sub(value) as i32 >= 0
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        // SAFETY: undoes our own registration.
        self.context.clean_up(|driver| unsafe { call!(driver, cuMemHostUnregister(self.page.0)) });
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing uses it any more.
        unsafe { libc::munmap(self.0, self.1) };
    }
}
