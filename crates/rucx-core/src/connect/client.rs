//! The client's side of a connection through a listener.
//!
//! The client's own socket can carry everything, so NAT and a single open port work. The server's acceptance holds
//! its worker's address, by which the client looks for a better path before any message is sent.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::dial::{Answered, Dial};
use super::handshake::{Answer, Handshake, HandshakeParams, Hello, Purpose, Record, Section, Verdict};
use super::mailbox::{ControlEvent, Key};
use super::race::{Failures, race, unreachable, within};
use super::registry::Choice;
use super::tcp::{self, Route};
use super::{Address, LocalSide, listener, verbs};
use crate::sys::spawn_without_signals;
use crate::{Error, ErrorKind, Result};

/// Where an endpoint leads.
#[derive(Clone, Debug)]
pub enum Destination {
    /// To a worker.
    Worker(Address),
    /// To a listener.
    Socket(SocketAddr),
    /// To a listener at `host:port`.
    Host(String),
}

/// A connection request that is yet to be sent.
pub(crate) struct Client {
    pub to: Destination,
    pub from: Option<SocketAddr>,
    /// The id of the solo connection.
    pub id: u64,
    pub client_id: Option<u64>,
}

impl Client {
    pub fn key(&self) -> Key {
        Key::Solo { id: self.id, mine: true }
    }

    pub(super) async fn run(self, local: LocalSide) {
        let mut failures = Failures::default();
        let result = match self.request(&local, &mut failures).await {
            Ok((handshake, acceptance)) => {
                self.choose_path(&local, handshake, acceptance, &mut failures).await
            }
            Err(error) => Err(error),
        };
        if let Err(error) = result {
            local.mailbox.post(ControlEvent::Failed {
                id: self.key().first_link(),
                error,
                tried: failures.paths(),
            });
        }
    }

    /// Sends the request, and waits until the server's program has accepted it.
    async fn request(
        &self,
        local: &LocalSide,
        failures: &mut Failures,
    ) -> Result<(Handshake, Record<Answer>)> {
        let config = &local.context.config;
        let addresses = match &self.to {
            Destination::Socket(address) => vec![*address],
            Destination::Host(name) => within(config.connect_timeout, resolve(name)).await?,
            Destination::Worker(_) => Vec::new(),
        };
        // Only one of a name's addresses may get the request, so the race ends with the greeting.
        let greet = |to| {
            let route = Route { to, from: self.from, device: String::new() };
            (route.path(), async move { Handshake::greet(route.connect().await?, true).await })
        };
        let attempts = addresses.into_iter().map(greet).collect();
        let handshake = race(attempts, config.connect_timeout, failures).await;
        let mut handshake = handshake.ok_or_else(|| failures.to_error())?;
        handshake.set_secret(listener::secret(&local.context));
        let hello = Hello {
            purpose: Purpose::Request,
            is_solo: true,
            has_client_id: self.client_id.is_some(),
            target: self.client_id.unwrap_or(0).into(),
            number: self.id.into(),
            params: HandshakeParams::new(local),
            ..Hello::default()
        };
        let queued = async { handshake.send(hello, &[]).and(handshake.receive_answer().await) };
        within(config.connect_timeout, queued).await?;
        let (key, channel) = (self.key(), &handshake.channel);
        local.mailbox.post(ControlEvent::Queued { key, local: channel.local(), remote: channel.remote() });

        // The server's program may take as long as it likes, while its kernel answers.
        tcp::keep_alive(&channel.socket, config.peer_timeout, Duration::MAX);
        let acceptance = handshake.receive_answer().await?;
        Ok((handshake, acceptance))
    }

    /// Takes shared memory, RDMA, the request's own socket, or if the settings exclude that, another route.
    async fn choose_path(
        &self,
        local: &LocalSide,
        mut handshake: Handshake,
        acceptance: Record<Answer>,
        failures: &mut Failures,
    ) -> Result<()> {
        let (Answer { verdict, params: theirs }, context) = (acceptance.fields, &local.context);
        let address = acceptance.section(Section::Address).ok_or_else(|| verdict.out_of_place())?;
        let address = Address::from_bytes(address.0)?;
        let mut exclusion = context.tcp_exclusion(&context.device_of_socket(&handshake.channel));
        if !theirs.has(HandshakeParams::ALLOWS_TCP) {
            exclusion.get_or_insert("the peer's TLS or NET_DEVICES setting rules it out");
        }
        // The server's flag includes ours.
        let local = LocalSide { failover: theirs.has(HandshakeParams::FAILOVER), ..local.clone() };
        let (dial, timeout) =
            (Dial::new(local, &address, self.key().first_link()), context.config.connect_timeout);
        dial.local.mailbox.claim(self.key());

        let other = match dial.find_shm(timeout, failures).await {
            Some(answered) => answered,
            None => {
                let pairs = verbs::plan(context, &address);
                let probe =
                    verbs::probe(&dial.local, &mut handshake, &pairs, exclusion.is_none(), timeout, failures);
                let choice = Box::pin(probe).await?;
                let (Choice::Tcp, Some(exclusion)) = (&choice, exclusion) else {
                    verbs::end_probes(&mut handshake, Verdict::Chosen, &choice)?;
                    let linked = dial.link(Answered { handshake, answer: acceptance, choice }, failures)?;
                    dial.local.mailbox.post(ControlEvent::Linked { linked, opens: false });
                    return Ok(());
                };
                let Some(answered) = Box::pin(dial.find_remote(timeout, failures)).await else {
                    let path = tcp::path("", handshake.channel.local(), handshake.channel.remote());
                    failures.0.insert(0, (path, unreachable(exclusion)));
                    let _ = handshake.refuse(Verdict::Excluded, exclusion);
                    return Err(failures.to_error());
                };
                answered
            }
        };
        let _ = handshake.send_verdict(Verdict::Taken);
        dial.commit(other, failures)?.map_or(Ok(()), |_| Err(verdict.out_of_place()))
    }
}

/// The addresses of `host:port`. The resolver blocks, so it gets a thread.
async fn resolve(name: &str) -> Result<Vec<SocketAddr>> {
    if let Ok(address) = name.parse() {
        return Ok(vec![address]);
    }
    let failed = |error| Error::new(ErrorKind::InvalidAddress, format!("cannot resolve the name: {error}"));
    let (name, (sender, addresses)) = (name.to_owned(), tokio::sync::oneshot::channel());
    let look_up = move || _ = sender.send(name.to_socket_addrs().map(Vec::from_iter));
    spawn_without_signals("rucx-resolver", look_up).map_err(failed)?;
    addresses.await.map_err(io::Error::other).flatten().map_err(failed)
}
