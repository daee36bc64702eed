//! How a thread blocks on a worker: it makes progress while that is fruitful, spins briefly, then sleeps.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix_futex_sync::Mutex;

use super::core::Core;
use rucx_core::Signal;
use rucx_core::current_thread;

/// How long to spin before sleeping: several times what a sleep and a wake-up cost.
pub(super) const SPIN: Duration = Duration::from_micros(100);
/// How many idle turns pass between looks at the clock.
pub(super) const TURNS: u32 = 64;
/// The bounds of one sleep of a thread that has other workers to keep going.
const SHORTEST_NAP: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(50);

thread_local! {
    static SLEEPER: Sleeper = Sleeper::new();
}

/// A thread's waker, and what it wakes.
struct Sleeper {
    bell: Arc<Bell>,
    waker: Waker,
}

struct Bell {
    rung: AtomicBool,
    /// Set by the thread itself, which needs no atomic read-modify-write to take it.
    rung_here: AtomicBool,
    /// The signal of the worker whose descriptor the thread sleeps on.
    signal: Mutex<Option<Signal>>,
    thread: Thread,
    thread_id: usize,
}

impl Sleeper {
    fn new() -> Self {
        let bell = Arc::new(Bell {
            rung: AtomicBool::new(false),
            rung_here: AtomicBool::new(false),
            signal: Mutex::new(None),
            thread: thread::current(),
            thread_id: current_thread(),
        });
        Self { waker: Waker::from(bell.clone()), bell }
    }

    /// Runs `body` with this thread's sleeper, or with a new one if the thread is exiting.
    #[inline]
    fn with<R>(mut body: impl FnMut(&Self) -> R) -> R {
        SLEEPER.try_with(&mut body).unwrap_or_else(|_| body(&Self::new()))
    }
}

impl Bell {
    #[inline]
    fn is_rung(&self) -> bool {
        self.rung_here.load(Relaxed) || self.rung.load(Relaxed)
    }

    #[inline]
    fn reset(&self) {
        self.rung_here.store(false, Relaxed);
        if self.rung.load(Relaxed) {
            // Acquires what was done before the release in `wake_by_ref`.
            self.rung.swap(false, Acquire);
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.thread_id == current_thread() {
            return self.rung_here.store(true, Relaxed);
        }
        self.rung.store(true, Release);
        if let Some(signal) = &*self.signal.lock() {
            signal.raise();
        }
        self.thread.unpark();
    }
}

/// One blocking call.
struct Blocked<'a> {
    core: &'a Core,
    sleeper: &'a Sleeper,
    has_armed: bool,
}

impl Core {
    /// Makes progress until `poll` is ready.
    #[inline]
    pub fn block<T>(self: &Arc<Self>, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
        Sleeper::with(|sleeper| {
            let mut blocked = Blocked { core: self, sleeper, has_armed: false };
            loop {
                sleeper.bell.reset();
                if let Poll::Ready(value) = poll(&mut Context::from_waker(&sleeper.waker)) {
                    return value;
                }
                self.progress_until_rung(&mut blocked);
            }
        })
    }

    fn progress_until_rung(self: &Arc<Self>, blocked: &mut Blocked<'_>) {
        let (mut idle_turns, mut idle_since) = (0, None);
        loop {
            let moved = self.progress();
            if blocked.sleeper.bell.is_rung() {
                return;
            }
            if moved {
                (idle_turns, idle_since) = (0, None);
            } else if idle_turns < TURNS {
                idle_turns += 1;
            } else {
                let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
                if idle < SPIN {
                    idle_turns = 0;
                    continue;
                }
                // The call may be waiting for another worker of this thread.
                match self.locked.assist_others() {
                    None => blocked.sleep(None),
                    Some(false) => blocked.sleep(Some((idle / 4).clamp(SHORTEST_NAP, LONGEST_NAP))),
                    Some(true) => idle_since = Instant::now().checked_sub(SPIN),
                }
            }
        }
    }

    /// Sleeps until there may be work, unless `cancelled` says otherwise once the worker is armed.
    pub fn sleep(&self, limit: Option<Duration>, cancelled: impl Fn() -> bool) {
        Sleeper::with(|sleeper| {
            sleeper.bell.reset();
            Blocked { core: self, sleeper, has_armed: false }.sleep_unless(limit, &cancelled);
        });
    }

    /// Arms the worker for an event loop, which blocked threads cannot see.
    pub fn arm_for_event_loop(&self) -> bool {
        let armed = self.tidy(|state| {
            state.sleepers.event_loop = true;
            state.sleepers.occupied || state.arm()
        });
        armed.unwrap_or(false)
    }
}

impl Blocked<'_> {
    fn sleep(&mut self, limit: Option<Duration>) {
        self.sleep_unless(limit, || false);
    }

    fn sleep_unless(&mut self, limit: Option<Duration>, cancelled: impl Fn() -> bool) {
        let Self { core, sleeper: Sleeper { bell, waker }, .. } = *self;
        let armed = core.tidy(|state| {
            if !state.sleepers.occupied {
                state.sleepers.occupied = state.arm();
                return Some(state.sleepers.occupied);
            }
            if !state.sleepers.queue.iter().any(|queued| queued.will_wake(waker)) {
                state.sleepers.queue.push(waker.clone());
            }
            None
        });
        let Some(armed) = armed.flatten() else {
            if !bell.is_rung() && !cancelled() {
                limit.map_or_else(thread::park, thread::park_timeout);
            }
            return;
        };
        self.has_armed = true;
        if !armed {
            return;
        }
        // A waker that finds no signal here has rung the bell before the look below.
        *bell.signal.lock() = Some(core.signal.clone());
        if !bell.is_rung() && !cancelled() {
            let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
            // An interrupted sleep is only a short one.
            let _ = rustix::event::poll(&mut [PollFd::new(&core.descriptor, PollFlags::IN)], limit.as_ref());
        }
        *bell.signal.lock() = None;
        core.with(|state| {
            state.sleepers.occupied = false;
            state.sleepers.queue.drain(..).for_each(Waker::wake);
        });
    }
}

impl Drop for Blocked<'_> {
    #[inline]
    fn drop(&mut self) {
        // An outer blocking call of this thread shares the bell, and this one may have taken its ring.
        self.sleeper.bell.rung_here.store(true, Relaxed);
        // Likewise it may have taken the wake-up of an event loop.
        if self.has_armed && self.core.with(|state| std::mem::take(&mut state.sleepers.event_loop)) {
            self.core.signal.raise();
        }
    }
}
