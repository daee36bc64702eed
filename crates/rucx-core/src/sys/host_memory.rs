//! The addresses at which no device's memory can be: the C library's main heap, and the calling thread's stack.
//!
//! Any other mapping may be replaced by a device's without our hearing of it, so nothing can be remembered about it.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::fork;

/// Without a limit, the first thread's stack is said to reach down to the next mapping. The kernel keeps this much free.
const LONGEST_STACK: usize = 64 << 20;

thread_local! {
    /// The start and the length, once known.
    static STACK: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

static NO_HEAP: AtomicUsize = AtomicUsize::new(0);

/// The default knows of no heap.
pub(crate) struct Heap {
    start: usize,
    /// The C library's own record, which moves as the heap grows and shrinks.
    end: &'static AtomicUsize,
}

impl Default for Heap {
    fn default() -> Self {
        Self { start: 0, end: &NO_HEAP }
    }
}

impl Heap {
    pub fn find() -> Self {
        // SAFETY: `sbrk(0)` changes nothing but makes glibc fill in that pointer, which lasts as long as the process.
        let end = unsafe {
            libc::sbrk(0);
            fork::postpone(|| libc::dlsym(libc::RTLD_DEFAULT, c"__curbrk".as_ptr()))
                .cast::<AtomicUsize>()
                .as_ref()
        };
        let heap = end.and_then(|end| Some(Self { start: start_of_heap(end.load(Relaxed))?, end }));
        heap.unwrap_or_default()
    }

    #[inline(always)]
    pub fn contains(&self, address: usize) -> bool {
        address < self.end.load(Relaxed) && address >= self.start
    }
}

#[inline]
pub(crate) fn is_on_stack(address: usize) -> bool {
    let (start, length) = STACK.get().unwrap_or_else(find_stack);
    address.wrapping_sub(start) < length
}

/// The start of the mapping that ends the heap.
fn start_of_heap(end: usize) -> Option<usize> {
    let maps = BufReader::new(File::open("/proc/self/maps").ok()?);
    let mut ranges = maps.split(b'\n').map_while(|line| {
        let line = line.ok()?;
        let (start, end) = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    });
    ranges.find(|range| range.end >= end).map(|range| range.start).filter(|&start| start < end)
}

#[cold]
fn find_stack() -> (usize, usize) {
    let (mut attributes, mut start, mut length) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the attributes are read only if they have been filled.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut length);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    let stack = (start.addr() + length.saturating_sub(LONGEST_STACK), length.min(LONGEST_STACK));
    STACK.set(Some(stack));
    stack
}

#[test]
fn the_stack_and_the_heap_are_known_and_no_mapping_is() {
    let (heap, local) = (Heap::find(), 0);
    let mapped = super::shared::SharedMemory::private(4096).unwrap();
    // SAFETY: this changes nothing.
    assert!(is_on_stack((&raw const local).addr()) && heap.contains(unsafe { libc::sbrk(0) }.addr() - 1));
    for address in [mapped.start().addr().get(), 0] {
        assert!(!is_on_stack(address) && !heap.contains(address));
    }
}
