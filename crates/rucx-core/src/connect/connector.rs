//! A worker's side of the service thread: everything that it asks to have done there.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::address::Identity;
use super::dial::Dial;
use super::mailbox::{ControlEvent, Key, LinkKey, Mailbox};
use super::registry::Acceptors;
use super::{
    Address, Client, ConnectionRequest, ContextRuntime, ContextShared, ListenerId, Listening, Path, Task,
};
use crate::transport::Doorbell;
use crate::{Error, Result};

/// This side of one connection, as a task of the service thread holds it.
#[derive(Clone)]
pub(crate) struct LocalSide {
    pub context: Arc<ContextShared>,
    pub mailbox: Arc<Mailbox>,
    pub failover: bool,
}

impl LocalSide {
    /// The silence after which a link ends. Failover leaves most of `PEER_TIMEOUT` for finding another.
    pub fn link_timeout(&self, peer_timeout: Duration) -> Duration {
        if self.failover { peer_timeout / 4 } else { peer_timeout }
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

    pub fn side(&self, failover: bool) -> LocalSide {
        LocalSide { context: self.runtime.shared.clone(), mailbox: self.mailbox.clone(), failover }
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Result<Task> {
        self.runtime.hold_liveness_futex(&self.mailbox)?;
        self.runtime.service.spawn(task)
    }

    /// The worker's address. Only from the first call on does it accept connections.
    pub fn address(&mut self) -> Result<Address> {
        if let Some(address) = &self.address {
            return Ok(address.clone());
        }
        self.runtime.hold_liveness_futex(&self.mailbox)?;
        let (context, Mailbox { worker, token, .. }) = (&self.runtime.shared, &*self.mailbox);
        let mut sections = match &mut *context.acceptors.lock() {
            Some(acceptors) => acceptors.sections.clone(),
            none => none.insert(Acceptors::start(&self.runtime)?).sections.clone(),
        };
        // The context may have its Unix socket although this worker could not make its shared memory.
        sections.shm &= self.doorbell().file.is_some();
        context.mailboxes.lock().insert(*worker, self.mailbox.clone());
        let identity = Identity { worker: *worker, context: context.id(), token: *token, host: context.host };
        Ok(self.address.insert(Address::new(identity, sections)).clone())
    }

    /// Dials a connection's first link. Unless `watched`, a same-host peer that is stopped gets unlimited time.
    pub fn open(&self, address: &Address, key: Key, failover: bool, watched: bool) -> Result<Task> {
        self.spawn(Dial::new(self.side(failover), address, key.first_link()).open(watched))
    }

    pub fn add_rails(&self, address: &Address, key: Key, failover: bool, main: Path) -> Result<Task> {
        self.spawn(Dial::new(self.side(failover), address, key.first_link()).add_rails(main))
    }

    /// Dials a link in place of one that was `lost` with `cause`.
    pub fn replace(&self, address: &Address, id: LinkKey, lost: Option<Path>, cause: Error) -> Result<Task> {
        self.spawn(Dial::new(self.side(true), address, id).replace(lost, cause))
    }

    pub fn request(&self, client: Client, failover: bool) -> Result<Task> {
        self.spawn(client.run(self.side(failover)))
    }

    pub fn listen(&self, id: ListenerId, at: SocketAddr) -> Result<Listening> {
        Listening::start(&self.runtime, self.mailbox.clone(), id, at)
    }

    pub fn accept(&mut self, request: ConnectionRequest, failover: bool) -> Result<Task> {
        let address = self.address()?;
        self.spawn(request.accept(self.side(failover), &address))
    }

    pub fn post_after(&self, delay: Duration, event: ControlEvent) -> Result<Task> {
        let mailbox = self.mailbox.clone();
        self.spawn(async move {
            tokio::time::sleep(delay).await;
            mailbox.post(event);
        })
    }

    /// Has [`ControlEvent::Alarm`] posted at `time`, unless one is due before.
    pub fn set_alarm(&mut self, time: Instant) {
        if self.alarm.as_ref().is_none_or(|(set, _)| time < *set) {
            let task = self.post_after(time.saturating_duration_since(Instant::now()), ControlEvent::Alarm);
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
            self.mailbox.close();
        }
    }
}
