//! Signals, which must reach the command of `rucx run` as they would without it.
//!
//! A failed write must be an error that this program can report, and yet the command must inherit the dispositions of
//! SIGPIPE and SIGXFSZ as this program did.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, ptr};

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

/// Runs the command to its end, and passes on the signals that other processes send to this one.
pub fn run_as_child(command: &mut Command) -> io::Result<ExitStatus> {
    let (mut awaited, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and the child makes only calls that may come before an exec.
    let awaited = unsafe {
        libc::sigfillset(awaited.as_mut_ptr());
        // The shell must see this process stop with its job.
        for signal in [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
            libc::sigdelset(awaited.as_mut_ptr(), signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, awaited.as_ptr(), before.as_mut_ptr());
        let (before, on_child) = (before.assume_init(), libc::signal(libc::SIGCHLD, libc::SIG_DFL));
        command.pre_exec(move || {
            // SIGKILL cannot be passed on.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::signal(libc::SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &before, ptr::null_mut());
            Ok(())
        });
        awaited.assume_init()
    };
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let mut info = MaybeUninit::uninit();
        // SAFETY: a call that succeeds fills `info`. The child has not been reaped, so its id is still its own.
        unsafe {
            // What the kernel sends, as for a key at the terminal, has reached the child too.
            if libc::sigwaitinfo(&awaited, info.as_mut_ptr()) > 0
                && info.assume_init().si_code <= libc::SI_USER
            {
                libc::kill(child.id() as libc::pid_t, info.assume_init().si_signo);
            }
        }
    }
}

/// Dies of the signal that has ended the command, or returns its status.
pub fn end_as(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else { return ExitCode::from(status.code().unwrap_or(1) as u8) };
    let mut only = MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read.
    unsafe {
        // The command's core file is the one that matters.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigemptyset(only.as_mut_ptr());
        libc::sigaddset(only.as_mut_ptr(), signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, only.as_ptr(), ptr::null_mut());
        libc::raise(signal);
    }
    // The first process of a container cannot signal itself.
    ExitCode::from(128 + signal as u8)
}

/// Keeps the terminal from stopping this process and its children, and closes what is the job's to close.
pub fn detach() {
    // SAFETY: nothing in this process has opened a descriptor yet.
    unsafe {
        libc::signal(libc::SIGTTOU, libc::SIG_IGN);
        libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0);
    }
}
