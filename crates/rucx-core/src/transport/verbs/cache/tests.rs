//! The cache, on this machine's kernel and on simulated devices.
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each test maps, replaces and unmaps only memory of its own"
)]

use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, c_void};

use super::*;
use crate::transport::verbs::tests::ports;

const LENGTH: usize = 256 << 10;
const PAGE: usize = 64 << 10;

struct Rig {
    cache: Cache,
    device: Arc<Device>,
    /// Together the tests could pass the cache's bound.
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let device = ports()[0].device().clone();
        let cache = Cache::new([device.clone()].into_iter());
        assert!(cache.is_active(), "this needs userfaultfd");
        Self { cache, device, _turn }
    }

    fn need(&self, start: *mut c_void, length: usize) -> Need<'_> {
        Need { device: &self.device, start: start.cast(), length, purpose: Purpose::Lease(None) }
    }

    /// Another test's unmapping may keep the kernel from vouching for a moment.
    fn get(&self, start: *mut c_void, length: usize) -> Option<Arc<Registration>> {
        (0..200).find_map(|attempt| {
            std::thread::sleep(std::time::Duration::from_millis(attempt.min(10)));
            unsafe { self.cache.registration(&self.need(start, length), || None) }.map(Result::unwrap)
        })
    }

    /// An entry that is found again.
    fn cached(&self, start: *mut c_void) -> Arc<Registration> {
        let first = self.get(start, LENGTH).unwrap();
        assert!(Arc::ptr_eq(&first, &self.get(start, LENGTH).unwrap()));
        first
    }

    fn has(&self, start: *mut c_void, old: &Arc<Registration>) -> bool {
        let found = unsafe { self.cache.registration(&self.need(start, LENGTH), || None) };
        found.is_some_and(|found| Arc::ptr_eq(&found.unwrap(), old))
    }
}

fn map_at(start: *mut c_void, length: usize, flags: i32) -> *mut c_void {
    let mapped = unsafe { libc::mmap(start, length, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED);
    mapped
}

/// Memory between two guards, so that its mapping is not merged with another test's.
fn map(length: usize) -> *mut c_void {
    let outer = map_at(null_mut(), length + 2 * PAGE, MAP_SHARED);
    map_at(outer.wrapping_byte_add(PAGE), length, MAP_PRIVATE | MAP_FIXED)
}

fn attach_segment(start: *mut c_void) {
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, LENGTH, 0o600);
        assert_eq!(libc::shmat(segment, start, libc::SHM_REMAP), start);
        libc::shmctl(segment, libc::IPC_RMID, null_mut());
    }
}

#[test]
fn an_entry_is_not_used_once_its_pages_were_replaced_in_any_way() {
    const MOVE: i32 = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    type Way = (&'static str, fn(*mut c_void));
    let ways: [Way; 7] = [
        ("a page mapped over", |start| {
            _ = map_at(start.wrapping_byte_add(PAGE), PAGE, MAP_PRIVATE | MAP_FIXED)
        }),
        ("MADV_DONTNEED", |start| assert_eq!(unsafe { libc::madvise(start, PAGE, libc::MADV_DONTNEED) }, 0)),
        ("MADV_FREE", |start| assert_eq!(unsafe { libc::madvise(start, PAGE, libc::MADV_FREE) }, 0)),
        ("moved over", |start| {
            assert_eq!(unsafe { libc::mremap(map(LENGTH), LENGTH, LENGTH, MOVE, start) }, start)
        }),
        ("moved away", |start| {
            let to = map(LENGTH);
            assert_eq!(unsafe { libc::mremap(start, LENGTH, LENGTH, MOVE | libc::MREMAP_DONTUNMAP, to) }, to);
        }),
        ("shmat", attach_segment),
        ("shmat, and mapped over", |start| {
            attach_segment(start);
            map_at(start, LENGTH, MAP_PRIVATE | MAP_FIXED);
        }),
    ];
    let rig = Rig::new();
    for (name, replace) in ways {
        let start = map(LENGTH);
        let old = rig.cached(start);
        replace(start);
        assert!(!rig.has(start, &old) && !rig.has(start, &old), "{name}");
    }
}

#[test]
fn parts_of_an_entry_share_it_and_it_opens_no_other_bytes() {
    let (rig, start) = (Rig::new(), map(2 * LENGTH));
    let whole = rig.cached(start.wrapping_byte_add(8));
    assert!(Arc::ptr_eq(&whole, &rig.get(start.wrapping_byte_add(100), PAGE).unwrap()));
    assert!(!whole.covers(&rig.device, start.cast(), 8, Access::REMOTE_READ));
    let overlapping = rig.cached(start.wrapping_byte_add(PAGE));
    assert!(
        Arc::ptr_eq(&whole, &rig.cached(start.wrapping_byte_add(8))) && !Arc::ptr_eq(&whole, &overlapping)
    );
    whole.revoke();
    assert!(!rig.cached(start.wrapping_byte_add(8)).is_revoked());
}

#[test]
fn a_buffer_may_span_mappings_and_the_program_can_still_move_one_that_holds_a_buffer() {
    let (rig, start) = (Rig::new(), map(LENGTH));
    assert_eq!(unsafe { libc::madvise(start, PAGE, libc::MADV_DONTDUMP) }, 0);
    rig.cached(start);
    let start = map(3 * LENGTH);
    rig.cached(start.wrapping_byte_add(LENGTH));
    assert_ne!(
        unsafe { libc::mremap(start, 3 * LENGTH, 6 * LENGTH, libc::MREMAP_MAYMOVE) },
        libc::MAP_FAILED
    );
}

#[test]
fn shared_memory_is_cached_only_while_one_region_holds_it() {
    let (rig, start) = (Rig::new(), map_at(null_mut(), LENGTH, MAP_SHARED));
    let within =
        |region| unsafe { rig.cache.registration(&rig.need(start, LENGTH), || region) }.map(Result::unwrap);
    assert!(within(None).is_none());
    let first = within(Some(1)).unwrap();
    assert!(Arc::ptr_eq(&first, &within(Some(1)).unwrap()));
    let second = within(Some(2)).unwrap();
    assert!(!Arc::ptr_eq(&first, &second));
    rig.cache.forget_region(2, start.addr()..start.addr() + LENGTH);
    assert_eq!(Arc::strong_count(&second), 1);
}

#[test]
fn pages_that_were_given_back_are_unpinned_with_no_further_transfer() {
    let (rig, start) = (Rig::new(), map(LENGTH));
    let (freed, kept) = (rig.cached(start), rig.cached(map(LENGTH)));
    assert_eq!(unsafe { libc::munmap(start, LENGTH) }, 0);
    Cache::release_stale();
    assert_eq!([&freed, &kept].map(Arc::strong_count), [1, 2]);
    drop(rig);
    assert_eq!(Arc::strong_count(&kept), 1);
}

#[test]
fn the_entries_that_were_used_longest_ago_make_room() {
    let (rig, mut entries, starts) = (Rig::new(), Entries::default(), [(); 5].map(|()| map(LENGTH)));
    for start in starts {
        let need = rig.need(start, LENGTH);
        entries.insert(
            &need,
            Voucher::Kernel,
            unsafe { need.register(Access::RELAXED) }.unwrap(),
            4 * LENGTH,
        );
        assert!(entries.find(&rig.need(starts[0], LENGTH), Voucher::Kernel).is_some());
    }
    let kept = starts.map(|start| entries.find(&rig.need(start, LENGTH), Voucher::Kernel).is_some());
    assert_eq!((kept, entries.bytes), ([true, false, true, true, true], 4 * LENGTH));
}
