//! Cross-memory access: the kernel copies between this process and another in one step.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, mem, ptr};

/// The kernel moves at most about 2 GiB a call.
const MOST_AT_ONCE: usize = 1 << 30;

pub(crate) const BATCH_RUNS: usize = 16;
const BATCH_BYTES: usize = 256 << 10;

/// Another process, by its id in our namespace.
#[derive(Clone, Copy)]
pub(crate) struct Process(libc::pid_t);

impl Process {
    /// The process at the other end of a Unix socket, unless a PID namespace hides it.
    pub fn behind(socket: impl AsFd) -> Option<Self> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut size = mem::size_of_val(&peer) as libc::socklen_t;
        // SAFETY: the kernel writes at most `size` bytes to `peer`.
        unsafe {
            libc::getsockopt(
                socket.as_fd().as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut peer).cast(),
                &mut size,
            )
        };
        (peer.pid > 0).then_some(Self(peer.pid))
    }

    pub fn read(self, address: u64, room: &mut [u8]) -> io::Result<()> {
        // SAFETY: the kernel writes only to `room`.
        unsafe { self.copy(libc::process_vm_readv, room.as_mut_ptr(), room.len(), address) }
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: of our memory, the kernel only reads `bytes`.
        unsafe { self.copy(libc::process_vm_writev, bytes.as_ptr().cast_mut(), bytes.len(), address) }
    }

    /// # Safety
    /// `call` must be allowed to use `length` bytes at `local`.
    unsafe fn copy(self, call: Copy, local: *mut u8, length: usize, remote: u64) -> io::Result<()> {
        let mut done = 0;
        while done < length {
            let iov_len = (length - done).min(MOST_AT_ONCE);
            let here = libc::iovec { iov_base: local.wrapping_add(done).cast(), iov_len };
            let there = libc::iovec { iov_base: remote.wrapping_add(done as u64) as _, iov_len };
            // SAFETY: `here` lies within what the caller vouched for, and the kernel checks `there`.
            match unsafe { call(self.0, &here, 1, &there, 1, 0) } {
                ..0 => return Err(io::Error::last_os_error()),
                0 => return Err(io::Error::from_raw_os_error(libc::EFAULT)),
                moved => done += moved as usize,
            }
        }
        Ok(())
    }
}

/// Several runs of memory to copy in one call, which costs far less than a call each.
pub(crate) struct Batch<Run> {
    here: [libc::iovec; BATCH_RUNS],
    there: [libc::iovec; BATCH_RUNS],
    count: usize,
    bytes: usize,
    _runs: PhantomData<Run>,
}

impl<Run: AsRef<[u8]>> Batch<Run> {
    pub fn new() -> Self {
        let none = [libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; BATCH_RUNS];
        Self { here: none, there: none, count: 0, bytes: 0, _runs: PhantomData }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn is_full(&self) -> bool {
        self.count == BATCH_RUNS || self.bytes >= BATCH_BYTES
    }

    fn add(&mut self, local: *mut u8, iov_len: usize, remote: u64) {
        self.here[self.count] = libc::iovec { iov_base: local.cast(), iov_len };
        self.there[self.count] = libc::iovec { iov_base: remote as _, iov_len };
        (self.count, self.bytes) = (self.count + 1, self.bytes + iov_len);
    }

    /// # Safety
    /// `call` must be allowed to use the runs.
    unsafe fn copy(self, process: Process, call: Copy) -> io::Result<()> {
        // SAFETY: the caller vouches for our runs, and the kernel checks the other process's.
        match unsafe {
            call(process.0, self.here.as_ptr(), self.count as _, self.there.as_ptr(), self.count as _, 0)
        } {
            ..0 => Err(io::Error::last_os_error()),
            moved if moved as usize == self.bytes => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    }
}

impl<'a> Batch<&'a mut [u8]> {
    pub fn push(&mut self, address: u64, room: &'a mut [u8]) {
        self.add(room.as_mut_ptr(), room.len(), address);
    }

    pub fn read(self, process: Process) -> io::Result<()> {
        // SAFETY: the batch has borrowed the runs for writing.
        unsafe { self.copy(process, libc::process_vm_readv) }
    }
}

impl<'a> Batch<&'a [u8]> {
    pub fn push(&mut self, address: u64, bytes: &'a [u8]) {
        self.add(bytes.as_ptr().cast_mut(), bytes.len(), address);
    }

    pub fn write(self, process: Process) -> io::Result<()> {
        // SAFETY: the batch has borrowed the runs, and the kernel only reads them.
        unsafe { self.copy(process, libc::process_vm_writev) }
    }
}

type Copy = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;
