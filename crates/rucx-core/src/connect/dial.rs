//! The dialling side of a link to a worker: a connection's first link, a rail, or the replacement of a lost link.
//!
//! Shared memory is tried first. `remote` has the search among network paths.

use std::time::Duration;

use super::clock::{self, Stopwatch, sleep};
use super::handshake::{Answer, Handshake, HandshakeParams, Hello, Purpose, Record, Section, Verdict};
use super::mailbox::{ControlEvent, Key, LinkKey, Linked};
use super::pairs::Numbering;
use super::race::{Failures, TcpPort, no_answer, unreachable, within};
use super::registry::Choice;
use super::remote::Candidates;
use super::{Address, LocalSide, MAX_LANES, Path, shm, tcp};
use crate::{Error, ErrorKind, Result};

/// How long the peer's own dial may be late: where all else says that there will be none, and after `Ended`.
const FAILED_GRACE: Duration = Duration::from_millis(20);
const ENDED_GRACE: Duration = Duration::from_millis(250);
/// How long one attempt at a TCP rail or a lost lane lasts, and the pause before the next.
pub(super) const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(250);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(2);
/// Linux retransmits for about this long.
const LONGEST_OUTAGE: Duration = Duration::from_secs(15 * 60);
/// How often a dial starts again with a new number. A second time takes a thousand other peers within one round trip.
const MAX_RENUMBERINGS: usize = 8;

/// An attempt to give one lane of a connection a link.
pub(super) struct Dial {
    pub local: LocalSide,
    pub address: Address,
    pub id: LinkKey,
    purpose: Purpose,
    numbering: Numbering,
}

/// A handshake that the acceptor has answered.
pub(super) struct Answered {
    pub handshake: Handshake,
    pub answer: Record<Answer>,
    pub choice: Choice,
    pub speed: tcp::Speed,
}

impl Answered {
    pub fn new(handshake: Handshake, answer: Record<Answer>, choice: Choice) -> Self {
        Self { handshake, answer, choice, speed: tcp::Speed::UNKNOWN }
    }
}

/// Errors name the time, so it is kept round.
fn rounded(time: Duration) -> Duration {
    Duration::from_millis(time.as_millis().next_multiple_of(100) as u64)
}

impl Dial {
    pub fn new(local: LocalSide, address: &Address, id: LinkKey) -> Self {
        let numbering = local.mailbox.numbering(id.key);
        Self { local, address: address.clone(), id, purpose: Purpose::Join, numbering }
    }

    /// Makes a connection's first link, unless the peer is quicker.
    pub async fn open(mut self) {
        if self.local.mailbox.is_decided(self.id.key) {
            return;
        }
        self.purpose = Purpose::Open;
        let (timeout, address, mut failures) = (
            self.local.limit_on_this_host(self.local.connect_timeout()),
            self.address.clone(),
            Failures::default(),
        );
        let waiting_for =
            || format!("a connection to {}: it is stopped, or cannot be reached", address.name());
        let verdict = match clock::logging(timeout, waiting_for, self.keep_trying(&mut failures)).await {
            Ok(Some(answered)) => match self.commit(answered, &failures) {
                Ok(None) => return,
                Ok(refused) => refused,
                Err(error) => return self.fail(error, &failures),
            },
            Ok(None) => None,
            Err(error) => return self.fail(error, &failures),
        };
        // The peer's own dial may still give the connection its link.
        let timeout = self.outage_limit();
        sleep(match (self.id.key, verdict) {
            (Key::Solo { .. }, _) => Duration::ZERO,
            (_, Some(Verdict::Ended)) => ENDED_GRACE,
            (_, Some(_)) => timeout,
            (_, None) => FAILED_GRACE,
        })
        .await;
        if !self.local.mailbox.abandon(self.id.key) {
            return;
        }
        let error = match (verdict, failures.to_error()) {
            (Some(Verdict::Ended), _) => {
                return self.local.mailbox.post(ControlEvent::PairEnded(self.id.key));
            }
            (Some(_), _) => no_answer(timeout),
            // Unlike a listener, a worker that is not there will not come later.
            (None, error) if error.kind() == ErrorKind::Refused => unreachable(error),
            (None, error) => error,
        };
        self.fail(error, &failures);
    }

    /// Tries all paths, again and again while the network may come back or the peer may dial us.
    async fn keep_trying(&mut self, failures: &mut Failures) -> Result<Option<Answered>> {
        let (timeout, watch, mut pause) = (self.local.connect_timeout(), Stopwatch::start(), RETRY_DELAY);
        loop {
            let (round, mut latest) = (Stopwatch::start(), Failures::default());
            let answered = self.find_numbered(watch.left(timeout), &mut latest).await?;
            let was_dropped =
                latest.tcp_port != TcpPort::Closed && latest.has(ErrorKind::Refused) && round.was_held_up();
            let limit =
                if was_dropped || round.was_paused() { timeout } else { self.time_to_keep_trying(&latest) };
            // A round that the limit has cut short says less than the one before.
            if answered.is_some() || failures.all.is_empty() || !latest.has(ErrorKind::TimedOut) {
                *failures = latest;
            }
            if answered.is_some() {
                return Ok(answered);
            }
            sleep(pause.min(watch.left(limit))).await;
            if watch.left(limit).is_zero() || self.local.mailbox.is_decided(self.id.key) {
                return Ok(None);
            }
            pause = (pause * 2).min(LONGEST_RETRY_DELAY);
        }
    }

    /// How long after the dial's start these failures may yet be followed by a link.
    fn time_to_keep_trying(&self, failures: &Failures) -> Duration {
        let (context, peer) = (&self.local.context, self.address.identity());
        // A firewall's refusal looks just like that of a host whose process has gone.
        let may_be_firewall = !context.may_be_host(peer.host) && !context.has_reached(peer.context);
        let is_inconclusive = |(path, error): &(Path, Error)| match error.kind() {
            ErrorKind::Unreachable | ErrorKind::TimedOut => true,
            ErrorKind::Refused => may_be_firewall && failures.tcp_port == TcpPort::Closed,
            _ => path.remote.is_none(),
        };
        let may_be_dialled = || {
            let ours = context.acceptors.lock().sections.tcp.external_ip();
            matches!(self.id.key, Key::Pair { .. })
                && ours.and(self.address.sections().tcp.external_ip()).is_some()
        };
        if !failures.all.iter().all(is_inconclusive) {
            Duration::ZERO
        } else if failures.tcp_port == TcpPort::Silent
            || (failures.has(ErrorKind::TimedOut) && failures.tcp_port == TcpPort::Untried)
        {
            self.outage_limit()
        } else if may_be_dialled() {
            context.config.connect_timeout
        } else {
            Duration::ZERO
        }
    }

    /// How long a network may stay silent.
    fn outage_limit(&self) -> Duration {
        self.local.connect_timeout().min(self.local.context.config.connect_timeout.max(LONGEST_OUTAGE))
    }

    /// Gets an answer that is about this connection, and not about another that once had its number.
    async fn find_numbered(
        &mut self,
        timeout: Duration,
        failures: &mut Failures,
    ) -> Result<Option<Answered>> {
        for _ in 0..MAX_RENUMBERINGS {
            let mailbox = &self.local.mailbox;
            self.numbering = mailbox.numbering(self.id.key);
            let Some(answered) = self.find(timeout, failures).await else { return Ok(None) };
            if answered.answer.fields.verdict == Verdict::Renumber {
                let epoch = answered.answer.section(Section::Epoch).and_then(|mut epoch| epoch.u64());
                let epoch = epoch.ok_or_else(|| Verdict::Renumber.out_of_place())?;
                mailbox.with_pairs(|pairs| pairs.learn(self.address.worker_id(), epoch));
            } else if mailbox.numbering(self.id.key).acceptor_epoch == self.numbering.acceptor_epoch {
                return Ok(Some(answered));
            }
            failures.all.clear();
        }
        Err(Error::new(ErrorKind::Exhausted, "it has too many other new peers to answer us; try again"))
    }

    /// Gets an answer from the worker, over the best path that gives one.
    async fn find(&self, timeout: Duration, failures: &mut Failures) -> Option<Answered> {
        let (timeout, watch) = (rounded(timeout), Stopwatch::start());
        match self.find_shm(timeout, failures).await {
            None if watch.left(timeout).is_zero() => None,
            // Boxed, since it is many times as large as all that shared memory needs.
            None => Box::pin(self.find_remote(rounded(watch.left(timeout)), failures)).await,
            answered => answered,
        }
    }

    pub async fn find_shm(&self, timeout: Duration, failures: &mut Failures) -> Option<Answered> {
        within(self.local.limit_on_this_host(timeout), shm::dial(self))
            .await
            .map_err(|error| failures.push(shm::path(), error))
            .ok()
    }

    /// Gives a lane a link in place of one that was `lost` with `cause`.
    pub async fn replace(self, lost: Option<Path>, cause: Error) {
        let (mut candidates, _) = Candidates::new(&self);
        // One of the lost link's ports is probably down.
        candidates.pairs.sort_by_key(|pair| lost.as_ref().map(|lost| pair.path.ports_shared_with(lost)));
        let (timeout, start) = (self.local.context.config.peer_timeout / 4 * 3, Stopwatch::start());
        loop {
            let mut failures = Failures::default();
            if let Some(answered) = self.race(&candidates, ATTEMPT_TIMEOUT.min(timeout), &mut failures).await
                && matches!(self.commit(answered, &failures), Ok(None))
            {
                return;
            }
            if failures.has(ErrorKind::Refused) {
                return self.fail(crate::transport::peer_lost(), &failures);
            }
            if start.elapsed() >= timeout {
                return self.fail(cause, &failures);
            }
            sleep(RETRY_DELAY).await;
            // One attempt probes only a few pairs, and interfaces may have come up or gone down.
            candidates.pairs.sort_by_key(|pair| failures.includes(&pair.path));
            candidates.routes = tcp::plan(&self.local.context, &self.address).0;
        }
    }

    /// Adds a rail for each further pair of RDMA ports that works.
    pub async fn add_rdma_rails(mut self, mut used: Path) {
        let context = self.local.context.clone();
        let mut candidates = Candidates { allows_tcp: false, ..Candidates::new(&self).0 };
        for lane in self.id.lane..context.config.max_rails.min(MAX_LANES.into()) as u8 {
            // A rail gains nothing from a device that another lane uses, on either side.
            candidates
                .pairs
                .retain(|pair| pair.path.ports_shared_with(&used) == 0 && !pair.has_failed(&context));
            if candidates.pairs.is_empty() {
                return;
            }
            self.id.lane = lane;
            match self.add_rail(&candidates, context.config.connect_timeout, &mut Failures::default()).await {
                Some(path) => used = path,
                None => return,
            }
        }
    }

    /// Gives this dial's lane the best of the candidates that works, and returns its path.
    pub async fn add_rail(
        &self,
        candidates: &Candidates,
        timeout: Duration,
        failures: &mut Failures,
    ) -> Option<Path> {
        let answered = self.race(candidates, timeout, failures).await;
        let Some(Ok(linked)) = answered.map(|answered| self.choose(answered, failures)) else {
            self.fail(failures.to_error(), failures);
            return None;
        };
        let path = linked.path.clone();
        self.local.mailbox.post(ControlEvent::Linked { linked, opens: false });
        Some(path)
    }

    /// The first record, and its sections.
    pub fn hello(&self) -> (Hello, Vec<u8>) {
        let Numbering { number, dialler_epoch, acceptor_epoch } = self.numbering;
        let hello = Hello {
            purpose: self.purpose,
            lane: self.id.lane,
            is_solo: matches!(self.id.key, Key::Solo { .. }),
            has_client_id: false,
            generation: self.id.generation.into(),
            target: self.address.worker_id().into(),
            number: number.into(),
            params: HandshakeParams::new(&self.local),
        };
        match [dialler_epoch, acceptor_epoch] {
            [0, 0] => (hello, Vec::new()),
            epochs => (hello, Section::Epochs.encode(epochs.map(u64::to_le_bytes).as_flattened())),
        }
    }

    /// Gives an answered link to the worker, or returns the verdict, `Taken` or `Ended`, that rules it out.
    pub fn commit(&self, answered: Answered, failures: &Failures) -> Result<Option<Verdict>> {
        let (mailbox, opens) = (&self.local.mailbox, self.purpose == Purpose::Open);
        match answered.answer.fields.verdict {
            verdict @ (Verdict::Taken | Verdict::Ended) => return Ok(Some(verdict)),
            Verdict::Chosen => _ = mailbox.claim(self.id.key),
            // The peer's own dial was quicker, and we have chosen that link.
            Verdict::Ready if opens && !mailbox.claim(self.id.key) => return Ok(None),
            Verdict::Ready => {}
            verdict => return Err(verdict.out_of_place()),
        }
        mailbox.post(ControlEvent::Linked { linked: self.choose(answered, failures)?, opens });
        Ok(None)
    }

    fn choose(&self, mut answered: Answered, failures: &Failures) -> Result<Box<Linked>> {
        if answered.answer.fields.verdict != Verdict::Chosen {
            answered.handshake.send_verdict(Verdict::Chosen)?;
        }
        self.link(answered, failures)
    }

    /// The link of a handshake that is over.
    pub fn link(&self, answered: Answered, failures: &Failures) -> Result<Box<Linked>> {
        let Answered { handshake, answer, choice, speed } = answered;
        let mut linked = choice.into_link(&self.local, self.id, handshake, &answer.fields.params)?;
        if linked.path.port.is_none() {
            linked.path.speed = speed;
        }
        linked.path.is_own_choice = true;
        (linked.dialled, linked.tried) = (Some(self.address.clone()), failures.paths());
        Ok(linked)
    }

    fn fail(&self, error: Error, failures: &Failures) {
        self.local.mailbox.post(ControlEvent::Failed { id: self.id, error, tried: failures.paths() });
    }
}
