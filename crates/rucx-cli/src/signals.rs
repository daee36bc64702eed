//! SIGPIPE and SIGXFSZ. A failed write must be an error that this program can report, and yet the command of
//! `rucx run` must inherit both signals' dispositions as this program did.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// Rust's runtime ignores SIGPIPE before `main`, and does not say what it replaced.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = install;

extern "C" fn install() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and no other thread exists yet.
    unsafe {
        INHERITED_SIGPIPE.store(libc::signal(libc::SIGPIPE, libc::SIG_IGN), Relaxed);
        // An exec resets a handler to the default and keeps "ignore", so this needs no undoing.
        if libc::signal(libc::SIGXFSZ, do_nothing as *const () as libc::sighandler_t) == libc::SIG_IGN {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        }
    }
}

/// Without this, `Command` would give the command the default disposition.
pub fn restore_sigpipe(command: &mut Command) {
    // SAFETY: `signal` may be called just before an exec, and is given what it once returned.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, INHERITED_SIGPIPE.load(Relaxed));
            Ok(())
        })
    };
}
