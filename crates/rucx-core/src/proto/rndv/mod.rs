//! Rendezvous: messages whose bytes stay with the sender until the receiver has a place for them.
//!
//! The sender sends an RTS. The receiver fetches the bytes itself if the link can, and then sends a FIN. Otherwise,
//! also after a fetch has failed, it sends a CTS, and the sender answers with `Data` chunks.
//!
//! This file has the worker's table of the messages that it knows of before it has all their bytes.

mod buffering;
mod receiver;
mod sender;
mod unmatched;

use slotmap::SlotMap;

pub(super) use self::buffering::start_buffering;
pub(super) use self::receiver::{
    accept, ask_for_bytes, buffer, handle_fetched, handle_withdraw, send_fin, start_transfers,
};
pub(crate) use self::sender::Policy;
pub(super) use self::sender::{
    choose_mode, ended_early, handle_cts, handle_fin, poll_fin, send_rts, withdraw,
};
pub(super) use self::unmatched::{UnmatchedRts, keep_unmatched};
use super::tag::Receive;
use super::wire::{Rts, Verdict};
use super::{Common, Protocol, close};
use crate::buffer::{Block, Buffer, EndpointId, Started, Token};
use crate::{Error, ErrorKind, Result};

slotmap::new_key_type! {
    pub(crate) struct RendezvousId;
}

/// The right to receive a message's bytes once they can be had.
pub struct RendezvousHandle {
    pub(super) id: RendezvousId,
    length: usize,
}

#[expect(clippy::len_without_is_empty, reason = "nobody asks")]
impl RendezvousHandle {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.length
    }
}

/// A message's bytes, or the promise of them.
pub enum Payload {
    /// They have all arrived.
    Here(Block),
    /// They are with the sender, or on their way.
    Coming(RendezvousHandle),
}

impl Payload {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        match self {
            Self::Here(block) => block.len(),
            Self::Coming(handle) => handle.len(),
        }
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

pub(super) enum RendezvousState {
    Unmatched(EndpointId, Rts),
    /// The bytes are on their way into a block, and from there into a receive that has matched this tag meanwhile.
    Buffering(Option<(Receive, u64)>),
    Buffered(Block),
    Lost(Loss),
}

/// Why a message's bytes will never come.
#[derive(Clone)]
pub(super) enum Loss {
    /// The sender has cancelled it, so it vanishes unless the program has claimed it.
    Withdrawn,
    /// It has failed by itself, on both sides.
    Failed(Error),
    /// It was lost with its connection, which leaves a gap in the sender's sequence.
    WithSender(EndpointId, Error),
}

impl Loss {
    pub fn error(&self) -> Error {
        match self {
            Self::Withdrawn => Error::new(ErrorKind::Cancelled, "the sender cancelled the message"),
            Self::Failed(error) | Self::WithSender(_, error) => error.clone(),
        }
    }
}

pub(super) struct Entry {
    pub state: RendezvousState,
    /// The program has the handle, and waits for the bytes or for an error.
    is_claimed: bool,
    /// The bytes that came with a synchronous RTS. Whoever does not use them can still ask for them with a CTS.
    pub bytes: Option<Block>,
}

#[derive(Default)]
pub(super) struct Table {
    pub entries: SlotMap<RendezvousId, Entry>,
    /// How many messages in the unexpected queue have been withdrawn, and so have no entry.
    pub withdrawn: usize,
    /// The endpoints with an RTS that is [buffered](buffering) unless its receive comes soon.
    timers: Vec<EndpointId>,
}

impl Table {
    pub fn add(&mut self, length: usize, state: RendezvousState, is_claimed: bool) -> RendezvousHandle {
        RendezvousHandle { id: self.entries.insert(Entry { state, is_claimed, bytes: None }), length }
    }

    #[inline]
    pub fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    pub fn is_withdrawn(&self, payload: &Payload) -> bool {
        matches!(payload, Payload::Coming(handle) if !self.entries.contains_key(handle.id))
    }

    pub fn is_with_sender(&self, payload: &Payload) -> bool {
        let Payload::Coming(handle) = payload else { return false };
        self.entries.get(handle.id).is_some_and(|entry| matches!(entry.state, RendezvousState::Unmatched(..)))
    }

    pub fn claim(&mut self, handle: &RendezvousHandle) {
        if let Some(entry) = self.entries.get_mut(handle.id) {
            entry.is_claimed = true;
        }
    }

    /// The receive of this token, if it has matched a message that is being buffered.
    pub fn waiting_receive(&mut self, token: Token) -> Option<&mut Receive> {
        self.entries.values_mut().find_map(|entry| match &mut entry.state {
            RendezvousState::Buffering(Some((receive, _))) if receive.token == token => Some(receive),
            _ => None,
        })
    }

    /// All of a message is in its block.
    pub fn handle_buffered(&mut self, id: RendezvousId, block: Block, common: &mut Common) {
        if let Some(Entry { state: state @ RendezvousState::Buffering(None), .. }) = self.entries.get_mut(id)
        {
            *state = RendezvousState::Buffered(block);
            return common.events.arrived();
        }
        if let Some(Entry { state: RendezvousState::Buffering(Some((receive, tag))), .. }) =
            self.entries.remove(id)
        {
            common.complete_with(receive.token, receive.buffer, tag, &block);
        }
        common.release(&block);
        common.pool.recycle(block);
    }

    /// Returns the receive that had matched the message, if one had.
    pub fn lose(&mut self, id: RendezvousId, loss: &Loss) -> Option<Receive> {
        let entry = self.entries.get_mut(id)?;
        let before = std::mem::replace(&mut entry.state, RendezvousState::Lost(loss.clone()));
        if let RendezvousState::Buffering(Some((receive, _))) = before {
            self.entries.remove(id);
            return Some(receive);
        }
        if matches!(loss, Loss::Withdrawn) && !entry.is_claimed {
            self.entries.remove(id);
            self.withdrawn += 1;
        }
        None
    }

    /// Makes a claimed message that has arrived, or is arriving, count as lost.
    #[cold]
    pub fn void(&mut self, payload: Payload, loss: Loss, common: &mut Common) -> Payload {
        if let Payload::Coming(handle) = &payload {
            match self.entries.get(handle.id).map(|entry| &entry.state) {
                Some(RendezvousState::Buffered(block)) => common.release(block),
                // A copy that is under way finds its entry gone.
                Some(RendezvousState::Buffering(_)) => {}
                _ => return payload,
            }
            self.entries.remove(handle.id);
        }
        Payload::Coming(self.add(payload.len(), RendezvousState::Lost(loss), true))
    }
}

/// What the program does with a payload that has left matching.
impl Protocol {
    pub fn fetch(&mut self, payload: Payload, tag: u64, buffer: Buffer, token: Token) -> Result<Started> {
        self.collect(payload, tag, Receive::of_claimed(tag, buffer, token))
    }

    /// Gets a payload into a receive's buffer.
    #[inline(always)]
    pub(super) fn collect(&mut self, payload: Payload, tag: u64, receive: Receive) -> Result<Started> {
        match payload {
            Payload::Here(block) => self.collect_block(block, tag, receive),
            payload => self.collect_rendezvous(payload, tag, receive),
        }
    }

    #[inline(always)]
    fn collect_block(&mut self, block: Block, tag: u64, receive: Receive) -> Result<Started> {
        let common = &mut self.worker.common;
        let started = common.fill(receive.token, receive.buffer, tag, &block);
        common.pool.recycle(block);
        started
    }

    #[inline(never)]
    fn collect_rendezvous(&mut self, payload: Payload, tag: u64, receive: Receive) -> Result<Started> {
        let mut bytes = None;
        if let Payload::Coming(handle) = &payload
            && let Some(entry) = self.worker.rndv.entries.get_mut(handle.id)
        {
            if let RendezvousState::Buffering(waiting) = &mut entry.state {
                *waiting = Some((receive, tag));
                return Ok(Started::Pending);
            }
            bytes = entry.bytes.take();
        }
        let (mut state, common) = (self.open(payload), &mut self.worker.common);
        if let (Some(block), &RendezvousState::Unmatched(from, rts)) = (bytes, &state) {
            send_fin(&mut self.endpoints[from], rts.id, Verdict::Taken, common);
            state = RendezvousState::Buffered(block);
        }
        match state {
            RendezvousState::Buffered(block) => return self.collect_block(block, tag, receive),
            RendezvousState::Unmatched(from, rts) => {
                accept(&mut self.endpoints[from], rts, receive, tag, common)
            }
            RendezvousState::Lost(loss) => self.worker.tags.fail_receive(receive, &loss, common),
            RendezvousState::Buffering(_) => unreachable!("the receive waits in the entry"),
        }
        Ok(Started::Pending)
    }

    /// Drops a payload. A sender that still waits for it ends with success, or is `refused` with that code.
    pub fn discard(&mut self, payload: Payload, refusal: Option<u8>) {
        self.drop_payload(payload, refusal.map_or(Verdict::Taken, Verdict::Rejected));
    }

    pub fn abandon(&mut self, payload: Payload) {
        self.drop_payload(payload, Verdict::Abandoned);
    }

    fn drop_payload(&mut self, payload: Payload, verdict: Verdict) {
        let (state, common) = (self.open(payload), &mut self.worker.common);
        match state {
            RendezvousState::Buffered(block) => common.pool.recycle(block),
            RendezvousState::Unmatched(from, rts) => {
                send_fin(&mut self.endpoints[from], rts.id, verdict, common)
            }
            RendezvousState::Buffering(_) | RendezvousState::Lost(_) => {}
        }
    }

    /// Takes a payload out of the table and out of its endpoint, and its block off the budget.
    #[inline]
    pub(super) fn open(&mut self, payload: Payload) -> RendezvousState {
        let entry = match payload {
            Payload::Here(block) => return RendezvousState::Buffered(block),
            Payload::Coming(handle) => self.worker.rndv.entries.remove(handle.id),
        };
        let Some(Entry { state, .. }) = entry else {
            return RendezvousState::Lost(Loss::Failed(close::gone()));
        };
        let common = &mut self.worker.common;
        match &state {
            RendezvousState::Buffered(block) => common.release(block),
            RendezvousState::Unmatched(from, rts) => {
                _ = self.endpoints[*from].inbox.unmatched.remove(rts.id, common)
            }
            RendezvousState::Buffering(_) | RendezvousState::Lost(_) => {}
        }
        state
    }
}
