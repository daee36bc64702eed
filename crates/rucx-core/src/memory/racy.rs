//! Copies to and from memory that somebody else may be using at the same moment.
//!
//! A Rust reference to such memory, or a plain load from it, is undefined behaviour. These copies are made by
//! code that the compiler cannot see into, so a race gives some mix of old and new bytes and nothing worse.
#![allow(unsafe_code)]

use std::ffi::c_void;

/// # Safety
/// `length` bytes must be readable at `from` and writable at `to`, and no reference may forbid that.
#[inline(always)]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, length: usize) {
    // The call costs as much as the rest of a short put.
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! copy_at {
            ($instruction:literal, $value:literal, $class:ident, $($offset:expr),+) => {{$(
                // SAFETY: the bytes at this offset are among those that the caller vouches for.
                unsafe {
                    std::arch::asm!(
                        concat!($instruction, " ", $value, ", [{1}]"),
                        concat!($instruction, " [{2}], ", $value),
                        out($class) _,
                        in(reg) from.wrapping_add($offset),
                        in(reg) to.wrapping_add($offset),
                        options(nostack, preserves_flags),
                    )
                };
            )+}};
        }
        match length {
            8 => return copy_at!("mov", "{0}", reg, 0),
            65.. | 0 => {}
            33.. => return copy_at!("movups", "{0}", xmm_reg, 0, 16, length - 32, length - 16),
            17.. => return copy_at!("movups", "{0}", xmm_reg, 0, length - 16),
            9.. => return copy_at!("mov", "{0}", reg, 0, length - 8),
            4.. => return copy_at!("mov", "{0:e}", reg, 0, length - 4),
            1.. => return copy_at!("mov", "{0}", reg_byte, 0, length / 2, length - 1),
        }
    }
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
    // SAFETY: by the caller's promise. The volatile read hides from the compiler which function this is.
    unsafe { std::ptr::read_volatile(&raw const MEMMOVE)(to.cast(), from.cast(), length) };
}

#[test]
fn a_copy_of_any_length_is_exact_and_touches_nothing_beyond() {
    for length in 0..=130 {
        let (from, mut to) = (Vec::from_iter(1..=length), [0; 140]);
        // SAFETY: both have that many bytes.
        unsafe { copy(to.as_mut_ptr().add(1), from.as_ptr(), from.len()) };
        assert_eq!(to[..], [&[0], &from[..], &[0; 139][from.len()..]].concat());
    }
}
