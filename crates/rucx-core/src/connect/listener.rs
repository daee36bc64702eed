//! Connections through a listener, on both sides.
//!
//! The client's own socket can carry everything, so NAT and a single open port work. The server's answer
//! holds its worker's address, by which the client looks for a better path before any message is sent.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rustix::net::Shutdown;
use socket2::SockRef;

use super::answer::turn_away;
use super::handshake::{Answer, Handshake, Hello, Record, purpose, section, verdict};
use super::mailbox::{ControlEvent, Key, Linked, Mailbox};
use super::rdma::{self, Seeker};
use super::routes::{self, Failures, Route};
use super::terms::{Candidate, HandshakeParams};
use super::{Address, ContextShared, Destination, Dial, Service, Task, ports, watch};
use crate::codec::push_section;
use crate::sys::fork::Descriptor;
use crate::sys::spawn_without_signals;
use crate::{Error, ErrorKind, Result};

slotmap::new_key_type! {
    /// Names a listener of one worker. It is never reused.
    pub struct ListenerId;
}

/// A listening socket. Dropping it frees the port at once.
pub(crate) struct Listening {
    socket: Arc<Descriptor>,
    pub address: SocketAddr,
    _task: Task,
}

impl Listening {
    pub(super) fn start(
        site: &Arc<ContextShared>,
        service: &Service,
        mailbox: &Arc<Mailbox>,
        id: ListenerId,
        at: SocketAddr,
    ) -> Result<Self> {
        let socket = Arc::new(ports::listen(&at.into()).map_err(|error| error.about(at))?);
        let address =
            SockRef::from(&*socket).local_addr().ok().and_then(|address| address.as_socket()).unwrap_or(at);
        let (mailbox, own_site) = (mailbox.clone(), site.clone());
        let hear = move |shake, hello| std::future::ready(hear(&own_site, &mailbox, id, shake, &hello));
        Ok(Self { _task: service.spawn(ports::admit(site.clone(), socket.clone(), hear))?, socket, address })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&*self.socket, Shutdown::Both);
    }
}

fn secret(site: &ContextShared) -> &[u8] {
    site.config.secret.as_deref().unwrap_or_default().as_bytes()
}

fn hear(
    site: &ContextShared,
    mailbox: &Mailbox,
    id: ListenerId,
    mut shake: Handshake,
    record: &Record<Hello>,
) -> Result<()> {
    let hello = record.fields;
    let (purpose::KNOCK, Some(local), Some(remote)) =
        (hello.purpose, shake.channel.local(), shake.channel.remote())
    else {
        return turn_away(shake, verdict::UNKNOWN, "it took the listener for a worker");
    };
    shake.trust(secret(site));
    if !shake.is_proven(record) {
        return turn_away(shake, verdict::DENIED, "it does not have the listener's secret");
    }
    shake.say(verdict::HEARD)?;
    mailbox.post(ControlEvent::Request(
        id,
        Box::new(ConnectionRequest { shake: Some(shake), hello, local, remote }),
    ));
    Ok(())
}

/// A client that waits to be accepted, by any worker. Dropping this rejects it.
pub struct ConnectionRequest {
    shake: Option<Handshake>,
    hello: Hello,
    local: SocketAddr,
    remote: SocketAddr,
}

impl ConnectionRequest {
    /// The socket address that the client comes from.
    pub fn remote(&self) -> SocketAddr {
        self.remote
    }

    /// The socket address that the client dialled.
    pub fn local(&self) -> SocketAddr {
        self.local
    }

    /// The number that the client gave itself, if it gave one.
    pub fn client_id(&self) -> Option<u64> {
        (self.hello.has_client_id != 0).then_some(self.hello.target.get())
    }

    /// Turns the client down. It fails with [`ErrorKind::Rejected`].
    pub fn reject(self) {}

    pub(crate) fn key(&self) -> Key {
        Key::Solo { id: self.hello.number.get(), mine: false }
    }

    /// Tells the client at once, and returns the task that waits for its choice of path.
    pub(super) fn accept(
        mut self,
        site: Arc<ContextShared>,
        mailbox: Arc<Mailbox>,
        address: &Address,
        failover: bool,
    ) -> impl Future<Output = ()> + use<> {
        let (key, theirs, failover) =
            (self.key(), self.hello.terms, failover || self.hello.terms.wants_failover());
        let usable = site.objection_to_tcp(&site.device_of(self.local.ip())).is_none();
        let answer = Answer {
            verdict: verdict::READY,
            terms: HandshakeParams::new(&site, &mailbox, failover).carrying_messages(usable),
        };
        let mut sections = Vec::new();
        push_section(&mut sections, section::ADDRESS, address.as_bytes());
        mailbox.settle(key);
        let shake = self.shake.take().ok_or_else(crate::transport::peer_lost);
        let shake = shake.and_then(|mut shake| shake.send(&answer, &sections).map(|()| shake));
        async move {
            let timeout = site.config.connect_timeout.saturating_mul(2);
            let choice = async {
                let mut shake = shake?;
                let (answer, wired) =
                    Seeker { site: &site, mailbox: &mailbox, failover }.consider(&mut shake, &theirs).await?;
                match answer {
                    Answer { verdict: verdict::CHOSEN, .. } if usable || wired.is_some() => {
                        Ok((shake, wired))
                    }
                    // The chosen link comes by itself, and the worker then ends this task.
                    Answer { verdict: verdict::TAKEN, .. } => std::future::pending().await,
                    answer => Err(answer.out_of_place()),
                }
            };
            mailbox.post(
                match tokio::time::timeout(timeout, choice)
                    .await
                    .unwrap_or_else(|_| Err(routes::no_answer(timeout)))
                {
                    Ok((shake, wired)) => ControlEvent::Linked(Box::new(
                        Candidate::remote(&site, shake.channel, wired, theirs, failover).into_lane(key, 0, 1),
                    )),
                    Err(error) => {
                        ControlEvent::Failed { key, lane: 0, generation: 1, error, tried: Vec::new() }
                    }
                },
            );
        }
    }
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        if let Some(shake) = self.shake.take() {
            shake.refuse(verdict::REJECTED);
        }
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionRequest").field("remote", &self.remote).finish_non_exhaustive()
    }
}

/// A client's call at a listener.
pub(crate) struct Knock {
    pub to: Destination,
    pub from: Option<SocketAddr>,
    pub id: u64,
    pub client_id: Option<u64>,
    pub failover: bool,
}

/// The addresses of `host:port`. The resolver blocks, so it gets a thread.
async fn look_up(name: &str) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = name.parse() {
        return Ok(vec![address]);
    }
    let (name, (sender, addresses)) = (name.to_owned(), tokio::sync::oneshot::channel());
    spawn_without_signals("rucx-resolver", move || {
        _ = sender.send(name.to_socket_addrs().map(Vec::from_iter))
    })?;
    addresses.await.map_err(io::Error::other)?
}

impl Knock {
    pub(super) async fn run(self, site: Arc<ContextShared>, mailbox: Arc<Mailbox>) {
        let (key, mut failures) = (Key::Solo { id: self.id, mine: true }, Failures::default());
        if let Err(error) = self.connect(&site, &mailbox, key, &mut failures).await {
            mailbox.post(ControlEvent::Failed {
                key,
                lane: 0,
                generation: 1,
                error,
                tried: failures.paths(),
            });
        }
    }

    async fn resolve(&self, timeout: Duration) -> Result<Vec<Route>> {
        let addresses = match &self.to {
            Destination::Socket(address) => vec![*address],
            Destination::Host(name) => {
                let unknown = |error| {
                    Error::new(ErrorKind::InvalidAddress, format!("cannot resolve the name: {error}"))
                };
                routes::within(timeout, async { look_up(name).await.map_err(unknown) }).await?
            }
            Destination::Worker(_) => Vec::new(),
        };
        Ok(addresses.into_iter().map(|to| Route { to, from: self.from, device: String::new() }).collect())
    }

    async fn connect(
        &self,
        site: &Arc<ContextShared>,
        mailbox: &Arc<Mailbox>,
        key: Key,
        failures: &mut Failures,
    ) -> Result<()> {
        let timeout = site.config.connect_timeout;
        let routes = self.resolve(timeout).await?;
        // Only one of a name's addresses may get the request, so the race ends with the greeting.
        let greet = |route: Route| async move { Handshake::greet(route.connect().await?, true).await };
        let mut shake =
            routes::race(routes, timeout, failures, greet).await.ok_or_else(|| failures.sum_up())?;
        shake.trust(secret(site));
        let hello = Hello {
            purpose: purpose::KNOCK,
            solo: 1,
            has_client_id: self.client_id.is_some().into(),
            target: self.client_id.unwrap_or(0).into(),
            number: self.id.into(),
            terms: HandshakeParams::new(site, mailbox, self.failover),
            ..Hello::default()
        };
        routes::within(timeout, async { shake.send(&hello, &[]).and(shake.answer().await) }).await?;
        let (local, remote) = (shake.channel.local(), shake.channel.remote());
        mailbox.post(ControlEvent::Heard { key, local, remote });

        // The server's program may take as long as it likes, while its kernel answers.
        watch::keep_alive(&shake.channel.socket, site.config.peer_timeout, Duration::MAX);
        let acceptance = shake.answer().await?;
        let theirs = acceptance.fields.terms;
        let address = Address::from_bytes(
            acceptance.section(section::ADDRESS).ok_or_else(|| acceptance.fields.out_of_place())?,
        )?;
        let objection =
            site.objection_to_tcp(&local.map(|local| site.device_of(local.ip())).unwrap_or_default());
        let objection = objection
            .or((!theirs.carries_messages()).then_some("the peer's TLS or NET_DEVICES setting rules it out"));

        let (site, mailbox, failover) = (site.clone(), mailbox.clone(), theirs.wants_failover());
        let dial = Dial {
            numbering: mailbox.numbering(key),
            site,
            mailbox,
            address,
            key,
            failover,
            purpose: purpose::JOIN,
            lane: 0,
            generation: 1,
            watched: true,
        };
        dial.mailbox.settle(key);
        let (mut answered, mut wired) = (dial.find_neighbour(timeout, failures).await, None);
        if answered.is_none() {
            let seeker = Seeker { site: &dial.site, mailbox: &dial.mailbox, failover };
            let pairs = rdma::plan(&dial.site, &dial.address);
            wired =
                Box::pin(seeker.propose(&mut shake, &pairs, objection.is_none(), timeout, failures)).await?;
        }
        let objection = objection.filter(|_| wired.is_none());
        if answered.is_none() && objection.is_some() {
            answered = Box::pin(dial.find_remote(timeout, failures)).await;
        }
        if let Some(answered) = answered {
            let _ = shake.say(verdict::TAKEN);
            return dial.take(answered, failures)?.map_or(Ok(()), |_| Err(acceptance.fields.out_of_place()));
        }
        if let Some(objection) = objection {
            shake.refuse(verdict::UNWANTED);
            failures.0.insert(
                0,
                (
                    super::Path::tcp(String::new(), local, remote),
                    Error::new(ErrorKind::Unreachable, objection),
                ),
            );
            return Err(failures.sum_up());
        }
        rdma::conclude(&mut shake, verdict::CHOSEN, wired.is_some())?;
        let linked =
            Candidate::remote(&dial.site, shake.channel, wired, theirs, failover).into_lane(key, 0, 1);
        dial.mailbox.post(ControlEvent::Linked(Box::new(Linked {
            dialled: Some(dial.address),
            tried: failures.paths(),
            ..linked
        })));
        Ok(())
    }
}
