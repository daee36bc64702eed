//! Waiting for a device, such as a GPU, without blocking: for a send's bytes to reach the host, and for received
//! bytes to reach the device.
//!
//! An operation on a device buffer ends only once the device has let go of it, whether it went well or not.

mod ipc;

use std::collections::VecDeque;
use std::sync::Arc;

pub(super) use self::ipc::{
    IPC_OFFER, IpcState, fetch, handle_offer, may_copy_directly, plan_ipc_copy, try_ipc_copy,
};
use super::outbox::{Item, Outbox, Reply, Span};
use super::rma::{self, Coverage};
use super::wire::Control;
use super::{Common, Endpoint, EndpointIo, Envelope, INLINE_LIMIT, Protocol};
use crate::buffer::{Buffer, EndpointId, Outcome, Token};
use crate::memory::device::{PIECE, Staged};
use crate::memory::{Denial, Regions};
use crate::transport::{FetchId, Fetched, Receiver};
use crate::{Error, ErrorKind, Result};

/// How many of the messages behind one that waits have their bytes copied to the host meanwhile.
const LOOKAHEAD: usize = 8;

/// A worker's copies to and from devices.
pub(crate) struct DeviceCopies {
    /// The context's regions, if peers on this host may copy between their devices' memory and ours.
    shared: Option<Arc<Regions>>,
    /// The buffers that a device is still at work on, oldest first.
    busy: VecDeque<(Buffer, Continuation)>,
    /// The endpoints that cannot send until a copy is over.
    waiting: Vec<EndpointId>,
    /// The sources of the endpoint being advanced whose bytes cannot be had.
    failed_sources: Vec<(usize, Error)>,
}

/// What happens once a device has let go of a buffer.
enum Continuation {
    Complete(Option<Token>, Result<Outcome>),
    /// It was the program's access of this serial number. A put that has a notice has no token.
    Access {
        endpoint: EndpointId,
        serial: u64,
        token: Option<Token>,
        length: usize,
    },
    /// It was copied from the buffer of a peer's RTS.
    Fetch(FetchId),
}

/// One endpoint's accesses that involve device memory.
#[derive(Default)]
pub(super) struct DeviceAccesses {
    /// The latest access to a peer's device memory.
    pub latest: u64,
    /// The accesses that a device of ours is still copying for, oldest first.
    pub copying: VecDeque<u64>,
    /// An access, and the worker's count of fences when the next one began. While that count stands, no later one is fenced.
    pub unfenced_since: (u64, u64),
    /// Why a device failed a put, until that put's notice reports it.
    failed_put: Option<Error>,
}

impl DeviceCopies {
    pub(super) fn new(shared: Option<Arc<Regions>>) -> Self {
        Self { shared, busy: VecDeque::new(), waiting: Vec::new(), failed_sources: Vec::new() }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.busy.is_empty() && self.waiting.is_empty()
    }

    fn keep(&mut self, mut buffer: Buffer, continuation: Continuation) {
        buffer.staged().into_iter().for_each(Staged::seal);
        self.busy.push_back((buffer, continuation));
    }

    /// Gives the buffer back, unless a device is at work on it. Then its operation ends with `result` later.
    #[inline]
    pub(super) fn unless_busy(
        &mut self,
        mut buffer: Buffer,
        token: Token,
        result: &Result<Outcome>,
    ) -> Option<Buffer> {
        if !(buffer.is_on_gpu() && is_busy(&mut buffer)) {
            return Some(buffer);
        }
        self.keep(buffer, Continuation::Complete(Some(token), result.clone()));
        None
    }

    /// Drops a buffer that nobody waits for, as soon as that blocks nothing.
    pub(super) fn discard(&mut self, mut buffer: Buffer) {
        if is_busy(&mut buffer) {
            self.keep(buffer, Continuation::Complete(None, Ok(Outcome::default())));
        }
    }

    /// Completes an access, of `length` bytes into this process, once its copy is over.
    #[cold]
    pub(super) fn await_access(
        &mut self,
        endpoint: &mut Endpoint,
        buffer: Buffer,
        (token, serial): (Option<Token>, u64),
        length: usize,
    ) {
        endpoint.initiator.on_device.copying.push_back(serial);
        self.keep(buffer, Continuation::Access { endpoint: endpoint.id, serial, token, length });
    }

    #[inline]
    pub(super) fn has_failed_sources(&self) -> bool {
        !self.failed_sources.is_empty()
    }

    /// Has the endpoint advanced in the next progress call.
    pub(super) fn wait(&mut self, endpoint: EndpointId) {
        if !self.waiting.contains(&endpoint) {
            self.waiting.push(endpoint);
        }
    }

    /// Whether the start of a span of a device buffer is on the host. If not, the endpoint is advanced again later.
    ///
    /// If the bytes cannot be had, that ends just their operation, unless the peer has a part and cannot be told.
    #[cold]
    pub(super) fn stage(
        &mut self,
        id: EndpointId,
        outbox: &mut Outbox,
        envelope: Envelope,
        span: Span,
    ) -> Result<bool> {
        let Outbox { sources, queue, stream, cleared, .. } = outbox;
        let is_requested = matches!(envelope, Envelope::Data { .. });
        let Some(staged) = sources[span.source].data.staged() else { return Ok(true) };
        match staged.prepare(span.offset, span.end) {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            Err(error) if span.offset > 0 && !is_requested => return Err(error),
            Err(error) => self.failed_sources.push((span.source, error)),
        }
        // A short message would otherwise start its own copy only after the one before it had left. Longer ones than
        // this may yet go by rendezvous.
        let longest_eager = if is_requested { INLINE_LIMIT } else { span.end.clamp(INLINE_LIMIT, PIECE) };
        let queued = queue.iter().take(LOOKAHEAD).map_while(|item| match item {
            Item::Message { source, .. } => Some((*source, longest_eager)),
            _ => None,
        });
        let unsent = stream.iter().chain(cleared.iter().map(|requested| &requested.span)).take(LOOKAHEAD);
        for (index, longest) in
            queued.chain(unsent.filter(|span| span.offset == 0).map(|span| (span.source, PIECE)))
        {
            let data = &mut sources[index].data;
            if data.len() <= longest
                && let Some(staged) = data.staged()
            {
                // An error comes again when that message's turn does.
                let _ = staged.prepare(0, 0);
            }
        }
        self.wait(id);
        Ok(false)
    }

    /// Takes a failed endpoint's busy buffers, whose sends end later. Returns whether there are such sends.
    #[cold]
    pub(super) fn take_over(&mut self, outbox: &mut Outbox, error: &Error) -> bool {
        let mut has_sends = false;
        self.failed_sources.clear();
        for (_, source) in &mut outbox.sources {
            if is_busy(&mut source.data) {
                (source.exposed, has_sends) = (None, has_sends || source.token.is_some());
                let data = std::mem::replace(&mut source.data, Buffer::empty());
                self.keep(data, Continuation::Complete(source.token.take(), Err(error.clone())));
            }
        }
        for reply in outbox.replies.drain(..) {
            if let Reply::DevicePut(window) = reply {
                self.discard(*window);
            }
        }
        has_sends
    }
}

/// Says that no more will be written to a buffer, and returns whether a device is still at work on it.
#[cold]
fn is_busy(buffer: &mut Buffer) -> bool {
    let Some(staged) = buffer.staged() else { return false };
    staged.seal();
    !staged.is_idle()
}

impl Protocol {
    /// Acts on the copies that are over.
    pub fn poll_copies(&mut self) {
        while let Some((buffer, next)) =
            self.worker.common.copies.busy.pop_front_if(|(buffer, _)| !is_busy(buffer))
        {
            self.handle_copied(buffer, next);
        }
        let Common { scheduled, copies, .. } = &mut self.worker.common;
        scheduled.append(&mut copies.waiting);
    }

    fn handle_copied(&mut self, mut buffer: Buffer, continuation: Continuation) {
        let (copied, common) = (buffer.staged().map_or(Ok(()), Staged::take_result), &mut self.worker.common);
        match continuation {
            Continuation::Complete(None, _) => {}
            Continuation::Complete(Some(token), result) => {
                common.events.done(token, result.and_then(|outcome| copied.map(|()| outcome)));
            }
            Continuation::Access { endpoint: id, serial, token, length } => {
                if let Some(Endpoint { initiator, .. }) = self.endpoints.get_mut(id) {
                    initiator.on_device.copying.pop_front_if(|oldest| *oldest == serial);
                    if let Err(error) = &copied {
                        note_failed_access(initiator, serial, token, error);
                    }
                    initiator.handle_reply(serial);
                    common.schedule(id);
                }
                if let Some(token) = token {
                    common.events.done(token, copied.map(|()| Outcome { tag: 0, length }));
                }
            }
            Continuation::Fetch(id) => {
                self.fetched(id, buffer, if copied.is_ok() { Fetched::Done } else { Fetched::Failed });
            }
        }
    }
}

/// A put that has no token reports through its notice.
fn note_failed_access(initiator: &mut rma::Initiator, serial: u64, token: Option<Token>, error: &Error) {
    initiator.failures.note(serial, error.clone(), true);
    if token.is_none() {
        initiator.on_device.failed_put = Some(error.clone());
    }
}

/// Ends the sends whose bytes [`DeviceCopies::stage`] could not get.
#[cold]
pub(super) fn fail_sources(Endpoint { outbox, initiator, .. }: &mut Endpoint, copies: &mut DeviceCopies) {
    for (index, error) in std::mem::take(&mut copies.failed_sources) {
        let Some(source) = outbox.sources.try_remove(index) else { continue };
        let sends_it = |item: &Item| matches!(item, Item::Message { source, .. } if *source == index);
        if let Some(Item::Message { envelope: Envelope::Put { .. }, .. }) =
            outbox.queue.iter().find(|item| sends_it(item))
        {
            // Its own number is not known here. The next flush in the queue is behind it, or else any later one.
            let serial = outbox.queue.iter().find_map(|item| match item {
                Item::Flush(flush) => Some(flush.coverage.serial),
                _ => None,
            });
            note_failed_access(initiator, serial.unwrap_or(initiator.issued), source.token, &error);
        }
        outbox.queue.retain(|item| !sends_it(item));
        outbox.stream.retain(|span| span.source != index);
        outbox.cleared.retain(|requested| requested.span.source != index);
        outbox.controls.extend(source.rts.map(|rts| Control::Withdraw { rts, faulted: false }));
        for reply in &mut outbox.replies {
            if let Reply::Data(requested) = reply
                && requested.span.source == index
            {
                *reply = Reply::Control(Control::Refused { sink: requested.sink, denial: denial_of(&error) });
            }
        }
        drop(source.exposed);
        copies.keep(source.data, Continuation::Complete(source.token, Err(error)));
    }
}

/// What the initiator is told when a copy to or from a region fails.
pub(super) fn denial_of(error: &Error) -> Denial {
    if error.kind() == ErrorKind::AccessDenied {
        return Denial::Unknown;
    }
    tracing::warn!("a peer's access to GPU memory failed: {error}");
    Denial::GpuFailed
}

/// Has a peer's put hold back the replies behind it until it is in the device's memory.
#[cold]
pub(super) fn await_put(endpoint: &mut Endpoint, mut window: Buffer, common: &mut Common) {
    window.staged().into_iter().for_each(Staged::seal);
    endpoint.outbox.replies.push_back(Reply::DevicePut(Box::new(window)));
    common.schedule(endpoint.id);
}

/// Drops the put at the front of the replies once it is in the device's memory. Returns whether it did.
#[cold]
pub(super) fn finish_put(endpoint: &mut Endpoint, copies: &mut DeviceCopies) -> bool {
    let Endpoint { id, outbox: Outbox { replies, .. }, target, .. } = endpoint;
    let is_over =
        |reply: &mut Reply| if let Reply::DevicePut(window) = reply { !is_busy(window) } else { false };
    let Some(Reply::DevicePut(mut window)) = replies.pop_front_if(is_over) else {
        copies.wait(*id);
        return false;
    };
    if let Err(error) = window.finish() {
        // The flush behind the put may have come already.
        match replies.iter_mut().find(|reply| matches!(reply, Reply::Control(Control::Flushed { .. }))) {
            Some(Reply::Control(Control::Flushed { denial, .. })) => *denial = Some(denial_of(&error)),
            _ => target.note_put(Err(denial_of(&error))),
        }
    }
    true
}

/// Whether the accesses up to `serial` have taken effect. If need be, the peer is asked.
fn have_taken_effect(io: &mut EndpointIo<'_>, serial: u64) -> bool {
    io.endpoint.initiator.on_device.copying.is_empty()
        && rma::request_confirmation(io, serial)
        && io.endpoint.initiator.is_confirmed(serial)
}

/// Acts on an [`Item::Confirm`], and returns whether it is over. A notice ends with the error of its put.
#[cold]
pub(super) fn confirm(io: &mut EndpointIo<'_>, serial: u64, guards_notice: bool) -> bool {
    if !have_taken_effect(io, serial) {
        return false;
    }
    let Endpoint { initiator, outbox, .. } = &mut *io.endpoint;
    let put = Coverage { after: serial.saturating_sub(1), serial };
    if guards_notice
        && let Err(error) =
            initiator.on_device.failed_put.take().map_or_else(|| initiator.failures.check(put), Err)
        && let Some(token) = outbox.drop_notice()
    {
        io.worker.common.events.ended(token, Err(error));
    }
    true
}
