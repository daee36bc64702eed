//! Memory that several processes map. It has no name, so nothing is left of it after `kill -9`.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous};
use rustix::process::{Resource, getrlimit};

use super::fork::Descriptor;
use crate::sys::sync::AtomicU64;
use crate::{Error, ErrorKind, Result};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Makes a file of zeros whose length nobody can change, so that no peer can make our mapping fault.
pub(crate) fn create_file(name: &str, length: usize) -> Result<Descriptor> {
    let file = create_unsealed(name, length)?;
    seal(&file, true)?;
    Ok(file)
}

/// Like [`create_file`], for a file that we map before we [`seal`] it.
pub(crate) fn create_unsealed(name: &str, length: usize) -> Result<Descriptor> {
    // The kernel would send `SIGXFSZ`, which ends the process.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < length as u64) {
        let text = format!(
            "creating {length} bytes of shared memory: files are limited to {limit} bytes; raise `ulimit -f`"
        );
        return Err(Error::new(ErrorKind::Exhausted, text));
    }
    let create = || {
        let file =
            Descriptor::new(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        rustix::fs::ftruncate(&file, length as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        rustix::io::Result::Ok(file)
    };
    create().map_err(|error| Error::system("creating shared memory", error))
}

/// Makes a file fit to hand out. Unless it is `writable`, only the mappings that exist can change it from now on,
/// also if it is opened again through `/proc`. That needs Linux 5.1.
pub(crate) fn seal(file: impl AsFd, writable: bool) -> Result<()> {
    let seals = if writable { SealFlags::SEAL } else { SealFlags::SEAL | SealFlags::FUTURE_WRITE };
    rustix::fs::fcntl_add_seals(file, seals).map_err(|error| Error::system("sealing shared memory", error))
}

/// A mapping, which is writable unless it is made [to read](SharedMemory::map_to_read).
pub(crate) struct SharedMemory {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: the mapping belongs to no thread, and safe code reaches it only through atomics.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Maps a part of a file from [`create_file`], which may be a peer's and is checked.
    pub fn map(file: impl AsFd, part: Range<usize>) -> Result<Self> {
        Self::map_checked(file.as_fd(), part, READ_WRITE)
    }

    /// Like [`SharedMemory::map`]. Its words may only be loaded, and only with `Relaxed`.
    pub fn map_to_read(file: impl AsFd, part: Range<usize>) -> Result<Self> {
        Self::map_checked(file.as_fd(), part, ProtFlags::READ)
    }

    fn map_checked(file: BorrowedFd<'_>, part: Range<usize>, rights: ProtFlags) -> Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !rustix::fs::fstat(file).is_ok_and(|status| status.st_size as u64 >= part.end as u64) {
            return Err(Error::protocol("its shared memory is too short, or could shrink"));
        }
        // SAFETY: the kernel picks the address.
        unsafe { Self::map_with(None, Some(file), part, rights) }
    }

    /// Maps zeros that only this process sees.
    pub fn private(length: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address.
        unsafe { Self::map_at(None, None, 0..length) }
    }

    /// # Safety
    /// Whatever is mapped at `place` is replaced.
    pub unsafe fn map_at(
        place: Option<NonNull<u8>>,
        file: Option<BorrowedFd<'_>>,
        part: Range<usize>,
    ) -> Result<Self> {
        // SAFETY: by the caller's promise.
        unsafe { Self::map_with(place, file, part, READ_WRITE) }
    }

    /// # Safety
    /// As for [`SharedMemory::map_at`].
    unsafe fn map_with(
        place: Option<NonNull<u8>>,
        file: Option<BorrowedFd<'_>>,
        part: Range<usize>,
        rights: ProtFlags,
    ) -> Result<Self> {
        let (address, fixed) =
            place.map_or((ptr::null_mut(), MapFlags::empty()), |at| (at.as_ptr().cast(), MapFlags::FIXED));
        let length = part.len();
        // SAFETY: the caller answers for `place`.
        let start = unsafe {
            match file {
                Some(file) => {
                    mmap(address, length, rights, MapFlags::SHARED | fixed, file, part.start as u64)
                }
                None => mmap_anonymous(address, length, rights, MapFlags::PRIVATE | fixed),
            }
        };
        let start = start.map_err(|error| Error::system(format_args!("mapping {length} bytes"), error))?;
        Ok(Self { start: NonNull::new(start.cast()).unwrap_or(NonNull::dangling()), length })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The word that holds the byte at `offset`.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.length);
        // SAFETY: a mapping is made of whole pages, so the word is aligned and inside it.
        unsafe { self.start.add(offset & !7).cast().as_ref() }
    }

    /// Gives whole pages back to the system. They read as zeros afterwards, in every process.
    pub fn discard(&self, pages: Range<usize>) {
        if pages.start < pages.end && pages.end <= self.length {
            let start = self.start.as_ptr().wrapping_add(pages.start);
            // SAFETY: the range is inside the mapping, whose contents peers could change anyway.
            let _ = unsafe { madvise(start.cast(), pages.len(), Advice::LinuxRemove) };
        }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.length) };
    }
}
