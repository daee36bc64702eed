//! What went wrong with a device: the failing call and its errno, or a plain reason.

use std::io;

use rustix::process::{Resource, getrlimit};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a device, a port or one use of them failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call failed.
    #[error("{name} failed: {}", io::Error::from_raw_os_error(*errno))]
    Call {
        /// The function's name.
        name: &'static str,
        /// What it reported.
        errno: i32,
    },
    /// A call that pins memory failed for lack of it.
    #[error("{name} failed: {}; {}", io::Error::from_raw_os_error(*errno), memlock_advice())]
    LockedMemory {
        /// The function's name.
        name: &'static str,
        /// What it reported.
        errno: i32,
    },
    /// The memory to register is not all mapped, or not for that kind of access.
    #[error("the buffer is not all mapped")]
    Unmapped,
    /// No call failed, yet the thing cannot be used.
    #[error("{0}")]
    Unusable(String),
}

impl Error {
    /// The failure of a call that leaves its reason in `errno`.
    pub(crate) fn last(name: &'static str) -> Self {
        Self::os(name, io::Error::last_os_error().raw_os_error())
    }

    pub(crate) fn os(name: &'static str, errno: Option<i32>) -> Self {
        Self::Call { name, errno: errno.unwrap_or(0) }
    }

    /// Checks what a verb returned: most return an errno, some its negation, and some -1.
    #[inline]
    pub(crate) fn check(name: &'static str, returned: i32) -> Result<()> {
        match returned {
            0 => Ok(()),
            -1 => Err(Self::last(name)),
            errno => Err(Self::Call { name, errno: errno.abs() }),
        }
    }

    pub(crate) fn system(name: &'static str) -> impl Fn(rustix::io::Errno) -> Self {
        move |errno| Self::Call { name, errno: errno.raw_os_error() }
    }

    /// Blames the locked-memory limit where the errno fits: the kernel says EPERM when it is zero.
    pub(crate) fn pinning(self) -> Self {
        match self {
            Self::Call { name, errno: errno @ (libc::ENOMEM | libc::EPERM) } => {
                Self::LockedMemory { name, errno }
            }
            other => other,
        }
    }
}

fn memlock_advice() -> String {
    match getrlimit(Resource::Memlock).current {
        Some(bytes) => format!("raise the locked-memory limit, `ulimit -l`, from {} KiB", bytes / 1024),
        None => "`ulimit -l` is unlimited, so the host or the device is short of memory".into(),
    }
}
