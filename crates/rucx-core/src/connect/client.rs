//! The client's side of a connection through a listener.
//!
//! The client's own socket can carry everything, so NAT and a single open port work. The server's acceptance holds
//! its worker's address, by which the client looks for a better path before any message is sent.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::clock::{self, Stopwatch};
use super::dial::{Answered, Dial};
use super::handshake::{
    Answer, Channel, Handshake, HandshakeParams, Hello, Purpose, Record, Section, Verdict,
};
use super::mailbox::{ControlEvent, Key};
use super::race::{Failures, race, unreachable, within};
use super::registry::Choice;
use super::remote::Candidates;
use super::tcp::{self, Route};
use super::{Address, LocalSide, listener, verbs};
use crate::config::FOREVER;
use crate::sys::spawn_without_signals;
use crate::sys::tcp_state::keep_alive;
use crate::{Error, ErrorKind, Result};

/// How long a connection that works may be kept waiting for a faster one.
const DETOUR_TIMEOUT: Duration = Duration::from_millis(400);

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
        let addresses = match &self.to {
            Destination::Socket(address) => vec![*address],
            Destination::Host(name) => within(local.connect_timeout(), resolve(name)).await?,
            Destination::Worker(_) => Vec::new(),
        };
        let waiting_for = || format!("the server at {}: it is stopped, or cannot be reached", addresses[0]);
        let mut retries = 0..2;
        let mut handshake = loop {
            let watch = Stopwatch::start();
            let may_retry =
                || watch.was_paused() || (local.connect_timeout() == FOREVER && watch.was_held_up());
            match clock::logging(
                local.connect_timeout(),
                waiting_for,
                self.queue(local, &addresses, failures),
            )
            .await
            {
                // A server gives up on a caller that is stopped or cut off before it has said who it is.
                Err(error)
                    if error.kind() == ErrorKind::Refused && may_retry() && retries.next().is_some() =>
                {
                    failures.all.clear()
                }
                result => break result?,
            }
        };
        let (key, channel) = (self.key(), &handshake.channel);
        local.mailbox.post(ControlEvent::Queued { key, local: channel.local(), remote: channel.remote() });

        // The server's program may take as long as it likes, while its kernel answers.
        keep_alive(&channel.socket, local.peer_timeout(), FOREVER);
        let acceptance = handshake.receive_answer().await?;
        Ok((handshake, acceptance))
    }

    /// Gets the request into the listener's queue.
    async fn queue(
        &self,
        local: &LocalSide,
        addresses: &[SocketAddr],
        failures: &mut Failures,
    ) -> Result<Handshake> {
        let (context, timeout) = (&*local.context, local.connect_timeout());
        // Only one of a name's addresses may get the request, so the race ends with the greeting.
        let greet = |&to: &SocketAddr| {
            let route = Route { from: self.from, ..Route::new(to) };
            (route.path(), async move { route.greet(context, route.connect(context).await?, true).await })
        };
        let handshake = race(addresses.iter().map(greet).collect(), timeout, failures).await;
        let mut handshake = handshake.ok_or_else(|| failures.to_error())?;
        handshake.set_secret(listener::secret(context));
        let hello = Hello {
            purpose: Purpose::Request,
            is_solo: true,
            has_client_id: self.client_id.is_some(),
            target: self.client_id.unwrap_or(0).into(),
            number: self.id.into(),
            params: HandshakeParams::new(local),
            ..Hello::default()
        };
        let queued = async {
            handshake.send_hello(context, hello, &[]).await?;
            handshake.receive_answer().await
        };
        within(timeout, queued).await?;
        Ok(handshake)
    }

    /// Takes shared memory, RDMA, a faster route, the request's own socket, or if the settings exclude that, any route.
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
        let mut local = local.clone();
        local.join(&theirs);
        let (dial, timeout) =
            (Dial::new(local, &address, self.key().first_link()), context.config.connect_timeout);
        dial.local.mailbox.claim(self.key());

        let other = match dial.find_shm(dial.local.connect_timeout(), failures).await {
            Some(answered) => answered,
            None => {
                let pairs = verbs::plan(context, &address);
                let probe =
                    verbs::probe(&dial.local, &mut handshake, &pairs, exclusion.is_none(), timeout, failures);
                let choice = Box::pin(probe).await?;
                let (found, speed) = match (&choice, exclusion) {
                    (Choice::Tcp, Some(exclusion)) => {
                        let Some(answered) = Box::pin(dial.find_remote(timeout, failures)).await else {
                            let path = tcp::path("", handshake.channel.local(), handshake.channel.remote());
                            failures.all.insert(0, (path, unreachable(exclusion)));
                            let _ = handshake.refuse(Verdict::Excluded, exclusion);
                            return Err(failures.to_error());
                        };
                        (Some(answered), tcp::Speed::UNKNOWN)
                    }
                    // A program that names its own address, or that goes through a tunnel, has chosen its network.
                    (Choice::Tcp, None) if self.from.is_none() && handshake.channel.leaves_host() => {
                        Box::pin(find_faster(&dial, &handshake.channel, failures)).await
                    }
                    _ => (None, tcp::Speed::UNKNOWN),
                };
                let Some(answered) = found else {
                    verbs::end_probes(&mut handshake, Verdict::Chosen, &choice)?;
                    let linked =
                        dial.link(Answered { handshake, answer: acceptance, choice, speed }, failures)?;
                    dial.local.mailbox.post(ControlEvent::Linked { linked, opens: false });
                    return Ok(());
                };
                answered
            }
        };
        let _ = handshake.send_verdict(Verdict::Taken);
        dial.commit(other, failures)?.map_or(Ok(()), |_| Err(verdict.out_of_place()))
    }
}

/// Looks for a route that is faster than the request's own socket, whose speed it also returns.
async fn find_faster(dial: &Dial, own: &Channel, failures: &mut Failures) -> (Option<Answered>, tcp::Speed) {
    let context = &dial.local.context;
    let mut routes = tcp::plan(context, &dial.address).0;
    routes.retain(|route| Some(route.to.ip()) != own.remote().map(|remote| remote.ip()));
    if routes.is_empty() {
        return (None, tcp::Speed::UNKNOWN);
    }
    let speed = context.speed_of_socket(own, &dial.address);
    routes.retain(|route| route.speed.megabits() > speed.megabits() && !context.has_lately_failed(route));
    let candidates = Candidates { routes, pairs: Vec::new(), allows_tcp: true };
    let answered = clock::timeout(DETOUR_TIMEOUT, dial.race(&candidates, DETOUR_TIMEOUT, failures)).await;
    (answered.flatten(), speed)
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
