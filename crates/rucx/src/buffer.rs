//! What can be sent, and what can be received into.
#![allow(unsafe_code)]

use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::ptr;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use rucx_core::Buffer;
use rustix_futex_sync::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, ErrorKind, Pack, Result, Unpack};

/// Data that can be sent: any [`Memory`], [`Pieces`] of it, or something [`Packed`].
///
/// # Safety
/// Only this project implements it. For a type of your own, implement [`Memory`] or [`Pack`].
#[diagnostic::on_unimplemented(
    note = "send bytes or floats, borrowed or owned, or wrap other plain data in `rucx::Plain`"
)]
pub unsafe trait SendBuffer {
    /// As [`Memory::MAY_MOVE`].
    #[doc(hidden)]
    const MAY_MOVE: bool = true;

    /// The engine's view of the data.
    ///
    /// # Safety
    /// `self` must be neither used nor dropped, nor moved unless it may, until the engine has let go of the view.
    #[doc(hidden)]
    unsafe fn as_raw(&mut self) -> Buffer;
}

/// Memory that can be received into: any [`MemoryMut`], [`Pieces`] of it, or something [`Packed`].
///
/// A receive never changes a buffer's length: a `Vec` offers its `len()`, not its capacity.
///
/// # Safety
/// Only this project implements it. For a type of your own, implement [`MemoryMut`] or [`Unpack`].
#[diagnostic::on_unimplemented(
    note = "receive into bytes or floats, `&mut` or owned, or wrap other plain data in `rucx::Plain`"
)]
pub unsafe trait ReceiveBuffer {
    /// As [`Memory::MAY_MOVE`].
    #[doc(hidden)]
    const MAY_MOVE: bool = true;

    /// The engine's view of the memory.
    ///
    /// # Safety
    /// `self` must be neither used nor dropped, nor moved unless it may, until the engine has let go of the view.
    #[doc(hidden)]
    unsafe fn as_raw_mut(&mut self) -> Buffer;
}

/// Contiguous bytes.
///
/// # Safety
/// The bytes must stay valid and unchanged until `self` is next used or dropped, even if it is forgotten, or
/// [moved](Self::MAY_MOVE).
pub unsafe trait Memory {
    /// Whether the bytes stay valid when `self` moves. If not, the library keeps it in one place while it needs them.
    const MAY_MOVE: bool = true;

    /// Where the bytes are.
    fn bytes(&self) -> *const [u8];
}

/// Contiguous writable bytes.
///
/// # Safety
/// The bytes must stay valid, and out of everyone else's reach, until `self` is next used or dropped, even
/// if it is forgotten, or [moved](Self::MAY_MOVE).
pub unsafe trait MemoryMut {
    /// As [`Memory::MAY_MOVE`].
    const MAY_MOVE: bool = true;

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

/// What a `Vec`, a `Box`, an `Arc` or an array may hold in order to be a buffer. Implement it for plain structures of
/// your own, which derive the traits of [zerocopy].
///
/// `u8` is the only such integer, so that `vec![0; length]` means bytes and never `i32`s. [`Plain`] takes the others.
pub trait Element: FromBytes + IntoBytes + Immutable {}

impl Element for u8 {}
impl Element for f32 {}
impl Element for f64 {}
impl<T: Element, const N: usize> Element for [T; N] {}

/// Each type has its parameters before it, and after it whether it may move.
macro_rules! owned_memory {
    (
        read: $([$($generic:tt)*] $readable:ty = $may_move:literal),*;
        write: $([$($generic_mut:tt)*] $writable:ty = $may_move_mut:literal),*;
    ) => {
        $(
            // SAFETY: only the value's owner can change or free the bytes.
            unsafe impl<$($generic)*> Memory for $readable {
                const MAY_MOVE: bool = $may_move;

                #[inline]
                fn bytes(&self) -> *const [u8] {
                    IntoBytes::as_bytes(&self[..])
                }
            }
        )*
        $(
            // SAFETY: as above, nobody shares them, and any bytes are valid elements.
            unsafe impl<$($generic_mut)*> MemoryMut for $writable {
                const MAY_MOVE: bool = $may_move_mut;

                #[inline]
                fn bytes_mut(&mut self) -> *mut [u8] {
                    IntoBytes::as_mut_bytes(&mut self[..])
                }
            }
        )*
    };
}

// A `Box` claims sole access to its contents whenever it moves.
owned_memory! {
    read: [] String = true, [] Bytes = true, [] BytesMut = true, [T: Element] Vec<T> = true,
        [T: Element] Arc<[T]> = true, [T: Element] Arc<Vec<T>> = true, [T: Element] Box<[T]> = false,
        [T: Element, const N: usize] [T; N] = false;
    write: [] BytesMut = true, [T: Element] Vec<T> = true, [T: Element] Box<[T]> = false,
        [T: Element, const N: usize] [T; N] = false;
}

/// Makes a buffer of any plain data: whatever dereferences to a type with the traits of [zerocopy], such as a
/// `Vec<u64>`, a `&mut [i32]` or a `Box` of a structure. Only the bytes travel.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// # let worker = rucx::Context::new()?.worker()?;
/// # let peer = worker.connect(worker.address()?)?;
/// use rucx::Plain;
///
/// peer.send(1, Plain(vec![1_u64, 2, 3])).detach()?;
/// let Plain(numbers) = worker.receive(1, Plain(vec![0_u64; 3])).wait()?.buffer;
/// assert_eq!(numbers, [1, 2, 3]);
/// # Ok::<(), rucx::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plain<P>(pub P);

// SAFETY: `self` is neither used nor moved meanwhile, so it is as if the borrow went on.
unsafe impl<P: Deref<Target: IntoBytes + Immutable>> Memory for Plain<P> {
    const MAY_MOVE: bool = false;

    #[inline]
    fn bytes(&self) -> *const [u8] {
        IntoBytes::as_bytes(&*self.0)
    }
}

// SAFETY: as above, and any bytes are a valid target.
unsafe impl<P: DerefMut<Target: IntoBytes + FromBytes>> MemoryMut for Plain<P> {
    const MAY_MOVE: bool = false;

    #[inline]
    fn bytes_mut(&mut self) -> *mut [u8] {
        IntoBytes::as_mut_bytes(&mut *self.0)
    }
}

/// A buffer that the engine has a view of. One that may not move is kept on the heap.
pub(crate) enum Held<B> {
    Inline(B),
    /// Unlike a `Box`, a `Vec` does not claim sole access to its element whenever it moves.
    Pinned(Vec<B>),
}

impl<B> Held<B> {
    #[inline(always)]
    pub fn new(buffer: B, may_move: bool) -> Self {
        if may_move { Self::Inline(buffer) } else { Self::Pinned(vec![buffer]) }
    }

    #[inline(always)]
    pub fn get_mut(&mut self) -> &mut B {
        match self {
            Self::Inline(buffer) => buffer,
            Self::Pinned(one) => &mut one[0],
        }
    }

    #[inline(always)]
    pub fn into_inner(self) -> B {
        match self {
            Self::Inline(buffer) => buffer,
            Self::Pinned(mut one) => one.swap_remove(0),
        }
    }
}

/// A range of the `length` bytes of `what`, unless it goes past their end.
pub(crate) fn within(range: impl RangeBounds<usize>, length: usize, what: &str) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => length,
    };
    if start > end || end > length {
        let text = format!("{start}..{end} is not within {what} of {length} bytes");
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(start..end)
}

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

// SAFETY: by the promise of `Memory`.
unsafe impl<M: Memory> SendBuffer for M {
    const MAY_MOVE: bool = <M as Memory>::MAY_MOVE;

    #[inline]
    unsafe fn as_raw(&mut self) -> Buffer {
        let bytes = self.bytes();
        // SAFETY: the caller leaves `self` alone, so the bytes stay valid and unchanged.
        unsafe { Buffer::flat(bytes.cast(), bytes.len()) }
    }
}

// SAFETY: by the promise of `MemoryMut`.
unsafe impl<M: MemoryMut> ReceiveBuffer for M {
    const MAY_MOVE: bool = <M as MemoryMut>::MAY_MOVE;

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

// SAFETY: as for each piece, and the pieces do not move with their `Vec`.
unsafe impl<M: Memory> SendBuffer for Pieces<M> {
    unsafe fn as_raw(&mut self) -> Buffer {
        let pieces = self.0.iter().map(M::bytes).map(|piece| (piece.cast(), piece.len()));
        // SAFETY: the caller leaves `self` alone, and so every piece.
        unsafe { Buffer::pieces(pieces) }
    }
}

// SAFETY: as for each piece, and the pieces do not move with their `Vec`.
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
