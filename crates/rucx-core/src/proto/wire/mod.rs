//! The frames that endpoints exchange. `docs/wire-format.md` describes them.

mod control;
mod message;
#[cfg(test)]
mod tests;

pub(super) use self::control::{ACK, ATOMIC, Control, FETCHED, FIN, Verdict};
pub(super) use self::message::{
    Carriage, INLINE_STREAM, INLINE_TAG, Message, Rts, SYNCHRONOUS_TAG, SendMode,
};
pub(crate) use self::message::{Envelope, INLINE_ACTIVE};
use crate::Error;
use crate::transport::FIRST_CONTROL;

/// The most header and data that a message carries in its frame.
pub const INLINE_LIMIT: usize = 8192;
/// The longest header of an active message.
pub const MAX_HEADER: usize = 8192;
/// The longest eager message, and so the most that a frame can make its receiver allocate.
pub(super) const EAGER_LIMIT: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Message(Message<'a>),
    Control(Control),
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn decode(kind: u8, frame: &'a [u8]) -> Option<Self> {
        match kind {
            ..FIRST_CONTROL => Message::decode(kind, frame).map(Self::Message),
            _ => Control::decode(kind, frame).map(Self::Control),
        }
    }
}

#[cold]
pub(super) fn unasked() -> Error {
    Error::protocol("it sent data that was neither announced nor asked for")
}
