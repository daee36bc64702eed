//! Endpoints: how they are made, what they tell, and how they end.
//!
//! The engine's user data of an endpoint counts its handles, and notes whether they have taken over an active
//! message's reference to it.

use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;

use rucx_core::{self as raw, EndpointId, EndpointInfo, Engine, Started};

use crate::next::Query;
use crate::operation::OpArgs;
use crate::progress::{State, WorkerInner};
use crate::{Address, ConnectionRequest, Counters, Error, ErrorKind, Next, Path, Request, Result, Worker};

/// The lowest bit of the user data.
const HOLDS_REFERENCE: u64 = 1;
/// The unit of the count above it.
const HANDLE: u64 = 2;

/// Where to [connect](Worker::connect): a worker's [`Address`], a listener's [`SocketAddr`], or a string with
/// either of them or `host:port`.
#[derive(Clone, Debug)]
pub struct Destination(Unparsed);

#[derive(Clone, Debug)]
enum Unparsed {
    Worker(Address),
    Text(String),
}

impl Destination {
    fn parse(self) -> Result<raw::Destination> {
        let text = match self.0 {
            Unparsed::Worker(address) => return Ok(raw::Destination::Worker(address)),
            Unparsed::Text(text) => text,
        };
        if let Ok(socket) = text.parse() {
            return Ok(raw::Destination::Socket(socket));
        }
        if text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok()) {
            return Ok(raw::Destination::Host(text));
        }
        let address =
            text.parse().map_err(|error: Error| error.about("neither `host:port` nor a worker's address"));
        address.map(raw::Destination::Worker)
    }
}

macro_rules! destination_from {
    ($($source:ty => $variant:ident($convert:expr),)*) => {$(
        impl From<$source> for Destination {
            fn from(source: $source) -> Self {
                Self(Unparsed::$variant($convert(&source)))
            }
        }
    )*};
}

destination_from! {
    Address => Worker(Address::clone),
    &Address => Worker(Address::clone),
    SocketAddr => Text(SocketAddr::to_string),
    String => Text(String::clone),
    &String => Text(String::clone),
    &str => Text(str::to_owned),
}

/// What [`Worker::connect_with`] and [`Worker::accept_with`] make an endpoint with.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EndpointOptions(raw::EndpointOptions);

impl EndpointOptions {
    /// The options that [`Worker::connect`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to survive the loss of a link, where there are several, with nothing lost, repeated or reordered.
    pub fn failover(self, failover: bool) -> Self {
        Self(raw::EndpointOptions { failover, ..self.0 })
    }

    /// A number for the listener to see in the [`ConnectionRequest`].
    pub fn client_id(self, id: u64) -> Self {
        Self(raw::EndpointOptions { client_id: Some(id), ..self.0 })
    }

    /// The socket address to dial a listener from.
    pub fn local_address(self, address: SocketAddr) -> Self {
        Self(raw::EndpointOptions { local: Some(address), ..self.0 })
    }
}

/// Connecting.
impl Worker {
    /// Makes an endpoint to a worker or a listener.
    ///
    /// This never blocks, not even to resolve a name. The endpoint can be used at once; if the peer cannot be
    /// reached, its operations fail. [`Endpoint::connected`] tells which.
    ///
    /// Two workers that connect to each other's address get the two ends of one connection.
    pub fn connect(&self, to: impl Into<Destination>) -> Result<Endpoint> {
        self.connect_with(to, EndpointOptions::new())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(&self, to: impl Into<Destination>, options: EndpointOptions) -> Result<Endpoint> {
        let to = to.into().parse()?;
        self.make_endpoint(|engine| engine.connect(to, options.0))
    }

    /// Accepts a client of any worker's [`Listener`](crate::Listener).
    pub fn accept(&self, request: ConnectionRequest) -> Result<Endpoint> {
        self.accept_with(request, EndpointOptions::new())
    }

    /// Like [`accept`](Self::accept), with options.
    pub fn accept_with(&self, request: ConnectionRequest, options: EndpointOptions) -> Result<Endpoint> {
        self.make_endpoint(|engine| engine.accept(request.0, options.0))
    }

    fn make_endpoint(&self, make: impl FnOnce(&mut Engine) -> Result<EndpointId>) -> Result<Endpoint> {
        self.inner
            .try_with(|State { engine, .. }| make(engine).map(|id| Endpoint::new(engine, &self.inner, id)))
    }
}

/// A connection to one peer.
///
/// Clones are handles of the same connection, and any thread may use them. Dropping the last one
/// [closes](Self::close) it in the background, as the worker makes progress, unless this side neither connected
/// nor accepted it.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// let context = rucx::Context::new()?;
/// let (alice, bob) = (context.worker()?, context.worker()?);
///
/// let to_bob = alice.connect(bob.address()?)?;
/// to_bob.send(1, "goodbye").wait()?;
/// // Once this has succeeded, the process may exit.
/// to_bob.close().wait()?;
///
/// assert_eq!(&*bob.receive_message(1).wait()?, b"goodbye");
/// # Ok::<(), rucx::Error>(())
/// ```
pub struct Endpoint {
    pub(crate) worker: Arc<WorkerInner>,
    pub(crate) id: EndpointId,
}

impl Endpoint {
    /// The most bytes that [`try_send`](Self::try_send) and the other `try_` methods take.
    pub const TRY_LIMIT: usize = raw::INLINE_LIMIT;

    pub(crate) fn new(engine: &mut Engine, worker: &Arc<WorkerInner>, id: EndpointId) -> Self {
        count_handle(engine, id);
        Self { worker: worker.clone(), id }
    }

    /// A handle of an endpoint, unless that is closed.
    pub(crate) fn if_open(worker: &Arc<WorkerInner>, id: EndpointId) -> Option<Self> {
        worker.with(|State { engine, .. }| engine.user_data(id).map(|_| Self::new(engine, worker, id)))?
    }

    /// Waits until there is a path to the peer, or fails with the reason why there is none.
    pub fn connected(&self) -> Next<'_, ()> {
        let query = Query::Endpoint(self.id, |state, _, id| {
            let info = state.engine.endpoint_info(id)?;
            match info.failure {
                // A peer can only close what was connected.
                Some(error) if error.kind() == ErrorKind::PeerClosed => Ok(Some(())),
                Some(error) => Err(error),
                None => Ok(info.connected.then_some(())),
            }
        });
        Next::new(&self.worker, query)
    }

    /// Waits until the connection ends: with `Ok` if either side closed it, and otherwise with its failure.
    pub fn closed(&self) -> Next<'_, ()> {
        let query = Query::Endpoint(self.id, |state, _, id| {
            let Err(error) = state.engine.check_arrivals(id) else { return Ok(None) };
            state.catch_up();
            match error.kind() {
                ErrorKind::Closed | ErrorKind::PeerClosed => Ok(Some(())),
                _ => Err(error),
            }
        });
        Next::new(&self.worker, query)
    }

    /// Why the endpoint can no longer send, if it cannot. Operations that ended before that are finished by now.
    pub fn failure(&self) -> Option<Error> {
        self.worker.try_with(|state| state.engine.check(self.id).inspect_err(|_| state.catch_up())).err()
    }

    /// Ends when earlier sends have left this process, and earlier accesses have taken effect. It
    /// fails if one of them has since the last flush, or if the peer has gone.
    #[inline]
    pub fn flush(&self) -> Request<'_, ()> {
        Request::new(&self.worker, OpArgs::Flush(self.id), ())
    }

    /// Sends what has been started, then closes the endpoint, for every clone. It succeeds once the peer's host
    /// has every byte, so the peer can still receive all that was sent. It fails if anything was lost.
    ///
    /// It waits for a peer that has no room for a message, or has not received a synchronous one, for as long as
    /// that peer lives. Bound it with a timeout, after which it goes on in the background, or with [`abort`](Self::abort).
    ///
    /// A connection through a listener closes as a whole. One made from a worker's address closes in this
    /// direction only: the peer can go on sending to this worker.
    pub fn close(&self) -> Request<'_, ()> {
        Request::new(&self.worker, OpArgs::Close(self.id), ())
    }

    /// Ends the connection now, for every clone. Its operations end with [`ErrorKind::Cancelled`], also a close.
    pub fn abort(&self) {
        self.worker.with(|state| state.abort(self.id));
        self.worker.run_notifications();
    }

    /// The paths in use, and those that were passed over with the reason for each. Once closed, there are none.
    pub fn paths(&self) -> Vec<Path> {
        self.info().map(|info| info.paths).unwrap_or_default()
    }

    /// What has gone through the endpoint. It fails once this side has closed it.
    pub fn counters(&self) -> Result<Counters> {
        self.info().map(|info| info.counters)
    }

    /// This side's socket address, if the endpoint was made through a listener and is open.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.info().ok()?.local
    }

    /// The peer's socket address, if the endpoint was made through a listener and is open.
    pub fn remote_address(&self) -> Option<SocketAddr> {
        self.info().ok()?.remote
    }

    fn info(&self) -> Result<EndpointInfo> {
        self.worker.try_with(|state| state.engine.endpoint_info(self.id))
    }

    /// A message over the limit would block for ever, so it gets another error than `WouldBlock`.
    #[inline]
    pub(crate) fn check_try_limit(length: usize) -> Result<()> {
        #[cold]
        fn too_long(length: usize) -> Error {
            let limit = Endpoint::TRY_LIMIT;
            let text =
                format!("{length} bytes cannot be sent at once; over {limit}, use the method without `try_`");
            Error::new(ErrorKind::InvalidInput, text)
        }
        if length > Self::TRY_LIMIT { Err(too_long(length)) } else { Ok(()) }
    }
}

fn count_handle(engine: &mut Engine, id: EndpointId) {
    if let Some(count) = engine.user_data(id) {
        engine.set_user_data(id, count + HANDLE);
    }
}

/// Drops a message's reference to its reply endpoint, or passes it on to the handles that were cloned from it.
#[inline]
pub(crate) fn release_reply_endpoint(engine: &mut Engine, id: EndpointId) {
    match engine.user_data(id) {
        Some(count) if count >= HANDLE && count & HOLDS_REFERENCE == 0 => {
            engine.set_user_data(id, count | HOLDS_REFERENCE)
        }
        _ => engine.return_endpoint(id),
    }
}

impl Clone for Endpoint {
    fn clone(&self) -> Self {
        self.worker.with(|state| count_handle(&mut state.engine, self.id));
        Self { worker: self.worker.clone(), id: self.id }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.worker.with(|state| {
            // An endpoint that has been closed has no count.
            let Some(count) = state.engine.user_data(self.id) else { return };
            if count >= 2 * HANDLE {
                return state.engine.set_user_data(self.id, count - HANDLE);
            }
            state.engine.set_user_data(self.id, 0);
            if count & HOLDS_REFERENCE != 0 {
                state.engine.return_endpoint(self.id);
            }
            // Closing posts the delayed receives, which have their slots already, so the token stays free.
            let token = state.completions.next_token();
            if state.engine.is_owned(self.id) && matches!(state.close(self.id, token), Ok(Started::Pending)) {
                state.completions.insert(None);
                state.completions.detach(token);
            }
        });
        self.worker.run_notifications();
    }
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && Arc::ptr_eq(&self.worker, &other.worker)
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}

impl_debug!(Endpoint, |this| id: this.id);
