//! A look at the polled links that costs as little as possible, for a caller that takes only simple records.

use super::link::Link;
use super::{Shm, TURN};
use crate::op::EndpointId;

/// What waits in one link.
pub(crate) struct Records<'a>(&'a mut Link);

impl Records<'_> {
    #[inline(always)]
    pub fn endpoint(&self) -> EndpointId {
        self.0.lane.endpoint
    }

    #[inline(always)]
    pub fn are_none(&mut self) -> bool {
        self.0.has_backlog = !self.0.is_empty();
        !self.0.has_backlog
    }

    /// Whether this end has written since it last read.
    #[inline(always)]
    pub fn are_awaited(&self) -> bool {
        self.0.is_awaiting()
    }

    /// Offers `take` the kind and bytes of each, for about `budget` bytes. Returns whether it took any.
    /// The rest wait, since their receives are cheaper if they are posted first.
    #[inline(always)]
    pub fn take_while(self, budget: usize, take: impl FnMut(u8, &[u8]) -> bool) -> bool {
        let before = self.0.run;
        // An answer goes up alone, since a look for what follows it could miss the cache.
        let budget = if self.are_awaited() { 0 } else { budget.min(TURN) };
        self.0.read(budget, take);
        self.0.skimmed = self.0.run != before;
        self.0.skimmed
    }
}

impl Shm {
    /// Shows `visit` each polled link that has records, with the kind of the first, until it returns `None`.
    /// That is also the result if there is other work.
    #[inline(always)]
    pub fn skim(&mut self, mut visit: impl FnMut(u8, Records<'_>) -> Option<()>) -> Option<()> {
        let mut has_paused = false;
        for &index in &self.polled {
            let link = self.links.get_mut(index)?;
            if link.run != 0 {
                link.hang_back(&mut has_paused);
            }
            link.skimmed = false;
            match link.next_kind() {
                Some(kind) => visit(kind, Records(link))?,
                None => link.await_answer(),
            }
        }
        (!self.bell.is_rung() && !self.has_chores()).then_some(())
    }

    /// The polled link at this position, if there are that many.
    #[inline(always)]
    pub fn records(&mut self, position: usize) -> Option<Records<'_>> {
        self.links.get_mut(*self.polled.get(position)?).map(Records)
    }
}
