//! Endpoints: how they are made, what they tell, and how they end.
//!
//! The engine's user data of an endpoint counts its handles, and notes whether they hold a loan of it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;

use super::command::Command;
use super::core::Core;
use super::next::Look;
use super::{Next, Request, Worker};
use crate::{Address, ConnectionRequest, Counters, Error, ErrorKind, Path, Result};
use rucx_core::{self as raw, EndpointId, EndpointInfo, Engine, Started};

const HOLDS_LOAN: u64 = 1;
const HANDLE: u64 = 2;

/// Where to [connect](Worker::connect): a worker's [`Address`], a listener's [`SocketAddr`], or a string with
/// either of them or `host:port`.
#[derive(Clone, Debug)]
pub struct Destination(Written);

#[derive(Clone, Debug)]
enum Written {
    Worker(Address),
    Text(String),
}

impl Destination {
    fn parse(self) -> Result<raw::Destination> {
        let text = match self.0 {
            Written::Worker(address) => return Ok(raw::Destination::Worker(address)),
            Written::Text(text) => text,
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

impl From<Address> for Destination {
    fn from(address: Address) -> Self {
        Self(Written::Worker(address))
    }
}

impl From<&Address> for Destination {
    fn from(address: &Address) -> Self {
        address.clone().into()
    }
}

impl From<SocketAddr> for Destination {
    fn from(socket: SocketAddr) -> Self {
        socket.to_string().into()
    }
}

impl From<String> for Destination {
    fn from(text: String) -> Self {
        Self(Written::Text(text))
    }
}

impl From<&String> for Destination {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl From<&str> for Destination {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

/// What [`Worker::connect_with`] and [`Worker::accept_with`] make an endpoint with.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EndpointOptions {
    failover: bool,
    client_id: Option<u64>,
    local: Option<SocketAddr>,
}

impl EndpointOptions {
    /// The options that [`Worker::connect`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to survive the loss of a link, where there are several, with nothing lost, repeated or reordered.
    pub fn failover(self, failover: bool) -> Self {
        Self { failover, ..self }
    }

    /// A number for the listener to see in the [`ConnectionRequest`].
    pub fn client_id(self, id: u64) -> Self {
        Self { client_id: Some(id), ..self }
    }

    /// The socket address to dial a listener from.
    pub fn local_address(self, address: SocketAddr) -> Self {
        Self { local: Some(address), ..self }
    }

    pub(super) fn into_raw(self) -> raw::EndpointOptions {
        let Self { failover, client_id, local } = self;
        raw::EndpointOptions { failover, client_id, local, ..Default::default() }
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
        self.core.try_with(|state| {
            let id = state.engine.connect(to, options.into_raw())?;
            Ok(Endpoint::new(&mut state.engine, &self.core, id))
        })
    }

    /// Accepts a client of any worker's [`Listener`](crate::Listener).
    pub fn accept(&self, request: ConnectionRequest) -> Result<Endpoint> {
        self.accept_with(request, EndpointOptions::new())
    }

    /// Like [`accept`](Self::accept), with options.
    pub fn accept_with(&self, request: ConnectionRequest, options: EndpointOptions) -> Result<Endpoint> {
        self.core.try_with(|state| {
            let id = state.engine.accept(request, options.into_raw())?;
            Ok(Endpoint::new(&mut state.engine, &self.core, id))
        })
    }
}

/// A connection to one peer.
///
/// Clones are handles of the same connection, and any thread may use them. Dropping the last one
/// [closes](Self::close) it in the background, as the worker makes progress, unless this side neither connected
/// nor accepted it.
pub struct Endpoint {
    pub(super) core: Arc<Core>,
    pub(super) id: EndpointId,
}

impl Endpoint {
    /// The most bytes that [`try_send`](Self::try_send) and its kin take.
    pub const TRY_LIMIT: usize = raw::INLINE_LIMIT;

    pub(super) fn new(engine: &mut Engine, core: &Arc<Core>, id: EndpointId) -> Self {
        count_handle(engine, id);
        Self { core: core.clone(), id }
    }

    /// Waits until there is a path to the peer, or fails with the reason why there is none.
    pub fn connected(&self) -> Next<'_, ()> {
        let look = Look::Endpoint(self.id, |state, _, id| {
            let info = state.engine.endpoint_info(id)?;
            match info.failure {
                // A peer can only close what was connected.
                Some(error) if error.kind() == ErrorKind::PeerClosed => Ok(Some(())),
                Some(error) => Err(error),
                None => Ok(info.connected.then_some(())),
            }
        });
        Next::new(&self.core, look)
    }

    /// Waits until the connection ends: with `Ok` if either side closed it, and otherwise with its failure.
    pub fn closed(&self) -> Next<'_, ()> {
        let look = Look::Endpoint(self.id, |state, _, id| match state.engine.check_arrivals(id) {
            Ok(()) => Ok(None),
            Err(error) if matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerClosed) => Ok(Some(())),
            Err(error) => Err(error),
        });
        Next::new(&self.core, look)
    }

    /// Why the endpoint can no longer send, if it cannot.
    pub fn failure(&self) -> Option<Error> {
        self.core.try_with(|state| state.engine.check(self.id)).err()
    }

    /// Ends when earlier sends have left this process, and earlier accesses have taken effect. It
    /// fails if one of them has since the last flush, or if the peer has gone.
    #[inline]
    pub fn flush(&self) -> Request<'_, ()> {
        Request::new(&self.core, Command::Flush(self.id), ())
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
        Request::new(&self.core, Command::Close(self.id), ())
    }

    /// Ends the connection now, for every clone. Its operations end with [`ErrorKind::Cancelled`], also a close.
    pub fn abort(&self) {
        self.core.tidy(|state| state.abort(self.id));
        self.core.do_chores();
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
        self.core.try_with(|state| state.engine.endpoint_info(self.id))
    }

    /// A message over the limit would block for ever, so it gets another error than `WouldBlock`.
    #[inline]
    pub(super) fn check_try_limit(length: usize) -> Result<()> {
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

/// Ends a message's loan of its reply endpoint, or passes it on to the handles that were cloned from it.
#[inline]
pub(super) fn return_loan(engine: &mut Engine, id: EndpointId) {
    match engine.user_data(id) {
        Some(count) if count >= HANDLE && count & HOLDS_LOAN == 0 => {
            engine.set_user_data(id, count | HOLDS_LOAN)
        }
        _ => engine.return_endpoint(id),
    }
}

impl Clone for Endpoint {
    fn clone(&self) -> Self {
        self.core.tidy(|state| count_handle(&mut state.engine, self.id));
        Self { core: self.core.clone(), id: self.id }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.core.tidy(|state| {
            let Some(count) = state.engine.user_data(self.id) else { return };
            if count >= 2 * HANDLE {
                return state.engine.set_user_data(self.id, count - HANDLE);
            }
            state.engine.set_user_data(self.id, 0);
            if count & HOLDS_LOAN != 0 {
                state.engine.return_endpoint(self.id);
            }
            let token = state.records.next_token();
            if state.engine.is_owned(self.id) && matches!(state.close(self.id, token), Ok(Started::Pending)) {
                state.records.open(None);
                state.records.adopt(token, Box::new(()));
            }
        });
        self.core.do_chores();
    }
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && Arc::ptr_eq(&self.core, &other.core)
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("id", &self.id).finish_non_exhaustive()
    }
}
