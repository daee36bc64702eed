//! A worker's side of the service thread: everything that it asks to have done there.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::address::Identity;
use super::handshake::purpose;
use super::mailbox::{ControlEvent, Key, Mailbox};
use super::ports::Ports;
use super::routes::Leads;
use super::{
    Address, ConnectionRequest, ContextRuntime, Dial, Knock, ListenerId, Listening, Path, Task, neighbour,
    rdma, routes,
};
use crate::sys::{random, random_id};
use crate::transport::Doorbell;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Connector {
    pub mailbox: Arc<Mailbox>,
    address: Option<Address>,
    /// The context's liveness futex is known to be held.
    is_futex_held: bool,
    alarm: Option<(Instant, Task)>,
    runtime: Arc<ContextRuntime>,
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

impl Connector {
    pub fn new(runtime: &Arc<ContextRuntime>) -> Result<Self> {
        let shared = &runtime.shared;
        let doorbell = Doorbell::new(shared.config.transports.shm.then_some(&*shared.regions))?;
        let mailbox = Arc::new(Mailbox::new(random_id()?, random()?, doorbell));
        Ok(Self { mailbox, address: None, is_futex_held: false, alarm: None, runtime: runtime.clone() })
    }

    pub fn doorbell(&self) -> &Arc<Doorbell> {
        &self.mailbox.doorbell
    }

    pub fn signal(&self) -> Signal {
        Signal(self.doorbell().clone())
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) -> Result<Task> {
        self.hold_liveness_futex()?;
        self.runtime.service.spawn(task)
    }

    fn hold_liveness_futex(&mut self) -> Result<()> {
        if !self.is_futex_held && self.doorbell().file.is_some() && !self.runtime.service.is_inherited() {
            self.runtime.hold_liveness_futex()?;
            self.is_futex_held = true;
        }
        Ok(())
    }

    pub fn address(&mut self) -> Result<Address> {
        if let Some(address) = &self.address {
            return Ok(address.clone());
        }
        self.hold_liveness_futex()?;
        let (site, Mailbox { worker, token, .. }) = (&self.runtime.shared, &*self.mailbox);
        let mut ways = match &mut *site.ports.lock() {
            Some(ports) => ports.ways.clone(),
            ports => ports.insert(Ports::open(site, &self.runtime.service)?).ways.clone(),
        };
        ways.neighbours &= self.doorbell().file.is_some();
        site.mailboxes.lock().insert(*worker, self.mailbox.clone());
        let identity = Identity { worker: *worker, context: site.id(), token: *token, host: site.host };
        Ok(self.address.insert(Address::new(identity, ways)).clone())
    }

    /// Fails if the settings of the two sides leave no transport between them.
    pub fn check_reach(&self, address: &Address) -> Result<()> {
        let Some(objection) = neighbour::objection(&self.runtime.shared, &self.mailbox, address) else {
            return Ok(());
        };
        let has_rdma = self.runtime.shared.rdma().is_some();
        let tcp = match () {
            () if !rdma::plan(&self.runtime.shared, address).is_empty() => return Ok(()),
            () if !self.runtime.shared.config.transports.tcp => "TLS rules TCP out",
            () if address.ways().ips.is_empty() => {
                "the peer offers no TCP; see its TLS and NET_DEVICES settings"
            }
            () => return Ok(()),
        };
        let rdma = if has_rdma { "; it has no RDMA port that fits one of ours" } else { "" };
        Err(Error::new(
            ErrorKind::Unreachable,
            format!("{}: no path leads to it: {objection}; {tcp}{rdma}", address.name()),
        ))
    }

    /// The dial for a connection's first link.
    pub fn opening(&self, address: &Address, key: Key, failover: bool) -> Dial {
        Dial { purpose: purpose::OPEN, ..self.joining(address, key, failover, 0, 1) }
    }

    /// The dial for a later link.
    pub fn joining(&self, address: &Address, key: Key, failover: bool, lane: u8, generation: u32) -> Dial {
        let (site, mailbox, address) = (self.runtime.shared.clone(), self.mailbox.clone(), address.clone());
        let numbering = mailbox.numbering(key);
        Dial {
            site,
            mailbox,
            address,
            key,
            numbering,
            failover,
            purpose: purpose::JOIN,
            lane,
            generation,
            watched: true,
        }
    }

    pub fn knock(&mut self, knock: Knock) -> Result<Task> {
        self.spawn(knock.run(self.runtime.shared.clone(), self.mailbox.clone()))
    }

    pub fn listen(&self, id: ListenerId, at: SocketAddr) -> Result<Listening> {
        Listening::start(&self.runtime.shared, &self.runtime.service, &self.mailbox, id, at)
    }

    pub fn accept(&mut self, request: ConnectionRequest, failover: bool) -> Result<Task> {
        let address = self.address()?;
        self.spawn(request.accept(self.runtime.shared.clone(), self.mailbox.clone(), &address, failover))
    }

    pub fn post_after(&mut self, time: Duration, mail: ControlEvent) -> Result<Task> {
        let mailbox = self.mailbox.clone();
        self.spawn(async move {
            tokio::time::sleep(time).await;
            mailbox.post(mail);
        })
    }

    pub fn set_alarm(&mut self, time: Instant) {
        if self.alarm.as_ref().is_none_or(|(set, _)| time < *set) {
            let task = self.post_after(time.saturating_duration_since(Instant::now()), ControlEvent::Alarm);
            self.alarm = task
                .inspect_err(|error| tracing::warn!("deadlines will not be kept: {error}"))
                .ok()
                .map(|task| (time, task));
        }
    }

    pub fn note_alarm(&mut self) {
        self.alarm = None;
    }

    /// The paths that an address lists, each with the reason to give if it is not in use.
    pub fn alternatives(&self, address: &Address) -> Vec<Path> {
        const UNNEEDED: &str = "another path was better, or answered first";
        let site = &self.runtime.shared;
        let shm = Path::in_memory("shm")
            .passed_over(neighbour::objection(site, &self.mailbox, address).unwrap_or(UNNEEDED));
        let (routes, useless) = routes::plan(site, address).unwrap_or_default();
        [shm]
            .into_iter()
            .chain(rdma::plan(site, address).iter().map(|pair| pair.path().passed_over(UNNEEDED)))
            .chain(routes.iter().map(|route| {
                route.path().passed_over(site.objection_to_tcp(&route.device).unwrap_or(UNNEEDED))
            }))
            .chain(useless)
            .collect()
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        if !self.runtime.service.is_inherited() {
            self.runtime.shared.mailboxes.lock().remove(&self.mailbox.worker);
            self.mailbox.close();
        }
    }
}
