//! Keeps a forked child away from its parent's connections.
//!
//! A child that kept our sockets open would hide its parent's death and hold its ports, and one that
//! dropped our objects would shut them down. So a fork swaps each of our descriptors for an inert one,
//! and objects that share memory with peers remember in which process they were born.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use parking_lot::Mutex;

/// A bit for each descriptor of ours, up to the kernel's usual ceiling.
static OURS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which an object was made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Birth(u32);

impl Birth {
    pub fn now() -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only calls that are safe in the child of a threaded process.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(enter_child)) });
        Self(FORKS.load(Relaxed))
    }

    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

extern "C" fn enter_child() {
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
pub(crate) struct Descriptor(OwnedFd);

impl Descriptor {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        let descriptor = Self(fd.into());
        let _ = Birth::now();
        super::limit::keep_room_above(descriptor.as_fd());
        if let Some((word, bit)) = descriptor.place() {
            WORDS_IN_USE.fetch_max(descriptor.0.as_raw_fd() as usize / 64 + 1, Relaxed);
            word.fetch_or(bit, Relaxed);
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
        if let Some((word, bit)) = self.place() {
            word.fetch_and(!bit, Relaxed);
        }
    }
}

/// A global that starts afresh in a forked child, where its lock might be held for ever.
pub(crate) struct ProcessLocal<T>(AtomicPtr<(Birth, Mutex<T>)>);

impl<T: Default + Send> ProcessLocal<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: the pointer is null or to a leaked box.
            if let Some((birth, value)) = unsafe { current.as_ref() }
                && !birth.is_inherited()
            {
                return body(&mut value.lock());
            }
            let fresh = Box::leak(Box::new((Birth::now(), Mutex::default())));
            let _ = self.0.compare_exchange(current, fresh, AcqRel, Acquire);
        }
    }
}
