//! Setting up RDMA: its section of an address, and which pairs of ports could lead to a peer.

mod health;
mod probe;
mod ud_manager;

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rucx_verbs::{Iface, Port, PortAddress, Service};
use rustix_futex_sync::Mutex;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use self::health::Health;
pub(super) use self::probe::{ProbedLink, answer_probes, end_probes, probe};
use self::ud_manager::UdConnectionManager;
use super::handshake::Channel;
use super::ranking::Rank;
use super::{Address, ContextShared, Path, Task};
use crate::Result;
use crate::codec::Fields;
use crate::memory::device;
use crate::sys::topology::{Distance, Place};
use crate::transport::verbs::Devices;

/// From this many expected endpoints on, messages go by UD, since RC needs a queue pair for each.
const MANY_ENDPOINTS: usize = 256;
/// How long a destroyed worker's queues are kept while peers have not acknowledged what it sent.
const LINGER: Duration = Duration::from_secs(4);

/// The flags of a [`PortEntry`].
const RC: u8 = 1;
const UD: u8 = 2;
const PREFERS_UD: u8 = 4;
/// The port is in another NUMA node than its process, or another port is nearer to that process's GPUs.
const FAR: u8 = 8;

/// What a context keeps for RDMA.
#[derive(Default)]
pub(super) struct State {
    devices: OnceLock<Option<Arc<Devices>>>,
    processors: OnceLock<Place>,
    health: Mutex<Health>,
    ud_managers: Mutex<HashMap<u8, Arc<UdConnectionManager>>>,
}

impl ContextShared {
    /// The RDMA ports that may be used, if there is one. The first call opens them.
    pub fn rdma(&self) -> Option<&Arc<Devices>> {
        self.verbs
            .devices
            .get_or_init(|| Devices::find(&self.config))
            .as_ref()
            .filter(|_| !self.must_encrypt())
    }

    fn must_encrypt(&self) -> bool {
        self.config.encryption == crate::config::Encryption::Required
    }

    /// The ports that would be used but for `ENCRYPTION`.
    pub fn unencrypted_paths(&self) -> impl Iterator<Item = Path> {
        let devices = self.verbs.devices.get().filter(|_| self.must_encrypt()).into_iter().flatten();
        let why = "RDMA is not encrypted, and ENCRYPTION is required";
        devices
            .flat_map(|devices| &devices.ports)
            .map(move |port| Path::new("rc", port.name()).passed_over(why))
    }

    /// Those ports, each with the index by which peers know it.
    fn rdma_ports(&self) -> impl Iterator<Item = (u8, &Arc<Port>)> {
        (0..=u8::MAX).zip(self.rdma().into_iter().flat_map(|devices| &devices.ports))
    }

    /// From each port to the nearest GPU that this process uses, or without one to its processors. With each, whether
    /// peers should avoid the port for that.
    fn distances(&self) -> Vec<(Distance, bool)> {
        let Some(devices) = self.rdma() else { return Vec::new() };
        let gpus = device::places_in_use(&self.config);
        let to_gpu = |port: &Place| gpus.iter().map(|gpu| port.distance(gpu)).min();
        let nearest = devices.places.iter().filter_map(to_gpu).min();
        let measure = |port: &Place| match to_gpu(port) {
            Some(distance) => (distance, Some(distance) > nearest),
            None => {
                let distance = port.distance(self.verbs.processors.get_or_init(Place::of_process));
                (distance, distance == Distance::OtherNode)
            }
        };
        devices.places.iter().map(measure).collect()
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct PortEntry {
    address: PortAddress,
    /// Flags in the low byte, and above it the number of the queue pair that accepts handshakes, or 0.
    word: U32,
}

impl PortEntry {
    fn qp_number(&self) -> u32 {
        self.word.get() >> 8
    }
}

/// A context's ports, as its workers' addresses list them.
#[derive(Clone, Default)]
pub(super) struct Section(Vec<PortEntry>);

impl Section {
    pub fn encode(&self) -> Option<Vec<u8>> {
        (!self.0.is_empty()).then(|| self.0.as_bytes().to_vec())
    }

    pub fn decode(fields: Fields<'_>) -> Option<Self> {
        Some(Self(<[PortEntry]>::ref_from_bytes(fields.0).ok()?.to_vec()))
    }
}

fn flags(context: &ContextShared, port: &Port) -> u8 {
    let has_many = context.config.expected_endpoints.is_some_and(|count| count >= MANY_ENDPOINTS);
    let flag = |service| if service == Service::Rc { RC } else { UD };
    Devices::services(&context.config, port).map(flag).sum::<u8>() | if has_many { PREFERS_UD } else { 0 }
}

fn path(port: &Port, service: Service, peer: PortAddress) -> Path {
    Path { port: Some(peer), ..Path::new(if service == Service::Rc { "rc" } else { "ud" }, port.name()) }
}

pub(super) fn resources(context: &ContextShared) -> Vec<(&'static str, String)> {
    let mut resources = Vec::new();
    for (_, port) in context.rdma_ports() {
        for service in Devices::services(&context.config, port) {
            resources
                .push((if service == Service::Rc { "rc_verbs" } else { "ud_verbs" }, port.name().to_owned()));
        }
    }
    resources
}

/// Has each port accept handshakes over UD. One that cannot is still listed, for handshakes over TCP.
pub(super) fn listen(context: &Arc<ContextShared>, service: &super::Service) -> Result<(Section, Vec<Task>)> {
    let (mut entries, mut tasks) = (Vec::new(), Vec::new());
    for ((index, port), (_, is_far)) in context.rdma_ports().zip(context.distances()) {
        let manager = UdConnectionManager::of(context, index, |work| tasks.push(service.spawn(work)));
        let manager = manager.inspect_err(|error| tracing::warn!("{} takes no calls: {error}", port.name()));
        let flags = flags(context, port) | if is_far { FAR } else { 0 };
        let word = manager.map_or(0, |manager| manager.qp_number) << 8 | u32::from(flags);
        entries.push(PortEntry { address: *port.address(), word: word.into() });
    }
    Ok((Section(entries), tasks.into_iter().collect::<Result<_>>()?))
}

/// One of our ports and one of the peer's, by their indices in the two lists.
pub(super) struct PortPair {
    ours: u8,
    theirs: u8,
    service: Service,
    entry: PortEntry,
    pub path: Path,
}

impl PortPair {
    /// Whether it, or its port on this side, has lately been silent.
    pub fn has_failed(&self, context: &ContextShared) -> bool {
        context.verbs.health.lock().has_failed((self.ours, self.entry.address))
    }

    fn note(&self, context: &ContextShared, has_worked: bool) {
        context.verbs.health.lock().note((self.ours, self.entry.address), has_worked);
    }

    pub fn accepts_ud_handshakes(&self) -> bool {
        self.entry.qp_number() != 0
    }

    /// Opens a channel for a handshake over UD.
    pub fn connect(&self, context: &Arc<ContextShared>, timeout: Duration) -> Result<Channel> {
        UdConnectionManager::of(context, self.ours, |work| drop(tokio::spawn(work)))?
            .connect(&self.entry, timeout)
    }
}

/// The pairs that could lead to a worker, best first.
pub(super) fn plan(context: &ContextShared, address: &Address) -> Vec<PortPair> {
    let (mut pairs, distances) = (Vec::new(), LazyCell::new(|| context.distances()));
    // The peer's ports come first, so that a peer without any does not make us open ours.
    for (theirs, &entry) in (0..=u8::MAX).zip(&address.sections().verbs.0) {
        for (ours, port) in context.rdma_ports() {
            let (own, other) = (flags(context, port), entry.word.get() as u8);
            let service = match own & other & (RC | UD) {
                0 => continue,
                RC => Service::Rc,
                UD => Service::Ud,
                _ if (own | other) & PREFERS_UD != 0 => Service::UdWithRc,
                _ => Service::Rc,
            };
            let Some(affinity) = port.address().affinity(&entry.address) else { continue };
            let pair = PortPair { ours, theirs, service, entry, path: path(port, service, entry.address) };
            let rank = Rank {
                has_failed: pair.has_failed(context),
                speed: Reverse(port.address().megabits_to(&entry.address)),
                distance: distances[usize::from(ours)].0,
                doubt: 128 - affinity as u8,
            };
            // In a cluster of like hosts, ports of equal index are on the same rail.
            pairs.push(((rank, other & FAR != 0, ours.abs_diff(theirs), ours), pair));
        }
    }
    pairs.sort_by_key(|(rank, _)| *rank);
    pairs.into_iter().map(|(_, pair)| pair).collect()
}

/// A completion channel is its worker's to sleep on, so the service thread polls, ever less often.
async fn poll_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        tokio::time::sleep((start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(16)))
            .await;
    }
}

/// Makes progress on a destroyed worker's queues until its peers have what it sent.
pub(super) fn linger(service: &super::Service, ifaces: Vec<Iface>) {
    if !service.is_inherited() && ifaces.iter().any(Iface::is_closing) {
        let is_over = move || {
            ifaces.iter().for_each(Iface::progress);
            !ifaces.iter().any(Iface::is_closing)
        };
        service.finish(async { _ = tokio::time::timeout(LINGER, poll_until(is_over)).await });
    }
}
