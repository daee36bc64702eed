//! Active messages: they go to an id rather than to a posted receive, and carry a header beside their data.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use rucx_core::{self as raw, Delivery, Payload};

use crate::next::Query;
use crate::operation::OpArgs;
use crate::progress::{HandlerFn, WorkerInner};
use crate::resources::MessageResources;
use crate::{Endpoint, Next, ReceiveBuffer, Received, Request, Result, SendBuffer, Worker};

/// All of an active message but its data. A plain `u16` converts to an envelope with just that id.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Envelope<'a> {
    pub(crate) id: u16,
    pub(crate) header: &'a [u8],
    pub(crate) reply: bool,
    pub(crate) delivery: Delivery,
}

impl<'a> Envelope<'a> {
    /// The most bytes that a header can have.
    pub const MAX_HEADER: usize = raw::MAX_HEADER;

    /// An envelope for the receiver's handler `id`.
    pub const fn new(id: u16) -> Self {
        Self { id, header: &[], reply: false, delivery: Delivery::Auto }
    }

    /// Adds a header, which always arrives at once, even when the data does not.
    pub const fn header(self, header: &'a [u8]) -> Self {
        Self { header, ..self }
    }

    /// Tells the receiver [which endpoint leads back](ActiveMessage::reply_to).
    pub const fn reply(self) -> Self {
        Self { reply: true, ..self }
    }

    /// Sends the data, up to 1 GiB, along with the header, so that [`ActiveMessage::data`] always has it.
    pub const fn eager(self) -> Self {
        Self { delivery: Delivery::Eager, ..self }
    }

    /// Keeps the data here until the receiver [asks for it](ActiveMessage::receive), however small it is.
    pub const fn rendezvous(self) -> Self {
        Self { delivery: Delivery::Rendezvous, ..self }
    }
}

impl From<u16> for Envelope<'_> {
    #[inline]
    fn from(id: u16) -> Self {
        Self::new(id)
    }
}

/// Active messages.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// # let context = rucx::Context::new()?;
/// # let (alice, bob) = (context.worker()?, context.worker()?);
/// # let (to_bob, to_alice) = (alice.connect(bob.address()?)?, bob.connect(alice.address()?)?);
/// to_bob.send_active(rucx::Envelope::new(3).header(b"greeting").eager(), "hello").wait()?;
///
/// let message = bob.receive_active(3).wait()?;
/// assert_eq!((message.header(), message.data()), (&b"greeting"[..], Some(&b"hello"[..])));
/// # Ok::<(), rucx::Error>(())
/// ```
impl Endpoint {
    /// Sends an active message. It ends when the buffer is free and the data has left this process.
    #[inline]
    pub fn send_active<'a, B: SendBuffer>(
        &'a self,
        envelope: impl Into<Envelope<'a>>,
        data: B,
    ) -> Request<'a, B> {
        Request::new(&self.worker, OpArgs::SendActive(self.id, envelope.into()), data)
    }

    /// Like [`try_send`](Self::try_send), for an active message. The header counts towards the limit, and the
    /// data is always sent eagerly.
    #[inline]
    pub fn try_send_active<'a>(&self, envelope: impl Into<Envelope<'a>>, data: &[u8]) -> Result<()> {
        let Envelope { id, header, reply, .. } = envelope.into();
        Self::check_try_limit(header.len() + data.len())?;
        self.worker.try_with(|state| state.engine.try_send_active(self.id, id, header, reply, data))
    }
}

/// Active messages.
///
/// A message waits until its id has a handler or someone receives it. Waiting messages count towards
/// `MAX_UNEXPECTED`, past which senders are held back.
impl Worker {
    /// Takes the next active message with this `id`, which should have no handler.
    pub fn receive_active(&self, id: u16) -> Next<'_, ActiveMessage<'_>> {
        let query = Query::Active(id, |state, worker, id| {
            Ok(state.handlers.pop(&mut state.engine, id).map(|message| ActiveMessage::new(worker, message)))
        });
        Next::new(&self.inner, query)
    }

    /// Calls `handler` for each active message with this `id`, in place of any earlier handler.
    ///
    /// It runs inside whichever call makes progress, for one message at a time and in order. It may use the
    /// worker and its endpoints freely, and may even block. Other handlers then run inside that call, up to 32
    /// deep on one thread. It is dropped with the worker, so one that owns a
    /// [`SharedWorker`](crate::SharedWorker) must be [removed](Self::remove_handler).
    pub fn set_handler(&self, id: u16, handler: impl FnMut(ActiveMessage<'_>) + Send + 'static) {
        self.replace_handler(id, Some(Box::new(handler)));
    }

    /// Removes the handler of `id`, so that its messages wait again.
    pub fn remove_handler(&self, id: u16) {
        self.replace_handler(id, None);
    }

    fn replace_handler(&self, id: u16, function: Option<HandlerFn>) {
        // The old handler is dropped with the lock released.
        let _old = self.inner.with(|state| {
            let old = state.handlers.replace(id, function);
            if state.handlers.has_ready() {
                // Messages were waiting for the handler, and no event will wake a sleeper for them.
                self.inner.signal().raise();
            }
            old
        });
    }
}

/// An active message that has come. Dropping it discards whatever data is still with the sender.
pub struct ActiveMessage<'a> {
    id: u16,
    /// The length of data that did not come along.
    remote_length: Option<usize>,
    reply_to: Option<ManuallyDrop<Endpoint>>,
    resources: MessageResources<'a>,
}

impl<'a> ActiveMessage<'a> {
    #[inline]
    #[expect(unsafe_code, reason = "shows an endpoint without cloning its `Arc`")]
    pub(crate) fn new(worker: &'a Arc<WorkerInner>, message: raw::ActiveMessage) -> Self {
        let raw::ActiveMessage { id, reply, block, remote } = message;
        let remote_length = remote.as_ref().map(raw::RendezvousHandle::len);
        let mut resources = MessageResources::new(worker, Some(block), remote.map(Payload::Coming));
        resources.reply = reply;
        let reply_to = reply.map(|id| {
            // SAFETY: this copy of the `Arc` is never dropped, and is only ever borrowed from the message,
            // whose `resources` keeps the worker alive.
            let worker = unsafe { std::ptr::read(worker) };
            ManuallyDrop::new(Endpoint { worker, id })
        });
        Self { id, remote_length, reply_to, resources }
    }

    /// The id that it was sent to.
    pub fn id(&self) -> u16 {
        self.id
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.resources.block.as_ref().map_or(&[], raw::Block::header)
    }

    /// The number of bytes of data.
    #[inline]
    pub fn len(&self) -> usize {
        self.remote_length.unwrap_or(self.resources.bytes().len())
    }

    /// Whether there is no data.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The data, if it came along. It stays with the sender when it is large or this worker is short of room,
    /// unless it was sent [eagerly](Envelope::eager).
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        self.remote_length.is_none().then(|| self.resources.bytes())
    }

    /// Receives the data into `buffer`, wherever it is. Data that is with the sender can be received once.
    pub fn receive<B: ReceiveBuffer>(&mut self, buffer: B) -> Request<'_, Received<B>> {
        let MessageResources { worker, block, payload, .. } = &mut self.resources;
        let args = match self.remote_length {
            Some(_) => OpArgs::Fetch { payload, tag: 0 },
            None => OpArgs::Copy(block.as_deref().unwrap_or_default()),
        };
        Request::new(worker, args, buffer)
    }

    /// The endpoint that leads back to the sender, if it [asked for a reply](Envelope::reply). Clone it to
    /// keep it.
    #[inline]
    pub fn reply_to(&self) -> Option<&Endpoint> {
        self.reply_to.as_deref()
    }

    /// Discards the message. If its data is still with the sender, the send fails with
    /// [`Rejected`](crate::ErrorKind::Rejected) and this [code](crate::Error::code).
    pub fn reject(mut self, code: u8) {
        if let Some(payload) = self.resources.payload.take() {
            self.resources.worker.with(|state| state.engine.discard(payload, Some(code)));
        }
    }

    /// The same message, borrowing nothing, so that a handler can keep it. Its bytes are not copied.
    pub fn into_owned(self) -> ActiveMessage<'static> {
        let Self { id, remote_length, reply_to, resources } = self;
        ActiveMessage { id, remote_length, reply_to, resources: resources.into_owned() }
    }
}

impl_debug!(ActiveMessage<'_>, |this| id: this.id, length: this.len());
