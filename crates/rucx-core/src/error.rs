//! The one error type. A cause has the same kind on every transport; the text says who and what.

use std::sync::Arc;
use std::{fmt, io};

/// The result of a call into this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed: a [kind](Error::kind) for programs and a sentence for people.
#[derive(Clone)]
pub struct Error(Arc<Cause>);

struct Cause {
    kind: ErrorKind,
    text: String,
    code: Option<u8>,
}

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument makes no sense.
    InvalidInput,
    /// A setting has an unknown name or a bad value.
    InvalidSetting,
    /// A worker address or a host name is damaged, foreign or unknown.
    InvalidAddress,
    /// A packed remote key is damaged or foreign.
    InvalidKey,
    /// The message was longer than the buffer. It is consumed, and its sender sees success.
    Truncated {
        /// The message's tag, or 0 if it had none.
        tag: u64,
        /// The message's real length.
        length: usize,
    },
    /// The operation was cancelled, or its endpoint was aborted.
    Cancelled,
    /// The operation's deadline passed. It has had no effect, and never will.
    DeadlineExceeded,
    /// The operation's deadline passed while it was under way, so it may still happen.
    Overdue,
    /// The operation cannot finish at once.
    WouldBlock,
    /// Nobody listens at the address.
    Refused,
    /// The peer's program turned the connection or the message down.
    Rejected,
    /// No path leads to the peer.
    Unreachable,
    /// The peer did not answer in time, or has fallen silent.
    TimedOut,
    /// The peer closed its endpoint.
    PeerClosed,
    /// The peer went away without closing its endpoint.
    PeerLost,
    /// The peer is not rucx, or sent something malformed.
    Protocol,
    /// A wrong secret or token, or an access that the remote key does not allow.
    AccessDenied,
    /// The endpoint, listener or worker is closed on this side.
    Closed,
    /// Another socket has the port.
    AddressInUse,
    /// Descriptors, memory or ports ran out. The text names the limit.
    Exhausted,
    /// The settings or the machine do not offer this.
    Unsupported,
    /// A device or a system call failed for another reason.
    Other,
}

impl Error {
    /// Makes an error, as a [`Pack`](crate::Pack) implementation may need to.
    #[cold]
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new(Cause { kind, text: text.into(), code: None }))
    }

    /// The cause, for programs.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The same error, its text introduced by `subject`.
    #[cold]
    pub fn about(&self, subject: impl fmt::Display) -> Self {
        Self(Arc::new(Cause { text: format!("{subject}: {self}"), ..*self.0 }))
    }

    /// The number that a receiver gave when it turned a message down.
    pub fn code(&self) -> Option<u8> {
        self.0.code
    }

    /// The same error, with a number for [`Error::code`].
    #[cold]
    #[doc(hidden)]
    pub fn with_code(self, code: u8) -> Self {
        Self(Arc::new(Cause { kind: self.kind(), text: self.0.text.clone(), code: Some(code) }))
    }

    #[cold]
    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, format!("the peer broke the protocol: {what}"))
    }

    /// A failed system call, made in order to do `action`.
    #[cold]
    pub fn system(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        use ErrorKind::*;
        let error = error.into();
        let (kind, advice) = match error.raw_os_error().unwrap_or(0) {
            libc::EMFILE => (Exhausted, "; raise the descriptor limit, `ulimit -n`"),
            libc::ENFILE => (Exhausted, "; raise the system's descriptor limit, `sysctl fs.file-max`"),
            libc::ENOMEM | libc::ENOBUFS => {
                (Exhausted, "; check the memory limits, `ulimit -v` and `sysctl vm.max_map_count`")
            }
            libc::EADDRINUSE => (AddressInUse, ""),
            libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT => (InvalidAddress, ""),
            libc::ECONNREFUSED => (Refused, ""),
            libc::ECONNRESET | libc::ECONNABORTED | libc::EPIPE => (PeerLost, ""),
            libc::ETIMEDOUT => (TimedOut, ""),
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN | libc::EHOSTDOWN => (Unreachable, ""),
            libc::EACCES | libc::EPERM => (AccessDenied, ""),
            _ => (Other, ""),
        };
        Self::new(kind, format!("{action}: {error}{advice}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.text)
    }
}

impl std::error::Error for Error {}

impl From<ErrorKind> for io::ErrorKind {
    fn from(kind: ErrorKind) -> Self {
        use ErrorKind::*;
        match kind {
            InvalidInput | InvalidSetting | InvalidAddress | InvalidKey => Self::InvalidInput,
            Truncated { .. } | Protocol => Self::InvalidData,
            Cancelled => Self::ConnectionAborted,
            DeadlineExceeded | Overdue | TimedOut => Self::TimedOut,
            WouldBlock => Self::WouldBlock,
            Refused | Rejected => Self::ConnectionRefused,
            Unreachable => Self::HostUnreachable,
            PeerClosed | PeerLost => Self::ConnectionReset,
            AccessDenied => Self::PermissionDenied,
            Closed => Self::NotConnected,
            AddressInUse => Self::AddrInUse,
            Exhausted => Self::OutOfMemory,
            Unsupported => Self::Unsupported,
            Other => Self::Other,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind().into(), error)
    }
}
