//! Telling threads apart cheaply, and starting one that takes none of the program's signals.
#![allow(unsafe_code)]

use std::ffi::{CString, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

/// A number that no other live thread has, and never 0.
#[inline(always)]
pub fn current_thread() -> usize {
    #[cfg(test)]
    if let Some(thread) = super::modelled::current_thread() {
        return thread;
    }
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI keeps the thread's own control block address at fs:0. Reading it here spares a
    // shared library the call that a thread-local costs.
    unsafe {
        let pointer;
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly, preserves_flags));
        pointer
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::pthread_self() as usize
    }
}

/// Whether this thread has a policy under which it keeps its core for as long as it likes.
pub(crate) fn is_realtime() -> bool {
    // SAFETY: the call has no preconditions.
    let policy = unsafe { libc::sched_getscheduler(0) } & !libc::SCHED_RESET_ON_FORK;
    [libc::SCHED_FIFO, libc::SCHED_RR].contains(&policy)
}

/// Whether a thread of this process wants a core. One that `/proc` does not show may.
pub(crate) fn may_be_runnable(thread: rustix::process::Pid) -> bool {
    let Ok(stat) = std::fs::read(format!("/proc/self/task/{}/stat", thread.as_raw_nonzero())) else {
        return true;
    };
    // The state follows the name, which is in brackets.
    stat.rsplit(|&byte| byte == b')').next().is_some_and(|rest| rest.starts_with(b" R"))
}

/// As much as the standard library gives a thread. libc's default follows `ulimit -s`, which jobs set very high.
const STACK: usize = 2 << 20;

type Body = Box<dyn FnOnce() + Send>;

/// A thread, which runs on by itself if this is dropped.
pub(crate) struct Thread(libc::pthread_t);

impl Thread {
    pub fn join(self) {
        // SAFETY: the thread has been neither joined nor detached, and will not be again.
        unsafe { libc::pthread_join(ManuallyDrop::new(self).0, ptr::null_mut()) };
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: as in `join`.
        unsafe { libc::pthread_detach(self.0) };
    }
}

/// In a Rust program, each thread of the standard library starts and ends under one lock, which a forked child may find held
/// for ever. So this asks libc.
pub(crate) fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    extern "C" fn run(body: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box from below, and the thread's alone.
        let body = unsafe { Box::from_raw(body.cast::<Body>()) };
        let _ = catch_unwind(AssertUnwindSafe(body));
        ptr::null_mut()
    }

    let name = CString::new(name)?;
    let body = Box::into_raw(Box::new(Box::new(move || {
        let _ = rustix::thread::set_name(&name);
        body();
    }) as Body));
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each value is filled before it is read, and the box is freed here only if no thread has it. A new thread inherits
    // the signal mask of its creator.
    unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK);
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let mut error = libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), run, body.cast());
        // glibc takes the program's thread-local variables out of the stack, and its default leaves room for them.
        if error == libc::EINVAL {
            error = libc::pthread_create(thread.as_mut_ptr(), ptr::null(), run, body.cast());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        if error != 0 {
            drop(Box::from_raw(body));
            return Err(io::Error::from_raw_os_error(error));
        }
        Ok(Thread(thread.assume_init()))
    }
}
