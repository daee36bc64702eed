//! Second checks of links, which the service thread makes for a worker that may be asleep by then.
//!
//! A polled link's writer runs no fence between publishing a record and reading that it is polled. When the reader
//! stops polling, a record can therefore be on its way out of the writer's store buffer with no doorbell behind it.
//! Nothing holds a store there: it drains within microseconds, and at once if its core is interrupted. So the places
//! where such a record would appear are read again later, and the worker is woken only if one has changed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use tokio::runtime::Handle;

use super::segment::Half;
use crate::transport::Doorbell;

const DELAY: Duration = Duration::from_millis(1);

/// A word of a link, and what it held.
pub(super) struct Snapshot {
    half: Half,
    offset: usize,
    value: u64,
}

impl Snapshot {
    pub fn of(half: &Half, offset: usize) -> Self {
        Self { half: half.clone(), offset, value: half.word(offset).load(Relaxed) }
    }

    fn has_changed(&self) -> bool {
        self.half.word(self.offset).load(Relaxed) != self.value
    }
}

/// A doorbell slot, which is rung if the word has changed, or if there is none.
type Recheck = (usize, Option<Snapshot>);

pub(super) struct Rechecks {
    doorbell: Arc<Doorbell>,
    /// Present while a task is there to take them.
    due: Mutex<Option<Vec<Recheck>>>,
}

impl Rechecks {
    pub fn new(doorbell: &Arc<Doorbell>) -> Arc<Self> {
        Arc::new(Self { doorbell: doorbell.clone(), due: Mutex::default() })
    }

    pub fn add(self: &Arc<Self>, service: &Handle, slot: usize, word: Option<Snapshot>) {
        let mut due = self.due.lock();
        let needs_task = due.is_none();
        due.get_or_insert_default().push((slot, word));
        drop(due);
        if needs_task {
            service.spawn(Self::serve(Arc::downgrade(self)));
        }
    }

    async fn serve(this: Weak<Self>) {
        while let Some(due) = this.upgrade().and_then(|this| this.take()) {
            tokio::time::sleep(DELAY).await;
            if let Some(this) = this.upgrade() {
                this.check(due);
            }
        }
    }

    /// Those that have been added. If there are none, the task must end.
    pub fn take(&self) -> Option<Vec<Recheck>> {
        let mut due = self.due.lock();
        let taken = due.take().filter(|taken| !taken.is_empty())?;
        *due = Some(Vec::new());
        Some(taken)
    }

    pub fn check(&self, due: Vec<Recheck>) {
        for (slot, word) in due {
            if word.as_ref().is_none_or(Snapshot::has_changed) {
                self.doorbell.ring(slot);
            }
        }
    }
}
