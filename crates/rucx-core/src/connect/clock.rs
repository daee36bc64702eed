//! The service thread's time, which stands still while the process does.
//!
//! A scheduler or a debugger may stop a process for any time, and its peers must not be blamed for that. Whoever
//! waits here reads the clock several times a second, so a longer gap between two readings is such a pause.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use futures_util::FutureExt;

const TICK: Duration = Duration::from_millis(250);
const LONGEST_GAP: Duration = Duration::from_millis(750);
/// After this long a wait is logged, and again each time that its length has doubled.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(10);

thread_local! {
    /// The last reading, and the sum of the pauses before it.
    static CLOCK: Cell<(Instant, Duration)> = Cell::new((Instant::now(), Duration::ZERO));
}

fn pauses() -> Duration {
    let ((last, pauses), now) = (CLOCK.get(), Instant::now());
    let pauses = if now - last > LONGEST_GAP { pauses + (now - last) } else { pauses };
    CLOCK.set((now, pauses));
    pauses
}

/// Measures the time that its thread spends in [`sleep`] and [`timeout`], or at work.
#[derive(Clone, Copy)]
pub(super) struct Stopwatch {
    pauses: Duration,
    start: Instant,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { pauses: pauses(), start: Instant::now() }
    }

    pub fn elapsed(&self) -> Duration {
        let pauses = pauses() - self.pauses;
        self.start.elapsed().saturating_sub(pauses)
    }

    /// What is left of `limit`.
    pub fn left(&self, limit: Duration) -> Duration {
        limit.saturating_sub(self.elapsed())
    }

    /// Whether so much time has passed, with or without us, that an acceptor may have given up on our handshake.
    pub fn was_held_up(&self) -> bool {
        self.start.elapsed() > Duration::from_secs(1)
    }

    pub fn was_paused(&self) -> bool {
        pauses() > self.pauses
    }
}

pub(super) async fn sleep(time: Duration) {
    let watch = Stopwatch::start();
    while let left = watch.left(time)
        && !left.is_zero()
    {
        tokio::time::sleep(left.min(TICK)).await;
    }
}

/// The result of `work`, unless `limit` passes first.
// Such wrappers are no `async fn`s, whose futures hold an argument twice: a few of them make a dial many pages long.
pub(super) fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
    or(work.map(Some), sleep(limit).map(|()| None))
}

/// Runs `work`, and logs what it is `waiting_for` if it may take much longer than it has.
pub(super) fn logging<T>(
    limit: Duration,
    waiting_for: impl Fn() -> String,
    work: impl Future<Output = T>,
) -> impl Future<Output = T> {
    or(work, async move {
        let (watch, mut due) = (Stopwatch::start(), LONG_WAIT);
        while due * 2 < limit {
            sleep(watch.left(due)).await;
            tracing::warn!("still waiting, after {due:?}, for {}", waiting_for());
            due *= 2;
        }
        std::future::pending().await
    })
}

#[test]
fn a_pause_does_not_count() {
    let watch = Stopwatch::start();
    std::thread::sleep(LONGEST_GAP + TICK);
    assert!(watch.was_paused() && watch.elapsed() < LONGEST_GAP);
}
