//! The side that copies: what it has mapped of one exporter's memory, and the thread that maps and unmaps it.
//!
//! Imports are found by address, but an address may come to hold other memory. A region's imports are valid until its grant is
//! revoked, and those for a message if their fingerprint is the one that its sender has just taken.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rustix_futex_sync::Mutex;

use super::fingerprint;
use super::tables::{Grants, Offers, Table};
use super::wire::{self, Reply, Request};
use crate::ErrorKind;
use crate::memory::Extent;
use crate::memory::device::GpuRun;
use crate::memory::device::devices::Device;
use crate::memory::device::driver::{Export, Owner, Segment};
use crate::sys::fork::{Birth, Descriptor};
use crate::sys::packets::Packets;
use crate::sys::spawn_without_signals;

/// After this long, an answer is no longer worth a worker's spinning.
const OVERDUE: Duration = Duration::from_millis(20);
/// Failures wait for whoever asked, who may have been cancelled meanwhile.
const MAX_FAILURES: usize = 1024;

/// Memory of the exporter's that may be copied.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Region(Extent),
    Offer { id: u64, fingerprint: u64 },
}

pub(crate) enum Lookup {
    Ready(Route),
    /// The exporter has been asked, and should answer within microseconds.
    Pending,
    /// It was asked a while ago, and may be stopped.
    Overdue,
    /// This memory is not shared, or is gone.
    Unshared,
    /// The driver would not map it.
    Refused,
}

/// Where a device finds some of the exporter's bytes, for as long as the guard lives.
pub(crate) struct Route {
    /// The address and the length of each part, in order.
    pub(in crate::memory::device) parts: Vec<(u64, usize)>,
    pub(in crate::memory::device) guard: Arc<Guard>,
}

/// A connection to one exporter. Dropping it unmaps everything, and tells the exporter that no copy runs.
pub(crate) struct Session {
    shared: Arc<Shared>,
    birth: Birth,
}

struct Shared {
    socket: Packets,
    is_local: bool,
    started: Instant,
    tables: OnceLock<(Arc<Grants>, Offers)>,
    has_ended: AtomicBool,
    state: Mutex<State>,
}

/// A device of ours, and a region's id or an offer's fingerprint.
type Name = (u64, u64);

#[derive(Default)]
struct State {
    /// By device and first address.
    imports: BTreeMap<(u64, u64), Arc<Import>>,
    leases: HashMap<Name, Arc<Lease>>,
    /// Oldest first, which is the order of the answers.
    questions: VecDeque<Question>,
    /// The questions whose answers have left nothing to keep.
    failures: VecDeque<Name>,
}

struct Question {
    device: Arc<Device>,
    source: Source,
    /// The exporter's addresses that are wanted.
    range: (u64, usize),
    asked: Instant,
    /// The driver has refused a segment, but may not next time.
    may_retry: bool,
}

struct Import {
    segment: Segment,
    /// Its address here. A refusal that would recur is kept too, as an import without one.
    mapping: Option<(u64, Owner)>,
    /// Declared last, so that it is released after the unmapping.
    grant: Grant,
}

/// An open region.
struct Lease {
    extent: Extent,
    /// They cover it, unless the exporter cannot share it or is this process.
    imports: Option<Vec<Arc<Import>>>,
    grant: Grant,
}

struct Grant(Arc<Grants>, u64);

impl Grant {
    fn is_revoked(&self) -> bool {
        self.0.is_revoked(self.1)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.0.release(self.1);
    }
}

impl Source {
    fn name(self, device: &Device) -> Name {
        match self {
            Self::Region(Extent { id, .. }) | Self::Offer { fingerprint: id, .. } => (device.id, id),
        }
    }
}

impl Session {
    pub(super) fn start(socket: Packets, context: u64) -> io::Result<Arc<Self>> {
        socket.send(&Request::Hello { context }.encode(), &[])?;
        let shared = Arc::new(Shared {
            is_local: socket.stays_in_process(),
            socket,
            started: Instant::now(),
            tables: OnceLock::new(),
            has_ended: AtomicBool::new(false),
            state: Mutex::default(),
        });
        let session = Arc::new(Self { shared: shared.clone(), birth: Birth::now() });
        spawn_without_signals("rucx-import", move || {
            while shared.receive().is_some() && !shared.has_ended.load(SeqCst) {}
            shared.end();
        })?;
        Ok(session)
    }

    /// Whether it is known that the device of `run` cannot copy to or from the region.
    pub fn lacks_route(&self, run: &GpuRun, extent: Extent) -> bool {
        let state = self.shared.state.lock();
        let lease = state.leases.get(&Source::Region(extent).name(&run.device));
        let is_mapped = |imports: &Vec<Arc<Import>>| imports.iter().all(|import| import.mapping.is_some());
        self.shared.has_ended.load(SeqCst)
            || lease
                .is_some_and(|lease| !self.shared.is_local && !lease.imports.as_ref().is_some_and(is_mapped))
    }

    /// How the device of `run` reads or `writes` the `length` bytes at the exporter's `address`. Finding a route to an offer
    /// takes that offer. This never waits.
    pub fn find_route(
        self: &Arc<Self>,
        run: &GpuRun,
        source: Source,
        range: (u64, usize),
        writes: bool,
    ) -> Lookup {
        let shared = &*self.shared;
        let mut state = shared.state.lock();
        if shared.has_ended.load(SeqCst) {
            return Lookup::Unshared;
        }
        let Some((grants, offers)) = shared.tables.get() else { return wait_since(shared.started) };
        let parts = |imports: Option<&[Arc<Import>]>| match imports {
            _ if shared.is_local => Ok(vec![range]),
            Some(imports) => translate(imports, range).ok_or(Lookup::Refused),
            None => Err(Lookup::Unshared),
        };
        let found = match source {
            Source::Region(extent) => {
                let Some(lease) = state.leases.get(&source.name(&run.device)) else {
                    return shared.ask(&mut state, run, source, (extent.address, extent.length));
                };
                parts(lease.imports.as_deref()).and_then(|parts| {
                    let may_copy = lease.extent == extent && grants.begin_copy(lease.grant.1, writes);
                    if may_copy {
                        Ok((parts, Right::Region(lease.clone(), writes)))
                    } else {
                        Err(Lookup::Unshared)
                    }
                })
            }
            Source::Offer { id, fingerprint } => {
                let imports = state.imports_of_offer(run.device.id, range, fingerprint);
                if imports.is_none() && fingerprint != 0 && !shared.is_local {
                    return shared.ask(&mut state, run, source, range);
                }
                parts(imports.as_deref()).and_then(|parts| {
                    if offers.take(id) {
                        Ok((parts, Right::Offer { id, _imports: imports }))
                    } else {
                        Err(Lookup::Unshared)
                    }
                })
            }
        };
        match found {
            Ok((parts, right)) => {
                Lookup::Ready(Route { parts, guard: Arc::new(Guard { right, session: self.clone() }) })
            }
            Err(lookup) => lookup,
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            // A forked child must not call the driver, nor release its parent's grants.
            std::mem::forget(self.shared.clone());
        } else {
            self.shared.end();
            self.shared.socket.shut_down();
        }
    }
}

fn wait_since(time: Instant) -> Lookup {
    if time.elapsed() < OVERDUE { Lookup::Pending } else { Lookup::Overdue }
}

/// The parts of a range that `imports` cover, unless one of them is not mapped.
fn translate(imports: &[Arc<Import>], (address, length): (u64, usize)) -> Option<Vec<(u64, usize)>> {
    let end = address + length as u64;
    let first = imports.partition_point(|import| import.segment.end() <= address);
    let part = |Import { segment, mapping, .. }: &Import| {
        let start = address.max(segment.base);
        Some((mapping.as_ref()?.0 + (start - segment.base), (end.min(segment.end()) - start) as usize))
    };
    imports[first..]
        .iter()
        .take_while(|import| import.segment.base < end)
        .map(|import| part(import))
        .collect()
}

impl State {
    /// The imports that cover a range without a gap.
    fn cover(&self, device: u64, (mut address, length): (u64, usize)) -> Option<Vec<Arc<Import>>> {
        let (end, mut found) = (address.checked_add(length as u64)?, Vec::new());
        while address < end {
            let (_, import) = self.imports.range((device, 0)..=(device, address)).next_back()?;
            if import.segment.end() <= address || import.grant.is_revoked() {
                return None;
            }
            address = import.segment.end();
            found.push(import.clone());
        }
        Some(found)
    }

    fn imports_of_offer(&self, device: u64, range: (u64, usize), wanted: u64) -> Option<Vec<Arc<Import>>> {
        self.cover(device, range)
            .filter(|imports| fingerprint(imports.iter().map(|import| &import.segment)) == wanted)
    }
}

// What takes something out of the state drops it after the lock, since unmapping is slow.
impl Shared {
    fn ask(&self, state: &mut State, run: &GpuRun, source: Source, range: (u64, usize)) -> Lookup {
        let name = source.name(&run.device);
        if let Some(index) = state.failures.iter().position(|failed| *failed == name) {
            state.failures.remove(index);
            return Lookup::Refused;
        }
        if let Some(question) = state.questions.iter().find(|asked| asked.source.name(&asked.device) == name)
        {
            return wait_since(question.asked);
        }
        let request = match source {
            Source::Region(extent) => Request::Region(extent.words()),
            Source::Offer { id, .. } => Request::Offer { id },
        };
        if !self.socket.try_send(&request.encode()) {
            return Lookup::Overdue;
        }
        let (device, asked) = (run.device.clone(), Instant::now());
        state.questions.push_back(Question { device, source, range, asked, may_retry: false });
        Lookup::Pending
    }

    /// Handles one packet. Returns `None` if the session is over.
    fn receive(&self) -> Option<()> {
        let mut room = [0; wire::LONGEST];
        let (packet, mut files) = self.socket.receive(&mut room)?;
        let reply = Reply::decode(packet)?;
        if reply == Reply::Tables {
            let [grants, offers] = <[Descriptor; 2]>::try_from(files).ok()?.map(Table::map);
            return self.tables.set((Arc::new(Grants(grants.ok()?)), Offers(offers.ok()?))).ok();
        }
        let (grants, _) = self.tables.get()?;
        if grants.take_revocations() {
            self.release_revoked();
        }
        match reply {
            Reply::Segment { grant, segment, handle_kind, handle } => {
                let export = Export { kind: handle_kind, bytes: handle, file: files.pop() };
                self.import(segment, &export, Grant(grants.clone(), grant))?;
            }
            Reply::Done { grant } => {
                self.finish_answer((grant != 0).then(|| Grant(grants.clone(), grant)))?
            }
            Reply::Tables | Reply::Revoked => {}
        }
        Some(())
    }

    fn import(&self, segment: Segment, export: &Export, grant: Grant) -> Option<()> {
        let mut state = self.state.lock();
        let device = state.questions.front()?.device.clone();
        let place = (device.id, segment.base);
        if state
            .imports
            .get(&place)
            .is_some_and(|known| known.segment == segment && !known.grant.is_revoked())
        {
            return Some(());
        }
        // What lay there before has been freed, and the driver refuses to map both.
        let before = state.imports.range((device.id, 0)..(device.id, segment.end())).rev();
        let stale =
            Vec::from_iter(before.take_while(|(_, old)| old.segment.end() > segment.base).map(|(at, _)| *at));
        let stale = Vec::from_iter(stale.iter().map(|at| state.imports.remove(at)));
        drop(state);
        drop(stale);

        let imported = device.context.import(export, segment.length as usize);
        let mut state = self.state.lock();
        if let Err(error) = &imported {
            tracing::debug!("a same-host peer's GPU memory will be staged through the host's: {error}");
            if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Exhausted) {
                state.questions.front_mut()?.may_retry = true;
                return Some(());
            }
        }
        let import = Arc::new(Import { segment, mapping: imported.ok(), grant });
        // Its revocation may have been noticed before it came, and would not be again.
        if !import.grant.is_revoked() {
            state.imports.insert(place, import.clone());
        }
        drop(state);
        Some(())
    }

    fn finish_answer(&self, grant: Option<Grant>) -> Option<()> {
        let mut state = self.state.lock();
        let Question { device, source, range, may_retry, .. } = state.questions.pop_front()?;
        let name = source.name(&device);
        match (source, grant) {
            (Source::Region(extent), Some(grant)) if !may_retry && !grant.is_revoked() => {
                let imports = state.cover(device.id, range);
                state.leases.insert(name, Arc::new(Lease { extent, imports, grant }));
            }
            (Source::Offer { fingerprint, .. }, _)
                if state.imports_of_offer(device.id, range, fingerprint).is_some() => {}
            _ => {
                if state.failures.len() == MAX_FAILURES {
                    state.failures.pop_front();
                }
                state.failures.push_back(name);
            }
        }
        Some(())
    }

    fn release_revoked(&self) {
        let mut state = self.state.lock();
        let leases = Vec::from_iter(state.leases.extract_if(|_, lease| lease.grant.is_revoked()));
        let imports = Vec::from_iter(state.imports.extract_if(.., |_, import| import.grant.is_revoked()));
        drop(state);
        drop((leases, imports));
    }

    fn end(&self) {
        self.has_ended.store(true, SeqCst);
        let state = std::mem::take(&mut *self.state.lock());
        drop(state);
    }
}

/// Keeps the exporter's memory mapped, and its region open, while a device copies.
pub(in crate::memory::device) struct Guard {
    right: Right,
    /// Declared last: hanging up lets the exporter free its memory.
    session: Arc<Session>,
}

enum Right {
    /// With whether the copy writes.
    Region(Arc<Lease>, bool),
    Offer {
        id: u64,
        _imports: Option<Vec<Arc<Import>>>,
    },
}

impl Guard {
    /// Whether the exporter has kept the memory so far.
    pub fn is_intact(&self) -> bool {
        let Shared { tables, has_ended, .. } = &*self.session.shared;
        let Some((grants, offers)) = tables.get().filter(|_| !has_ended.load(SeqCst)) else { return false };
        match &self.right {
            Right::Region(lease, _) => !grants.is_void(lease.grant.1),
            Right::Offer { id, .. } => offers.is_still_taken(*id),
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Right::Region(lease, writes) = &self.right
            && !self.session.birth.is_inherited()
        {
            lease.grant.0.end_copy(lease.grant.1, *writes);
        }
    }
}
