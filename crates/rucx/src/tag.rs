//! Tagged messages.

use std::sync::Arc;

use rucx_core::{self as raw, Delivery, EndpointId};

use crate::next::Query;
use crate::operation::OpArgs;
use crate::progress::{State, WorkerInner};
use crate::resources::MessageResources;
use crate::{Endpoint, Message, Next, ReceiveBuffer, Received, Request, Result, SendBuffer, Worker};

/// Which tags a receive accepts. A plain `u64` converts to the selector of just that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selector {
    tag: u64,
    mask: u64,
}

impl Selector {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// The tags that equal `tag` in the bits that are set in `mask`.
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask }
    }

    #[inline]
    fn to_raw(self, from: Option<EndpointId>) -> raw::Selector {
        raw::Selector { tag: self.tag, mask: self.mask, from }
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

/// Tagged messages from any peer.
///
/// A receive takes the oldest message that it matches, and a message goes to the oldest receive that matches
/// it. Messages from one endpoint match in the order they were sent, whatever their sizes.
impl Worker {
    /// Receives a message into `buffer`.
    ///
    /// A message that is too long is consumed, and gives [`Truncated`](crate::ErrorKind::Truncated) with its
    /// real length. One that has matched is lost if the future is dropped: in `select!`, use
    /// [`receive_message`](Self::receive_message).
    #[inline]
    pub fn receive<B: ReceiveBuffer>(
        &self,
        tags: impl Into<Selector>,
        buffer: B,
    ) -> Request<'_, Received<B>> {
        Request::new(&self.inner, OpArgs::Receive(tags.into().to_raw(None)), buffer)
    }

    /// Receives a message of any length into the worker's own memory. Giving up loses nothing.
    ///
    /// It takes only messages that no [`receive`](Self::receive) is waiting for.
    pub fn receive_message(&self, tags: impl Into<Selector>) -> Next<'_, Message<'_>> {
        Next::new(&self.inner, Query::Unexpected(tags.into().to_raw(None), take_whole))
    }

    /// Looks at the oldest waiting message, and leaves it there.
    pub fn probe(&self, tags: impl Into<Selector>) -> Next<'_, Probed> {
        Next::new(&self.inner, Query::Unexpected(tags.into().to_raw(None), probe))
    }

    /// Takes the oldest waiting message out of matching, so that you can choose a buffer for it.
    pub fn claim(&self, tags: impl Into<Selector>) -> Next<'_, Claimed<'_>> {
        Next::new(&self.inner, Query::Unexpected(tags.into().to_raw(None), claim))
    }
}

/// Tagged messages to and from this peer.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// # let context = rucx::Context::new()?;
/// # let (alice, bob) = (context.worker()?, context.worker()?);
/// # let (to_bob, to_alice) = (alice.connect(bob.address()?)?, bob.connect(alice.address()?)?);
/// to_bob.send(7, "ping").wait()?;
///
/// let message = bob.receive_message(7).wait()?;
/// assert_eq!(message.sender().as_ref(), Some(&to_alice));
/// to_alice.send(8, message).wait()?;
///
/// assert_eq!(to_bob.receive(8, [0; 16]).wait()?.bytes(), b"ping");
/// # Ok::<(), rucx::Error>(())
/// ```
impl Endpoint {
    /// Sends a message. It ends when the buffer is free and the data has left this process, which for a large
    /// message is when the peer receives it.
    #[inline]
    pub fn send<B: SendBuffer>(&self, tag: u64, data: B) -> Request<'_, B> {
        Request::new(&self.worker, OpArgs::Send { endpoint: self.id, tag, delivery: Delivery::Auto }, data)
    }

    /// Sends a message, and ends only once a receive has matched it.
    #[inline]
    pub fn send_synchronous<B: SendBuffer>(&self, tag: u64, data: B) -> Request<'_, B> {
        let args = OpArgs::Send { endpoint: self.id, tag, delivery: Delivery::Rendezvous };
        Request::new(&self.worker, args, data)
    }

    /// Sends a message of up to [`TRY_LIMIT`](Self::TRY_LIMIT) bytes at once, or fails with
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock) and sends nothing. [Make progress](Worker::progress) before
    /// you try again.
    #[inline]
    pub fn try_send(&self, tag: u64, data: &[u8]) -> Result<()> {
        if self.worker.try_send_tag_inline(self.id, tag, data).is_some() {
            return Ok(());
        }
        Self::check_try_limit(data.len())?;
        self.worker.try_with(|state| state.engine.try_send_tag(self.id, tag, data))
    }

    /// Like [`Worker::receive`], from this peer only. It fails when the endpoint ends.
    #[inline]
    pub fn receive<B: ReceiveBuffer>(
        &self,
        tags: impl Into<Selector>,
        buffer: B,
    ) -> Request<'_, Received<B>> {
        Request::new(&self.worker, OpArgs::Receive(tags.into().to_raw(Some(self.id))), buffer)
    }

    /// Like [`Worker::receive_message`], from this peer only. It fails when the endpoint ends.
    pub fn receive_message(&self, tags: impl Into<Selector>) -> Next<'_, Message<'_>> {
        Next::new(&self.worker, Query::Unexpected(tags.into().to_raw(Some(self.id)), take_whole))
    }

    /// Like [`Worker::probe`], from this peer only. It fails when the endpoint ends.
    pub fn probe(&self, tags: impl Into<Selector>) -> Next<'_, Probed> {
        Next::new(&self.worker, Query::Unexpected(tags.into().to_raw(Some(self.id)), probe))
    }

    /// Like [`Worker::claim`], from this peer only. It fails when the endpoint ends.
    pub fn claim(&self, tags: impl Into<Selector>) -> Next<'_, Claimed<'_>> {
        Next::new(&self.worker, Query::Unexpected(tags.into().to_raw(Some(self.id)), claim))
    }
}

fn take_whole<'a>(
    state: &mut State,
    worker: &'a Arc<WorkerInner>,
    selector: raw::Selector,
) -> Result<Option<Message<'a>>> {
    let whole = state.engine.take_whole(selector)?;
    Ok(whole.map(|whole| Message::new(worker, whole)))
}

fn probe(state: &mut State, _: &Arc<WorkerInner>, selector: raw::Selector) -> Result<Option<Probed>> {
    match state.engine.probe(selector) {
        Some(found) => Ok(Some(Probed { tag: found.tag, length: found.length })),
        None => nothing_yet(state, selector),
    }
}

fn claim<'a>(
    state: &mut State,
    worker: &'a Arc<WorkerInner>,
    selector: raw::Selector,
) -> Result<Option<Claimed<'a>>> {
    let Some(message) = state.engine.claim(selector) else { return nothing_yet(state, selector) };
    let (tag, length, from) = (message.tag, message.len(), message.from);
    Ok(Some(Claimed {
        tag,
        length,
        from,
        resources: MessageResources::new(worker, None, Some(message.payload)),
    }))
}

/// No message matches. That is an error if none ever can.
fn nothing_yet<T>(state: &mut State, selector: raw::Selector) -> Result<Option<T>> {
    selector.from.map_or(Ok(()), |endpoint| state.engine.check_arrivals(endpoint)).map(|()| None)
}

/// What [`Worker::probe`] saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probed {
    /// The sender's tag.
    pub tag: u64,
    /// The number of bytes.
    pub length: usize,
}

/// A tagged message that no other receive can match. Dropping it discards the message.
pub struct Claimed<'a> {
    tag: u64,
    length: usize,
    from: EndpointId,
    resources: MessageResources<'a>,
}

impl Claimed<'_> {
    /// The sender's tag.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// As [`Message::sender`].
    pub fn sender(&self) -> Option<Endpoint> {
        Endpoint::if_open(&self.resources.worker, self.from)
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Receives the message into `buffer`. This can be done once.
    pub fn receive<B: ReceiveBuffer>(&mut self, buffer: B) -> Request<'_, Received<B>> {
        let MessageResources { worker, payload, .. } = &mut self.resources;
        Request::new(worker, OpArgs::Fetch { payload, tag: self.tag }, buffer)
    }

    /// The same claim, borrowing nothing.
    pub fn into_owned(self) -> Claimed<'static> {
        let Self { tag, length, from, resources } = self;
        Claimed { tag, length, from, resources: resources.into_owned() }
    }
}

impl_debug!(Claimed<'_>, |this| tag: this.tag, length: this.length);
