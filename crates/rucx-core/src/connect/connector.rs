//! A worker's side of the service thread: everything that it asks to have done there.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::address::Identity;
use super::dial::Dial;
use super::handshake::HandshakeParams;
use super::mailbox::{ControlEvent, Key, LinkKey, Mailbox};
use super::{
    Address, Client, ConnectionRequest, ContextRuntime, ContextShared, ListenerId, Listening, Path, Task,
    clock,
};
use crate::config::FOREVER;
use crate::transport::Doorbell;
use crate::{Error, Result};

/// This side of one connection, as a task of the service thread holds it.
#[derive(Clone)]
pub(crate) struct LocalSide {
    pub context: Arc<ContextShared>,
    pub mailbox: Arc<Mailbox>,
    pub failover: bool,
    /// One of the two programs has asked for failure detection.
    pub watched: bool,
}

/// What an endpoint's program has asked for.
#[derive(Clone, Copy, Default)]
pub(crate) struct ErrorHandling {
    pub watched: bool,
    pub failover: bool,
}

impl LocalSide {
    pub fn connect_timeout(&self) -> Duration {
        self.limit("CONNECT_TIMEOUT", self.context.config.connect_timeout)
    }

    pub fn peer_timeout(&self) -> Duration {
        self.limit("PEER_TIMEOUT", self.context.config.peer_timeout)
    }

    /// A job that has asked for no failure detection, as MPI's, must outlast whatever plain TCP does.
    fn limit(&self, setting: &str, value: Duration) -> Duration {
        if self.is_patient() && !self.context.config.is_set(setting) { FOREVER } else { value }
    }

    /// A neighbour that is silent is only stopped, since a dead one's socket refuses.
    pub fn limit_on_this_host(&self, timeout: Duration) -> Duration {
        if self.is_patient() { FOREVER } else { timeout }
    }

    fn is_patient(&self) -> bool {
        !self.watched && !self.failover
    }

    /// The silence after which a link ends. Failover leaves most of `PEER_TIMEOUT` for finding another.
    pub fn link_timeout(&self, peer_timeout: Duration) -> Duration {
        if self.failover { peer_timeout / 4 } else { peer_timeout }
    }

    /// Adds what the peer's program has asked for.
    pub(super) fn join(&mut self, theirs: &HandshakeParams) {
        self.failover |= theirs.has(HandshakeParams::FAILOVER);
        self.watched |= theirs.has(HandshakeParams::WATCHED);
    }
}

/// Ends a worker's sleep, from any thread.
#[derive(Clone)]
pub struct Signal(Arc<Doorbell>);

impl Signal {
    /// Wakes the worker, or keeps it from its next sleep.
    pub fn raise(&self) {
        self.0.signal();
    }
}

pub(crate) struct Connector {
    pub mailbox: Arc<Mailbox>,
    address: Option<Address>,
    alarm: Option<(Instant, Task)>,
    runtime: Arc<ContextRuntime>,
}

impl Connector {
    pub fn new(runtime: &Arc<ContextRuntime>) -> Result<Self> {
        let ContextShared { config, regions, .. } = &*runtime.shared;
        let mailbox = Arc::new(Mailbox::new(Doorbell::new(config.transports.shm.then_some(&**regions))?)?);
        Ok(Self { mailbox, address: None, alarm: None, runtime: runtime.clone() })
    }

    pub fn doorbell(&self) -> &Arc<Doorbell> {
        &self.mailbox.doorbell
    }

    pub fn signal(&self) -> Signal {
        Signal(self.doorbell().clone())
    }

    pub fn side(&self, ErrorHandling { watched, failover }: ErrorHandling) -> LocalSide {
        LocalSide { context: self.runtime.shared.clone(), mailbox: self.mailbox.clone(), failover, watched }
    }

    /// Starts what must run on the service thread before this worker has a peer.
    fn prepare(&self) -> Result<()> {
        let runtime = &self.runtime;
        runtime.hold_liveness_futex(&self.mailbox)?;
        if !runtime.service.is_inherited() {
            runtime.inquiries.get_or_init(|| runtime.listen_for_inquiries());
            runtime.shared.workers.lock().entry(self.mailbox.worker).or_insert_with(|| self.mailbox.clone());
        }
        Ok(())
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Result<Task> {
        self.prepare()?;
        self.runtime.service.spawn(task)
    }

    /// The worker's address. Only from the first call on does it accept connections.
    pub fn address(&mut self) -> Result<Address> {
        if let Some(address) = &self.address {
            return Ok(address.clone());
        }
        self.prepare()?;
        let (context, Mailbox { worker, token, .. }) = (&self.runtime.shared, &*self.mailbox);
        let host = context.refresh_host();
        let mut sections = context.acceptors.lock().update(&self.runtime)?;
        // The context may have its Unix socket although this worker could not make its shared memory.
        sections.shm.take_if(|_| self.doorbell().shared.is_none());
        sections.process = context.process.encode(Address::room_beside(&sections).saturating_sub(3));
        context.mailboxes.lock().insert(*worker, self.mailbox.clone());
        let identity = Identity { worker: *worker, context: context.id(), token: *token, host };
        Ok(self.address.insert(Address::new(identity, sections)).clone())
    }

    /// Dials a connection's first link.
    pub fn open(&self, address: &Address, key: Key, handling: ErrorHandling) -> Result<Task> {
        self.spawn(Dial::new(self.side(handling), address, key.first_link()).open())
    }

    /// Dials rails from the lane of `first` on, beside the paths `in_use`, of which the main one comes first.
    pub fn add_rails(
        &self,
        address: &Address,
        first: LinkKey,
        handling: ErrorHandling,
        mut in_use: Vec<Path>,
    ) -> Result<Task> {
        let (dial, is_after_loss) = (Dial::new(self.side(handling), address, first), first.lane > 1);
        match in_use[0].port {
            Some(_) => self.spawn(dial.add_rdma_rails(in_use.swap_remove(0))),
            None => self.spawn(dial.add_tcp_rails(in_use, is_after_loss)),
        }
    }

    /// Dials a link in place of one that was `lost` with `cause`.
    pub fn replace(&self, address: &Address, id: LinkKey, lost: Option<Path>, cause: Error) -> Result<Task> {
        let local = self.side(ErrorHandling { watched: true, failover: true });
        self.spawn(Dial::new(local, address, id).replace(lost, cause))
    }

    pub fn request(&self, client: Client, handling: ErrorHandling) -> Result<Task> {
        self.spawn(client.run(self.side(handling)))
    }

    pub fn listen(&self, id: ListenerId, at: SocketAddr) -> Result<Listening> {
        self.prepare()?;
        Listening::start(&self.runtime, self.mailbox.clone(), id, at)
    }

    pub fn accept(&mut self, request: ConnectionRequest, handling: ErrorHandling) -> Result<Task> {
        let address = self.address()?;
        self.spawn(request.accept(self.side(handling), &address))
    }

    /// The `delay` does not run while the process is stopped.
    pub fn post_after(&self, delay: Duration, event: ControlEvent) -> Result<Task> {
        self.post_when(clock::sleep(delay), event)
    }

    fn post_when(
        &self,
        time: impl Future<Output = ()> + Send + 'static,
        event: ControlEvent,
    ) -> Result<Task> {
        let mailbox = self.mailbox.clone();
        self.spawn(async move {
            time.await;
            mailbox.post(event);
        })
    }

    /// Has [`ControlEvent::Alarm`] posted at `time`, unless one is due before.
    pub fn set_alarm(&mut self, time: Instant) {
        if self.alarm.as_ref().is_none_or(|(set, _)| time < *set) {
            let task = self
                .post_when(async move { tokio::time::sleep_until(time.into()).await }, ControlEvent::Alarm);
            let task = task.inspect_err(|error| tracing::warn!("deadlines will not be kept: {error}"));
            self.alarm = task.ok().map(|task| (time, task));
        }
    }

    pub fn clear_alarm(&mut self) {
        self.alarm = None;
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        // In a forked child the service thread may have held these locks.
        if !self.runtime.service.is_inherited() {
            self.runtime.shared.mailboxes.lock().remove(&self.mailbox.worker);
            self.runtime.shared.workers.lock().remove(&self.mailbox.worker);
            self.mailbox.close();
        }
    }
}
