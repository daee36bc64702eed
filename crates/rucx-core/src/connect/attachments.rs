//! Mapping a same-host peer's region. Its owner hands the file over, so the service thread does the waiting.
//!
//! A silent owner is only stopped, since a dead one's socket refuses. The wait therefore has no limit, and ends
//! when the last key that wants the mapping is dropped.

use std::hash::Hash;
use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::{ContextRuntime, neighbour};
use crate::memory::{Attachment, RemoteKey, View};

/// A context's attachments.
#[derive(Default)]
pub(super) struct Attachments {
    by_region: HashMap<(u64, [u64; 4]), Weak<Attachment>>,
    /// An owner is asked for one file at a time, so that a stopped one costs one socket however many keys it gave.
    owner_locks: HashMap<u64, Weak<tokio::sync::Mutex<()>>>,
}

impl Attachments {
    /// Starts to map the key's region, unless another key has done so.
    pub fn start(&mut self, runtime: &ContextRuntime, key: &RemoteKey) -> Arc<Attachment> {
        let (owner, extent) = (key.context, key.extent);
        let known = entry(&mut self.by_region, (owner, extent.words()));
        if let Some(known) = known.upgrade().filter(|known| !matches!(known.result(), Some(None))) {
            return known;
        }
        let known_lock = entry(&mut self.owner_locks, owner);
        let owner_lock = known_lock.upgrade().unwrap_or_default();
        *known_lock = Arc::downgrade(&owner_lock);

        let shared = runtime.shared.clone();
        let attachment = Attachment::start(|result| {
            runtime.service.spawn(async move {
                // The whole result must move into the task, and not only the field that is assigned.
                let (mut result, _guard) = (result, owner_lock.lock().await);
                let files = neighbour::fetch_region(shared, owner, extent.id).await;
                result.view = files.ok().and_then(|(file, status)| View::map(file, status, extent));
            })
        });
        *known = Arc::downgrade(&attachment);
        attachment
    }
}

/// Dead entries are swept out whenever the map would have to grow.
fn entry<K: Hash + Eq, V>(map: &mut HashMap<K, Weak<V>>, key: K) -> &mut Weak<V> {
    if map.len() == map.capacity() {
        map.retain(|_, value| value.strong_count() > 0);
        map.reserve(map.len());
    }
    map.entry(key).or_default()
}
