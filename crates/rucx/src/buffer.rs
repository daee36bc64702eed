//! What can be sent, and what can be received into.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use rucx_core::Buffer;
use rustix_futex_sync::Mutex;

use crate::{Error, ErrorKind, Pack, Result, Unpack};

/// Data that can be sent: any [`Memory`], [`Pieces`] of it, or something [`Packed`].
///
/// # Safety
/// Only this project implements it. For a type of your own, implement [`Memory`] or [`Pack`].
#[diagnostic::on_unimplemented(note = "send a reference to bytes, a `Vec<u8>`, a `String` or `Bytes`")]
pub unsafe trait SendBuffer {
    /// The engine's view of the data, which stays valid when `self` moves.
    ///
    /// # Safety
    /// `self` must be neither used nor dropped until the engine has let go of the view.
    #[doc(hidden)]
    unsafe fn as_raw(&mut self) -> Buffer;
}

/// Memory that can be received into: any [`MemoryMut`], [`Pieces`] of it, or something [`Packed`].
///
/// A receive never changes a buffer's length: a `Vec` offers its `len()`, not its capacity.
///
/// # Safety
/// Only this project implements it. For a type of your own, implement [`MemoryMut`] or [`Unpack`].
#[diagnostic::on_unimplemented(note = "receive into `&mut` bytes, a `Vec<u8>` or `BytesMut`")]
pub unsafe trait ReceiveBuffer {
    /// The engine's view of the memory, which stays valid when `self` moves.
    ///
    /// # Safety
    /// `self` must be neither used nor dropped until the engine has let go of the view.
    #[doc(hidden)]
    unsafe fn as_raw_mut(&mut self) -> Buffer;
}

/// Contiguous bytes that stay where they are when their owner moves.
///
/// # Safety
/// The bytes must stay valid and unchanged until `self` is next used or dropped, even if it is moved or
/// forgotten.
pub unsafe trait Memory {
    /// Where the bytes are.
    fn bytes(&self) -> *const [u8];
}

/// Contiguous writable bytes that stay where they are when their owner moves.
///
/// # Safety
/// The bytes must stay valid, and out of everyone else's reach, until `self` is next used or dropped, even
/// if it is moved or forgotten.
pub unsafe trait MemoryMut {
    /// Where the bytes are.
    fn bytes_mut(&mut self) -> *mut [u8];
}

// SAFETY: the bytes are borrowed for as long as the reference is, not from the place that holds it.
unsafe impl<T: AsRef<[u8]> + ?Sized> Memory for &T {
    #[inline]
    fn bytes(&self) -> *const [u8] {
        T::as_ref(self)
    }
}

// SAFETY: as above, and the borrow is exclusive.
unsafe impl<T: AsMut<[u8]> + ?Sized> MemoryMut for &mut T {
    #[inline]
    fn bytes_mut(&mut self) -> *mut [u8] {
        T::as_mut(self)
    }
}

macro_rules! on_the_heap {
    (read: $($readable:ty),*; write: $($writable:ty),*) => {
        $(
            // SAFETY: the bytes are not inside the value, and only its owner can change or free them.
            unsafe impl Memory for $readable {
                #[inline]
                fn bytes(&self) -> *const [u8] {
                    AsRef::<[u8]>::as_ref(self)
                }
            }
        )*
        $(
            // SAFETY: as above, and nobody shares them.
            unsafe impl MemoryMut for $writable {
                #[inline]
                fn bytes_mut(&mut self) -> *mut [u8] {
                    &raw mut self[..]
                }
            }
        )*
    };
}

on_the_heap!(read: Vec<u8>, String, Arc<[u8]>, Bytes, BytesMut; write: Vec<u8>, BytesMut);

/// Memory that you vouch for, such as a mapped file or another language's array.
#[derive(Debug)]
pub struct RawMemory(*mut [u8]);

impl RawMemory {
    /// The `length` bytes at `start`.
    ///
    /// # Safety
    /// The bytes must stay valid until the value is dropped, which the library does only when it has
    /// finished with them. While they are being sent nobody may write them, and while they are being
    /// received into nobody else may touch them.
    pub unsafe fn new(start: *mut u8, length: usize) -> Self {
        Self(ptr::slice_from_raw_parts_mut(start, length))
    }
}

// SAFETY: the promise made to `new` holds on every thread.
unsafe impl Send for RawMemory {}
// SAFETY: a shared reference gives only the pointer.
unsafe impl Sync for RawMemory {}

// SAFETY: the caller of `new` vouched for it.
unsafe impl Memory for RawMemory {
    fn bytes(&self) -> *const [u8] {
        self.0
    }
}

// SAFETY: the caller of `new` vouched for it.
unsafe impl MemoryMut for RawMemory {
    fn bytes_mut(&mut self) -> *mut [u8] {
        self.0
    }
}

// SAFETY: `Memory` promises that the bytes survive a move.
unsafe impl<M: Memory> SendBuffer for M {
    #[inline]
    unsafe fn as_raw(&mut self) -> Buffer {
        let bytes = self.bytes();
        // SAFETY: the caller leaves `self` alone, so the bytes stay valid and unchanged.
        unsafe { Buffer::flat(bytes.cast(), bytes.len()) }
    }
}

// SAFETY: `MemoryMut` promises that the bytes survive a move.
unsafe impl<M: MemoryMut> ReceiveBuffer for M {
    #[inline]
    unsafe fn as_raw_mut(&mut self) -> Buffer {
        let bytes = self.bytes_mut();
        // SAFETY: the caller leaves `self` alone, so the bytes stay valid and private.
        unsafe { Buffer::flat(bytes.cast(), bytes.len()) }
    }
}

/// Several buffers taken as one, like an `iovec` array. The two sides need not cut their data alike.
#[derive(Clone, Debug, Default)]
pub struct Pieces<M>(pub Vec<M>);

// SAFETY: as for each piece.
unsafe impl<M: Memory> SendBuffer for Pieces<M> {
    unsafe fn as_raw(&mut self) -> Buffer {
        let pieces = self.0.iter().map(M::bytes).map(|piece| (piece.cast(), piece.len()));
        // SAFETY: the caller leaves `self` alone, and so every piece.
        unsafe { Buffer::pieces(pieces) }
    }
}

// SAFETY: as for each piece.
unsafe impl<M: MemoryMut> ReceiveBuffer for Pieces<M> {
    unsafe fn as_raw_mut(&mut self) -> Buffer {
        let pieces =
            self.0.iter_mut().map(M::bytes_mut).map(|piece| (piece.cast_const().cast(), piece.len()));
        // SAFETY: the caller leaves `self` alone, and so every piece.
        unsafe { Buffer::pieces(pieces) }
    }
}

/// Makes a buffer of a value that implements [`Pack`], to send it, or [`Unpack`], to receive into it.
///
/// A panic in `pack` or `unpack` ends the operation with an error.
#[derive(Debug)]
pub struct Packed<T>(Arc<Mutex<Option<T>>>);

impl<T> Packed<T> {
    /// Wraps `value`.
    pub fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(Some(value))))
    }

    /// Gives the value back.
    pub fn into_inner(self) -> T {
        self.0.lock().take().expect("only this method takes the value")
    }

    fn share(&self, length: fn(&T) -> usize) -> Shared<T> {
        Shared { length: self.0.lock().as_ref().map_or(0, length), value: self.0.clone() }
    }
}

// SAFETY: the view shares ownership of the value.
unsafe impl<T: Pack> SendBuffer for Packed<T> {
    unsafe fn as_raw(&mut self) -> Buffer {
        Buffer::packed(self.share(T::packed_length))
    }
}

// SAFETY: the view shares ownership of the value.
unsafe impl<T: Unpack> ReceiveBuffer for Packed<T> {
    unsafe fn as_raw_mut(&mut self) -> Buffer {
        Buffer::unpacked(self.share(T::capacity))
    }
}

/// The engine's share of a [`Packed`] value. It keeps panics from unwinding through the engine.
struct Shared<T> {
    value: Arc<Mutex<Option<T>>>,
    /// Asked for once, since the engine relies on it never changing.
    length: usize,
}

impl<T> Shared<T> {
    fn call<R>(&self, method: impl FnOnce(&mut T) -> R) -> Option<R> {
        tracing::contain(|| self.value.lock().as_mut().map(method)).flatten()
    }
}

impl<T: Pack> Pack for Shared<T> {
    fn packed_length(&self) -> usize {
        self.length
    }

    fn pack(&mut self, offset: usize, buffer: &mut [u8]) -> usize {
        self.call(|value| value.pack(offset, buffer)).unwrap_or(0)
    }
}

impl<T: Unpack> Unpack for Shared<T> {
    fn capacity(&self) -> usize {
        self.length
    }

    fn granule(&self) -> usize {
        self.call(|value| value.granule()).unwrap_or(1)
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let result = self.call(|value| value.unpack(offset, bytes));
        result.unwrap_or_else(|| Err(Error::new(ErrorKind::Other, "`unpack` panicked")))
    }
}
