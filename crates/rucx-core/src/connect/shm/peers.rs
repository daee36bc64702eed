//! What a context keeps of its peers on this host, so that descriptors and visits to `/proc` do not grow with the links to them.

use std::convert::Infallible;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use rustix::process::{Resource, getrlimit};
use rustix_futex_sync::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Result;
use crate::connect::handshake::Channel;
use crate::connect::service::Task;
use crate::sys::process::Process;
use crate::transport::shm::{PeerContext, PeerWorker};

/// How many handshakes with one context may be under way. Each holds a socket for as long as that peer is stopped, but
/// with few the two service threads take turns, and do not run side by side.
fn handshakes_at_once() -> usize {
    (getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) / 512).clamp(8, 128) as usize
}

/// The id is only what a peer says. With the kernel's word on its process, nobody can pass for another's context.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ContextKey {
    id: u64,
    pub process: Option<Process>,
}

impl ContextKey {
    pub fn behind(channel: &Channel, id: u64) -> Self {
        Self { id, process: Process::behind(&channel.socket) }
    }
}

#[derive(Default)]
pub(crate) struct Peers {
    contexts: Mutex<HashMap<ContextKey, Weak<PeerContext>>>,
    workers: Mutex<HashMap<(ContextKey, u64), Weak<PeerWorker>>>,
    turns: Mutex<HashMap<u64, Weak<Semaphore>>>,
}

impl Peers {
    /// Whether there is a link to the context, or one is about to be made.
    pub(super) fn knows(&self, context: ContextKey) -> bool {
        self.contexts.lock().get(&context).is_some_and(|known| known.strong_count() > 0)
    }

    /// The worker whose descriptors have come over the channel. They are closed if it is known already.
    pub(super) fn worker(
        &self,
        channel: &mut Channel,
        context: ContextKey,
        id: u64,
    ) -> Result<Arc<PeerWorker>> {
        let (socket, doorbell, status) = (channel.take_file()?, channel.take_file()?, channel.take_file()?);
        find_or_make(&self.workers, (context, id), || {
            let map = || PeerContext::map(status, context.process).map(Arc::new);
            let context = find_or_make(&self.contexts, context, map)?;
            let worker = Arc::new(PeerWorker::map(context, doorbell, socket)?);
            worker.watcher.get_or_init(|| Box::new(Task::spawn(worker.watch())));
            Ok(worker)
        })
    }

    /// Waits until a handshake with this context may begin.
    pub(super) async fn turn(&self, context: u64) -> OwnedSemaphorePermit {
        let make = || Ok::<_, Infallible>(Arc::new(Semaphore::new(handshakes_at_once())));
        let Ok(turns) = find_or_make(&self.turns, context, make);
        turns.acquire_owned().await.expect("nobody closes it")
    }
}

fn find_or_make<K: Hash + Eq, V, E>(
    map: &Mutex<HashMap<K, Weak<V>>>,
    key: K,
    make: impl FnOnce() -> Result<Arc<V>, E>,
) -> Result<Arc<V>, E> {
    let mut map = map.lock();
    let known = entry(&mut map, key);
    known.upgrade().map_or_else(|| make().inspect(|made| *known = Arc::downgrade(made)), Ok)
}

/// Dead entries are swept out whenever the map would have to grow.
pub(super) fn entry<K: Hash + Eq, V>(map: &mut HashMap<K, Weak<V>>, key: K) -> &mut Weak<V> {
    if map.len() == map.capacity() {
        map.retain(|_, value| value.strong_count() > 0);
        map.reserve(map.len());
    }
    map.entry(key).or_default()
}
