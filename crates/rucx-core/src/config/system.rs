//! The two things that settings need from the C library, behind safe functions.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Whether `text` matches the shell pattern, in any letter case.
pub(super) fn glob_matches(pattern: &str, text: &str) -> bool {
    let (Ok(pattern), Ok(text)) = (CString::new(pattern), CString::new(text)) else { return false };
    // SAFETY: both strings end in NUL and outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), text.as_ptr(), libc::FNM_CASEFOLD) == 0 }
}

/// The file that this code was loaded from, if the loader knows its path.
pub(super) fn library_path() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` only looks the address up, and fills `info` when it succeeds. The name then belongs
    // to the loader, which keeps it for as long as this code is mapped.
    let name = unsafe {
        if libc::dladdr(library_path as *const _, info.as_mut_ptr()) == 0 {
            return None;
        }
        let name = info.assume_init().dli_fname;
        (!name.is_null()).then(|| CStr::from_ptr(name))?
    };
    // A program that was found through `PATH` has only its bare name here.
    name.to_bytes().contains(&b'/').then(|| OsStr::from_bytes(name.to_bytes()).into())
}
