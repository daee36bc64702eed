//! From errors to statuses. A C caller sees only the number, so the text goes to the log.

use std::any::Any;
use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rucx_core::{Error, ErrorKind};

use crate::abi::*;
use crate::{launcher, log};

/// The status that stands for `error`.
pub fn of(error: &Error) -> ucs_status_t {
    if let Some(code) = error.code().filter(|code| (1..=UCS_ERR_LAST.unsigned_abs()).contains(code)) {
        return -(code as ucs_status_t);
    }
    match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::InvalidSetting | ErrorKind::InvalidKey => UCS_ERR_INVALID_PARAM,
        ErrorKind::InvalidAddress => UCS_ERR_INVALID_ADDR,
        ErrorKind::Truncated { .. } => UCS_ERR_MESSAGE_TRUNCATED,
        ErrorKind::Cancelled => UCS_ERR_CANCELED,
        ErrorKind::DeadlineExceeded => UCS_ERR_TIMED_OUT,
        ErrorKind::WouldBlock => UCS_ERR_NO_RESOURCE,
        ErrorKind::Refused | ErrorKind::Closed => UCS_ERR_NOT_CONNECTED,
        ErrorKind::Rejected | ErrorKind::AccessDenied => UCS_ERR_REJECTED,
        ErrorKind::Unreachable => UCS_ERR_UNREACHABLE,
        ErrorKind::TimedOut => UCS_ERR_ENDPOINT_TIMEOUT,
        ErrorKind::PeerClosed | ErrorKind::PeerLost => UCS_ERR_CONNECTION_RESET,
        ErrorKind::AddressInUse => UCS_ERR_BUSY,
        ErrorKind::Exhausted => UCS_ERR_NO_MEMORY,
        ErrorKind::Unsupported => UCS_ERR_UNSUPPORTED,
        _ => UCS_ERR_IO_ERROR,
    }
}

/// The same error, for which the caller will see `status`.
pub fn with(error: Error, status: ucs_status_t) -> Error {
    error.with_code(status.unsigned_abs())
}

/// Logs that `subject` failed, and returns the status.
#[cold]
#[inline(never)]
pub fn report(subject: impl Display, error: Error) -> ucs_status_t {
    // This runs outside the guard of the exported function.
    tracing::contain(|| log_error(subject, &error));
    launcher::give_head_start(&error);
    of(&error)
}

fn log_error(subject: impl Display, error: &Error) {
    use ErrorKind::*;
    log::start();
    match error.kind() {
        WouldBlock => {}
        // Correct programs meet these in their normal course.
        Cancelled | Truncated { .. } | PeerClosed | Rejected | AddressInUse => {
            tracing::debug!("{subject}: {error}")
        }
        _ if is_repeated(error) => tracing::debug!("{subject}: {error}"),
        InvalidInput | InvalidSetting | InvalidAddress | InvalidKey => tracing::error!("{subject}: {error}"),
        _ => tracing::warn!("{subject}: {error}"),
    }
}

/// One failure may end thousands of operations, and deserves one line.
fn is_repeated(error: &Error) -> bool {
    static LAST: AtomicU64 = AtomicU64::new(0);
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(error.to_string());
    LAST.swap(hash, Relaxed) == hash
}

#[cold]
#[inline(never)]
pub fn report_panic(function: &str, panic: Box<dyn Any + Send>) -> ucs_status_t {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    tracing::contain(log::start);
    tracing::error!(
        "{function} was abandoned: {}. Unless a datatype's function or `request_init` called the library, \
         which they must not, this is a defect in rucx",
        text.unwrap_or("unknown cause")
    );
    UCS_ERR_IO_ERROR
}

/// These replace libucs's texts in the whole process, and programs compare them, so they are UCX's.
pub fn text(status: ucs_status_t) -> &'static CStr {
    match status {
        UCS_OK => c"Success",
        UCS_INPROGRESS => c"Operation in progress",
        UCS_ERR_NO_MESSAGE => c"No pending message",
        UCS_ERR_NO_RESOURCE => c"No resources are available to initiate the operation",
        UCS_ERR_IO_ERROR => c"Input/output error",
        UCS_ERR_NO_MEMORY => c"Out of memory",
        UCS_ERR_INVALID_PARAM => c"Invalid parameter",
        UCS_ERR_UNREACHABLE => c"Destination is unreachable",
        UCS_ERR_INVALID_ADDR => c"Address not valid",
        UCS_ERR_NOT_IMPLEMENTED => c"Function not implemented",
        UCS_ERR_MESSAGE_TRUNCATED => c"Message truncated",
        UCS_ERR_NO_PROGRESS => c"No progress",
        UCS_ERR_BUFFER_TOO_SMALL => c"Provided buffer is too small",
        UCS_ERR_NO_ELEM => c"No such element",
        UCS_ERR_SOME_CONNECTS_FAILED => c"Failed to connect some of the requested endpoints",
        UCS_ERR_NO_DEVICE => c"No such device",
        UCS_ERR_BUSY => c"Device is busy",
        UCS_ERR_CANCELED => c"Request canceled",
        UCS_ERR_SHMEM_SEGMENT => c"Shared memory error",
        UCS_ERR_ALREADY_EXISTS => c"Element already exists",
        UCS_ERR_OUT_OF_RANGE => c"Index out of range",
        UCS_ERR_TIMED_OUT => c"Operation timed out",
        UCS_ERR_EXCEEDS_LIMIT => c"User-defined limit was reached",
        UCS_ERR_UNSUPPORTED => c"Unsupported operation",
        UCS_ERR_REJECTED => c"Operation rejected by remote peer",
        UCS_ERR_NOT_CONNECTED => c"Endpoint is not connected",
        UCS_ERR_CONNECTION_RESET => c"Connection reset by remote peer",
        UCS_ERR_ENDPOINT_TIMEOUT => c"Endpoint timeout",
        _ => c"Unknown error",
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    text(status).as_ptr()
}
