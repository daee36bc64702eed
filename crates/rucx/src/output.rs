//! What operations end with, and how each kind of result is made from a buffer and an outcome.
#![allow(unsafe_code)]

use std::{fmt, io};

use rucx_core::{Buffer, Outcome};

use crate::{Error, ErrorKind, ReceiveBuffer, SendBuffer};

/// What a receive or a get brought, and the buffer that it is in.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received<B> {
    /// The sender's tag, or 0 if this was no tagged message.
    pub tag: u64,
    /// How many bytes came.
    pub length: usize,
    /// The buffer, at its full length.
    pub buffer: B,
}

impl<B: AsRef<[u8]>> Received<B> {
    /// The bytes that came.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer.as_ref()[..self.length]
    }
}

impl_debug!(Received<B> where [B], |this| tag: this.tag, length: this.length);

/// The error of an operation that owned a buffer, with that buffer. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer. It is `None` only after [`ErrorKind::Overdue`], when the worker still needs it.
    pub buffer: Option<B>,
}

impl<B> Failed<B> {
    /// The cause, for programs.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> From<Failed<B>> for io::Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
    }
}

/// What a [`Request`](crate::Request) yields. This trait is sealed.
///
/// | operation | yields | as a future, fails with |
/// | --- | --- | --- |
/// | a send, a write or a put of `B` | `B` | [`Failed<B>`] |
/// | a receive, a read or a get into `B` | [`Received<B>`] | [`Failed<B>`] |
/// | an atomic | the old `u32` or `u64` | [`Error`] |
/// | a flush or a close | `()` | [`Error`] |
pub trait Output: Sized + Sealed {
    /// The buffer that the operation uses, or `()`.
    type Buffer;
    /// The error of the operation's future.
    type Error: std::error::Error + Into<Error>;

    /// Whether the buffer is written.
    #[doc(hidden)]
    const RECEIVES: bool = false;

    #[doc(hidden)]
    const MAY_MOVE: bool = true;

    /// # Safety
    /// As for [`SendBuffer::as_raw`].
    #[doc(hidden)]
    unsafe fn as_raw(_buffer: &mut Self::Buffer) -> Buffer {
        Buffer::empty()
    }

    #[doc(hidden)]
    fn succeed(buffer: Self::Buffer, outcome: Outcome) -> Self;

    #[doc(hidden)]
    fn fail(buffer: Option<Self::Buffer>, error: Error) -> Self::Error;
}

/// An [`Output`] whose buffer is `Send + 'static`, so that its operation can outlive the call that began it.
pub trait Owned: Output<Buffer: Send + 'static> {}

impl<T: Output<Buffer: Send + 'static>> Owned for T {}

pub trait Sealed {}

impl<B: SendBuffer> Sealed for B {}

impl<B: SendBuffer> Output for B {
    type Buffer = B;
    type Error = Failed<B>;

    const MAY_MOVE: bool = <B as SendBuffer>::MAY_MOVE;

    #[inline]
    unsafe fn as_raw(buffer: &mut B) -> Buffer {
        // SAFETY: the caller makes the same promise.
        unsafe { buffer.as_raw() }
    }

    #[inline]
    fn succeed(buffer: B, _: Outcome) -> B {
        buffer
    }

    fn fail(buffer: Option<B>, error: Error) -> Failed<B> {
        Failed { error, buffer }
    }
}

impl<B: ReceiveBuffer> Sealed for Received<B> {}

impl<B: ReceiveBuffer> Output for Received<B> {
    type Buffer = B;
    type Error = Failed<B>;

    const RECEIVES: bool = true;
    const MAY_MOVE: bool = <B as ReceiveBuffer>::MAY_MOVE;

    #[inline]
    unsafe fn as_raw(buffer: &mut B) -> Buffer {
        // SAFETY: the caller makes the same promise.
        unsafe { buffer.as_raw_mut() }
    }

    #[inline]
    fn succeed(buffer: B, outcome: Outcome) -> Self {
        Self { tag: outcome.tag, length: outcome.length, buffer }
    }

    fn fail(buffer: Option<B>, error: Error) -> Failed<B> {
        Failed { error, buffer }
    }
}

macro_rules! without_buffer {
    ($($output:ty: |$outcome:pat_param| $value:expr;)*) => {$(
        impl Sealed for $output {}

        impl Output for $output {
            type Buffer = ();
            type Error = Error;

            #[inline]
            fn succeed((): (), $outcome: Outcome) -> Self {
                $value
            }

            fn fail(_: Option<()>, error: Error) -> Error {
                error
            }
        }
    )*};
}

without_buffer! {
    (): |_| ();
    u32: |outcome| outcome.old_value() as u32;
    u64: |outcome| outcome.old_value();
}
