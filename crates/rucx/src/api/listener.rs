//! Listeners, by which clients find a worker at a socket address.

use std::collections::VecDeque;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use super::core::Core;
use super::next::Look;
use super::records::Topic;
use super::state::State;
use super::{Endpoint, EndpointOptions, Next, Worker};
use crate::{ConnectionRequest, Error, ErrorKind, Result};
use rucx_core::ListenerId;

/// Listening.
impl Worker {
    /// Listens at the first of these socket addresses that works. Port 0 picks a free port.
    pub fn listen(&self, at: impl ToSocketAddrs) -> Result<Listener> {
        let invalid = |why: &dyn fmt::Display| {
            Error::new(
                ErrorKind::InvalidAddress,
                format!("cannot listen: {why}; give `host:port`, like `0.0.0.0:0`"),
            )
        };
        let mut failure = invalid(&"the name has no address");
        for address in at.to_socket_addrs().map_err(|error| invalid(&error))? {
            let listening = self.core.try_with(|state| {
                let (id, address) = state.engine.listen(address)?;
                state.requests.insert(id, VecDeque::new());
                Ok(Listener { core: self.core.clone(), id, address })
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
pub struct Listener {
    core: Arc<Core>,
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
        let look = Look::Listener(self.id, |state, core, id| {
            let Some(request) = take_request(state, core, id)? else { return Ok(None) };
            let id = state.engine.accept(request, EndpointOptions::new().into_raw())?;
            Ok(Some(Endpoint::new(&mut state.engine, core, id)))
        });
        Next::new(&self.core, look)
    }

    /// Takes the next client's request, for you to reject, or to [accept](Worker::accept) on any worker.
    pub fn request(&self) -> Next<'_, ConnectionRequest> {
        Next::new(&self.core, Look::Listener(self.id, take_request))
    }
}

fn take_request(state: &mut State, _: &Arc<Core>, id: ListenerId) -> Result<Option<ConnectionRequest>> {
    Ok(state.requests.get_mut(&id).and_then(VecDeque::pop_front))
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.core.tidy(|state| {
            state.engine.stop_listening(self.id);
            state.requests.remove(&self.id);
            state.records.retire(Topic::Listener(self.id));
        });
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}
