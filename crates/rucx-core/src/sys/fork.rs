//! Keeps a forked child away from its parent's connections, and from locks that its parent's other threads held.
//!
//! A child that kept our sockets open would hide its parent's death and hold its ports, and one that
//! dropped our objects would shut them down. So a fork swaps each of our descriptors for an inert one,
//! and objects that share memory with peers remember in which process they were born.
//!
//! Only the forking thread lives on in the child. So a lock for the whole process is either [`PerProcess`], or, if it is
//! another library's or guards a value that is made once, taken within [`postpone`].
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use rustix_futex_sync::Mutex;

/// How long a fork waits for [`postpone`]. The thread there may need a lock that the forking one holds, such as the loader's.
const MAX_DELAY: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_micros(50);

/// A bit for each descriptor of ours, up to the kernel's usual ceiling.
static OURS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// How many threads are within [`postpone`], and how many forks are under way. Each side adds itself before it reads the
/// other's count, so one of them sees the other.
static POSTPONING: AtomicUsize = AtomicUsize::new(0);
static FORKING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This thread's shares of those two counts.
    static IS_POSTPONING: Cell<bool> = const { Cell::new(false) };
    static FORKING_HERE: Cell<usize> = const { Cell::new(0) };
}

/// Threads that race here each add the handlers, which does no harm. A lock could be held at a fork itself.
fn add_handlers() {
    static ADDED: AtomicBool = AtomicBool::new(false);
    if !ADDED.load(Acquire) {
        // SAFETY: the last handler makes only calls that are safe in the child of a threaded process.
        unsafe { libc::pthread_atfork(Some(prepare), Some(enter_parent), Some(enter_child)) };
        ADDED.store(true, Release);
    }
}

/// Runs `body`, which must be brief, and has other threads' forks wait until it is over.
pub(crate) fn postpone<R>(body: impl FnOnce() -> R) -> R {
    struct Exit;

    impl Drop for Exit {
        fn drop(&mut self) {
            IS_POSTPONING.set(false);
            POSTPONING.fetch_sub(1, SeqCst);
        }
    }

    // The program's own fork handlers may call us.
    if IS_POSTPONING.get() || FORKING_HERE.get() > 0 {
        return body();
    }
    add_handlers();
    loop {
        POSTPONING.fetch_add(1, SeqCst);
        IS_POSTPONING.set(true);
        let exit = Exit;
        if FORKING.load(SeqCst) == 0 {
            return body();
        }
        drop(exit);
        std::thread::sleep(PAUSE);
    }
}

/// The value of a global that is made once. No child finds it half made.
#[inline]
pub(crate) fn get_or_init<T>(global: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    global.get().unwrap_or_else(|| postpone(|| global.get_or_init(make)))
}

/// The process in which an object was made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Birth(u32);

impl Birth {
    pub fn now() -> Self {
        add_handlers();
        Self(FORKS.load(Relaxed))
    }

    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

extern "C" fn prepare() {
    FORKING_HERE.set(FORKING_HERE.get() + 1);
    FORKING.fetch_add(1, SeqCst);
    let start = Instant::now();
    while POSTPONING.load(SeqCst) > IS_POSTPONING.get().into() && start.elapsed() < MAX_DELAY {
        std::thread::sleep(PAUSE);
    }
}

extern "C" fn enter_parent() {
    FORKING_HERE.set(FORKING_HERE.get() - 1);
    FORKING.fetch_sub(1, SeqCst);
}

extern "C" fn enter_child() {
    FORKING_HERE.set(0);
    FORKING.store(0, Relaxed);
    POSTPONING.store(IS_POSTPONING.get().into(), Relaxed);
    FORKS.fetch_add(1, Relaxed);
    let Ok(inert) = rustix::event::eventfd(0, rustix::event::EventfdFlags::NONBLOCK) else { return };
    for (index, word) in OURS[..WORDS_IN_USE.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the number stays open, so whichever object owns it may still close it.
            unsafe { libc::dup3(inert.as_raw_fd(), (index * 64 + bit) as i32, libc::O_CLOEXEC) };
        }
    }
}

/// A descriptor that a forked child does not share.
pub(crate) struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    /// A socket or pipe must be opened within the same [`postpone`], or a fork just before this would leave it open in the child.
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        let descriptor = Self(ManuallyDrop::new(fd.into()));
        super::limit::keep_room_above(descriptor.as_fd());
        if let Some((word, bit)) = descriptor.place() {
            // A fork copies descriptors before memory, so the child could otherwise find the mark on another's number.
            postpone(|| {
                WORDS_IN_USE.fetch_max(descriptor.0.as_raw_fd() as usize / 64 + 1, Relaxed);
                word.fetch_or(bit, Relaxed);
            });
        }
        descriptor
    }

    fn place(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.0.as_raw_fd() as usize;
        Some((OURS.get(number / 64)?, 1 << (number % 64)))
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        postpone(|| {
            if let Some((word, bit)) = self.place() {
                word.fetch_and(!bit, Relaxed);
            }
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        });
    }
}

/// A global that starts afresh in a forked child, where a lock in it might be held for ever.
pub(crate) struct PerProcess<T>(AtomicPtr<(Birth, T)>);

/// The same, behind a mutex.
pub(crate) type ProcessLocal<T> = PerProcess<Mutex<T>>;

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> &T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: the pointer is null or to a leaked box.
            if let Some((birth, value)) = unsafe { current.as_ref() }
                && !birth.is_inherited()
            {
                return value;
            }
            let fresh = Box::leak(Box::new((Birth::now(), T::default())));
            let _ = self.0.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }
}

impl<T: Default + Send> ProcessLocal<T> {
    pub fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        body(&mut self.get().lock())
    }
}
