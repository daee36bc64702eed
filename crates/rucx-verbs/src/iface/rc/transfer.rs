//! Writes, reads and atomics on a peer's memory.
//!
//! The local side is a registration of the caller's, one made for the transfer, or else the iface's
//! send buffers, a piece at a time. So a transfer works however low the locked-memory limit is.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use crate::queue::{Operation, Payload, QueuePair, SendQueue, SendResources, Work};
use crate::{Access, Device, Error, Event, Registration, RemoteAddress, Result, iova};

/// Below this length, copying is cheaper than registering.
const WORTH_REGISTERING: usize = 64 << 10;
/// Up to this length a write is copied even from registered memory, so that it can go inline.
const WORTH_COPYING: usize = 256;
/// How much of a copied transfer goes in one buffer.
const COPIED_PIECE: usize = 8 << 10;

/// Why a transfer was not done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferError {
    /// The peer's device refused its key, bounds or kind of access.
    Denied,
    /// The memory on this side is not all mapped.
    Unmapped,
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

/// The send that tells a peer that its lease is being read.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    NotNeeded,
    Due,
    Issued,
}

/// One access to a peer's memory, done by the devices alone.
pub struct Transfer {
    action: Action,
    remote: RemoteAddress,
    local: *mut u8,
    length: usize,
    registration: Option<Arc<Registration>>,
    token: u64,
    fenced: bool,
    is_unmapped: bool,
    claim: Claim,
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
        Self {
            action,
            remote,
            local,
            length,
            registration: None,
            token,
            fenced: false,
            is_unmapped: false,
            claim: Claim::NotNeeded,
            issued: 0,
            done: 0,
        }
    }

    /// With `fenced`, it starts only once the link's earlier reads and atomics are over.
    pub fn fenced(self, fenced: bool) -> Self {
        Self { fenced, ..self }
    }

    /// With `claims`, it first claims the [`BufferLease`](super::BufferLease) that it reads from.
    pub fn claiming(self, claims: bool) -> Self {
        Self { claim: if claims { Claim::Due } else { Claim::NotNeeded }, ..self }
    }

    /// Offers a registration that may cover the local memory.
    pub fn with_registration(self, registration: Option<Arc<Registration>>) -> Self {
        Self { registration, ..self }
    }

    /// Leaves the transfer with a registration that covers its memory, or with none if it is to be copied.
    pub(crate) fn register(&mut self, device: &Arc<Device>) {
        let access = match self.action {
            Action::Write if self.length > WORTH_COPYING => Access::LOCAL_READ,
            Action::Read if self.length > 0 => Access::LOCAL_WRITE,
            _ => return self.registration = None,
        };
        self.registration.take_if(|offered| !offered.covers(device, self.local, self.length, access));
        if self.registration.is_none() && self.length >= WORTH_REGISTERING {
            // SAFETY: the memory is valid until the transfer is dropped, and this with it.
            match unsafe { Registration::new(device, self.local, self.length, access) } {
                Ok(registration) => self.registration = Some(Arc::new(registration)),
                // A copy would end the process. With no bytes, the transfer still ends in its turn.
                Err(Error::Unmapped) => (self.length, self.is_unmapped) = (0, true),
                Err(error) => {
                    tracing::debug!("{}: {error}; copying {} bytes instead", device.name(), self.length)
                }
            }
        }
    }

    /// Makes the work for the next piece, of at most `longest` bytes.
    fn issue(&mut self, longest: usize, resources: &mut SendResources) -> Option<Work> {
        if self.claim == Claim::Due && !self.is_unmapped {
            self.claim = Claim::Issued;
            let immediate = iova::lease_number(self.remote.address);
            return Some(Work::new(Operation::Send { immediate }, Payload::None));
        }
        let (local, left) = (self.local.wrapping_add(self.issued), self.length - self.issued);
        let at =
            RemoteAddress { address: self.remote.address.wrapping_add(self.issued as u64), ..self.remote };
        let length = left.min(if self.registration.is_some() { longest } else { COPIED_PIECE });
        let payload = match &self.registration {
            Some(memory) => Payload::Registered(memory.sge(local, length as u32)),
            None => {
                let mut buffer = resources.buffers.pop()?;
                buffer.resize(length);
                if self.action == Action::Write {
                    // SAFETY: the piece lies within the local memory, and fits the buffer.
                    unsafe { buffer.as_mut_ptr().copy_from_nonoverlapping(local, length) };
                }
                Payload::Buffer(buffer)
            }
        };
        self.issued += length;
        let operation = match self.action {
            Action::Write => Operation::Write(at),
            Action::Read => Operation::Read(at),
            Action::FetchAdd(addend) => Operation::FetchAdd(at, addend),
            Action::CompareSwap(compare, swap) => Operation::CompareSwap(at, compare, swap),
        };
        Some(Work { operation, payload, fenced: self.fenced })
    }

    /// Takes in the oldest piece. After the last, returns what an atomic found, or else 0.
    fn complete(&mut self, payload: &Payload) -> Option<u64> {
        let mut previous = 0;
        self.done += match payload {
            Payload::None => 0,
            Payload::Registered(sge) => sge.length as usize,
            Payload::Buffer(buffer) => {
                match self.action {
                    Action::Write => {}
                    // SAFETY: pieces are done in order, so this one lies there within the local memory.
                    Action::Read => unsafe {
                        self.local.add(self.done).copy_from_nonoverlapping(buffer.as_ptr(), buffer.len());
                    },
                    _ => previous = buffer.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word)),
                }
                buffer.len()
            }
        };
        (self.done == self.length).then_some(previous)
    }
}

/// One connection's transfers, and their queue pair. They finish in the order they began.
pub(super) struct Transfers {
    /// Declared first, so that the device has stopped before any registration goes.
    sends: Option<SendQueue>,
    connected: bool,
    active: VecDeque<Transfer>,
    /// How many of them are wholly issued.
    issued: usize,
    finished: VecDeque<(u64, Result<u64, TransferError>)>,
    longest_piece: usize,
}

impl Transfers {
    pub fn new(longest_piece: usize) -> Self {
        let (active, finished) = Default::default();
        Self { sends: None, connected: false, active, issued: 0, finished, longest_piece }
    }

    pub fn push(&mut self, transfer: Transfer) {
        self.active.push_back(transfer);
    }

    pub fn needs_queue(&self) -> bool {
        self.sends.is_none() && !self.active.is_empty()
    }

    pub fn give_queue(&mut self, sends: SendQueue) {
        self.sends = Some(sends);
    }

    pub fn connect(&mut self, connect: impl FnOnce(&QueuePair) -> Result<()>) -> Result<()> {
        let Some(sends) = self.sends.as_ref().filter(|_| !self.connected) else { return Ok(()) };
        connect(&sends.pair).map(|()| self.connected = true)
    }

    /// Takes the queue pair, which the caller destroys. What it had not done will be issued anew.
    pub fn take_queue(&mut self) -> Option<SendQueue> {
        for transfer in &mut self.active {
            transfer.issued = transfer.done;
            if transfer.claim == Claim::Issued {
                transfer.claim = Claim::Due;
            }
        }
        (self.issued, self.connected) = (0, false);
        self.sends.take()
    }

    /// Posts as many pieces as there is room for, and tells whether some had to wait.
    #[inline]
    pub fn post(&mut self, resources: &mut SendResources) -> Result<bool> {
        let Some(sends) = self.sends.as_mut().filter(|_| self.connected) else { return Ok(false) };
        while sends.is_ready(resources)
            && let Some(transfer) = self.active.get_mut(self.issued)
            && let Some(work) = transfer.issue(self.longest_piece, resources)
        {
            self.issued += usize::from(transfer.issued == transfer.length);
            sends.stage(work, resources);
        }
        sends.post(resources).map(|()| self.issued < self.active.len())
    }

    /// Retires the pieces up to `serial`, which have succeeded.
    pub fn handle_done(&mut self, serial: u32, resources: &mut SendResources) {
        let Some(sends) = &mut self.sends else { return };
        sends.retire(serial, resources, |payload| {
            if let Some(oldest) = self.active.front_mut()
                && let Some(previous) = oldest.complete(payload)
            {
                let outcome = if oldest.is_unmapped { Err(TransferError::Unmapped) } else { Ok(previous) };
                self.finished.push_back((oldest.token, outcome));
                self.active.pop_front();
                self.issued -= 1;
            }
        });
    }

    /// Ends the oldest transfer. A device does nothing that follows an access error, so the later ones,
    /// atomics too, can be issued on a new queue pair.
    pub fn handle_denial(&mut self) {
        if let Some(denied) = self.active.pop_front() {
            self.finished.push_back((denied.token, Err(TransferError::Denied)));
        }
    }

    #[inline]
    pub fn poll_finished(&mut self) -> Option<Event> {
        self.finished.pop_front().map(|(token, outcome)| Event::Transferred { token, outcome })
    }

    /// Forgets the unfinished ones, after their queue pair was destroyed.
    pub fn abandon(&mut self) {
        self.active.clear();
    }

    pub fn shrink(&mut self) {
        self.sends.iter_mut().for_each(SendQueue::shrink);
        self.active.shrink_to_fit();
        self.finished.shrink_to_fit();
    }
}
