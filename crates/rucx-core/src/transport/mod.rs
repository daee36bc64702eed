//! Links: reliable, ordered channels for frames and body bytes. Some can also read and write the peer's memory.
//!
//! A *frame* is a kind byte and a few bytes, sent whole or not at all. *Body* bytes follow a frame that announces
//! them, and may be cut anywhere. Polling hands what has arrived to a [`Receiver`], which may not send.
//!
//! Each folder implements [`Transport`] and is listed in `registry`. The layers above see only [`Transports`].

#[macro_use]
mod registry;

#[cfg(test)]
mod conformance;
mod dispatch;
mod doorbell;
mod interface;
mod poller;
mod progress;
mod records;
pub(crate) mod shm;
pub(crate) mod tcp;
pub(crate) mod verbs;

pub(crate) use self::doorbell::Doorbell;
pub(crate) use self::interface::{Receiver, Transport};
pub(crate) use self::poller::Poller;
pub(crate) use self::progress::{Activity, PollScope, Polling};
pub(crate) use self::records::{Records, SHORT_FRAME};
pub(crate) use self::registry::{Exposed, Linger, LinkId, NewLink, RmaPlan, Transports};
use crate::buffer::{Buffer, EndpointId};
use crate::memory::Atomic;
use crate::{Error, ErrorKind};

/// Kinds below this are the protocol's frames. This marks body bytes, and the rest are a transport's own.
pub(crate) const BODY: u8 = 0xf0;
/// The protocol's frames from this kind on carry none of the program's data.
pub(crate) const FIRST_CONTROL: u8 = 0x40;
/// The most lanes that an endpoint has.
pub(crate) const MAX_LANES: u8 = 16;
/// Every link takes frames up to this long.
pub(crate) const LARGEST_FRAME: usize = (8 << 10) + 64;
/// The limits of [`Transport::copy_blocks`]. That many addresses and lengths also fit a frame.
pub(crate) const MOST_BLOCKS: usize = 512;
pub(crate) const LONGEST_BLOCK: usize = 256 << 10;

/// The lane of an endpoint that a link serves. Lane 0 keeps order; the others are rails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LaneId {
    pub endpoint: EndpointId,
    pub index: u8,
}

/// When a frame must leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    /// Now and with nothing but stores, or not at all. On failure, no writable event follows.
    Free,
    /// Now, or not at all.
    Now,
    /// By the end of the next progress call.
    Soon,
    /// With the body bytes that follow at once.
    WithBody,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sent {
    /// It has left this process.
    Gone,
    /// The link has buffered it, and is [writable](Receiver::writable) once all that it has buffered is gone.
    Gathered,
    /// It was not taken. Try again when the link is writable.
    Blocked,
}

impl Sent {
    pub fn gone_if(is_taken: bool) -> Self {
        if is_taken { Self::Gone } else { Self::Blocked }
    }
}

/// The remote key and address with which a receiver fetches a buffer. Their meaning is the transport's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Exposure {
    pub key: u64,
    pub address: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum RmaOp {
    Put,
    Get,
    Atomic(Atomic),
}

slotmap::new_key_type! {
    /// The protocol's name for a fetch, or for an RMA operation that a device does.
    pub(crate) struct FetchId;
}

/// How the start of a fetch went.
pub(crate) enum Fetch {
    /// The buffer comes back through [`Receiver::fetched`], even if the link closes first.
    Started,
    Over(Buffer, Fetched),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fetched {
    Done,
    /// The sender will have to send the bytes, if it is still there.
    Failed,
    /// The buffer at one end or the other is not all mapped. A copy by the CPU would end that process.
    Faulted,
    /// The sender had [withdrawn](Exposed::withdraw) the buffer.
    Withdrawn,
    /// The peer's device rejected the remote key.
    Refused,
    /// An atomic is done, and the word held this. If it held 0, the atomic is just `Done`.
    Found(u64),
}

#[cold]
pub(crate) fn peer_lost() -> Error {
    Error::new(ErrorKind::PeerLost, "it has exited, destroyed its worker or aborted the endpoint")
}

#[cold]
pub(crate) fn unmapped_buffer() -> Error {
    let text = "the buffer at one end of the transfer is not all mapped, or its protection forbids the copy";
    Error::new(ErrorKind::InvalidInput, text)
}

/// Whether a record of this kind has a message, or a part of one.
#[inline]
pub(crate) fn carries_data(kind: u8) -> bool {
    kind < FIRST_CONTROL || kind == BODY
}
