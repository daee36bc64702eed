//! The calling side of a connection to a worker: shared memory if that works, and otherwise a race of routes.
//! Over those the handshake looks for an RDMA path, and its own socket serves if there is none.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::sleep;

use super::channel::{Channel, Medium};
use super::handshake::{Answer, Handshake, Hello, Record, purpose, section, verdict};
use super::mailbox::{ControlEvent, Key, Linked, Mailbox};
use super::pairs::Numbering;
use super::rdma::{self, Pair, Seeker, Wired};
use super::routes::{self, Failures, Leads, Route};
use super::terms::{Candidate, HandshakeParams};
use super::ud_manager::UdConnectionManager;
use super::{Address, ContextShared, MOST_LANES, Path, PathState, neighbour};
use crate::codec::{Fields, push_section};
use crate::transport::shm::{Segment, Side};
use crate::{Error, ErrorKind, Result};

/// How long the peer's own dial may be late, where all else says that there will be none.
const LAST_CALL: Duration = Duration::from_millis(20);
const SPENT_GRACE: Duration = Duration::from_millis(250);
/// How long one try for a rail or a lost lane lasts.
const ROUND: Duration = Duration::from_secs(3);
/// How long TCP gets to itself before the peer's RDMA ports are called too.
const TCP_FIRST: Duration = Duration::from_secs(1);
/// How often a dial starts again with a new number. A second time takes a thousand other peers within one round trip.
const MOST_RENUMBERINGS: usize = 8;

/// An attempt to give one lane of a connection a link.
#[derive(Clone)]
pub(crate) struct Dial {
    pub(super) site: Arc<ContextShared>,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) address: Address,
    pub(super) key: Key,
    pub(super) numbering: Numbering,
    pub(super) failover: bool,
    pub(super) purpose: u8,
    pub(super) lane: u8,
    pub(super) generation: u32,
    /// Whether the caller wants to hear of a peer that is alive but does not answer.
    pub(super) watched: bool,
}

/// A handshake that has been answered.
pub(super) struct Answered {
    shake: Handshake,
    answer: Record<Answer>,
    segment: Option<Segment>,
    wired: Option<Wired>,
}

/// What a handshake may yield: a link over one of these pairs of RDMA ports, or else perhaps its own socket.
#[derive(Clone, Copy)]
struct Wish<'a> {
    pairs: &'a [Pair],
    tcp: bool,
}

/// The search for an RDMA path, which the handshakes of one race take in turn.
#[derive(Default)]
struct Search {
    failures: Failures,
    /// One of them has reached the peer over TCP, and found no path.
    is_hopeless: bool,
}

impl Dial {
    pub fn watched(self, watched: bool) -> Self {
        Self { watched, ..self }
    }

    /// Makes a connection's first link, unless the peer is quicker.
    pub async fn open(mut self) {
        if self.mailbox.is_settled(self.key) {
            return;
        }
        let (timeout, start) = (self.site.config.connect_timeout, Instant::now());
        let mut failures = Failures::default();
        let verdict = match self.find_agreed(timeout, &mut failures).await {
            Ok(Some(answered)) => match self.take(answered, &failures) {
                Ok(None) => return,
                Ok(Some(verdict)) => verdict,
                Err(error) => return self.fail(error, &failures),
            },
            Ok(None) => verdict::UNKNOWN,
            Err(error) => return self.fail(error, &failures),
        };
        // A peer that we cannot reach may still reach us, unless it is known to be gone.
        let hopeful =
            |(_, error): &(Path, Error)| matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::TimedOut);
        let tried =
            || failures.0.iter().filter(|(path, _)| path.remote.is_some() && path.state == PathState::Main);
        let wait = match (self.key, verdict) {
            (Key::Solo { .. }, _) => Duration::ZERO,
            (_, verdict::SPENT) => SPENT_GRACE,
            (_, verdict::TAKEN) => timeout,
            _ if self.may_be_called(&failures) && tried().all(hopeful) => {
                timeout.saturating_sub(start.elapsed())
            }
            _ => LAST_CALL,
        };
        sleep(wait).await;
        match verdict {
            _ if !self.mailbox.give_up(self.key) => {}
            verdict::SPENT => self.mailbox.post(ControlEvent::Spent(self.key)),
            verdict::TAKEN => self.fail(routes::no_answer(timeout), &failures),
            _ => match failures.sum_up() {
                // Unlike a listener, a worker that is not there will not come later.
                error if error.kind() == ErrorKind::Refused => {
                    self.fail(Error::new(ErrorKind::Unreachable, error.to_string()), &failures)
                }
                error => self.fail(error, &failures),
            },
        }
    }

    /// Gets an answer that is about this connection, and not about another that once had its number.
    async fn find_agreed(&mut self, timeout: Duration, failures: &mut Failures) -> Result<Option<Answered>> {
        for _ in 0..MOST_RENUMBERINGS {
            self.numbering = self.mailbox.numbering(self.key);
            let Some(answered) = self.find(timeout, failures).await else { return Ok(None) };
            if answered.answer.fields.verdict == verdict::RENUMBER {
                let epoch = answered.answer.section(section::EPOCH).and_then(|epoch| Fields(epoch).u64());
                let epoch = epoch.ok_or_else(|| answered.answer.fields.out_of_place())?;
                self.mailbox.learn_epoch(self.address.worker_id(), epoch);
            } else if self.mailbox.numbering(self.key).called_epoch == self.numbering.called_epoch {
                return Ok(Some(answered));
            }
            failures.0.clear();
        }
        Err(Error::new(ErrorKind::Exhausted, "it has too many other new peers to answer us; try again"))
    }

    /// Whether the peer could dial us by TCP, and has given no sign of being gone.
    fn may_be_called(&self, failures: &Failures) -> bool {
        let is_outward = |ip: &std::net::IpAddr| !ip.is_loopback();
        let has_port =
            self.site.ports.lock().as_ref().is_some_and(|ports| ports.ways.ips.iter().any(is_outward));
        has_port && self.address.ways().ips.iter().any(is_outward) && !failures.has(ErrorKind::Refused)
    }

    /// Gives a lane a link in place of one that was `lost` with `cause`.
    pub async fn replace(self, lost: Option<Path>, cause: Error) {
        let mut pairs = rdma::plan(&self.site, &self.address);
        pairs.sort_by_key(|pair| lost.as_ref().map(|lost| pair.path.ports_shared_with(lost)));
        let (timeout, start) = (self.site.config.peer_timeout / 4 * 3, Instant::now());
        loop {
            let mut failures = Failures::default();
            let routes =
                routes::plan(&self.site, &self.address).map(|(routes, _)| routes).unwrap_or_default();
            if let Some(answered) =
                self.race(routes, Wish { pairs: &pairs, tcp: true }, ROUND.min(timeout), &mut failures).await
                && matches!(self.take(answered, &failures), Ok(None))
            {
                return;
            }
            // One round tries only a few.
            pairs.sort_by_key(|pair| failures.0.iter().any(|(path, _)| pair.path.is_like(path)));
            if failures.has(ErrorKind::Refused) {
                return self.fail(crate::transport::peer_lost(), &failures);
            }
            if start.elapsed() >= timeout {
                return self.fail(cause, &failures);
            }
            sleep(SPENT_GRACE).await;
        }
    }

    /// Adds a rail for each further pair of interfaces that works.
    pub async fn add_rails(mut self, main: Path) {
        if main.port.is_some() {
            return self.add_rdma_rails(main).await;
        }
        if self.site.host == self.address.identity().host {
            return;
        }
        let (mut routes, mut used) =
            (routes::plan_rails(&self.site, &self.address).unwrap_or_default(), main);
        for lane in 1..self.site.config.max_rails.min(MOST_LANES.into()) as u8 {
            routes.retain(|route| route.device != used.device && !route.path().is_like(&used));
            self.lane = lane;
            let mut failures = Failures::default();
            let linked = self
                .race(routes.clone(), Wish { pairs: &[], tcp: true }, ROUND, &mut failures)
                .await
                .map(|answered| self.choose(answered, &failures));
            let Some(Ok(linked)) = linked else { return self.fail(failures.sum_up(), &failures) };
            routes.retain(|route| !failures.0.iter().any(|(path, _)| route.path().is_like(path)));
            used = linked.path.clone();
            self.mailbox.post(ControlEvent::Linked(linked));
        }
    }

    async fn add_rdma_rails(mut self, mut used: Path) {
        // An offer has room for two remote keys.
        let most = if used.transport == "rc" && !self.failover { 2 } else { MOST_LANES };
        let (mut pairs, timeout) = (rdma::plan(&self.site, &self.address), self.site.config.connect_timeout);
        let routes = routes::plan(&self.site, &self.address).unwrap_or_default().0;
        for lane in 1..self.site.config.max_rails.min(most.into()) as u8 {
            pairs.retain(|pair| pair.path.ports_shared_with(&used) == 0);
            if pairs.is_empty() {
                return;
            }
            self.lane = lane;
            let mut failures = Failures::default();
            let answered =
                self.race(routes.clone(), Wish { pairs: &pairs, tcp: false }, timeout, &mut failures).await;
            let Some(Ok(linked)) = answered.map(|answered| self.choose(answered, &failures)) else {
                return self.fail(failures.sum_up(), &failures);
            };
            used = linked.path.clone();
            self.mailbox.post(ControlEvent::Linked(linked));
        }
    }

    fn fail(&self, error: Error, failures: &Failures) {
        let Self { key, lane, generation, .. } = *self;
        self.mailbox.post(ControlEvent::Failed { key, lane, generation, error, tried: failures.paths() });
    }

    /// Gets an answer from the worker, over the best path that gives one.
    async fn find(&self, timeout: Duration, failures: &mut Failures) -> Option<Answered> {
        let start = Instant::now();
        match self.find_neighbour(timeout, failures).await {
            // Boxed, since it is many times as large as all that a neighbour needs.
            None => Box::pin(self.find_remote(timeout.checked_sub(start.elapsed())?, failures)).await,
            answered => answered,
        }
    }

    pub(super) async fn find_neighbour(
        &self,
        timeout: Duration,
        failures: &mut Failures,
    ) -> Option<Answered> {
        // A neighbour that is silent is only stopped, as in a debugger: a dead one's socket refuses.
        let timeout = if self.watched { timeout } else { Duration::MAX };
        let call = neighbour::call(&self.site, &self.mailbox, &self.address, self.hello());
        let by_shm = routes::within(timeout, call).await;
        let (shake, answer, segment) =
            by_shm.map_err(|error| failures.0.push((Path::in_memory("shm"), error))).ok()?;
        Some(Answered { shake, answer, segment: Some(segment), wired: None })
    }

    pub(super) async fn find_remote(&self, timeout: Duration, failures: &mut Failures) -> Option<Answered> {
        let pairs = rdma::plan(&self.site, &self.address);
        let (routes, useless) = routes::plan(&self.site, &self.address).unwrap_or_else(|error| {
            failures.0.push((Path::tcp(String::new(), None, None), error));
            Default::default()
        });
        // Errors name the time, so it is kept round.
        let timeout = Duration::from_millis(timeout.as_millis().next_multiple_of(100) as u64);
        let answered = self.race(routes, Wish { pairs: &pairs, tcp: true }, timeout, failures).await;
        for path in useless.into_iter().filter(|_| answered.is_none()) {
            if let PathState::PassedOver(why) = &path.state {
                failures.0.push((
                    Path { state: PathState::Main, ..path.clone() },
                    Error::new(ErrorKind::Unreachable, why),
                ));
            }
        }
        answered
    }

    /// Races the routes, and where none of them meets the peer, calls at its RDMA ports.
    async fn race(
        &self,
        routes: Vec<Route>,
        wish: Wish<'_>,
        timeout: Duration,
        failures: &mut Failures,
    ) -> Option<Answered> {
        // The peer may have chosen another of these attempts, so a refusal of one must not end the race.
        let (beaten, search, start) = (Mutex::new(None), AsyncMutex::default(), Instant::now());
        let meet = async |channel, wish| {
            let answered = self.introduce(channel, wish, start + timeout, &search).await?;
            if [verdict::CHOSEN, verdict::READY, verdict::RENUMBER].contains(&answered.answer.fields.verdict)
            {
                return Ok(answered);
            }
            *beaten.lock() = Some(answered);
            Err(Error::new(ErrorKind::Other, "the peer chose another path"))
        };
        // Whether a route has led to an open port, or else to a closed one.
        let met = Mutex::new(None);
        let by_tcp = routes::race(routes, timeout, failures, async |route: Route| {
            let channel = route.connect().await;
            match &channel {
                Ok(_) => *met.lock() = Some(true),
                Err(error) if error.kind() == ErrorKind::Refused => _ = met.lock().get_or_insert(false),
                Err(_) => {}
            }
            meet(channel?, wish).await
        });
        let mut unanswered = Failures::default();
        let by_calls = async {
            // A closed port mostly means that the peer is gone.
            let left = timeout.saturating_sub(start.elapsed());
            let timeout = if *met.lock() == Some(false) { left.min(TCP_FIRST) } else { left };
            let pairs = wish.pairs.iter().filter(|pair| pair.entry.queue() != 0).collect();
            routes::race(pairs, timeout, &mut unanswered, async |pair| {
                let ud_manager =
                    UdConnectionManager::of(&self.site, pair.ours, |work| drop(tokio::spawn(work)))?;
                let pairs = std::slice::from_ref(pair);
                meet(ud_manager.call(&pair.entry, 2 * timeout)?, Wish { pairs, tcp: false }).await
            })
            .await
        };
        let answered = async {
            let mut by_tcp = pin!(by_tcp);
            let early = tokio::time::timeout(TCP_FIRST.min(timeout / 4), &mut by_tcp).await;
            let has_met = *met.lock() == Some(true);
            match (early, has_met) {
                (Ok(None), false) => by_calls.await,
                (Ok(answered), _) => answered,
                (Err(_), true) => by_tcp.await,
                (Err(_), false) => tokio::select! {
                    Some(answered) = by_tcp => Some(answered),
                    Some(answered) = by_calls => Some(answered),
                    else => None,
                },
            }
        }
        .await;
        let Failures(tried) = std::mem::take(&mut search.lock().await.failures);
        failures.0.splice(..0, tried);
        failures.0.extend(unanswered.0);
        answered.or(beaten.lock().take())
    }

    /// The first record, and its sections.
    fn hello(&self) -> (Hello, Vec<u8>) {
        let Numbering { number, dialler_epoch, called_epoch } = self.numbering;
        let (epochs, mut sections) = ([dialler_epoch, called_epoch], Vec::new());
        if epochs != [0, 0] {
            push_section(&mut sections, section::EPOCHS, epochs.map(u64::to_le_bytes).as_flattened());
        }
        let hello = Hello {
            purpose: self.purpose,
            lane: self.lane,
            solo: matches!(self.key, Key::Solo { .. }).into(),
            has_client_id: 0,
            generation: self.generation.into(),
            target: self.address.worker_id().into(),
            number: number.into(),
            terms: HandshakeParams::new(&self.site, &self.mailbox, self.failover),
        };
        (hello, sections)
    }

    /// The handshake over a channel that has met the peer by TCP or at an RDMA port.
    async fn introduce(
        &self,
        channel: Channel,
        Wish { pairs, tcp }: Wish<'_>,
        deadline: Instant,
        search: &AsyncMutex<Search>,
    ) -> Result<Answered> {
        let mut shake = Handshake::greet(channel, true).await?;
        shake.trust(&self.address.identity().token);
        let (hello, mut sections) = self.hello();
        // With RDMA, a socket may be open only for the sake of the handshake.
        if pairs.is_empty() && (self.site.rdma().is_none() || self.site.carries(&shake.channel)) {
            shake.send(&hello, &sections)?;
            let answer = shake.answer().await?;
            return Ok(Answered { shake, answer, segment: None, wired: None });
        }
        let (mut search, mut wired) = (search.lock().await, None);
        push_section(&mut sections, section::TRIES, &[]);
        shake.send(&hello, &sections)?;
        let seeker = Seeker { site: &self.site, mailbox: &self.mailbox, failover: self.failover };
        let (tcp, timeout) = (tcp && self.site.carries(&shake.channel), deadline - Instant::now());
        if !search.is_hopeless {
            wired = seeker.propose(&mut shake, pairs, tcp, timeout, &mut search.failures).await?;
            search.is_hopeless = wired.is_none() && shake.channel.medium == Medium::Tcp;
        }
        if wired.is_none() && !tcp {
            return Err(Error::new(
                ErrorKind::Unreachable,
                "it leads to the peer, but may carry only handshakes",
            ));
        }
        rdma::conclude(&mut shake, verdict::READY, wired.is_some())?;
        let answer = shake.answer().await?;
        Ok(Answered { shake, answer, segment: None, wired })
    }

    /// Hands an answered link to the worker, or returns the verdict that keeps it from being the one.
    pub(super) fn take(&self, answered: Answered, failures: &Failures) -> Result<Option<u8>> {
        let opens = self.purpose == purpose::OPEN;
        match answered.answer.fields.verdict {
            verdict @ (verdict::TAKEN | verdict::SPENT) => return Ok(Some(verdict)),
            verdict::CHOSEN => _ = self.mailbox.settle(self.key),
            verdict::READY if opens && !self.mailbox.settle(self.key) => return Ok(None),
            verdict::READY => {}
            _ => return Err(answered.answer.fields.out_of_place()),
        }
        let linked = self.choose(answered, failures)?;
        self.mailbox.post(if opens { ControlEvent::Opened(linked) } else { ControlEvent::Linked(linked) });
        Ok(None)
    }

    fn choose(
        &self,
        Answered { mut shake, answer, segment, wired }: Answered,
        failures: &Failures,
    ) -> Result<Box<Linked>> {
        let answer = answer.fields;
        if answer.verdict != verdict::CHOSEN {
            shake.say(verdict::CHOSEN)?;
        }
        let candidate = match &segment {
            Some(segment) => {
                Candidate::shared(&self.site, shake.channel, segment, Side::Dialer, answer.terms)?
            }
            None => Candidate::remote(&self.site, shake.channel, wired, answer.terms, self.failover),
        };
        let linked = candidate.into_lane(self.key, self.lane, self.generation);
        Ok(Box::new(Linked { dialled: Some(self.address.clone()), tried: failures.paths(), ..linked }))
    }
}
