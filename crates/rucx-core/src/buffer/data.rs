//! The data of an operation, whatever its shape, as runs of bytes to read or to fill.
//!
//! The constructors that take the caller's memory are the unsafe ones; past them the engine is safe code.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use super::layouts::{Packing, Unpacking};
use super::pieces::Pieces;
use super::{Block, Outcome, Pack, Unpack, VisitRuns};
use crate::sys::probe;
use crate::{Error, ErrorKind, Result};

/// See [`Buffer::would_fault`].
const MIN_CHECKED: usize = 1 << 20;

/// Data that is not one plain run of memory.
pub(crate) trait Layout: Any + Send {
    /// Shows `take` a run of bytes that starts at `offset`, and passes on how many it took. A GPU's
    /// layout shows nothing while the bytes are on their way.
    fn read(&mut self, _offset: usize, _take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize> {
        Err(Error::new(ErrorKind::InvalidInput, "this buffer can only receive"))
    }

    /// Gives `fill` a run of room that starts at `offset`, and passes on how much it filled.
    fn write(&mut self, _offset: usize, _fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<usize> {
        Err(Error::new(ErrorKind::InvalidInput, "this buffer can only send"))
    }

    /// Copies out the bytes that start at `offset`.
    fn copy_out(&mut self, offset: usize, to: &mut [u8]) -> Result<()> {
        copy_out_by_runs(self, offset, to)
    }

    /// Copies `bytes` in at `offset`.
    fn copy_in(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            done += self.write(offset + done, &mut |room| {
                let count = room.len().min(bytes.len() - done);
                room[..count].copy_from_slice(&bytes[done..][..count]);
                count
            })?;
        }
        Ok(())
    }

    /// Copies out some of the bytes that start at `offset`, up to a place that suits the layout, and returns how many.
    fn pack_piece(&mut self, offset: usize, room: &mut [u8]) -> Result<usize> {
        self.copy_out(offset, room).map(|()| room.len())
    }

    /// Copies in bytes that end where such a piece did, or that are the last.
    fn unpack_piece(&mut self, offset: usize, bytes: &[u8], _is_last: bool) -> Result<()> {
        self.copy_in(offset, bytes)
    }

    /// Shows `visit` the runs of host memory in `range`, which are valid and its own to use meanwhile, and passes on
    /// its count. Returns `None` if the bytes are better taken run by run.
    fn visit_runs(&mut self, _range: Range<usize>, _visit: VisitRuns<'_>) -> Option<usize> {
        None
    }

    /// Whether its bytes may be read and written in any order.
    fn is_random_access(&self) -> bool {
        false
    }

    /// Some of its bytes as a buffer of their own, if they are one run.
    ///
    /// # Safety
    /// See [`Buffer::part`].
    unsafe fn part(&self, _offset: usize, _length: usize) -> Option<Buffer> {
        None
    }

    /// Whether it runs the program's code.
    fn calls_back(&self) -> bool {
        false
    }

    /// Called after the last `write`.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(super) fn copy_out_by_runs(
    layout: &mut (impl Layout + ?Sized),
    offset: usize,
    to: &mut [u8],
) -> Result<()> {
    let mut done = 0;
    while done < to.len() {
        done += layout.read(offset + done, &mut |run| {
            let count = run.len().min(to.len() - done);
            to[done..][..count].copy_from_slice(&run[..count]);
            count
        })?;
    }
    Ok(())
}

/// The bytes that an operation sends, or the room that it receives into.
pub struct Buffer {
    length: usize,
    shape: Shape,
}

enum Shape {
    Flat(NonNull<u8>),
    Block(Block),
    Other(Box<dyn Layout>),
}

// SAFETY: whoever makes a flat buffer gives up its memory, to any thread, while the buffer lives.
unsafe impl Send for Buffer {}

impl Buffer {
    /// A buffer of no bytes.
    pub const fn empty() -> Self {
        Self { length: 0, shape: Shape::Flat(NonNull::dangling()) }
    }

    /// `length` bytes at `start`, which may be null if there are none.
    ///
    /// # Safety
    /// Until the operation ends or its engine is dropped, the memory must stay valid and nobody else
    /// may write it. For a receive it must be writable, and nobody else may read it either.
    #[inline]
    pub unsafe fn flat(start: *const u8, length: usize) -> Self {
        Self { length, shape: Shape::Flat(NonNull::new(start.cast_mut()).unwrap_or(NonNull::dangling())) }
    }

    /// Several runs of memory, each a start and a length, taken as one.
    ///
    /// # Safety
    /// As for [`Buffer::flat`], for every run.
    pub unsafe fn pieces(runs: impl IntoIterator<Item = (*const u8, usize)>) -> Self {
        // SAFETY: the caller vouches for each run.
        let pieces = unsafe { Pieces::new(runs.into_iter()) };
        match pieces.only_run() {
            // SAFETY: likewise.
            Some(start) => unsafe { Self::flat(start, pieces.len()) },
            None if pieces.len() == 0 => Self::empty(),
            None => Self::with_layout(pieces.len(), pieces),
        }
    }

    /// Bytes that `source` produces on demand. It is dropped when the operation ends.
    pub fn packed(source: impl Pack) -> Self {
        let length = source.packed_length();
        Self::with_layout(length, Packing::new(source, length))
    }

    /// Room whose bytes `target` consumes in order. It is dropped when the operation ends.
    pub fn unpacked(target: impl Unpack) -> Self {
        let length = target.capacity();
        Self::with_layout(length, Unpacking::new(target, length, false))
    }

    /// Likewise, for a target that also takes pieces which end where the sender's [`Pack`] ended one.
    pub fn unpacked_as_packed(target: impl Unpack) -> Self {
        let length = target.capacity();
        Self::with_layout(length, Unpacking::new(target, length, true))
    }

    pub(crate) fn with_layout(length: usize, layout: impl Layout + 'static) -> Self {
        Self { length, shape: Shape::Other(Box::new(layout)) }
    }

    /// The layout, if it is an `L`.
    #[inline]
    pub(crate) fn layout<L: Layout>(&mut self) -> Option<&mut L> {
        match &mut self.shape {
            Shape::Other(layout) => (&mut **layout as &mut dyn Any).downcast_mut(),
            _ => None,
        }
    }

    pub(super) fn any_layout(&mut self) -> Option<&mut dyn Layout> {
        if let Shape::Other(layout) = &mut self.shape { Some(&mut **layout) } else { None }
    }

    /// Whether chunks of it may travel over several rails, and so arrive in any order.
    pub(crate) fn is_random_access(&self) -> bool {
        !matches!(&self.shape, Shape::Other(layout) if !layout.is_random_access())
    }

    /// The `length` bytes at `offset` as a buffer of their own, if this one is a single run that has them.
    ///
    /// # Safety
    /// The memory must stay the engine's for as long as the part lives. Parts may overlap, so no two may be borrowed
    /// as slices at once.
    pub(crate) unsafe fn part(&self, offset: usize, length: usize) -> Option<Self> {
        if offset.checked_add(length)? > self.length {
            return None;
        }
        // SAFETY: the bytes are inside, and the caller vouches for the rest.
        unsafe {
            match &self.shape {
                Shape::Flat(start) => Some(Self::flat(start.as_ptr().add(offset), length)),
                Shape::Block(_) => None,
                Shape::Other(layout) => layout.part(offset, length),
            }
        }
    }

    /// Cuts the first `most` bytes off a flat buffer that has more.
    pub(crate) fn split_front(&mut self, most: usize) -> Option<Self> {
        let Shape::Flat(start) = &mut self.shape else { return None };
        self.length = self.length.checked_sub(most).filter(|&rest| rest > 0)?;
        // SAFETY: the buffer had more than that many bytes.
        let rest = unsafe { start.add(most) };
        Some(Self { length: most, shape: Shape::Flat(std::mem::replace(start, rest)) })
    }

    /// Flat buffers, taken as one.
    pub(crate) fn join(buffers: impl Iterator<Item = Self>) -> Self {
        let runs = buffers.map(|buffer| match buffer.shape {
            Shape::Flat(start) => (start.as_ptr().cast_const(), buffer.length),
            _ => unreachable!("only flat buffers are joined"),
        });
        // SAFETY: whoever made each buffer has vouched for its run.
        unsafe { Self::pieces(runs) }
    }

    /// Whether the program packs or unpacks it.
    #[inline]
    pub(crate) fn calls_back(&self) -> bool {
        matches!(&self.shape, Shape::Other(layout) if layout.calls_back())
    }

    /// Whether it does, and this thread may not run the program's code.
    #[inline]
    pub(crate) fn needs_program(&self) -> bool {
        self.calls_back() && !super::callbacks::are_allowed()
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub(crate) fn into_block(self) -> Option<Block> {
        match self.shape {
            Shape::Block(block) => Some(block),
            _ => None,
        }
    }

    /// All the bytes, if they are one run of host memory.
    #[inline(always)]
    pub fn as_slice(&self) -> Option<&[u8]> {
        match &self.shape {
            // SAFETY: `flat`'s caller vouched for the memory.
            Shape::Flat(start) => Some(unsafe { slice::from_raw_parts(start.as_ptr(), self.length) }),
            Shape::Block(block) => Some(block),
            Shape::Other(_) => None,
        }
    }

    /// All the room, if it is one run of host memory.
    #[inline(always)]
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        match &mut self.shape {
            // SAFETY: only receives ask for this, and `flat`'s caller gave them sole use of the memory.
            Shape::Flat(start) => Some(unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.length) }),
            Shape::Block(block) => Some(block),
            Shape::Other(_) => None,
        }
    }

    /// All the room, if it is one run of the caller's host memory.
    #[inline(always)]
    pub fn as_flat(&mut self) -> Option<&mut [u8]> {
        let Shape::Flat(start) = self.shape else { return None };
        // SAFETY: as in `as_mut_slice`.
        Some(unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.length) })
    }

    /// Whether a copy of the first `length` bytes by the CPU would end the process. Only a long run of the caller's
    /// memory is checked: that takes a microsecond.
    pub(crate) fn would_fault(&self, length: usize, writes: bool) -> bool {
        let Shape::Flat(start) = self.shape else { return false };
        length >= MIN_CHECKED && !probe::is_accessible(start.as_ptr(), length, writes)
    }

    /// Shows `take` the next run of bytes in `offset..end`, and passes on how many it took.
    pub(crate) fn read(
        &mut self,
        offset: usize,
        end: usize,
        mut take: impl FnMut(&[u8]) -> usize,
    ) -> Result<usize> {
        if let Shape::Other(layout) = &mut self.shape {
            return layout.read(offset, &mut |run| take(&run[..run.len().min(end - offset)]));
        }
        Ok(self.as_slice().map_or(0, |bytes| take(&bytes[offset..end])))
    }

    /// Gives `fill` the next run of room in `offset..end`, and passes on how much it filled.
    pub(crate) fn write(
        &mut self,
        offset: usize,
        end: usize,
        mut fill: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<usize> {
        if let Shape::Other(layout) = &mut self.shape {
            return layout.write(offset, &mut |run| {
                let length = run.len().min(end - offset);
                fill(&mut run[..length])
            });
        }
        Ok(self.as_mut_slice().map_or(0, |room| fill(&mut room[offset..end])))
    }

    /// Copies out the bytes that start at `offset`.
    pub fn copy_out(&mut self, offset: usize, to: &mut [u8]) -> Result<()> {
        if let Shape::Other(layout) = &mut self.shape {
            return layout.copy_out(offset, to);
        }
        self.as_slice().into_iter().for_each(|bytes| to.copy_from_slice(&bytes[offset..][..to.len()]));
        Ok(())
    }

    /// Copies `bytes` in at `offset`.
    #[inline]
    pub fn copy_in(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        if let Shape::Other(layout) = &mut self.shape {
            return layout.copy_in(offset, bytes);
        }
        self.as_mut_slice().into_iter().for_each(|room| copy(&mut room[offset..][..bytes.len()], bytes));
        Ok(())
    }

    /// See [`Layout::pack_piece`].
    pub(crate) fn pack_piece(&mut self, offset: usize, room: &mut [u8]) -> Result<usize> {
        let Shape::Other(layout) = &mut self.shape else {
            return self.copy_out(offset, room).map(|()| room.len());
        };
        layout.pack_piece(offset, room)
    }

    /// See [`Layout::unpack_piece`].
    pub(crate) fn unpack_piece(&mut self, offset: usize, bytes: &[u8], is_last: bool) -> Result<()> {
        let Shape::Other(layout) = &mut self.shape else { return self.copy_in(offset, bytes) };
        layout.unpack_piece(offset, bytes, is_last)
    }

    /// A copy of all the bytes.
    pub fn to_vec(&mut self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        self.copy_out(0, &mut bytes).map(|()| bytes)
    }

    /// Receives a whole message that is at hand, and lets go of the buffer.
    #[inline(always)]
    pub fn fill(mut self, tag: u64, bytes: &[u8]) -> Result<Outcome> {
        self.check_fit(tag, bytes.len())?;
        self.copy_in(0, bytes)?;
        self.finish()?;
        Ok(Outcome { tag, length: bytes.len() })
    }

    #[inline(always)]
    pub(crate) fn check_fit(&self, tag: u64, length: usize) -> Result<()> {
        #[cold]
        fn truncated(tag: u64, length: usize, room: usize) -> Error {
            Error::new(
                ErrorKind::Truncated { tag, length },
                format!("a message of {length} bytes does not fit a buffer of {room}"),
            )
        }
        if length > self.length { Err(truncated(tag, length, self.length)) } else { Ok(()) }
    }

    /// Ends a receive: whatever a layout still holds back reaches its place.
    #[inline]
    pub fn finish(&mut self) -> Result<()> {
        match &mut self.shape {
            Shape::Other(layout) => layout.finish(),
            _ => Ok(()),
        }
    }
}

impl From<Block> for Buffer {
    fn from(block: Block) -> Self {
        Self { length: block.len(), shape: Shape::Block(block) }
    }
}

/// `copy_from_slice`, without the call to `memcpy` for up to a cache line.
#[inline(always)]
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        if let (Some(&first), Some(&last)) = (from.first_chunk::<N>(), from.last_chunk::<N>()) {
            to[..N].copy_from_slice(&first);
            to[from.len() - N..].copy_from_slice(&last);
        }
    }
    let to = &mut to[..from.len()];
    match from.len() {
        8..=16 => both_ends::<8>(to, from),
        0 => {}
        65.. => to.copy_from_slice(from),
        33.. => both_ends::<32>(to, from),
        17.. => both_ends::<16>(to, from),
        4.. => both_ends::<4>(to, from),
        2.. => both_ends::<2>(to, from),
        1 => both_ends::<1>(to, from),
    }
}

#[test]
fn a_copy_of_any_length_is_exact_and_touches_nothing_beyond() {
    for length in 0..=130 {
        let (from, mut to) = (Vec::from_iter(1..=length), [0; 140]);
        copy(&mut to, &from);
        assert_eq!(to.split_at(from.len()), (&from[..], &[0; 140][from.len()..]));
    }
}
