//! A context's progress thread, started when its first worker can have peers.
//!
//! It is not the service thread, since a long copy must not hold up handshakes. It sleeps in `epoll`, on a timer and
//! on the descriptors of the workers that it [watches](Watch).

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use rustix_futex_sync::Mutex;
use slab::Slab;

use super::Presence;
use super::watch::{SHORTEST_INTERVAL, Watch};
use crate::sys::fork::{Birth, Descriptor};
use crate::sys::{Thread, spawn_without_signals};

/// The timer's key in the `epoll` set. The other keys are indexes of watches.
const TIMER: u64 = u64::MAX;

pub(in crate::engine) struct ProgressThread {
    /// Absent inside if the thread could not be started.
    running: OnceLock<Option<(Arc<Mailbox>, Thread)>>,
    birth: Birth,
}

/// How other threads reach the progress thread.
pub(super) struct Mailbox {
    set: Descriptor,
    timer: Descriptor,
    /// The thread is about to sleep, or sleeps, with no timer set.
    is_idle: AtomicBool,
    /// The thread sets its timer only while it holds this, so that it never puts off a command's wake-up.
    commands: Mutex<Vec<Command>>,
}

enum Command {
    Add(Arc<Presence>),
    Remove(Arc<Presence>),
    Stop,
}

impl ProgressThread {
    pub fn new() -> Self {
        Self { running: OnceLock::new(), birth: Birth::now() }
    }

    pub(super) fn add(&self, worker: Arc<Presence>) -> Option<Arc<Mailbox>> {
        let start = || {
            let warn = |error: &io::Error| {
                tracing::info!(
                    "transfers will move only during calls: the progress thread cannot start: {error}"
                );
            };
            Mailbox::start().inspect_err(warn).ok()
        };
        let (mailbox, _) = self.running.get_or_init(start).as_ref()?;
        mailbox.send(Command::Add(worker));
        Some(mailbox.clone())
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        match self.running.take().flatten() {
            // The thread does not exist in a forked child, and its locks may be held for ever.
            running if self.birth.is_inherited() => std::mem::forget(running),
            Some((mailbox, thread)) => {
                mailbox.send(Command::Stop);
                thread.join();
            }
            None => {}
        }
    }
}

impl Mailbox {
    fn start() -> io::Result<(Arc<Self>, Thread)> {
        let set = Descriptor::new(epoll::create(CreateFlags::CLOEXEC)?);
        let timer =
            Descriptor::new(rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?);
        // Each expiry is an edge, so the timer need never be read.
        epoll::add(&set, &timer, EventData::new_u64(TIMER), EventFlags::IN | EventFlags::ET)?;
        let mailbox =
            Arc::new(Self { set, timer, is_idle: AtomicBool::new(false), commands: Mutex::default() });
        let (own, (has_started, start)) = (mailbox.clone(), mpsc::sync_channel(1));
        let thread = spawn_without_signals("rucx-progress", move || {
            // A thread's first allocation maps an arena, which could take a range that the program has just unmapped
            // in order to map something there itself.
            let watches = Slab::with_capacity(1);
            // Waking a task uses a thread-local of Tokio's, and glibc aborts if memory has run out by its first use.
            let _ = tokio::runtime::Handle::try_current();
            let _ = has_started.send(());
            own.run(watches);
        })?;
        let _ = start.recv();
        Ok((mailbox, thread))
    }

    fn send(&self, command: Command) {
        let mut commands = self.commands.lock();
        commands.push(command);
        self.set_timer(Duration::ZERO);
    }

    pub fn remove(&self, worker: &Arc<Presence>) {
        self.send(Command::Remove(worker.clone()));
    }

    /// Has the thread notice soon that a worker needs samples. A timer costs the caller less than a wake-up would.
    pub fn resume_sampling(&self) {
        // Pairs with the store in `run`: either this sees that the thread is idle, or the thread sees the worker.
        if self.is_idle.swap(false, SeqCst) {
            self.set_timer(SHORTEST_INTERVAL);
        }
    }

    pub fn set_timer(&self, delay: Duration) {
        // Zero would stop the timer. No delay here is as long as a second.
        let it_value = Timespec { tv_sec: 0, tv_nsec: delay.subsec_nanos().max(1).into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }

    fn run(&self, mut watches: Slab<Watch>) {
        loop {
            for command in std::mem::take(&mut *self.commands.lock()) {
                match command {
                    Command::Add(worker) => _ = watches.insert(Watch::new(worker)),
                    Command::Remove(worker) => {
                        let _ = epoll::delete(&self.set, &*worker);
                        watches.retain(|_, watch| !Arc::ptr_eq(&watch.presence, &worker));
                    }
                    Command::Stop => return,
                }
            }
            let due =
                watches.iter_mut().filter_map(|(key, watch)| watch.step(self.set.as_fd(), key as u64)).min();
            let delay = due.map(|due| due.saturating_duration_since(Instant::now()));
            self.is_idle.store(due.is_none(), SeqCst);
            let commands = self.commands.lock();
            let is_busy = delay == Some(Duration::ZERO)
                || !commands.is_empty()
                || watches.iter().any(|(_, watch)| watch.is_recalled());
            if let Some(delay) = delay.filter(|_| !is_busy) {
                self.set_timer(delay);
            }
            drop(commands);
            self.wait(is_busy, &mut watches);
            self.is_idle.store(false, SeqCst);
        }
    }

    fn wait(&self, is_busy: bool, watches: &mut Slab<Watch>) {
        if is_busy && crate::sys::is_realtime() {
            // Under such a policy, nothing else would let the program's thread back onto this core.
            std::thread::yield_now();
        }
        let mut events = [MaybeUninit::<Event>::uninit(); 64];
        let timeout = is_busy.then(Timespec::default);
        let Ok((ready, _)) = epoll::wait(&self.set, &mut events, timeout.as_ref()) else { return };
        for event in ready {
            if let Some(watch) = watches.get_mut(event.data.u64() as usize) {
                watch.is_ready = true;
            }
        }
    }
}
