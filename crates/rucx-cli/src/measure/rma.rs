//! The tests of put and get, and the memory that they access.

use std::ops::Range;

use anyhow::Result;
use rucx::{Access, GpuBuffer, Operation, Received, Region, RemoteKey};

use super::payload::{self, BufferSpec, Payload, Pool};
use super::rounds::{Histogram, Workload};
use super::thread::{Pending, TestThread};
use super::{Kind, Memory, Side};

/// This side's memory, which the peer can access.
pub enum TargetRegion {
    Allocated(Region),
    Registered(Region<Vec<u8>>),
    OnGpu(Region<GpuBuffer>),
}

impl TargetRegion {
    /// Exposes the pattern for gets and otherwise zeros, and returns the key of the peer's region.
    pub fn exchange(thread: &TestThread<'_>) -> Result<(Self, RemoteKey)> {
        let spec @ BufferSpec { test, context, memory } = thread.buffer_spec();
        let contents = if test.kind == Kind::UcpGet { payload::pattern } else { payload::blank };
        let mut bytes = contents(test.size())?;
        if test.is_on_host() {
            bytes.stamp(0);
        }
        let (key, target) = if memory != Memory::Host {
            let region = context.register_gpu(Payload::new(bytes, spec)?, Access::ReadWrite)?;
            (region.key(), Self::OnGpu(region))
        } else if thread.test.registers {
            let region = context.register(bytes, Access::ReadWrite)?;
            (region.key(), Self::Registered(region))
        } else {
            let region = context.allocate(bytes.len(), Access::ReadWrite)?;
            region.write(0, &bytes)?;
            (region.key(), Self::Allocated(region))
        };
        thread.send_control(&key.to_bytes())?;
        Ok((target, RemoteKey::from_bytes(&thread.receive_control()?)?))
    }

    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(match self {
            Self::Allocated(region) => region.read(offset, bytes),
            Self::Registered(region) => region.read(offset, bytes),
            Self::OnGpu(region) => region.read(offset, bytes),
        }?)
    }
}

pub struct Rma<'a, P> {
    thread: &'a TestThread<'a>,
    size: usize,
    target: &'a TargetRegion,
    key: &'a RemoteKey,
    pool: Pool<'a, P>,
    is_mapped: bool,
    /// The number of the latest iteration.
    last: u64,
}

impl<'a, P: Payload> Rma<'a, P> {
    pub fn new(thread: &'a TestThread<'a>, target: &'a TargetRegion, key: &'a RemoteKey) -> Self {
        let contents = if thread.test.kind == Kind::UcpGet { payload::blank } else { payload::pattern };
        let (size, pool) = (thread.test.size(), Pool::new(thread, contents));
        Self { thread, size, target, key, pool, is_mapped: thread.is_mapped(), last: 0 }
    }

    /// A store to memory wakes nobody, and only a stamp can be polled for.
    fn needs_notification(&self) -> bool {
        self.thread.test.sleeps || !self.thread.test.is_on_host()
    }

    #[inline]
    fn put(&mut self, stamp: u64) -> Result<Operation<'a, P>> {
        Ok(self.thread.endpoint.put(self.key, 0, self.pool.take_stamped(stamp)?).start())
    }

    #[inline(always)]
    fn try_put(&mut self, stamp: u64) -> Result<bool> {
        let Some(data) = self.is_mapped.then(|| self.pool.peek_stamped(stamp)).flatten() else {
            return Ok(false);
        };
        self.thread.endpoint.put(self.key, 0, &data[..]).wait()?;
        Ok(true)
    }

    #[inline(always)]
    fn put_and_wait(&mut self, number: u64) -> Result<()> {
        let thread = self.thread;
        let put = if self.needs_notification() {
            thread
                .endpoint
                .put_and_notify(self.key, 0, self.pool.take_stamped(number)?, thread.data_tag())
                .start()
        } else if self.try_put(number)? {
            return Ok(());
        } else {
            self.put(number)?
        };
        self.pool.free.push(thread.wait(put)?);
        Ok(())
    }

    #[inline(always)]
    fn wait_for_put(&self, number: u64) -> Result<()> {
        let thread = self.thread;
        if self.needs_notification() {
            return thread.wait(thread.worker.receive(thread.data_tag(), Vec::<u8>::new()).start()).map(drop);
        }
        thread.progress_until(|| {
            let mut last = [0];
            self.target.read(self.size - 1, &mut last)?;
            Ok((last == [number as u8]).then_some(()))
        })
    }

    fn get(&mut self, numbers: Range<u64>, times: &mut Histogram) -> Result<()> {
        let Self { thread, key, is_mapped, .. } = *self;
        // Each get must overwrite a stamp with the region's, which is zero.
        let try_inline = |pool: &mut Pool<'_, P>, _| {
            let Some(buffer) = is_mapped.then(|| pool.peek_stamped(u64::MAX)).flatten() else {
                return Ok(false);
            };
            thread.endpoint.get(key, 0, &mut buffer[..]).wait()?;
            buffer.check_stamp(0).map(|()| true)
        };
        let start = |pool: &mut Pool<'_, P>, _| {
            Ok(Pending::Running(thread.endpoint.get(key, 0, pool.take_stamped(u64::MAX)?).start()))
        };
        let end = |pool: &mut Pool<'_, P>, _, received: Received<P>| pool.accept(received.buffer, 0);
        thread.round_trips(&mut self.pool, numbers, times, try_inline, start, end)
    }

    /// Puts may overtake each other, so those of a round have one stamp.
    fn stream_puts(&mut self, numbers: Range<u64>) -> Result<()> {
        let thread = self.thread;
        let end = |this: &mut Self, _, data| {
            this.pool.free.push(data);
            Ok(())
        };
        let start = |this: &mut Self, _| this.put(this.last).map(Pending::Running);
        thread.pipeline(self, numbers, |this, _| this.try_put(this.last), start, end)?;
        thread.wait(thread.endpoint.flush().start())
    }
}

impl<P: Payload> Workload for Rma<'_, P> {
    fn round(&mut self, mut numbers: Range<u64>, times: &mut Histogram) -> Result<()> {
        self.last = numbers.end - 1;
        match (self.thread.test.kind, self.thread.side) {
            (Kind::UcpPutLat, Side::Client) => {
                let receive = |this: &mut Self, number, ()| this.wait_for_put(number);
                self.thread.ping(self, numbers, times, Self::put_and_wait, receive)
            }
            (Kind::UcpPutLat, Side::Server) => numbers
                .try_for_each(|number| self.wait_for_put(number).and_then(|()| self.put_and_wait(number))),
            (Kind::UcpGet, Side::Client) => self.get(numbers, times),
            (_, Side::Client) => self.stream_puts(numbers),
            (_, Side::Server) => Ok(()),
        }
    }

    fn check(&mut self) -> Result<()> {
        let thread = self.thread;
        match (thread.test.kind, thread.side) {
            (Kind::UcpGet, Side::Client) => self.pool.check_patterns(),
            // The last byte of a put need not be the last to arrive.
            (Kind::UcpPutLat, Side::Client) => thread.wait(thread.endpoint.flush().start()),
            (Kind::UcpPutLat | Kind::UcpPutBw, Side::Server) => {
                let mut bytes = payload::blank(self.size)?;
                self.target.read(0, &mut bytes)?;
                if thread.test.is_on_host() {
                    bytes.check_stamp(self.last)?;
                }
                payload::check_pattern(&bytes, thread.test)
            }
            _ => Ok(()),
        }
    }
}
