//! Notices that the process has loaded a library, at any time, without ever loading it.
//!
//! The loader's list is walked only under its lock, which costs as much as sending a message. But each new library is
//! appended, so nothing was loaded as long as the last entry of a walk has no successor. That one word is read without the
//! lock, and never followed. We keep its library open so that it stays in place: if the application closes that library, it is
//! unloaded only once another is loaded or the detector is dropped.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::fork;

static SET: AtomicUsize = AtomicUsize::new(1);
static CLEAR: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct LoadDetector {
    /// Zero while no library has been loaded since the last walk: the link to the successor of `last`, or a static word.
    changed: NonNull<AtomicUsize>,
    /// The same, until a wanted library has been found. From then on it is never zero.
    may_be_loaded: NonNull<AtomicUsize>,
    has_found: bool,
    last: Option<Library>,
}

// SAFETY: the loader's handles and list belong to no thread, and the words are only read, atomically.
unsafe impl Send for LoadDetector {}

impl Default for LoadDetector {
    fn default() -> Self {
        let word = NonNull::from(if cfg!(target_feature = "crt-static") { &CLEAR } else { &SET });
        Self { changed: word, may_be_loaded: word, has_found: false, last: None }
    }
}

impl LoadDetector {
    /// Whether no wanted library can have been loaded. This costs two loads.
    #[inline(always)]
    pub fn is_absent(&self) -> bool {
        // SAFETY: the word is static, or lies in the entry of `last`, which we keep loaded.
        unsafe { self.may_be_loaded.as_ref() }.load(Relaxed) == 0
    }

    /// Whether no library has been loaded since the last [`Self::update`].
    #[inline(always)]
    pub fn is_up_to_date(&self) -> bool {
        // SAFETY: as above.
        unsafe { self.changed.as_ref() }.load(Relaxed) == 0
    }

    /// Shows `is_wanted` the path of each loaded library.
    #[cold]
    pub fn update(&mut self, mut is_wanted: impl FnMut(&Path) -> bool) {
        // A child forked while we query the loader would find its lock held for ever.
        fork::postpone(|| {
            let list = List::walk();
            for path in &list.paths {
                self.has_found |= is_wanted(path);
            }
            self.last = list.paths.last().and_then(|path| Library::hold(path));
            // Another thread may have closed that library and opened it again, behind one that we have not seen.
            let successor = self.last.as_ref().filter(|_| List::walk().loads == list.loads);
            self.changed = successor.and_then(Library::successor).unwrap_or(NonNull::from(&SET));
            self.may_be_loaded = if self.has_found { NonNull::from(&SET) } else { self.changed };
        });
    }
}

#[derive(Default)]
struct List {
    paths: Vec<PathBuf>,
    /// How many libraries the process has ever loaded.
    loads: u64,
}

impl List {
    fn walk() -> Self {
        unsafe extern "C" fn record(library: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
            // SAFETY: the loader passes an entry that has a name, and the pointer that it was given.
            let (path, loads, list) = unsafe {
                (CStr::from_ptr((*library).dlpi_name), (*library).dlpi_adds, &mut *list.cast::<List>())
            };
            list.paths.push(OsStr::from_bytes(path.to_bytes()).into());
            list.loads = loads;
            0
        }
        let mut list = Self::default();
        // SAFETY: `record` takes its last argument for what it is.
        unsafe { libc::dl_iterate_phdr(Some(record), (&raw mut list).cast()) };
        list
    }
}

/// One more reference to a library that was loaded already.
pub(crate) struct Library(NonNull<c_void>);

/// The start of `struct link_map` in `<link.h>`.
#[repr(C)]
struct Entry {
    base: usize,
    name: *const c_char,
    dynamic: *const c_void,
    next: AtomicUsize,
}

// SAFETY: the loader's handles belong to no thread.
unsafe impl Send for Library {}

impl Library {
    pub fn hold(path: &Path) -> Option<Self> {
        let path = CString::new(path.as_os_str().as_bytes()).ok()?;
        // SAFETY: the path is a C string, and nothing new is loaded.
        NonNull::new(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).map(Self)
    }

    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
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
