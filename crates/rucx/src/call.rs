//! Calls: a request and its reply, as two eager active messages that share a number.
//!
//! Both are eager, so a server never waits for a caller, and a reply that nobody wants is dropped as it comes.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rucx_core::{Buffer, EndpointId, WholeMessage};

use crate::next::{Query, Waiter};
use crate::progress::{CallHeader, REPLY_ID, State, WorkerInner};
use crate::runtime::coop::Yielder;
use crate::{
    ActiveMessage, Endpoint, Envelope, Error, ErrorKind, Message, Next, Operation, Result, SendBuffer, Worker,
};

/// Calls.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// # let context = rucx::Context::new()?;
/// # let (alice, bob) = (context.worker()?, context.worker()?);
/// # let (to_bob, to_alice) = (alice.connect(bob.address()?)?, bob.connect(alice.address()?)?);
/// let call = to_bob.call(1, "hello");
///
/// let request = bob.receive_call(1).wait()?;
/// let loud = request.data().to_ascii_uppercase();
/// request.reply(loud)?;
///
/// assert_eq!(&*call.timeout(std::time::Duration::from_secs(60)).wait()?, b"HELLO");
/// # Ok::<(), rucx::Error>(())
/// ```
impl Endpoint {
    /// The most bytes that a call's request or its reply can have.
    pub const CALL_LIMIT: usize = 1 << 30;

    /// Sends a request now, for the peer's [`receive_call`](Worker::receive_call) with this `id`. The result waits
    /// for the reply. Replies are active messages with the id `u16::MAX`, so a worker that makes calls must leave that free.
    pub fn call<B: SendBuffer + Send + 'static>(&self, id: u16, data: B) -> Call<'_, B> {
        let number =
            self.worker.with(|state| state.calls.begin(self.id, &mut state.engine)).unwrap_or_default();
        let header = CallHeader { number, is_refusal: false }.to_bytes();
        let request = self.send_active(Envelope::new(id).header(&header).reply().eager(), data).start();
        let (waiter, yielder) = Default::default();
        Call { endpoint: self, number, request: Some(request.into_owned()), waiter, yielder }
    }
}

/// A [call](Endpoint::call) that has begun. Await it or [`wait`](Self::wait) for it, to get the reply.
///
/// Dropping it gives up: a request that has not left is taken back, and the reply is discarded. It fails with
/// [`Rejected`](ErrorKind::Rejected) if the server drops the request without a reply.
#[must_use = "dropping a call gives it up"]
pub struct Call<'a, B: SendBuffer + Send + 'static> {
    endpoint: &'a Endpoint,
    number: u64,
    request: Option<Operation<'static, B>>,
    waiter: Waiter,
    yielder: Yielder,
}

impl<'a, B: SendBuffer + Send + 'static> Call<'a, B> {
    /// Gives up at `deadline`, with [`Overdue`](ErrorKind::Overdue): the server may still act on the request.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.waiter.set_deadline(&self.endpoint.worker, deadline);
        self
    }

    /// Sets the [deadline](Self::deadline) to `timeout` from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        match Instant::now().checked_add(timeout) {
            Some(deadline) => self.deadline(deadline),
            None => self,
        }
    }

    /// Blocks until the reply is there, making progress on the worker.
    pub fn wait(mut self) -> Result<Message<'a>> {
        self.endpoint.worker.block_on(|context| self.poll_reply(context))
    }

    fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Result<Message<'a>>> {
        if let Some(Poll::Ready((sent, _))) = self.request.as_mut().map(|send| send.poll_completion(context))
        {
            self.request = None;
            sent?;
        }
        let mut query = Query::Reply((self.endpoint.id, self.number), take_reply);
        self.waiter.poll(&self.endpoint.worker, &mut query, context).map_err(|error| match error.kind() {
            ErrorKind::DeadlineExceeded => {
                Error::new(ErrorKind::Overdue, "the deadline passed before the reply came")
            }
            _ => error,
        })
    }
}

fn take_reply<'a>(
    state: &mut State,
    worker: &'a Arc<WorkerInner>,
    (from, number): (EndpointId, u64),
) -> Result<Option<Message<'a>>> {
    let reply = state.calls.take_reply(from, number).transpose()?;
    Ok(reply.map(|block| Message::new(worker, WholeMessage { tag: 0, from, block })))
}

impl<'a, B: SendBuffer + Send + 'static> Future for Call<'a, B> {
    type Output = Result<Message<'a>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let mut yielder = std::mem::take(&mut this.yielder);
        let polled = yielder.poll(context, |context| this.poll_reply(context));
        this.yielder = yielder;
        polled
    }
}

impl<B: SendBuffer + Send + 'static> Drop for Call<'_, B> {
    fn drop(&mut self) {
        self.waiter.leave(&self.endpoint.worker);
        self.endpoint.worker.with(|state| state.calls.end(self.endpoint.id, self.number));
    }
}

impl_debug!(Call<'_, B> where [B: SendBuffer + Send + 'static], |this| endpoint: this.endpoint);

/// Serving calls.
impl Worker {
    /// Takes the next [call](Endpoint::call) with this `id`, which should have no handler.
    ///
    /// It passes over a caller while 8 MiB of replies wait to leave for it. That caller's requests count towards
    /// `MAX_UNEXPECTED` meanwhile, so the server's memory is bounded, and other callers are served.
    pub fn receive_call(&self, id: u16) -> Next<'_, IncomingCall<'_>> {
        let query = Query::Active(id, |State { calls, handlers, engine, .. }, worker, id| {
            let request = calls.next_request(id, handlers, engine);
            Ok(request.map(|(number, message)| IncomingCall {
                number,
                message: Some(ActiveMessage::new(worker, message)),
            }))
        });
        Next::new(&self.inner, query)
    }
}

/// The request of a [call](Endpoint::call). Dropping it without a [reply](Self::reply) fails the call.
pub struct IncomingCall<'a> {
    number: u64,
    /// Absent once it has been answered.
    message: Option<ActiveMessage<'a>>,
}

impl IncomingCall<'_> {
    /// The request's bytes.
    pub fn data(&self) -> &[u8] {
        self.message.as_ref().and_then(ActiveMessage::data).unwrap_or_default()
    }

    /// The endpoint that leads to the caller. Clone it to keep it.
    pub fn caller(&self) -> &Endpoint {
        self.message.as_ref().and_then(ActiveMessage::reply_to).expect("a request has a way back")
    }

    /// Sends the reply, which leaves as the worker makes progress. This never waits. Only an error that is known at
    /// once is reported, and a caller that has gone is none.
    pub fn reply<B: SendBuffer + Send + 'static>(mut self, data: B) -> Result<()> {
        self.answer(data, false)?;
        self.message = None;
        Ok(())
    }

    /// The same request, borrowing nothing, so that another task can reply.
    pub fn into_owned(mut self) -> IncomingCall<'static> {
        IncomingCall { number: self.number, message: self.message.take().map(ActiveMessage::into_owned) }
    }

    fn answer<B: SendBuffer + Send + 'static>(&self, data: B, is_refusal: bool) -> Result<()> {
        let (caller, header) = (self.caller(), CallHeader { number: self.number, is_refusal }.to_bytes());
        let reply = Reply { data, worker: Arc::downgrade(&caller.worker), caller: caller.id, length: None };
        let sent =
            caller.send_active(Envelope::new(REPLY_ID).header(&header).reply().eager(), reply).detach();
        if caller.failure().is_some() { Ok(()) } else { sent }
    }
}

impl Drop for IncomingCall<'_> {
    fn drop(&mut self) {
        if self.message.is_some() {
            let _ = self.answer(b"", true);
        }
    }
}

impl_debug!(IncomingCall<'_>, |this| length: this.data().len());

/// A reply's data, which counts against its caller from the start of the send until it is dropped.
struct Reply<B> {
    data: B,
    worker: Weak<WorkerInner>,
    caller: EndpointId,
    length: Option<usize>,
}

// SAFETY: as for the data.
#[expect(unsafe_code, reason = "passes the data's view on")]
unsafe impl<B: SendBuffer> SendBuffer for Reply<B> {
    const MAY_MOVE: bool = B::MAY_MOVE;

    unsafe fn as_raw(&mut self) -> Buffer {
        // SAFETY: the caller makes the same promise.
        let view = unsafe { self.data.as_raw() };
        self.length = Some(view.len());
        if let Some(worker) = self.worker.upgrade() {
            worker.with(|state| state.calls.add_reply(self.caller, view.len()));
        }
        view
    }
}

impl<B> Drop for Reply<B> {
    fn drop(&mut self) {
        let (Some(worker), Some(length)) = (self.worker.upgrade(), self.length) else { return };
        if worker.with(|state| state.calls.remove_reply(self.caller, length, &mut state.completions))
            == Some(true)
        {
            worker.run_notifications();
        }
    }
}
