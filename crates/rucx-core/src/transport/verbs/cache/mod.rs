//! Keeps the registrations of host memory for the next transfer from or into it.
//!
//! An entry is used only while somebody vouches that its pages are still the ones behind its addresses: the kernel, or an
//! open region. It covers just the bytes of a transfer, so a peer's key opens none that were never sent.
//!
//! There is one cache in a process, as there is one limit on locked memory, and a mapping can have only one userfaultfd.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rucx_verbs::{Access, Device, Registration};
use rustix::process::{Resource, getrlimit};

use crate::sys::fork::{Birth, ProcessLocal};
use crate::sys::unmaps::UnmapMonitor;

/// Each entry takes one of a device's keys.
const MAX_ENTRIES: usize = 16 << 10;

static STATE: ProcessLocal<State> = ProcessLocal::new();

/// The memory that a transfer needs a device to reach.
pub(super) struct Need<'a> {
    pub device: &'a Arc<Device>,
    pub start: *const u8,
    pub length: usize,
    pub purpose: Purpose,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// The source of a write that this side starts.
    Write,
    /// The destination of a read.
    Read,
    /// A peer is to read it, at this address if one is given. Such a registration may be revoked, so it serves nothing else.
    Lease(Option<u64>),
}

impl Need<'_> {
    fn bytes(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.length
    }

    pub fn access(&self) -> Access {
        match self.purpose {
            Purpose::Write => Access::LOCAL_READ,
            Purpose::Read => Access::LOCAL_WRITE,
            Purpose::Lease(_) => Access::REMOTE_READ,
        }
    }

    /// Registers the memory anew.
    ///
    /// # Safety
    /// Each transfer that uses the result keeps the memory valid meanwhile.
    pub unsafe fn register(&self, extra: Access) -> rucx_verbs::Result<Arc<Registration>> {
        let address = match self.purpose {
            Purpose::Lease(Some(address)) => address,
            Purpose::Lease(None) => rucx_verbs::lease_address(self.start as u64, self.length),
            Purpose::Write | Purpose::Read => self.start as u64,
        };
        // SAFETY: by the caller's promise. Between transfers a peer can at most read pages that the kernel keeps pinned.
        unsafe {
            Registration::at(self.device, self.start.cast_mut(), self.length, self.access() | extra, address)
        }
        .map(Arc::new)
    }

    fn is_met_by(&self, registration: &Registration) -> bool {
        let is_placed = match self.purpose {
            Purpose::Lease(Some(address)) => registration.remote_of(self.start).address == address,
            _ => true,
        };
        is_placed && !registration.is_revoked()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Voucher {
    Kernel,
    /// The region with this id.
    Region(u64),
}

struct Entry {
    end: usize,
    voucher: Voucher,
    /// The count of look-ups at its latest use.
    used: u64,
    registration: Arc<Registration>,
}

/// The entries of one device with one kind of access, by their starts. None lies within another, so their ends are in order too.
struct Table {
    device: Arc<Device>,
    access: Access,
    entries: BTreeMap<usize, Entry>,
}

#[derive(Default)]
struct Entries {
    tables: Vec<Table>,
    /// The bytes and the entries of all tables.
    bytes: usize,
    count: usize,
    lookups: u64,
}

impl Entries {
    fn table(&mut self, need: &Need<'_>) -> usize {
        let (device, access) = (need.device, need.access());
        self.tables
            .iter()
            .position(|table| Arc::ptr_eq(&table.device, device) && table.access == access)
            .unwrap_or_else(|| {
                self.tables.push(Table { device: device.clone(), access, entries: BTreeMap::new() });
                self.tables.len() - 1
            })
    }

    fn find(&mut self, need: &Need<'_>, voucher: Voucher) -> Option<Arc<Registration>> {
        let (table, bytes) = (self.table(need), need.bytes());
        let (_, entry) = self.tables[table].entries.range_mut(..=bytes.start).next_back()?;
        if entry.end < bytes.end || entry.voucher != voucher || !need.is_met_by(&entry.registration) {
            return None;
        }
        self.lookups += 1;
        entry.used = self.lookups;
        Some(entry.registration.clone())
    }

    fn insert(&mut self, need: &Need<'_>, voucher: Voucher, registration: Arc<Registration>, budget: usize) {
        let (table, bytes) = (self.table(need), need.bytes());
        let nests = |start, entry: &Entry| {
            (start <= bytes.start && bytes.end <= entry.end)
                || (bytes.start <= start && entry.end <= bytes.end)
        };
        self.remove(table, &bytes, nests);
        if self.bytes + bytes.len() > budget || self.count >= MAX_ENTRIES {
            // Room for more than this one, since finding the oldest takes a sort.
            self.evict((budget - bytes.len()).min(budget / 4 * 3), MAX_ENTRIES / 4 * 3);
        }
        (self.bytes, self.count, self.lookups) = (self.bytes + bytes.len(), self.count + 1, self.lookups + 1);
        self.tables[table]
            .entries
            .insert(bytes.start, Entry { end: bytes.end, voucher, used: self.lookups, registration });
    }

    /// Removes those of a table's entries that overlap `bytes` and are `chosen`. A transfer that uses one keeps it alive.
    fn remove(&mut self, table: usize, bytes: &Range<usize>, chosen: impl Fn(usize, &Entry) -> bool) {
        let entries = &mut self.tables[table].entries;
        let overlapping = entries.range(..bytes.end).rev().take_while(|(_, entry)| entry.end > bytes.start);
        let starts: Vec<_> =
            overlapping.filter(|(start, entry)| chosen(**start, entry)).map(|(start, _)| *start).collect();
        for start in starts {
            self.bytes -= entries.remove(&start).map_or(0, |entry| entry.end - start);
            self.count -= 1;
        }
    }

    fn invalidate(&mut self, bytes: &Range<usize>, voucher: Voucher) {
        (0..self.tables.len())
            .for_each(|table| self.remove(table, bytes, |_, entry| entry.voucher == voucher));
    }

    /// Removes the entries that were used longest ago, until no more than this is left.
    fn evict(&mut self, bytes: usize, count: usize) {
        let mut all = Vec::with_capacity(self.count);
        for (index, table) in self.tables.iter().enumerate() {
            all.extend(table.entries.iter().map(|(&start, entry)| (entry.used, index, start)));
        }
        all.sort_unstable();
        for (_, table, start) in all {
            if self.bytes <= bytes && self.count <= count {
                break;
            }
            self.bytes -= self.tables[table].entries.remove(&start).map_or(0, |entry| entry.end - start);
            self.count -= 1;
        }
    }
}

#[derive(Default)]
struct State {
    entries: Entries,
    /// It runs while some [`Cache`] has a use for it.
    monitor: Option<UnmapMonitor>,
    monitor_users: usize,
}

/// A context's handle to the cache.
pub(super) struct Cache {
    /// Those whose registrations are kept.
    devices: Vec<Arc<Device>>,
    /// Whether the kernel tells of replaced pages, once that has been tried.
    is_monitored: OnceLock<bool>,
    birth: Birth,
}

impl Cache {
    pub fn new(devices: impl Iterator<Item = Arc<Device>>) -> Self {
        rucx_verbs::on_memory_pressure(Self::release_all);
        // Otherwise a forked child would lack the pages of buffers that were sent long before.
        let devices = devices.filter(|device| device.survives_fork()).collect();
        Self { devices, is_monitored: OnceLock::new(), birth: Birth::now() }
    }

    /// Whether ordinary memory is cached.
    #[inline]
    pub fn is_active(&self) -> bool {
        *self.is_monitored.get_or_init(|| !self.devices.is_empty() && STATE.with(State::use_monitor))
    }

    /// A registration that is kept, or `None` if nobody vouches for the memory. `region` gives the id of an open region that
    /// holds it.
    ///
    /// # Safety
    /// The memory stays valid for as long as the caller's transfer uses the result.
    pub unsafe fn registration(
        &self,
        need: &Need<'_>,
        region: impl FnOnce() -> Option<u64>,
    ) -> Option<rucx_verbs::Result<Arc<Registration>>> {
        let (is_active, bytes) = (self.is_active(), need.bytes());
        self.devices.iter().find(|device| Arc::ptr_eq(device, need.device))?;
        let watch = |State { entries, monitor, .. }: &mut State| {
            let monitor = monitor.as_mut().filter(|_| is_active)?;
            let is_watched = monitor.watch(&bytes, |pages| entries.invalidate(&pages, Voucher::Kernel));
            is_watched.then(|| (Voucher::Kernel, entries.find(need, Voucher::Kernel)))
        };
        let (voucher, found) = STATE.with(watch).or_else(|| {
            let voucher = Voucher::Region(region()?);
            Some((voucher, STATE.with(|state| state.entries.find(need, voucher))))
        })?;
        if let Some(registration) = found {
            return Some(Ok(registration));
        }
        // Registering is slow, and may call `release_all`, so the lock is not held.
        // SAFETY: by the caller's promise, which each later transfer makes anew for the same pages.
        let (made, budget) = (unsafe { need.register(Access::RELAXED) }, budget());
        if let Some(registration) = made.as_ref().ok().filter(|_| need.length <= budget) {
            STATE.with(|state| state.entries.insert(need, voucher, registration.clone(), budget));
        }
        Some(made)
    }

    /// A region no longer vouches for its memory.
    pub fn forget_region(&self, id: u64, bytes: Range<usize>) {
        if !self.birth.is_inherited() {
            STATE.with(|state| state.entries.invalidate(&bytes, Voucher::Region(id)));
        }
    }

    /// Unpins the pages that the program has given back, so that the kernel can free them.
    pub fn release_stale() {
        STATE.with(|State { entries, monitor, .. }| {
            if let Some(monitor) = monitor {
                monitor.take_changes(|pages| entries.invalidate(&pages, Voucher::Kernel));
            }
        });
    }

    /// Empties the cache, and tells whether it held anything.
    fn release_all() -> bool {
        STATE.with(|state| std::mem::take(&mut state.entries)).count > 0
    }
}

impl State {
    fn use_monitor(&mut self) -> bool {
        if self.monitor.is_none() {
            let started = UnmapMonitor::start();
            self.monitor = started
                .inspect_err(|error| tracing::info!("registrations are not cached: userfaultfd: {error}"))
                .ok();
        }
        self.monitor_users += usize::from(self.monitor.is_some());
        self.monitor.is_some()
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        STATE.with(|State { entries, monitor, monitor_users }| {
            let is_own = |table: &Table| self.devices.iter().any(|device| Arc::ptr_eq(device, &table.device));
            while let Some(table) = entries.tables.iter().position(is_own) {
                entries.remove(table, &(0..usize::MAX), |_, _| true);
                entries.tables.remove(table);
            }
            *monitor_users -= usize::from(self.is_monitored.get() == Some(&true));
            if *monitor_users == 0 {
                *monitor = None;
            }
        });
    }
}

/// The most bytes to keep pinned: half of `ulimit -l`, and a quarter of the host's memory.
fn budget() -> usize {
    // SAFETY: the call has no preconditions.
    let memory = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) }.max(0) as usize * rustix::param::page_size();
    getrlimit(Resource::Memlock).current.map_or(usize::MAX, |limit| limit as usize / 2).min(memory / 4)
}

#[cfg(test)]
mod tests;
