//! Finding an RDMA path inside a handshake.
//!
//! The dialler probes pairs of ports, one at a time. For each, both sides make a link and exchange its addresses, and
//! the dialler sends a message over it. Only a path that delivers that message is used.

use std::time::{Duration, Instant};

use foldhash::HashSet;
use rucx_verbs::{BULK_MESSAGE, Iface, Link, LinkAddress, Service};
use tokio::time::timeout;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{PortPair, poll_until};
use crate::config::FOREVER;
use crate::connect::handshake::{
    Answer, Channel, Handshake, HandshakeParams, Medium, Record, Section, Verdict,
};
use crate::connect::race::{Failures, unreachable};
use crate::connect::registry::Choice;
use crate::connect::{ContextShared, LocalSide, Path};
use crate::transport::NewLink;
use crate::transport::verbs::{self, Devices, PROBE};
use crate::{Error, ErrorKind, Result};

/// How many pairs may be silent besides one for each port, before the search ends. Together they get three fifths of the time.
const SPARE_ATTEMPTS: usize = 2;
/// A probe names a service by its index here.
const SERVICES: [Service; 3] = [Service::Rc, Service::Ud, Service::UdWithRc];

/// One side's end of the link that is probed.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ProbeAddress {
    link: LinkAddress,
    /// The indices of the sender's port, and of the receiver's.
    from: u8,
    to: u8,
    service: u8,
}

impl ProbeAddress {
    fn of(record: &Record<Answer>) -> Result<Self> {
        if let Some(text) = record.section(Section::ProbeError) {
            let text = String::from_utf8_lossy(text.0);
            return Err(unreachable(format_args!("on the peer's side, {}", text.escape_debug())));
        }
        let address =
            record.section(Section::ProbeAddress).and_then(|bytes| Self::read_from_bytes(bytes.0).ok());
        address.ok_or_else(|| record.fields.verdict.out_of_place())
    }
}

/// A link that is connected to its other end.
pub(crate) struct ProbedLink {
    link: verbs::NewLink,
    path: Path,
}

impl ProbedLink {
    /// Connects a link from [`open`]. The dialler does so second.
    fn connect(
        local: &LocalSide,
        raw: Link,
        peer: &ProbeAddress,
        context: u64,
        is_dialler: bool,
    ) -> Result<Self> {
        let timeout = Some(local.peer_timeout())
            .filter(|&timeout| timeout < FOREVER)
            .map(|timeout| local.link_timeout(timeout));
        raw.connect(&peer.link, is_dialler, timeout)?;
        let path = super::path(raw.iface().port(), raw.iface().service(), *peer.link.port());
        let devices = local.context.rdma().expect("the link is on one of them").clone();
        let (port, peer, failover) = (peer.from, *peer.link.port(), local.failover);
        Ok(Self { link: verbs::NewLink { raw, devices, context, port, peer, timeout, failover }, path })
    }

    pub fn into_link(self, channel: Channel) -> (NewLink, Path) {
        // A device tells nobody when a process dies, but the kernel closes its sockets.
        if channel.medium == Medium::Tcp
            && let Err(error) = self.link.raw.watch_socket(channel.socket)
        {
            tracing::debug!("only its silence will tell of a peer's end: {error}");
        }
        (NewLink::Verbs(self.link), self.path)
    }

    /// Whether a message gets through. It fills its packets, so that an MTU that is too large shows too.
    async fn delivers(&self) -> bool {
        let (link, mut is_sent) = (&self.link.raw, false);
        poll_until(|| {
            is_sent = is_sent || link.batch().send(BULK_MESSAGE, |room| room.fill(PROBE));
            link.iface().progress();
            link.has_ended() || (is_sent && link.is_delivered())
        })
        .await;
        !link.has_ended()
    }
}

/// Makes a link on one of our ports. The peer may have named the port and the service, so both are checked.
fn open(LocalSide { context, mailbox, .. }: &LocalSide, port: u8, service: Service) -> Result<Link> {
    let needed: &[_] = if service == Service::UdWithRc { &[Service::Rc, Service::Ud] } else { &[service] };
    if let Some(devices) = context.rdma()
        && let Some(port) = devices.ports.get(usize::from(port))
        && needed
            .iter()
            .all(|&needed| Devices::services(&context.config, port).any(|allowed| allowed == needed))
    {
        port.check_active()?;
        return Ok(devices.iface(&mailbox.ifaces, &mailbox.doorbell, port, service)?.open()?);
    }
    Err(unreachable("TLS or NET_DEVICES rules it out"))
}

fn send_probe(local: &LocalSide, handshake: &mut Handshake, kind: Section, contents: &[u8]) -> Result<()> {
    let allows_tcp = local.context.allows_tcp(&handshake.channel);
    let params = HandshakeParams::new(local).with(HandshakeParams::ALLOWS_TCP, allows_tcp);
    handshake.send(Answer { verdict: Verdict::Probe, params }, &kind.encode(contents))
}

/// The dialler's part. `allows_tcp` says whether the handshake's own socket would do as well.
pub(crate) async fn probe(
    local: &LocalSide,
    handshake: &mut Handshake,
    pairs: &[PortPair],
    allows_tcp: bool,
    limit: Duration,
    failures: &mut Failures,
) -> Result<Choice> {
    let (start, context) = (Instant::now(), &*local.context);
    let (mut untried, mut silent, mut has_fallback) = (Vec::from_iter(pairs), 0, false);
    let attempts =
        count_ports(pairs, |pair| pair.ours).max(count_ports(pairs, |pair| pair.theirs)) + SPARE_ATTEMPTS;
    while silent < attempts
        && let Some(pair) = take_next(&mut untried, pairs, context)
    {
        // Only the peer's answer tells whether it would take TCP, so the first pair goes as far as that in any case.
        let has_failed = pair.has_failed(context);
        if has_failed && has_fallback {
            failures.push(pair.path.clone(), was_silent());
            continue;
        }
        let opened = open(local, pair.ours, pair.service);
        let Ok(link) = opened.map_err(|error| failures.push(pair.path.clone(), error)) else { continue };
        let service = SERVICES.iter().position(|&service| service == pair.service).unwrap_or(0) as u8;
        let ours = ProbeAddress { link: link.address(), from: pair.ours, to: pair.theirs, service };
        send_probe(local, handshake, Section::ProbeAddress, ours.as_bytes())?;
        let reply = handshake.receive_answer().await?;
        let theirs = reply.fields.params;
        has_fallback = allows_tcp && theirs.has(HandshakeParams::ALLOWS_TCP);
        if has_failed && has_fallback {
            failures.push(pair.path.clone(), was_silent());
            continue;
        }
        let is_last = untried.is_empty() || silent + 1 == attempts;
        // The last chance gets all the time but what it takes to report its failure.
        let time = if is_last && !has_fallback {
            (limit / 10 * 9).saturating_sub(start.elapsed())
        } else {
            limit.min(context.config.connect_timeout) / 5 * 3 / attempts as u32
        };
        let connect = |peer| ProbedLink::connect(local, link, &peer, theirs.context.get(), true);
        let error = match ProbeAddress::of(&reply).and_then(connect) {
            Ok(probed) if timeout(time, probed.delivers()).await == Ok(true) => {
                pair.note(context, true);
                return Ok(Choice::Verbs(Box::new(probed)));
            }
            Ok(_) => {
                pair.note(context, false);
                silent += 1;
                Error::new(ErrorKind::TimedOut, format!("nothing got through within {time:.1?}"))
            }
            Err(error) => error,
        };
        failures.push(pair.path.clone(), error);
    }
    Ok(Choice::Tcp)
}

fn was_silent() -> Error {
    Error::new(ErrorKind::TimedOut, "nothing got through within the last minute")
}

fn count_ports(pairs: &[PortPair], port: impl Fn(&PortPair) -> u8) -> usize {
    pairs.iter().map(port).collect::<HashSet<_>>().len()
}

/// Takes the best pair among those whose ports are in the fewest that have failed, so that a dead port costs one attempt.
fn take_next<'a>(
    untried: &mut Vec<&'a PortPair>,
    all: &[PortPair],
    context: &ContextShared,
) -> Option<&'a PortPair> {
    let failed: Vec<_> = all.iter().filter(|pair| pair.has_failed(context)).collect();
    let suspicion = |pair: &PortPair| {
        let shared = failed.iter().map(|other| other.path.ports_shared_with(&pair.path));
        (shared.clone().max() == Some(2), shared.sum::<usize>())
    };
    let next = (0..untried.len()).min_by_key(|&index| suspicion(untried[index]))?;
    Some(untried.remove(next))
}

/// Ends the probes with `verdict`, and says whether the last one's link is kept.
pub(crate) fn end_probes(handshake: &mut Handshake, verdict: Verdict, choice: &Choice) -> Result<()> {
    let sections = if let Choice::Verbs(_) = choice { Section::KeepProbed.encode(&[]) } else { Vec::new() };
    handshake.send(Answer::from(verdict), &sections)
}

/// The acceptor's part. It returns the verdict that ends the probes, and the dialler's choice.
pub(crate) async fn answer_probes(
    local: &LocalSide,
    handshake: &mut Handshake,
    theirs: &HandshakeParams,
) -> Result<(Verdict, Choice)> {
    let mut probed: Option<ProbedLink> = None;
    loop {
        // The dialler's message is acknowledged only while this end makes progress, and its worker may be computing.
        let iface = probed.as_ref().map(|probed| probed.link.raw.iface().clone());
        let record = tokio::select! {
            record = handshake.receive_answer() => record?,
            () = poll_until(|| iface.as_ref().map(Iface::progress).is_none()), if iface.is_some() => continue,
        };
        if record.fields.verdict != Verdict::Probe {
            let kept = probed.filter(|_| record.section(Section::KeepProbed).is_some());
            return Ok((record.fields.verdict, kept.map(Box::new).map_or(Choice::Tcp, Choice::Verbs)));
        }
        let peer = ProbeAddress::of(&record)?;
        let service = SERVICES.get(usize::from(peer.service)).ok_or_else(|| Verdict::Probe.out_of_place())?;
        let link = open(local, peer.to, *service);
        let result =
            link.and_then(|link| ProbedLink::connect(local, link, &peer, theirs.context.get(), false));
        match &result {
            Ok(new) => {
                let ours =
                    ProbeAddress { link: new.link.raw.address(), from: peer.to, to: peer.from, ..peer };
                send_probe(local, handshake, Section::ProbeAddress, ours.as_bytes())?;
            }
            Err(error) => send_probe(local, handshake, Section::ProbeError, error.to_string().as_bytes())?,
        }
        probed = result.ok();
    }
}
