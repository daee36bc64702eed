//! What a send queue is asked to do.

use super::Destination;
use crate::ffi::ibv_sge;
use crate::memory::Buffer;

/// From this length on a request has a completion of its own, which shows that a long transfer is moving.
const LONG: u32 = 256 << 10;

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteAddress {
    /// Where the peer's device sees it.
    pub address: u64,
    /// The remote key of its registration.
    pub key: u32,
}

impl RemoteAddress {
    /// The place that lies `offset` bytes further on.
    #[inline]
    pub fn plus(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

pub(crate) enum Operation {
    Send { immediate: u32 },
    Datagram(Destination),
    Write(RemoteAddress),
    Read(RemoteAddress),
    FetchAdd(RemoteAddress, u64),
    CompareSwap(RemoteAddress, u64, u64),
}

pub(crate) enum Payload {
    None,
    Buffer(Buffer),
    /// Part of a caller's registration, which outlives the work or else the queue pair.
    Registered(ibv_sge),
    /// Bytes of any memory that fit in the request, and stay valid until it is posted. Nobody waits for its completion.
    Inline(ibv_sge),
}

pub(crate) struct Work {
    pub operation: Operation,
    pub payload: Payload,
    /// It starts only once earlier reads and atomics are over.
    pub fenced: bool,
    /// It has completed, on a device that may complete earlier work later.
    pub(super) is_done: bool,
}

impl Work {
    #[inline]
    pub fn new(operation: Operation, payload: Payload) -> Self {
        Self { operation, payload, fenced: false, is_done: false }
    }

    /// A write of no bytes. The peer's device answers it, whatever its program is doing, and needs no buffer for it.
    pub fn probe() -> Self {
        Self::new(Operation::Write(RemoteAddress::default()), Payload::None)
    }

    #[inline]
    pub fn fenced(self, fenced: bool) -> Self {
        Self { fenced, ..self }
    }

    #[inline]
    pub(super) fn sge(&self) -> ibv_sge {
        match &self.payload {
            Payload::None => ibv_sge::default(),
            Payload::Buffer(buffer) => buffer.sge(),
            Payload::Registered(sge) | Payload::Inline(sge) => *sge,
        }
    }

    /// Whether it takes one of the peer's receives, and so waits for as long as the peer has none.
    #[inline]
    pub(super) fn is_message(&self) -> bool {
        matches!(self.operation, Operation::Send { .. } | Operation::Datagram(_))
    }

    /// Whether its bytes are copied into the request.
    #[inline]
    pub(super) fn is_inline(&self, inline_size: usize) -> bool {
        match &self.payload {
            Payload::Inline(_) => true,
            Payload::Buffer(buffer) => {
                (1..=inline_size).contains(&buffer.len())
                    && (self.is_message() || matches!(self.operation, Operation::Write(_)))
            }
            _ => false,
        }
    }

    /// Whether nothing waits for its completion, not even its buffer.
    #[inline]
    pub(super) fn is_unawaited(&self, inline_size: usize) -> bool {
        matches!(self.payload, Payload::Inline(_)) || (self.is_message() && self.is_inline(inline_size))
    }

    #[inline]
    pub(super) fn is_long(&self) -> bool {
        matches!(self.payload, Payload::Registered(sge) if sge.length >= LONG)
    }
}
