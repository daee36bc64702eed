//! The engine's operations. The table of completions keeps each one's memory until the engine has let go of it.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use pyo3::Python;
use rucx_core::{Buffer, EndpointId, Engine, ErrorKind, Outcome, Place, Started, Token};

use crate::errors::{Result, failure};
use crate::memory::{Kind, Memory};
use crate::state::State;

/// Copies from this size on are made with the GIL released. Releasing it for less costs more than it gives:
/// beside a busy thread, getting it back takes milliseconds.
pub const BULK: usize = 256 << 10;
/// How long a cancel waits for a transport to finish a copy into the caller's buffer.
const COPY_LIMIT: Duration = Duration::from_secs(5);

impl State {
    /// Starts an operation on `memory` from an offset on. `post` may write only to writable or new memory.
    pub fn start(
        &mut self,
        memory: Option<(&Memory, usize)>,
        post: impl FnOnce(&mut Engine, Buffer, Token) -> rucx_core::Result<Started>,
    ) -> Token {
        let token = self.completions.insert(None);
        *self.completions.buffer(token) = memory.map(|(memory, _)| memory.clone());
        // SAFETY: the table keeps that clone until the operation has ended, and outlives the engine.
        let buffer = memory.map_or(Buffer::empty(), |(memory, offset)| unsafe { memory.view(offset) });
        match post(&mut self.engine, buffer, token) {
            Ok(Started::Pending) => self.bulk.extend(memory.filter(|(m, _)| m.len() >= BULK).map(|_| token)),
            Ok(Started::Done(outcome)) => self.completions.complete(token, Ok(outcome)),
            Err(error) => self.completions.complete(token, Err(error)),
        }
        token
    }

    pub fn complete(&mut self, token: Token, result: rucx_core::Result<Outcome>) {
        self.bulk.remove(&token);
        self.completions.complete(token, result);
    }

    /// Completes a read or a get with no bytes, if it has had no effect yet. Returns whether it has now ended.
    pub fn cancel(&mut self, id: EndpointId, token: Token) -> bool {
        if !self.completions.is_complete(token) && self.engine.cancel(token, Place::Endpoint(id)) {
            self.complete(token, Ok(Outcome::default()));
        }
        self.completions.is_complete(token)
    }

    /// Gives up an operation's result, and lets it end by itself.
    pub fn detach(&mut self, token: Token) {
        // A future that stayed in the table would keep its event loop alive.
        drop(self.completions.replace_waker(token, None));
        if self.completions.take_result(token).is_none() {
            self.completions.detach(token);
        }
    }

    /// Gives a caller's buffer back from a receive of `length` bytes, which goes on in memory of our own.
    pub fn redirect(&mut self, py: Python<'_>, id: EndpointId, token: Token, length: usize) -> Result<()> {
        let spare = Memory::new(py, Kind::Bytes, length)?;
        // The engine declines for as long as a transport is copying into the old memory.
        self.progress_until(|State { engine, completions, .. }| {
            if !completions.is_complete(token) {
                // SAFETY: if the engine takes the view, the table gets a clone below.
                return Ok(engine.redirect(id, token, unsafe { spare.view(0) })?);
            }
            if completions.has_succeeded(token)
                && let Some(old) = completions.buffer(token)
            {
                match old.on_host() {
                    Some(bytes) => spare.write(&bytes[..length])?,
                    None => spare.write(&old.read(length)?)?,
                }
            }
            Ok(true)
        })?;
        *self.completions.buffer(token) = Some(spare);
        Ok(())
    }

    /// Waits out a copy that needs no peer's help, and so is short.
    pub fn progress_until(&mut self, mut over: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let limit = Instant::now() + COPY_LIMIT;
        while !over(self)? {
            self.progress();
            if Instant::now() > limit {
                return Err(failure(ErrorKind::TimedOut, "a copy has stopped half way"));
            }
        }
        Ok(())
    }
}
