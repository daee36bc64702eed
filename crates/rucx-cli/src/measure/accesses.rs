//! The tests of put and get, and the memory that they reach.

use std::ops::Range;

use anyhow::Result;
use rucx::{Access, GpuBuffer, Operation, Received, Region, RemoteKey};

use super::histogram::Histogram;
use super::lane::{Lane, Laps, Pending, Workload};
use super::payload::{self, Home, Payload, Pool};
use super::{Kind, Memory, Side};

/// This side's memory, which the peer can reach.
pub enum Exposed {
    Allocated(Region),
    Registered(Region<Vec<u8>>),
    OnGpu(Region<GpuBuffer>),
}

impl Exposed {
    /// Exposes the pattern for gets and otherwise zeros, and returns the key of what the peer has exposed.
    pub fn swap(lane: &Lane<'_>) -> Result<(Self, RemoteKey)> {
        let home @ Home { test, context, memory } = lane.home();
        let contents = if test.kind == Kind::UcpGet { payload::pattern } else { payload::blank };
        let mut bytes = contents(test.size())?;
        if test.is_on_host() {
            bytes.stamp(0);
        }
        let (key, exposed) = if memory != Memory::Host {
            let region = context.register_gpu(Payload::new(bytes, home)?, Access::ReadWrite)?;
            (region.key(), Self::OnGpu(region))
        } else if lane.test.registers {
            let region = context.register(bytes, Access::ReadWrite)?;
            (region.key(), Self::Registered(region))
        } else {
            let region = context.allocate(bytes.len(), Access::ReadWrite)?;
            region.write(0, &bytes)?;
            (region.key(), Self::Allocated(region))
        };
        lane.tell(&key.to_bytes())?;
        Ok((exposed, RemoteKey::from_bytes(&lane.hear()?)?))
    }

    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Allocated(region) => Ok(region.read(offset, bytes)?),
            Self::Registered(region) => Ok(region.read(offset, bytes)?),
            Self::OnGpu(region) => Ok(region.read(offset, bytes)?),
        }
    }
}

pub struct Accesses<'a, P> {
    lane: &'a Lane<'a>,
    size: usize,
    exposed: &'a Exposed,
    key: &'a RemoteKey,
    pool: Pool<'a, P>,
    is_mapped: bool,
    /// The number of the latest iteration.
    last: u64,
}

impl<'a, P: Payload> Accesses<'a, P> {
    pub fn new(lane: &'a Lane<'a>, exposed: &'a Exposed, key: &'a RemoteKey) -> Self {
        let contents = if lane.test.kind == Kind::UcpGet { payload::blank } else { payload::pattern };
        Self {
            lane,
            size: lane.test.size(),
            exposed,
            key,
            pool: Pool::new(lane, contents),
            is_mapped: lane.is_mapped(),
            last: 0,
        }
    }

    /// A store to memory wakes nobody, and only a stamp can be polled for.
    fn needs_notice(&self) -> bool {
        self.lane.test.sleeps || !self.lane.test.is_on_host()
    }

    #[inline(always)]
    fn put(&mut self, stamp: u64) -> Result<Operation<'a, P>> {
        Ok(self.lane.endpoint.put(self.key, 0, self.pool.take_stamped(stamp)?).start())
    }

    #[inline(always)]
    fn put_at_once(&mut self, stamp: u64) -> Result<bool> {
        let Some(data) = self.is_mapped.then(|| self.pool.lend_stamped(stamp)).flatten() else {
            return Ok(false);
        };
        self.lane.endpoint.put(self.key, 0, &data[..]).wait()?;
        Ok(true)
    }

    #[inline(always)]
    fn take_turn(&mut self, number: u64) -> Result<()> {
        let lane = self.lane;
        let put = if self.needs_notice() {
            lane.endpoint
                .put_and_notify(self.key, 0, self.pool.take_stamped(number)?, lane.data_tag())
                .start()
        } else if self.put_at_once(number)? {
            return Ok(());
        } else {
            self.put(number)?
        };
        self.pool.free.push(lane.finish(put)?);
        Ok(())
    }

    #[inline(always)]
    fn await_turn(&self, number: u64) -> Result<()> {
        let lane = self.lane;
        if self.needs_notice() {
            return lane.finish(lane.worker.receive(lane.data_tag(), Vec::new()).start()).map(drop);
        }
        lane.until(|| {
            let mut last = [0];
            self.exposed.read(self.size - 1, &mut last)?;
            Ok((last == [number as u8]).then_some(()))
        })
    }

    fn ping(&mut self, numbers: Range<u64>, mut laps: Laps<'_>) -> Result<()> {
        for number in numbers {
            self.take_turn(number)?;
            laps.lap();
            self.lane.note(number);
            self.await_turn(number)?;
        }
        laps.lap();
        Ok(())
    }

    fn get(&mut self, numbers: Range<u64>, times: &mut Histogram) -> Result<()> {
        let Self { lane, key, is_mapped, .. } = *self;
        // Each get must overwrite a stamp with the region's, which is zero.
        let at_once = |pool: &mut Pool<'_, P>, _| {
            let Some(room) = is_mapped.then(|| pool.lend_stamped(u64::MAX)).flatten() else {
                return Ok(false);
            };
            lane.endpoint.get(key, 0, &mut room[..]).wait()?;
            room.check_stamp(0).map(|()| true)
        };
        let start = |pool: &mut Pool<'_, P>, _| {
            Ok(Pending::Running(lane.endpoint.get(key, 0, pool.take_stamped(u64::MAX)?).start()))
        };
        let end = |pool: &mut Pool<'_, P>, _, received: Received<P>| pool.accept(received.buffer, 0);
        lane.round_trips(&mut self.pool, numbers, times, at_once, start, end)
    }

    /// Puts may overtake each other, so those of a round have one stamp.
    fn flood(&mut self, numbers: Range<u64>) -> Result<()> {
        let lane = self.lane;
        let end = |this: &mut Self, _, data| {
            this.pool.free.push(data);
            Ok(())
        };
        let start = |this: &mut Self, _| this.put(this.last).map(Pending::Running);
        lane.pipeline(self, numbers, |this, _| this.put_at_once(this.last), start, end)?;
        lane.finish(lane.endpoint.flush().start())
    }
}

impl<P: Payload> Workload for Accesses<'_, P> {
    fn round(&mut self, mut numbers: Range<u64>, times: &mut Histogram) -> Result<()> {
        self.last = numbers.end - 1;
        match (self.lane.test.kind, self.lane.side) {
            (Kind::UcpPutLat, Side::Client) => self.ping(numbers, Laps::new(times)),
            (Kind::UcpPutLat, Side::Server) => {
                numbers.try_for_each(|number| self.await_turn(number).and_then(|()| self.take_turn(number)))
            }
            (Kind::UcpGet, Side::Client) => self.get(numbers, times),
            (_, Side::Client) => self.flood(numbers),
            (_, Side::Server) => Ok(()),
        }
    }

    fn check(&mut self) -> Result<()> {
        let lane = self.lane;
        match (lane.test.kind, lane.side) {
            (Kind::UcpGet, Side::Client) => self.pool.check_patterns(),
            // The last byte of a put need not be the last to arrive.
            (Kind::UcpPutLat, Side::Client) => lane.finish(lane.endpoint.flush().start()),
            (Kind::UcpPutLat | Kind::UcpPutBw, Side::Server) => {
                let mut bytes = payload::blank(self.size)?;
                self.exposed.read(0, &mut bytes)?;
                if lane.test.is_on_host() {
                    bytes.check_stamp(self.last)?;
                }
                payload::check_pattern(&bytes, lane.test)
            }
            _ => Ok(()),
        }
    }
}
