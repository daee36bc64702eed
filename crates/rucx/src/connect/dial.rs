//! The calling side of a connection to a worker: shared memory if that works, and otherwise a race of routes.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{Domain, SockAddr};
use tokio::time::sleep;

use super::channel::{Channel, new_socket};
use super::door::{Door, Key, Linked, Mail};
use super::handshake::{Answer, Handshake, Hello, purpose, verdict};
use super::routes::{self, Failures, Route};
use super::terms::{Candidate, Terms};
use super::{Address, MOST_LANES, Path, PathState, Site, ports};
use crate::sys::fork::Descriptor;
use crate::transport::shm::{Segment, Side};
use crate::{Error, ErrorKind, Result};

/// How long the peer's own dial may be late, where all else says that there will be none.
const LAST_CALL: Duration = Duration::from_millis(20);
const SPENT_GRACE: Duration = Duration::from_millis(250);
/// How long one try for a rail or a lost lane lasts.
const ROUND: Duration = Duration::from_secs(3);
const NOT_A_NEIGHBOUR: &str = "the peer is on another host, or in another network namespace (see SOCKET_DIR)";

/// An attempt to give one lane of a connection a link.
#[derive(Clone)]
pub(crate) struct Dial {
    pub(super) site: Arc<Site>,
    pub(super) door: Arc<Door>,
    pub(super) address: Address,
    pub(super) key: Key,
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
    answer: Answer,
    segment: Option<Segment>,
}

impl Dial {
    pub fn watched(self, watched: bool) -> Self {
        Self { watched, ..self }
    }

    /// Makes a connection's first link, unless the peer is quicker.
    pub async fn open(self) {
        if self.door.is_settled(self.key) {
            return;
        }
        let (patience, start) = (self.site.config.connect_timeout, Instant::now());
        let mut failures = Failures::default();
        let verdict = match self.find(true, patience, &mut failures).await {
            Some(answered) => match self.take(answered, &failures) {
                Ok(None) => return,
                Ok(Some(verdict)) => verdict,
                Err(error) => return self.fail(error, &failures),
            },
            None => verdict::UNKNOWN,
        };
        // A peer that we cannot reach may still reach us, unless it is known to be gone.
        let hopeful =
            |(_, error): &(Path, Error)| matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::TimedOut);
        let tried =
            || failures.0.iter().filter(|(path, _)| path.remote.is_some() && path.state == PathState::Main);
        let wait = match (self.key, verdict) {
            (Key::Solo { .. }, _) => Duration::ZERO,
            (_, verdict::SPENT) => SPENT_GRACE,
            (_, verdict::TAKEN) => patience,
            _ if self.may_be_called(&failures) && tried().all(hopeful) => {
                patience.saturating_sub(start.elapsed())
            }
            _ => LAST_CALL,
        };
        sleep(wait).await;
        match verdict {
            _ if !self.door.give_up(self.key) => {}
            verdict::SPENT => self.door.post(Mail::Spent(self.key)),
            verdict::TAKEN => self.fail(routes::no_answer(patience), &failures),
            _ => self.fail(failures.sum_up(), &failures),
        }
    }

    /// Whether the peer could dial us by TCP, and has given no sign of being gone.
    fn may_be_called(&self, failures: &Failures) -> bool {
        let is_outward = |ip: &std::net::IpAddr| !ip.is_loopback();
        let has_port =
            self.site.ports.lock().as_ref().is_some_and(|ports| ports.ways.ips.iter().any(is_outward));
        has_port && self.address.ways().ips.iter().any(is_outward) && !failures.has(ErrorKind::Refused)
    }

    /// Gives a lane a link in place of one that was lost with `cause`.
    pub async fn replace(self, cause: Error) {
        let (patience, start) = (self.site.config.peer_timeout / 4 * 3, Instant::now());
        loop {
            let mut failures = Failures::default();
            let routes =
                routes::plan(&self.site, &self.address).map(|(routes, _)| routes).unwrap_or_default();
            if let Some(answered) = self.race(routes, ROUND.min(patience), &mut failures).await
                && matches!(self.take(answered, &failures), Ok(None))
            {
                return;
            }
            if failures.has(ErrorKind::Refused) {
                return self.fail(crate::transport::peer_lost(), &failures);
            }
            if start.elapsed() >= patience {
                return self.fail(cause, &failures);
            }
            sleep(SPENT_GRACE).await;
        }
    }

    /// Adds a rail for each further pair of interfaces that works.
    pub async fn add_rails(mut self, main: Path) {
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
                .race(routes.clone(), ROUND, &mut failures)
                .await
                .map(|answered| self.choose(answered, &failures));
            let Some(Ok(linked)) = linked else { return self.fail(failures.sum_up(), &failures) };
            routes.retain(|route| !failures.0.iter().any(|(path, _)| route.path().is_like(path)));
            used = linked.path.clone();
            self.door.post(Mail::Linked(linked));
        }
    }

    fn fail(&self, error: Error, failures: &Failures) {
        let Self { key, lane, generation, .. } = *self;
        self.door.post(Mail::Failed { key, lane, generation, error, tried: failures.paths() });
    }

    /// Why shared memory cannot lead to the worker, if the settings or the address say so.
    pub(super) fn objection_to_shm(site: &Site, door: &Door, address: &Address) -> Option<&'static str> {
        match () {
            () if !site.config.transports.shm => Some("TLS rules shared memory out"),
            () if door.doorbell.file.is_none() => Some("this worker could not make its shared memory"),
            () if !address.ways().neighbours => Some("the peer offers no shared memory; see its TLS setting"),
            () if !site.may_be_host(address.identity().host) && site.config.socket_dir.is_none() => {
                Some(NOT_A_NEIGHBOUR)
            }
            () => None,
        }
    }

    /// Gets an answer from the worker, over the best path that gives one.
    pub(super) async fn find(
        &self,
        by_tcp: bool,
        patience: Duration,
        failures: &mut Failures,
    ) -> Option<Answered> {
        let start = Instant::now();
        let by_shm = match Self::objection_to_shm(&self.site, &self.door, &self.address) {
            Some(objection) => Err(Error::new(ErrorKind::Unreachable, objection)),
            // A neighbour that is silent is only stopped, as in a debugger: a dead one's socket refuses.
            None if !self.watched => routes::within(Duration::MAX, self.call_neighbour()).await,
            None => routes::within(patience, self.call_neighbour()).await,
        };
        match by_shm {
            Ok(answered) => return Some(answered),
            Err(error) => failures.0.push((Path::in_memory("shm"), error)),
        }
        let patience = patience.checked_sub(start.elapsed()).filter(|_| by_tcp)?;
        let (routes, useless) = routes::plan(&self.site, &self.address).unwrap_or_else(|error| {
            failures.0.push((Path::tcp(String::new(), None, None), error));
            Default::default()
        });
        let answered = self
            .race(routes, Duration::from_millis(patience.as_millis().next_multiple_of(100) as u64), failures)
            .await;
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

    async fn call_neighbour(&self) -> Result<Answered> {
        let identity = self.address.identity();
        let channel =
            connect_neighbour(&self.site, identity.context).await.map_err(|error| match error.kind() {
                ErrorKind::Exhausted => error,
                ErrorKind::Refused if identity.host == self.site.host => error,
                _ => Error::new(ErrorKind::Unreachable, NOT_A_NEIGHBOUR),
            })?;
        self.introduce(channel, true).await
    }

    async fn race(
        &self,
        routes: Vec<Route>,
        patience: Duration,
        failures: &mut Failures,
    ) -> Option<Answered> {
        // The peer may have chosen another of these attempts, so a refusal of one must not end the race.
        let beaten = parking_lot::Mutex::new(None);
        let attempt = |route: Route| {
            let beaten = &beaten;
            async move {
                let answered = self.introduce(route.connect().await?, false).await?;
                if [verdict::CHOSEN, verdict::READY].contains(&answered.answer.verdict) {
                    return Ok(answered);
                }
                *beaten.lock() = Some(answered);
                Err(Error::new(ErrorKind::Other, "the peer chose another path"))
            }
        };
        routes::race(routes, patience, failures, attempt).await.or(beaten.into_inner())
    }

    async fn introduce(&self, channel: Channel, shared: bool) -> Result<Answered> {
        let mut shake = Handshake::greet(channel, true).await?;
        shake.trust(&self.address.identity().token);
        let (solo, number) = match self.key {
            Key::Pair { ordinal, .. } => (false, ordinal),
            Key::Solo { id, .. } => (true, id),
        };
        let hello = Hello {
            purpose: self.purpose,
            lane: self.lane,
            solo: solo.into(),
            has_client_id: 0,
            generation: self.generation.into(),
            target: self.address.worker_id().into(),
            number: number.into(),
            terms: Terms::new(&self.site, &self.door, self.failover),
        };
        let (segment, file) = shared.then(Segment::create).transpose()?.unzip();
        let files =
            self.door.doorbell.file.iter().zip(&file).flat_map(|(bell, file)| [bell.as_fd(), file.as_fd()]);
        shake.send(&hello, &[], &files.collect::<Vec<_>>())?;
        drop(file);
        let answer = shake.answer().await?.fields;
        Ok(Answered { shake, answer, segment })
    }

    /// Hands an answered link to the worker, or returns the verdict that keeps it from being the one.
    pub(super) fn take(&self, answered: Answered, failures: &Failures) -> Result<Option<u8>> {
        let opens = self.purpose == purpose::OPEN;
        match answered.answer.verdict {
            verdict @ (verdict::TAKEN | verdict::SPENT) => return Ok(Some(verdict)),
            verdict::CHOSEN => _ = self.door.settle(self.key),
            verdict::READY if opens && !self.door.settle(self.key) => return Ok(None),
            verdict::READY => {}
            _ => return Err(answered.answer.out_of_place()),
        }
        let linked = self.choose(answered, failures)?;
        self.door.post(if opens { Mail::Opened(linked) } else { Mail::Linked(linked) });
        Ok(None)
    }

    fn choose(
        &self,
        Answered { shake, answer, segment }: Answered,
        failures: &Failures,
    ) -> Result<Box<Linked>> {
        if answer.verdict != verdict::CHOSEN {
            shake.say(verdict::CHOSEN)?;
        }
        let candidate = match &segment {
            Some(segment) => {
                Candidate::shared(&self.site, shake.channel, segment, Side::Dialer, answer.terms)?
            }
            None => Candidate::tcp(&self.site, shake.channel, answer.terms, self.failover),
        };
        let linked = candidate.into_lane(self.key, self.lane, self.generation);
        Ok(Box::new(Linked { dialled: Some(self.address.clone()), tried: failures.paths(), ..linked }))
    }
}

async fn connect_neighbour(site: &Site, context: u64) -> Result<Channel> {
    let mut first_error = None;
    for name in ports::unix_names(site, context) {
        let address = SockAddr::unix(name).map_err(|error| Error::system("naming a socket", error))?;
        match Channel::connect(new_socket(Domain::UNIX)?, &address).await {
            Ok(channel) => return Ok(channel),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    Err(first_error.unwrap_or_else(|| Error::new(ErrorKind::Unreachable, NOT_A_NEIGHBOUR)))
}

/// Asks a neighbouring context for the file behind one of its regions.
pub(crate) async fn fetch_region(site: Arc<Site>, context: u64, region: u64) -> Result<Descriptor> {
    let mut shake = Handshake::greet(connect_neighbour(&site, context).await?, true).await?;
    shake.trust(&region.to_le_bytes());
    shake.send(&Hello { purpose: purpose::REGION, target: region.into(), ..Hello::default() }, &[], &[])?;
    shake.answer().await?;
    shake.channel.take_file()
}
