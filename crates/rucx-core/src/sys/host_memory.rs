//! The addresses at which no device's memory can be: the C library's main heap, and the calling thread's stack.
//!
//! Any other mapping may be replaced by a device's without our hearing of it, so nothing can be remembered about it.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::mem::MaybeUninit;
use std::ptr;

/// Without a limit, the first thread's stack is said to reach down to the next mapping. The kernel keeps this much free.
const LONGEST_STACK: usize = 64 << 20;

thread_local! {
    /// The start and the length, once known.
    static STACK: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

pub(crate) struct HostMemory {
    heap_start: usize,
}

impl HostMemory {
    pub fn find() -> Self {
        let end = heap_end();
        Self { heap_start: start_of_heap(end).unwrap_or(end) }
    }

    #[inline]
    pub fn contains(&self, address: usize) -> bool {
        if address >= self.heap_start && address < heap_end() {
            return true;
        }
        let (start, length) = STACK.get().unwrap_or_else(find_stack);
        address.wrapping_sub(start) < length
    }
}

#[inline]
fn heap_end() -> usize {
    // SAFETY: with 0 this changes nothing, and glibc answers without a system call.
    let end = unsafe { libc::sbrk(0) } as isize;
    end.max(0) as usize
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
    let (host, on_stack) = (HostMemory::find(), 0);
    let mapped = super::shared::SharedMemory::private(4096).unwrap();
    assert!(host.contains((&raw const on_stack).addr()) && host.contains(heap_end() - 1));
    assert!(!host.contains(mapped.start().addr().get()) && !host.contains(0));
}
