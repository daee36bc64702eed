//! Refusing new operations while the process still has memory for those that it has.
//!
//! A queue that fails to grow would end the process, and one operation passes through several, some of them
//! only when it ends. So the memory for all of them is asked for ahead, while the answer can still be an error.

use crate::{Error, ErrorKind, Result};

/// How many operations pass between two checks. Queues that are shorter than this need none.
const STRIDE: usize = 1024;
/// The most that the queues and indexes on an operation's way take for it, when each has just doubled.
const BYTES_AN_OPERATION: usize = 512;

/// Whether the process could allocate this much now. No page is touched.
pub(crate) fn can_allocate(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let allocated = trial.try_reserve_exact(bytes).is_ok();
    // An allocation that nothing uses would be optimised into a success.
    std::hint::black_box(&mut trial);
    allocated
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
        if !can_allocate((queued + STRIDE).saturating_mul(BYTES_AN_OPERATION)) {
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
