//! Listeners, by which clients find a worker at a socket address.

use std::collections::VecDeque;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use rucx_core::ListenerId;

use crate::next::Query;
use crate::progress::{State, WorkerInner};
use crate::{Endpoint, Error, ErrorKind, Next, Result, Worker};

/// Listening.
impl Worker {
    /// Listens at the first of these socket addresses that works. Port 0 picks a free port.
    pub fn listen(&self, at: impl ToSocketAddrs) -> Result<Listener> {
        let invalid = |why: &dyn fmt::Display| {
            let text = format!("cannot listen: {why}; give `host:port`, like `0.0.0.0:0`");
            Error::new(ErrorKind::InvalidAddress, text)
        };
        let mut failure = invalid(&"the name has no address");
        for address in at.to_socket_addrs().map_err(|error| invalid(&error))? {
            let listening = self.inner.try_with(|state| {
                let (id, address) = state.engine.listen(address)?;
                state.requests.insert(id, VecDeque::new());
                Ok(Listener { worker: self.inner.clone(), id, address })
            });
            match listening {
                Ok(listener) => return Ok(listener),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

/// A socket address that clients can [connect](Worker::connect) to.
///
/// Dropping it frees the port at once, and rejects the clients that wait. Accepted endpoints go on.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// let context = rucx::Context::new()?;
/// let (server, client) = (context.worker()?, context.worker()?);
///
/// let listener = server.listen("127.0.0.1:0")?;
/// let to_server = client.connect(listener.local_address())?;
/// let to_client = listener.accept().wait()?;
///
/// to_client.send(1, "welcome").wait()?;
/// assert_eq!(&*to_server.receive_message(1).wait()?, b"welcome");
/// # Ok::<(), rucx::Error>(())
/// ```
pub struct Listener {
    worker: Arc<WorkerInner>,
    id: ListenerId,
    address: SocketAddr,
}

impl Listener {
    /// Where it listens, with the port that was picked.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Accepts the next client, on the listener's own worker.
    pub fn accept(&self) -> Next<'_, Endpoint> {
        let query = Query::Listener(self.id, |state, worker, id| {
            let Some(request) = take_request(state, worker, id)? else { return Ok(None) };
            let id = state.engine.accept(request.0, Default::default())?;
            Ok(Some(Endpoint::new(&mut state.engine, worker, id)))
        });
        Next::new(&self.worker, query)
    }

    /// Takes the next client's request, for you to reject, or to [accept](Worker::accept) on any worker.
    pub fn request(&self) -> Next<'_, ConnectionRequest> {
        Next::new(&self.worker, Query::Listener(self.id, take_request))
    }
}

fn take_request(
    state: &mut State,
    _: &Arc<WorkerInner>,
    id: ListenerId,
) -> Result<Option<ConnectionRequest>> {
    Ok(state.requests.get_mut(&id).and_then(VecDeque::pop_front).map(ConnectionRequest))
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.worker.with(|state| {
            state.engine.stop_listening(self.id);
            state.requests.remove(&self.id);
        });
    }
}

impl_debug!(Listener, |this| address: this.address);

/// A client that waits to be [accepted](Worker::accept), by any worker. Dropping this rejects it.
pub struct ConnectionRequest(pub(crate) rucx_core::ConnectionRequest);

impl ConnectionRequest {
    /// The socket address that the client comes from.
    pub fn remote(&self) -> SocketAddr {
        self.0.remote()
    }

    /// The socket address that the client dialled.
    pub fn local(&self) -> SocketAddr {
        self.0.local()
    }

    /// The number that the client [gave itself](crate::EndpointOptions::client_id), if it gave one.
    pub fn client_id(&self) -> Option<u64> {
        self.0.client_id()
    }

    /// Turns the client down. It fails with [`ErrorKind::Rejected`].
    pub fn reject(self) {}
}

impl_debug!(ConnectionRequest, |this| remote: this.remote(), client_id: this.client_id());
