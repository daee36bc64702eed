//! Notices that the process has loaded CUDA, at any time, without ever loading it.
//!
//! Asking the dynamic loader takes its lock, which costs as much as sending a message. But the loader appends
//! each new library to a public list, so nothing was loaded as long as the last entry that we saw has no
//! successor. We keep that one library open so that its entry stays in place: if the application closes it,
//! it is unloaded only once another is loaded or the detector is dropped.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::Driver;

/// Tells whether the process has loaded the CUDA driver. While it has not, that costs two loads.
pub struct LoadDetector {
    /// Zero while no library has been loaded since the last scan: the link to the successor of `last`, or one of the two words below.
    changed: NonNull<AtomicUsize>,
    last: Option<Library>,
    driver: Option<&'static Driver>,
}

static ALWAYS: AtomicUsize = AtomicUsize::new(1);
static NEVER: AtomicUsize = AtomicUsize::new(0);

// SAFETY: the loader's handles and list belong to no thread, and `changed` is only read, atomically.
unsafe impl Send for LoadDetector {}

impl Default for LoadDetector {
    fn default() -> Self {
        let can_load = !cfg!(target_feature = "crt-static");
        Self { changed: NonNull::from(if can_load { &ALWAYS } else { &NEVER }), last: None, driver: None }
    }
}

impl LoadDetector {
    /// Whether the driver is certainly not loaded. If this is false, ask [`Self::driver`].
    #[inline(always)]
    pub fn is_absent(&self) -> bool {
        // SAFETY: the word is static, or lies in the entry of `last`, which we keep loaded.
        unsafe { self.changed.as_ref() }.load(Relaxed) == 0
    }

    /// The driver, if the process has loaded it. The application may not have started it yet.
    #[inline]
    pub fn driver(&mut self) -> Option<&'static Driver> {
        self.driver_guarded(|query| query())
    }

    /// Like [`Self::driver`], but has `around` run each query of the loader. A child that is forked during one finds the
    /// loader's list locked for ever.
    #[inline]
    pub fn driver_guarded(&mut self, around: impl FnOnce(&mut dyn FnMut())) -> Option<&'static Driver> {
        if !self.is_absent() && self.driver.is_none() {
            around(&mut || self.scan());
        }
        self.driver
    }

    #[cold]
    fn scan(&mut self) {
        let mut seen = Seen::default();
        // SAFETY: `record_library` takes its last argument for what it is.
        unsafe { libc::dl_iterate_phdr(Some(record_library), (&raw mut seen).cast()) };
        self.driver = seen
            .driver
            .and_then(|path| Driver::open(OsStr::from_bytes(path.to_bytes()), libc::RTLD_NOLOAD).ok());
        self.last = if self.driver.is_some() { None } else { Library::hold(&seen.last) };
        self.changed = self.last.as_ref().and_then(Library::successor).unwrap_or(NonNull::from(&ALWAYS));
    }
}

/// The paths of the last library in the list and of the driver.
#[derive(Default)]
struct Seen {
    last: CString,
    driver: Option<CString>,
}

unsafe extern "C" fn record_library(library: *mut libc::dl_phdr_info, _: usize, seen: *mut c_void) -> c_int {
    // SAFETY: the loader passes an entry that has a name, and the pointer that `scan` gave it.
    let (path, seen) = unsafe { (CStr::from_ptr((*library).dlpi_name), &mut *seen.cast::<Seen>()) };
    if path.to_bytes().rsplit(|&byte| byte == b'/').next().is_some_and(|file| file.starts_with(b"libcuda.so"))
    {
        seen.driver.get_or_insert_with(|| path.into());
    }
    path.clone_into(&mut seen.last);
    0
}

/// One more reference to a library that was loaded already.
struct Library(NonNull<c_void>);

/// The start of `struct link_map` in `<link.h>`.
#[repr(C)]
struct Entry {
    base: usize,
    name: *const c_char,
    dynamic: *const c_void,
    next: AtomicUsize,
}

impl Library {
    fn hold(path: &CStr) -> Option<Self> {
        // SAFETY: the path is a C string, and nothing new is loaded.
        NonNull::new(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).map(Self)
    }

    fn successor(&self) -> Option<NonNull<AtomicUsize>> {
        let mut entry: *mut Entry = ptr::null_mut();
        // SAFETY: the handle is open; this request stores a pointer to its entry, or nothing.
        unsafe {
            libc::dlinfo(self.0.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut entry).cast());
            NonNull::new(entry).and_then(|_| NonNull::new(&raw mut (*entry).next))
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: gives back the reference that `hold` took.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}
