//! Writes diagnostics without the signals that a failed write raises: `SIGXFSZ` at the limit on a file's size, and
//! `SIGPIPE` at a pipe without a reader. By default either would end the program.
//!
//! Both go to the thread that writes. So it blocks them, and takes what its own write has raised before it
//! unblocks them. The program's handlers and its other threads see no change.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::{mem, ptr};

use rustix::io::Errno;

/// Writes as much of `bytes` as `to` takes, and drops the rest.
pub(super) fn without_signals(to: BorrowedFd<'_>, mut bytes: &[u8]) {
    let (mut before, mut pending) = (set_of(&[]), set_of(&[]));
    // SAFETY: the sets are initialised, and outlive the calls.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(&[libc::SIGXFSZ, libc::SIGPIPE]), &mut before);
        libc::sigpending(&mut pending);
    }
    while !bytes.is_empty() {
        let raised = match rustix::io::retry_on_intr(|| rustix::io::write(to, bytes)) {
            Ok(count @ 1..) => {
                bytes = &bytes[count..];
                continue;
            }
            Err(Errno::FBIG) => libc::SIGXFSZ,
            Err(Errno::PIPE) => libc::SIGPIPE,
            _ => break,
        };
        // SAFETY: as above; zeros are a valid time, with which the call does not wait.
        unsafe {
            // One that was pending before is the program's own, and ours has merged with it.
            if libc::sigismember(&pending, raised) == 0 {
                libc::sigtimedwait(&set_of(&[raised]), ptr::null_mut(), &mem::zeroed());
            }
        }
        break;
    }
    // SAFETY: this is the mask that the thread had.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
}

fn set_of(signals: &[libc::c_int]) -> libc::sigset_t {
    // SAFETY: a set is plain integers, and the calls only write to it.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}
