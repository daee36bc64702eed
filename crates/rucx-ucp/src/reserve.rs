//! The library's allocator: `malloc`, and a reserve in static memory for when that fails.
//!
//! Rust ends the process when an allocation fails, and the program may have used up the last byte. The reserve
//! pays for the small things that no code checks, such as an error's text. It lasts because whatever a program or
//! its peers can ask for without end is refused first.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use linked_list_allocator::Heap;
use rucx_core::{Error, ErrorKind, Result};

/// Its pages cost nothing until they are used.
const SIZE: usize = 8 << 20;
/// Room for the doubling of a queue that is too short for the engine to check. The engine's checks ask for 1 MiB
/// or more, and must not be answered from the reserve.
const LARGEST: usize = (1 << 20) - 1;
/// The most that the reserve pays for one operation's own lists and buffers.
const LARGEST_FOR_AN_OPERATION: usize = 128 << 10;
/// `malloc` counts as failing if it has no block of this size. glibc consolidates its heap when it takes back 64 KiB.
const SAMPLE: usize = 32 << 10;

struct Space(UnsafeCell<MaybeUninit<[u8; SIZE]>>);

// SAFETY: only `HEAP` hands its bytes out, each to one owner.
unsafe impl Sync for Space {}

static SPACE: Space = Space(UnsafeCell::new(MaybeUninit::uninit()));
static HEAP: Mutex<Heap> = Mutex::new(Heap::empty());
/// More than half of the reserve is in use.
static IS_LOW: AtomicBool = AtomicBool::new(false);

fn with_heap<R>(body: impl FnOnce(&mut Heap) -> R) -> R {
    let mut heap = HEAP.lock().unwrap_or_else(PoisonError::into_inner);
    if heap.bottom().is_null() {
        // SAFETY: the space lives for ever, and this happens once.
        unsafe { heap.init(SPACE.0.get().cast(), SIZE) };
    }
    let result = body(&mut heap);
    IS_LOW.store(heap.used() > SIZE / 2, Relaxed);
    result
}

fn is_from_reserve(start: *mut u8) -> bool {
    start.addr().wrapping_sub(SPACE.0.get().addr()) < SIZE
}

/// Zeroed memory from the reserve, or null.
#[cold]
#[inline(never)]
fn allocate_from_reserve(layout: Layout) -> *mut u8 {
    if layout.size() > LARGEST {
        return ptr::null_mut();
    }
    let Ok(start) = with_heap(|heap| heap.allocate_first_fit(layout)) else { return ptr::null_mut() };
    // SAFETY: the heap has just given that many bytes.
    unsafe { start.write_bytes(0, layout.size()) };
    start.as_ptr()
}

/// # Safety
/// `start` came from [`allocate_from_reserve`] with this layout, and is not used again.
#[cold]
#[inline(never)]
unsafe fn free_to_reserve(start: *mut u8, layout: Layout) {
    // SAFETY: the caller says so.
    with_heap(|heap| unsafe { heap.deallocate(NonNull::new_unchecked(start), layout) })
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: each block comes from the system or from the heap, and its address tells to which it goes back.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        let start = unsafe { System.alloc(layout) };
        if start.is_null() { allocate_from_reserve(layout) } else { start }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: likewise.
        let start = unsafe { System.alloc_zeroed(layout) };
        if start.is_null() { allocate_from_reserve(layout) } else { start }
    }

    #[inline]
    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: likewise, to whichever gave the block.
        unsafe {
            if is_from_reserve(start) {
                free_to_reserve(start, layout)
            } else {
                System.dealloc(start, layout)
            }
        }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the block and for the new size, and a failed `realloc` leaves the block.
        unsafe {
            if !is_from_reserve(start)
                && let Some(resized) = NonNull::new(System.realloc(start, layout, size))
            {
                return resized.as_ptr();
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(start, moved, size.min(layout.size()));
                self.dealloc(start, layout);
            }
            moved
        }
    }
}

/// Zeroed memory that is not the reserve's. It goes back to the global allocator like any other.
pub fn allocate_outside(layout: Layout) -> Option<NonNull<u8>> {
    // SAFETY: the size is not 0.
    NonNull::new(unsafe { System.alloc_zeroed((layout.size() > 0).then_some(layout)?) })
}

#[cold]
pub fn exhausted(what: &str) -> Error {
    let text =
        format!("no memory for {what}; wait for operations to end, or check `ulimit -v` and `ulimit -d`");
    Error::new(ErrorKind::Exhausted, text)
}

fn check_malloc(bytes: usize, what: &str) -> Result<()> {
    // SAFETY: the block is only freed. The compiler must not see that, or it would take success for granted.
    let is_there = unsafe {
        let sample = black_box(libc::malloc(bytes));
        libc::free(sample);
        !sample.is_null()
    };
    if is_there { Ok(()) } else { Err(exhausted(what)) }
}

/// Fails while `malloc` does. A call that makes a lasting object begins with this.
pub fn check_creation(what: &str) -> Result<()> {
    check_malloc(SAMPLE, what)
}

/// Fails if `malloc` lacks `bytes` that are about to be allocated unchecked, and the reserve should not pay for them.
#[inline]
pub fn check_room(bytes: usize, what: &str) -> Result<()> {
    if bytes > LARGEST_FOR_AN_OPERATION { check_malloc(bytes, what) } else { check_operation() }
}

/// Fails if `malloc` does and the reserve is low. Until then operations go on, so that a program whose memory is
/// all in requests can use those again.
#[inline(always)]
pub fn check_operation() -> Result<()> {
    #[cold]
    #[inline(never)]
    fn check() -> Result<()> {
        check_malloc(SAMPLE, "another operation")
    }
    if IS_LOW.load(Relaxed) { check() } else { Ok(()) }
}
