//! What an operation is made of: a token that names it, a buffer, and in the end an outcome.
//!
//! An operation is a plain value that moves from queue to queue. Whoever holds it last reports it,
//! so it ends exactly once.

mod block;
mod callbacks;
mod data;
mod fifo;
mod headroom;
mod layouts;
mod pieces;
mod queue;
mod runs;

pub use block::Block;
pub(crate) use block::Pool;
pub(crate) use callbacks::forbid_callbacks;
pub use data::Buffer;
pub(crate) use data::{Layout, copy};
pub(crate) use fifo::Fifo;
pub(crate) use headroom::{Headroom, can_allocate, can_spare, make_room, room_under_limits};
pub use layouts::{Pack, Unpack};
pub(crate) use queue::OperationQueue;
pub(crate) use runs::{FillRuns, VisitRuns};

slotmap::new_key_type! {
    /// Names an endpoint of one worker. It is never reused.
    pub struct EndpointId;
}

/// The caller's name for an operation, below 2⁶³. The engine only hands it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// The other tokens are the engine's own. Each names a part of a compound operation, whose number has 31 bits.
impl Token {
    pub(crate) fn of_part(compound: u32, index: u32) -> Self {
        Self(1 << 63 | u64::from(compound) << 32 | u64::from(index))
    }

    /// The number of the operation that this is a part of, if it is one.
    #[inline(always)]
    pub(crate) fn compound(self) -> Option<u32> {
        (self.0 >> 63 == 1).then_some((self.0 << 1 >> 33) as u32)
    }
}

/// What a finished operation moved. Only receives fill it in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The sender's tag, for a tagged message.
    pub tag: u64,
    /// The number of bytes received.
    pub length: usize,
}

/// An atomic has no tag, so its result travels in that word, and an outcome still fits two registers.
impl Outcome {
    #[inline]
    pub(crate) fn of_atomic(old_value: u64) -> Self {
        Self { tag: old_value, length: 0 }
    }

    /// What the word held before an atomic that fetches.
    #[inline]
    pub fn old_value(self) -> u64 {
        self.tag
    }
}

/// How a call left its operation. After an error, as after `Done`, the token is unused and the
/// engine has let go of the buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Started {
    /// It has finished.
    Done(Outcome),
    /// Exactly one event will carry its token, unless it is cancelled.
    Pending,
}

impl Started {
    pub(crate) const DONE: Self = Self::Done(Outcome { tag: 0, length: 0 });
}
