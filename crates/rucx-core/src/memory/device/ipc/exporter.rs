//! The side whose memory is copied: it answers importers, and revokes what it has granted them.
//!
//! An import keeps memory in use after its owner has freed it. So a segment is revoked when the last region in it closes, and
//! one that only messages have used as soon as we see that it has been freed. The driver reports no such thing, so we look.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{io, iter};

use foldhash::HashMap;
use rustix_futex_sync::Mutex;
use slab::Slab;

use super::fingerprint;
use super::tables::{Grants, Offers, Table, WORDS};
use super::wire::{self, Reply, Request};
use crate::memory::Extent;
use crate::memory::device::GpuRun;
use crate::memory::device::driver::{Driver, Export, Segment};
use crate::sys::fork::{Birth, Descriptor};
use crate::sys::packets::{Listener, Packets};
use crate::sys::process::Process;
use crate::sys::spawn_without_signals;
use crate::{Error, Result};

/// How often the segments that messages have used are looked up, to learn whether they have been freed.
const SWEEP_PERIOD: Duration = Duration::from_millis(50);
/// How long a region's closing waits for an importer to unmap it. The driver may make that wait for the importer's kernels,
/// and those may be waiting for this process.
const UNMAP_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest time between two checks of an importer that is waited for.
const LONGEST_PAUSE: Duration = Duration::from_millis(8);

pub(super) struct Exporter {
    pub context: u64,
    /// Where peers in other network namespaces find us, and we them.
    directory: OnceLock<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// One for each name of the socket. Its thread owns it.
    listeners: [Weak<Listener>; 2],
    offer_table: Option<Arc<(Offers, Descriptor)>>,
    /// The memory stays valid while it is listed here.
    regions: HashMap<u64, (Extent, GpuRun)>,
    offers: Slab<(u64, GpuRun)>,
    offer_count: u64,
    peers: Vec<Arc<Peer>>,
    is_shut_down: bool,
}

/// One importer.
struct Peer {
    socket: Packets,
    /// Its context, once it has said that.
    context: AtomicU64,
    grants: Grants,
    /// What each grant is for, by its number less one. Some have been released since.
    granted: Mutex<Slab<Granted>>,
}

#[derive(Clone, Copy)]
enum Granted {
    Region(u64),
    /// With the driver, if no region's closing may be expected to revoke it.
    Segment(Segment, Option<&'static dyn Driver>),
}

impl Exporter {
    pub fn new(context: u64, directory: Option<PathBuf>) -> Arc<Self> {
        let directory = directory.map_or_else(OnceLock::new, OnceLock::from);
        Arc::new(Self { context, directory, state: Mutex::default() })
    }

    /// The names of a context's socket: an abstract one, which only this network namespace sees, and perhaps a file.
    pub fn socket_names(&self, context: u64) -> impl Iterator<Item = PathBuf> + use<> {
        let name = format!("rucx-gpu-{context:016x}");
        iter::once(format!("\0{name}").into())
            .chain(self.directory.get().map(|directory| directory.join(name)))
    }

    pub fn default_to_directory(self: &Arc<Self>, directory: &Path) {
        let mut state = self.state.lock();
        if self.directory.set(directory.into()).is_ok() && state.offer_table.is_some() {
            self.listen(&mut state);
        }
    }

    pub fn share_region(self: &Arc<Self>, extent: Extent, run: &GpuRun) -> bool {
        let mut state = self.state.lock();
        state.regions.insert(extent.id, (extent, run.clone()));
        self.listen(&mut state).is_some()
    }

    pub fn offer(self: &Arc<Self>, run: &GpuRun) -> Option<Offer> {
        let fingerprint = run.segments().map_or(0, |segments| fingerprint(segments.iter()));
        let mut state = self.state.lock();
        let table = self.listen(&mut state).filter(|_| state.offers.len() < WORDS)?;
        state.offer_count += 1;
        let id = state.offer_count * WORDS as u64 + state.offers.vacant_key() as u64;
        state.offers.insert((id, run.clone()));
        table.0.open(id);
        Some(Offer { id, fingerprint, table, exporter: self.clone(), birth: Birth::now() })
    }

    pub fn is_reached_by(self: &Arc<Self>, context: u64) -> bool {
        let mut state = self.state.lock();
        self.listen(&mut state).is_some()
            && state.peers.iter().any(|peer| peer.context.load(Relaxed) == context)
    }

    /// The table of offers, provided that importers can reach us.
    fn listen(self: &Arc<Self>, state: &mut State) -> Option<Arc<(Offers, Descriptor)>> {
        let is_up = |listener: &Weak<Listener>| listener.strong_count() > 0;
        let wanted = 1 + usize::from(self.directory.get().is_some());
        if !state.listeners[..wanted].iter().all(is_up)
            && let Err(error) = self.start_listening(state)
        {
            tracing::debug!("some of this host's processes cannot copy from our GPU memory: {error}");
        }
        state.offer_table.clone().filter(|_| state.listeners.iter().any(is_up))
    }

    /// Tries every name that has no listener, and returns the last error.
    fn start_listening(self: &Arc<Self>, state: &mut State) -> Result<()> {
        if state.offer_table.is_none() {
            let (table, file) = Table::create()?;
            state.offer_table = Some(Arc::new((Offers(table), file)));
        }
        let mut result = Ok(());
        for (name, listener) in self.socket_names(self.context).zip(&mut state.listeners) {
            if listener.strong_count() == 0 {
                match self.listen_at(&name) {
                    Ok(new) => *listener = new,
                    Err(error) => result = Err(Error::system(format_args!("listening at {name:?}"), error)),
                }
            }
        }
        result
    }

    fn listen_at(self: &Arc<Self>, name: &Path) -> io::Result<Weak<Listener>> {
        // An earlier listener may have left its file. An abstract name is no path, so nothing is removed for that.
        let _ = std::fs::remove_file(name);
        let (listener, exporter) = (Arc::new(Listener::new(name)?), self.clone());
        let handle = Arc::downgrade(&listener);
        // After an error the listener is dropped, which tells those who wait at it. The next key or offer makes another.
        spawn_without_signals("rucx-export", move || {
            while let Ok(Some(socket)) = listener.accept() {
                let exporter = exporter.clone();
                let _ = spawn_without_signals("rucx-export", move || exporter.serve(socket));
            }
        })?;
        Ok(handle)
    }

    pub fn shut_down(&self) {
        let mut state = self.state.lock();
        state.is_shut_down = true;
        for (name, listener) in self.socket_names(self.context).zip(&state.listeners) {
            if let Some(listener) = listener.upgrade() {
                listener.shut_down();
                let _ = std::fs::remove_file(name);
            }
        }
        state.peers.iter().for_each(|peer| peer.socket.shut_down());
    }

    fn serve(&self, socket: Packets) {
        let Ok((table, file)) = Table::create() else { return };
        let (grants, granted) = (Grants(table), Mutex::default());
        let peer = Arc::new(Peer { socket, context: AtomicU64::new(0), grants, granted });
        let offers = {
            let mut state = self.state.lock();
            let Some(offers) = state.offer_table.clone().filter(|_| !state.is_shut_down) else { return };
            state.peers.push(peer.clone());
            offers
        };
        let sent = peer.socket.send(&Reply::Tables.encode(), &[file.as_fd(), offers.1.as_fd()]);
        drop(file);
        if let Err(error) = sent.and_then(|()| self.answer_requests(&peer)) {
            tracing::debug!("a process of this host no longer copies from our GPU memory: {error}");
        }
        // Its copies may still run, so a closing region must find it until it has hung up.
        if !peer.socket.hangs_up_within(Duration::ZERO) {
            peer.socket.stop_sending();
            while peer.socket.receive(&mut [0; wire::LONGEST]).is_some() {}
        }
        self.state.lock().peers.retain(|other| !Arc::ptr_eq(other, &peer));
    }

    fn answer_requests(&self, peer: &Peer) -> io::Result<()> {
        let mut next_sweep: Option<Instant> = None;
        loop {
            if let Some(time) = next_sweep {
                let left = time.saturating_duration_since(Instant::now());
                if left.is_zero() || !peer.socket.is_readable_within(left) {
                    next_sweep = peer.revoke_freed().then(|| Instant::now() + SWEEP_PERIOD);
                    continue;
                }
            }
            let mut room = [0; wire::LONGEST];
            let Some((packet, _)) = peer.socket.receive(&mut room) else { return Ok(()) };
            match Request::decode(packet).ok_or(io::ErrorKind::InvalidData)? {
                Request::Hello { context } => peer.context.store(context, Relaxed),
                request @ Request::Region(_) => self.answer(peer, request)?,
                request @ Request::Offer { .. } => {
                    self.answer(peer, request)?;
                    next_sweep.get_or_insert_with(|| Instant::now() + SWEEP_PERIOD);
                }
            }
        }
    }

    fn answer(&self, peer: &Peer, request: Request) -> io::Result<()> {
        // A process cannot import its own memory, and has no need to.
        let (is_local, mut offset) = (peer.socket.stays_in_process(), 0);
        loop {
            // Sending may wait for the importer, so the lock is held for one segment at a time.
            let state = self.state.lock();
            let Some(run) = state.find(request) else {
                drop(state);
                return peer.socket.send(&Reply::Done { grant: 0 }.encode(), &[]);
            };
            let is_region = matches!(request, Request::Region(_));
            let next = if is_local || offset >= run.len() as u64 { None } else { export(run, offset) };
            let watcher = (!is_region).then_some(run.device.driver);
            let granted = next.and_then(|(segment, export)| {
                Some((peer.grant(Granted::Segment(segment, watcher))?, segment, export))
            });
            let Some((grant, segment, Export { kind, bytes, file })) = granted else {
                let grant = if let Request::Region([id, ..]) = request {
                    peer.grant(Granted::Region(id))
                } else {
                    None
                };
                drop(state);
                return peer.socket.send(&Reply::Done { grant: grant.unwrap_or(0) }.encode(), &[]);
            };
            offset = segment.end() - run.address();
            drop(state);
            let reply = Reply::Segment { grant, segment, handle_kind: kind, handle: bytes };
            peer.socket.send(&reply.encode(), file.as_ref().map(AsFd::as_fd).as_slice())?;
        }
    }

    pub fn close_region(&self, extent: Extent) {
        let mut state = self.state.lock();
        if state.regions.remove(&extent.id).is_none() {
            return;
        }
        let overlaps =
            |segment: &Segment, extent: &Extent| segment.overlaps(extent.address, extent.length as u64);
        let is_affected = |granted: &Granted| match granted {
            Granted::Region(id) => *id == extent.id,
            Granted::Segment(segment, _) => {
                overlaps(segment, &extent)
                    && !state.regions.values().any(|(other, _)| overlaps(segment, other))
            }
        };
        let revoked = Vec::from_iter(state.peers.iter().map(|peer| (peer.clone(), peer.revoke(is_affected))));
        drop(state);
        for (peer, grants) in &revoked {
            peer.wait_until(|| {
                grants.iter().all(|&grant| peer.grants.try_end_copies(grant, || peer.may_be_stopped()))
            });
        }
        // The driver's manual forbids freeing memory that another process has open.
        let deadline = Instant::now() + UNMAP_TIMEOUT;
        for (peer, grants) in &revoked {
            let is_unmapped = || grants.iter().all(|&grant| peer.grants.is_released(grant));
            let is_stopped = || peer.socket.peer().is_some_and(Process::is_stopped);
            peer.wait_until(|| is_unmapped() || Instant::now() >= deadline || is_stopped());
        }
    }
}

impl State {
    fn find(&self, request: Request) -> Option<&GpuRun> {
        match request {
            Request::Region(words) => {
                self.regions.get(&words[0]).filter(|(extent, _)| extent.words() == words).map(|(_, run)| run)
            }
            Request::Offer { id } => {
                self.offers.get(id as usize % WORDS).filter(|(own, _)| *own == id).map(|(_, run)| run)
            }
            Request::Hello { .. } => None,
        }
    }
}

/// The segment at `offset` and its handle, if the driver gives one.
fn export(run: &GpuRun, offset: u64) -> Option<(Segment, Export)> {
    let exported = run.device.context.export(run.address() + offset);
    exported
        .inspect_err(|error| tracing::debug!("GPU memory will be staged through the host's: {error}"))
        .ok()?
}

impl Peer {
    fn grant(&self, what: Granted) -> Option<u64> {
        let mut granted = self.granted.lock();
        if granted.len() == granted.capacity() || granted.len() + 1 == WORDS {
            granted.retain(|index, _| self.grants.is_held(index as u64 + 1));
        }
        let grant = (granted.len() + 1 < WORDS).then(|| granted.insert(what) as u64 + 1)?;
        self.grants.grant(grant);
        Some(grant)
    }

    /// Returns the grants that it has revoked.
    fn revoke(&self, mut is_affected: impl FnMut(&Granted) -> bool) -> Vec<u64> {
        let mut revoked = Vec::new();
        for (index, what) in self.granted.lock().iter() {
            let grant = index as u64 + 1;
            if self.grants.is_held(grant) && is_affected(what) {
                self.grants.revoke(grant);
                revoked.push(grant);
            }
        }
        // If there is no room, the importer has other packets to read, and looks at the table after each.
        if !revoked.is_empty() {
            self.socket.try_send(&Reply::Revoked.encode());
        }
        revoked
    }

    /// Returns whether any segment is left to watch.
    fn revoke_freed(&self) -> bool {
        let mut is_any_left = false;
        self.revoke(|what| {
            let Granted::Segment(segment, Some(driver)) = what else { return false };
            let is_there = driver.segment(segment.base) == Some(*segment);
            is_any_left |= is_there;
            !is_there
        });
        is_any_left
    }

    fn may_be_stopped(&self) -> bool {
        self.socket.peer().is_none_or(Process::is_stopped)
    }

    /// An importer that has hung up has made its last copy.
    fn wait_until(&self, is_over: impl Fn() -> bool) {
        let mut pause = Duration::ZERO;
        while !is_over() {
            pause = (pause * 2).clamp(Duration::from_micros(10), LONGEST_PAUSE);
            if self.socket.hangs_up_within(pause) {
                return;
            }
        }
    }
}

/// Lets a receiver copy from a send's buffer. It must be dropped before the buffer is.
pub(crate) struct Offer {
    pub id: u64,
    /// That of the buffer's segments, or 0 if no other process can map them.
    pub fingerprint: u64,
    table: Arc<(Offers, Descriptor)>,
    exporter: Arc<Exporter>,
    birth: Birth,
}

impl Offer {
    /// Fails if the receiver has begun its copy.
    pub fn withdraw(&self) -> bool {
        self.table.0.withdraw(self.id)
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            self.table.0.close(self.id);
            self.exporter.state.lock().offers.remove(self.id as usize % WORDS);
        }
    }
}
