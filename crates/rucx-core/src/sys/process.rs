//! Cross-memory access: the kernel copies between this process and another in one step.
#![allow(unsafe_code)]

pub(super) mod status;

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{io, ptr};

use nix::sys::socket::{getsockopt, sockopt};

use super::fork::Birth;
use super::sync::AtomicU64;

/// The most that one call copies. Whoever takes its memory back waits for no more than this.
pub(crate) const MAX_COPY: usize = 4 << 20;

/// How many runs a [`List`] holds: one page of them.
pub(crate) const LIST_RUNS: usize = 256;
pub(crate) const BATCH_RUNS: usize = 16;
const BATCH_BYTES: usize = 256 << 10;

/// Another process, by its id in our namespace.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Process(pub(super) libc::pid_t);

impl Process {
    pub fn this() -> Self {
        Self(rustix::process::getpid().as_raw_nonzero().get())
    }

    /// The process at the other end of a Unix socket, unless a PID namespace hides it.
    pub fn behind(socket: impl AsFd) -> Option<Self> {
        let pid = getsockopt(&socket, sockopt::PeerCredentials).ok()?.pid();
        (pid > 0).then_some(Self(pid))
    }

    pub fn read(self, mut address: u64, room: &mut [u8]) -> io::Result<()> {
        for room in room.chunks_mut(MAX_COPY) {
            let (here, there) = (run(room.as_mut_ptr() as u64, room.len()), run(address, room.len()));
            // SAFETY: the kernel writes only to `room`.
            whole(unsafe { libc::process_vm_readv(self.0, &here, 1, &there, 1, 0) }, room.len())?;
            address = address.wrapping_add(room.len() as u64);
        }
        Ok(())
    }

    /// Fills each room from its address, unless the list is revoked first. Together they have at most [`MAX_COPY`] bytes.
    pub fn read_listed<'a>(
        self,
        list: List<'_>,
        rooms: impl IntoIterator<Item = (u64, &'a mut [u8])>,
    ) -> io::Result<()> {
        let runs =
            rooms.into_iter().map(|(address, room)| (address, run(room.as_mut_ptr() as u64, room.len())));
        // SAFETY: the kernel writes only to the rooms, whatever the list holds.
        list.call(runs, |here, count, there, others| unsafe {
            libc::process_vm_readv(self.0, here, count, there, others, 0)
        })
    }

    /// Likewise, writes each run of bytes to its address.
    pub fn write_listed<'a>(
        self,
        list: List<'_>,
        runs: impl IntoIterator<Item = (u64, &'a [u8])>,
    ) -> io::Result<()> {
        let runs =
            runs.into_iter().map(|(address, bytes)| (address, run(bytes.as_ptr() as u64, bytes.len())));
        // SAFETY: of our memory, the kernel only reads the runs and the list.
        list.call(runs, |here, count, there, others| unsafe {
            libc::process_vm_writev(self.0, here, count, there, others, 0)
        })
    }

    /// Likewise, `reads` into or writes from runs that cannot be borrowed.
    ///
    /// # Safety
    /// If it reads, the runs must be free to be written.
    pub unsafe fn copy_listed(
        self,
        list: List<'_>,
        reads: bool,
        runs: impl Iterator<Item = (u64, Source)>,
    ) -> io::Result<()> {
        let call = if reads { libc::process_vm_readv } else { libc::process_vm_writev };
        let runs = runs.map(|(address, own)| (address, run(own.address, own.length)));
        // SAFETY: of our memory, the kernel writes only to what the caller vouches for.
        list.call(runs, |here, count, there, others| unsafe { call(self.0, here, count, there, others, 0) })
    }
}

/// The calling thread's id in this process's PID namespace.
pub(crate) fn thread_id() -> u64 {
    thread_local! {
        static KNOWN: Cell<Option<(Birth, u64)>> = const { Cell::new(None) };
    }
    if let Some((birth, id)) = KNOWN.get()
        && !birth.is_inherited()
    {
        return id;
    }
    let id = rustix::thread::gettid().as_raw_nonzero().get() as u64;
    KNOWN.set(Some((Birth::now(), id)));
    id
}

pub(crate) fn is_fault(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EFAULT)
}

fn run(address: u64, length: usize) -> libc::iovec {
    libc::iovec { iov_base: ptr::with_exposed_provenance_mut(address as usize), iov_len: length }
}

/// The kernel stops at the first page that it cannot reach, and then reports only how far it came.
fn whole(moved: isize, length: usize) -> io::Result<()> {
    match moved {
        ..0 => Err(io::Error::last_os_error()),
        _ if moved as usize == length => Ok(()),
        _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
    }
}

/// The other process's side of a call, as `iovec`s in memory that it shares. The kernel reads them when the call
/// begins, so until then that process can still prevent the copy.
#[derive(Clone, Copy)]
pub(crate) struct List<'a>(pub &'a [AtomicU64; 2 * LIST_RUNS]);

impl List<'_> {
    /// In the first length. A negative length fails the whole call with `EINVAL`, and one bit cannot be seen in
    /// part. Emptying the runs one by one could instead shift our bytes into a later run.
    const REVOKED: u64 = 1 << 63;

    /// Makes the list ready for one call.
    pub fn reset(self) {
        self.0[1].store(0, Relaxed);
    }

    /// Fails the next call, unless the list is reset before it.
    pub fn revoke(self) {
        self.0[1].fetch_or(Self::REVOKED, SeqCst);
    }

    pub fn is_revoked(self) -> bool {
        self.0[1].load(SeqCst) & Self::REVOKED != 0
    }

    /// Lists the other process's side of some of our runs, and has `call` copy between the two lists.
    fn call(
        self,
        runs: impl Iterator<Item = (u64, libc::iovec)>,
        call: impl FnOnce(*const libc::iovec, libc::c_ulong, *const libc::iovec, libc::c_ulong) -> isize,
    ) -> io::Result<()> {
        let mut here = [MaybeUninit::<libc::iovec>::uninit(); LIST_RUNS];
        let (mut count, mut listed, mut bytes, mut end) = (0, 0, 0, None);
        for (address, own) in runs {
            here[count].write(own);
            let length = own.iov_len as u64;
            // The kernel pins the pages of each listed run by itself, so runs that touch are listed as one.
            if end == Some(address) {
                self.0[2 * listed - 1].fetch_add(length, Relaxed);
            } else {
                self.0[2 * listed].store(address, Relaxed);
                if listed == 0 {
                    // This keeps the mark of a revocation.
                    self.0[1].fetch_add(length, Relaxed);
                } else {
                    self.0[2 * listed + 1].store(length, Relaxed);
                }
                listed += 1;
            }
            (count, bytes, end) = (count + 1, bytes + own.iov_len, address.checked_add(length));
        }
        whole(call(here.as_ptr().cast(), count as _, self.0.as_ptr().cast(), listed as _), bytes)
    }
}

/// Bytes of this process that only the kernel will touch, so that they need not be borrowed.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub address: u64,
    pub length: usize,
}

/// Several runs of memory to copy in one call, which costs far less than a call each.
pub(crate) struct Batch<Run> {
    here: [libc::iovec; BATCH_RUNS],
    there: [libc::iovec; BATCH_RUNS],
    count: usize,
    bytes: usize,
    _runs: PhantomData<Run>,
}

impl<Run> Batch<Run> {
    pub fn new() -> Self {
        let none = [run(0, 0); BATCH_RUNS];
        Self { here: none, there: none, count: 0, bytes: 0, _runs: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn is_full(&self) -> bool {
        self.count == BATCH_RUNS || self.bytes >= BATCH_BYTES
    }

    fn add(&mut self, local: u64, length: usize, remote: u64) {
        (self.here[self.count], self.there[self.count]) = (run(local, length), run(remote, length));
        (self.count, self.bytes) = (self.count + 1, self.bytes + length);
    }
}

impl<'a> Batch<&'a mut [u8]> {
    pub fn push(&mut self, address: u64, room: &'a mut [u8]) {
        self.add(room.as_mut_ptr() as u64, room.len(), address);
    }

    /// Returns a bit for each run that could not be reached at one end or the other. The rest are copied.
    pub fn read(self, process: Process) -> io::Result<u32> {
        let (mut next, mut faulted) = (0, 0);
        while next < self.count {
            let (here, there, count) = (&self.here[next..], &self.there[next..], (self.count - next) as _);
            // SAFETY: the batch has borrowed our runs for writing, and the kernel checks the other process's.
            let moved =
                unsafe { libc::process_vm_readv(process.0, here.as_ptr(), count, there.as_ptr(), count, 0) };
            if moved < 0
                && let error = io::Error::last_os_error()
                && !is_fault(&error)
            {
                return Err(error);
            }
            let mut moved = moved.max(0) as usize;
            while next < self.count && self.here[next].iov_len <= moved {
                (moved, next) = (moved - self.here[next].iov_len, next + 1);
            }
            if next < self.count {
                (faulted, next) = (faulted | 1 << next, next + 1);
            }
        }
        Ok(faulted)
    }
}

impl Batch<Source> {
    pub fn push(&mut self, address: u64, source: Source) {
        self.add(source.address, source.length, address);
    }

    /// Writes the runs, unless the list is revoked first.
    pub fn write(self, process: Process, list: List<'_>) -> io::Result<()> {
        let runs = self
            .there
            .iter()
            .zip(self.here)
            .take(self.count)
            .map(|(there, here)| (there.iov_base as u64, here));
        // SAFETY: of our memory the kernel only reads, and it checks every address.
        list.call(runs, |here, count, there, others| unsafe {
            libc::process_vm_writev(process.0, here, count, there, others, 0)
        })
    }
}
