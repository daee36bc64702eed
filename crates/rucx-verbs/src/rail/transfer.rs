//! Writes, reads and atomics on a peer's memory.
//!
//! The local side is a registration of the caller's, one made for the transfer, or else the rail's
//! send buffers, a piece at a time. So a transfer works however low the locked-memory limit is.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use super::Event;
use crate::ffi::ibv_sge;
use crate::queue::{Operation, Payload, SendSupply, Work};
use crate::{Access, Device, MAX_MESSAGE, Registration, Remote};

/// Below this length, copying is cheaper than registering.
const WORTH_REGISTERING: usize = 64 << 10;
/// Up to this length a write is copied even from registered memory, so that it can go inline.
const WORTH_COPYING: usize = 256;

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

/// One access to a peer's memory, done by the devices alone.
pub struct Transfer {
    action: Action,
    remote: Remote,
    local: *mut u8,
    length: usize,
    registration: Option<Arc<Registration>>,
    token: u64,
    /// How many bytes have been handed to the device, and how many of those are done.
    issued: usize,
    done: usize,
}

// SAFETY: whoever made the transfer lent it the memory, for use by any thread.
unsafe impl Send for Transfer {}

impl Transfer {
    /// Describes a transfer of `length` bytes. An atomic ignores `local` and `length`.
    ///
    /// # Safety
    /// Until the transfer or its link has ended, `local` stays valid and no one else writes it, nor
    /// reads it if this is a read.
    pub unsafe fn new(action: Action, remote: Remote, local: *mut u8, length: usize, token: u64) -> Self {
        let length = if matches!(action, Action::Write | Action::Read) { length } else { 8 };
        Self { action, remote, local, length, registration: None, token, issued: 0, done: 0 }
    }

    /// Offers a registration that may cover the local memory.
    pub fn within(self, registration: Option<Arc<Registration>>) -> Self {
        Self { registration, ..self }
    }

    /// Leaves the transfer with a registration that covers its memory, or with none if it is to be copied.
    pub(super) fn register(&mut self, device: &Arc<Device>) {
        let access = match self.action {
            Action::Write if self.length > WORTH_COPYING => Access::LOCAL_READ,
            Action::Read if self.length > 0 => Access::LOCAL_WRITE,
            _ => return self.registration = None,
        };
        self.registration.take_if(|offered| !offered.covers(device, self.local, self.length, access));
        if self.registration.is_none() && self.length >= WORTH_REGISTERING {
            // SAFETY: the memory is lent until the transfer is dropped, and this with it.
            match unsafe { Registration::new(device, self.local, self.length, access) } {
                Ok(registration) => self.registration = Some(Arc::new(registration)),
                Err(error) => {
                    tracing::debug!("{}: {error}; copying {} bytes instead", device.name(), self.length)
                }
            }
        }
    }
}

/// One connection's transfers. They finish in the order they began.
pub(super) struct Transfers {
    active: VecDeque<Transfer>,
    /// How many of them are wholly issued.
    issued: usize,
    finished: VecDeque<(u64, u64)>,
    longest_piece: usize,
}

impl Transfers {
    pub fn new(longest_piece: usize) -> Self {
        Self { active: VecDeque::new(), issued: 0, finished: VecDeque::new(), longest_piece }
    }

    pub fn push(&mut self, transfer: Transfer) {
        self.active.push_back(transfer);
    }

    pub fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Whether some piece has not been issued.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.issued < self.active.len()
    }

    /// Issues the next piece.
    pub fn poll_work(&mut self, supply: &mut SendSupply) -> Option<Work> {
        let transfer = self.active.get_mut(self.issued)?;
        let (local, left) = (transfer.local.wrapping_add(transfer.issued), transfer.length - transfer.issued);
        let at = Remote {
            address: transfer.remote.address.wrapping_add(transfer.issued as u64),
            ..transfer.remote
        };
        let length = left.min(if transfer.registration.is_some() { self.longest_piece } else { MAX_MESSAGE });
        let payload = match &transfer.registration {
            Some(memory) => {
                Payload::Lent(ibv_sge { addr: local as u64, length: length as u32, lkey: memory.local_key() })
            }
            None => {
                let mut buffer = supply.buffers.pop()?;
                buffer.resize(length);
                if transfer.action == Action::Write {
                    // SAFETY: the piece lies within the memory that was lent, and fits the buffer.
                    unsafe { buffer.as_mut_ptr().copy_from_nonoverlapping(local, length) };
                }
                Payload::Buffer(buffer)
            }
        };
        transfer.issued += length;
        self.issued += usize::from(length == left);
        let operation = match transfer.action {
            Action::Write => Operation::Write(at),
            Action::Read => Operation::Read(at),
            Action::FetchAdd(addend) => Operation::FetchAdd(at, addend),
            Action::CompareSwap(compare, swap) => Operation::CompareSwap(at, compare, swap),
        };
        Some(Work { operation, payload })
    }

    /// Notes that `work` has succeeded, if it is a piece of the oldest transfer.
    #[inline]
    pub fn handle_done(&mut self, work: &Work) {
        let (Some(transfer), false) =
            (self.active.front_mut(), matches!(work.operation, Operation::Send { .. }))
        else {
            return;
        };
        let mut previous = 0;
        transfer.done += match &work.payload {
            Payload::None => return,
            Payload::Lent(piece) => piece.length as usize,
            Payload::Buffer(buffer) => {
                match transfer.action {
                    Action::Write => {}
                    // SAFETY: pieces are done in order, so this one lies there within the lent memory.
                    Action::Read => unsafe {
                        transfer
                            .local
                            .add(transfer.done)
                            .copy_from_nonoverlapping(buffer.as_ptr(), buffer.len());
                    },
                    _ => previous = buffer.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word)),
                }
                buffer.len()
            }
        };
        if transfer.done == transfer.length {
            self.finished.push_back((transfer.token, previous));
            self.active.pop_front();
            self.issued -= 1;
        }
    }

    #[inline]
    pub fn poll_finished(&mut self) -> Option<Event> {
        self.finished.pop_front().map(|(token, previous)| Event::Transferred { token, previous })
    }

    /// Forgets the unfinished ones, after their queue pair was destroyed.
    pub fn abandon(&mut self) {
        self.active.clear();
        self.issued = 0;
    }

    pub fn shrink(&mut self) {
        self.active.shrink_to_fit();
        self.finished.shrink_to_fit();
    }
}
