//! Refusing new operations while the process still has memory for those that it has.
//!
//! A queue that fails to grow would end the process, and one operation passes through several, some of them
//! only when it ends. So the memory for all of them is asked for ahead, while the answer can still be an error.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub(crate) use crate::sys::memory_limit::room_under_limits;
use crate::{Error, ErrorKind, Result};

/// How many operations pass between two checks. Queues that are shorter than this need none.
const STRIDE: usize = 1024;
/// The most that the queues and indexes on an operation's way take for it, when each has just doubled.
const BYTES_PER_OPERATION: usize = 512;

/// A smaller trial tells nothing: libucp's allocator would serve it from the reserve that it has for a failing `malloc`.
const MIN_TRIAL: usize = 1 << 20;
/// How many bytes of blocks a pool allocates between two checks.
const BLOCK_STRIDE: usize = 64 << 10;
/// What all workers' blocks may take after a check has failed. It covers the first window of a peer, which is then
/// held back and loses nothing.
const GRACE: usize = 1 << 20;

/// Whether the process could allocate this much now, and is not about to run out. No page is touched.
pub(crate) fn can_allocate(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let allocated = trial.try_reserve_exact(bytes.max(MIN_TRIAL)).is_ok();
    // An allocation that nothing uses would be optimised into a success.
    std::hint::black_box(&mut trial);
    allocated
}

/// Like [`can_allocate`], for a large amount that we can do without. Under a limit a trial would take it from the program,
/// perhaps for good: glibc keeps what it has mapped for one thread's arena, and the others cannot use that.
pub(crate) fn can_spare(bytes: usize) -> bool {
    room_under_limits().map_or_else(|| can_allocate(bytes), |room| room >= bytes.max(MIN_TRIAL))
}

/// Makes room for one more of a peer's messages. Its bytes may fit a block that the pool has already, and then nothing
/// else has checked for memory.
#[inline]
pub(crate) fn make_room<T>(queue: &mut VecDeque<T>) -> Result<()> {
    #[cold]
    fn grow<T>(queue: &mut VecDeque<T>) -> Result<()> {
        let text =
            "no memory for more messages that wait for the program; check `ulimit -v` and MAX_UNEXPECTED";
        queue.try_reserve(1).map_err(|_| Error::new(ErrorKind::Exhausted, text))
    }
    if queue.len() < queue.capacity() { Ok(()) } else { grow(queue) }
}

/// Keeps peers' messages from taking the last memory, which is for the allocations that cannot fail.
#[derive(Default)]
pub(super) struct Margin {
    unchecked_bytes: usize,
}

impl Margin {
    /// Whether a new block may take `bytes`.
    pub fn admits(&mut self, bytes: usize) -> bool {
        static GRACE_USED: AtomicUsize = AtomicUsize::new(0);
        self.unchecked_bytes = self.unchecked_bytes.saturating_add(bytes);
        if self.unchecked_bytes <= BLOCK_STRIDE {
            return true;
        }
        if can_allocate(0) {
            self.unchecked_bytes = 0;
            GRACE_USED.store(0, Relaxed);
            return true;
        }
        let take = |used: usize| used.checked_add(bytes).filter(|&used| used <= GRACE);
        GRACE_USED.fetch_update(Relaxed, Relaxed, take).is_ok()
    }
}

#[derive(Default)]
pub(crate) struct Headroom {
    /// How many more operations the last check allowed for.
    allowance: usize,
}

impl Headroom {
    /// Lets one more operation join a queue that has `queued` already.
    #[inline]
    pub fn admit(&mut self, queued: usize) -> Result<()> {
        if queued < STRIDE {
            return Ok(());
        }
        if self.allowance == 0 {
            self.check(queued)?;
        }
        self.allowance -= 1;
        Ok(())
    }

    #[cold]
    fn check(&mut self, queued: usize) -> Result<()> {
        if !can_allocate((queued + STRIDE).saturating_mul(BYTES_PER_OPERATION)) {
            let text = format!(
                "no memory for more than the {queued} operations that are pending; let some end, \
                 or check `ulimit -d` and `ulimit -v`"
            );
            return Err(Error::new(ErrorKind::Exhausted, text));
        }
        self.allowance = STRIDE;
        Ok(())
    }
}
