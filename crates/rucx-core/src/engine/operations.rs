//! The calls that start and cancel operations. Each tries its fast path, and then the general one out of line.

use super::Engine;
use super::trace::Operation;
use crate::buffer::{Block, Buffer, EndpointId, Outcome, Started, Token};
use crate::memory::{Atomic, RemoteKey};
use crate::proto::{
    Delivery, Envelope, InlineSend, MAX_HEADER, Payload, RemoteAddress, Selector, StreamRead, Unreceived,
    WholeMessage,
};
use crate::{Error, ErrorKind, Result};

/// Where an operation waits, so that it can be cancelled without a search of the whole worker.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// Among the tagged receives.
    Receive(Selector),
    /// At an endpoint: a send, a stream receive, a remote access or a flush.
    Endpoint(EndpointId),
}

/// Sending. A send is done when its buffer is free and its bytes have left this process.
impl Engine {
    /// Sends a tagged message.
    #[inline]
    pub fn send_tag(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        data: Buffer,
        delivery: Delivery,
        token: Token,
    ) -> Result<Started> {
        self.send(endpoint, Envelope::Tag(tag), &[], data, delivery, token)
    }

    /// Sends an active message. The header is copied at once. With `reply`, the receiver learns the
    /// endpoint that leads back.
    #[inline]
    #[expect(clippy::too_many_arguments, reason = "the parts of one message")]
    pub fn send_active(
        &mut self,
        endpoint: EndpointId,
        id: u16,
        header: &[u8],
        reply: bool,
        data: Buffer,
        delivery: Delivery,
        token: Token,
    ) -> Result<Started> {
        check_header(header)?;
        self.send(endpoint, Envelope::Active { id, reply }, header, data, delivery, token)
    }

    /// Appends to the endpoint's stream.
    #[inline]
    pub fn send_stream(&mut self, endpoint: EndpointId, data: Buffer, token: Token) -> Result<Started> {
        self.send(endpoint, Envelope::Stream, &[], data, Delivery::Eager, token)
    }

    /// Ends this side's direction of the stream, behind the earlier writes. It must not be cancelled.
    pub fn finish_stream(&mut self, endpoint: EndpointId, token: Token) -> Result<Started> {
        let started = self.protocol.finish_stream(&mut self.transports, endpoint, token);
        self.launch(started, token)
    }

    /// Gives a short tagged message to its link, which may keep it for one write with others: until the next progress
    /// call, or else for the progress thread. Returns `false`, and leaves no trace, if that cannot be done now.
    #[inline]
    pub fn try_buffer_tag(&mut self, endpoint: EndpointId, tag: u64, data: &[u8]) -> bool {
        if !self.presence.has_thread() {
            return false;
        }
        let (message, was_flushed) = ((Envelope::Tag(tag), &[][..]), !self.transports.needs_flush());
        let sent =
            self.protocol.send_inline(&mut self.transports, endpoint, message, data, InlineSend::Buffered);
        self.wake_for_work();
        if was_flushed && self.transports.needs_flush() {
            self.presence.hurry();
        }
        sent.is_some()
    }

    /// Sends a tagged message now, or fails with `WouldBlock` and leaves no trace. Header and data
    /// of more than [`INLINE_LIMIT`](crate::INLINE_LIMIT) bytes never go at once.
    #[inline]
    pub fn try_send_tag(&mut self, endpoint: EndpointId, tag: u64, data: &[u8]) -> Result<()> {
        self.try_send(endpoint, Envelope::Tag(tag), &[], data)
    }

    /// Like [`Engine::try_send_tag`], for an active message.
    pub fn try_send_active(
        &mut self,
        endpoint: EndpointId,
        id: u16,
        header: &[u8],
        reply: bool,
        data: &[u8],
    ) -> Result<()> {
        check_header(header)?;
        self.try_send(endpoint, Envelope::Active { id, reply }, header, data)
    }

    /// Like [`Engine::try_send_tag`], for the stream.
    pub fn try_send_stream(&mut self, endpoint: EndpointId, data: &[u8]) -> Result<()> {
        self.try_send(endpoint, Envelope::Stream, &[], data)
    }

    #[inline(always)]
    fn send(
        &mut self,
        endpoint: EndpointId,
        envelope: Envelope,
        header: &[u8],
        data: Buffer,
        delivery: Delivery,
        token: Token,
    ) -> Result<Started> {
        self.trace(Some(endpoint), Operation::Send(envelope), data.len());
        if !delivery.awaits_match()
            && let Some(started) = data.as_slice().and_then(
                #[inline(always)]
                |bytes| self.try_send_inline(endpoint, envelope, header, bytes),
            )
        {
            return Ok(started);
        }
        self.send_general(endpoint, envelope, header, data, delivery, token)
    }

    #[inline(never)]
    fn send_general(
        &mut self,
        endpoint: EndpointId,
        envelope: Envelope,
        header: &[u8],
        data: Buffer,
        delivery: Delivery,
        token: Token,
    ) -> Result<Started> {
        self.note_transfer(data.len());
        let started =
            self.protocol.send(&mut self.transports, endpoint, (envelope, header), data, delivery, token);
        self.launch(started, token)
    }

    #[inline]
    fn try_send(
        &mut self,
        endpoint: EndpointId,
        envelope: Envelope,
        header: &[u8],
        data: &[u8],
    ) -> Result<()> {
        self.trace(Some(endpoint), Operation::Send(envelope), data.len());
        self.protocol.finish_batch(&mut self.transports);
        self.advance();
        let sent = self.protocol.send_inline(
            &mut self.transports,
            endpoint,
            (envelope, header),
            data,
            InlineSend::Now,
        );
        self.wake_for_work();
        if sent.is_none() {
            self.protocol.open_endpoint(endpoint)?.check_unfinished(envelope)?;
            return Err(Error::would_block());
        }
        Ok(())
    }

    /// Moves a new operation as far as it goes. If that ends it, the call reports that, and no event does.
    #[inline(always)]
    pub(super) fn launch(&mut self, mut started: Result<Started>, token: Token) -> Result<Started> {
        self.advance();
        if let Ok(Started::Pending) = started
            && let Some(result) = self.protocol.events().retract(token)
        {
            started = result.map(Started::Done);
        }
        self.wake_for_work();
        started
    }
}

#[inline]
fn check_header(header: &[u8]) -> Result<()> {
    if header.len() > MAX_HEADER {
        let text = format!("a header of {} bytes is over the limit of {MAX_HEADER}", header.len());
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(())
}

/// Receiving.
impl Engine {
    /// Receives the oldest message that `selector` matches, now or when it comes. A receive from one
    /// endpoint ends with that endpoint; others belong to the worker.
    #[inline(always)]
    pub fn receive_tag(&mut self, selector: Selector, mut buffer: Buffer, token: Token) -> Result<Started> {
        self.trace(selector.from, Operation::Receive(selector), buffer.len());
        if let Some(room) = buffer.as_flat()
            && let Some(outcome) = self.try_take_unexpected_inline(selector, room)
        {
            return Ok(Started::Done(outcome));
        }
        let mut buffer = Some(buffer);
        let mut take = || buffer.take().unwrap_or(Buffer::empty());
        match self.try_receive_tag_inline(selector, &mut take, token) {
            Some(started) => Ok(started),
            None => self.receive_tag_general(selector, take(), token),
        }
    }

    #[inline(never)]
    fn receive_tag_general(&mut self, selector: Selector, buffer: Buffer, token: Token) -> Result<Started> {
        let started = self.protocol.receive_tag(selector, buffer, token);
        let started = self.launch(started, token);
        self.after_unseen_events(started, token)
    }

    /// The tag and length of the oldest waiting message that `selector` matches.
    pub fn probe(&mut self, selector: Selector) -> Option<Outcome> {
        self.protocol.probe(selector)
    }

    /// Takes that message out of matching. Pass its payload to [`Engine::fetch`] or [`Engine::discard`].
    pub fn claim(&mut self, selector: Selector) -> Option<Unreceived> {
        let message = self.protocol.claim(selector);
        self.finish_call();
        message
    }

    /// Takes that message only if all its bytes are here, and otherwise has them brought into the
    /// worker's own memory. Giving up between calls loses nothing. While it returns `None`, an
    /// [`Event::Arrived`](crate::Event::Arrived) says when to call again. It fails when the
    /// selector's endpoint has ended, or when the message was lost with its sender.
    pub fn take_whole(&mut self, selector: Selector) -> Result<Option<WholeMessage>> {
        let message = self.protocol.take_whole(selector);
        self.finish_call();
        message
    }

    /// Asks for one [`Event::Arrived`](crate::Event::Arrived), when a message next has to wait.
    pub fn watch_arrivals(&mut self) {
        self.protocol.events().watch_arrivals();
    }

    /// Receives the payload of a claimed or an active message. `tag` is only reported back.
    pub fn fetch(&mut self, payload: Payload, tag: u64, buffer: Buffer, token: Token) -> Result<Started> {
        self.trace(None, Operation::Other("receive of a claimed message"), payload.len());
        self.note_transfer(buffer.len());
        let started = self.protocol.fetch(payload, tag, buffer, token);
        self.launch(started, token)
    }

    /// Receives bytes that are at hand, such as an active message's. Only a GPU's buffer is left pending.
    pub fn fill(&mut self, buffer: Buffer, bytes: &[u8], token: Token) -> Result<Started> {
        let started = self.protocol.worker.common.fill(token, buffer, 0, bytes);
        self.wake_for_work();
        started
    }

    /// Drops a payload. A sender that still waits for it ends with success, or with `refusal`:
    /// an error of kind `Rejected` whose [`Error::code`] is that number.
    pub fn discard(&mut self, payload: Payload, refusal: Option<u8>) {
        self.protocol.discard(payload, refusal);
        self.finish_call();
    }

    /// Drops a payload because its endpoint is being closed. A sender that still waits for it ends with an error.
    pub fn abandon(&mut self, payload: Payload) {
        self.protocol.abandon(payload);
        self.finish_call();
    }

    /// Returns a block's memory for reuse, which is faster than dropping it.
    #[inline]
    pub fn recycle(&mut self, block: Block) {
        self.protocol.worker.common.pool.recycle(block);
    }

    /// Counts memory that the caller holds for messages that nobody has asked for yet, so that
    /// senders are held back by it.
    pub fn hold(&mut self, bytes: usize) {
        self.protocol.worker.common.budget.hold_active(bytes);
    }

    /// Undoes [`Engine::hold`].
    pub fn unhold(&mut self, bytes: usize) {
        self.protocol.worker.common.release_active(bytes);
        self.finish_call();
    }

    /// Receives from the endpoint's stream. Once the stream has ended and what is left cannot satisfy
    /// the read, it fails, with `PeerClosed` after an orderly close; what is left stays readable.
    pub fn receive_stream(
        &mut self,
        endpoint: EndpointId,
        buffer: Buffer,
        read: StreamRead,
        token: Token,
    ) -> Result<Started> {
        self.trace(Some(endpoint), Operation::Other("stream receive"), buffer.len());
        let started = self.protocol.receive_stream(endpoint, buffer, read, token);
        self.finish_call();
        started
    }

    /// Takes the next bytes of the stream in the worker's own memory. It fails as `receive_stream` does.
    /// After `None`, an [`Event::Readable`](crate::Event::Readable) says when to call again.
    pub fn take_stream(&mut self, endpoint: EndpointId) -> Result<Option<Block>> {
        let block = self.protocol.take_stream(endpoint);
        self.finish_call();
        block
    }

    /// Copies out the stream's bytes that have come, if there are any. It is otherwise like `take_stream`.
    pub fn try_read_stream(&mut self, endpoint: EndpointId, room: &mut [u8]) -> Result<Option<usize>> {
        let count = self.protocol.try_read_stream(endpoint, room);
        self.finish_call();
        count
    }

    /// How many of the stream's bytes a receive would get at once.
    pub fn stream_available(&mut self, endpoint: EndpointId) -> Result<usize> {
        self.protocol.stream_available(endpoint)
    }

    /// An endpoint whose stream has unread bytes. It is named again only after more have come.
    pub fn next_readable(&mut self) -> Option<EndpointId> {
        self.protocol.next_readable()
    }

    /// Takes an operation back if it has had no effect. On `true` it is over, with no event, and will
    /// never happen. On `false` it is under way or finished, and ends as it would have.
    pub fn cancel(&mut self, token: Token, place: Place) -> bool {
        self.protocol.finish_batch(&mut self.transports);
        let cancelled = match place {
            Place::Receive(_) => self.protocol.worker.tags.posted.cancel(token),
            Place::Endpoint(endpoint) => self.protocol.cancel(endpoint, token),
        };
        self.finish_call();
        cancelled
    }

    /// Moves a fetch or a get that is under way into plain memory, with what has come so far, and lets go of its
    /// old buffer. It returns `false` if the operation has ended, and while a transport has its buffer.
    pub fn redirect(&mut self, endpoint: EndpointId, token: Token, buffer: Buffer) -> Result<bool> {
        self.protocol.redirect(endpoint, token, buffer)
    }
}

/// Remote memory. `address` is one in the target's process, within what the key covers.
impl Engine {
    /// Writes remote memory. It is done when the buffer is free; a flush makes sure of the target.
    /// With a `notice`, an empty message with that tag reaches the target once the data is there.
    #[inline]
    pub fn put(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        data: Buffer,
        notice: Option<u64>,
        token: Token,
    ) -> Result<Started> {
        self.trace(Some(endpoint), Operation::Other("put"), data.len());
        if notice.is_none()
            && let Some(started) =
                data.as_slice().and_then(|bytes| self.try_put_inline(endpoint, key, address, bytes))
        {
            return Ok(started);
        }
        self.put_general(endpoint, key, address, data, notice, token)
    }

    #[inline(never)]
    fn put_general(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        data: Buffer,
        notice: Option<u64>,
        token: Token,
    ) -> Result<Started> {
        let at = self.locate(endpoint, key, address);
        self.note_transfer(data.len());
        let started = self.protocol.put(&mut self.transports, at, data, notice, token);
        self.launch(started, token)
    }

    /// Reads remote memory.
    #[inline]
    pub fn get(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        mut buffer: Buffer,
        token: Token,
    ) -> Result<Started> {
        self.trace(Some(endpoint), Operation::Other("get"), buffer.len());
        if let Some(started) =
            buffer.as_mut_slice().and_then(|room| self.try_get_inline(endpoint, key, address, room))
        {
            return Ok(started);
        }
        self.get_general(endpoint, key, address, buffer, token)
    }

    #[inline(never)]
    fn get_general(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        buffer: Buffer,
        token: Token,
    ) -> Result<Started> {
        let at = self.locate(endpoint, key, address);
        self.note_transfer(buffer.len());
        let started = self.protocol.get(&mut self.transports, at, buffer, token);
        self.launch(started, token)
    }

    /// Updates a remote word. If it `fetch`es, the outcome has the [old value](Outcome::old_value); otherwise it ends
    /// as a put does.
    #[inline]
    pub fn atomic(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
        token: Token,
    ) -> Result<Started> {
        self.trace(Some(endpoint), Operation::Other("atomic"), atomic.width as usize);
        if let Some(started) = self.try_atomic_inline(endpoint, key, address, atomic) {
            return Ok(started);
        }
        self.atomic_general(endpoint, key, address, atomic, token)
    }

    #[inline(never)]
    fn atomic_general(
        &mut self,
        endpoint: EndpointId,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
        token: Token,
    ) -> Result<Started> {
        let at = self.locate(endpoint, key, address);
        let started = self.protocol.atomic(&mut self.transports, at, atomic, token);
        self.launch(started, token)
    }

    #[inline]
    fn locate<'a>(&self, endpoint: EndpointId, key: &'a RemoteKey, address: u64) -> RemoteAddress<'a> {
        self.attach_if_local(endpoint, key);
        RemoteAddress { endpoint, key, address }
    }

    /// Starts to map the key's memory at first use, if the endpoint's peer may be on this host.
    #[inline]
    pub(super) fn attach_if_local(&self, endpoint: EndpointId, key: &RemoteKey) {
        if !key.is_resolved() && self.protocol.may_be_local(endpoint, key) {
            self.context.attach(key);
        }
    }

    /// On each endpoint, the accesses and messages started after this take effect after the accesses started before.
    #[inline]
    pub fn fence(&mut self) {
        self.protocol.finish_batch(&mut self.transports);
        self.protocol.fence();
        self.finish_call();
    }

    /// Ends when the endpoint's earlier sends have left this process and its earlier accesses have
    /// taken effect, or with the error of one that failed. It does not wait for the receiver to
    /// match a rendezvous.
    #[inline]
    pub fn flush(&mut self, endpoint: EndpointId, token: Token) -> Result<Started> {
        self.trace(Some(endpoint), Operation::Other("flush"), 0);
        self.protocol.finish_batch(&mut self.transports);
        let started = self.protocol.flush(&self.transports, endpoint, None, token);
        self.launch(started, token)
    }

    /// Where the endpoint's accesses have got to, for [`Engine::flush_since`].
    pub fn access_mark(&mut self, endpoint: EndpointId) -> u64 {
        self.protocol.finish_batch(&mut self.transports);
        self.finish_call();
        self.protocol.access_count(endpoint)
    }

    /// A flush that does not report the failures of accesses from before `mark`.
    pub fn flush_since(&mut self, endpoint: EndpointId, mark: u64, token: Token) -> Result<Started> {
        self.trace(Some(endpoint), Operation::Other("flush"), 0);
        self.protocol.finish_batch(&mut self.transports);
        let started = self.protocol.flush(&self.transports, endpoint, Some(mark), token);
        self.launch(started, token)
    }

    /// Flushes every endpoint.
    pub fn flush_all(&mut self, token: Token) -> Result<Started> {
        self.protocol.finish_batch(&mut self.transports);
        self.trace(None, Operation::Other("flush of the worker"), 0);
        // Direct accesses leave no record, so this finds the peers that have died meanwhile.
        if self.watches_peers {
            self.poll_everything();
        }
        let started = self.protocol.flush_all(&self.transports, token);
        self.launch(started, token)
    }
}
