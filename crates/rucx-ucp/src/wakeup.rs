//! Sleeping until a worker has something to do. Nobody sleeps with the lock held.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use rucx_core::{Engine, Error, ErrorKind, Result, Signal};

use crate::abi::*;
use crate::boundary::{Fields, Out, apply, export, invalid, required, unsupported};
use crate::spin;
use crate::worker::{Worker, with_state};

pub struct Wakeup {
    /// The engine's.
    descriptor: RawFd,
    /// An epoll set of the caller's that the descriptor has joined.
    joined: Option<RawFd>,
    signal: Signal,
}

impl Wakeup {
    pub fn new(engine: &Engine, params: &Fields<ucp_worker_params_t>) -> Result<Self> {
        let descriptor = engine.as_fd().as_raw_fd();
        let joined = params.event_fd().get();
        if let Some(set) = joined {
            let events = params.events().get().unwrap_or(0);
            let edge = if events & UCP_WAKEUP_EDGE != 0 { libc::EPOLLET } else { 0 };
            let data = params.user_data().get().unwrap_or_default();
            let mut event = libc::epoll_event { events: (libc::EPOLLIN | edge) as u32, u64: data as u64 };
            // SAFETY: the kernel checks both descriptors.
            if unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, descriptor, &mut event) } != 0 {
                let error = io::Error::last_os_error();
                return Err(invalid(format!(
                    "cannot join `event_fd` {set}, which must be an epoll set: {error}"
                )));
            }
        }
        Ok(Self { descriptor, joined, signal: engine.signal() })
    }

    fn sleep(&self) -> Result<()> {
        let mut wanted = libc::pollfd { fd: self.descriptor, events: libc::POLLIN, revents: 0 };
        // SAFETY: that is one `pollfd`.
        while unsafe { libc::poll(&mut wanted, 1, -1) } < 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(Error::new(ErrorKind::Other, format!("cannot wait for the worker: {error}")));
            }
        }
        Ok(())
    }
}

impl Drop for Wakeup {
    fn drop(&mut self) {
        if let Some(set) = self.joined {
            // Closing would not remove it while a forked child has a copy.
            // SAFETY: the kernel checks both descriptors, and wants no event.
            unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_DEL, self.descriptor, std::ptr::null_mut()) };
        }
    }
}

fn arm(worker: &Worker) -> bool {
    !spin::poll_briefly(&worker.core) && with_state(&worker.core, |state| state.engine.arm())
}

#[apply(export)]
fn ucp_worker_get_efd(worker: &Worker, descriptor: Option<Out<c_int>>) -> Result<ucs_status_t> {
    let wakeup = &worker.wakeup;
    if wakeup.joined.is_some() {
        return Err(unsupported("a descriptor of its own for a worker that was given an `event_fd`"));
    }
    required(descriptor, "fd")?.write(wakeup.descriptor);
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_worker_arm(worker: &Worker) -> Result<ucs_status_t> {
    Ok(if arm(worker) { UCS_OK } else { UCS_ERR_BUSY })
}

#[apply(export)]
fn ucp_worker_wait(worker: &Worker) -> Result<ucs_status_t> {
    if arm(worker) {
        worker.wakeup.sleep()?;
    }
    Ok(UCS_OK)
}

/// A put through shared memory is a plain store, which wakes nobody. So this may only pause.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: ucp_worker_h, _address: *mut c_void) {
    std::hint::spin_loop();
}

#[apply(export)]
fn ucp_worker_signal(worker: &Worker) -> Result<ucs_status_t> {
    worker.wakeup.signal.raise();
    Ok(UCS_OK)
}
