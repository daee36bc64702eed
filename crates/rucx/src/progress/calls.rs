//! A worker's calls: the replies that it waits for, and the callers whose replies are backed up.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use rucx_core::completion::Completions;
use rucx_core::{ActiveMessage, Block, EndpointId, Engine};

use super::WaitQueue;
use super::handlers::{Handlers, footprint};
use crate::{Endpoint, Error, ErrorKind, Result};

/// The id of the active messages that are replies.
pub(crate) const REPLY_ID: u16 = u16::MAX;
/// A caller is passed over while its replies that have not left take this much, each with its record.
const MAX_BACKLOG: usize = 8 << 20;
const RECORD_BYTES: usize = 512;

type Table = Completions<WaitQueue, Box<dyn Send>>;

/// The header of a request and of its reply: one little-endian word.
pub(crate) struct CallHeader {
    pub number: u64,
    /// The server has dropped the request. This is the word's top bit.
    pub is_refusal: bool,
}

impl CallHeader {
    pub fn to_bytes(&self) -> [u8; 8] {
        (self.number | u64::from(self.is_refusal) << 63).to_le_bytes()
    }

    /// A message's header and its sender, if it is a call's.
    fn of(message: &ActiveMessage) -> Option<(Self, EndpointId)> {
        let word = u64::from_le_bytes(message.block.header().try_into().ok()?);
        Some((Self { number: word << 1 >> 1, is_refusal: word >> 63 == 1 }, message.reply?))
    }
}

#[derive(Default)]
pub(crate) struct Calls {
    /// How many calls the worker has made.
    count: u64,
    /// Each server's calls that have not been given up, by number, with the replies that have come.
    open: HashMap<EndpointId, HashMap<u64, Option<Result<Block>>>>,
    /// What each caller's replies take.
    backlogs: HashMap<EndpointId, usize>,
    /// The requests that have been passed over, by id and caller.
    postponed: HashMap<(u16, EndpointId), VecDeque<(u64, ActiveMessage)>>,
}

fn too_long() -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("a call's reply can have at most {} bytes", Endpoint::CALL_LIMIT),
    )
}

/// Drops a message, and fails a send that still waits for it.
fn discard(message: ActiveMessage, engine: &mut Engine) {
    let sender = message.reply;
    engine.discard(message.into_payload(), Some(0));
    sender.into_iter().for_each(|sender| engine.return_endpoint(sender));
}

/// The caller's side.
impl Calls {
    /// Returns the new call's number.
    pub fn begin(&mut self, server: EndpointId, engine: &mut Engine) -> u64 {
        self.count += 1;
        self.open.entry(server).or_default().insert(self.count, engine.check_arrivals(server).err().map(Err));
        self.count
    }

    pub fn end(&mut self, server: EndpointId, number: u64) {
        if let Entry::Occupied(mut calls) = self.open.entry(server)
            && calls.get_mut().remove(&number).is_some()
            && calls.get().is_empty()
        {
            calls.remove();
        }
    }

    pub fn take_reply(&mut self, server: EndpointId, number: u64) -> Option<Result<Block>> {
        self.open.get_mut(&server)?.get_mut(&number)?.take()
    }

    pub(super) fn is_reply(&self, message: &ActiveMessage) -> bool {
        message.id == REPLY_ID && self.count > 0
    }

    pub(super) fn handle_reply(
        &mut self,
        message: ActiveMessage,
        engine: &mut Engine,
        completions: &mut Table,
    ) {
        let Some((CallHeader { number, is_refusal }, server)) = CallHeader::of(&message) else {
            return discard(message, engine);
        };
        let Some(reply) = self.open.get_mut(&server).and_then(|calls| calls.get_mut(&number)) else {
            return discard(message, engine);
        };
        completions.wake_all(WaitQueue::Reply(number));
        if is_refusal || message.remote.is_some() {
            let dropped = || Error::new(ErrorKind::Rejected, "the server dropped the call without a reply");
            *reply = Some(Err(if is_refusal { dropped() } else { too_long() }));
            return discard(message, engine);
        }
        *reply = Some(Ok(message.block));
        engine.return_endpoint(server);
    }

    /// Fails the calls that have no reply yet, if none can come any more.
    pub(super) fn check_server(&mut self, server: EndpointId, engine: &mut Engine, completions: &mut Table) {
        let Some(calls) = self.open.get_mut(&server) else { return };
        let Err(error) = engine.check_arrivals(server) else { return };
        for (&number, reply) in calls {
            reply.get_or_insert_with(|| Err(error.clone()));
            completions.wake_all(WaitQueue::Reply(number));
        }
    }
}

/// The server's side.
impl Calls {
    fn has_room_for(&self, caller: EndpointId) -> bool {
        self.backlogs.get(&caller).is_none_or(|&bytes| bytes < MAX_BACKLOG)
    }

    /// The oldest request with this id whose caller has room, and its number. Messages that are no calls are refused.
    pub fn next_request(
        &mut self,
        id: u16,
        handlers: &mut Handlers,
        engine: &mut Engine,
    ) -> Option<(u64, ActiveMessage)> {
        let resumed =
            self.postponed.keys().copied().find(|&(own, caller)| own == id && self.has_room_for(caller));
        if let Some(key) = resumed {
            let requests = self.postponed.get_mut(&key)?;
            let request = requests.pop_front().inspect(|(_, message)| engine.unhold(footprint(message)));
            if requests.is_empty() {
                self.postponed.remove(&key);
            }
            return request;
        }
        loop {
            let message = handlers.pop(engine, id)?;
            match CallHeader::of(&message).filter(|_| message.remote.is_none()) {
                Some((header, caller)) if self.has_room_for(caller) => return Some((header.number, message)),
                Some((header, caller)) => {
                    engine.hold(footprint(&message));
                    self.postponed.entry((id, caller)).or_default().push_back((header.number, message));
                }
                None => discard(message, engine),
            }
        }
    }

    pub fn add_reply(&mut self, caller: EndpointId, length: usize) {
        *self.backlogs.entry(caller).or_default() += length + RECORD_BYTES;
    }

    /// Undoes [`Calls::add_reply`]. Returns whether that has made room, and so may have woken somebody.
    pub fn remove_reply(&mut self, caller: EndpointId, length: usize, completions: &mut Table) -> bool {
        let had_room = self.has_room_for(caller);
        if let Entry::Occupied(mut backlog) = self.backlogs.entry(caller) {
            *backlog.get_mut() -= length + RECORD_BYTES;
            if *backlog.get() == 0 {
                backlog.remove();
            }
        }
        let has_made_room = !had_room && self.has_room_for(caller);
        if has_made_room {
            let ids = self.postponed.keys().filter(|&&(_, own)| own == caller);
            ids.for_each(|&(id, _)| completions.wake_all(WaitQueue::Active(id)));
        }
        has_made_room
    }
}
