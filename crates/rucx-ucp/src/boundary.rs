//! What every exported function does at the border: it checks pointers, touches only the fields that a mask
//! names, and turns errors and panics into a status.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use rucx_core::{Error, ErrorKind, Result};

use crate::abi::*;
use crate::{reserve, status};

/// What a C function returns, and how that says "failed".
pub trait Answer {
    fn failure(status: ucs_status_t) -> Self;
}

impl Answer for ucs_status_t {
    fn failure(status: ucs_status_t) -> Self {
        status
    }
}

impl Answer for ucs_status_ptr_t {
    fn failure(status: ucs_status_t) -> Self {
        ptr::without_provenance_mut(status as usize)
    }
}

impl Answer for isize {
    fn failure(status: ucs_status_t) -> Self {
        status.into()
    }
}

/// These have no way to say so, which leaves the log.
macro_rules! mute_answers {
    ($($type:ty),*) => {$(
        impl Answer for $type {
            fn failure(_: ucs_status_t) -> Self {
                Default::default()
            }
        }
    )*};
}
mute_answers!((), u32, u64);

impl<T> Answer for Option<NonNull<T>> {
    fn failure(_: ucs_status_t) -> Self {
        None
    }
}

/// Runs the body of the exported `function`.
#[inline(always)]
pub fn answer<T: Answer>(function: &'static str, body: impl FnOnce() -> Result<T>) -> T {
    match catch(function, body) {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => T::failure(status::report(function, error)),
        Err(status) => T::failure(status),
    }
}

/// Runs a part of the exported `function`, and turns its panic into a status.
#[inline(always)]
pub fn catch<T>(function: &'static str, body: impl FnOnce() -> T) -> Result<T, ucs_status_t> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|panic| status::report_panic(function, panic))
}

/// Tries a shortcut of the exported `function` that ends its operation in place, and otherwise goes on to `fully`.
/// After a panic it does not, since the shortcut may have had its effect.
#[inline(always)]
pub fn shortcut_or<T>(
    function: &'static str,
    shortcut: impl FnOnce() -> Option<T>,
    fully: impl FnOnce() -> ucs_status_ptr_t,
) -> ucs_status_ptr_t {
    match catch(function, shortcut) {
        Ok(Some(_)) => ptr::null_mut(),
        Ok(None) => fully(),
        Err(status) => Answer::failure(status),
    }
}

#[cold]
pub fn invalid(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, text)
}

#[cold]
pub fn unsupported(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("rucx does not support {what}"))
}

/// An argument or a field that the caller may not leave out.
#[inline(always)]
pub fn required<T>(value: Option<T>, name: &'static str) -> Result<T> {
    #[cold]
    fn missing(name: &str) -> Error {
        invalid(format!("`{name}` is required, but is null or not in the field mask"))
    }
    value.ok_or_else(|| missing(name))
}

/// Where the caller wants a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// A structure of the caller's that starts with a `field_mask`. Only the fields in that mask need exist.
#[repr(transparent)]
pub struct Fields<T>(pub NonNull<T>);

impl<T> Fields<T> {
    pub fn has(&self, bit: u64) -> bool {
        // SAFETY: the mask is always there, and comes first.
        unsafe { self.0.cast::<u64>().read() & bit != 0 }
    }
}

/// `read!(fields.name if BIT)` is that field, or `None` if the mask lacks the bit.
macro_rules! read {
    ($fields:ident . $field:ident if $bit:expr) => {
        // SAFETY: the caller vouches for the fields that its mask names.
        $fields.has($bit).then(|| unsafe { (*$fields.0.as_ptr()).$field })
    };
}

/// `fill!(fields.name if BIT, value)` computes and stores the value only if the mask has the bit.
macro_rules! fill {
    ($fields:ident . $field:ident if $bit:expr, $value:expr) => {
        if $fields.has($bit) {
            let value = $value;
            // SAFETY: the caller vouches for the fields that its mask names.
            unsafe { (*$fields.0.as_ptr()).$field = value }
        }
    };
}
pub(crate) use {fill, read};

/// A C string of the caller's, or null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(pub *const c_char);

impl Text {
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: a `Text` is an argument or a masked field, which the caller vouches for.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn string(self) -> Option<String> {
        self.bytes().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }
}

/// The name of a context, a worker or an endpoint, cut to fit with its terminator.
pub fn entity_name(name: &str) -> [c_char; UCP_ENTITY_NAME_MAX] {
    let mut cut = [0; UCP_ENTITY_NAME_MAX];
    for (to, byte) in cut[..UCP_ENTITY_NAME_MAX - 1].iter_mut().zip(name.bytes()) {
        *to = byte as c_char;
    }
    cut
}

/// An open `FILE` of the caller's.
#[repr(transparent)]
pub struct Stream(NonNull<libc::FILE>);

impl Stream {
    pub fn print(&self, text: &str) {
        // SAFETY: the caller vouches for the stream, and `text` has that many bytes.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0.as_ptr()) };
    }
}

/// Bytes that carry their own length, at any alignment: an address or a key.
#[repr(transparent)]
pub struct Packed(pub NonNull<u8>);

impl Packed {
    /// All the bytes. `measure` must read no further than it has reason to believe that they go.
    pub fn bytes(&self, measure: impl FnOnce(&mut dyn FnMut(usize) -> u8) -> Result<usize>) -> Result<&[u8]> {
        // SAFETY: the caller vouches for a whole packed object, and `measure` stays inside it.
        unsafe {
            let length = measure(&mut |index| self.0.add(index).read())?;
            Ok(std::slice::from_raw_parts(self.0.as_ptr(), length))
        }
    }
}

/// A copy of `bytes` for the caller, who gives it back to `libc::free`.
pub fn give_away(bytes: &[u8]) -> Result<*mut c_void> {
    // SAFETY: the copy goes to a new allocation of its length.
    unsafe {
        let copy = libc::malloc(bytes.len());
        if copy.is_null() {
            return Err(reserve::exhausted("an address or a key"));
        }
        ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len());
        Ok(copy)
    }
}

#[test]
fn a_panic_in_a_shortcut_gives_an_error_and_does_not_start_the_operation_again() {
    let shortcut = || -> Option<()> { panic!("this panic is part of the test") };
    let result = shortcut_or("a test", shortcut, || unreachable!("the full form ran"));
    assert_eq!(result as ucs_status_t, UCS_ERR_IO_ERROR);
}
