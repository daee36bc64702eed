//! The data of a test, and its checking.
//!
//! Every message is the same pattern, with its number stamped on its first and last eight bytes. Stamps are
//! checked as messages arrive, and the pattern when the clock has stopped. With a GPU on either side, stamping
//! would cost more than sending, so there is only the pattern.

use anyhow::{Context, Result, anyhow, ensure};
use rucx::{GpuBuffer, MemoryKind, Pieces, ReceiveBuffer, SendBuffer};

use super::thread::TestThread;
use super::{Memory, Test};

const STAMP: usize = 8;

/// What one side's buffers are made from.
#[derive(Clone, Copy)]
pub struct BufferSpec<'a> {
    pub test: &'a Test,
    pub context: &'a rucx::Context,
    pub memory: Memory,
}

/// A kind of buffer.
pub trait Payload: SendBuffer + ReceiveBuffer + Send + Sized + 'static {
    fn new(bytes: Vec<u8>, spec: BufferSpec<'_>) -> Result<Self>;
    fn into_bytes(self) -> Result<Vec<u8>>;
    /// The last byte is the number's lowest, and the end wins where there is no room for two stamps.
    fn stamp(&mut self, number: u64);
    fn has_stamp(&self, number: u64) -> bool;

    /// The buffer as plain bytes, if it is that.
    #[inline]
    fn flat(&mut self) -> Option<&mut Vec<u8>> {
        None
    }

    #[inline]
    fn check_stamp(&self, number: u64) -> Result<()> {
        ensure!(self.has_stamp(number), "message {number} is damaged or out of order");
        Ok(())
    }
}

impl Payload for Vec<u8> {
    fn new(bytes: Vec<u8>, _: BufferSpec<'_>) -> Result<Self> {
        Ok(bytes)
    }

    fn into_bytes(self) -> Result<Vec<u8>> {
        Ok(self)
    }

    #[inline]
    fn flat(&mut self) -> Option<&mut Vec<u8>> {
        Some(self)
    }

    #[inline]
    fn stamp(&mut self, number: u64) {
        let stamp = number.to_be_bytes();
        let Some((rest, end)) = self.split_last_chunk_mut() else {
            return self.iter_mut().rev().zip(stamp.iter().rev()).for_each(|(to, from)| *to = *from);
        };
        *end = stamp;
        if let Some(start) = rest.first_chunk_mut() {
            *start = stamp;
        }
    }

    #[inline]
    fn has_stamp(&self, number: u64) -> bool {
        let stamp = number.to_be_bytes();
        match self.split_last_chunk() {
            Some((rest, end)) => *end == stamp && rest.first_chunk().is_none_or(|start| *start == stamp),
            None => stamp.ends_with(self),
        }
    }
}

impl Payload for Pieces<Vec<u8>> {
    fn new(bytes: Vec<u8>, spec: BufferSpec<'_>) -> Result<Self> {
        let mut rest = &bytes[..];
        let cut = |&length| rest.split_off(..length).expect("the pieces add up to the size").to_vec();
        Ok(Pieces(spec.test.pieces.iter().map(cut).collect()))
    }

    fn into_bytes(self) -> Result<Vec<u8>> {
        Ok(self.0.concat())
    }

    fn stamp(&mut self, number: u64) {
        let stamp = number.to_be_bytes();
        if self.0.iter().flatten().nth(2 * STAMP - 1).is_some() {
            self.0.iter_mut().flatten().zip(stamp).for_each(|(to, from)| *to = from);
        }
        self.0.iter_mut().flatten().rev().zip(stamp.iter().rev()).for_each(|(to, from)| *to = *from);
    }

    fn has_stamp(&self, number: u64) -> bool {
        let (stamp, bytes) = (number.to_be_bytes(), || self.0.iter().flatten());
        bytes().rev().zip(stamp.iter().rev()).all(|(found, wanted)| found == wanted)
            && (bytes().nth(2 * STAMP - 1).is_none() || bytes().take(STAMP).eq(&stamp))
    }
}

impl Payload for GpuBuffer {
    fn new(bytes: Vec<u8>, spec: BufferSpec<'_>) -> Result<Self> {
        let kind =
            if spec.memory == Memory::CudaManaged { MemoryKind::CudaManaged } else { MemoryKind::Cuda };
        let buffer = GpuBuffer::new(spec.context, 0, kind, bytes.len())?;
        buffer.write(0, &bytes)?;
        Ok(buffer)
    }

    fn into_bytes(self) -> Result<Vec<u8>> {
        let mut bytes = blank(self.len())?;
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }

    fn stamp(&mut self, _: u64) {
        unreachable!("a test with a GPU has no stamps")
    }

    fn has_stamp(&self, _: u64) -> bool {
        unreachable!("a test with a GPU has no stamps")
    }
}

/// A byte of the pattern. None is zero, and no shift by a power of two maps the pattern on to itself.
fn pattern_at(offset: usize) -> u8 {
    (offset % 251) as u8 + 1
}

fn filled(size: usize, byte_at: fn(usize) -> u8) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size).ok().with_context(|| format!("no memory for a buffer of {size} bytes"))?;
    bytes.extend((0..size).map(byte_at));
    Ok(bytes)
}

pub fn pattern(size: usize) -> Result<Vec<u8>> {
    filled(size, pattern_at)
}

pub fn blank(size: usize) -> Result<Vec<u8>> {
    filled(size, |_| 0)
}

/// Checks all but the stamps, if the test has any.
pub fn check_pattern(bytes: &[u8], test: &Test) -> Result<()> {
    let stamp = if test.is_on_host() { STAMP } else { 0 };
    let start = if bytes.len() < 2 * stamp { 0 } else { stamp };
    let wrong = (start..bytes.len().saturating_sub(stamp)).find(|&at| bytes[at] != pattern_at(at));
    wrong.map_or(Ok(()), |at| Err(anyhow!("byte {at} of {} arrived damaged", bytes.len())))
}

/// Buffers that are not in use. They are made on demand, so each has held a message and can be checked.
pub struct Pool<'a, P> {
    pub free: Vec<P>,
    contents: fn(usize) -> Result<Vec<u8>>,
    spec: BufferSpec<'a>,
    has_stamps: bool,
}

impl<'a, P: Payload> Pool<'a, P> {
    pub fn new(thread: &TestThread<'a>, contents: fn(usize) -> Result<Vec<u8>>) -> Self {
        Self { free: Vec::new(), contents, spec: thread.buffer_spec(), has_stamps: thread.test.is_on_host() }
    }

    #[inline]
    pub fn take(&mut self) -> Result<P> {
        self.free.pop().map_or_else(|| self.make(), Ok)
    }

    #[inline]
    pub fn take_stamped(&mut self, number: u64) -> Result<P> {
        let mut buffer = self.take()?;
        if self.has_stamps {
            buffer.stamp(number);
        }
        Ok(buffer)
    }

    /// Takes back a buffer that has been received into, and checks its stamp.
    #[inline]
    pub fn accept(&mut self, buffer: P, number: u64) -> Result<()> {
        if self.has_stamps {
            buffer.check_stamp(number)?;
        }
        self.free.push(buffer);
        Ok(())
    }

    /// A buffer of plain bytes that stays in the pool, if the pool has such.
    #[inline]
    pub fn peek_stamped(&mut self, number: u64) -> Option<&mut Vec<u8>> {
        let bytes = self.free.last_mut().filter(|_| self.has_stamps)?.flat()?;
        bytes.stamp(number);
        Some(bytes)
    }

    #[cold]
    fn make(&self) -> Result<P> {
        P::new((self.contents)(self.spec.test.size())?, self.spec)
    }

    pub fn check_patterns(&mut self) -> Result<()> {
        self.free.drain(..).try_for_each(|buffer| check_pattern(&buffer.into_bytes()?, self.spec.test))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::measure::Kind;

    #[test]
    fn any_damaged_byte_is_noticed_in_either_layout() {
        let context = &rucx::Context::with_config(rucx::Config::default()).unwrap();
        for size in 1..40 {
            let mut test = Test::new(Kind::TagBw, size, Duration::ZERO);
            test.pieces = vec![size / 3, 0, size - size / 3];
            let spec = BufferSpec { test: &test, context, memory: Memory::Host };
            let pieces = |bytes: &Vec<u8>| <Pieces<_>>::new(bytes.clone(), spec).unwrap();
            let passes = |bytes: &Vec<u8>| {
                assert_eq!(bytes.has_stamp(777), pieces(bytes).has_stamp(777));
                bytes.has_stamp(777) && check_pattern(bytes, &test).is_ok()
            };
            let mut flat = pattern(size).unwrap();
            let mut cut = pieces(&flat);
            flat.stamp(777);
            cut.stamp(777);
            assert!(passes(&flat) && cut.into_bytes().unwrap() == flat);
            for at in 0..size {
                let mut damaged = flat.clone();
                damaged[at] ^= 1;
                assert!(!passes(&damaged), "byte {at} of {size}");
            }
        }
    }
}
