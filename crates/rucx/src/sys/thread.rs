//! Telling threads apart cheaply, and starting one that takes none of the program's signals.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};
use std::{io, ptr};

/// A number that no other live thread has, and never 0.
#[inline(always)]
pub(crate) fn current_thread() -> usize {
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

pub(crate) fn spawn_without_signals(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. A new thread inherits the mask of its creator.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = Builder::new().name(name.to_owned()).spawn(body);
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread
}
