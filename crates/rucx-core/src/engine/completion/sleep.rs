//! How a thread blocks on a worker: it makes progress while anything moves, spins briefly, then sleeps.
//!
//! Arming consumes the descriptor's readiness, so only one thread at a time may sleep on it. The others park, and
//! are woken with that one.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix_futex_sync::Mutex;

use super::{Binding, SharedEngine};
use crate::connect::Signal;
use crate::sys::current_thread;

/// How long to spin before sleeping: several times what a sleep and a wake-up cost.
pub const SPIN_TIME: Duration = Duration::from_micros(100);
/// How many idle progress calls pass between readings of the clock.
pub const POLLS_PER_CLOCK_READ: u32 = 64;
/// The bounds of one sleep of a thread that has other workers to poll.
const MIN_BACKOFF: Duration = Duration::from_micros(200);
const MAX_BACKOFF: Duration = Duration::from_millis(50);

thread_local! {
    static THREAD_WAKER: (Arc<ThreadWaker>, Waker) = ThreadWaker::new();
}

/// Who is asleep on a worker.
#[derive(Default)]
pub(super) struct Sleepers {
    /// A thread is in `poll(2)` on the descriptor.
    polling: bool,
    parked: Vec<Waker>,
    /// An event loop watches the descriptor too.
    event_loop: bool,
}

/// Wakes one thread, whether that spins, is parked or sleeps on a descriptor.
struct ThreadWaker {
    woken: AtomicBool,
    /// Set by the thread itself, which needs no atomic read-modify-write to clear it.
    woken_by_itself: AtomicBool,
    /// The signal of the worker whose descriptor the thread sleeps on.
    signal: Mutex<Option<Signal>>,
    thread: Thread,
    thread_id: usize,
}

impl ThreadWaker {
    fn new() -> (Arc<Self>, Waker) {
        let (woken, woken_by_itself, signal) = Default::default();
        let (thread, thread_id) = (thread::current(), current_thread());
        let this = Arc::new(Self { woken, woken_by_itself, signal, thread, thread_id });
        (this.clone(), this.into())
    }

    #[inline]
    fn is_woken(&self) -> bool {
        self.woken_by_itself.load(Relaxed) || self.woken.load(Relaxed)
    }
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.thread_id == current_thread() {
            return self.woken_by_itself.store(true, Relaxed);
        }
        self.woken.store(true, Release);
        if let Some(signal) = &*self.signal.lock() {
            signal.raise();
        }
        self.thread.unpark();
    }
}

impl<S: Binding> SharedEngine<S> {
    /// Runs a blocking call. `body` is called once, and alternates [`BlockingCall::waker`], a poll of what it waits
    /// for, and [`BlockingCall::wait`].
    #[inline]
    pub fn block<R>(&self, mut body: impl FnMut(&mut BlockingCall<'_, S>) -> R) -> R {
        let mut run = |(thread, waker): &(Arc<ThreadWaker>, Waker)| {
            body(&mut BlockingCall { engine: self, thread, waker, has_armed: false })
        };
        // A thread-local's destructor may block after this one is gone.
        THREAD_WAKER.try_with(&mut run).unwrap_or_else(|_| run(&ThreadWaker::new()))
    }

    /// Sleeps once, until there may be work, unless `cancelled` says otherwise once the worker is armed.
    pub fn sleep(&self, timeout: Option<Duration>, cancelled: impl Fn() -> bool) {
        self.block(|call| {
            call.waker();
            call.sleep(timeout, &cancelled);
        });
    }

    /// Like [`Binding::arm`], for an event loop that shares the descriptor with blocked threads.
    pub fn arm_for_event_loop(&self) -> bool {
        let arm = |state: &mut S| {
            let mut sleepers = self.sleepers.lock();
            sleepers.event_loop = true;
            // Arming again could consume the wake-up of the thread that is asleep.
            sleepers.polling || state.arm()
        };
        self.with(arm).unwrap_or(false)
    }
}

/// One blocking call of one thread.
pub struct BlockingCall<'a, S: Binding> {
    engine: &'a SharedEngine<S>,
    thread: &'a ThreadWaker,
    waker: &'a Waker,
    has_armed: bool,
}

impl<'a, S: Binding> BlockingCall<'a, S> {
    /// The waker that ends the next [`wait`](Self::wait). Earlier wake-ups are forgotten, so poll after this.
    #[inline]
    pub fn waker(&self) -> &'a Waker {
        self.thread.woken_by_itself.store(false, Relaxed);
        if self.thread.woken.load(Relaxed) {
            // Acquires what was done before the release in `wake_by_ref`.
            self.thread.woken.swap(false, Acquire);
        }
        self.waker
    }

    /// Calls `progress`, at least once, until the thread is woken, a signal interrupts its sleep, or it is `until`.
    #[inline]
    pub fn wait(&mut self, until: Option<Instant>, mut progress: impl FnMut() -> bool) {
        let (mut idle_polls, mut idle_since) = (0, None);
        loop {
            let moved = progress();
            let time_left = until.map(|until| until.saturating_duration_since(Instant::now()));
            if self.thread.is_woken() || time_left == Some(Duration::ZERO) {
                return;
            }
            if moved {
                (idle_polls, idle_since) = (0, None);
                continue;
            }
            if idle_polls < POLLS_PER_CLOCK_READ {
                idle_polls += 1;
                continue;
            }
            let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
            if idle < SPIN_TIME {
                idle_polls = 0;
                continue;
            }
            // The call may be waiting for another worker of this thread, whose descriptor it does not watch.
            let backoff = match self.engine.locked().and_then(|locked| locked.assist_others()) {
                None => None,
                Some(false) => Some((idle / 4).clamp(MIN_BACKOFF, MAX_BACKOFF)),
                Some(true) => {
                    // Start the backoff again, but do not spin: the other worker is where the work is.
                    idle_since = Instant::now().checked_sub(SPIN_TIME);
                    continue;
                }
            };
            if self.sleep(backoff.into_iter().chain(time_left).min(), || false) == Slept::Interrupted {
                return;
            }
        }
    }

    fn sleep(&mut self, timeout: Option<Duration>, cancelled: impl Fn() -> bool) -> Slept {
        let Self { engine, thread, waker, .. } = *self;
        let may_sleep = || !thread.is_woken() && !cancelled();
        let armed = engine.with(|state| {
            let mut sleepers = engine.sleepers.lock();
            if !sleepers.polling {
                sleepers.polling = state.arm();
                return Some(sleepers.polling);
            }
            if !sleepers.parked.iter().any(|parked| parked.will_wake(waker)) {
                sleepers.parked.push(waker.clone());
            }
            None
        });
        let Some(armed) = armed.flatten() else {
            if may_sleep() {
                timeout.map_or_else(thread::park, thread::park_timeout);
            }
            return Slept::Undisturbed;
        };
        self.has_armed = true;
        if !armed {
            return Slept::Undisturbed;
        }
        // A waker that finds no signal here has set its flag before the check below.
        *thread.signal.lock() = Some(engine.signal.clone());
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let poll = || rustix::event::poll(&mut [PollFd::new(engine, PollFlags::IN)], timeout.as_ref());
        let polled = if may_sleep() { poll() } else { Ok(0) };
        *thread.signal.lock() = None;
        // This thread may now return, so one of the others has to take the descriptor over.
        let mut sleepers = engine.sleepers.lock();
        sleepers.polling = false;
        sleepers.parked.drain(..).for_each(Waker::wake);
        if polled == Err(Errno::INTR) { Slept::Interrupted } else { Slept::Undisturbed }
    }
}

#[derive(PartialEq)]
enum Slept {
    Undisturbed,
    /// A signal handler has run, and Python must act on that at once.
    Interrupted,
}

impl<S: Binding> Drop for BlockingCall<'_, S> {
    #[inline]
    fn drop(&mut self) {
        // An outer blocking call of this thread shares the waker, and this one may have consumed its wake-up.
        self.thread.woken_by_itself.store(true, Relaxed);
        // Likewise that of an event loop.
        if self.has_armed
            && self.engine.locked().is_some()
            && mem::take(&mut self.engine.sleepers.lock().event_loop)
        {
            self.engine.signal.raise();
        }
    }
}
