//! Finding an RDMA path inside a handshake.
//!
//! The dialler proposes pairs of ports, one at a time. For each, both sides make a link and swap its
//! tickets, and the dialler sends a message over it. Only a path that delivers that message is used.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_verbs::{BULK_MESSAGE, Link, Port, PortAddress, Rail, Service, Ticket};
use tokio::time::{sleep, timeout};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::handshake::{Answer, Handshake, Record, section, verdict};
use super::mailbox::Mailbox;
use super::routes::{Failures, Leads};
use super::terms::HandshakeParams;
use super::{Address, ContextShared, Path};
use crate::codec::push_section;
use crate::transport::verbs::{Devices, NewLink, PROBE};
use crate::{Error, ErrorKind, Result};

/// From this many expected endpoints on, datagrams are preferred.
const MANY_ENDPOINTS: usize = 256;
/// How many pairs may be silent before the search ends. Each may take a fifth of the time.
const MOST_SILENT: usize = 3;
/// How often a link that is being tried is looked at, at first and at last.
const GLANCES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(16)];

const CONNECTIONS: u8 = 1;
const DATAGRAMS: u8 = 2;
const PREFERS_DATAGRAMS: u8 = 4;

/// A port, as a worker's address lists it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct PortEntry {
    pub address: PortAddress,
    /// Flags in the low byte, and above it the number of the queue pair that takes calls, or 0.
    word: U32,
}

impl PortEntry {
    pub fn new(site: &ContextShared, port: &Port, queue: u32) -> Self {
        Self { address: *port.address(), word: (queue << 8 | u32::from(flags(site, port))).into() }
    }

    pub fn queue(&self) -> u32 {
        self.word.get() >> 8
    }
}

fn flags(site: &ContextShared, port: &Port) -> u8 {
    let many = site.config.expected_endpoints.is_some_and(|count| count >= MANY_ENDPOINTS);
    let flag = |service| if service == Service::Connection { CONNECTIONS } else { DATAGRAMS };
    Devices::services(&site.config, port).map(flag).sum::<u8>() | if many { PREFERS_DATAGRAMS } else { 0 }
}

/// One of our ports and one of the peer's, by their places in the two lists.
#[derive(Clone)]
pub(super) struct Pair {
    pub ours: u8,
    theirs: u8,
    service: Service,
    pub entry: PortEntry,
    pub path: Path,
}

impl Leads for &Pair {
    fn path(&self) -> Path {
        self.path.clone()
    }
}

/// The pairs that could lead to a worker, best first.
pub(super) fn plan(site: &ContextShared, address: &Address) -> Vec<Pair> {
    let entries = &address.ways().rdma;
    let devices = (!entries.is_empty()).then(|| site.rdma()).flatten();
    let mut pairs = Vec::new();
    for (ours, port) in (0..=u8::MAX).zip(devices.iter().flat_map(|devices| &devices.ports)) {
        for (theirs, &entry) in (0..=u8::MAX).zip(entries) {
            let (own, other) = (flags(site, port), entry.word.get() as u8);
            let service = match own & other & (CONNECTIONS | DATAGRAMS) {
                0 => continue,
                CONNECTIONS => Service::Connection,
                both if both == DATAGRAMS || (own | other) & PREFERS_DATAGRAMS != 0 => Service::Datagram,
                _ => Service::Connection,
            };
            let Some(affinity) = port.address().affinity(&entry.address) else { continue };
            let rank = (Reverse(affinity), Reverse(port.speed().megabits()), ours.abs_diff(theirs));
            pairs.push((
                rank,
                Pair { ours, theirs, service, entry, path: Path::rdma(port, service, entry.address) },
            ));
        }
    }
    pairs.sort_by_key(|(rank, _)| *rank);
    pairs.into_iter().map(|(_, pair)| pair).collect()
}

/// One side's half of a try.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Half {
    ticket: Ticket,
    /// The places of the sender's port, and of the receiver's.
    from: u8,
    to: u8,
    datagrams: u8,
}

/// A link that is connected to its other end.
pub(super) struct Wired {
    pub link: NewLink,
    pub path: Path,
}

/// One side of a connection that looks for an RDMA path.
pub(super) struct Seeker<'a> {
    pub site: &'a ContextShared,
    pub mailbox: &'a Mailbox,
    pub failover: bool,
}

impl Seeker<'_> {
    fn open(&self, port: u8, service: Service) -> Result<(Link, &Arc<Devices>)> {
        let unwanted = || Error::new(ErrorKind::Unreachable, "TLS or NET_DEVICES rules it out");
        let devices = self.site.rdma().ok_or_else(unwanted)?;
        let allows =
            |port: &&Arc<Port>| Devices::services(&self.site.config, port).any(|other| other == service);
        let port = devices.ports.get(usize::from(port)).filter(allows).ok_or_else(unwanted)?;
        Ok((devices.rail(&self.mailbox.rails, &self.mailbox.doorbell, port, service)?.open()?, devices))
    }

    fn wire(
        &self,
        (pipe, devices): (Link, &Arc<Devices>),
        peer: &Half,
        theirs: &HandshakeParams,
        second: bool,
    ) -> Result<Wired> {
        let timeout = self.site.timeout(self.failover);
        pipe.connect(&peer.ticket, second, timeout)?;
        let path = Path::rdma(pipe.rail().port(), pipe.rail().service(), *peer.ticket.port());
        let link = NewLink {
            pipe,
            devices: devices.clone(),
            context: theirs.context.get(),
            port: peer.from,
            timeout,
        };
        Ok(Wired { link, path })
    }

    fn send_try(&self, shake: &mut Handshake, kind: u8, contents: &[u8]) -> Result<()> {
        let mut sections = Vec::new();
        push_section(&mut sections, kind, contents);
        let terms = HandshakeParams::new(self.site, self.mailbox, self.failover)
            .carrying_messages(self.site.carries(&shake.channel));
        shake.send(&Answer { verdict: verdict::TRY, terms }, &sections)
    }

    /// The dialler's part. `may_use_tcp` says whether the handshake's own socket would do as well.
    pub async fn propose(
        &self,
        shake: &mut Handshake,
        pairs: &[Pair],
        may_use_tcp: bool,
        limit: Duration,
        failures: &mut Failures,
    ) -> Result<Option<Wired>> {
        let (start, mut silent) = (Instant::now(), 0);
        for (index, pair) in pairs.iter().enumerate() {
            let opened = match self.open(pair.ours, pair.service) {
                Ok(opened) => opened,
                Err(error) => {
                    failures.0.push((pair.path.clone(), error));
                    continue;
                }
            };
            let datagrams = (pair.service == Service::Datagram).into();
            let half = Half { ticket: opened.0.ticket(), from: pair.ours, to: pair.theirs, datagrams };
            self.send_try(shake, section::TICKET, half.as_bytes())?;
            let reply = shake.answer().await?;
            let theirs = reply.fields.terms;
            let has_fallback = may_use_tcp && theirs.carries_messages();
            let is_last = index + 1 == pairs.len() || silent + 1 == MOST_SILENT;
            let time = if is_last && !has_fallback {
                (limit / 10 * 9).saturating_sub(start.elapsed())
            } else {
                limit / 5
            };
            let error = match half_of(&reply).and_then(|peer| self.wire(opened, &peer, &theirs, true)) {
                Ok(wired) if timeout(time, prove(&wired.link.pipe)).await == Ok(true) => {
                    return Ok(Some(wired));
                }
                Ok(_) => {
                    silent += 1;
                    Error::new(ErrorKind::TimedOut, format!("nothing got through within {time:.1?}"))
                }
                Err(error) => error,
            };
            failures.0.push((pair.path.clone(), error));
            if silent == MOST_SILENT {
                break;
            }
        }
        Ok(None)
    }

    /// The called side's part. It returns the first record that is no try, and the link if that keeps it.
    pub async fn consider(
        &self,
        shake: &mut Handshake,
        theirs: &HandshakeParams,
    ) -> Result<(Answer, Option<Wired>)> {
        let mut wired: Option<Wired> = None;
        loop {
            let rail = wired.as_ref().map(|wired| wired.link.pipe.rail().clone());
            let record = tokio::select! {
                record = shake.answer() => record?,
                () = glance_until(|| rail.as_ref().map(Rail::tend).is_none()), if rail.is_some() => continue,
            };
            if record.fields.verdict != verdict::TRY {
                return Ok((record.fields, wired.filter(|_| record.section(section::KEEP).is_some())));
            }
            let peer = half_of(&record)?;
            let service = if peer.datagrams == 0 { Service::Connection } else { Service::Datagram };
            wired = match self
                .open(peer.to, service)
                .and_then(|opened| self.wire(opened, &peer, theirs, false))
            {
                Ok(new) => {
                    let half = Half { ticket: new.link.pipe.ticket(), from: peer.to, to: peer.from, ..peer };
                    self.send_try(shake, section::TICKET, half.as_bytes()).map(|()| Some(new))?
                }
                Err(error) => {
                    self.send_try(shake, section::TROUBLE, error.to_string().as_bytes()).map(|()| None)?
                }
            };
        }
    }
}

/// Ends the tries with `verdict`, and says whether the last one's link is kept.
pub(super) fn conclude(shake: &mut Handshake, verdict: u8, keep: bool) -> Result<()> {
    let mut sections = Vec::new();
    if keep {
        push_section(&mut sections, section::KEEP, &[]);
    }
    shake.send(&Answer { verdict, ..Answer::default() }, &sections)
}

fn half_of(record: &Record<Answer>) -> Result<Half> {
    if let Some(trouble) = record.section(section::TROUBLE) {
        let text = format!("on the peer's side, {}", String::from_utf8_lossy(trouble).escape_debug());
        return Err(Error::new(ErrorKind::Unreachable, text));
    }
    let half = record.section(section::TICKET).and_then(|bytes| Half::read_from_prefix(bytes).ok());
    half.map(|(half, _)| half).ok_or_else(|| record.fields.out_of_place())
}

/// Whether a message that fills its packets gets through.
async fn prove(pipe: &Link) -> bool {
    let mut sent = false;
    glance_until(|| {
        sent = sent || pipe.batch().send(BULK_MESSAGE, |room| room.fill(PROBE));
        pipe.rail().tend();
        pipe.has_ended() || (sent && pipe.is_delivered())
    })
    .await;
    !pipe.has_ended()
}

/// A rail's descriptor is its worker's to sleep on, so this thread looks at intervals.
pub(super) async fn glance_until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        sleep((start.elapsed() / 8).clamp(GLANCES[0], GLANCES[1])).await;
    }
}
