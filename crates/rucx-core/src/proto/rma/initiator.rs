//! What an endpoint knows of the accesses that it has started, and the replies that complete them.
//!
//! Accesses that are not over when their calls return get serial numbers. The target handles frames in order, so
//! one confirmed number stands for all before it.

use super::Flush;
use super::failures::Failures;
use super::offload::Offloads;
use crate::Error;
use crate::Result;
use crate::buffer::{Buffer, OperationQueue, Outcome, Token};
use crate::proto::credit::Account;
use crate::proto::device::DeviceAccesses;
use crate::proto::event::Completer;
use crate::proto::inbox::{Purpose, Sink};
use crate::proto::wire::{self, Control, FETCHED};
use crate::proto::{Common, Endpoint, EndpointIo};
use crate::transport::Records;

#[derive(Default)]
pub(in crate::proto) struct Initiator {
    /// The id of the peer's context if the link gives access to its memory, and otherwise 0.
    pub local_peer: u64,
    /// Likewise, but 0 also while accesses are unconfirmed, so that no direct one overtakes them.
    pub(super) direct_peer: u64,
    /// The peer's memory has been accessed directly, which leaves no record.
    pub was_direct: bool,
    /// The latest access, the latest that the target was asked to confirm, and the latest that it has.
    pub issued: u64,
    pub(super) asked: u64,
    pub(super) confirmed: u64,
    /// The latest access that needs the target's help. A deferred one may not overtake that.
    pub(super) last_as_frames: u64,
    /// How many deferred accesses are in the queue.
    pub deferred: usize,
    /// Gets whose replies the target may still be reading from its memory.
    pub long_gets: usize,
    pub offloads: Offloads,
    pub on_device: DeviceAccesses,
    pub failures: Failures,
    /// The flushes whose turn has come.
    pub flushes: OperationQueue<Flush>,
    /// Whether the endpoint is in each of the worker's lists.
    pub(super) is_unflushed: bool,
    pub(super) is_unfenced: bool,
}

impl Initiator {
    pub fn set_local_peer(&mut self, context: u64) {
        self.local_peer = context;
        self.direct_peer = if self.are_confirmed() { context } else { 0 };
    }

    #[inline]
    pub fn are_confirmed(&self) -> bool {
        self.confirmed == self.issued
    }

    pub fn is_confirmed(&self, serial: u64) -> bool {
        self.confirmed >= serial
    }

    /// Whether all accesses have taken effect, at the target and in this side's devices.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.are_confirmed() && self.on_device.copying.is_empty()
    }

    #[inline]
    pub(super) fn issue(&mut self) -> u64 {
        self.direct_peer = 0;
        self.issued += 1;
        self.issued
    }

    pub(super) fn confirm(&mut self, serial: u64) {
        self.confirmed = self.confirmed.max(serial.min(self.issued));
        self.set_local_peer(self.local_peer);
    }

    /// Keeps the failure of an access that had no number for the next flush.
    pub(super) fn note_failure(&mut self, error: &Error) {
        let serial = self.issue();
        self.failures.note(serial, error.clone(), true);
        self.handle_reply(serial);
    }

    pub fn handle_flushed(&mut self, serial: u64, refusal: Option<Error>) {
        if let Some(error) = refusal {
            self.failures.note(serial.min(self.issued), error, false);
        }
        self.confirm(serial);
    }

    /// A reply confirms its own access, but cannot tell whether earlier puts were refused.
    #[inline]
    pub fn handle_reply(&mut self, serial: u64) {
        if serial == self.confirmed + 1 {
            self.confirm(serial);
        }
    }

    /// Completes an access. The program may have dropped its request, so a failure is kept for the next flush.
    #[inline]
    pub(super) fn complete(
        &mut self,
        (token, serial): (Token, u64),
        buffer: Buffer,
        result: Result<Outcome>,
        common: &mut Common,
    ) {
        let refusal = result.as_ref().err().cloned();
        let started = common.finish(token, buffer, result);
        if let Some(error) = refusal.or_else(|| started.as_ref().err().cloned()) {
            self.failures.note(serial, error, true);
        }
        common.events.report(token, started);
    }
}

/// Sends a get, an atomic or a flush, if there is credit for its reply. Returns whether it went.
#[inline]
pub fn send_request(EndpointIo { endpoint, transports, .. }: &mut EndpointIo<'_>, request: Control) -> bool {
    let Some(reply_bytes) = request.reply_bytes() else {
        return endpoint.lanes.main.send_control(transports, request);
    };
    let sent =
        !endpoint.lacks_credit(Account::Replies) && endpoint.lanes.main.send_control(transports, request);
    if sent {
        endpoint.flow.credit(Account::Replies).spend(reply_bytes);
    }
    sent
}

/// Completes a get or an atomic that has no data coming.
#[inline]
pub fn handle_reply(
    endpoint: &mut Endpoint,
    sink: u64,
    result: Result<Outcome>,
    common: &mut Common,
) -> Result<()> {
    let Some(&Sink { purpose: Purpose::Reply { token, serial }, .. }) =
        endpoint.inbox.sinks.get(sink as usize)
    else {
        return Err(wire::unasked());
    };
    let buffer = endpoint.take_sink(sink as usize, common).buffer;
    endpoint.initiator.complete((token, serial), buffer, result, common);
    Ok(())
}

/// Completes a get whose data has all come.
pub fn complete_get(endpoint: &mut Endpoint, mut sink: Sink, token: Token, serial: u64, common: &mut Common) {
    match sink.take_result(0) {
        Ok(outcome) if sink.buffer.is_on_gpu() => {
            common.copies.await_access(endpoint, sink.buffer, (Some(token), serial), outcome.length);
        }
        result => endpoint.initiator.complete((token, serial), sink.buffer, result, common),
    }
}

/// The fast path for the reply to one atomic.
#[inline(never)]
pub fn poll_fetched(
    endpoint: &mut Endpoint,
    records: impl Records,
    common: &mut Common,
    done: &mut impl Completer,
) -> Option<()> {
    if !records.is_answer() {
        return None;
    }
    let (index, token, value) = records.take(|frame| {
        let Control::Fetched { sink: index, value } = Control::decode(FETCHED, frame)? else { return None };
        let sink = endpoint.inbox.sinks.get_mut(index as usize)?;
        let Purpose::Reply { token, .. } = sink.purpose else { return None };
        // Only a faulty peer answers a get like this, and dropping another kind of buffer may run the program's code.
        sink.buffer.as_flat().filter(|_| token.compound().is_none()).map(|_| (index as usize, token, value))
    })?;
    endpoint.take_sink(index, common);
    common.events.succeed_directly(token, Outcome::of_atomic(value), done);
    Some(())
}
