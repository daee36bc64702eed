//! A word in shared memory that the kernel marks when this process dies.
//!
//! Peers copy into our memory by process id, and an id is reused after its process has gone. The
//! kernel marks a dying thread's robust futexes before that, so one load tells a peer that the id is
//! still ours. The service thread, which lives as long as its context, holds the futexes.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::shared::SharedMemory;
use crate::sys::sync::AtomicU64;

/// A page with a pulse starts with the futex and then the kernel's link to the next one.
const FUTEX: usize = 0;
const LINK: usize = 8;
pub(crate) const BYTES: usize = 16;
const OWNER_DIED: u64 = libc::FUTEX_OWNER_DIED as u64;

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")));

/// The kernel's `robust_list_head`, and the pages on the list.
struct List {
    head: &'static [AtomicU64; 3],
    pages: Vec<Arc<SharedMemory>>,
}

thread_local! {
    static LIST: RefCell<Option<List>> = const { RefCell::new(None) };
}

#[inline]
pub(crate) fn is_beating(page: &SharedMemory) -> bool {
    page.word(FUTEX).load(Acquire) & OWNER_DIED == 0
}

/// Ties a page's pulse to the calling thread, which must use no robust mutex, until this is dropped there.
pub(crate) struct Pulse(Arc<SharedMemory>);

impl Pulse {
    pub fn start(page: Arc<SharedMemory>) -> Self {
        page.word(FUTEX).store(rustix::thread::gettid().as_raw_nonzero().get() as u64, Relaxed);
        LIST.with_borrow_mut(|list| {
            let list = list.get_or_insert_with(List::register);
            list.pages.push(page.clone());
            list.relink();
        });
        Self(page)
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        self.0.word(FUTEX).store(OWNER_DIED, Release);
        LIST.with_borrow_mut(|slot| {
            let Some(list) = slot else { return };
            list.pages.retain(|page| !Arc::ptr_eq(page, &self.0));
            list.relink();
        });
    }
}

impl List {
    fn register() -> Self {
        let head = Box::leak(Box::new([0, (FUTEX as u64).wrapping_sub(LINK as u64), 0].map(AtomicU64::new)));
        Self::announce(head.as_ptr());
        Self { head, pages: Vec::new() }
    }

    fn announce(head: *const AtomicU64) {
        // SAFETY: the kernel reads the list only when this thread ends, and stops at a bad pointer.
        unsafe { libc::syscall(libc::SYS_set_robust_list, head, size_of::<[u64; 3]>()) };
    }

    /// Links back to front, so that the list is whole at every instant.
    fn relink(&self) {
        let mut next = self.head.as_ptr() as u64;
        for page in self.pages.iter().rev() {
            page.word(LINK).store(next, Release);
            next = page.word(LINK).as_ptr() as u64;
        }
        self.head[0].store(next, Release);
    }
}

impl Drop for List {
    fn drop(&mut self) {
        Self::announce(std::ptr::null());
        // SAFETY: the head came from a box, and the kernel has just forgotten it.
        drop(unsafe { Box::from_raw(std::ptr::from_ref(self.head).cast_mut()) });
    }
}
