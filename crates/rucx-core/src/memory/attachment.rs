//! The mapping of a same-host peer's region, while its owner has yet to hand the file over.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rustix_futex_sync::{Condvar, Mutex};

use super::View;
use crate::sys::fork::Birth;

/// One try to map a region, which all the keys to it share.
pub(crate) struct Attachment {
    result: OnceLock<Option<View>>,
    /// Whatever does the work, which stops when this is dropped.
    task: Mutex<Option<Box<dyn Send>>>,
    ended: Condvar,
    birth: Birth,
}

/// Ends the attachment when it is dropped, so also if its task never starts, or is stopped.
pub(crate) struct AttachmentResult {
    attachment: Weak<Attachment>,
    pub view: Option<View>,
}

impl Attachment {
    pub fn start<T: Send + 'static>(spawn: impl FnOnce(AttachmentResult) -> T) -> Arc<Self> {
        let (task, ended) = (Mutex::default(), Condvar::new());
        let attachment = Arc::new(Self { result: OnceLock::new(), task, ended, birth: Birth::now() });
        // Not under the lock, which a result that is dropped at once takes too.
        let task = spawn(AttachmentResult { attachment: Arc::downgrade(&attachment), view: None });
        *attachment.task.lock() = Some(Box::new(task));
        attachment
    }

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

impl Drop for AttachmentResult {
    fn drop(&mut self) {
        if let Some(attachment) = self.attachment.upgrade() {
            let _no_waiter_misses_it = attachment.task.lock();
            attachment.result.get_or_init(|| self.view.take());
            attachment.ended.notify_all();
        }
    }
}
