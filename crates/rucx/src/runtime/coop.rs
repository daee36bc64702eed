//! Tokio's cooperative budget, by which a task whose futures are always ready still yields now and then.
//!
//! Outside a Tokio task the budget has no end, and nothing here has any effect.

use std::task::{Context, Poll};

use tokio::task::coop;

/// Whether the task should yield before it does more.
#[inline]
pub(crate) fn is_spent() -> bool {
    !coop::has_budget_remaining()
}

/// Counts a result against the budget.
#[inline]
pub(crate) fn charge(context: &mut Context<'_>) {
    if !is_spent()
        && let Poll::Ready(unit) = coop::poll_proceed(context)
    {
        unit.made_progress();
    }
}

/// Makes one future yield when its task's budget is spent.
///
/// It wakes the task itself, and never yields twice in a row. Another executor may be running inside a Tokio
/// task, and Tokio would neither wake that nor renew its budget.
#[derive(Default)]
pub(crate) struct Yielder {
    has_yielded: bool,
}

impl Yielder {
    /// Whether the future must return `Pending` now. If so, the task has been woken.
    #[inline]
    pub fn yields(&mut self, context: &mut Context<'_>) -> bool {
        self.has_yielded = !self.has_yielded && is_spent();
        if self.has_yielded {
            context.waker().wake_by_ref();
        }
        self.has_yielded
    }

    /// Yields, or else polls. A future that is dropped at the yield has taken nothing.
    #[inline]
    pub fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if self.yields(context) {
            return Poll::Pending;
        }
        let value = std::task::ready!(poll(context));
        charge(context);
        Poll::Ready(value)
    }
}
