//! Memory that peers can reach. They may write it at any time, so it is never shown as a slice.
#![allow(unsafe_code)]

use std::ops::{Range, RangeBounds};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use rucx_core::{Buffer, Denial, Mapping};

use crate::buffer::{Held, within};
use crate::{
    Access, Context, Error, ErrorKind, GpuBuffer, MemoryMut, ReceiveBuffer, RemoteKey, Result, SendBuffer,
};

impl Context {
    /// Allocates `length` zeroed bytes that peers can reach. Those on this host do so with plain loads and stores.
    pub fn allocate(&self, length: usize, access: Access) -> Result<Region> {
        Ok(Region {
            mapping: Mapping::allocate(&self.0, length, access)?.allow_races(),
            memory: Held::Inline(()),
        })
    }

    /// Lets peers reach memory of your own, such as a `Vec<u8>`. [`Region::into_inner`] gives it back.
    pub fn register<M: MemoryMut + 'static>(&self, memory: M, access: Access) -> Result<Region<M>> {
        let mut memory = Held::new(memory, M::MAY_MOVE);
        let bytes = memory.get_mut().bytes_mut();
        // SAFETY: the region leaves `memory` alone until the mapping is gone, or leaks both.
        let mapping = unsafe { Mapping::existing(&self.0, bytes.cast(), bytes.len(), access) }?.allow_races();
        Ok(Region { mapping, memory })
    }

    /// Lets peers put to and get from a GPU's memory. Atomics do not work on it.
    pub fn register_gpu(&self, buffer: GpuBuffer, access: Access) -> Result<Region<GpuBuffer>> {
        // SAFETY: the region keeps `buffer` until the mapping is gone, or leaks both.
        let mapping = unsafe {
            match &buffer.run {
                Some(run) => Mapping::on_gpu(&self.0, run.clone(), access),
                None => Mapping::existing(&self.0, buffer.address() as *mut u8, buffer.len(), access),
            }
        }?;
        Ok(Region { mapping, memory: Held::Inline(buffer) })
    }
}

/// Memory that peers can [put](crate::Endpoint::put) to and [get](crate::Endpoint::get) from, given its
/// [key](Self::key). It serves every worker of its context, and dropping it revokes the key.
///
/// A copy that races with a peer's put sees some mix of old and new bytes. Order the two with a message, a
/// [notification](crate::Endpoint::put_and_notify) or an atomic.
///
/// ```
/// # unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
/// # let context = rucx::Context::new()?;
/// # let (alice, bob) = (context.worker()?, context.worker()?);
/// # let (to_bob, to_alice) = (alice.connect(bob.address()?)?, bob.connect(alice.address()?)?);
/// let region = bob.context().register(vec![0; 64], rucx::Access::ReadWrite)?;
/// region.write(0, b"ping")?;
///
/// // The key travels to the peer as bytes.
/// let key = rucx::RemoteKey::from_bytes(&region.key().to_bytes())?;
/// assert_eq!(to_bob.get(&key, 0, [0; 4]).wait()?.bytes(), b"ping");
///
/// to_bob.send(1, "pong").wait()?;
/// bob.receive(1, region.part(4..8)?).wait()?;
/// assert_eq!(&region.into_inner()[..8], b"pingpong");
/// # Ok::<(), rucx::Error>(())
/// ```
pub struct Region<M = ()> {
    // Dropped first, which waits for the accesses in progress.
    mapping: Mapping,
    memory: Held<M>,
}

impl<M> Region<M> {
    /// What a peer needs in order to reach the region. Send it as [bytes](RemoteKey::to_bytes).
    pub fn key(&self) -> RemoteKey {
        // `atomic_u32` and `atomic_u64` give the processor's atomics, which a device's would not exclude.
        RemoteKey(self.mapping.key_for(true))
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.mapping.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first byte, which the CPU cannot touch if it is a GPU's.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.start()
    }

    /// Fills `buffer` with the bytes at `offset`. It fails if they go past the end.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        if let Some(run) = self.mapping.gpu_run() {
            return GpuBuffer::borrowing(run).read(offset, buffer);
        }
        self.with_cells(offset, buffer.len(), |head, words, tail| {
            let (to_head, rest) = buffer.split_at_mut(head.len());
            let (to_words, to_tail) = rest.as_chunks_mut();
            head.iter().zip(to_head).for_each(|(from, to)| *to = from.load(Relaxed));
            words.iter().zip(to_words).for_each(|(from, to)| *to = from.load(Relaxed).to_ne_bytes());
            tail.iter().zip(to_tail).for_each(|(from, to)| *to = from.load(Relaxed));
        })
    }

    /// Copies `data` to `offset`. It fails, and writes nothing, if that goes past the end.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        if let Some(run) = self.mapping.gpu_run() {
            return GpuBuffer::borrowing(run).write(offset, data);
        }
        self.with_cells(offset, data.len(), |head, words, tail| {
            let (from_head, rest) = data.split_at(head.len());
            let (from_words, from_tail) = rest.as_chunks();
            head.iter().zip(from_head).for_each(|(to, from)| to.store(*from, Relaxed));
            words.iter().zip(from_words).for_each(|(to, from)| to.store(u64::from_ne_bytes(*from), Relaxed));
            tail.iter().zip(from_tail).for_each(|(to, from)| to.store(*from, Relaxed));
        })
    }

    /// The word at `offset`, which must be aligned to 4 bytes.
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicU32> {
        // SAFETY: the word is aligned and inside the region, which is only accessed through atomics.
        self.word(offset).map(|word| unsafe { AtomicU32::from_ptr(word) })
    }

    /// The word at `offset`, which must be aligned to 8 bytes.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        // SAFETY: the word is aligned and inside the region, which is only accessed through atomics.
        self.word(offset).map(|word| unsafe { AtomicU64::from_ptr(word) })
    }

    /// Revokes the key, and gives back the memory that was [registered](Context::register).
    pub fn into_inner(self) -> M {
        drop(self.mapping);
        self.memory.into_inner()
    }

    /// Some of the region as a buffer, to send from or to receive into. It fails if the range goes past the end.
    pub fn part(&self, range: impl RangeBounds<usize>) -> Result<RegionPart<&Self>> {
        Ok(RegionPart { range: self.resolve(range)?, region: self })
    }

    /// Like [`part`](Self::part), as an owned buffer that keeps the region open.
    pub fn owned_part(self: &Arc<Self>, range: impl RangeBounds<usize>) -> Result<RegionPart<Arc<Self>>> {
        Ok(RegionPart { range: self.resolve(range)?, region: self.clone() })
    }

    fn resolve(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
        within(range, self.len(), "a region")
    }

    fn locate(&self, offset: usize, length: usize) -> Result<*mut u8> {
        if offset.checked_add(length).is_none_or(|end| end > self.len()) {
            let text =
                format!("{length} bytes at offset {offset} go past the end of a region of {}", self.len());
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(self.as_ptr().wrapping_add(offset))
    }

    fn word<W>(&self, offset: usize) -> Result<*mut W> {
        if self.mapping.gpu_run().is_some() {
            return Err(Denial::OnGpu.into());
        }
        let size = size_of::<W>();
        let start = self.locate(offset, size)?;
        if !start.addr().is_multiple_of(size) {
            let text = format!("the word at offset {offset} is not aligned to {size} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        self.mapping.allow_atomics();
        Ok(start.cast())
    }

    /// Shows `body` a range as whole words, with the bytes before and after them.
    fn with_cells(
        &self,
        offset: usize,
        length: usize,
        body: impl FnOnce(&[AtomicU8], &[AtomicU64], &[AtomicU8]),
    ) -> Result<()> {
        let start = self.locate(offset, length)?;
        if length > 0 {
            self.mapping.with_atomics(|| {
                // SAFETY: the range is inside the region, of which no worker has a slice now, and any bytes are
                // valid atomics of either size.
                let (head, words, tail) =
                    unsafe { slice::from_raw_parts(start.cast::<AtomicU8>(), length).align_to() };
                body(head, words, tail);
            });
        }
        Ok(())
    }
}

impl_debug!(Region<M> where [M], |this| length: this.len());

/// A part of one's own [`Region`] as a buffer, from [`Region::part`] or [`Region::owned_part`].
///
/// Peers and other threads can still reach those bytes, with the same outcome as any race on a region.
#[derive(Clone, Debug)]
pub struct RegionPart<R> {
    region: R,
    range: Range<usize>,
}

macro_rules! impl_buffer {
    ($($trait:ident::$method:ident for $region:ty;)*) => {$(
        // SAFETY: the view reaches the memory only under the region's lock, and `self` keeps the region open.
        unsafe impl<M> $trait for RegionPart<$region> {
            unsafe fn $method(&mut self) -> Buffer {
                self.region.mapping.part(self.range.start, self.range.len()).expect("the range has been checked")
            }
        }
    )*};
}

impl_buffer! {
    SendBuffer::as_raw for &Region<M>;
    SendBuffer::as_raw for Arc<Region<M>>;
    ReceiveBuffer::as_raw_mut for &Region<M>;
    ReceiveBuffer::as_raw_mut for Arc<Region<M>>;
}
