//! What every exported function does at the C boundary: it checks pointers, touches only the fields that a mask
//! names, and turns errors and panics into a status.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

pub(crate) use macro_rules_attribute::apply;
use rucx_core::{Error, ErrorKind, Result};

use crate::abi::*;
use crate::operation::Param;
use crate::{reserve, status};

/// What a C function returns, and how that says "failed".
pub trait CReturn {
    fn failure(status: ucs_status_t) -> Self;
}

impl CReturn for ucs_status_t {
    fn failure(status: ucs_status_t) -> Self {
        status
    }
}

impl CReturn for ucs_status_ptr_t {
    fn failure(status: ucs_status_t) -> Self {
        ptr::without_provenance_mut(status as usize)
    }
}

impl CReturn for isize {
    fn failure(status: ucs_status_t) -> Self {
        status.into()
    }
}

/// These return types cannot carry an error, so it is only logged.
macro_rules! without_status {
    ($($type:ty),*) => {$(
        impl CReturn for $type {
            fn failure(_: ucs_status_t) -> Self {
                Default::default()
            }
        }
    )*};
}
without_status!((), u32, u64);

impl<T> CReturn for Option<NonNull<T>> {
    fn failure(_: ucs_status_t) -> Self {
        None
    }
}

/// Runs the body of the exported `function`.
#[inline(always)]
pub fn entry_point<T: CReturn>(function: &'static str, body: impl FnOnce() -> Result<T>) -> T {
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

/// `#[apply(export)]` exports a function that returns `Result<T>` as a C function that returns `T`.
///
/// The body runs inside [`entry_point`], and only if every [`Argument`] passes its check. An argument has its name in the
/// headers, since an error gives it.
macro_rules! export {
    ($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> Result<$result:ty> $body:block) => {
        $(#[$doc])*
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: <$type as $crate::boundary::Argument>::Raw),*) -> $result {
            $crate::boundary::entry_point(
                stringify!($name),
                #[inline(always)]
                move || -> Result<$result> {
                    $(let $argument: $type = $crate::boundary::Argument::check($argument, stringify!($argument))?;)*
                    $body
                },
            )
        }
    };
}
pub(crate) use export;

/// A parameter of an [`export`]. A pointer may be null only if its type says so.
pub trait Argument: Sized {
    /// What C passes.
    type Raw;

    fn check(raw: Self::Raw, name: &'static str) -> Result<Self>;
}

macro_rules! non_null_arguments {
    ($($type:ty $(where $generic:ident)?),*) => {$(
        impl<$($generic)?> Argument for $type {
            type Raw = Option<Self>;

            fn check(raw: Option<Self>, name: &'static str) -> Result<Self> {
                required(raw, name)
            }
        }
    )*};
}
non_null_arguments!(&T where T, &mut T where T, NonNull<T> where T, Box<T> where T, Fields<T> where T, CFile, Packed);

macro_rules! unchecked_arguments {
    ($($type:ty $(where $generic:ident)?),*) => {$(
        impl<$($generic)?> Argument for $type {
            type Raw = Self;

            fn check(raw: Self, _: &'static str) -> Result<Self> {
                Ok(raw)
            }
        }
    )*};
}
unchecked_arguments!(Option<T> where T, *const T where T, *mut T where T, u16, i32, u32, u64, usize, Text, Param);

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
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

/// A structure of the caller's that starts with a `field_mask`. Only the fields in that mask need exist.
#[repr(transparent)]
pub struct Fields<T>(pub NonNull<T>);

impl<T> Fields<T> {
    pub fn has(&self, bit: u64) -> bool {
        // SAFETY: the mask is always there, and comes first.
        unsafe { self.0.cast::<u64>().read() & bit != 0 }
    }

    /// # Safety
    /// `T` has a field of type `F` at `offset`, and `bit` stands for it in the mask.
    pub unsafe fn field<F>(&self, name: &'static str, offset: usize, bit: u64) -> Field<F> {
        // SAFETY: the structure reaches as far as each field that its mask names.
        Field { place: self.has(bit).then(|| unsafe { self.0.byte_add(offset).cast() }), name }
    }
}

/// One field of [`Fields`], which is absent unless the mask has its bit.
pub struct Field<F> {
    place: Option<NonNull<F>>,
    name: &'static str,
}

impl<F: Copy> Field<F> {
    pub fn is_present(&self) -> bool {
        self.place.is_some()
    }

    pub fn get(&self) -> Option<F> {
        // SAFETY: the caller vouches for the fields that its mask names.
        self.place.map(|place| unsafe { place.read() })
    }

    pub fn required(&self) -> Result<F> {
        required(self.get(), self.name)
    }

    /// Stores `value`, if the caller asked for this field.
    pub fn set(&self, value: F) {
        if let Some(place) = self.place {
            // SAFETY: as in `get`.
            unsafe { place.write(value) }
        }
    }
}

impl Field<*const c_char> {
    pub fn string(&self) -> Option<String> {
        Text(self.get()?).string()
    }
}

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
pub struct CFile(NonNull<libc::FILE>);

impl CFile {
    pub fn print(&self, text: &str) {
        // SAFETY: the caller vouches for the stream, and `text` has that many bytes.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0.as_ptr()) };
    }

    /// Prints in the layout of the `ucp_*_print_info` calls, where every line is a comment.
    pub fn print_block(&self, title: &str, body: &str) {
        let body: String = body.lines().map(|line| format!("#   {line}\n")).collect();
        self.print(&format!("#\n# {title}\n#\n{body}#\n"));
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

/// A copy of `bytes` for the caller, who releases it with `libc::free`.
pub fn malloc_copy(bytes: &[u8]) -> Result<*mut c_void> {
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
