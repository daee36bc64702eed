//! The engine's errors as Python's built-in exceptions. `OSError` picks its subclass by the error number.

use std::collections::TryReserveError;

use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyOSError, PyValueError};
use rucx_core::{Error, ErrorKind};

/// Why a call failed. Unlike a `PyErr`, an engine's error can be made and dropped under the worker's lock.
pub enum Failure {
    Engine(Error),
    Python(PyErr),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<TryReserveError> for Failure {
    fn from(_: TryReserveError) -> Self {
        out_of_memory().into()
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        use ErrorKind::*;
        let error = match failure {
            Failure::Python(error) => return error,
            Failure::Engine(error) => error,
        };
        let number = match error.kind() {
            InvalidInput | InvalidSetting | InvalidKey | Truncated { .. } => {
                return PyValueError::new_err(error.to_string());
            }
            InvalidAddress => libc::EADDRNOTAVAIL,
            Cancelled | Closed => libc::ECONNABORTED,
            DeadlineExceeded | TimedOut => libc::ETIMEDOUT,
            Refused | Rejected => libc::ECONNREFUSED,
            Unreachable => libc::EHOSTUNREACH,
            PeerClosed | PeerLost => libc::ECONNRESET,
            Protocol => libc::EPROTO,
            AccessDenied => libc::EACCES,
            AddressInUse => libc::EADDRINUSE,
            Exhausted => libc::ENOBUFS,
            Unsupported => libc::EOPNOTSUPP,
            _ => libc::EIO,
        };
        PyOSError::new_err((number, error.to_string()))
    }
}

pub fn failure(kind: ErrorKind, text: impl Into<String>) -> Failure {
    Error::new(kind, text).into()
}

/// Making it allocates nothing and runs no Python code.
pub fn out_of_memory() -> PyErr {
    PyMemoryError::new_err(())
}
