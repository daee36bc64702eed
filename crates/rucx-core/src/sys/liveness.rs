//! A word in shared memory that the kernel marks when this process dies.
//!
//! Peers copy into our memory by process id, and an id is reused after its process has gone. The
//! kernel marks a dying thread's robust futexes before that, so one load tells a peer that the id is
//! still ours. The service thread, which lives as long as its context, holds the futex.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::shared::SharedMemory;

/// The futex's offset in its page.
const FUTEX: usize = 0;
const OWNER_DIED: u64 = libc::FUTEX_OWNER_DIED as u64;

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")));

#[inline]
pub(crate) fn is_alive(page: &SharedMemory) -> bool {
    page.word(FUTEX).load(Relaxed) & OWNER_DIED == 0
}

/// Ties a page's futex to the calling thread until this is dropped there. The thread must hold no other,
/// and use no robust mutex.
pub(crate) struct LivenessFutex {
    page: Arc<SharedMemory>,
    /// The kernel's `robust_list_head`, and then the list's one entry.
    _list: Arc<[AtomicU64; 4]>,
}

impl LivenessFutex {
    pub fn start(page: Arc<SharedMemory>) -> Self {
        let list = Arc::<[AtomicU64; 4]>::default();
        let [head, futex_offset, _pending, entry] = &*list;
        // The kernel finds the futex by its distance from the entry, so no pointer has to lie in the shared page.
        head.store(entry.as_ptr() as u64, Relaxed);
        entry.store(head.as_ptr() as u64, Relaxed);
        futex_offset.store((page.word(FUTEX).as_ptr() as u64).wrapping_sub(entry.as_ptr() as u64), Relaxed);
        page.word(FUTEX).store(rustix::thread::gettid().as_raw_nonzero().get() as u64, Relaxed);
        set_robust_list(head);
        Self { page, _list: list }
    }
}

impl Drop for LivenessFutex {
    fn drop(&mut self) {
        self.page.word(FUTEX).store(OWNER_DIED, Release);
        set_robust_list(std::ptr::null());
    }
}

fn set_robust_list(head: *const AtomicU64) {
    // SAFETY: the kernel reads the list only when this thread ends, and stops at a bad pointer.
    unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<[u64; 3]>()) };
}

#[test]
fn the_kernel_marks_the_futex_when_its_thread_ends() {
    let page = Arc::new(SharedMemory::private(4096).unwrap());
    let shared = page.clone();
    let thread = std::thread::spawn(move || {
        std::mem::forget(LivenessFutex::start(shared.clone()));
        is_alive(&shared)
    });
    assert!(thread.join().unwrap());
    assert!(!is_alive(&page));
}
