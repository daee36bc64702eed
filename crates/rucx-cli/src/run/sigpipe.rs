//! Hands SIGPIPE on as it was found. Rust ignores it before `main`, and restores the default for a command.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static ORIGINAL: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = remember;

extern "C" fn remember() {
    // SAFETY: this installs no handler, and no other thread exists yet.
    ORIGINAL.store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }, Relaxed);
}

pub fn restore_for(command: &mut Command) {
    // SAFETY: `signal` may be called just before an exec, and is given what it once returned.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, ORIGINAL.load(Relaxed));
            Ok(())
        })
    };
}
