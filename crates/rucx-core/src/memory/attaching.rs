//! Mapping a neighbour's region. Its owner hands the file over, so the service thread does the waiting.
//!
//! A silent owner is only stopped, since a dead one's socket refuses. The wait therefore has no limit, and ends
//! when the last key that wants the mapping is dropped.

use std::hash::Hash;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use foldhash::HashMap;
use rustix_futex_sync::{Condvar, Mutex};

use super::{RemoteKey, View};
use crate::Context;
use crate::connect::{self, Task};
use crate::sys::fork::Birth;

/// One try to map a region, which all the keys to it share.
pub(crate) struct Attachment {
    result: OnceLock<Option<View>>,
    task: Mutex<Option<Task>>,
    ended: Condvar,
    birth: Birth,
}

impl Attachment {
    /// The view, or that there will be none, once that is known.
    pub fn result(&self) -> Option<Option<View>> {
        // A forked child has no service thread to end the try.
        self.result.get().cloned().or_else(|| self.birth.is_inherited().then_some(None))
    }

    pub fn wait(&self, timeout: Duration) {
        if self.result().is_none() {
            drop(self.ended.wait_timeout_while(self.task.lock(), timeout, |_| self.result.get().is_none()));
        }
    }
}

/// Ends the attachment when it is dropped, so also if the service thread never starts, or stops.
struct Ending {
    attachment: Weak<Attachment>,
    view: Option<View>,
}

impl Drop for Ending {
    fn drop(&mut self) {
        if let Some(attachment) = self.attachment.upgrade() {
            let _no_waiter_misses_it = attachment.task.lock();
            attachment.result.get_or_init(|| self.view.take());
            attachment.ended.notify_all();
        }
    }
}

/// A context's attachments.
#[derive(Default)]
pub(crate) struct Attachments {
    by_region: HashMap<(u64, [u64; 4]), Weak<Attachment>>,
    /// An owner is asked for one file at a time, so that a stopped one costs one socket however many keys it gave.
    turns: HashMap<u64, Weak<tokio::sync::Mutex<()>>>,
}

impl Attachments {
    /// Starts to map the key's region, unless another key has done so.
    pub fn start(&mut self, context: &Context, key: &RemoteKey) -> Arc<Attachment> {
        let (owner, extent) = (key.context, key.extent);
        let known = entry(&mut self.by_region, (owner, extent.words()));
        if let Some(known) = known.upgrade().filter(|known| !matches!(known.result.get(), Some(None))) {
            return known;
        }
        let attachment = Arc::new(Attachment {
            result: OnceLock::new(),
            task: Mutex::default(),
            ended: Condvar::new(),
            birth: Birth::now(),
        });
        *known = Arc::downgrade(&attachment);
        let known_turn = entry(&mut self.turns, owner);
        let turn = known_turn.upgrade().unwrap_or_default();
        *known_turn = Arc::downgrade(&turn);

        let (site, ending) = (context.site().clone(), Ending { attachment: known.clone(), view: None });
        let task = context.service().spawn(async move {
            let (mut ending, _turn) = (ending, turn.lock().await);
            let files = connect::fetch_region(site, owner, extent.id).await;
            ending.view = files.ok().and_then(|(file, status)| View::map(file, status, extent));
        });
        *attachment.task.lock() = task.ok();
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
