//! The dialling side of a link to a worker: a connection's first link, a rail, or the replacement of a lost link.
//!
//! Shared memory is tried first. `remote` has the search among network paths.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::handshake::{Answer, Handshake, HandshakeParams, Hello, Purpose, Record, Section, Verdict};
use super::mailbox::{ControlEvent, Key, LinkKey, Linked};
use super::pairs::Numbering;
use super::race::{Failures, no_answer, unreachable, within};
use super::registry::Choice;
use super::remote::Candidates;
use super::{Address, LocalSide, MAX_LANES, Path, shm, tcp};
use crate::{Error, ErrorKind, Result};

/// How long the peer's own dial may be late: where all else says that there will be none, and after `Ended`.
const FAILED_GRACE: Duration = Duration::from_millis(20);
const ENDED_GRACE: Duration = Duration::from_millis(250);
/// How long one attempt at a TCP rail or a lost lane lasts, and the pause before the next.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// How often a dial starts again with a new number. A second time takes a thousand other peers within one round trip.
const MAX_RENUMBERINGS: usize = 8;

/// An attempt to give one lane of a connection a link.
pub(super) struct Dial {
    pub local: LocalSide,
    pub address: Address,
    id: LinkKey,
    purpose: Purpose,
    numbering: Numbering,
}

/// A handshake that the acceptor has answered.
pub(super) struct Answered {
    pub handshake: Handshake,
    pub answer: Record<Answer>,
    pub choice: Choice,
}

impl Dial {
    pub fn new(local: LocalSide, address: &Address, id: LinkKey) -> Self {
        let numbering = local.mailbox.numbering(id.key);
        Self { local, address: address.clone(), id, purpose: Purpose::Join, numbering }
    }

    /// Makes a connection's first link, unless the peer is quicker.
    pub async fn open(mut self, watched: bool) {
        if self.local.mailbox.is_decided(self.id.key) {
            return;
        }
        self.purpose = Purpose::Open;
        let (timeout, start) = (self.local.context.config.connect_timeout, Instant::now());
        let mut failures = Failures::default();
        let verdict = match self.find_numbered(watched, &mut failures).await {
            Ok(Some(answered)) => match self.commit(answered, &failures) {
                Ok(None) => return,
                Ok(refused) => refused,
                Err(error) => return self.fail(error, &failures),
            },
            Ok(None) => None,
            Err(error) => return self.fail(error, &failures),
        };
        // The peer's own dial may still give the connection its link.
        sleep(match (self.id.key, verdict) {
            (Key::Solo { .. }, _) => Duration::ZERO,
            (_, Some(Verdict::Ended)) => ENDED_GRACE,
            (_, Some(_)) => timeout,
            (_, None) if self.may_be_dialled(&failures) => timeout.saturating_sub(start.elapsed()),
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

    /// Gets an answer that is about this connection, and not about another that once had its number.
    async fn find_numbered(&mut self, watched: bool, failures: &mut Failures) -> Result<Option<Answered>> {
        for _ in 0..MAX_RENUMBERINGS {
            let mailbox = &self.local.mailbox;
            self.numbering = mailbox.numbering(self.id.key);
            let Some(answered) = self.find(watched, failures).await else { return Ok(None) };
            if answered.answer.fields.verdict == Verdict::Renumber {
                let epoch = answered.answer.section(Section::Epoch).and_then(|mut epoch| epoch.u64());
                let epoch = epoch.ok_or_else(|| Verdict::Renumber.out_of_place())?;
                mailbox.with_pairs(|pairs| pairs.learn(self.address.worker_id(), epoch));
            } else if mailbox.numbering(self.id.key).acceptor_epoch == self.numbering.acceptor_epoch {
                return Ok(Some(answered));
            }
            failures.0.clear();
        }
        Err(Error::new(ErrorKind::Exhausted, "it has too many other new peers to answer us; try again"))
    }

    /// Gets an answer from the worker, over the best path that gives one.
    async fn find(&self, watched: bool, failures: &mut Failures) -> Option<Answered> {
        let (timeout, start) = (self.local.context.config.connect_timeout, Instant::now());
        // A silent same-host peer is only stopped, as in a debugger: a dead one's socket refuses.
        match self.find_shm(if watched { timeout } else { Duration::MAX }, failures).await {
            // Boxed, since it is many times as large as all that shared memory needs.
            None => Box::pin(self.find_remote(timeout.checked_sub(start.elapsed())?, failures)).await,
            answered => answered,
        }
    }

    pub async fn find_shm(&self, timeout: Duration, failures: &mut Failures) -> Option<Answered> {
        within(timeout, shm::dial(self)).await.map_err(|error| failures.push(shm::path(), error)).ok()
    }

    /// Whether a peer that we cannot reach, as behind a firewall, could still reach us and shows no sign of being gone.
    fn may_be_dialled(&self, failures: &Failures) -> bool {
        let acceptors = self.local.context.acceptors.lock();
        let is_inconclusive = |(path, error): &(Path, Error)| {
            path.remote.is_none() || matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::TimedOut)
        };
        acceptors.as_ref().is_some_and(|ours| ours.sections.tcp.external_ip().is_some())
            && self.address.sections().tcp.external_ip().is_some()
            && !failures.has(ErrorKind::Refused)
            && failures.0.iter().all(is_inconclusive)
    }

    /// Gives a lane a link in place of one that was `lost` with `cause`.
    pub async fn replace(self, lost: Option<Path>, cause: Error) {
        let (mut candidates, _) = Candidates::new(&self);
        // One of the lost link's ports is probably down.
        candidates.pairs.sort_by_key(|pair| lost.as_ref().map(|lost| pair.path.ports_shared_with(lost)));
        let (timeout, start) = (self.local.context.config.peer_timeout / 4 * 3, Instant::now());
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

    /// Adds a rail of the main link's transport for each further pair of devices that works.
    pub async fn add_rails(mut self, mut used: Path) {
        let (context, is_rdma) = (self.local.context.clone(), used.port.is_some());
        let (mut candidates, timeout) = if is_rdma {
            (Candidates { allows_tcp: false, ..Candidates::new(&self).0 }, context.config.connect_timeout)
        } else if context.host != self.address.identity().host {
            let routes = tcp::plan_rails(&context, &self.address);
            (Candidates { routes, pairs: Vec::new(), allows_tcp: true }, ATTEMPT_TIMEOUT)
        } else {
            return;
        };
        // An RTS has room for two remote keys.
        let max_lanes = if used.transport == "rc" && !self.local.failover { 2 } else { MAX_LANES };
        let mut failures = Failures::default();
        for lane in 1..context.config.max_rails.min(max_lanes.into()) as u8 {
            let Candidates { routes, pairs, .. } = &mut candidates;
            // A rail gains nothing from a device that another lane uses, on either side.
            pairs.retain(|pair| pair.path.ports_shared_with(&used) == 0);
            if !is_rdma {
                routes.retain(|route| route.device != used.device && !route.path().is_like(&used));
                routes.retain(|route| !failures.includes(&route.path()));
            } else if pairs.is_empty() {
                return;
            }
            (self.id.lane, failures) = (lane, Failures::default());
            let answered = self.race(&candidates, timeout, &mut failures).await;
            let Some(Ok(linked)) = answered.map(|answered| self.choose(answered, &failures)) else {
                return self.fail(failures.to_error(), &failures);
            };
            used = linked.path.clone();
            self.local.mailbox.post(ControlEvent::Linked { linked, opens: false });
        }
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
        let Answered { handshake, answer, choice } = answered;
        let mut linked = choice.into_link(&self.local, self.id, handshake, &answer.fields.params)?;
        (linked.dialled, linked.tried) = (Some(self.address.clone()), failures.paths());
        Ok(linked)
    }

    fn fail(&self, error: Error, failures: &Failures) {
        self.local.mailbox.post(ControlEvent::Failed { id: self.id, error, tried: failures.paths() });
    }
}
