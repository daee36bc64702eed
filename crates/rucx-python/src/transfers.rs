//! The engine's operations. Each keeps its memory here until the engine has let go of it.
#![allow(unsafe_code)]

use rucx_core::{Buffer, EndpointId, Engine, Outcome, Started, Token};
use slab::Slab;

use crate::errors::Result;
use crate::lines::Topic;
use crate::memory::Memory;

/// Copies from this size on are made with the GIL released. Releasing it for less costs more than it gives:
/// beside a busy thread, getting it back takes milliseconds.
pub const BULK: usize = 256 << 10;

struct Transfer {
    memory: Option<Memory>,
    result: Option<rucx_core::Result<Outcome>>,
    /// Whom to wake at its end.
    topic: Option<Topic>,
    /// Nobody will ask for its result.
    orphan: bool,
}

impl Transfer {
    fn is_bulk(&self) -> bool {
        self.result.is_none() && self.memory.as_ref().is_some_and(|memory| memory.len() >= BULK)
    }
}

#[derive(Default)]
pub struct Transfers {
    table: Slab<Transfer>,
    bulk: usize,
}

impl Transfers {
    /// Starts an operation on `memory` from an offset on. `start` may write only to writable or new memory.
    pub fn start(
        &mut self,
        memory: Option<(&Memory, usize)>,
        topic: Option<Topic>,
        start: impl FnOnce(Buffer, Token) -> rucx_core::Result<Started>,
    ) -> Token {
        // SAFETY: the table keeps a clone until the operation has ended, and outlives the engine.
        let buffer = memory.map_or(Buffer::empty(), |(memory, offset)| unsafe { memory.lend(offset) });
        let token = Token(self.table.vacant_key() as u64);
        let result = match start(buffer, token) {
            Ok(Started::Pending) => None,
            Ok(Started::Done(outcome)) => Some(Ok(outcome)),
            Err(error) => Some(Err(error)),
        };
        let transfer =
            Transfer { memory: memory.map(|(memory, _)| memory.clone()), result, topic, orphan: false };
        self.bulk += usize::from(transfer.is_bulk());
        self.table.insert(transfer);
        token
    }

    pub fn has_bulk(&self) -> bool {
        self.bulk > 0
    }

    /// Records the end of an operation, and returns whom that concerns.
    pub fn finish(&mut self, token: Token, result: rucx_core::Result<Outcome>) -> Option<Topic> {
        let transfer = self.get(token);
        let (was_bulk, topic) = (transfer.is_bulk(), transfer.topic);
        transfer.result = Some(result);
        if transfer.orphan {
            self.table.remove(token.0 as usize);
        }
        self.bulk -= usize::from(was_bulk);
        topic
    }

    pub fn is_finished(&self, token: Token) -> bool {
        self.table[token.0 as usize].result.is_some()
    }

    pub fn memory(&self, token: Token) -> Option<&Memory> {
        self.table[token.0 as usize].memory.as_ref()
    }

    pub fn set_topic(&mut self, token: Token, topic: Topic) {
        self.get(token).topic = Some(topic);
    }

    /// The result, if there is one. The token is then spent.
    pub fn take(&mut self, token: Token) -> Option<rucx_core::Result<Outcome>> {
        self.is_finished(token).then(|| self.table.remove(token.0 as usize).result)?
    }

    /// Lets an operation end by itself. The token is spent.
    pub fn orphan(&mut self, token: Token) {
        if self.take(token).is_none() {
            self.get(token).orphan = true;
        }
    }

    /// Moves a receive to `spare`, which is as long as its message, with what has come so far. Returns `false`
    /// for as long as a transport is copying into the old memory.
    pub fn rehome(
        &mut self,
        engine: &mut Engine,
        endpoint: EndpointId,
        token: Token,
        spare: &Memory,
    ) -> Result<bool> {
        let transfer = &mut self.table[token.0 as usize];
        match (&transfer.result, &transfer.memory) {
            (Some(Ok(_)), Some(old)) => match old.on_host() {
                Some(bytes) => spare.write(&bytes[..spare.len()])?,
                None => spare.write(&old.read(spare.len())?)?,
            },
            // SAFETY: if the engine takes the view, the table keeps a clone.
            (None, _) if !engine.redirect(endpoint, token, unsafe { spare.lend(0) })? => return Ok(false),
            _ => {}
        }
        self.bulk -= usize::from(transfer.is_bulk());
        transfer.memory = Some(spare.clone());
        self.bulk += usize::from(transfer.is_bulk());
        Ok(true)
    }

    fn get(&mut self, token: Token) -> &mut Transfer {
        &mut self.table[token.0 as usize]
    }
}
