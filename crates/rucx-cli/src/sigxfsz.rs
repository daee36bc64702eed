//! Makes a write beyond the limit on file size an error that can be reported. By default it ends the process.
#![allow(unsafe_code)]

/// An exec forgets a handler and keeps "ignore", so the command of `rucx run` finds the signal as we did.
pub fn survive() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and no other thread exists yet.
    unsafe {
        if libc::signal(libc::SIGXFSZ, do_nothing as *const () as libc::sighandler_t) == libc::SIG_IGN {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        }
    }
}
