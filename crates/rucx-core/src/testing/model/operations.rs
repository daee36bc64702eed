//! The model's record of each call, with the memory that it lends.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Arc, LazyLock};

use super::{Dice, World};
use crate::{Atomic, Buffer, EndpointId, Engine, Outcome, Place, Selector, Started, StreamRead, Token};
use crate::{ErrorKind, Pack, Result, Unpack};

/// Long enough for several chunks.
pub(super) const LARGEST: usize = 1_200_000;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut dice = Dice::seeded(0);
    (0..LARGEST / 4).flat_map(|_| dice.word().to_le_bytes()).collect()
});
/// What a buffer holds once it is the caller's again.
static RETURNED: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0xdd; 2 * LARGEST]);

/// The bytes that an operation sends.
pub(super) fn noise(operation: usize, length: usize) -> &'static [u8] {
    &NOISE[operation * 257 % LARGEST..][..length]
}

#[derive(Clone, Copy, Debug)]
pub(super) enum What {
    Send {
        tag: u64,
    },
    Active,
    /// A receive that was posted.
    Receive(Selector),
    /// A receive of a message that had come already.
    Claim(Selector),
    /// A receive of an active message's data.
    Fetch,
    Write,
    Read(StreamRead),
    Put {
        offset: usize,
        notice: Option<u64>,
    },
    Get {
        offset: usize,
    },
    Atomic {
        offset: usize,
        atomic: Atomic,
    },
    /// It follows the put with this index.
    Flush {
        put: usize,
    },
    Close,
}

pub(super) struct Operation {
    pub index: usize,
    pub end: usize,
    pub what: What,
    pub length: usize,
    /// Where it can be cancelled.
    pub place: Option<Place>,
    pub result: Option<Result<Outcome>>,
    pub cancelled: bool,
    /// Its call did not refuse it.
    pub was_started: bool,
    /// The receive that took this message, or the message that this receive took.
    pub partner: Option<usize>,
    /// What a get brought.
    pub got: Vec<u8>,
    pub memory: Vec<u8>,
    /// Shared with a packer or an unpacker for as long as that lives.
    users: Arc<()>,
}

impl Operation {
    pub fn is_pending(&self) -> bool {
        self.result.is_none() && !self.cancelled
    }

    pub fn succeeded(&self) -> bool {
        matches!(self.result, Some(Ok(_)))
    }

    pub fn is_rejected(&self) -> bool {
        matches!(&self.result, Some(Err(error)) if error.kind() == ErrorKind::Rejected)
    }

    /// The tag of the message that it sends, if it sends one.
    pub fn tag(&self) -> Option<u64> {
        match self.what {
            What::Send { tag } => Some(tag),
            What::Put { notice, .. } => notice,
            _ => None,
        }
    }

    pub fn check_over(&self) {
        assert!(!self.is_pending(), "{self:?} never ends");
        assert!(self.memory == RETURNED[..self.length], "the buffer of {self:?} was written after its end");
    }

    fn take_back(&mut self) {
        assert_eq!(Arc::strong_count(&self.users), 1, "the buffer of {self:?} is still in use");
        self.memory.copy_from_slice(&RETURNED[..self.length]);
    }

    /// The memory, as a buffer of any shape.
    fn lend(&mut self, dice: &mut Dice) -> Buffer {
        let (start, length) = (self.memory.as_mut_ptr(), self.length);
        let cut = dice.below(length + 1);
        // SAFETY: the memory outlives the engines, and the model leaves it alone while the operation is pending.
        let (flat, pieces) = unsafe {
            (
                Buffer::flat(start, length),
                Buffer::pieces([(start.cast_const(), cut), (start.add(cut), length - cut)]),
            )
        };
        let by_hand =
            |buffer| ByHand { buffer, next: 0, piece: cut.max(length / 8).max(1), _user: self.users.clone() };
        match (dice.below(5), self.what) {
            (3, _) => pieces,
            (4, What::Send { .. } | What::Active | What::Write | What::Put { .. }) => {
                Buffer::packed(by_hand(flat))
            }
            (4, What::Receive(_) | What::Claim(_) | What::Fetch | What::Get { .. }) => {
                Buffer::unpacked(by_hand(flat))
            }
            _ => flat,
        }
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { index, end, what, length, result, cancelled, .. } = self;
        write!(
            f,
            "operation {index} at end {end} ({what:x?}, {length} bytes, cancelled: {cancelled}, {result:?})"
        )
    }
}

/// Packs and unpacks, and insists on the order that is promised.
struct ByHand {
    buffer: Buffer,
    next: usize,
    piece: usize,
    _user: Arc<()>,
}

impl Pack for ByHand {
    fn packed_length(&self) -> usize {
        self.buffer.len()
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) -> usize {
        let count = room.len().min(self.piece);
        assert_eq!(std::mem::replace(&mut self.next, offset + count), offset, "packing went out of order");
        self.buffer.copy_out(offset, &mut room[..count]).map_or(0, |()| count)
    }
}

impl Unpack for ByHand {
    fn capacity(&self) -> usize {
        self.buffer.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.buffer.copy_in(offset, bytes)
    }
}

impl World {
    pub(super) fn any_length(&mut self) -> usize {
        match self.dice.below(8) {
            0 => self.dice.below(3),
            1 => (8190 + self.dice.below(5)).min(self.largest),
            2 | 3 => self.largest - self.dice.below(self.largest / 2),
            _ => self.dice.up_to(self.largest),
        }
    }

    /// Records an operation that has not been started.
    pub(super) fn record(&mut self, end: usize, what: What, length: usize, place: Option<Place>) -> usize {
        let index = self.operations.len();
        let sends = matches!(what, What::Send { .. } | What::Active | What::Write | What::Put { .. });
        self.operations.push(Operation {
            index,
            end,
            what,
            length,
            place,
            result: None,
            cancelled: false,
            was_started: false,
            partner: None,
            got: Vec::new(),
            memory: if sends { noise(index, length).to_vec() } else { vec![0; length] },
            users: Arc::default(),
        });
        index
    }

    pub(super) fn start(
        &mut self,
        index: usize,
        call: impl FnOnce(&mut Engine, EndpointId, Buffer, Token) -> Result<Started>,
    ) {
        let end = self.operations[index].end;
        let (id, buffer) = (self.ends[end].id, self.operations[index].lend(&mut self.dice));
        tracing::trace!("started {:?}", self.operations[index]);
        let started = call(self.engine(end), id, buffer, Token(index as u64));
        self.operations[index].was_started = started.is_ok();
        self.take_events();
        match started {
            Ok(Started::Pending) => {}
            Ok(Started::Done(outcome)) => self.finish(index, Ok(outcome)),
            Err(error) => self.finish(index, Err(error)),
        }
    }

    pub(super) fn finish(&mut self, index: usize, result: Result<Outcome>) {
        let operation = &mut self.operations[index];
        assert!(operation.is_pending(), "{operation:?} ended again, with {result:?}");
        operation.result = Some(result.clone());
        tracing::trace!("ended {operation:?}");
        match (operation.what, result.map_err(|error| error.kind())) {
            (What::Receive(_) | What::Claim(_) | What::Fetch, result) => self.check_receive(index, result),
            (_, Err(kind)) => {
                assert!(self.may_fail(index, kind), "{:?} failed for no reason", self.operations[index])
            }
            (What::Read(until), Ok(outcome)) => self.check_read(index, until, outcome.length),
            (What::Get { .. }, Ok(_)) => operation.got = operation.memory.clone(),
            (What::Flush { put }, Ok(_)) => self.check_landed(put),
            _ => {}
        }
        self.operations[index].take_back();
    }

    fn may_fail(&self, index: usize, kind: ErrorKind) -> bool {
        let Operation { end, what, partner, .. } = self.operations[index];
        let (ours, theirs, connection) = (&self.ends[end], &self.ends[end ^ 1], &self.connections[end / 2]);
        let explained = match (what, kind) {
            (What::Read(_), ErrorKind::PeerClosed) => theirs.closed,
            (What::Read(_), ErrorKind::Cancelled) => ours.closed,
            // The peer's last acknowledgement was lost, and it has not stayed to repeat that. Through a listener,
            // our close is reason enough for it to go.
            (What::Close, ErrorKind::PeerLost) => {
                (theirs.closed || connection.through_listener) && connection.was_cut
            }
            (What::Active, ErrorKind::Rejected) => {
                partner.is_some_and(|fetch| self.operations[fetch].cancelled)
            }
            (
                What::Get { .. } | What::Atomic { .. } | What::Flush { .. } | What::Close,
                ErrorKind::AccessDenied,
            ) => ours.is_unmapped(),
            _ => false,
        };
        explained || !self.is_welcome(end)
    }

    pub(super) fn cancel(&mut self, index: usize) -> bool {
        let Operation { end, place: Some(place), .. } = self.operations[index] else { return false };
        let cancelled = self.engine(end).cancel(Token(index as u64), place);
        if cancelled {
            self.give_up(index);
        }
        self.take_events();
        cancelled
    }

    /// Ends an operation that the engine will not report.
    pub(super) fn give_up(&mut self, index: usize) {
        self.operations[index].cancelled = true;
        self.operations[index].take_back();
        tracing::trace!("gave up {:?}", self.operations[index]);
    }
}
