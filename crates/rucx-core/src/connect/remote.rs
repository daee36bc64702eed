//! The dialler's search among network paths.
//!
//! Handshakes race over the TCP routes, and over UD where no route connects. Inside a handshake the RDMA paths are
//! probed, and its own socket becomes the link if none works.

use std::pin::pin;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tokio::sync::Mutex as AsyncMutex;

use super::clock::Stopwatch;
use super::dial::{Answered, Dial};
use super::handshake::{Handshake, Medium, Section, Verdict};
use super::race::{Failures, TcpPort, race, unreachable, within};
use super::registry::Choice;
use super::tcp::{self, Route};
use super::verbs::{self, PortPair};
use crate::{Error, ErrorKind, Result};

/// How long TCP gets to itself before handshakes over UD start too.
const TCP_HEAD_START: Duration = Duration::from_secs(1);

/// The paths that one race may use, best first.
pub(super) struct Candidates {
    pub routes: Vec<Route>,
    pub pairs: Vec<PortPair>,
    /// A route may become the link, and not only carry its handshake.
    pub allows_tcp: bool,
}

impl Candidates {
    /// All paths to the worker, and the routes that are not worth trying.
    pub fn new(Dial { local, address, .. }: &Dial) -> (Self, Failures) {
        let (routes, unusable) = tcp::plan(&local.context, address);
        (Self { routes, pairs: verbs::plan(&local.context, address), allows_tcp: true }, unusable)
    }
}

/// The probing of RDMA paths, at which the handshakes of one race take turns.
#[derive(Default)]
struct Probes {
    failures: Failures,
    /// One of them has reached the peer over TCP, and found no path.
    are_exhausted: bool,
}

/// What the handshakes of one race share.
struct Search<'a> {
    dial: &'a Dial,
    watch: Stopwatch,
    timeout: Duration,
    tcp_port: Mutex<TcpPort>,
    probes: AsyncMutex<Probes>,
    /// An answer that rules its link out, which is the result if no other is better.
    ruled_out: Mutex<Option<Answered>>,
}

impl Dial {
    pub async fn find_remote(&self, timeout: Duration, failures: &mut Failures) -> Option<Answered> {
        let (candidates, unusable) = Candidates::new(self);
        let answered = self.race(&candidates, timeout, failures).await;
        if answered.is_none() {
            failures.all.extend(unusable.all);
        }
        answered
    }

    pub async fn race(
        &self,
        all: &Candidates,
        timeout: Duration,
        failures: &mut Failures,
    ) -> Option<Answered> {
        let (tcp_port, probes, ruled_out) = Default::default();
        let search = Search { dial: self, watch: Stopwatch::start(), timeout, tcp_port, probes, ruled_out };
        let mut ud_failures = Failures::default();
        let answered = {
            let attempts =
                all.routes.iter().map(|route| (route.path(), search.over_tcp(route, all))).collect();
            let mut over_tcp = pin!(race(attempts, timeout, failures));
            let over_ud = search.race_ud(&all.pairs, &mut ud_failures);
            let early = tokio::time::timeout(TCP_HEAD_START.min(timeout / 4), &mut over_tcp).await;
            let is_open = *search.tcp_port.lock() == TcpPort::Open;
            match (early, is_open) {
                (Ok(None), false) => over_ud.await,
                (Ok(answered), _) => answered,
                (Err(_), true) => over_tcp.await,
                (Err(_), false) => tokio::select! {
                    Some(answered) = over_tcp => Some(answered),
                    Some(answered) = over_ud => Some(answered),
                    else => None,
                },
            }
        };
        failures.all.splice(..0, search.probes.into_inner().failures.all);
        failures.all.extend(ud_failures.all);
        failures.tcp_port = search.tcp_port.into_inner();
        answered.or(search.ruled_out.into_inner())
    }
}

impl Search<'_> {
    /// The time for a step that waits for the network. Only a wait for the peer's process can be without a limit.
    fn time_left(&self) -> Duration {
        self.watch.left(self.timeout).min(self.dial.local.context.config.connect_timeout)
    }

    async fn over_tcp(&self, route: &Route, all: &Candidates) -> Result<Answered> {
        let context = &self.dial.local.context;
        let channel = within(self.timeout.min(context.config.connect_timeout), route.connect(context)).await;
        let port = match &channel {
            Ok(_) => TcpPort::Open,
            Err(error) if error.kind() == ErrorKind::Refused => TcpPort::Closed,
            Err(_) => TcpPort::Silent,
        };
        if port > *self.tcp_port.lock() {
            *self.tcp_port.lock() = port;
        }
        let handshake = route.greet(context, channel?, self.dial.id.lane == 0).await?;
        let answered = self.handshake(handshake, &all.pairs, all.allows_tcp).await?;
        context.note_reached(self.dial.address.identity().context);
        Ok(Answered { speed: route.speed, ..answered })
    }

    async fn race_ud(&self, pairs: &[PortPair], failures: &mut Failures) -> Option<Answered> {
        let mut timeout = self.time_left();
        // A closed port mostly means that the peer is gone.
        if *self.tcp_port.lock() == TcpPort::Closed {
            timeout = timeout.min(TCP_HEAD_START);
        }
        let pairs = pairs.iter().filter(|pair| pair.accepts_ud_handshakes());
        let attempts = pairs.map(|pair| (pair.path.clone(), self.over_ud(pair, timeout))).collect();
        race(attempts, timeout, failures).await
    }

    async fn over_ud(&self, pair: &PortPair, timeout: Duration) -> Result<Answered> {
        // The link outlasts the attempt, so that the error is the attempt's timeout.
        let channel = pair.connect(&self.dial.local.context, 2 * timeout)?;
        self.handshake(
            Handshake::greet(&self.dial.local.context, channel, true).await?,
            std::slice::from_ref(pair),
            false,
        )
        .await
    }

    async fn handshake(
        &self,
        mut handshake: Handshake,
        pairs: &[PortPair],
        allows_tcp: bool,
    ) -> Result<Answered> {
        let local = &self.dial.local;
        handshake.set_secret(&self.dial.address.identity().token);
        let (hello, mut sections) = self.dial.hello();
        // The turn at probing lasts until the answer, which mostly ends the race.
        let (mut choice, mut probes) = (Choice::Tcp, None);
        if pairs.is_empty() && !local.context.is_only_for_handshakes(&handshake.channel) {
            handshake.send_hello(&local.context, hello, &sections).await?;
        } else {
            let probes = probes.insert(self.probes.lock().await);
            sections.extend(Section::ProbesFollow.encode(&[]));
            handshake.send_hello(&local.context, hello, &sections).await?;
            let allows_tcp = allows_tcp && local.context.allows_tcp(&handshake.channel);
            if !probes.are_exhausted {
                let (limit, failures) = (self.time_left(), &mut probes.failures);
                choice = verbs::probe(local, &mut handshake, pairs, allows_tcp, limit, failures).await?;
                probes.are_exhausted =
                    matches!(choice, Choice::Tcp) && handshake.channel.medium == Medium::Tcp;
            }
            if matches!(choice, Choice::Tcp) && !allows_tcp {
                return Err(unreachable("it leads to the peer, but may carry only handshakes"));
            }
            verbs::end_probes(&mut handshake, Verdict::Ready, &choice)?;
        }
        let answer = handshake.receive_answer().await?;
        let answered = Answered::new(handshake, answer, choice);
        if matches!(answered.answer.fields.verdict, Verdict::Chosen | Verdict::Ready | Verdict::Renumber) {
            return Ok(answered);
        }
        // The peer may have chosen another handshake of this race, so the race must go on.
        *self.ruled_out.lock() = Some(answered);
        Err(Error::new(ErrorKind::Other, "the peer chose another path"))
    }
}
