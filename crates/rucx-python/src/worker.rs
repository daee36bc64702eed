//! A worker behind its lock, and the two ways to drive it: turns of an event loop, and blocked threads.
//!
//! No thread waits for the GIL while it has the lock, so waiting for the lock with the GIL cannot deadlock.

use std::collections::{BTreeMap, VecDeque};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use rucx_core::completion::{Binding, SharedEngine};
use rucx_core::{Config, Destination, ErrorKind};

use crate::connection::{Connection, Listener};
use crate::errors::{Result, failure};
use crate::operation::{Operation, Task};
use crate::release::deferring;
use crate::report;
use crate::state::{Peer, Stage, State};

/// The longest that a turn keeps its event loop waiting. It is also the interval at which threads swap the GIL.
const LONGEST_TURN: Duration = Duration::from_millis(5);

/// The settings: those of the environment, and over them those that the program gives.
#[pyclass(frozen, module = "rucx._native")]
pub struct Context(pub rucx_core::Context);

fn config(settings: BTreeMap<String, String>) -> Result<Config> {
    Ok(settings.iter().try_fold(Config::from_env()?, |config, (name, value)| config.with(name, value))?)
}

#[pymethods]
impl Context {
    #[new]
    fn new(settings: BTreeMap<String, String>) -> Result<Self> {
        let config = config(settings)?;
        config.init_logging()?;
        Ok(Self(rucx_core::Context::with_config(config)?))
    }

    fn may_use_gpus(&self) -> bool {
        self.0.may_use_gpus()
    }

    fn encrypts_tcp(&self) -> bool {
        self.0.config().encrypts_under_secret()
    }

    fn may_use_rdma(&self) -> bool {
        self.0.resources().iter().any(|(transport, _)| ["rc", "ud"].contains(transport))
    }

    #[staticmethod]
    fn encrypts_under_secret(settings: BTreeMap<String, String>) -> Result<bool> {
        Ok(config(settings)?.encrypts_under_secret())
    }

    #[staticmethod]
    fn check(settings: BTreeMap<String, String>) -> Result<()> {
        config(settings).map(drop)
    }
}

pub struct Shared {
    pub engine: SharedEngine<State>,
}

impl Shared {
    /// Runs `body` with the lock held. It fails in a forked child.
    pub fn with<R>(&self, py: Python<'_>, body: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        deferring(py, || self.locked(body))
    }

    /// Like [`Shared::with`], for what a forked child may skip.
    pub fn unless_forked<R>(&self, py: Python<'_>, body: impl FnOnce(&mut State) -> R) {
        drop(self.with(py, |state| Ok(body(state))));
    }

    /// Like [`Shared::with`]. If the work is `long`, other Python threads run meanwhile.
    pub fn with_gil_unless<R: Send>(
        &self,
        py: Python<'_>,
        long: bool,
        body: impl FnOnce(&mut State) -> Result<R> + Send,
    ) -> Result<R> {
        deferring(py, || if long { py.detach(|| self.locked(body)) } else { self.locked(body) })
    }

    fn locked<R>(&self, body: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        let result = self.engine.with(|state| {
            let result = body(state);
            state.notify();
            // The engine knows nothing of the futures that are now due, so it would not wake the event loop.
            if !state.woken.is_empty() && std::mem::take(&mut state.armed) {
                self.engine.signal().raise();
            }
            result
        });
        result
            .ok_or_else(|| failure(ErrorKind::Closed, "this connection belongs to the process that forked"))?
    }
}

#[pyclass(frozen, module = "rucx._native")]
pub struct Worker(Arc<Shared>);

#[pymethods]
impl Worker {
    #[new]
    fn new(context: &Context) -> Result<Self> {
        let engine = SharedEngine::new(&context.0, State::new)?;
        // The first turn arms the descriptor.
        engine.signal().raise();
        Ok(Self(Arc::new(Shared { engine })))
    }

    /// The descriptor that is readable whenever a turn is due.
    fn fileno(&self) -> RawFd {
        self.0.engine.as_fd().as_raw_fd()
    }

    /// Does what can be done, and returns the wakers of the operations to poll again.
    fn turn<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let long = self.0.with(py, |state| Ok(!state.bulk.is_empty()))?;
        let woken = self.0.with_gil_unless(py, long, |state| {
            let began = Instant::now();
            while state.progress() && state.woken.is_empty() && began.elapsed() < LONGEST_TURN {}
            // The first try may only consume the signal. While futures are due both fail: their tasks come first.
            if !(state.arm() || state.arm()) {
                self.0.engine.signal().raise();
            }
            Ok(std::mem::take(&mut state.woken))
        })?;
        PyList::new(py, woken.iter().map(|waker| waker.bind(py)))
    }

    fn connect(&self, py: Python<'_>, host: &str, port: u16) -> Result<Connection> {
        let to = match host.parse() {
            Ok(ip) => Destination::Socket(SocketAddr::new(ip, port)),
            Err(_) => Destination::Host(format!("{host}:{port}")),
        };
        let id = self.0.with(py, |state| {
            let id = state.engine.connect(to, Default::default())?;
            state.peers.insert(id, Peer::default());
            Ok(id)
        })?;
        Ok(Connection::new(&self.0, id))
    }

    fn address(&self, py: Python<'_>) -> Result<String> {
        self.0.with(py, |state| {
            state.engine.watch_opened();
            Ok(state.engine.address()?.to_string())
        })
    }

    fn connect_to_worker(&self, py: Python<'_>, address: &str) -> Result<Connection> {
        let without_port = |error| {
            failure(
                ErrorKind::InvalidInput,
                format!("give a host and a port, or a worker's address: {error}"),
            )
        };
        let to = Destination::Worker(address.parse().map_err(without_port)?);
        let id = self.0.with(py, |state| {
            let id = state.engine.connect(to, Default::default())?;
            // The peer may have come first, and have sent messages too.
            state.opened.retain(|&own| own != id);
            let peer = state.peers.entry(id).or_default();
            peer.is_by_address = true;
            if state.engine.endpoint_info(id)?.connected {
                peer.stage = Stage::Connected;
            }
            Ok(id)
        })?;
        Ok(Connection::new(&self.0, id))
    }

    fn accept(&self) -> Operation {
        Operation::new(&self.0, Task::AcceptOpened)
    }

    /// Ends when the links have written what blocking sends have left with them.
    fn flush_bursts(&self, py: Python<'_>) -> Operation {
        let mut tokens = Vec::new();
        self.0.unless_forked(py, |state| {
            if std::mem::take(&mut state.burst.has_buffered) {
                tokens.push(state.start(None, |engine, _, token| engine.flush_all(token)));
            }
        });
        Operation::new(&self.0, Task::Finish(tokens))
    }

    fn listen(&self, py: Python<'_>, host: &str, port: u16) -> Result<Listener> {
        // As with Python's sockets.
        let host = if host.is_empty() { "0.0.0.0" } else { host };
        let unknown = |why: &dyn std::fmt::Display| {
            failure(ErrorKind::InvalidAddress, format!("cannot listen at {host}: {why}"))
        };
        let found = py.detach(|| (host, port).to_socket_addrs()).map_err(|error| unknown(&error))?;
        // A name with both kinds of address gets IPv4, which more clients can reach.
        let address = found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| unknown(&"it has no address"))?;
        let (id, address) = self.0.with(py, |state| {
            let (id, address) = state.engine.listen(address)?;
            state.clients.insert(id, VecDeque::new());
            Ok((id, address))
        })?;
        Ok(Listener::new(&self.0, id, address))
    }

    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (counters, unread) = self.0.with(py, |state| {
            Ok((state.engine.counters(), state.peers.values().map(|peer| peer.inbox.len()).sum()))
        })?;
        let report = report::counters(py, &counters, unread)?;
        report.set_item("unread_bytes", counters.unexpected_bytes)?;
        Ok(report)
    }
}
