//! What a context keeps of its peers on this host, so that descriptors do not grow with the links to them.

use std::hash::Hash;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use rustix_futex_sync::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Result;
use crate::connect::handshake::{Channel, HandshakeParams};
use crate::connect::service::Task;
use crate::transport::shm::PeerWorker;

/// How many handshakes with one context may be under way. Each holds a socket, for as long as that peer is stopped.
const HANDSHAKES_AT_ONCE: usize = 8;

#[derive(Default)]
pub(crate) struct Peers {
    /// By the ids of its context and of itself.
    workers: Mutex<HashMap<(u64, u64), Weak<PeerWorker>>>,
    turns: Mutex<HashMap<u64, Weak<Semaphore>>>,
}

impl Peers {
    /// The worker whose descriptors have come over the channel. They are closed if it is known already.
    pub(super) fn worker(&self, channel: &mut Channel, theirs: &HandshakeParams) -> Result<Arc<PeerWorker>> {
        let (socket, doorbell, status) = (channel.take_file()?, channel.take_file()?, channel.take_file()?);
        let mut workers = self.workers.lock();
        let known = entry(&mut workers, (theirs.context.get(), theirs.worker.get()));
        if let Some(worker) = known.upgrade() {
            return Ok(worker);
        }
        let worker = Arc::new(PeerWorker::map(status, doorbell, socket)?);
        worker.watcher.get_or_init(|| Box::new(Task::spawn(worker.watch())));
        *known = Arc::downgrade(&worker);
        Ok(worker)
    }

    /// Waits until a handshake with this context may begin.
    pub(super) async fn turn(&self, context: u64) -> OwnedSemaphorePermit {
        let turns = {
            let mut all = self.turns.lock();
            let known = entry(&mut all, context);
            let turns = known.upgrade().unwrap_or_else(|| Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE)));
            *known = Arc::downgrade(&turns);
            turns
        };
        turns.acquire_owned().await.expect("nobody closes it")
    }
}

/// Dead entries are swept out whenever the map would have to grow.
pub(super) fn entry<K: Hash + Eq, V>(map: &mut HashMap<K, Weak<V>>, key: K) -> &mut Weak<V> {
    if map.len() == map.capacity() {
        map.retain(|_, value| value.strong_count() > 0);
        map.reserve(map.len());
    }
    map.entry(key).or_default()
}
