//! A worker behind its lock, and the two ways to drive it: turns of an event loop, and blocked threads.
//!
//! No thread waits for the GIL while it has the lock, so waiting for the lock with the GIL cannot deadlock.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use rucx_core::{Config, ErrorKind};
use rucx_core::{Destination, Engine, Signal};
use rustix_futex_sync::{Condvar, Mutex, MutexGuard};

use crate::connection::{Connection, Listener};
use crate::errors::{Result, failure};
use crate::release::deferring;
use crate::report;
use crate::state::{Peer, State};

/// How long a blocked thread spins before it sleeps: several times what a sleep and a wake-up cost.
const SPIN: Duration = Duration::from_micros(100);
/// The longest that a turn keeps its event loop waiting. It is also the interval at which threads swap the GIL.
const LONGEST_TURN: Duration = Duration::from_millis(5);

/// The settings, read from the environment.
#[pyclass(frozen, module = "rucx._native")]
pub struct Context(pub rucx_core::Context);

#[pymethods]
impl Context {
    #[new]
    fn new() -> Result<Self> {
        let config = Config::from_env()?;
        config.init_logging()?;
        Ok(Self(rucx_core::Context::with_config(config)?))
    }
}

pub struct Shared {
    /// `None` only in the destructor.
    state: Option<Mutex<State>>,
    /// Notified when the thread that slept on the descriptor has woken.
    awake: Condvar,
    descriptor: RawFd,
    signal: Signal,
    pub context: rucx_core::Context,
}

impl Shared {
    pub fn with<R>(&self, py: Python<'_>, body: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        deferring(py, || self.locked(body))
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
        let mut state = self.lock()?;
        let seen = state.lines.changes;
        let result = body(&mut state);
        self.announce(&mut state, seen);
        result
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        let inherited = || failure(ErrorKind::Closed, "this connection belongs to the process that forked");
        self.state.as_ref().filter(|_| !self.context.is_inherited()).map(Mutex::lock).ok_or_else(inherited)
    }

    /// Wakes whoever sleeps on the descriptor, if an operation has become due.
    fn announce(&self, state: &mut State, seen: u64) {
        let awaited = state.has_sleeper || !state.lines.woken.is_empty();
        if awaited && state.lines.changes != seen && std::mem::take(&mut state.armed) {
            self.signal.raise();
        }
    }

    /// Makes progress until some operation is due, a signal has come, or it is time. It spins, then sleeps.
    pub fn await_change(&self, py: Python<'_>, seen: u64, until: Instant) {
        let wait = || {
            let mut busy_at = Instant::now();
            while let Ok(mut state) = self.lock()
                && state.lines.changes == seen
            {
                let now = Instant::now();
                if state.has_sleeper {
                    drop(self.awake.wait_timeout(state, until - now));
                } else if state.progress() {
                    busy_at = now;
                } else if now - busy_at > SPIN && state.arm() {
                    state.has_sleeper = true;
                    let readable = MutexGuard::unlocked(&mut state, || self.sleep(until));
                    (state.has_sleeper, state.armed) = (false, false);
                    self.awake.notify_all();
                    if !readable {
                        return;
                    }
                }
                if now >= until {
                    return;
                }
            }
        };
        deferring(py, || py.detach(wait));
    }

    #[expect(unsafe_code, reason = "a system call")]
    fn sleep(&self, until: Instant) -> bool {
        let millis = until.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        let mut watched = libc::pollfd { fd: self.descriptor, events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one `pollfd`.
        unsafe { libc::poll(&mut watched, 1, millis as i32) > 0 }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            let _ = ManuallyDrop::new(self.state.take());
        }
    }
}

#[pyclass(frozen, module = "rucx._native")]
pub struct Worker(Arc<Shared>);

#[pymethods]
impl Worker {
    #[new]
    fn new(context: &Context) -> Result<Self> {
        let engine = Engine::new(&context.0, Default::default())?;
        let (descriptor, signal) = (engine.as_fd().as_raw_fd(), engine.signal());
        // The first turn arms the descriptor.
        signal.raise();
        let state = Some(Mutex::new(State::new(engine)));
        Ok(Self(Arc::new(Shared {
            state,
            awake: Condvar::new(),
            descriptor,
            signal,
            context: context.0.clone(),
        })))
    }

    /// The descriptor that is readable whenever a turn is due.
    fn fileno(&self) -> RawFd {
        self.0.descriptor
    }

    /// Does what can be done, and returns the wakers of the operations to poll again.
    fn turn<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let long = self.0.with(py, |state| Ok(state.transfers.has_bulk()))?;
        let woken = self.0.with_gil_unless(py, long, |state| {
            let began = Instant::now();
            while state.progress() && state.lines.woken.is_empty() && began.elapsed() < LONGEST_TURN {}
            // Tasks come first: the next turn, which follows them, will arm. Its first try only consumes the signal.
            if !state.lines.woken.is_empty() || !(state.arm() || state.arm()) {
                state.armed = false;
                self.0.signal.raise();
            }
            Ok(std::mem::take(&mut state.lines.woken))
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
            state.peers.0.insert(id, Peer::default());
            Ok(id)
        })?;
        Ok(Connection::new(&self.0, id))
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
            Ok((state.engine.counters(), state.peers.0.values().map(|peer| peer.inbox.len()).sum()))
        })?;
        let report = report::counters(py, &counters, unread)?;
        report.set_item("unread_bytes", counters.unexpected_bytes)?;
        Ok(report)
    }
}
