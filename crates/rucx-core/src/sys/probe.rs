//! Asking the kernel whether memory can be touched, where touching it could end the process.
#![allow(unsafe_code)]

use std::io;

/// The distance between the words that are tried. Having the kernel walk every page would cost a third of a copy.
const STRIDE: usize = 1 << 20;

/// Whether `length` bytes at `start` can be read, or also written.
///
/// Every hole is found. Protection is tried at both ends and at every [`STRIDE`] between.
pub(crate) fn is_accessible(start: *const u8, length: usize, writes: bool) -> bool {
    let (first, end) = (start.addr().next_multiple_of(4), (start.addr() + length) & !3);
    if first >= end {
        return true;
    }
    let page = first & !(rustix::param::page_size() - 1);
    // SAFETY: with this flag the call only looks the mappings up.
    let has_hole =
        fails_with(libc::ENOMEM, unsafe { libc::msync(page as _, end - page, libc::MS_ASYNC) }.into());
    !has_hole && (first..end).step_by(STRIDE).chain([end - 4]).all(|word| !faults(word, writes))
}

/// Futex operations are the calls that touch one word, on every kind of mapping, and leave it as it was.
fn faults(word: usize, writes: bool) -> bool {
    let spare = 0u32;
    let spare = &raw const spare as usize;
    let or_with_zero = libc::FUTEX_OP(libc::FUTEX_OP_OR, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let (operation, compared, changed, argument) = match writes {
        true => (libc::FUTEX_WAKE_OP, spare, word, or_with_zero),
        false => (libc::FUTEX_CMP_REQUEUE, word, spare, 0),
    };
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks the addresses. It compares the word or ORs it with 0, and nobody waits on a buffer.
    let result = unsafe { libc::syscall(libc::SYS_futex, compared, operation, 0, 0usize, changed, argument) };
    fails_with(libc::EFAULT, result)
}

fn fails_with(code: i32, result: libc::c_long) -> bool {
    result < 0 && io::Error::last_os_error().raw_os_error() == Some(code)
}

#[test]
fn unmapped_and_protected_memory_is_found_and_no_byte_changes() {
    const LENGTH: usize = 4 * STRIDE;
    let page = rustix::param::page_size();
    // SAFETY: the mapping is this test's own, and is touched only while it is whole.
    unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let start: *mut u8 =
            libc::mmap(std::ptr::null_mut(), LENGTH, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0).cast();
        let rights = || [false, true].map(|writes| is_accessible(start.add(1), LENGTH - 2, writes));
        start.write_bytes(7, LENGTH);
        assert_eq!(rights(), [true, true]);
        assert!(std::slice::from_raw_parts(start, LENGTH).iter().all(|&byte| byte == 7));
        libc::mprotect(start.add(LENGTH - page).cast(), page, libc::PROT_READ);
        assert_eq!(rights(), [true, false]);
        libc::mprotect(start.add(LENGTH - page).cast(), page, libc::PROT_NONE);
        assert_eq!(rights(), [false, false]);
        libc::munmap(start.cast(), LENGTH);
        // Nothing is ever mapped at address 0.
        assert!(!is_accessible(std::ptr::null(), page, false));
    }
}
