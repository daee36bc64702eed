//! One write, read or atomic on a peer's memory.
//!
//! The local side is a registration of the caller's, one made for the transfer, or else the iface's
//! buffers, a piece at a time. So a transfer works however low the locked-memory limit is.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::ffi::ibv_sge;
use crate::queue::{Operation, Payload, SendResources, Work};
use crate::{Access, Device, Error, Registration, RemoteAddress};

/// Below this length, copying is cheaper than registering for one transfer.
const WORTH_REGISTERING: usize = 64 << 10;
/// Up to this length a write is copied even from registered memory, so that it can go inline.
pub const MAX_COPIED_WRITE: usize = 256;
/// How much of a copied transfer goes in one buffer.
pub(super) const COPIED_PIECE: usize = 8 << 10;

/// Why a transfer was not done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferError {
    /// The peer's device refused its key, bounds or kind of access.
    Denied,
    /// The memory on this side is not all mapped.
    Unmapped,
    /// It was [optional](Transfer::optional), and no queue pair was to be had for it.
    Unavailable,
}

/// What a transfer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Copies from local memory to remote.
    Write,
    /// Copies from remote memory to local.
    Read,
    /// Adds to an aligned 64-bit word.
    FetchAdd(u64),
    /// Replaces an aligned 64-bit word by the second value if it equals the first.
    CompareSwap(u64, u64),
}

/// How the device gets at the local bytes.
enum Source {
    /// Through the iface's buffers.
    Buffers,
    Registered(Arc<Registration>),
    /// The transfer has its own copy of them.
    Copy(Box<[u8]>),
    /// It need not, since the transfer is bound to fail. With no bytes, it still ends in its turn.
    Failed(TransferError),
}

/// One access to a peer's memory, done by the devices alone.
pub struct Transfer {
    action: Action,
    remote: RemoteAddress,
    local: *mut u8,
    length: usize,
    source: Source,
    /// None for a probe.
    pub(super) token: Option<u64>,
    pub(super) channel: u8,
    pub(super) is_optional: bool,
    fenced: bool,
    /// The processor cannot touch the local bytes.
    is_on_gpu: bool,
    /// The lease that it reads from, and whether the claim to that has been issued.
    claim: Option<(u16, bool)>,
    /// The peer's region, if the transfer is known to keep within its bounds and rights.
    pub(super) region: Option<u64>,
    /// How many bytes have been handed to the device, and how many of those are done.
    issued: usize,
    done: usize,
}

// SAFETY: the caller of `new` keeps the memory valid, for any thread.
unsafe impl Send for Transfer {}

impl Transfer {
    /// Describes a transfer of `length` bytes. An atomic ignores `local` and `length`.
    ///
    /// # Safety
    /// Until the transfer or its link has ended, `local` stays valid and no one else writes it, nor
    /// reads it if this is a read.
    pub unsafe fn new(
        action: Action,
        remote: RemoteAddress,
        local: *mut u8,
        length: usize,
        token: u64,
    ) -> Self {
        let length = if matches!(action, Action::Write | Action::Read) { length } else { 8 };
        Self { action, remote, local, length, token: Some(token), ..Self::probe() }
    }

    /// Describes a write of a copy of `bytes`, at most [`MAX_COPIED_WRITE`]. It asks the device for no completion, so its
    /// event comes with a later one, within a few ticks, or after [`Link::request_completions`](crate::Link::request_completions).
    /// Dropping the link does not stop it.
    pub fn copied_write(remote: RemoteAddress, bytes: &[u8], token: u64) -> Self {
        assert!(bytes.len() <= MAX_COPIED_WRITE);
        Self {
            remote,
            length: bytes.len(),
            source: Source::Copy(bytes.into()),
            token: Some(token),
            ..Self::probe()
        }
    }

    /// A write of no bytes, whose completion shows that the channel works and that all before it is over.
    pub(super) fn probe() -> Self {
        Self {
            action: Action::Write,
            remote: RemoteAddress::default(),
            local: std::ptr::null_mut(),
            length: 0,
            source: Source::Buffers,
            token: None,
            channel: 0,
            is_optional: false,
            fenced: false,
            is_on_gpu: false,
            claim: None,
            region: None,
            issued: 0,
            done: 0,
        }
    }

    /// With `fenced`, it starts only once the channel's earlier reads and atomics are over.
    pub fn fenced(self, fenced: bool) -> Self {
        Self { fenced, ..self }
    }

    /// Has it first claim the [`BufferLease`](super::BufferLease) with this number.
    pub fn claiming(self, lease: Option<u16>) -> Self {
        Self { claim: lease.map(|number| (number, false)), ..self }
    }

    /// Says that it keeps within the bounds and rights of the peer's region with this id, so a denial means that the region is gone.
    pub fn within(self, region: Option<u64>) -> Self {
        Self { region, ..self }
    }

    /// Puts it on another of the link's [channels](crate::Link::channels) than the first.
    pub fn on_channel(self, channel: u8) -> Self {
        Self { channel, ..self }
    }

    /// With `is_optional` the caller has another way, so the lack of a queue pair fails the transfer and not its link.
    pub fn optional(self, is_optional: bool) -> Self {
        Self { is_optional, ..self }
    }

    /// Offers a registration that may cover the local memory.
    pub fn with_registration(self, registration: Option<Arc<Registration>>) -> Self {
        Self { source: registration.map_or(Source::Buffers, Source::Registered), ..self }
    }

    /// With `is_on_gpu` even a short write is left to the device, and the registration must cover the local memory.
    pub fn on_gpu(self, is_on_gpu: bool) -> Self {
        Self { is_on_gpu, ..self }
    }

    /// Whether it uses none of the caller's memory.
    pub(super) fn is_detached(&self) -> bool {
        self.token.is_none() || matches!(self.source, Source::Copy(_) | Source::Failed(_))
    }

    /// Leaves the transfer with a registration that covers its memory, or with none if it is to be copied.
    pub(in crate::iface) fn register(&mut self, device: &Arc<Device>) {
        let access = match (self.action, &self.source) {
            (_, Source::Copy(_)) => return,
            _ if self.is_on_gpu => return,
            (Action::Write, _) if self.length > MAX_COPIED_WRITE => Access::LOCAL_READ,
            (Action::Read, _) if self.length > 0 => Access::LOCAL_WRITE,
            _ => return self.source = Source::Buffers,
        };
        if matches!(&self.source, Source::Registered(offered) if offered.covers(device, self.local, self.length, access))
        {
            return;
        }
        self.source = Source::Buffers;
        if self.length >= WORTH_REGISTERING {
            // SAFETY: the memory is valid until the transfer is dropped, and this with it.
            match unsafe { Registration::new(device, self.local, self.length, access | Access::RELAXED) } {
                Ok(registration) => self.source = Source::Registered(Arc::new(registration)),
                // A copy would end the process.
                Err(Error::Unmapped) => self.give_up(TransferError::Unmapped),
                Err(error) => {
                    tracing::debug!("{}: {error}; copying {} bytes instead", device.name(), self.length)
                }
            }
        }
    }

    /// Has it move no more bytes, and end with `error`. The device must hold none of its pieces.
    pub(super) fn give_up(&mut self, error: TransferError) {
        *self = Self {
            source: Source::Failed(error),
            token: self.token,
            channel: self.channel,
            is_optional: self.is_optional,
            ..Self::probe()
        };
    }

    /// Makes the work for the next piece, of at most `longest` bytes, and tells whether it is the last.
    pub(super) fn issue(
        &mut self,
        longest: usize,
        inline_size: usize,
        resources: &mut SendResources,
    ) -> Option<(Work, bool)> {
        if let Some((number, is_issued @ false)) = &mut self.claim {
            *is_issued = true;
            return Some((Work::new(Operation::Send { immediate: (*number).into() }, Payload::None), false));
        }
        let (at, left) = (self.remote.plus(self.issued), self.length - self.issued);
        let local = match &self.source {
            Source::Copy(bytes) => bytes.as_ptr(),
            _ => self.local.wrapping_add(self.issued),
        };
        let payload = match &self.source {
            _ if left == 0 => Payload::None,
            Source::Registered(memory) => Payload::Registered(memory.sge(local, left.min(longest) as u32)),
            Source::Copy(_) if left <= inline_size => {
                Payload::Inline(ibv_sge { addr: local as u64, length: left as u32, lkey: 0 })
            }
            _ => {
                let mut buffer = resources.buffers.pop()?;
                buffer.resize(left);
                if self.action == Action::Write {
                    // SAFETY: the piece lies within the local memory.
                    unsafe { buffer.as_mut_ptr().copy_from_nonoverlapping(local, buffer.len()) };
                }
                Payload::Buffer(buffer)
            }
        };
        self.issued += length_of(&payload);
        let operation = match self.action {
            Action::Write => Operation::Write(at),
            Action::Read => Operation::Read(at),
            Action::FetchAdd(addend) => Operation::FetchAdd(at, addend),
            Action::CompareSwap(compare, swap) => Operation::CompareSwap(at, compare, swap),
        };
        Some((Work::new(operation, payload).fenced(self.fenced), self.issued == self.length))
    }

    /// Takes in the oldest piece. After the last it returns the outcome, which for an atomic is what it found.
    pub(super) fn complete(&mut self, payload: &Payload) -> Option<Result<u64, TransferError>> {
        let mut previous = 0;
        match (payload, self.action) {
            // SAFETY: pieces are done in order, so this one lies there within the local memory.
            (Payload::Buffer(buffer), Action::Read) => unsafe {
                self.local.add(self.done).copy_from_nonoverlapping(buffer.as_ptr(), buffer.len());
            },
            (Payload::Buffer(buffer), Action::FetchAdd(_) | Action::CompareSwap(..)) => {
                previous = buffer.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word));
            }
            _ => {}
        }
        self.done += length_of(payload);
        let outcome = if let Source::Failed(error) = self.source { Err(error) } else { Ok(previous) };
        (self.done == self.length).then_some(outcome)
    }

    /// What has not been done is to be issued anew, on another queue pair.
    pub(super) fn rewind(&mut self) {
        self.issued = self.done;
        self.claim = self.claim.map(|(number, _)| (number, false));
    }
}

#[inline]
fn length_of(payload: &Payload) -> usize {
    match payload {
        Payload::None => 0,
        Payload::Buffer(buffer) => buffer.len(),
        Payload::Registered(sge) | Payload::Inline(sge) => sge.length as usize,
    }
}
